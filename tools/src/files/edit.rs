use std::io;

use schemars::JsonSchema;
use serde::Deserialize;

use super::replace::{FileTool, Replacement, Target};
use super::splice::{Edit, splice};
use super::{cannot, diff};
use crate::{Call, Output, Tool};

#[derive(Deserialize, JsonSchema)]
struct Args {
    /// Relative or absolute path
    path: String,
    /// Replacements, each matched against the original file
    edits: Vec<Edit>,
}

/// Models also put a single replacement at the top level.
#[derive(Deserialize)]
struct Single {
    path: String,
    #[serde(flatten)]
    edit: Edit,
}

/// The `edit` tool.
pub fn edit() -> impl Tool {
    let description = "Replace text in a file. Each oldText must occur exactly once, and they must not overlap.";
    FileTool::new::<Args>("edit", description, prepare)
}

fn prepare(call: &Call) -> Result<(Target, Replacement), Output> {
    let single = |error| call.parse().map(|Single { path, edit }| Args { path, edits: vec![edit] }).or(Err(error));
    let Args { path, edits } = call.parse().or_else(single)?;
    let failed = |error: io::Error| cannot("edit", &path, &error);
    let target = Target::lock(call, path.as_ref(), true).map_err(failed)?;
    let old = target.content().map_err(failed)?;
    let new = splice(old, &edits).map_err(|why| Output::error(format!("{path} was not changed: {why}")))?;
    let count = if edits.len() == 1 { "1 replacement".into() } else { format!("{} replacements", edits.len()) };
    let [masked_old, masked_new] = [old, &new].map(|content| call.environment.secrets.mask(content));
    let done =
        Output::text(format!("Made {count} in {path}.")).with_details(&diff::details(&path, &masked_old, &masked_new));
    Ok((target, Replacement::new(new, done)))
}
