//! A store of the first format, which every later version must open whole and resume.

use std::path::{Path, PathBuf};

use oncely_engine::tools::{FileChange, Key};

use super::*;

const RUN: Uuid = Uuid::from_u128(1);
/// Holds the kinds of record that the run does not.
const RARE: Uuid = Uuid::from_u128(2);
const FOREVER: Effect = Effect::Keyed { lifetime: Duration::MAX };

fn golden(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden").join(name)
}

/// With their field names, which the stored bytes do not have.
fn spelled_out(store: &Store) -> String {
    let entries = [RUN, RARE].into_iter().flat_map(|id| Entries::all(store, id).unwrap());
    entries.map(|entry| serde_json::to_string(&entry.unwrap().1).unwrap() + "\n").collect()
}

fn opened() -> World {
    let mut world = World::new();
    let path = world.folder.path().join("golden.redb");
    std::fs::copy(golden("format-1.redb"), &path).unwrap();
    world.store = Store::open(path).unwrap();
    world.session = Session::open(&world.store, RUN).unwrap();
    world
}

#[tokio::test]
async fn it_opens_whole_and_its_open_call_goes_on_with_the_same_key() {
    let (world, model) = (opened(), ScriptedModel::start(|_| Response::say("finished")));
    assert_eq!(spelled_out(&world.store), std::fs::read_to_string(golden("format-1.jsonl")).unwrap());
    assert_eq!(world.store.blob(RARE.as_u128(), blake3::hash(b"old")).unwrap(), b"old");
    assert_eq!(Listing::all(&world.store).unwrap()[0].label.as_deref(), Some("golden"));
    let key = world.audit().last().unwrap().key;
    let pay =
        FnTool::new("pay", "", |_: Text, call: tools::Call| async move { Ok(call.key.to_string()) }).effect(FOREVER);
    assert_eq!(world.resume(&world.agent(model.endpoint()).tool(pay)).await.answer, "finished");
    assert_eq!(last(&model).results().last(), Some(&key.to_string()));
    assert!(last(&model).user_messages().contains(&"Afterwards.".into()));
}

#[tokio::test]
async fn the_layout_of_a_checkpoint_does_not_change_unnoticed() {
    let (world, mut state, mut layouts) = (opened(), State::default(), blake3::Hasher::new());
    for entry in Entries::all(&world.store, RUN).unwrap() {
        state.apply(&entry.unwrap().1);
        layouts.update(&postcard::to_stdvec(&(&state, state.listing())).unwrap());
    }
    assert_eq!(
        &layouts.finalize().to_hex()[..16],
        "496bf41f3978f166",
        "raise CACHE_VERSION, then put the new value here"
    );
}

#[test]
fn the_records_of_extensions_keep_their_bytes() {
    let (call, key, text) = (CallId { reply: 1, index: 2 }, Key(blake3::Hash::from_bytes([b'k'; 32])), String::from);
    let below = Some(HeldBelow { key, tool: text("t"), args: "a".into(), needs_approval: true });
    let (id, ids, keys) = (Uuid::from_bytes([b'i'; 16]), "i".repeat(16), "k".repeat(32));
    for (record, stored) in [
        (Record::Noted { call, name: text("n"), value: Some(text("v")) }, text("\x1b\x01\x02\x01n\x01\x01v")),
        (Record::Signalled { name: text("n"), payload: text("p") }, text("\x1c\x01n\x01p")),
        (Record::Offered(text("t")), text("\x1d\x01t")),
        (Record::Application { kind: text("k"), data: text("d") }, text("\x1e\x01k\x01d")),
        (Record::SubAgentEnded { parent: id, child: id, head: key.0 }, format!("\x1f\x10{ids}\x10{ids}{keys}")),
        (Record::Held(Hold::SubAgent { call, key, below }), format!("\x12\x05\x01\x02{keys}\x01{keys}\x01t\x01a\x01")),
    ] {
        assert_eq!(Entry::decode(format!("\x05{stored}").as_bytes()), Some(Entry { at: 5, record }));
    }
}

struct NoBoot;

impl Host for NoBoot {
    fn boot_id(&self) -> Option<String> {
        None
    }
}

#[tokio::test]
#[ignore = "writes the golden files, and refuses to replace them"]
async fn write() {
    let (mut world, header) = (World::new(), |id| Header { id, name: None, cwd: "/workspace".into(), parent: None });
    world.store = Store::create(golden("format-1.redb"));
    world.session = Session::on_host(&world.store, header(RUN), Arc::new(NoBoot)).unwrap();
    let pay = |text: &str| Response::call("pay", json!({"text": text}));
    let first = Response::say("Noting.").after_thinking("Hmm.").and_call("note", json!({"text": "one"}));
    let summary = || Response::say("In brief.");
    let model = ScriptedModel::in_order([
        Response::error(500, "busy"),
        first,
        pay("fail"),
        Response::say("Done."),
        summary(),
        pay("hang"),
    ]);
    let pay = |Text { text }, _| async move {
        if text == "fail" { Err::<String, _>("reset".into()) } else { std::future::pending().await }
    };
    let rules = Rules { policy: Policy { ask: vec!["note".parse().unwrap()], ..Policy::default() }, ..quick_rules() };
    let agent = world
        .agent(model.endpoint())
        .tool(FnTool::new("pay", "", pay).effect(FOREVER))
        .only(&["note", "pay"])
        .rules(rules);
    let (session, picture) = (&world.session, Content::Image { mime: "image/png".into(), data: vec![1, 2].into() });
    world
        .ask(
            &agent,
            Submission { messages: vec![vec![Content::Text("Go.".into()), picture]], ..Submission::default() }
                .request_id("r"),
        )
        .await;
    for decision in [Decision::Approve, Decision::Resolve(Verdict::Happened)] {
        session.answer(Answer::new(decision, "operator")).await.unwrap();
        session.rest().await.unwrap();
    }
    session.mark_delivered().await.unwrap();
    session.compact(None).await.unwrap();
    let leaf = session.read(|state| state.context.leaf).await.unwrap();
    session.act(vec![("note".into(), json!({"text": "mine"}))], true).await.unwrap();
    session.rest().await.unwrap();
    session.jump(leaf, false).await.unwrap();
    session.rename("golden").await.unwrap();
    session.submit("Pay.").await.unwrap();
    until(|| world.audit().len() == 4).await;
    session.submit("Afterwards.").await.unwrap();
    session.close().await.unwrap();

    let (call, old, key) = (CallId { reply: 1, index: 2 }, Some(blake3::hash(b"old")), Key(blake3::hash(b"key")));
    let change = FileChange {
        path: "/workspace/a".into(),
        before: old,
        after: None,
        old_blob: old,
        new_blob: None,
        mode: 0o644,
        new_folders: 3,
        folder_modes: vec![0o700],
    };
    let rare = [
        Record::Created(header(RARE)),
        Record::Rebooted { since: 4 },
        Record::RunResumed,
        Record::CancelRequested,
        Record::Streamed("so far".into()),
        Record::Node { parent: None, node: Node::Notice("note".into()) },
        Record::Reattached(call),
        Record::Changed { call, changes: vec![change] },
        Record::Moved("/elsewhere".into()),
        Record::Dequeued,
        Record::Spent(Usage::default()),
    ];
    let holds = [Hold::Insisted { call, key }, Hold::CrashLoop, Hold::Incomplete].map(Record::Held);
    let ends =
        [End::Failed("why".into()), End::Limit("which".into()), End::Cancelled, End::Superseded].map(Record::RunEnded);
    let records: Vec<_> =
        rare.into_iter().chain(holds).chain(ends).map(|record| Entry { at: 5, record }.encode()).collect();
    adopt_sessions(&world.store, vec![Original { id: RARE, records, blobs: vec![b"old".into()] }], None).await.unwrap();
    std::fs::write(golden("format-1.jsonl"), spelled_out(&world.store)).unwrap();
    world.store.close();
}
