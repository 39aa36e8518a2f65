//! A session's state is a fold over its records, the same live and on replay.

mod batch;
mod context;
mod memory;
mod run;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

pub use batch::{Batch, Doubt, OpenCall, label};
pub use context::{Context, Said, Turn};
pub(crate) use context::{both_ends, tokens_in};
pub(crate) use memory::Memory;
use oncely_store::Digest;
use oncely_tools::{Content, Key};
pub use run::{Outage, Run};
use serde::{Deserialize, Serialize};

use crate::{
    CallId, CallState, End, Entry, Header, Hold, Intent, Millis, ModelId, Node, Origin, Outcome, Prompt, Record, Rules,
    Seq, Source, Usage, Verdict, wording,
};

const A_CENTURY: Millis = 3_155_760_000_000;

/// The note under which a call takes a signal.
pub(crate) fn signal_note(name: &str) -> String {
    format!("signal {name}")
}

/// What a session's records add up to. Its size follows the live conversation, not the journal.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    /// The session's identity.
    pub header: Header,
    /// The newest record.
    pub seq: Seq,
    /// When the first record was made.
    pub created: Millis,
    /// When the newest was.
    pub updated: Millis,
    /// The start of its first prompt.
    pub title: String,
    /// The name that the user last gave it.
    pub label: Option<String>,
    /// The rules in force.
    pub rules: Arc<Rules>,
    /// The conversation.
    pub context: Context,
    /// The newest run.
    pub run: Option<Run>,
    /// The calls being worked on.
    pub batch: Option<Batch>,
    /// Messages not yet delivered, with their records.
    pub queue: VecDeque<(Seq, Prompt)>,
    /// Calls in doubt that did not hold the session and that nobody has settled.
    pub doubts: Vec<Doubt>,
    /// All model usage.
    pub usage: Usage,
    /// Why the whole session waits for a person, rather than one call.
    pub hold: Option<Hold>,
    /// What each request id was used for.
    pub(crate) requests: BTreeMap<String, Digest>,
    /// What the model must be told before its next request.
    pub(crate) notices: Vec<String>,
    pub(crate) memory: Memory,
    /// The name and payload of each signal that no call has taken.
    pub(crate) signals: Vec<(String, String)>,
    pub(crate) offered: BTreeSet<String>,
    /// Former doubts whose calls a person has let run again. A repeat carries the key, and is no check on other doubts.
    pub(crate) cleared: Vec<Doubt>,
    /// Time as far as it can be known: it never runs backwards, whatever the wall clock does.
    pub(crate) elapsed: Millis,
    pub(crate) boot: Option<String>,
    /// Whether a process was at work when the newest record was made.
    pub(crate) driven: bool,
    /// Whether the queue waits for the user because the newest run failed.
    pub(crate) queue_paused: bool,
    /// The last model that answered, whose address is therefore right.
    pub(crate) reached: Option<ModelId>,
}

/// Where a session stands.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Status {
    /// It has had no prompt.
    New,
    /// A run is unfinished. If no process is driving it, it needs `resume`.
    Running,
    /// A run waits until this time to try a request again.
    Waiting(Millis),
    /// A run needs a person.
    Held(Vec<Hold>),
    /// The newest run is over.
    Ended(End),
}

impl State {
    /// Where the session stands.
    pub fn status(&self) -> Status {
        let holds: Vec<_> = self.calls().filter_map(|call| call.hold.clone()).chain(self.hold.clone()).collect();
        if !holds.is_empty() {
            return Status::Held(holds);
        }
        if self.batch.is_some() {
            return Status::Running;
        }
        let Some(run) = &self.run else { return if self.queue.is_empty() { Status::New } else { Status::Running } };
        match (&run.end, run.outage.as_ref().and_then(|outage| outage.wake)) {
            (Some(_), _) if !self.queue.is_empty() && !self.queue_paused => Status::Running,
            (Some(end), _) => Status::Ended(end.clone()),
            (None, Some(wake)) => Status::Waiting(wake.until),
            (None, None) => Status::Running,
        }
    }

    /// The run that is under way.
    pub fn active_run(&self) -> Option<&Run> {
        self.run.as_ref().filter(|run| run.end.is_none())
    }

    /// The calls being worked on.
    pub fn calls(&self) -> impl Iterator<Item = &OpenCall> {
        self.batch.iter().flat_map(|batch| &batch.calls)
    }

    /// One of [`calls`](Self::calls).
    pub fn call(&self, id: CallId) -> Option<&OpenCall> {
        self.batch.as_ref().filter(|batch| batch.reply == id.reply)?.calls.get(id.index)
    }

    fn call_mut(&mut self, id: CallId) -> Option<&mut OpenCall> {
        self.batch.as_mut().filter(|batch| batch.reply == id.reply)?.calls.get_mut(id.index)
    }

    /// Folds in the next record.
    pub fn apply(&mut self, Entry { at, record }: &Entry) {
        self.seq += 1;
        let (seq, at) = (self.seq, *at);
        self.keep_time(at, record);
        self.context.apply(seq, at, record);
        if let Some(usage) = record.usage() {
            self.usage += usage;
            self.on_run(|run| run.usage += usage);
        }
        match record {
            Record::Created(header) => (self.header, self.created) = (header.clone(), at),
            Record::Opened { boot, crashed } => {
                self.boot.clone_from(boot);
                // A process that was only waiting did not die of its step.
                let waiting = |run: &Run| run.outage.as_ref().is_some_and(|outage| outage.wake.is_some());
                self.on_run(|run| run.crashes += u32::from(*crashed && !waiting(run)));
            }
            Record::Rebooted { since } => self.notices.push(wording::rebooted(self, *since)),
            Record::Configured(rules) => self.rules = rules.clone(),
            Record::Node { node, .. } => self.add_node(node),
            Record::Queued(prompt) => {
                self.note_origin(&prompt.origin);
                self.queue.push_back((seq, prompt.clone()));
            }
            Record::RunStarted(origin) => {
                self.note_origin(origin);
                self.run = Some(Run::new(seq, origin.clone()));
            }
            Record::RunResumed => self.on_run(|run| {
                (run.end, run.outage, run.delivered, run.crashes) = (None, None, false, 0);
                (run.repetition.count, run.fallback, run.just_compacted) = (0, (0, 0), false);
            }),
            Record::CancelRequested => {
                self.queue.clear();
                self.batch.iter_mut().for_each(|batch| batch.cancelled = true);
                self.hold.take_if(|hold| *hold == Hold::CrashLoop);
                self.on_run(|run| (run.cancelling, run.crashes) = (true, 0));
            }
            Record::RunEnded(end) => {
                self.queue_paused = matches!(end, End::Failed(_) | End::Limit(_));
                self.on_run(|run| run.end = Some(end.clone()));
            }
            Record::Delivered => self.on_run(|run| run.delivered = true),
            Record::Requested { .. } => self.on_run(|run| run.outage.iter_mut().for_each(|outage| outage.wake = None)),
            Record::RequestFailed { failure, retry, .. } => {
                self.on_run(|run| run.fail(at, failure.kind, *retry));
            }
            Record::Intended(intent) => self.intend(intent, self.elapsed),
            Record::Settled { call, key, outcome } => self.settle(*call, *key, outcome),
            Record::Held(hold) => match hold.call().and_then(|(id, key)| Some((self.call_mut(id)?, key))) {
                Some((call, key)) => (call.hold, call.key) = (Some(hold.clone()), Some(key)),
                None => self.hold = Some(hold.clone()),
            },
            Record::Resolved { key: Some(key), verdict, note, .. } => self.resolve(*key, *verdict, note.as_deref()),
            Record::Resolved { key: None, note, .. } => {
                if self.hold.take() == Some(Hold::Incomplete) {
                    self.notices.push(wording::salvaged(note.as_deref()));
                }
                self.on_run(|run| run.crashes = 0);
            }
            Record::Approved { call, .. } => {
                self.call_mut(*call).into_iter().for_each(|call| (call.hold, call.approved) = (None, true));
            }
            Record::Changed { call, changes } => {
                changes.iter().for_each(|change| self.memory.note_file(&change.path, call.reply))
            }
            Record::Moved(cwd) => self.header.cwd.clone_from(cwd),
            Record::Named(name) => self.label = Some(name.clone()).filter(|name| !name.is_empty()),
            Record::Dequeued => self.queue.clear(),
            // The nodes on the new path may be long gone from memory, so the caller rebuilds the context.
            Record::Jumped(to) => {
                self.context.leaf = *to;
                self.memory.demands.retain(|(seq, _)| Some(*seq) <= *to);
            }
            Record::Noted { call, name, value } => {
                self.call_mut(*call).map(|call| call.notes.insert(name.clone(), value.clone()));
                self.signals
                    .iter()
                    .position(|(sent, _)| signal_note(sent) == *name)
                    .map(|taken| self.signals.remove(taken));
            }
            Record::Signalled { name, payload } => self.signals.push((name.clone(), payload.clone())),
            Record::Offered(tool) => drop(self.offered.insert(tool.clone())),
            Record::Application { .. }
            | Record::SubAgentEnded { .. }
            | Record::Suspended
            | Record::Streamed(_)
            | Record::Reattached(_)
            | Record::Spent(_) => {}
        }
    }

    /// Tracks driven time, whether a process is at work, and whether the run is getting anywhere.
    fn keep_time(&mut self, at: Millis, record: &Record) {
        use Record::*;
        let outside = matches!(record, Opened { .. } | Resolved { .. } | Approved { .. });
        let elapsed = if self.driven && !outside { at.saturating_sub(self.updated) } else { 0 };
        let progress = matches!(
            record,
            Settled { .. }
                | Noted { value: Some(_), .. }
                | Reattached(_)
                | RequestFailed { .. }
                | Node { node: crate::Node::Reply(_) | crate::Node::Summary(_), .. }
        );
        self.on_run(|run| {
            run.millis = run.millis.saturating_add(elapsed);
            run.crashes *= u32::from(!progress);
        });
        // With the clock set back across a restart, the process may have been down for any length of time.
        let unknown = if matches!(record, Opened { .. }) { A_CENTURY } else { 0 };
        (self.elapsed, self.updated) =
            (self.elapsed.saturating_add(at.checked_sub(self.updated).unwrap_or(unknown)), at);
        if matches!(record, Opened { .. } | RunStarted(_) | RunResumed | Requested { .. } | Intended(_)) {
            self.driven = true;
        } else if matches!(record, Suspended | RunEnded(_) | Held(_)) {
            self.driven = false;
        }
    }

    fn on_run(&mut self, change: impl FnOnce(&mut Run)) {
        self.run.as_mut().map(change);
    }

    fn note_origin(&mut self, Origin { digest, request_id }: &Origin) {
        self.queue_paused = false;
        self.requests.extend(request_id.clone().map(|id| (id, *digest)));
    }

    fn add_node(&mut self, node: &Node) {
        const TITLE_CHARS: usize = 80;
        match node {
            Node::Instructions(_) | Node::Model(_) => {}
            Node::User { content, queued } => {
                let text = Content::text_of(content);
                if self.title.is_empty() {
                    self.title = text.trim().chars().take(TITLE_CHARS).collect();
                }
                self.memory.note_demand(self.seq, text.into_owned(), self.run.as_ref().map_or(0, |run| run.seq));
                self.queue.retain(|(seq, _)| Some(*seq) != *queued);
                self.on_run(|run| (run.last_word, run.repetition.count) = (None, 0));
            }
            Node::Notice(_) => {
                self.notices.clear();
                self.on_run(|run| run.last_word = None);
            }
            Node::Reply(reply) => {
                self.reached = Some(reply.model.clone());
                self.batch = Batch::of(self.seq, self.updated, reply);
                let last_word = self.batch.is_none().then(|| reply.stop.clone());
                self.on_run(|run| {
                    (run.answer, run.last_word, run.steps) = (reply.text(), last_word, run.steps + 1);
                    (run.outage, run.just_compacted, run.overflowed) = (None, false, false);
                });
            }
            Node::Action { calls, .. } => {
                self.batch = Batch::of(self.seq, self.updated, calls).map(|batch| Batch { by_user: true, ..batch })
            }
            Node::Summary(_) => {
                self.on_run(|run| (run.outage, run.just_compacted, run.overflowed) = (None, true, false));
            }
        }
    }

    fn intend(&mut self, intent: &Intent, at: Millis) {
        // From here on the doubt, if any, is about the new attempt.
        self.doubts.retain(|doubt| doubt.key != intent.key);
        let Some(call) = self.call_mut(intent.call) else { return };
        if call.attempts == 0 {
            call.first_attempt_at = at;
        }
        (call.key, call.superseded, call.repeat) =
            (Some(intent.key), call.intent.replace(intent.clone()), intent.repeat);
        (call.attempts, call.run_again) = (call.attempts + 1, false);
    }

    fn settle(&mut self, id: CallId, key: Key, outcome: &Outcome) {
        let Some(batch) = self.batch.as_mut().filter(|batch| batch.reply == id.reply) else { return };
        let Some(call) = batch.calls.get_mut(id.index) else { return };
        (call.key, call.hold, call.outcome) = (Some(key), None, Some(outcome.clone()));
        self.memory.note_effect(call, outcome.state, self.updated);
        let ran = call.intent.is_some() && !call.repeat && matches!(outcome.state, CallState::Done | CallState::Failed);
        for doubt in self.doubts.iter_mut().filter(|doubt| doubt.reply < id.reply) {
            if ran {
                doubt.checked_in.get_or_insert(id.reply);
            } else if outcome.source == Source::RepeatOf(doubt.key) {
                doubt.refused_in.get_or_insert(id.reply);
            }
        }
        if call.intent.is_some() && outcome.state != CallState::Cancelled {
            self.cleared.retain(|cleared| cleared.key != key);
        }
        if outcome.state == CallState::InDoubt {
            let (label, fingerprint) = (call.label(), call.fingerprint());
            self.doubts.push(Doubt { key, label, fingerprint, reply: id.reply, checked_in: None, refused_in: None });
        }
        if let Some(batch) = self.batch.take_if(|batch| batch.calls.iter().all(|call| call.outcome.is_some()))
            && let Some(run) = self.run.as_mut().filter(|_| !batch.by_user)
        {
            run.repetition.observe(batch, self.updated);
            let warn_at = self.rules.limits.repeats.map(|limit| limit.div_ceil(2));
            self.notices.extend((Some(run.repetition.count) == warn_at).then(|| wording::REPEATING.into()));
        }
    }

    fn resolve(&mut self, key: Key, verdict: Verdict, note: Option<&str>) {
        let doubt = self.doubts.iter().position(|doubt| doubt.key == key).map(|at| self.doubts.remove(at));
        self.cleared.extend(doubt.clone().filter(|_| verdict != Verdict::Happened));
        self.memory.correct(key, if verdict == Verdict::Happened { CallState::Done } else { CallState::Failed });
        let mut calls = self.batch.iter_mut().flat_map(|batch| &mut batch.calls);
        match calls.find(|call| call.key == Some(key) && !matches!(call.hold, None | Some(Hold::Approval { .. }))) {
            Some(call) => {
                (call.hold, call.run_again, call.repeat) = (None, true, call.repeat || doubt.is_some());
                call.notes.retain(|_, result| result.is_some());
                // The limit on attempts is for those that nobody asked for.
                call.attempts = call.attempts.min(1);
            }
            None => self.notices.extend(doubt.map(|doubt| wording::resolved(&doubt.label, verdict, note))),
        }
    }
}
