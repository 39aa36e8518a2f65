//! The engine through its public API, judged by what the model received and what the tools did.

mod calls;
mod compaction;
mod extending;
mod golden;
mod history;
mod limits;
mod outages;
mod policy;
mod recovery;
mod sessions;
mod streams;
mod sub_agents;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use oncely_engine::http::{Api, Endpoint};
use oncely_engine::testing::{Received, Response, ScriptedModel};
use oncely_engine::tools::{Content, Effect, FnTool, JsonSchema, Output};
use oncely_engine::*;
use serde_json::{Value, json};
use tempfile::TempDir;

#[derive(serde::Deserialize, JsonSchema)]
#[schemars(crate = "oncely_engine::tools::schemars")]
struct Text {
    text: String,
}

/// A workspace, a store and a session, with a `note` tool whose effects can be counted.
struct World {
    folder: TempDir,
    store: Store,
    session: Session,
    notes: Arc<Mutex<Vec<String>>>,
}

fn quick_rules() -> Rules {
    Rules { retry: Retry { base_delay_ms: 1, ..Retry::default() }, ..Rules::default() }
}

fn note(text: &str) -> Response {
    Response::call("note", json!({"text": text}))
}

fn bash(command: &str) -> Response {
    Response::call("bash", json!({"command": command}))
}

impl World {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::create(folder.path().join("state/store.redb"));
        let session = Session::create(&store, None, folder.path()).unwrap();
        Self { folder, store, session, notes: Arc::default() }
    }

    fn agent(&self, endpoint: Endpoint) -> Agent {
        let notes = self.notes.clone();
        let note = FnTool::new("note", "Notes a text.", move |Text { text }, _| {
            notes.lock().unwrap().push(text.clone());
            async { Ok(text) }
        });
        Agent::new(endpoint).system_prompt("Be brief.").tool(note).tools(tools::coding_tools()).rules(quick_rules())
    }

    async fn ask(&self, agent: &Agent, prompt: impl Into<Submission>) -> Rest {
        self.session.configure(agent).await.unwrap();
        self.session.prompt(prompt).await.unwrap()
    }

    async fn run(&self, endpoint: Endpoint) -> Rest {
        self.ask(&self.agent(endpoint), "Go.").await
    }

    async fn resume(&self, agent: &Agent) -> Rest {
        self.session.configure(agent).await.unwrap();
        self.session.resume().await.unwrap();
        self.session.rest().await.unwrap()
    }

    /// As a new process would find things.
    async fn restart(&mut self) {
        self.session.close().await.unwrap();
        self.store.close();
        self.store = Store::open(self.store.path()).unwrap();
        self.session = Session::open(&self.store, self.session.id()).unwrap();
    }

    fn notes(&self) -> Vec<String> {
        self.notes.lock().unwrap().clone()
    }

    fn records(&self) -> Vec<Record> {
        Entries::all(&self.store, self.session.id()).unwrap().map(|entry| entry.unwrap().1.record).collect()
    }

    fn replies(&self) -> Vec<Arc<Reply>> {
        let reply =
            |record| if let Record::Node { node: Node::Reply(reply), .. } = record { Some(reply) } else { None };
        self.records().into_iter().filter_map(reply).collect()
    }

    fn audit(&self) -> Vec<audit::Call> {
        audit::calls(&self.store, self.session.id()).unwrap()
    }

    fn states(&self) -> Vec<CallState> {
        self.audit().iter().map(|call| call.state).collect()
    }

    fn file(&self, name: &str) -> Option<String> {
        std::fs::read_to_string(self.folder.path().join(name)).ok()
    }

    fn put(&self, name: &str, content: &str) {
        std::fs::write(self.folder.path().join(name), content).unwrap();
    }

    /// Waits until a record that `matches` is on disk.
    async fn committed(&self, matches: impl Fn(&Record) -> bool) -> Arc<Entry> {
        let mut events = self.session.events_after(store::Cursor::start(self.session.id().as_u128())).await.unwrap();
        loop {
            match events.next().await.unwrap().unwrap() {
                Event::Committed(_, entry) if matches(&entry.record) => return entry,
                _ => {}
            }
        }
    }
}

fn last(model: &ScriptedModel) -> Arc<Received> {
    let requests = model.requests();
    assert!(requests.iter().all(|request| request.is_well_formed()));
    requests.last().unwrap().clone()
}

fn body(request: &Received) -> String {
    String::from_utf8(request.body.clone()).unwrap()
}

fn failure(rest: &Rest) -> &str {
    let Status::Ended(End::Failed(why) | End::Limit(why)) = &rest.status else { panic!("{rest:?}") };
    why
}

fn chunk(delta: Value, finish: Option<&str>) -> Value {
    json!({"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})
}

async fn until(condition: impl Fn() -> bool) {
    let wait = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(20), wait).await.expect("the condition never came true");
}
