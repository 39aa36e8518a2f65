use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// The most lines that a built-in tool gives the model at once.
#[cfg(any(feature = "bash", feature = "files"))]
pub(crate) const MAX_LINES: usize = 2000;
/// The most bytes, likewise.
#[cfg(any(feature = "bash", feature = "files"))]
pub(crate) const MAX_BYTES: usize = 50 * 1024;

/// A part of a message or a result. It is stored, so add variants last.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Content {
    /// Plain text.
    Text(String),
    /// A picture.
    Image {
        /// Its media type, such as `image/png`.
        mime: String,
        /// The file's bytes.
        data: Bytes,
    },
}

impl Content {
    /// The text among `parts`, joined by line breaks.
    pub fn text_of(parts: &[Self]) -> std::borrow::Cow<'_, str> {
        fn text(part: &Content) -> Option<&str> {
            if let Content::Text(text) = part { Some(text) } else { None }
        }
        match parts {
            [Self::Text(only)] => only.into(),
            _ => parts.iter().filter_map(text).collect::<Vec<_>>().join("\n").into(),
        }
    }
}

/// A tool's result.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Output {
    /// What the model sees.
    pub content: Vec<Content>,
    /// JSON text for programs and the audit. The model does not see it.
    pub details: Option<String>,
    /// Whether the call is known to have failed.
    pub is_error: bool,
}

impl Output {
    /// A success.
    pub fn text(text: impl Into<String>) -> Self {
        Self { content: vec![Content::Text(text.into())], ..Self::default() }
    }

    /// A failure. Say what went wrong and what to do next.
    pub fn error(text: impl Into<String>) -> Self {
        Self { is_error: true, ..Self::text(text) }
    }

    /// Adds structured details.
    pub fn with_details(self, details: &serde_json::Value) -> Self {
        Self { details: Some(details.to_string()), ..self }
    }

    /// The text that the model sees.
    pub fn as_text(&self) -> std::borrow::Cow<'_, str> {
        Content::text_of(&self.content)
    }
}

impl From<String> for Output {
    fn from(text: String) -> Self {
        Self::text(text)
    }
}

impl From<&str> for Output {
    fn from(text: &str) -> Self {
        Self::text(text)
    }
}
