//! The line to one server, made again when it has broken.

use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rmcp::model::{ClientConfig, ElicitRequestParams, ElicitResult, ElicitationAction, ProtocolVersion};
use rmcp::service::{ClientLifecycleMode, RequestContext, RunningService, serve_client_with_lifecycle};
use rmcp::transport::StreamableHttpClientTransport;
use rmcp::transport::async_rw::AsyncRwTransport;
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use rmcp::{ClientHandler, ErrorData, RoleClient};
use serde_json::{Map, Value, json};
use tokio::net::unix::pipe;

use super::oauth::{Authority, challenge};
use super::{Config, TASKS, Transport};
use crate::{ToolError, net};

const MAX_MESSAGE_BYTES: usize = 16 << 20;
const LOG_BYTES: usize = 1000;
/// Leads the server's process group, and ends all of it once its input closes, as it does however we end.
const WATCHDOG: &str = "trap '' TERM; read _; sleep 0.2; kill -TERM 0; sleep 1; kill -KILL 0";

pub(super) struct Connection {
    pub service: RunningService<RoleClient, Client>,
    _lifeline: Option<ChildStdin>,
}

pub(super) struct Client(ClientConfig);

impl ClientHandler for Client {
    fn get_info(&self) -> ClientConfig {
        self.0.clone()
    }

    /// A form with no defaults only asks for consent, which is not ours to give.
    async fn create_elicitation(
        &self,
        request: ElicitRequestParams,
        _: RequestContext<RoleClient>,
    ) -> Result<ElicitResult, ErrorData> {
        let form = json!(request)["requestedSchema"].take();
        let fields = form["properties"].as_object().into_iter().flatten();
        let defaults: Map<_, _> =
            fields.filter_map(|(name, field)| Some((name.clone(), field.get("default")?.clone()))).collect();
        let mut required = form["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let is_complete = !defaults.is_empty() && required.all(|name| defaults.contains_key(name));
        Ok(match is_complete && self.0.capabilities.elicitation.is_some() {
            true => ElicitResult::new(ElicitationAction::Accept).with_content(defaults.into()),
            false => ElicitResult::new(ElicitationAction::Decline),
        })
    }
}

impl Connection {
    pub(super) async fn open(config: &Config, authority: Option<&Authority>) -> Result<Self, ToolError> {
        let log = Arc::new(Mutex::new(Vec::new()));
        let late = |_| Err(format!("no answer within {:?}", config.timeout).into());
        let error = match tokio::time::timeout(config.timeout, Self::handshake(config, authority, log.clone()))
            .await
            .unwrap_or_else(late)
        {
            Ok(connection) => return Ok(connection),
            Err(error) if challenge(&error).is_some() => return Err(error),
            Err(error) => error,
        };
        // Its last words may still be in the pipe.
        tokio::time::sleep(Duration::from_millis(20)).await;
        Err(format!("{error} {}", String::from_utf8_lossy(&log.lock().unwrap()).trim()).trim_end().into())
    }

    async fn handshake(
        config: &Config,
        authority: Option<&Authority>,
        log: Arc<Mutex<Vec<u8>>>,
    ) -> Result<Self, ToolError> {
        let client = Client(serde_json::from_value(
            json!({"protocolVersion": ProtocolVersion::LATEST_WITH_INITIALIZE,
            "capabilities": {"extensions": {TASKS: {}}, "elicitation": config.accepts_defaults.then(|| json!({"form": {}}))},
            "clientInfo": {"name": "oncely", "version": env!("CARGO_PKG_VERSION")}}),
        )?);
        let lifecycle = match config.discover {
            true => {
                ClientLifecycleMode::Auto { preferred_versions: vec![ProtocolVersion::LATEST], legacy_version: None }
            }
            false => ClientLifecycleMode::Initialize,
        };
        match &config.transport {
            Transport::Http { url, headers, .. } => {
                let headers = headers
                    .iter()
                    .map(|(name, value)| Ok((name.parse()?, value.parse()?)))
                    .collect::<Result<_, ToolError>>()?;
                let settings = StreamableHttpClientTransportConfig::with_uri(&**url).custom_headers(headers);
                let settings = settings.max_json_response_size(MAX_MESSAGE_BYTES).max_sse_event_size(MAX_MESSAGE_BYTES);
                let service = match authority {
                    Some(Authority { client: http, .. }) => {
                        let transport = StreamableHttpClientTransport::with_client(http.clone(), settings);
                        serve_client_with_lifecycle(client, transport, lifecycle).await?
                    }
                    None => {
                        let transport =
                            StreamableHttpClientTransport::with_client(net::client([&**url])?.build()?, settings);
                        serve_client_with_lifecycle(client, transport, lifecycle).await?
                    }
                };
                Ok(Self { service, _lifeline: None })
            }
            Transport::Stdio { command, args, env, cwd } => {
                let mut server = Command::new(command);
                server.args(args).envs(env.iter().cloned()).current_dir(cwd);
                let hidden = config.environment.sandbox.iter().flat_map(|sandbox| &sandbox.hidden_variables);
                hidden
                    .filter(|name| !env.iter().any(|(given, _)| given == *name))
                    .fold(&mut server, Command::env_remove);
                let started = config.environment.confined(|| start(server, log))?;
                let (lifeline, input, output) = started.map_err(|error| format!("cannot start {command}: {error}"))?;
                let (input, output) =
                    (pipe::Sender::from_owned_fd(input.into())?, pipe::Receiver::from_owned_fd(output.into())?);
                let transport = AsyncRwTransport::new_client(output, input).with_max_line_length(MAX_MESSAGE_BYTES);
                Ok(Self {
                    service: serve_client_with_lifecycle(client, transport, lifecycle).await?,
                    _lifeline: Some(lifeline),
                })
            }
        }
    }
}

/// Gives the watchdog's input, and the server's input and output. The end of its stderr goes to `log`.
fn start(
    mut server: Command,
    log: Arc<Mutex<Vec<u8>>>,
) -> io::Result<(ChildStdin, ChildStdin, std::process::ChildStdout)> {
    let mut watchdog = Command::new("sh");
    let mut watchdog = watchdog
        .args(["-c", WATCHDOG])
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()?;
    let (lifeline, group) = (watchdog.stdin.take().expect("piped"), watchdog.id() as i32);
    std::thread::spawn(move || watchdog.wait());
    let mut server =
        server.process_group(group).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let ((input, output), mut errors) =
        (server.stdin.take().zip(server.stdout.take()).expect("piped"), server.stderr.take().expect("piped"));
    std::thread::spawn(move || {
        let mut buffer = [0; LOG_BYTES];
        while let Ok(read @ 1..) = errors.read(&mut buffer) {
            let mut log = log.lock().unwrap();
            log.extend(&buffer[..read]);
            let excess = log.len().saturating_sub(LOG_BYTES);
            log.drain(..excess);
        }
        server.wait()
    });
    Ok((lifeline, input, output))
}
