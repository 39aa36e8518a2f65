//! The line to one server, made again when it has broken.

use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rmcp::RoleClient;
use rmcp::model::{ClientConfig, ProtocolVersion};
use rmcp::service::{ClientLifecycleMode, RunningService, serve_client_with_lifecycle};
use rmcp::transport::StreamableHttpClientTransport;
use rmcp::transport::async_rw::AsyncRwTransport;
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use serde_json::json;
use tokio::net::unix::pipe;

use super::{Config, TASKS, Transport};
use crate::{ToolError, net};

const MAX_MESSAGE_BYTES: usize = 16 << 20;
const LOG_BYTES: usize = 1000;
/// Leads the server's process group, and ends all of it once its input closes, as it does however we end.
const WATCHDOG: &str = "trap '' TERM; read _; sleep 0.2; kill -TERM 0; sleep 1; kill -KILL 0";

pub(super) struct Connection {
    pub service: RunningService<RoleClient, ClientConfig>,
    _lifeline: Option<ChildStdin>,
}

impl Connection {
    pub(super) async fn open(config: &Config) -> Result<Self, ToolError> {
        let log = Arc::new(Mutex::new(Vec::new()));
        let late = |_| Err(format!("no answer within {:?}", config.timeout).into());
        let error =
            match tokio::time::timeout(config.timeout, Self::handshake(config, log.clone())).await.unwrap_or_else(late)
            {
                Ok(connection) => return Ok(connection),
                Err(error) => error,
            };
        // Its last words may still be in the pipe.
        tokio::time::sleep(Duration::from_millis(20)).await;
        Err(format!("{error} {}", String::from_utf8_lossy(&log.lock().unwrap()).trim()).trim_end().into())
    }

    async fn handshake(config: &Config, log: Arc<Mutex<Vec<u8>>>) -> Result<Self, ToolError> {
        let client: ClientConfig = serde_json::from_value(
            json!({"protocolVersion": ProtocolVersion::LATEST_WITH_INITIALIZE,
            "capabilities": {"extensions": {TASKS: {}}}, "clientInfo": {"name": "oncely", "version": env!("CARGO_PKG_VERSION")}}),
        )?;
        let lifecycle = match config.discover {
            true => {
                ClientLifecycleMode::Auto { preferred_versions: vec![ProtocolVersion::LATEST], legacy_version: None }
            }
            false => ClientLifecycleMode::Initialize,
        };
        match &config.transport {
            Transport::Http { url, headers } => {
                let headers = headers
                    .iter()
                    .map(|(name, value)| Ok((name.parse()?, value.parse()?)))
                    .collect::<Result<_, ToolError>>()?;
                let settings = StreamableHttpClientTransportConfig::with_uri(&**url).custom_headers(headers);
                let settings = settings.max_json_response_size(MAX_MESSAGE_BYTES).max_sse_event_size(MAX_MESSAGE_BYTES);
                let transport = StreamableHttpClientTransport::with_client(net::client([&**url])?.build()?, settings);
                Ok(Self { service: serve_client_with_lifecycle(client, transport, lifecycle).await?, _lifeline: None })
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
