//! Gives our parsers changed copies of valid input. A panic or a hang is a failure, and any error is not.

mod mutate;

use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use oncely_engine::http::Api;
use oncely_engine::testing::{Response, ScriptedModel};
use oncely_engine::tools::{Bash, BoxFuture, Call, Effect, Evidence, FnTool, Tool};
use oncely_engine::{
    Agent, Entry, Limits, Original, Retry, Rules, Session, State, Store, Uuid, adopt_sessions, audit, block_on,
};
use serde_json::{Value, json};

use crate::stage::{Ended, JOB, Stage};

/// Tries a case for each seed, with the given program.
type Target = fn(&Path, &mut dyn Iterator<Item = Rng>);

/// Each parser's name and test.
pub const TARGETS: [(&str, Target); 5] =
    [("streams", streams), ("records", records), ("receipts", receipts), ("import", import), ("rpc", rpc)];

const PATIENCE: Duration = Duration::from_secs(20);

fn parsed(lines: &str) -> Vec<Value> {
    lines.lines().filter_map(|line| serde_json::from_str(line.trim_start_matches("data: ")).ok()).collect()
}

fn reply() -> Response {
    Response::say("Some words.")
        .after_thinking("Hm.")
        .and_call("read", json!({"path": "a"}))
        .and_call("bash", json!({"command": "true"}))
}

#[track_caller]
fn survives(stage: &Stage, args: &[&str], seed: u64) {
    let Ended { code, err, .. } = stage.run(args);
    assert!(
        matches!(code, Some(0..=6 | 130)) && !err.contains("panicked"),
        "seed {seed}: {args:?} gave {code:?}: {err}"
    );
}

/// What a well-behaved server sends in protocol `api`.
fn events_of(api: Api) -> Vec<Value> {
    let path = ["/chat/completions", "/responses", "/messages", "/models/m:streamGenerateContent"][api as usize];
    let model = ScriptedModel::start(|_| reply());
    let mut connection = std::net::TcpStream::connect(model.url().split('/').nth(2).unwrap()).unwrap();
    write!(connection, "POST /v1{path} HTTP/1.1\r\ncontent-length: 2\r\n\r\n{{}}").unwrap();
    let lines = BufReader::new(connection).lines().map(Result::unwrap).take_while(|line| line != "0");
    parsed(&Vec::from_iter(lines.filter(|line| line.starts_with("data: "))).join("\n"))
}

/// The second request shows that whatever was decoded can be encoded again.
fn streams(_: &Path, seeds: &mut dyn Iterator<Item = Rng>) {
    let (valid, body) = (Api::ALL.map(events_of), Arc::new(Mutex::new(Vec::new())));
    let served = body.clone();
    let model = ScriptedModel::start(move |_| Response::raw(served.lock().unwrap().clone())).forgetful();
    let rules = Rules {
        retry: Retry { max_retries: Some(0), ..Retry::default() },
        limits: Limits { steps: Some(2), ..Limits::default() },
        ..Rules::default()
    };
    let agents = Api::ALL.map(|api| Agent::new(model.endpoint_for(api)).rules(rules.clone()));
    block_on(async {
        for mut rng in seeds {
            let (seed, api) = (rng.get_seed(), rng.usize(..4));
            *body.lock().unwrap() = mutate::lines(&mut rng, &valid[api], |event| format!("data: {event}\n\n"));
            let run = async { Session::named(&Store::in_memory(), "", &agents[api]).await?.prompt("Go.").await };
            assert!(matches!(tokio::time::timeout(PATIENCE, run).await, Ok(Ok(_))), "seed {seed}");
        }
    });
}

/// A bundle from elsewhere can hold any records under a valid chain.
fn records(program: &Path, seeds: &mut dyn Iterator<Item = Rng>) {
    let valid = parsed(include_str!("../../../engine/tests/golden/format-1.jsonl"));
    let (stage, id) = (Stage::new(program, |_| Response::say("done")), Uuid::from_u128(1));
    let entry = |value: &Value| serde_json::from_str::<Entry>(&value.to_string()).ok();
    for (case, mut rng) in seeds.enumerate() {
        let seed = rng.get_seed();
        let mut encoded: Vec<_> = mutate::sequence(&mut rng, &valid, |value| entry(value).is_some())
            .iter()
            .filter_map(entry)
            .map(|entry| entry.encode())
            .collect();
        let at = rng.usize(..encoded.len());
        encoded[at] = mutate::bytes(&mut rng, encoded[at].clone());
        encoded.retain(|bytes| Entry::decode(bytes).is_some());
        let (path, on_disk) = (stage.home().join(format!("{case}.redb")), case % 40 == 0);
        let store = if on_disk { Store::create(&path) } else { Store::in_memory() };
        block_on(adopt_sessions(
            &store,
            vec![Original { id, records: encoded, blobs: Vec::new() }],
            Some(&stage.work("")),
        ))
        .unwrap();
        let _ = (State::load(&store, id), audit::calls(&store, id));
        store.close();
        let commands: [&[&str]; 6] = [
            &["show"],
            &["audit", "--diff"],
            &["export", "--html"],
            &["export", "--format", "pi"],
            &["undo", "--all", "--dry-run"],
            &["abort"],
        ];
        for command in commands.into_iter().filter(|_| on_disk) {
            survives(&stage, &[command, &[path.to_str().unwrap()]].concat(), seed);
        }
        std::fs::remove_file(path).ok();
    }
}

/// With a right checksum, so that the notes themselves are reached.
fn receipts(_: &Path, seeds: &mut dyn Iterator<Item = Rng>) {
    /// Exit 0, with the output `hi\n` saved in `f`, after a second.
    const ENDED: &[u8] = b"\x03\x00\x00\x03hi\n\x03\x01\x01\x01f\x03\x01\x00";
    let (lent, folder) = (Arc::new(Mutex::new(None)), tempfile::tempdir().unwrap());
    let keep = lent.clone();
    let lend = move |_: Value, call: Call| -> BoxFuture<'static, _> {
        *keep.lock().unwrap() = Some(call);
        Box::pin(async { Ok("") })
    };
    let model = ScriptedModel::in_order([Response::call("lend", json!({})), Response::say("done")]);
    let agent = Agent::new(model.endpoint()).tool(FnTool::new("lend", "", lend).effect(Effect::ReadOnly));
    block_on(async {
        Session::named(&Store::in_memory(), "", &agent).await.unwrap().prompt("Go.").await.unwrap();
        let call = Call { spool: folder.path().into(), ..lent.lock().unwrap().take().unwrap() };
        let sealed = |note: &[u8]| {
            [blake3::hash(&[&call.nonce.0, note].concat()).as_bytes(), &[note.len() as u8][..], note].concat()
        };
        let judge = async |receipt| {
            std::fs::write(folder.path().join(format!("{}.receipt", call.nonce)), receipt).unwrap();
            Bash::default().inspect(call.clone(), Default::default()).await
        };
        let truth = judge(sealed(ENDED)).await;
        assert!(matches!(&truth, Evidence::Finished(output) if output.as_text() == "hi\n"), "{truth:?}");
        for mut rng in seeds {
            judge(sealed(&mutate::bytes(&mut rng, ENDED.into()))).await;
            let damaged = judge(mutate::bytes(&mut rng, sealed(ENDED))).await;
            assert!(damaged == truth || matches!(damaged, Evidence::Unknown(_)), "{damaged:?}");
        }
    });
}

/// A stage with a session of a few turns.
fn with_history(program: &Path) -> Stage {
    let stage =
        Stage::new(program, |request| if request.results().len() < 4 { reply() } else { Response::say("done") });
    assert_eq!(stage.run(&JOB).code, Some(0));
    stage
}

fn import(program: &Path, seeds: &mut dyn Iterator<Item = Rng>) {
    let stage = with_history(program);
    let [bundle, mut session] =
        ["bundle", "pi"].map(|format| parsed(&stage.run(&["export", "job", "--format", format]).out));
    let (first, leaf) = (session[2]["id"].clone(), session.last().unwrap()["id"].clone());
    session.extend([
        json!({"type": "compaction", "id": "c", "parentId": leaf, "summary": "s", "firstKeptEntryId": first, "tokensBefore": 9}),
        json!({"type": "context_edit", "id": "e", "parentId": "c", "targetId": leaf, "replacement": null}),
        json!({"type": "branch_summary", "id": "b", "parentId": first, "summary": "s", "fromId": "e"}),
        json!({"kind": "lane", "leafId": "e"}),
    ]);
    for mut rng in seeds {
        let (seed, folder, valid) = (
            rng.get_seed(),
            tempfile::tempdir_in(stage.home()).unwrap(),
            if rng.u8(..5) == 0 { &bundle } else { &session },
        );
        std::fs::write(stage.work("in.jsonl"), mutate::lines(&mut rng, valid, |line| format!("{line}\n"))).unwrap();
        let sessions = ["--session-dir", folder.path().to_str().unwrap()];
        survives(&stage, &[&["import", "in.jsonl"], &sessions[..]].concat(), seed);
        for store in
            Stage::files_in(folder.path()).iter().filter(|path| path.extension().is_some_and(|it| it == "redb"))
        {
            survives(&stage, &["--session", store.to_str().unwrap(), "--no-tools", "-p", "More."], seed);
        }
    }
}

/// The model has no tools, and the commands that run or write what they are told are left out.
fn rpc(program: &Path, seeds: &mut dyn Iterator<Item = Rng>) {
    let stage = with_history(program);
    let valid = json!([{"type": "prompt", "message": "Go.", "streamingBehavior": "steer", "requestId": "r", "images": [{"data": "R0lGODlh"}]},
        {"type": "follow_up", "message": "/skill:x y"}, {"type": "get_messages", "turns": 1}, {"type": "get_entries", "since": "00000005"},
        {"type": "set_model", "provider": "local", "modelId": "scripted"}, {"type": "set_thinking_level", "level": "low"},
        {"type": "navigate", "targetId": "00000007", "summarize": true}, {"type": "fork", "entryId": "00000007"}, {"type": "get_tree", "id": 1},
        {"type": "compact", "customInstructions": "x"}, {"type": "resolve", "verdict": "happened", "key": "a", "note": "n"},
        {"type": "undo", "after": "0", "dryRun": true}, {"type": "signal", "name": "s", "payload": "p"}, {"type": "get_outline"},
        {"type": "get_records", "sessionId": Uuid::nil(), "after": oncely_engine::store::Cursor::start(0)},
        {"type": "set_session_name", "name": "n"}, {"type": "audit", "text": true, "key": "a"}, {"type": "get_session_stats"}]);
    for mut rng in seeds {
        let (seed, folder) = (rng.get_seed(), tempfile::tempdir().unwrap());
        let flags = ["--mode", "rpc", "--no-tools", "--session-dir", folder.path().to_str().unwrap(), "--fork"];
        let mut child = stage.command(&flags).arg(stage.store()).stdin(Stdio::piped()).spawn().unwrap();
        let input = mutate::lines(&mut rng, valid.as_array().unwrap(), |command| format!("{command}\n"));
        child.stdin.take().unwrap().write_all(&input).unwrap();
        let mut out = String::new();
        child.stdout.take().unwrap().read_to_string(&mut out).unwrap();
        let (ended, sent) =
            (Ended::of(child), input.split(|byte| *byte == b'\n').filter(|line| !line.trim_ascii().is_empty()).count());
        let answered = out.lines().filter(|line| line.starts_with(r#"{"type":"response""#)).count();
        assert!(
            ended.code == Some(0) && answered == sent && !ended.err.contains("panicked"),
            "seed {seed}: {answered} of {sent}, {ended:?}"
        );
    }
}
