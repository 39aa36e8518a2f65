//! The tools of MCP servers, over stdio or streamable HTTP.

mod connection;
mod grants;
mod oauth;
mod tokens;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use rmcp::model::{CallToolResponse, GetTaskParams};
use rmcp::service::ServiceError;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use self::connection::Connection;
pub use self::grants::Grant;
pub use self::oauth::OAuth;
use self::oauth::{Authority, challenge};
use crate::{Call, Content, Effect, Environment, FnTool, Output, Spec, Stopped, Tool, ToolError, schema};

const TASKS: &str = "io.modelcontextprotocol/tasks";
const KEY_FIELD: &str = "oncely/idempotencyKey";
const MAX_PAGES: usize = 100;
const MAX_SIGN_INS: usize = 2;
const SEARCH_RESULTS: usize = 5;
/// JSON-RPC's codes for a request that was refused as it stood: invalid request, method and parameters.
const REFUSALS: std::ops::RangeInclusive<i32> = -32602..=-32600;

/// How to reach a server.
#[derive(Debug, Clone, PartialEq)]
pub struct Config {
    /// Its tools are called `mcp__NAME__TOOL`.
    pub name: String,
    /// Where it is.
    pub transport: Transport,
    /// The limit for the handshake and for each request.
    pub timeout: Duration,
    /// Whether to try the handshake of protocol 2026-07-28 first, which an older server may take ten seconds to ignore.
    pub discover: bool,
    /// Whether a form that the server sends is answered with its own defaults. Otherwise it is declined.
    pub accepts_defaults: bool,
    /// What a server that we start is confined to.
    pub environment: Environment,
}

/// See [`Config::transport`].
#[derive(Debug, Clone, PartialEq)]
#[allow(missing_docs)]
pub enum Transport {
    Stdio { command: String, args: Vec<String>, env: Vec<(String, String)>, cwd: PathBuf },
    Http { url: String, headers: Vec<(String, String)>, oauth: Option<Box<OAuth>> },
}

/// A server that has listed its tools. One that we started ends, with all its processes, when this and they are dropped.
pub struct Server {
    /// What it was connected with.
    pub config: Config,
    connection: tokio::sync::Mutex<Option<Arc<Connection>>>,
    authority: Option<Authority>,
    listed: Vec<rmcp::model::Tool>,
    has_tasks: bool,
}

impl Server {
    /// Connects and lists the tools.
    pub async fn connect(config: Config) -> Result<Arc<Self>, ToolError> {
        let authority = match &config.transport {
            Transport::Http { url, oauth: Some(oauth), .. } => Some(Authority::new(url, oauth).await?),
            Transport::Http { .. } | Transport::Stdio { .. } => None,
        };
        let server = Self { config, connection: None.into(), authority, listed: Vec::new(), has_tasks: false };
        let (listed, has_tasks) = server.signed_in(|| server.list()).await?;
        Ok(Arc::new(Self { listed, has_tasks, ..server }))
    }

    /// The tools, and whether the server has tasks.
    async fn list(&self) -> Result<(Vec<rmcp::model::Tool>, bool), ToolError> {
        let service = &self.connection().await?.service;
        let listing = tokio::time::timeout(self.config.timeout, service.list_all_tools_with_max_pages(MAX_PAGES));
        let capabilities = json!(service.peer_info().map(|info| info.capabilities.clone()));
        let listed = match listing.await.map_err(|_| "it did not list its tools in time")?.map_err(ToolError::from) {
            Err(error) if capabilities["tools"].is_null() && challenge(&error).is_none() => Vec::new(),
            listed => listed?.items,
        };
        Ok((listed, !capabilities["extensions"][TASKS].is_null()))
    }

    /// Makes `attempt` again after a sign-in, if the server refused it for want of one.
    async fn signed_in<T, F>(&self, attempt: impl Fn() -> F) -> Result<T, ToolError>
    where
        F: Future<Output = Result<T, ToolError>>,
    {
        for sign_ins in 0.. {
            let result = attempt().await;
            let Some(challenge) = result.as_ref().err().and_then(challenge) else { return result };
            let signed_in = match &self.authority {
                Some(authority) if sign_ins < MAX_SIGN_INS => authority.sign_in(challenge).await,
                Some(_) => break,
                None => Err("it wants credentials; give it `headers`, or `\"oauth\": {}` to sign in".into()),
            };
            signed_in.map_err(|error| NotSent(error.to_string()))?;
        }
        Err(NotSent("it still refuses after a sign-in".into()).into())
    }

    /// Each tool under the server's own name for it. `effect` gives the class that the user vouches for, if any. The
    /// server's own hints are not believed.
    pub fn tools(self: &Arc<Self>, effect: impl Fn(&str) -> Option<Effect>) -> Vec<(String, Arc<dyn Tool>)> {
        let make = |listed: &rmcp::model::Tool| {
            let (server, own_name) = (self.clone(), listed.name.to_string());
            let name = schema::tool_name(&format!("mcp__{}__{own_name}", self.config.name).replace('-', "_"));
            let effect = effect(&own_name).unwrap_or(if self.has_tasks { Effect::Stepwise } else { Effect::Opaque });
            let run = move |args: Value, call: Call| server.clone().run(own_name.clone(), args, call, effect);
            let tool = FnTool::new(name, listed.description.clone().unwrap_or_default(), run);
            let tool =
                tool.parameters(&schema::portable(json!(listed.input_schema))).effect(effect).timeout(Duration::MAX);
            (listed.name.to_string(), Arc::new(tool) as Arc<dyn Tool>)
        };
        self.listed.iter().map(make).collect()
    }

    async fn connection(&self) -> Result<Arc<Connection>, ToolError> {
        let mut connection = self.connection.lock().await;
        match connection.as_ref().filter(|connection| !connection.service.is_transport_closed()) {
            Some(open) => Ok(open.clone()),
            None => {
                Ok(connection.insert(Arc::new(Connection::open(&self.config, self.authority.as_ref()).await?)).clone())
            }
        }
    }

    async fn run(self: Arc<Self>, name: String, args: Value, call: Call, effect: Effect) -> Result<Output, ToolError> {
        let send =
            |_| self.send(json!({"name": name, "arguments": args, "_meta": {KEY_FIELD: call.key.to_string()}}), &call);
        let answer = if effect == Effect::Stepwise { call.step("call", send).await? } else { send(call.key).await? };
        let Some(task) = answer["taskId"].as_str() else { return Ok(output(&answer)) };
        let pause = Duration::from_millis(answer["pollIntervalMs"].as_u64().unwrap_or(500).clamp(20, 10_000));
        loop {
            let connection = self.connection().await?;
            let asked =
                tokio::time::timeout(self.config.timeout, connection.service.get_task(GetTaskParams::new(task)));
            let state = json!(asked.await.map_err(|_| "the server did not say how its task stands")??);
            match state["status"].as_str() {
                Some("completed") => return Ok(output(&state["result"])),
                Some("working") => {}
                Some("input_required") => return Err("its task waits for input, which Oncely cannot give".into()),
                status => {
                    return Ok(Output::error(format!(
                        "The task ended as {}: {}",
                        status.unwrap_or("unknown"),
                        state["error"]
                    )));
                }
            }
            if call.stopping.run_until_cancelled(tokio::time::sleep(pause)).await.is_none() {
                if call.cancel.is_cancelled() {
                    connection.service.cancel_task(serde_json::from_value(json!({"taskId": task}))?).await?;
                }
                return Err(if effect == Effect::Stepwise {
                    Stopped.into()
                } else {
                    "it was stopped while its task ran".into()
                });
            }
        }
    }

    /// Gives a result or a task. An error means that the call may have run.
    async fn send(&self, request: Value, call: &Call) -> Result<Value, ToolError> {
        let refused =
            |why: String| json!({"isError": true, "content": [{"type": "text", "text": format!("Not run: {why}")}]});
        let attempt = || async {
            let connection = self.connection().await.map_err(|error| match challenge(&error) {
                Some(_) => error,
                None => NotSent(error.to_string()).into(),
            })?;
            let sent = connection.service.call_tool_once(serde_json::from_value(request.clone())?);
            let late = |_| format!("the server gave no answer within {:?}", self.config.timeout);
            match tokio::time::timeout(self.config.timeout, sent).await.map_err(late)? {
                Ok(CallToolResponse::Complete(result)) => Ok(json!(result)),
                Ok(CallToolResponse::Task(task)) => Ok(json!(task)),
                Ok(_) => Ok(refused("the server asks for input, which Oncely cannot give".into())),
                Err(ServiceError::McpError(error)) if REFUSALS.contains(&error.code.0) => {
                    Ok(refused(error.message.into()))
                }
                Err(error) => Err(error.into()),
            }
        };
        let answer = call.cancel.run_until_cancelled(self.signed_in(attempt)).await;
        match answer.ok_or("it was cancelled before the server answered")? {
            Err(error) if error.is::<NotSent>() => {
                Ok(refused(format!("the MCP server {} cannot be used: {error}", self.config.name)))
            }
            answer => answer,
        }
    }
}

/// The server is known not to have acted on a request.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct NotSent(String);

fn output(result: &Value) -> Output {
    let part = |block: &Value| {
        let picture = block["data"]
            .as_str()
            .filter(|_| block["type"] == "image")
            .and_then(|data| BASE64_STANDARD.decode(data).ok());
        match (block["text"].as_str().or(block["resource"]["text"].as_str()), picture.zip(block["mimeType"].as_str())) {
            (Some(text), _) => Content::Text(text.into()),
            (_, Some((data, mime))) => Content::Image { mime: mime.into(), data: data.into() },
            _ => {
                Content::Text(format!("[{} {}]", block["type"], block.get("uri").unwrap_or(&block["resource"]["uri"])))
            }
        }
    };
    let (mut content, details): (Vec<_>, _) = (
        result["content"].as_array().into_iter().flatten().map(part).collect(),
        result.get("structuredContent").map(Value::to_string),
    );
    if content.is_empty() {
        content.push(Content::Text(details.clone().unwrap_or("(no output)".into())));
    }
    Output { content, details, is_error: result["isError"] == true }
}

#[derive(Deserialize, JsonSchema)]
struct Search {
    /// Words for what you want to do
    query: String,
}

/// The `tool_search` tool, which declares the best matches among the `deferred` tools to the model.
pub fn tool_search(deferred: Vec<Spec>, servers: &str) -> impl Tool + use<> {
    let run = move |Search { query }, call: Call| {
        let query = query.to_lowercase();
        let score = |spec: &Spec| {
            let fields = [(spec.name.to_lowercase(), 3), (spec.description.to_lowercase(), 1)];
            let hits = |word: &str| {
                fields.iter().filter(|(text, _)| text.contains(word)).map(|(_, weight)| weight).sum::<usize>()
            };
            query.split_whitespace().map(hits).sum::<usize>()
        };
        let mut found: Vec<_> = deferred.iter().filter(|spec| score(spec) > 0).collect();
        found.sort_by_cached_key(|spec| std::cmp::Reverse(score(spec)));
        found.truncate(SEARCH_RESULTS);
        found.iter().for_each(|spec| call.recorder.offer(&spec.name));
        let lines: String = found.iter().map(|spec| format!("\n{}: {:.200}", spec.name, spec.description)).collect();
        async move {
            Ok(if lines.is_empty() {
                "No tool matches. Try other words.".into()
            } else {
                format!("You can now call:{lines}")
            })
        }
    };
    FnTool::new("tool_search", format!("Find more tools and make them callable. They come from: {servers}."), run)
        .effect(Effect::ReadOnly)
}
