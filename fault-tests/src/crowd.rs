//! Many sessions at once: in this process, through a server, and through that server's death.

use std::collections::HashSet;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use oncely_engine::testing::{Received, Response};
use oncely_engine::tools::ToolError;
use oncely_engine::{Agent, BlockKind, Delta, Failure, Model, ModelId, ModelInfo, Request, Session, Stop, Store, tool};
use serde_json::{Value, json};

use crate::server::Server;
use crate::stage::{Stage, until};

static EFFECTS: AtomicUsize = AtomicUsize::new(0);

/// The most memory that a live process has had.
pub fn peak_mib(pid: u32) -> Option<f64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    Some(status.split("VmHWM:").nth(1)?.split_whitespace().next()?.parse::<f64>().ok()? / 1024.0)
}

/// Has an effect.
#[tool]
async fn act(step: usize) -> Result<String, ToolError> {
    EFFECTS.fetch_add(1, SeqCst);
    Ok(format!("step {step} is done"))
}

struct Counting(ModelInfo, usize);

impl Model for Counting {
    fn info(&self) -> &ModelInfo {
        &self.0
    }

    fn stream(&self, request: Request<'_>) -> BoxStream<'static, Result<Delta, Failure>> {
        let (kind, text) = match request.context.turns.len() {
            step if step <= self.1 => {
                (BlockKind::Call { id: step.to_string(), name: "act".into() }, json!({"step": step}).to_string())
            }
            _ => (BlockKind::Text, "done".into()),
        };
        stream::iter([Delta::Open { slot: 0, kind }, Delta::Text { slot: 0, text }, Delta::Stop(Stop::End)].map(Ok))
            .boxed()
    }
}

/// Synced effect steps a second, with the tool and the model in this process.
pub fn in_process(sessions: usize, steps: usize) -> f64 {
    let (folder, began) = (tempfile::tempdir().unwrap(), Instant::now());
    let (store, agent) = (
        Store::create(folder.path().join("all.redb")),
        Agent::new(Counting(ModelInfo::new(ModelId::default()), steps)).tool(act()),
    );
    EFFECTS.store(0, SeqCst);
    let run = async |number: usize| Session::named(&store, &number.to_string(), &agent).await?.prompt("Go.").await;
    let rests = oncely_engine::block_on(futures_util::future::try_join_all((0..sessions).map(run))).unwrap();
    assert!(rests.iter().all(|rest| rest.is_done()) && EFFECTS.load(SeqCst) == sessions * steps);
    (sessions * steps) as f64 / began.elapsed().as_secs_f64()
}

/// Steps a second, from the process's start to the last answer. Each step writes a new file.
fn writing(program: &Path, sessions: usize, steps: usize, run: impl FnOnce(&Stage)) -> f64 {
    let files = AtomicUsize::new(0);
    let stage = Stage::new(program, move |request| match request.results().len() {
        done if done < steps => {
            Response::call("write", json!({"path": files.fetch_add(1, SeqCst).to_string(), "content": "text\n"}))
        }
        _ => Response::say("done"),
    });
    rustix::fs::sync();
    let began = Instant::now();
    run(&stage);
    let rate = (sessions * steps) as f64 / began.elapsed().as_secs_f64();
    assert_eq!(Stage::files_in(&stage.work("")).len(), sessions * steps);
    rate
}

/// The server's steps a second, and its peak memory in MiB.
pub fn through_http(program: &Path, sessions: usize, steps: usize) -> (f64, f64) {
    let mut memory = 0.0;
    let rate = writing(program, sessions, steps, |stage| {
        let server = Server::start(stage, &[]);
        let waiting =
            Vec::from_iter((0..sessions).map(|_| server.send("/v1/sessions?wait=600", &json!({"message": "Go."}))));
        assert!(waiting.into_iter().all(|connection| Server::answer(connection)["answer"] == "done"));
        memory = peak_mib(server.child.id()).unwrap_or(0.0);
    });
    (rate, memory)
}

/// The same job by a `peer` command that takes `--base-url`, `--db`, `--cwd`, `--sessions` and a prompt.
pub fn by_peer(peer: &[String], sessions: usize, steps: usize) -> f64 {
    writing(Path::new(&peer[0]), sessions, steps, |stage| {
        let mut command = Command::new(&peer[0]);
        command.args(&peer[1..]).args(["--base-url", &stage.model.url(), "--sessions", &sessions.to_string()]);
        let ran = command
            .arg("--db")
            .arg(stage.home().join("peer.db"))
            .arg("--cwd")
            .arg(stage.work(""))
            .arg("Go.")
            .output()
            .unwrap();
        assert!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr));
    })
}

/// The prompt, which is also the name of the file that shows each of the session's effects.
pub(crate) fn ledger_of(request: &Received) -> String {
    request.user_messages().remove(0)
}

/// Adds a number before the `end` in a ledger.
pub(crate) fn note_in(ledger: &str, step: usize) -> Response {
    Response::call("edit", json!({"path": ledger, "edits": [{"oldText": "end", "newText": format!("{step} end")}]}))
}

/// Kills a busy server, and gives the time until its successor has moved every session on. It panics if an effect is
/// repeated or lost.
pub fn killed(program: &Path, sessions: usize, steps: usize) -> Duration {
    let (asking, requests) = (Arc::new(Mutex::new(HashSet::new())), Arc::new(AtomicUsize::new(0)));
    let (seen, counted) = (asking.clone(), requests.clone());
    let stage = Stage::new(program, move |request| {
        let (ledger, done) = (ledger_of(request), request.results().len());
        let is_successor = request.header("x-successor").is_some();
        seen.lock().unwrap().extend(is_successor.then(|| ledger.clone()));
        counted.fetch_add(1, SeqCst);
        match done {
            _ if done < steps => note_in(&ledger, done),
            _ if is_successor => Response::say("done"),
            // So that every session has work left.
            _ => Response::say("done").stall_after(0),
        }
    });
    rustix::fs::sync();
    let first = Server::start(&stage, &["--max-requests", &sessions.to_string()]);
    let create = |number: usize| {
        std::fs::write(stage.work(&number.to_string()), "end").unwrap();
        first.send("/v1/sessions", &json!({"name": number.to_string(), "message": number.to_string()}))
    };
    Vec::from_iter((0..sessions).map(create)).into_iter().for_each(|connection| drop(Server::answer(connection)));
    until(|| requests.load(SeqCst) > sessions * steps / 2);
    drop(first);
    stage.configure_provider(json!({"headers": {"x-successor": "yes"}}));
    let (began, second) = (Instant::now(), Server::start(&stage, &[]));
    until(|| asking.lock().unwrap().len() == sessions);
    let moving = began.elapsed();
    let whole = (0..steps).map(|step| format!("{step} ")).collect::<String>() + "end";
    for number in 0..sessions {
        let session = second.ask(&format!("/v1/sessions/{number}?wait=60"), &Value::Null);
        assert_eq!(
            (&session["status"], &session["inDoubt"], stage.file(&number.to_string())),
            (&json!("done"), &json!(0), whole.clone())
        );
    }
    moving
}
