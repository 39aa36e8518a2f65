//! The recovery table and the bookkeeping around it, at its boundaries.

use std::collections::VecDeque;

use oncely_engine::tools::{BoxFuture, Call, Evidence, Prepared, Spec, Tool};

use super::*;

const LIFETIME: Millis = 60_000;
const KEYED: Effect = Effect::Keyed { lifetime: Duration::from_millis(LIFETIME) };

struct Stopped(Millis, &'static str);

impl Host for Stopped {
    fn now(&self) -> Millis {
        self.0
    }

    fn boot_id(&self) -> Option<String> {
        Some(self.1.into())
    }
}

/// Gives this evidence attempt by attempt, and then fails to prepare.
#[derive(Clone)]
struct Scripted {
    spec: Spec,
    evidence: Arc<Mutex<VecDeque<Evidence>>>,
    log: Arc<Mutex<Vec<&'static str>>>,
}

impl Scripted {
    fn new(effect: Effect, evidence: impl IntoIterator<Item = Evidence>) -> Self {
        let evidence = Arc::new(Mutex::new(evidence.into_iter().collect()));
        Self { spec: Spec::new::<Text>("note", "", effect), evidence, log: Arc::default() }
    }

    fn log(&self) -> Vec<&'static str> {
        std::mem::take(&mut self.log.lock().unwrap())
    }
}

impl Tool for Scripted {
    fn spec(&self) -> &Spec {
        &self.spec
    }

    fn prepare(&self, _: Call) -> BoxFuture<'_, Result<Prepared, Output>> {
        let (evidence, log) = (self.evidence.lock().unwrap().pop_front(), self.log.clone());
        let run = |evidence| async move {
            log.lock().unwrap().push("run");
            evidence
        };
        Box::pin(std::future::ready(evidence.map(|evidence| Prepared::new(run(evidence))).ok_or(Output::error("no"))))
    }

    fn release(&self, _: &Call, _: &[u8]) {
        self.log.lock().unwrap().push("release");
    }
}

fn done() -> Evidence {
    Evidence::Finished(Output::text("noted"))
}

fn one_call() -> ScriptedModel {
    ScriptedModel::start(|request| if request.results().is_empty() { note("x") } else { Response::say("done") })
}

fn is_intent(record: &Record) -> bool {
    matches!(record, Record::Intended(_))
}

/// A run of one call that died at time 0 of boot "a", just after `last`, with `more` records, opened on `host`.
async fn crashed(effect: Effect, last: fn(&Record) -> bool, more: Vec<Record>, host: Stopped) -> World {
    let (mut world, model) = (World::new(), one_call());
    let header = Header { id: Uuid::new_v4(), ..Header::default() };
    world.session = Session::on_host(&world.store, header.clone(), Arc::new(Stopped(0, "a"))).unwrap();
    world.ask(&world.agent(model.endpoint()).tool(Scripted::new(effect, [done()])), "Go.").await;
    let mut records = world.records();
    records.truncate(records.iter().position(last).unwrap() + 1);
    let records: Vec<_> = records.into_iter().chain(more).map(|record| Entry { at: 0, record }.encode()).collect();
    world.store = Store::in_memory();
    adopt_sessions(&world.store, vec![Original { id: header.id, records, blobs: Vec::new() }], None).await.unwrap();
    world.session = Session::on_host(&world.store, header, Arc::new(host)).unwrap();
    world
}

async fn resume_with(world: &World, tool: &Scripted, rules: Rules) -> Vec<CallState> {
    let model = one_call();
    world.resume(&world.agent(model.endpoint()).tool(tool.clone()).rules(rules)).await;
    world.states()
}

fn asking() -> Rules {
    Rules { policy: Policy { ask: vec!["note".parse().unwrap()], ..Policy::default() }, ..quick_rules() }
}

#[tokio::test]
async fn a_keyed_call_is_repeated_up_to_the_end_of_its_lifetime_and_not_from_then_on() {
    for (age, state, log) in [(LIFETIME - 1, CallState::Done, 1), (LIFETIME, CallState::InDoubt, 0)] {
        let (world, tool) =
            (crashed(KEYED, is_intent, vec![], Stopped(age, "a")).await, Scripted::new(KEYED, [done()]));
        assert_eq!(resume_with(&world, &tool, quick_rules()).await, [state]);
        assert_eq!(tool.log().iter().filter(|step| **step == "run").count(), log);
    }
}

#[tokio::test]
async fn a_keyed_call_that_cannot_be_repeated_is_in_doubt_and_not_undone() {
    for (evidence, rules) in [(vec![done()], asking()), (vec![Evidence::NotApplied], quick_rules())] {
        let world = crashed(KEYED, is_intent, vec![], Stopped(1, "a")).await;
        assert_eq!(resume_with(&world, &Scripted::new(KEYED, evidence), rules).await, [CallState::InDoubt]);
    }
}

#[tokio::test]
async fn attempts_that_are_known_to_have_had_no_effect_leave_no_doubt_and_no_evidence() {
    for (effect, attempts) in [(KEYED, 1), (Effect::Opaque, 2)] {
        let (world, model, tool) =
            (World::new(), one_call(), Scripted::new(effect, vec![Evidence::NotApplied; attempts]));
        world.ask(&world.agent(model.endpoint()).tool(tool.clone()), "Go.").await;
        assert_eq!((world.states(), tool.log()), (vec![CallState::Failed], ["run", "release"].repeat(attempts)));
    }
}

#[tokio::test]
async fn only_a_result_found_after_a_restart_counts_as_recovered() {
    let (world, model) = (World::new(), one_call());
    world.run(model.endpoint()).await;
    let from_tool =
        |record: &Record| matches!(record, Record::Settled { outcome: Outcome { source: Source::Tool, .. }, .. });
    assert!(world.records().iter().any(from_tool));
}

#[tokio::test]
async fn the_fifth_crash_at_one_step_holds_but_waiting_suspending_and_progress_do_not_count() {
    let opened = |crashed| Record::Opened { boot: Some("a".into()), crashed };
    let failed =
        |retry| Record::RequestFailed { failure: Failure::new(FailureKind::Malformed, ""), fragment: None, retry };
    let waiting = failed(Some(Wake { until: 0, fallback: 0 }));
    for (more, held) in [
        (vec![opened(true); 4], true),
        (vec![opened(true); 3], false),
        (vec![opened(false); 9], false),
        ([vec![opened(true); 4], vec![failed(None)]].concat(), false),
        ([vec![waiting], vec![opened(true); 9]].concat(), false),
    ] {
        let world =
            crashed(KEYED, |record| matches!(record, Record::Requested { .. }), more.clone(), Stopped(1, "a")).await;
        resume_with(&world, &Scripted::new(KEYED, [done()]), quick_rules()).await;
        assert_eq!(world.session.rest().await.unwrap().status == Status::Held(vec![Hold::CrashLoop]), held, "{more:?}");
        world.session.cancel().await.unwrap();
        assert!(matches!(world.session.rest().await.unwrap().status, Status::Ended(_)));
    }
}

#[tokio::test]
async fn a_reboot_is_reported_only_if_a_command_may_have_lost_writes() {
    for (effect, boot, reported) in
        [(Effect::Supervised, "b", true), (Effect::Supervised, "a", false), (KEYED, "b", false)]
    {
        let world = crashed(effect, |record| matches!(record, Record::Settled { .. }), vec![], Stopped(1, boot)).await;
        resume_with(&world, &Scripted::new(effect, []), quick_rules()).await;
        assert_eq!(world.records().iter().any(|record| matches!(record, Record::Rebooted { .. })), reported);
    }
}

#[tokio::test]
async fn the_model_is_told_of_a_salvage_and_a_persons_no_is_an_error() {
    let world = crashed(Effect::Opaque, is_intent, vec![Record::Held(Hold::Incomplete)], Stopped(1, "a")).await;
    for verdict in [Verdict::RunAgain, Verdict::DidNotHappen] {
        world.session.answer(Answer::new(Decision::Resolve(verdict), "operator")).await.unwrap();
        resume_with(&world, &Scripted::new(Effect::Opaque, []), quick_rules()).await;
    }
    let records = world.records();
    assert!(records.iter().any(|record| matches!(record, Record::Node { node: Node::Notice(_), .. })));
    assert!(records.iter().any(|record| matches!(record, Record::Settled { outcome, .. } if outcome.output.is_error)));
}

#[tokio::test]
async fn cancelling_ends_a_call_that_waits_for_approval() {
    let (world, model) = (World::new(), one_call());
    world.ask(&world.agent(model.endpoint()).rules(asking()), "Go.").await;
    world.session.cancel().await.unwrap();
    assert_eq!(
        (world.session.rest().await.unwrap().status, world.states()),
        (Status::Ended(End::Cancelled), vec![CallState::Cancelled])
    );
}

#[tokio::test]
async fn independent_effects_overlap() {
    let both = Arc::new(tokio::sync::Barrier::new(2));
    let meet = move |_: Text, _| {
        let both = both.clone();
        async move { Ok(both.wait().await.is_leader().to_string()) }
    };
    let (world, model) = (
        World::new(),
        ScriptedModel::in_order([note("a").and_call("note", json!({"text": "b"})), Response::say("done")]),
    );
    let tool = FnTool::new("note", "", meet).independent().timeout(Duration::from_secs(5));
    assert!(world.ask(&world.agent(model.endpoint()).tool(tool), "Go.").await.is_done());
}

#[tokio::test]
async fn the_queue_takes_a_thousand_messages_and_no_more() {
    let (world, many) = (World::new(), |count| Submission {
        messages: vec![vec![Content::Text("x".into())]; count],
        ..Submission::default()
    });
    assert!(matches!(world.session.enqueue(many(1001)).await, Err(Error::Refused(Refusal::QueueFull(1000)))));
    world.session.enqueue(many(999)).await.unwrap();
    world.session.enqueue(many(1)).await.unwrap();
    assert!(world.session.enqueue(many(2)).await.is_err());
    world.session.cancel().await.unwrap();
    assert_eq!(world.session.read(State::status).await.unwrap(), Status::New);
}

#[test]
fn a_runs_time_leaves_out_downtime_and_a_queue_waits_only_after_a_failure() {
    let origin = Submission::from("x").origin();
    let queued = Record::Queued(Prompt { content: Vec::new(), delivery: Delivery::FollowUp, origin: origin.clone() });
    let opened = Record::Opened { boot: None, crashed: true };
    for (end, status) in [(End::Done, Status::Running), (End::Limit("".into()), Status::Ended(End::Limit("".into())))] {
        let mut state = State::default();
        let timeline = [
            (100, Record::RunStarted(origin.clone())),
            (103, queued.clone()),
            (900, opened.clone()),
            (904, Record::RunEnded(end)),
            (999, Record::Delivered),
        ];
        timeline.into_iter().for_each(|(at, record)| state.apply(&Entry { at, record }));
        assert_eq!((state.run.as_ref().unwrap().millis, state.status()), (7, status));
    }
}

#[tokio::test]
async fn a_doubt_that_is_cancelled_before_it_runs_again_is_not_called_not_run() {
    let (world, model) = (World::new(), ScriptedModel::in_order([Response::call("pay", json!({"text": "5"}))]));
    let pay = FnTool::new("pay", "", |_: Text, _| async { Err::<String, _>("reset".into()) });
    world.ask(&world.agent(model.endpoint()).tool(pay), "Go.").await;
    world.session.cancel().await.unwrap();
    let run_again = Answer::new(Decision::Resolve(Verdict::RunAgain), "operator");
    let for_the_session = Answer { key: Some(Answer::WHOLE_SESSION.into()), ..run_again.clone() };
    assert!(matches!(world.session.answer(for_the_session).await, Err(Error::Refused(_))));
    world.session.answer(run_again).await.unwrap();
    assert_eq!(world.session.rest().await.unwrap().status, Status::Ended(End::Cancelled));
    assert_eq!(world.states(), [CallState::InDoubt]);
}

#[tokio::test]
async fn a_nonce_is_not_used_again_after_a_suspension() {
    let (world, model) =
        (World::new(), ScriptedModel::in_order([note("a"), Response::say("done"), note("b"), Response::say("done")]));
    for _ in 0..2 {
        world.run(model.endpoint()).await;
        world.session.suspend().await.unwrap();
    }
    let nonces: Vec<_> = world.audit().iter().map(|call| call.attempts[0].1).collect();
    assert_ne!(nonces[0], nonces[1]);
}
