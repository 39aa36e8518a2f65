//! Google Gemini's `streamGenerateContent`.

use serde_json::{Map, Value, json};

use super::turns::{Exchange, Part, PartKind, ToolResult, UserPart};
use super::{Decoder, Endpoint, Protocol, count, items, object, text, thinking_budget};
use crate::{BlockKind, ByKind, Delta, Failure, FailureKind, Instructions, Request, Stop, Thinking, Usage};

/// Google's documented stand-in for the signature of a call that the model did not make itself.
const STAND_IN_SIGNATURE: &str = "skip_thought_signature_validator";

pub(super) struct Gemini;

fn block(part: &UserPart) -> Value {
    match part {
        UserPart::Text(text) => json!({"text": text}),
        UserPart::Image { mime, base64 } => json!({"inlineData": {"mimeType": mime, "data": base64}}),
    }
}

/// Models before Gemini 3 take a budget rather than a level, and neither need call ids nor check signatures.
fn is_old(endpoint: &Endpoint) -> bool {
    ["gemini-1", "gemini-2"].iter().any(|old| endpoint.info.id.id.contains(old))
}

impl Protocol for Gemini {
    fn path(&self, endpoint: &Endpoint) -> String {
        format!("/models/{}:streamGenerateContent?alt=sse", endpoint.info.id.id.trim_start_matches("models/"))
    }

    fn headers(&self, endpoint: &Endpoint, _: &Request) -> Vec<(&'static str, String)> {
        endpoint.key.iter().map(|key| ("x-goog-api-key", key.clone())).collect()
    }

    fn options(&self, endpoint: &Endpoint, request: &Request) -> Map<String, Value> {
        let mut config = json!({"maxOutputTokens": request.max_tokens});
        if endpoint.info.reasoning {
            let by_budget = endpoint.compat.thinking_config.as_deref().map_or(is_old(endpoint), |how| how == "budget");
            config["thinkingConfig"] = if by_budget {
                json!({"thinkingBudget": thinking_budget(request.thinking, request.max_tokens)})
            } else {
                json!({"thinkingLevel": endpoint.effort(request.thinking).unwrap_or("minimal").to_uppercase()})
            };
            config["thinkingConfig"]["includeThoughts"] = json!(request.thinking != Thinking::Off);
        }
        object(json!({"generationConfig": config}))
    }

    fn prefix(&self, _: &Endpoint, Instructions { prompt, tools }: &Instructions) -> Map<String, Value> {
        let declare = |tool: &crate::Declaration| json!({"name": tool.name, "description": tool.description, "parametersJsonSchema": tool.schema()});
        let mut prefix = json!({});
        if !tools.is_empty() {
            prefix["tools"] = json!([{"functionDeclarations": tools.iter().map(declare).collect::<Value>()}]);
        }
        if !prompt.is_empty() {
            prefix["systemInstruction"] = json!({"parts": [{"text": prompt}]});
        }
        prefix["contents"] = json!([]);
        object(prefix)
    }

    fn user(&self, _: &Endpoint, parts: &[UserPart], _: bool) -> Vec<Value> {
        vec![json!({"role": "user", "parts": parts.iter().map(block).collect::<Value>()})]
    }

    fn exchange(&self, endpoint: &Endpoint, Exchange { own, parts, results }: &Exchange) -> Vec<Value> {
        let needs_ids = endpoint.compat.requires_tool_call_id.unwrap_or(!is_old(endpoint));
        let with_id = |mut fields: Value, result: &ToolResult| {
            if needs_ids || (*own && result.echoed) {
                fields["id"] = json!(result.id);
            }
            fields
        };
        let mut calls = results.iter().enumerate();
        let said = |part: &Part| {
            let (mut encoded, stand_in) = match &part.kind {
                PartKind::Text => (json!({"text": part.text}), false),
                PartKind::Thinking if part.valid_signature().is_some() => {
                    (json!({"text": part.text, "thought": true}), false)
                }
                PartKind::Thinking | PartKind::Redacted => return None,
                PartKind::Call { name, .. } => {
                    let (position, result) = calls.next()?;
                    let call = with_id(json!({"name": name, "args": part.arguments()}), result);
                    (json!({"functionCall": call}), position == 0 && !is_old(endpoint))
                }
            };
            if let Some(signature) = part.valid_signature().or(stand_in.then_some(STAND_IN_SIGNATURE)) {
                encoded["thoughtSignature"] = json!(signature);
            }
            Some(encoded)
        };
        let answer = |result: &ToolResult| {
            let response = json!({if result.is_error { "error" } else { "output" }: result.text});
            json!({"functionResponse": with_id(json!({"name": result.name, "response": response}), result)})
        };
        let turns: [(_, Vec<_>); 3] = [
            ("model", parts.iter().filter_map(said).collect()),
            ("user", results.iter().map(answer).collect()),
            ("user", results.iter().flat_map(|result| &result.images).map(block).collect()),
        ];
        turns
            .into_iter()
            .filter(|(_, parts)| !parts.is_empty())
            .map(|(role, parts)| json!({"role": role, "parts": parts}))
            .collect()
    }

    fn decoder(&self, _: &Endpoint) -> Box<dyn Decoder> {
        Box::<Chunks>::default()
    }
}

#[derive(Default)]
struct Chunks {
    slot: u64,
    /// The kind of the newest block, while more text may join it. A signature closes a block.
    open: Option<BlockKind>,
    stop: Option<Stop>,
}

impl Decoder for Chunks {
    fn event(&mut self, chunk: &Value, out: &mut Vec<Delta>) -> Result<bool, Failure> {
        out.extend(text(&chunk["responseId"]).map(|id| Delta::Id(id.into())));
        let (candidate, usage) = (&chunk["candidates"][0], &chunk["usageMetadata"]);
        if usage["promptTokenCount"].is_u64() {
            let (cache_read, reasoning) =
                (count(&usage["cachedContentTokenCount"]), count(&usage["thoughtsTokenCount"]));
            let (input, output) = (
                count(&usage["promptTokenCount"]).saturating_sub(cache_read),
                count(&usage["candidatesTokenCount"]) + reasoning,
            );
            out.push(Delta::Usage(Usage {
                tokens: ByKind { input, output, cache_read, cache_write: 0 },
                reasoning,
                ..Usage::default()
            }));
        }
        items(&candidate["content"]["parts"]).iter().for_each(|part| self.part(part, out));
        let blocked = text(&chunk["promptFeedback"]["blockReason"]).filter(|reason| !reason.ends_with("UNSPECIFIED"));
        self.stop = match (blocked, text(&candidate["finishReason"])) {
            (Some(reason), _) => Some(Stop::Refused(format!("the prompt was blocked: {reason}"))),
            (None, None | Some("FINISH_REASON_UNSPECIFIED")) => self.stop.take(),
            (None, Some("STOP" | "FUNCTION_CALL")) => Some(Stop::End),
            (None, Some("MAX_TOKENS" | "CONTINUATION")) => Some(Stop::Length),
            (None, Some(reason @ "MISSING_THOUGHT_SIGNATURE")) => {
                return Err(Failure::new(FailureKind::StaleThinking, reason));
            }
            (None, Some(reason))
                if reason.starts_with("MALFORMED") || reason.contains("TOOL_CALL") || reason == "OTHER" =>
            {
                return Err(Failure::new(FailureKind::Malformed, format!("the reply ended with {reason}")));
            }
            (None, Some(reason)) => Some(Stop::Refused(reason.into())),
        };
        Ok(false)
    }

    fn end(&mut self, _: bool, out: &mut Vec<Delta>) -> Result<(), Failure> {
        out.extend(self.stop.take().map(Delta::Stop));
        Ok(())
    }
}

impl Chunks {
    fn part(&mut self, part: &Value, out: &mut Vec<Delta>) {
        let (call, signature) = (&part["functionCall"], text(&part["thoughtSignature"]));
        let field = |name| text(&call[name]).unwrap_or_default().to_owned();
        let (kind, more) = match text(&part["text"]) {
            _ if call.is_object() => {
                self.open = None;
                (
                    BlockKind::Call { id: field("id"), name: field("name") },
                    call["args"].is_object().then(|| call["args"].to_string()),
                )
            }
            None if signature.is_none() => return,
            said => {
                (if part["thought"] == true { BlockKind::Thinking } else { BlockKind::Text }, said.map(String::from))
            }
        };
        if self.open.as_ref() != Some(&kind) {
            self.slot += 1;
            out.push(Delta::Open { slot: self.slot, kind: kind.clone() });
        }
        out.extend(more.map(|text| Delta::Text { slot: self.slot, text }));
        out.extend(signature.map(|data| Delta::Signature { slot: self.slot, data: data.into() }));
        self.open = signature.is_none().then_some(kind);
    }
}
