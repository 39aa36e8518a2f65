//! Models behind the Chat Completions, Responses, Anthropic Messages and Gemini protocols.

mod anthropic;
mod body;
mod chat;
mod client;
mod compat;
mod connections;
mod failure;
mod gemini;
mod responses;
mod turns;

use std::collections::BTreeMap;

use futures_util::stream::BoxStream;
use serde::Deserialize;
use serde_json::{Map, Value};

pub use self::compat::{Compat, ThinkingFormat};
pub use self::connections::Connections;
use self::turns::{Exchange, UserPart};
use crate::{Delta, Failure, Instructions, Model, ModelId, ModelInfo, Request, Thinking};

/// A wire protocol.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[allow(missing_docs)]
pub enum Api {
    #[serde(rename = "openai-completions")]
    ChatCompletions,
    #[serde(rename = "openai-responses")]
    Responses,
    #[serde(rename = "anthropic-messages")]
    Anthropic,
    #[serde(rename = "google-generative-ai")]
    Gemini,
}

impl Api {
    /// Every protocol.
    pub const ALL: [Self; 4] = [Self::ChatCompletions, Self::Responses, Self::Anthropic, Self::Gemini];

    /// Its name in `models.json`.
    pub fn name(self) -> &'static str {
        ["openai-completions", "openai-responses", "anthropic-messages", "google-generative-ai"][self as usize]
    }

    fn protocol(self) -> &'static dyn Protocol {
        match self {
            Self::ChatCompletions => &chat::Chat,
            Self::Responses => &responses::Responses,
            Self::Anthropic => &anthropic::Anthropic,
            Self::Gemini => &gemini::Gemini,
        }
    }
}

/// A model at an address.
///
/// Proxies come from `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY`. Certificates come from the system,
/// or from `SSL_CERT_FILE` and `SSL_CERT_DIR`, and also from `CURL_CA_BUNDLE` and `NODE_EXTRA_CA_CERTS`.
#[derive(Clone)]
pub struct Endpoint {
    /// The model's sizes and price.
    pub info: ModelInfo,
    api: Api,
    /// The address, up to the protocol's own path.
    pub base_url: String,
    /// Sent in the protocol's usual header.
    pub key: Option<String>,
    /// Whether to send the key as a bearer token too.
    pub bearer: bool,
    /// More headers. They replace ours of the same name.
    pub headers: Vec<(String, String)>,
    /// How the host differs from the protocol's owner.
    pub compat: Compat,
    /// The host's name for each thinking level, or `None` where it lacks the level.
    pub thinking_levels: BTreeMap<Thinking, Option<String>>,
    /// Fields to add to the body of a Chat Completions or Responses request, for all levels (`None`) or one.
    pub sampling: BTreeMap<Option<Thinking>, Map<String, Value>>,
    /// Whether to ask for the longer, dearer cache lifetime.
    pub long_cache: bool,
    /// A proxy for all requests, in place of the environment's.
    pub proxy: Option<String>,
    /// Its own, unless it is given those of another endpoint.
    pub connections: Connections,
}

impl Endpoint {
    /// Model `id` at `base_url`, with the defaults of [`ModelInfo::new`] and no key.
    pub fn new(api: Api, base_url: impl Into<String>, id: impl Into<String>) -> Self {
        let base_url: String = base_url.into();
        let host = reqwest::Url::parse(&base_url).ok().and_then(|url| url.host_str().map(String::from));
        Self {
            info: ModelInfo::new(ModelId { provider: host.unwrap_or_default(), id: id.into(), api: api.name().into() }),
            api,
            base_url,
            key: None,
            bearer: false,
            headers: Vec::new(),
            compat: Compat::default(),
            thinking_levels: BTreeMap::new(),
            sampling: BTreeMap::new(),
            long_cache: false,
            proxy: None,
            connections: Connections::default(),
        }
    }

    /// Sets [`key`](Self::key).
    pub fn with_key(self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// The thinking levels that the model has. The two highest exist only where they are given a name.
    pub fn levels(&self) -> Vec<Thinking> {
        let has = |level: &Thinking| self.thinking_levels.get(level).map_or(*level <= Thinking::High, Option::is_some);
        if self.info.reasoning { Thinking::ALL.into_iter().filter(has).collect() } else { vec![Thinking::Off] }
    }

    /// The nearest level that the model has, looking upwards first.
    pub fn nearest_level(&self, wanted: Thinking) -> Thinking {
        let levels = self.levels();
        levels.iter().find(|level| **level >= wanted).or(levels.last()).copied().unwrap_or(Thinking::Off)
    }

    /// The host's name for `level`. "Off" has one only if it is configured.
    fn effort(&self, level: Thinking) -> Option<&str> {
        self.thinking_levels.get(&level).and_then(Option::as_deref).or((level != Thinking::Off).then(|| level.name()))
    }

    fn sampling_for(&self, level: Thinking) -> impl Iterator<Item = (String, Value)> {
        [None, Some(level)].into_iter().filter_map(|level| self.sampling.get(&level)).flat_map(Map::clone)
    }

    fn url(&self, path: &str) -> String {
        let (base, query) = self.base_url.split_once('?').unwrap_or((&self.base_url, ""));
        let base = base.trim_end_matches('/');
        // Hosts document their address both with and without the version.
        let base = base.strip_suffix("/v1").filter(|_| path.starts_with("/v1/")).unwrap_or(base);
        let separator = if query.is_empty() {
            ""
        } else if path.contains('?') {
            "&"
        } else {
            "?"
        };
        format!("{}{path}{separator}{query}", base.strip_suffix(path).unwrap_or(base))
    }
}

impl Model for Endpoint {
    fn info(&self) -> &ModelInfo {
        &self.info
    }

    fn secret(&self) -> Option<&str> {
        self.key.as_deref().map(str::trim)
    }

    fn stream(&self, mut request: Request<'_>) -> BoxStream<'static, Result<Delta, Failure>> {
        request.thinking = self.nearest_level(request.thinking);
        let protocol = self.api.protocol();
        let headers = protocol.headers(self, &request);
        let (path, body) = (protocol.path(self), body::encode(self, protocol, request));
        self.connections.in_turn(client::post(self, &path, headers, body, protocol.decoder(self)))
    }
}

/// The tokens to allow for thinking at `level`, leaving room for an answer within `max_tokens`.
fn thinking_budget(level: Thinking, max_tokens: u64) -> u64 {
    const ROOM_FOR_AN_ANSWER: u64 = 1024;
    [0, 1024, 2048, 8192, 16_384, 32_768, 32_768][level as usize].min(max_tokens.saturating_sub(ROOM_FOR_AN_ANSWER))
}

fn object(value: Value) -> Map<String, Value> {
    if let Value::Object(fields) = value { fields } else { Map::new() }
}

/// What differs between the wire formats.
trait Protocol: Sync {
    fn path(&self, endpoint: &Endpoint) -> String;

    fn headers(&self, endpoint: &Endpoint, request: &Request) -> Vec<(&'static str, String)>;

    /// The body's fields that may differ between two requests in one conversation.
    fn options(&self, endpoint: &Endpoint, request: &Request) -> Map<String, Value>;

    /// The fields that do not. The last is the list of messages, with any that come before the conversation.
    fn prefix(&self, endpoint: &Endpoint, instructions: &Instructions) -> Map<String, Value>;

    fn user(&self, endpoint: &Endpoint, parts: &[UserPart], after_results: bool) -> Vec<Value>;

    fn exchange(&self, endpoint: &Endpoint, exchange: &Exchange) -> Vec<Value>;

    /// Whether the last content block of the newest messages should get a cache marker.
    fn marks_cache(&self, _endpoint: &Endpoint) -> bool {
        false
    }

    fn decoder(&self, endpoint: &Endpoint) -> Box<dyn Decoder>;
}

/// Turns one reply's events into deltas.
trait Decoder: Send {
    /// Returns whether that was the last event.
    fn event(&mut self, event: &Value, out: &mut Vec<Delta>) -> Result<bool, Failure>;

    /// The stream is over, with `[DONE]` or without. A whole reply gets its [`Delta::Stop`] here.
    fn end(&mut self, done: bool, out: &mut Vec<Delta>) -> Result<(), Failure>;
}

/// A string that is missing, null or empty is not there.
fn text(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// A count that is missing is zero, and one that is absurd cannot overflow a sum.
fn count(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0).min(u32::MAX.into())
}
