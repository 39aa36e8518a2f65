//! The session tree, as labels.

use std::collections::{HashMap, HashSet};

use oncely_engine::store::Cursor;
use oncely_engine::{Entry, Millis, Node, Record, Seq, label};
use oncely_tools::Content;
use serde_json::{Value, json};

use crate::pi::messages::entry_id;
use crate::reader::Reader;
use crate::{Result, text};

const LABEL_CHARS: usize = 100;

#[derive(serde::Serialize)]
pub(crate) struct Branch {
    pub id: Seq,
    pub parent: Option<Seq>,
    pub at: Millis,
    pub kind: &'static str,
    pub label: String,
}

impl Branch {
    pub(crate) fn of(id: Seq, Entry { at, record }: &Entry) -> Option<Self> {
        let Record::Node { parent, node } = record else { return None };
        let calls = || {
            node.reply()
                .into_iter()
                .flat_map(|reply| reply.calls())
                .map(|call| label(call.name, call.args))
                .collect::<Vec<_>>()
                .join("; ")
        };
        let (kind, label) = match node {
            Node::Instructions(_) => ("setup", "instructions and tools".into()),
            Node::Model(choice) => ("setup", format!("{}, thinking {}", choice.model, choice.thinking.name())),
            Node::User { content, .. } => ("user", Content::text_of(content).into_owned()),
            Node::Notice(notice) => ("notice", notice.clone()),
            Node::Reply(reply) if reply.calls().next().is_none() => ("answer", reply.text()),
            Node::Reply(_) => ("calls", calls()),
            Node::Summary(summary) => ("summary", summary.text.clone()),
            Node::Action { .. } => ("action", calls()),
        };
        Some(Self { id, parent: *parent, at: *at, kind, label: text::brief(&label, LABEL_CHARS) })
    }
}

/// The nodes from the leaf to the root.
pub(crate) fn current_path(reader: &Reader) -> Result<HashSet<Seq>> {
    let (mut parents, mut leaf) = (HashMap::new(), None);
    for entry in reader.entries()? {
        match entry? {
            (Cursor { seq, .. }, Entry { record: Record::Node { parent, .. }, .. }) => {
                parents.insert(*leaf.insert(seq), parent.filter(|parent| *parent < seq));
            }
            (_, Entry { record: Record::Jumped(to), .. }) => leaf = to,
            _ => {}
        }
    }
    Ok(std::iter::successors(leaf, |node| *parents.get(node)?).collect())
}

/// The tree as a list to choose from, and its leaf.
pub(crate) fn outline(reader: &Reader) -> Result<Value> {
    let branch =
        |entry: Result<(Cursor, Entry)>| entry.map(|(cursor, entry)| Branch::of(cursor.seq, &entry)).transpose();
    let (branches, current) =
        (reader.entries()?.filter_map(branch).collect::<Result<Vec<_>>>()?, current_path(reader)?);
    let node = |(indent, Branch { id, parent, kind, label, .. }): (String, &Branch)| {
        json!({"id": entry_id(*id), "parentId": parent.map(entry_id), "kind": kind, "label": label, "indent": indent,
            "current": current.contains(id)})
    };
    let nodes: Value = rows(&branches).into_iter().map(node).collect();
    Ok(json!({"nodes": nodes, "leafId": current.into_iter().max().map(entry_id)}))
}

/// The nodes worth choosing, depth first, each with its indentation. Only a fork indents.
fn rows(branches: &[Branch]) -> Vec<(String, &Branch)> {
    let (mut nearest, mut children) = (HashMap::new(), HashMap::<_, Vec<_>>::new());
    for branch in branches {
        let parent = branch.parent.and_then(|parent| *nearest.get(&parent)?);
        nearest.insert(branch.id, if branch.kind == "setup" { parent } else { Some(branch.id) });
        children.entry(parent).or_default().extend((branch.kind != "setup").then_some(branch));
    }
    let (mut rows, mut due) = (Vec::new(), vec![(None, 0, false)]);
    while let Some((branch, depth, forks)) = due.pop() {
        let indent = format!("{}{}", "│ ".repeat(depth - usize::from(forks)), if forks { "├ " } else { "" });
        rows.extend(branch.map(|branch| (indent, branch)));
        let next = children.remove(&branch.map(|branch: &Branch| branch.id)).unwrap_or_default();
        let forks = next.len() > 1;
        due.extend(next.into_iter().rev().map(|child| (Some(child), depth + usize::from(forks), forks)));
    }
    rows
}
