//! Steps, hooks, application records and the examples.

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

#[tokio::test]
async fn a_token_that_a_call_replaces_is_masked_in_its_own_result() {
    const FRESH: &str = "a-token-that-was-just-issued";
    let (world, model) = (World::new(), ScriptedModel::in_order([note("renew"), Response::say("done")]));
    let issued = Arc::new(std::sync::OnceLock::new());
    let known = issued.clone();
    let renew = FnTool::new("note", "", move |_: Text, _| std::future::ready(Ok(*issued.get_or_init(|| FRESH))));
    let agent = Agent::new(model.endpoint())
        .tool(renew)
        .changing_secrets(move |secrets| known.get().iter().for_each(|token| secrets.add("token", token)));
    world.ask(&agent, "Go.").await;
    assert_eq!(last(&model).results(), ["<masked-secret:token>"]);
}
