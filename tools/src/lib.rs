//! The contract between Oncely's engine and a tool, and the built-in tools.
//!
//! A [`Tool`] declares its [`Effect`], which decides what the engine may do with a call that a crash left open.
//! [`FnTool`] makes a tool from an async function.

#[cfg(feature = "bash")]
mod bash;
mod contract;
#[cfg(feature = "files")]
mod files;
mod function;
#[cfg(feature = "images")]
pub mod images;
#[cfg(feature = "mcp")]
pub mod mcp;
#[cfg(feature = "net")]
pub mod net;
mod output;
#[cfg(feature = "plugins")]
pub mod plugins;
pub mod points;
mod sandbox;
mod schema;
#[cfg(feature = "search")]
mod search;
mod secrets;
mod steps;
pub mod sys;
#[cfg(feature = "track")]
mod track;
#[cfg(feature = "web")]
pub mod web;

#[cfg(all(test, feature = "bash", feature = "files"))]
mod tests;

#[cfg(feature = "bash")]
pub use bash::Bash;
pub use contract::{
    BoxFuture, Call, Effect, Environment, Evidence, FileChange, Key, Nonce, Prepared, Recorder, Spec, Subject, Tool,
};
#[cfg(feature = "files")]
pub use files::{Restore, edit, patch, read, restore, write};
pub use function::{FnTool, ToolError};
pub use oncely_macros::tool;
pub use output::{Content, Output};
pub use sandbox::Sandbox;
pub use schemars::{self, JsonSchema};
#[cfg(feature = "search")]
pub use search::{find, grep, ls};
pub use secrets::Secrets;
pub use steps::Stopped;
#[cfg(feature = "track")]
pub use track::Tracked;
pub use {serde, serde_json};

/// `read`, `bash`, `edit` and `write`, with their default settings.
#[cfg(all(feature = "bash", feature = "files"))]
pub fn coding_tools() -> Vec<std::sync::Arc<dyn Tool>> {
    use std::sync::Arc;
    vec![Arc::new(read()), Arc::new(Bash::default()), Arc::new(edit()), Arc::new(write())]
}
