//! The calls of the newest reply, until all are settled, and the doubts that outlast them.

use std::sync::Arc;

use oncely_store::Digest;
use oncely_tools::Key;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{CallId, Hold, Intent, Millis, Outcome, Reply, Seq, Stop};

/// A reply's calls.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    /// The reply's node.
    pub reply: Seq,
    /// Its calls, in order.
    pub calls: Vec<OpenCall>,
    /// Whether the user made them, rather than the model.
    pub by_user: bool,
    pub(crate) cancelled: bool,
    pub(crate) began: Millis,
    /// Whether the reply broke off, so that its arguments may be incomplete.
    pub(crate) cut_off: bool,
}

/// A call in a [`Batch`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct OpenCall {
    /// Its place in the journal.
    pub id: CallId,
    /// The provider's id.
    pub provider_id: String,
    /// The tool.
    pub tool: String,
    /// The arguments, as the model wrote them.
    pub args: Arc<str>,
    /// Its key, once a record holds one.
    pub key: Option<Key>,
    /// Why it waits for a person.
    pub hold: Option<Hold>,
    /// Its result.
    pub outcome: Option<Outcome>,
    /// The steps that it has begun, with the results of those that are done.
    pub notes: std::collections::BTreeMap<String, Option<String>>,
    /// The latest attempt.
    pub(crate) intent: Option<Intent>,
    /// The one before, whose evidence may not have been deleted.
    pub(crate) superseded: Option<Intent>,
    pub(crate) attempts: u32,
    /// On the clock of [`State::elapsed`](crate::State).
    pub(crate) first_attempt_at: Millis,
    pub(crate) approved: bool,
    /// Whether a person has said that the latest attempt may be ignored.
    pub(crate) run_again: bool,
    pub(crate) repeat: bool,
}

impl Batch {
    pub(super) fn of(seq: Seq, at: Millis, reply: &Reply) -> Option<Self> {
        let calls = reply.calls().enumerate().map(|(index, call)| OpenCall {
            id: CallId { reply: seq, index },
            provider_id: call.id.into(),
            tool: call.name.into(),
            args: call.args.clone(),
            key: None,
            hold: None,
            outcome: None,
            notes: Default::default(),
            intent: None,
            superseded: None,
            attempts: 0,
            first_attempt_at: 0,
            approved: false,
            run_again: false,
            repeat: false,
        });
        let calls: Vec<_> = calls.collect();
        (!calls.is_empty()).then(|| Self {
            reply: seq,
            calls,
            by_user: false,
            cancelled: false,
            began: at,
            cut_off: reply.stop != Stop::End,
        })
    }

    /// Whether `other` made the same calls and got the same results.
    pub(super) fn repeats(&self, other: &Self) -> bool {
        fn essence(call: &OpenCall) -> impl PartialEq {
            (&call.tool, &call.args, call.outcome.as_ref().map(|outcome| &outcome.output.content))
        }
        self.calls.len() == other.calls.len()
            && self.calls.iter().zip(&other.calls).all(|(a, b)| essence(a) == essence(b))
    }
}

impl OpenCall {
    /// The same for two calls that would have the same effect, however their JSON is laid out.
    pub(crate) fn fingerprint(&self) -> Digest {
        let mut args: Value = serde_json::from_str(&self.args).unwrap_or_default();
        args.as_object_mut().map(|fields| fields.remove("timeout"));
        args.sort_all_objects();
        blake3::hash(format!("{} {args}", self.tool).as_bytes())
    }

    /// One line that says which call this is.
    pub fn label(&self) -> String {
        label(&self.tool, &self.args)
    }
}

/// One short line for a call: the tool and its main argument.
pub fn label(tool: &str, args: &str) -> String {
    const MAX_CHARS: usize = 120;
    #[derive(Deserialize)]
    struct Main<'a> {
        #[serde(borrow)]
        command: Option<std::borrow::Cow<'a, str>>,
        pattern: Option<String>,
        path: Option<String>,
        url: Option<String>,
        task: Option<String>,
    }
    let main = serde_json::from_str::<Main>(args).ok();
    let main = main.as_ref().and_then(|main| {
        main.command
            .as_deref()
            .or(main.pattern.as_deref())
            .or(main.path.as_deref())
            .or(main.url.as_deref())
            .or(main.task.as_deref())
    });
    let mut chars = main.unwrap_or(args).trim().chars().map(|c| if c.is_whitespace() { ' ' } else { c });
    let start: String = chars.by_ref().take(MAX_CHARS).collect();
    format!("{tool} {start}{}", if chars.next().is_some() { "…" } else { "" })
}

/// A call in doubt that the model was told about. It must check before it may repeat the call.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Doubt {
    /// The call's key.
    pub key: Key,
    /// The call's [`label`].
    pub label: String,
    pub(crate) fingerprint: Digest,
    /// The reply that made the call.
    pub(crate) reply: Seq,
    /// The first later reply of which a call ran.
    pub(crate) checked_in: Option<Seq>,
    /// The first later reply whose repeat was refused.
    pub(crate) refused_in: Option<Seq>,
}
