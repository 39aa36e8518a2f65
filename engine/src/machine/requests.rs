//! When to ask the model, and what to do when that fails.

use std::sync::Arc;
use std::time::Duration;

use super::compaction::Cut;
use super::{Action, Machine, Mode};
use crate::{BlockKind, Delivery, End, Failure, FailureKind, Millis, ModelInfo, Node, Record, Reply, Said, Stop, Wake};

/// Tries at an address that has never answered, or at a model that produces nonsense.
const QUICK_TRIES: u32 = 3;
/// Failures in a row after which the next fallback model is tried.
const TRIES_PER_MODEL: u32 = 3;
/// How long after its failure the chosen model is tried again.
const FALLBACK_TIME: Millis = 10 * 60_000;
/// An estimate may be wrong, so a reply gets this much room even if the window seems full.
const MIN_REPLY_TOKENS: u64 = 1024;

pub(super) struct InFlight {
    model: usize,
    pub summary: Option<Cut>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) enum Sleep {
    #[default]
    Awake,
    Asleep,
    Over,
}

impl Machine {
    pub(super) fn limit_reached(&self) -> Option<String> {
        let (limits, run) = (&self.state.rules.limits, self.state.active_run()?);
        let (cost, tokens) = (run.usage.cost.total(), run.usage.tokens.total());
        let reached = [
            limits
                .cost
                .filter(|most| cost >= *most)
                .map(|most| format!("the cost limit of ${most} (${cost:.4} spent)")),
            limits
                .tokens
                .filter(|most| tokens >= *most)
                .map(|most| format!("the limit of {most} tokens ({tokens} used)")),
            limits.steps.filter(|most| run.steps >= *most).map(|most| format!("the limit of {most} steps")),
            (limits.time_ms.filter(|_| self.time_left() == 0))
                .map(|most| format!("the time limit of {:?}", Duration::from_millis(most))),
            (limits.repeats.filter(|most| run.repetition.count >= *most))
                .map(|most| format!("the limit of {most} repeats of the same calls with the same results")),
        ];
        reached.into_iter().flatten().next()
    }

    fn time_left(&self) -> Millis {
        let unrecorded = if self.state.driven { self.now.saturating_sub(self.state.updated) } else { 0 };
        let used = self.state.active_run().map_or(0, |run| run.millis) + unrecorded;
        self.state.rules.limits.time_ms.map_or(Millis::MAX, |most| most.saturating_sub(used))
    }

    pub(super) fn model_index(&self) -> usize {
        let Some(run) = self.state.active_run() else { return 0 };
        let (index, since) = run.fallback;
        let recovered = run.outage.is_none() && self.now.saturating_sub(since) > FALLBACK_TIME;
        if recovered || index >= self.setup.models.len() { 0 } else { index }
    }

    pub(super) fn model(&self) -> &ModelInfo {
        &self.setup.models[self.model_index()]
    }

    pub(super) fn move_towards_request(&mut self) -> bool {
        if self.setup.models.is_empty() || self.live.consulting.is_some() || self.is_waiting() {
            return false;
        }
        self.live.sleep = Sleep::Awake;
        let adopted = self.live.adopted.as_ref();
        if !adopted.is_some_and(|(setup, epoch)| Arc::ptr_eq(setup, &self.setup) && *epoch == self.state.context.epoch)
        {
            self.adopt_setup();
        }
        if self.compact_on_request() {
            return false;
        }
        match self.compact_if_needed() {
            Ok(true) => return false,
            Ok(false) => {}
            Err(why) => {
                self.end_run(End::Failed(why));
                return true;
            }
        }
        if !std::mem::take(&mut self.live.consulted) {
            self.tell(None);
            self.deliver(Delivery::Steer, if self.state.rules.steer_all { usize::MAX } else { 1 });
            // A retry sends the same request again.
            if self.setup.consults && self.state.active_run().is_some_and(|run| run.outage.is_none()) {
                self.live.consulting = Some(self.state.seq);
                self.act(Action::Consult(self.state.seq));
                return false;
            }
        }
        let room = self.model().context_window.saturating_sub(self.state.context.tokens() * 11 / 10);
        self.request(self.model().max_tokens.min(room.max(MIN_REPLY_TOKENS)), None);
        false
    }

    pub(super) fn consulted(&mut self, at: crate::Seq, note: Option<String>) {
        if self.live.consulting.take_if(|asked| *asked == at).is_some() {
            self.live.consulted = true;
            self.tell(note);
        }
    }

    fn is_waiting(&mut self) -> bool {
        let outage = self.state.active_run().and_then(|run| run.outage.as_ref());
        let Some((wake, failed_at)) = outage.and_then(|outage| Some((outage.wake?, outage.last_at))) else {
            return false;
        };
        // A clock that was set back must not make the wait longer than was meant.
        let wait = wake.until.saturating_sub(self.now.max(failed_at));
        if self.live.sleep == Sleep::Over && self.live.slept_in_full {
            return false;
        }
        if self.live.sleep != Sleep::Asleep && wait > 0 {
            let left = self.time_left();
            (self.live.sleep, self.live.slept_in_full) = (Sleep::Asleep, wait <= left);
            self.act(Action::Sleep(Duration::from_millis(wait.min(left))));
        }
        self.live.sleep == Sleep::Asleep
    }

    pub(super) fn request(&mut self, max_tokens: u64, summary: Option<(Cut, crate::Context)>) {
        let (model, (cut, aside)) = (self.model_index(), summary.unzip());
        self.record(Record::Requested { summary: cut.is_some() });
        self.live.request = Some(InFlight { model, summary: cut });
        self.act(Action::Request { model, max_tokens, aside: aside.map(Box::new) });
    }

    pub(super) fn replied(&mut self, mut reply: Reply, failure: Option<Failure>) {
        let Some(InFlight { model, summary }) = self.live.request.take() else { return };
        match (failure, summary) {
            (failure, Some(cut)) => self.summarised(cut, model, reply, failure),
            (Some(failure), None) => self.request_failed(model, failure, reply, false),
            (None, None) if reply.stop != Stop::Aborted => self.add_node(Node::Reply(Arc::new(reply))),
            (None, None) if reply.blocks.is_empty() => {}
            (None, None) if self.live.mode == Mode::Suspending => {
                let failure = Failure::new(FailureKind::Transient, "the process was asked to stop");
                self.record(Record::RequestFailed { failure, fragment: Some(Arc::new(reply)), retry: None });
            }
            (None, None) => {
                // Half a call must not run, and half a thought has no signature.
                reply.blocks.retain(|block| block.kind == BlockKind::Text);
                self.add_node(Node::Reply(Arc::new(reply)));
            }
        }
    }

    pub(super) fn request_failed(&mut self, model: usize, failure: Failure, fragment: Reply, summary: bool) {
        let retry = self.plan_retry(model, &failure, summary);
        // Nothing is charged for a request that was turned away.
        let fragment = (!fragment.blocks.is_empty() || !fragment.usage.estimated).then(|| Arc::new(fragment));
        let message = failure.message.clone();
        self.record(Record::RequestFailed { failure, fragment, retry: retry.as_ref().ok().copied() });
        if let Err(why) = retry {
            self.end_run(End::Failed(format!("{message}{why}")));
        }
    }

    /// An error is what to add to the failure's own message.
    fn plan_retry(&self, model: usize, failure: &Failure, summary: bool) -> Result<Wake, String> {
        let (rules, models) = (&self.state.rules.retry, &self.setup.models);
        let run = self.state.active_run().ok_or("")?;
        let (failures, rejections, since) = run
            .outage
            .as_ref()
            .map_or((1, 1, self.now), |outage| (outage.failures + 1, outage.rejections + 1, outage.since));
        let first_of_its_kind = run.outage.as_ref().is_none_or(|outage| outage.last_kind != failure.kind);
        let now = |fallback| Wake { until: self.now, fallback };
        let next_model_or = |why: &str| if model + 1 < models.len() { Ok(now(model + 1)) } else { Err(why.to_owned()) };
        let known_address = self
            .state
            .reached
            .as_ref()
            .zip(models.get(model))
            .is_some_and(|(reached, model)| reached.provider == model.id.provider);
        match failure.kind {
            FailureKind::Fatal => return next_model_or(""),
            FailureKind::Unreachable if !known_address && model == 0 && failures >= QUICK_TRIES => {
                return next_model_or("; check the provider's baseUrl and that its server is running");
            }
            FailureKind::Malformed | FailureKind::Overflow if rejections > QUICK_TRIES => return Err(String::new()),
            FailureKind::Overflow if !summary && (run.just_compacted || !self.state.rules.compaction.enabled) => {
                return Err(
                    "; the conversation does not fit the model's window, so choose a larger model or a new session"
                        .into(),
                );
            }
            FailureKind::StaleThinking | FailureKind::BadImage
                if !first_of_its_kind || !self.has_to_shed(failure.kind) =>
            {
                return next_model_or("");
            }
            FailureKind::Overflow | FailureKind::StaleThinking | FailureKind::BadImage => return Ok(now(model)),
            FailureKind::Transient | FailureKind::Unreachable | FailureKind::Malformed => {}
        }
        if rules.max_retries.is_some_and(|most| failures > most) {
            return Err(format!(" (after {failures} tries)"));
        }
        let ceiling = rules.base_delay_ms.saturating_mul(1 << (failures - 1).min(32)).min(rules.max_delay_ms);
        let jitter = u64::from(self.derive("jitter", [self.state.seq, 0]).as_bytes()[0]);
        let backoff = ceiling - ceiling / 1024 * jitter;
        let asked = failure.retry_after.map_or(0, |wait| Millis::try_from(wait.as_millis()).unwrap_or(Millis::MAX));
        let switch = models.len() > 1 && (failures % TRIES_PER_MODEL == 0 || asked > rules.max_delay_ms);
        let fallback = (model + usize::from(switch)) % models.len();
        // Another model need not wait out this one's limit, unless all of them have now been tried.
        let until = self.now.saturating_add(if fallback > model { backoff } else { backoff.max(asked) });
        if until.saturating_sub(since) > rules.budget_ms {
            let budget = Duration::from_millis(rules.budget_ms);
            return Err(format!(
                " (after {failures} tries; waiting any longer would pass the retry budget of {budget:?})"
            ));
        }
        Ok(Wake { until, fallback })
    }

    /// Whether the next request would differ from the one that was refused.
    fn has_to_shed(&self, kind: FailureKind) -> bool {
        let context = &self.state.context;
        let is_image = |part: &oncely_tools::Content| matches!(part, oncely_tools::Content::Image { .. });
        context.turns.iter().any(|turn| match (&turn.said, kind == FailureKind::BadImage) {
            (Said::User(content), true) => turn.seq >= context.images_from && content.iter().any(is_image),
            (Said::Reply(_, results), true) => {
                turn.seq >= context.images_from && results.iter().flat_map(|result| &result.content).any(is_image)
            }
            (Said::Reply(reply, _), false) => {
                turn.seq >= context.signatures_from && reply.blocks.iter().any(|block| !block.signature.is_empty())
            }
            (Said::User(_), false) | (Said::Notice(_) | Said::Summary(_), _) => false,
        })
    }
}
