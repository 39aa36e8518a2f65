//! The interactive terminal. It lives in the normal scrollback: finished lines are printed once, and a line editor on
//! a thread of its own redraws only what is still changing.

mod completion;
mod editor;
mod holds;
mod link;
mod markdown;
mod modes;
pub(crate) mod remote;
mod screen;
mod sessions;
mod slash;
mod theme;
mod view;

use std::sync::Arc;

use oncely_engine::{Delivery, Submission};
use oncely_tools::Content;
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use self::editor::{Editor, Input};
use self::link::Link;
use self::screen::Screen;
use self::theme::Theme;
use self::view::View;
use crate::args::Prompting;
use crate::config::Home;
use crate::config::project::remember_trust;
use crate::config::settings::Settings;
use crate::controller::Controller;
use crate::headless::Signals;
use crate::{Error, Result, text};

/// What commands share.
#[derive(Clone)]
struct App {
    link: Link,
    home: Home,
    screen: Arc<Screen>,
    inputs: mpsc::UnboundedSender<Input>,
}

pub(crate) async fn run(controller: &Controller, args: &Prompting, messages: Vec<Vec<Content>>) -> Result<()> {
    let (settings, mut flags) =
        (Settings::load(controller.home(), &controller.header().cwd, &args.run.launch)?, args.run.launch.clone());
    if flags.tools.is_empty() && settings.default_tools.is_none() && !flags.no_builtin_tools {
        flags.tools.push("+docs".into());
    }
    let begin = |app: App| app.begin(controller.clone(), flags, settings.project.undecided(), args.pick, messages);
    let result = show(Link::Local(controller.clone()), controller.home(), &settings, begin).await;
    if matches!(result, Err(Error::Cancelled(_))) {
        controller.stop().await?;
    }
    // A command of the user's own has no run to go on with.
    controller.command(&json!({"type": "abort_bash"})).await.ok();
    if controller.is_on_disk() && controller.read(|state| state.seq > 0).await.unwrap_or(false) {
        text::say(format_args!("go on with `oncely --session {}`", controller.handle()));
    }
    result
}

/// The settings of the machine that the terminal is on.
fn own_settings(home: &Home) -> Result<Settings> {
    Settings::load(home, &home.cwd, &Default::default())
}

fn string(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Has the screen until the user leaves.
async fn show<F>(link: Link, home: &Home, settings: &Settings, begin: impl FnOnce(App) -> F) -> Result<()>
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let (mut signals, mut hangup) =
        (Signals::catch()?, signal(SignalKind::hangup()).map_err(Error::io("catch signals"))?);
    let ((sender, mut inputs), mut events) = (mpsc::unbounded_channel(), link.follow().await?);
    let screen = Arc::new(Screen::new(Theme::load(home, settings)?));
    let app = App { link, home: home.clone(), screen: screen.clone(), inputs: sender.clone() };
    if settings.quiet_startup != true {
        screen.note(format_args!("Oncely {}. /help lists the commands and keys.", env!("CARGO_PKG_VERSION")));
    }
    let _editor = Editor::start(home, settings, screen.clone(), sender)?;
    let (mut view, mut tasks) = (View::new(screen.clone(), settings.hide_thinking_block), JoinSet::new());
    tasks.spawn(begin(app.clone()));
    loop {
        tokio::select! {
            biased;
            signal = signals.next() => break Err(signal),
            _ = hangup.recv() => break Err(Error::Suspended("the terminal was closed".into())),
            Some(input) = inputs.recv() => match input {
                Input::Quit => break Ok(()),
                Input::Missed(events) => events.iter().for_each(|event| view.show(event)),
                Input::Failed(error) => break Err(error),
                // In place, so that messages keep their order.
                Input::Message(text, delivery) if !text.starts_with(['/', '!']) => app.report(app.say(text, delivery).await),
                input => drop(tasks.spawn(app.clone().handle(input))),
            },
            Some(done) = tasks.join_next() => {
                app.report(done.map_err(|error| Error::Failed(error.to_string())).flatten());
                app.refresh().await;
            }
            events = events.next() => {
                let Some(events) = events else { break app.tell("get_state").await.map(drop) };
                events.iter().for_each(|event| view.show(event));
                let has = |kind: &str| events.iter().any(|event| event["type"] == kind);
                if has("turn_end") || has("compaction_end") {
                    app.refresh().await;
                }
                if has("agent_settled") {
                    tasks.spawn(app.clone().settled());
                }
            }
        }
    }
}

impl App {
    async fn ask(&self, command: Value) -> Result<Value> {
        self.link.ask(&command).await
    }

    /// For a command that has no fields.
    async fn tell(&self, command: &str) -> Result<Value> {
        self.ask(json!({"type": command})).await
    }

    fn report(&self, result: Result<()>) {
        result.unwrap_or_else(|error| self.screen.error(error));
    }

    async fn begin(
        self,
        controller: Controller,
        mut flags: crate::args::Launch,
        untrusted: Option<String>,
        pick: bool,
        messages: Vec<Vec<Content>>,
    ) -> Result<()> {
        if let Some(folders) = untrusted {
            let question = format!("This project has its own {folders}, which can run code. Load it?");
            let choice = self.screen.choose(&question, &["not now", "yes, from now on", "once", "never"], 0).await;
            (flags.approve, flags.no_approve) = (choice == Some(2), matches!(choice, Some(0) | None));
            if let Some(lasting @ (1 | 3)) = choice {
                remember_trust(controller.home(), &controller.header().cwd, lasting == 1)?;
            }
        }
        if let Err(error) = controller.start_with(&flags).await {
            self.screen.error(error);
            self.screen.note("Store a key with /login, or choose a model with /model.");
        }
        if pick {
            self.pick_session("").await?
        } else {
            self.take_up().await?
        }
        let Some(assembly) = controller.assembly().filter(|_| !messages.is_empty()) else {
            self.screen.put_back(messages.iter().map(|message| Content::text_of(message).into_owned()));
            return Ok(());
        };
        let messages = assembly.resources.expand_all(messages)?;
        controller.session().submit(Submission { messages, delivery: Delivery::FollowUp, request_id: None }).await?;
        controller.listen();
        Ok(())
    }

    async fn handle(self, input: Input) -> Result<()> {
        match input {
            Input::Message(text, delivery) => match text.strip_prefix('!') {
                Some(command) => {
                    let private = command.strip_prefix('!');
                    let bash = json!({"type": "bash", "command": private.unwrap_or(command).trim(), "excludeFromContext": private.is_some()});
                    self.ask(bash).await.map(drop)
                }
                None => self.slash(text, delivery).await,
            },
            Input::Command(name) => self.tell(&name).await.map(drop),
            Input::Abort => {
                let queued = self.tell("clear_queue").await?;
                let texts = items(&queued["steering"]).iter().chain(items(&queued["followUp"]));
                self.screen.put_back(texts.map(|text| string(text).into()));
                self.tell("interrupt").await.map(drop)
            }
            Input::Quit | Input::Failed(_) | Input::Missed(_) => Ok(()),
        }
    }

    /// A message that cannot be sent goes back into the editor.
    async fn say(&self, text: String, delivery: Delivery) -> Result<()> {
        self.screen.expect_echo();
        let while_busy = if delivery == Delivery::Steer { "steer" } else { "followUp" };
        let sent = self.ask(json!({"type": "prompt", "message": text, "streamingBehavior": while_busy})).await;
        if !sent.as_ref().is_ok_and(|sent| sent["disposition"] == "started") {
            self.screen.take_echo();
        }
        sent.map(drop).inspect_err(|_| self.screen.put_back([text]))
    }

    async fn settled(self) -> Result<()> {
        self.tell("delivered").await?;
        self.answer_holds().await
    }

    /// Brings the status line and the completions up to date.
    async fn refresh(&self) {
        let Ok(state) = self.ask(json!({"type": "get_state", "commands": true})).await else { return };
        let (model, number) = (&state["model"], |value: &Value| value.as_f64().unwrap_or(0.0));
        let context = model["contextWindow"].as_f64().map(|window| {
            format!("{:.0}% of {:.0}k", number(&state["contextTokens"]) * 100.0 / window, window / 1000.0)
        });
        let parts = [
            Some(model["id"].as_str().unwrap_or("no model").into()),
            state["thinkingLevel"].as_str().filter(|level| *level != "off").map(String::from),
            context,
            Some(format!("${:.2}", number(&state["cost"]))),
            state["sessionName"].as_str().map(String::from),
        ];
        let own = items(&state["commands"]);
        let binding = |command: &Value| {
            Some((command["key"].as_str()?.to_lowercase(), format!("/{}", command["name"].as_str()?)))
        };
        self.screen.shown().keys = own.iter().filter_map(binding).collect();
        let own = own
            .iter()
            .map(|command| ["name", "description"].map(|field| command[field].as_str().unwrap_or_default().into()));
        let built_in = slash::COMMANDS.iter().map(|(name, _, description)| [(*name).into(), (*description).into()]);
        let (status, commands) =
            (parts.into_iter().flatten().collect::<Vec<_>>().join(" · "), built_in.chain(own).collect());
        let cwd = string(&state["cwd"]).into();
        self.screen.update(|shown| (shown.status, shown.commands, shown.cwd) = (status, commands, cwd));
    }
}
