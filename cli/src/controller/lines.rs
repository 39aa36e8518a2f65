//! The RPC protocol on a byte stream: one JSON object per line, each way.

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::{Controller, Follower, queries};
use crate::{Error, Result, progress};

const MAX_LINE_BYTES: u64 = 64 << 20;
/// Each read of stdin is a trip to another thread.
const READ_BYTES: usize = 256 << 10;
/// These take long, so the commands after them do not wait. All others are carried out in order.
const SLOW: [&str; 4] = ["bash", "compact", "navigate", "undo"];
/// The response to one of these comes before the events that it causes. Any other comes after them.
const STARTING: [&str; 7] = ["prompt", "steer", "follow_up", "resume", "approve", "deny", "resolve"];

/// Answers the commands on `input` until it ends. Events go out after a `subscribe` command, or from the start if the
/// client `owns` the session. Then the end of its input also cancels the run.
pub(crate) async fn serve(
    controller: Controller,
    input: impl AsyncRead + Unpin + Send + 'static,
    output: impl AsyncWrite + Unpin + Send,
    owns: bool,
) -> Result<()> {
    let ((mut commands, _reading), mut slow) = (commands_from(input), JoinSet::new());
    let follower = if owns { Some(controller.follow().await?) } else { None };
    let (mut client, mut open) = (Client { controller: controller.clone(), output, follower, owns, bash: None }, true);
    while open || !slow.is_empty() {
        tokio::select! {
            biased;
            command = commands.recv(), if open => match command {
                Some(Ok(command)) if SLOW.iter().any(|name| command["type"] == *name) => {
                    if command["type"] == "bash" {
                        client.bash = Some((command["id"].clone(), String::new()));
                    }
                    let controller = controller.clone();
                    slow.spawn(async move { response(&command, controller.command(&command).await) });
                }
                Some(Ok(command)) => client.answer(&command).await?,
                Some(Err(error)) => client.send(vec![response(&json!({"type": "parse"}), Err(error))]).await?,
                None => {
                    open = false;
                    if owns {
                        controller.stop().await?;
                    }
                }
            },
            Some(Ok(response)) = slow.join_next() => client.send_after_events(vec![response]).await?,
            events = async { client.follower.as_mut()?.next().await }, if client.follower.is_some() => match events {
                Some(events) => client.send(events).await?,
                // This says why the session has stopped.
                None if owns => return controller.read(|_| ()).await,
                None => client.follower = None,
            },
        }
    }
    client.send_after_events(Vec::new()).await
}

/// The JSON lines of `input`, which is read until the second value is dropped.
pub(crate) fn commands_from(
    input: impl AsyncRead + Unpin + Send + 'static,
) -> (mpsc::Receiver<Result<Value>>, JoinSet<()>) {
    let ((sender, commands), mut reading) = (mpsc::channel(1), JoinSet::new());
    reading.spawn(async move {
        let (mut input, mut is_skipping) = (BufReader::with_capacity(READ_BYTES, input), false);
        while let Some(command) = next_command(&mut input, &mut is_skipping).await
            && sender.send(command).await.is_ok()
        {}
    });
    (commands, reading)
}

struct Client<W> {
    controller: Controller,
    output: W,
    follower: Option<Follower>,
    owns: bool,
    /// The id of its `bash` command, and the output that it has had.
    bash: Option<(Value, String)>,
}

impl<W: AsyncWrite + Unpin> Client<W> {
    async fn answer(&mut self, command: &Value) -> Result<()> {
        let result = match command["type"].as_str() {
            Some("subscribe") if let Err(error) = self.controller.is_meant(command) => Err(error),
            Some("subscribe") => {
                self.controller.follow().await.map(|follower| self.follower = Some(follower)).map(|()| Value::Null)
            }
            Some("get_tree") => match self.controller.entries(None).await {
                Ok((entries, leaf)) => {
                    let (head, tree) = (response(command, Ok(Value::Null)).to_string(), queries::tree_text(&entries));
                    let line = format!(
                        "{},\"data\":{{\"tree\":{tree},\"leafId\":{}}}}}\n",
                        &head[..head.len() - 1],
                        json!(leaf)
                    );
                    return self.write(&line).await;
                }
                Err(error) => Err(error),
            },
            _ => self.controller.command(command).await,
        };
        let response = vec![response(command, result)];
        if STARTING.iter().any(|name| command["type"] == *name) {
            self.send(response).await
        } else {
            self.send_after_events(response).await
        }
    }

    async fn send_after_events(&mut self, values: Vec<Value>) -> Result<()> {
        let events = match &mut self.follower {
            Some(follower) => follower.backlog().await,
            None => Vec::new(),
        };
        self.send([events, values].concat()).await
    }

    async fn send(&mut self, values: Vec<Value>) -> Result<()> {
        let answered = values.iter().any(|value| value["type"] == "agent_settled");
        let lines: String = values
            .into_iter()
            .filter_map(|value| self.as_bash_update(value))
            .map(|value| format!("{value}\n"))
            .collect();
        self.write(&lines).await?;
        // A mere watcher is not who asked.
        if answered && self.owns {
            self.controller.session().mark_delivered().await.ok();
        }
        Ok(())
    }

    /// Pi reports the user's own command as deltas, and not as a tool call.
    fn as_bash_update(&mut self, event: Value) -> Option<Value> {
        let Some((id, shown)) = self.bash.as_mut().filter(|_| event["byUser"] == true && event["toolName"] == "bash")
        else {
            return Some(event);
        };
        let output = progress::text_of(&event.get("partialResult").or(event.get("result"))?["content"]);
        let delta = output.strip_prefix(&*shown).unwrap_or(&output).to_owned();
        *shown = output;
        (!delta.is_empty()).then(|| json!({"type": "bash_execution_update", "id": id, "delta": delta}))
    }

    async fn write(&mut self, lines: &str) -> Result<()> {
        self.output.write_all(lines.as_bytes()).await.map_err(Error::output)?;
        self.output.flush().await.map_err(Error::output)
    }
}

/// A line that is too long is refused at once, and its rest is then skipped.
async fn next_command(input: &mut (impl AsyncBufReadExt + Unpin), is_skipping: &mut bool) -> Option<Result<Value>> {
    let mut line = Vec::new();
    loop {
        line.clear();
        let read = input.take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await.ok().filter(|read| *read > 0)?;
        let goes_on = read as u64 == MAX_LINE_BYTES && line.last() != Some(&b'\n');
        if std::mem::replace(is_skipping, goes_on) {
            continue;
        } else if goes_on {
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
        Ok(Value::Null) if !command["type"].as_str().is_some_and(|name| name.starts_with("cycle_")) => {}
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
