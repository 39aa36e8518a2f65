//! What hosts really put on the wire.

use super::*;

async fn first_reply(api: Api, response: Response) -> (World, Arc<Reply>) {
    let (world, model) = (World::new(), ScriptedModel::in_order([response, Response::say("done")]));
    world.run(model.endpoint_for(api)).await;
    last(&model);
    let reply = world.replies().remove(0);
    (world, reply)
}

fn texts(reply: &Reply) -> Vec<&str> {
    reply.blocks.iter().map(|block| &*block.text).collect()
}

#[tokio::test]
async fn text_and_arguments_survive_a_body_that_comes_byte_by_byte() {
    for api in Api::ALL {
        let (world, reply) =
            first_reply(api, Response::say("日本🦀").and_call("note", json!({"text": "日本🦀"})).byte_by_byte()).await;
        assert_eq!((reply.text(), world.notes()), ("日本🦀".into(), vec!["日本🦀".into()]), "{api:?}");
    }
    for ending in ["\n", "\r\n", "\r"] {
        let stream =
            format!("data: {}\n\n: comment\n\ndata: [DONE]\n\n", chunk(json!({"content": "日本🦀"}), Some("stop")));
        let (_, reply) =
            first_reply(Api::ChatCompletions, Response::raw(stream.replace('\n', ending)).byte_by_byte()).await;
        assert_eq!(reply.text(), "日本🦀");
    }
}

#[tokio::test]
async fn half_an_answer_is_logged_and_neither_run_nor_sent_back() {
    for api in Api::ALL {
        let half = || Response::say("fragment").and_call("note", json!({"text": "early"}));
        let events = [3, 7, 7, 2][api as usize];
        let model =
            ScriptedModel::in_order([half().close_after(events), half().reset_after(events), Response::say("whole")]);
        let world = World::new();
        assert_eq!(world.run(model.endpoint_for(api)).await.answer, "whole");
        assert!(world.notes().is_empty() && !body(&last(&model)).contains("fragment"), "{api:?}");
        let logged = |record: &Record| matches!(record, Record::RequestFailed { fragment: Some(reply), .. } if reply.text() == "fragment");
        assert!(world.records().iter().any(logged), "{api:?}");
    }
}

#[tokio::test]
async fn an_error_inside_a_stream_is_treated_like_its_http_twin() {
    let errors = [
        json!({"error": {"code": "rate_limit_exceeded", "message": "Please try again in 17s."}}),
        json!({"type": "response.failed", "response": {"error": {"code": "server_error", "message": "Retry after 17 seconds"}}}),
        json!({"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded", "retry_after": 17}}),
        json!({"error": {"code": 429, "status": "RESOURCE_EXHAUSTED", "message": "", "details": [{"retryDelay": "17s"}]}}),
    ];
    for (api, error) in Api::ALL.into_iter().zip(errors) {
        let (world, model) = (World::new(), ScriptedModel::in_order([Response::events([error])]));
        world.session.configure(&world.agent(model.endpoint_for(api))).await.unwrap();
        world.session.submit("Go.").await.unwrap();
        let entry = world.committed(|record| matches!(record, Record::RequestFailed { .. })).await;
        assert_eq!(world.session.read(State::status).await.unwrap(), Status::Waiting(entry.at + 17_000), "{api:?}");
    }
}

#[tokio::test]
async fn arguments_that_were_cut_off_are_never_mended_and_run() {
    let call = |arguments: &str| json!({"tool_calls": [{"index": 0, "id": "a", "function": {"name": "note", "arguments": arguments}}]});
    let mislabelled = Response::events([chunk(call(r#"{"text":"hel"#), Some("tool_calls"))]);
    let cases = Api::ALL.map(|api| (api, note("whole, but the reply was not").cut_off()));
    for (api, response) in cases.into_iter().chain([(Api::ChatCompletions, mislabelled)]) {
        let (world, model) = (World::new(), ScriptedModel::in_order([response, Response::say("done")]));
        assert!(world.run(model.endpoint_for(api)).await.is_done());
        assert!(world.notes().is_empty() && last(&model).results()[0].starts_with("Not run"), "{api:?}");
        assert!(!body(&last(&model)).contains("hel\""));
    }
}

#[tokio::test]
async fn chat_call_fragments_are_grouped_by_index_or_else_by_id() {
    let fragment = |fields: Value| chunk(json!({"tool_calls": [fields]}), None);
    let response = Response::events([
        fragment(json!({"id": "a", "function": {"name": "note", "arguments": "{\"text\":"}})),
        fragment(json!({"function": {"arguments": "\"one\"}"}})),
        fragment(json!({"id": "b", "function": {"name": "note", "arguments": "{\"text\":\"two\"}"}})),
        fragment(json!({"index": 5, "id": "c1", "function": {"name": "note", "arguments": "{\"text\""}})),
        fragment(json!({"index": 5, "id": "c2", "function": {"name": "note", "arguments": ":\"three\"}"}})),
        chunk(json!({}), Some("tool_calls")),
    ]);
    assert_eq!(first_reply(Api::ChatCompletions, response).await.0.notes(), ["one", "two", "three"]);
}

#[tokio::test]
async fn chat_reasoning_is_kept_once_and_first_and_usage_is_read_late_or_estimated() {
    let events = [
        chunk(json!({"content": "A"}), None),
        chunk(json!({"reasoning": "think", "reasoning_content": "think", "content": "B"}), Some("stop")),
        json!({"choices": [], "usage": {"prompt_tokens": 70, "completion_tokens": 9, "prompt_tokens_details": {"cached_tokens": 30}}}),
    ];
    let (_, reply) = first_reply(Api::ChatCompletions, Response::events(events.clone())).await;
    assert_eq!(texts(&reply), ["think", "AB"]);
    assert_eq!(
        reply.usage,
        Usage { tokens: ByKind { input: 40, output: 9, cache_read: 30, cache_write: 0 }, ..Usage::default() }
    );
    let (_, reply) = first_reply(Api::ChatCompletions, Response::events(events[..2].to_vec())).await;
    assert!(reply.usage.estimated && reply.usage.tokens.input > 100 && reply.usage.tokens.output > 0);
}

#[tokio::test]
async fn anthropic_opening_text_null_counts_and_unknown_events() {
    let response = Response::events([
        json!({"type": "message_start", "message": {"usage": {"input_tokens": 50, "cache_read_input_tokens": 7}}}),
        json!({"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "Hel"}}),
        json!({"type": "something_new", "index": 0}),
        json!({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "lo"}}),
        json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"input_tokens": null, "output_tokens": 3}}),
        json!({"type": "message_stop"}),
    ]);
    let (_, reply) = first_reply(Api::Anthropic, response).await;
    assert_eq!(
        (reply.text(), reply.usage.tokens),
        ("Hello".into(), ByKind { input: 50, output: 3, cache_read: 7, cache_write: 0 })
    );
}

#[tokio::test]
async fn responses_items_are_routed_by_position_and_an_unfinished_call_is_not_run() {
    let item = |phase: &str, index: u32, item: Value| json!({"type": format!("response.output_item.{phase}"), "output_index": index, "item": item});
    let call = |id: &str, call_id: &str| json!({"type": "function_call", "id": id, "call_id": call_id, "name": "note"});
    let delta = |index: u32, text: &str| json!({"type": "response.function_call_arguments.delta", "output_index": index, "item_id": "other", "delta": text});
    let events = [
        item("added", 0, call("", "a")),
        item("added", 1, call("", "b")),
        item("added", 2, Value::Null),
        delta(1, r#"{"text":"two"}"#),
        delta(0, r#"{"text":"one"}"#),
        item("done", 0, call("changed", "a")),
        item("done", 1, call("changed", "b")),
        json!({"type": "response.completed", "response": {"status": "completed"}}),
    ];
    assert_eq!(first_reply(Api::Responses, Response::events(events.clone())).await.0.notes(), ["one", "two"]);
    let (world, reply) = first_reply(Api::Responses, Response::events([&events[..6], &events[7..]].concat())).await;
    assert_eq!((world.notes(), reply.text()), (vec![], "done".into()));
}

#[tokio::test]
async fn gemini_calls_without_ids_a_blocked_prompt_and_a_malformed_call() {
    let (world, _) = first_reply(Api::Gemini, note("one").and_call("note", json!({"text": "two"}))).await;
    assert_eq!(world.notes(), ["one", "two"]);

    let blocked = ScriptedModel::start(|_| Response::events([json!({"promptFeedback": {"blockReason": "SAFETY"}})]));
    assert!(
        failure(&World::new().run(blocked.endpoint_for(Api::Gemini)).await).contains("the prompt was blocked: SAFETY")
    );
    assert_eq!(blocked.requests().len(), 1);

    let malformed = ScriptedModel::start(|_| {
        Response::events([json!({"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]})])
    });
    assert!(failure(&World::new().run(malformed.endpoint_for(Api::Gemini)).await).contains("MALFORMED_FUNCTION_CALL"));
    assert_eq!(malformed.requests().len(), 4);
}

#[tokio::test]
async fn each_protocol_sends_its_own_path_key_and_thinking_level() {
    let expected = [
        ("/v1/chat/completions", "authorization", "Bearer k", "/reasoning_effort", json!("high")),
        ("/v1/responses", "authorization", "Bearer k", "/reasoning/effort", json!("high")),
        ("/v1/messages", "x-api-key", "k", "/thinking/budget_tokens", json!(15_360)),
        (
            "/v1/models/scripted:streamGenerateContent?alt=sse",
            "x-goog-api-key",
            "k",
            "/generationConfig/thinkingConfig/thinkingLevel",
            json!("HIGH"),
        ),
    ];
    for (api, (path, header, key, field, level)) in Api::ALL.into_iter().zip(expected) {
        let (world, model) = (World::new(), ScriptedModel::in_order([Response::say("done")]));
        let mut endpoint = model.endpoint_for(api).with_key("k");
        endpoint.info.reasoning = true;
        world.ask(&world.agent(endpoint).thinking(Thinking::Max), "Go.").await;
        let request = last(&model);
        assert_eq!(
            (&*request.path, request.header(header), request.json().pointer(field)),
            (path, Some(key), Some(&level))
        );
    }
}

#[tokio::test]
async fn two_replies_spliced_into_one_stream_are_not_merged() {
    let reply = |id: &str, text: &str| {
        let block = json!({"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": text}});
        [json!({"type": "message_start", "message": {"id": id}}), block]
    };
    let end = [json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}}), json!({"type": "message_stop"})];
    let spliced = Response::events([reply("a", "first"), reply("b", "second"), end].concat());
    assert_eq!(first_reply(Api::Anthropic, spliced).await.1.text(), "done");
}

#[tokio::test]
async fn reasoning_counts_as_output_once_wherever_the_host_puts_it() {
    for (completion, total) in [(1, 303), (291, 303)] {
        let mut last = chunk(json!({"content": "hi"}), Some("stop"));
        last["usage"] = json!({"prompt_tokens": 12, "completion_tokens": completion, "total_tokens": total,
            "completion_tokens_details": {"reasoning_tokens": 290}});
        assert_eq!(first_reply(Api::ChatCompletions, Response::events([last])).await.1.usage.tokens.output, 291);
    }
}
