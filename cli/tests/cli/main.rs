//! The real binary, run as a user would run it.

mod acp;
mod audit;
mod config;
mod context;
mod control;
mod guards;
mod headless;
mod import;
mod mcp;
mod plugins;
mod rpc;
mod search;
mod server;
mod sub_agents;
mod terminal;
mod undo;
mod web;

use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use oncely_engine::testing::{Response, ScriptedModel};
use rustix::process::{Pid, Signal};
use serde_json::{Value, json};
use tempfile::TempDir;

/// A command that waits for the test, and then has its effect.
const WAITING: &str =
    "echo partial; touch began; until [ -e finish ]; do sleep 0.01; done; echo x >> ledger; echo real";

struct Scratch {
    root: TempDir,
    model: ScriptedModel,
}

#[derive(Debug)]
struct Ran {
    code: i32,
    out: String,
    err: String,
}

impl Ran {
    fn lines(&self) -> Vec<Value> {
        self.out.split_terminator('\n').map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    fn ok(self) -> Self {
        assert_eq!(self.code, 0, "{self:?}");
        self
    }

    #[track_caller]
    fn fails(self, code: i32, message: &str) -> Self {
        assert!(self.code == code && self.err.contains(message), "{self:?}");
        self
    }
}

fn bash(command: &str) -> Response {
    Response::call("bash", json!({"command": command}))
}

fn finish(child: Child) -> Ran {
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ran { code: output.status.code().unwrap_or(-1), out: text(output.stdout), err: text(output.stderr) }
}

fn signal(child: &Child, signal: Signal) {
    rustix::process::kill_process(Pid::from_child(child), signal).unwrap();
}

#[track_caller]
fn until(mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(20), "the condition never came true");
        std::thread::sleep(Duration::from_millis(2));
    }
}

impl Scratch {
    fn new(responses: impl IntoIterator<Item = Response>) -> Self {
        Self::with(ScriptedModel::in_order(responses))
    }

    fn with(model: ScriptedModel) -> Self {
        let scratch = Self { root: tempfile::tempdir().unwrap(), model };
        let provider = json!({"api": "openai-completions", "baseUrl": scratch.model.url(), "models": [{"id": "scripted"}, {"id": "other"}]});
        scratch.configure("models.json", json!({"providers": {"local": provider}}));
        scratch.configure("settings.json", json!({"retry": {"baseDelayMs": 1}}));
        fs::create_dir(scratch.path("")).unwrap();
        scratch
    }

    fn home(&self) -> PathBuf {
        self.root.path().join("home")
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join("work").join(name)
    }

    fn configure(&self, name: &str, content: impl ToString) {
        self.put(self.home().join(name).to_str().unwrap(), content.to_string());
    }

    fn put(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.root.path().join("work").join(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, content)).unwrap();
    }

    fn script(&self, name: &str, body: &str) {
        self.put(name, format!("#!/usr/bin/env bash\n{body}\n"));
        fs::set_permissions(self.path(name), std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    }

    fn file(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.path(name)).ok()
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_oncely"));
        command.args(args).current_dir(self.path("")).env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        command.env("HOME", self.root.path()).env("ONCELY_HOME", self.home()).env("USER", "tester").env("TZ", "UTC");
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    fn run(&self, args: &[&str]) -> Ran {
        finish(self.command(args).spawn().unwrap())
    }

    /// Runs the prompt "Go." in the session "job".
    fn job(&self, flags: &[&str]) -> Ran {
        self.run(&[flags, &["--session-id", "job", "-p", "Go."]].concat())
    }

    /// Starts that job and returns once its command has begun.
    fn begin(&self, flags: &[&str]) -> Child {
        let child = self.command(&[flags, &["--session-id", "job", "-p", "Go."]].concat()).spawn().unwrap();
        until(|| self.file("began").is_some());
        child
    }

    fn states(&self) -> Vec<String> {
        self.run(&["audit", "job", "--json"])
            .ok()
            .lines()
            .iter()
            .map(|call| call["state"].as_str().unwrap().into())
            .collect()
    }

    fn status(&self) -> String {
        self.run(&["sessions", "--json"]).ok().lines()[0]["status"].as_str().unwrap().into()
    }

    fn last_request(&self) -> std::sync::Arc<oncely_engine::testing::Received> {
        self.model.requests().pop().unwrap()
    }
}

#[test]
fn the_demo_charges_once_and_says_that_its_model_is_scripted() {
    let out = Scratch::new([]).run(&["demo"]).ok().out;
    assert!(
        out.contains("scripted")
            && out.contains("recovered")
            && out.ends_with("One charge, and the model got its real receipt.\n"),
        "{out}"
    );
}
