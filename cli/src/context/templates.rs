//! Prompt templates: `prompts/NAME.md` is the command `/NAME`.

use std::path::PathBuf;

use super::read_document;
use crate::{Result, text};

pub(super) struct Template {
    pub name: String,
    pub description: String,
    pub path: PathBuf,
    body: String,
}

impl Template {
    pub(super) fn read(path: PathBuf) -> Result<Option<Self>> {
        let (front, body) = read_document(&path)?;
        let description = text::brief(front.description.as_deref().or(body.lines().next()).unwrap_or_default(), 200);
        Ok(Some(Self { name: path.file_stem().unwrap_or_default().to_string_lossy().into(), description, path, body }))
    }

    /// One pass, so that a `$1` in an argument stays as it is.
    pub(super) fn fill(&self, arguments: &str) -> String {
        let (words, mut filled, mut rest) = (words(arguments), String::new(), self.body.as_str());
        while let Some((before, after)) = rest.split_once('$') {
            let (value, length) = placeholder(after, &words).unwrap_or(("$".into(), 0));
            filled.extend([before, &value]);
            rest = &after[length..];
        }
        filled + rest
    }
}

/// Quotes group words. Unlike in a shell, an apostrophe, a `#` or a backslash is just text.
fn words(mut rest: &str) -> Vec<&str> {
    let mut words = Vec::new();
    while !rest.is_empty() {
        let quoted = ['"', '\''].into_iter().find_map(|quote| rest.strip_prefix(quote)?.split_once(quote));
        let (word, after) = quoted.or_else(|| rest.split_once(char::is_whitespace)).unwrap_or((rest, ""));
        words.push(word);
        rest = after.trim_start();
    }
    words
}

/// The value of what follows a `$`, and how long that is.
fn placeholder(text: &str, words: &[&str]) -> Option<(String, usize)> {
    let slice = |from: &str, count: usize| {
        let skipped = from.parse::<usize>().ok()?.saturating_sub(1);
        Some(words.iter().skip(skipped).take(count).copied().collect::<Vec<_>>().join(" "))
    };
    let value = |name: &str| {
        if matches!(name, "@" | "ARGUMENTS") { Some(words.join(" ")) } else { slice(name, 1).filter(|_| name != "0") }
    };
    let Some((inner, _)) = text.strip_prefix('{').and_then(|braced| braced.split_once('}')) else {
        let digits = text.bytes().take_while(u8::is_ascii_digit).count();
        // A price, such as $5.00.
        if text[digits..].strip_prefix('.').is_some_and(|cents| cents.starts_with(|c: char| c.is_ascii_digit())) {
            return None;
        }
        let name = ["@", "ARGUMENTS"].into_iter().find(|name| text.starts_with(name)).unwrap_or(&text[..digits]);
        return Some((value(name)?, name.len()));
    };
    let filled = match (inner.split_once(":-"), inner.strip_prefix("@:").map(|range| (range, range.split_once(':')))) {
        (Some((name, default)), _) => Some(value(name)?).filter(|value| !value.is_empty()).unwrap_or(default.into()),
        (None, Some((_, Some((from, count))))) => slice(from, count.parse().ok()?)?,
        (None, Some((from, None))) => slice(from, usize::MAX)?,
        (None, None) => value(inner)?,
    };
    Some((filled, inner.len() + 2))
}
