//! Moving between sessions and within one's tree.

use serde_json::{Value, json};

use super::editor::Input;
use super::view::View;
use super::{App, items, string};
use crate::{Result, text};

/// How much of a reopened conversation is shown.
const REPLAYED_TURNS: usize = 10;

impl App {
    async fn replay(&self) -> Result<()> {
        let answer = self.ask(json!({"type": "get_messages", "turns": REPLAYED_TURNS})).await?;
        View::new(self.screen.clone(), true).replay(items(&answer["messages"]));
        self.refresh().await;
        Ok(())
    }

    /// Shows where the current session stands, and goes on with it if it was interrupted.
    pub(super) async fn take_up(&self) -> Result<()> {
        self.replay().await?;
        let state = self.tell("get_state").await?;
        match string(&state["status"]) {
            "interrupted" => self.tell("resume").await.map(drop),
            "running" | "waiting" => {
                let events = [&[json!({"type": "agent_start"})], items(&state["running"])].concat();
                self.inputs.send(Input::Missed(events)).ok();
                Ok(())
            }
            "held" => self.answer_holds().await,
            _ => Ok(()),
        }
    }

    pub(super) async fn pick_session(&self, wanted: &str) -> Result<()> {
        let wanted = if wanted.is_empty() {
            let listed = self.tell("list_sessions").await?;
            let describe = |session: &Value| {
                let name = session["name"].as_str().map(|name| format!("[{name}] ")).unwrap_or_default();
                let updated = crate::commands::audit::moment(string(&session["updated"])).unwrap_or(0);
                let [id, status, prompt] = ["id", "status", "prompt"].map(|field| string(&session[field]));
                format!("{}  {}  {status:11}  {name}{prompt}", &text::local_time(updated)[5..16], text::short(id))
            };
            let used: Vec<_> = items(&listed["sessions"])
                .iter()
                .filter(|it| it["status"] != "new" || it["name"].is_string())
                .collect();
            let options: Vec<_> = used.iter().copied().map(describe).collect();
            let Some(choice) = self.screen.choose("Which session?", &options, 0).await else { return Ok(()) };
            used[choice]["id"].clone()
        } else {
            wanted.into()
        };
        self.ask(json!({"type": "switch_session", "sessionPath": wanted})).await?;
        self.take_up().await
    }

    pub(super) async fn fork(&self) -> Result<()> {
        let messages = self.tell("get_fork_messages").await?["messages"].take();
        let options: Vec<_> =
            items(&messages).iter().map(|message| text::brief(string(&message["text"]), 200)).collect();
        let Some(choice) =
            self.screen.choose("Fork before which message?", &options, options.len().saturating_sub(1)).await
        else {
            return Ok(());
        };
        self.ask(json!({"type": "fork", "entryId": messages[choice]["entryId"]})).await?;
        self.screen.note("This is now a fork. Files are as they were.");
        self.screen.put_back([string(&messages[choice]["text"]).into()]);
        self.replay().await
    }

    pub(super) async fn tree(&self) -> Result<()> {
        let outline = self.tell("get_outline").await?;
        let label = |node: &Value| {
            let [indent, kind, label] = ["indent", "kind", "label"].map(|field| string(&node[field]));
            format!("{} {indent}{kind}: {label}", if node["current"] == true { "•" } else { " " })
        };
        let nodes = items(&outline["nodes"]);
        let (options, here) =
            (Vec::from_iter(nodes.iter().map(label)), nodes.iter().rposition(|node| node["current"] == true));
        let Some(choice) = self.screen.choose("Go on from where?", &options, here.unwrap_or(0)).await else {
            return Ok(());
        };
        // Choosing a message of one's own is for rewording it.
        let chosen = &nodes[choice];
        let to = &chosen[if chosen["kind"] == "user" { "parentId" } else { "id" }];
        if *to == outline["leafId"] {
            return Ok(());
        }
        let summarise = match super::own_settings(&self.home)?.branch_summary.skip_prompt {
            true => Some(0),
            false => self.screen.choose("Take along a summary of the branch that you leave?", &["no", "yes"], 0).await,
        };
        let Some(summarise) = summarise else { return Ok(()) };
        self.tell("interrupt").await?;
        self.ask(json!({"type": "navigate", "targetId": to, "summarize": summarise == 1})).await?;
        self.screen.note("Moved. The branch that you left stays in /tree and /audit.");
        self.replay().await?;
        let messages = self.tell("get_fork_messages").await?;
        let message = items(&messages["messages"]).iter().find(|message| message["entryId"] == chosen["id"]);
        self.screen.put_back(message.map(|message| string(&message["text"]).into()));
        let undo = json!({"type": "undo", "after": to.as_str().unwrap_or("0")});
        self.offer_undo(undo, "Put the files back as they were at that point?", false).await
    }

    pub(super) async fn offer_undo(&self, undo: Value, question: &str, say_if_nothing: bool) -> Result<()> {
        let mut dry_run = undo.clone();
        dry_run["dryRun"] = true.into();
        let plan = self.ask(dry_run).await?;
        if plan["files"] == 0 {
            if say_if_nothing {
                self.screen.note(format_args!("{}There is no file to put back.", string(&plan["report"])));
            }
            return Ok(());
        }
        self.screen.note(string(&plan["report"]));
        if self.screen.choose(question, &["no", "yes"], 0).await == Some(1) {
            let files = self.ask(undo).await?["files"].as_u64().unwrap_or(0);
            self.screen.note(format_args!("{} put back.", text::count(files as usize, "file")));
        }
        Ok(())
    }
}
