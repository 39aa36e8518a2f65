//! Oncely's command line. To put an agent in your own program, use `oncely-engine`.

mod args;
mod assemble;
mod bundle;
mod commands;
mod config;
mod context;
mod controller;
mod environment;
mod error;
mod extensions;
mod headless;
mod input;
mod manual;
mod pi;
mod places;
mod progress;
mod reader;
mod report;
mod socket;
#[cfg(feature = "otlp")]
mod telemetry;
mod terminal;
mod text;
mod tree;
mod undo;

use std::process::ExitCode;
use std::sync::Arc;

use oncely_tools::Tool;

use crate::args::{Cli, Mode};
use crate::config::Home;
use crate::error::{Error, Result};

/// Runs the command line, with `tools` on top of the built-in ones.
pub fn main_with(tools: Vec<Arc<dyn Tool>>) -> ExitCode {
    let cli = Cli::from_env();
    let speaks_json = cli.run_flags().is_some_and(|flags| flags.mode == Mode::Json);
    #[cfg(feature = "otlp")]
    let _exporter = telemetry::Exporter::start();
    let run = || {
        let mut home = Home::find(cli.agent_dir.clone(), cli.session_dir.clone(), tools)?;
        home.loads_plugins = !cli.run_flags().is_some_and(|flags| flags.launch.no_extensions);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(Error::io("start the runtime"))?;
        let result = runtime.block_on(commands::dispatch(cli, home));
        // A tool that ignored its cancellation must not keep the process alive.
        runtime.shutdown_background();
        result
    };
    match run() {
        Ok(()) | Err(Error::ReaderLeft) => ExitCode::SUCCESS,
        Err(error) => {
            if speaks_json {
                let record =
                    serde_json::json!({"type": "error", "message": error.to_string(), "exitCode": error.code()});
                text::print(format_args!("{record}\n")).ok();
            }
            text::say(&error);
            ExitCode::from(error.code())
        }
    }
}
