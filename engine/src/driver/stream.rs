//! The request in flight.

use std::any::Any;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use oncely_tools::Content;
use oncely_tools::points::Point;
use tokio::time::{Instant, Sleep};

use crate::hooks::Hooks;
use crate::{Agent, Context, Delta, Draft, Failure, FailureKind, Model, Reply, Request, State, Stop, Thinking};

/// A reply that takes longer than this has its text journaled this often.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(1000);
const MAX_REPLY_BYTES: usize = 64 << 20;
const MAX_BLOCKS: usize = 4096;

type Memo = Box<dyn Any + Send>;

pub(super) enum Streaming {
    Delta(Delta),
    Text(String),
    Over(Reply, Option<Failure>),
}

pub(super) struct Streams {
    pub agent: Agent,
    current: Option<Current>,
    /// The model that was last asked, and what it keeps about this conversation.
    memo: Option<(Arc<dyn Model>, Option<Memo>)>,
}

struct Current {
    model: Arc<dyn Model>,
    /// `None` once aborted.
    deltas: Option<Deltas>,
    draft: Draft,
    input_estimate: u64,
    is_aside: bool,
    unjournaled: String,
    stall: Duration,
    last_progress: Instant,
    tick: Pin<Box<Sleep>>,
    span: tracing::Span,
}

impl Default for Streams {
    fn default() -> Self {
        Self { agent: Agent::without_model(), current: None, memo: None }
    }
}

impl Streams {
    pub(super) fn start(&mut self, state: &State, model: usize, max_tokens: u64, aside: Option<&Context>) {
        let model = self.agent.models[model].clone();
        self.memo.take_if(|(last, _)| !Arc::ptr_eq(last, &model));
        let (memo, thinking) = match aside {
            Some(_) => (&mut None, Thinking::Off),
            None => (&mut self.memo.get_or_insert_with(|| (model.clone(), None)).1, self.agent.setup.thinking),
        };
        let (context, stall) = (aside.unwrap_or(&state.context), Duration::from_millis(state.rules.retry.stall_ms));
        let mut deltas = model.stream(Request { context, session: state.header.id, thinking, max_tokens, memo });
        if let Some(question) = aside.and_then(|aside| aside.turns.first()).filter(|_| !self.agent.hooks.0.is_empty()) {
            deltas =
                unless_hooked(self.agent.hooks.clone(), Content::text_of(&question.said.user_content()).into(), deltas);
        }
        self.current = Some(Current {
            span: tracing::info_span!("model call", model = %model.info().id, summary = aside.is_some()),
            deltas: Some(deltas),
            model,
            draft: Draft::default(),
            input_estimate: context.tokens(),
            is_aside: aside.is_some(),
            unjournaled: String::new(),
            stall,
            last_progress: Instant::now(),
            tick: Box::pin(tokio::time::sleep(PROGRESS_INTERVAL.min(stall))),
        });
    }

    pub(super) fn abort(&mut self) {
        self.current.iter_mut().for_each(|current| current.deltas = None);
    }

    /// Cancel-safe. Never ready while there is no request.
    pub(super) async fn next(&mut self) -> Streaming {
        let Some(current) = &mut self.current else { return std::future::pending().await };
        let failure = loop {
            let Some(deltas) = &mut current.deltas else {
                current.draft.apply(&Delta::Stop(Stop::Aborted));
                break None;
            };
            tokio::select! {
                biased;
                () = &mut current.tick => {
                    current.tick.as_mut().reset(Instant::now() + PROGRESS_INTERVAL.min(current.stall));
                    if current.last_progress.elapsed() >= current.stall {
                        let message = format!("{} sent nothing for {:?}", current.model.info().id, current.stall);
                        break Some(Failure::new(FailureKind::Transient, message));
                    } else if !current.unjournaled.is_empty() {
                        return Streaming::Text(std::mem::take(&mut current.unjournaled));
                    }
                }
                delta = deltas.next() => match delta.map(|delta| delta.and_then(|delta| current.take(delta))) {
                    Some(Ok(Delta::Stop(_))) => break None,
                    Some(Ok(Delta::Queued)) => current.last_progress = Instant::now(),
                    Some(Ok(_)) if current.is_aside => {}
                    Some(Ok(delta)) => return Streaming::Delta(delta),
                    Some(Err(failure)) => break Some(failure),
                    None => {
                        let message = format!("the stream from {} ended before the reply did", current.model.info().id);
                        break Some(Failure::new(FailureKind::Transient, message));
                    }
                }
            }
        };
        let Current { draft, model, input_estimate, span, .. } = self.current.take().expect("checked above");
        let reply = draft.finish(model.info(), input_estimate);
        tracing::debug!(parent: &span, tokens = reply.usage.tokens.total(), failed = failure.is_some());
        Streaming::Over(reply, failure)
    }
}

type Deltas = BoxStream<'static, Result<Delta, Failure>>;

/// A hook's summary as a reply that cost nothing, or else the model's. That is not sent until it is polled.
fn unless_hooked(hooks: Hooks, request: String, from_model: Deltas) -> Deltas {
    let choose = async move {
        let Some(text) = hooks.summary(&request).await else { return from_model };
        let open = Delta::Open { slot: 0, kind: crate::BlockKind::Text };
        let reply =
            [open, Delta::Text { slot: 0, text }, Delta::Usage(crate::Usage::default()), Delta::Stop(Stop::End)];
        futures_util::stream::iter(reply.map(Ok)).boxed()
    };
    futures_util::stream::once(choose).flatten().boxed()
}

impl Current {
    fn take(&mut self, delta: Delta) -> Result<Delta, Failure> {
        let before = (self.draft.bytes(), self.draft.blocks().len());
        let block = self.draft.apply(&delta).map(|at| &self.draft.blocks()[at]);
        if let (Some(block), Delta::Text { text, .. }) = (block, &delta) {
            Point::MidStream.reach();
            if block.kind == crate::BlockKind::Text && !self.is_aside {
                self.unjournaled.push_str(text);
            }
        }
        match (self.draft.bytes(), self.draft.blocks().len()) {
            (bytes, blocks) if bytes > MAX_REPLY_BYTES || blocks > MAX_BLOCKS => {
                return Err(Failure::new(FailureKind::Malformed, "the reply passed 64 MiB or 4,096 blocks"));
            }
            now if now != before => self.last_progress = Instant::now(),
            _ => {}
        }
        Ok(delta)
    }
}
