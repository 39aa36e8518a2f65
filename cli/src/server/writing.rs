//! The routes that change a session. Each answers once its change is on disk.

use std::path::PathBuf;
use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use oncely_engine::{Admission, Delivery, Header, Listing, Session, Thinking, Uuid, id_from};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::pool::{Lease, Pool};
use super::problem::{Json, Problem};
use super::reading::{Wait, aside};
use super::routes::{Body, Key, Named, Query, id_of_name};
use crate::controller::{Fork, Image, Message, disposition, node, refuse_sub_agent};
use crate::reader::Reader;
use crate::{Error, Result};

const MAX_NAME_BYTES: usize = 255;
/// The audit's name for whoever has the token and gives no other.
const ANONYMOUS: &str = "the server's token";

type Shared = State<Arc<Pool>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Creation {
    name: Option<String>,
    cwd: Option<PathBuf>,
    model: Option<String>,
    thinking: Option<Thinking>,
    message: Option<String>,
    images: Option<Vec<Image>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Said {
    message: String,
    images: Option<Vec<Image>>,
}

fn header_for(pool: &Pool, Creation { name, cwd, .. }: &Creation, key: Option<&str>) -> Result<Header> {
    if name.as_ref().is_some_and(|name| {
        name.trim().is_empty() || name.len() > MAX_NAME_BYTES || name.starts_with(crate::places::CLUSTER)
    }) {
        return Err(Error::Usage(format!(
            "a name has 1 to {MAX_NAME_BYTES} bytes, and does not start with `cluster:`"
        )));
    }
    let wanted = cwd.as_ref().map_or(pool.home.cwd.clone(), |cwd| crate::config::locate(&pool.home.cwd, cwd));
    let cwd = wanted.canonicalize().ok().filter(|cwd| cwd.is_dir());
    let cwd = cwd.ok_or_else(|| Error::Usage(format!("the server has no folder {}", wanted.display())))?;
    // A repeat must lead to the same session.
    let id = name.as_deref().map(id_of_name).or(key.map(|key| id_from(format!("key {key}").as_bytes())));
    Ok(Header { id: id.unwrap_or_else(Uuid::new_v4), name: name.clone(), cwd, parent: None })
}

pub(super) async fn create(
    State(pool): Shared,
    Key(key): Key,
    Query(wait): Query<Wait>,
    Body(creation): Body<Creation>,
) -> Result<(StatusCode, Json), Problem> {
    let header = header_for(&pool, &creation, key.as_deref())?;
    let (is_new, lease) = (Listing::of(&pool.store, header.id)?.is_none(), pool.lease(header.clone()).await?);
    if lease.header().cwd != header.cwd {
        let why =
            format!("that session exists, and works in {}; choose another name or key", lease.header().cwd.display());
        return Err(Problem::new(StatusCode::CONFLICT, why));
    }
    let (Creation { model, thinking, message, images, .. }, mut flags) = (creation, lease.launch());
    if model.is_some() {
        (flags.provider, flags.model) = (None, model.clone());
    }
    if model.is_some() || thinking.is_some() || lease.assembly().is_none() {
        lease.change(|launch| *launch = crate::args::Launch { thinking: thinking.or(flags.thinking), ..flags }).await?;
    }
    let session = match message {
        Some(message) => {
            send(pool, lease, Message { message, images, request_id: key }, Delivery::FollowUp, wait).await?
        }
        None => {
            lease.session().keep_rules().await?;
            Json(pool.describe(header.id, None).await?)
        }
    };
    Ok((if is_new { StatusCode::CREATED } else { StatusCode::OK }, session))
}

async fn send(
    pool: Arc<Pool>,
    lease: Lease,
    message: Message,
    delivery: Delivery,
    wait: Wait,
) -> Result<Json, Problem> {
    let (key, id) = (message.request_id.clone(), lease.header().id);
    let admission = lease.session().submit(lease.submission(message, delivery).await?).await?;
    drop(lease);
    tokio::time::timeout(wait.patience(), pool.until_at_rest(id)).await.ok();
    // The session may have gone on to later work.
    let own_run = key.filter(|_| admission == Admission::Repeated || !wait.patience().is_zero());
    let store = pool.store.clone();
    let rest = aside(move || Ok(own_run.map(|key| Session::rest_in(&store, id, &key)).transpose()?)).await?;
    let mut session = pool.describe(id, rest).await?;
    session["disposition"] = disposition(admission).into();
    Ok(Json(session))
}

pub(super) async fn submit(
    delivery: Delivery,
    State(pool): Shared,
    Named(session): Named,
    Key(request_id): Key,
    Query(wait): Query<Wait>,
    Body(Said { message, images }): Body<Said>,
) -> Result<Json, Problem> {
    let lease = pool.lease(session.header).await?;
    send(pool, lease, Message { message, images, request_id }, delivery, wait).await
}

impl Pool {
    /// Carries out an RPC command, to its end even if the client goes away.
    pub(super) async fn command(
        self: &Arc<Self>,
        session: Header,
        mut command: Map<String, Value>,
    ) -> Result<Value, Problem> {
        command.entry("by").or_insert(ANONYMOUS.into());
        let lease = self.lease(session).await?;
        let carry_out = async move {
            let answer = lease.command(&command.into()).await?;
            Ok::<_, Error>(lease.session().keep_rules().await.map(|()| answer)?)
        };
        Ok(tokio::spawn(carry_out).await.map_err(|error| Error::Failed(error.to_string()))??)
    }
}

pub(super) async fn command(
    State(pool): Shared,
    Named(session): Named,
    Body(command): Body<Map<String, Value>>,
) -> Result<Json, Problem> {
    pool.command(session.header, command).await.map(Json)
}

/// The RPC command of this name, answered with the session.
pub(super) async fn named(
    name: &str,
    State(pool): Shared,
    Named(session): Named,
    Body(mut fields): Body<Map<String, Value>>,
) -> Result<Json, Problem> {
    let id = session.header.id;
    // A misspelt `key` would answer for whichever call waits.
    if let Some(unknown) =
        fields.keys().find(|field| !["key", "by", "note", "verdict", "name", "payload"].contains(&field.as_str()))
    {
        return Err(Error::Usage(format!("unknown field `{unknown}`; /openapi.json says what this route takes")).into());
    }
    fields.insert("type".into(), name.into());
    pool.command(session.header, fields).await?;
    pool.describe(id, None).await.map(Json)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Forking {
    entry_id: Option<String>,
}

pub(super) async fn fork(
    State(pool): Shared,
    Named(session): Named,
    Body(Forking { entry_id }): Body<Forking>,
) -> Result<(StatusCode, Json), Problem> {
    refuse_sub_agent(&session.header, &pool.store)?;
    let (before, store, original) = (entry_id.as_deref().map(node).transpose()?, pool.store.clone(), session.header.id);
    let fork = aside(move || Fork::of(&Reader::of(&store, original), before)).await?;
    // Both would go on with the run, and so do its effects twice.
    if fork.has_work() {
        return Err(Problem::new(
            StatusCode::CONFLICT,
            "a run is unfinished; let it end, abort it, or fork before its message",
        ));
    }
    // A parent in the same store would make it a sub-agent.
    let header = Header { id: Uuid::new_v4(), name: None, cwd: session.header.cwd, parent: None };
    fork.write_to(&pool.store, header.clone()).await?;
    Ok((StatusCode::CREATED, Json(pool.describe(header.id, None).await?)))
}
