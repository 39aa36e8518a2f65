//! Anthropic Messages.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::turns::{Exchange, Part, PartKind, ToolResult, UserPart};
use super::{Decoder, Endpoint, Protocol, count, object, text, thinking_budget};
use crate::{BlockKind, Delta, Failure, FailureKind, Instructions, Request, Stop, Thinking, Usage};

const MIN_THINKING_BUDGET: u64 = 1024;

pub(super) struct Anthropic;

fn block(part: &UserPart) -> Value {
    match part {
        UserPart::Text(text) => json!({"type": "text", "text": text}),
        UserPart::Image { mime, base64 } => {
            json!({"type": "image", "source": {"type": "base64", "media_type": mime, "data": base64}})
        }
    }
}

impl Protocol for Anthropic {
    fn path(&self, _: &Endpoint) -> String {
        "/v1/messages".into()
    }

    fn headers(&self, endpoint: &Endpoint, request: &Request) -> Vec<(&'static str, String)> {
        let mut headers = endpoint.affinity_headers(request, &["x-session-affinity"]);
        headers.push(("anthropic-version", "2023-06-01".into()));
        headers.extend(endpoint.key.clone().map(|key| ("x-api-key", key)));
        headers
    }

    fn options(&self, endpoint: &Endpoint, request: &Request) -> Map<String, Value> {
        let mut body = json!({"model": endpoint.info.id.id, "stream": true, "max_tokens": request.max_tokens});
        let budget = thinking_budget(request.thinking, request.max_tokens);
        if request.thinking != Thinking::Off && endpoint.compat.force_adaptive_thinking {
            let effort =
                endpoint.effort(request.thinking).map(|effort| if effort == "minimal" { "low" } else { effort });
            (body["thinking"], body["output_config"]) = (json!({"type": "adaptive"}), json!({"effort": effort}));
        } else if budget >= MIN_THINKING_BUDGET {
            body["thinking"] = json!({"type": "enabled", "budget_tokens": budget});
        } else if endpoint.info.reasoning {
            body["thinking"] = json!({"type": "disabled"});
        }
        object(body)
    }

    fn prefix(&self, endpoint: &Endpoint, Instructions { prompt, tools }: &Instructions) -> Map<String, Value> {
        let declare = |tool: &crate::Declaration| {
            let mut declared =
                json!({"name": tool.name, "description": tool.description, "input_schema": tool.schema()});
            // Otherwise long arguments arrive in one piece, after a silence that looks like a stall.
            if endpoint.compat.supports_eager_tool_input_streaming != Some(false) {
                declared["eager_input_streaming"] = json!(true);
            }
            declared
        };
        let mut prefix = json!({});
        if !tools.is_empty() {
            prefix["tools"] = tools.iter().map(declare).collect();
        }
        if !prompt.trim().is_empty() {
            prefix["system"] = json!([{"type": "text", "text": prompt, "cache_control": endpoint.cache_marker()}]);
        }
        prefix["messages"] = json!([]);
        object(prefix)
    }

    fn user(&self, _: &Endpoint, parts: &[UserPart], _: bool) -> Vec<Value> {
        vec![json!({"role": "user", "content": parts.iter().map(block).collect::<Value>()})]
    }

    fn exchange(&self, endpoint: &Endpoint, Exchange { parts, results, .. }: &Exchange) -> Vec<Value> {
        let said = |part: &Part| match (&part.kind, part.valid_signature()) {
            (PartKind::Text, _) => (!part.text.trim().is_empty()).then(|| json!({"type": "text", "text": part.text})),
            (PartKind::Thinking, None) if !endpoint.compat.allow_empty_signature => None,
            (PartKind::Thinking, signature) => {
                Some(json!({"type": "thinking", "thinking": part.text, "signature": signature.unwrap_or_default()}))
            }
            (PartKind::Redacted, data) => data.map(|data| json!({"type": "redacted_thinking", "data": data})),
            (PartKind::Call { id, name }, _) => {
                Some(json!({"type": "tool_use", "id": id, "name": name, "input": part.arguments()}))
            }
        };
        let answer = |result: &ToolResult| {
            let content = match &result.images[..] {
                images @ [_, ..] if !result.is_error => {
                    [&UserPart::Text(&result.text)].into_iter().chain(images).map(block).collect()
                }
                _ => json!(result.text),
            };
            let mut answer = json!({"type": "tool_result", "tool_use_id": result.id, "is_error": result.is_error});
            answer["content"] = content;
            answer
        };
        let messages: [(_, Vec<_>); 2] =
            [("assistant", parts.iter().filter_map(said).collect()), ("user", results.iter().map(answer).collect())];
        let message = |(role, content): (&str, Vec<Value>)| {
            Map::from_iter([("role".into(), json!(role)), ("content".into(), content.into())]).into()
        };
        messages.into_iter().filter(|(_, content)| !content.is_empty()).map(message).collect()
    }

    fn marks_cache(&self, _: &Endpoint) -> bool {
        true
    }

    fn decoder(&self, _: &Endpoint) -> Box<dyn Decoder> {
        Box::<Events>::default()
    }
}

#[derive(Default)]
struct Events {
    id: Option<Value>,
    usage: Usage,
    /// Arguments that came with a block's start. They count unless deltas follow.
    whole_inputs: HashMap<u64, String>,
    stop: Option<Stop>,
}

impl Decoder for Events {
    fn event(&mut self, event: &Value, out: &mut Vec<Delta>) -> Result<bool, Failure> {
        let slot = count(&event["index"]);
        match event["type"].as_str().unwrap_or_default() {
            "message_start" => {
                let id = &event["message"]["id"];
                if self.id.get_or_insert_with(|| id.clone()) != id {
                    return Err(Failure::new(FailureKind::Malformed, "a second reply began inside the first"));
                }
                out.extend(text(id).map(|id| Delta::Id(id.into())));
                self.count(&event["message"]["usage"], out);
            }
            "content_block_start" => self.start(slot, &event["content_block"], out),
            "content_block_delta" => self.extend(slot, &event["delta"], out),
            "content_block_stop" => out.extend(self.whole_inputs.remove(&slot).map(|text| Delta::Text { slot, text })),
            "message_delta" => {
                self.count(&event["usage"], out);
                self.stop = match text(&event["delta"]["stop_reason"]) {
                    None => self.stop.take(),
                    Some("max_tokens") => Some(Stop::Length),
                    Some("pause_turn") => Some(Stop::Pause),
                    Some(reason @ ("refusal" | "sensitive")) => Some(Stop::Refused(
                        text(&event["delta"]["stop_details"]["explanation"]).unwrap_or(reason).into(),
                    )),
                    Some("model_context_window_exceeded") => {
                        return Err(Failure::new(FailureKind::Overflow, "the context window is full"));
                    }
                    Some(_) => Some(Stop::End),
                };
            }
            "message_stop" => return Ok(true),
            _ => {}
        }
        Ok(false)
    }

    fn end(&mut self, _: bool, out: &mut Vec<Delta>) -> Result<(), Failure> {
        out.extend(self.stop.take().map(Delta::Stop));
        Ok(())
    }
}

impl Events {
    fn start(&mut self, slot: u64, block: &Value, out: &mut Vec<Delta>) {
        let field = |name| text(&block[name]).unwrap_or_default().to_owned();
        let kind = match block["type"].as_str().unwrap_or_default() {
            "text" => BlockKind::Text,
            "thinking" => BlockKind::Thinking,
            "redacted_thinking" => BlockKind::RedactedThinking,
            "tool_use" => BlockKind::Call { id: field("id"), name: field("name") },
            _ => return,
        };
        out.push(Delta::Open { slot, kind });
        self.extend(slot, block, out);
        if block["input"].as_object().is_some_and(|input| !input.is_empty()) {
            self.whole_inputs.insert(slot, block["input"].to_string());
        }
    }

    /// A block's start and its deltas name their pieces alike.
    fn extend(&mut self, slot: u64, piece: &Value, out: &mut Vec<Delta>) {
        if let Some(more) = ["text", "thinking", "partial_json"].into_iter().find_map(|field| text(&piece[field])) {
            self.whole_inputs.remove(&slot);
            out.push(Delta::Text { slot, text: more.into() });
        }
        out.extend(
            text(&piece["signature"]).or(text(&piece["data"])).map(|data| Delta::Signature { slot, data: data.into() }),
        );
    }

    /// Counts are totals so far, and one that is null keeps its earlier value.
    fn count(&mut self, usage: &Value, out: &mut Vec<Delta>) {
        let tokens = &mut self.usage.tokens;
        for (field, total) in [
            ("input_tokens", &mut tokens.input),
            ("output_tokens", &mut tokens.output),
            ("cache_read_input_tokens", &mut tokens.cache_read),
            ("cache_creation_input_tokens", &mut tokens.cache_write),
        ] {
            if usage[field].is_u64() {
                *total = count(&usage[field]);
            }
        }
        out.push(Delta::Usage(self.usage));
    }
}
