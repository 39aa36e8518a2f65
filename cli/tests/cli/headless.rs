use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;

use super::*;

#[test]
fn print_mode_joins_stdin_files_and_the_message_and_prints_only_the_answer() {
    let scratch = Scratch::new([
        Response::say("working").and_call("write", json!({"path": "a", "content": "b"})),
        Response::say("done"),
    ]);
    scratch.put("notes.txt", "\u{feff}body\n");
    let mut child = scratch.command(&["-p", "@notes.txt", "Go."]).stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"piped\n").unwrap();
    let ran = finish(child).ok();
    assert_eq!((&*ran.out, &*ran.err, scratch.file("a")), ("done\n", "", Some("b".into())));
    let expected = format!("piped\n<file name=\"{}\">\nbody\n</file>\nGo.", scratch.path("notes.txt").display());
    assert_eq!(scratch.last_request().user_messages(), [expected]);
    assert!(scratch.model.requests()[0].body.len() < 3000, "the prompt and tools must stay well under 1,000 tokens");
}

#[test]
fn state_is_private_and_outside_the_workspace_and_no_session_keeps_none() {
    let scratch = Scratch::new([bash("seq 5000"), Response::say("done"), bash("true"), Response::say("done")]);
    scratch.run(&["--no-session", "-p", "Go."]).ok();
    assert!(!scratch.home().join("sessions").exists());
    scratch.job(&[]).ok();
    let folder = fs::read_dir(scratch.home().join("sessions")).unwrap().next().unwrap().unwrap().path();
    let mode = |path: &PathBuf| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    let files: Vec<_> = fs::read_dir(&folder).unwrap().map(|entry| mode(&entry.unwrap().path())).collect();
    assert_eq!((mode(&folder), files, fs::read_dir(scratch.path("")).unwrap().count()), (0o700, vec![0o600; 2], 0));
}

#[test]
fn the_same_command_after_a_kill_resumes_and_after_its_answer_starts_anew() {
    let scratch = Scratch::new([bash(WAITING), Response::say("done"), Response::say("again")]);
    let mut child = scratch.begin(&[]);
    child.kill().and_then(|()| child.wait()).unwrap();
    assert_eq!((scratch.status(), scratch.states()), ("interrupted".into(), vec!["running".into()]));
    scratch.put("finish", "");
    assert_eq!(scratch.job(&[]).ok().out, "done\n");
    assert_eq!(
        (scratch.last_request().results(), scratch.file("ledger")),
        (vec!["partial\nreal\n".into()], Some("x\n".into()))
    );
    assert_eq!(scratch.run(&["resume", "job"]).ok().out, "done\n");
    assert_eq!(scratch.job(&[]).ok().out, "again\n");
    assert_eq!(scratch.last_request().user_messages(), ["Go.", "Go."]);
}

#[test]
fn a_request_id_alone_finds_its_session_and_its_stored_answer() {
    let scratch = Scratch::new([Response::say("once")]);
    for _ in 0..2 {
        assert_eq!(scratch.run(&["--request-id", "order/7", "-p", "Go."]).ok().out, "once\n");
    }
    scratch.run(&["--request-id", "order/7", "-p", "Else."]).fails(2, "used for a different prompt");
    scratch.run(&["--request-id", "", "-p", "Go."]).fails(2, "must not be empty");
}

#[test]
fn a_session_is_found_by_recency_name_or_id_and_keeps_its_model() {
    let scratch = Scratch::with(ScriptedModel::start(|request| {
        Response::say(format!("{} {}", request.json()["model"], request.user_messages().len()))
    }));
    scratch.job(&["--model", "oth"]).ok();
    let id = scratch.run(&["sessions", "--json"]).lines()[0]["id"].as_str().unwrap()[..8].to_owned();
    assert_eq!(scratch.run(&["-c", "-p", "Two.", "Three."]).ok().out, "\"other\" 3\n");
    assert_eq!(scratch.run(&["--session", &id, "-p", "Four."]).ok().out, "\"other\" 4\n");
    let elsewhere = finish(scratch.command(&["show", "job"]).current_dir(scratch.root.path()).spawn().unwrap()).ok();
    assert!(elsewhere.out.contains("Three.") && elsewhere.out.ends_with("[done]\n"));
    scratch.run(&["resume", "nope"]).fails(2, "there is no session `nope`");
}

#[test]
fn a_failed_run_exits_non_zero_in_every_mode_with_the_cause_last() {
    for (response, cause) in [
        (Response::error(401, "Bad key"), "check the API key"),
        (Response::error(400, "maximum context length"), "does not fit"),
    ] {
        let scratch = Scratch::with(ScriptedModel::start(move |_| response.clone()));
        assert_eq!(scratch.job(&[]).fails(1, cause).out, "");
        let record = scratch.run(&["--mode", "json", "Go."]).fails(1, cause).lines().pop().unwrap();
        assert!(
            record["type"] == "error" && record["exitCode"] == 1 && record["message"].as_str().unwrap().contains(cause)
        );
    }
}

#[test]
fn json_mode_has_one_record_per_line_in_order_whatever_tools_and_text_do() {
    let scratch = Scratch::new([
        Response::say("a\u{2028}b").and_call("bash", json!({"command": "echo noise; echo more >/dev/stdout"})),
        Response::say("done"),
    ]);
    let events = scratch.job(&["--mode", "json", "--notify", "echo noise"]).ok().lines();
    let name =
        |event: &Value| event["assistantMessageEvent"]["type"].as_str().or(event["type"].as_str()).unwrap().to_owned();
    let mut names: Vec<_> = events.iter().map(name).collect();
    names.dedup();
    let expected = "session agent_start turn_start message_start message_end message_start message_end \
        message_start text_start text_delta toolcall_start toolcall_delta text_end toolcall_end message_end \
        tool_execution_start tool_execution_update tool_execution_end message_start message_end turn_end \
        turn_start message_start text_start text_delta text_end message_end turn_end agent_end agent_settled";
    assert_eq!(names.join(" "), expected);
    assert_eq!(scratch.run(&["resume", "job", "--mode", "json"]).ok().lines().pop().unwrap()["answer"], "done");
}

#[test]
fn a_pipe_that_nobody_closes_does_not_block_a_prompt() {
    let scratch = Scratch::new([Response::say("done")]);
    let mut child = scratch.command(&["-p", "Go."]).stdin(Stdio::piped()).spawn().unwrap();
    let _open = child.stdin.take();
    assert!(finish(child).ok().err.contains("stdin has been silent"));
}

#[test]
fn a_reader_that_leaves_early_ends_nothing_and_the_answer_stays_undelivered() {
    let scratch = Scratch::new([bash(WAITING), Response::say("done")]);
    let mut child = scratch.begin(&["--mode", "json"]);
    BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    scratch.put("finish", "");
    assert_eq!(finish(child).ok().err, "");
    assert_eq!((scratch.job(&[]).ok().out, scratch.model.requests().len()), ("done\n".into(), 2));
}

#[test]
fn sigint_cancels_the_command_and_sigterm_leaves_it_for_resume() {
    let scratch = Scratch::new([bash(WAITING)]);
    let child = scratch.begin(&[]);
    signal(&child, Signal::INT);
    finish(child).fails(130, "cancelled");
    assert_eq!(scratch.states(), ["cancelled"]);
    assert!(scratch.run(&["show", "job"]).out.contains("  partial\n"));

    let scratch = Scratch::new([bash(WAITING), Response::say("done")]);
    let child = scratch.begin(&[]);
    signal(&child, Signal::TERM);
    finish(child).fails(143, "go on with `oncely resume job`");
    scratch.put("finish", "");
    assert_eq!((scratch.run(&["resume"]).ok().out, scratch.file("ledger")), ("done\n".into(), Some("x\n".into())));
    assert!(!scratch.run(&["audit"]).out.contains("Crashes"));
}

#[test]
fn limits_and_tools_stay_with_the_run_until_a_flag_changes_them() {
    let scratch = Scratch::with(ScriptedModel::start(|request| match request.results().len() {
        3 => Response::say("done"),
        step => bash(&format!("touch {step}")),
    }));
    scratch
        .job(&["--max-steps", "1", "--read-only"])
        .fails(4, "the limit of 1 steps; go on with `oncely resume job` and a higher limit");
    scratch.run(&["resume", "job"]).fails(4, "the limit of 1 steps");
    scratch.run(&["resume", "job", "--max-steps", "9"]).ok();
    assert_eq!((fs::read_dir(scratch.path("")).unwrap().count(), scratch.model.requests().len()), (0, 4));
    assert!(!String::from_utf8_lossy(&scratch.last_request().body).contains("Run a shell command"));
    scratch.job(&["--max-cost", "1"]).fails(2, "the price of local/scripted is not known");
}

#[test]
fn a_wait_is_announced_on_stderr() {
    let scratch = Scratch::new([Response::error(503, "Overloaded"), Response::say("done")]);
    assert!(scratch.job(&[]).ok().err.starts_with("oncely: local/scripted: HTTP 503: Overloaded; trying again in "));
}
