//! Request bodies. Each turn is encoded once, and later requests send the same bytes without copying them.

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;
use json_escape_simd::escape_into;
use serde_json::Value;

use super::turns::View;
use super::{Endpoint, Protocol};
use crate::{Context, Request, Said, Seq};

/// How the last content block of a message ends. A cache marker goes just before it.
const BLOCK_END: &[u8] = b"}]}";

/// `escape_into` reserves six times a text's length.
const MAX_FAST_TEXT_BYTES: usize = 1 << 20;

#[derive(Default)]
struct Encoded {
    epoch: Seq,
    /// How many turns are in `bytes`, and the last of them.
    turns: (usize, Option<Seq>),
    /// The prefix's fields and the list of messages so far, without the opening `{` and the closing `]}`.
    bytes: Arc<Vec<u8>>,
    call_ids: HashSet<String>,
    /// Where the previous request ended and where this one does: the first reads the cache, the second extends it.
    marks: [Option<usize>; 2],
}

struct Shared(Arc<Vec<u8>>);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

pub(super) fn encode(endpoint: &Endpoint, protocol: &dyn Protocol, request: Request) -> Vec<Bytes> {
    let mut options = Value::Object(protocol.options(endpoint, &request)).to_string();
    options.replace_range(options.len() - 1.., ",");
    let context = request.context;
    let known =
        request.memo.take().and_then(|memo| memo.downcast::<Encoded>().ok()).filter(|known| known.leads_to(context));
    let mut encoded = known.unwrap_or_else(|| Box::new(Encoded::start(endpoint, protocol, context)));
    encoded.extend(endpoint, protocol, context);

    let (mut pieces, mut rest, mut cut) = (vec![options.into()], Bytes::from_owner(Shared(encoded.bytes.clone())), 0);
    for mark in encoded.marks.into_iter().flatten().filter(|_| protocol.marks_cache(endpoint)) {
        pieces.extend([rest.split_to(mark - cut), format!(r#","cache_control":{}"#, endpoint.cache_marker()).into()]);
        cut = mark;
    }
    pieces.extend([rest, Bytes::from_static(b"]}")]);
    *request.memo = Some(encoded);
    pieces
}

impl Encoded {
    fn start(endpoint: &Endpoint, protocol: &dyn Protocol, context: &Context) -> Self {
        let prefix = Value::Object(protocol.prefix(endpoint, &context.instructions)).to_string();
        let open = prefix.strip_prefix('{').and_then(|fields| fields.strip_suffix("]}")).expect("the list comes last");
        Self { epoch: context.epoch, bytes: Arc::new(open.into()), ..Self::default() }
    }

    fn leads_to(&self, context: &Context) -> bool {
        let (count, last) = self.turns;
        self.epoch == context.epoch
            && context.turns.get(..count).is_some_and(|turns| turns.last().map(|turn| turn.seq) == last)
    }

    fn extend(&mut self, endpoint: &Endpoint, protocol: &dyn Protocol, context: &Context) {
        let bytes = Arc::make_mut(&mut self.bytes);
        for (position, turn) in context.turns.iter().enumerate().skip(self.turns.0) {
            let view = View { endpoint, context, seq: turn.seq };
            let messages = if let Said::Reply(reply, outputs) = &turn.said {
                self.marks = [self.marks[1].or(self.marks[0]), None];
                protocol.exchange(endpoint, &view.exchange(reply, outputs, &mut self.call_ids))
            } else {
                let before = context.turns[..position].last().map(|turn| &turn.said);
                let after_results = matches!(before, Some(Said::Reply(_, results)) if !results.is_empty());
                let content = turn.said.user_content();
                let parts = view.user(&content);
                if parts.is_empty() { Vec::new() } else { protocol.user(endpoint, &parts, after_results) }
            };
            for message in messages {
                if bytes.last() != Some(&b'[') {
                    bytes.push(b',');
                }
                write_json(&message, bytes);
                if message["role"] != "assistant" && bytes.ends_with(BLOCK_END) {
                    self.marks[1] = Some(bytes.len() - BLOCK_END.len());
                }
            }
        }
        self.turns = (context.turns.len(), context.turns.last().map(|turn| turn.seq));
    }
}

/// As `serde_json::to_writer`, which spends most of a long conversation's encoding on looking for characters to escape.
fn write_json(value: &Value, out: &mut Vec<u8>) {
    match value {
        Value::String(text) if text.len() <= MAX_FAST_TEXT_BYTES => escape_into(text, out),
        Value::Array(items) if !items.is_empty() => {
            for (position, item) in items.iter().enumerate() {
                out.push(if position == 0 { b'[' } else { b',' });
                write_json(item, out);
            }
            out.push(b']');
        }
        Value::Object(fields) if !fields.is_empty() => {
            for (position, (name, field)) in fields.iter().enumerate() {
                out.push(if position == 0 { b'{' } else { b',' });
                escape_into(name, out);
                out.push(b':');
                write_json(field, out);
            }
            out.push(b'}');
        }
        _ => serde_json::to_writer(out, value).expect("a value encodes"),
    }
}
