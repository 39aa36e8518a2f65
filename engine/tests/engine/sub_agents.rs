//! Child sessions.

use super::*;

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
    let (world, _model, _, hold) = held_after_an_effect().await;
    assert!(hold.needs_approval());
    for _ in 1..35 {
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

/// A parent that is held, since its child has taken one note and asks to take more.
async fn held_after_an_effect() -> (World, ScriptedModel, Agent, Hold) {
    let model = ScriptedModel::start(|request| match &request.user_messages()[..] {
        [go] if go == "Go." => Response::call("agent", json!({"task": "Take notes."})),
        [_] => note(&request.results().len().to_string()),
        _ => Response::say(request.results().concat()),
    });
    let (world, policy) = (World::new(), Policy { ask: vec!["note".parse().unwrap()], ..Policy::default() });
    let agent = world.agent(model.endpoint()).tool(sub_agent()).rules(Rules { policy, ..quick_rules() });
    world.ask(&agent, "Go.").await;
    world.session.answer(Answer::new(Decision::Approve, "operator")).await.unwrap();
    let Status::Held(mut holds) = world.session.rest().await.unwrap().status else { panic!("it is not held") };
    (world, model, agent, holds.remove(0))
}

fn about(key: tools::Key, decision: Decision) -> Answer {
    Answer { key: Some(key.to_string()), ..Answer::new(decision, "operator") }
}

#[tokio::test]
async fn a_repeated_approval_does_not_reach_a_childs_next_call() {
    let (world, _model, _, hold) = held_after_an_effect().await;
    world.session.answer(about(hold.key().unwrap(), Decision::Approve)).await.unwrap();
    world.session.rest().await.unwrap();
    for key in [hold.key().unwrap(), hold.call().unwrap().1] {
        assert!(matches!(world.session.answer(about(key, Decision::Approve)).await, Err(Error::Refused(_))));
    }
    world.session.rest().await.unwrap();
    assert_eq!(world.notes(), ["0", "1"]);
}

#[tokio::test]
async fn an_answer_that_only_the_child_got_cannot_be_reversed() {
    let (world, _model, _, hold) = held_after_an_effect().await;
    let child = Session::open(&world.store, child_of(hold.call().unwrap().1)).unwrap();
    child.answer(Answer::new(Decision::Approve, "operator")).await.unwrap();
    child.close().await.unwrap();
    let reversed = world.session.answer(Answer::new(Decision::Deny, "operator")).await;
    assert!(matches!(reversed, Err(Error::Refused(Refusal::AnsweredOtherwise))), "{reversed:?}");
    world.session.answer(Answer::new(Decision::Approve, "operator")).await.unwrap();
    world.session.rest().await.unwrap();
    assert_eq!(world.notes(), ["0", "1"]);
}

#[tokio::test]
async fn a_new_prompt_ends_a_held_child_and_says_that_its_effects_remain() {
    for answered_first in [false, true] {
        let (mut world, _model, agent, hold) = held_after_an_effect().await;
        world.restart().await;
        if answered_first {
            world.session.answer(Answer::new(Decision::Approve, "operator")).await.unwrap();
        }
        let rest = world.ask(&agent, Submission::from("Stop.").delivery(Delivery::Replace)).await;
        let child = State::load(&world.store, child_of(hold.call().unwrap().1)).unwrap();
        assert!(rest.answer.contains("Its effects remain") && world.notes() == ["0"], "{rest:?}");
        assert_eq!(child.status(), Status::Ended(End::Cancelled));
    }
}

#[tokio::test]
async fn a_child_that_is_held_as_a_whole_is_cancelled_or_else_in_doubt() {
    for (whole, state) in [(Hold::CrashLoop, CallState::Failed), (Hold::Incomplete, CallState::InDoubt)] {
        let (mut world, _model, agent, hold) = held_after_an_effect().await;
        let (call, key) = hold.call().unwrap();
        world.restart().await;
        world.session.close().await.unwrap();
        for (id, hold) in [(child_of(key), whole), (world.session.id(), Hold::SubAgent { call, key, below: None })] {
            let mut journal = world.store.journal(id.as_u128()).unwrap();
            journal.push(&Entry { at: 0, record: Record::Held(hold) }.encode());
            journal.submit(store::Batch::default(), store::Urgency::Now);
            journal.flush().await.unwrap();
        }
        world.session = Session::open(&world.store, world.session.id()).unwrap();
        world.session.configure(&agent).await.unwrap();
        world.session.cancel().await.unwrap();
        world.session.rest().await.unwrap();
        assert_eq!(world.states(), [state]);
    }
}
