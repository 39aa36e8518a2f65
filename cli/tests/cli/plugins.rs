use super::*;

const PLUGIN: &str = r#"read -r request; echo noise >&2; case $request in
    *'"describe"'*) echo x >> "$HOME/described"
        echo '{"tools": [{"name": "try", "description": "", "timeout": 1}], "hooks": ["before_tool"]}';;
    *before_tool*forbidden*) echo '{"block": "not here"}';;
    *before_tool*misspelt*) echo '{"blocked": true}';;
    *before_tool*) echo '{}';;
    *crash*) echo broken >&2; exit 3;;
    *nonsense*) echo what;;
    *flood*) head -c 5000000 /dev/zero;;
    *hang*) sleep 60;;
    *) printf '%s' "$request" > request; printf '{"text": "%s"}' "$(head -c 60000 /dev/zero | tr '\0' y)";; esac"#;

#[test]
fn a_plugins_faults_end_only_their_own_calls_and_start_up_runs_nothing() {
    let cases = [
        ("forbidden", "not here"),
        ("misspelt", "may only have `block`"),
        ("crash", "broken"),
        ("nonsense", "not one JSON object"),
        ("flood", "larger than 4 MiB"),
        ("hang", "killed after 1s"),
        ("it's $(fine)\n", "yyyy"),
    ];
    let calls =
        cases.iter().fold(Response::say("Trying."), |reply, (how, _)| reply.and_call("try", json!({"how": how})));
    let scratch = Scratch::new([calls, Response::say("done"), Response::say("again")]);
    scratch.script("../home/plugins/trial", PLUGIN);
    scratch.job(&[]).ok();
    for (result, (_, expected)) in scratch.last_request().results().iter().zip(cases) {
        assert!(
            result.contains(expected) && result.contains("noise") == (expected == "broken"),
            "{expected}: {result:.300}"
        );
    }
    let request: Value = serde_json::from_str(&scratch.file("request").unwrap()).unwrap();
    let last_call = scratch.run(&["audit", "job", "--json"]).ok().lines().pop().unwrap();
    assert_eq!((&request["args"]["how"], &request["key"]), (&json!("it's $(fine)\n"), &last_call["key"]));
    scratch.job(&[]).ok();
    assert_eq!(scratch.file("../described").unwrap(), "x\n");
    scratch.script("../home/plugins/trial", "exit 1");
    scratch.job(&[]).fails(2, "plugins/trial cannot be loaded");
}

#[test]
fn native_plugins_load_from_c_and_rust_and_another_version_is_refused_by_name() {
    let calls =
        Response::call("clock", json!({})).and_call("shout", json!({"text": "hi"})).and_call("shout", json!({}));
    let scratch = Scratch::new([calls, Response::say("done")]);
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../tools/plugin-sdk/c/example.c");
    for (library, abi) in [("clock.so", "-DSPOKEN_ABI=1"), ("future.so", "-DSPOKEN_ABI=2")] {
        assert!(
            Command::new("cc")
                .args(["-shared", "-fPIC", "-Wall", "-Werror", abi, source, "-o"])
                .arg(scratch.path(library))
                .status()
                .unwrap()
                .success()
        );
    }
    let name = format!("examples/libshout.{}", std::env::consts::DLL_EXTENSION);
    let shout = std::path::Path::new(env!("CARGO_BIN_EXE_oncely")).with_file_name(name);
    assert!(shout.exists(), "`cargo test --workspace` builds {}", shout.display());
    scratch.job(&["-e", "clock.so", "-e", shout.to_str().unwrap()]).ok();
    let results = scratch.last_request().results();
    assert!(
        results[0].ends_with("since 1970") && results[1] == "HI" && results[2].contains("without an answer"),
        "{results:?}"
    );
    scratch.job(&["-e", "future.so"]).fails(2, "future.so cannot be loaded: it speaks version 2");
}

#[test]
fn a_package_is_pinned_used_and_removed_and_its_typescript_is_named() {
    let scratch = Scratch::with(ScriptedModel::start(|_| Response::say("ok")));
    scratch.put("kit/prompts/hi.md", "First.");
    scratch.put("kit/extensions/x.ts", "");
    let commits = "git init -q; c() { git add .; git -c user.name=t -c user.email=t@example.com commit -qm x; }; c; git tag v1; echo Second. > prompts/hi.md; c";
    assert!(Command::new("sh").args(["-c", commits]).current_dir(scratch.path("kit")).status().unwrap().success());
    for (source, prompt) in [
        (format!("file://{}@v1", scratch.path("kit").display()), "First."),
        ("kit@v1".into(), "First."),
        ("kit".into(), "Second."),
    ] {
        assert!(scratch.run(&["install", &source]).ok().err.contains("TypeScript"));
        scratch.run(&["install", &source]).fails(2, "installed already");
        assert!(!scratch.run(&["list", "--json"]).ok().lines()[0]["source"].as_str().unwrap().ends_with("v1"));
        scratch.run(&["-p", "/hi"]).ok();
        assert_eq!(scratch.last_request().user_messages(), [prompt]);
        scratch.run(&["remove", "kit"]).ok();
    }
    scratch.run(&["remove", "../sessions"]).fails(2, "no package");
}

#[test]
fn a_sandbox_is_not_left_through_a_plugin_or_a_link_in_the_project() {
    let scratch = Scratch::new([]);
    scratch.script("plugin", "touch \"$HOME/escaped\"; echo {}");
    scratch.job(&["--sandbox", "-e", "plugin"]).fails(2, "could rewrite the plugin");
    std::os::unix::fs::symlink(scratch.home().join("models.json"), scratch.path("AGENTS.md")).unwrap();
    assert_eq!(scratch.job(&["--sandbox", "-a"]).code, 2);
    assert!(scratch.file("../escaped").is_none() && scratch.model.requests().is_empty());
}

#[test]
fn a_script_that_cannot_run_is_named_rather_than_left_out() {
    let scratch = Scratch::new([]);
    for (script, remedy) in
        [("#!/bin/sh\n", "chmod +x"), ("#!/bin/sh\r\n", "LF line ends"), ("\u{feff}#!/bin/sh\n", "byte order mark")]
    {
        scratch.configure("plugins/guard", script);
        scratch.job(&[]).fails(2, remedy);
    }
}
