//! Budgets and repetition.

use super::*;

fn limited(world: &World, model: &ScriptedModel, limits: Limits) -> Agent {
    let mut endpoint = model.endpoint();
    endpoint.info.prices = vec![(0, ByKind { input: 0.0, output: 100_000.0, cache_read: 0.0, cache_write: 0.0 })];
    world.agent(endpoint).rules(Rules { limits, ..quick_rules() })
}

/// Each of its replies costs a dollar.
fn counter() -> ScriptedModel {
    ScriptedModel::start(|request| match request.results().len() {
        5 => Response::say("done"),
        step => note(&step.to_string()),
    })
}

#[tokio::test]
async fn a_budget_holds_across_restarts_and_a_higher_one_goes_on() {
    let none = Limits::default();
    let cases = [
        (Limits { steps: Some(2), ..none.clone() }, 2, "the limit of 2 steps"),
        (Limits { cost: Some(2.5), ..none.clone() }, 3, "the cost limit of $2.5 ($3.0000 spent)"),
        (Limits { tokens: Some(1), ..none.clone() }, 1, "the limit of 1 tokens"),
        (Limits { time_ms: Some(0), ..none.clone() }, 0, "the time limit of 0ns"),
    ];
    for (limits, steps, reason) in cases {
        let (mut world, model) = (World::new(), counter());
        let agent = limited(&world, &model, limits);
        assert!(failure(&world.ask(&agent, "Go.").await).starts_with(reason));
        world.restart().await;
        assert!(matches!(world.resume(&agent).await.status, Status::Ended(End::Limit(_))));
        assert_eq!((model.requests().len(), world.notes().len()), (steps, steps));
        assert!(world.resume(&limited(&world, &model, none.clone())).await.is_done());
        assert_eq!(world.notes(), ["0", "1", "2", "3", "4"]);
    }
}

#[tokio::test]
async fn a_time_limit_cuts_a_wait_short() {
    let (world, model) =
        (World::new(), ScriptedModel::start(|_| Response::error(429, "Later").header("retry-after", "3600")));
    let agent = limited(&world, &model, Limits { time_ms: Some(200), ..Limits::default() });
    assert!(failure(&world.ask(&agent, "Go.").await).starts_with("the time limit"));
    assert!(model.requests().len() <= 1);
}

#[tokio::test]
async fn a_cost_limit_without_a_price_is_refused() {
    let (world, model) = (World::new(), counter());
    let agent = world
        .agent(model.endpoint())
        .rules(Rules { limits: Limits { cost: Some(1.0), ..Limits::default() }, ..quick_rules() });
    assert!(matches!(world.session.configure(&agent).await, Err(Error::Refused(Refusal::NoPrice(_)))));
}

#[tokio::test]
async fn repeating_is_warned_about_and_then_stopped() {
    type Script = fn(usize) -> Response;
    let scripts: [(Script, usize); 3] = [
        (|_| note("same"), 11),
        (|_| Response::call("no_such_tool", json!({})), 11),
        (|step| note(["ping", "pong"][step % 2]), 12),
    ];
    for (script, requests) in scripts {
        let (world, model) = (World::new(), ScriptedModel::start(move |request| script(request.results().len())));
        assert!(failure(&world.run(model.endpoint()).await).contains("10 repeats"));
        let warned = model.requests().iter().map(|request| request.user_messages().len() == 2).collect::<Vec<_>>();
        assert_eq!(warned, [vec![false; requests - 5], vec![true; 5]].concat());
    }
}

#[tokio::test]
async fn polling_is_not_repetition() {
    struct SlowClock(std::sync::atomic::AtomicU64);
    impl Host for SlowClock {
        fn now(&self) -> Millis {
            self.0.fetch_add(1000, std::sync::atomic::Ordering::Relaxed)
        }
    }
    let model =
        ScriptedModel::start(
            |request| if request.results().len() < 30 { note("pending") } else { Response::say("done") },
        );
    let mut world = World::new();
    world.session = Session::on_host(&world.store, Header::default(), Arc::new(SlowClock(0.into()))).unwrap();
    assert!(world.run(model.endpoint()).await.is_done());
}
