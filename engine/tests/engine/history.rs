//! What is sent back: always valid, and only ever added to.

use super::*;

fn thinker(model: &ScriptedModel, api: Api) -> Endpoint {
    let mut endpoint = model.endpoint_for(api);
    (endpoint.info.reasoning, endpoint.info.images) = (true, true);
    endpoint
}

/// The body without its cache markers and its end.
fn open_ended(request: &Received) -> String {
    let body = body(request).replace(r#","cache_control":{"type":"ephemeral"}"#, "");
    body.strip_suffix("]}").unwrap().into()
}

#[tokio::test]
async fn each_request_extends_the_one_before_also_after_a_restart_with_other_settings() {
    for api in Api::ALL {
        let script = [
            note("a").after_thinking("hmm"),
            note("b"),
            Response::say("done").after_thinking("so"),
            Response::say("again"),
        ];
        let (mut world, model) = (World::new(), ScriptedModel::in_order(script));
        world.run(thinker(&model, api)).await;
        world.restart().await;
        let changed = world.agent(thinker(&model, api)).system_prompt("It is past midnight.").only(&["write", "note"]);
        world.ask(&changed, "More.").await;
        let bodies: Vec<_> = model.requests().iter().map(|request| open_ended(request)).collect();
        assert!(
            bodies.len() == 4 && bodies.windows(2).all(|pair| pair[1].starts_with(&pair[0])),
            "{api:?} {bodies:#?}"
        );
        assert!(last(&model).user_messages()[1].contains("It is past midnight."));
    }
}

#[tokio::test]
async fn a_long_session_is_encoded_after_a_restart_as_it_was_turn_by_turn() {
    // Chat Completions comes first, and gives every call the same id.
    let every_character = |step: u8| format!("{}{}é", "x".repeat(step.into()), char::from(step));
    let steps = (0..=127).map(|step| calls_with_ids(&["same"], &every_character(step)));
    let script = steps.chain(std::iter::repeat_n(Response::say("done"), 1 + 2 * Api::ALL.len()));
    let (mut world, model) = (World::new(), ScriptedModel::in_order(script));
    assert!(world.run(model.endpoint()).await.is_done());
    let turn_by_turn = open_ended(&last(&model));
    world.restart().await;
    for api in Api::ALL {
        world.run(model.endpoint_for(api)).await;
        let at_once = last(&model);
        assert_eq!(at_once.results(), world.notes(), "{api:?}");
        assert!(api != Api::ChatCompletions || open_ended(&at_once).starts_with(&turn_by_turn));
        world.run(model.endpoint_for(api)).await;
        assert!(open_ended(&last(&model)).starts_with(&open_ended(&at_once)), "{api:?}");
        if api == Api::Anthropic {
            assert!(cache_marks(&at_once).ends_with(&[false, true, false, true]));
        }
    }
}

fn cache_marks(request: &Received) -> Vec<bool> {
    let marked =
        |message: &Value| message["content"].as_array().unwrap().last().unwrap().get("cache_control").is_some();
    request.json()["messages"].as_array().unwrap().iter().map(marked).collect()
}

#[tokio::test]
async fn anthropic_cache_markers_end_this_request_and_the_one_before() {
    let (world, model) = (World::new(), ScriptedModel::in_order([note("a"), note("b"), Response::say("done")]));
    world.run(model.endpoint_for(Api::Anthropic)).await;
    let request = last(&model);
    assert_eq!(cache_marks(&request), [false, false, true, false, true]);
    assert!(request.json()["system"][0]["cache_control"].is_object());
}

#[tokio::test]
async fn signed_redacted_and_empty_thinking_goes_back_unaltered_after_a_restart() {
    let blocks = [
        json!({"type": "thinking", "thinking": "  padded \n", "signature": "s1"}),
        json!({"type": "redacted_thinking", "data": "opaque"}),
        json!({"type": "thinking", "thinking": "", "signature": "s2"}),
        json!({"type": "text", "text": "ok"}),
    ];
    let starts = blocks
        .iter()
        .enumerate()
        .map(|(index, block)| json!({"type": "content_block_start", "index": index, "content_block": block}));
    let reply =
        Response::events(starts.chain([json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}})]));
    let (mut world, model) = (World::new(), ScriptedModel::in_order([reply, Response::say("done")]));
    world.run(thinker(&model, Api::Anthropic)).await;
    world.restart().await;
    world.run(thinker(&model, Api::Anthropic)).await;
    assert_eq!(last(&model).json()["messages"][1]["content"], json!(blocks));
}

#[tokio::test]
async fn a_changed_tool_list_sheds_stale_thinking() {
    let (world, model) =
        (World::new(), ScriptedModel::in_order([Response::say("one").after_thinking("hmm"), Response::say("two")]));
    let agent = world.agent(thinker(&model, Api::Anthropic));
    world.ask(&agent.clone().only(&["note"]), "Go.").await;
    world.ask(&agent.only(&["read", "note"]), "More.").await;
    let request = last(&model);
    assert_eq!(request.json()["messages"][1]["content"], json!([{"type": "text", "text": "one"}]));
    assert_eq!([0, 1].map(|at| request.json()["tools"][at]["name"].clone()), ["note", "read"]);
}

#[tokio::test]
async fn refused_reasoning_is_dropped_once_and_no_tool_runs_again() {
    for api in [Api::Responses, Api::Anthropic, Api::Gemini] {
        let refusal = || Response::error(400, "The encrypted content or signature could not be verified");
        let (world, model) = (
            World::new(),
            ScriptedModel::in_order([note("a").after_thinking("hmm"), refusal(), refusal(), Response::say("never")]),
        );
        assert!(failure(&world.run(thinker(&model, api)).await).contains("could not be verified"));
        let signed: Vec<_> = model.requests().iter().map(|request| body(request).contains("signature-0")).collect();
        assert_eq!((signed, world.notes().len()), (vec![false, true, false], 1), "{api:?}");
    }
}

#[tokio::test]
async fn any_model_can_continue_any_others_conversation_without_its_secrets() {
    for (from, to) in Api::ALL.into_iter().flat_map(|from| Api::ALL.map(|to| (from, to))) {
        let script = [
            note("a").and_call("note", json!({"text": "b"})).after_thinking("private"),
            Response::say("one"),
            Response::say("two"),
        ];
        let (world, model) = (World::new(), ScriptedModel::in_order(script));
        world.run(thinker(&model, from)).await;
        assert!(world.run(thinker(&model, to)).await.is_done());
        let request = last(&model);
        assert_eq!(request.results(), ["a", "b"]);
        let carried = body(&request).contains("private") || body(&request).contains("signature-0");
        assert_eq!(carried, from == to, "{from:?} to {to:?}");
        if to == Api::Gemini {
            let contents = &request.json()["contents"];
            let signature = if from == to { "signature-0" } else { "skip_thought_signature_validator" };
            assert_eq!(
                (&contents[1]["parts"][0]["thoughtSignature"], contents[2]["parts"].as_array().unwrap().len()),
                (&json!(signature), 2)
            );
        }
        if (from, to) == (Api::ChatCompletions, Api::ChatCompletions) {
            assert_eq!(request.json()["messages"][2]["reasoning_content"], "private");
        }
    }
}

fn calls_with_ids(ids: &[&str], text: &str) -> Response {
    let call = |(index, id)| json!({"index": index, "id": id, "function": {"name": "note", "arguments": json!({"text": text}).to_string()}});
    Response::events([chunk(
        json!({"tool_calls": ids.iter().enumerate().map(call).collect::<Value>()}),
        Some("tool_calls"),
    )])
}

#[tokio::test]
async fn a_reused_id_still_runs_and_ids_go_out_unique() {
    let script =
        [calls_with_ids(&["shell:0", "shell:0"], "a"), calls_with_ids(&["shell:0"], "b"), Response::say("done")];
    let (world, model) = (World::new(), ScriptedModel::in_order(script));
    world.run(model.endpoint()).await;
    assert_eq!(
        (world.notes(), last(&model).results()),
        (vec!["a".into(), "a".into(), "b".into()], vec!["a".into(), "a".into(), "b".into()])
    );
    let keys: std::collections::HashSet<_> = world.audit().iter().map(|call| call.key).collect();
    assert_eq!(keys.len(), 3);
}

#[tokio::test]
async fn foreign_ids_are_mapped_per_target_stably_and_stored_as_they_came() {
    let long = ["1", "2"].map(|end| format!("{}{end}", "a+/=".repeat(100)));
    let script =
        [calls_with_ids(&[&long[0], &long[1]], "a")].into_iter().chain(std::iter::repeat_n(Response::say("done"), 3));
    let (mut world, model) = (World::new(), ScriptedModel::in_order(script));
    world.run(model.endpoint()).await;
    let mut mistral = model.endpoint();
    (mistral.info.id.id, mistral.compat.requires_short_tool_call_ids) = ("other".into(), true);
    let mut sent = Vec::new();
    for _ in 0..2 {
        world.run(mistral.clone()).await;
        sent.push(
            [0, 1].map(|at| last(&model).json()["messages"][2]["tool_calls"][at]["id"].as_str().unwrap().to_owned()),
        );
        world.restart().await;
    }
    assert!(sent[0] == sent[1] && sent[0].iter().all(|id| id.len() == 9 && id.chars().all(char::is_alphanumeric)));
    assert_eq!(world.replies()[0].calls().map(|call| call.id.to_owned()).collect::<Vec<_>>(), long);
}

#[tokio::test]
async fn blank_results_get_a_placeholder_and_blank_replies_are_left_out() {
    for api in Api::ALL {
        let (world, model) =
            (World::new(), ScriptedModel::in_order([note("\r\n"), Response::say(" \n"), Response::say("done")]));
        world.run(model.endpoint_for(api)).await;
        world.run(model.endpoint_for(api)).await;
        let request = last(&model);
        assert_eq!(request.results(), ["(no output)"]);
        assert_eq!(
            body(&request).matches(r#""role":"assistant""#).count()
                + body(&request).matches(r#""role":"model""#).count(),
            usize::from(api != Api::Responses)
        );
    }
}

#[tokio::test]
async fn a_cancelled_batch_is_answered_in_full_and_a_message_never_parts_call_from_result() {
    for api in Api::ALL {
        let batch = bash("echo partial; touch began; sleep 600").and_call("note", json!({"text": "never"}));
        let (world, model) = (World::new(), ScriptedModel::in_order([batch, Response::say("done")]));
        world.session.configure(&world.agent(model.endpoint_for(api))).await.unwrap();
        world.session.submit("Go.").await.unwrap();
        until(|| world.file("began").is_some()).await;
        world.session.cancel().await.unwrap();
        assert!(world.session.prompt("Instead, this.").await.unwrap().is_done());
        let results = last(&model).results();
        assert!(results[0].starts_with("partial\n") && results[1].starts_with("Not run") && world.notes().is_empty());
        assert_eq!(world.states(), [CallState::Cancelled; 2]);
    }
}

#[tokio::test]
async fn an_image_that_the_provider_refuses_is_swapped_for_a_note() {
    let picture = Submission {
        messages: vec![vec![Content::Image { mime: "image/png".into(), data: "pixels".into() }]],
        ..Submission::default()
    };
    for api in Api::ALL {
        let (world, model) = (
            World::new(),
            ScriptedModel::in_order([Response::error(400, "Could not process image"), Response::say("done")]),
        );
        assert!(world.ask(&world.agent(thinker(&model, api)), picture.clone()).await.is_done());
        assert!(body(&model.requests()[0]).contains("cGl4ZWxz"));
        assert_eq!(last(&model).user_messages(), ["[An image that was refused.]"]);
    }
}

#[tokio::test]
async fn a_prompt_that_changes_with_the_tool_list_replaces_the_old_one() {
    let (world, model) = (World::new(), ScriptedModel::start(|_| Response::say("done")));
    world.run(model.endpoint()).await;
    world.ask(&world.agent(model.endpoint()).tool(sub_agent()).system_prompt("Be kind."), "More.").await;
    assert!(body(&last(&model)).contains(r#""role":"system","content":"Be kind.""#));
}
