use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use super::*;

pub(crate) struct Server {
    child: Child,
    pub address: String,
    token: String,
}

impl Server {
    pub(crate) fn at(scratch: &Scratch, address: &str, flags: &[&str]) -> Self {
        let (mut child, mut url) =
            (scratch.command(&[&["serve", "--listen", address], flags].concat()).spawn().unwrap(), String::new());
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut url).unwrap();
        let Some(address) = url.trim().strip_prefix("http://") else { panic!("{:?}", finish(child)) };
        Self { child, address: address.into(), token: token(scratch, "token") }
    }

    pub(crate) fn start(scratch: &Scratch, flags: &[&str]) -> Self {
        Self::at(scratch, "127.0.0.1:0", flags)
    }

    /// `headers` replace the usual ones, and an empty value leaves one out.
    fn open(&self, route: &str, headers: &[(&str, &str)], body: &str) -> TcpStream {
        let (bearer, length) = (format!("Bearer {}", self.token), body.len().to_string());
        let usual = [("host", &*self.address), ("authorization", &bearer), ("content-length", &length)];
        let all = std::collections::BTreeMap::from_iter(usual.into_iter().chain(headers.iter().copied()));
        let head: String = all
            .iter()
            .filter(|(_, value)| !value.is_empty())
            .map(|(name, value)| format!("{name}: {value}\r\n"))
            .collect();
        let mut connection = TcpStream::connect(&self.address).unwrap();
        connection.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
        connection.write_all(format!("{route} HTTP/1.0\r\n{head}\r\n{body}").as_bytes()).unwrap();
        connection
    }

    fn request(&self, route: &str, headers: &[(&str, &str)], body: &str) -> (u16, Value) {
        let response = std::io::read_to_string(self.open(route, headers, body)).unwrap();
        let body = response.split_once("\r\n\r\n").unwrap().1;
        (response[9..12].parse().unwrap(), serde_json::from_str(body).unwrap_or(body.into()))
    }

    #[track_caller]
    pub(crate) fn ask(&self, route: &str, body: Value) -> Value {
        let (status, answer) = self.request(route, &[], &if body.is_null() { String::new() } else { body.to_string() });
        assert!(status < 300, "{status} {answer}");
        answer
    }

    fn start_job(&self, wait: u32) -> Value {
        self.ask(&format!("POST /v1/sessions?wait={wait}"), json!({"name": "job", "message": "Go."}))
    }

    fn rest(&self) -> Value {
        self.ask("GET /v1/sessions/job?wait=20", Value::Null)
    }

    fn until_asleep(&self) {
        until(|| self.ask("GET /metrics", Value::Null).as_str().unwrap().contains("oncely_sessions_awake 0\n"));
    }

    /// The messages that have an id.
    fn events(&self, last: u64) -> impl Iterator<Item = (u64, Value)> + use<> {
        let connection = self.open("GET /v1/sessions/job/events", &[("last-event-id", &last.to_string())], "");
        let mut lines = BufReader::new(connection).lines().map(Result::unwrap);
        std::iter::from_fn(move || {
            let id = lines.find_map(|line| line.strip_prefix("id: ")?.parse().ok())?;
            Some((id, serde_json::from_str(lines.next()?.strip_prefix("data: ")?).unwrap()))
        })
        .skip(1)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

fn token(scratch: &Scratch, name: &str) -> String {
    fs::read_to_string(scratch.home().join("server").join(name)).unwrap().trim().into()
}

fn echo() -> Scratch {
    Scratch::with(ScriptedModel::start(|request| {
        Response::say(format!("heard {}", request.user_messages().pop().unwrap()))
    }))
}

#[test]
fn every_route_refuses_a_missing_or_wrong_token_a_strange_host_and_another_origin() {
    let scratch = echo();
    let (server, auditor) =
        (Server::start(&scratch, &["--host", "own.example"]), format!("Bearer {}", token(&scratch, "read-token")));
    let (seq, described) = (server.start_job(20)["seq"].clone(), server.ask("GET /openapi.json", Value::Null));
    for (path, methods) in described["paths"].as_object().unwrap() {
        for method in methods.as_object().unwrap().keys() {
            let route = format!("{} {}", method.to_uppercase(), path.replace("{session}", "job"));
            let status = |name, value: &str| {
                let mut line = String::new();
                BufReader::new(server.open(&route, &[(name, value)], "{}")).read_line(&mut line).unwrap();
                line[9..12].parse::<u16>().unwrap()
            };
            for wrong in
                ["", "Bearer", "Bearer wrong", &format!("Bearer {}x", server.token), &format!("Basic {}", server.token)]
            {
                assert_eq!(status("authorization", wrong), 401, "{route} {wrong}");
            }
            assert_eq!(
                [status("host", "evil.example"), status("origin", "http://localhost:1"), status("origin", "null")],
                [403; 3],
                "{route}"
            );
            assert_eq!(status("authorization", &auditor), if method == "get" { 200 } else { 403 }, "{route}");
        }
    }
    assert_eq!(server.rest()["seq"], seq);
    assert_eq!(
        server.request("GET /health", &[("host", "own.example:1"), ("origin", "https://own.example:1")], "").0,
        200
    );
    assert!(!server.request("GET /", &[("authorization", "")], "").1.as_str().unwrap().contains(&server.token));
    scratch.run(&["serve", "--listen", "0.0.0.0:0"]).fails(2, "--tls-cert");
    scratch.run(&["serve", "--listen", "127.0.0.1:0"]).fails(5, "open in another process");
    scratch.run(&["attach", "http://other.invalid"]).fails(2, "needs https");
}

#[test]
fn a_key_submits_once_and_its_repeat_gives_its_own_answer() {
    let scratch = echo();
    let server = Server::start(&scratch, &[]);
    let submit = |route: &str, key, message| {
        server.request(route, &[("idempotency-key", key)], &json!({"message": message}).to_string())
    };
    let (first, again) = (submit("POST /v1/sessions?wait=20", "a", "one"), submit("POST /v1/sessions", "\"a\"", "one"));
    assert_eq!((first.0, again.0, &again.1["id"], &again.1["answer"]), (201, 200, &first.1["id"], &json!("heard one")));
    let route = format!("POST /v1/sessions/{}/messages?wait=20", first.1["id"].as_str().unwrap());
    assert_eq!(submit(&route, "b", "two").1["answer"], "heard two");
    assert_eq!(
        (submit(&route, "a", "one").1["answer"].as_str(), submit(&route, "a", "other").0),
        (Some("heard one"), 422)
    );
    assert_eq!(scratch.model.requests().len(), 2);
}

#[test]
fn bad_requests_and_limits_are_refused_with_their_cause_and_leave_nothing() {
    let scratch = Scratch::new([bash(WAITING), Response::say("done")]);
    let server = Server::start(&scratch, &["--max-sessions", "1"]);
    for (body, cause) in [
        ("{", "JSON"),
        ("[]", "JSON"),
        (r#"{"mesage": "x"}"#, "mesage"),
        (r#"{"message": " "}"#, "empty"),
        (r#"{"cwd": "nowhere"}"#, "no folder"),
        (r#"{"model": "none"}"#, "none"),
    ] {
        server.until_asleep();
        let (status, answer) = server.request("POST /v1/sessions", &[], body);
        assert!(status == 400 && answer["error"].as_str().unwrap().contains(cause), "{body} {answer}");
    }
    assert_eq!(server.request("POST /v1/sessions", &[("content-length", "17000000")], "").0, 413);
    assert_eq!(
        (server.request("GET /v1/sessions/job", &[], "").0, &server.ask("GET /v1/sessions", Value::Null)["total"]),
        (404, &json!(0))
    );
    server.until_asleep();
    server.start_job(0);
    assert_eq!(
        [server.request("POST /v1/sessions", &[], "").0, server.request("POST /v1/sessions/job/fork", &[], "").0],
        [429, 409]
    );
    assert_eq!(server.ask("POST /v1/sessions/job/abort", Value::Null)["status"], "cancelled");
    server.until_asleep();
    assert_eq!(server.ask("POST /v1/sessions", Value::Null)["status"], "new");
}

#[test]
fn requests_past_a_providers_limit_wait_their_turn_and_do_not_count_as_stalled() {
    use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
    let at_once = AtomicU32::new(0);
    let scratch = Scratch::with(ScriptedModel::start(move |_| {
        let others = at_once.fetch_add(1, SeqCst);
        std::thread::sleep(Duration::from_millis(100));
        at_once.fetch_sub(1, SeqCst);
        Response::say(others.to_string())
    }));
    scratch.configure("settings.json", json!({"httpIdleTimeoutMs": 2000, "retry": {"enabled": false}}));
    let server = Server::start(&scratch, &["--max-requests", "1"]);
    let waiting =
        Vec::from_iter((0..35).map(|_| server.open("POST /v1/sessions?wait=20", &[], r#"{"message": "Go."}"#)));
    for response in waiting.into_iter().map(|connection| std::io::read_to_string(connection).unwrap()) {
        assert!(response.contains(r#""answer":"0""#), "{response}");
    }
}

#[test]
fn events_go_on_from_any_id_across_a_sleep_and_a_kill() {
    let scratch = Scratch::new([bash(WAITING), Response::say("done")]);
    let server = Server::start(&scratch, &["--ask", "bash"]);
    let held = server.start_job(20);
    assert_eq!(held["holds"][0]["args"]["command"], WAITING);
    server.until_asleep();
    let (mut live, has) = (server.events(0), |events: &Value, kind: &str| {
        events.as_array().unwrap().iter().any(|event| event["type"] == kind)
    });
    server.ask("POST /v1/sessions/job/approve", json!({"by": "someone"}));
    let mut seen = Vec::new();
    while !seen.last().is_some_and(|(_, events)| has(events, "tool_execution_start")) {
        seen.push(live.next().unwrap());
    }
    until(|| scratch.file("began").is_some());
    drop(server);
    let server = Server::start(&scratch, &[]);
    let mut live = server.events(seen.last().unwrap().0);
    scratch.put("finish", "");
    while !has(&seen.last().unwrap().1, "agent_settled") {
        seen.push(live.next().unwrap());
    }
    let outline = |(id, events): (u64, Value)| {
        let kinds = events.as_array().unwrap().iter().map(|event| event["type"].to_string());
        (id, Vec::from_iter(kinds.filter(|kind| !kind.contains("tool_execution_update"))))
    };
    let seen = Vec::from_iter(seen.into_iter().map(outline));
    for from in 0..seen.len() {
        let last = from.checked_sub(1).map_or(0, |before| seen[before].0);
        assert_eq!(Vec::from_iter(server.events(last).take(seen.len() - from).map(outline)), seen[from..]);
    }
    let call = server.ask("GET /v1/sessions/job/audit", Value::Null);
    assert_eq!(
        (&call["state"], &call["approvedBy"], scratch.file("ledger").unwrap()),
        (&json!("done"), &json!("someone"), "x\n".into())
    );
}

#[test]
fn the_local_commands_see_and_drive_the_servers_sessions_and_finish_them_without_it() {
    let scratch = Scratch::with(ScriptedModel::start(|request| match request.results().len() {
        0 => bash(WAITING),
        _ => Response::say(request.user_messages().join(" ")),
    }));
    let server = Server::start(&scratch, &["--ask", "bash"]);
    server.start_job(20);
    assert_eq!((scratch.status(), scratch.states()), ("held".into(), vec!["awaiting_approval".into()]));
    scratch.run(&["resume", "job"]).fails(5, "stop the server");
    let id = server.rest()["id"].take();
    assert_eq!(server.ask(&format!("GET /v1/sessions/{:.8}", id.as_str().unwrap()), Value::Null)["id"], id);
    assert_eq!(server.request("GET /v1/sessions?status=hold", &[], "").0, 400);
    scratch.run(&["approve", "job"]).ok();
    scratch.run(&["steer", "job", "More."]).ok();
    server.ask("POST /v1/sessions?wait=20", json!({"name": "second", "message": "Too."}));
    scratch.run(&["approve", "second"]).ok();
    signal(&server.child, Signal::TERM);
    let mut server = server;
    assert_eq!(server.child.wait().unwrap().code(), Some(143));
    scratch.put("finish", "");
    let out = scratch.run(&["resume", "--all"]).ok().out;
    assert!(
        out.contains("job: Go. More.") && out.contains("second: Too.") && scratch.file("ledger").unwrap() == "x\nx\n",
        "{out}"
    );
}

#[test]
fn a_session_keeps_its_model_across_sleeps_and_is_never_told_the_token() {
    let scratch =
        Scratch::new([bash("cat $ONCELY_HOME/server/*token"), Response::say("done")].into_iter().cycle().take(4));
    let server = Server::start(&scratch, &["--model", "scripted"]);
    server.ask("POST /v1/sessions", json!({"name": "job"}));
    server.ask("POST /v1/sessions/job/commands", json!({"type": "set_model", "modelId": "other"}));
    server.until_asleep();
    server.ask("POST /v1/sessions/job/messages?wait=20", json!({"message": "Go."}));
    let request = scratch.last_request();
    assert!(
        request.json()["model"] == "other"
            && request.results()[0].contains("server-token")
            && !request.results()[0].contains(&server.token)
    );
    scratch.run(&["-p", "Alone."]).ok();
    assert!(!scratch.last_request().results()[0].contains("oncely-"));
}

#[test]
fn a_run_that_cannot_go_on_says_why_and_can_be_resumed() {
    let scratch = Scratch::new([Response::say("lost").stall_after(0), Response::say("done")]);
    scratch.put("inner/file", "");
    let server = Server::start(&scratch, &[]);
    server.ask("POST /v1/sessions", json!({"name": "job", "cwd": "inner", "message": "Go."}));
    until(|| scratch.model.requests().len() == 1);
    drop(server);
    fs::rename(scratch.path("inner"), scratch.path("away")).unwrap();
    let server = Server::start(&scratch, &[]);
    let stuck = server.rest();
    assert!(stuck["status"] == "interrupted" && stuck["reason"].as_str().unwrap().contains("is gone"), "{stuck}");
    fs::rename(scratch.path("away"), scratch.path("inner")).unwrap();
    server.ask("POST /v1/sessions/job/resume", Value::Null);
    assert_eq!(server.rest()["answer"], "done");
}
