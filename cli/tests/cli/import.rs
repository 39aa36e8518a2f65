use super::*;

fn message(id: &str, parent: &str, message: Value) -> Value {
    json!({"type": "message", "id": id, "parentId": Some(parent).filter(|id| !id.is_empty()), "timestamp": "2027-01-01T00:00:00.000Z", "message": message})
}

fn user(id: &str, parent: &str, text: &str) -> Value {
    message(id, parent, json!({"role": "user", "content": text}))
}

fn reply(id: &str, parent: &str, block: Value, stop: &str) -> Value {
    message(
        id,
        parent,
        json!({"role": "assistant", "content": [block], "provider": "local", "model": "scripted", "stopReason": stop}),
    )
}

fn said(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn pi_session() -> Vec<Value> {
    let call = |id| json!({"type": "toolCall", "id": id, "name": "bash", "arguments": {"command": "deploy"}});
    vec![
        json!({"type": "session", "version": 3, "id": "01a2d66e-870d-71bb-8db5-5fe1a6720f39", "timestamp": "2027-01-01T00:00:00.000Z", "cwd": "/gone"}),
        user("1", "", "ancient"),
        reply("2", "1", said("forgotten"), "stop"),
        user("3", "2", "kept"),
        reply("4", "3", call("c1"), "toolUse"),
        message(
            "5",
            "4",
            json!({"role": "toolResult", "toolCallId": "c1", "content": [said("deployed")], "isError": false}),
        ),
        reply("6", "5", said("abandoned"), "stop"),
        reply("7", "5", said("retracted"), "stop"),
        json!({"type": "context_edit", "id": "8", "parentId": "7", "targetId": "7", "replacement": null}),
        json!({"type": "compaction", "id": "9", "parentId": "8", "summary": "in brief", "firstKeptEntryId": "3", "tokensBefore": 9}),
        reply("a", "9", call("c2"), "toolUse"),
        json!({"type": "session_info", "id": "b", "parentId": "a", "name": "job"}),
    ]
}

fn lines(values: &[Value]) -> String {
    values.iter().map(|value| format!("{value}\r\n")).collect()
}

#[test]
fn a_pi_session_goes_on_as_pi_would_have_sent_it_and_so_does_our_export_of_it() {
    let scratch = Scratch::with(ScriptedModel::start(|_| Response::say("ok")));
    scratch.put("pi.jsonl", format!("\u{feff}{}{{\"type\":\"mess", lines(&pi_session())));
    assert!(scratch.run(&["import", "pi.jsonl"]).ok().err.contains("pi.jsonl:13: left out"));
    assert_eq!(scratch.states(), ["done", "in_doubt"]);
    let export = scratch.run(&["export", "job", "--format", "pi"]).ok().out;
    assert!(export.contains("abandoned") && export.contains("ancient"));
    let elsewhere = Scratch::with(ScriptedModel::start(|_| Response::say("ok")));
    elsewhere.put("pi.jsonl", export);
    elsewhere.run(&["import", "pi.jsonl"]).ok();
    for scratch in [&scratch, &elsewhere] {
        scratch.run(&["--session", "job", "-p", "next"]).ok();
        let (request, sent) = (scratch.last_request(), scratch.last_request().json().to_string());
        assert!(
            request.is_well_formed()
                && ["in brief", "kept", "deployed", "outcome is unknown"].iter().all(|text| sent.contains(text)),
            "{sent}"
        );
        assert!(!["ancient", "forgotten", "abandoned", "retracted"].iter().any(|text| sent.contains(text)), "{sent}");
        assert!(scratch.run(&["import", "pi.jsonl"]).ok().out.contains("already here"));
        assert_eq!(scratch.run(&["sessions", "--all", "--json"]).ok().lines().len(), 1);
    }
}

#[test]
fn a_damaged_line_is_named_and_nothing_of_its_file_is_imported() {
    let (scratch, session) = (Scratch::new([]), pi_session());
    scratch.put("torn.jsonl", lines(&session[..3]) + "{\"type\n" + &lines(&session[3..]));
    scratch.put("gap.jsonl", lines(&session[..2]) + &lines(&session[3..]));
    scratch.run(&["import", "torn.jsonl"]).fails(2, "torn.jsonl:4:");
    scratch.run(&["import", "gap.jsonl"]).fails(2, "gap.jsonl:3:");
    assert!(scratch.run(&["sessions", "--json"]).ok().lines().is_empty());
}

#[test]
fn the_usual_folders_are_imported_once_and_nothing_of_ours_is_overwritten() {
    let scratch = Scratch::new([]);
    scratch.put("../.pi/agent/auth.json", json!({"anthropic": {"type": "oauth", "access": "a"}}).to_string());
    scratch.put("../.pi/agent/settings.json", "{}");
    scratch.put("../.pi/agent/skills/x/SKILL.md", "skill");
    scratch.put("../.pi/agent/extensions/x.ts", "code");
    let entry = |id: &str, parent, text| json!({"kind": "entry", "type": "message", "id": id, "parentId": parent, "timestamp": 1, "message": {"role": "user", "content": text}});
    let header = json!({"kind": "header", "version": 4, "id": "job", "createdAt": 1, "cwd": "/gone"});
    let rpi = [
        header,
        entry("a", None, "first"),
        json!({"kind": "record"}),
        entry("b", Some("a"), "undone"),
        json!({"kind": "lane", "leafId": "a"}),
    ];
    scratch.put(".rpi/sessions/x/job.jsonl", lines(&rpi));
    let report = scratch.run(&["import"]).ok().out;
    assert!(
        ["(OAuth) for anthropic", "TypeScript", "kept your", "imported"].iter().all(|text| report.contains(text)),
        "{report}"
    );
    assert_eq!(scratch.file("../home/skills/x/SKILL.md").unwrap(), "skill");
    assert!(scratch.file("../home/settings.json").unwrap().contains("baseDelayMs"));
    let again = scratch.run(&["import"]).ok().out;
    assert!(!again.contains("copied") && !again.contains("imported"), "{again}");
    let shown = scratch.run(&["show", "job"]).ok().out;
    assert!(shown.contains("first") && !shown.contains("undone"), "{shown}");
}
