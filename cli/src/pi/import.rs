//! Reading the session files of Pi and rpi into records.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use oncely_engine::{
    Block, BlockKind, CallId, CallState, End, Entry, Header, Millis, ModelChoice, ModelId, Node, Origin, Outcome,
    Record, Reply, Seq, Source, Stop, Summary, Thinking, Usage, Uuid, id_from,
};
use oncely_tools::{Content, Key, Output};
use serde::Deserialize;
use serde_json::Value;

use crate::reader::unbase64;
use crate::{Error, Result, text};

const READ_ONLY_TOOLS: [&str; 5] = ["read", "grep", "find", "ls", "docs"];

pub(crate) struct Imported {
    pub header: Header,
    pub entries: Vec<Entry>,
}

/// The same file always gives the same entries.
pub(crate) fn read(path: &Path) -> Result<Imported> {
    let damaged = |line: usize, why: &dyn std::fmt::Display| {
        Error::Usage(format!(
            "{}:{line}: {why}; nothing was imported from this file. Mend or delete that line",
            path.display()
        ))
    };
    let text =
        crate::config::read_text(path)?.ok_or_else(|| Error::Usage(format!("there is no {}", path.display())))?;
    let mut lines = Vec::new();
    for (number, line) in (1..).zip(text.split_inclusive('\n')) {
        let lenient = || jsonc_parser::parse_to_serde_value::<Option<Value>>(line, &Default::default());
        match serde_json::from_str(line).or_else(|_| lenient()) {
            Ok(None) => {}
            Ok(Some(value @ Value::Object(_))) => lines.push((number, value)),
            // A crash leaves this, and Pi drops it too.
            Err(_) if !line.ends_with('\n') && number > 1 => {
                text::say(format_args!("{}:{number}: left out, since it is cut off", path.display()))
            }
            Err(error) => return Err(damaged(number, error.kind())),
            Ok(Some(_)) => return Err(damaged(number, &"it is not a JSON object")),
        }
    }
    let Some((_, first)) = lines.first().filter(|(_, first)| first["type"] == "session" || first["kind"] == "header")
    else {
        return Err(Error::Usage(format!("{} is not a session of Pi or rpi, or a bundle of Oncely's", path.display())));
    };
    let (given, created) = (string(&first["id"]), time(first));
    // Their ids start with the time, so the first digits of two are often the same.
    let id = id_from(format!("{given} {created}").as_bytes());
    let header = Header { id, name: None, cwd: string(&first["cwd"]).into(), parent: None };
    let tree = Tree::of(&lines[1..]).map_err(|(line, why)| damaged(line, &why))?;
    let mut writer = Writer {
        tree: &tree,
        id,
        at: created,
        entries: Vec::new(),
        leaf: None,
        nodes: HashMap::new(),
        firsts: HashMap::new(),
        choice: None,
    };
    writer.record(Record::Created(header.clone()));
    writer.record(Record::RunStarted(Origin { digest: blake3::hash(id.as_bytes()), request_id: None }));
    for (number, entry) in &tree.entries {
        writer.add(entry).map_err(|error| damaged(*number, &error))?;
    }
    Ok(Imported { header, entries: writer.finish(given) })
}

fn string(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn time(entry: &Value) -> Millis {
    let written = || string(&entry["timestamp"]).parse::<jiff::Timestamp>().ok()?.as_millisecond().try_into().ok();
    entry["timestamp"].as_u64().or(entry["createdAt"].as_u64()).or_else(written).unwrap_or(0)
}

#[derive(Default)]
struct Tree<'a> {
    entries: Vec<(usize, &'a Value)>,
    by_id: HashMap<&'a str, &'a Value>,
    leaf: Option<&'a str>,
    name: Option<&'a str>,
    /// Each tool result, under its reply's id and its call's.
    results: HashMap<(&'a str, &'a str), &'a Value>,
    /// The edits that hold at the leaf. A null hides its target.
    edits: HashMap<&'a str, &'a Value>,
}

impl<'a> Tree<'a> {
    fn of(lines: &'a [(usize, Value)]) -> Result<Self, (usize, &'static str)> {
        let mut tree = Self::default();
        for (number, line) in lines {
            match (line["kind"].as_str().filter(|_| line["type"] != "usage"), line["id"].as_str()) {
                (Some("lane"), _) => tree.leaf = line["leafId"].as_str(),
                (Some("fact"), _) => tree.name = line["name"].as_str().or(tree.name),
                (Some("record"), _) => {}
                (_, None) => return Err((*number, "the entry has no id (let Pi open a file of version 1 first)")),
                _ if line["parentId"].as_str().is_some_and(|parent| !tree.by_id.contains_key(parent)) => {
                    return Err((*number, "the entry follows one that the file does not have"));
                }
                (_, Some(id)) if tree.by_id.insert(id, line).is_some() => {
                    return Err((*number, "an earlier entry has this id"));
                }
                (_, id) => {
                    tree.entries.push((*number, line));
                    (tree.leaf, tree.name) =
                        (id, line["name"].as_str().filter(|_| line["type"] == "session_info").or(tree.name));
                }
            }
        }
        for (_, result) in tree.entries.iter().filter(|(_, entry)| entry["message"]["role"] == "toolResult") {
            let reply = tree.path(result["id"].as_str()).find(|entry| entry["message"]["role"] == "assistant");
            tree.results
                .extend(reply.map(|reply| ((string(&reply["id"]), string(&result["message"]["toolCallId"])), *result)));
        }
        let edits: Vec<_> = tree.path(tree.leaf).filter(|entry| entry["type"] == "context_edit").collect();
        tree.edits = edits.into_iter().rev().map(|edit| (string(&edit["targetId"]), &edit["replacement"])).collect();
        Ok(tree)
    }

    /// From `from` up to its root.
    fn path(&self, from: Option<&str>) -> impl Iterator<Item = &'a Value> {
        let first = from.and_then(|id| self.by_id.get(id).copied());
        std::iter::successors(first, |entry| self.by_id.get(entry["parentId"].as_str()?).copied())
    }

    fn is_hidden(&self, entry: &Value) -> bool {
        self.edits.get(string(&entry["id"])).is_some_and(|replacement| replacement.is_null())
    }

    /// An entry's content, as edited.
    fn content(&self, entry: &'a Value) -> &'a Value {
        let holder = self.edits.get(string(&entry["id"])).copied().filter(|replacement| !replacement.is_null());
        let holder = holder.unwrap_or(entry.get("message").unwrap_or(entry));
        holder.get("content").unwrap_or(holder)
    }
}

struct Writer<'a> {
    tree: &'a Tree<'a>,
    id: Uuid,
    at: Millis,
    entries: Vec<Entry>,
    leaf: Option<Seq>,
    /// The node that each entry's children follow.
    nodes: HashMap<&'a str, Option<Seq>>,
    /// The first record that each entry gave, or that came after it.
    firsts: HashMap<&'a str, Seq>,
    choice: Option<ModelChoice>,
}

impl<'a> Writer<'a> {
    fn record(&mut self, record: Record) -> Seq {
        self.entries.push(Entry { at: self.at, record });
        self.entries.len() as Seq
    }

    fn move_to(&mut self, node: Option<Seq>) {
        if std::mem::replace(&mut self.leaf, node) != node {
            self.record(Record::Jumped(node));
        }
    }

    fn node_of(&self, id: Option<&str>) -> Option<Seq> {
        *self.nodes.get(id?)?
    }

    fn add(&mut self, entry: &'a Value) -> Result<()> {
        let (id, parent, message) = (string(&entry["id"]), self.node_of(entry["parentId"].as_str()), &entry["message"]);
        self.at = time(entry).max(self.at);
        self.firsts.insert(id, self.entries.len() as Seq + 1);
        self.nodes.insert(id, parent);
        let Some(node) = self.node(entry)? else { return Ok(()) };
        let reply = node.reply().cloned();
        self.move_to(parent);
        let seq = self.record(Record::Node { parent, node });
        self.leaf = Some(seq);
        // What Pi keeps from the model stays in the journal, as a branch that ends there.
        let is_dropped = matches!(string(&message["stopReason"]), "error" | "aborted");
        if !is_dropped && !self.tree.is_hidden(entry) {
            self.nodes.insert(id, Some(seq));
        }
        for (index, call) in reply.iter().flat_map(|reply| reply.calls()).enumerate() {
            let (state, output) = match self.tree.results.get(&(id, call.id)) {
                _ if message["role"] == "bashExecution" => {
                    let is_error = message["exitCode"] != 0;
                    (
                        if is_error { CallState::Failed } else { CallState::Done },
                        Output { is_error, ..Output::text(string(&message["output"])) },
                    )
                }
                Some(result) => self.result(result)?,
                None if is_dropped || READ_ONLY_TOOLS.contains(&call.name) => {
                    (CallState::Cancelled, Output::error("The call has no result."))
                }
                None => (
                    CallState::InDoubt,
                    Output::error(
                        "The outcome is unknown: no result was recorded. Check what it did before you repeat it.",
                    ),
                ),
            };
            let key = Key(blake3::hash(format!("{} {id} {index}", self.id).as_bytes()));
            let outcome = Outcome { state, source: Source::Tool, output: Arc::new(output), shown: None };
            self.record(Record::Settled { call: CallId { reply: seq, index }, key, outcome });
        }
        Ok(())
    }

    fn result(&self, entry: &'a Value) -> Result<(CallState, Output)> {
        let (message, hidden) = (&entry["message"], self.tree.is_hidden(entry));
        let content =
            if hidden { vec![Content::Text("(left out)".into())] } else { content(self.tree.content(entry))? };
        let (details, is_error) = (message.get("details").map(Value::to_string), message["isError"] == true);
        Ok((if is_error { CallState::Failed } else { CallState::Done }, Output { content, details, is_error }))
    }

    fn node(&mut self, entry: &'a Value) -> Result<Option<Node>> {
        let (message, said) = (&entry["message"], self.tree.content(entry));
        Ok(match (string(&entry["type"]), string(&message["role"])) {
            ("message", "user") => Some(Node::User { content: content(said)?, queued: None }),
            ("message", "assistant") => Some(Node::Reply(Arc::new(reply(message, said)))),
            ("message", "bashExecution") => {
                let call = block(
                    &serde_json::json!({"type": "toolCall", "name": "bash", "arguments": {"command": message["command"]}}),
                );
                let calls = Arc::new(Reply { blocks: call.into_iter().collect(), ..reply(&Value::Null, &Value::Null) });
                Some(Node::Action { calls, told: message["excludeFromContext"] != true })
            }
            ("custom_message", _) | ("message", "custom") => {
                Some(Node::Notice(Content::text_of(&content(said)?).into()))
            }
            ("branch_summary", _) => Some(Node::Notice(string(&entry["summary"]).into())),
            ("model_change", _) => {
                let model = ModelId {
                    provider: string(&entry["provider"]).into(),
                    id: string(&entry["modelId"]).into(),
                    api: String::new(),
                };
                let thinking = self.choice.as_ref().map_or(Thinking::default(), |choice| choice.thinking);
                Some(Node::Model(self.choice.insert(ModelChoice { model, thinking }).clone()))
            }
            ("thinking_level_change", _) => self.choice.as_mut().map(|choice| {
                choice.thinking = Thinking::named(string(&entry["thinkingLevel"])).unwrap_or(choice.thinking);
                Node::Model(choice.clone())
            }),
            ("compaction", _) => {
                // rpi repeats the messages that stay instead of naming the first.
                let tail = entry["retainedTail"].as_array().map_or(0, Vec::len);
                let kept =
                    self.tree.path(entry["id"].as_str()).filter(|entry| entry["type"] == "message").take(tail).last();
                let first = entry["firstKeptEntryId"].as_str().or(kept.unwrap_or(entry)["id"].as_str());
                let kept_from =
                    first.and_then(|id| self.firsts.get(id)).copied().unwrap_or(self.entries.len() as Seq + 1);
                let (text, tokens_before) =
                    (string(&entry["summary"]).into(), entry["tokensBefore"].as_u64().unwrap_or(0));
                Some(Node::Summary(Summary {
                    text,
                    facts: String::new(),
                    kept_from,
                    tokens_before,
                    usage: usage(&entry["usage"]),
                }))
            }
            _ => None,
        })
    }

    fn finish(mut self, given_id: &str) -> Vec<Entry> {
        self.move_to(self.node_of(self.tree.leaf));
        let spoken: HashSet<_> = ["user", "assistant", "toolResult"].into();
        let last = self
            .tree
            .path(self.tree.leaf)
            .map(|entry| &entry["message"])
            .find(|message| spoken.contains(string(&message["role"])));
        self.record(Record::RunEnded(match last.map(|message| string(&message["stopReason"])) {
            Some("stop") => End::Done,
            Some("aborted") | None => End::Cancelled,
            Some(_) => End::Failed("it was unfinished when it was imported".into()),
        }));
        self.record(Record::Delivered);
        let name = self.tree.name.or(Some(given_id).filter(|id| id.parse::<Uuid>().is_err()));
        name.map(|name| self.record(Record::Named(name.into())));
        self.entries
    }
}

fn content(value: &Value) -> Result<Vec<Content>> {
    let part = |block: &Value| match string(&block["type"]) {
        "image" => Ok(Content::Image {
            mime: string(&block["mimeType"]).into(),
            data: unbase64(string(&block["data"]))?.into(),
        }),
        _ => Ok(Content::Text(string(&block["text"]).into())),
    };
    value
        .as_array()
        .map_or_else(|| Ok(vec![Content::Text(string(value).into())]), |blocks| blocks.iter().map(part).collect())
}

fn block(block: &Value) -> Option<Block> {
    let (kind, text, signature) = match string(&block["type"]) {
        "text" => (BlockKind::Text, string(&block["text"]).into(), "textSignature"),
        "thinking" if block["redacted"] == true => (BlockKind::RedactedThinking, "".into(), "thinkingSignature"),
        "thinking" => (BlockKind::Thinking, string(&block["thinking"]).into(), "thinkingSignature"),
        "toolCall" => {
            let kind = BlockKind::Call { id: string(&block["id"]).into(), name: string(&block["name"]).into() };
            (kind, block["arguments"].to_string().into(), "thoughtSignature")
        }
        _ => return None,
    };
    Some(Block { kind, text, signature: string(&block[signature]).into() })
}

fn reply(message: &Value, content: &Value) -> Reply {
    let field = |name: &str| string(&message[name]).to_owned();
    let plain =
        content.as_str().map(|text| Block { kind: BlockKind::Text, text: text.into(), signature: String::new() });
    let stop = match string(&message["stopReason"]) {
        "length" => Stop::Length,
        "error" | "aborted" => Stop::Aborted,
        _ => Stop::End,
    };
    Reply {
        model: ModelId { provider: field("provider"), id: field("model"), api: field("api") },
        blocks: content.as_array().into_iter().flatten().filter_map(block).chain(plain).collect(),
        stop,
        usage: usage(&message["usage"]),
        id: message["responseId"].as_str().map(String::from),
    }
}

fn usage(usage: &Value) -> Usage {
    Usage {
        tokens: Deserialize::deserialize(usage).unwrap_or_default(),
        reasoning: usage["reasoning"].as_u64().unwrap_or(0),
        cost: Deserialize::deserialize(&usage["cost"]).unwrap_or_default(),
        // The counts include another program's system prompt, so they must not correct our own estimate.
        estimated: true,
    }
}
