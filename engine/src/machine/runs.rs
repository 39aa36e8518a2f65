//! Starting, stopping and ending runs.

use oncely_tools::{Content, Effect};

use super::requests::Sleep;
use super::{Action, Activity, Attempt, Durable, Machine, Mode};
use crate::{Delivery, End, Hold, Millis, Node, Origin, Prompt, Record, Refusal, Seq, Stop, wording};

/// Deaths of the process at one step before the session is held.
const MAX_CRASHES: u32 = 5;
pub(super) const MAX_QUEUED: usize = 1000;
/// Linux writes dirty pages back within about 35 seconds.
const WRITEBACK: Millis = 60_000;

/// One or more messages from the user. Each after the first is a follow-up.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Submission {
    /// The messages.
    pub messages: Vec<Vec<Content>>,
    /// What to do with the first if a run is under way.
    pub delivery: Delivery,
    /// With a key, the submission is accepted at most once, however often it is sent.
    pub request_id: Option<String>,
}

impl Submission {
    /// Sets [`request_id`](Self::request_id).
    pub fn request_id(self, id: impl Into<String>) -> Self {
        Self { request_id: Some(id.into()), ..self }
    }

    /// Sets [`delivery`](Self::delivery).
    pub fn delivery(self, delivery: Delivery) -> Self {
        Self { delivery, ..self }
    }

    /// What its runs will carry.
    pub fn origin(&self) -> Origin {
        let digest = blake3::hash(&postcard::to_stdvec(&self.messages).expect("content encodes"));
        Origin { digest, request_id: self.request_id.clone() }
    }
}

impl<T: Into<String>> From<T> for Submission {
    fn from(text: T) -> Self {
        Self { messages: vec![vec![Content::Text(text.into())]], ..Self::default() }
    }
}

/// What became of a [`Submission`].
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Admission {
    /// Its run has begun.
    Started,
    /// It waits for the run under way.
    Queued,
    /// Its request id was accepted before. If that work is unfinished, it goes on.
    Repeated,
}

impl Machine {
    pub(super) fn submit(&mut self, submission: Submission, drive: bool) -> Result<Admission, Refusal> {
        if drive {
            self.require_model()?;
        }
        let origin = submission.origin();
        if let Some(id) = &origin.request_id
            && let Some(digest) = self.state.requests.get(id)
        {
            if *digest != origin.digest {
                return Err(Refusal::RequestIdReused(id.clone()));
            }
            let queued = self.state.queue.iter().map(|(_, prompt)| &prompt.origin);
            if drive && queued.chain(self.state.run.as_ref().map(|run| &run.origin)).any(|known| *known == origin) {
                self.resume()?;
            }
            return Ok(Admission::Repeated);
        }
        let is_blank = |part: &Content| matches!(part, Content::Text(text) if text.trim().is_empty());
        if submission.messages.is_empty() || submission.messages.iter().any(|message| message.iter().all(is_blank)) {
            return Err(Refusal::EmptyPrompt);
        }
        if self.state.queue.len() + submission.messages.len() > MAX_QUEUED {
            return Err(Refusal::QueueFull(MAX_QUEUED));
        }
        if drive {
            self.open()
        } else {
            self.adopt_rules()
        }
        let idle = drive && self.state.queue.is_empty() && self.is_between_runs();
        for (position, content) in submission.messages.into_iter().enumerate() {
            let delivery = if position == 0 { submission.delivery } else { Delivery::FollowUp };
            let prompt = Prompt { content, delivery, origin: origin.clone() };
            if idle && position == 0 { self.start_run(prompt, None) } else { self.record(Record::Queued(prompt)) }
        }
        Ok(if idle { Admission::Started } else { Admission::Queued })
    }

    pub(super) fn resume(&mut self) -> Result<(), Refusal> {
        if self.state.batch.as_ref().is_some_and(|batch| batch.by_user) {
            self.open();
        }
        if self.state.queue.is_empty() && !self.state.run.as_ref().is_some_and(|run| run.is_resumable()) {
            return Ok(());
        }
        self.require_model()?;
        self.open();
        if let Some(run) = self.state.run.as_ref().filter(|run| run.end.is_some() && run.is_resumable()) {
            let broke_off = matches!(run.last_word, Some(Stop::Length | Stop::Refused(_)));
            self.record(Record::RunResumed);
            if broke_off {
                self.tell(Some(wording::GO_ON.into()));
            }
        }
        Ok(())
    }

    /// Takes charge of the session. Without an agent it can only wind a run down.
    pub(super) fn open(&mut self) {
        match self.live.mode {
            Mode::Parked => {}
            Mode::Suspending => return self.live.mode = Mode::Driving,
            Mode::Opening | Mode::Driving => return,
        }
        let (unfinished, last_seen) =
            (self.state.active_run().is_some() || self.state.batch.is_some(), self.state.updated);
        let rebooted = self.state.boot.is_some() && self.boot.is_some() && self.state.boot != self.boot;
        let crashed = unfinished && self.state.driven;
        self.record(Record::Opened { boot: self.boot.clone(), crashed });
        let since = last_seen.saturating_sub(WRITEBACK);
        let past = self.state.memory.effects.iter().filter(|past| past.at >= since).map(|past| &past.intent);
        let open = self.state.calls().filter_map(|call| call.intent.as_ref());
        let ran_commands = past.chain(open).any(|intent| intent.effect == Effect::Supervised);
        if rebooted && unfinished && ran_commands {
            self.record(Record::Rebooted { since });
        }
        self.adopt_rules();
        if self.state.hold.is_none() && self.state.active_run().is_some_and(|run| run.crashes >= MAX_CRASHES) {
            self.hold(Hold::CrashLoop);
        }
        self.live.mode = if crashed { Mode::Opening } else { Mode::Driving };
        if crashed {
            self.act(Action::AfterSync(Durable::Barrier));
        }
    }

    /// The crash may have come between a commit and the deletion of the evidence that it made needless.
    pub(super) fn opened(&mut self) {
        if self.live.mode == Mode::Opening {
            self.live.mode = Mode::Driving;
        }
        let settled = self.state.memory.effects.iter().map(|past| Attempt::of(&past.tool, &past.args, &past.intent));
        let superseded = self
            .state
            .calls()
            .flat_map(|call| call.superseded.iter().map(|old| Attempt::of(&call.tool, &call.args, old)));
        for attempt in settled.chain(superseded).collect::<Vec<_>>() {
            self.act(Action::AfterSync(Durable::Release(attempt)));
        }
    }

    pub(super) fn cancel(&mut self) {
        if self.live.compaction.is_some() && self.live.request.is_some() {
            self.act(Action::AbortRequest);
        }
        let running = self.state.active_run().is_some() || self.state.batch.is_some();
        if running {
            self.open();
        }
        if running || !self.state.queue.is_empty() {
            self.record(Record::CancelRequested);
        }
    }

    pub(super) fn suspend(&mut self) {
        if self.live.mode == Mode::Parked {
            return;
        }
        (self.live.mode, self.live.sleep) = (Mode::Suspending, Sleep::Awake);
        if self.live.request.is_some() {
            self.act(Action::AbortRequest);
        }
        for (call, activity) in self.live.calls.clone() {
            // Any other effect ends with this process, so it is worth waiting for.
            let effect = self.state.call(call).and_then(|call| call.intent.as_ref()).map(|intent| intent.effect);
            let acting =
                activity == Activity::Running || (activity == Activity::Recovering && effect == Some(Effect::Stepwise));
            let at_once = !acting || matches!(effect, Some(Effect::ReadOnly | Effect::Supervised));
            if at_once {
                self.live.calls.remove(&call);
            }
            self.act(Action::Abandon { call, at_once });
        }
    }

    pub(super) fn delivered(&mut self) {
        if self.state.run.as_ref().is_some_and(|run| run.end == Some(End::Done) && !run.delivered) {
            self.record(Record::Delivered);
        }
    }

    pub(super) fn hold(&mut self, hold: Hold) {
        self.record(Record::Held(hold));
        self.step.urgent = true;
    }

    /// Why the run must end as soon as its started calls are accounted for.
    pub(super) fn ending(&self) -> Option<End> {
        let replaced = self.state.queue.iter().any(|(_, prompt)| prompt.delivery == Delivery::Replace);
        if let Some(batch) = self.state.batch.as_ref().filter(|batch| batch.by_user) {
            return batch.cancelled.then_some(End::Cancelled);
        }
        match self.state.active_run()? {
            run if run.cancelling => Some(End::Cancelled),
            _ if replaced => Some(End::Superseded),
            _ => None,
        }
    }

    /// Makes one move, and says whether there may be another.
    pub(super) fn next_move(&mut self) -> bool {
        match self.live.mode {
            Mode::Parked | Mode::Opening => return false,
            Mode::Suspending => return self.finish_suspending(),
            Mode::Driving => {}
        }
        let ending = self.ending();
        if let Some(end) = &ending {
            self.stop_work(end);
        }
        if self.live.request.is_some() || self.state.hold.is_some() {
            return false;
        }
        if self.state.batch.is_some() {
            return self.move_calls();
        }
        self.live.stopping = false;
        let Some(run) = self.state.active_run() else { return self.compact_on_request() || self.start_next_run() };
        let steered = self.state.queue.iter().any(|(_, prompt)| prompt.delivery == Delivery::Steer);
        let end = ending.or(match &run.last_word {
            Some(Stop::End) if !steered => Some(End::Done),
            Some(Stop::Length) if !steered => {
                Some(End::Failed("the model's answer was cut off at its output limit".into()))
            }
            Some(Stop::Refused(why)) if !steered => {
                Some(End::Failed(format!("the provider refused to answer ({why})")))
            }
            Some(_) | None => self.limit_reached().map(End::Limit),
        });
        match end {
            Some(end) => self.end_run(end),
            None => return self.move_towards_request(),
        }
        true
    }

    fn finish_suspending(&mut self) -> bool {
        if !self.has_work_in_flight() {
            if self.state.active_run().is_some() {
                self.record(Record::Suspended);
            }
            self.live = super::Live { nonces: self.live.nonces, ..Default::default() };
            self.step.urgent = true;
        }
        false
    }

    /// A new prompt lets running calls finish. Only the user's cancel interrupts them.
    fn stop_work(&mut self, end: &End) {
        if self.live.request.is_some() {
            self.act(Action::AbortRequest);
        }
        if *end == End::Cancelled && !std::mem::replace(&mut self.live.stopping, true) {
            for call in self.live.calls.keys().copied().collect::<Vec<_>>() {
                self.act(Action::Interrupt(call));
            }
        }
    }

    pub(super) fn end_run(&mut self, end: End) {
        self.record(Record::RunEnded(end));
        (self.live.sleep, self.live.consulting, self.live.consulted, self.step.urgent) =
            (Sleep::Awake, None, false, true);
        self.act(Action::AfterSync(Durable::SweepSpool));
    }

    fn start_next_run(&mut self) -> bool {
        let may_start = !self.state.queue_paused && !self.setup.models.is_empty();
        let Some((seq, prompt)) = self.state.queue.front().filter(|_| may_start).cloned() else { return false };
        self.start_run(prompt, Some(seq));
        if self.state.rules.follow_up_all {
            self.deliver(Delivery::FollowUp, usize::MAX);
        }
        true
    }

    fn start_run(&mut self, Prompt { content, origin, .. }: Prompt, queued: Option<Seq>) {
        self.record(Record::RunStarted(origin));
        self.adopt_setup();
        self.add_node(Node::User { content, queued });
    }

    pub(super) fn deliver(&mut self, delivery: Delivery, most: usize) {
        let due = self.state.queue.iter().filter(|(_, prompt)| prompt.delivery == delivery).take(most);
        for (seq, prompt) in due.cloned().collect::<Vec<_>>() {
            self.add_node(Node::User { content: prompt.content, queued: Some(seq) });
        }
    }

    /// Appends the pending notices and `more`, if there are any.
    pub(super) fn tell(&mut self, more: Option<String>) {
        let notices: Vec<_> = self.state.notices.iter().cloned().chain(more).collect();
        if !notices.is_empty() {
            self.add_node(Node::Notice(notices.join("\n\n")));
        }
    }
}
