//! Steps, hooks, application records, sub-agents and the examples.

use std::time::SystemTime;

use oncely_engine::tools::{Call, ToolError};

use super::*;

#[path = "../../examples/approval.rs"]
mod approval;
#[path = "../../examples/minimal.rs"]
mod minimal;
#[path = "../../examples/payment.rs"]
mod payment;
#[path = "../../examples/service.rs"]
mod service;

#[test]
fn the_examples_run() {
    payment::main();
    [approval::main, minimal::main, service::main].into_iter().for_each(|example| example().unwrap());
}

fn log(call: &Call, line: &str) -> Result<(), ToolError> {
    let path = call.cwd.join("ledger");
    Ok(std::fs::write(&path, std::fs::read_to_string(&path).unwrap_or_default() + line)?)
}

/// Two steps with a sleep between them.
#[tool(stepwise)]
async fn two_steps(seconds: u64, call: Call) -> Result<&'static str, ToolError> {
    call.attach("ordered", "{}");
    call.step("a", |_| async { log(&call, "a").inspect(|()| call.attach("paid", "{}")) }).await?;
    call.sleep_until("pause", SystemTime::now() + Duration::from_secs(seconds)).await?;
    call.step("b", |_| async { if call.cwd.join("broken").exists() { Err("reset".into()) } else { log(&call, "b") } })
        .await?;
    call.attach("shipped", "{}");
    Ok("both")
}

fn stepping(seconds: u64) -> ScriptedModel {
    ScriptedModel::in_order([Response::call("two_steps", json!({"seconds": seconds})), Response::say("done")])
}

#[tokio::test]
async fn a_step_in_doubt_holds_and_running_again_skips_the_steps_that_are_done() {
    let (world, model) = (World::new(), stepping(0));
    world.put("broken", "");
    assert!(matches!(world.ask(&world.agent(model.endpoint()).tool(two_steps()), "Go.").await.status, Status::Held(_)));
    std::fs::remove_file(world.folder.path().join("broken")).unwrap();
    world.session.answer(Answer::new(Decision::Resolve(Verdict::RunAgain), "operator")).await.unwrap();
    assert!(world.session.rest().await.unwrap().is_done());
    assert_eq!(world.file("ledger").unwrap(), "ab");
    let records = world.records();
    let attached = records.windows(2).filter_map(|pair| match pair {
        [Record::Noted { .. }, Record::Application { kind, .. }] => Some(format!("step {kind}")),
        [_, Record::Application { kind, .. }] => Some(format!("call {kind}")),
        _ => None,
    });
    assert_eq!(attached.collect::<Vec<_>>(), ["step paid", "call ordered", "call shipped"]);
}

#[tokio::test]
async fn a_sleep_outlasts_a_restart_and_is_cancelled_without_doubt() {
    let (mut world, model) = (World::new(), stepping(3600));
    let agent = world.agent(model.endpoint()).tool(two_steps());
    world.session.configure(&agent).await.unwrap();
    world.session.submit("Go.").await.unwrap();
    world.committed(|record| matches!(record, Record::Noted { name, value: Some(_), .. } if name == "pause")).await;
    world.restart().await;
    world.session.configure(&agent).await.unwrap();
    world.session.resume().await.unwrap();
    world.session.cancel().await.unwrap();
    world.session.rest().await.unwrap();
    assert_eq!((world.states(), world.file("ledger").unwrap()), (vec![CallState::Cancelled], "a".into()));
}

#[tokio::test]
async fn an_application_record_stands_or_falls_with_its_submission() {
    let (world, model) = (World::new(), ScriptedModel::in_order([Response::say("done")]));
    world.session.configure(&world.agent(model.endpoint())).await.unwrap();
    for prompt in ["", "Go.", "Go."] {
        world.session.recording("order", prompt).submit(Submission::from(prompt).request_id("1")).await.ok();
    }
    let own: Vec<_> =
        world.records().into_iter().filter(|record| matches!(record, Record::Application { .. })).collect();
    assert_eq!(own, [Record::Application { kind: "order".into(), data: "Go.".into() }]);
}

struct Meddler;

impl Hook for Meddler {
    fn name(&self) -> &str {
        "meddler"
    }

    fn before_tool<'a>(&'a self, _: &'a str, call: &'a Call) -> HookResult<'a, String> {
        Box::pin(async {
            if call.args.contains("hang") {
                tokio::time::pause();
                std::future::pending::<()>().await;
            }
            Ok(call.args.contains("rude").then(|| "mind your words".into()))
        })
    }

    fn after_tool<'a>(&'a self, _: &'a str, _: &'a Call, output: &'a Output) -> HookResult<'a, Output> {
        Box::pin(async {
            if output.as_text() == "hidden" {
                Err("oops".into())
            } else {
                Ok(Some(output.as_text().to_uppercase().into()))
            }
        })
    }

    fn context<'a>(&'a self, context: &'a Context) -> HookResult<'a, String> {
        Box::pin(async { Ok((context.turns.len() == 1).then(|| "It is Friday.".into())) })
    }

    fn compaction<'a>(&'a self, _: &'a str) -> HookResult<'a, String> {
        Box::pin(async { Ok(Some("Our own summary.".into())) })
    }
}

#[tokio::test]
async fn hooks_refuse_revise_inform_and_summarise() {
    let calls = note("rude").and_call("note", json!({"text": "kind"})).and_call("note", json!({"text": "hidden"}));
    let (world, model) = (World::new(), ScriptedModel::in_order([calls, Response::say("done")]));
    world.ask(&world.agent(model.endpoint()).hook(Meddler), "Go.").await;
    let results = last(&model).results();
    assert!(
        results[0].ends_with("mind your words") && results[1] == "KIND" && results[2].contains("`meddler` failed"),
        "{results:?}"
    );
    assert!(world.notes() == ["kind", "hidden"] && model.requests()[0].user_messages().concat().contains("Friday"));
    world.session.compact(None).await.unwrap();
    assert!(world.records().iter().any(|record| matches!(record, Record::Node { node: Node::Summary(summary), .. } if summary.text == "Our own summary.")));
    assert_eq!(model.requests().len(), 2);
}

#[tokio::test]
async fn a_guard_that_never_answers_is_named_and_blocks_the_call() {
    let (world, model) = (World::new(), ScriptedModel::in_order([note("hang")]));
    let rules = Rules { limits: Limits { steps: Some(1), ..Limits::default() }, ..quick_rules() };
    world.ask(&world.agent(model.endpoint()).hook(Meddler).rules(rules), "Go.").await;
    let refusal = world.audit().remove(0).outcome.unwrap().output;
    assert!(world.notes().is_empty() && refusal.as_text().contains("`meddler` gave no answer"));
}

/// The parent hands out these tasks, and a child runs its task as a command.
fn delegating(tasks: Vec<Value>) -> ScriptedModel {
    ScriptedModel::start(move |request| match (request.user_messages()[0].as_str(), request.results()) {
        ("Go.", results) if results.is_empty() => {
            tasks.iter().fold(Response::say("Delegating."), |reply, task| reply.and_call("agent", task.clone()))
        }
        (command, results) if results.is_empty() => bash(command),
        (_, results) => Response::say(results.concat()),
    })
}

#[tokio::test]
async fn children_run_side_by_side_with_no_more_than_their_parent_has() {
    let meet = |own: &str, other: &str| json!({"task": format!("touch {own}; until [ -e {other} ]; do sleep 0.01; done; echo {own}")});
    let narrowed = json!({"task": "touch escaped", "tools": ["read"]});
    let (world, model) = (
        World::new(),
        delegating(vec![meet("a", "b"), meet("b", "a"), narrowed, json!({"task": "x", "tools": ["agent"]})]),
    );
    let rules = Rules { limits: Limits { tokens: Some(4_000_000), ..Limits::default() }, ..quick_rules() };
    let rest = world.ask(&world.agent(model.endpoint()).tool(sub_agent()).rules(rules), "Go.").await;
    assert!(
        rest.answer.starts_with("a\nb\n")
            && rest.answer.contains("cannot have `agent`")
            && world.file("escaped").is_none(),
        "{rest:?}"
    );
    let children: Vec<_> =
        world.audit()[..3].iter().map(|call| State::load(&world.store, child_of(call.key)).unwrap()).collect();
    assert!(children[0].rules.limits.tokens < Some(2_000_000));
    let own: u64 = world.replies().iter().map(|reply| reply.usage.tokens.total()).sum();
    assert_eq!(rest.usage.tokens.total(), own + children.iter().map(|child| child.usage.tokens.total()).sum::<u64>());
}

#[tokio::test]
async fn a_child_can_ask_for_approval_any_number_of_times_and_be_cancelled_while_it_waits() {
    let model = ScriptedModel::start(|request| match request.user_messages()[0].as_str() {
        "Go." => Response::call("agent", json!({"task": "Take notes."})),
        _ => note(&request.results().len().to_string()),
    });
    let (world, policy) = (World::new(), Policy { ask: vec!["note".parse().unwrap()], ..Policy::default() });
    world.ask(&world.agent(model.endpoint()).tool(sub_agent()).rules(Rules { policy, ..quick_rules() }), "Go.").await;
    for _ in 0..35 {
        world.session.answer(Answer::new(Decision::Approve, "operator")).await.unwrap();
        assert!(matches!(world.session.rest().await.unwrap().status, Status::Held(holds) if holds[0].needs_approval()));
    }
    world.session.cancel().await.unwrap();
    assert_eq!((world.session.rest().await.unwrap().status, world.notes().len()), (Status::Ended(End::Cancelled), 35));
}

#[tokio::test]
async fn a_child_is_approved_resumed_and_cancelled_through_its_parent() {
    for cancel in [false, true] {
        let task =
            json!({"task": "touch began; until [ -e finish ]; do sleep 0.01; done; echo x >> ledger; echo real"});
        let (mut world, model) = (World::new(), delegating(vec![task]));
        let rules =
            Rules { policy: Policy { ask: vec!["bash".parse().unwrap()], ..Policy::default() }, ..quick_rules() };
        let agent = world.agent(model.endpoint()).tool(sub_agent()).rules(rules);
        assert!(matches!(world.ask(&agent, "Go.").await.status, Status::Held(_)) && world.file("began").is_none());
        world.session.answer(Answer::new(Decision::Approve, "operator")).await.unwrap();
        until(|| world.file("began").is_some()).await;
        world.restart().await;
        world.session.configure(&agent).await.unwrap();
        if cancel {
            world.session.cancel().await.unwrap()
        } else {
            world.put("finish", "")
        }
        let (rest, child) =
            (world.resume(&agent).await, audit::calls(&world.store, child_of(world.audit()[0].key)).unwrap());
        match cancel {
            true => assert_eq!((rest.status, child[0].state), (Status::Ended(End::Cancelled), CallState::Cancelled)),
            false => assert_eq!((rest.answer, world.file("ledger").unwrap()), ("real\n".into(), "x\n".into())),
        }
    }
}
