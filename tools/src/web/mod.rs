//! `web_fetch`, `web_search` and `http`.

mod guard;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
pub use guard::Resolver;
use reqwest::{Method, RequestBuilder, Response, Url};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::output::MAX_BYTES;
use crate::{BoxFuture, Call, Effect, Evidence, FnTool, Output, Prepared, Spec, Tool, ToolError, net};

const MAX_BODY_BYTES: usize = 5 << 20;
const MAX_REDIRECTS: usize = 10;
const TIMEOUT: Duration = Duration::from_secs(30);
const BRAVE: &str = "https://api.search.brave.com/res/v1/web/search";

/// The settings of the web tools. A host is written `HOST` or `HOST:PORT`.
#[derive(Clone, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Web {
    /// Hosts that may be reached although their addresses are private or local.
    pub allow_private: Vec<String>,
    /// Hosts that ignore a repeat of an `Idempotency-Key` for at least an hour.
    pub idempotent_hosts: Vec<String>,
    /// The address of a SearXNG server that answers in JSON.
    pub searxng: Option<String>,
    /// A key for Brave's search API, which is used if there is no SearXNG server.
    pub brave_key: Option<String>,
    /// In place of the system's.
    #[serde(skip)]
    pub resolver: Resolver,
}

impl Default for Web {
    fn default() -> Self {
        Self {
            allow_private: Vec::new(),
            idempotent_hosts: Vec::new(),
            searxng: None,
            brave_key: None,
            resolver: guard::system_resolver(),
        }
    }
}

#[derive(Deserialize, JsonSchema)]
struct Fetch {
    url: String,
    /// The byte of the text to start from
    offset: Option<f64>,
}

#[derive(Deserialize, JsonSchema)]
struct Search {
    query: String,
}

#[derive(Deserialize, JsonSchema)]
struct Request {
    /// Such as GET or POST
    method: String,
    url: String,
    headers: Option<BTreeMap<String, String>>,
    body: Option<String>,
}

impl Web {
    /// All three tools.
    pub fn tools(self) -> [Arc<dyn Tool>; 3] {
        let (web, description) = (Arc::new(self), "Send an HTTP request. Redirects are not followed.");
        let (fetcher, searcher) = (web.clone(), web.clone());
        let fetch =
            FnTool::new("web_fetch", "Read a web page as text.", move |args, call| fetcher.clone().fetch(args, call));
        let search =
            FnTool::new("web_search", "Search the web.", move |args, call| searcher.clone().search(args, call));
        let http = Http { spec: Spec::new::<Request>("http", description, Effect::Checkable), web };
        [Arc::new(fetch.effect(Effect::ReadOnly)), Arc::new(search.effect(Effect::ReadOnly)), Arc::new(http)]
    }

    async fn request(&self, method: Method, url: &Url, call: &Call) -> Result<RequestBuilder, ToolError> {
        require_network(call)?;
        Ok(guard::client_for(url, &self.allow_private, &self.resolver)
            .await?
            .request(method, url.clone())
            .timeout(TIMEOUT))
    }

    async fn fetch(self: Arc<Self>, Fetch { url, offset }: Fetch, call: Call) -> Result<Output, ToolError> {
        let mut url: Url = url.trim().parse()?;
        for _ in 0..=MAX_REDIRECTS {
            let response = self.request(Method::GET, &url, &call).await?.send().await.map_err(explain)?;
            let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok()).map(String::from);
            if let Some(location) = header("location").filter(|_| response.status().is_redirection()) {
                url = url.join(&location)?;
                continue;
            }
            let (status, is_html, body) = (
                response.status(),
                header("content-type").is_some_and(|kind| kind.contains("html")),
                body(response).await?,
            );
            let text = match is_html {
                true => {
                    tokio::task::spawn_blocking(move || {
                        html2text::config::plain()
                            .allow_width_overflow()
                            .raw_mode(true)
                            .string_from_read(&body[..], 10_000)
                    })
                    .await??
                }
                false if body.contains(&0) => return Err("it is not text".into()),
                false => String::from_utf8_lossy(&body).into_owned(),
            };
            let text = page(&text, offset.unwrap_or(0.0) as usize, &call);
            return Ok(if status.is_success() {
                Output::text(text)
            } else {
                Output::error(format!("{status}\n\n{text}"))
            });
        }
        Err("it redirects more than ten times".into())
    }

    /// The search server is the user's own choice, so it may be private.
    async fn search(self: Arc<Self>, Search { query }: Search, call: Call) -> Result<Output, ToolError> {
        require_network(&call)?;
        let (url, key) = match (&self.searxng, &self.brave_key) {
            (Some(server), _) => (
                Url::parse_with_params(
                    &format!("{}/search?format=json", server.trim_end_matches('/')),
                    [("q", query)],
                )?,
                None,
            ),
            (None, Some(key)) => (Url::parse_with_params(BRAVE, [("q", query)])?, Some(key)),
            (None, None) => return Err("no search is set up; the user must set web.searxng or web.braveKey".into()),
        };
        let request = net::client([url.as_str()])?.build()?.get(url).header("accept", "application/json");
        let response =
            key.into_iter().fold(request, |request, key| request.header("x-subscription-token", key)).send().await;
        let answer: Value =
            serde_json::from_slice(&body(response.and_then(Response::error_for_status).map_err(explain)?).await?)?;
        let line = |result: &Value| {
            let field = |name: &str| result[name].as_str().unwrap_or_default();
            format!("{}\n{}\n{}{}\n\n", field("title"), field("url"), field("content"), field("description"))
        };
        let lines: String = answer.get("web").unwrap_or(&answer)["results"]
            .as_array()
            .into_iter()
            .flatten()
            .take(10)
            .map(line)
            .collect();
        Ok(Output::text(if lines.is_empty() { "No results." } else { lines.trim_end() }))
    }
}

fn require_network(call: &Call) -> Result<(), ToolError> {
    if call.environment.sandbox.as_ref().is_some_and(|sandbox| sandbox.no_tcp) {
        Err("the sandbox forbids TCP".into())
    } else {
        Ok(())
    }
}

fn explain(error: reqwest::Error) -> String {
    net::explain(&error.without_url())
}

async fn body(mut response: Response) -> Result<Vec<u8>, ToolError> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(explain)? {
        body.extend(chunk);
        if body.len() > MAX_BODY_BYTES {
            return Err("the answer is larger than 5 MiB".into());
        }
    }
    Ok(body)
}

fn page(text: &str, offset: usize, call: &Call) -> String {
    // Masked first, since half a secret would not be recognised.
    let mut text = text.to_owned();
    call.environment.secrets.mask_text(&mut text);
    let [start, end] = [offset, offset.saturating_add(MAX_BYTES)].map(|at| text.floor_char_boundary(at));
    let more = if end < text.len() { format!("\n[Cut at byte {end} of {}.]", text.len()) } else { String::new() };
    format!("{}{more}", &text[start..end])
}

/// Its class depends on the host, so it is checkable, and the check is to send the request again where that is safe.
struct Http {
    spec: Spec,
    web: Arc<Web>,
}

const KEY_LIFETIME: Duration = Duration::from_secs(3600);

impl Http {
    /// Gives the request, and whether its host honours the key.
    async fn build(&self, call: &Call) -> Result<(RequestBuilder, bool), ToolError> {
        let Request { method, url, headers, body } = call.parse().map_err(|error| error.as_text().into_owned())?;
        let (url, mut headers): (Url, _) = (url.trim().parse()?, headers.unwrap_or_default());
        headers.retain(|name, _| !name.eq_ignore_ascii_case("idempotency-key"));
        let request = self
            .web
            .request(method.to_uppercase().parse()?, &url, call)
            .await?
            .header("idempotency-key", call.key.to_string());
        let request = body
            .into_iter()
            .fold(request, RequestBuilder::body)
            .headers((&headers.into_iter().collect::<std::collections::HashMap<_, _>>()).try_into()?);
        Ok((request, guard::is_listed(&self.web.idempotent_hosts, &url)))
    }
}

async fn send(request: RequestBuilder, call: Call, is_first: bool) -> Evidence {
    let response = match request.send().await {
        Ok(response) => response,
        Err(error) if error.is_connect() && is_first => {
            return Evidence::Finished(Output::error(format!("Not sent: {}", explain(error))));
        }
        Err(error) => return Evidence::Unknown(explain(error)),
    };
    let (status, location) =
        (response.status(), response.headers().get("location").map(|to| format!("\nlocation: {to:?}")));
    // These may only mean that the first attempt is still being worked on, or was never looked up.
    if !is_first && !status.is_success() {
        return Evidence::Unknown(format!("A repeat with the same key was answered with {status}."));
    }
    let body = body(response)
        .await
        .map_or_else(|error| format!("[{error}]"), |body| page(&String::from_utf8_lossy(&body), 0, &call));
    let text = format!("{status}{}\n\n{body}", location.unwrap_or_default());
    Evidence::Finished(Output { is_error: status.as_u16() >= 400, ..Output::text(text) })
}

impl Tool for Http {
    fn spec(&self) -> &Spec {
        &self.spec
    }

    fn prepare(&self, call: Call) -> BoxFuture<'_, Result<Prepared, Output>> {
        Box::pin(async move {
            let (request, _) = self.build(&call).await.map_err(|error| Output::error(format!("Not sent: {error}")))?;
            let plan = postcard::to_stdvec(&std::time::SystemTime::now()).unwrap_or_default().into();
            Ok(Prepared { plan, ..Prepared::new(send(request, call, true)) })
        })
    }

    fn inspect(&self, call: Call, plan: Bytes) -> BoxFuture<'_, Evidence> {
        Box::pin(async move {
            let age = postcard::from_bytes::<std::time::SystemTime>(&plan).ok().and_then(|sent| sent.elapsed().ok());
            match self.build(&call).await {
                Ok((request, true)) if age.is_some_and(|age| age < KEY_LIFETIME) => send(request, call, false).await,
                Ok((_, true)) => Evidence::Unknown("Its host may no longer remember its key.".into()),
                Ok((_, false)) => Evidence::Unknown("Its host is not among web.idempotentHosts.".into()),
                Err(error) => Evidence::Unknown(error.to_string()),
            }
        })
    }
}
