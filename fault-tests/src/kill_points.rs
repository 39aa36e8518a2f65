//! A real SIGKILL at every named point, for a call of every effect class, and again during recovery.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use oncely_engine::testing::Response;
use serde_json::{Value, json};

use crate::extensions;
use crate::stage::{JOB, Stage, in_parallel};

/// The second kills that a quick run tries. A full one tries every point that recovery passes.
const IN_RECOVERY: [&str; 5] =
    ["RecoveryBegun", "EvidenceGathered", "BeforeIntentCommit", "AfterIntentCommit", "AfterOutcomeCommit"];

/// A crash in the middle of one of these cannot be made good.
const OPAQUE: [&str; 4] = ["email", "fulfil", "library", "mcp__post__send"];
const CHILD_TASK: &str = "printf x >> ledger; echo receipt";

/// A job of one call.
pub struct Case {
    tool: &'static str,
    args: Value,
    /// What the real result holds.
    result: &'static str,
    /// The file that shows the effect, and what it holds after exactly one.
    ledger: (&'static str, &'static str),
}

/// A case for each built-in tool, each effect class and each kind of extension.
pub fn cases() -> Vec<Case> {
    let case = |tool, args, result, ledger| Case { tool, args, result, ledger };
    let edit = json!({"path": "old", "edits": [{"oldText": "end", "newText": "x end"}]});
    vec![
        case("read", json!({"path": "old"}), "end", ("old", "end")),
        case("write", json!({"path": "new/deep/file", "content": "x"}), "Wrote 1 bytes", ("new/deep/file", "x")),
        case("edit", edit, "Made 1 replacement", ("old", "x end")),
        case("bash", json!({"command": "printf x >> ledger; echo receipt"}), "receipt", ("ledger", "x")),
        case("charge", json!({}), "receipt", ("requests", "")),
        case("ship", json!({}), "receipt", ("requests", "")),
        case("email", json!({}), "receipt", ("requests", "")),
        case("fulfil", json!({}), "receipt", ("requests", "")),
        case("agent", json!({"task": CHILD_TASK}), "receipt", ("ledger", "x")),
        case("program", json!({}), "receipt", ("ledger", "x")),
        case("library", json!({}), "receipt", ("requests", "")),
        case("mcp__post__send", json!({}), "receipt", ("requests", "")),
        case("http", json!({"method": "POST"}), "receipt", ("requests", "")),
    ]
}

impl Case {
    /// The tool.
    pub fn tool(&self) -> &str {
        self.tool
    }

    /// A stage whose model asks for the call until it has seen the real result.
    pub fn stage(&self, program: &Path) -> Stage {
        let (tool, args, result) = (self.tool, self.args.clone(), self.result);
        let bank = Arc::new(OnceLock::<PathBuf>::new());
        let ledger = bank.clone();
        let stage = Stage::new(program, move |request| {
            if let Some(key) = request.header("idempotency-key") {
                let mut ledger = fs::File::options().create(true).append(true).open(ledger.wait()).unwrap();
                return writeln!(ledger, "{key}").map(|()| Response::raw("receipt")).unwrap();
            }
            let is_child = request.user_messages()[0] == CHILD_TASK;
            match request.results().last() {
                _ if !request.is_well_formed() => Response::error(400, "malformed history"),
                Some(seen) if seen.contains(result) => Response::say(if is_child { result } else { "done" }),
                Some(seen) if seen.contains("took effect, though") => Response::say("confirmed"),
                _ if is_child => Response::call("bash", json!({"command": CHILD_TASK})),
                _ if tool == "http" => Response::call(
                    tool,
                    json!({"method": "POST", "url": format!("http://{}/pay", request.header("host").unwrap())}),
                ),
                Some(_) | None => Response::call(tool, args.clone()),
            }
        });
        bank.get_or_init(|| stage.work("requests"));
        extensions::install(tool, &stage);
        fs::write(stage.work("old"), "end").unwrap();
        stage
    }

    /// How often the effect has happened. The payment service charges once per key.
    fn effects(&self, stage: &Stage) -> usize {
        let (ledger, (_, once)) = (stage.file(self.ledger.0), self.ledger);
        match self.tool {
            "charge" | "http" => ledger.lines().collect::<BTreeSet<_>>().len(),
            tool if tool == "ship" || OPAQUE.contains(&tool) => ledger.lines().count(),
            "read" => 1,
            _ if ledger == once => 1,
            _ if ledger.is_empty() || ledger == "end" => 0,
            _ => 2,
        }
    }

    /// Kills at each of `points` in turn, finishes the job and judges it. Gives what the last run went through.
    fn trial(&self, program: &Path, points: &[&str]) -> (usize, Vec<String>) {
        let (stage, context) = (self.stage(program), format!("{} killed at {points:?}", self.tool));
        let (inode, mut replaced, mut kills) =
            (|| fs::metadata(stage.work(self.ledger.0)).ok().map(|file| file.ino()), None, 0);
        for point in points {
            let (ended, trace) = stage.run_traced(Some(point));
            kills += usize::from(trace.iter().any(|reached| point.ends_with(reached.as_str())));
            assert!(matches!(ended.code, None | Some(0 | 3)) && self.effects(&stage) <= 1, "{context}: {ended:?}");
            replaced = replaced.or(inode().filter(|_| self.effects(&stage) == 1));
        }
        let (mut ended, trace) = stage.run_traced(None);
        let may_doubt = OPAQUE.contains(&self.tool) || points.contains(&"keeper:BeforeReceipt");
        if ended.code == Some(3) && may_doubt {
            assert!(stage.audit().iter().any(|call| call["state"] == "in_doubt"), "{context}");
            stage.run(&["resolve", "job", if self.effects(&stage) == 0 { "--run-again" } else { "--happened" }]);
            ended = stage.run(&JOB);
        }
        assert!(ended.code == Some(0) && (ended.out == "done\n" || may_doubt), "{context}: {ended:?}");
        assert_eq!(self.effects(&stage), 1, "{context}");
        assert!(replaced.is_none() || replaced == inode(), "{context}: the file was replaced twice");
        assert!(
            may_doubt
                || stage.audit().iter().map(|call| &call["state"]).eq(vec![
                    "done";
                    1 + usize::from(self.tool == "agent")
                ]
                .iter()),
            "{context}: {:?}",
            stage.audit()
        );
        let strays: Vec<_> = Stage::files_in(&stage.work(""))
            .into_iter()
            .filter(|file| !file.ends_with("old") && !file.ends_with(self.ledger.0))
            .collect();
        assert!(strays.is_empty(), "{context}: left {strays:?}");
        (kills, trace)
    }
}

fn points_in(trace: &[String]) -> BTreeSet<String> {
    trace.iter().filter(|line| !line.starts_with("synced ")).cloned().collect()
}

/// Visits every point and returns the number of kills. It panics if a promise is broken or a point never reached.
pub fn visit_all(program: &Path, thorough: bool) -> usize {
    let cases = cases();
    let mut firsts = Vec::new();
    for case in &cases {
        let points = points_in(&case.trial(program, &[]).1);
        let in_keeper = points.iter().filter(|point| point.ends_with("Receipt")).map(|point| format!("keeper:{point}"));
        firsts.extend(points.iter().cloned().chain(in_keeper).map(|point| (case, point)));
    }
    let once = in_parallel(&firsts, |(case, first)| {
        let (kills, recovery) = case.trial(program, &[first]);
        assert_eq!(kills, 1, "{} never reached {first}", case.tool);
        let seconds =
            points_in(&recovery).into_iter().filter(|second| thorough || IN_RECOVERY.contains(&second.as_str()));
        // A quick run leaves out restarts that had nothing to recover.
        let recovered = recovery.iter().any(|point| point == "RecoveryBegun");
        seconds.filter(|_| thorough || recovered).map(|second| (*case, first.clone(), second)).collect::<Vec<_>>()
    });
    let pairs: Vec<_> = once.into_iter().flatten().collect();
    let twice = in_parallel(&pairs, |(case, first, second)| (case.trial(program, &[first, second]).0, second.clone()));

    let struck: BTreeSet<_> = firsts
        .iter()
        .map(|(_, point)| point)
        .chain(twice.iter().filter(|(kills, _)| *kills == 2).map(|(_, point)| point))
        .collect();
    let all = oncely_store::Point::ALL.iter().map(|point| format!("{point:?}"));
    let missed: Vec<_> = all
        .chain(oncely_tools::points::Point::ALL.iter().map(|point| format!("{point:?}")))
        .filter(|point| !struck.contains(point))
        .collect();
    assert!(missed.is_empty(), "never killed at {missed:?}");
    firsts.len() + twice.iter().map(|(kills, _)| kills).sum::<usize>()
}
