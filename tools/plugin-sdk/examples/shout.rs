//! A native plugin with one tool.

use oncely_plugin_sdk::{Value, export, json};

fn answer(request: Value) -> Value {
    if request["type"] == "describe" {
        let parameters = json!({"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]});
        return json!({"tools": [{"name": "shout", "description": "Puts a text in capitals.", "parameters": parameters, "readOnly": true}]});
    }
    json!({"text": request["args"]["text"].as_str().expect("a text").to_uppercase()})
}

export!(answer);
