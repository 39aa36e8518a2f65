//! What a session's calls did, from its records alone.

use std::collections::{HashMap, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;

use oncely_tools::{Effect, FileChange, Key, Nonce};

use crate::{CallId, CallState, Entry, Hold, Millis, Node, Outcome, Record, Reply, Seq, Source, Verdict};

/// One tool call.
#[derive(Debug, Clone, PartialEq)]
pub struct Call {
    /// Its place in the journal.
    pub id: CallId,
    /// Its idempotency key.
    pub key: Key,
    /// The tool.
    pub tool: String,
    /// The arguments, as the model wrote them.
    pub args: Arc<str>,
    /// Whether the user made it, rather than the model.
    pub by_user: bool,
    /// Where it stands.
    pub state: CallState,
    /// When the engine took it up.
    pub at: Millis,
    /// When it was settled.
    pub ended: Option<Millis>,
    /// The tool's class, if the call was started.
    pub effect: Option<Effect>,
    /// Each time that it was about to start.
    pub attempts: Vec<(Millis, Nonce)>,
    /// The files that it changed, or set out to, where they are if the session has moved.
    pub changes: Vec<FileChange>,
    /// Who allowed it, if anyone was asked.
    pub approved_by: Option<String>,
    /// Who settled a doubt about it, and how.
    pub resolved: Option<(String, Verdict)>,
    /// Whether it repeats, or tried to repeat, a call that was in doubt.
    pub repeat: bool,
    /// Whether recovery found it still running.
    pub reattached: bool,
    /// Whether the machine restarted so soon after that files written by this command may be incomplete.
    pub may_have_lost_writes: bool,
    /// Its result.
    pub outcome: Option<Outcome>,
    /// What is known about it while it is held in doubt.
    pub known: Option<String>,
}

impl Call {
    /// How its outcome was found after a restart, if it was.
    pub fn recovery(&self) -> Option<&'static str> {
        match self.outcome.as_ref().map(|outcome| &outcome.source) {
            _ if self.resolved.is_some() => Some("resolved by a person"),
            _ if self.state == CallState::InDoubt => None,
            Some(Source::Recovery) if self.reattached => Some("reattached"),
            Some(Source::Recovery) if self.effect == Some(Effect::Supervised) => Some("from its receipt"),
            Some(Source::Recovery) => Some("by inspection"),
            _ if self.attempts.len() > 1 => Some("run again"),
            Some(Source::Tool | Source::Engine | Source::Person(_) | Source::RepeatOf(_)) | None => None,
        }
    }
}

/// What is learnt about calls after they were settled. Gather it in a first pass, so that the second can stream.
#[derive(Debug, Default)]
pub struct Hindsight {
    resolutions: HashMap<Key, Vec<(Seq, String, Verdict)>>,
    /// The record of each reboot, and the start of the unsafe time.
    reboots: Vec<(Seq, Millis)>,
    /// Each workspace that the session has had, and the record from which it did.
    workspaces: Vec<(Seq, PathBuf)>,
}

impl Hindsight {
    /// Takes in record `seq`.
    pub fn observe(&mut self, seq: Seq, entry: &Entry) {
        if let Record::Resolved { key: Some(key), verdict, by, .. } = &entry.record {
            self.resolutions.entry(*key).or_default().push((seq, by.clone(), *verdict));
        } else if let Record::Rebooted { since } = entry.record {
            self.reboots.push((seq, since));
        } else if let Record::Created(crate::Header { cwd, .. }) | Record::Moved(cwd) = &entry.record {
            self.workspaces.push((seq, cwd.clone()));
        }
    }

    fn revise(&self, call: &mut Call, last_attempt: Seq) {
        if let Some(((_, then), (_, now))) =
            self.workspaces.iter().rfind(|(seq, _)| *seq < last_attempt).zip(self.workspaces.last())
        {
            for change in call.changes.iter_mut().filter(|_| then != now) {
                change.path = change.path.strip_prefix(then).map_or(change.path.clone(), |inside| now.join(inside));
            }
        }
        let exposed =
            |(seq, since): &(Seq, Millis)| last_attempt < *seq && call.ended.is_none_or(|ended| ended >= *since);
        call.may_have_lost_writes = call.effect == Some(Effect::Supervised) && self.reboots.iter().any(exposed);
        let resolution =
            self.resolutions.get(&call.key).and_then(|all| all.iter().find(|(seq, ..)| *seq > last_attempt));
        if let Some((_, by, verdict)) = resolution.filter(|_| call.state == CallState::InDoubt) {
            call.resolved = Some((by.clone(), *verdict));
            call.state = match verdict {
                Verdict::Happened => CallState::Done,
                Verdict::DidNotHappen => CallState::Failed,
                Verdict::RunAgain => CallState::InDoubt,
            };
        }
    }
}

/// Turns entries into calls, holding only one reply's calls at a time. It covers every branch of the session.
#[derive(Debug, Default)]
pub struct Auditor {
    hindsight: Hindsight,
    reply: Option<(Seq, Arc<Reply>)>,
    /// By position in the reply, with the record of the last attempt.
    open: Vec<Option<(Call, Seq)>>,
    by_user: bool,
    finished: VecDeque<Call>,
}

impl Auditor {
    /// An auditor that applies `hindsight` to each call.
    pub fn new(hindsight: Hindsight) -> Self {
        Self { hindsight, ..Self::default() }
    }

    /// Takes in record `seq`, and gives the calls that can no longer change.
    pub fn observe(&mut self, seq: Seq, Entry { at, record }: &Entry) -> impl Iterator<Item = Call> {
        match record {
            Record::Node { node: node @ (Node::Reply(reply) | Node::Action { calls: reply, .. }), .. } => {
                self.flush();
                self.by_user = matches!(node, Node::Action { .. });
                self.reply = Some((seq, reply.clone()));
                self.open.resize(reply.calls().count(), None);
            }
            Record::Intended(intent) => self.update(intent.call, intent.key, *at, |call, last_attempt| {
                (call.state, call.effect, call.known, *last_attempt) =
                    (CallState::Running, Some(intent.effect), None, seq);
                (call.changes, call.repeat) = (intent.changes.clone(), intent.repeat);
                call.attempts.push((*at, intent.nonce));
            }),
            Record::Settled { call, key, outcome } => self.update(*call, *key, *at, |call, _| {
                (call.state, call.ended, call.outcome) = (outcome.state, Some(*at), Some(outcome.clone()));
                call.repeat |= matches!(outcome.source, Source::RepeatOf(_));
            }),
            Record::Held(Hold::InDoubt { call, key, known }) => {
                self.update(*call, *key, *at, |call, _| {
                    (call.state, call.known) = (CallState::InDoubt, Some(known.clone()))
                });
            }
            Record::Held(hold @ (Hold::Approval { call, key } | Hold::Insisted { call, key })) => {
                let repeat = matches!(hold, Hold::Insisted { .. });
                self.update(*call, *key, *at, |call, _| {
                    (call.state, call.repeat) = (CallState::AwaitingApproval, repeat)
                });
            }
            Record::Held(hold @ Hold::SubAgent { call, key, .. }) => self.update(*call, *key, *at, |call, _| {
                call.state = if hold.needs_approval() { CallState::AwaitingApproval } else { CallState::InDoubt };
            }),
            Record::Approved { call, by } => self.each(
                |open| open.id == *call,
                |call| {
                    (call.state, call.approved_by) = (CallState::Running, Some(by.clone()));
                },
            ),
            Record::Resolved { key: Some(key), verdict, by, .. } => self.each(
                |open| open.key == *key && open.ended.is_none(),
                |call| {
                    call.state = CallState::Running;
                    if call.effect == Some(Effect::Stepwise) && call.known.is_none() {
                        // Its sub-agent got the answer, so what follows is the same attempt going on.
                        call.attempts.pop();
                    } else {
                        call.resolved = Some((by.clone(), *verdict));
                    }
                },
            ),
            Record::Changed { call, changes } => {
                self.each(|open| open.id == *call, |call| call.changes.clone_from(changes))
            }
            Record::Reattached(call) => self.each(|open| open.id == *call, |call| call.reattached = true),
            _ => {}
        }
        self.finished.drain(..)
    }

    /// The calls that remain after the last entry.
    pub fn finish(mut self) -> impl Iterator<Item = Call> {
        self.flush();
        self.finished.into_iter()
    }

    fn flush(&mut self) {
        for (mut call, last_attempt) in self.open.drain(..).flatten() {
            self.hindsight.revise(&mut call, last_attempt);
            self.finished.push_back(call);
        }
    }

    fn each(&mut self, which: impl Fn(&Call) -> bool, change: impl Fn(&mut Call)) {
        self.open.iter_mut().flatten().map(|(call, _)| call).filter(|call| which(call)).for_each(change);
    }

    fn update(&mut self, id: CallId, key: Key, at: Millis, change: impl FnOnce(&mut Call, &mut Seq)) {
        let Some((_, reply)) = self.reply.as_ref().filter(|(seq, _)| *seq == id.reply) else { return };
        let (Some(slot), Some(asked)) = (self.open.get_mut(id.index), reply.calls().nth(id.index)) else { return };
        let new = || Call {
            id,
            key,
            tool: asked.name.into(),
            args: asked.args.clone(),
            by_user: self.by_user,
            state: CallState::Running,
            at,
            ended: None,
            effect: None,
            attempts: Vec::new(),
            changes: Vec::new(),
            approved_by: None,
            resolved: None,
            repeat: false,
            reattached: false,
            may_have_lost_writes: false,
            outcome: None,
            known: None,
        };
        let (call, last_attempt) = slot.get_or_insert_with(|| (new(), id.reply));
        change(call, last_attempt);
    }
}

/// Every call of session `id`, oldest first.
pub fn calls(store: &crate::Store, id: crate::Uuid) -> Result<Vec<Call>, crate::Error> {
    let (mut hindsight, mut calls) = (Hindsight::default(), Vec::new());
    for entry in crate::Entries::all(store, id)? {
        entry.map(|(cursor, entry)| hindsight.observe(cursor.seq, &entry))?;
    }
    let mut auditor = Auditor::new(hindsight);
    for entry in crate::Entries::all(store, id)? {
        entry.map(|(cursor, entry)| calls.extend(auditor.observe(cursor.seq, &entry)))?;
    }
    calls.extend(auditor.finish());
    Ok(calls)
}
