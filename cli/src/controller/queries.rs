//! The commands that only look at the session.

use oncely_engine::{Node, Record, Said, State};
use oncely_tools::Content;
use serde_json::{Value, json};

use super::{Controller, choices};
use crate::commands::audit::summary::Summary;
use crate::commands::audit::{Audit, each_call_of_family, to_json};
use crate::config::settings::QueueMode;
use crate::pi::{messages, session_file};
use crate::reader::Reader;
use crate::{Error, Result, text};

impl Controller {
    /// `None` while the session has no records.
    pub(crate) async fn reader(&self) -> Result<Option<Reader>> {
        let (session, exists) = (self.session(), self.read(|state| state.seq > 0).await?);
        Ok(exists.then(|| Reader::of(session.store(), session.id())))
    }

    fn file(&self) -> Option<String> {
        self.is_on_disk().then(|| self.session().store().path().to_string_lossy().into())
    }

    pub(super) async fn state(&self, with_commands: bool) -> Result<Value> {
        let ((busy, compacting), assembly) = (self.session().activity().await?, self.assembly());
        let look = move |state: &State| {
            let first = state.calls().find(|call| call.outcome.is_none() && call.hold.is_none() && busy);
            let running = Vec::from_iter(first.map(|call| {
                json!({"type": "tool_execution_start", "toolCallId": call.provider_id,
                "toolName": call.tool, "args": messages::arguments(&call.args)})
            }));
            let count = |said: &Said| if let Said::Reply(_, results) = said { 1 + results.len() } else { 1 };
            json!({"isStreaming": busy && state.active_run().is_some(), "isCompacting": compacting,
                "sessionId": state.header.id, "sessionName": state.label.as_ref().or(state.header.name.as_ref()),
                "messageCount": state.context.turns.iter().map(|turn| count(&turn.said)).sum::<usize>(),
                "pendingMessageCount": state.queue.len(), "status": text::status_word(&state.status(), busy),
                "holds": messages::holds(state), "running": running,
                "hasWork": super::has_work(state), "cwd": state.header.cwd.to_string_lossy(),
                "contextTokens": state.context.tokens(), "cost": state.usage.cost.total()})
        };
        let mut state = self.read(look).await?;
        state["sessionFile"] = self.file().into();
        if let Some(assembly) = assembly {
            let (rules, mode) =
                (&assembly.rules, |all| json!(if all { QueueMode::All } else { QueueMode::OneAtATime }));
            (state["model"], state["thinkingLevel"]) =
                (choices::describe(&assembly.endpoint), json!(assembly.thinking));
            (state["steeringMode"], state["followUpMode"]) = (mode(rules.steer_all), mode(rules.follow_up_all));
            state["autoCompactionEnabled"] = rules.compaction.enabled.into();
            state["commands"] = with_commands.then(|| assembly.commands()).into();
        }
        state.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
        Ok(state)
    }

    pub(super) async fn stats(&self) -> Result<Value> {
        let (used, cost, context) =
            self.read(|state| (state.usage.tokens, state.usage.cost.total(), state.context.tokens())).await?;
        let (mut user, mut assistant, mut calls, mut results) = (0, 0, 0, 0);
        for entry in self.reader().await?.iter().map(Reader::entries).collect::<Result<Vec<_>>>()?.into_iter().flatten()
        {
            match entry?.1.record {
                Record::Node { node: Node::User { .. }, .. } => user += 1,
                Record::Node { node: Node::Reply(reply), .. } => {
                    (assistant, calls) = (assistant + 1, calls + reply.calls().count())
                }
                Record::Node { node: Node::Action { calls: own, .. }, .. } => results -= own.calls().count() as i64,
                Record::Settled { .. } => results += 1,
                _ => {}
            }
        }
        let (mut tokens, results) = (json!(used), results.max(0));
        tokens["total"] = used.total().into();
        let window = self.assembly().map(|assembly| assembly.endpoint.info.context_window);
        let percent = window.map(|window| context as f64 * 100.0 / window as f64);
        Ok(
            json!({"sessionFile": self.file(), "sessionId": self.header().id, "userMessages": user, "assistantMessages": assistant,
            "toolCalls": calls, "toolResults": results, "totalMessages": user + assistant + results, "tokens": tokens, "cost": cost,
            "contextUsage": {"tokens": context, "contextWindow": window, "percent": percent}}),
        )
    }

    /// The last `most` turns of the conversation as the model has it.
    pub(crate) async fn messages(&self, most: usize) -> Result<Vec<Value>> {
        let look = move |State { context, .. }: &State| {
            let mut all: Vec<_> =
                context.turns[context.turns.len().saturating_sub(most)..].iter().flat_map(messages::turn).collect();
            all.extend(context.open_reply().map(|(at, reply)| messages::assistant(reply, at)));
            all
        };
        self.read(look).await
    }

    pub(super) async fn last_assistant_text(&self) -> Result<Value> {
        let look = |state: &State| {
            state
                .context
                .turns
                .iter()
                .rev()
                .find_map(|turn| if let Said::Reply(reply, _) = &turn.said { Some(reply.text()) } else { None })
        };
        Ok(self.read(look).await?.filter(|text| !text.is_empty()).map_or(json!({}), |text| json!({"text": text})))
    }

    pub(crate) async fn fork_messages(&self) -> Result<Vec<Value>> {
        let (Some(reader), mut found) = (self.reader().await?, Vec::new()) else { return Ok(Vec::new()) };
        for entry in reader.entries()? {
            if let (
                cursor,
                oncely_engine::Entry { record: Record::Node { node: Node::User { content, .. }, .. }, .. },
            ) = entry?
            {
                found.push(json!({"entryId": messages::entry_id(cursor.seq), "text": Content::text_of(&content)}));
            }
        }
        Ok(found)
    }

    /// The entries after `since`, and the leaf's id.
    pub(super) async fn entries(&self, since: Option<String>) -> Result<(Vec<Value>, Option<String>)> {
        let mut entries = Vec::new();
        let collect = |reader: Reader| {
            session_file::entries(&reader, |entry| {
                entries.push(entry);
                Ok(())
            })
        };
        let leaf = self.reader().await?.map(collect).transpose()?.flatten();
        if let Some(since) = since {
            let at = entries.iter().position(|entry| entry["id"] == *since);
            entries.drain(..=at.ok_or_else(|| Error::Usage(format!("Entry not found: {since}")))?);
        }
        Ok((entries, leaf))
    }

    pub(super) async fn audit_text(&self, key: Option<&str>) -> Result<Value> {
        let mut text = Vec::new();
        self.reader()
            .await?
            .map(|reader| Audit::of_call(key).print_family(self.home(), reader, &mut text))
            .transpose()?;
        Ok(json!({"text": String::from_utf8_lossy(&text)}))
    }

    pub(super) async fn audit(&self) -> Result<Value> {
        let mut calls = Vec::new();
        if let Some(reader) = self.reader().await? {
            each_call_of_family(&reader, &reader.sub_agents()?, Summary::of(&reader)?.1, |call, below| {
                calls.push(to_json(&call, below.map_or(reader.id, |(child, ..)| child.id), None, false));
                Ok(())
            })?;
        }
        Ok(json!({"calls": calls}))
    }
}

/// The entries as nested JSON text. A long session is too deep for anything that recurses, a `Value` included.
pub(super) fn tree_text(entries: &[Value]) -> String {
    let mut children = std::collections::HashMap::<_, Vec<_>>::new();
    entries.iter().for_each(|entry| children.entry(entry["parentId"].as_str()).or_default().push(entry));
    let (mut text, mut open) = (String::from("["), vec![children.remove(&None).unwrap_or_default().into_iter()]);
    while let Some(siblings) = open.last_mut() {
        match siblings.next() {
            Some(entry) => {
                text += &format!("{}{{\"entry\":{entry},\"children\":[", if text.ends_with('}') { "," } else { "" });
                open.push(children.remove(&entry["id"].as_str()).unwrap_or_default().into_iter());
            }
            None => text += if open.pop().is_some() && open.is_empty() { "]" } else { "]}" },
        }
    }
    text
}
