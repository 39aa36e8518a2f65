//! From our events to the protocol's `session/update`.

use std::collections::HashMap;

use oncely_engine::Header;
use serde_json::{Value, json};

use crate::controller::Controller;
use crate::progress::{self, text_of};

pub(super) struct Updates {
    session: Header,
    /// Each running call's key, by the provider's id, which need not be unique in a session.
    keys: HashMap<String, Value>,
    /// The text of the reply that has come as deltas.
    streamed: String,
}

fn words(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

impl Updates {
    pub(super) fn of(controller: &Controller) -> Self {
        Self { session: controller.header(), keys: HashMap::new(), streamed: String::new() }
    }

    fn send(&self, kind: &str, mut update: Value) {
        update["sessionUpdate"] = kind.into();
        super::send(json!({"method": "session/update", "params": {"sessionId": self.session.id, "update": update}}));
    }

    pub(super) fn say(&self, text: &str) {
        if !text.is_empty() {
            self.send("agent_message_chunk", json!({"content": words(text)}));
        }
    }

    pub(super) fn commands(&self, known: Vec<Value>) {
        let own = json!({"name": "continue", "description": "Go on with an unfinished run"});
        let describe = |command: Value| json!({"name": command["name"], "description": command["description"].as_str().unwrap_or_default()});
        self.send(
            "available_commands_update",
            json!({"availableCommands": known.into_iter().chain([own]).map(describe).collect::<Value>()}),
        );
    }

    fn call(&self, event: &Value, id: &Value, status: &str) -> Value {
        let kind = match event["toolName"].as_str().unwrap_or_default() {
            "read" | "ls" => "read",
            "edit" | "write" => "edit",
            "grep" | "find" | "web_search" => "search",
            "bash" => "execute",
            "web_fetch" | "http" => "fetch",
            _ => "other",
        };
        let path = event["args"]["path"].as_str().map(|path| crate::config::locate(&self.session.cwd, path.as_ref()));
        let locations = Vec::from_iter(path.map(|path| json!({"path": path.to_string_lossy()})));
        let diff = |edit: &Value| json!({"type": "diff", "path": locations[0]["path"], "oldText": edit["oldText"], "newText": edit["newText"]});
        let edits = event["args"]["edits"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|edit| edit["newText"].is_string() && !locations.is_empty());
        json!({"toolCallId": id, "title": progress::label(event), "kind": kind, "status": status,
            "rawInput": event["args"], "content": edits.map(diff).collect::<Value>(), "locations": locations})
    }

    /// The call that a hold is about, with the question in it.
    pub(super) fn held(&self, hold: &Value, question: &str) -> Value {
        let mut call = self.call(hold, &hold["key"].as_str().unwrap_or("session").into(), "pending");
        if hold["reason"] != "approval" {
            call["title"] = format!("{question} {}", progress::label(hold)).into();
            call["content"] =
                json!([{"type": "content", "content": words(hold["known"].as_str().unwrap_or_default())}]);
        }
        self.send("tool_call", call.clone());
        call
    }

    /// An event of the past, of which the editor has not even the user's part.
    pub(super) fn replay(&mut self, event: &Value) {
        if event["type"] == "message_end" && event["message"]["role"] == "user" {
            self.send("user_message_chunk", json!({"content": words(&text_of(&event["message"]["content"]))}));
        }
        self.show(event);
    }

    pub(super) fn show(&mut self, event: &Value) {
        let (delta, provider_id) = (&event["assistantMessageEvent"], event["toolCallId"].to_string());
        let output = |result: &Value| json!([{"type": "content", "content": words(&text_of(&result["content"]))}]);
        match (event["type"].as_str().unwrap_or_default(), delta["type"].as_str(), delta["delta"].as_str()) {
            ("message_start", ..) => self.streamed.clear(),
            (_, Some("text_delta"), Some(text)) => {
                self.streamed.push_str(text);
                self.say(text);
            }
            (_, Some("text_end"), _) => {
                let missed = progress::not_streamed(&mut self.streamed, delta["content"].as_str().unwrap_or_default());
                self.say(&missed);
            }
            (_, Some("thinking_delta"), Some(text)) => {
                self.send("agent_thought_chunk", json!({"content": words(text)}))
            }
            ("auto_retry_start", ..) => self.say(&format!("\n\n{}\n\n", progress::wait(event).unwrap_or_default())),
            ("tool_execution_start", ..) if !event["key"].is_null() => {
                self.send("tool_call", self.call(event, &event["key"], "in_progress"));
                self.keys.insert(provider_id, event["key"].clone());
            }
            ("tool_execution_update", ..) if let Some(key) = self.keys.get(&provider_id) => {
                self.send("tool_call_update", json!({"toolCallId": key, "content": output(&event["partialResult"])}));
            }
            ("tool_execution_end", ..) => {
                let failed = event["isError"] == true;
                let mut update =
                    json!({"toolCallId": event["key"], "status": if failed { "failed" } else { "completed" }});
                // An edit's diff stays.
                if failed || event["toolName"] != "edit" {
                    update["content"] = output(&event["result"]);
                }
                self.keys.remove(&provider_id);
                self.send("tool_call_update", update);
            }
            _ => {}
        }
    }
}
