//! From events to lines. Nothing here grows with the session.

use std::sync::Arc;

use serde_json::{Value, json};

use super::markdown::{self, Markdown};
use super::screen::{self, Screen, fit};
use super::string;
use crate::progress::{self, text_of};

const OUTPUT_ROWS: usize = 5;
const DIFF_ROWS: usize = 40;
const MESSAGE_ROWS: usize = 8;
/// A line that runs longer is printed in pieces, so that a token costs the same wherever it falls.
const MAX_PENDING_BYTES: usize = 800;

pub(super) struct View {
    screen: Arc<Screen>,
    hide_thinking: bool,
    markdown: Markdown,
    /// The unfinished line of the reply, and whether it is thinking.
    pending: (String, bool),
    /// The text of the reply that has come as deltas.
    streamed: String,
    /// Each running call's id, label and latest output.
    calls: Vec<(Value, String, String)>,
    queued: Vec<String>,
    activity: Option<&'static str>,
    in_run: bool,
    /// Whether the next message of the user's comes from the queue, and so has been on the screen.
    delivering: bool,
    /// Whether an empty line is due before the next thing.
    gap: bool,
}

fn tail(text: &str, rows: usize) -> impl Iterator<Item = String> {
    let last: Vec<_> = text.trim_end().lines().rev().take(rows).collect();
    // A progress bar redraws its line after a carriage return.
    last.into_iter().rev().map(|line| fit(&format!("  {}", line.rsplit('\r').next().unwrap_or_default())))
}

impl View {
    pub(super) fn new(screen: Arc<Screen>, hide_thinking: bool) -> Self {
        let (markdown, pending, calls, queued) = Default::default();
        Self {
            screen,
            hide_thinking,
            markdown,
            pending,
            streamed: String::new(),
            calls,
            queued,
            activity: None,
            in_run: false,
            delivering: false,
            gap: true,
        }
    }

    /// Prints messages of the past as their events would have.
    pub(super) fn replay(mut self, messages: &[Value]) {
        for message in messages {
            for block in message["content"].as_array().into_iter().flatten().filter(|_| message["role"] == "assistant")
            {
                self.write(string(&block["text"]), false);
                self.finish_text();
                let call = json!({"toolName": block["name"], "args": block["arguments"]});
                self.calls.extend(
                    (block["type"] == "toolCall").then(|| (block["id"].clone(), progress::label(&call), String::new())),
                );
            }
            match string(&message["role"]) {
                "toolResult" => self.end_call(message, message),
                "compactionSummary" => self.screen.note("(a summary of the earlier conversation)"),
                _ => self.message(message),
            }
        }
    }

    pub(super) fn show(&mut self, event: &Value) {
        let (delta, screen) = (&event["assistantMessageEvent"], self.screen.clone());
        match string(&event["type"]) {
            "agent_start" => (self.in_run, self.activity, self.gap) = (true, Some("working"), true),
            "message_update" => match string(&delta["type"]) {
                "text_delta" => {
                    self.streamed.push_str(string(&delta["delta"]));
                    self.write(string(&delta["delta"]), false)
                }
                "text_end" => {
                    let missed = progress::not_streamed(&mut self.streamed, string(&delta["content"]));
                    self.write(&missed, false);
                    self.finish_text();
                }
                "thinking_delta" if !self.hide_thinking => self.write(string(&delta["delta"]), true),
                "toolcall_delta" | "thinking_delta" => return,
                _ => self.finish_text(),
            },
            "message_start" => {
                self.streamed.clear();
                self.finish_text();
            }
            "message_end" => self.message(&event["message"]),
            "tool_execution_start" => {
                self.calls.retain(|(id, ..)| *id != event["toolCallId"]);
                self.calls.push((event["toolCallId"].clone(), progress::label(event), String::new()))
            }
            "tool_execution_update" => {
                let call = self.calls.iter_mut().find(|(id, ..)| *id == event["toolCallId"]);
                call.into_iter().for_each(|(.., output)| *output = text_of(&event["partialResult"]["content"]));
            }
            "tool_execution_end" => self.end_call(event, &event["result"]),
            "queue_update" => {
                let of = |list: &str, kind: &'static str| {
                    event[list].as_array().into_iter().flatten().map(move |text| format!("{kind}: {}", string(text)))
                };
                let queued: Vec<_> = of("steering", "steering").chain(of("followUp", "afterwards")).collect();
                self.delivering = queued.len() < self.queued.len();
                self.queued = queued;
            }
            "compaction_start" => self.activity = Some("summarising"),
            "compaction_end" => {
                self.activity = self.in_run.then_some("working");
                event["result"]["tokensBefore"]
                    .as_u64()
                    .inspect(|tokens| screen.note(format_args!("Summarised a conversation of {tokens} tokens.")));
            }
            "auto_retry_start" => screen.paragraph(screen.theme.warning, progress::wait(event).unwrap_or_default()),
            "recovery_start" => {
                self.finish_text();
                screen.paragraph(screen.theme.warning, "The last process died during this run. Recovering.")
            }
            "agent_settled" => {
                (self.in_run, self.activity, self.delivering) = (false, None, false);
                self.calls.clear();
                match string(&event["status"]) {
                    "failed" => screen.error(format_args!("{}. /continue tries again.", string(&event["reason"]))),
                    "limit" => screen.error(format_args!("The run reached {}.", string(&event["reason"]))),
                    "cancelled" => screen.note("Aborted."),
                    _ => {}
                }
            }
            _ => return,
        }
        self.draw();
    }

    fn print(&mut self, rows: impl IntoIterator<Item = String>) {
        self.screen.print(std::mem::take(&mut self.gap).then(String::new).into_iter().chain(rows));
    }

    fn message(&mut self, message: &Value) {
        self.finish_text();
        let (text, screen) = (text_of(&message["content"]), self.screen.clone());
        let style = match string(&message["role"]) {
            "user" if std::mem::take(&mut self.delivering) => return screen.note(fit(&format!("delivered: {text}"))),
            "user" if !screen.take_echo() => screen.theme.heading,
            "custom" => screen.theme.dim,
            _ => return,
        };
        let (mark, more) =
            (if message["role"] == "user" { "> " } else { "" }, text.lines().count().saturating_sub(MESSAGE_ROWS));
        let start = text.lines().take(MESSAGE_ROWS).collect::<Vec<_>>().join("\n");
        self.gap = true;
        self.print([]);
        screen.paragraph(
            style,
            format_args!("{mark}{start}{}", if more > 0 { format!("\n… {more} more lines") } else { String::new() }),
        );
        self.gap = true;
    }

    fn rows(&self, markdown: &mut Markdown, line: &str) -> Vec<String> {
        let (theme, width) = (&self.screen.theme, screen::size().0);
        if !self.pending.1 {
            return markdown.rows(line, theme, width);
        }
        textwrap::wrap(&crate::text::safe(line), width)
            .into_iter()
            .map(|row| theme.dim.paint(row).to_string())
            .collect()
    }

    fn write(&mut self, text: &str, thinking: bool) {
        if self.pending.1 != thinking {
            self.finish_text();
        }
        self.pending.1 = thinking;
        for piece in text.split_inclusive('\n') {
            self.pending.0 += piece;
            let (line, too_long) = (&self.pending.0, self.pending.0.len() > MAX_PENDING_BYTES);
            let sentence_end =
                || line.rfind(". ").map(|at| at + 2).or(line.rfind(' ').map(|at| at + 1)).unwrap_or(line.len());
            if let Some(end) = line.ends_with('\n').then_some(line.len()).or(too_long.then(sentence_end)) {
                self.print_pending(end);
            }
        }
        // The less there is to redraw, the less a resize can leave behind.
        let width = screen::size().0;
        while let Some(end) = self.markdown.first_row_end(&self.pending.0, &self.screen.theme, width) {
            let indent = markdown::hanging_indent(&self.pending.0, width / 2);
            self.print_pending(end);
            self.pending.0.insert_str(0, &indent);
        }
    }

    fn print_pending(&mut self, end: usize) {
        let (line, mut markdown) = (self.pending.0.drain(..end).collect::<String>(), self.markdown.clone());
        let rows = self.rows(&mut markdown, line.trim_end());
        self.markdown = markdown;
        self.print(rows);
    }

    fn finish_text(&mut self) {
        if !self.pending.0.is_empty() {
            self.print_pending(self.pending.0.len());
            self.gap = true;
        }
        self.markdown = Markdown::default();
    }

    fn end_call(&mut self, end: &Value, result: &Value) {
        let Some(at) = self.calls.iter().position(|(id, ..)| *id == end["toolCallId"]) else { return };
        let ((_, label, _), screen, output) = (self.calls.remove(at), self.screen.clone(), text_of(&result["content"]));
        let (theme, failed) = (&screen.theme, end["isError"] == true);
        let state = [
            (string(&end["state"]), !matches!(string(&end["state"]), "" | "done" | "failed")),
            ("recovered", end["recovered"] == true),
        ];
        let state: String = state
            .iter()
            .filter(|(_, applies)| *applies)
            .map(|(word, _)| format!("[{}] ", word.replace('_', " ")))
            .collect();
        let mark = if failed { theme.error.paint("✗") } else { theme.success.paint("✓") };
        let diff_row = |line: &str| {
            match line.chars().next() {
                Some('+') => theme.added,
                Some('-') => theme.removed,
                _ => theme.dim,
            }
            .paint(fit(&format!("  {line}")))
            .to_string()
        };
        let (body, rows): (Vec<_>, _) = match result["details"]["diff"].as_str() {
            Some(diff) => (diff.lines().take(DIFF_ROWS).map(diff_row).collect(), diff.lines().count()),
            None if !failed && matches!(string(&end["toolName"]), "read" | "docs" | "write") => (Vec::new(), 0),
            None => {
                let most = if end["byUser"] == true { screen::size().1 * 2 } else { OUTPUT_ROWS };
                (
                    tail(&output, most).map(|row| theme.dim.paint(row).to_string()).collect(),
                    output.trim_end().lines().count(),
                )
            }
        };
        let more = (rows > body.len()).then(|| {
            theme.dim.paint(format!("  … {} left out", crate::text::count(rows - body.len(), "line"))).to_string()
        });
        self.print([format!("{mark} {}", fit(&format!("{state}{label}")))].into_iter().chain(body).chain(more));
        self.gap = self.calls.is_empty();
    }

    fn draw(&self) {
        let theme = &self.screen.theme;
        let mut live =
            if self.pending.0.is_empty() { Vec::new() } else { self.rows(&mut self.markdown.clone(), &self.pending.0) };
        for (_, label, output) in &self.calls {
            live.push(format!("{} {}", theme.accent.paint("●"), fit(label)));
            live.extend(tail(output, OUTPUT_ROWS).map(|row| theme.dim.paint(row).to_string()));
        }
        live.splice(..0, (self.gap && !live.is_empty()).then(String::new));
        let activity = self.activity.or((!self.calls.is_empty()).then_some("running"));
        let notes = self.queued.iter().cloned().chain(activity.map(|doing| format!("{doing}… Esc aborts")));
        live.extend(notes.map(|note| theme.dim.paint(fit(&note)).to_string()));
        // The editor cannot take back what has scrolled off the top.
        live.drain(..live.len().saturating_sub(screen::size().1 / 2));
        self.screen.update(|shown| (shown.live, shown.busy) = (live, activity.is_some()));
    }
}
