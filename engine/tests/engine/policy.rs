//! Allow, ask and deny.

use super::*;

fn rules(allow: &[&str], ask: &[&str], deny: &[&str]) -> Rules {
    let parse = |rules: &[&str]| rules.iter().map(|rule| rule.parse().unwrap()).collect();
    Rules {
        policy: Policy { allow: parse(allow), ask: parse(ask), deny: parse(deny), read_only: false },
        ..quick_rules()
    }
}

async fn state_of(world: &World, rules: Rules, call: Response) -> CallState {
    let model = ScriptedModel::in_order([call, Response::say("done")]);
    world.ask(&world.agent(model.endpoint()).rules(rules), "Go.").await;
    world.states().pop().unwrap()
}

#[tokio::test]
async fn an_allowed_command_cannot_carry_another_along() {
    let world = World::new();
    let smuggled = [
        "echo a; touch x",
        "echo a && touch x",
        "echo $(touch x)",
        "echo `touch x`",
        "echo a\ntouch x",
        "echo a > x",
        "echo \\'; touch x; echo \\'",
        "echo a # '\ntouch x # '",
        "echo a | touch x",
        "echo <(touch x)",
    ];
    for command in smuggled {
        assert_eq!(
            state_of(&world, rules(&["bash(echo *)"], &[], &["bash"]), bash(command)).await,
            CallState::Denied,
            "{command}"
        );
    }
    for command in ["echo a", "echo 'a; b' && echo c 2>&1"] {
        assert_eq!(
            state_of(&world, rules(&["bash(echo *)"], &[], &["bash"]), bash(command)).await,
            CallState::Done,
            "{command}"
        );
    }
    assert_eq!(world.file("x"), None);
}

#[tokio::test]
async fn a_denied_command_is_found_inside_a_longer_one() {
    let world = World::new();
    for command in [
        "touch x",
        "cd . && touch  x",
        "A=1 /usr/bin/touch x",
        "sh -c 'touch x'",
        "if true; then touch x; fi",
        "env 'touch' x",
    ] {
        assert_eq!(
            state_of(&world, rules(&[], &[], &["bash(touch *)"]), bash(command)).await,
            CallState::Denied,
            "{command}"
        );
    }
    assert_eq!(state_of(&world, rules(&[], &[], &["bash(touch *)"]), bash("echo touch x")).await, CallState::Done);
    assert_eq!(world.file("x"), None);
}

#[tokio::test]
async fn a_path_rule_sees_where_the_path_leads() {
    let world = World::new();
    std::fs::create_dir(world.folder.path().join("src")).unwrap();
    std::os::unix::fs::symlink("../secret", world.folder.path().join("src/link")).unwrap();
    let write = |path: &str| Response::call("write", json!({"path": path, "content": "x"}));
    for (path, expected) in [
        ("src/a", CallState::Done),
        ("src/../secret", CallState::Denied),
        ("src/link", CallState::Denied),
        ("src/new/../../secret", CallState::Denied),
    ] {
        assert_eq!(state_of(&world, rules(&["write(src/*)"], &[], &["write"]), write(path)).await, expected, "{path}");
    }
    assert_eq!(world.file("secret"), None);
}

#[tokio::test]
async fn read_only_beats_every_rule() {
    let (world, mut read_only) = (World::new(), rules(&["*"], &[], &[]));
    read_only.policy.read_only = true;
    assert_eq!(state_of(&world, read_only.clone(), bash("true")).await, CallState::Denied);
    assert_eq!(state_of(&world, read_only, Response::call("read", json!({"path": "none"}))).await, CallState::Failed);
}

#[tokio::test]
async fn an_approval_is_for_one_call_and_survives_a_restart() {
    let (mut world, model) = (World::new(), ScriptedModel::in_order([note("pay"), note("pay"), Response::say("done")]));
    let agent = world.agent(model.endpoint()).rules(rules(&[], &["note(text=pay)"], &[]));
    assert!(matches!(world.ask(&agent, "Go.").await.status, Status::Held(_)));
    assert_eq!((world.states(), world.notes().len()), (vec![CallState::AwaitingApproval], 0));
    world.restart().await;
    world.session.answer(Answer::new(Decision::Approve, "approver")).await.unwrap();
    world.restart().await;
    assert!(matches!(world.resume(&agent).await.status, Status::Held(_)));
    let refusal = Answer { note: Some("Once is enough.".into()), ..Answer::new(Decision::Deny, "approver") };
    world.session.answer(refusal).await.unwrap();
    assert!(world.session.rest().await.unwrap().is_done());
    assert_eq!((world.states(), world.notes().len()), (vec![CallState::Done, CallState::Denied], 1));
    assert!(last(&model).results()[1].ends_with("Once is enough."));
    assert_eq!(world.audit()[0].approved_by.as_deref(), Some("approver"));
}

#[tokio::test]
async fn a_pattern_that_denies_for_all_tools_beats_one_that_allows_for_one() {
    let rules = rules(&["bash(echo *)"], &[], &["*(*.env)"]);
    assert_eq!(state_of(&World::new(), rules, bash("echo src/.env")).await, CallState::Denied);
}
