//! The contract between the engine and a model.

use std::any::Any;

use futures_util::stream::BoxStream;
use uuid::Uuid;

use crate::{Block, BlockKind, ByKind, Context, Failure, ModelId, Reply, Stop, Thinking, Usage};

/// Something that continues a conversation.
pub trait Model: Send + Sync {
    /// What the engine must know about it.
    fn info(&self) -> &ModelInfo;

    /// Its credential, which is then masked wherever a tool or an error would show it.
    fn secret(&self) -> Option<&str> {
        None
    }

    /// Sends `request` once; the engine does the retrying. A stream that ends without [`Delta::Stop`] has failed.
    fn stream(&self, request: Request<'_>) -> BoxStream<'static, Result<Delta, Failure>>;
}

/// A model's identity, sizes and price.
#[derive(Debug, Clone, PartialEq)]
pub struct ModelInfo {
    /// Its name.
    pub id: ModelId,
    /// The most tokens in a request and its reply together.
    pub context_window: u64,
    /// The most tokens in a reply.
    pub max_tokens: u64,
    /// Whether it takes a thinking level.
    pub reasoning: bool,
    /// Whether it takes images.
    pub images: bool,
    /// US dollars per million tokens, each with the request size above which it applies. Empty if not known.
    pub prices: Vec<(u64, ByKind<f64>)>,
}

impl ModelInfo {
    /// A text model with a window of 128,000 tokens, replies of up to 16,384 and no known price.
    pub fn new(id: ModelId) -> Self {
        Self { id, context_window: 128_000, max_tokens: 16_384, reasoning: false, images: false, prices: Vec::new() }
    }

    pub(crate) fn price(&self, usage: Usage) -> Usage {
        let size = usage.tokens.total() - usage.tokens.output;
        let tier = self.prices.iter().filter(|(above, _)| *above == 0 || size > *above).max_by_key(|(above, _)| *above);
        tier.map_or(usage, |(_, price)| usage.priced(price))
    }
}

/// One request to a [`Model`].
pub struct Request<'a> {
    /// The conversation.
    pub context: &'a Context,
    /// The session, for cache routing.
    pub session: Uuid,
    /// How hard to think.
    pub thinking: Thinking,
    /// The output cap, fitted to what is left of the window.
    pub max_tokens: u64,
    /// The model's own state for this conversation, such as the turns that it has already encoded.
    pub memo: &'a mut Option<Box<dyn Any + Send>>,
}

/// A piece of a reply. A `slot` names a block; blocks are stored in the order of their slots.
#[derive(Debug, Clone, PartialEq)]
#[allow(missing_docs)]
pub enum Delta {
    /// A block begins. Opening a call's slot again fills in an id or a name that was missing.
    Open { slot: u64, kind: BlockKind },
    /// More of a block's text, reasoning or arguments.
    Text { slot: u64, text: String },
    /// More of a block's signature.
    Signature { slot: u64, data: String },
    /// The counts so far. They replace earlier ones.
    Usage(Usage),
    /// The provider's name for the reply.
    Id(String),
    /// The request waits its turn in a queue of ours, so the silence is no stall.
    Queued,
    /// The reply is whole.
    Stop(Stop),
}

/// A reply being put together from its deltas.
#[derive(Debug, Default)]
pub struct Draft {
    blocks: Vec<DraftBlock>,
    usage: Option<Usage>,
    id: Option<String>,
    stop: Option<Stop>,
    bytes: usize,
}

/// A block of a [`Draft`].
#[derive(Debug)]
pub struct DraftBlock {
    slot: u64,
    /// What it is.
    pub kind: BlockKind,
    /// Its text so far.
    pub text: String,
    signature: String,
}

impl Draft {
    /// Adds `delta`. If that touches a block, this returns the block's position in [`blocks`](Self::blocks).
    pub fn apply(&mut self, delta: &Delta) -> Option<usize> {
        let position = |slot: &u64| self.blocks.iter().rposition(|block| block.slot == *slot);
        match delta {
            Delta::Open { slot, kind } => return Some(self.open(position(slot), *slot, kind)),
            Delta::Text { slot, text } => {
                self.bytes += text.len();
                return position(slot).inspect(|at| self.blocks[*at].text.push_str(text));
            }
            Delta::Signature { slot, data } => {
                self.bytes += data.len();
                return position(slot).inspect(|at| self.blocks[*at].signature.push_str(data));
            }
            Delta::Usage(usage) => self.usage = Some(*usage),
            Delta::Id(id) => self.id = Some(id.clone()),
            Delta::Stop(stop) => self.stop = Some(stop.clone()),
            Delta::Queued => {}
        }
        None
    }

    fn open(&mut self, existing: Option<usize>, slot: u64, kind: &BlockKind) -> usize {
        let Some(at) = existing else {
            self.blocks.push(DraftBlock { slot, kind: kind.clone(), text: String::new(), signature: String::new() });
            return self.blocks.len() - 1;
        };
        if let (BlockKind::Call { id, name }, BlockKind::Call { id: late_id, name: late_name }) =
            (&mut self.blocks[at].kind, kind)
        {
            for (known, late) in [(id, late_id), (name, late_name)] {
                if known.is_empty() {
                    known.clone_from(late);
                }
            }
        }
        at
    }

    /// The blocks so far, in the order that they began.
    pub fn blocks(&self) -> &[DraftBlock] {
        &self.blocks
    }

    /// The counts so far.
    pub fn usage(&self) -> Usage {
        self.usage.unwrap_or_default()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// `input_estimate` stands in if the provider gave no counts.
    pub(crate) fn finish(mut self, model: &ModelInfo, input_estimate: u64) -> Reply {
        self.blocks.sort_by_key(|block| block.slot);
        let estimate = || {
            let tokens =
                ByKind { input: input_estimate, output: crate::state::tokens_in(self.bytes), ..ByKind::default() };
            Usage { tokens, estimated: true, ..Usage::default() }
        };
        let usage = model.price(self.usage.filter(|usage| usage.tokens.total() > 0).unwrap_or_else(estimate));
        let blocks = self.blocks.into_iter().map(|DraftBlock { kind, text, signature, .. }| {
            let no_arguments = matches!(kind, BlockKind::Call { .. }) && text.trim().is_empty();
            Block { kind, text: if no_arguments { "{}".into() } else { text.into() }, signature }
        });
        let stop = self.stop.unwrap_or(Stop::Aborted);
        Reply { model: model.id.clone(), blocks: blocks.collect(), stop, usage, id: self.id }
    }
}
