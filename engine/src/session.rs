use std::path::{Path, PathBuf};
use std::sync::Arc;

use oncely_store::{Cursor, Store};
use tokio::sync::{mpsc, oneshot};
use tracing::Instrument;
use uuid::Uuid;

use crate::driver::{Callback, Condition, Driver};
use crate::machine::{Input, Machine};
use crate::{
    Admission, Agent, Context, End, Entries, Error, Events, Header, Host, Listing, Lull, Node, Prompt, Record, Refusal,
    Seq, State, Status, Submission, System, Usage,
};

/// A handle on a session that this process owns. Clones share it, and dropping the last one suspends it.
///
/// Every method returns only once what it did, and what it reports, is on disk.
#[derive(Clone)]
pub struct Session {
    id: Uuid,
    store: Store,
    commands: mpsc::UnboundedSender<Callback>,
    /// See [`recording`](Self::recording).
    rider: Option<Arc<Record>>,
}

const NOW: Option<Condition> = None;
const WHEN_IDLE: Option<Condition> = Some(|driver| driver.machine.is_idle());

/// Where a session has come to rest.
#[derive(Debug, Clone, PartialEq)]
pub struct Rest {
    /// [`Status::Running`] here means that the session is suspended, or was never resumed.
    pub status: Status,
    /// The text of the run's last reply.
    pub answer: String,
    /// What the run used.
    pub usage: Usage,
    /// The end of the journal, whose hash vouches for all of it.
    pub head: Cursor,
}

impl Rest {
    /// Whether the task ran to its end.
    pub fn is_done(&self) -> bool {
        self.status == Status::Ended(End::Done)
    }
}

/// A session id that is the same whenever `bytes` are.
pub fn id_from(bytes: &[u8]) -> Uuid {
    uuid::Builder::from_random_bytes(*blake3::hash(bytes).as_bytes().first_chunk().expect("32 bytes")).into_uuid()
}

/// A session's spool and archive folders, given the folder of its store.
pub fn folders(folder: &Path, id: Uuid) -> [PathBuf; 2] {
    ["spool", "archive"].map(|kind| folder.join(format!("{id}.{kind}")))
}

impl Session {
    /// Starts a session in `store`, working in `cwd`. Nothing is written until it is asked to do something.
    /// Like every constructor, this must be called within a tokio runtime.
    pub fn create(store: &Store, name: Option<&str>, cwd: impl Into<PathBuf>) -> Result<Self, Error> {
        let header = Header { id: Uuid::new_v4(), name: name.map(String::from), cwd: cwd.into(), parent: None };
        Self::on_host(store, header, Arc::new(System))
    }

    /// Takes over session `id`. Nothing moves until [`resume`](Self::resume) or [`submit`](Self::submit).
    pub fn open(store: &Store, id: Uuid) -> Result<Self, Error> {
        let journal = store.journal(id.as_u128())?;
        Ok(Self::spawn(store, journal, State::load(store, id)?, Arc::new(System)))
    }

    /// Opens this store's session of this name, or creates it in the current folder, and gives it `agent`.
    pub async fn named(store: &Store, name: &str, agent: &Agent) -> Result<Self, Error> {
        let id = id_from(name.as_bytes());
        let session = Self::on_host(
            store,
            Header { id, name: Some(name.into()), cwd: ".".into(), parent: None },
            Arc::new(System),
        )?;
        session.configure(agent).await.map(|()| session)
    }

    /// Resumes every interrupted session in `store` with the agent that `agent_for` gives. Keep the handles.
    pub async fn resume_all(store: &Store, agent_for: impl Fn(&Listing) -> Agent) -> Result<Vec<Self>, Error> {
        let listings = Listing::all(store)?;
        let is_due = |listing: &&Listing| listing.is_unfinished() && !listing.header.is_sub_agent_in(store);
        let resume = |listing: &Listing| {
            let (session, agent) = (Self::open(store, listing.header.id), agent_for(listing));
            async move {
                let session = session?;
                session.configure(&agent).await?;
                session.resume().await.map(|()| session)
            }
        };
        futures_util::future::try_join_all(listings.iter().filter(is_due).map(resume)).await
    }

    /// Opens the session with `header`'s id, or creates it, with `host`'s clock and randomness.
    pub fn on_host(store: &Store, mut header: Header, host: Arc<dyn Host>) -> Result<Self, Error> {
        let journal = store.journal(header.id.as_u128())?;
        header.cwd = std::path::absolute(&header.cwd).unwrap_or(header.cwd);
        let state = if journal.cursor().seq == 0 {
            State { header, ..State::default() }
        } else {
            State::load(store, header.id)?
        };
        Ok(Self::spawn(store, journal, state, host))
    }

    fn spawn(store: &Store, journal: oncely_store::Journal, state: State, host: Arc<dyn Host>) -> Self {
        let (id, (commands, inbox)) = (state.header.id, mpsc::unbounded_channel());
        let driver = Driver::new(Machine::new(state, host.random(), host.boot_id()), journal, host, store);
        tokio::spawn(driver.run(inbox).instrument(tracing::info_span!("session", %id)));
        Self { id, store: store.clone(), commands, rider: None }
    }

    /// The session's id.
    pub fn id(&self) -> Uuid {
        self.id
    }

    /// The store that it is in.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Runs `work` on the driver, now or once `condition` holds, and answers when the disk has caught up with it.
    async fn ask<T: Send + 'static>(
        &self,
        condition: Option<Condition>,
        work: impl FnOnce(&mut Driver) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let ((reply, replied), waiting) = (oneshot::channel(), Arc::new(()));
        let wanted = Arc::downgrade(&waiting);
        let command: Callback = Box::new(move |driver| match driver {
            Ok(driver) => {
                let result = work(driver);
                driver.after_sync(Box::new(|synced| drop(reply.send(synced.and(result)))));
            }
            Err(error) => drop(reply.send(Err(error))),
        });
        let command: Callback = if let Some(condition) = condition {
            Box::new(move |driver| match driver {
                Ok(driver) => driver.when(condition, command, wanted),
                Err(error) => command(Err(error)),
            })
        } else {
            command
        };
        self.commands.send(command).map_err(|_| Error::Stopped)?;
        replied.await.map_err(|_| Error::Stopped)?
    }

    async fn step(&self, input: Input) -> Result<Option<Admission>, Error> {
        let input = Input::With(Box::new(input), Vec::from_iter(self.rider.as_deref().cloned()));
        self.ask(NOW, |driver| driver.step(input).inspect(|_| driver.pass_signals_on())).await
    }

    pub(crate) async fn input(&self, input: Input) -> Result<(), Error> {
        self.step(input).await.map(drop)
    }

    /// A handle that commits a [`Record::Application`] in the same transaction as each prompt, answer, signal, resume or
    /// cancel that it is given, unless that is refused or is a repeat.
    pub fn recording(&self, kind: impl Into<String>, data: impl Into<String>) -> Self {
        Self { rider: Some(Arc::new(Record::Application { kind: kind.into(), data: data.into() })), ..self.clone() }
    }

    /// Gives the session its model, tools and rules. A run under way takes them up at its next step.
    pub async fn configure(&self, agent: &Agent) -> Result<(), Error> {
        let agent = agent.clone();
        self.ask(NOW, |driver| driver.configure(agent)).await
    }

    /// Hands in a prompt. The model may already be answering when this returns.
    pub async fn submit(&self, submission: impl Into<Submission>) -> Result<Admission, Error> {
        Ok(self.step(Input::Submit(submission.into())).await?.expect("a submission is admitted or refused"))
    }

    /// Journals the agent's rules now, which otherwise waits for the next run.
    pub async fn keep_rules(&self) -> Result<(), Error> {
        self.input(Input::KeepRules).await
    }

    /// Stores a prompt without setting the session going. [`resume`](Self::resume) will, in this process or another.
    pub async fn enqueue(&self, submission: impl Into<Submission>) -> Result<(), Error> {
        self.input(Input::Enqueue(submission.into())).await
    }

    /// [`submit`](Self::submit), then [`rest`](Self::rest). With a request id, the result is that of its own run.
    pub async fn prompt(&self, submission: impl Into<Submission>) -> Result<Rest, Error> {
        let submission = submission.into();
        let request_id = submission.request_id.clone();
        self.submit(submission).await?;
        match request_id {
            Some(id) => self.rest_of(&id).await,
            None => self.rest().await,
        }
    }

    /// Goes on with a run that was interrupted, failed or reached a limit. It does nothing if there is none.
    pub async fn resume(&self) -> Result<(), Error> {
        self.input(Input::Resume).await
    }

    /// Waits until the session has finished, is held or is suspended.
    pub async fn rest(&self) -> Result<Rest, Error> {
        self.ask(WHEN_IDLE, |driver| Ok(driver.rest())).await
    }

    /// Waits until the session is at rest, or only waits for a signal or for a time more than five seconds away.
    /// It can then be closed, and resumed when that has come.
    pub async fn lull(&self) -> Result<Lull, Error> {
        self.ask(Some(|driver| driver.lull().is_some()), |driver| Ok(driver.lull().unwrap_or(Lull::Until(0)))).await
    }

    /// Like [`rest`](Self::rest), but reports on the run that had this request id, if that is over.
    pub async fn rest_of(&self, request_id: &str) -> Result<Rest, Error> {
        let id = request_id.to_owned();
        let current = move |driver: &mut Driver| {
            let run = driver.machine.state.run.as_ref();
            Ok(run.filter(|run| run.origin.request_id == Some(id)).map(|_| driver.rest()))
        };
        self.ask(WHEN_IDLE, current).await?.map_or_else(|| Self::rest_in(&self.store, self.id, request_id), Ok)
    }

    /// What the records of session `id` say about the run that had this request id. It need not be open.
    pub fn rest_in(store: &Store, id: Uuid, request_id: &str) -> Result<Rest, Error> {
        let is_it = |origin: &crate::Origin| origin.request_id.as_deref() == Some(request_id);
        let (mut state, mut inside, mut steering, head) = (State::default(), false, None, Cursor::start(id.as_u128()));
        // A message that was queued and never started was cancelled.
        let mut rest =
            Rest { status: Status::Ended(End::Cancelled), answer: String::new(), usage: Usage::default(), head };
        for entry in Entries::all(store, id)? {
            let (cursor, entry) = entry?;
            state.apply(&entry);
            rest.head = cursor;
            match entry.record {
                Record::RunStarted(origin) => inside = is_it(&origin),
                Record::Queued(prompt) if is_it(&prompt.origin) => steering = Some(cursor.seq),
                Record::Node { node: Node::User { queued, .. }, .. } => {
                    inside |= queued.is_some() && queued == steering
                }
                Record::Node { node: Node::Reply(reply), .. } if inside => {
                    rest.answer = reply.text();
                    rest.usage += reply.usage;
                }
                Record::RunEnded(end) if inside => rest.status = Status::Ended(end),
                _ => {}
            }
        }
        if (inside && state.active_run().is_some()) || state.queue.iter().any(|(_, prompt)| is_it(&prompt.origin)) {
            rest.status = state.status();
        }
        Ok(rest)
    }

    /// Cancels the run, its running calls and all queued messages. Partial output is kept.
    pub async fn cancel(&self) -> Result<(), Error> {
        self.input(Input::Cancel).await
    }

    /// Stops driving the run and leaves it for [`resume`](Self::resume). A running command goes on under its keeper.
    pub async fn suspend(&self) -> Result<(), Error> {
        self.input(Input::Suspend).await
    }

    /// Sends a signal to the call that waits for one of this name, now or later. At most 1,000 wait to be taken.
    pub async fn signal(&self, name: impl Into<String>, payload: impl Into<String>) -> Result<(), Error> {
        self.input(Input::Signal(name.into(), payload.into())).await
    }

    /// Commits a [`Record::Application`].
    pub async fn record(&self, kind: impl Into<String>, data: impl Into<String>) -> Result<(), Error> {
        self.input(Input::Keep(vec![Record::Application { kind: kind.into(), data: data.into() }])).await
    }

    /// Summarises the older part of the conversation now, with an optional `focus`.
    pub async fn compact(&self, focus: Option<String>) -> Result<(), Error> {
        self.summarising(Input::Compact(focus)).await
    }

    /// Waits for any summary that `input` asks for.
    async fn summarising(&self, input: Input) -> Result<(), Error> {
        self.input(input).await?;
        let error = self.ask(WHEN_IDLE, |driver| Ok(driver.machine.compaction_error.take())).await?;
        error.map_or(Ok(()), |why| Err(Refusal::NotCompacted(why).into()))
    }

    /// Makes tool calls on the user's own behalf, as durably as the model's, and gives their node. The policy does not
    /// apply to them. With `told`, the model hears of them and their results. Wait for those with [`rest`](Self::rest).
    pub async fn act(&self, calls: Vec<(String, serde_json::Value)>, told: bool) -> Result<Seq, Error> {
        let input = Input::Act(calls.into_iter().map(|(tool, args)| (tool, args.to_string())).collect(), told);
        self.ask(NOW, |driver| driver.step(input).map(|_| driver.machine.state.context.leaf.unwrap_or(0))).await
    }

    /// Finishes calls of the user's own that a crash left open.
    pub async fn finish_actions(&self) -> Result<Rest, Error> {
        self.input(Input::Act(Vec::new(), false)).await?;
        self.rest().await
    }

    /// Continues the conversation from node `to`, or from its very start. With `summarise`, the model gets a summary
    /// of the branch that is left. That branch stays in the journal and the audit.
    pub async fn jump(&self, to: Option<Seq>, summarise: bool) -> Result<(), Error> {
        self.summarising(Input::Jump(Box::new(Context::at(&self.store, self.id, to)?), summarise)).await
    }

    /// Takes back the messages that are still queued.
    pub async fn dequeue(&self) -> Result<Vec<Prompt>, Error> {
        self.ask(NOW, |driver| {
            let queued = driver.machine.state.queue.iter().map(|(_, prompt)| prompt.clone()).collect();
            driver.step(Input::Dequeue).map(|_| queued)
        })
        .await
    }

    /// Names the session. It keeps any name that it was created under.
    pub async fn rename(&self, name: impl Into<String>) -> Result<(), Error> {
        self.input(Input::Name(name.into())).await
    }

    /// Records that the answer has reached whoever asked, so that the same prompt is now a new task.
    pub async fn mark_delivered(&self) -> Result<(), Error> {
        self.input(Input::Delivered).await
    }

    /// Looks at the session's state.
    pub async fn read<T: Send + 'static>(&self, look: impl FnOnce(&State) -> T + Send + 'static) -> Result<T, Error> {
        self.ask(NOW, |driver| Ok(look(&driver.machine.state))).await
    }

    /// Whether the session is at work, and whether that work is a summary.
    pub async fn activity(&self) -> Result<(bool, bool), Error> {
        self.ask(NOW, |driver| Ok((!driver.machine.is_idle(), driver.machine.is_compacting()))).await
    }

    /// Subscribes to what happens from now on.
    pub async fn events(&self) -> Result<Events, Error> {
        Ok(self.read_and_subscribe(|_| ()).await?.1)
    }

    /// [`read`](Self::read) and [`events`](Self::events) with nothing happening in between.
    pub async fn read_and_subscribe<T: Send + 'static>(
        &self,
        look: impl FnOnce(&State) -> T + Send + 'static,
    ) -> Result<(T, Events), Error> {
        let (seen, (cursor, live)) =
            self.ask(NOW, |driver| Ok((look(&driver.machine.state), driver.subscribe()))).await?;
        Ok((seen, Events { store: self.store.clone(), id: self.id, live, cursor, missed: None, in_step: true }))
    }

    /// Subscribes to every entry after `cursor` and then to what happens from now on.
    pub async fn events_after(&self, cursor: Cursor) -> Result<Events, Error> {
        let events = self.events().await?;
        Ok(Events { cursor, missed: Some(Entries::after(&self.store, self.id, cursor)?), ..events })
    }

    /// Suspends any run and lets go of the session, so that it can be opened again. Other handles stop working.
    pub async fn close(&self) -> Result<(), Error> {
        self.suspend().await?;
        self.ask(WHEN_IDLE, |driver| {
            driver.close();
            Ok(())
        })
        .await?;
        self.commands.closed().await;
        Ok(())
    }
}
