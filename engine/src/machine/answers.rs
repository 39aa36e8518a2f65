//! A person's answers to holds and doubts.

use oncely_tools::{Key, Output};

use super::Machine;
use crate::{CallState, Hold, OpenCall, Record, Refusal, Source, Verdict, wording};

/// What a person says about a call that waits for them.
#[derive(Debug, Clone, PartialEq)]
pub struct Answer {
    /// The start of the call's key. It may be left out if only one call fits the decision.
    pub key: Option<String>,
    /// What they say.
    pub decision: Decision,
    /// Who they are, for the audit.
    pub by: String,
    /// Anything that the model should know.
    pub note: Option<String>,
}

/// See [`Answer::decision`].
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Decision {
    /// Settles a doubt. [`Verdict::RunAgain`] also lifts a hold on the whole session.
    Resolve(Verdict),
    /// Lets a call run.
    Approve,
    /// Refuses it.
    Deny,
}

impl Answer {
    /// In place of a key: the hold on the whole session. An answer with no key means whatever waits when it arrives,
    /// which may by then be a doubt that nobody has seen.
    pub const WHOLE_SESSION: &str = "session";

    /// An answer with no key and no note.
    pub fn new(decision: Decision, by: impl Into<String>) -> Self {
        Self { key: None, decision, by: by.into(), note: None }
    }
}

impl Machine {
    pub(super) fn answer(&mut self, Answer { key, decision, by, note }: Answer) -> Result<(), Refusal> {
        let may_mean_session = key.as_ref().is_none_or(|key| key == Answer::WHOLE_SESSION);
        match decision {
            Decision::Resolve(verdict @ Verdict::RunAgain) if self.state.hold.is_some() && may_mean_session => {
                self.record(Record::Resolved { key: None, verdict, by, note });
            }
            Decision::Resolve(verdict) => {
                let held = self.held(|hold| !matches!(hold, Hold::Approval { .. }));
                // Without a key, the call that holds the session is the one that is meant.
                let told = self.state.doubts.iter().map(|doubt| doubt.key).filter(|_| key.is_some() || held.is_empty());
                let key = pick(held.iter().filter_map(|call| call.key).chain(told), key.as_deref(), "in doubt")?;
                self.record(Record::Resolved { key: Some(key), verdict, by: by.clone(), note: note.clone() });
                if let Some(call) = held.iter().find(|call| call.key == Some(key)) {
                    self.conclude(call, verdict, by, note.as_deref());
                }
            }
            Decision::Approve | Decision::Deny => {
                let held = self.held(|hold| matches!(hold, Hold::Approval { .. }));
                let key = pick(held.iter().filter_map(|call| call.key), key.as_deref(), "awaiting approval")?;
                let call = held.iter().find(|call| call.key == Some(key)).expect("picked from these");
                if decision == Decision::Approve {
                    self.record(Record::Approved { call: call.id, by });
                } else {
                    let output = Output::error(wording::refused_by_user(note.as_deref()));
                    self.settle(call, CallState::Denied, Source::Person(by), output);
                }
            }
        }
        Ok(())
    }

    fn held(&self, wanted: impl Fn(&Hold) -> bool) -> Vec<OpenCall> {
        self.state.calls().filter(|call| call.hold.as_ref().is_some_and(&wanted)).cloned().collect()
    }

    /// Settles a held call, unless the verdict means that it should now run.
    fn conclude(&mut self, call: &OpenCall, verdict: Verdict, by: String, note: Option<&str>) {
        let is_repeat = matches!(call.hold, Some(Hold::Insisted { .. }));
        let state = match (verdict, is_repeat) {
            (Verdict::RunAgain, _) | (Verdict::DidNotHappen, true) => return,
            (Verdict::Happened, true) => CallState::Denied,
            (Verdict::Happened, false) => CallState::Done,
            (Verdict::DidNotHappen, false) => CallState::Failed,
        };
        let output = Output {
            is_error: state == CallState::Failed,
            ..Output::text(wording::resolved(&call.label(), verdict, note))
        };
        self.settle(call, state, Source::Person(by), output);
    }
}

pub(crate) fn pick(keys: impl Iterator<Item = Key>, prefix: Option<&str>, what: &'static str) -> Result<Key, Refusal> {
    let prefix = prefix.unwrap_or_default().to_ascii_lowercase();
    let mut keys = keys.filter(|key| key.to_string().starts_with(&prefix));
    let key = keys.next().ok_or(Refusal::NoSuchCall { what, prefix: prefix.clone() })?;
    if keys.all(|other| other == key) { Ok(key) } else { Err(Refusal::SeveralCalls(what)) }
}
