//! The journal's records. Postcard stores positions, not names: add variants last and never edit a shipped one.

use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use oncely_store::Digest;
use oncely_tools::{Content, Effect, FileChange, Key, Nonce, Output};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Failure, ModelId, Reply, Rules, Thinking, Usage};

/// A record's number in its session, from 1. It is also the id of a [`Node`].
pub type Seq = u64;

/// Milliseconds since 1970.
pub type Millis = u64;

/// A record and when it was made.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// The wall clock, which may have jumped between entries.
    pub at: Millis,
    /// What happened.
    pub record: Record,
}

impl Entry {
    /// The bytes that are stored and hashed.
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("a record encodes")
    }

    /// The entry in `bytes`, unless a later version wrote it.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::take_from_bytes(bytes).ok().and_then(|(entry, rest): (_, &[u8])| rest.is_empty().then_some(entry))
    }
}

/// A fact about a session.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Record {
    /// Always the first record.
    Created(Header),
    /// A process began to drive the session.
    Opened {
        /// The machine's boot, where it has a name.
        boot: Option<String>,
        /// Whether the one before died in the middle of a run.
        crashed: bool,
    },
    /// The process stopped on request, with the run unfinished.
    Suspended,
    /// The machine restarted during a run, so commands that ended after `since` may have lost their writes.
    Rebooted {
        /// The start of the unsafe time.
        since: Millis,
    },
    /// These rules apply from here on.
    Configured(#[serde(with = "as_json")] Arc<Rules>),
    /// The conversation grew.
    Node {
        /// The node that this one follows.
        parent: Option<Seq>,
        /// The addition.
        node: Node,
    },
    /// A message was accepted that cannot be delivered yet.
    Queued(Prompt),
    /// Work on a message began.
    RunStarted(Origin),
    /// A run that had failed or reached a limit goes on.
    RunResumed,
    /// The user cancelled the run and all queued messages.
    CancelRequested,
    /// The run is over.
    RunEnded(End),
    /// The run's answer reached whoever asked.
    Delivered,
    /// A request was sent to a model.
    Requested {
        /// Whether it asks for a summary rather than a reply.
        summary: bool,
    },
    /// More text of a reply that is taking long. It is never sent back to a model.
    Streamed(String),
    /// The request gave no usable reply.
    RequestFailed {
        /// Why.
        failure: Failure,
        /// What had arrived. It is never sent back to a model.
        fragment: Option<Arc<Reply>>,
        /// When to try again, if at all.
        retry: Option<Wake>,
    },
    /// An attempt at a call is about to start.
    Intended(Intent),
    /// Recovery found the call still running and waits for it.
    Reattached(CallId),
    /// A call has its result.
    Settled {
        /// Which.
        call: CallId,
        /// Its key, even if it never started.
        key: Key,
        /// The result.
        outcome: Outcome,
    },
    /// The session needs a person.
    Held(Hold),
    /// A person settled a doubt.
    Resolved {
        /// The call in doubt, or `None` for a hold on the whole session.
        key: Option<Key>,
        /// What they found.
        verdict: Verdict,
        /// Who they are.
        by: String,
        /// What they want the model to know.
        note: Option<String>,
    },
    /// A person allowed a call.
    Approved {
        /// Which.
        call: CallId,
        /// Who they are.
        by: String,
    },
    /// A call was found to have changed these files.
    Changed {
        /// Which.
        call: CallId,
        /// The changes, in place of any that were found before.
        changes: Vec<FileChange>,
    },
    /// The session was taken elsewhere, and its workspace is now here.
    Moved(#[serde(with = "oncely_tools::sys::path_bytes")] PathBuf),
    /// The user gave the session a name, or with an empty one took it away.
    Named(String),
    /// The conversation goes on from this node instead of from the newest.
    Jumped(Option<Seq>),
    /// The user took back all queued messages.
    Dequeued,
    /// A model was used outside the conversation: for a summary of a branch, or by a sub-agent.
    Spent(Usage),
    /// A call journaled one of its steps.
    Noted {
        /// Which.
        call: CallId,
        /// The step.
        name: String,
        /// Its result, or `None` when it begins.
        value: Option<String>,
    },
    /// A signal came for whichever call waits for it.
    Signalled {
        /// Its name.
        name: String,
        /// What it carries.
        payload: String,
    },
    /// This deferred tool is declared to the model from here on.
    Offered(String),
    /// A record of the host's own. The engine only keeps it.
    Application {
        /// What it is.
        kind: String,
        /// Its content.
        data: String,
    },
    /// A sub-agent ended. Through this record, its parent's chain vouches for its own.
    SubAgentEnded {
        /// The session that it worked for, which a copy of that is not.
        parent: Uuid,
        /// Its id.
        child: Uuid,
        /// The hash of its newest record.
        head: Digest,
    },
}

impl Record {
    /// What it says that a model used.
    pub fn usage(&self) -> Option<Usage> {
        match self {
            Self::Node { node: Node::Reply(reply), .. } | Self::RequestFailed { fragment: Some(reply), .. } => {
                Some(reply.usage)
            }
            Self::Node { node: Node::Summary(summary), .. } => Some(summary.usage),
            Self::Spent(usage) => Some(*usage),
            _ => None,
        }
    }

    /// The blobs that it refers to.
    pub fn blobs(&self) -> impl Iterator<Item = Digest> {
        let changes = match self {
            Self::Intended(Intent { changes, .. }) | Self::Changed { changes, .. } => changes.as_slice(),
            _ => &[],
        };
        changes.iter().flat_map(|change| [change.old_blob, change.new_blob]).flatten()
    }

    /// Drops its references to the blobs that are `missing`.
    pub(crate) fn forget_blobs(&mut self, mut missing: impl FnMut(&mut Digest) -> bool) {
        if let Self::Intended(Intent { changes, .. }) | Self::Changed { changes, .. } = self {
            for blob in changes.iter_mut().flat_map(|change| [&mut change.old_blob, &mut change.new_blob]) {
                blob.take_if(&mut missing);
            }
        }
    }
}

/// A session's identity.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Header {
    /// Its identity, and its stream in the store.
    pub id: Uuid,
    /// The name that it was created under.
    pub name: Option<String>,
    /// Its workspace.
    #[serde(with = "oncely_tools::sys::path_bytes")]
    pub cwd: PathBuf,
    /// The session that it was copied from or works for.
    pub parent: Option<Uuid>,
}

/// A node of the session tree. The results of a reply's calls belong to its node, so no path can part them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Node {
    /// The system prompt and tool list from here on.
    Instructions(Arc<Instructions>),
    /// The model from here on.
    Model(ModelChoice),
    /// A message from the user.
    User {
        /// What they said.
        content: Vec<Content>,
        /// The [`Record::Queued`] that this delivers.
        queued: Option<Seq>,
    },
    /// A message from Oncely to the model.
    Notice(String),
    /// A message from the model.
    Reply(Arc<Reply>),
    /// Replaces the conversation before `kept_from`.
    Summary(Summary),
    /// Calls that the user made themselves, in the form of a reply.
    Action {
        /// The calls.
        calls: Arc<Reply>,
        /// Whether the model is told of them and their results.
        told: bool,
    },
}

impl Node {
    /// The reply that holds this node's calls, if it can have any.
    pub fn reply(&self) -> Option<&Arc<Reply>> {
        match self {
            Self::Reply(reply) | Self::Action { calls: reply, .. } => Some(reply),
            Self::Instructions(_) | Self::Model(_) | Self::User { .. } | Self::Notice(_) | Self::Summary(_) => None,
        }
    }
}

/// The part of a request that comes before the conversation.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Instructions {
    /// The system prompt.
    pub prompt: String,
    /// The tools, in the order that they are sent.
    pub tools: Vec<Declaration>,
}

/// A tool as the model sees it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Declaration {
    /// Its name.
    pub name: String,
    /// What it does.
    pub description: String,
    /// Its JSON Schema, as text.
    pub parameters: String,
}

impl Declaration {
    /// [`parameters`](Self::parameters), parsed.
    pub fn schema(&self) -> serde_json::Value {
        serde_json::from_str(&self.parameters)
            .unwrap_or_else(|_| serde_json::json!({"type": "object", "properties": {}}))
    }
}

/// Which model to ask, and how.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ModelChoice {
    /// The model.
    pub model: ModelId,
    /// Its thinking level.
    pub thinking: Thinking,
}

/// The result of a compaction.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    /// What the model wrote.
    pub text: String,
    /// What the journal adds: the user's own words and the effects so far.
    pub facts: String,
    /// The first node that stays in the conversation.
    pub kept_from: Seq,
    /// The conversation's size before.
    pub tokens_before: u64,
    /// What the summary cost.
    pub usage: Usage,
}

/// A message on its way in.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Prompt {
    /// What the user said.
    pub content: Vec<Content>,
    /// When the model should get it.
    pub delivery: Delivery,
    /// The submission that it came in.
    pub origin: Origin,
}

/// What to do with a message that arrives during a run.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Delivery {
    /// Start a run of its own when this one has finished.
    #[default]
    FollowUp,
    /// Join this run once the current tool calls are done.
    Steer,
    /// End this run as soon as the calls that have started are accounted for, and start a new one.
    Replace,
}

/// Identifies a submission.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    /// The hash of its messages.
    pub digest: Digest,
    /// The caller's key for it.
    pub request_id: Option<String>,
}

/// How a run ended.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum End {
    /// The model finished the task.
    Done,
    /// It cannot go on, for this reason. It can be resumed.
    Failed(String),
    /// It reached this limit. It can be resumed.
    Limit(String),
    /// The user cancelled it.
    Cancelled,
    /// A new prompt took its place.
    Superseded,
}

/// When and where to send the next request.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Wake {
    /// Not before this.
    pub until: Millis,
    /// 0 for the chosen model, 1 for its first fallback, and so on.
    pub fallback: usize,
}

/// A call's place in the journal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CallId {
    /// The reply that made it.
    pub reply: Seq,
    /// Its position among that reply's calls.
    pub index: usize,
}

/// All that recovery will need to know about an attempt, because nothing else survives.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Intent {
    /// The call, whose reply holds the tool's name and arguments.
    pub call: CallId,
    /// The same on every attempt.
    pub key: Key,
    /// Different on every attempt.
    pub nonce: Nonce,
    /// The tool's class at the time.
    pub effect: Effect,
    /// The tool's own notes.
    pub plan: Bytes,
    /// The files that it will change.
    pub changes: Vec<FileChange>,
    /// Whether it repeats an earlier call that was in doubt, whose key it carries.
    pub repeat: bool,
}

/// A call's result.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    /// How it ended.
    pub state: CallState,
    /// How that is known.
    pub source: Source,
    /// The whole result.
    pub output: Arc<Output>,
    /// How many bytes of its text the model sees, if there is no room for all.
    pub shown: Option<usize>,
}

/// Where a call stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CallState {
    /// It has an intent and no outcome.
    Running,
    /// It succeeded.
    Done,
    /// It is known to have failed.
    Failed,
    /// It was stopped, or never started, because its run was.
    Cancelled,
    /// It was not allowed to start.
    Denied,
    /// Whether it took effect cannot be proved.
    InDoubt,
    /// It waits for a person.
    AwaitingApproval,
}

impl CallState {
    /// The name in the audit.
    pub fn name(self) -> &'static str {
        ["running", "done", "failed", "cancelled", "denied", "in_doubt", "awaiting_approval"][self as usize]
    }
}

/// Where an [`Outcome`] came from.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Source {
    /// The tool, in the process that started it.
    Tool,
    /// Evidence found after a restart.
    Recovery,
    /// The engine, which did not start the call.
    Engine,
    /// This person.
    Person(String),
    /// The engine, which refused a blind repeat of the call with this key.
    RepeatOf(Key),
}

/// Why a session needs a person.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Hold {
    /// A call may or may not have taken effect. `known` is what little there is to go by.
    InDoubt { call: CallId, key: Key, known: String },
    /// The model keeps asking, without checking, to repeat the call in doubt that has this `key`.
    Insisted { call: CallId, key: Key },
    /// The policy says to ask before this call.
    Approval { call: CallId, key: Key },
    /// The process has died again and again at the same step.
    CrashLoop,
    /// The session was salvaged, and the original had later records whose effects it does not show.
    Incomplete,
    /// The call's sub-agent is held, and an answer for the call goes to it. Without `below`, it keeps crashing.
    SubAgent { call: CallId, key: Key, below: Option<HeldBelow> },
}

/// The call of a sub-agent that holds its parent.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct HeldBelow {
    pub key: Key,
    pub tool: String,
    pub args: Arc<str>,
    /// Otherwise it is in doubt.
    pub needs_approval: bool,
}

impl Hold {
    /// Whether it is answered by approving or denying, rather than by resolving.
    pub fn needs_approval(&self) -> bool {
        matches!(
            self,
            Self::Approval { .. } | Self::SubAgent { below: Some(HeldBelow { needs_approval: true, .. }), .. }
        )
    }

    /// The call that waits, and the key to answer for.
    pub fn call(&self) -> Option<(CallId, Key)> {
        match self {
            Self::InDoubt { call, key, .. }
            | Self::Insisted { call, key }
            | Self::Approval { call, key }
            | Self::SubAgent { call, key, .. } => Some((*call, *key)),
            Self::CrashLoop | Self::Incomplete => None,
        }
    }

    /// The key that an [`Answer`](crate::Answer) names: that of the call, or of its sub-agent's call.
    pub fn key(&self) -> Option<Key> {
        match self {
            Self::SubAgent { below: Some(below), .. } => Some(below.key),
            _ => self.call().map(|(_, key)| key),
        }
    }
}

/// A person's answer to a doubt.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// It took effect.
    Happened,
    /// It did not; the model decides what to do next.
    DidNotHappen,
    /// Run it again with the same key.
    RunAgain,
}

/// For values that will gain fields: JSON inside the record lets old ones take their defaults.
mod as_json {
    use serde::de::{DeserializeOwned, Error as _};
    use serde::ser::Error as _;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(value: &impl Serialize, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(&serde_json::to_string(value).map_err(S::Error::custom)?)
    }

    pub fn deserialize<'de, T: DeserializeOwned, D: Deserializer<'de>>(input: D) -> Result<T, D::Error> {
        serde_json::from_str(&String::deserialize(input)?).map_err(D::Error::custom)
    }
}
