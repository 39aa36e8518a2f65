//! The OTLP export, as a collector receives it.

use std::path::Path;

use oncely_engine::testing::{Response, ScriptedModel};
use serde_json::json;

use crate::stage::{Ended, Stage};

/// It panics unless each kind of span is sent, with none of the conversation in it.
pub fn exercise(program: &Path) {
    let stage = Stage::new(program, |request| match request.results().len() {
        0 => Response::call("bash", json!({"command": "echo private"})),
        _ => Response::say("private"),
    });
    let collector = ScriptedModel::start(|_| Response::raw(""));
    let mut command = stage.command(&["-p", "private"]);
    let ended =
        Ended::of(command.env("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url().trim_end_matches("/v1")).spawn().unwrap());
    assert!(
        ended.code == Some(0) && collector.requests().iter().all(|request| request.path == "/v1/traces"),
        "{ended:?}"
    );
    let sent: String =
        collector.requests().iter().map(|request| String::from_utf8_lossy(&request.body).into_owned()).collect();
    // In protobuf, a span's name is field 5.
    let has_span = |name: &str| sent.contains(&format!("*{}{name}", char::from(name.len() as u8)));
    assert!(
        ["session", "run", "model call", "tool", "commit"].into_iter().all(has_span) && !sent.contains("private"),
        "{sent:?}"
    );
}
