//! Who may ask what: tokens, and the checks that keep other web pages out.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use oncely_engine::Uuid;
use oncely_tools::net::{address, is_loopback};

use super::problem::Problem;
use crate::config::{Home, read_text, write_private};
use crate::{Error, Result};

const MIN_TOKEN_CHARS: usize = 16;

/// How many responses there were with a status of 1xx, 2xx and so on.
pub(super) static RESPONSES: [AtomicU64; 5] = [const { AtomicU64::new(0) }; 5];

pub(super) struct Guard {
    token: String,
    read_token: String,
    hosts: Vec<String>,
}

/// Whether a request has the token that may change things.
#[derive(Clone, Copy)]
pub(super) struct MayWrite(pub bool);

/// The full token's file, and the auditor's.
pub(crate) fn token_paths(home: &Home) -> [PathBuf; 2] {
    ["server/token", "server/read-token"].map(|name| home.folder.join(name))
}

fn token_in(path: PathBuf) -> Result<String> {
    let Some(token) = read_text(&path)? else {
        let token = format!("oncely-{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple());
        return write_private(&path, format!("{token}\n").as_bytes()).map(|()| token);
    };
    if token.trim().len() < MIN_TOKEN_CHARS || !token.trim().bytes().all(|byte| byte.is_ascii_graphic()) {
        let path = path.display();
        return Err(Error::Usage(format!(
            "{path} must hold one word of {MIN_TOKEN_CHARS} or more ASCII characters; delete it to get a new token"
        )));
    }
    Ok(token.trim().into())
}

impl Guard {
    pub(super) fn new(home: &Home, hosts: Vec<String>) -> Result<Self> {
        let [token, read_token] = token_paths(home).map(token_in);
        let (token, read_token) = (token?, read_token?);
        if token == read_token {
            return Err(Error::Usage(
                "the auditor's token is the same as the full one; delete read-token to get a new one".into(),
            ));
        }
        Ok(Self { token, read_token, hosts })
    }

    pub(super) fn secrets(&self) -> Vec<(&'static str, String)> {
        vec![("server-token", self.token.clone()), ("server-read-token", self.read_token.clone())]
    }

    fn check(&self, request: &Request) -> Result<MayWrite, Problem> {
        let field = |name| request.headers().get(name).map(|value| value.to_str().unwrap_or("?"));
        let forbidden = |why| Err(Problem::new(StatusCode::FORBIDDEN, why));
        let authority = request.uri().authority().cloned().or_else(|| field(header::HOST)?.parse::<Authority>().ok());
        // Only a name can be pointed at this machine by a stranger.
        let is_ours = |host: &str| {
            is_loopback(host) || address(host).is_some() || self.hosts.iter().any(|own| own.eq_ignore_ascii_case(host))
        };
        let Some(authority) = authority.filter(|authority| is_ours(authority.host())) else {
            return forbidden("the server does not go by that name; start it with --host NAME");
        };
        if field(header::ORIGIN)
            .is_some_and(|origin| origin.split_once("://").is_none_or(|(_, host)| authority != *host))
        {
            return forbidden("pages of another origin may not use this server");
        }
        let bearer = field(header::AUTHORIZATION).and_then(|value| value.split_once(' '));
        let given =
            bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map_or("", |(_, token)| token.trim());
        // Hashes compare in constant time.
        let is = |token: &str| blake3::hash(token.as_bytes()) == blake3::hash(given.as_bytes());
        match (is(&self.token), is(&self.read_token), *request.method() == Method::GET) {
            (true, ..) => Ok(MayWrite(true)),
            (_, true, true) => Ok(MayWrite(false)),
            (_, true, false) => forbidden("this token can only read"),
            _ => Err(Problem::new(
                StatusCode::UNAUTHORIZED,
                "the token is missing or wrong; send `Authorization: Bearer TOKEN`",
            )),
        }
    }
}

pub(super) async fn admit(State(guard): State<Arc<Guard>>, mut request: Request, next: Next) -> Response {
    let mut response = match guard.check(&request).map_err(IntoResponse::into_response) {
        Ok(role) => {
            request.extensions_mut().insert(role);
            next.run(request).await
        }
        // The page holds no data, and is how a browser gets to ask for the token.
        Err(refusal) if refusal.status() == StatusCode::UNAUTHORIZED && request.uri().path() == "/" => {
            (refusal.status(), [(header::WWW_AUTHENTICATE, "Bearer")], super::routes::page()).into_response()
        }
        Err(refusal) => refusal,
    };
    for (name, value) in [(header::CACHE_CONTROL, "no-store"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    RESPONSES.get(usize::from(response.status().as_u16() / 100 - 1)).map(|count| count.fetch_add(1, Relaxed));
    response
}
