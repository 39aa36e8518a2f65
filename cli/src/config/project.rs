//! A project's own folder of settings and resources, which loads only once the user trusts the project.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::{Home, read_json, update_json};
use crate::Result;
use crate::args::Launch;

/// Pi's folder serves where a project has none for Oncely.
const FOLDERS: [&str; 2] = [".oncely", ".pi"];
const CONTENTS: [&str; 7] =
    ["settings.json", "SYSTEM.md", "APPEND_SYSTEM.md", "skills", "prompts", "mcp.json", "plugins"];

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Trust {
    #[default]
    Ask,
    Always,
    Never,
}

#[derive(Clone, Default)]
pub(crate) struct Project {
    folder: Option<PathBuf>,
    shared_skills: Vec<PathBuf>,
    trust: Trust,
}

impl Project {
    pub(crate) fn at(home: &Home, cwd: &Path, launch: &Launch, default: Trust) -> Result<Self> {
        let has_contents = |folder: &PathBuf| folder.is_dir() && CONTENTS.iter().any(|name| folder.join(name).exists());
        let folder =
            FOLDERS.map(|name| cwd.join(name)).into_iter().filter(|folder| *folder != home.folder).find(has_contents);
        let depth = cwd.ancestors().position(|folder| folder.join(".git").exists()).unwrap_or(0);
        let in_repository =
            cwd.ancestors().take(depth + 1).filter(|folder| Some(*folder) != std::env::home_dir().as_deref());
        let shared_skills: Vec<_> =
            in_repository.map(|folder| folder.join(".agents/skills")).filter(|folder| folder.is_dir()).collect();
        let decided = match (launch.approve, launch.no_approve) {
            (_, true) => Some(false),
            (true, _) => Some(true),
            _ if folder.is_none() && shared_skills.is_empty() => None,
            _ => {
                let saved: BTreeMap<PathBuf, Option<bool>> = read_json(&home.folder.join("trust.json"))?;
                cwd.ancestors().find_map(|folder| *saved.get(folder)?)
            }
        };
        let trust = decided.map_or(default, |trusted| if trusted { Trust::Always } else { Trust::Never });
        Ok(Self { folder, shared_skills, trust })
    }

    /// Its folder, if it has one and is trusted.
    pub(crate) fn folder(&self) -> Option<&Path> {
        self.folder.as_deref().filter(|_| self.is_trusted())
    }

    pub(crate) fn is_trusted(&self) -> bool {
        self.trust == Trust::Always
    }

    pub(crate) fn shared_skills(&self) -> impl Iterator<Item = PathBuf> {
        self.shared_skills.iter().filter(|_| self.is_trusted()).cloned()
    }

    /// What was left out only because the user has not been asked.
    pub(crate) fn undecided(&self) -> Option<String> {
        let folders: Vec<_> =
            self.folder.iter().chain(&self.shared_skills).map(|path| path.to_string_lossy()).collect();
        (self.trust == Trust::Ask && !folders.is_empty()).then(|| folders.join(" and "))
    }
}

pub(crate) fn remember_trust(home: &Home, cwd: &Path, trusted: bool) -> Result<()> {
    update_json(&home.folder.join("trust.json"), &cwd.to_string_lossy(), trusted.into())
}
