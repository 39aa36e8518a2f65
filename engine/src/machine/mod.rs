//! The pure core: (state, input) to (records, actions), with no clock, randomness or IO.
//!
//! After each input the machine makes every move that the state allows. A call with an intent, no outcome and no
//! activity in this process is what a crash leaves, so recovery is one of those moves and not a second code path.

mod answers;
mod calls;
mod compaction;
mod recovery;
mod requests;
mod runs;
mod setup;
mod user;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use oncely_tools::{Evidence, FileChange, Key, Nonce, Output, Spec};

pub(crate) use self::answers::pick;
pub use self::answers::{Answer, Decision};
pub use self::runs::{Admission, Submission};
use crate::{
    CallId, Context, Entry, Failure, Intent, Millis, ModelInfo, Node, Record, Refusal, Reply, Rules, State, Thinking,
};

/// What the host offers, as far as decisions depend on it.
#[derive(Debug, Clone, Default)]
pub(crate) struct Setup {
    pub prompt: String,
    pub tools: Vec<Spec>,
    /// Tools that the model may not call, but whose open calls can still be inspected.
    pub retired: Vec<Spec>,
    /// Tools that are declared to the model only once a call has offered them.
    pub deferred: Vec<String>,
    /// Whether to send an [`Action::Consult`] before each request.
    pub consults: bool,
    /// The chosen model, then its fallbacks.
    pub models: Vec<ModelInfo>,
    pub thinking: Thinking,
    pub rules: Arc<Rules>,
}

pub(crate) enum Input {
    Configure(Arc<Setup>),
    Submit(Submission),
    /// Like `Submit`, but leaves a parked session parked.
    Enqueue(Submission),
    Resume,
    Cancel,
    Suspend,
    Answer(Answer),
    Compact(Option<String>),
    Delivered,
    /// Calls of the user's own, and whether the model is to hear of them.
    Act(Vec<(String, String)>, bool),
    /// To this conversation, and whether to take a summary of the branch along.
    Jump(Box<Context>, bool),
    Dequeue,
    KeepRules,
    Name(String),
    /// The input, and records of the host's that stand or fall with it.
    With(Box<Input>, Vec<Record>),
    /// Records that need no decision.
    Keep(Vec<Record>),
    Signal(String, String),
    Noted(CallId, String, Option<String>),
    Offer(String),
    /// The answer to the [`Action::Consult`] at this record.
    Consulted(crate::Seq, Option<String>),
    Changed(CallId, Vec<FileChange>),
    /// An [`Durable::Barrier`] was passed.
    Synced,
    /// An [`Action::Sleep`] is over.
    Woke,
    Streamed(String),
    /// The request is over. Without a failure, a reply that is [`Stop::Aborted`](crate::Stop) was aborted by us.
    Replied(Reply, Option<Failure>),
    Prepared(CallId, Preparation),
    Observed(CallId, Evidence),
    HeldBelow(CallId, Option<crate::HeldBelow>),
}

pub(crate) enum Preparation {
    Ready { plan: Bytes, changes: Vec<FileChange> },
    Failed(Output),
    Denied(Output),
    NeedsApproval,
}

/// All that is needed to hand an attempt to its tool.
#[derive(Debug, Clone)]
pub(crate) struct Attempt {
    pub call: CallId,
    pub tool: String,
    pub args: Arc<str>,
    pub key: Key,
    pub nonce: Nonce,
    pub plan: Bytes,
}

impl Attempt {
    fn of(tool: &str, args: &Arc<str>, Intent { call, key, nonce, plan, .. }: &Intent) -> Self {
        Self { call: *call, tool: tool.into(), args: args.clone(), key: *key, nonce: *nonce, plan: plan.clone() }
    }
}

pub(crate) enum Action {
    /// Asks `model` to continue the session's conversation, or `aside` if there is one.
    Request {
        model: usize,
        max_tokens: u64,
        aside: Option<Box<Context>>,
    },
    AbortRequest,
    /// Asks the hooks for a note on the conversation as it is.
    Consult(crate::Seq),
    Sleep(Duration),
    /// The call may run if the policy's answer is no stricter than `clearance`.
    Prepare {
        attempt: Attempt,
        clearance: crate::Permission,
    },
    /// Drops a prepared call.
    Discard(CallId),
    /// Starts a prepared call that has no effect.
    Read(CallId),
    Inspect(Attempt),
    Reattach(Attempt),
    /// Asks the call to stop, and gives it a while.
    Interrupt(CallId),
    /// Stops attending to the call, at once or after a while, and leaves its intent open.
    Abandon {
        call: CallId,
        at_once: bool,
    },
    /// Done only once this step's records are on disk.
    AfterSync(Durable),
}

pub(crate) enum Durable {
    Start(CallId),
    Release(Attempt),
    SweepSpool,
    Barrier,
}

#[derive(Default)]
pub(crate) struct Step {
    pub entries: Vec<Entry>,
    pub actions: Vec<Action>,
    /// Whether anything waits for these records, or they hold a result that could not be had again.
    pub urgent: bool,
    pub admission: Option<Admission>,
}

/// What this process is doing about a call.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Activity {
    /// Recovery says to try again. `maybe_applied` is so for a keyed call.
    Cleared {
        maybe_applied: bool,
    },
    Preparing {
        key: Key,
        nonce: Nonce,
        repeat: bool,
        maybe_applied: bool,
    },
    Running,
    Recovering,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
enum Mode {
    /// Nothing moves until the host submits or resumes.
    #[default]
    Parked,
    /// Waiting for the record of this restart to reach the disk, so that it counts if recovery crashes too.
    Opening,
    Driving,
    Suspending,
}

/// What a crash forgets.
#[derive(Default)]
struct Live {
    mode: Mode,
    calls: BTreeMap<CallId, Activity>,
    request: Option<requests::InFlight>,
    sleep: requests::Sleep,
    /// Whether the sleep covers the whole wait, rather than ending at the run's time limit.
    slept_in_full: bool,
    /// The setup that the conversation was last brought in line with, and in which epoch.
    adopted: Option<(Arc<Setup>, crate::Seq)>,
    /// A compaction that the user asked for, with their focus.
    compaction: Option<Option<String>>,
    /// Where to jump once the summary in flight, which is of a branch, has come.
    destination: Option<Box<Context>>,
    /// Whether the calls and the request in flight have been told to stop.
    stopping: bool,
    nonces: u64,
    /// The record at which the hooks were asked about the context, until they answer.
    consulting: Option<crate::Seq>,
    /// Whether they have answered for the next request.
    consulted: bool,
}

pub(crate) struct Machine {
    pub state: State,
    /// Why the last compaction that the user asked for gave nothing.
    pub compaction_error: Option<String>,
    setup: Arc<Setup>,
    /// Drawn at each open, so that a restored backup cannot reuse a key.
    salt: [u8; 16],
    boot: Option<String>,
    live: Live,
    now: Millis,
    step: Step,
}

impl Machine {
    pub(crate) fn new(state: State, salt: [u8; 16], boot: Option<String>) -> Self {
        let (setup, live, step) = Default::default();
        Self { state, compaction_error: None, setup, salt, boot, live, now: 0, step }
    }

    /// A refusal changes nothing.
    pub(crate) fn step(&mut self, now: Millis, input: Input) -> Result<Step, Refusal> {
        self.now = now;
        self.take(input)?;
        while self.next_move() {}
        Ok(std::mem::take(&mut self.step))
    }

    fn take(&mut self, input: Input) -> Result<(), Refusal> {
        match input {
            Input::With(input, records) => {
                self.take(*input)?;
                if self.step.admission != Some(Admission::Repeated) {
                    self.take(Input::Keep(records))?;
                }
            }
            Input::Keep(records) => records.into_iter().for_each(|record| self.record(record)),
            Input::Signal(..) if self.state.signals.len() >= runs::MAX_QUEUED => {
                return Err(Refusal::QueueFull(runs::MAX_QUEUED));
            }
            Input::Signal(name, payload) => self.record(Record::Signalled { name, payload }),
            Input::Noted(call, name, value) => self.record(Record::Noted { call, name, value }),
            Input::Offer(tool) => {
                self.record(Record::Offered(tool));
                self.live.adopted = None;
            }
            Input::Consulted(at, note) => self.consulted(at, note),
            Input::Configure(setup) => self.configure(setup)?,
            Input::Submit(submission) => self.step.admission = Some(self.submit(submission, true)?),
            Input::Enqueue(submission) => self.step.admission = Some(self.submit(submission, false)?),
            Input::Resume => self.resume()?,
            Input::Cancel => self.cancel(),
            Input::Suspend => self.suspend(),
            Input::Answer(answer) => self.answer(answer)?,
            Input::Compact(focus) => self.ask_for_compaction(focus)?,
            Input::Delivered => self.delivered(),
            Input::Act(calls, told) => self.act_for_user(calls, told)?,
            Input::Jump(context, summarise) => self.jump(context, summarise)?,
            Input::KeepRules => self.adopt_rules(),
            Input::Dequeue => self.dequeue(),
            Input::Name(name) => self.record(Record::Named(name)),
            Input::Changed(call, changes) => self.record(Record::Changed { call, changes }),
            Input::Synced => self.opened(),
            Input::Woke => self.live.sleep = requests::Sleep::Over,
            Input::Streamed(text) => self.record(Record::Streamed(text)),
            Input::Replied(reply, failure) => self.replied(reply, failure),
            Input::Prepared(call, preparation) => self.prepared(call, preparation),
            Input::Observed(call, evidence) => self.observed(call, evidence),
            Input::HeldBelow(call, below) => self.held_below(call, below),
        }
        Ok(())
    }

    /// Whether nothing more will happen without the host.
    pub(crate) fn is_idle(&self) -> bool {
        !self.has_work_in_flight()
            && self.live.consulting.is_none()
            && self.live.sleep != requests::Sleep::Asleep
            && self.live.mode != Mode::Opening
    }

    /// Whether it is at work on nothing but a pause before a request, or calls that are `waiting`.
    pub(crate) fn only_waits(&self, waiting: impl Fn(CallId) -> bool) -> bool {
        let Live { mode, request, consulting, calls, .. } = &self.live;
        *mode == Mode::Driving
            && request.is_none()
            && consulting.is_none()
            && self.ending().is_none()
            && calls.keys().copied().all(waiting)
    }

    fn is_between_runs(&self) -> bool {
        let State { hold, batch, .. } = &self.state;
        hold.is_none() && batch.is_none() && self.state.active_run().is_none() && self.live.request.is_none()
    }

    pub(crate) fn is_compacting(&self) -> bool {
        matches!(self.live.request, Some(requests::InFlight { summary: Some(_), .. }))
    }

    fn has_work_in_flight(&self) -> bool {
        self.live.request.is_some()
            || self.live.calls.values().any(|activity| !matches!(activity, Activity::Cleared { .. }))
    }

    fn record(&mut self, record: Record) {
        // Held back until now, so that a session that nothing is asked of leaves no trace.
        if self.state.seq == 0 && !matches!(record, Record::Created(_)) {
            self.record(Record::Created(self.state.header.clone()));
        }
        let entry = Entry { at: self.now, record };
        self.state.apply(&entry);
        self.step.entries.push(entry);
    }

    fn add_node(&mut self, node: Node) {
        self.record(Record::Node { parent: self.state.context.leaf, node });
    }

    fn act(&mut self, action: Action) {
        self.step.urgent |= matches!(action, Action::AfterSync(Durable::Start(_) | Durable::Barrier));
        self.step.actions.push(action);
    }

    /// A value that differs by session, open, `purpose` and `numbers`.
    fn derive(&self, purpose: &str, numbers: [u64; 2]) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new();
        hasher.update(self.state.header.id.as_bytes()).update(&self.salt).update(purpose.as_bytes());
        hasher.update(numbers.map(u64::to_le_bytes).as_flattened()).finalize()
    }
}
