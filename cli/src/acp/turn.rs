//! One prompt, from the editor's request to its answer.

use std::sync::atomic::Ordering::SeqCst;

use oncely_engine::{End, Rest, Status};
use serde_json::{Value, json};

use super::updates::Updates;
use super::{Agent, Open};
use crate::controller::{Controller, Follower};
use crate::pi::messages;
use crate::{Error, Result, headless, progress};

impl Agent {
    pub(super) async fn prompt(&self, params: &Value) -> Result<Value> {
        let Open { controller, turn, cancelled } = self.session(params)?;
        let _turn = turn.try_lock().map_err(|_| Error::Busy("a prompt is under way; cancel it first".into()))?;
        cancelled.store(false, SeqCst);
        let (mut events, mut updates) = (controller.follow().await?, Updates::of(&controller));
        let sent = controller.command(&command_for(&params["prompt"])).await?;
        if cancelled.load(SeqCst) {
            self.cancel(params).await?;
        }
        if sent["disposition"] == "handled" {
            updates.say(sent["answer"]["say"].as_str().unwrap_or_default());
            return Ok(json!({"stopReason": "end_turn"}));
        }
        let rest = loop {
            let rest = show_until_rest(&controller, &mut events, &mut updates).await?;
            if !matches!(rest.status, Status::Held(_))
                || !self.answer_hold(&controller, &mut events, &mut updates).await?
            {
                break rest;
            }
        };
        let reason = match rest.status {
            Status::Ended(End::Cancelled) => "cancelled",
            Status::Ended(End::Limit(_)) => "max_turn_requests",
            _ => headless::verdict(&controller, &rest).await.map(|()| "end_turn")?,
        };
        controller.session().mark_delivered().await?;
        Ok(json!({"stopReason": reason}))
    }

    pub(super) async fn cancel(&self, params: &Value) -> Result<Value> {
        let Open { controller, cancelled, .. } = self.session(params)?;
        cancelled.store(true, SeqCst);
        controller.command(&json!({"type": "abort"})).await
    }

    /// Says whether the session has moved on.
    async fn answer_hold(&self, controller: &Controller, events: &mut Follower, updates: &mut Updates) -> Result<bool> {
        let Some(hold) = controller.read(messages::holds).await?.into_iter().next() else { return Ok(true) };
        let (question, mut answers) = progress::question(&hold);
        if hold["reason"] != "approval" {
            answers.insert(0, ("later", Value::Null));
        }
        // An editor that allows or rejects by itself must not settle a doubt.
        let option = |(number, (label, command)): (usize, &(&str, Value))| json!({"optionId": number.to_string(), "name": label, "kind": if command["type"] == "approve" { "allow_once" } else { "reject_once" }});
        let options: Value = answers.iter().enumerate().map(option).collect();
        let request =
            json!({"sessionId": controller.header().id, "toolCall": updates.held(&hold, question), "options": options});
        let answer = tokio::select! {
            answer = self.ask("session/request_permission", request) => answer,
            // It was answered or cancelled from elsewhere.
            Some(happened) = async { while let Some(some) = events.next().await { if !some.is_empty() { return Some(some); } } None } => {
                happened.iter().for_each(|event| updates.show(event));
                return Ok(true);
            }
        };
        let chosen =
            answer["outcome"]["optionId"].as_str().and_then(|number| answers.get(number.parse::<usize>().ok()?));
        match chosen.map(|(_, command)| command) {
            Some(Value::Null) => Ok(false),
            Some(command) => controller.command(command).await.map(|_| true),
            // The editor's `session/cancel` may still be on its way. A doubt outlasts it.
            None if answer["outcome"]["outcome"] == "cancelled" && hold["reason"] == "approval" => {
                controller.command(&json!({"type": "abort"})).await.map(|_| true)
            }
            None => Ok(false),
        }
    }
}

async fn show_until_rest(controller: &Controller, events: &mut Follower, updates: &mut Updates) -> Result<Rest> {
    let session = controller.session();
    let mut rest = std::pin::pin!(session.rest());
    loop {
        tokio::select! {
            rest = &mut rest => {
                events.backlog().await.iter().for_each(|event| updates.show(event));
                return Ok(rest?);
            }
            Some(happened) = events.next() => happened.iter().for_each(|event| updates.show(event)),
        }
    }
}

fn command_for(blocks: &Value) -> Value {
    let blocks = || blocks.as_array().into_iter().flatten();
    let words = |block: &Value| match (block["type"].as_str()?, &block["resource"]) {
        ("text", _) => block["text"].as_str().map(String::from),
        ("resource_link", _) => block["uri"].as_str().map(|uri| format!(" {uri} ")),
        ("resource", file) => {
            Some(format!("\n<file name={}>\n{}\n</file>\n", file["uri"], file["text"].as_str().unwrap_or("(not text)")))
        }
        _ => None,
    };
    let (message, images): (String, Value) =
        (blocks().filter_map(words).collect(), blocks().filter(|block| block["type"] == "image").cloned().collect());
    if message.trim() == "/continue" {
        json!({"type": "resume"})
    } else {
        json!({"type": "prompt", "message": message, "images": images})
    }
}
