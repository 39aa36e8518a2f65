//! Summaries.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::*;

const WINDOW: u64 = 8000;
const TASK: &str = "Note each step.  Keep  THIS spacing, and never touch prod.";

fn small(model: &ScriptedModel) -> Endpoint {
    let mut endpoint = model.endpoint();
    (endpoint.info.context_window, endpoint.info.max_tokens) = (WINDOW, 2000);
    endpoint
}

/// Takes `steps` steps, refuses what does not fit its window, and has `summarise` answer the nth request for a summary.
fn worker(steps: usize, summarise: impl Fn(usize) -> Response + Send + Sync + 'static) -> ScriptedModel {
    let (step, summaries) = (AtomicUsize::new(0), AtomicUsize::new(0));
    ScriptedModel::start(move |request| {
        if request.body.len() as u64 / 4 + request.json()["max_completion_tokens"].as_u64().unwrap() > WINDOW {
            Response::error(400, "This model's maximum context length is 8000 tokens")
        } else if request.wants_summary() {
            summarise(summaries.fetch_add(1, Relaxed))
        } else {
            Some(step.fetch_add(1, Relaxed))
                .filter(|step| *step < steps)
                .map_or(Response::say("done"), |step| note(&format!("step {step} {}", "x".repeat(400))))
        }
    })
}

fn summaries(model: &ScriptedModel) -> Vec<Arc<Received>> {
    model.requests().into_iter().filter(|request| request.wants_summary()).collect()
}

#[tokio::test]
async fn a_long_tool_loop_is_compacted_on_the_way_and_keeps_the_request_and_the_effects() {
    let (mut world, model) = (World::new(), worker(200, |number| Response::say(format!("summary {number}"))));
    assert!(world.ask(&world.agent(small(&model)), TASK).await.is_done());
    assert_eq!(world.notes().len(), 200);
    assert!(!world.records().iter().any(|record| matches!(record, Record::RequestFailed { .. })));
    let asked = summaries(&model);
    assert!((8..20).contains(&asked.len()), "{}", asked.len());
    assert!(asked[2].user_messages()[0].contains("[earlier summary]\nsummary 1"));

    let opening = last(&model).user_messages().remove(0);
    assert!(
        opening.contains(&format!("summary {}", asked.len() - 1))
            && opening.contains(&format!("<user>\n{TASK}\n</user>"))
    );
    assert!(opening.contains("calls with side effects:\n- done: note {\"text\":\"step 1"), "{opening}");
    let before = world.session.read(State::clone).await.unwrap();
    world.restart().await;
    assert!(world.session.read(State::clone).await.unwrap() == before && world.audit().len() == 200);
}

#[tokio::test]
async fn an_unusable_summary_is_not_committed_and_is_asked_for_again_with_less() {
    let bad = [Response::say(""), Response::say("").after_thinking("only thought"), Response::say("half").cut_off()];
    let (world, model) =
        (World::new(), worker(30, move |number| bad.get(number).cloned().unwrap_or(Response::say("good"))));
    assert!(world.run(small(&model)).await.is_done());
    let sizes: Vec<_> = summaries(&model).iter().map(|request| request.body.len()).collect();
    assert!(sizes.len() == 4 && sizes[3] < sizes[0] / 2, "{sizes:?}");
    assert!(last(&model).user_messages()[0].contains("<summary>\ngood\n"));

    let (world, model) = (World::new(), worker(30, |_| Response::say("")));
    assert!(failure(&world.run(small(&model)).await).contains("summary was empty"));
}

#[tokio::test]
async fn what_is_larger_than_the_window_loses_its_middle() {
    let huge = format!("START {} END", "x".repeat(200_000));
    let model = ScriptedModel::start(move |request| match request.wants_summary() {
        _ if request.body.len() as u64 / 4 > WINDOW => Response::error(413, "Too large"),
        true => Response::say("summary"),
        false if request.user_messages()[0].contains("summary") => Response::say("done"),
        false => bash(&format!("cat huge # {}", request.results().len())),
    });
    let world = World::new();
    world.put("huge", &huge[150_000..].replacen('x', "START ", 1));
    assert!(world.run(small(&model)).await.is_done());
    let (result, transcript) =
        (model.requests()[1].results().remove(0), summaries(&model)[0].user_messages().remove(0));
    for text in [&result, &transcript] {
        assert!(text.contains("START") && text.contains("bytes left out") && text.contains("END"));
    }
    assert!(world.audit()[0].outcome.as_ref().unwrap().output.as_text().len() > 50_000);
}

#[tokio::test]
async fn overflow_in_any_wording_compacts_once_but_throttling_does_not() {
    let stop = Response::events([chunk(json!({}), Some("model_context_window_exceeded"))]);
    let typed =
        Response::raw(json!({"error": {"type": "exceed_context_size_error", "message": "No"}}).to_string()).status(400);
    let cases = [
        (Response::error(400, "prompt is too long: 213462 tokens > 200000 maximum"), 1),
        (Response::error(413, "Too big"), 1),
        (typed, 1),
        (stop, 1),
        (Response::error(429, "Too many tokens, please wait before trying again"), 0),
    ];
    for (error, expected) in cases {
        let script = [note("a"), note("b"), error].into_iter().chain(std::iter::repeat_n(Response::say("text"), 2));
        let (world, model) = (World::new(), ScriptedModel::in_order(script));
        assert!(world.ask(&world.agent(model.endpoint()), "x".repeat(5000)).await.is_done());
        assert_eq!(summaries(&model).len(), expected);
    }
}

#[tokio::test]
async fn compaction_that_cannot_help_stops_with_a_reason() {
    let overflow = || Response::error(400, "maximum context length exceeded");
    let (world, model) = (World::new(), ScriptedModel::start(move |_| overflow()));
    assert!(failure(&world.run(model.endpoint()).await).contains("a summary would not shorten it"));
    assert_eq!(model.requests().len(), 1);

    let (world, model) =
        (World::new(), ScriptedModel::in_order([note("a"), overflow(), Response::say("summary"), overflow()]));
    assert!(
        failure(&world.ask(&world.agent(model.endpoint()), "x".repeat(5000)).await)
            .contains("does not fit the model's window")
    );
    assert_eq!(model.requests().len(), 4);
}

#[tokio::test]
async fn a_message_sent_during_compaction_arrives_once_in_the_next_request() {
    let (release, released) = std::sync::mpsc::channel();
    let released = Mutex::new(released);
    let model = worker(30, move |_| released.lock().unwrap().recv().map(|()| Response::say("summary")).unwrap());
    let world = World::new();
    world.session.configure(&world.agent(small(&model))).await.unwrap();
    world.session.submit(TASK).await.unwrap();
    until(|| summaries(&model).len() == 1).await;
    world.session.submit(Submission::from("Also this.").delivery(Delivery::Steer)).await.unwrap();
    let next = model.requests().len();
    release.send(()).unwrap();
    assert!(world.session.rest().await.unwrap().is_done());
    assert_eq!(model.requests()[next].user_messages().last().unwrap(), "Also this.");
    assert_eq!(body(&last(&model)).matches("Also this.").count(), 1);
}

#[tokio::test]
async fn a_checkpoint_gives_the_state_that_the_records_do() {
    let step = AtomicUsize::new(0);
    let model = ScriptedModel::start(move |request| match step.fetch_add(1, Relaxed) {
        _ if request.wants_summary() => Response::say("summary"),
        step @ ..70 => Response::call("read", json!({"path": "big", "offset": step + 1})),
        _ => Response::say("done"),
    });
    let world = World::new();
    world.put("big", &"a line that is long enough to matter\n".repeat(3000));
    let model = model.forgetful();
    assert!(world.run(model.endpoint()).await.is_done());
    let id = world.session.id();
    assert!(world.store.checkpoint(id.as_u128()).unwrap().is_some());
    assert!(State::load(&world.store, id).unwrap() == State::fold(Entries::all(&world.store, id).unwrap()).unwrap());
}
