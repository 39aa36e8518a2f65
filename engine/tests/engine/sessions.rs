//! Submitting, suspending, subscribing and copying.

use super::*;

const WAITING: &str = "touch began; until [ -e finish ]; do sleep 0.01; done; echo x >> ledger; echo real";

async fn begin(world: &World, agent: &Agent) {
    world.session.configure(agent).await.unwrap();
    world.session.submit("Go.").await.unwrap();
    until(|| world.file("began").is_some()).await;
}

#[tokio::test]
async fn a_request_id_is_accepted_once_and_keeps_its_answer() {
    let (mut world, model) =
        (World::new(), ScriptedModel::in_order([note("a"), Response::say("first"), Response::say("second")]));
    let (agent, keyed) = (world.agent(model.endpoint()), |text: &str| Submission::from(text).request_id("one"));
    assert_eq!(world.ask(&agent, keyed("Go.")).await.answer, "first");
    assert_eq!(world.ask(&agent, "Other.").await.answer, "second");
    world.restart().await;
    let again = world.ask(&agent, keyed("Go.")).await;
    assert_eq!((again.is_done(), &*again.answer, model.requests().len()), (true, "first", 3));
    assert!(matches!(world.session.submit(keyed("Else.")).await, Err(Error::Refused(Refusal::RequestIdReused(_)))));
    assert!(matches!(world.session.submit(" \n").await, Err(Error::Refused(Refusal::EmptyPrompt))));
}

#[tokio::test]
async fn queued_messages_survive_a_restart_and_arrive_once_at_their_moment() {
    let (mut world, model) =
        (World::new(), ScriptedModel::in_order([bash(WAITING), Response::say("steered"), Response::say("followed")]));
    let agent = world.agent(model.endpoint());
    begin(&world, &agent).await;
    assert_eq!(world.session.submit("Later.").await.unwrap(), Admission::Queued);
    world.session.submit(Submission::from("Now.").delivery(Delivery::Steer)).await.unwrap();
    world.restart().await;
    world.session.configure(&agent).await.unwrap();
    world.session.resume().await.unwrap();
    world.committed(|record| matches!(record, Record::Reattached(_))).await;
    world.put("finish", "");
    assert_eq!(world.session.rest().await.unwrap().answer, "followed");
    assert_eq!(model.requests()[1].user_messages(), ["Go.", "Now."]);
    assert_eq!(
        (last(&model).user_messages(), last(&model).results()),
        (["Go.", "Now.", "Later."].map(String::from).to_vec(), vec!["real\n".into()])
    );
    assert_eq!(world.audit()[0].recovery(), Some("reattached"));
}

#[tokio::test]
async fn a_new_prompt_accounts_for_the_started_call_and_drops_the_rest() {
    let batch = bash(WAITING).and_call("note", json!({"text": "never"}));
    let (mut world, model) = (World::new(), ScriptedModel::in_order([batch, Response::say("done")]));
    let agent = world.agent(model.endpoint());
    begin(&world, &agent).await;
    world.restart().await;
    world.put("finish", "");
    assert!(world.ask(&agent, Submission::from("Stop that.").delivery(Delivery::Replace)).await.is_done());
    assert_eq!((world.states(), world.notes().len()), (vec![CallState::Done, CallState::Cancelled], 0));
    assert_eq!(last(&model).results()[0], "real\n");
}

#[tokio::test]
async fn a_cancel_ends_a_command_whose_engine_is_gone_and_is_not_resumed() {
    let (mut world, model) = (World::new(), ScriptedModel::in_order([bash(WAITING)]));
    begin(&world, &world.agent(model.endpoint())).await;
    world.restart().await;
    world.session.configure(&Agent::without_model().tools(tools::coding_tools())).await.unwrap();
    world.session.cancel().await.unwrap();
    world.session.rest().await.unwrap();
    assert_eq!(world.resume(&world.agent(model.endpoint())).await.status, Status::Ended(End::Cancelled));
    assert_eq!((world.states(), model.requests().len(), world.file("ledger")), (vec![CallState::Cancelled], 1, None));
}

#[tokio::test]
async fn an_open_call_whose_tool_is_gone_or_whose_session_was_copied_is_held() {
    let (mut world, model) = (World::new(), ScriptedModel::in_order([bash(WAITING)]));
    begin(&world, &world.agent(model.endpoint())).await;
    world.restart().await;
    let entries = Entries::all(&world.store, world.session.id()).unwrap().map(|entry| entry.unwrap().1).collect();
    let copies = copy_sessions(&world.store, [(Header::default(), entries)], |_| None).await.unwrap();
    assert!(matches!(copies[0].status(), Status::Held(_)));
    assert!(matches!(world.resume(&Agent::new(model.endpoint())).await.status, Status::Held(_)));
    world.put("finish", "");
    until(|| world.file("ledger").is_some()).await;
}

#[tokio::test]
async fn after_a_reboot_the_model_and_the_audit_learn_which_commands_may_have_lost_writes() {
    struct Rebooted;
    impl Host for Rebooted {
        fn boot_id(&self) -> Option<String> {
            Some("another".into())
        }
    }
    let script = [bash("make"), note("a"), Response::say("").stall_after(0), Response::say("done")];
    let (mut world, model) = (World::new(), ScriptedModel::in_order(script));
    let agent = world.agent(model.endpoint());
    world.session.configure(&agent).await.unwrap();
    world.session.submit("Go.").await.unwrap();
    until(|| model.requests().len() == 3).await;
    world.session.close().await.unwrap();
    world.session =
        Session::on_host(&world.store, Header { id: world.session.id(), ..Header::default() }, Arc::new(Rebooted))
            .unwrap();
    assert!(world.resume(&agent).await.is_done());
    assert!(last(&model).user_messages()[1].contains("Check what you rely on.\n- bash make\n"));
    assert_eq!(world.audit().iter().map(|call| call.may_have_lost_writes).collect::<Vec<_>>(), [true, false]);
}

#[tokio::test]
async fn an_answer_that_was_cut_off_is_a_failure_that_can_be_resumed() {
    let (world, model) =
        (World::new(), ScriptedModel::in_order([Response::say("half").cut_off(), Response::say("rest")]));
    assert!(failure(&world.run(model.endpoint()).await).contains("cut off"));
    assert_eq!(world.resume(&world.agent(model.endpoint())).await.answer, "rest");
    assert!(last(&model).user_messages()[1].contains("did not finish"));
}

#[tokio::test]
async fn a_subscriber_that_falls_behind_misses_no_entry_and_the_journal_grows_with_the_work() {
    let model = ScriptedModel::start(|request| match request.results().len() {
        150 => Response::say("done"),
        step => note(&format!("{step:1000}")),
    });
    let world = World::new();
    let mut events = world.session.events().await.unwrap();
    let rest = world.run(model.endpoint()).await;
    let mut seen = Vec::new();
    while let Some(event) = events.next().await.unwrap().filter(|event| !matches!(event, Event::Idle)) {
        if let Event::Committed(_, entry) = event {
            seen.push(entry.record.clone());
        }
    }
    assert!(rest.is_done() && seen == world.records());
    assert!(rest.head.bytes() < 150 * 2500, "{}", rest.head.bytes());
}

#[tokio::test]
async fn a_session_has_one_owner_and_an_unused_one_leaves_no_file() {
    let world = World::new();
    assert!(matches!(Session::open(&world.store, world.session.id()), Err(Error::Store(store::Error::Busy { .. }))));
    assert!(matches!(world.session.submit("Go.").await, Err(Error::Refused(Refusal::NoAgent))));
    world.session.close().await.unwrap();
    world.store.close();
    assert_eq!(std::fs::read_dir(world.folder.path()).unwrap().count(), 0);
}

#[tokio::test]
async fn a_long_journal_is_read_in_order_up_to_its_first_damaged_record() {
    let world = World::new();
    let data = |number: usize| format!("<{number}>").repeat(2000);
    for number in 0..200 {
        world.session.record("n", data(number)).await.unwrap();
    }
    let written = (0..200).map(|number| Record::Application { kind: "n".into(), data: data(number) });
    assert!(world.records()[1..].iter().cloned().eq(written));
    world.session.close().await.unwrap();
    world.store.close();
    let mut bytes = std::fs::read(world.store.path()).unwrap();
    let places: Vec<_> = (0..bytes.len()).filter(|at| bytes[*at..].starts_with(b"<150>")).collect();
    places.into_iter().for_each(|at| bytes[at] ^= 1);
    std::fs::write(world.store.path(), bytes).unwrap();
    let read: Vec<_> =
        Entries::all(&Store::read_only(world.store.path()).unwrap(), world.session.id()).unwrap().collect();
    assert!(read.len() == 152 && read[151].as_ref().unwrap_err().to_string().contains("152"));
}
