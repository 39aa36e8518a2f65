//! Moving to another session: a new one, an old one or a fork.

use oncely_engine::{End, Entry, Header, Node, Record, Seq, State, Status, Store, Uuid, copy_sessions};
use serde_json::Value;
use tokio::sync::mpsc;

use super::{Controller, Current, Target};
use crate::commands::sessions::to_json;
use crate::config::Home;
use crate::pi::Feed;
use crate::reader::Reader;
use crate::{Error, Result, places, text};

/// The events of whichever session is current.
pub(crate) struct Follower {
    feed: Feed,
    later: mpsc::UnboundedReceiver<Feed>,
}

impl Follower {
    /// `None` once the last session has stopped. Cancel-safe.
    pub(crate) async fn next(&mut self) -> Option<Vec<Value>> {
        loop {
            match self.feed.next().await {
                None => self.feed = self.later.try_recv().ok()?,
                events => return events,
            }
        }
    }

    /// The events that have already happened.
    pub(crate) async fn backlog(&mut self) -> Vec<Value> {
        let mut all = Vec::new();
        loop {
            tokio::select! {
                biased;
                Some(events) = tokio::task::unconstrained(self.next()) => all.extend(events),
                () = std::future::ready(()) => return all,
            }
        }
    }
}

impl Controller {
    pub(crate) async fn follow(&self) -> Result<Follower> {
        let (sender, later) = mpsc::unbounded_channel();
        self.0.followers.lock().unwrap().retain(|follower| !follower.is_closed());
        self.0.followers.lock().unwrap().push(sender);
        Ok(Follower { feed: Feed::of(&self.session()).await?, later })
    }

    /// Cancels what the current session is doing, and takes up `target` with the same flags.
    pub(crate) async fn switch(&self, target: Target) -> Result<()> {
        let old = self.session();
        if matches!(&target, Target::Existing(place) if place.path == old.store().path()) {
            return Ok(());
        }
        let on_disk =
            !matches!(target, Target::InMemory) && (self.is_on_disk() || !matches!(target, Target::Opened(..)));
        let session = target.open(self.home())?;
        let (header, exists) = session.read(|state| (state.header.clone(), state.seq > 0)).await?;
        self.stop().await?;
        let followers = self.0.followers.lock().unwrap().clone();
        for follower in followers {
            follower.send(Feed::of(&session).await?).ok();
        }
        let launch = self.launch();
        let next = Current {
            session,
            header,
            launch: launch.clone(),
            assembly: None,
            on_disk,
            is_guest: false,
            listener: None,
        };
        let left = std::mem::replace(&mut *self.current(), next);
        old.close().await.ok();
        old.store().close();
        if exists {
            self.listen();
        }
        let configured = self.start_with(&launch).await;
        // Last, since this ends any connection that the request came in on.
        drop(left);
        configured
    }

    /// Cancels the work under way, if there is any, and waits for it to end.
    pub(crate) async fn stop(&self) -> Result<()> {
        let session = self.session();
        if session.activity().await?.0 {
            session.cancel().await?;
            session.rest().await?;
        }
        Ok(())
    }

    /// The workspace's other sessions.
    pub(super) fn others(&self) -> Result<Value> {
        // Our own store would have to answer through the thread that is waiting for it.
        let own = self.session().store().path().to_owned();
        let stores: Vec<_> = places::stores(self.home(), false)?.into_iter().filter(|path| *path != own).collect();
        let listed = places::list(&stores).0.into_iter().filter(|session| !session.is_sub_agent);
        Ok(serde_json::json!({"sessions": listed.map(|session| to_json(&session)).collect::<Value>()}))
    }

    pub(crate) async fn switch_to_new(&self) -> Result<()> {
        self.switch(if self.is_on_disk() { Target::New { name: None } } else { Target::InMemory }).await
    }

    /// Goes on in a copy that ends before the user's message `before`, or in a whole one.
    pub(crate) async fn switch_to_fork(&self, before: Option<Seq>) -> Result<()> {
        self.stop().await?;
        let (session, cwd) = (self.session(), self.header().cwd);
        let home = Home { cwd, ..self.home().clone() };
        let fork = Fork::of(&Reader::of(session.store(), session.id()), before)?;
        self.switch(fork.write(&home, None, self.is_on_disk()).await?).await
    }
}

/// A whole copy of a session, to work in the current folder.
pub(crate) async fn fork(home: &Home, session: &str, name: Option<String>) -> Result<Target> {
    Fork::of(&Reader::open(&places::find(home, Some(session))?)?, None)?.write(home, name, true).await
}

pub(crate) struct Fork {
    parent: Uuid,
    entries: Vec<Entry>,
    blobs: std::collections::HashMap<oncely_engine::store::Digest, Vec<u8>>,
}

impl Fork {
    pub(crate) fn of(reader: &Reader, before: Option<Seq>) -> Result<Self> {
        let wanted = before.map_or(usize::MAX, |seq| seq as usize);
        let mut entries = reader.entries()?.take(wanted).map(|entry| Ok(entry?.1)).collect::<Result<Vec<_>>>()?;
        let is_message = |entry: &Entry| matches!(entry.record, Record::Node { node: Node::User { .. }, .. });
        let mut closing = vec![Record::Named(String::new())];
        if before.is_some() {
            if entries.len() != wanted || entries.pop_if(|entry| is_message(entry)).is_none() {
                return Err(Error::Usage("a fork starts from one of the user's messages".into()));
            }
            let is_setup = |record: &Record| {
                matches!(record, Record::Node { node: Node::Model(_) | Node::Instructions(_) | Node::Notice(_), .. })
            };
            let start = entries.iter().rposition(|entry| !is_setup(&entry.record));
            entries.truncate(start.filter(|at| matches!(entries[*at].record, Record::RunStarted(_))).unwrap_or(wanted));
            let mut state = State::default();
            entries.iter().for_each(|entry| state.apply(entry));
            closing
                .extend(state.run.is_some_and(|run| run.is_resumable()).then_some(Record::RunEnded(End::Superseded)));
            closing.push(Record::Dequeued);
        }
        entries.extend(closing.into_iter().map(|record| Entry { at: text::now(), record }));
        let digests: std::collections::HashSet<_> = entries.iter().flat_map(|entry| entry.record.blobs()).collect();
        let blobs = digests.into_iter().map(|digest| Ok((digest, reader.blob(digest)?))).collect::<Result<_>>()?;
        Ok(Self { parent: reader.id, entries, blobs })
    }

    pub(crate) fn has_work(&self) -> bool {
        let mut state = State::default();
        self.entries.iter().for_each(|entry| state.apply(entry));
        !matches!(state.status(), Status::New | Status::Ended(_))
    }

    async fn write(self, home: &Home, name: Option<String>, on_disk: bool) -> Result<Target> {
        let id = Uuid::new_v4();
        let path = places::path_for(home, &home.cwd, name.as_deref(), id)?;
        if path.exists() {
            return Err(Error::Usage(
                "this folder already has a session of that name; choose another for the fork".into(),
            ));
        }
        let store = if on_disk { Store::create(path) } else { Store::in_memory() };
        let header = Header { id, name, cwd: home.cwd.clone(), parent: Some(self.parent) };
        self.write_to(&store, header).await.map(|()| Target::Opened(store, id))
    }

    pub(crate) async fn write_to(mut self, store: &Store, header: Header) -> Result<()> {
        copy_sessions(store, [(header, self.entries)], |digest| self.blobs.remove(&digest)).await?;
        Ok(())
    }
}
