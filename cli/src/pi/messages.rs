//! Messages in Pi's form.

use base64::prelude::{BASE64_STANDARD, Engine};
use oncely_engine::{Block, BlockKind, ByKind, Header, Hold, Instructions, Millis, Reply, Said, Stop, Turn, Usage};
use oncely_tools::{Content, Output};
use serde_json::{Value, json};

pub(crate) fn session_header(header: &Header, created: Millis) -> Value {
    json!({"type": "session", "version": 3, "id": header.id, "timestamp": crate::text::iso(created), "cwd": header.cwd.to_string_lossy()})
}

pub(crate) fn content(parts: &[Content]) -> Value {
    let block = |part: &Content| match part {
        Content::Text(text) => json!({"type": "text", "text": text}),
        Content::Image { mime, data } => {
            json!({"type": "image", "data": BASE64_STANDARD.encode(data), "mimeType": mime})
        }
    };
    parts.iter().map(block).collect()
}

/// Arguments as an object. Text that is not one is kept under `_unparsed`.
pub(crate) fn arguments(text: &str) -> Value {
    serde_json::from_str(text).ok().filter(Value::is_object).unwrap_or_else(|| json!({"_unparsed": text}))
}

pub(crate) fn system(Instructions { prompt, tools }: &Instructions, at: Millis) -> Value {
    let tools: Value = tools
        .iter()
        .map(|tool| json!({"name": tool.name, "description": tool.description, "parameters": tool.schema()}))
        .collect();
    json!({"role": "system", "content": "", "sections": {"preamble": prompt}, "timestamp": at, "toolsAdded": tools})
}

pub(crate) fn user(parts: &[Content], at: Millis) -> Value {
    json!({"role": "user", "content": content(parts), "timestamp": at})
}

pub(crate) fn notice(text: &str, at: Millis) -> Value {
    json!({"role": "custom", "customType": "oncely", "content": text, "display": true, "timestamp": at})
}

pub(crate) fn usage(Usage { tokens, reasoning, cost, .. }: &Usage) -> Value {
    let ByKind { input, output, cache_read, cache_write } = tokens;
    let mut priced = json!(cost);
    (priced["total"], priced["totalFromProvider"]) = (cost.total().into(), false.into());
    json!({"input": input, "output": output, "cacheRead": cache_read, "cacheWrite": cache_write,
        "reasoning": reasoning, "totalTokens": tokens.total(), "cost": priced})
}

pub(crate) fn block(Block { kind, text, signature }: &Block) -> Value {
    let (mut block, signature_field) = match kind {
        BlockKind::Text => (json!({"type": "text", "text": text}), "textSignature"),
        BlockKind::Thinking => (json!({"type": "thinking", "thinking": text}), "thinkingSignature"),
        BlockKind::RedactedThinking => {
            (json!({"type": "thinking", "thinking": "", "redacted": true}), "thinkingSignature")
        }
        BlockKind::Call { id, name } => {
            (json!({"type": "toolCall", "id": id, "name": name, "arguments": arguments(text)}), "thoughtSignature")
        }
    };
    if !signature.is_empty() {
        block[signature_field] = signature.as_str().into();
    }
    block
}

pub(crate) fn assistant(reply: &Reply, at: Millis) -> Value {
    let (stop, raw) = match &reply.stop {
        Stop::End if reply.calls().next().is_some() => ("toolUse", "tool_calls"),
        Stop::End | Stop::Pause => ("stop", "stop"),
        Stop::Length => ("length", "length"),
        Stop::Refused(why) => ("error", why.as_str()),
        Stop::Aborted => ("aborted", "aborted"),
    };
    let mut message = json!({"role": "assistant", "content": reply.blocks.iter().map(block).collect::<Value>(),
        "api": reply.model.api, "provider": reply.model.provider, "model": reply.model.id,
        "usage": usage(&reply.usage), "stopReason": stop, "timestamp": at, "rawStopReason": raw});
    if let Some(id) = &reply.id {
        message["responseId"] = id.as_str().into();
    }
    if let Stop::Refused(why) = &reply.stop {
        message["errorMessage"] = why.as_str().into();
    }
    message
}

pub(crate) fn details(output: &Output) -> Option<Value> {
    serde_json::from_str(output.details.as_ref()?).ok()
}

pub(crate) fn tool_result(id: &str, tool: &str, output: &Output, at: Millis) -> Value {
    let mut message =
        json!({"role": "toolResult", "toolCallId": id, "toolName": tool, "content": content(&output.content)});
    if let Some(details) = details(output) {
        message["details"] = details;
    }
    (message["isError"], message["timestamp"]) = (output.is_error.into(), at.into());
    message
}

pub(crate) fn turn(Turn { at, said, .. }: &Turn) -> Vec<Value> {
    match said {
        Said::User(content) => vec![user(content, *at)],
        Said::Notice(text) => vec![notice(text, *at)],
        Said::Summary(summary) => {
            vec![
                json!({"role": "compactionSummary", "summary": compaction(summary)["summary"], "tokensBefore": summary.tokens_before, "timestamp": at}),
            ]
        }
        Said::Reply(reply, results) => {
            let results = reply.calls().zip(results).map(|(call, result)| tool_result(call.id, call.name, result, *at));
            [assistant(reply, *at)].into_iter().chain(results).collect()
        }
    }
}

/// Pi's entry ids have eight hex digits.
pub(crate) fn entry_id(seq: oncely_engine::Seq) -> String {
    format!("{seq:08x}")
}

pub(crate) fn compaction(summary: &oncely_engine::Summary) -> Value {
    json!({"summary": format!("{}\n\n{}", summary.text, summary.facts), "firstKeptEntryId": entry_id(summary.kept_from),
        "tokensBefore": summary.tokens_before, "usage": usage(&summary.usage), "details": {}})
}

/// Oncely's own event for a session that needs a person. `call` is the tool and arguments of the call that waits.
pub(crate) fn hold(hold: &Hold, call: Option<(&str, &str)>) -> Value {
    let call =
        if let Hold::SubAgent { below: Some(below), .. } = hold { Some((&*below.tool, &*below.args)) } else { call };
    let (reason, known) = match hold {
        Hold::InDoubt { known, .. } => ("in_doubt", Some(known)),
        Hold::Insisted { .. } => ("repeat", None),
        Hold::SubAgent { below: Some(below), .. } if !below.needs_approval => ("in_doubt", None),
        Hold::Approval { .. } | Hold::SubAgent { below: Some(_), .. } => ("approval", None),
        Hold::CrashLoop | Hold::SubAgent { below: None, .. } => ("crash_loop", None),
        Hold::Incomplete => ("incomplete", None),
    };
    json!({"type": "held", "reason": reason, "key": hold.key().map(|key| key.to_string()),
        "toolName": call.map(|(tool, _)| tool), "args": call.map(|(_, args)| arguments(args)), "known": known})
}

pub(crate) fn holds(state: &oncely_engine::State) -> Vec<Value> {
    let of_calls = state.calls().filter_map(|call| Some(hold(call.hold.as_ref()?, Some((&call.tool, &call.args)))));
    of_calls.chain(state.hold.iter().map(|whole| hold(whole, None))).collect()
}
