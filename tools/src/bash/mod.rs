//! `bash`: commands run under a keeper, a detached process that outlives the engine and leaves a receipt.

mod capture;
mod client;
pub(crate) mod keeper;
mod report;
mod shell;
mod spool;
mod subjects;

use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use schemars::JsonSchema;
use serde::Deserialize;

use self::spool::Spool;
use crate::{BoxFuture, Call, Effect, Evidence, Output, Prepared, Spec, Tool};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60 * 60);

#[derive(Deserialize, JsonSchema)]
struct Args {
    /// The command to run
    command: String,
    /// Seconds before it is killed
    timeout: Option<f64>,
}

/// The `bash` tool.
///
/// Its keeper is a second run of the host's own executable, so this crate must be linked into that executable
/// and not into a library that it loads.
pub struct Bash {
    spec: Spec,
    /// Any POSIX shell.
    pub shell: PathBuf,
    /// Runs before each command, in the same shell.
    pub prefix: Option<String>,
    /// Variables on top of the process's own and `ONCELY_IDEMPOTENCY_KEY`.
    pub env: Vec<(String, String)>,
    /// The limit for a call that names none. The default is an hour.
    pub timeout: Option<Duration>,
}

impl Default for Bash {
    fn default() -> Self {
        let description = "Run a shell command in the working directory, with no input. \
            Returns the last 2000 lines or 50 KB of its output.";
        Self {
            spec: Spec { inspectable: true, ..Spec::new::<Args>("bash", description, Effect::Supervised) },
            shell: "bash".into(),
            prefix: None,
            env: Vec::new(),
            timeout: Some(DEFAULT_TIMEOUT),
        }
    }
}

impl Bash {
    fn job(&self, call: &Call) -> Result<keeper::Job, Output> {
        let Args { command, timeout } = call.parse()?;
        if command.contains('\0') {
            return Err(Output::error("The command holds a NUL character, which no shell accepts. Use printf '\\0'."));
        }
        // Models write 0 for "no preference".
        let timeout = timeout.filter(|seconds| *seconds > 0.0);
        let key = ("ONCELY_IDEMPOTENCY_KEY".to_owned(), call.key.to_string());
        let command = self.prefix.iter().chain([&command]).map(String::as_str).collect::<Vec<_>>().join("\n");
        Ok(keeper::Job {
            spool: Spool::of(call),
            archive: call.archive.to_path_buf(),
            shell: shell::Recipe {
                launcher: call.environment.launcher.clone(),
                program: self.shell.clone(),
                sandbox: call.environment.sandbox.clone(),
            },
            secrets: call.environment.secrets.clone(),
            orders: shell::orders(&call.cwd, self.env.iter().chain([&key]), &command),
            timeout: timeout.map_or(self.timeout, |seconds| Duration::try_from_secs_f64(seconds).ok()),
        })
    }
}

impl Tool for Bash {
    fn spec(&self) -> &Spec {
        &self.spec
    }

    fn subjects(&self, call: &Call) -> Vec<crate::Subject> {
        call.parse().map(|Args { command, .. }| subjects::of(&command)).unwrap_or_default()
    }

    fn prepare(&self, call: Call) -> BoxFuture<'_, Result<Prepared, Output>> {
        Box::pin(async move {
            let armed = client::arm(self.job(&call)?).await;
            let armed = armed.map_err(|error| Output::error(format!("The command was not started: {error}.")))?;
            Ok(Prepared::new(client::go(armed, call)))
        })
    }

    fn inspect(&self, call: Call, _plan: Bytes) -> BoxFuture<'_, Evidence> {
        Box::pin(async move { client::inspect(&call).await })
    }

    fn reattach(&self, call: Call, _plan: Bytes) -> BoxFuture<'_, Evidence> {
        Box::pin(async move { client::reattach(&call).await })
    }

    fn release(&self, call: &Call, _plan: &[u8]) {
        Spool::of(call).delete();
    }
}
