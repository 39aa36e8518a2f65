//! OpenAI Responses, used without server-side state.

use serde_json::{Map, Value, json};

use super::turns::{Exchange, Part, PartKind, ToolResult, UserPart};
use super::{Decoder, Endpoint, Protocol, count, failure, items, object, text};
use crate::{BlockKind, ByKind, Delta, Failure, FailureKind, Instructions, Request, Stop, Thinking, Usage};

const MIN_OUTPUT_TOKENS: u64 = 16;
/// The fields of an output item that must go back with it. They are its block's signature.
const REPLAYED: [&str; 4] = ["id", "phase", "summary", "encrypted_content"];

pub(super) struct Responses;

fn block(part: &UserPart) -> Value {
    match part {
        UserPart::Text(text) => json!({"type": "input_text", "text": text}),
        UserPart::Image { mime, base64 } => {
            json!({"type": "input_image", "detail": "auto", "image_url": UserPart::data_url(mime, base64)})
        }
    }
}

impl Protocol for Responses {
    fn path(&self, _: &Endpoint) -> String {
        "/responses".into()
    }

    fn headers(&self, endpoint: &Endpoint, request: &Request) -> Vec<(&'static str, String)> {
        let mut headers = endpoint.affinity_headers(request, &["session-id", "x-client-request-id"]);
        headers.extend(endpoint.bearer_header());
        headers
    }

    fn options(&self, endpoint: &Endpoint, request: &Request) -> Map<String, Value> {
        let mut body = json!({"model": endpoint.info.id.id, "stream": true, "store": false});
        if endpoint.compat.supports_max_output_tokens != Some(false) {
            body["max_output_tokens"] = json!(request.max_tokens.max(MIN_OUTPUT_TOKENS));
        }
        if endpoint.info.reasoning {
            body["include"] = json!(["reasoning.encrypted_content"]);
            body["reasoning"] = json!({"effort": endpoint.effort(request.thinking).unwrap_or("none")});
        }
        if request.thinking != Thinking::Off {
            body["reasoning"]["summary"] = json!("auto");
        }
        let mut body = object(body);
        body.extend(endpoint.cache_options(request, true).into_iter().chain(endpoint.sampling_for(request.thinking)));
        body
    }

    fn prefix(&self, endpoint: &Endpoint, Instructions { prompt, tools }: &Instructions) -> Map<String, Value> {
        let declare = |tool: &crate::Declaration| json!({"type": "function", "name": tool.name, "description": tool.description, "parameters": tool.schema(), "strict": false});
        let mut prefix = json!({});
        if !tools.is_empty() {
            prefix["tools"] = tools.iter().map(declare).collect();
        }
        let developer = endpoint.info.reasoning && endpoint.compat.supports_developer_role != Some(false);
        let system = json!({"role": if developer { "developer" } else { "system" }, "content": prompt});
        prefix["input"] = (!prompt.is_empty()).then_some(system).into_iter().collect();
        object(prefix)
    }

    fn user(&self, _: &Endpoint, parts: &[UserPart], _: bool) -> Vec<Value> {
        vec![json!({"role": "user", "content": parts.iter().map(block).collect::<Value>()})]
    }

    fn exchange(&self, _: &Endpoint, Exchange { parts, results, .. }: &Exchange) -> Vec<Value> {
        let stored = |part: &Part| object(serde_json::from_str(part.signature).unwrap_or_default());
        let replayable = |part: &Part| !part.stale && stored(part).contains_key("encrypted_content");
        // An item's id ties it to the reasoning before it, so ids go back only if all of that does.
        let with_ids =
            parts.iter().all(|part| !part.stale && (!matches!(part.kind, PartKind::Thinking) || replayable(part)));
        let item = |part: &Part| {
            let mut item = object(match &part.kind {
                PartKind::Thinking if with_ids => json!({"type": "reasoning", "summary": []}),
                PartKind::Thinking | PartKind::Redacted => return None,
                PartKind::Text => json!({"type": "message", "role": "assistant", "status": "completed",
                    "content": [{"type": "output_text", "text": part.text, "annotations": []}]}),
                PartKind::Call { id, name } => {
                    json!({"type": "function_call", "call_id": id, "name": name, "arguments": part.text, "status": "completed"})
                }
            });
            item.extend(stored(part).into_iter().filter(|(name, _)| with_ids || name != "id"));
            Some(item.into())
        };
        let answer = |result: &ToolResult| {
            let mut answer = json!({"type": "function_call_output", "call_id": result.id});
            answer["output"] = match &result.images[..] {
                [] => json!(result.text),
                images => [&UserPart::Text(&result.text)].into_iter().chain(images).map(block).collect(),
            };
            answer
        };
        parts.iter().filter_map(item).chain(results.iter().map(answer)).collect()
    }

    fn decoder(&self, _: &Endpoint) -> Box<dyn Decoder> {
        Box::<Events>::default()
    }
}

#[derive(Default)]
struct Events {
    /// An item's position here is its slot.
    items: Vec<Item>,
    stop: Option<Stop>,
}

struct Item {
    index: Option<u64>,
    kind: String,
    /// The ids that it has gone by, which some hosts change from event to event.
    ids: Vec<String>,
    streamed: String,
    replayed: Map<String, Value>,
    done: bool,
}

impl Decoder for Events {
    fn event(&mut self, event: &Value, out: &mut Vec<Delta>) -> Result<bool, Failure> {
        let (index, response) = (event["output_index"].as_u64(), &event["response"]);
        let kind = event["type"].as_str().unwrap_or_default().trim_start_matches("response.");
        let mut stream = |item_kind, more: &Value| {
            if let (Some(slot), Some(more)) = (self.find(index, item_kind, &[&event["item_id"]]), text(more)) {
                self.items[slot].streamed.push_str(more);
                out.push(Delta::Text { slot: slot as u64, text: more.into() });
            }
        };
        match kind {
            "output_text.delta" | "refusal.delta" => stream("message", &event["delta"]),
            "reasoning_summary_text.delta" | "reasoning_text.delta" => stream("reasoning", &event["delta"]),
            "reasoning_summary_part.added" if count(&event["summary_index"]) > 0 => stream("reasoning", &json!("\n\n")),
            "function_call_arguments.delta" => stream("function_call", &event["delta"]),
            "output_item.added" => drop(self.open(index, &event["item"], out)),
            "output_item.done" => self.close(index, &event["item"], out)?,
            "created" => out.extend(text(&response["id"]).map(|id| Delta::Id(id.into()))),
            "failed" => return Err(failure::in_stream(response)),
            "completed" | "incomplete" | "done" => return self.complete(response, out).map(|()| true),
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
    /// By position if the host gives one, else by id, else the newest unfinished item of the kind.
    fn find(&self, index: Option<u64>, kind: &str, ids: &[&Value]) -> Option<usize> {
        let last =
            |matches: &dyn Fn(&Item) -> bool| self.items.iter().rposition(|item| item.kind == kind && matches(item));
        let by_id = || last(&|item| ids.iter().any(|id| item.ids.iter().any(|known| *id == known)));
        let unfinished = || last(&|item| !item.done && (index.is_none() || item.index.is_none()));
        last(&|item| index.is_some() && item.index == index).or_else(by_id).or_else(unfinished)
    }

    fn open(&mut self, index: Option<u64>, item: &Value, out: &mut Vec<Delta>) -> Option<usize> {
        let (slot, block) = (self.items.len(), block_kind(item)?);
        let ids = [&item["id"], &item["call_id"]].into_iter().filter_map(text).map(String::from).collect();
        let kind = text(&item["type"])?.into();
        self.items.push(Item { index, kind, ids, streamed: String::new(), replayed: Map::new(), done: false });
        out.push(Delta::Open { slot: slot as u64, kind: block });
        Some(slot)
    }

    /// The finished item is the truth; the deltas may have been missing or partial.
    fn close(&mut self, index: Option<u64>, item: &Value, out: &mut Vec<Delta>) -> Result<(), Failure> {
        let (Some(kind), Some(block)) = (text(&item["type"]), block_kind(item)) else { return Ok(()) };
        let Some(slot) =
            self.find(index, kind, &[&item["id"], &item["call_id"]]).or_else(|| self.open(index, item, out))
        else {
            return Ok(());
        };
        let known = &mut self.items[slot];
        let pieces = items(&item["summary"]).iter().chain(items(&item["content"]));
        let pieces: Vec<_> = pieces.filter_map(|piece| text(&piece["text"]).or(text(&piece["refusal"]))).collect();
        let whole = text(&item["arguments"])
            .map_or_else(|| pieces.join(if kind == "reasoning" { "\n\n" } else { "" }), String::from);
        out.push(Delta::Open { slot: slot as u64, kind: block });
        match whole.strip_prefix(&known.streamed) {
            Some("") => {}
            Some(rest) => out.push(Delta::Text { slot: slot as u64, text: rest.into() }),
            None if kind != "function_call" || whole.is_empty() || same_json(&whole, &known.streamed) => {}
            None => return Err(Failure::new(FailureKind::Malformed, "a call's streamed and final arguments differ")),
        }
        let replayed = REPLAYED.into_iter().filter(|name| text(&item[name]).is_some() || item[name].is_array());
        known.replayed = replayed.map(|name| (name.into(), item[name].clone())).collect();
        known.done = !matches!(text(&item["status"]), Some("incomplete" | "in_progress"));
        known.streamed = whole;
        Ok(())
    }

    fn complete(&mut self, response: &Value, out: &mut Vec<Delta>) -> Result<(), Failure> {
        let nothing_streamed = self.items.is_empty();
        for (index, item) in (0..).zip(items(&response["output"])) {
            let known =
                text(&item["type"]).and_then(|kind| self.find(Some(index), kind, &[&item["id"], &item["call_id"]]));
            match known.map(|slot| &mut self.items[slot]) {
                // Azure may give this only here.
                Some(known) if known.done => {
                    if text(&item["encrypted_content"]).is_some() {
                        known.replayed.entry("encrypted_content").or_insert_with(|| item["encrypted_content"].clone());
                    }
                }
                None if !nothing_streamed => {}
                Some(_) | None => self.close(Some(index), item, out)?,
            }
        }
        let signed = (0..).zip(&self.items).filter(|(_, item)| !item.replayed.is_empty());
        out.extend(signed.map(|(slot, item)| Delta::Signature { slot, data: json!(item.replayed).to_string() }));
        let (usage, details) = (&response["usage"], &response["usage"]["input_tokens_details"]);
        let (cache_read, cache_write) = (count(&details["cached_tokens"]), count(&details["cache_write_tokens"]));
        let input = count(&usage["input_tokens"]).saturating_sub(cache_read + cache_write);
        let tokens = ByKind { input, output: count(&usage["output_tokens"]), cache_read, cache_write };
        out.push(Delta::Usage(Usage {
            tokens,
            reasoning: count(&usage["output_tokens_details"]["reasoning_tokens"]),
            ..Usage::default()
        }));
        self.stop = Some(match text(&response["incomplete_details"]["reason"]) {
            _ if failure::is_error(response) => return Err(failure::in_stream(response)),
            Some("content_filter") => Stop::Refused("content_filter".into()),
            Some(_) => Stop::Length,
            None if response["status"] == "incomplete" => Stop::Length,
            None if self.items.iter().any(|item| item.kind == "function_call" && !item.done) => {
                return Err(Failure::new(FailureKind::Malformed, "a tool call was opened and never finished"));
            }
            None => Stop::End,
        });
        Ok(())
    }
}

fn block_kind(item: &Value) -> Option<BlockKind> {
    let field = |name| text(&item[name]).unwrap_or_default().to_owned();
    match text(&item["type"])? {
        "message" => Some(BlockKind::Text),
        "reasoning" => Some(BlockKind::Thinking),
        "function_call" => Some(BlockKind::Call { id: field("call_id"), name: field("name") }),
        _ => None,
    }
}

fn same_json(a: &str, b: &str) -> bool {
    matches!([a, b].map(serde_json::from_str::<Value>), [Ok(a), Ok(b)] if a == b)
}
