//! Making a session from another one's records.

use std::collections::HashSet;
use std::path::PathBuf;

use oncely_store::{Batch, Digest, Journal, Store, Urgency};
use oncely_tools::Effect;
use uuid::Uuid;

use crate::{Entry, Error, Header, Hold, Host, Record, State, System};

/// Writes `entries` into `store` as a new session with `header`, and gives its state. Records keep their numbers.
///
/// An effect that has an intent and no outcome is held in doubt, since its evidence belongs to the original.
/// If `incomplete`, the original went on after these entries, and the whole session is held for that reason.
/// Where `blob` gives nothing, the copy records that the content was not kept.
pub async fn copy_session<E: From<Error>>(
    store: &Store,
    header: Header,
    entries: impl IntoIterator<Item = Result<Entry, E>>,
    mut blob: impl FnMut(Digest) -> Option<Vec<u8>>,
    incomplete: bool,
) -> Result<State, E> {
    let (mut copy, mut kept) = (Copy::new(store, header.id)?, HashSet::new());
    for entry in entries {
        let mut entry = entry?;
        match &mut entry.record {
            Record::Created(original) => original.clone_from(&header),
            record => record.forget_blobs(|digest| {
                let content = (!kept.contains(digest)).then(|| blob(*digest)).flatten();
                kept.extend(content.is_some().then_some(*digest));
                copy.batch.blobs.extend(content.map(Into::into));
                !kept.contains(digest)
            }),
        }
        copy.add(&entry.encode(), &entry);
    }
    Ok(copy.finish(header.cwd, incomplete).await?)
}

/// Like [`copy_session`], but keeps the session's id and its records byte for byte, and so its hash chain.
/// With a `cwd`, the session goes on there. Without, nothing is added, which is right only for reading it.
pub async fn adopt_session(
    store: &Store,
    id: Uuid,
    records: &[Vec<u8>],
    blobs: Vec<Vec<u8>>,
    cwd: Option<PathBuf>,
) -> Result<State, Error> {
    let mut copy = Copy::new(store, id)?;
    for (seq, record) in (1..).zip(records) {
        copy.add(record, &Entry::decode(record).ok_or_else(|| Error::NewerRecord { path: store.path().into(), seq })?);
    }
    copy.batch.blobs.extend(blobs.into_iter().map(Into::into));
    match cwd {
        Some(cwd) => copy.finish(cwd, false).await,
        None => copy.commit().await,
    }
}

struct Copy {
    journal: Journal,
    state: State,
    batch: Batch,
}

impl Copy {
    fn new(store: &Store, id: Uuid) -> Result<Self, Error> {
        Ok(Self { journal: store.journal(id.as_u128())?, state: State::default(), batch: Batch::default() })
    }

    fn add(&mut self, bytes: &[u8], entry: &Entry) {
        self.journal.push(bytes);
        self.state.apply(entry);
    }

    async fn finish(mut self, cwd: PathBuf, incomplete: bool) -> Result<State, Error> {
        let open = self.state.calls().filter(|call| call.outcome.is_none() && call.hold.is_none());
        let started = open.filter_map(|call| call.intent.as_ref().filter(|intent| intent.effect != Effect::ReadOnly));
        let known = || "It was under way when this session was copied from another.".to_owned();
        let doubts = started.map(|intent| Hold::InDoubt { call: intent.call, key: intent.key, known: known() });
        let holds: Vec<_> = doubts.chain(incomplete.then_some(Hold::Incomplete)).map(Record::Held).collect();
        for record in (cwd != self.state.header.cwd).then_some(Record::Moved(cwd)).into_iter().chain(holds) {
            let entry = Entry { at: System.now(), record };
            self.add(&entry.encode(), &entry);
        }
        self.commit().await
    }

    /// One transaction, so that a crash cannot leave a shorter history that looks whole.
    async fn commit(mut self) -> Result<State, Error> {
        self.journal.submit(Batch { note: Some(self.state.listing().note()), ..self.batch }, Urgency::Now);
        self.journal.flush().await?;
        Ok(self.state)
    }
}
