//! The routes that change nothing. They read the store, and leave a sleeping session asleep.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::Extension;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use oncely_engine::{End, Listing, Rest, Status, Uuid};
use serde::Deserialize;
use serde_json::{Value, json};

use super::guard::{MayWrite, RESPONSES};
use super::pool::Pool;
use super::problem::{Json, Problem};
use super::routes::{Named, Query};
use crate::commands::audit::Audit;
use crate::commands::sessions::to_json;
use crate::config::{Home, merge};
use crate::pi::messages;
use crate::places::Listed;
use crate::reader::Reader;
use crate::{Error, Result, progress, text};

const STATUSES: [&str; 10] =
    ["new", "running", "waiting", "interrupted", "held", "done", "failed", "limit", "cancelled", "superseded"];
const LISTED: usize = 1000;
const MAX_WAIT_SECONDS: u64 = 3600;

type Shared = State<Arc<Pool>>;

/// Runs `read` where a long journal holds nobody else up.
pub(super) async fn aside<T: Send + 'static>(read: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T, Problem> {
    Ok(tokio::task::spawn_blocking(read).await.map_err(|error| Error::Damaged(error.to_string()))??)
}

async fn read<T: Send + 'static>(
    pool: Arc<Pool>,
    session: Listing,
    read: impl FnOnce(&Home, Reader) -> Result<T> + Send + 'static,
) -> Result<T, Problem> {
    aside(move || read(&pool.home, Reader::of(&pool.store, session.header.id))).await
}

impl Pool {
    fn in_brief(&self, listing: Listing) -> Value {
        let (stuck, path) = (self.why_stuck(listing.header.id), self.store.path().into());
        let mut brief = to_json(&Listed { path, listing, driven: stuck.is_none(), is_sub_agent: false });
        brief["reason"] = stuck.into();
        brief
    }

    /// The session as it stands. A `rest` is that of an earlier run to report on.
    pub(super) async fn describe(self: Arc<Self>, id: Uuid, rest: Option<Rest>) -> Result<Value, Problem> {
        aside(move || {
            let state = oncely_engine::State::load(&self.store, id)?;
            let (mut listing, mut answer) = (state.listing(), state.run.as_ref().map(|run| run.answer.clone()));
            if let Some(rest) = rest.filter(|rest| matches!(rest.status, Status::Ended(_))) {
                (listing.status, answer) = (rest.status, Some(rest.answer));
            }
            let with_question = |mut hold: Value| {
                let (question, answers) = progress::question(&hold);
                let answers: Value =
                    answers.iter().map(|(label, command)| json!({"label": label, "command": command})).collect();
                merge(&mut hold, &json!({"question": question, "answers": answers}));
                hold
            };
            let holds: Value = messages::holds(&state).into_iter().map(with_question).collect();
            let mut more = json!({"seq": state.seq, "holds": holds, "queued": state.queue.len(), "answer": null});
            match &listing.status {
                Status::Ended(End::Done) => more["answer"] = answer.into(),
                Status::Ended(End::Failed(why) | End::Limit(why)) => more["reason"] = why.as_str().into(),
                _ => {}
            }
            let mut whole = self.in_brief(listing);
            merge(&mut whole, &more);
            Ok(whole)
        })
        .await
    }
}

pub(super) async fn health(
    State(pool): Shared,
    Extension(MayWrite(may_write)): Extension<MayWrite>,
) -> Result<Json, Problem> {
    pool.store.refusal().map_or(Ok(()), |error| Err(Error::from(error)))?;
    Ok(Json(json!({"status": "ok", "version": env!("CARGO_PKG_VERSION"), "readOnly": !may_write})))
}

pub(super) async fn metrics(State(pool): Shared) -> Result<impl IntoResponse, Problem> {
    let measure = move || {
        let (listings, heads, mut by_status) = (Listing::all(&pool.store)?, pool.store.heads()?, BTreeMap::new());
        for listing in &listings {
            let word = text::status_word(&listing.status, pool.why_stuck(listing.header.id).is_none());
            *by_status.entry(format!("{{status=\"{word}\"}}")).or_insert(0.0) += 1.0;
        }
        let by_class = (1..)
            .zip(&RESPONSES)
            .map(|(class, count)| (format!("{{class=\"{class}xx\"}}"), count.load(Relaxed) as f64));
        let one = |value: f64| BTreeMap::from([(String::new(), value.abs())]);
        let own = listings.iter().filter(|listing| !listing.header.is_sub_agent_in(&pool.store));
        let families = [
            ("sessions", "Sessions in the store", by_status),
            ("sessions_awake", "Sessions in memory", one(pool.awake() as f64)),
            (
                "calls_in_doubt",
                "Doubts that the model was told of and nobody has settled",
                one(listings.iter().map(|it| it.doubts as f64).sum()),
            ),
            ("records_total", "Records committed", one(heads.iter().map(|head| head.cursor.seq as f64).sum())),
            (
                "journal_bytes_total",
                "Bytes of those records",
                one(heads.iter().map(|head| head.cursor.bytes() as f64).sum()),
            ),
            (
                "cost_dollars_total",
                "Cost as of each session's last change of status",
                one(own.map(|listing| listing.cost).sum()),
            ),
            ("http_responses_total", "Responses since the start", by_class.collect()),
        ];
        let mut text = String::new();
        for (name, help, samples) in families {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            writeln!(text, "# HELP oncely_{name} {help}\n# TYPE oncely_{name} {kind}").ok();
            text.extend(samples.iter().map(|(labels, value)| format!("oncely_{name}{labels} {value}\n")));
        }
        Ok(text)
    };
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4")], aside(measure).await?))
}

#[derive(Deserialize)]
pub(super) struct Filter {
    status: Option<String>,
    limit: Option<usize>,
}

pub(super) async fn list(State(pool): Shared, Query(Filter { status, limit }): Query<Filter>) -> Result<Json, Problem> {
    if status.as_ref().is_some_and(|status| !STATUSES.contains(&status.as_str())) {
        return Err(Error::Usage(format!("a status is one of {}", STATUSES.join(", "))).into());
    }
    aside(move || {
        let mut listings = Listing::all(&pool.store)?;
        let word = |listing: &Listing| text::status_word(&listing.status, pool.why_stuck(listing.header.id).is_none());
        listings.retain(|it| {
            !it.header.is_sub_agent_in(&pool.store) && status.as_ref().is_none_or(|status| status == word(it))
        });
        listings.sort_by_key(|listing| std::cmp::Reverse(listing.updated));
        let total = listings.len();
        let shown: Value = listings.into_iter().take(limit.unwrap_or(LISTED)).map(|it| pool.in_brief(it)).collect();
        Ok(Json(json!({"total": total, "sessions": shown})))
    })
    .await
}

/// How many seconds to wait for the run to end or be held.
#[derive(Deserialize)]
pub(super) struct Wait {
    #[serde(default)]
    wait: u64,
}

impl Wait {
    pub(super) fn patience(&self) -> Duration {
        Duration::from_secs(self.wait.min(MAX_WAIT_SECONDS))
    }
}

pub(super) async fn one(State(pool): Shared, Named(session): Named, Query(wait): Query<Wait>) -> Result<Json, Problem> {
    let id = session.header.id;
    tokio::time::timeout(wait.patience(), pool.until_at_rest(id)).await.ok();
    pool.describe(id, None).await.map(Json)
}

pub(super) async fn tree(State(pool): Shared, Named(session): Named) -> Result<Json, Problem> {
    read(pool, session, |_, reader| crate::tree::outline(&reader)).await.map(Json)
}

pub(super) async fn report(State(pool): Shared, Named(session): Named) -> Result<Json, Problem> {
    let driven = pool.why_stuck(session.header.id).is_none();
    read(pool, session, move |home, reader| crate::report::data(home, &reader, driven)).await.map(Json)
}

pub(super) async fn audit(State(pool): Shared, Named(session): Named) -> Result<impl IntoResponse, Problem> {
    let mut lines = Vec::new();
    let print = move |home: &Home, reader| Audit::as_json().print_family(home, reader, &mut lines).map(|()| lines);
    Ok(([(CONTENT_TYPE, "application/x-ndjson")], read(pool, session, print).await?))
}

pub(super) async fn bundle(State(pool): Shared, Named(session): Named) -> Result<impl IntoResponse, Problem> {
    let mut lines = Vec::new();
    let write = move |_: &Home, reader| crate::bundle::write(&reader, None, &mut lines).map(|()| lines);
    Ok(([(CONTENT_TYPE, "application/x-ndjson")], read(pool, session, write).await?))
}
