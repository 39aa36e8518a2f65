//! What a model says. These types are stored: add variants last and never reorder fields.

use std::ops::AddAssign;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// One answer of a model, with its blocks unaltered and in order.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Reply {
    /// Who gave it.
    pub model: ModelId,
    /// Its parts.
    pub blocks: Vec<Block>,
    /// Why it ended.
    pub stop: Stop,
    /// What it cost.
    pub usage: Usage,
    /// The provider's name for it.
    pub id: Option<String>,
}

impl Reply {
    /// Its visible text.
    pub fn text(&self) -> String {
        let texts = self.blocks.iter().filter(|block| block.kind == BlockKind::Text && !block.text.is_empty());
        texts.map(|block| &*block.text).collect::<Vec<_>>().join("\n")
    }

    /// Its tool calls.
    pub fn calls(&self) -> impl Iterator<Item = ToolCall<'_>> {
        self.blocks.iter().filter_map(Block::as_call)
    }
}

/// A part of a [`Reply`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Block {
    /// What `text` is.
    pub kind: BlockKind,
    /// The text, the reasoning or the arguments, exactly as the model wrote them.
    pub text: Arc<str>,
    /// Opaque data that must go back with the block, and only to the model that issued it. Often empty.
    pub signature: String,
}

impl Block {
    /// This block as a tool call, if it is one.
    pub fn as_call(&self) -> Option<ToolCall<'_>> {
        match &self.kind {
            BlockKind::Call { id, name } => Some(ToolCall { id, name, args: &self.text }),
            BlockKind::Text | BlockKind::Thinking | BlockKind::RedactedThinking => None,
        }
    }
}

/// The kinds of [`Block`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum BlockKind {
    /// Text for the user.
    Text,
    /// Reasoning.
    Thinking,
    /// Reasoning that exists only as its signature.
    RedactedThinking,
    /// A tool call.
    Call {
        /// The provider's id, which may be empty or used before. Oncely relies on it for nothing.
        id: String,
        /// The tool.
        name: String,
    },
}

/// A view of a [`BlockKind::Call`] block.
#[derive(Debug, Clone, Copy)]
pub struct ToolCall<'a> {
    /// The provider's id.
    pub id: &'a str,
    /// The tool.
    pub name: &'a str,
    /// The arguments, which need not be valid JSON.
    pub args: &'a Arc<str>,
}

/// Why a reply ended.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Stop {
    /// The model finished, with or without tool calls.
    End,
    /// It reached its output limit.
    Length,
    /// The provider refused or filtered it, for this reason.
    Refused(String),
    /// The provider wants the same conversation sent again.
    Pause,
    /// The user cancelled, or the stream broke.
    Aborted,
}

/// Names a model.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ModelId {
    /// The host's name in the configuration.
    pub provider: String,
    /// The model's name at that host.
    pub id: String,
    /// The protocol, such as `anthropic-messages`.
    pub api: String,
}

impl std::fmt::Display for ModelId {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{}/{}", self.provider, self.id)
    }
}

/// Amounts by kind of token. The kinds do not overlap.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ByKind<T: Default> {
    /// Input that no cache served.
    pub input: T,
    /// Output, reasoning included.
    pub output: T,
    /// Input served from the provider's cache.
    pub cache_read: T,
    /// Input written to that cache.
    pub cache_write: T,
}

impl ByKind<f64> {
    /// The sum over all kinds.
    pub fn total(&self) -> f64 {
        self.input + self.output + self.cache_read + self.cache_write
    }
}

impl ByKind<u64> {
    /// The sum over all kinds.
    pub fn total(&self) -> u64 {
        [self.output, self.cache_read, self.cache_write].into_iter().fold(self.input, u64::saturating_add)
    }
}

impl<T: Default + Copy> ByKind<T> {
    fn zip<U: Default + Copy, V: Default>(&self, other: &ByKind<U>, join: impl Fn(T, U) -> V) -> ByKind<V> {
        ByKind {
            input: join(self.input, other.input),
            output: join(self.output, other.output),
            cache_read: join(self.cache_read, other.cache_read),
            cache_write: join(self.cache_write, other.cache_write),
        }
    }
}

/// Tokens used and their price.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    /// How many.
    pub tokens: ByKind<u64>,
    /// The part of the output that was reasoning.
    pub reasoning: u64,
    /// In US dollars; zero if the price is not known.
    pub cost: ByKind<f64>,
    /// Whether the provider gave no counts, so that these are estimates.
    pub estimated: bool,
}

impl Usage {
    pub(crate) fn priced(self, per_million: &ByKind<f64>) -> Self {
        Self { cost: self.tokens.zip(per_million, |tokens, price| tokens as f64 * price / 1e6), ..self }
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, more: Self) {
        self.tokens = self.tokens.zip(&more.tokens, u64::saturating_add);
        self.cost = self.cost.zip(&more.cost, |a, b| a + b);
        self.reasoning = self.reasoning.saturating_add(more.reasoning);
        self.estimated = self.estimated || more.estimated;
    }
}

/// How hard a reasoning model should think.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Thinking {
    Off,
    Minimal,
    Low,
    #[default]
    Medium,
    High,
    Xhigh,
    Max,
}

impl Thinking {
    /// Every level, lowest first.
    pub const ALL: [Self; 7] = [Self::Off, Self::Minimal, Self::Low, Self::Medium, Self::High, Self::Xhigh, Self::Max];

    /// The name in flags and files.
    pub fn name(self) -> &'static str {
        ["off", "minimal", "low", "medium", "high", "xhigh", "max"][self as usize]
    }

    /// The level with this name.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|level| level.name() == name)
    }
}

/// Why a request gave no reply.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// What may be done about it.
    pub kind: FailureKind,
    /// The cause, for a person.
    pub message: String,
    /// How long the provider asked us to wait.
    pub retry_after: Option<std::time::Duration>,
}

impl Failure {
    /// A failure that names no wait.
    pub fn new(kind: FailureKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), retry_after: None }
    }
}

/// The kinds of [`Failure`].
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum FailureKind {
    /// Sending it again cannot help: a bad key, no credit, an invalid request.
    Fatal,
    /// An outage, a rate limit, a stall or a broken stream.
    Transient,
    /// No connection. It is an outage if the model has answered before, and else a wrong address.
    Unreachable,
    /// The model produced nonsense, which a few more tries may cure.
    Malformed,
    /// The conversation is larger than the model's window.
    Overflow,
    /// Earlier reasoning was refused as not belonging to this conversation or key.
    StaleThinking,
    /// An image was refused.
    BadImage,
}
