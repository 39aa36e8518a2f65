//! The RPC protocol on a byte stream: one JSON object per line, each way.

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::Controller;
use crate::pi::Feed;
use crate::{Error, Result};

const MAX_LINE_BYTES: u64 = 64 << 20;
const OUTPUT_BUFFER: usize = 64;

/// Answers the commands on `input` until it ends. Events go out from the start, or after a `subscribe` command.
pub(crate) async fn serve(
    controller: Controller,
    input: impl AsyncRead + Unpin + Send,
    mut output: impl AsyncWrite + Unpin + Send,
    subscribed: bool,
) {
    let (out, mut outgoing) = mpsc::channel::<Value>(OUTPUT_BUFFER);
    let write = async {
        while let Some(value) = outgoing.recv().await {
            output.write_all(format!("{value}\n").as_bytes()).await?;
            if outgoing.is_empty() {
                output.flush().await?;
            }
        }
        std::io::Result::Ok(())
    };
    let read =
        async move {
            let (mut input, mut commands, mut feeds) = (BufReader::new(input), JoinSet::new(), JoinSet::new());
            if subscribed && let Ok(feed) = Feed::of(&controller.session()).await {
                feeds.spawn(feed.forward(out.clone()));
            }
            while let Some(command) = next_command(&mut input).await {
                while commands.try_join_next().is_some() {}
                let (controller, out) = (controller.clone(), out.clone());
                match command {
                    Err(error) => drop(out.send(response(&json!({"type": "parse"}), Err(error))).await),
                    Ok(command) if command["type"] == "subscribe" => {
                        let feed = Feed::of(&controller.session()).await;
                        let (answer, feed) =
                            feed.map_or_else(|error| (Err(error), None), |feed| (Ok(Value::Null), Some(feed)));
                        out.send(response(&command, answer)).await.ok();
                        feed.map(|feed| feeds.spawn(feed.forward(out)));
                    }
                    Ok(command) => drop(commands.spawn(async move {
                        out.send(response(&command, controller.command(&command).await)).await.ok()
                    })),
                }
            }
            commands.join_all().await;
        };
    // A failed write closes the channel, which ends whatever was about to send.
    drop(tokio::join!(read, write));
}

async fn next_command(input: &mut (impl AsyncBufReadExt + Unpin)) -> Option<Result<Value>> {
    let (mut line, mut too_long) = (Vec::new(), false);
    loop {
        line.clear();
        let read = input.take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await.ok().filter(|read| *read > 0)?;
        if read as u64 == MAX_LINE_BYTES && line.last() != Some(&b'\n') {
            too_long = true;
        } else if too_long {
            return Some(Err(Error::Usage("a command may have at most 64 MiB".into())));
        } else if !line.trim_ascii().is_empty() {
            let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line);
            return Some(
                serde_json::from_slice(text)
                    .map_err(|error| Error::Usage(format!("a command must be one line of JSON: {error}"))),
            );
        }
    }
}

pub(crate) fn response(command: &Value, result: Result<Value>) -> Value {
    let mut response = json!({"type": "response", "command": command["type"], "success": result.is_ok()});
    if !command["id"].is_null() {
        response["id"] = command["id"].clone();
    }
    match result {
        Ok(Value::Null) => {}
        Ok(data) => response["data"] = data,
        Err(error) => (response["error"], response["exitCode"]) = (error.to_string().into(), error.code().into()),
    }
    response
}

/// The inverse of [`response`].
pub(crate) fn outcome(mut response: Value) -> Result<Value> {
    match response["error"].as_str() {
        Some(error) => Err(Error::with_code(response["exitCode"].as_u64().unwrap_or(1), error.into())),
        None => Ok(response["data"].take()),
    }
}
