//! Text replacement on bytes. Matching forgives how a model types; every byte outside a match stays as it is.

use std::borrow::Cow;
use std::cell::LazyCell;
use std::ops::Range;

use memchr::{memchr, memchr_iter, memmem, memrchr, memrchr_iter};
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Edit {
    /// Exact text to find
    old_text: String,
    /// Text to put in its place
    new_text: String,
}

/// Edits are numbered from 1.
#[derive(Debug, thiserror::Error)]
pub(super) enum Refusal {
    #[error("`edits` is empty. Give at least one replacement.")]
    NoEdits,
    #[error("oldText of edit {0} is empty. Quote the text to replace, or use write.")]
    Empty(usize),
    #[error("oldText of edit {0} was not found. Read the file again and copy the text exactly.")]
    NotFound(usize),
    #[error("oldText of edit {0} occurs more than once. Add surrounding lines to make it unique.")]
    Ambiguous(usize),
    #[error("edits {0} and {1} overlap. Merge them into one.")]
    Overlap(usize, usize),
    #[error("the edits would leave it as it is. Check newText.")]
    NoChange,
}

pub(super) fn splice(file: &[u8], edits: &[Edit]) -> Result<Vec<u8>, Refusal> {
    if edits.is_empty() {
        return Err(Refusal::NoEdits);
    }
    let (exact, loose) = (Folded::new(file, line_ending), LazyCell::new(|| Folded::new(file, lookalike)));
    let mut spans = Vec::new();
    for (number, edit) in (1..).zip(edits) {
        let [old, new] = [&edit.old_text, &edit.new_text].map(|text| text.replace("\r\n", "\n"));
        // The file's own byte order mark lies outside every match.
        let (old, new) = match old.strip_prefix('\u{feff}') {
            Some(old) => (old, new.strip_prefix('\u{feff}').unwrap_or(&new)),
            None => (old.as_str(), new.as_str()),
        };
        let span = match exact.find(old.as_bytes(), number)? {
            Some(span) => span,
            None => {
                loose.find(&Folded::new(old.as_bytes(), lookalike).text, number)?.ok_or(Refusal::NotFound(number))?
            }
        };
        spans.push((span, number, old.to_owned(), new.to_owned()));
    }
    spans.sort_by_key(|(span, ..)| span.start);
    if let Some(pair) = spans.windows(2).find(|pair| pair[0].0.end > pair[1].0.start) {
        return Err(Refusal::Overlap(pair[0].1, pair[1].1));
    }
    let (mut out, mut copied) = (Vec::with_capacity(file.len() + 1024), 0);
    for (span, _, old, new) in &spans {
        let (span, new) = without_shared_lines(file, span.clone(), old, new);
        out.extend(&file[copied..span.start]);
        out.extend(new.replace('\n', ending_near(file, span.start)).as_bytes());
        copied = span.end;
    }
    out.extend(&file[copied..]);
    if out == file { Err(Refusal::NoChange) } else { Ok(out) }
}

/// Lines that `old` and `new` share at either end are only context, so they keep their own bytes.
fn without_shared_lines<'a>(
    file: &[u8],
    mut span: Range<usize>,
    mut old: &str,
    mut new: &'a str,
) -> (Range<usize>, &'a str) {
    while let (Some((a, old_rest)), Some((b, new_rest))) = (old.split_once('\n'), new.split_once('\n'))
        && a == b
        && let Some(at) = memchr_iter(b'\n', &file[span.clone()]).next()
    {
        (span.start, old, new) = (span.start + at + 1, old_rest, new_rest);
    }
    while let (Some((old_rest, a)), Some((new_rest, b))) = (old.rsplit_once('\n'), new.rsplit_once('\n'))
        && a == b
        && let Some(at) = memrchr_iter(b'\n', &file[span.clone()]).next()
    {
        let ending = span.start + at - usize::from(file[span.start..span.start + at].ends_with(b"\r"));
        (span.end, old, new) = (ending, old_rest, new_rest);
    }
    (span, new)
}

/// The ending of the line that `at` is in, or of the one before if that is the last.
fn ending_near(file: &[u8], at: usize) -> &'static str {
    let end = memchr(b'\n', &file[at..]).map(|ahead| at + ahead).or_else(|| memrchr(b'\n', &file[..at]));
    if end.is_some_and(|end| file[..end].ends_with(b"\r")) { "\r\n" } else { "\n" }
}

/// Finds the next stretch of the bytes that matching should see as one other byte.
type Fold = fn(&[u8]) -> Option<(Range<usize>, u8)>;

fn line_ending(bytes: &[u8]) -> Option<(Range<usize>, u8)> {
    memchr_iter(b'\r', bytes).find(|at| bytes.get(at + 1) == Some(&b'\n')).map(|at| (at..at + 2, b'\n'))
}

/// Blanks at the end of a line, and typographic quotes, dashes and spaces.
fn lookalike(bytes: &[u8]) -> Option<(Range<usize>, u8)> {
    memchr::memchr3_iter(b'\n', 0xc2, 0xe2, bytes).find_map(|at| match bytes[at..] {
        [b'\n', ..] => {
            let blanks = bytes[..at].iter().rev().take_while(|byte| b" \t\r".contains(byte)).count();
            (blanks > 0).then(|| (at - blanks..at + 1, b'\n'))
        }
        [0xc2, 0xa0, ..] => Some((at..at + 2, b' ')),
        [0xe2, 0x80, 0x82..=0x8a | 0xaf, ..] => Some((at..at + 3, b' ')),
        [0xe2, 0x80, 0x90..=0x95, ..] | [0xe2, 0x88, 0x92, ..] => Some((at..at + 3, b'-')),
        [0xe2, 0x80, 0x98..=0x9b, ..] => Some((at..at + 3, b'\'')),
        [0xe2, 0x80, 0x9c..=0x9f, ..] => Some((at..at + 3, b'"')),
        _ => None,
    })
}

/// Text as matching sees it, with the way back to the original bytes.
struct Folded<'a> {
    text: Cow<'a, [u8]>,
    /// After each folded stretch: its end in `text` and its end in the original.
    ends: Vec<(usize, usize)>,
}

impl<'a> Folded<'a> {
    fn new(original: &'a [u8], fold: Fold) -> Self {
        let (mut text, mut ends, mut read) = (Vec::new(), Vec::new(), 0);
        while let Some((stretch, byte)) = fold(&original[read..]) {
            text.extend(&original[read..read + stretch.start]);
            text.push(byte);
            read += stretch.end;
            ends.push((text.len(), read));
        }
        if ends.is_empty() {
            return Self { text: original.into(), ends };
        }
        text.extend(&original[read..]);
        Self { text: text.into(), ends }
    }

    /// The one place in the original where `needle` stands.
    fn find(&self, needle: &[u8], edit: usize) -> Result<Option<Range<usize>>, Refusal> {
        if needle.is_empty() {
            return Err(Refusal::Empty(edit));
        }
        let Some(at) = memmem::find(&self.text, needle) else { return Ok(None) };
        match memmem::find(&self.text[at + 1..], needle) {
            Some(_) => Err(Refusal::Ambiguous(edit)),
            None => Ok(Some(self.original(at)..self.original(at + needle.len()))),
        }
    }

    fn original(&self, at: usize) -> usize {
        let passed = self.ends.partition_point(|(end, _)| *end <= at);
        self.ends[..passed].last().map_or(at, |(end, original_end)| original_end + at - end)
    }
}
