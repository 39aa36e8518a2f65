//! The server's side of the four protocols.

use std::collections::{HashSet, VecDeque};

use serde_json::{Value, json};

use super::Received;
use crate::http::Api;

/// How many characters a text or arguments delta holds.
const DELTA_CHARS: usize = 64;

#[derive(Debug, Clone, Default)]
pub(super) struct Reply {
    pub thinking: String,
    pub text: String,
    pub calls: Vec<(String, Value)>,
    pub cut_off: bool,
}

pub(super) fn frame(event: &Value) -> Vec<u8> {
    let name = event["type"].as_str().map_or(String::new(), |name| format!("event: {name}\n"));
    format!("{name}data: {}\n\n", event.as_str().map_or_else(|| event.to_string(), String::from)).into()
}

fn deltas(text: &str) -> Vec<String> {
    text.chars().collect::<Vec<_>>().chunks(DELTA_CHARS).map(String::from_iter).collect()
}

impl Reply {
    /// Usage is a token for every four bytes.
    pub(super) fn events(&self, request: &Received, number: u64) -> Vec<Vec<u8>> {
        let usage = (request.body.len() / 4, 10 + (self.thinking.len() + self.text.len()) / 4);
        let calls = self
            .calls
            .iter()
            .enumerate()
            .map(|(index, (name, args))| (format!("call_{number}_{index}"), name.as_str(), args));
        let (calls, signature): (Vec<_>, _) = (calls.collect(), format!("signature-{number}"));
        let events = match request.api() {
            Api::ChatCompletions => self.chat(&calls, usage),
            Api::Responses => self.responses(&calls, usage, &signature),
            Api::Anthropic => self.anthropic(&calls, usage, &signature),
            Api::Gemini => self.gemini(&calls, usage, &signature),
        };
        events.iter().map(frame).collect()
    }

    fn reason<'a>(&self, [cut_off, called, finished]: [&'a str; 3]) -> &'a str {
        match (self.cut_off, self.calls.is_empty()) {
            (true, _) => cut_off,
            (false, false) => called,
            (false, true) => finished,
        }
    }

    fn chat(&self, calls: &[(String, &str, &Value)], (input, output): (usize, usize)) -> Vec<Value> {
        let mut all: Vec<_> = deltas(&self.thinking).iter().map(|more| json!({"reasoning_content": more})).collect();
        all.extend(deltas(&self.text).iter().map(|more| json!({"content": more})));
        for (index, (id, name, args)) in calls.iter().enumerate() {
            all.push(json!({"tool_calls": [{"index": index, "id": id, "type": "function", "function": {"name": name, "arguments": ""}}]}));
            all.extend(
                deltas(&args.to_string())
                    .iter()
                    .map(|more| json!({"tool_calls": [{"index": index, "function": {"arguments": more}}]})),
            );
        }
        let chunk = |choice: Value| json!({"id": "scripted", "object": "chat.completion.chunk", "choices": [choice]});
        let mut last =
            chunk(json!({"index": 0, "delta": {}, "finish_reason": self.reason(["length", "tool_calls", "stop"])}));
        last["usage"] = json!({"prompt_tokens": input, "completion_tokens": output});
        all.into_iter().map(|delta| chunk(json!({"index": 0, "delta": delta}))).chain([last, json!("[DONE]")]).collect()
    }

    fn anthropic(
        &self,
        calls: &[(String, &str, &Value)],
        (input, output): (usize, usize),
        signature: &str,
    ) -> Vec<Value> {
        let pieces = |kind: &str, field: &str, text: &str| {
            deltas(text).iter().map(|more| json!({"type": kind, field: more})).collect::<Vec<_>>()
        };
        let mut blocks = Vec::new();
        if !self.thinking.is_empty() {
            let signed = vec![json!({"type": "signature_delta", "signature": signature})];
            blocks.push((
                json!({"type": "thinking", "thinking": ""}),
                [pieces("thinking_delta", "thinking", &self.thinking), signed].concat(),
            ));
        }
        if !self.text.is_empty() {
            blocks.push((json!({"type": "text", "text": ""}), pieces("text_delta", "text", &self.text)));
        }
        for (id, name, args) in calls {
            let start = json!({"type": "tool_use", "id": id, "name": name, "input": {}});
            blocks.push((start, pieces("input_json_delta", "partial_json", &args.to_string())));
        }
        let mut events =
            vec![json!({"type": "message_start", "message": {"id": "scripted", "usage": {"input_tokens": input}}})];
        for (index, (start, pieces)) in blocks.into_iter().enumerate() {
            events.push(json!({"type": "content_block_start", "index": index, "content_block": start}));
            events.extend(
                pieces.iter().map(|delta| json!({"type": "content_block_delta", "index": index, "delta": delta})),
            );
            events.push(json!({"type": "content_block_stop", "index": index}));
        }
        let reason = self.reason(["max_tokens", "tool_use", "end_turn"]);
        events.push(
            json!({"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": output}}),
        );
        events.push(json!({"type": "message_stop"}));
        events
    }

    fn responses(
        &self,
        calls: &[(String, &str, &Value)],
        (input, output): (usize, usize),
        signature: &str,
    ) -> Vec<Value> {
        let summary = json!([{"type": "summary_text", "text": self.thinking}]);
        let reasoning = json!({"type": "reasoning", "id": format!("rs_{signature}"), "summary": summary, "encrypted_content": signature});
        let message =
            json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": self.text}]});
        let mut items = vec![
            (reasoning, "reasoning_summary_text", self.thinking.clone()),
            (message, "output_text", self.text.clone()),
        ];
        items.retain(|(.., text)| !text.is_empty());
        for (id, name, args) in calls {
            let call = json!({"type": "function_call", "id": format!("fc_{id}"), "call_id": id, "name": name, "arguments": args.to_string()});
            items.push((call, "function_call_arguments", args.to_string()));
        }
        let mut events = vec![json!({"type": "response.created", "response": {"id": "scripted"}})];
        for (index, (item, kind, text)) in items.into_iter().enumerate() {
            let added = json!({"type": item["type"], "call_id": item["call_id"], "name": item["name"]});
            events.push(json!({"type": "response.output_item.added", "output_index": index, "item": added}));
            events.extend(
                deltas(&text).iter().map(
                    |more| json!({"type": format!("response.{kind}.delta"), "output_index": index, "delta": more}),
                ),
            );
            events.push(json!({"type": "response.output_item.done", "output_index": index, "item": item}));
        }
        let status = self.reason(["incomplete", "completed", "completed"]);
        let response = json!({"status": status, "usage": {"input_tokens": input, "output_tokens": output}});
        events.push(json!({"type": format!("response.{status}"), "response": response}));
        events
    }

    fn gemini(&self, calls: &[(String, &str, &Value)], (input, output): (usize, usize), signature: &str) -> Vec<Value> {
        let mut parts: Vec<_> =
            deltas(&self.thinking).iter().map(|more| json!({"text": more, "thought": true})).collect();
        parts.extend(deltas(&self.text).iter().map(|more| json!({"text": more})));
        let signed = if calls.is_empty() { parts.len().saturating_sub(1) } else { parts.len() };
        parts.extend(calls.iter().map(|(_, name, args)| json!({"functionCall": {"name": name, "args": args}})));
        if !self.thinking.is_empty() {
            parts[signed]["thoughtSignature"] = json!(signature);
        }
        let usage = json!({"promptTokenCount": input, "candidatesTokenCount": output});
        let last = json!({"candidates": [{"finishReason": self.reason(["MAX_TOKENS", "STOP", "STOP"])}], "usageMetadata": usage});
        parts
            .iter()
            .map(|part| json!({"candidates": [{"content": {"role": "model", "parts": [part]}}]}))
            .chain([last])
            .collect()
    }
}

pub(super) enum Said {
    User(String),
    Call(Option<String>),
    Result(Option<String>, String),
}

impl Said {
    pub(super) fn into_result(self) -> Option<String> {
        if let Self::Result(_, text) = self { Some(text) } else { None }
    }

    pub(super) fn into_user(self) -> Option<String> {
        if let Self::User(text) = self { Some(text) } else { None }
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// A string, or the text in a list of blocks.
fn text_of(content: &Value) -> String {
    content
        .as_str()
        .map_or_else(|| list(content).iter().filter_map(|block| block["text"].as_str()).collect(), String::from)
}

/// The four protocols name things differently enough that one reading serves them all.
pub(super) fn conversation(request: &Received) -> Vec<Said> {
    let (body, id) = (request.json(), |id: &Value| id.as_str().map(String::from));
    let mut said = Vec::new();
    for message in ["messages", "input", "contents"].into_iter().flat_map(|field| list(&body[field])) {
        let content = message.get("parts").unwrap_or(&message["content"]);
        said.extend(list(&message["tool_calls"]).iter().map(|call| Said::Call(id(&call["id"]))));
        said.extend(list(content).iter().chain([message]).filter_map(|item| {
            let (call, answer) = (&item["functionCall"], &item["functionResponse"]);
            match item["type"].as_str().or(item["role"].as_str()) {
                Some("tool") => Some(Said::Result(id(&item["tool_call_id"]), text_of(&item["content"]))),
                Some("tool_use") => Some(Said::Call(id(&item["id"]))),
                Some("tool_result") => Some(Said::Result(id(&item["tool_use_id"]), text_of(&item["content"]))),
                Some("function_call") => Some(Said::Call(id(&item["call_id"]))),
                Some("function_call_output") => Some(Said::Result(id(&item["call_id"]), text_of(&item["output"]))),
                Some("user") => Some(text_of(content)).filter(|text| !text.is_empty()).map(Said::User),
                _ if call.is_object() => Some(Said::Call(id(&call["id"]))),
                _ => answer["response"]
                    .as_object()?
                    .values()
                    .next()
                    .map(|text| Said::Result(id(&answer["id"]), text_of(text))),
            }
        }));
    }
    said
}

pub(super) fn is_well_formed(conversation: &[Said]) -> bool {
    let (mut unanswered, mut used) = (VecDeque::new(), HashSet::new());
    let in_order = conversation.iter().all(|said| match said {
        Said::User(_) => unanswered.is_empty(),
        Said::Call(id) => {
            unanswered.push_back(id);
            id.is_none() || used.insert(id)
        }
        Said::Result(id, text) => unanswered.pop_front() == Some(id) && !text.trim().is_empty(),
    });
    in_order && unanswered.is_empty()
}
