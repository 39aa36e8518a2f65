//! Times each feature through each interface, at a usual size and at ten times that.

mod commands;
mod interfaces;
mod jobs;

use std::path::Path;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use self::interfaces::INTERFACES;
pub use self::interfaces::embed;
use self::jobs::JOBS;
use crate::crowd::peak_mib;
use crate::stage::{Ended, Stage};

/// Milliseconds, and the process's peak memory in MiB.
type Cost = (f64, f64);

/// What it costs for the process `pid` to get `work` done. Memory is sampled, since the kernel's own figure for a child
/// includes its parent's.
fn cost_of(began: Instant, pid: u32, work: impl FnOnce()) -> Cost {
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let sampler = scope.spawn(|| {
            let mut peak = 0.0;
            while !done.load(Relaxed)
                && let Some(now) = peak_mib(pid)
            {
                peak = now;
                std::thread::sleep(Duration::from_millis(2));
            }
            peak
        });
        let worked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        let millis = began.elapsed().as_secs_f64() * 1000.0;
        done.store(true, Relaxed);
        worked.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        (millis, sampler.join().unwrap())
    })
}

fn start(command: &mut Command) -> (Instant, Child) {
    (Instant::now(), command.spawn().unwrap())
}

/// Runs `command`, which must exit with `code`.
fn cost_of_command(command: &mut Command, code: i32) -> Cost {
    let (began, child) = start(command);
    cost_of(began, child.id(), || {
        let ended = Ended::of(child);
        assert_eq!(ended.code, Some(code), "{command:?}: {}", ended.err);
    })
}

fn row(name: &str, [usual, large]: [Cost; 2]) {
    let growth = large.0 / usual.0;
    println!("| {name} | {:.0} | {:.0} | {growth:.1} | {:.0} | {:.0} |", usual.0, large.0, usual.1, large.1);
}

/// Prints a table of the cases whose names contain `filter`.
pub fn run(program: &Path, filter: &str) {
    println!("| Case, at 10x | ms at 1x | ms at 10x | Growth | MiB at 1x | MiB at 10x |\n|---|---|---|---|---|---|");
    for job in JOBS {
        let protocols = oncely_engine::http::Api::ALL.map(|api| (api.name(), INTERFACES[1])).into_iter().skip(1);
        let interfaces = INTERFACES.map(|interface| ("openai-completions", interface)).into_iter();
        for (api, (interface, drive)) in interfaces.chain(protocols.filter(|_| job.is_about_the_wire)) {
            let name = format!("{}: {}", job.name, if api == "openai-completions" { interface } else { api });
            let measure = |scale| {
                let stage = job.stage(program, api, scale);
                rustix::fs::sync();
                drive(&stage)
            };
            if name.contains(filter) {
                row(&name, [1, 10].map(measure));
            }
        }
    }
    for cases in commands::CASES.iter().filter(|(group, _)| group.contains(filter)).map(|(_, cases)| cases) {
        let [usual, large] = [1, 10].map(|scale| cases(program, scale));
        usual.into_iter().zip(large).for_each(|((_, usual), (name, large))| row(name, [usual, large]));
    }
    if "limits".contains(filter) {
        println!("\n| Past a limit, with 512 MiB of data allowed | ms | MiB |\n|---|---|---|");
        commands::limits(program)
            .iter()
            .for_each(|(name, (millis, memory))| println!("| {name} | {millis:.0} | {memory:.0} |"));
    }
}

/// A stage whose model has a window too large to need a summary.
fn roomy(stage: Stage) -> Stage {
    stage.configure_provider(serde_json::json!({"models": [{"id": "scripted", "contextWindow": 100_000_000}]}));
    stage
}

/// Lines that look like code, and that no two calls give alike.
fn source(bytes: usize) -> String {
    const WORDS: [&str; 10] =
        ["impl", "for", "\"key\"", "while", "->", "state.next", "Err(why)", "\telse", "ñandú", "[]"];
    let mut text = String::with_capacity(bytes + 100);
    while text.len() < bytes {
        (0..7).for_each(|_| text.extend([WORDS[fastrand::usize(..WORDS.len())], " "]));
        text += &format!("# {:x}\n", fastrand::u32(..));
    }
    text
}
