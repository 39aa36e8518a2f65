//! A scripted model on loopback. No language model runs.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use serde_json::Value;

use super::wire;
use crate::http::{Api, Endpoint};

type Script = dyn Fn(&Received) -> Response + Send + Sync;

/// A server that speaks all four protocols and answers each request with what a script says.
///
/// ```
/// use oncely_engine::testing::{Response, ScriptedModel};
/// use serde_json::json;
///
/// let model = ScriptedModel::start(|request| match request.results().last() {
///     None => Response::call("read", json!({"path": "notes.txt"})),
///     Some(text) => Response::say(format!("It says: {text}")),
/// });
/// let agent = oncely_engine::Agent::new(model.endpoint());
/// ```
pub struct ScriptedModel {
    address: SocketAddr,
    shared: Arc<Shared>,
}

struct Shared {
    script: Box<Script>,
    kept: Mutex<Option<Vec<Arc<Received>>>>,
    served: AtomicU64,
    stopped: AtomicBool,
}

impl ScriptedModel {
    /// Serves `script` until dropped. Each connection has a thread, so a script may block.
    ///
    /// # Panics
    /// If no loopback port can be had.
    pub fn start(script: impl Fn(&Received) -> Response + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a free loopback port");
        let address = listener.local_addr().expect("a bound socket has an address");
        let (kept, served, stopped) = (Mutex::new(Some(Vec::new())), AtomicU64::new(0), AtomicBool::new(false));
        let shared = Arc::new(Shared { script: Box::new(script), kept, served, stopped });
        let server = shared.clone();
        std::thread::spawn(move || {
            for connection in listener.incoming().flatten().take_while(|_| !server.stopped.load(Relaxed)) {
                let server = server.clone();
                std::thread::spawn(move || server.serve(&connection).ok());
            }
        });
        Self { address, shared }
    }

    /// Answers with `responses` in turn, and with an error after the last.
    pub fn in_order(responses: impl IntoIterator<Item = Response>) -> Self {
        let responses = Mutex::new(responses.into_iter().collect::<Vec<_>>().into_iter());
        Self::start(move |_| {
            responses.lock().unwrap().next().unwrap_or_else(|| Response::error(400, "the script has ended"))
        })
    }

    /// Stops keeping requests, for long runs.
    pub fn forgetful(self) -> Self {
        *self.shared.kept.lock().unwrap() = None;
        self
    }

    /// The base URL for any protocol.
    pub fn url(&self) -> String {
        format!("http://{}/v1", self.address)
    }

    /// This server as a Chat Completions model named `local/scripted`.
    pub fn endpoint(&self) -> Endpoint {
        self.endpoint_for(Api::ChatCompletions)
    }

    /// This server as a model named `local/scripted`.
    pub fn endpoint_for(&self, api: Api) -> Endpoint {
        let mut endpoint = Endpoint::new(api, self.url(), "scripted");
        endpoint.info.id.provider = "local".into();
        endpoint
    }

    /// The requests so far, oldest first.
    pub fn requests(&self) -> Vec<Arc<Received>> {
        self.shared.kept.lock().unwrap().clone().unwrap_or_default()
    }
}

impl Drop for ScriptedModel {
    fn drop(&mut self) {
        self.shared.stopped.store(true, Relaxed);
        // Wakes the accepting thread.
        TcpStream::connect(self.address).ok();
    }
}

impl Shared {
    fn serve(&self, mut connection: &TcpStream) -> io::Result<()> {
        connection.set_nodelay(true)?;
        let mut reader = BufReader::new(connection);
        loop {
            let request = Arc::new(Received::read(&mut reader)?);
            self.kept.lock().unwrap().iter_mut().for_each(|kept| kept.push(request.clone()));
            let response = (self.script)(&request);
            let pieces = response.pieces(&request, self.served.fetch_add(1, Relaxed));
            let headers: String = response.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
            let mut out =
                format!("HTTP/1.1 {} Scripted\r\n{headers}transfer-encoding: chunked\r\n\r\n", response.status)
                    .into_bytes();
            for (sent, piece) in pieces.iter().enumerate() {
                match response.fault {
                    Some((after, Fault::Close)) if sent == after => break,
                    Some((after, Fault::Reset)) if sent == after => {
                        return connection.write_all(&out).and(connection.shutdown(Shutdown::Both));
                    }
                    Some((after, Fault::Stall)) if sent == after => {
                        return connection.write_all(&out).and(ping_for_ever(connection));
                    }
                    Some(_) | None => out.extend(chunk(piece)),
                }
                if response.trickle {
                    connection.write_all(&std::mem::take(&mut out))?;
                }
            }
            out.extend(chunk(b""));
            connection.write_all(&out)?;
        }
    }
}

fn chunk(bytes: &[u8]) -> Vec<u8> {
    [format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat()
}

/// Until the client gives up.
fn ping_for_ever(mut connection: &TcpStream) -> io::Result<()> {
    loop {
        connection.write_all(&chunk(b": ping\n\n"))?;
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
}

/// A request as the scripted model got it.
#[derive(Debug)]
pub struct Received {
    /// The path and query.
    pub path: String,
    /// The headers, with lower-case names.
    pub headers: Vec<(String, String)>,
    /// The body.
    pub body: Vec<u8>,
    json: OnceLock<Value>,
}

impl Received {
    fn read(reader: &mut impl BufRead) -> io::Result<Self> {
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            if reader.read_until(b'\n', &mut head)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        let mut slots = [httparse::EMPTY_HEADER; 64];
        let mut parsed = httparse::Request::new(&mut slots);
        parsed.parse(&head).map_err(io::Error::other)?;
        let headers = parsed
            .headers
            .iter()
            .map(|header| (header.name.to_lowercase(), String::from_utf8_lossy(header.value).into()));
        let (path, headers) = (parsed.path.unwrap_or_default().into(), headers.collect());
        let mut request = Self { path, headers, body: Vec::new(), json: OnceLock::new() };
        let length = request.header("content-length").and_then(|length| length.parse().ok()).unwrap_or(0);
        request.body.reserve(length.min(64 << 20));
        if reader.take(length as u64).read_to_end(&mut request.body)? < length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(request)
    }

    /// The value of the header with this lower-case name.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    /// The body, parsed. Null if it is not JSON.
    pub fn json(&self) -> &Value {
        self.json.get_or_init(|| serde_json::from_slice(&self.body).unwrap_or_default())
    }

    /// The protocol, going by the path.
    pub fn api(&self) -> Api {
        let ends =
            [("/responses", Api::Responses), ("/messages", Api::Anthropic), (":streamGenerateContent", Api::Gemini)];
        ends.into_iter().find(|(end, _)| self.path.contains(end)).map_or(Api::ChatCompletions, |(_, api)| api)
    }

    /// The text of each tool result, oldest first.
    pub fn results(&self) -> Vec<String> {
        wire::conversation(self).into_iter().filter_map(wire::Said::into_result).collect()
    }

    /// The text of each message in the user's role, oldest first.
    pub fn user_messages(&self) -> Vec<String> {
        wire::conversation(self).into_iter().filter_map(wire::Said::into_user).collect()
    }

    /// Whether each call has a unique id and exactly one result, right after it, as real providers demand.
    pub fn is_well_formed(&self) -> bool {
        wire::is_well_formed(&wire::conversation(self))
    }

    /// Whether this is the engine asking for a summary of the conversation.
    pub fn wants_summary(&self) -> bool {
        let start = &crate::wording::SUMMARISER.as_bytes()[..40];
        self.body[..self.body.len().min(1024)].windows(start.len()).any(|window| window == start)
    }
}

#[derive(Debug, Clone, Copy)]
enum Fault {
    Close,
    Reset,
    Stall,
}

/// What the scripted model answers.
#[derive(Debug, Clone)]
pub struct Response {
    status: u16,
    headers: Vec<(String, String)>,
    reply: wire::Reply,
    raw: Option<Vec<u8>>,
    trickle: bool,
    fault: Option<(usize, Fault)>,
}

impl Response {
    /// A body exactly as given, with status 200.
    pub fn raw(body: impl Into<Vec<u8>>) -> Self {
        Self { raw: Some(body.into()), ..Self::say("") }
    }

    /// One `data:` event per value.
    pub fn events(events: impl IntoIterator<Item = Value>) -> Self {
        Self::raw(events.into_iter().flat_map(|event| wire::frame(&event)).collect::<Vec<_>>())
    }

    /// A reply with this text.
    pub fn say(text: impl Into<String>) -> Self {
        let reply = wire::Reply { text: text.into(), ..Default::default() };
        let headers = vec![("content-type".into(), "text/event-stream".into())];
        Self { status: 200, headers, reply, raw: None, trickle: false, fault: None }
    }

    /// A reply that calls one tool.
    pub fn call(tool: &str, args: Value) -> Self {
        Self::say("").and_call(tool, args)
    }

    /// Adds a call to a reply.
    pub fn and_call(mut self, tool: &str, args: Value) -> Self {
        self.reply.calls.push((tool.into(), args));
        self
    }

    /// Puts signed reasoning first in a reply.
    pub fn after_thinking(mut self, thought: impl Into<String>) -> Self {
        self.reply.thinking = thought.into();
        self
    }

    /// Ends a reply at the output limit.
    pub fn cut_off(mut self) -> Self {
        self.reply.cut_off = true;
        self
    }

    /// An HTTP error with this message.
    pub fn error(status: u16, message: &str) -> Self {
        Self::raw(serde_json::json!({"error": {"message": message}}).to_string()).status(status)
    }

    /// Sets the status of a JSON body.
    pub fn status(self, status: u16) -> Self {
        Self { status, headers: vec![("content-type".into(), "application/json".into())], ..self }
    }

    /// Adds a header.
    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.retain(|(other, _)| other != name);
        self.headers.push((name.into(), value.into()));
        self
    }

    /// Sends the body one byte at a time.
    pub fn byte_by_byte(self) -> Self {
        Self { trickle: true, ..self }
    }

    /// Ends the body cleanly after this many events.
    pub fn close_after(self, events: usize) -> Self {
        Self { fault: Some((events, Fault::Close)), ..self }
    }

    /// Drops the connection after this many events.
    pub fn reset_after(self, events: usize) -> Self {
        Self { fault: Some((events, Fault::Reset)), ..self }
    }

    /// Sends nothing but pings after this many events.
    pub fn stall_after(self, events: usize) -> Self {
        Self { fault: Some((events, Fault::Stall)), ..self }
    }

    fn pieces(&self, request: &Received, number: u64) -> Vec<Vec<u8>> {
        let mut pieces = self.raw.clone().map_or_else(|| self.reply.events(request, number), |raw| vec![raw]);
        pieces.retain(|piece| !piece.is_empty());
        if self.trickle { pieces.concat().into_iter().map(|byte| vec![byte]).collect() } else { pieces }
    }
}
