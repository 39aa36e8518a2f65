//! What is on the screen, shared between the run and the editor's thread.

use std::fmt::Display;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use reedline::RepaintSignal;
use tokio::sync::oneshot;

use super::theme::Theme;
use crate::text;

pub(super) struct Screen {
    pub theme: Theme,
    shown: Mutex<Shown>,
    pub repaint: OnceLock<RepaintSignal>,
    /// Makes the editor's thread come out of its read.
    pub interrupt: Arc<AtomicBool>,
    /// One question at a time.
    turn: tokio::sync::Mutex<()>,
}

#[derive(Default)]
pub(super) struct Shown {
    /// Lines that wait to be printed, once.
    pub finished: Vec<String>,
    /// Lines above the input that may still change.
    pub live: Vec<String>,
    pub status: String,
    pub plugin_status: String,
    /// The command for each key of a plugin's.
    pub keys: std::collections::HashMap<String, String>,
    pub busy: bool,
    /// Each command's name and description.
    pub commands: Vec<[String; 2]>,
    pub cwd: PathBuf,
    /// A question that waits for the editor to set aside what is being typed.
    pub asked: Option<Question>,
    pub question: Option<Question>,
    /// Text on its way back into the editor.
    pub returned: Vec<String>,
    pub closing: bool,
    /// Whether the user's next message is already on the screen as they typed it.
    echoed: bool,
}

pub(super) struct Question {
    pub title: String,
    /// With none, the answer is a secret to type.
    pub options: Vec<String>,
    /// The options that match `filter`, and which of those is selected.
    pub matches: Vec<usize>,
    pub selected: usize,
    filter: String,
    pub answer: oneshot::Sender<(Option<usize>, String)>,
}

impl Question {
    /// Options that start with `filter` win over those that only have its words.
    pub(super) fn narrow(&mut self, filter: &str) {
        let filter = filter.trim().to_lowercase();
        if filter != self.filter {
            let matching = |test: &dyn Fn(&str) -> bool| {
                (0..self.options.len()).filter(|at| test(&self.options[*at].to_lowercase())).collect::<Vec<_>>()
            };
            let by_start = Some(matching(&|option| option.starts_with(&filter))).filter(|found| !found.is_empty());
            self.matches = by_start
                .unwrap_or_else(|| matching(&|option| filter.split_whitespace().all(|word| option.contains(word))));
            (self.selected, self.filter) = (0, filter);
        }
    }
}

pub(super) fn size() -> (usize, usize) {
    let (columns, rows) = crossterm::terminal::size().ok().filter(|(columns, _)| *columns > 0).unwrap_or((80, 24));
    (columns.into(), rows.into())
}

/// The start of `line` that fits one row.
pub(super) fn fit(line: &str) -> String {
    let (line, mut room) = (text::safe(line).replace('\t', "    ").replace('\n', " "), size().0.saturating_sub(3));
    let overflows = |(_, c): &(usize, char)| {
        room.checked_sub(textwrap::core::display_width(c.encode_utf8(&mut [0; 4]))).map(|left| room = left).is_none()
    };
    line.char_indices().find(overflows).map_or(line.clone(), |(end, _)| format!("{}…", &line[..end]))
}

impl Screen {
    pub(super) fn new(theme: Theme) -> Self {
        Self {
            theme,
            shown: Mutex::default(),
            repaint: OnceLock::new(),
            interrupt: Arc::default(),
            turn: Default::default(),
        }
    }

    pub(super) fn shown(&self) -> MutexGuard<'_, Shown> {
        self.shown.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    pub(super) fn update(&self, change: impl FnOnce(&mut Shown)) {
        change(&mut self.shown());
        self.repaint.get().inspect(|signal| signal.request_repaint());
    }

    /// `lines` must already be safe to show.
    pub(super) fn print(&self, lines: impl IntoIterator<Item = String>) {
        self.shown().finished.extend(lines);
    }

    pub(super) fn paragraph(&self, style: nu_ansi_term::Style, text: impl Display) {
        let text = text::safe(text.to_string().trim_end()).into_owned();
        self.print(textwrap::wrap(&text, size().0).into_iter().map(|line| style.paint(line).to_string()));
    }

    pub(super) fn note(&self, text: impl Display) {
        self.paragraph(self.theme.dim, text);
    }

    pub(super) fn error(&self, text: impl Display) {
        self.paragraph(self.theme.error, text);
    }

    pub(super) fn put_back(&self, texts: impl IntoIterator<Item = String>) {
        self.shown().returned.extend(texts);
        self.interrupt.store(true, Relaxed);
    }

    pub(super) fn expect_echo(&self) {
        self.shown().echoed = true;
    }

    pub(super) fn take_echo(&self) -> bool {
        std::mem::take(&mut self.shown().echoed)
    }

    /// The position of the option that the user chose, or `None` if they left the question.
    pub(super) async fn choose(&self, title: &str, options: &[impl AsRef<str>], selected: usize) -> Option<usize> {
        if options.is_empty() {
            self.note("There is nothing to choose from.");
            return None;
        }
        self.ask(title, options.iter().map(|option| option.as_ref().into()).collect(), selected).await?.0
    }

    /// What is typed here is neither shown nor kept in the history.
    pub(super) async fn secret(&self, title: &str) -> Option<String> {
        Some(self.ask(title, Vec::new(), 0).await?.1)
    }

    async fn ask(&self, title: &str, options: Vec<String>, selected: usize) -> Option<(Option<usize>, String)> {
        let (_turn, (answer, answered)) = (self.turn.lock().await, oneshot::channel());
        let (title, matches) = (text::safe(title).into(), (0..options.len()).collect());
        self.shown().asked = Some(Question { title, options, matches, selected, filter: String::new(), answer });
        self.interrupt.store(true, Relaxed);
        answered.await.ok()
    }
}
