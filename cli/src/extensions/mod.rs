//! What comes from outside the binary: plugins, MCP servers and packages.

pub(crate) mod mcp;
pub(crate) mod packages;
pub(crate) mod plugins;
