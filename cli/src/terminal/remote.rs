//! `oncely attach`: a server's session, through its HTTP API.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use futures_util::StreamExt;
use oncely_engine::Uuid;
use oncely_tools::net;
use reqwest::{Method, RequestBuilder, Url};
use serde_json::{Value, json};
use sse_stream::SseByteStream;
use tokio::sync::{mpsc, watch};

use super::Link;
use crate::commands::control::whoami;
use crate::config::{Home, read_text};
use crate::server::{self, KEEP_ALIVE};
use crate::{Error, Result, text};

const RECONNECT_PAUSE: Duration = Duration::from_millis(250);

#[derive(Args)]
pub(crate) struct Attach {
    /// The server's address
    url: String,
    /// A name or the start of an id [default: a new session]
    session: Option<String>,
    /// The file that holds the server's token [default: $ONCELY_TOKEN, or on loopback this user's own server's]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
}

impl Attach {
    pub(crate) async fn run(self, home: Home) -> Result<()> {
        let remote = self.connect(&home)?;
        remote.call(Method::GET, "health", Value::Null).await.map_err(|error| match error {
            Error::Failed(why) => Error::Failed(format!(
                "{why}. Check the address, and whether it is http or https. For a certificate of your own, set SSL_CERT_FILE"
            )),
            refusal => refusal,
        })?;
        if !(std::io::stdin().is_terminal() && std::io::stdout().is_terminal()) {
            return Err(Error::Usage("attach needs a terminal; a script can use the HTTP API".into()));
        }
        remote.command(&json!({"type": if self.session.is_some() { "switch_session" } else { "new_session" }, "sessionPath": self.session})).await?;
        let (link, settings) = (Link::Remote(remote.clone()), super::own_settings(&home)?);
        let result = super::show(link, &home, &settings, |app| async move { app.take_up().await }).await;
        let id = text::short(remote.current.borrow().0);
        text::say(format_args!("the server keeps the session; come back with `oncely attach {} {id}`", self.url));
        result
    }

    fn connect(&self, home: &Home) -> Result<Remote> {
        let spelled = if self.url.contains("://") { self.url.clone() } else { format!("http://{}", self.url) };
        let url =
            Url::parse(&spelled).map_err(|error| Error::Usage(format!("`{}` is no address: {error}", self.url)))?;
        let is_local = url.host_str().is_some_and(net::is_loopback);
        if !is_local && url.scheme() != "https" {
            return Err(Error::Usage(
                "a server on another machine needs https, or the token would travel in the open".into(),
            ));
        }
        let from_file =
            |path: &PathBuf| read_text(path)?.ok_or_else(|| Error::Usage(format!("there is no {}", path.display())));
        let token = match (&self.token_file, std::env::var("ONCELY_TOKEN").ok().filter(|token| !token.is_empty())) {
            (Some(path), _) => from_file(path)?,
            (None, Some(token)) => token,
            (None, None) if is_local => from_file(&server::token_paths(home)[0])?,
            (None, None) => {
                return Err(Error::Usage("give the server's token with --token-file or ONCELY_TOKEN".into()));
            }
        };
        let client = net::client([url.as_str()])
            .and_then(|client| Ok(if is_local { client.no_proxy() } else { client }.build()?));
        let client = client.map_err(|error| Error::Usage(format!("cannot set up HTTP: {}", net::explain(&*error))))?;
        let base = format!("{}{}", url.origin().ascii_serialization(), url.path().trim_end_matches('/'));
        Ok(Remote { client, base: base.into(), token: token.trim().into(), current: watch::Sender::default() })
    }
}

#[derive(Clone)]
pub(crate) struct Remote {
    client: reqwest::Client,
    base: Arc<str>,
    token: Arc<str>,
    /// The session, and its newest record when it was switched to.
    current: watch::Sender<(Uuid, u64)>,
}

impl Remote {
    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("{}/{path}", self.base)).bearer_auth(&self.token)
    }

    async fn call(&self, method: Method, path: &str, body: Value) -> Result<Value> {
        let lost = |error: reqwest::Error| {
            Error::Failed(format!("no answer from {}: {}", self.base, net::explain(&error.without_url())))
        };
        let mut request = self.request(method, path);
        if !body.is_null() {
            request = request.header("content-type", "application/json").body(body.to_string());
        }
        let response = request.send().await.map_err(lost)?;
        let (status, answer) =
            (response.status(), serde_json::from_slice::<Value>(&response.bytes().await.map_err(lost)?));
        match answer {
            Ok(answer) if status.is_success() => Ok(answer),
            Ok(answer) if answer["error"].is_string() => Err(Error::Usage(super::string(&answer["error"]).into())),
            _ => Err(Error::Failed(format!("{} answers {status}, and not as an Oncely server does", self.base))),
        }
    }

    /// The commands that change the session are ours. The server carries out the rest.
    pub(super) async fn command(&self, command: &Value) -> Result<Value> {
        let session = format!("v1/sessions/{}", self.current.borrow().0);
        let next = match command["type"].as_str().unwrap_or_default() {
            "new_session" => self.call(Method::POST, "v1/sessions", json!({})).await?,
            "fork" | "clone" => {
                self.call(Method::POST, &format!("{session}/fork"), json!({"entryId": command["entryId"]})).await?
            }
            "switch_session" => {
                let mut url = Url::parse("http://server/v1/sessions").expect("a valid address");
                url.path_segments_mut().expect("it has a path").push(super::string(&command["sessionPath"]));
                self.call(Method::GET, &url.path()[1..], Value::Null).await?
            }
            "list_sessions" => return self.call(Method::GET, "v1/sessions", Value::Null).await,
            _ => {
                let mut command = command.clone();
                command["by"] = whoami().into();
                return self.call(Method::POST, &format!("{session}/commands"), command).await;
            }
        };
        let id = serde_json::from_value(next["id"].clone()).unwrap_or_default();
        self.current.send_replace((id, next["seq"].as_u64().unwrap_or(0)));
        Ok(next)
    }

    /// The events of whichever session is current.
    pub(super) fn follow(&self) -> mpsc::Receiver<Vec<Value>> {
        let ((sender, events), server, mut current) = (mpsc::channel(64), self.clone(), self.current.subscribe());
        tokio::spawn(async move {
            loop {
                let (id, after) = *current.borrow_and_update();
                tokio::select! {
                    _ = current.changed() => {}
                    () = sender.closed() => return,
                    () = server.stay_connected(id, after, &sender) => {}
                }
            }
        });
        events
    }

    async fn stay_connected(&self, id: Uuid, after: u64, sender: &mpsc::Sender<Vec<Value>>) {
        let (mut last, mut is_lost) = (after.to_string(), false);
        loop {
            let request = self.request(Method::GET, &format!("v1/sessions/{id}/events")).header("last-event-id", &last);
            if let Ok(Ok(response)) = tokio::time::timeout(2 * KEEP_ALIVE, request.send()).await
                && response.status().is_success()
            {
                if std::mem::take(&mut is_lost) {
                    text::say("connected again");
                }
                // Each chunk counts, since the server's signs of life are comments and no events.
                let chunks = futures_util::stream::unfold(response, |mut response| async {
                    let chunk = tokio::time::timeout(2 * KEEP_ALIVE, response.chunk()).await.ok()?.transpose()?;
                    Some((chunk, response))
                });
                let mut messages = std::pin::pin!(SseByteStream::new(chunks));
                while let Some(Ok(message)) = messages.next().await {
                    last = message.id.unwrap_or(last);
                    let events = message.data.and_then(|data| serde_json::from_str(&data).ok());
                    sender.send(events.unwrap_or_default()).await.ok();
                }
            }
            if !std::mem::replace(&mut is_lost, true) {
                text::say("the server is out of reach; trying again");
            }
            tokio::time::sleep(RECONNECT_PAUSE).await;
        }
    }
}
