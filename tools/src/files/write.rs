use schemars::JsonSchema;
use serde::Deserialize;

use super::cannot;
use super::replace::{FileTool, Replacement, Target};
use crate::{Call, Output, Tool};

#[derive(Deserialize, JsonSchema)]
struct Args {
    /// Relative or absolute path
    path: String,
    /// The whole new content
    content: String,
}

/// The `write` tool.
pub fn write() -> impl Tool {
    FileTool::new::<Args>("write", "Create or overwrite a file, creating its parent directories.", prepare)
}

fn prepare(call: &Call) -> Result<(Target, Replacement), Output> {
    let Args { path, content } = call.parse()?;
    let target = Target::lock(call, path.as_ref(), true).map_err(|error| cannot("write", &path, &error))?;
    let done = Output::text(format!("Wrote {} bytes to {path}.", content.len()));
    Ok((target, Replacement::new(content.into_bytes(), done)))
}
