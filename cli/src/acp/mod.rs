//! `oncely acp`: version 1 of the Agent Client Protocol, on stdin and stdout.

mod turn;
mod updates;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use self::updates::Updates;
use crate::args::Launch;
use crate::commands::inspect::replay_branch;
use crate::commands::sessions::name_of;
use crate::config::Home;
use crate::controller::{Controller, Target, commands_from, has_work};
use crate::headless::Signals;
use crate::{Error, Result, places, text};

const PARSE_ERROR: i32 = -32700;
const NO_METHOD: i32 = -32601;
const INVALID_PARAMS: i32 = -32602;
const INTERNAL_ERROR: i32 = -32603;

struct Agent {
    home: Home,
    flags: Launch,
    sessions: Mutex<HashMap<String, Open>>,
    /// Our own requests that have had no answer, by id.
    asked: Mutex<HashMap<String, oneshot::Sender<Value>>>,
}

#[derive(Clone)]
struct Open {
    controller: Controller,
    /// Held for the length of a prompt.
    turn: Arc<tokio::sync::Mutex<()>>,
    /// For a cancel that comes while the prompt is not yet a run.
    cancelled: Arc<AtomicBool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Opening {
    session_id: Option<String>,
    cwd: PathBuf,
    #[serde(default)]
    mcp_servers: Vec<Value>,
}

/// An editor that has gone is seen at the end of the input.
fn send(mut message: Value) {
    message["jsonrpc"] = "2.0".into();
    text::print(format_args!("{message}\n")).ok();
}

fn refuse(id: &Value, code: i32, why: impl ToString) {
    send(json!({"id": id, "error": {"code": code, "message": why.to_string()}}));
}

/// Serves until the input ends, which suspends any run.
pub(crate) async fn serve(home: Home, flags: Launch) -> Result<()> {
    let home = Home { loads_plugins: !flags.no_extensions, ..home };
    let agent = Arc::new(Agent { home, flags, sessions: Mutex::default(), asked: Mutex::default() });
    let ((mut messages, _reading), mut signals, mut tasks) =
        (commands_from(tokio::io::stdin()), Signals::catch()?, JoinSet::new());
    let result = loop {
        tokio::select! {
            signal = signals.next() => break Err(signal),
            Some(_) = tasks.join_next() => {}
            message = messages.recv() => match message {
                Some(Ok(message)) => drop(tasks.spawn(agent.clone().take(message))),
                Some(Err(error)) => refuse(&Value::Null, PARSE_ERROR, error),
                None => break Ok(()),
            },
        }
    };
    tasks.abort_all();
    let sessions = std::mem::take(&mut *agent.sessions.lock().unwrap());
    futures_util::future::join_all(sessions.values().map(|open| open.controller.close())).await;
    result
}

impl Agent {
    async fn take(self: Arc<Self>, message: Value) {
        let (id, params) = (&message["id"], &message["params"]);
        let result = match message["method"].as_str() {
            None => {
                let waiting = id.as_str().and_then(|id| self.asked.lock().unwrap().remove(id));
                return drop(waiting.map(|waiting| waiting.send(message["result"].clone())));
            }
            Some("initialize") => Ok(json!({"protocolVersion": 1, "authMethods": [],
                "agentInfo": {"name": "oncely", "title": "Oncely", "version": env!("CARGO_PKG_VERSION")},
                "agentCapabilities": {"loadSession": true, "mcpCapabilities": {"http": true}, "sessionCapabilities": {"list": {}},
                    "promptCapabilities": {"image": true, "embeddedContext": true}}})),
            Some("session/new" | "session/load") => self.open(params).await,
            Some("session/list") => self.list(params).await,
            Some("session/prompt") => self.prompt(params).await,
            Some("session/cancel") => self.cancel(params).await,
            Some(_) if id.is_null() => return,
            Some(other) => return refuse(id, NO_METHOD, format_args!("Oncely has no method {other}")),
        };
        match &result {
            _ if id.is_null() => {}
            Ok(result) => send(json!({"id": id, "result": result})),
            Err(error @ Error::Usage(_)) => refuse(id, INVALID_PARAMS, error),
            Err(error) => refuse(id, INTERNAL_ERROR, error),
        }
        // After the response, which is how the editor learns of the session.
        if let Ok(Open { controller, .. }) = result.and_then(|result| self.session(&result)) {
            Updates::of(&controller).commands(controller.assembly().map(|known| known.commands()).unwrap_or_default());
        }
    }

    fn session(&self, params: &Value) -> Result<Open> {
        let open = params["sessionId"].as_str().and_then(|id| self.sessions.lock().unwrap().get(id).cloned());
        open.ok_or_else(|| Error::Usage("that session is not open; load it first".into()))
    }

    /// Asks the editor, and gives its result, or null for an error.
    async fn ask(&self, method: &str, params: Value) -> Value {
        let (id, (waiting, answer)) = (oncely_engine::Uuid::new_v4().to_string(), oneshot::channel());
        self.asked.lock().unwrap().insert(id.clone(), waiting);
        send(json!({"id": id, "method": method, "params": params}));
        answer.await.unwrap_or_default()
    }

    async fn open(&self, params: &Value) -> Result<Value> {
        let Opening { session_id, cwd, mcp_servers } =
            Opening::deserialize(params).map_err(|error| Error::Usage(error.to_string()))?;
        let cwd =
            cwd.canonicalize().map_err(|error| Error::Usage(format!("cannot work in {}: {error}", cwd.display())))?;
        let home = Home { cwd, mcp_servers: mcp_servers.iter().map(mcp_entry).collect(), ..self.home.clone() };
        let controller = match self.session(params) {
            Ok(open) => open.controller,
            Err(_) => self.own(home, session_id).await?,
        };
        let mut updates = Updates::of(&controller);
        if let Some(reader) = controller.reader().await? {
            replay_branch(&reader, |event| {
                updates.replay(&event);
                Ok(())
            })?;
        }
        if controller.read(has_work).await? {
            updates.say("\n\nThis run is unfinished. Send /continue to go on with it.");
        }
        Ok(json!({"sessionId": controller.header().id}))
    }

    async fn own(&self, home: Home, wanted: Option<String>) -> Result<Controller> {
        let target = match &wanted {
            Some(wanted) => Target::Existing(places::find_aside(&home, wanted).await?),
            None => Target::New { name: None },
        };
        let controller = Controller::open(home, target, None).await?;
        if let Err(error) = controller.start_with(&self.flags).await {
            controller.close().await;
            return Err(error);
        }
        // The editor may load this id later, even if it never sends a prompt.
        controller.session().keep_rules().await?;
        controller.listen();
        let open = Open { controller: controller.clone(), turn: Arc::default(), cancelled: Arc::default() };
        self.sessions.lock().unwrap().insert(wanted.unwrap_or(controller.header().id.to_string()), open);
        Ok(controller)
    }

    async fn list(&self, params: &Value) -> Result<Value> {
        let cwd = params["cwd"].as_str().map(|cwd| std::fs::canonicalize(cwd).unwrap_or(cwd.into()));
        let stores =
            places::stores(&Home { cwd: cwd.clone().unwrap_or_default(), ..self.home.clone() }, cwd.is_none())?;
        // On another thread, since this very process answers for its open sessions.
        let (listed, _) = tokio::task::spawn_blocking(move || places::list(&stores)).await.unwrap_or_default();
        let describe = |places::Listed { listing, .. }: &places::Listed| {
            json!({"sessionId": listing.header.id, "cwd": listing.header.cwd.to_string_lossy(),
                "title": name_of(listing).unwrap_or(&listing.title), "updatedAt": text::iso(listing.updated)})
        };
        Ok(json!({"sessions": listed.iter().filter(|session| !session.is_sub_agent).map(describe).collect::<Value>()}))
    }
}

/// An editor's MCP server as an entry of `mcp.json`.
fn mcp_entry(server: &Value) -> (String, Value) {
    let pairs = |list: &str| {
        let pair = |pair: &Value| {
            Some((pair["name"].as_str()?.into(), crate::config::values::literal(pair["value"].as_str()?).into()))
        };
        server[list].as_array().into_iter().flatten().filter_map(pair).collect::<Map<_, _>>()
    };
    let entry = json!({"type": server["type"], "command": server["command"], "url": server["url"],
        "args": server.get("args").unwrap_or(&json!([])), "env": pairs("env"), "headers": pairs("headers")});
    (server["name"].as_str().unwrap_or_default().into(), entry)
}
