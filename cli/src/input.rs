//! The prompt: stdin, `@file` arguments and messages.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::Path;
use std::time::Duration;

use oncely_tools::{Content, images};
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::config::locate;
use crate::{Error, Result, text};

const MAX_BYTES: u64 = 32 << 20;
/// Programs often start us with a pipe that they never write to or close.
const FIRST_BYTE_PATIENCE: Duration = Duration::from_secs(3);
const SILENCE_PATIENCE: Duration = Duration::from_secs(120);

/// One list of parts per prompt. The first has stdin, then the files, then the first message.
pub(crate) fn messages(words: &[String], cwd: &Path, with_stdin: bool) -> Result<Vec<Vec<Content>>> {
    let (files, messages): (Vec<_>, Vec<_>) =
        words.iter().partition(|word| word.starts_with('@') && !is_sentence(word, cwd));
    let patient = words.is_empty() || files.iter().any(|file| *file == "@-");
    let piped = if with_stdin && !io::stdin().is_terminal() { read_stdin(patient)? } else { Vec::new() };
    let mut parts = Vec::from_iter((!piped.trim_ascii().is_empty()).then(|| content(piped, "stdin")).transpose()?);
    for file in files.iter().filter(|file| **file != "@-") {
        parts.extend(attach(&locate(cwd, Path::new(&file[1..])))?);
    }
    let mut messages = messages.into_iter().map(|message| Content::Text(message.clone()));
    parts.extend(messages.next());
    let (texts, pictures): (Vec<_>, Vec<_>) = parts.into_iter().partition(|part| matches!(part, Content::Text(_)));
    let text = (!texts.is_empty()).then(|| Content::Text(Content::text_of(&texts).into_owned()));
    let first: Vec<_> = text.into_iter().chain(pictures).collect();
    Ok((!first.is_empty()).then_some(first).into_iter().chain(messages.map(|message| vec![message])).collect())
}

/// Such as "@team please review".
fn is_sentence(word: &str, cwd: &Path) -> bool {
    word.contains(char::is_whitespace)
        && !word.contains('/')
        && !cwd.join(&word[1..]).exists()
        && Path::new(word).extension().is_none()
}

pub(crate) fn attach(path: &Path) -> Result<Vec<Content>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    read.map_err(|error| Error::Usage(format!("cannot read {}: {error}", path.display())))?;
    let tagged = |body: &str| Content::Text(format!("<file name=\"{}\">\n{body}\n</file>", path.display()));
    Ok(match content(bytes, &path.to_string_lossy())? {
        Content::Text(text) => vec![tagged(&text)],
        image @ Content::Image { .. } => vec![tagged("(an image)"), image],
    })
}

fn content(bytes: Vec<u8>, name: &str) -> Result<Content> {
    let unusable = |why: &dyn std::fmt::Display| Error::Usage(format!("cannot use {name}: {why}"));
    if bytes.len() as u64 > MAX_BYTES {
        Err(unusable(&"it is larger than 32 MiB; name its path in the message, and the agent will read what it needs"))
    } else if images::is_image(&bytes) {
        images::fit(&bytes[..]).map_err(|error| unusable(&error))
    } else if bytes.contains(&0) {
        Err(unusable(&"it is binary, or text in UTF-16; convert it to UTF-8"))
    } else {
        Ok(Content::Text(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').trim_end().into()))
    }
}

fn read_stdin(patient: bool) -> Result<Vec<u8>> {
    let (stdin, mut bytes) = (io::stdin(), Vec::new());
    let failed = |error: rustix::io::Errno| Error::Usage(format!("cannot read stdin: {error}"));
    while bytes.len() as u64 <= MAX_BYTES {
        let patience = Timespec::try_from(if bytes.is_empty() { FIRST_BYTE_PATIENCE } else { SILENCE_PATIENCE }).ok();
        let wait =
            || rustix::event::poll(&mut [PollFd::new(&stdin, PollFlags::IN)], patience.filter(|_| !patient).as_ref());
        match (rustix::io::retry_on_intr(wait).map_err(failed)?, bytes.is_empty()) {
            (0, true) => {
                text::say(
                    "stdin has been silent for 3 s, so it is not part of the prompt; add @- to wait for it, or </dev/null not to",
                );
                break;
            }
            (0, false) => {
                return Err(Error::Usage(
                    "stdin has been silent for 2 minutes without ending; close it, or add @- to wait".into(),
                ));
            }
            _ => bytes.reserve(64 * 1024),
        }
        match rustix::io::retry_on_intr(|| rustix::io::read(&stdin, rustix::buffer::spare_capacity(&mut bytes))) {
            // `nohup` leaves stdin open for writing only.
            Ok(0) | Err(rustix::io::Errno::BADF) => break,
            result => drop(result.map_err(failed)?),
        }
    }
    Ok(bytes)
}
