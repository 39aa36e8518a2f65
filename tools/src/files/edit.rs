use std::io;

use schemars::JsonSchema;
use serde::Deserialize;

use super::replace::{FileTool, Target};
use super::splice::{Replacement, splice};
use super::{cannot, diff};
use crate::{Call, Output, Prepared, Tool};

#[derive(Deserialize, JsonSchema)]
struct Args {
    /// Relative or absolute path
    path: String,
    /// Replacements, each matched against the original file
    edits: Vec<Replacement>,
}

/// Models also put a single replacement at the top level.
#[derive(Deserialize)]
struct Single {
    path: String,
    #[serde(flatten)]
    edit: Replacement,
}

/// The `edit` tool.
pub fn edit() -> impl Tool {
    let description = "Replace text in a file. Each oldText must occur exactly once, and they must not overlap.";
    FileTool::new::<Args>("edit", description, prepare)
}

fn prepare(call: &Call) -> Result<Prepared, Output> {
    let single = |error| call.parse().map(|Single { path, edit }| Args { path, edits: vec![edit] }).or(Err(error));
    let Args { path, edits } = call.parse().or_else(single)?;
    let failed = |error: io::Error| cannot("edit", &path, &error);
    let target = Target::lock(call, &path).map_err(failed)?;
    let old = target.content().map_err(failed)?;
    let new = splice(old, &edits).map_err(|why| Output::error(format!("{path} was not changed: {why}")))?;
    let count = if edits.len() == 1 { "1 replacement".into() } else { format!("{} replacements", edits.len()) };
    let done = Output::text(format!("Made {count} in {path}.")).with_details(&diff::details(&path, old, &new));
    target.replace_with(new, done, call)
}
