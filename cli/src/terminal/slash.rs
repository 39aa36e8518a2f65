//! The commands that start with a slash.

use nu_ansi_term::Style;
use oncely_engine::Delivery;
use serde_json::{Value, json};

use super::editor::Input;
use super::{App, Link, items, string};
use crate::config::models::Models;
use crate::config::update_json;
use crate::{Error, Result};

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
        let given = Some(rest).filter(|rest| !rest.is_empty());
        let done = |note: &str| self.screen.note(note);
        match name {
            "model" => {
                let models = if given.is_some() { Value::Null } else { self.tell("get_available_models").await? };
                let name = |model: &Value| format!("{}/{}", string(&model["provider"]), string(&model["id"]));
                let names = items(&models["models"]).iter().map(name).collect();
                let Some(model) = self.given_or_chosen(given, "Which model?", names).await else { return Ok(()) };
                self.ask(json!({"type": "set_model", "modelId": model})).await?;
            }
            "thinking" => {
                let levels = self.tell("get_available_thinking_levels").await?;
                let levels = items(&levels["levels"]).iter().map(|level| string(level).into()).collect();
                let Some(level) = self.given_or_chosen(given, "How much?", levels).await else { return Ok(()) };
                self.ask(json!({"type": "set_thinking_level", "level": level})).await?;
            }
            "tree" => self.tree().await?,
            "fork" => self.fork().await?,
            "clone" => self.tell("clone").await.map(|_| done("This is now a copy."))?,
            "new" => self.tell("new_session").await.map(|_| done("This is a new session."))?,
            "resume" => self.pick_session(rest).await?,
            "continue" => match self.tell("get_state").await? {
                state if state["status"] == "held" => self.answer_holds().await?,
                state if state["hasWork"] == true => drop(self.tell("resume").await?),
                _ => done("There is nothing to go on with."),
            },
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
                let audit = self.ask(json!({"type": "audit", "text": true, "key": given})).await?;
                self.screen.print(string(&audit["text"]).lines().map(String::from));
            }
            "undo" => {
                let undo = json!({"type": "undo", "call": given, "lastRun": true});
                self.offer_undo(undo, "Put these files back?", true).await?;
            }
            "export" => {
                let written = self.ask(json!({"type": "export", "outputPath": given})).await?;
                let place = if matches!(self.link, Link::Remote(_)) { " on the server" } else { "" };
                done(&format!("Wrote {}{place}.", string(&written["path"])));
            }
            "login" if matches!(self.link, Link::Remote(_)) => done("The server has its own keys. Store one there."),
            "login" => self.login(given).await?,
            "reload" => done(&format!("Loaded {}.", string(&self.tell("reload").await?["loaded"]))),
            "help" | "hotkeys" => {
                let commands = COMMANDS.map(|(name, argument, description)| {
                    format!("{:20} {description}\n", format!("/{name} {argument}"))
                });
                self.screen.paragraph(Style::new(), format_args!("{}\n{KEYS}", commands.concat()));
            }
            "quit" | "exit" => drop(self.inputs.send(Input::Quit)),
            // A path, such as /etc/hosts, starts a message.
            _ if name.contains(['/', '.']) => self.say(line.clone(), delivery).await?,
            _ => {
                match items(&self.tell("get_commands").await?["commands"]).iter().find(|known| known["name"] == name) {
                    Some(known) if known["source"] == "extension" => self.plugin_command(name, rest, delivery).await?,
                    Some(_) => self.say(line.clone(), delivery).await?,
                    None => return Err(Error::Usage(format!("There is no command /{name}. /help lists them."))),
                }
            }
        }
        Ok(())
    }

    /// The plugin is asked again, with all answers so far, for as long as it has a question.
    async fn plugin_command(&self, name: &str, args: &str, delivery: Delivery) -> Result<()> {
        let mut answers = Vec::new();
        loop {
            let answer =
                self.ask(json!({"type": "plugin_command", "name": name, "args": args, "answers": answers})).await?;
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
            let Some(chosen) = self.given_or_chosen(None, question, options).await else { return Ok(()) };
            answers.push(chosen);
        }
    }

    async fn given_or_chosen(&self, given: Option<&str>, title: &str, mut options: Vec<String>) -> Option<String> {
        match given {
            Some(given) => Some(given.into()),
            None => self.screen.choose(title, &options, 0).await.map(|choice| options.swap_remove(choice)),
        }
    }

    async fn login(&self, given: Option<&str>) -> Result<()> {
        let path = self.home.folder.join("auth.json");
        let providers: Vec<_> = Models::load(&self.home)?.providers().into_iter().map(String::from).collect();
        if given.is_some_and(|given| !providers.iter().any(|provider| provider == given)) {
            return Err(Error::Usage(
                "There is no such provider. /login alone lists them, and asks for the key.".into(),
            ));
        }
        let Some(provider) = self.given_or_chosen(given, "Which provider?", providers).await else {
            return Ok(());
        };
        let key = self.screen.secret(&format!("The API key for {provider}:")).await;
        let Some(key) = key.as_deref().map(str::trim).filter(|key| !key.is_empty()) else { return Ok(()) };
        let mut credential = crate::config::read_json::<Value>(&path)?[&provider].clone();
        crate::config::merge(&mut credential, &json!({"type": "api_key", "key": crate::config::values::literal(key)}));
        update_json(&path, &provider, credential)?;
        self.screen.note(format_args!("Stored in {}.", path.display()));
        self.tell("reload").await.map(drop)
    }
}
