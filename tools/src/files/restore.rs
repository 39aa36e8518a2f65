use std::io;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::cannot;
use super::replace::{FileTool, Replacement, Target};
use crate::{Call, Output, Tool};

/// The arguments of [`restore`]. Hashes are in hex, and `None` stands for no file.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Restore {
    /// The file.
    pub path: PathBuf,
    /// What it must hold now.
    pub from: Option<String>,
    /// What it is to hold.
    pub to: Option<String>,
    /// The blob with that content, perhaps with secrets masked.
    pub blob: Option<String>,
    /// Its permission bits.
    pub mode: u32,
    /// When deleting it: how many folders above it to delete too, if they are empty.
    pub folders: usize,
    /// The permission bits for folders above it that have to be created, nearest first.
    pub folder_modes: Vec<u32>,
}

/// The `undo` tool, which puts a file back as it was. It is for the user, not for a model. `blob` gives stored content.
pub fn restore(blob: impl Fn(blake3::Hash) -> io::Result<Vec<u8>> + Send + Sync + 'static) -> impl Tool {
    FileTool::new::<Restore>("undo", "Put a file back as it was.", move |call| prepare(call, &blob))
}

fn prepare(call: &Call, blob: &dyn Fn(blake3::Hash) -> io::Result<Vec<u8>>) -> Result<(Target, Replacement), Output> {
    let Restore { path, from, to, blob: address, mode, folders, folder_modes } = call.parse()?;
    let name = path.strip_prefix(&call.cwd).unwrap_or(&path).to_string_lossy();
    let attempt = || {
        let target = Target::lock(call, &path, false)?;
        if target.hash()?.map(|hash| hash.to_string()) != from {
            return Err(io::Error::other("it has changed since"));
        }
        let stored = address.map(|address| blob(address.parse().map_err(io::Error::other)?)).transpose()?;
        let is_right = |content: &Vec<u8>| Some(blake3::hash(content).to_string()) == to;
        let unmasked = |stored: Vec<u8>| Some(call.environment.secrets.unmask(&stored).into_owned()).filter(is_right);
        let content = stored.and_then(|stored| if is_right(&stored) { Some(stored) } else { unmasked(stored) });
        if content.is_some() != to.is_some() {
            return Err(io::Error::other(
                "it held a secret that is no longer configured; set that as it was and try again",
            ));
        }
        let done = Output::text(format!("{} {name}.", if content.is_some() { "Restored" } else { "Deleted" }));
        Ok((target, Replacement { content, mode: Some(mode), empty_folders: folders, folder_modes, done }))
    };
    attempt().map_err(|error| cannot("restore", &name, &error))
}
