use super::*;

fn provider(scratch: &Scratch, more: Value) -> Value {
    let mut provider =
        json!({"api": "openai-completions", "baseUrl": scratch.model.url(), "models": [{"id": "scripted"}]});
    provider.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    json!({"providers": {"local": provider}})
}

fn talkative() -> Scratch {
    Scratch::with(ScriptedModel::start(|_| Response::say("done")))
}

#[test]
fn bad_input_names_its_cause_and_leaves_no_session() {
    let scratch = talkative();
    scratch.put("binary", b"\xff\xfea\0");
    for (args, message) in [
        (&["--model", "local/nope"][..], "there is no model `local/nope`; see `oncely --list-models`"),
        (&["--model", "anthropic/opus"], "there is no key for anthropic; set ANTHROPIC_API_KEY"),
        (&["--tools", "read,teleport"], "there is no tool `teleport`; the tools are read, bash"),
        (&["--deny", "bsh(rm *)"], "there is no tool `bsh`"),
        (&["--deny", "bash(rm"], "write TOOL or TOOL(PATTERN)"),
        (&["--max-time", "soon"], "such as 90s"),
        (&["@absent.txt"], "absent.txt: No such file"),
        (&["@binary"], "convert it to UTF-8"),
        (&["--wat"], "unexpected argument"),
    ] {
        scratch.job(args).fails(2, message);
    }
    scratch.run(&["-p"]).fails(2, "there is no prompt");
    for (file, content, message) in [
        ("settings.json", "{\"policy\": {\"denny\": []}}", "unknown field `denny`"),
        ("settings.json", "{\n\"retry\": {\"maxRetries\": \"many\"}}", "settings.json:2:"),
        ("settings.json", "{}", ""),
        ("models.json", "{\"providers\": {\n\"x\": [}", "models.json:2:"),
        (
            "models.json",
            r#"{"providers": {"x": {"api": "smoke", "baseUrl": "http://x", "models": [{"id": "m"}]}}}"#,
            "has the api `smoke`; Oncely speaks",
        ),
        ("models.json", "", "no model is configured"),
    ] {
        scratch.configure(file, content);
        (!message.is_empty()).then(|| scratch.job(&[]).fails(2, message));
    }
    assert!(scratch.model.requests().is_empty() && !scratch.home().join("sessions").exists());
}

#[test]
fn a_file_with_a_bom_crlf_comments_and_trailing_commas_works() {
    let scratch = talkative();
    let text = format!("\u{feff}// mine\n{:#}", provider(&scratch, json!({})))
        .replace("\"scripted\"", "\"scripted\", /* last */")
        .replace('\n', "\r\n");
    scratch.configure("models.json", text);
    assert_eq!(scratch.job(&[]).ok().err, "");
}

#[test]
fn a_key_comes_from_the_flag_then_auth_then_models_in_any_value_form() {
    let scratch = talkative();
    let sent = |args: &[&str]| {
        finish(scratch.command(&[args, &["-p", "Go."]].concat()).env("PART", "env").spawn().unwrap()).ok();
        scratch.last_request().header("authorization").map(String::from)
    };
    assert_eq!(sent(&[]), None);
    for (written, key) in
        [("PART", "PART"), ("a-${PART}-$PART", "a-env-env"), ("$$PART$!5$", "$PART!5$"), ("!echo ' run '", "run")]
    {
        scratch.configure("models.json", provider(&scratch, json!({"apiKey": written})));
        assert_eq!(sent(&[]), Some(format!("Bearer {key}")));
    }
    scratch.configure("auth.json", json!({"local": {"type": "api_key", "key": "stored"}}));
    assert_eq!([sent(&[]), sent(&["--api-key", "flag"])], [Some("Bearer stored".into()), Some("Bearer flag".into())]);
    scratch.configure("auth.json", json!({"local": {"type": "api_key", "key": "$UNSET"}}));
    scratch.job(&[]).fails(2, "the key for local in auth.json needs the variable UNSET");
}

#[test]
fn a_key_in_the_environment_is_enough_for_a_built_in_provider() {
    let scratch = talkative();
    scratch.configure("models.json", json!({"providers": {"anthropic": {"baseUrl": scratch.model.url()}}}));
    finish(scratch.command(&["-p", "Go."]).env("ANTHROPIC_API_KEY", "k").spawn().unwrap()).ok();
    let request = scratch.last_request();
    assert_eq!(
        (&*request.path, request.header("x-api-key"), &request.json()["thinking"]),
        ("/v1/messages", Some("k"), &json!({"type": "adaptive"}))
    );
    assert!(scratch.run(&["sessions", "--json"]).lines()[0]["cost"].as_f64().unwrap() > 0.0);
}

#[test]
fn model_fields_merge_over_the_providers_and_an_unused_key_is_named() {
    let scratch = talkative();
    let model = json!({"id": "scripted", "reasoning": true, "maxTokens": 99, "compat": {"supportsStore": false, "beTwiceAsGood": true},
        "thinkingLevelMap": {"high": "hard"}, "samplingParams": {"top_p": 0.5}, "headers": {"x-b": "2"}});
    let more = json!({"compat": {"maxTokensField": "max_tokens", "thinkingFormat": "openrouter"}, "headers": {"x-a": "1"}, "models": [model],
        "modelOverrides": {"scripted": {"maxTokens": 77}}, "colour": "red"});
    scratch.configure("models.json", provider(&scratch, more));
    assert!(
        scratch
            .job(&["--model", "scripted:high"])
            .ok()
            .err
            .ends_with("not used, for provider local: colour, compat.beTwiceAsGood\n")
    );
    let request = scratch.last_request();
    let mut options = request.json().as_object().unwrap().clone();
    options.retain(|name, _| name != "tools" && name != "messages");
    let expected = json!({"model": "scripted", "stream": true, "max_tokens": 77, "stream_options": {"include_usage": true}, "reasoning": {"effort": "hard"}, "top_p": 0.5});
    assert_eq!((Value::from(options), request.header("x-a"), request.header("x-b")), (expected, Some("1"), Some("2")));
}

#[test]
fn every_model_in_the_catalogue_can_be_described() {
    let listing = Scratch::new([]).run(&["--list-models", "/"]).ok().out;
    let providers: std::collections::HashSet<_> =
        listing.lines().skip(1).map(|line| line.split('/').next().unwrap()).collect();
    assert!(providers.len() > 15 && listing.lines().count() > 400 && !listing.contains("models.json"));
    let haiku: Vec<_> = listing
        .lines()
        .find(|line| line.starts_with("anthropic/claude-haiku-4-5 "))
        .unwrap()
        .split_whitespace()
        .take(4)
        .collect();
    assert_eq!(haiku, ["anthropic/claude-haiku-4-5", "200000", "64000", "1/5"]);
}

#[test]
fn a_proxy_from_the_environment_is_used_unless_the_host_is_exempt() {
    let (scratch, proxy) = (talkative(), ScriptedModel::start(|_| Response::say("by proxy")));
    let run = |exempt: &str| {
        finish(
            scratch
                .command(&["-p", "Go."])
                .env("http_proxy", proxy.url().replace("/v1", ""))
                .env("no_proxy", exempt)
                .spawn()
                .unwrap(),
        )
        .ok()
        .out
    };
    assert_eq!([run(""), run("127.0.0.1")], ["by proxy\n", "done\n"]);
}

#[test]
fn doctor_passes_a_sound_setup_and_names_each_problem() {
    let scratch = talkative();
    assert!(scratch.run(&["doctor"]).ok().out.contains("ok      the default model is local/scripted"));
    scratch.configure("auth.json", json!({"local": {"key": "!exit 1"}}));
    let out = scratch.run(&["doctor"]).fails(2, "problems").out;
    assert!(
        out.contains("PROBLEM the command that gives the key for local in auth.json failed")
            && scratch.model.requests().is_empty(),
        "{out}"
    );
}
