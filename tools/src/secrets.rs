//! Keeping credentials out of everything that is stored, sent or shown.

use std::borrow::Cow;

use memchr::memmem;
use serde::{Deserialize, Serialize};

use crate::{Content, Output};

const MASK_START: &str = "<masked-secret:";

/// Values to hide, each behind a mask that names it.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Secrets {
    /// Value and mask, longest value first, so that one that contains another is hidden whole.
    pairs: Vec<(String, String)>,
}

impl std::fmt::Debug for Secrets {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.debug_list().entries(self.pairs.iter().map(|(_, mask)| mask)).finish()
    }
}

fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_-.".contains(c)
}

impl Secrets {
    /// Hides `value` under `name`, also in the form that JSON gives it.
    pub fn add(&mut self, name: &str, value: &str) {
        let quoted = serde_json::Value::from(value).to_string();
        for value in [value, &quoted[1..quoted.len() - 1]] {
            if !value.is_empty() && self.pairs.iter().all(|(known, _)| known != value) {
                let name = name.replace(|c| !is_name_character(c), "_");
                let masks = (1..)
                    .map(|n| if n == 1 { format!("{MASK_START}{name}>") } else { format!("{MASK_START}{name}.{n}>") });
                let mask = masks.into_iter().find(|mask| self.pairs.iter().all(|(_, taken)| taken != mask));
                self.pairs.extend(mask.map(|mask| (value.to_owned(), mask)));
            }
        }
        self.pairs.sort_by_key(|(value, _)| std::cmp::Reverse(value.len()));
    }

    /// Also hides what `other` does.
    pub fn absorb(&mut self, other: &Self) {
        other.pairs.iter().for_each(|(value, mask)| self.add(&mask[MASK_START.len()..mask.len() - 1], value));
    }

    /// Whether a key is worth hiding. Masking a short one or a stand-in would mangle ordinary text.
    pub fn looks_real(key: &str) -> bool {
        const STAND_INS: [&str; 6] = [
            "sk-no-key-required",
            "no-key-required",
            "not-required",
            "your-api-key",
            "your-api-key-here",
            "placeholder-key",
        ];
        key.len() >= 12 && !STAND_INS.contains(&key.to_lowercase().replace('_', "-").as_str())
    }

    /// Whether there is nothing to hide.
    pub fn is_empty(&self) -> bool {
        self.pairs.is_empty()
    }

    /// `bytes` with each secret masked.
    pub fn mask<'a>(&self, bytes: &'a [u8]) -> Cow<'a, [u8]> {
        self.pairs.iter().fold(bytes.into(), |bytes, (value, mask)| replace(bytes, value, mask))
    }

    /// The inverse, for restoring a file. Check the result against the file's hash.
    pub fn unmask<'a>(&self, bytes: &'a [u8]) -> Cow<'a, [u8]> {
        self.pairs.iter().fold(bytes.into(), |bytes, (value, mask)| replace(bytes, mask, value))
    }

    /// Masks `text` in place.
    pub fn mask_text(&self, text: &mut String) {
        for (value, mask) in self.pairs.iter() {
            if memmem::find(text.as_bytes(), value.as_bytes()).is_some() {
                *text = text.replace(value, mask);
            }
        }
    }

    /// Masks the text among `parts`.
    pub fn mask_content(&self, parts: &mut [Content]) {
        for part in parts {
            if let Content::Text(text) = part {
                self.mask_text(text);
            }
        }
    }

    /// Masks a result and its details.
    pub fn mask_output(&self, output: &mut Output) {
        self.mask_content(&mut output.content);
        output.details.iter_mut().for_each(|details| self.mask_text(details));
    }

    /// How many bytes at the end of `bytes` could be the start of a secret that goes on beyond them.
    pub fn unfinished(&self, bytes: &[u8]) -> usize {
        let overlap = |value: &[u8]| (1..value.len()).rev().find(|len| bytes.ends_with(&value[..*len]));
        self.pairs.iter().filter_map(|(value, _)| overlap(value.as_bytes())).max().unwrap_or(0)
    }

    /// The first mask in `text`, whoever made it.
    pub fn find_mask(text: &str) -> Option<&str> {
        memmem::find_iter(text.as_bytes(), MASK_START).find_map(|at| {
            let name = text[at + MASK_START.len()..].find(|c| !is_name_character(c))?;
            Some(text.get(at..=at + MASK_START.len() + name)?).filter(|mask| name > 0 && mask.ends_with('>'))
        })
    }
}

fn replace<'a>(bytes: Cow<'a, [u8]>, from: &str, to: &str) -> Cow<'a, [u8]> {
    let (mut out, mut copied) = (Vec::new(), 0);
    for at in memmem::find_iter(&bytes, from) {
        out.extend(&bytes[copied..at]);
        out.extend(to.as_bytes());
        copied = at + from.len();
    }
    if copied == 0 {
        return bytes;
    }
    out.extend(&bytes[copied..]);
    out.into()
}
