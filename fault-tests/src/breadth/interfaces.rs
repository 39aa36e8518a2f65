//! The ways to give a prompt and get its answer. Each is timed from the start of its process.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};
use std::time::Instant;

use oncely_engine::http::{Api, Endpoint};
use oncely_engine::tools::coding_tools;
use oncely_engine::{Agent, Session, Store};
use portable_pty::{CommandBuilder, PtySize, native_pty_system};
use serde_json::{Value, json};

use super::jobs::THE_END;
use super::{Cost, cost_of, cost_of_command, start};
use crate::server::Server;
use crate::stage::Stage;

type Interface = (&'static str, fn(&Stage) -> Cost);

pub(super) const INTERFACES: [Interface; 7] = [
    ("library", |stage| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        cost_of_command(command.args(["embed", &stage.model.url()]).current_dir(stage.work("")), 0)
    }),
    ("print", |stage| cost_of_command(&mut stage.command(&["-p", "Go."]), 0)),
    ("JSON", |stage| cost_of_command(&mut stage.command(&["--mode", "json", "-p", "Go."]), 0)),
    ("RPC", |stage| converse(stage, &["--mode", "rpc"], json!({"type": "prompt", "message": "Go."}), |_| None)),
    ("ACP", acp),
    ("terminal", terminal),
    ("HTTP", http),
];

/// What the library's case runs, in a process of its own.
pub fn embed(url: &str) {
    let mut model = Endpoint::new(Api::ChatCompletions, url, "scripted");
    model.info.context_window = 100_000_000;
    let (agent, store) = (Agent::new(model).tools(coding_tools()), Store::create("../home/embedded.redb"));
    let rest = oncely_engine::block_on(async { Session::named(&store, "job", &agent).await?.prompt("Go.").await });
    assert_eq!(rest.unwrap().answer, THE_END);
}

/// Sends `first`, and whatever `reply` has to say to a line, until the answer comes.
fn converse(stage: &Stage, args: &[&str], first: Value, reply: impl Fn(&str) -> Option<Value>) -> Cost {
    let (began, mut child) = start(stage.command(args).stdin(Stdio::piped()));
    let (mut input, output) = (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()));
    let cost = cost_of(began, child.id(), || {
        writeln!(input, "{first}").unwrap();
        let mut lines = output.lines().map(Result::unwrap);
        assert!(lines.any(|line| {
            reply(&line).map(|reply| writeln!(input, "{reply}"));
            line.contains(THE_END)
        }));
    });
    child.kill().and_then(|()| child.wait()).unwrap();
    cost
}

fn acp(stage: &Stage) -> Cost {
    let prompt = |line: &str| {
        let session = serde_json::from_str::<Value>(Some(line).filter(|line| line.starts_with(r#"{"id":1,"#))?).ok()?["result"]["sessionId"].take();
        Some(
            json!({"id": 2, "method": "session/prompt", "params": {"sessionId": session, "prompt": [{"type": "text", "text": "Go."}]}}),
        )
    };
    converse(stage, &["acp"], json!({"id": 1, "method": "session/new", "params": {"cwd": stage.work("")}}), prompt)
}

fn terminal(stage: &Stage) -> Cost {
    const CURSOR_QUERY: &[u8] = b"\x1b[6n";
    let pty = native_pty_system().openpty(PtySize::default()).unwrap();
    let (like, mut command) = (stage.command(&[]), CommandBuilder::new(&stage.program[0]));
    command.arg("Go.");
    command.cwd(stage.work(""));
    command.env_clear();
    like.get_envs().for_each(|(name, value)| command.env(name, value.unwrap()));
    let (began, mut child) = (Instant::now(), pty.slave.spawn_command(command).unwrap());
    let (mut screen, mut keys) = (pty.master.try_clone_reader().unwrap(), pty.master.take_writer().unwrap());
    let cost = cost_of(began, child.process_id().unwrap(), || {
        let (mut seen, mut fresh) = (Vec::new(), [0; 1 << 16]);
        while memchr::memmem::find(&seen, THE_END.as_bytes()).is_none() {
            let read = screen.read(&mut fresh).unwrap();
            seen.drain(..seen.len().saturating_sub(THE_END.len()));
            let from = seen.len().saturating_sub(CURSOR_QUERY.len() - 1);
            seen.extend(&fresh[..read]);
            keys.write_all(&b"\x1b[24;1R".repeat(memchr::memmem::find_iter(&seen[from..], CURSOR_QUERY).count()))
                .unwrap();
        }
    });
    child.kill().and_then(|()| child.wait()).unwrap();
    cost
}

/// With a client that follows the events.
fn http(stage: &Stage) -> Cost {
    let (began, server) = (Instant::now(), Server::start(stage, &[]));
    cost_of(began, server.child.id(), || {
        server.ask("/v1/sessions", &json!({"name": "job", "message": "Go."}));
        let events = BufReader::new(server.send("/v1/sessions/job/events?after=0", &Value::Null));
        assert!(events.lines().any(|line| line.unwrap().contains(THE_END)));
    })
}
