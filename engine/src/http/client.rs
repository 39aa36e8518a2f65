//! One streaming POST.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryFutureExt, TryStreamExt};
use oncely_tools::ToolError;
use oncely_tools::net::{self, explain};
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use reqwest::{Client, Response};
use sse_stream::{Sse, SseByteStream};

use super::{Decoder, Endpoint, failure};
use crate::{Delta, Failure, FailureKind};

/// The most of an error's body that is read.
const MAX_ERROR_BYTES: usize = 16 * 1024;
const MAX_EVENT_BYTES: usize = 64 << 20;
/// How long to wait for the body's end after its last event, so that the connection can be used again.
const LINGER: Duration = Duration::from_millis(20);

fn fatal(message: String) -> Failure {
    Failure::new(FailureKind::Fatal, message)
}

fn build_client(endpoint: &Endpoint) -> Result<Client, ToolError> {
    let mut builder = net::client(endpoint.proxy.iter().chain([&endpoint.base_url]).map(String::as_str))?;
    if let Some(proxy) = &endpoint.proxy {
        builder = builder.proxy(reqwest::Proxy::all(proxy)?.no_proxy(reqwest::NoProxy::from_env()));
    }
    Ok(builder.build()?)
}

fn prepare(
    endpoint: &Endpoint,
    path: &str,
    ours: Vec<(&str, String)>,
    body: Vec<Bytes>,
) -> Result<reqwest::RequestBuilder, Failure> {
    let client = match endpoint.connections.client.get() {
        Some(client) => client,
        None => {
            let client =
                build_client(endpoint).map_err(|error| fatal(format!("cannot set up HTTP: {}", explain(&*error))))?;
            endpoint.connections.client.get_or_init(|| client)
        }
    };
    let length = body.iter().map(Bytes::len).sum::<usize>().to_string();
    let fixed = [
        ("content-type", "application/json".into()),
        ("accept", "text/event-stream".into()),
        ("content-length", length),
    ];
    let ours = fixed.into_iter().chain(ours).chain(endpoint.bearer_header().filter(|_| endpoint.bearer));
    let mut headers = HeaderMap::new();
    for (name, value) in ours.chain(endpoint.headers.iter().map(|(name, value)| (name.as_str(), value.clone()))) {
        let invalid = || {
            fatal(format!(
                "the `{name}` header for {} holds a character that HTTP forbids; check the key and headers",
                endpoint.info.id
            ))
        };
        let mut value = HeaderValue::try_from(value.trim()).map_err(|_| invalid())?;
        value.set_sensitive(true);
        headers.insert(HeaderName::try_from(name).map_err(|_| invalid())?, value);
    }
    let body = reqwest::Body::wrap_stream(stream::iter(body.into_iter().map(Ok::<_, Infallible>)));
    Ok(client.post(endpoint.url(path)).headers(headers).body(body))
}

pub(super) fn post(
    endpoint: &Endpoint,
    path: &str,
    headers: Vec<(&str, String)>,
    body: Vec<Bytes>,
    decoder: Box<dyn Decoder>,
) -> BoxStream<'static, Result<Delta, Failure>> {
    let (request, model) = (prepare(endpoint, path, headers, body), endpoint.info.id.to_string());
    let opened = async move {
        let reading = Reading::new(accepted(request?.send().await.map_err(not_sent)?).await?, decoder);
        Ok(stream::try_unfold(reading, |mut reading| async { Ok(reading.next().await?.map(|delta| (delta, reading))) }))
    };
    let name_model = move |failure: Failure| Failure { message: format!("{model}: {}", failure.message), ..failure };
    opened.try_flatten_stream().map_err(name_model).boxed()
}

fn not_sent(error: reqwest::Error) -> Failure {
    // The rest of the address may hold a key.
    let origin = error.url().map(|url| url.origin().ascii_serialization()).unwrap_or_default();
    let (invalid, unreachable, cause) = (error.is_builder(), error.is_connect(), explain(&error.without_url()));
    match (invalid, unreachable) {
        (true, _) => fatal(format!("{cause}; check that baseUrl starts with http:// or https://")),
        (_, true) if cause.contains("certificate") => {
            let advice = "if a company CA signs it, name that CA's file in SSL_CERT_FILE or NODE_EXTRA_CA_CERTS";
            Failure::new(FailureKind::Unreachable, format!("cannot trust {origin}: {cause}; {advice}"))
        }
        (_, true) => Failure::new(FailureKind::Unreachable, format!("cannot connect to {origin}: {cause}")),
        _ if cause.contains("invalid HTTP") => {
            Failure::new(FailureKind::Unreachable, format!("{origin} does not speak HTTP"))
        }
        _ => Failure::new(FailureKind::Transient, format!("the connection to {origin} broke: {cause}")),
    }
}

async fn accepted(mut response: Response) -> Result<Response, Failure> {
    if response.status().is_success() {
        return Ok(response);
    }
    let mut body = Vec::new();
    while body.len() < MAX_ERROR_BYTES
        && let Ok(Some(chunk)) = response.chunk().await
    {
        body.extend(chunk);
    }
    Err(failure::of_response(response.status().as_u16(), response.headers(), &body))
}

struct Reading {
    events: BoxStream<'static, Result<Sse, sse_stream::Error>>,
    /// What has arrived since the last event: the first bytes, and how many in all.
    unparsed: Arc<Mutex<(Vec<u8>, usize)>>,
    any_event: bool,
    decoder: Box<dyn Decoder>,
    ready: VecDeque<Result<Delta, Failure>>,
    over: bool,
}

impl Reading {
    fn new(response: Response, decoder: Box<dyn Decoder>) -> Self {
        let unparsed = Arc::new(Mutex::new((Vec::new(), 0)));
        let seen = unparsed.clone();
        let chunks = response.bytes_stream().map(move |chunk| {
            let chunk = chunk.map_err(|error| std::io::Error::other(explain(&error.without_url())))?;
            let (start, total) = &mut *seen.lock().unwrap();
            start.extend_from_slice(&chunk[..chunk.len().min(MAX_ERROR_BYTES - start.len())]);
            *total += chunk.len();
            if *total > MAX_EVENT_BYTES { Err(std::io::Error::other("an event passed 64 MiB")) } else { Ok(chunk) }
        });
        // Some servers leave out the blank line after their last event.
        let events = SseByteStream::new(chunks.chain(stream::iter([Ok(Bytes::from_static(b"\n\n"))]))).boxed();
        Self { events, unparsed, any_event: false, decoder, ready: VecDeque::new(), over: false }
    }

    async fn next(&mut self) -> Result<Option<Delta>, Failure> {
        while self.ready.is_empty() && !self.over {
            let mut deltas = Vec::new();
            let result = self.read_event(&mut deltas).await;
            self.over = !matches!(result, Ok(false));
            self.ready.extend(deltas.into_iter().map(Ok).chain(result.err().map(Err)));
        }
        self.ready.pop_front().transpose()
    }

    /// Returns whether the stream is over.
    async fn read_event(&mut self, out: &mut Vec<Delta>) -> Result<bool, Failure> {
        let data = match self.events.next().await {
            Some(Ok(Sse { data: Some(data), .. })) if !data.trim().is_empty() => data,
            Some(Ok(_)) => return Ok(false),
            Some(Err(error)) => return self.broke_off(&error.to_string(), out),
            None => {
                let (start, _) = std::mem::take(&mut *self.unparsed.lock().unwrap());
                if !self.any_event && start.trim_ascii_start().first().is_some_and(|first| !b":de".contains(first)) {
                    return Err(failure::of_response(200, &HeaderMap::new(), &start));
                }
                return self.decoder.end(false, out).map(|()| true);
            }
        };
        (self.any_event, self.unparsed.lock().unwrap().1) = (true, 0);
        let done = data.trim() == "[DONE]";
        let last = done
            || match serde_json::from_str::<serde_json::Value>(&data) {
                Ok(event) if failure::is_error(&event) => return Err(failure::in_stream(&event)),
                Ok(event) => self.decoder.event(&event, out)?,
                Err(error) if error.is_eof() => return self.broke_off("its last event is incomplete", out),
                Err(error) => {
                    return Err(Failure::new(FailureKind::Malformed, format!("an event is not JSON: {error}")));
                }
            };
        if last {
            self.decoder.end(done, out)?;
            tokio::time::timeout(LINGER, async { while self.events.next().await.is_some() {} }).await.ok();
        }
        Ok(last)
    }

    /// A break after the finish reason costs only the usage figures.
    fn broke_off(&mut self, why: &str, out: &mut Vec<Delta>) -> Result<bool, Failure> {
        self.decoder.end(false, out)?;
        match out.last() {
            Some(Delta::Stop(_)) => Ok(true),
            _ => Err(Failure::new(FailureKind::Transient, format!("the stream broke off: {why}"))),
        }
    }
}
