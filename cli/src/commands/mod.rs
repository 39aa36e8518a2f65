//! One module per group of commands.

pub(crate) mod audit;
pub(crate) mod control;
mod demo;
mod doctor;
pub(crate) mod export;
pub(crate) mod import;
pub(crate) mod inspect;
mod prompt;
pub(crate) mod remove;
pub(crate) mod resume;
mod salvage;
pub(crate) mod sessions;
pub(crate) mod undo;
pub(crate) mod verify;

use std::pin::Pin;

use clap::CommandFactory;
use oncely_engine::Decision;

use crate::Result;
use crate::args::{Cli, Command};
use crate::config::Home;
use crate::extensions::packages;

pub(crate) async fn dispatch(cli: Cli, home: Home) -> Result<()> {
    match cli.command {
        None => match (&cli.prompt.list_models, &cli.prompt.export) {
            (Some(query), _) => doctor::list_models(&home, query),
            (_, Some(session)) => export::Export::like_pi(session, cli.prompt.words.first()).run(&home),
            (None, None) => apart(|| prompt::run(cli.prompt, home)).await,
        },
        Some(Command::Resume(command)) => apart(|| command.run(home)).await,
        Some(Command::Sessions(command)) => command.run(&home),
        Some(Command::Show(command)) => command.run(&home),
        Some(Command::Watch(command)) => command.run(&home),
        Some(Command::Steer(command)) => apart(|| command.run(home)).await,
        Some(Command::Abort(command)) => apart(|| command.run(home)).await,
        Some(Command::Audit(command)) => command.run(&home),
        Some(Command::Verify(command)) => apart(|| command.run(&home)).await,
        Some(Command::Resolve(command)) => apart(|| command.run(home)).await,
        Some(Command::Approve(command)) => apart(|| command.run(home, Decision::Approve)).await,
        Some(Command::Deny(command)) => apart(|| command.run(home, Decision::Deny)).await,
        Some(Command::Undo(command)) => apart(|| command.run(home)).await,
        Some(Command::Export(command)) => command.run(&home),
        Some(Command::Import(command)) => apart(|| command.run(&home)).await,
        Some(Command::Rm(command)) => command.run(&home),
        Some(Command::Serve(command)) => apart(|| command.run(home)).await,
        Some(Command::Attach(command)) => apart(|| command.run(home)).await,
        Some(Command::Acp(flags)) => apart(|| crate::acp::serve(home, flags)).await,
        Some(Command::Worker(flags)) => apart(|| crate::cluster::work(home, flags)).await,
        Some(Command::Install { source }) => packages::install(&home, &source),
        Some(Command::Remove { name }) => packages::remove(&home, &name),
        Some(Command::List { json }) => packages::list(&home, json),
        Some(Command::Doctor) => apart(|| doctor::run(&home)).await,
        Some(Command::Demo) => demo::run(),
        Some(Command::Completions { shell }) => generated(|out| {
            clap_complete::generate(shell, &mut Cli::command(), "oncely", out);
            Ok(())
        }),
        Some(Command::Man) => generated(|out| clap_mangen::Man::new(Cli::command()).render(out)),
    }
}

/// Keeps a command's state off the stack and its code out of `dispatch`, so that a run touches only its own.
#[inline(never)]
fn apart<'a, F: Future<Output = Result<()>> + 'a>(
    start: impl FnOnce() -> F,
) -> Pin<Box<dyn Future<Output = Result<()>> + 'a>> {
    Box::pin(start())
}

fn generated(write: impl FnOnce(&mut Vec<u8>) -> std::io::Result<()>) -> Result<()> {
    let mut text = Vec::new();
    write(&mut text).map_err(crate::Error::output)?;
    crate::text::print(String::from_utf8_lossy(&text))
}
