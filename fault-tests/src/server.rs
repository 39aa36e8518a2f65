//! `oncely serve` on a stage, and a small client for it.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use crate::stage::Stage;

/// A running server. Dropping it is a kill.
pub struct Server {
    /// Its process.
    pub child: Child,
    /// Its IP address and port.
    pub address: String,
    token: String,
}

impl Server {
    /// The arguments that start one on a free port.
    pub const COMMAND: [&str; 3] = ["serve", "--listen", "127.0.0.1:0"];

    /// Starts one with these flags.
    pub fn start(stage: &Stage, flags: &[&str]) -> Self {
        Self::of(stage, stage.command(&Self::COMMAND).args(flags))
    }

    /// Starts `command`.
    pub fn of(stage: &Stage, command: &mut Command) -> Self {
        let (mut child, mut url) = (command.stderr(Stdio::null()).spawn().unwrap(), String::new());
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut url).unwrap();
        let token = std::fs::read_to_string(stage.home().join("server/token")).expect("the server starts");
        Self { child, address: url.trim().trim_start_matches("http://").into(), token: token.trim().into() }
    }

    /// Sends a request, a GET if `body` is null, without waiting for the answer.
    pub fn send(&self, path: &str, body: &Value) -> TcpStream {
        let (method, body) = if body.is_null() { ("GET", String::new()) } else { ("POST", body.to_string()) };
        let mut connection = TcpStream::connect(&self.address).unwrap();
        let head = format!("host: localhost\r\nauthorization: Bearer {}\r\ncontent-length: {}", self.token, body.len());
        connection.write_all(format!("{method} {path} HTTP/1.0\r\n{head}\r\n\r\n{body}").as_bytes()).unwrap();
        connection
    }

    /// The answer to what was sent: JSON, or else a string. It panics unless that is a success.
    pub fn answer(connection: TcpStream) -> Value {
        let response = std::io::read_to_string(connection).unwrap();
        let (head, body) = response.split_once("\r\n\r\n").expect("a response");
        assert!(head.starts_with("HTTP/1.0 2"), "{response}");
        serde_json::from_str(body).unwrap_or(body.into())
    }

    /// [`send`](Self::send) and [`answer`](Self::answer).
    pub fn ask(&self, path: &str, body: &Value) -> Value {
        Self::answer(self.send(path, body))
    }

    /// Whether no session is in memory.
    pub fn is_asleep(&self) -> bool {
        self.ask("/metrics", &Value::Null).as_str().unwrap().contains("oncely_sessions_awake 0\n")
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}
