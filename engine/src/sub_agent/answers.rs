//! A person answers a sub-agent through its parent.

use oncely_tools::Key;

use super::{child_of, what_holds};
use crate::machine::{Input, pick};
use crate::{Answer, CallState, Decision, Error, Hold, Listing, Refusal, Session, State, Status, Verdict, audit};

const GO_ON: Decision = Decision::Resolve(Verdict::RunAgain);

impl Session {
    /// Settles a doubt, or approves or denies a call, here or in a sub-agent. A session that this process is driving
    /// goes on.
    pub async fn answer(&self, answer: Answer) -> Result<(), Error> {
        let prefix = answer.key.as_deref().unwrap_or_default().to_ascii_lowercase();
        if let Some((key, below)) = self.read(move |state| meant_for_child(state, &prefix)).await?? {
            self.answer_held_child(key, below, answer.clone()).await?;
            return self.input(Input::Answer(Answer { key: Some(key.to_string()), decision: GO_ON, ..answer })).await;
        }
        match self.input(Input::Answer(answer.clone())).await {
            Err(Error::Refused(Refusal::NoSuchCall { .. })) if matches!(answer.decision, Decision::Resolve(_)) => {
                self.settle_childs_doubt(answer).await
            }
            answered => answered,
        }
    }

    async fn answer_held_child(&self, key: Key, below: Option<Key>, answer: Answer) -> Result<(), Error> {
        let child = Session::open(self.store(), child_of(key))?;
        let is_unanswered = move |state: &State| {
            matches!(state.status(), Status::Held(_)) && what_holds(state).map(|held| held.key) == below
        };
        if child.read(is_unanswered).await? {
            let key = below.map_or(Answer::WHOLE_SESSION.into(), |key| key.to_string());
            return child.answer_and_close(Answer { key: Some(key), ..answer }).await;
        }
        // A crash came between the child's answer and its parent's.
        child.close().await?;
        let call = audit::calls(self.store(), child.id())?.into_iter().rfind(|call| Some(call.key) == below);
        let given = match call {
            Some(audit::Call { resolved: Some((_, verdict)), .. }) => Decision::Resolve(verdict),
            Some(audit::Call { state: CallState::Denied, .. }) => Decision::Deny,
            Some(_) => Decision::Approve,
            None => GO_ON,
        };
        if given == answer.decision { Ok(()) } else { Err(Refusal::AnsweredOtherwise.into()) }
    }

    /// For a sub-agent's doubt that does not hold its parent.
    async fn settle_childs_doubt(&self, answer: Answer) -> Result<(), Error> {
        let mut doubts = Vec::new();
        for child in Listing::all(self.store())?.into_iter().filter(|it| it.header.parent == Some(self.id())) {
            let state = State::load(self.store(), child.header.id)?;
            let held = state.calls().filter(|call| matches!(call.hold, Some(Hold::InDoubt { .. })));
            let keys = state.doubts.iter().map(|doubt| doubt.key).chain(held.filter_map(|call| call.key));
            doubts.extend(keys.map(|key| (key, child.header.id)));
        }
        let key = pick(doubts.iter().map(|(key, _)| *key), answer.key.as_deref(), "in doubt")?;
        let (_, child) = doubts.iter().find(|(other, _)| *other == key).expect("picked from these");
        Session::open(self.store(), *child)?.answer_and_close(Answer { key: Some(key.to_string()), ..answer }).await?;
        // For what this handle is `recording`.
        self.input(Input::Keep(Vec::new())).await
    }

    async fn answer_and_close(self, answer: Answer) -> Result<(), Error> {
        let answered = self.input(Input::Answer(answer)).await;
        self.close().await.and(answered)
    }
}

/// The key of the call whose sub-agent is meant, and of the call that holds that.
fn meant_for_child(state: &State, prefix: &str) -> Result<Option<(Key, Option<Key>)>, Refusal> {
    let is_meant = |key: Option<Key>| key.is_some_and(|key| key.to_string().starts_with(prefix));
    let holds = state.calls().filter_map(|call| call.hold.as_ref());
    let meant: Vec<_> =
        holds.filter(|hold| is_meant(hold.key()) || is_meant(hold.call().map(|(_, key)| key))).collect();
    match meant[..] {
        // The parent's key is the same at each hold, so a repeated answer would reach a call that nobody has seen.
        [Hold::SubAgent { below: Some(below), .. }] if !is_meant(Some(below.key)) => {
            Err(Refusal::WaitsForSubAgent(below.key.to_string()))
        }
        [Hold::SubAgent { key, below, .. }] => Ok(Some((*key, below.as_ref().map(|below| below.key)))),
        _ if meant.iter().any(|hold| matches!(hold, Hold::SubAgent { .. })) => Err(Refusal::SeveralCalls("held")),
        _ => Ok(None),
    }
}
