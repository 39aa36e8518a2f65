//! From a command's receipt to the result that the model reads.

use serde_json::json;

use super::spool::{Captured, Ending, Receipt};
use crate::output::{MAX_BYTES, MAX_LINES};
use crate::{Evidence, Output};

/// The end of `output` within the limits of a result: whole lines, or else whole characters of the last one.
pub(super) fn tail(output: &[u8]) -> &[u8] {
    let floor = output.len().saturating_sub(MAX_BYTES);
    let body = output.strip_suffix(b"\n").unwrap_or(output);
    let line_starts = memchr::memrchr_iter(b'\n', body).map(|at| at + 1).chain([0]);
    let start = line_starts.take(MAX_LINES).take_while(|start| *start >= floor).last().unwrap_or_else(|| {
        let is_continuation = |byte: &&u8| **byte & 0xc0 == 0x80;
        floor + output[floor..].iter().take(3).take_while(is_continuation).count()
    });
    &output[start..]
}

pub(super) fn evidence(Receipt { ending, output, duration }: Receipt) -> Evidence {
    let truncated = output.bytes > output.tail.len() as u64;
    let mut paragraphs = vec![String::from_utf8_lossy(&output.tail).into_owned()];
    paragraphs.extend(truncated.then(|| what_was_cut(&output)));
    paragraphs.extend(match ending {
        Ending::Exited(0) => None,
        Ending::Exited(code) => Some(format!("Command exited with code {code}.")),
        Ending::Signalled(signal) => Some(format!("The shell was ended by signal {signal}.")),
        Ending::TimedOut(limit) => Some(format!("Command was killed after {limit:?}. Set `timeout` to allow longer.")),
        Ending::Cancelled => Some("Command was cancelled by the user.".into()),
    });
    paragraphs.retain(|paragraph| !paragraph.is_empty());
    let text = if paragraphs.is_empty() { "(no output)".into() } else { paragraphs.join("\n") };
    let exit_code = if let Ending::Exited(code) = ending { Some(code) } else { None };
    let mut details = json!({"exitCode": exit_code, "truncated": truncated, "wallTimeMs": duration.as_millis() as u64});
    if let Some((path, _)) = output.saved {
        details["fullOutputPath"] = path.into();
    }
    let result = |text| Output { is_error: exit_code != Some(0), ..Output::text(text) }.with_details(&details);
    match ending {
        Ending::Exited(_) | Ending::TimedOut(_) => Evidence::Finished(result(text)),
        Ending::Cancelled => Evidence::Cancelled(result(text)),
        // A shutdown ends commands this way, wherever they happen to be.
        Ending::Signalled(_) => Evidence::Unknown(text),
    }
}

fn what_was_cut(Captured { tail, bytes, lines, saved }: &Captured) -> String {
    let rest = match saved {
        Some((path, kept)) if kept == bytes => format!("All of it is in {path}"),
        Some((path, kept)) => format!("The first {kept} bytes are in {path}; those between are lost"),
        None => "The rest could not be saved and is lost".into(),
    };
    format!("[Showing the last {} of {bytes} bytes ({lines} lines). {rest}.]", tail.len())
}
