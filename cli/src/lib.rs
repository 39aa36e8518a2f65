//! Oncely's command line. To put an agent in your own program, use `oncely-engine`.

mod acp;
mod args;
mod assemble;
mod bundle;
#[cfg_attr(not(feature = "cluster"), path = "cluster/absent.rs")]
mod cluster;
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
mod server;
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
use tokio::runtime::Builder;

use crate::args::{Cli, Mode};
use crate::config::Home;
use crate::error::{Error, Result};

/// Enough for many files to share one commit of the file system's own journal.
const MAX_FILE_THREADS: usize = 128;

/// Runs the command line, with `tools` on top of the built-in ones.
pub fn main_with(tools: Vec<Arc<dyn Tool>>) -> ExitCode {
    let cli = Cli::from_env();
    let speaks_json = cli.run_flags().is_some_and(|flags| flags.mode == Mode::Json);
    #[cfg(feature = "otlp")]
    let _exporter = telemetry::Exporter::start();
    let run = || {
        let mut home = Home::find(cli.agent_dir.clone(), cli.session_dir.clone(), tools)?;
        home.loads_plugins = !cli.run_flags().is_some_and(|flags| flags.launch.no_extensions);
        let mut runtime = if cli.is_host() { Builder::new_multi_thread() } else { Builder::new_current_thread() };
        let runtime = runtime
            .max_blocking_threads(MAX_FILE_THREADS)
            .enable_all()
            .build()
            .map_err(Error::io("start the runtime"))?;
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
