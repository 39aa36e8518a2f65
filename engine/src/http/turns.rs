//! A stored turn as one endpoint may see it: valid ids and arguments, no blank parts, no foreign signatures.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use oncely_tools::{Content, Output};
use serde::de::IgnoredAny;
use serde_json::Value;

use super::{Api, Endpoint};
use crate::{BlockKind, Context, Reply, Seq};

#[derive(Clone)]
pub(super) enum UserPart<'a> {
    Text(&'a str),
    Image { mime: &'a str, base64: String },
}

impl UserPart<'_> {
    pub(super) fn data_url(mime: &str, base64: &str) -> String {
        format!("data:{mime};base64,{base64}")
    }
}

pub(super) struct Exchange<'a> {
    /// Whether this very model said it. Reasoning of any other is left out.
    pub own: bool,
    pub parts: Vec<Part<'a>>,
    pub results: Vec<ToolResult<'a>>,
}

pub(super) struct Part<'a> {
    pub kind: PartKind<'a>,
    /// For a call, always a JSON object.
    pub text: &'a str,
    /// Empty unless `own`.
    pub signature: &'a str,
    /// Whether what came before it has changed since, which makes a signature worthless.
    pub stale: bool,
}

impl<'a> Part<'a> {
    pub(super) fn valid_signature(&self) -> Option<&'a str> {
        Some(self.signature).filter(|signature| !signature.is_empty() && !self.stale)
    }

    pub(super) fn arguments(&self) -> Value {
        serde_json::from_str(self.text).unwrap_or_else(|_| Value::Object(Default::default()))
    }
}

pub(super) enum PartKind<'a> {
    Text,
    Thinking,
    Redacted,
    Call { id: String, name: Cow<'a, str> },
}

pub(super) struct ToolResult<'a> {
    pub id: String,
    /// Whether `id` is the one that the model gave.
    pub echoed: bool,
    pub name: Cow<'a, str>,
    /// Never blank.
    pub text: Cow<'a, str>,
    pub images: Vec<UserPart<'a>>,
    pub is_error: bool,
}

pub(super) struct View<'a> {
    pub endpoint: &'a Endpoint,
    pub context: &'a Context,
    pub seq: Seq,
}

impl View<'_> {
    pub(super) fn user<'c>(&self, content: &'c [Content]) -> Vec<UserPart<'c>> {
        let part = |part: &'c Content| match part {
            Content::Text(text) => (!text.trim().is_empty()).then_some(UserPart::Text(text)),
            Content::Image { .. } if !self.endpoint.info.images => {
                Some(UserPart::Text("[An image that this model cannot see.]"))
            }
            Content::Image { .. } if self.seq < self.context.images_from => {
                Some(UserPart::Text("[An image that was refused.]"))
            }
            Content::Image { mime, data } => Some(UserPart::Image { mime, base64: BASE64_STANDARD.encode(data) }),
        };
        content.iter().filter_map(part).collect()
    }

    pub(super) fn exchange<'c>(
        &self,
        reply: &'c Reply,
        outputs: &'c [Arc<Output>],
        ids: &mut HashSet<String>,
    ) -> Exchange<'c> {
        let (own, stale) = (reply.model == self.endpoint.info.id, self.seq < self.context.signatures_from);
        let (mut parts, mut results) = (Vec::new(), Vec::new());
        for block in &reply.blocks {
            let (mut text, signature) = (&*block.text, if own { block.signature.as_str() } else { "" });
            let kind = match &block.kind {
                BlockKind::Thinking | BlockKind::RedactedThinking if !own => continue,
                BlockKind::Text | BlockKind::Thinking if text.trim().is_empty() && (signature.is_empty() || stale) => {
                    continue;
                }
                BlockKind::Text => PartKind::Text,
                BlockKind::Thinking => PartKind::Thinking,
                BlockKind::RedactedThinking => PartKind::Redacted,
                BlockKind::Call { id: given, name } => {
                    // Servers parse these back, and fail the whole request on one that the model botched.
                    if serde_json::from_str::<BTreeMap<Cow<str>, IgnoredAny>>(text).is_err() {
                        text = "{}";
                    }
                    let name = if is_plain(name, 64) { name.into() } else { Cow::Borrowed("invalid_name") };
                    let id = self.id(given, own, results.len(), ids);
                    results.push(self.result(id.clone(), id == *given, name.clone(), &outputs[results.len()]));
                    PartKind::Call { id, name }
                }
            };
            parts.push(Part { kind, text, signature, stale });
        }
        // Reasoning with nothing after it is refused.
        while parts.pop_if(|part| matches!(part.kind, PartKind::Thinking | PartKind::Redacted)).is_some() {}
        Exchange { own, parts, results }
    }

    fn result<'c>(&self, id: String, echoed: bool, name: Cow<'c, str>, output: &'c Output) -> ToolResult<'c> {
        let (images, texts): (Vec<_>, Vec<_>) =
            self.user(&output.content).into_iter().partition(|part| matches!(part, UserPart::Image { .. }));
        let mut texts =
            texts.into_iter().filter_map(|part| if let UserPart::Text(text) = part { Some(text) } else { None });
        let first = texts.next().unwrap_or(if images.is_empty() { "(no output)" } else { "(see the image)" });
        let text = texts.fold(Cow::Borrowed(first), |all, more| format!("{all}\n{more}").into());
        ToolResult { id, echoed, name, text, images, is_error: output.is_error }
    }

    /// The model's own id where the target accepts it and it is new; else one made from the call's place.
    fn id(&self, given: &str, own: bool, index: usize, used: &mut HashSet<String>) -> String {
        let short = self.endpoint.compat.requires_short_tool_call_ids;
        let acceptable = match self.endpoint.api {
            _ if short => given.len() == 9 && given.bytes().all(|byte| byte.is_ascii_alphanumeric()),
            Api::ChatCompletions | Api::Gemini if own => !given.is_empty(),
            Api::ChatCompletions => is_plain(given, 40),
            Api::Responses | Api::Anthropic | Api::Gemini => is_plain(given, 64),
        };
        let made = (0..).map(|round| {
            let hash = blake3::hash(format!("{} {index} {round}", self.seq).as_bytes()).to_hex();
            if short { hash[..9].to_owned() } else { format!("call_{}", &hash[..16]) }
        });
        let mut candidates = acceptable.then(|| given.to_owned()).into_iter().chain(made);
        candidates.find(|id| used.insert(id.clone())).expect("there is no end to them")
    }
}

fn is_plain(name: &str, longest: usize) -> bool {
    (1..=longest).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}
