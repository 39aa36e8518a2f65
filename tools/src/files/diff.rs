//! An edit's structured details: a unified patch, and the same with line numbers for display.

use std::fmt::Write;
use std::time::Duration;

use serde_json::{Value, json};
use similar::{ChangeTag, TextDiff};

use crate::output::MAX_BYTES;

const CONTEXT_LINES: usize = 3;
/// After this the diff is still right but may not be the smallest.
const EFFORT: Duration = Duration::from_millis(200);

/// A unified diff from `old` to `new`, cut after 50 KB.
pub fn patch(path: &str, old: &[u8], new: &[u8]) -> String {
    details(path, old, new)["patch"].as_str().unwrap_or_default().into()
}

pub(super) fn details(path: &str, old: &[u8], new: &[u8]) -> Value {
    let (skipped, old, new) = changed_region(old, new);
    // Split at LF only: a lone CR is data.
    let lines = |bytes| <[u8]>::split_inclusive(bytes, |byte| *byte == b'\n').collect::<Vec<_>>();
    let (old, new) = (lines(old), lines(new));
    let diff = TextDiff::configure().timeout(EFFORT).diff_slices(&old, &new);
    let (mut patch, mut numbered, mut first_changed) = (format!("--- {path}\n+++ {path}\n"), String::new(), None);
    'hunks: for hunk in diff.grouped_ops(CONTEXT_LINES) {
        let (first, last) = (&hunk[0], &hunk[hunk.len() - 1]);
        let range =
            |start: usize, end: usize| format!("{},{}", skipped + start + usize::from(end > start), end - start);
        let old_range = range(first.old_range().start, last.old_range().end);
        writeln!(patch, "@@ -{old_range} +{} @@", range(first.new_range().start, last.new_range().end)).ok();
        for change in hunk.iter().flat_map(|operation| diff.iter_changes(operation)) {
            let number = skipped + 1 + change.new_index().or(change.old_index()).unwrap_or(0);
            if change.tag() != ChangeTag::Equal {
                first_changed.get_or_insert(number);
            }
            if patch.len() + change.value().len() > MAX_BYTES {
                [&mut patch, &mut numbered].into_iter().for_each(|text| text.push_str("[the diff is cut here]\n"));
                break 'hunks;
            }
            let (tag, line) = (change.tag(), String::from_utf8_lossy(change.value()));
            let ending = if line.ends_with('\n') { "" } else { "\n\\ No newline at end of file\n" };
            write!(patch, "{tag}{line}{ending}").ok();
            writeln!(numbered, "{tag}{number} {}", line.trim_end_matches(['\r', '\n'])).ok();
        }
    }
    json!({"diff": numbered, "patch": patch, "firstChangedLine": first_changed})
}

/// Cuts the common start and end down to their context lines, so that a small edit to a huge file stays cheap.
/// Also gives the number of lines cut from the start.
fn changed_region<'a>(old: &'a [u8], new: &'a [u8]) -> (usize, &'a [u8], &'a [u8]) {
    const BLOCK: usize = 64;
    let same_start = old.chunks_exact(BLOCK).zip(new.chunks_exact(BLOCK)).take_while(|(a, b)| a == b).count() * BLOCK;
    let (old_rest, new_rest) = (old[same_start..].rchunks_exact(BLOCK), new[same_start..].rchunks_exact(BLOCK));
    let same_end = old_rest.zip(new_rest).take_while(|(a, b)| a == b).count() * BLOCK;
    let start = memchr::memrchr_iter(b'\n', &old[..same_start]).nth(CONTEXT_LINES).map_or(0, |at| at + 1);
    let tail = &old[old.len() - same_end..];
    let cut = memchr::memchr_iter(b'\n', tail).nth(CONTEXT_LINES).map_or(0, |at| same_end - at - 1);
    let skipped = memchr::memchr_iter(b'\n', &old[..start]).count();
    (skipped, &old[start..old.len() - cut], &new[start..new.len() - cut])
}
