use std::io::{BufRead, BufReader, Write};
use std::process::ChildStdout;

use super::*;

struct Rpc {
    child: Child,
    output: BufReader<ChildStdout>,
    events: Vec<Value>,
}

impl Rpc {
    fn start(scratch: &Scratch, flags: &[&str]) -> Self {
        let mut child = scratch.command(&[&["--mode", "rpc"], flags].concat()).stdin(Stdio::piped()).spawn().unwrap();
        Self { output: BufReader::new(child.stdout.take().unwrap()), child, events: Vec::new() }
    }

    fn send(&mut self, line: impl std::fmt::Display) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    fn until(&mut self, kind: &str) -> Value {
        loop {
            let line: Value = serde_json::from_str(&(&mut self.output).lines().next().unwrap().unwrap()).unwrap();
            self.events.push(line.clone());
            if line["type"] == kind {
                return line;
            }
        }
    }

    #[track_caller]
    fn ask(&mut self, kind: &str, mut fields: Value) -> Value {
        (fields["type"], fields["id"]) = (kind.into(), 7.into());
        self.send(fields);
        let response = self.until("response");
        assert!(response["success"] == true && response["id"] == 7, "{response}");
        response["data"].clone()
    }

    fn converse(&mut self, message: &str) {
        self.ask("prompt", json!({"message": message}));
        self.until("agent_settled");
    }
}

fn talker() -> Scratch {
    Scratch::with(ScriptedModel::start(|request| {
        Response::say(if request.wants_summary() { "in brief".into() } else { "words ".repeat(2000) })
    }))
}

#[test]
fn messages_steer_queue_and_are_taken_back_and_an_abort_answers_after_its_events() {
    let scratch = Scratch::new([bash(WAITING), Response::say("steered"), bash("touch again; sleep 60")]);
    let mut rpc = Rpc::start(&scratch, &[]);
    assert_eq!(rpc.ask("prompt", json!({"message": "go"}))["disposition"], "started");
    until(|| scratch.file("began").is_some());
    rpc.send(json!({"type": "prompt", "message": "rude"}));
    assert!(rpc.until("response")["error"].as_str().unwrap().contains("streamingBehavior"));
    rpc.ask("steer", json!({"message": "regretted"}));
    assert_eq!(rpc.ask("clear_queue", json!({})), json!({"steering": ["regretted"], "followUp": []}));
    rpc.ask("follow_up", json!({"message": "then this"}));
    rpc.ask("steer", json!({"message": "left"}));
    assert_eq!(rpc.ask("get_state", json!({}))["pendingMessageCount"], 2);
    scratch.put("finish", "");
    until(|| scratch.file("again").is_some());
    rpc.ask("abort", json!({}));
    assert_eq!(rpc.events[rpc.events.len() - 2]["aborted"], true);
    assert_eq!(scratch.last_request().user_messages(), ["go", "left", "then this"]);
}

#[test]
fn a_fork_ends_before_its_message_and_leaves_the_original_whole() {
    let scratch = talker();
    let mut rpc = Rpc::start(&scratch, &["--session-id", "job"]);
    ["one", "two", "three"].into_iter().for_each(|message| rpc.converse(message));
    let second = rpc.ask("get_fork_messages", json!({}))["messages"][1].clone();
    assert_eq!(rpc.ask("fork", second)["text"], "two");
    rpc.converse("other");
    assert_eq!(scratch.last_request().user_messages(), ["one", "other"]);
    rpc.ask("switch_session", json!({"sessionPath": "job"}));
    assert_eq!(rpc.ask("get_session_stats", json!({}))["userMessages"], 3);
    assert!(rpc.ask("compact", json!({}))["summary"].as_str().unwrap().starts_with("in brief"));
    assert_eq!(rpc.ask("get_messages", json!({}))["messages"][0]["role"], "compactionSummary");
    rpc.ask("new_session", json!({}));
    rpc.converse("fresh");
    assert_eq!(scratch.last_request().user_messages(), ["fresh"]);
}

#[test]
fn a_jump_takes_a_summary_along_and_survives_a_kill() {
    let scratch = talker();
    let mut rpc = Rpc::start(&scratch, &["--session-id", "job"]);
    rpc.converse("one");
    let (leaf, before) = (rpc.ask("get_entries", json!({}))["leafId"].clone(), rpc.ask("get_tree", json!({})));
    assert_eq!(before["tree"][0]["children"][0]["entry"]["type"], "thinking_level_change");
    rpc.converse("detour");
    rpc.ask("navigate", json!({"targetId": leaf, "summarize": true}));
    let asked = scratch.last_request().user_messages().concat();
    assert!(asked.contains("detour") && !asked.contains("[user]\none"));
    signal(&rpc.child, Signal::KILL);
    rpc.child.wait().unwrap();
    scratch.job(&[]).ok();
    let sent = scratch.last_request().user_messages().concat();
    assert!(sent.starts_with("one") && sent.contains("in brief") && !sent.contains("detour"), "{sent}");
}

#[test]
fn the_key_from_the_flag_never_goes_to_another_provider() {
    let scratch = talker();
    let provider = json!({"api": "openai-completions", "baseUrl": scratch.model.url(), "models": [{"id": "m", "reasoning": true}]});
    scratch.configure("models.json", json!({"providers": {"first": provider, "second": provider}}));
    let mut rpc = Rpc::start(&scratch, &["--api-key", "for-first"]);
    rpc.converse("one");
    assert_eq!(scratch.last_request().header("authorization"), Some("Bearer for-first"));
    assert_eq!(rpc.ask("cycle_model", json!({}))["model"]["provider"], "second");
    rpc.ask("set_thinking_level", json!({"level": "high"}));
    rpc.converse("two");
    assert_eq!(
        (scratch.last_request().header("authorization"), &scratch.last_request().json()["reasoning_effort"]),
        (None, &json!("high"))
    );
}

#[test]
fn nonsense_is_answered_the_users_command_is_journaled_and_the_end_of_input_aborts() {
    let scratch = Scratch::new([bash(WAITING)]);
    let mut rpc = Rpc::start(&scratch, &["--session-id", "job"]);
    rpc.send("{nope");
    assert_eq!(rpc.until("response")["command"], "parse");
    rpc.send(json!({"type": "dance"}));
    assert_eq!(rpc.until("response")["error"], "Unknown command: dance");
    assert_eq!(
        rpc.ask("bash", json!({"command": "echo hi"})),
        json!({"output": "hi\n", "exitCode": 0, "cancelled": false, "truncated": false})
    );
    assert!(rpc.events.contains(&json!({"type": "bash_execution_update", "id": 7, "delta": "hi\n"})));
    rpc.ask("prompt", json!({"message": "go"}));
    until(|| scratch.file("began").is_some());
    rpc.child.stdin = None;
    rpc.until("agent_settled");
    assert!(rpc.child.wait().unwrap().success());
    assert_eq!(scratch.states(), ["done", "cancelled"]);
}

#[test]
fn a_fork_of_an_interrupted_session_holds_its_open_call_in_doubt() {
    let scratch = Scratch::new([bash(WAITING)]);
    let mut child = scratch.begin(&[]);
    child.kill().and_then(|()| child.wait()).unwrap();
    scratch.run(&["--fork", "job", "--session-id", "copy", "-p", "Go."]).fails(3, "may or may not");
    scratch.put("finish", "");
    until(|| scratch.file("ledger").is_some());
}
