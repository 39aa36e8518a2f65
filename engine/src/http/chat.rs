//! OpenAI Chat Completions, and the many hosts that imitate it.

use serde_json::{Map, Value, json};

use super::turns::{Exchange, PartKind, UserPart};
use super::{Decoder, Endpoint, Protocol, ThinkingFormat, count, items, object, text, thinking_budget};
use crate::{BlockKind, ByKind, Delta, Failure, FailureKind, Instructions, Request, Stop, Thinking, Usage};

/// Hosts use one or more of these for the same text. The one that came is kept as the block's signature.
const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "reasoning", "reasoning_text"];

const THINKING_SLOT: u64 = 0;
const DETAILS_SLOT: u64 = 1;
const TEXT_SLOT: u64 = 2;
const FIRST_CALL_SLOT: u64 = 3;

pub(super) struct Chat;

impl Chat {
    /// Plain text where that will do, since some hosts take nothing else. A cache marker needs a block.
    fn content(&self, endpoint: &Endpoint, parts: &[UserPart]) -> Value {
        let block = |part: &UserPart| match part {
            UserPart::Text(text) => json!({"type": "text", "text": text}),
            UserPart::Image { mime, base64 } => {
                json!({"type": "image_url", "image_url": {"url": UserPart::data_url(mime, base64)}})
            }
        };
        match parts {
            [UserPart::Text(text)] if !self.marks_cache(endpoint) => json!(text),
            _ => parts.iter().map(block).collect(),
        }
    }
}

impl Protocol for Chat {
    fn path(&self, _: &Endpoint) -> String {
        "/chat/completions".into()
    }

    fn headers(&self, endpoint: &Endpoint, request: &Request) -> Vec<(&'static str, String)> {
        let mut headers =
            endpoint.affinity_headers(request, &["session_id", "x-client-request-id", "x-session-affinity"]);
        headers.extend(endpoint.bearer_header());
        headers
    }

    fn options(&self, endpoint: &Endpoint, request: &Request) -> Map<String, Value> {
        let compat = &endpoint.compat;
        let cap = compat.max_tokens_field.as_deref().unwrap_or("max_completion_tokens");
        let mut body = object(json!({"model": endpoint.info.id.id, "stream": true, cap: request.max_tokens}));
        let optional = [
            ("stream_options", compat.supports_usage_in_streaming != Some(false), json!({"include_usage": true})),
            ("store", compat.supports_store != Some(false), json!(false)),
            ("tool_stream", compat.zai_tool_stream, json!(true)),
            ("priority", compat.vllm_priority.is_some(), json!(compat.vllm_priority)),
            ("provider", !compat.open_router_routing.is_empty(), json!(compat.open_router_routing)),
            (
                "providerOptions",
                !compat.vercel_gateway_routing.is_empty(),
                json!({"gateway": compat.vercel_gateway_routing}),
            ),
        ];
        body.extend(optional.into_iter().filter(|(_, wanted, _)| *wanted).map(|(name, _, value)| (name.into(), value)));
        body.extend(endpoint.cache_options(request, false));
        if endpoint.info.reasoning {
            body.extend(thinking_options(endpoint, request));
        }
        body.extend(endpoint.sampling_for(request.thinking));
        body
    }

    fn prefix(&self, endpoint: &Endpoint, Instructions { prompt, tools }: &Instructions) -> Map<String, Value> {
        let mut prefix = Map::new();
        if !tools.is_empty() || endpoint.compat.requires_tools_with_tool_history {
            let declare = |tool: &crate::Declaration| json!({"type": "function", "function": {"name": tool.name, "description": tool.description, "parameters": tool.schema()}});
            prefix.insert("tools".into(), tools.iter().map(declare).collect());
        }
        let developer = endpoint.info.reasoning && endpoint.compat.supports_developer_role == Some(true);
        let mut content = self.content(endpoint, &[UserPart::Text(prompt)]);
        if let Some(block) = content.get_mut(0) {
            block["cache_control"] = endpoint.cache_marker();
        }
        let system = json!({"role": if developer { "developer" } else { "system" }, "content": content});
        prefix.insert("messages".into(), (!prompt.is_empty()).then_some(system).into_iter().collect());
        prefix
    }

    fn user(&self, endpoint: &Endpoint, parts: &[UserPart], after_results: bool) -> Vec<Value> {
        let bridge = after_results && endpoint.compat.requires_assistant_after_tool_result;
        let bridge = bridge.then(|| json!({"role": "assistant", "content": "I have the results."}));
        bridge.into_iter().chain([json!({"role": "user", "content": self.content(endpoint, parts)})]).collect()
    }

    fn exchange(&self, endpoint: &Endpoint, Exchange { parts, results, .. }: &Exchange) -> Vec<Value> {
        let compat = &endpoint.compat;
        let (mut assistant, mut said, mut calls) = (json!({"role": "assistant"}), String::new(), Vec::new());
        if compat.requires_reasoning_content_on_assistant_messages && endpoint.info.reasoning {
            assistant["reasoning_content"] = json!("");
        }
        for part in parts {
            match &part.kind {
                PartKind::Text => said.push_str(part.text),
                PartKind::Thinking if compat.requires_thinking_as_text => {
                    said.push_str(&format!("<thinking>\n{}\n</thinking>\n", part.text))
                }
                PartKind::Thinking if REASONING_FIELDS.contains(&part.signature) => {
                    assistant[part.signature] = json!(part.text)
                }
                PartKind::Redacted => {
                    if let Some(details) = part.valid_signature().and_then(|details| serde_json::from_str(details).ok())
                    {
                        assistant["reasoning_details"] = details;
                    }
                }
                PartKind::Thinking => {}
                PartKind::Call { id, name } => {
                    let mut call =
                        json!({"id": id, "type": "function", "function": {"name": name, "arguments": part.text}});
                    if let Ok(extra) = serde_json::from_str(part.signature) {
                        call["extra_content"] = extra;
                    }
                    calls.push(call);
                }
            }
        }
        if said.is_empty() && calls.is_empty() {
            return Vec::new();
        }
        assistant["content"] =
            json!(Some(said).filter(|said| !said.is_empty() || compat.requires_non_null_assistant_content));
        if !calls.is_empty() {
            assistant["tool_calls"] = Value::Array(calls);
        }
        let mut messages = vec![assistant];
        for result in results {
            let mut message = json!({"role": "tool", "tool_call_id": result.id});
            if compat.requires_tool_result_name {
                message["name"] = json!(result.name);
            }
            message["content"] = self.content(endpoint, &[UserPart::Text(&result.text)]);
            messages.push(message);
        }
        // A tool message cannot hold an image.
        let images: Vec<_> = results.iter().flat_map(|result| result.images.iter().cloned()).collect();
        if !images.is_empty() {
            messages.extend(self.user(
                endpoint,
                &[&[UserPart::Text("The images from those results:")], &images[..]].concat(),
                true,
            ));
        }
        messages
    }

    fn marks_cache(&self, endpoint: &Endpoint) -> bool {
        endpoint.compat.cache_control_format.as_deref() == Some("anthropic")
    }

    fn decoder(&self, endpoint: &Endpoint) -> Box<dyn Decoder> {
        Box::new(Chunks {
            finish_is_optional: endpoint.compat.supports_finish_reason == Some(false),
            ..Chunks::default()
        })
    }
}

fn thinking_options(endpoint: &Endpoint, request: &Request) -> Map<String, Value> {
    use ThinkingFormat::*;
    let (compat, effort) = (&endpoint.compat, endpoint.effort(request.thinking));
    let (on, budget) = (request.thinking != Thinking::Off, thinking_budget(request.thinking, request.max_tokens));
    let fill_in = |template: &Map<String, Value>| -> Map<String, Value> {
        let fill = |(name, value): (&String, &Value)| match value["$var"].as_str() {
            None => Some((name.clone(), value.clone())),
            Some(_) if !on && value["omitWhenOff"] == true => None,
            Some("thinking.enabled") => Some((name.clone(), json!(on))),
            Some("thinking.budget") => on.then(|| (name.clone(), json!(budget))),
            Some(_) => effort.map(|effort| (name.clone(), json!(effort))),
        };
        template.iter().filter_map(fill).collect()
    };
    let (mut options, takes_effort) = match compat.thinking_format {
        Openai => (json!({}), true),
        Openrouter => (json!({"reasoning": {"effort": effort.unwrap_or("none")}}), false),
        Deepseek => (json!({"thinking": {"type": if on { "enabled" } else { "disabled" }}}), on),
        Zai if on => (json!({"thinking": {"type": "enabled", "clear_thinking": false}}), true),
        Zai => (json!({"thinking": {"type": "disabled"}}), false),
        Together => (json!({"reasoning": {"enabled": on}}), on),
        Qwen => (json!({"enable_thinking": on}), on),
        Baseten => (json!({"chat_template_args": fill_in(&compat.chat_template_args)}), true),
        ChatTemplate => (json!({"chat_template_kwargs": fill_in(&compat.chat_template_kwargs)}), false),
        QwenChatTemplate => {
            (json!({"chat_template_kwargs": {"enable_thinking": on, "preserve_thinking": true}}), false)
        }
        StringThinking => (json!({"thinking": effort.unwrap_or("none")}), false),
    };
    if let Some(effort) = effort.filter(|_| takes_effort && compat.supports_reasoning_effort != Some(false)) {
        options["reasoning_effort"] = json!(effort);
    }
    let alias = compat.supports_thinking_token_budget.then_some("thinking_token_budget");
    if let Some(field) = compat.thinking_token_budget_field.as_deref().or(alias).filter(|_| on) {
        options[field] = json!(budget);
    }
    object(options)
}

#[derive(Default)]
struct Chunks {
    finish_is_optional: bool,
    named: bool,
    thinking: bool,
    talking: bool,
    /// Each call's `index` and id, as far as the host gave them.
    calls: Vec<(Option<u64>, String)>,
    details: Vec<Value>,
    stop: Option<Stop>,
}

impl Decoder for Chunks {
    fn event(&mut self, chunk: &Value, out: &mut Vec<Delta>) -> Result<bool, Failure> {
        if let Some(id) = text(&chunk["id"]).filter(|_| !std::mem::replace(&mut self.named, true)) {
            out.push(Delta::Id(id.into()));
        }
        let choice = &chunk["choices"][0];
        let delta = &choice["delta"];
        let usage =
            [&chunk["usage"], &choice["usage"], &chunk["x_groq"]["usage"]].into_iter().find(|usage| usage.is_object());
        out.extend(usage.map(|usage| Delta::Usage(read_usage(usage))));
        if let Some((field, thought)) =
            REASONING_FIELDS.into_iter().find_map(|field| Some((field, text(&delta[field])?)))
        {
            self.think(field, thought, out);
        }
        items(&delta["reasoning_details"]).iter().for_each(|detail| self.add_detail(detail));
        // Mistral sends a list of blocks.
        for block in items(&delta["content"]) {
            items(&block["thinking"])
                .iter()
                .filter_map(|part| text(&part["text"]))
                .for_each(|thought| self.think("", thought, out));
            self.say(&block["text"], out);
        }
        self.say(&delta["content"], out);
        self.say(&delta["refusal"], out);
        items(&delta["tool_calls"]).iter().for_each(|fragment| self.call(fragment, out));
        if super::failure::is_error(choice) {
            return Err(super::failure::in_stream(choice));
        }
        match text(&choice["finish_reason"]) {
            None => {}
            Some("length" | "max_tokens" | "model_length") => self.stop = Some(Stop::Length),
            Some(reason @ ("content_filter" | "sensitive")) => self.stop = Some(Stop::Refused(reason.into())),
            Some("model_context_window_exceeded") => {
                return Err(Failure::new(FailureKind::Overflow, "the context window is full"));
            }
            Some(reason @ ("error" | "network_error" | "abort" | "insufficient_system_resource")) => {
                return Err(Failure::new(FailureKind::Transient, format!("the reply ended with `{reason}`")));
            }
            Some(_) => drop(self.stop.get_or_insert(Stop::End)),
        }
        Ok(false)
    }

    fn end(&mut self, done: bool, out: &mut Vec<Delta>) -> Result<(), Failure> {
        if !self.details.is_empty() {
            let data = json!(self.details).to_string();
            out.push(Delta::Open { slot: DETAILS_SLOT, kind: BlockKind::RedactedThinking });
            out.push(Delta::Signature { slot: DETAILS_SLOT, data });
        }
        match self.stop.take() {
            Some(stop) => out.push(Delta::Stop(stop)),
            None if done && self.finish_is_optional => out.push(Delta::Stop(Stop::End)),
            None if done => {
                let message = "the stream had no finish reason; if this host never sends one, set compat.supportsFinishReason to false";
                return Err(Failure::new(FailureKind::Malformed, message));
            }
            None => {}
        }
        Ok(())
    }
}

impl Chunks {
    fn think(&mut self, field: &str, thought: &str, out: &mut Vec<Delta>) {
        if !std::mem::replace(&mut self.thinking, true) {
            out.push(Delta::Open { slot: THINKING_SLOT, kind: BlockKind::Thinking });
            out.push(Delta::Signature { slot: THINKING_SLOT, data: field.into() });
        }
        out.push(Delta::Text { slot: THINKING_SLOT, text: thought.into() });
    }

    fn say(&mut self, said: &Value, out: &mut Vec<Delta>) {
        let Some(said) = text(said) else { return };
        if !std::mem::replace(&mut self.talking, true) {
            out.push(Delta::Open { slot: TEXT_SLOT, kind: BlockKind::Text });
        }
        out.push(Delta::Text { slot: TEXT_SLOT, text: said.into() });
    }

    /// OpenRouter streams a signed block of reasoning in pieces, which must go back as one.
    fn add_detail(&mut self, detail: &Value) {
        let Some(fields) = detail.as_object() else { return };
        let continues = |last: &&mut Value| {
            last["type"] == detail["type"] && last["index"] == detail["index"] && detail["data"].is_null()
        };
        let Some(last) = self.details.last_mut().filter(continues) else { return self.details.push(detail.clone()) };
        for (name, value) in fields {
            match (&mut last[name], text(value)) {
                (Value::String(so_far), Some(more)) if name == "text" || name == "summary" => so_far.push_str(more),
                (slot, Some(_)) => *slot = value.clone(),
                (_, None) => {}
            }
        }
    }

    fn call(&mut self, fragment: &Value, out: &mut Vec<Delta>) {
        let (index, id) = (fragment["index"].as_u64(), text(&fragment["id"]));
        let (function, name) = (&fragment["function"], text(&fragment["function"]["name"]));
        let position = match (index, id) {
            (Some(_), _) => self.calls.iter().rposition(|(known, _)| *known == index),
            (None, Some(id)) => self.calls.iter().rposition(|(_, known)| known == id),
            (None, None) if name.is_some() => None,
            (None, None) => self.calls.len().checked_sub(1),
        };
        let position = position.unwrap_or_else(|| {
            self.calls.push((index, id.unwrap_or_default().into()));
            self.calls.len() - 1
        });
        let slot = FIRST_CALL_SLOT + position as u64;
        out.push(Delta::Open {
            slot,
            kind: BlockKind::Call { id: id.unwrap_or_default().into(), name: name.unwrap_or_default().into() },
        });
        match &function["arguments"] {
            Value::String(more) if !more.is_empty() => out.push(Delta::Text { slot, text: more.clone() }),
            whole @ Value::Object(_) => out.push(Delta::Text { slot, text: whole.to_string() }),
            _ => {}
        }
        // Where Gemini's compatible endpoint puts its signature.
        if fragment["extra_content"].is_object() {
            out.push(Delta::Signature { slot, data: fragment["extra_content"].to_string() });
        }
    }
}

fn read_usage(usage: &Value) -> Usage {
    let details = &usage["prompt_tokens_details"];
    let cached = [&details["cached_tokens"], &usage["prompt_cache_hit_tokens"], &usage["cached_tokens"]];
    let (cache_read, cache_write) =
        (cached.map(count).into_iter().max().unwrap_or(0), count(&details["cache_write_tokens"]));
    let input = count(&usage["prompt_tokens"]).saturating_sub(cache_read + cache_write);
    let (completion, reasoning) =
        (count(&usage["completion_tokens"]), count(&usage["completion_tokens_details"]["reasoning_tokens"]));
    // xAI counts reasoning apart from the completion, which shows in the total.
    let is_apart = count(&usage["prompt_tokens"]) + completion + reasoning == count(&usage["total_tokens"]);
    let tokens = ByKind { input, output: completion + if is_apart { reasoning } else { 0 }, cache_read, cache_write };
    Usage { tokens, reasoning, ..Usage::default() }
}
