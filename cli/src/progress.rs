//! A line for each event that a person watching a run wants to see.

use serde_json::{Value, json};

use crate::text;

/// Only what explains a silence: these are shown even when stderr is not a terminal.
pub(crate) fn wait(event: &Value) -> Option<String> {
    let delay = event["delayMs"].as_u64().filter(|_| event["type"] == "auto_retry_start")?;
    Some(retry(event["errorMessage"].as_str()?, delay, event["fallback"].as_u64()?))
}

pub(crate) fn retry(error: &str, delay: u64, fallback: u64) -> String {
    let when = if delay < 60_000 {
        format!("in {}", text::duration(delay))
    } else {
        format!("at {}", text::local_time(text::now() + delay))
    };
    let model = if fallback > 0 { format!(" with fallback model {fallback}") } else { String::new() };
    format!("{}; trying again{model} {when}", text::brief(error, 300))
}

pub(crate) fn label(event: &Value) -> String {
    text::safe(&oncely_engine::label(event["toolName"].as_str().unwrap_or_default(), &event["args"].to_string())).into()
}

pub(crate) fn text_of(content: &Value) -> String {
    let blocks = || {
        content
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|block| block["text"].as_str())
            .collect::<Vec<_>>()
            .join("\n")
    };
    content.as_str().map_or_else(blocks, String::from)
}

/// `with_answers` also shows the user's messages and the replies that end a run.
pub(crate) fn line(event: &Value, with_answers: bool) -> Option<String> {
    let message = &event["message"];
    match event["type"].as_str()? {
        "recovery_start" => Some("recovering after a crash".into()),
        "compaction_start" => Some("summarising the conversation to make room".into()),
        "tool_execution_start" => Some(format!("> {}", label(event))),
        "tool_execution_end" if event["isError"] == true => {
            let text = text_of(&event["result"]["content"]);
            let telling = if event["state"] == "failed" { text.lines().last() } else { text.lines().next() };
            Some(format!(
                "  {}: {}",
                event["state"].as_str()?.replace('_', " "),
                text::brief(telling.unwrap_or_default(), 200)
            ))
        }
        "tool_execution_end" if event["recovered"] == true => Some("  its result was recovered".into()),
        "message_end" if message["stopReason"] == "toolUse" || (with_answers && message["role"] == "assistant") => {
            Some(text::safe(text_of(&message["content"]).trim()).into_owned()).filter(|said| !said.is_empty())
        }
        "message_end" if with_answers && message["role"] == "user" => {
            Some(format!("user: {}", text::brief(&text_of(&message["content"]), 300)))
        }
        "agent_settled" if with_answers => Some(
            format!("[{}] {}", event["status"].as_str()?, text::safe(event["reason"].as_str().unwrap_or_default()))
                .trim_end()
                .into(),
        ),
        _ => wait(event),
    }
}

/// What to ask a person about a `held` event, and each answer with the command that gives it.
pub(crate) fn question(hold: &Value) -> (&'static str, Vec<(&'static str, Value)>) {
    let resolve = |verdict| json!({"type": "resolve", "verdict": verdict});
    let (question, mut answers) = match hold["reason"].as_str() {
        Some("approval") => (
            "Allow this call?",
            vec![("yes, run it", json!({"type": "approve"})), ("no, refuse it", json!({"type": "deny"}))],
        ),
        Some("crash_loop") => (
            "The process has died five times at this step, or its sub-agent was salvaged.",
            vec![("run it again", resolve("run_again")), ("abort", json!({"type": "abort"}))],
        ),
        Some("incomplete") => (
            "This session was salvaged, and calls that it does not show may have had effects.",
            vec![("go on", resolve("run_again"))],
        ),
        _ => (
            "Whether this call took effect cannot be proved. Find out: did it?",
            vec![
                ("yes, it happened", resolve("happened")),
                ("no, it did not", resolve("did_not_happen")),
                ("run it again", resolve("run_again")),
            ],
        ),
    };

    let key = hold["key"].as_str().unwrap_or(oncely_engine::Answer::WHOLE_SESSION);
    answers.iter_mut().for_each(|(_, command)| command["key"] = key.into());
    (question, answers)
}

/// What is left to show of a finished `block`, whose part of `streamed` is taken out. A slow or broken connection
/// misses deltas, since they are not journaled.
pub(crate) fn not_streamed(streamed: &mut String, block: &str) -> String {
    let shown = std::mem::take(streamed);
    shown.strip_prefix(block).unwrap_or_default().clone_into(streamed);
    match block.strip_prefix(&shown) {
        Some(missed) => missed.into(),
        None if streamed.is_empty() => format!("\n{block}"),
        None => String::new(),
    }
}
