use std::io::{BufRead, BufReader};

use super::*;

#[test]
fn a_running_session_can_be_read_watched_and_steered_but_not_taken() {
    let scratch = Scratch::new([bash(WAITING), Response::say("steered"), Response::say("followed")]);
    let deep = scratch.root.path().join("a-folder-name-that-is-long-enough-to-overflow-a-socket-address".repeat(2));
    scratch.configure("settings.json", json!({"sessionDir": deep}));
    let child = scratch.begin(&[]);
    assert_eq!((scratch.status(), scratch.states()), ("running".into(), vec!["running".into()]));
    assert!(scratch.run(&["show", "job"]).ok().out.ends_with("[running]\n"));
    assert!(scratch.run(&["verify", "job"]).ok().out.starts_with("intact"));
    scratch.run(&["resume", "job"]).fails(5, "is open in another process");

    let mut watcher = scratch.command(&["watch", "job"]).spawn().unwrap();
    let mut watched = BufReader::new(watcher.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(watched.next().unwrap(), "user: Go.");
    scratch.run(&["steer", "job", "--follow-up", "Later."]).ok();
    for _ in 0..2 {
        scratch.run(&["steer", "job", "--request-id", "once", "Now."]).ok();
    }
    scratch.put("finish", "");
    assert_eq!(finish(child).ok().out, "followed\n");
    assert_eq!(scratch.last_request().user_messages(), ["Go.", "Now.", "Later."]);
    assert_eq!(watched.skip(1).collect::<Vec<_>>(), ["user: Now.", "steered", "user: Later.", "followed", "[done]"]);
    finish(watcher).ok();
}

#[test]
fn abort_ends_the_command_whether_or_not_its_engine_lives() {
    for engine_lives in [true, false] {
        let scratch = Scratch::new([bash(&format!("echo $$ > pid; {WAITING}"))]);
        let mut child = scratch.begin(&[]);
        if !engine_lives {
            child.kill().and_then(|()| child.wait()).unwrap();
            scratch.configure("models.json", "broken");
        }
        assert_eq!(scratch.run(&["abort", "job"]).ok().out, "cancelled\n");
        assert_eq!(finish(child).code, if engine_lives { 130 } else { -1 });
        let shell = Pid::from_raw(scratch.file("pid").unwrap().trim().parse().unwrap()).unwrap();
        until(|| rustix::process::test_kill_process(shell).is_err());
        assert_eq!((scratch.status(), scratch.states()), ("cancelled".into(), vec!["cancelled".into()]));
    }
}

#[test]
fn an_approval_holds_with_no_process_waiting_and_each_turn_is_notified() {
    let scratch =
        Scratch::new([bash("echo x >> ledger"), bash("rm ledger"), Response::error(401, "No"), Response::say("done")]);
    let flags = ["--ask", "bash", "--notify", "echo $ONCELY_EVENT $ONCELY_SESSION >> events"];
    scratch.job(&flags).fails(3, "`bash echo x >> ledger` needs approval");
    assert_eq!((scratch.status(), scratch.file("ledger")), ("held".into(), None));
    scratch
        .run(&["approve", "job", "ffffffffff"])
        .fails(2, "no call with a key starting `ffffffffff` is awaiting approval");
    scratch.run(&["approve", "job"]).fails(3, "`bash rm ledger` needs approval");
    scratch.run(&["deny", "job"]).fails(1, "HTTP 401");
    assert_eq!(scratch.run(&["resume", "job"]).ok().out, "done\n");
    scratch.run(&["resume", "job"]).ok();
    assert_eq!(
        [scratch.file("ledger"), scratch.file("events")],
        [Some("x\n".into()), Some("held job\nheld job\nfailed job\ndone job\n".into())]
    );
    let calls = scratch.run(&["audit", "job", "--json"]).lines();
    assert_eq!([&calls[0]["approvedBy"], &calls[1]["refusedBy"]], ["tester", "tester"]);
}

#[test]
fn a_doubt_is_resolved_from_the_command_line() {
    let scratch = Scratch::new([bash("echo x >> ledger; kill $$"), Response::say("done")]);
    scratch.job(&["--on-doubt", "hold"]).fails(3, "oncely resolve job ");
    assert_eq!(scratch.states(), ["in_doubt"]);
    scratch.run(&["resolve", "job"]).fails(2, "--happened");
    scratch.run(&["resolve", "job", "--happened", "--note", "It is in the ledger.", "--no-resume"]).ok();
    assert_eq!((scratch.states(), scratch.run(&["resume", "job"]).ok().out), (vec!["done".into()], "done\n".into()));
    assert!(scratch.last_request().results()[0].ends_with("It is in the ledger."));
}

#[test]
fn a_detached_run_goes_on_alone_with_its_flags() {
    let scratch = Scratch::new([bash(WAITING), Response::say("done")]);
    let id = scratch.job(&["--detach", "--model", "other", "--api-key", "secret"]).ok().out;
    until(|| scratch.file("began").is_some());
    assert_eq!(scratch.status(), "running");
    scratch.put("finish", "");
    until(|| scratch.run(&["resume", id.trim()]).out == "done\n");
    let request = scratch.last_request();
    assert_eq!((&request.json()["model"], request.header("authorization")), (&json!("other"), Some("Bearer secret")));
}

#[test]
fn resume_all_goes_on_with_what_was_interrupted_and_names_what_it_leaves() {
    let scratch = Scratch::new([bash("true"), bash(WAITING), Response::say("done")]);
    scratch.run(&["--session-id", "asking", "--ask", "bash", "-p", "Go."]).fails(3, "needs approval");
    let mut child = scratch.begin(&[]);
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(scratch.run(&["steer", "job", "Also this."]).ok().out.contains("no process is running"));
    scratch.put("finish", "");
    let ran = finish(scratch.command(&["resume", "--all"]).current_dir(scratch.root.path()).spawn().unwrap())
        .fails(3, "is held");
    assert!(ran.out.ends_with(": done\n") && scratch.file("ledger").is_some());
    assert_eq!(scratch.last_request().user_messages(), ["Go.", "Also this."]);
}
