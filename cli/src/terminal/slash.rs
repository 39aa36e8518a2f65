//! The commands that start with a slash.

use nu_ansi_term::Style;
use oncely_engine::{Delivery, Thinking};
use serde_json::{Value, json};

use super::App;
use super::editor::Input;
use crate::commands::audit::Audit;
use crate::commands::export::Format;
use crate::config::models::Models;
use crate::config::update_json;
use crate::extensions::plugins::Placed;
use crate::undo::Scope;
use crate::{Error, Result, text};

/// Name, argument and description.
pub(super) const COMMANDS: [(&str, &str, &str); 18] = [
    ("model", "[MODEL]", "Choose the model"),
    ("thinking", "[LEVEL]", "Choose how much it thinks"),
    ("tree", "", "Go on from an earlier point"),
    ("fork", "", "Go on in a copy, from an earlier message"),
    ("clone", "", "Go on in a whole copy"),
    ("new", "", "Start a new session"),
    ("resume", "[SESSION]", "Open another session"),
    ("continue", "", "Go on with a run that failed or is held"),
    ("name", "NAME", "Name this session"),
    ("session", "", "Show its file, tokens and cost"),
    ("compact", "[FOCUS]", "Summarise the conversation now"),
    ("audit", "[KEY]", "List what the calls did, or show one"),
    ("undo", "[KEY]", "Undo the last run's files, or a call's"),
    ("export", "[FILE]", "Write a report (.html) or a bundle"),
    ("login", "[PROVIDER]", "Store an API key"),
    ("reload", "", "Read settings, skills and context again"),
    ("help", "", "Show this"),
    ("quit", "", "Leave; a run under way is suspended"),
];

const KEYS: &str = "\
Enter      send, or steer the run   Alt-Enter  queue for after the run
Esc        abort                    Ctrl-C     abort, clear or leave
Ctrl-J     new line                 Ctrl-G     external editor
Tab        complete / and @         Ctrl-R     search the history
Ctrl-P     next model               Shift-Tab  next thinking level
!COMMAND   run it; the model sees   !!COMMAND  run it; the model does not";

impl App {
    pub(super) async fn slash(&self, line: String, delivery: Delivery) -> Result<()> {
        let (name, rest) = crate::context::command_in(&line).unwrap_or_default();
        let home = self.controller.home();
        let given = Some(rest).filter(|rest| !rest.is_empty());
        let done = |note: &str| self.screen.note(note);
        match name {
            "model" => {
                let usable = || Ok::<_, Error>(Models::load(home)?.usable().iter().map(ToString::to_string).collect());
                let Some(model) = self.given_or_chosen(given, "Which model?", usable).await? else { return Ok(()) };
                self.ask(json!({"type": "set_model", "modelId": model})).await?;
            }
            "thinking" => {
                let levels =
                    self.controller.reload().await?.endpoint.levels().into_iter().map(Thinking::name).map(String::from);
                let Some(level) = self.given_or_chosen(given, "How much?", || Ok(levels.collect())).await? else {
                    return Ok(());
                };
                self.ask(json!({"type": "set_thinking_level", "level": level})).await?;
            }
            "tree" => self.tree().await?,
            "fork" => self.fork().await?,
            "clone" => self.controller.switch_to_fork(None).await.map(|()| done("This is now a copy."))?,
            "new" => self.controller.switch_to_new().await.map(|()| done("This is a new session."))?,
            "resume" => self.pick_session(rest).await?,
            "continue" if self.controller.state().await?["status"] == "held" => self.answer_holds().await?,
            "continue" if !self.controller.read(crate::controller::has_work).await? => {
                done("There is nothing to go on with.")
            }
            "continue" => drop(self.ask(json!({"type": "resume"})).await?),
            "name" if given.is_none() => done("Give the name: /name NAME"),
            "name" => drop(self.ask(json!({"type": "set_session_name", "name": rest})).await?),
            "session" => {
                let stats = self.ask(json!({"type": "get_session_stats"})).await?;
                let (file, cost) =
                    (stats["sessionFile"].as_str().unwrap_or("not kept"), stats["cost"].as_f64().unwrap_or(0.0));
                done(&format!(
                    "{file}\n{} messages, {} calls, {} tokens, ${cost:.4}",
                    stats["totalMessages"], stats["toolCalls"], stats["tokens"]["total"]
                ));
            }
            "compact" => drop(self.ask(json!({"type": "compact", "customInstructions": given})).await?),
            "audit" => {
                let (reader, mut report) = (self.controller.reader().await?, Vec::new());
                reader.map(|reader| Audit::of_call(given).print_family(home, reader, &mut report)).transpose()?;
                self.screen.print(String::from_utf8_lossy(&report).lines().map(String::from));
            }
            "undo" => {
                let last_run = self.controller.read(|state| state.run.as_ref().map_or(0, |run| run.seq)).await?;
                self.offer_undo(
                    given.map_or(Scope::After(last_run), |key| Scope::Call(key.into())),
                    "Put these files back?",
                    true,
                )
                .await?;
            }
            "export" => {
                let format =
                    if given.is_none_or(|path| path.ends_with(".html")) { Format::Html } else { Format::Bundle };
                done(&format!("Wrote {}.", self.controller.export(given.map(String::from), format).await?));
            }
            "login" => self.login(given).await?,
            "reload" => {
                crate::extensions::mcp::disconnect();
                let assembly = self.controller.reload().await?;
                let counts = [
                    (assembly.resources.context_files.len(), "context file"),
                    (assembly.resources.skills.len(), "skill"),
                    (assembly.plugins.len(), "plugin"),
                ];
                done(&format!("Loaded {}.", counts.map(|(count, noun)| text::count(count, noun)).join(", ")));
            }
            "help" | "hotkeys" => {
                let commands = COMMANDS.map(|(name, argument, description)| {
                    format!("{:20} {description}\n", format!("/{name} {argument}"))
                });
                self.screen.paragraph(Style::new(), format_args!("{}\n{KEYS}", commands.concat()));
            }
            "quit" | "exit" => drop(self.inputs.send(Input::Quit)),
            _ if let Some(plugin) = self.controller.reload().await?.plugin_with(name) => {
                self.plugin_command(plugin, name, rest, delivery).await?
            }
            // A path, such as /etc/hosts, starts a message.
            _ if name.contains(['/', '.']) || self.controller.reload().await?.resources.expand(&line)?.is_some() => {
                self.say(line.clone(), delivery).await?;
            }
            _ => return Err(Error::Usage(format!("There is no command /{name}. /help lists them."))),
        }
        Ok(())
    }

    /// The plugin is asked again, with all answers so far, for as long as it has a question.
    async fn plugin_command(&self, plugin: &Placed, name: &str, args: &str, delivery: Delivery) -> Result<()> {
        let mut answers = Vec::new();
        loop {
            let answer = plugin.command(name, args, &answers).await?;
            answer["say"].as_str().inspect(|said| self.screen.paragraph(Style::new(), said));
            answer["status"]
                .as_str()
                .inspect(|status| self.screen.update(|shown| shown.plugin_status = (*status).into()));
            let Some(question) = answer["ask"]["question"].as_str() else {
                let Some(prompt) = answer["prompt"].as_str() else { return Ok(()) };
                return self.say(prompt.into(), delivery).await;
            };
            let options =
                serde_json::from_value(answer["ask"]["options"].clone()).unwrap_or(vec!["no".into(), "yes".into()]);
            let Some(chosen) = self.given_or_chosen(None, question, || Ok(options)).await? else { return Ok(()) };
            answers.push(chosen);
        }
    }

    async fn given_or_chosen(
        &self,
        given: Option<&str>,
        title: &str,
        options: impl FnOnce() -> Result<Vec<String>>,
    ) -> Result<Option<String>> {
        if given.is_some() {
            return Ok(given.map(String::from));
        }
        let mut options = options()?;
        Ok(self.screen.choose(title, &options, 0).await.map(|choice| options.swap_remove(choice)))
    }

    async fn login(&self, given: Option<&str>) -> Result<()> {
        let path = self.controller.home().folder.join("auth.json");
        let providers: Vec<_> =
            Models::load(self.controller.home())?.providers().into_iter().map(String::from).collect();
        if given.is_some_and(|given| !providers.iter().any(|provider| provider == given)) {
            return Err(Error::Usage(
                "There is no such provider. /login alone lists them, and asks for the key.".into(),
            ));
        }
        let Some(provider) = self.given_or_chosen(given, "Which provider?", || Ok(providers)).await? else {
            return Ok(());
        };
        let key = self.screen.secret(&format!("The API key for {provider}:")).await;
        let Some(key) = key.as_deref().map(str::trim).filter(|key| !key.is_empty()) else { return Ok(()) };
        let mut credential = crate::config::read_json::<Value>(&path)?[&provider].clone();
        // A stored key is otherwise read as a command or for its variables.
        let literal = key.replace('$', "$$");
        crate::config::merge(
            &mut credential,
            &json!({"type": "api_key", "key": if key.starts_with('!') { format!("${literal}") } else { literal }}),
        );
        update_json(&path, &provider, credential)?;
        self.screen.note(format_args!("Stored in {}.", path.display()));
        self.controller.reload().await.map(drop)
    }
}
