//! Moving each call of a batch from request to outcome.

use std::sync::Arc;
use std::time::Duration;

use oncely_tools::{Effect, Evidence, Key, Nonce, Output, Secrets, Spec};
use serde::de::IgnoredAny;

use super::recovery::{Recovery, decide};
use super::{Action, Activity, Attempt, Durable, Machine, Mode, Preparation};
use crate::{
    CallId, CallState, End, HeldBelow, Hold, Intent, OnDoubt, OpenCall, Outcome, Permission, Record, Source, wording,
};

const MAX_AT_ONCE: usize = 16;
const MAX_ATTEMPTS: u32 = 32;
const MIN_SHOWN_BYTES: usize = 400;

/// Adjacent calls in the same shared lane run together.
#[derive(Clone, Copy, PartialEq)]
enum Lane {
    Reads,
    Independent,
    Alone,
}

impl Machine {
    /// Moves every call that may run now. Says whether one was settled, which may free others.
    pub(super) fn move_calls(&mut self) -> bool {
        let unsettled = || self.state.calls().filter(|call| call.outcome.is_none());
        let Some(lane) = unsettled().next().map(|call| self.lane(call)) else { return false };
        let width = if lane == Lane::Alone { 1 } else { MAX_AT_ONCE };
        let front: Vec<_> =
            unsettled().take(width).take_while(|call| self.lane(call) == lane).map(|call| call.id).collect();
        let mut settled = false;
        for id in front {
            let Some(call) = self.state.call(id).cloned() else { continue };
            self.move_call(&call);
            settled |= self.state.call(id).is_none_or(|call| call.outcome.is_some());
        }
        settled
    }

    fn lane(&self, call: &OpenCall) -> Lane {
        match self.spec(&call.tool) {
            Some(spec) if spec.effect == Effect::ReadOnly => Lane::Reads,
            Some(spec) if spec.independent => Lane::Independent,
            Some(_) | None => Lane::Alone,
        }
    }

    fn spec(&self, tool: &str) -> Option<&Spec> {
        self.setup.tools.iter().chain(&self.setup.retired).find(|spec| spec.name == tool)
    }

    fn move_call(&mut self, call: &OpenCall) {
        match (&call.hold, self.live.calls.get(&call.id).copied()) {
            (Some(Hold::Approval { .. } | Hold::Insisted { .. }), _) if self.ending().is_some() => {
                self.turn_down(call, false, CallState::Cancelled, Output::error(wording::NOT_RUN));
            }
            (Some(hold), None) if hold.needs_approval() && self.ending().is_some() => self.wind_down(call),
            (Some(Hold::SubAgent { below: None, .. }), None) if self.ending() == Some(End::Cancelled) => {
                self.wind_down(call);
            }
            (Some(_), _) | (None, Some(Activity::Preparing { .. } | Activity::Running | Activity::Recovering)) => {}
            (None, Some(Activity::Cleared { maybe_applied })) => self.begin(call, maybe_applied),
            (None, None) if call.intent.is_none() || call.run_again => self.begin(call, false),
            (None, None) => self.recover(call, None, Source::Recovery),
        }
    }

    /// Has a stepwise call stop and report, since it may have done more than its own notes show.
    fn wind_down(&mut self, call: &OpenCall) {
        self.recover(call, None, Source::Recovery);
        self.act(Action::Interrupt(call.id));
    }

    /// Prepares a new attempt, unless something stands against it.
    fn begin(&mut self, call: &OpenCall, maybe_applied: bool) {
        let effects = (call.intent.as_ref().map(|intent| intent.effect), self.spec(&call.tool).map(|spec| spec.effect));
        if self.ending().is_some()
            && call.notes.is_empty()
            && effects == (Some(Effect::Stepwise), Some(Effect::Stepwise))
        {
            return self.wind_down(call);
        }
        if let Some((state, why)) = self.objection(call) {
            return self.turn_down(call, maybe_applied, state, Output::error(why));
        }
        let (mut key, mut repeat) = (self.key_of(call), call.repeat);
        let has_doubted = !self.state.doubts.is_empty() || !self.state.cleared.is_empty();
        let fingerprint = (call.intent.is_none() && has_doubted && !self.is_users_batch()).then(|| call.fingerprint());
        let doubt = self
            .state
            .doubts
            .iter()
            .find(|doubt| Some(doubt.fingerprint) == fingerprint && doubt.reply < call.id.reply);
        if let Some(doubt) = doubt {
            // A check in the same reply does not count: the model has not seen its result.
            let before = |reply: Option<u64>| reply.is_some_and(|reply| reply < call.id.reply);
            if before(doubt.checked_in) {
                (key, repeat) = (doubt.key, true);
            } else if before(doubt.refused_in) && doubt.checked_in.is_none() {
                return self.hold(Hold::Insisted { call: call.id, key: doubt.key });
            } else {
                return self.settle(
                    call,
                    CallState::Denied,
                    Source::RepeatOf(doubt.key),
                    Output::error(wording::CHECK_FIRST),
                );
            }
        }
        if let Some(cleared) =
            self.state.cleared.iter().find(|cleared| !repeat && Some(cleared.fingerprint) == fingerprint)
        {
            (key, repeat) = (cleared.key, true);
        }
        let clearance = match call.approved {
            _ if self.is_users_batch() => Permission::Deny,
            true => Permission::Ask,
            false => Permission::Allow,
        };
        self.live.nonces += 1;
        let nonce = Nonce(*self.derive("nonce", [self.live.nonces, 0]).as_bytes().first_chunk().expect("32 bytes"));
        self.live.calls.insert(call.id, Activity::Preparing { key, nonce, repeat, maybe_applied });
        let (tool, args, plan) = (call.tool.clone(), call.args.clone(), Default::default());
        self.act(Action::Prepare { attempt: Attempt { call: call.id, tool, args, key, nonce, plan }, clearance });
    }

    fn objection(&self, call: &OpenCall) -> Option<(CallState, String)> {
        let (tools, by_user) = (self.setup.tools.iter().map(|spec| spec.name.as_str()), self.is_users_batch());
        if self.ending().is_some() {
            Some((CallState::Cancelled, wording::NOT_RUN.into()))
        } else if self.state.batch.as_ref()?.cut_off {
            Some((CallState::Failed, wording::CUT_OFF.into()))
        } else if !(tools.clone().any(|name| name == call.tool) || (by_user && self.spec(&call.tool).is_some())) {
            Some((CallState::Failed, wording::unknown_tool(&call.tool, tools)))
        } else if let Some(mask) = Secrets::find_mask(&call.args).filter(|_| self.lane(call) != Lane::Reads) {
            Some((CallState::Failed, wording::holds_a_mask(mask)))
        } else if call.attempts >= MAX_ATTEMPTS {
            Some((CallState::Failed, wording::NEVER_STARTS.into()))
        } else {
            let parsed = serde_json::from_str::<std::collections::BTreeMap<String, IgnoredAny>>(&call.args);
            parsed.err().map(|error| (CallState::Failed, wording::bad_json(&error)))
        }
    }

    pub(super) fn key_of(&self, call: &OpenCall) -> Key {
        call.key.unwrap_or_else(|| Key(self.derive("key", [call.id.reply, call.id.index as u64])))
    }

    /// Ends a call without a new attempt. If an earlier one may have been applied, "not run" would be a guess.
    fn turn_down(&mut self, call: &OpenCall, maybe_applied: bool, state: CallState, output: Output) {
        if maybe_applied {
            self.doubt(call, Source::Recovery, String::new());
        } else if state == CallState::Cancelled && call.run_again && call.intent.is_some() {
            // The person allowed a new attempt, and did not say what became of the old one.
            self.settle(call, CallState::InDoubt, Source::Engine, Output::error(wording::in_doubt("")));
        } else if call.notes.is_empty() {
            self.settle(call, state, Source::Engine, output);
        } else {
            self.settle(call, state, Source::Engine, Output::error(wording::stopped_between_steps(call.notes.keys())));
        }
    }

    pub(super) fn prepared(&mut self, id: CallId, preparation: Preparation) {
        let (Some(call), Some(Activity::Preparing { key, nonce, repeat, maybe_applied })) =
            (self.state.call(id).cloned(), self.live.calls.get(&id).copied())
        else {
            return self.act(Action::Discard(id));
        };
        self.live.calls.insert(id, Activity::Cleared { maybe_applied });
        let effect = self.spec(&call.tool).map(|spec| spec.effect).filter(|_| self.ending().is_none());
        match (preparation, effect) {
            (_, None) => self.act(Action::Discard(id)),
            (Preparation::Failed(output), _) => self.turn_down(&call, maybe_applied, CallState::Failed, output),
            (Preparation::Denied(output), _) => self.turn_down(&call, maybe_applied, CallState::Denied, output),
            (Preparation::NeedsApproval, _) if maybe_applied => self.doubt(&call, Source::Recovery, String::new()),
            (Preparation::NeedsApproval, _) => self.hold(Hold::Approval { call: id, key }),
            (Preparation::Ready { plan, changes }, Some(effect)) => {
                self.record(Record::Intended(Intent { call: id, key, nonce, effect, plan, changes, repeat }));
                self.live.calls.insert(id, Activity::Running);
                self.release(&call);
                self.act(if effect == Effect::ReadOnly {
                    Action::Read(id)
                } else {
                    Action::AfterSync(Durable::Start(id))
                });
            }
        }
    }

    pub(super) fn observed(&mut self, id: CallId, evidence: Evidence) {
        let (Some(call), Some(activity)) = (self.state.call(id).cloned(), self.live.calls.remove(&id)) else { return };
        let is_keyed = matches!(call.intent, Some(Intent { effect: Effect::Keyed { .. }, .. }));
        match evidence {
            // That says nothing about the attempts before it.
            Evidence::NotApplied if is_keyed && call.attempts > 1 => {
                self.live.calls.insert(id, Activity::Cleared { maybe_applied: true });
            }
            // The next process may be able to find out more.
            Evidence::Unknown(_) | Evidence::Running if self.live.mode == Mode::Suspending => {}
            evidence if activity == Activity::Running => self.recover(&call, Some(evidence), Source::Tool),
            evidence => self.recover(&call, Some(evidence), Source::Recovery),
        }
    }

    pub(super) fn held_below(&mut self, id: CallId, below: Option<HeldBelow>) {
        if let (Some(call), Some(_)) = (self.state.call(id), self.live.calls.remove(&id)) {
            self.hold(Hold::SubAgent { call: id, key: self.key_of(call), below });
        }
    }

    fn recover(&mut self, call: &OpenCall, evidence: Option<Evidence>, source: Source) {
        let Some(intent) = &call.intent else { return };
        // What the tool declared then holds only if the tool that would act now declares it too.
        let same_class = |spec: &Spec| std::mem::discriminant(&spec.effect) == std::mem::discriminant(&intent.effect);
        let trusted = intent.effect == Effect::ReadOnly || self.spec(&call.tool).is_some_and(same_class);
        let age = Duration::from_millis(
            (self.state.elapsed - call.first_attempt_at).saturating_add(self.now.saturating_sub(self.state.updated)),
        );
        let attempt = Attempt::of(&call.tool, &call.args, intent);
        match decide(if trusted { intent.effect } else { Effect::Opaque }, age, evidence) {
            Recovery::Inspect => self.attend(call.id, Action::Inspect(attempt)),
            Recovery::Reattach => {
                self.record(Record::Reattached(call.id));
                self.attend(call.id, Action::Reattach(attempt));
            }
            Recovery::Settle(output) => {
                self.settle(call, if output.is_error { CallState::Failed } else { CallState::Done }, source, output);
            }
            Recovery::SettleCancelled(output) => self.settle(call, CallState::Cancelled, source, output),
            Recovery::Run { maybe_applied } if self.live.mode == Mode::Driving => self.begin(call, maybe_applied),
            Recovery::Run { .. } => {}
            Recovery::Doubt(known) => self.doubt(call, source, known),
        }
    }

    fn attend(&mut self, call: CallId, action: Action) {
        let interrupt = matches!(action, Action::Reattach(_)) && self.ending() == Some(End::Cancelled);
        self.live.calls.insert(call, Activity::Recovering);
        self.act(action);
        if interrupt {
            self.act(Action::Interrupt(call));
        }
    }

    fn doubt(&mut self, call: &OpenCall, source: Source, known: String) {
        self.live.calls.remove(&call.id);
        if self.state.rules.on_doubt == OnDoubt::Check && self.spec(&call.tool).is_some_and(|spec| spec.inspectable) {
            self.settle(call, CallState::InDoubt, source, Output::error(wording::in_doubt(&known)));
        } else {
            self.hold(Hold::InDoubt { call: call.id, key: self.key_of(call), known });
        }
    }

    pub(super) fn settle(&mut self, call: &OpenCall, state: CallState, source: Source, output: Output) {
        let shown = Some(self.room_for_a_result()).filter(|room| output.as_text().len() > *room);
        let outcome = Outcome { state, source, output: Arc::new(output), shown };
        self.record(Record::Settled { call: call.id, key: self.key_of(call), outcome });
        self.live.calls.remove(&call.id);
        self.release(call);
        // Only these leave no evidence from which the result could be had again.
        self.step.urgent |= matches!(call.intent, Some(Intent { effect: Effect::Opaque | Effect::Keyed { .. }, .. }));
    }

    /// A batch may fill half the window, since a summary can clear the rest. Its calls share that evenly.
    fn room_for_a_result(&self) -> usize {
        let Some(model) = self.setup.models.get(self.model_index()) else { return usize::MAX };
        let (context, calls) = (&self.state.context, self.state.calls().count());
        let cleared = if self.state.rules.compaction.enabled { 0 } else { context.tokens() };
        (context.bytes_in(model.context_window.saturating_sub(cleared) / 2) / calls.max(1)).max(MIN_SHOWN_BYTES)
    }

    /// Deletes the evidence of the attempt that `call` had before this step, once this step is on disk.
    fn release(&mut self, call: &OpenCall) {
        if let Some(intent) = call.intent.as_ref().filter(|intent| intent.effect != Effect::ReadOnly) {
            self.act(Action::AfterSync(Durable::Release(Attempt::of(&call.tool, &call.args, intent))));
        }
    }
}
