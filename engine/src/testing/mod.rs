//! Helpers for testing agents and tools without a real model.

mod crash;
mod server;
mod wire;

pub use crash::{CrashPoint, CrashReport, Trial, crash_test};
pub use server::{Received, Response, ScriptedModel};
