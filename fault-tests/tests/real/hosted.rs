//! The server under kills, and its sleeping sessions.

use oncely_fault_tests::crowd;
use oncely_fault_tests::server::Server;
use serde_json::Value;

use super::*;

#[test]
fn a_busy_server_that_is_killed_goes_on_with_every_session_and_repeats_nothing() {
    crowd::killed(faulty(), 30, 8);
}

#[test]
fn sessions_in_one_store_each_have_every_effect_once() {
    assert!(crowd::in_process(50, 10) > 0.0);
}

#[test]
fn a_session_that_waits_for_a_signal_or_a_time_leaves_memory_and_outlasts_a_kill() {
    let stage = stage_of(vec![Response::call("remind", json!({}))]);
    let server = Server::start(&stage, &[]);
    server.ask("/v1/sessions", &json!({"name": "job", "message": "Go."}));
    until(|| server.is_asleep());
    assert_eq!(server.ask("/v1/sessions/job/signal", &json!({"name": "seconds", "payload": "7"}))["status"], "running");
    until(|| server.is_asleep());
    drop(server);
    let server = Server::start(&stage, &[]);
    assert_eq!(stage.file("requests"), "");
    assert_eq!(server.ask("/v1/sessions/job?wait=60", &Value::Null)["answer"], "receipt");
    assert_eq!(stage.file("requests").lines().count(), 1);
}

#[test]
fn a_server_killed_at_any_point_of_a_call_has_its_effect_once() {
    for point in [
        "AfterPromptCommit",
        "BeforeIntentCommit",
        "AfterIntentCommit",
        "GoSent",
        "BeforeOutcomeCommit",
        "AfterOutcomeCommit",
    ] {
        let stage = stage_of(vec![bash("echo x >> ledger; echo real")]);
        let mut doomed = Server::of(&stage, stage.command(&Server::COMMAND).env("FAULT_AT", point));
        let job = json!({"name": "job", "message": "Go."});
        let _unanswered = doomed.send("/v1/sessions", &job);
        assert_eq!(doomed.child.wait().unwrap().code(), None, "{point}");
        let server = Server::start(&stage, &[]);
        // A prompt commits while its request is in flight, so a quick model can get this far before it is accepted.
        if point == "BeforeIntentCommit" && server.ask("/v1/sessions", &Value::Null)["sessions"] == json!([]) {
            server.ask("/v1/sessions", &job);
        }
        let answer = server.ask("/v1/sessions/job?wait=60", &Value::Null)["answer"].take();
        assert_eq!(
            (answer, stage.file("ledger"), states(&stage)),
            ("real".into(), "x\n".into(), vec!["done".into()]),
            "{point}"
        );
    }
}
