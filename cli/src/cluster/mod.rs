//! Sessions that workers run. Temporal says which worker has one, and object storage holds its journal and its orders.

mod client;
mod shelf;
mod worker;
mod workflow;

use temporalio_client::envconfig::LoadClientConfigProfileOptions;
use temporalio_client::{Client, ClientOptions, Connection};

pub(crate) use self::client::{order, read, run, stores};
pub(crate) use self::worker::work;
use crate::{Error, Result};

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn task_queue() -> String {
    variable("ONCELY_TASK_QUEUE").unwrap_or("oncely".into())
}

fn failed(error: impl std::error::Error) -> Error {
    Error::Failed(format!("Temporal: {}", oncely_tools::net::explain(&error)))
}

async fn connect() -> Result<Client> {
    oncely_tools::net::choose_cryptography();
    let (connection, client) =
        ClientOptions::load_from_config(LoadClientConfigProfileOptions::default()).map_err(failed)?;
    let connection = Connection::connect(connection).await;
    let unreachable = |error| Error::Failed(format!("cannot connect; check TEMPORAL_ADDRESS. {}", failed(error)));
    Client::new(connection.map_err(unreachable)?, client).map_err(failed)
}
