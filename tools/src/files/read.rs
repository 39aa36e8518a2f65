use std::io::{self, BufRead, BufReader, Read};
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{blocking, cannot, locate, open_regular};
use crate::output::{MAX_BYTES, MAX_LINES};
use crate::{Call, Effect, FnTool, Output, Tool};

/// Skipping to a line deep in a huge file takes a while.
const TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Deserialize, JsonSchema)]
struct Args {
    /// Relative or absolute path
    path: String,
    /// First line to return, from 1
    offset: Option<f64>,
    /// Most lines to return
    limit: Option<f64>,
}

/// The `read` tool.
pub fn read() -> impl Tool {
    let run = |args: Args, call: Call| async move {
        let read = move || {
            call.environment
                .confined(|| read_file(&args, &call))
                .flatten()
                .unwrap_or_else(|error| cannot("read", &args.path, &error))
        };
        Ok(blocking(read).await)
    };
    let description = "Read a file. Returns at most 2000 lines or 50 KB; use offset to go on.";
    FnTool::new("read", description, run).effect(Effect::ReadOnly).timeout(TIMEOUT).subjects(super::path_subjects)
}

fn read_file(args: &Args, call: &Call) -> io::Result<Output> {
    let (file, metadata) = open_regular(&locate(&call.cwd, &args.path))?;
    let mut reader = BufReader::with_capacity((metadata.len() as usize).clamp(4096, 256 * 1024), file);
    #[cfg(feature = "images")]
    if crate::images::is_image(reader.fill_buf()?) {
        let image = crate::images::fit(reader).map_err(io::Error::other)?;
        return Ok(Output {
            content: vec![crate::Content::Text(format!("The image {}:", args.path)), image],
            ..Output::default()
        });
    }
    let first = (args.offset.unwrap_or(1.0) as usize).max(1);
    let limit = args.limit.map_or(MAX_LINES, |limit| (limit as usize).clamp(1, MAX_LINES));
    let skipped = skip_lines(&mut reader, first - 1, call)?;
    let mut window = Vec::with_capacity(MAX_BYTES.min(metadata.len() as usize) + 1);
    reader.take(MAX_BYTES as u64 + 1).read_to_end(&mut window)?;
    if window.is_empty() && first > 1 {
        return Ok(Output::error(format!(
            "Offset {first} is past the end of {}, which has {skipped} lines.",
            args.path
        )));
    }
    if window.contains(&0) && str::from_utf8(&window).is_err() {
        return Err(io::Error::other("it is binary, or text in UTF-16; examine or convert it with a command"));
    }
    Ok(Output::text(excerpt(&window, first, limit, &call.environment.secrets)))
}

/// Returns how many lines there were to skip.
fn skip_lines(reader: &mut impl BufRead, count: usize, call: &Call) -> io::Result<usize> {
    let (mut skipped, mut mid_line) = (0, false);
    while skipped < count && !call.cancel.is_cancelled() {
        let buffer = reader.fill_buf()?;
        let Some(&last) = buffer.last() else { return Ok(skipped + usize::from(mid_line)) };
        let (lines, wanted) = (memchr::memchr_iter(b'\n', buffer).count(), count - skipped);
        let end = if lines < wanted { None } else { memchr::memchr_iter(b'\n', buffer).nth(wanted - 1) };
        let used = end.map_or(buffer.len(), |end| end + 1);
        (skipped, mid_line) = (skipped + lines.min(wanted), last != b'\n');
        reader.consume(used);
    }
    Ok(skipped)
}

/// Whole lines from the start of `window`, which holds one byte more than may be shown if the file goes on.
fn excerpt(window: &[u8], first: usize, limit: usize, secrets: &crate::Secrets) -> String {
    let allowed = &window[..window.len().min(MAX_BYTES)];
    let (lines, end) =
        memchr::memchr_iter(b'\n', allowed).take(limit).fold((0, 0), |(lines, _), at| (lines + 1, at + 1));
    let text = |bytes| {
        let text = String::from_utf8_lossy(bytes);
        text.strip_prefix('\u{feff}').unwrap_or(&text).to_owned()
    };
    if end == window.len() || (lines < limit && window.len() <= MAX_BYTES) {
        text(window)
    } else if lines == 0 {
        let part = text(&allowed[..allowed.len() - secrets.unfinished(allowed)]);
        let part = part.trim_end_matches(char::REPLACEMENT_CHARACTER);
        let next = first + 1;
        format!("{part}\n\n[Line {first} is cut after 50 KB. Use a command for its rest, or offset={next} to go on.]")
    } else {
        let (last, next) = (first + lines - 1, first + lines);
        format!("{}\n[Showing lines {first}-{last}. Use offset={next} to go on.]", text(&window[..end]))
    }
}
