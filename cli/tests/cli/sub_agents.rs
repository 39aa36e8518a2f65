use super::*;

#[test]
fn a_sub_agents_calls_show_in_its_parents_audit_and_it_cannot_be_run_alone() {
    let scratch = Scratch::new([
        Response::call("agent", json!({"task": "Help."})),
        bash("echo child"),
        Response::say("helped"),
        Response::say("done"),
    ]);
    scratch.job(&["--tools", "+agent"]).ok();
    let calls = scratch.run(&["audit", "job", "--json"]).ok().lines();
    assert_eq!([&calls[0]["tool"], &calls[1]["tool"]], ["agent", "bash"]);
    let child = scratch
        .run(&["sessions", "--json"])
        .ok()
        .lines()
        .into_iter()
        .find(|session| !session["parent"].is_null())
        .unwrap();
    let child = child["id"].as_str().unwrap();
    scratch.run(&["--session", child, "-p", "Alone."]).fails(2, "sub-agent");
    for command in ["abort", "approve", "rm"] {
        scratch.run(&[command, child]).fails(2, "sub-agent");
    }
}

#[test]
fn a_sub_agent_is_approved_exported_and_undone_with_its_parent() {
    let write = |content: &str| Response::call("write", json!({"path": "a", "content": content}));
    let agent = Response::call("agent", json!({"task": "Help."}));
    let scratch =
        Scratch::new([agent, write("child"), Response::say("helped"), write("parent"), Response::say("done")]);
    scratch.put("a", "before");
    scratch.job(&["--tools", "+agent", "--ask", "write"]).fails(3, "of a sub-agent");
    assert_eq!(scratch.states(), ["awaiting_approval"; 2]);
    let key = |at: usize| scratch.run(&["audit", "job", "--json"]).lines()[at]["key"].as_str().unwrap().to_owned();
    scratch.run(&["approve", "job", &key(1)]).fails(3, "`write a` needs approval");
    scratch.run(&["approve", "job"]).ok();
    assert_eq!((scratch.states(), scratch.file("a").unwrap()), (vec!["done".into(); 3], "parent".into()));
    let parent = scratch.run(&["audit", "job", "--json"]).lines().remove(0);
    assert!(parent["recovery"].is_null() && parent["resolvedBy"].is_null(), "{parent}");
    assert!(scratch.run(&["export", "job", "--html"]).ok().out.contains("sub-agent: write"));

    let bundle = scratch.run(&["export", "job"]).ok().out;
    let cut = &bundle[..bundle.rfind(r#"{"type":"oncely-bundle""#).unwrap()];
    scratch.put("cut.jsonl", cut);
    scratch.put("alone.jsonl", cut.replace(r#""following":1"#, r#""following":0"#));
    scratch.run(&["verify", "cut.jsonl"]).fails(6, "cut short");
    scratch.run(&["verify", "alone.jsonl"]).fails(6, "sub-agent");
    scratch.put("job.jsonl", &bundle);
    assert!(scratch.run(&["verify", "job", "--salvage"]).ok().out.contains("That is all of them"));
    for source in ["job", "job.jsonl", "job-salvaged"] {
        assert!(scratch.run(&["verify", source]).ok().out.contains("1 sub-agent and 2 blobs"));
    }
    scratch.run(&["rm", "job"]).ok();
    scratch.run(&["import", "job.jsonl"]).ok();
    scratch.run(&["undo", "job", "--call", &key(0)]).fails(1, "not put back");
    let undone = scratch.run(&["undo", "job", "--all"]).ok().out;
    assert!(scratch.file("a").unwrap() == "before" && !undone.contains("Cannot"), "{undone}");
    assert!(scratch.run(&["audit", "job", "--diff", "--tool", "undo"]).ok().out.contains("+before"));
    scratch.run(&["--fork", "job", "--session-id", "fork", "--mode", "rpc"]).ok();
    assert!(scratch.run(&["audit", "fork", "--diff"]).ok().out.contains("not kept"));
    scratch.run(&["verify", "fork"]).ok();
}

#[test]
fn a_later_state_of_a_child_is_not_taken_for_one_that_is_already_here() {
    let scratch =
        Scratch::new([Response::call("agent", json!({"task": "Help."})), bash(WAITING), bash("touch later; sleep 60")]);
    let running = scratch.begin(&["--tools", "+agent"]);
    scratch.run(&["export", "job", "-o", "early.jsonl"]).ok();
    scratch.put("finish", "");
    until(|| scratch.file("later").is_some());
    scratch.run(&["export", "job", "-o", "late.jsonl"]).ok();
    signal(&running, Signal::INT);
    finish(running);
    let import = |file| scratch.run(&["import", file, "--session-dir", "../elsewhere"]);
    import("early.jsonl").ok();
    assert!(import("early.jsonl").ok().out.contains("already here"));
    import("late.jsonl").fails(2, "an older state");
}

#[test]
fn a_childs_doubt_is_in_its_parents_summary_and_is_resolved_there() {
    let agent = Response::call("agent", json!({"task": "Help."}));
    let scratch = Scratch::new([agent, bash("kill -9 $$"), Response::say("unsure"), Response::say("done")]);
    scratch.job(&["--tools", "+agent"]).ok();
    assert!(scratch.run(&["audit", "job"]).ok().out.contains("In doubt"));
    scratch.run(&["resolve", "job", "--happened"]).ok();
    assert!(scratch.states() == ["done"; 2] && !scratch.run(&["audit", "job"]).ok().out.contains("In doubt"));
}

#[test]
fn tracked_children_take_turns_so_that_their_changes_can_be_undone() {
    let scratch =
        Scratch::with(ScriptedModel::start(|request| match (&*request.user_messages()[0], request.results().len()) {
            ("Go.", 0) => Response::call("agent", json!({"task": "a"})).and_call("agent", json!({"task": "b"})),
            // Side by side, `a` would end only once `b` had written too.
            ("a", 0) => bash("echo 1 > a; timeout 0.5 sh -c 'until [ -e b ]; do sleep 0.01; done'"),
            ("b", 0) => bash("echo 2 > b"),
            _ => Response::say("done"),
        }));
    scratch.job(&["--tools", "+agent", "--track"]).ok();
    scratch.run(&["undo", "job", "--all"]).ok();
    assert_eq!((scratch.file("a"), scratch.file("b")), (None, None));
}

#[test]
fn a_salvaged_child_is_held_and_told_of_its_lost_records() {
    let agent = Response::call("agent", json!({"task": "Help."}));
    let scratch =
        Scratch::new([agent, bash("echo MARK$((1+1))"), bash(WAITING), Response::say("helped"), Response::say("done")]);
    let running = scratch.begin(&["--tools", "+agent"]);
    signal(&running, Signal::TERM);
    finish(running);
    scratch.put("finish", "");
    let path = scratch.run(&["sessions", "--json"]).ok().lines()[0]["path"].as_str().unwrap().to_owned();
    let mut bytes = fs::read(&path).unwrap();
    while let Some(at) = bytes.windows(5).position(|window| window == b"MARK2") {
        bytes[at] = b'm';
    }
    fs::write(&path, bytes).unwrap();
    assert!(scratch.run(&["verify", "job", "--salvage"]).ok().out.contains("so it is held"));
    let resolve = |verdict| scratch.run(&["resolve", "job-salvaged", verdict]);
    resolve("--run-again").fails(3, "may or may not");
    resolve("--run-again").fails(3, "of a sub-agent");
    resolve("--happened").fails(3, "was salvaged");
    resolve("--run-again").ok();
    let told = scratch.model.requests()[3].user_messages();
    assert!(told[0] == "Help." && told.concat().contains("damaged"), "{told:?}");
}
