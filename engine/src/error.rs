use std::path::PathBuf;

use uuid::Uuid;

use crate::Seq;

/// Why a session could not do what it was asked. A run that fails is not an error: see [`End`](crate::End).
#[derive(Debug, Clone, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    /// After this the session starts nothing more. Reopen it to learn what reached the disk.
    #[error(transparent)]
    Store(#[from] oncely_store::Error),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("{} holds no session {id}", path.display())]
    NoSuchSession { path: PathBuf, id: Uuid },
    #[error("record {seq} in {} was written by a later version; upgrade Oncely", path.display())]
    NewerRecord { path: PathBuf, seq: Seq },
    #[error("the session has stopped")]
    Stopped,
}

/// A request that does not fit the session's state. Nothing was changed.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[allow(missing_docs)]
pub enum Refusal {
    #[error("the session has no agent; configure one first")]
    NoAgent,
    #[error("the prompt is empty")]
    EmptyPrompt,
    #[error("request id `{0}` was used for a different prompt; use a new id, or send the same prompt")]
    RequestIdReused(String),
    #[error("{0} messages are already queued; wait until some have been delivered")]
    QueueFull(usize),
    #[error("the price of {0} is not known, so a cost limit cannot be kept; give the model a `cost`, or limit tokens")]
    NoPrice(String),
    #[error("a run is unfinished; let it end or cancel it first")]
    Busy,
    #[error("the session has no node {0}")]
    NoSuchNode(Seq),
    #[error("the conversation is too short to compact")]
    NothingToCompact,
    #[error("no summary was made: {0}")]
    NotCompacted(String),
    #[error("no call {}is {what}; the audit shows each call's key and state", if prefix.is_empty() { String::new() } else { format!("with a key starting `{prefix}` ") })]
    NoSuchCall { what: &'static str, prefix: String },
    #[error("several calls are {0}; give the start of one's key")]
    SeveralCalls(&'static str),
    #[error("that call only waits for its sub-agent's call {0:.8}; give that one's key")]
    WaitsForSubAgent(String),
    #[error("that call already has another answer, which the audit shows; give that one again to go on")]
    AnsweredOtherwise,
}
