//! The server's side of the Unix socket, through which the local commands reach its sessions.

use std::sync::Arc;

use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};

use super::events::Watcher;
use super::pool::Pool;
use super::problem::Problem;
use crate::controller::{about_store, commands_from, response};
use crate::{Error, Result};

pub(super) async fn serve(pool: Arc<Pool>, input: OwnedReadHalf, mut output: OwnedWriteHalf) -> Result<()> {
    let ((mut commands, _reading), mut watcher) = (commands_from(input), None::<Watcher>);
    loop {
        let values = tokio::select! {
            command = commands.recv() => {
                let Some(command) = command.transpose()? else { return Ok(()) };
                let answered = answer(&pool, &command, &mut watcher).await;
                vec![response(&command, answered.map_err(|problem| problem.error))]
            }
            Some(events) = async { Some(watcher.as_mut()?.next().await) } => events?.1,
        };
        let lines: String = values.iter().map(|value| format!("{value}\n")).collect();
        output.write_all(lines.as_bytes()).await.map_err(Error::output)?;
    }
}

async fn answer(pool: &Arc<Pool>, command: &Value, watcher: &mut Option<Watcher>) -> Result<Value, Problem> {
    if let Some(answer) = about_store(&pool.store, command) {
        return Ok(answer?);
    }
    let session = pool.listing(serde_json::from_value(command["sessionId"].clone()).unwrap_or_default())?.header;
    if command["type"] == "subscribe" {
        *watcher = Some(Watcher::start(pool.clone(), session.id, None).await?);
        return Ok(Value::Null);
    }
    pool.command(session, command.as_object().cloned().unwrap_or_default()).await
}
