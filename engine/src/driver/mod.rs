//! The task that runs one session: it feeds the machine, commits what that records, and then acts.

mod calls;
mod line;
mod lull;
mod stream;

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, Weak};

use oncely_store::{Batch, Cursor, Journal, Store, Synced, Urgency};
use oncely_tools::points::Point;
use oncely_tools::{BoxFuture, Evidence};
use tokio::sync::{broadcast, mpsc};
use tokio::time::Sleep;

use self::calls::{Calls, Report};
pub(crate) use self::line::Line;
pub use self::lull::Lull;
use self::stream::{Streaming, Streams};
use crate::machine::{Action, Durable, Input, Machine, Preparation};
use crate::{Admission, Agent, Error, Event, Host, Node, Record, Rest, Seq, Status};

/// Events that a subscriber may fall behind by before it reads from the store instead.
const EVENT_BUFFER: usize = 256;
/// Bytes of records that may wait for the disk before the run does.
const MAX_BACKLOG: u64 = 8 << 20;
/// Bytes of records after which the state is saved, if a summary has made it small.
const CHECKPOINT_INTERVAL: u64 = 2 << 20;

/// Called with the driver once some records are on disk, or with the reason why they never will be.
pub(crate) type Callback = Box<dyn FnOnce(Result<&mut Driver, Error>) + Send>;

pub(crate) type Condition = fn(&Driver) -> bool;

enum Deferred {
    Durable(Durable),
    Event(Event),
    Call(Callback),
    Reach(Point),
    Nothing,
}

pub(crate) struct Driver {
    pub machine: Machine,
    pub store: Store,
    journal: Journal,
    host: Arc<dyn Host>,
    calls: Calls,
    streams: Streams,
    sleep: Option<Pin<Box<Sleep>>>,
    /// Each waits for its record to be on disk. One queue keeps events, releases and effects in order.
    deferred: VecDeque<(Seq, Deferred)>,
    events: Option<broadcast::Sender<Event>>,
    /// Each is dropped once whoever waits has let go of the other end of its `Weak`.
    waiters: Vec<(Condition, Callback, Weak<()>)>,
    was_idle: bool,
    listed: Option<(Status, usize)>,
    checkpointed: u64,
    /// For the next step's transaction.
    blobs: Vec<bytes::Bytes>,
    /// For the transactions that commit these calls' outcomes.
    attached: Vec<(crate::CallId, Record)>,
    listeners: Vec<line::Listener>,
    sleepers: Vec<line::Sleeper>,
    consultation: Option<BoxFuture<'static, Input>>,
    /// The span of the run under way.
    run: tracing::Span,
    closing: bool,
}

impl Driver {
    pub(crate) fn new(machine: Machine, journal: Journal, host: Arc<dyn Host>, store: &Store) -> Self {
        let header = &machine.state.header;
        Self {
            calls: Calls::new(header, &store.folder()),
            store: store.clone(),
            attached: Vec::new(),
            listeners: Vec::new(),
            consultation: None,
            run: tracing::Span::none(),
            streams: Streams::default(),
            listed: None,
            checkpointed: 0,
            machine,
            journal,
            host,
            sleep: None,
            deferred: VecDeque::new(),
            events: None,
            waiters: Vec::new(),
            sleepers: Vec::new(),
            was_idle: true,
            blobs: Vec::new(),
            closing: false,
        }
    }

    /// Runs until it is closed or its last handle is dropped, either of which suspends the session.
    pub(crate) async fn run(mut self, mut commands: mpsc::UnboundedReceiver<Callback>) {
        let error = match self.serve(&mut commands).await {
            // The journal is let go before the channel closes, so whoever waits for that can open the session.
            Ok(()) => return drop(self),
            Err(error) => Error::from(error),
        };
        // Memory is ahead of the disk, so nothing more may happen.
        let Self { deferred, waiters, .. } = { self };
        let waiting = deferred.into_iter().filter_map(|(_, deferred)| match deferred {
            Deferred::Call(callback) => Some(callback),
            Deferred::Durable(_) | Deferred::Event(_) | Deferred::Reach(_) | Deferred::Nothing => None,
        });
        waiting
            .chain(waiters.into_iter().map(|(_, callback, _)| callback))
            .for_each(|callback| callback(Err(error.clone())));
        while let Some(command) = commands.recv().await {
            command(Err(error.clone()));
        }
    }

    async fn serve(&mut self, commands: &mut mpsc::UnboundedReceiver<Callback>) -> Result<(), oncely_store::Error> {
        while !(self.closing && self.machine.is_idle() && self.deferred.is_empty()) {
            let awaited = self.deferred.front().map(|(seq, _)| *seq);
            let keeping_up = self.journal.backlog() < MAX_BACKLOG;
            tokio::select! {
                biased;
                synced = self.journal.synced(awaited.unwrap_or(0)), if awaited.is_some() => self.on_synced(synced?),
                command = commands.recv(), if !self.closing => match command {
                    Some(command) => command(Ok(self)),
                    None => self.close(),
                },
                report = self.calls.next(), if keeping_up => self.on_report(report),
                streaming = self.streams.next(), if keeping_up => match streaming {
                    Streaming::Delta(delta) => self.emit(|| Event::Delta(delta)),
                    Streaming::Text(text) => self.feed(Input::Streamed(text)),
                    Streaming::Over(reply, failure) => self.feed(Input::Replied(reply, failure)),
                },
                answer = async { self.consultation.as_mut().expect("guarded").await }, if self.consultation.is_some() => {
                    self.consultation = None;
                    self.feed(answer);
                }
                () = async { self.sleep.as_mut().expect("guarded").await }, if self.sleep.is_some() => {
                    self.sleep = None;
                    self.feed(Input::Woke);
                }
            }
            self.note_idleness();
        }
        Ok(())
    }

    pub(crate) fn rest(&self) -> Rest {
        let (state, head) = (&self.machine.state, self.journal.cursor());
        let (answer, usage) = state.run.as_ref().map(|run| (run.answer.clone(), run.usage)).unwrap_or_default();
        Rest { status: state.status(), answer, usage, head }
    }

    pub(crate) fn agent(&self) -> &Agent {
        &self.calls.agent
    }

    pub(crate) fn close(&mut self) {
        self.closing = true;
        self.feed(Input::Suspend);
    }

    pub(crate) fn configure(&mut self, agent: Agent) -> Result<(), Error> {
        let (calls, streams) = (self.calls.agent.clone(), self.streams.agent.clone());
        (self.calls.agent, self.streams.agent) = (agent.clone(), agent.clone());
        let configured = self.step(Input::Configure(agent.setup));
        if configured.is_err() {
            (self.calls.agent, self.streams.agent) = (calls, streams);
        }
        configured.map(drop)
    }

    /// For inputs that cannot be refused.
    fn feed(&mut self, input: Input) {
        self.step(input).ok();
    }

    pub(crate) fn step(&mut self, mut input: Input) -> Result<Option<Admission>, Error> {
        // Results come in this form, and their call may have replaced a token.
        if matches!(input, Input::With(..)) {
            self.calls.agent.refresh_secrets();
        }
        mask(&mut input, &self.calls.agent.environment.secrets);
        let now = self.host.now();
        let step = self.machine.step(now, input)?;
        let is_prompt = step.admission.is_some();
        if is_prompt {
            Point::BeforePromptCommit.reach();
        }
        let mut batch = Batch { blobs: std::mem::take(&mut self.blobs), ..Batch::default() };
        let mut summarised = false;
        let new_run = step.entries.iter().any(|entry| matches!(entry.record, Record::RunStarted(_)));
        let written = !step.entries.is_empty();
        for entry in step.entries {
            let cursor = self.journal.push(&entry.encode());
            match &entry.record {
                Record::Intended(intent) => batch.blobs.append(&mut self.calls.take_blobs(intent.call)),
                Record::RunEnded(_) => self.defer(Deferred::Reach(Point::AfterRunEndCommit)),
                record => {
                    summarised |= matches!(record, Record::Node { node: Node::Summary(_), .. } | Record::Jumped(_))
                }
            }
            self.emit(|| Event::Committed(cursor, Arc::new(entry)));
        }
        if written {
            self.add_caches(&mut batch, summarised);
            self.journal.submit(batch, if step.urgent { Urgency::Now } else { Urgency::Soon });
            // Even with nothing else waiting, a failed commit must stop the session.
            self.defer(if is_prompt { Deferred::Reach(Point::AfterPromptCommit) } else { Deferred::Nothing });
        }
        let at_work = self.machine.state.active_run().filter(|_| !self.machine.is_idle()).map(|run| run.seq);
        if at_work.is_none() || self.run.is_none() || new_run {
            self.run = at_work.map_or_else(tracing::Span::none, |record| tracing::info_span!("run", record));
        }
        self.run.clone().in_scope(|| step.actions.into_iter().for_each(|action| self.act(action)));
        Ok(step.admission)
    }

    fn add_caches(&mut self, batch: &mut Batch, summarised: bool) {
        let state = &self.machine.state;
        let listed = Some((state.status(), state.doubts.len()));
        if self.listed != listed || !state.driven || state.active_run().is_none() {
            (self.listed, batch.note) = (listed, Some(state.listing().note()));
        }
        let bytes = self.journal.cursor().bytes();
        if summarised && bytes - self.checkpointed >= CHECKPOINT_INTERVAL {
            (self.checkpointed, batch.checkpoint) = (bytes, Some(state.checkpoint()));
        }
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Request { model, max_tokens, aside } => {
                self.streams.start(&self.machine.state, model, max_tokens, aside.as_deref());
            }
            Action::Consult(at) => {
                let (hooks, context) = (self.agent().hooks.clone(), self.machine.state.context.clone());
                self.consultation = Some(Box::pin(async move { Input::Consulted(at, hooks.context(&context).await) }));
            }
            Action::AbortRequest => self.streams.abort(),
            Action::Sleep(duration) => self.sleep = Some(Box::pin(tokio::time::sleep(duration))),
            Action::Prepare { attempt, clearance } => {
                self.calls.prepare(attempt, clearance, self.machine.state.rules.clone())
            }
            Action::Discard(call) | Action::Abandon { call, at_once: true } => self.calls.forget(call),
            Action::Abandon { call, at_once: false } => self.calls.hurry(call),
            Action::Read(call) => self.calls.start_reading(call),
            Action::Inspect(attempt) => self.calls.inspect(attempt, false),
            Action::Reattach(attempt) => self.calls.inspect(attempt, true),
            Action::Interrupt(call) => self.calls.interrupt(call),
            Action::AfterSync(durable) => self.defer(Deferred::Durable(durable)),
        }
    }

    fn on_report(&mut self, report: Report) {
        match report {
            Report::Prepared(call, preparation) => {
                if matches!(preparation, Preparation::Ready { .. }) {
                    Point::BeforeIntentCommit.reach();
                }
                self.feed(Input::Prepared(call, preparation));
            }
            Report::Ran(call, evidence) => self.observe(Point::BeforeOutcomeCommit, call, evidence),
            Report::Inspected(call, evidence) => self.observe(Point::EvidenceGathered, call, evidence),
            Report::Progress(call, mut output) => {
                self.calls.agent.environment.secrets.mask_text(&mut output);
                self.emit(|| Event::Progress(call, output));
            }
            Report::Asked(_, work) => work(self),
            Report::Changed(call, changes, blobs) => {
                self.blobs = blobs;
                self.feed(Input::Changed(call, changes));
            }
        }
    }

    fn observe(&mut self, point: Point, call: crate::CallId, evidence: Evidence) {
        point.reach();
        let attached = self.attached.extract_if(.., |(owner, _)| *owner == call).map(|(_, record)| record);
        // A call that has no result yet will attach them again.
        let has_result = matches!(evidence, Evidence::Finished(_) | Evidence::Cancelled(_));
        let attached = attached.filter(|_| has_result).collect();
        self.feed(Input::With(Box::new(Input::Observed(call, evidence)), attached));
    }

    fn defer(&mut self, deferred: Deferred) {
        self.deferred.push_back((self.journal.cursor().seq, deferred));
    }

    fn on_synced(&mut self, synced: Synced) {
        while let Some((seq, deferred)) = self.deferred.pop_front_if(|(seq, _)| synced.covers(*seq)) {
            match deferred {
                Deferred::Durable(Durable::Start(call)) => {
                    self.run.in_scope(|| self.calls.start_effect(call, seq, synced))
                }
                Deferred::Durable(Durable::Release(attempt)) => {
                    Point::AfterOutcomeCommit.reach();
                    self.calls.release(attempt);
                }
                Deferred::Durable(Durable::SweepSpool) if self.machine.state.batch.is_none() => {
                    self.calls.sweep_spool()
                }
                Deferred::Durable(Durable::Barrier) => {
                    Point::RecoveryBegun.reach();
                    self.feed(Input::Synced);
                }
                Deferred::Event(event) => drop(self.events.as_ref().map(|events| events.send(event))),
                Deferred::Call(callback) => callback(Ok(self)),
                Deferred::Reach(point) => point.reach(),
                Deferred::Durable(Durable::SweepSpool) | Deferred::Nothing => {}
            }
        }
    }

    fn emit(&mut self, event: impl FnOnce() -> Event) {
        if self.events.as_ref().is_some_and(|events| events.receiver_count() > 0) {
            self.defer(Deferred::Event(event()));
        }
    }

    /// The place from which the receiver will get entries, once all before it is on disk.
    pub(crate) fn subscribe(&mut self) -> (Cursor, broadcast::Receiver<Event>) {
        let events = self.events.get_or_insert_with(|| broadcast::Sender::new(EVENT_BUFFER));
        (self.journal.cursor(), events.subscribe())
    }

    /// Calls back once all that has been recorded is on disk.
    pub(crate) fn after_sync(&mut self, callback: Callback) {
        self.journal.hurry();
        self.defer(Deferred::Call(callback));
    }

    /// Calls back, before any commit is awaited, once `condition` holds.
    pub(crate) fn when(&mut self, condition: Condition, callback: Callback, wanted: Weak<()>) {
        self.waiters.retain(|(.., wanted)| wanted.strong_count() > 0);
        self.waiters.push((condition, callback, wanted));
    }

    fn note_idleness(&mut self) {
        let idle = self.machine.is_idle();
        if idle {
            self.sleep = None;
            if !self.was_idle {
                self.emit(|| Event::Idle);
            }
        }
        for (condition, callback, wanted) in std::mem::take(&mut self.waiters) {
            if condition(self) { callback(Ok(self)) } else { self.waiters.push((condition, callback, wanted)) }
        }
        self.was_idle = idle;
    }
}

/// All text from outside passes here before it can be recorded, sent or shown.
fn mask(input: &mut Input, secrets: &oncely_tools::Secrets) {
    match input {
        _ if secrets.is_empty() => {}
        Input::With(input, _) => mask(input, secrets),
        Input::Signal(_, text) | Input::Noted(_, _, Some(text)) | Input::Consulted(_, Some(text)) => {
            secrets.mask_text(text)
        }
        Input::Configure(setup) => secrets.mask_text(&mut Arc::make_mut(setup).prompt),
        Input::Submit(submission) | Input::Enqueue(submission) => {
            submission.messages.iter_mut().for_each(|message| secrets.mask_content(message))
        }
        Input::Answer(crate::Answer { note: text, .. }) | Input::Compact(text) => {
            text.iter_mut().for_each(|text| secrets.mask_text(text));
        }
        Input::Replied(_, Some(crate::Failure { message: text, .. })) | Input::Observed(_, Evidence::Unknown(text)) => {
            secrets.mask_text(text)
        }
        Input::Prepared(_, Preparation::Failed(output) | Preparation::Denied(output))
        | Input::Observed(_, Evidence::Finished(output) | Evidence::Cancelled(output)) => secrets.mask_output(output),
        Input::Act(calls, _) => calls.iter_mut().for_each(|(_, args)| secrets.mask_text(args)),
        _ => {}
    }
}
