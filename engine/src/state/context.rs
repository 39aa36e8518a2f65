//! The live conversation: all that a model is sent.

use std::borrow::Cow;
use std::sync::Arc;

use oncely_tools::{Content, Output};
use serde::{Deserialize, Serialize};

use crate::{FailureKind, Instructions, Millis, ModelChoice, Node, Record, Reply, Seq, Summary};

const BYTES_PER_TOKEN: usize = 4;
const TOKENS_PER_IMAGE: u64 = 1600;
/// What a message costs besides its content.
const TOKENS_PER_MESSAGE: u64 = 8;

pub(crate) fn tokens_in(bytes: usize) -> u64 {
    bytes.div_ceil(BYTES_PER_TOKEN) as u64
}

/// The path from the root of the session tree to its leaf, less what summaries have replaced.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Context {
    /// The system prompt and the tools.
    pub instructions: Arc<Instructions>,
    /// The model in use.
    pub model: Option<ModelChoice>,
    /// The conversation. Every call in it has its result.
    pub turns: Vec<Turn>,
    /// Changes whenever anything but an addition at the end is made, so encoded turns can be kept until then.
    pub epoch: Seq,
    /// Signatures in turns before this one belong to an earlier epoch and must not be sent.
    pub signatures_from: Seq,
    /// Images in turns before this one were refused and must not be sent.
    pub images_from: Seq,
    /// The newest node.
    pub leaf: Option<Seq>,
    /// A reply whose calls are not all settled, with the results so far.
    open: Option<(Turn, Vec<Option<Arc<Output>>>)>,
    /// Whether `open` holds the user's own calls, and if so whether the model is to hear of them.
    action: Option<bool>,
    estimate: u64,
    /// Reported tokens per estimated one.
    correction: Option<f64>,
}

/// A step of the conversation.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Turn {
    /// Its node.
    pub seq: Seq,
    /// When it began.
    pub at: Millis,
    /// What was said.
    pub said: Said,
}

/// The kinds of [`Turn`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Said {
    /// By the user.
    User(Vec<Content>),
    /// By Oncely, in the user's role.
    Notice(String),
    /// By a compaction, in the user's role.
    Summary(Summary),
    /// By the model, with one result per call, in order.
    Reply(Arc<Reply>, Vec<Arc<Output>>),
}

impl Said {
    /// What goes out in the user's role; nothing for a reply.
    pub(crate) fn user_content(&self) -> Cow<'_, [Content]> {
        let text = |text| Cow::Owned(vec![Content::Text(text)]);
        match self {
            Self::User(content) => content.into(),
            Self::Notice(notice) => text(format!("<oncely>\n{notice}\n</oncely>")),
            Self::Summary(Summary { text: summary, facts, .. }) => text(format!(
                "The conversation so far was too long and has been summarised.\n\n<summary>\n{summary}\n</summary>\n\n{facts}"
            )),
            Self::Reply(..) => Cow::Borrowed(&[]),
        }
    }

    /// An estimate from its length alone.
    pub(crate) fn tokens(&self) -> u64 {
        let of_content = |content: &[Content]| {
            let each = content.iter().map(|part| match part {
                Content::Text(text) => tokens_in(text.len()),
                Content::Image { .. } => TOKENS_PER_IMAGE,
            });
            TOKENS_PER_MESSAGE + each.sum::<u64>()
        };
        match self {
            Self::User(_) | Self::Notice(_) | Self::Summary(_) => of_content(&self.user_content()),
            Self::Reply(reply, results) => {
                let blocks = reply.blocks.iter().map(|block| TOKENS_PER_MESSAGE + tokens_in(block.text.len()));
                blocks.chain(results.iter().map(|result| of_content(&result.content))).sum()
            }
        }
    }
}

impl Context {
    /// A conversation of one question and no tools.
    pub fn question(system_prompt: &str, question: String) -> Self {
        let mut context = Self::default();
        context.add(
            1,
            0,
            &Node::Instructions(Arc::new(Instructions { prompt: system_prompt.into(), tools: Vec::new() })),
        );
        context.add(2, 0, &Node::User { content: vec![Content::Text(question)], queued: None });
        context
    }

    /// The newest reply and its time, while some of its calls have no result and it is not yet among the turns.
    pub fn open_reply(&self) -> Option<(Millis, &Reply)> {
        let (Turn { at, said: Said::Reply(reply, _), .. }, _) = self.open.as_ref()? else { return None };
        Some((*at, reply))
    }

    /// The size of the next request: an estimate, corrected by what the provider last reported.
    pub fn tokens(&self) -> u64 {
        self.corrected(self.estimate)
    }

    pub(crate) fn corrected(&self, estimate: u64) -> u64 {
        (estimate as f64 * self.correction.unwrap_or(1.0)) as u64
    }

    /// How much text makes `tokens`.
    pub(crate) fn bytes_in(&self, tokens: u64) -> usize {
        (tokens as f64 / self.correction.unwrap_or(1.0)) as usize * BYTES_PER_TOKEN
    }

    pub(crate) fn apply(&mut self, seq: Seq, at: Millis, record: &Record) {
        if let Record::Node { node, .. } = record {
            self.add(seq, at, node);
        } else if let Record::Settled { call, outcome, .. } = record
            && let Some((turn, results)) = &mut self.open
            && let Some(result) = results.get_mut(call.index).filter(|_| turn.seq == call.reply)
        {
            *result =
                Some(outcome.shown.map_or_else(|| outcome.output.clone(), |bytes| abridged(&outcome.output, bytes)));
            self.close_if_answered();
        } else if let Record::RequestFailed { failure, retry: Some(_), .. } = record {
            if failure.kind == FailureKind::BadImage {
                self.images_from = seq;
            }
            if matches!(failure.kind, FailureKind::BadImage | FailureKind::StaleThinking) {
                self.new_epoch(seq);
            }
        }
    }

    fn add(&mut self, seq: Seq, at: Millis, node: &Node) {
        self.leaf = Some(seq);
        let turn = |said| Turn { seq, at, said };
        match node {
            Node::Instructions(instructions) => {
                self.instructions = instructions.clone();
                self.new_epoch(seq);
            }
            Node::Model(choice) => self.model = Some(choice.clone()),
            Node::User { content, .. } => self.push(turn(Said::User(content.clone()))),
            Node::Notice(notice) => self.push(turn(Said::Notice(notice.clone()))),
            Node::Reply(reply) => {
                let reported = reply.usage.tokens.total() - reply.usage.tokens.output;
                if !reply.usage.estimated && reported > 0 {
                    // Bounded, since some servers count only what their cache did not hold.
                    self.correction = Some((reported as f64 / self.estimate.max(1) as f64).clamp(0.75, 4.0));
                }
                self.begin(turn(Said::Reply(reply.clone(), Vec::new())), reply, None);
            }
            Node::Action { calls, told } => {
                self.begin(turn(Said::Reply(calls.clone(), Vec::new())), calls, Some(*told))
            }
            Node::Summary(summary) => {
                self.turns.retain(|turn| turn.seq >= summary.kept_from && !matches!(turn.said, Said::Summary(_)));
                self.turns.insert(0, turn(Said::Summary(summary.clone())));
                self.new_epoch(seq);
            }
        }
    }

    fn begin(&mut self, turn: Turn, reply: &Reply, action: Option<bool>) {
        (self.open, self.action) = (Some((turn, vec![None; reply.calls().count()])), action);
        self.close_if_answered();
    }

    fn close_if_answered(&mut self) {
        let answered = self.open.take_if(|(_, results)| results.iter().all(Option::is_some));
        let Some((Turn { seq, at, said: Said::Reply(reply, _) }, results)) = answered else { return };
        let results: Vec<_> = results.into_iter().flatten().collect();
        match self.action {
            None => self.push(Turn { seq, at, said: Said::Reply(reply, results) }),
            Some(true) => self.push(Turn { seq, at, said: Said::Notice(crate::wording::user_acted(&reply, &results)) }),
            Some(false) => {}
        }
    }

    fn push(&mut self, turn: Turn) {
        self.estimate += turn.said.tokens();
        self.turns.push(turn);
    }

    /// Signed reasoning is tied to all that came before it, so a change there makes it stale.
    fn new_epoch(&mut self, seq: Seq) {
        (self.epoch, self.signatures_from) = (seq, seq);
        let Instructions { prompt, tools } = &*self.instructions;
        let tools = tools.iter().map(|tool| tool.name.len() + tool.description.len() + tool.parameters.len());
        let turns = self.turns.iter().map(|turn| turn.said.tokens());
        self.estimate = tokens_in(prompt.len() + tools.sum::<usize>()) + turns.sum::<u64>();
    }
}

fn abridged(output: &Output, bytes: usize) -> Arc<Output> {
    let images = output.content.iter().filter(|part| matches!(part, Content::Image { .. })).cloned();
    let text = Content::Text(both_ends(&output.as_text(), bytes).into_owned());
    Arc::new(Output { content: [text].into_iter().chain(images).collect(), ..output.clone() })
}

/// `text`, or about `bytes` of its start and end around a note of what is left out.
pub(crate) fn both_ends(text: &str, bytes: usize) -> Cow<'_, str> {
    if text.len() <= bytes {
        return text.into();
    }
    let (head, tail) = (text.floor_char_boundary(bytes / 2), text.ceil_char_boundary(text.len() - bytes / 2));
    format!("{}\n[{} bytes left out for lack of room]\n{}", &text[..head], tail - head, &text[tail..]).into()
}
