//! Plugins that are programs. Each request is one run, with the request on stdin and the answer on stdout.

use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use bytes::Bytes;
use rustix::process::{Pid, Signal};
use serde_json::{Value, json};

use super::{MAX_ANSWER_BYTES, parse, tool_request, tool_result};
use crate::{Bash, BoxFuture, Call, Environment, Evidence, Output, Prepared, Spec, Tool, ToolError};

/// Shows stderr only if the plugin fails, so that its logging cannot spoil its answer.
const WRAPPER: &str =
    r#"{ log=$("$plugin" 2>&1 >&3); code=$?; } 3>&1; [ $code = 0 ] || printf '%s' "$log"; exit $code"#;

pub(super) fn exchange(
    path: &Path,
    request: String,
    cwd: &Path,
    environment: &Environment,
    patience: Duration,
) -> Result<Vec<u8>, ToolError> {
    let mut command = Command::new("sh");
    command.args(["-c", WRAPPER]).env("plugin", path).current_dir(cwd).process_group(0);
    environment.sandbox.iter().flat_map(|sandbox| &sandbox.hidden_variables).fold(&mut command, Command::env_remove);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let ((mut input, output), (sender, answered)) =
        (child.stdin.take().zip(child.stdout.take()).expect("piped"), std::sync::mpsc::channel());
    let began = Instant::now();
    std::thread::spawn(move || writeln!(input, "{request}"));
    std::thread::spawn(move || {
        let mut answer = Vec::new();
        sender.send(output.take(MAX_ANSWER_BYTES as u64 + 1).read_to_end(&mut answer).map(|_| answer))
    });
    let answer = answered.recv_timeout(patience);
    if !matches!(&answer, Ok(Ok(answer)) if answer.len() <= MAX_ANSWER_BYTES) {
        rustix::process::kill_process_group(Pid::from_child(&child), Signal::KILL).ok();
    }
    match (child.wait()?, answer.map_err(|_| format!("it gave no answer within {} s", began.elapsed().as_secs()))??) {
        (status, answer) if status.success() || answer.len() > MAX_ANSWER_BYTES => Ok(answer),
        (status, log) => Err(format!(
            "it ended with {status}: {}",
            String::from_utf8_lossy(&log[log.len().saturating_sub(1000)..]).trim()
        )
        .into()),
    }
}

/// A command under the keeper, whose output is read as an answer.
pub(super) struct ExecutableTool {
    spec: Spec,
    path: PathBuf,
    shell: Bash,
}

impl ExecutableTool {
    pub(super) fn new(spec: Spec, path: PathBuf, timeout: Duration) -> Self {
        let mut shell = Bash::default();
        (shell.shell, shell.timeout, shell.env) =
            ("sh".into(), Some(timeout), vec![("plugin".into(), path.to_string_lossy().into())]);
        Self { spec, path, shell }
    }

    fn read<'a>(&self, evidence: BoxFuture<'a, Evidence>) -> BoxFuture<'a, Evidence> {
        let path = self.path.clone();
        let failed = move |why| {
            Output::error(format!("The plugin {} failed, perhaps after having its effect: {why}", path.display()))
        };
        Box::pin(async move {
            match evidence.await {
                Evidence::Finished(output) => Evidence::Finished(answer_in(&output).unwrap_or_else(failed)),
                evidence => evidence,
            }
        })
    }
}

fn answer_in(output: &Output) -> Result<Output, ToolError> {
    let (details, mut whole): (Value, _) =
        (serde_json::from_str(output.details.as_deref().unwrap_or("{}"))?, Vec::new());
    match details["fullOutputPath"].as_str() {
        _ if output.is_error => return Err(output.as_text().into()),
        Some(path) => drop(std::fs::File::open(path)?.take(MAX_ANSWER_BYTES as u64 + 1).read_to_end(&mut whole)?),
        None => whole.extend(output.as_text().as_bytes()),
    }
    tool_result(&parse(&whole)?)
}

impl Tool for ExecutableTool {
    fn spec(&self) -> &Spec {
        &self.spec
    }

    fn prepare(&self, call: Call) -> BoxFuture<'_, Result<Prepared, Output>> {
        // JSON has a spelling of the apostrophe that needs no quoting in a shell.
        let request = tool_request(&self.spec.name, &call).to_string().replace('\'', "\\u0027");
        let args = json!({"command": format!("printf '%s\\n' '{request}' | {{ {WRAPPER}; }}")}).to_string().into();
        Box::pin(async move {
            let prepared = self.shell.prepare(Call { args, ..call }).await?;
            Ok(Prepared { effect: self.read(prepared.effect), ..prepared })
        })
    }

    fn inspect(&self, call: Call, plan: Bytes) -> BoxFuture<'_, Evidence> {
        self.read(self.shell.inspect(call, plan))
    }

    fn reattach(&self, call: Call, plan: Bytes) -> BoxFuture<'_, Evidence> {
        self.read(self.shell.reattach(call, plan))
    }

    fn release(&self, call: &Call, plan: &[u8]) {
        self.shell.release(call, plan);
    }
}
