//! One module per group of commands.

pub(crate) mod audit;
pub(crate) mod control;
mod demo;
mod doctor;
pub(crate) mod inspect;
mod prompt;
pub(crate) mod resume;
pub(crate) mod sessions;
pub(crate) mod verify;

use oncely_engine::Decision;

use crate::Result;
use crate::args::{Cli, Command};
use crate::config::Home;

pub(crate) async fn dispatch(cli: Cli, home: Home) -> Result<()> {
    match cli.command {
        None => match &cli.prompt.list_models {
            Some(query) => doctor::list_models(&home, query),
            None => prompt::run(cli.prompt, home).await,
        },
        Some(Command::Resume(command)) => command.run(home).await,
        Some(Command::Sessions(command)) => command.run(&home),
        Some(Command::Show(command)) => command.run(&home),
        Some(Command::Watch(command)) => command.run(&home),
        Some(Command::Steer(command)) => command.run(home).await,
        Some(Command::Abort(command)) => command.run(home).await,
        Some(Command::Audit(command)) => command.run(&home),
        Some(Command::Verify(command)) => command.run(&home).await,
        Some(Command::Resolve(command)) => command.run(home).await,
        Some(Command::Approve(command)) => command.run(home, Decision::Approve).await,
        Some(Command::Deny(command)) => command.run(home, Decision::Deny).await,
        Some(Command::Doctor) => doctor::run(&home),
        Some(Command::Demo) => demo::run(),
    }
}
