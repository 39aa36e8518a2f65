use std::fmt;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::{Output, Sandbox, Secrets};

/// A future that can be sent to another task.
pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// Something that the model can call.
///
/// A call goes through [`prepare`](Self::prepare), a commit of its intent, the prepared effect, a commit of its
/// outcome, and [`release`](Self::release). If the process dies between the two commits, the next one calls
/// [`inspect`](Self::inspect).
pub trait Tool: Send + Sync {
    /// What the model and the engine are told about this tool.
    fn spec(&self) -> &Spec;

    /// What the call acts on, for policy rules with a pattern. By default that is one subject, named by each
    /// top-level argument as `name=value`.
    fn subjects(&self, call: &Call) -> Vec<Subject> {
        Subject::of_arguments(call)
    }

    /// Checks the arguments and gets ready, without any side effect. An error is the call's result.
    fn prepare(&self, call: Call) -> BoxFuture<'_, Result<Prepared, Output>>;

    /// Finds out what became of the attempt that had this nonce and [`Prepared::plan`]. It may be asked again.
    fn inspect(&self, _call: Call, _plan: Bytes) -> BoxFuture<'_, Evidence> {
        Box::pin(async { Evidence::Unknown(String::new()) })
    }

    /// Waits for an attempt that `inspect` found [`Evidence::Running`].
    fn reattach(&self, call: Call, plan: Bytes) -> BoxFuture<'_, Evidence> {
        self.inspect(call, plan)
    }

    /// Deletes an attempt's evidence, which the journal no longer needs. It must be quick, and may be repeated.
    fn release(&self, _call: &Call, _plan: &[u8]) {}
}

/// One thing that a call acts on, such as a file or one command of a pipeline.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Subject {
    /// Ways to write it that are sure to be the whole truth. Any rule can match these.
    pub names: Vec<String>,
    /// Ways that may hide something. Only rules that ask or deny match these.
    pub hints: Vec<String>,
}

impl Subject {
    pub(crate) fn of_arguments(call: &Call) -> Vec<Self> {
        let args: serde_json::Map<String, serde_json::Value> = call.parse().unwrap_or_default();
        let value = |value: &serde_json::Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        let names = args.iter().map(|(name, argument)| format!("{name}={}", value(argument)));
        vec![Self { names: names.collect(), hints: args.values().map(value).collect() }]
    }
}

/// A tool's declaration.
#[derive(Debug, Clone, PartialEq)]
pub struct Spec {
    /// Letters, digits, `_` and `-`; at most 64.
    pub name: String,
    /// What the model reads.
    pub description: String,
    /// The JSON Schema of the arguments, as JSON text.
    pub parameters: String,
    /// What may be done about a call that a crash left open.
    pub effect: Effect,
    /// Whether its effects may run alongside other independent ones instead of in the model's order.
    pub independent: bool,
    /// Whether a model can check for itself if a call took effect, so that doubt need not hold the session.
    pub inspectable: bool,
}

impl Spec {
    /// A declaration whose schema comes from the argument type `A` and its doc comments.
    pub fn new<A: JsonSchema>(name: impl Into<String>, description: impl Into<String>, effect: Effect) -> Self {
        let (name, description, parameters) = (name.into(), description.into(), crate::schema::of::<A>());
        Self { name, description, parameters, effect, independent: false, inspectable: false }
    }
}

/// A tool's effect class. It is stored in each intent, so add variants last.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Effect {
    /// It changes nothing, so it is run again.
    ReadOnly,
    /// [`Tool::inspect`] can tell whether it was applied.
    Checkable,
    /// Its target ignores a repeat of [`Call::key`], so it is run again with that key.
    Keyed {
        /// How long after the first attempt the target is sure to remember the key.
        lifetime: Duration,
    },
    /// It runs under a process that outlives the engine and leaves a receipt.
    Supervised,
    /// Nothing can be known, so it is in doubt.
    Opaque,
    /// All its effects are in [`Call::step`]s, so it is run again and skips those that are done.
    Stepwise,
}

/// An idempotency key. It is the same on every attempt at a call, and no other call has it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Key(pub blake3::Hash);

impl fmt::Display for Key {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.pad(&self.0.to_hex())
    }
}

/// Names one attempt. Evidence counts only if it carries the latest nonce.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Nonce(pub [u8; 16]);

impl fmt::Display for Nonce {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:032x}", u128::from_be_bytes(self.0))
    }
}

/// One attempt at a call.
#[derive(Clone)]
pub struct Call {
    /// The arguments, as the JSON text that the model wrote.
    pub args: Arc<str>,
    /// Send this to any target that honours idempotency keys.
    pub key: Key,
    /// This attempt's name.
    pub nonce: Nonce,
    /// The session's workspace.
    pub cwd: Arc<Path>,
    /// A private folder, perhaps not yet created, for evidence. It is deleted when the run ends.
    pub spool: Arc<Path>,
    /// A private folder, perhaps not yet created, for files that a result refers to. It lasts as long as the session.
    pub archive: Arc<Path>,
    /// Fires when the user cancels. Stop soon and return what there is so far.
    pub cancel: CancellationToken,
    /// Fires when the user cancels or the process is stopping. The call has five seconds from then.
    pub stopping: CancellationToken,
    /// The limit for each [`step`](Self::step).
    pub step_timeout: Duration,
    /// Where it runs.
    pub environment: Arc<Environment>,
    /// Takes what the call has to report before its result.
    pub recorder: Arc<dyn Recorder>,
}

/// Where and how the built-in tools act.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Environment {
    /// Values to keep out of results, stored files and errors.
    pub secrets: Secrets,
    /// What tools are confined to. A tool of your own must use [`confined`](Self::confined) to honour it.
    pub sandbox: Option<Sandbox>,
    /// A command that the shell is started under, such as `bwrap …` or `docker run --rm -i …`. It must pass stdin on,
    /// see the workspace at the same path, and take its command with it when it is killed.
    pub launcher: Vec<String>,
    /// Whether a session's last owner may be frozen rather than dead, and so may yet finish a write.
    pub has_rivals: bool,
}

impl Environment {
    /// Runs `work` within the sandbox, if there is one.
    pub fn confined<T: Send>(&self, work: impl FnOnce() -> T + Send) -> std::io::Result<T> {
        match &self.sandbox {
            Some(sandbox) => sandbox.run(work),
            None => Ok(work()),
        }
    }
}

/// A running call's line to the engine.
pub trait Recorder: std::any::Any + Send + Sync {
    /// Shows the output so far to whoever is watching. It is not journaled.
    fn progress(&self, output: String);

    /// Journals changes to files that were not known beforehand, with the blobs that they name.
    fn changed(&self, changes: Vec<FileChange>, blobs: Vec<Bytes>);

    /// Journals that a step has begun, or with a value that it is done, together with the kind and data of each record that
    /// it attached. The future ends once that is on disk.
    fn note(&self, name: &str, value: Option<String>, attached: Vec<(String, String)>) -> BoxFuture<'static, ()>;

    /// What this call has noted under `name`, in this process or an earlier one.
    fn recall(&self, name: &str) -> BoxFuture<'static, Option<Option<String>>>;

    /// See [`Call::signal`].
    fn signal(&self, name: &str) -> BoxFuture<'static, String>;

    /// Says that the call sleeps until `time`, for as long as the result is kept.
    fn asleep(&self, _time: std::time::SystemTime) -> Box<dyn Send> {
        Box::new(())
    }

    /// What [`Call::attach`] does outside a step.
    fn attach(&self, kind: String, data: String);

    /// Whether a call on `whole` may show `part`: the rules for this tool and for `read` are no stricter about it.
    fn may_show(&self, whole: &[Subject], part: &[Subject]) -> bool;

    /// Declares a deferred tool to the model, from the next request on.
    fn offer(&self, tool: &str);
}

impl Call {
    /// The arguments as an `A`, or the error to give the model.
    pub fn parse<A: DeserializeOwned>(&self) -> Result<A, Output> {
        serde_json::from_str(&self.args).map_err(|error| {
            Output::error(format!(
                "Invalid arguments: {error}. Nothing was run; check the tool's schema and call it again."
            ))
        })
    }
}

/// A call that is ready to start. Dropping it means that it never will.
pub struct Prepared {
    /// All that `inspect` will need. It is stored in the intent, so its encoding must stay readable.
    pub plan: Bytes,
    /// The files that the effect will change.
    pub changes: Vec<FileChange>,
    /// The content that those files have now, to keep for undo.
    pub blobs: Vec<Bytes>,
    /// The effect. It is first polled once the intent is on disk.
    pub effect: BoxFuture<'static, Evidence>,
}

impl Prepared {
    /// An effect with no plan.
    pub fn new(effect: impl Future<Output = Evidence> + Send + 'static) -> Self {
        Self { plan: Bytes::new(), changes: Vec::new(), blobs: Vec::new(), effect: Box::pin(effect) }
    }
}

/// A change to one file. `None` means that the file does not exist.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FileChange {
    /// Absolute, with links resolved.
    #[serde(with = "crate::sys::path_bytes")]
    pub path: PathBuf,
    /// The hash of the old content.
    pub before: Option<blake3::Hash>,
    /// The hash of the new content.
    pub after: Option<blake3::Hash>,
    /// The blob that holds the old content, with secrets masked, if that was kept.
    pub old_blob: Option<blake3::Hash>,
    /// Likewise for the new content, where the call's arguments do not show it.
    pub new_blob: Option<blake3::Hash>,
    /// The old permission bits.
    pub mode: u32,
    /// How many of the folders above it were created with it.
    pub new_folders: usize,
    /// The permission bits of the folders above it that went with it, nearest first.
    pub folder_modes: Vec<u32>,
}

/// What is known about an attempt.
#[derive(Debug, Clone, PartialEq)]
pub enum Evidence {
    /// It ran to its end, well or badly, with this result.
    Finished(Output),
    /// It was stopped by [`Call::cancel`], with this partial result.
    Cancelled(Output),
    /// It had no effect and never will.
    NotApplied,
    /// It is still going on.
    Running,
    /// It cannot be told. The text says what little is known, such as partial output.
    Unknown(String),
}
