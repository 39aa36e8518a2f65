//! The RPC commands: Pi's, then our own.

use base64::prelude::{BASE64_STANDARD, Engine};
use oncely_engine::store::{Cursor, Digest};
use oncely_engine::{
    Admission, Answer, CallState, Decision, Delivery, Listing, Said, Seq, State, Status, Store, Submission, Thinking,
    Uuid, Verdict,
};
use oncely_tools::{Content, images};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Controller, Target};
use crate::assemble::Assembly;
use crate::commands::export::{self, Format};
use crate::config::settings::QueueMode;
use crate::pi::messages;
use crate::reader::{Page, unbase64};
use crate::undo::Scope;
use crate::{Error, Result};

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", rename_all_fields = "camelCase")]
enum Command {
    Prompt {
        streaming_behavior: Option<WhileBusy>,
        #[serde(flatten)]
        message: Message,
    },
    Steer(Message),
    FollowUp(Message),
    Abort,
    AbortBash,
    AbortRetry,
    ClearQueue,
    Compact {
        custom_instructions: Option<String>,
    },
    Bash {
        command: String,
        exclude_from_context: Option<bool>,
    },
    NewSession,
    SwitchSession {
        session_path: String,
    },
    Fork {
        entry_id: String,
    },
    Clone,
    SetSessionName {
        name: String,
    },
    SetModel {
        provider: Option<String>,
        model_id: String,
    },
    CycleModel,
    SetThinkingLevel {
        level: Thinking,
    },
    CycleThinkingLevel,
    SetSteeringMode {
        mode: QueueMode,
    },
    SetFollowUpMode {
        mode: QueueMode,
    },
    SetAutoCompaction {
        enabled: bool,
    },
    SetAutoRetry {
        enabled: bool,
    },
    GetState {
        #[serde(default)]
        commands: bool,
    },
    GetSessionStats,
    GetMessages {
        turns: Option<usize>,
    },
    GetEntries {
        since: Option<String>,
    },
    GetForkMessages,
    GetLastAssistantText,
    GetCommands,
    GetAvailableModels,
    GetAvailableThinkingLevels,
    ExportHtml {
        output_path: Option<String>,
    },

    Interrupt,
    Delivered,
    Signal {
        name: String,
        #[serde(default)]
        payload: String,
    },
    GetOutline,
    ListSessions,
    #[serde(rename = "plugin_command")]
    OfPlugin {
        name: String,
        args: String,
        answers: Vec<String>,
    },
    Export {
        output_path: Option<String>,
    },
    Resume,
    Reload,
    Audit {
        #[serde(default)]
        text: bool,
        key: Option<String>,
    },
    Resolve {
        verdict: Verdict,
        #[serde(flatten)]
        reply: Reply,
    },
    Approve(Reply),
    Deny(Reply),
    Navigate {
        target_id: Option<String>,
        summarize: Option<bool>,
    },
    Undo {
        call: Option<String>,
        since: Option<String>,
        after: Option<String>,
        #[serde(default)]
        last_run: bool,
        #[serde(default)]
        dry_run: bool,
    },
    #[serde(other)]
    Unknown,
}

/// The commands with which other processes read a store that has an owner.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", rename_all_fields = "camelCase")]
enum AboutStore {
    Ping,
    GetListings,
    GetRecords { session_id: Uuid, after: Cursor },
    GetBlob { session_id: Uuid, digest: Digest },
}

/// The answer to `command`, if it needs no session.
pub(crate) fn about_store(store: &Store, command: &Value) -> Option<Result<Value>> {
    let answer = |command| {
        Ok(match command {
            AboutStore::Ping => Value::Null,
            AboutStore::GetListings => json!(Listing::all(store)?),
            AboutStore::GetRecords { session_id, after } => json!(Page::read(store, session_id, after)?),
            AboutStore::GetBlob { session_id, digest } => {
                BASE64_STANDARD.encode(store.blob(session_id.as_u128(), digest)?).into()
            }
        })
    };
    AboutStore::deserialize(command).ok().map(answer)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum WhileBusy {
    Steer,
    FollowUp,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Message {
    pub message: String,
    pub images: Option<Vec<Image>>,
    pub request_id: Option<String>,
}

#[derive(Deserialize)]
pub(crate) struct Image {
    data: String,
}

pub(crate) fn disposition(admission: Admission) -> &'static str {
    match admission {
        Admission::Started => "started",
        Admission::Queued => "queued",
        Admission::Repeated => "handled",
    }
}

#[derive(Deserialize)]
struct Reply {
    key: Option<String>,
    by: Option<String>,
    note: Option<String>,
}

pub(crate) fn node(entry_id: &str) -> Result<Seq> {
    Seq::from_str_radix(entry_id, 16).map_err(|_| Error::Usage(format!("Entry not found: {entry_id}")))
}

impl Controller {
    /// A store may hold other sessions than the one that this process runs.
    pub(super) fn is_meant(&self, command: &Value) -> Result<()> {
        match command["sessionId"].as_str() {
            Some(id) if id != self.header().id.to_string() => Err(Error::Busy(format!(
                "its store's owner is running session {}; try again when that has finished",
                self.handle()
            ))),
            Some(_) | None => Ok(()),
        }
    }

    /// Carries out one command and gives its response's data.
    pub(crate) async fn command(&self, json: &Value) -> Result<Value> {
        use Command::*;
        let session = self.session();
        if let Some(answer) = about_store(session.store(), json) {
            return answer;
        }
        self.is_meant(json)?;
        let command = Command::deserialize(json).map_err(|error| Error::Usage(format!("invalid command: {error}")))?;
        let (nothing, switched) = (|()| Value::Null, |()| json!({"cancelled": false}));
        match command {
            Prompt { streaming_behavior, message } => self.prompt(message, streaming_behavior).await,
            Steer(message) => self.send(message, Delivery::Steer).await,
            FollowUp(message) => self.send(message, Delivery::FollowUp).await,
            Abort => self.abort_if(|_| true).await,
            AbortBash => self.abort_if(|state| state.batch.as_ref().is_some_and(|batch| batch.by_user)).await,
            AbortRetry => self.abort_if(|state| matches!(state.status(), Status::Waiting(_))).await,
            ClearQueue => {
                let queued = session.dequeue().await?;
                let texts = |steering| {
                    let wanted = queued.iter().filter(|prompt| (prompt.delivery == Delivery::Steer) == steering);
                    wanted.map(|prompt| Content::text_of(&prompt.content)).collect::<Value>()
                };
                Ok(json!({"steering": texts(true), "followUp": texts(false)}))
            }
            Compact { custom_instructions } => self.compact(custom_instructions).await,
            Bash { command, exclude_from_context } => self.bash(command, exclude_from_context != Some(true)).await,
            NewSession | SwitchSession { .. } | Fork { .. } | Clone | ListSessions if self.current().is_guest => {
                Err(Error::Usage("a server's sessions are listed, made and forked through their own routes".into()))
            }
            NewSession => self.switch_to_new().await.map(switched),
            SwitchSession { session_path } => self
                .switch(Target::Existing(crate::places::find_aside(self.home(), &session_path).await?))
                .await
                .map(switched),
            Fork { entry_id } => {
                let message = self.fork_messages().await?.into_iter().find(|message| message["entryId"] == *entry_id);
                self.switch_to_fork(Some(node(&entry_id)?)).await?;
                Ok(json!({"text": message.unwrap_or_default()["text"], "cancelled": false}))
            }
            Clone => self.switch_to_fork(None).await.map(switched),
            SetSessionName { name } => Ok(session.rename(name.trim()).await.map(|()| self.listen()).map(nothing)?),
            SetModel { provider, model_id } => self.set_model(provider, model_id).await,
            CycleModel => self.cycle_model().await,
            SetThinkingLevel { level } => self.set_thinking(level).await.map(|_| Value::Null),
            CycleThinkingLevel => self.cycle_thinking().await,
            SetSteeringMode { mode } => self.set(json!({"steeringMode": mode})).await,
            SetFollowUpMode { mode } => self.set(json!({"followUpMode": mode})).await,
            SetAutoCompaction { enabled } => self.set(json!({"compaction": {"enabled": enabled}})).await,
            SetAutoRetry { enabled } => self.set(json!({"retry": {"enabled": enabled}})).await,
            GetState { commands } => self.state(commands).await,
            GetSessionStats => self.stats().await,
            GetMessages { turns } => Ok(json!({"messages": self.messages(turns.unwrap_or(usize::MAX)).await?})),
            GetEntries { since } => {
                self.entries(since).await.map(|(entries, leaf)| json!({"entries": entries, "leafId": leaf}))
            }
            GetForkMessages => Ok(json!({"messages": self.fork_messages().await?})),
            GetLastAssistantText => self.last_assistant_text().await,
            GetCommands => Ok(json!({"commands": self.reload().await?.commands()})),
            GetAvailableModels => self.available_models(),
            GetAvailableThinkingLevels => Ok(json!({"levels": self.reload().await?.endpoint.levels()})),
            ExportHtml { output_path } => Ok(json!({"path": self.export(output_path, Format::Html).await?})),

            Interrupt => self.stop().await.map(nothing),
            Delivered => Ok(session.mark_delivered().await.map(nothing)?),
            Signal { name, payload } => Ok(session.signal(name, payload).await.map(nothing)?),
            GetOutline => self.reader().await?.as_ref().map_or(Ok(json!({"nodes": []})), crate::tree::outline),
            ListSessions => self.others(),
            OfPlugin { name, args, answers } => {
                match self.assembly().as_ref().and_then(|known| known.plugin_with(&name)) {
                    Some(plugin) => plugin.command(&name, &args, &answers).await,
                    None => Err(Error::Usage(format!("no plugin has the command /{name}"))),
                }
            }
            Export { output_path } => {
                let is_report = output_path.as_ref().is_none_or(|path| path.ends_with(".html"));
                Ok(
                    json!({"path": self.export(output_path, if is_report { Format::Html } else { Format::Bundle }).await?}),
                )
            }
            Resume => {
                self.reload().await?;
                Ok(session.resume().await.map(nothing)?)
            }
            Reload => {
                crate::extensions::mcp::disconnect();
                let Assembly { resources, plugins, .. } = &*self.reload().await?;
                let counts = [
                    (resources.context_files.len(), "context file"),
                    (resources.skills.len(), "skill"),
                    (plugins.len(), "plugin"),
                ];
                Ok(json!({"loaded": counts.map(|(count, noun)| crate::text::count(count, noun)).join(", ")}))
            }
            Audit { text: true, key } => self.audit_text(key.as_deref()).await,
            Audit { .. } => self.audit().await,
            Resolve { verdict, reply } => self.answer(Decision::Resolve(verdict), reply).await,
            Approve(reply) => self.answer(Decision::Approve, reply).await,
            Deny(reply) => self.answer(Decision::Deny, reply).await,
            Navigate { target_id, summarize } => Ok(session
                .jump(target_id.as_deref().map(node).transpose()?, summarize == Some(true))
                .await
                .map(nothing)?),
            Undo { call, since, after, last_run, dry_run } => {
                let run = self.read(|state| state.run.as_ref().map_or(0, |run| run.seq)).await?;
                let after = after.as_deref().map(node).transpose()?.or(last_run.then_some(run));
                let scope = call.map(Scope::Call).or(since.map(Scope::Since)).or(after.map(Scope::After));
                let scope = scope
                    .ok_or_else(|| Error::Usage("undo needs one of `call`, `since`, `after` and `lastRun`".into()))?;
                if dry_run {
                    return self.preview_undo(&scope).await;
                }
                let (report, files, failures) = self.undo(&scope, false).await?;
                Ok(json!({"report": report, "files": files, "failures": failures}))
            }
            Unknown => Err(Error::Usage(format!("Unknown command: {}", json["type"].as_str().unwrap_or_default()))),
        }
    }

    async fn prompt(&self, mut message: Message, while_busy: Option<WhileBusy>) -> Result<Value> {
        let (assembly, command) = (self.assembly(), crate::context::command_in(&message.message));
        if let Some((name, rest)) = command
            && let Some(plugin) = assembly.as_ref().and_then(|assembly| assembly.plugin_with(name))
        {
            if message.request_id.is_some() {
                return Err(Error::Usage("a plugin's command is not journaled, so it cannot take a requestId".into()));
            }
            let answer = plugin.command(name, rest, &[]).await?;
            let Some(prompt) = answer["prompt"].as_str() else {
                return Ok(json!({"disposition": "handled", "answer": answer}));
            };
            message.message = prompt.into();
        }
        let delivery = match (self.session().activity().await?.0, while_busy) {
            (true, Some(WhileBusy::Steer)) => Delivery::Steer,
            (true, Some(WhileBusy::FollowUp)) => Delivery::FollowUp,
            // Clients match Pi's opening words.
            (true, None) => {
                return Err(Error::Busy(
                    "Agent is already processing. To queue the message, set streamingBehavior to steer or followUp."
                        .into(),
                ));
            }
            (false, _) => self.reload().await.map(|_| Delivery::Replace)?,
        };
        self.send(message, delivery).await
    }

    pub(crate) async fn submission(
        &self,
        Message { message, images, request_id }: Message,
        delivery: Delivery,
    ) -> Result<Submission> {
        let assembly = match self.assembly() {
            Some(assembly) => assembly,
            None => self.reload().await?,
        };
        let expanded = assembly.resources.expand(&message)?;
        let mut content = vec![Content::Text(expanded.unwrap_or(message))];
        for image in images.unwrap_or_default() {
            let image = images::fit(&unbase64(&image.data)?[..]);
            content.push(image.map_err(|error| Error::Usage(format!("cannot use an image: {error}")))?);
        }
        Ok(Submission { messages: vec![content], delivery, request_id })
    }

    async fn send(&self, message: Message, delivery: Delivery) -> Result<Value> {
        let admission = self.session().submit(self.submission(message, delivery).await?).await?;
        self.listen();
        Ok(json!({"disposition": disposition(admission)}))
    }

    async fn abort_if(&self, applies: fn(&State) -> bool) -> Result<Value> {
        if self.read(applies).await? {
            self.session().cancel().await?;
            // The owner may close the session as soon as it is at rest.
            self.session().rest().await.ok();
        }
        Ok(Value::Null)
    }

    async fn compact(&self, focus: Option<String>) -> Result<Value> {
        self.stop().await?;
        self.session().compact(focus).await?;
        let look = |State { context, .. }: &State| match context.turns.first().map(|turn| &turn.said) {
            Some(Said::Summary(summary)) => {
                let mut result = messages::compaction(summary);
                result["estimatedTokensAfter"] = context.tokens().into();
                result
            }
            _ => Value::Null,
        };
        self.read(look).await
    }

    async fn bash(&self, command: String, told: bool) -> Result<Value> {
        if self.assembly().is_none() {
            self.configure_for_winding_down().await?;
        }
        let outcomes = self.act(vec![("bash".into(), json!({"command": command}))], told).await?;
        let (_, outcome) =
            outcomes.first().ok_or_else(|| Error::Held("the command has no result yet; see the audit".into()))?;
        let details = messages::details(&outcome.output).unwrap_or_default();
        Ok(json!({"output": outcome.output.as_text(), "exitCode": details["exitCode"],
            "cancelled": outcome.state == CallState::Cancelled, "truncated": details["truncated"] == true}))
    }

    /// Gives the path that was written.
    async fn export(&self, path: Option<String>, format: Format) -> Result<String> {
        let path = path.unwrap_or_else(|| format!("oncely-{}.html", crate::text::short(self.header().id)));
        let reader = self.reader().await?.ok_or_else(|| Error::Usage("the session is still empty".into()))?;
        let target = crate::config::locate(&self.home().cwd, path.as_ref());
        export::write_whole(&target, |out| format.write(self.home(), &reader, None, out)).map(|()| path)
    }

    async fn answer(&self, decision: Decision, Reply { key, by, note }: Reply) -> Result<Value> {
        let by = by.unwrap_or_else(crate::commands::control::whoami);
        self.session().answer(Answer { key, decision, by, note }).await?;
        Ok(Value::Null)
    }
}
