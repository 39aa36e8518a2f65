use schemars::JsonSchema;
use serde::Deserialize;

use super::cannot;
use super::replace::{FileTool, Target};
use crate::{Call, Output, Prepared, Tool};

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

fn prepare(call: &Call) -> Result<Prepared, Output> {
    let Args { path, content } = call.parse()?;
    let target = Target::lock(call, &path).map_err(|error| cannot("write", &path, &error))?;
    let done = Output::text(format!("Wrote {} bytes to {path}.", content.len()));
    target.replace_with(content.into_bytes(), done, call)
}
