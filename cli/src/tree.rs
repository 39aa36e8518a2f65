//! The session tree, as labels.

use oncely_engine::{Entry, Millis, Node, Record, Seq, label};
use oncely_tools::Content;

use crate::text;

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
