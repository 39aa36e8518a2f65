//! The routes, and what they take from a request. `openapi.json` describes them.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequest, FromRequestParts, Path, Request};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{Html, IntoResponse};
use axum::routing::{get, post};
use axum::{Router, middleware};
use oncely_engine::{Delivery, Listing, Uuid, id_from};
use serde::de::DeserializeOwned;

use super::guard::{self, Guard};
use super::pool::Pool;
use super::problem::Problem;
use super::{events, reading, writing};
use crate::{Error, report};

const MAX_BODY_BYTES: usize = 16 << 20;
const SHORT_ID: usize = 8;
const BODY_PATIENCE: Duration = Duration::from_secs(120);

pub(super) fn all(pool: Arc<Pool>, guard: Guard) -> Router {
    let described = ([(header::CONTENT_TYPE, "application/json")], include_str!("openapi.json"));
    let unknown =
        |status, why| move || async move { Problem::new(status, format!("{why}; /openapi.json lists the routes")) };
    let command = |name| post(move |pool, session, body| writing::named(name, pool, session, body));
    let message = |delivery| {
        post(move |pool, session, key, wait, body| writing::submit(delivery, pool, session, key, wait, body))
    };
    Router::new()
        .route("/", get(|| async { page() }))
        .route("/openapi.json", get(move || async move { described }))
        .route("/health", get(reading::health))
        .route("/metrics", get(reading::metrics))
        .route("/v1/sessions", get(reading::list).post(writing::create))
        .route("/v1/sessions/{session}", get(reading::one))
        .route("/v1/sessions/{session}/events", get(events::follow))
        .route("/v1/sessions/{session}/tree", get(reading::tree))
        .route("/v1/sessions/{session}/audit", get(reading::audit))
        .route("/v1/sessions/{session}/report", get(reading::report))
        .route("/v1/sessions/{session}/bundle", get(reading::bundle))
        .route("/v1/sessions/{session}/messages", message(Delivery::FollowUp))
        .route("/v1/sessions/{session}/steer", message(Delivery::Steer))
        .route("/v1/sessions/{session}/abort", command("abort"))
        .route("/v1/sessions/{session}/resume", command("resume"))
        .route("/v1/sessions/{session}/approve", command("approve"))
        .route("/v1/sessions/{session}/deny", command("deny"))
        .route("/v1/sessions/{session}/resolve", command("resolve"))
        .route("/v1/sessions/{session}/signal", command("signal"))
        .route("/v1/sessions/{session}/fork", post(writing::fork))
        .route("/v1/sessions/{session}/commands", post(writing::command))
        .fallback(unknown(StatusCode::NOT_FOUND, "there is no such route"))
        .method_not_allowed_fallback(unknown(StatusCode::METHOD_NOT_ALLOWED, "the route takes another method"))
        .layer(middleware::from_fn_with_state(Arc::new(guard), guard::admit))
        .with_state(pool)
}

pub(super) fn page() -> impl IntoResponse {
    let page = report::page("Oncely", "connect-src 'self'", include_str!("page.css"), "", include_str!("page.js"));
    ([(header::X_FRAME_OPTIONS, "DENY")], Html(page))
}

pub(super) fn id_of_name(name: &str) -> Uuid {
    id_from(format!("name {name}").as_bytes())
}

fn invalid(why: String) -> Problem {
    Error::Usage(why).into()
}

/// The session in the path: an id, the name that it was made under, a later name, or the start of an id.
pub(super) struct Named(pub Listing);

impl FromRequestParts<Arc<Pool>> for Named {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, pool: &Arc<Pool>) -> Result<Self, Problem> {
        let Path(name) = Path::<String>::from_request_parts(parts, pool).await.map_err(|_| Problem::no_session())?;
        for id in name.parse().into_iter().chain([id_of_name(&name)]) {
            if let Some(listing) = Listing::of(&pool.store, id)? {
                return Ok(Self(listing));
            }
        }
        let is_it = |it: &Listing| {
            it.is_called(&name) || (name.len() >= SHORT_ID && it.header.id.to_string().starts_with(&name))
        };
        match <[_; 1]>::try_from(Vec::from_iter(Listing::all(&pool.store)?.into_iter().filter(is_it))) {
            Ok([only]) => Ok(Self(only)),
            Err(none) if none.is_empty() => Err(Problem::no_session()),
            Err(_) => Err(Problem::new(StatusCode::CONFLICT, "that could be several sessions; give a whole id")),
        }
    }
}

pub(super) struct Query<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        axum::extract::Query::try_from_uri(&parts.uri)
            .map(|query| Self(query.0))
            .map_err(|error| invalid(error.body_text()))
    }
}

/// The `Idempotency-Key`.
pub(super) struct Key(pub Option<String>);

impl<S: Sync> FromRequestParts<S> for Key {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        let Some(key) = parts.headers.get("idempotency-key") else { return Ok(Self(None)) };
        // The draft standard quotes it, and most clients do not.
        let key = key.to_str().ok().map(|key| key.trim_matches('"')).filter(|key| (1..=255).contains(&key.len()));
        key.map(|key| Self(Some(key.into())))
            .ok_or_else(|| invalid("an Idempotency-Key has 1 to 255 ASCII characters".into()))
    }
}

/// A JSON object. No body is an empty one.
pub(super) struct Body<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Body<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, _: &S) -> Result<Self, Problem> {
        let too_large =
            || Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "a body must arrive whole, and have at most 16 MiB");
        if axum::body::HttpBody::size_hint(request.body()).lower() > MAX_BODY_BYTES as u64 {
            return Err(too_large());
        }
        let bytes =
            tokio::time::timeout(BODY_PATIENCE, axum::body::to_bytes(request.into_body(), MAX_BODY_BYTES)).await;
        let bytes = bytes.ok().and_then(Result::ok).ok_or_else(too_large)?;
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii();
        let fields = serde_json::from_slice::<serde_json::Map<_, _>>(if text.is_empty() { b"{}" } else { text });
        let body = fields.and_then(|fields| serde_json::from_value(fields.into()));
        body.map(Self)
            .map_err(|error| invalid(format!("the body is not the JSON object that this route takes: {error}")))
    }
}
