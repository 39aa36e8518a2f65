//! A session as the entries of one of Pi's session files.

use std::collections::HashMap;
use std::io::Write;
use std::sync::Arc;

use oncely_engine::{CallState, Entry, Millis, Node, Outcome, Record, Reply, Seq};
use serde_json::{Value, json};

use super::messages::{self, entry_id};
use crate::reader::Reader;
use crate::{Error, Result, text};

/// Set in the id of the second entry that one record gives.
const SECOND: Seq = 1 << 31;

pub(crate) fn write(reader: &Reader, out: &mut dyn Write) -> Result<()> {
    let state = reader.state()?;
    let (mut last, mut line) = (Value::Null, |value: &Value| writeln!(out, "{value}").map_err(Error::output));
    line(&messages::session_header(&state.header, state.created))?;
    let leaf = entries(reader, |entry| line(&entry).map(|()| last = entry))?;
    // Pi takes the last line for the leaf.
    let marker = json!({"type": "session_info", "id": entry_id(state.seq + 1), "parentId": leaf, "timestamp": text::iso(state.updated),
        "name": state.label.as_ref().or(state.header.name.as_ref()).map_or("", String::as_str)});
    if last["id"] != json!(leaf) || marker["name"] != "" { line(&marker) } else { Ok(()) }
}

/// Gives each entry to `each`, and then the id of the leaf.
pub(crate) fn entries(reader: &Reader, each: impl FnMut(Value) -> Result<()>) -> Result<Option<String>> {
    let mut chain = Chain { each, ends: HashMap::new(), node: None, open: None };
    for entry in reader.entries()? {
        let (cursor, Entry { at, record }) = entry?;
        match record {
            Record::Node { parent, node } => chain.add_node(cursor.seq, at, parent, node)?,
            Record::Settled { call, outcome, .. } => chain.settle(call.index, (cursor.seq, at, outcome))?,
            Record::Jumped(to) => chain.node = to,
            _ => {}
        }
    }
    Ok(chain.leaf())
}

type Settled = (Seq, Millis, Outcome);
type Results = Vec<Option<Settled>>;

struct Chain<F> {
    each: F,
    /// The last entry that each node gave, which is what its children follow.
    ends: HashMap<Seq, Option<Seq>>,
    node: Option<Seq>,
    /// Calls that wait for their results, and for the user's own whether the model was told.
    open: Option<(Arc<Reply>, Results, Option<bool>)>,
}

impl<F: FnMut(Value) -> Result<()>> Chain<F> {
    fn end_of(&self, node: Option<Seq>) -> Option<Seq> {
        *self.ends.get(&node?)?
    }

    fn leaf(&self) -> Option<String> {
        self.end_of(self.node).map(entry_id)
    }

    fn push(&mut self, kind: &str, id: Seq, at: Millis, fields: Value) -> Result<()> {
        let mut entry = json!({"type": kind, "id": entry_id(id), "parentId": self.leaf(), "timestamp": text::iso(at)});
        crate::config::merge(&mut entry, &fields);
        self.ends.extend(self.node.map(|node| (node, Some(id))));
        (self.each)(entry)
    }

    fn add_node(&mut self, seq: Seq, at: Millis, parent: Option<Seq>, node: Node) -> Result<()> {
        self.ends.insert(seq, self.end_of(parent));
        self.node = Some(seq);
        let told = if let Node::Action { told, .. } = node { Some(told) } else { None };
        self.open = node.reply().map(|reply| (reply.clone(), vec![None; reply.calls().count()], told));
        match node {
            Node::Instructions(instructions) => {
                self.push("message", seq, at, json!({"message": messages::system(&instructions, at)}))
            }
            Node::User { content, .. } => {
                self.push("message", seq, at, json!({"message": messages::user(&content, at)}))
            }
            Node::Reply(reply) => self.push("message", seq, at, json!({"message": messages::assistant(&reply, at)})),
            Node::Model(choice) => {
                self.push(
                    "model_change",
                    seq,
                    at,
                    json!({"provider": choice.model.provider, "modelId": choice.model.id}),
                )?;
                self.push("thinking_level_change", seq | SECOND, at, json!({"thinkingLevel": choice.thinking}))
            }
            Node::Notice(notice) => self.push(
                "custom_message",
                seq,
                at,
                json!({"customType": "oncely", "content": notice, "display": true}),
            ),
            Node::Summary(summary) => self.push("compaction", seq, at, messages::compaction(&summary)),
            Node::Action { .. } => self.push("custom", seq, at, json!({"customType": "oncely-action"})),
        }
    }

    fn settle(&mut self, index: usize, settled: Settled) -> Result<()> {
        self.open
            .iter_mut()
            .filter_map(|(_, results, _)| results.get_mut(index))
            .for_each(|slot| *slot = Some(settled.clone()));
        let Some((reply, results, told)) = self.open.take_if(|(_, results, _)| results.iter().all(Option::is_some))
        else {
            return Ok(());
        };
        for (call, (seq, at, Outcome { output, state, .. })) in reply.calls().zip(results.into_iter().flatten()) {
            let message = match told {
                None => messages::tool_result(call.id, call.name, &output, at),
                Some(told) => {
                    let (args, details) =
                        (messages::arguments(call.args), messages::details(&output).unwrap_or_default());
                    let command = args["command"]
                        .as_str()
                        .map_or_else(|| oncely_engine::label(call.name, call.args), String::from);
                    json!({"role": "bashExecution", "command": command, "output": output.as_text(), "exitCode": details["exitCode"],
                        "cancelled": state == CallState::Cancelled, "truncated": details["truncated"] == true, "excludeFromContext": !told, "timestamp": at})
                }
            };
            self.push("message", seq, at, json!({"message": message}))?;
        }
        Ok(())
    }
}
