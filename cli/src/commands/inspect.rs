//! `oncely show` and `oncely watch`.

use std::collections::VecDeque;
use std::io::Write;
use std::sync::Arc;

use clap::Args;
use oncely_engine::{Event, Seq, State};
use serde_json::{Value, json};

use crate::config::Home;
use crate::pi::Translator;
use crate::reader::{Reader, Source};
use crate::{Error, Result, places, progress, text, tree};

const RESULT_LINES: usize = 8;
/// How many earlier lines `watch` starts with.
const RECENT_LINES: usize = 10;

/// The events that the session's records amount to, as if it ran now, each with the node that it belongs to.
pub(crate) fn replay(reader: &Reader, mut each: impl FnMut(Option<Seq>, Value) -> Result<()>) -> Result<State> {
    let (mut translator, mut state) = (Translator::default(), State::default());
    for entry in reader.entries()? {
        let (cursor, entry) = entry?;
        state.apply(&entry);
        translator
            .translate(Event::Committed(cursor, Arc::new(entry)))
            .into_iter()
            .try_for_each(|event| each(state.context.leaf, event))?;
    }
    Ok(state)
}

/// [`replay`] of the current branch alone.
pub(crate) fn replay_branch(reader: &Reader, mut each: impl FnMut(Value) -> Result<()>) -> Result<State> {
    let path = tree::current_path(reader)?;
    replay(reader, |node, event| if node.is_none_or(|node| path.contains(&node)) { each(event) } else { Ok(()) })
}

#[derive(Args)]
pub(crate) struct Show {
    /// A name, the start of an id, or a path [default: this folder's newest]
    session: Option<String>,
    /// Also the system prompt, the model's reasoning and whole results
    #[arg(long)]
    full: bool,
    /// One message per line, in the form that --mode json uses
    #[arg(long)]
    json: bool,
}

impl Show {
    pub(super) fn run(self, home: &Home) -> Result<()> {
        let (reader, mut out) = (Reader::open(&places::find(home, self.session.as_deref())?)?, text::buffered_stdout());
        let state = replay_branch(&reader, |event| {
            let shown = if self.json {
                (event["type"] == "message_end").then(|| event["message"].to_string())
            } else {
                self.render(&event)
            };
            let shown = shown.map(|shown| if self.json { shown } else { text::safe(&shown).into_owned() });
            shown.map_or(Ok(()), |shown| writeln!(out, "{shown}").map_err(Error::output))
        })?;
        if !self.json {
            writeln!(out, "\n[{}]", text::status_word(&state.status(), reader.source.is_live()))
                .map_err(Error::output)?;
        }
        out.flush().map_err(Error::output)
    }

    fn render(&self, event: &Value) -> Option<String> {
        let message = &event["message"];
        let heading = |who: &str, body: String| {
            format!("\n## {who}, {}\n{body}", text::local_time(message["timestamp"].as_u64().unwrap_or(0)))
        };
        match (event["type"].as_str()?, message["role"].as_str()) {
            ("message_end", Some("system")) => {
                self.full.then(|| heading("system", progress::text_of(&message["sections"]["preamble"])))
            }
            ("message_end", Some("user")) => Some(heading("user", progress::text_of(&message["content"]))),
            ("message_end", Some("custom")) => Some(heading("oncely", progress::text_of(&message["content"]))),
            ("message_end", Some("assistant")) => {
                let said = |block: &Value| {
                    block["text"].as_str().or(block["thinking"].as_str().filter(|_| self.full)).map(String::from)
                };
                let error = message["errorMessage"].as_str().map(|error| format!("[failed: {error}]"));
                let parts: Vec<_> = message["content"].as_array()?.iter().filter_map(said).chain(error).collect();
                (!parts.is_empty()).then(|| heading(message["model"].as_str().unwrap_or_default(), parts.join("\n")))
            }
            ("tool_execution_start", _) if self.full => {
                Some(format!("> {} {}", event["toolName"].as_str()?, event["args"]))
            }
            ("tool_execution_end", _) => {
                let result = progress::text_of(&event["result"]["content"]);
                let most = if self.full { usize::MAX } else { RESULT_LINES };
                let mut lines: Vec<_> = result
                    .lines()
                    .take(most)
                    .map(|line| format!("  {}", if self.full { line.into() } else { text::brief(line, 200) }))
                    .collect();
                lines.extend(
                    result
                        .lines()
                        .count()
                        .checked_sub(most)
                        .filter(|more| *more > 0)
                        .map(|more| format!("  [{} more]", text::count(more, "line"))),
                );
                Some(lines.join("\n"))
            }
            ("compaction_end", _) => Some(format!("\n## summary\n{}", event["result"]["summary"].as_str()?)),
            ("tool_execution_start" | "recovery_start", _) => progress::line(event, false),
            _ => None,
        }
    }
}

#[derive(Args)]
pub(crate) struct Watch {
    /// A name, the start of an id, or a path [default: this folder's newest]
    session: Option<String>,
    /// The events of --mode json, from now on
    #[arg(long)]
    json: bool,
}

fn identity(event: &Value) -> Value {
    json!([event["key"], event["message"]["timestamp"], event["head"], event["delayMs"]])
}

impl Watch {
    pub(super) fn run(self, home: &Home) -> Result<()> {
        let place = places::find(home, self.session.as_deref())?;
        let reader = Reader::open(&place)?;
        // Subscribed first, on a connection of its own, so that nothing falls between the past and the live part.
        let live = Some(Source::open(&place.path)?).filter(Source::is_live);
        if let Some(Source::Owner(owner)) = &live {
            owner.ask(json!({"type": "subscribe", "sessionId": reader.id}))?;
        }
        let mut recent = VecDeque::new();
        let state = replay(&reader, |_, event| {
            recent.extend(progress::line(&event, true).filter(|_| !self.json).map(|line| (identity(&event), line)));
            recent.drain(..recent.len().saturating_sub(RECENT_LINES));
            Ok(())
        })?;
        recent.iter().try_for_each(|(_, line)| text::print(format_args!("{line}\n")))?;
        let Some(Source::Owner(owner)) = live else {
            text::say(format_args!(
                "no process is running this session; its status is: {}",
                text::status_word(&state.status(), false)
            ));
            return Ok(());
        };
        owner.set_patience(None);
        while let Ok(Some(event)) = owner.next() {
            let line = if self.json { Some(event.to_string()) } else { progress::line(&event, true) };
            // What happened between the subscription and the reading comes both ways.
            let line = line.filter(|line| !recent.contains(&(identity(&event), line.clone())));
            line.map_or(Ok(()), |line| text::print(format_args!("{line}\n")))?;
        }
        text::say("the session's process has ended");
        Ok(())
    }
}
