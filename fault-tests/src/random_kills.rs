//! Real SIGKILLs at random times, in a job of built-in tools whose effects cannot be repeated unnoticed.

use std::collections::BTreeSet;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::time::{Duration, Instant};

use oncely_engine::testing::Response;
use rustix::process::{Pid, Signal};
use serde_json::json;

use crate::stage::{Ended, JOB, Stage};

const STEPS: usize = 60;

/// Step k and what its real result holds.
fn step(k: usize) -> (Response, String) {
    match k % 4 {
        0 => (
            Response::call("bash", json!({"command": format!("echo {k} >> ledger; echo receipt-{k}.")})),
            format!("receipt-{k}."),
        ),
        1 => (
            Response::call(
                "edit",
                json!({"path": "log", "edits": [{"oldText": "end", "newText": format!("{k} end")}]}),
            ),
            "Made 1".into(),
        ),
        2 => (
            Response::call("write", json!({"path": format!("{k}/file"), "content": format!("<{k}>")})),
            format!("to {k}/file"),
        ),
        _ => (Response::call("read", json!({"path": format!("{}/file", k - 1)})), format!("<{}>", k - 1)),
    }
}

/// Runs one job under kills and returns how many there were. It panics if a promise is broken.
pub fn job(program: &Path, seed: u64) -> usize {
    let stage = Stage::new(program, |request| {
        let results = request.results();
        match results.iter().enumerate().find(|(k, result)| !result.contains(&step(*k).1)) {
            Some((k, wrong)) => Response::error(400, &format!("step {k} gave {wrong}")),
            None if !request.is_well_formed() => Response::error(400, "malformed history"),
            None if results.len() == STEPS => Response::say("done"),
            None => step(results.len()).0,
        }
    });
    std::fs::write(stage.work("log"), "end").unwrap();
    // Kills are spread over a few times the start-up, so that they land in start-up, recovery and work alike.
    let began = Instant::now();
    stage.run(&["sessions"]);
    let (mut rng, mut span, mut kills) = (fastrand::Rng::with_seed(seed), began.elapsed() * 6, 0);
    let mut acknowledged = BTreeSet::new();
    loop {
        let child = stage.command(&[&["--mode", "json"], &JOB[..]].concat()).process_group(0).spawn().unwrap();
        std::thread::sleep(span.mul_f64(rng.f64()));
        rustix::process::kill_process_group(Pid::from_child(&child), Signal::KILL).unwrap();
        let ended = Ended::of(child);
        let events = ended.records();
        let results =
            events.iter().filter(|event| event["type"] == "tool_execution_end").map(|event| event["key"].to_string());
        let before = acknowledged.len();
        acknowledged.extend(results);
        span = if acknowledged.len() == before {
            span.mul_f64(1.1)
        } else {
            span.mul_f64(0.9).max(Duration::from_millis(2))
        };
        match ended.code {
            None => kills += 1,
            Some(0) => break,
            // Five kills in a row at one step look like a step that crashes the process.
            Some(3) if ended.err.contains("five times") => {
                assert_eq!(stage.run(&["resolve", "job", "--run-again", "--no-resume"]).code, Some(0))
            }
            Some(_) => panic!("seed {seed}: {}", ended.err),
        }
    }
    let numbers =
        |first: usize, after: &str| (first..STEPS).step_by(4).map(|k| format!("{k}{after}")).collect::<String>();
    assert_eq!((stage.file("ledger"), stage.file("log")), (numbers(0, "\n"), numbers(1, " ") + "end"), "seed {seed}");
    assert_eq!(Stage::files_in(&stage.work("")).len(), 2 + STEPS / 4, "seed {seed}: a staged file is left");
    let audit = stage.audit();
    assert!(audit.len() == STEPS && audit.iter().all(|call| call["state"] == "done"), "seed {seed}: {audit:?}");
    assert!(
        acknowledged.is_subset(&audit.iter().map(|call| call["key"].to_string()).collect()),
        "seed {seed}: an acknowledged result is lost"
    );
    assert_eq!(stage.run(&["verify", "job"]).code, Some(0), "seed {seed}");
    kills
}
