//! Tab completes `/commands` and `@paths`.

use std::sync::Arc;

use reedline::{Completer, CompletionResult, Span, Suggestion};

use super::screen::Screen;
use crate::config::locate;
use crate::text;

const MAX_SUGGESTIONS: usize = 200;

pub(super) struct Completions(pub Arc<Screen>);

impl Completer for Completions {
    fn complete(&mut self, line: &str, end: usize) -> CompletionResult {
        let word = line[..end].rsplit(char::is_whitespace).next().unwrap_or_default();
        let (shown, span) = (self.0.shown(), Span::new(end - word.len(), end));
        let suggest = |value: String, description| Suggestion {
            append_whitespace: !value.ends_with('/'),
            value,
            description,
            span,
            ..Suggestion::default()
        };
        let commands = shown
            .commands
            .iter()
            .filter(|[name, _]| span.start == 0 && word.strip_prefix('/').is_some_and(|start| name.starts_with(start)));
        let mut found: Vec<_> = commands
            .map(|[name, description]| suggest(format!("/{name}"), Some(text::brief(description, 50))))
            .collect();
        if found.is_empty() {
            let (folder, start) =
                word.split_at(word.rfind('/').map_or(usize::from(word.starts_with('@')), |slash| slash + 1));
            let entries = std::fs::read_dir(locate(&shown.cwd, folder.trim_start_matches('@').as_ref()));
            for entry in entries.into_iter().flatten().flatten() {
                let name = entry.file_name().to_string_lossy().into_owned();
                if name.starts_with(start) && name.starts_with('.') == start.starts_with('.') {
                    found
                        .push(suggest(format!("{folder}{name}{}", if entry.path().is_dir() { "/" } else { "" }), None));
                }
            }
            found.sort_by(|a, b| a.value.cmp(&b.value));
        }
        found.retain(|suggestion| text::safe(&suggestion.value) == suggestion.value);
        found.truncate(MAX_SUGGESTIONS);
        CompletionResult::fresh(found)
    }
}
