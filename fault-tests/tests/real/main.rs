//! Real faults on the real binary.

mod damage;
mod full_disk;
mod hosted;
mod kills;
mod syncs;
mod tool_authors;

use std::fs;
use std::path::Path;

use oncely_engine::testing::Response;
use oncely_fault_tests::stage::{Ended, JOB, Stage, until};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

fn faulty() -> &'static Path {
    Path::new(env!("CARGO_BIN_EXE_oncely-faulty"))
}

/// A stage whose model makes these calls in turn, and then says what the last one gave.
fn stage_of(calls: Vec<Response>) -> Stage {
    Stage::new(faulty(), move |request| {
        let results = request.results();
        calls.get(results.len()).cloned().unwrap_or_else(|| Response::say(results.last().unwrap().trim()))
    })
}

fn bash(command: &str) -> Response {
    Response::call("bash", json!({"command": command}))
}

fn states(stage: &Stage) -> Vec<String> {
    stage.audit().iter().map(|call| call["state"].as_str().unwrap().into()).collect()
}

#[test]
fn our_parsers_survive_changed_input() {
    for (_, target) in oncely_fault_tests::fuzz::TARGETS {
        target(faulty(), &mut (0..41).map(fastrand::Rng::with_seed));
    }
}
