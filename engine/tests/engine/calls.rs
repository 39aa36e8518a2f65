//! Running calls, and doubt.

use super::*;

/// Its shell dies of a signal after the effect, so its outcome is unknown.
const DOUBTFUL: &str = "echo x >> ledger; [ -e second ] || kill $$";

#[tokio::test]
async fn one_failing_call_does_not_stop_the_other_nine() {
    let batch = (1..10).fold(bash("echo 0"), |batch, step| {
        batch.and_call("bash", json!({"command": format!("echo {step}; [ {step} != 4 ]")}))
    });
    let (world, model) = (World::new(), ScriptedModel::in_order([batch, Response::say("done")]));
    world.run(model.endpoint()).await;
    let expected =
        (0..10).map(|step| if step == 4 { "4\n\nCommand exited with code 1.".into() } else { format!("{step}\n") });
    assert_eq!(last(&model).results(), expected.collect::<Vec<_>>());
}

#[tokio::test]
async fn two_edits_under_two_spellings_both_land_and_a_read_after_them_sees_both() {
    let edit = |path: &str, old: &str, new: &str| json!({"path": path, "edits": [{"oldText": old, "newText": new}]});
    let batch = Response::call("edit", edit("f", "a", "b"))
        .and_call("edit", edit("./state/../f", "b", "c"))
        .and_call("read", json!({"path": "f"}));
    let (world, model) = (World::new(), ScriptedModel::in_order([batch, Response::say("done")]));
    world.put("f", "a");
    world.run(model.endpoint()).await;
    assert_eq!(last(&model).results()[2], "c");
}

#[tokio::test]
async fn bad_calls_get_the_cause_and_the_run_goes_on() {
    let batch = Response::call("nope", json!({}))
        .and_call("note", json!({"txt": 1}))
        .and_call("note", json!([1]))
        .and_call("boom", json!({"text": ""}));
    let (world, model) = (World::new(), ScriptedModel::in_order([batch, Response::say("done")]));
    let boom =
        FnTool::new(
            "boom",
            "",
            |Text { text }, _| async move { if text.is_empty() { panic!("boom") } else { Ok(text) } },
        )
        .effect(Effect::ReadOnly);
    assert!(world.ask(&world.agent(model.endpoint()).tool(boom), "Go.").await.is_done());
    let causes =
        ["The tools are: note, read, bash", "missing field `text`", "not a JSON object", "The tool panicked: boom"];
    assert!(
        last(&model).results().iter().zip(causes).all(|(result, cause)| result.contains(cause)),
        "{:?}",
        last(&model).results()
    );
    assert_eq!(world.states(), [CallState::Failed; 4]);
}

#[tokio::test]
async fn independent_calls_run_together_and_each_result_is_saved_as_it_arrives() {
    let (runs, gate) = (Arc::new(Mutex::new(Vec::new())), Arc::new(tokio::sync::Semaphore::new(0)));
    let (seen, opened) = (runs.clone(), gate.clone());
    let fetch = move |Text { text }, _| {
        seen.lock().unwrap().push(text.clone());
        let opened = opened.clone();
        async move { Ok(if text == "slow" { opened.acquire().await.map(|_| text)? } else { text }) }
    };
    let batch = Response::call("fetch", json!({"text": "slow"}))
        .and_call("fetch", json!({"text": "a"}))
        .and_call("fetch", json!({"text": "b"}));
    let (mut world, model) = (World::new(), ScriptedModel::in_order([batch, Response::say("done")]));
    let agent = world.agent(model.endpoint()).tool(FnTool::new("fetch", "", fetch).effect(Effect::ReadOnly));
    world.session.configure(&agent).await.unwrap();
    world.session.submit("Go.").await.unwrap();
    until(|| {
        runs.lock().unwrap().len() == 3 && world.states().iter().filter(|state| **state == CallState::Done).count() == 2
    })
    .await;
    world.restart().await;
    gate.add_permits(1);
    assert!(world.resume(&agent).await.is_done());
    assert_eq!(
        (runs.lock().unwrap().clone(), last(&model).results()),
        (["slow", "a", "b", "slow"].map(String::from).to_vec(), ["slow", "a", "b"].map(String::from).to_vec())
    );
}

#[tokio::test]
async fn a_repeat_after_doubt_is_refused_until_the_model_has_seen_a_check() {
    let repeat = || json!({"timeout": 99, "command": DOUBTFUL});
    let script = [
        bash(DOUBTFUL),
        Response::call("bash", repeat()),
        bash("touch second").and_call("bash", repeat()),
        Response::call("bash", repeat()),
        Response::say("done"),
    ];
    let (world, model) = (World::new(), ScriptedModel::in_order(script));
    assert!(world.run(model.endpoint()).await.is_done());
    use CallState::*;
    assert_eq!(
        (world.states(), world.file("ledger")),
        (vec![InDoubt, Denied, Done, Denied, Done], Some("x\nx\n".into()))
    );
    let audit = world.audit();
    assert!(audit[4].repeat && audit[4].key == audit[0].key && audit[2].key != audit[0].key);
    assert!(last(&model).results()[0].starts_with("Outcome unknown"));
}

#[tokio::test]
async fn a_model_that_insists_holds_the_session_for_a_person() {
    use CallState::*;
    let cases = [
        (Verdict::Happened, [Done, Denied, Denied], 1),
        (Verdict::DidNotHappen, [Failed, Denied, Done], 2),
        (Verdict::RunAgain, [InDoubt, Denied, Done], 2),
    ];
    for (verdict, states, effects) in cases {
        let (mut world, model) = (
            World::new(),
            ScriptedModel::in_order([bash(DOUBTFUL), bash(DOUBTFUL), bash(DOUBTFUL), Response::say("done")]),
        );
        assert!(
            matches!(&world.run(model.endpoint()).await.status, Status::Held(holds) if matches!(holds[..], [Hold::Insisted { .. }]))
        );
        world.put("second", "");
        world.restart().await;
        world.session.answer(Answer::new(Decision::Resolve(verdict), "operator")).await.unwrap();
        assert!(world.resume(&world.agent(model.endpoint())).await.is_done());
        assert_eq!(
            (world.states(), world.file("ledger").unwrap().lines().count()),
            (states.to_vec(), effects),
            "{verdict:?}"
        );
    }
}

#[tokio::test]
async fn doubt_about_a_call_that_the_model_cannot_check_holds_the_session() {
    use CallState::*;
    for (verdict, state, keys_used) in
        [(Verdict::Happened, Done, 1), (Verdict::DidNotHappen, Failed, 1), (Verdict::RunAgain, Done, 2)]
    {
        let keys = Arc::new(Mutex::new(Vec::new()));
        let seen = keys.clone();
        let pay = move |_: Text, call: tools::Call| {
            seen.lock().unwrap().push(call.key);
            let first = seen.lock().unwrap().len() == 1;
            async move { if first { Err("connection reset".into()) } else { Ok(Output::text("paid")) } }
        };
        let (world, model) = (
            World::new(),
            ScriptedModel::in_order([Response::call("pay", json!({"text": ""})), Response::say("done")]),
        );
        let agent = world.agent(model.endpoint()).tool(FnTool::new("pay", "", pay));
        assert!(matches!(world.ask(&agent, "Go.").await.status, Status::Held(_)));
        assert!(matches!(world.resume(&agent).await.status, Status::Held(_)));
        assert_eq!((world.states(), model.requests().len()), (vec![InDoubt], 1));
        let wrong_key = Answer { key: Some("zz".into()), ..Answer::new(Decision::Resolve(verdict), "operator") };
        assert!(matches!(world.session.answer(wrong_key).await, Err(Error::Refused(Refusal::NoSuchCall { .. }))));
        world.session.answer(Answer::new(Decision::Resolve(verdict), "operator")).await.unwrap();
        assert!(world.session.rest().await.unwrap().is_done());
        assert_eq!(
            (world.states(), keys.lock().unwrap().clone()),
            (vec![state], vec![world.audit()[0].key; keys_used])
        );
    }
}

#[tokio::test]
async fn on_doubt_hold_holds_for_a_command_too() {
    let (world, model) = (World::new(), ScriptedModel::in_order([bash(DOUBTFUL)]));
    let rest = world
        .ask(&world.agent(model.endpoint()).rules(Rules { on_doubt: OnDoubt::Hold, ..quick_rules() }), "Go.")
        .await;
    assert!(
        matches!(&rest.status, Status::Held(holds) if matches!(&holds[..], [Hold::InDoubt { known, .. }] if known.contains("signal 15")))
    );
}

#[tokio::test]
async fn a_doubt_that_a_person_settles_later_is_told_to_the_model() {
    let (world, model) =
        (World::new(), ScriptedModel::in_order([bash(DOUBTFUL), Response::say("one"), Response::say("two")]));
    world.run(model.endpoint()).await;
    world.session.answer(Answer::new(Decision::Resolve(Verdict::Happened), "operator")).await.unwrap();
    world.run(model.endpoint()).await;
    assert!(last(&model).user_messages().concat().contains("took effect, though its result was lost"));
    assert_eq!(world.states(), [CallState::Done]);
}

#[tokio::test]
async fn a_repeat_that_was_allowed_and_then_cancelled_still_keeps_its_key() {
    let script = [bash(DOUBTFUL), bash(DOUBTFUL), bash(DOUBTFUL), bash(DOUBTFUL), Response::say("done")];
    let (mut world, model) = (World::new(), ScriptedModel::in_order(script));
    world.run(model.endpoint()).await;
    world.put("second", "");
    world.restart().await;
    world.session.answer(Answer::new(Decision::Resolve(Verdict::DidNotHappen), "operator")).await.unwrap();
    world.session.cancel().await.unwrap();
    world.run(model.endpoint()).await;
    let audit = world.audit();
    assert_eq!((audit[2].state, audit[3].key, audit[3].repeat), (CallState::Cancelled, audit[0].key, true));
}

#[tokio::test]
async fn a_repeat_that_a_person_allows_later_keeps_its_key_and_checks_nothing_else() {
    let other = "echo y >> other; kill $$";
    let both = bash(DOUBTFUL).and_call("bash", json!({"command": other}));
    let (world, model) = (
        World::new(),
        ScriptedModel::in_order([both, Response::say("one"), bash(DOUBTFUL), bash(other), Response::say("two")]),
    );
    world.run(model.endpoint()).await;
    let key = world.audit()[0].key;
    world.put("second", "");
    world
        .session
        .answer(Answer { key: Some(key.to_string()), ..Answer::new(Decision::Resolve(Verdict::RunAgain), "operator") })
        .await
        .unwrap();
    world.run(model.endpoint()).await;
    assert_eq!(
        (world.audit()[2].key, world.states()[3], world.file("other").unwrap()),
        (key, CallState::Denied, "y\n".into())
    );
}
