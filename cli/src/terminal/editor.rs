//! The line editor's thread: keys in, the live part of the screen out.

use std::borrow::Cow;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crossterm::event::{Event, KeyCode, KeyModifiers};
use nu_ansi_term::Style;
use oncely_engine::Delivery;
use reedline::{
    ColumnarMenu, EditCommand, EditMode, Emacs, ExternalOutput, FileBackedHistory, Highlighter, MenuBuilder, Prompt,
    PromptEditMode, PromptHistorySearch, Reedline, ReedlineEvent, ReedlineMenu, ReedlineRawEvent, Signal, StatusLine,
    StyledText,
};
use tokio::sync::mpsc::UnboundedSender;

use super::completion::Completions;
use super::modes::Modes;
use super::screen::{self, Screen, fit};
use crate::config::Home;
use crate::config::settings::Settings;
use crate::{Error, Result, text};

/// The shortest time between two redraws of a streaming reply.
const FRAME: Duration = Duration::from_millis(25);
const CLOSING_PATIENCE: Duration = Duration::from_millis(500);
const HISTORY_LINES: usize = 1000;
const OPTION_ROWS: usize = 10;
const MENU: &str = "completions";

pub(super) enum Input {
    Message(String, Delivery),
    /// An RPC command that has a key of its own.
    Command(String),
    /// Events that stand for what a run did before the terminal joined it.
    Missed(Vec<serde_json::Value>),
    Abort,
    Quit,
    Failed(Error),
}

/// Dropping it gives the terminal back.
pub(super) struct Editor {
    screen: Arc<Screen>,
    modes: Arc<Modes>,
    ended: std::sync::mpsc::Receiver<()>,
}

impl Editor {
    pub(super) fn start(
        home: &Home,
        settings: &Settings,
        screen: Arc<Screen>,
        inputs: UnboundedSender<Input>,
    ) -> Result<Self> {
        let history = home.folder.join("history");
        if !history.exists() {
            crate::config::write_private(&history, b"")?;
        }
        let history = FileBackedHistory::with_file(HISTORY_LINES, history)
            .inspect_err(|error| screen.error(format_args!("no history: {error}")));
        let mut line = Reedline::create()
            .with_history(Box::new(history.unwrap_or_default()))
            .with_edit_mode(Box::new(Keys { emacs: bindings(), screen: screen.clone() }))
            .with_completer(Box::new(Completions(screen.clone())))
            .with_menu(ReedlineMenu::EngineCompleter(Box::new(
                ColumnarMenu::default().with_name(MENU).with_marker("> "),
            )))
            .with_highlighter(Box::new(Painter(screen.clone())))
            .with_status_line(Box::new(Painter(screen.clone())))
            .with_external_printer(Painter(screen.clone()))
            .with_transient_prompt(Box::new(Painted::default()))
            .with_ansi_colors(screen.theme.is_colourful())
            .with_quick_completions(true)
            .with_partial_completions(true)
            .with_poll_interval(FRAME)
            .with_break_signal(screen.interrupt.clone())
            .use_bracketed_paste(true);
        screen.repaint.get_or_init(|| line.repaint_signal());
        let chosen = ["VISUAL", "EDITOR"].into_iter().filter_map(|name| std::env::var(name).ok());
        let program = settings
            .external_editor
            .clone()
            .into_iter()
            .chain(chosen)
            .find(|program| !program.is_empty())
            .unwrap_or("vi".into());
        let (modes, (alive, ended)) =
            (Arc::new(Modes::take().map_err(Error::io("set up the terminal"))?), std::sync::mpsc::channel());
        let mut thread =
            Thread { line, screen: screen.clone(), modes: modes.clone(), inputs: inputs.clone(), program, draft: None };
        std::thread::spawn(move || {
            let ran = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| thread.run()));
            let failure = ran.unwrap_or_else(|_| Err(io::Error::other("the line editor panicked"))).err();
            failure.map(|error| inputs.send(Input::Failed(Error::io("use the terminal")(error))));
            drop((thread, alive));
        });
        let notes = screen.clone();
        *text::LISTENER.lock().unwrap() = Some(Box::new(move |message| notes.paragraph(notes.theme.warning, message)));
        Ok(Self { screen, modes, ended })
    }
}

impl Drop for Editor {
    fn drop(&mut self) {
        text::LISTENER.lock().map(|mut listener| listener.take()).ok();
        self.screen.shown().closing = true;
        self.screen.interrupt.store(true, Relaxed);
        self.ended.recv_timeout(CLOSING_PATIENCE).ok();
        self.modes.restore();
        let unprinted: String = self.screen.shown().finished.drain(..).map(|line| line + "\n").collect();
        text::print(format_args!("\r\x1b[J{unprinted}")).ok();
    }
}

struct Thread {
    line: Reedline,
    screen: Arc<Screen>,
    modes: Arc<Modes>,
    inputs: UnboundedSender<Input>,
    /// The external editor.
    program: String,
    /// What was being typed when a question came.
    draft: Option<String>,
}

impl Thread {
    fn run(&mut self) -> io::Result<()> {
        while !self.screen.shown().closing {
            self.exchange_draft();
            let input = match self.line.read_line(&Painted(Some(self.screen.clone())))? {
                Signal::Success(text) => self.sent(text, Delivery::Steer),
                Signal::CtrlD => Some(Input::Quit),
                Signal::HostCommand(key) => self.pressed(key)?,
                _ => None,
            };
            input.map(|input| self.inputs.send(input));
        }
        Ok(())
    }

    fn replace_text(&mut self, new: String) -> String {
        let old = self.line.current_buffer_contents().to_owned();
        self.line.run_edit_commands(&[EditCommand::Clear, EditCommand::InsertString(new)]);
        old
    }

    /// A half-typed message must not answer a question.
    fn exchange_draft(&mut self) {
        let asked = self.screen.shown().asked.take();
        if asked.is_some() {
            let typed = self.replace_text(String::new());
            self.draft.get_or_insert(typed);
            self.screen.shown().question = asked;
        }
        if self.screen.shown().question.is_some() {
            return;
        }
        let mut texts = std::mem::take(&mut self.screen.shown().returned);
        if self.draft.is_some() || !texts.is_empty() {
            texts.extend(
                self.draft
                    .take()
                    .into_iter()
                    .chain([self.line.current_buffer_contents().into()])
                    .filter(|text| !text.is_empty()),
            );
            self.replace_text(texts.join("\n"));
        }
    }

    fn sent(&mut self, text: String, delivery: Delivery) -> Option<Input> {
        self.line.sync_history().ok();
        (!text.trim().is_empty()).then(|| Input::Message(text.trim().into(), delivery))
    }

    fn pressed(&mut self, key: String) -> io::Result<Option<Input>> {
        let (busy, typed) = (self.screen.shown().busy, self.line.current_buffer_contents().to_owned());
        Ok(match key.as_str() {
            "answer" => {
                let mut shown = self.screen.shown();
                shown.question.iter_mut().for_each(|question| question.narrow(&typed));
                let question =
                    shown.question.take_if(|question| question.options.is_empty() || !question.matches.is_empty());
                drop(shown);
                if let Some(question) = question {
                    self.replace_text(String::new());
                    question.answer.send((question.matches.get(question.selected).copied(), typed)).ok();
                }
                None
            }
            "dismiss" => {
                self.replace_text(String::new());
                self.screen.shown().question = None;
                None
            }
            "follow_up" => {
                self.replace_text(String::new());
                self.line.history_mut().save(reedline::HistoryItem::from_command_line(&typed)).ok();
                self.screen.paragraph(Style::new(), format_args!("> {typed}"));
                self.sent(typed, Delivery::FollowUp)
            }
            "escape" | "interrupt" if busy => Some(Input::Abort),
            "interrupt" if typed.is_empty() => Some(Input::Quit),
            "interrupt" => {
                self.replace_text(String::new());
                None
            }
            "escape" => None,
            "edit" => {
                match self.modes.lend(|| edit(&self.program, &typed)) {
                    Ok(edited) => drop(self.replace_text(edited)),
                    Err(error) => {
                        self.screen.error(format_args!("cannot edit with `{}`: {error}; set $EDITOR", self.program))
                    }
                }
                None
            }
            "suspend" => {
                // Raised in this thread, so that it does not go on before the process stops.
                self.modes.lend(|| signal_hook::low_level::raise(signal_hook::consts::SIGTSTP))?;
                None
            }
            _ if key.starts_with('/') => Some(Input::Message(key, Delivery::Steer)),
            _ => Some(Input::Command(key)),
        })
    }
}

fn edit(program: &str, text: &str) -> io::Result<String> {
    let file = tempfile::Builder::new().suffix(".md").tempfile()?;
    std::fs::write(&file, text)?;
    let status =
        std::process::Command::new("sh").args(["-c", &format!("{program} \"$1\""), "sh"]).arg(file.path()).status()?;
    let edited = crate::config::read_text(file.path()).map_err(io::Error::other)?.unwrap_or_default();
    if status.success() {
        Ok(edited.trim_end().replace("\r\n", "\n"))
    } else {
        Err(io::Error::other(status.to_string()))
    }
}

fn host(name: &str) -> ReedlineEvent {
    ReedlineEvent::ExecuteHostCommand(name.into())
}

fn bindings() -> Emacs {
    let (mut keys, newline) =
        (reedline::default_emacs_keybindings(), ReedlineEvent::Edit(vec![EditCommand::InsertNewline]));
    let complete = ReedlineEvent::UntilFound(vec![ReedlineEvent::Menu(MENU.into()), ReedlineEvent::MenuNext]);
    for (modifiers, key, event) in [
        (KeyModifiers::NONE, KeyCode::Tab, complete),
        (KeyModifiers::NONE, KeyCode::Esc, ReedlineEvent::UntilFound(vec![ReedlineEvent::Esc, host("escape")])),
        (KeyModifiers::SHIFT, KeyCode::BackTab, host("cycle_thinking_level")),
        (KeyModifiers::SHIFT, KeyCode::Enter, newline.clone()),
        (KeyModifiers::ALT, KeyCode::Enter, host("follow_up")),
        (KeyModifiers::CONTROL, KeyCode::Char('j'), newline),
        (KeyModifiers::CONTROL, KeyCode::Char('c'), host("interrupt")),
        (KeyModifiers::CONTROL, KeyCode::Char('g'), host("edit")),
        (KeyModifiers::CONTROL, KeyCode::Char('p'), host("cycle_model")),
        (KeyModifiers::CONTROL, KeyCode::Char('z'), host("suspend")),
    ] {
        keys.add_binding(modifiers, key, event);
    }
    Emacs::new(keys)
}

/// The usual keys, except while a question is open.
struct Keys {
    emacs: Emacs,
    screen: Arc<Screen>,
}

impl EditMode for Keys {
    fn parse_event(&mut self, raw: ReedlineRawEvent) -> ReedlineEvent {
        let (event, mut shown) = (Event::from(raw), self.screen.shown());
        let usual =
            ReedlineRawEvent::try_from(event.clone()).map_or(ReedlineEvent::None, |raw| self.emacs.parse_event(raw));
        let Event::Key(key) = event else { return usual };
        let held = [(KeyModifiers::CONTROL, "ctrl+"), (KeyModifiers::ALT, "alt+")]
            .into_iter()
            .filter(|(held, _)| key.modifiers.contains(*held));
        let name = held.map(|(_, name)| name).collect::<String>() + &key.code.to_string().to_lowercase();
        // A plugin gets only keys that do nothing else.
        let own = shown.keys.get(&name).filter(|_| usual == ReedlineEvent::None).map(|command| host(command));
        let Some(question) = &mut shown.question else { return own.unwrap_or(usual) };
        let last = question.matches.len().saturating_sub(1);
        question.selected = match key.code {
            KeyCode::Enter => return host("answer"),
            KeyCode::Esc => return host("dismiss"),
            KeyCode::Up => question.selected.saturating_sub(1),
            KeyCode::Down | KeyCode::Tab => last.min(question.selected + 1),
            KeyCode::PageUp => question.selected.saturating_sub(OPTION_ROWS),
            KeyCode::PageDown => last.min(question.selected + OPTION_ROWS),
            _ if usual == host("interrupt") => return host("dismiss"),
            _ if matches!(usual, ReedlineEvent::Edit(_)) => return usual,
            _ => question.selected,
        };
        ReedlineEvent::Repaint
    }

    fn edit_mode(&self) -> PromptEditMode {
        self.emacs.edit_mode()
    }
}

/// What is above the input. Without a screen, it is what a sent message leaves in the scrollback.
#[derive(Default)]
struct Painted(Option<Arc<Screen>>);

impl Prompt for Painted {
    fn render_prompt_left(&self) -> Cow<'_, str> {
        let Some(screen) = &self.0 else { return "\n".into() };
        let shown = screen.shown();
        let title = shown.question.iter().flat_map(|question| textwrap::wrap(&question.title, screen::size().0));
        let title = title.map(|line| screen.theme.heading.paint(line).to_string());
        shown.live.iter().cloned().chain([String::new()]).chain(title).map(|line| line + "\n").collect()
    }

    fn render_prompt_right(&self) -> Cow<'_, str> {
        "".into()
    }

    fn render_prompt_indicator(&self, _: PromptEditMode) -> Cow<'_, str> {
        "> ".into()
    }

    fn render_prompt_multiline_indicator(&self) -> Cow<'_, str> {
        "  ".into()
    }

    fn render_prompt_history_search_indicator(&self, search: PromptHistorySearch) -> Cow<'_, str> {
        format!("(search: {}) ", text::safe(&search.term)).into()
    }

    fn get_prompt_color(&self) -> reedline::Color {
        reedline::Color::Default
    }
}

struct Painter(Arc<Screen>);

impl ExternalOutput for Painter {
    fn drain(&mut self) -> io::Result<Vec<String>> {
        let lines = std::mem::take(&mut self.0.shown().finished);
        Ok(lines.into_iter().map(|line| line + "\n").collect())
    }
}

impl Highlighter for Painter {
    fn highlight(&self, line: &str, _: usize) -> StyledText {
        let is_secret = self.0.shown().question.as_ref().is_some_and(|question| question.options.is_empty());
        let mut styled = StyledText::new();
        styled.push((Style::new(), if is_secret { "*".repeat(line.len()) } else { line.into() }));
        styled
    }
}

impl StatusLine for Painter {
    fn status(&mut self, line: &str, _: usize, _: u16, _: bool) -> String {
        let (theme, mut shown) = (&self.0.theme, self.0.shown());
        let Some(question) = &mut shown.question else {
            return theme.dim.paint(fit(&format!("{}  {}", shown.status, shown.plugin_status))).to_string();
        };
        question.narrow(line);
        let rows = OPTION_ROWS.min(screen::size().1 / 2);
        let first = question.selected.saturating_sub(rows / 2).min(question.matches.len().saturating_sub(rows));
        let row = |(position, option): (usize, &usize)| match position == question.selected {
            true => theme.accent.paint(format!("→ {}", fit(&question.options[*option]))).to_string(),
            false => format!("  {}", fit(&question.options[*option])),
        };
        let hint = match question.options.len() {
            0 => "Enter stores it, Esc leaves".into(),
            all => format!("{} of {all}. Type to filter, ↑↓ and Enter choose, Esc leaves", question.matches.len()),
        };
        let options = question.matches.iter().enumerate().skip(first).take(rows).map(row);
        options.chain([theme.dim.paint(fit(&hint)).to_string()]).collect::<Vec<_>>().join("\n")
    }
}
