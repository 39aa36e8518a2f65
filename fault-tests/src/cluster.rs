//! Workers on a real Temporal server and real storage, which the environment names. One is killed and one is frozen.

use std::collections::HashMap;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use oncely_engine::testing::Response;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::crowd::{ledger_of, note_in};
use crate::stage::{Ended, Stage, in_parallel, until};

const STEPS: usize = 12;

struct Worker(Child);

impl Worker {
    fn start(stage: &Stage, name: &str, flags: &[&str]) -> Self {
        stage.configure_provider(json!({"headers": {"x-worker": "$WORKER"}}));
        Self(command(stage, &[&["worker"], flags].concat()).env("WORKER", name).stderr(Stdio::null()).spawn().unwrap())
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}

fn command(stage: &Stage, args: &[&str]) -> Command {
    let is_wanted = |name: &str| name == "ONCELY_JOURNAL" || name.starts_with("AWS_") || name.starts_with("TEMPORAL_");
    let mut command = stage.command(args);
    command.envs(std::env::vars().filter(|(name, _)| is_wanted(name)));
    command.env("ONCELY_SPOOL", stage.home().join("spool")).env("ONCELY_TASK_QUEUE", stage.home());
    command
}

fn run(stage: &Stage, args: &[&str]) -> Ended {
    Ended::of(command(stage, args).spawn().unwrap())
}

#[track_caller]
fn expect(code: i32, stage: &Stage, args: &[&str]) -> Ended {
    let ended = run(stage, args);
    assert_eq!(ended.code, Some(code), "{args:?}: {ended:?}");
    ended
}

fn bash(command: String) -> Response {
    Response::call("bash", json!({"command": command}))
}

/// Approves, steers and aborts through the command line, and gives the milliseconds that a step takes.
pub fn orders(program: &Path) -> f64 {
    const TIMED_STEPS: usize = 200;
    let times = Arc::new(Mutex::new(Vec::new()));
    let noted = times.clone();
    let stage =
        Stage::new(program, move |request| match (&*request.user_messages().pop().unwrap(), request.results().len()) {
            ("Pay.", 0) => bash("echo paid >> ledger".into()),
            ("Wait.", _) => bash("touch began; until [ -e finish ]; do sleep 0.05; done".into()),
            ("Count.", done) if done < TIMED_STEPS => {
                noted.lock().unwrap().push(Instant::now());
                bash(format!("echo {done}"))
            }
            (said, _) => Response::say(format!("heard {said}")),
        });
    let _worker = Worker::start(&stage, "only", &[]);
    let pay = ["--session-id", "cluster:pay", "--ask", "bash(echo*)", "-p", "Pay."];
    assert!(expect(3, &stage, &pay).err.contains("oncely approve cluster:pay") && stage.file("ledger").is_empty());
    expect(2, &stage, &["approve", "cluster:pay", "ffffffff"]);
    expect(0, &stage, &["approve", "cluster:pay"]);
    for _ in 0..2 {
        assert_eq!((expect(0, &stage, &pay).out, stage.file("ledger")), ("heard Pay.\n".into(), "paid\n".into()));
    }
    expect(0, &stage, &["verify", "cluster:pay"]);
    expect(2, &stage, &["rm", "cluster:pay"]);
    for args in [
        &["export", "cluster:pay", "-o", "bundle"][..],
        &["import", "bundle"],
        &["import", "bundle"],
        &["undo", "pay", "--all"],
    ] {
        expect(0, &stage, args);
    }
    expect(2, &stage, &["--session-id", "cluster:pay", "--model", "none", "-p", "Other."]);
    if let Ok(segments) = std::fs::read_dir(Path::new(&std::env::var_os("ONCELY_JOURNAL").unwrap()).join("pay/journal"))
    {
        let last = segments.map(|segment| segment.unwrap().path()).max().unwrap();
        std::fs::rename(&last, stage.work("lost")).unwrap();
        [&pay[..], &["audit", "cluster:pay"]].iter().for_each(|args| drop(expect(6, &stage, args)));
        std::fs::rename(stage.work("lost"), last).unwrap();
    }
    for name in ["cluster:aborted", "cluster:steered"] {
        expect(0, &stage, &["--session-id", name, "--detach", "-p", "Wait."]);
        until(|| std::fs::remove_file(stage.work("began")).is_ok());
    }
    expect(0, &stage, &["abort", "cluster:aborted"]);
    expect(130, &stage, &["resume", "cluster:aborted"]);
    expect(0, &stage, &["steer", "cluster:steered", "Stop."]);
    std::fs::write(stage.work("finish"), "").unwrap();
    assert_eq!(expect(0, &stage, &["resume", "cluster:steered"]).out, "heard Stop.\n");
    expect(0, &stage, &["--session-id", "cluster:timed", "-p", "Count."]);
    assert_eq!(expect(0, &stage, &["sessions", "--cluster", "--json"]).records().len(), 4);
    let times = times.lock().unwrap();
    (times[TIMED_STEPS - 1] - times[0]).as_secs_f64() * 1000.0 / (TIMED_STEPS - 1) as f64
}

/// Gives how many sessions finished and how many hold. It panics if an effect is repeated or an audit is untrue.
pub fn failover(program: &Path, sessions: usize) -> (usize, usize) {
    // The workers that have asked the model for each session, in order.
    let askers = Arc::new(Mutex::new(HashMap::<String, Vec<String>>::new()));
    let seen = askers.clone();
    let stage = Stage::new(program, move |request| {
        let (ledger, done) = (ledger_of(request), request.results().len());
        seen.lock().unwrap().entry(ledger.clone()).or_default().push(request.header("x-worker").unwrap().into());
        match done {
            STEPS => Response::say("done"),
            _ if done % 2 == 0 => bash(format!("sleep 0.05; echo -n '{done} ' >> {ledger}.commands")),
            _ => note_in(&ledger, done),
        }
    });
    let names = Vec::from_iter((0..sessions).map(|number| format!("s{number}")));
    in_parallel(&names, |name| {
        std::fs::write(stage.work(name), "end").unwrap();
        expect(0, &stage, &["--session-id", &format!("cluster:{name}"), "--detach", "-p", name]);
    });
    let share = sessions.div_ceil(3).to_string();
    let [killed, frozen] = ["killed", "frozen"].map(|name| Worker::start(&stage, name, &["--max-sessions", &share]));
    let requests_of = |worker: &str| askers.lock().unwrap().values().flatten().filter(|asker| *asker == worker).count();
    until(|| requests_of("killed") > 0 && requests_of("frozen") > 0);
    let _survivor = Worker::start(&stage, "survivor", &[]);
    let mut victims = vec![("killed", &killed, Signal::KILL), ("frozen", &frozen, Signal::STOP)];
    until(|| {
        let due = victims.extract_if(.., |(name, ..)| requests_of(name) >= sessions);
        due.for_each(|(_, worker, signal)| worker.signal(signal));
        victims.is_empty()
    });
    let taken_from = |worker: &str| {
        askers
            .lock()
            .unwrap()
            .values()
            .any(|askers| askers.windows(2).any(|pair| pair[0] == worker && pair[1] == "survivor"))
    };
    until(|| taken_from("killed") && taken_from("frozen"));
    frozen.signal(Signal::CONT);
    let codes = in_parallel(&names, |name| run(&stage, &["resume", &format!("cluster:{name}")]));
    frozen.signal(Signal::TERM);
    assert_eq!({ frozen }.0.wait().unwrap().code(), Some(143));
    in_parallel(&names, |name| {
        let audit = expect(0, &stage, &["audit", &format!("cluster:{name}"), "--json"]).records();
        let numbers = stage.file(&format!("{name}.commands")) + &stage.file(name);
        let mut effects: Vec<usize> = numbers.split(' ').filter_map(|number| number.parse().ok()).collect();
        effects.sort();
        let done = audit.iter().take_while(|call| call["state"] == "done").count();
        let is_true = match &audit[done..] {
            [] => effects.len() == STEPS,
            [last] => last["state"] == "in_doubt" && (done..=done + 1).contains(&effects.len()),
            _ => false,
        };
        assert!(is_true && effects.iter().copied().eq(0..effects.len()), "{name}: {effects:?} {audit:?}");
    });
    let count = |code| codes.iter().filter(|ended| ended.code == Some(code)).count();
    assert_eq!(count(0) + count(3), sessions, "{codes:?}");
    (count(0), count(3))
}
