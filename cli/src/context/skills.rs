//! Skills: instructions that the model loads when a task calls for them.

use std::path::{Path, PathBuf};

use super::{children, markdown_in, read_document};
use crate::{Error, Result, text};

const FILE: &str = "SKILL.md";
const MAX_DESCRIPTION_CHARS: usize = 1024;
/// Also what ends a loop of links.
const MAX_DEPTH: usize = 6;

pub(crate) struct Skill {
    pub name: String,
    pub description: String,
    pub path: PathBuf,
    body: String,
    /// Whether only the user may invoke it.
    hidden: bool,
}

/// Markdown files in `root` itself, and each `SKILL.md` below it.
pub(super) fn files_in(root: &Path) -> Vec<PathBuf> {
    fn below(folder: &Path, depth: usize) -> Vec<PathBuf> {
        match folder.join(FILE) {
            file if file.is_file() => vec![file],
            _ if depth == MAX_DEPTH || folder.ends_with("node_modules") => Vec::new(),
            _ => children(folder).iter().flat_map(|child| below(child, depth + 1)).collect(),
        }
    }
    let loose = if root.join(FILE).exists() { Vec::new() } else { markdown_in(root) };
    [loose, below(root, 0)].concat()
}

impl Skill {
    pub(super) fn read(path: PathBuf) -> Result<Option<Self>> {
        let ((front, body), has_folder) = (read_document(&path)?, path.ends_with(FILE));
        let Some(description) = front.description.filter(|description| !description.trim().is_empty()) else {
            let missing =
                Error::Usage(format!("{}:1: a skill needs a `description` in its front matter", path.display()));
            return if has_folder { Err(missing) } else { Ok(None) };
        };
        let by_place = if has_folder { path.parent().and_then(Path::file_name) } else { path.file_stem() };
        let name = front.name.unwrap_or_else(|| by_place.unwrap_or_default().to_string_lossy().into());
        Ok(Some(Self {
            name: name.split_whitespace().collect::<Vec<_>>().join("-"),
            description: text::brief(&description, MAX_DESCRIPTION_CHARS),
            path,
            body,
            hidden: front.disable_model_invocation,
        }))
    }

    pub(super) fn invoke(&self, request: &str) -> String {
        let Self { name, path, body, .. } = self;
        format!("<skill name=\"{name}\" location=\"{}\">\n{body}\n</skill>\n\n{request}", path.display())
            .trim_end()
            .into()
    }
}

pub(super) fn listing(skills: &[Skill]) -> String {
    let line = |Skill { name, description, path, .. }: &Skill| {
        format!("<skill name=\"{name}\" location=\"{}\">{}</skill>\n", path.display(), description.replace('<', "&lt;"))
    };
    match skills.iter().filter(|skill| !skill.hidden).map(line).collect::<String>() {
        lines if lines.is_empty() => lines,
        lines => format!(
            "When a task fits one of these skills, read its file first. Paths in it start from its folder.\n\
             <available_skills>\n{lines}</available_skills>"
        ),
    }
}
