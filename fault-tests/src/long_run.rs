//! A very long run with compactions, provider faults and kills, to show that nothing grows with its length.

use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use oncely_engine::testing::{Received, Response};
use rustix::process::{Pid, Signal};
use serde_json::json;

use crate::stage::{Ended, JOB, Stage};

const RESULT_BYTES: usize = 2000;

/// What [`run`] measured. The early figures are for the thousand steps up to step 1,000 (or a tenth of the run),
/// the late ones for the last thousand.
#[derive(Default)]
pub struct Figures {
    /// Steps, each with an effect that happened once.
    pub steps: usize,
    /// Requests for a summary.
    pub summaries: usize,
    /// 429s, 500s and stalls.
    pub faults: usize,
    /// SIGKILLs.
    pub kills: usize,
    /// The median time from a reply to the next request, early and late.
    pub step: [Duration; 2],
    /// The engine's largest resident size in KiB, early and late.
    pub memory: [u64; 2],
    /// The longest time from starting the process to its first request.
    pub slowest_resume: Duration,
    /// Bytes that the file system has allocated for the store.
    pub allocated: u64,
    /// Where the store and its session are, for as long as this lives.
    pub stage: Option<Stage>,
}

impl fmt::Display for Figures {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { steps, summaries, faults, kills, step, memory, slowest_resume, allocated, .. } = self;
        writeln!(out, "{steps} steps, each once; {summaries} summaries, {faults} provider faults, {kills} kills")?;
        writeln!(out, "step time: {:.2?} early, {:.2?} late", step[0], step[1])?;
        writeln!(out, "memory: {} KiB early, {} KiB late", memory[0], memory[1])?;
        writeln!(out, "slowest resume: {slowest_resume:.0?}")?;
        write!(
            out,
            "store: {allocated} bytes allocated, {:.2}x the results alone",
            *allocated as f64 / (steps * RESULT_BYTES) as f64
        )
    }
}

#[derive(Default)]
struct Observer {
    figures: Figures,
    rng: Option<fastrand::Rng>,
    engine: Option<Pid>,
    started: Option<Instant>,
    replied: Option<Instant>,
    times: [Vec<Duration>; 2],
}

/// The step after the newest receipt in the request. The newest result is always at the very end.
fn next_step(request: &Received) -> usize {
    let after = memchr::memmem::rfind(&request.body, b"receipt:").map(|at| &request.body[at + 8..at + 16]);
    after.map_or(0, |digits| str::from_utf8(digits).unwrap().parse::<usize>().unwrap() + 1)
}

impl Observer {
    fn answer(&mut self, request: &Received, steps: usize, kills: usize) -> Response {
        let (replied, rng) = (self.replied.take().map(|replied| replied.elapsed()), self.rng.as_mut().expect("seeded"));
        if let Some(started) = self.started.take() {
            self.figures.slowest_resume = self.figures.slowest_resume.max(started.elapsed());
        }
        if let fault @ 0..3 = rng.u32(..1000) {
            self.figures.faults += 1;
            return [
                Response::error(429, "Slow down"),
                Response::error(500, "Oops"),
                Response::say("…").stall_after(1),
            ][fault as usize]
                .clone();
        }
        if request.wants_summary() {
            self.figures.summaries += 1;
            return Response::say("## Goal\nKeep counting.");
        }
        let (step, window) = (next_step(request), 1000.min(steps / 10));
        if let Some((period, engine)) =
            [0..window, steps - window..steps].iter().position(|period| period.contains(&step)).zip(self.engine)
        {
            self.times[period].extend(replied);
            let status = std::fs::read_to_string(format!("/proc/{engine}/status")).unwrap_or_default();
            let resident =
                status.split_once("VmRSS:").and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok());
            self.figures.memory[period] = self.figures.memory[period].max(resident.unwrap_or(0));
        }
        if step > window
            && step < steps - window
            && (step - window) * (kills + 1) / (steps - 2 * window) > self.figures.kills
        {
            let (engine, delay) = (self.engine.take(), Duration::from_micros(rng.u64(..3000)));
            self.figures.kills += usize::from(engine.is_some());
            std::thread::spawn(move || {
                std::thread::sleep(delay);
                engine.map(|engine| rustix::process::kill_process(engine, Signal::KILL))
            });
        }
        self.replied = Some(Instant::now());
        let command = format!("echo {step} >> ledger; printf 'receipt:%08d%{}s' {step} .", RESULT_BYTES - 16);
        if step == steps { Response::say("done") } else { Response::call("bash", json!({"command": command})) }
    }
}

/// Runs `steps` commands in one run with a 128,000-token window. It panics if a promise is broken.
pub fn run(program: &Path, steps: usize, kills: usize) -> Figures {
    let observer = Arc::new(Mutex::new(Observer { rng: Some(fastrand::Rng::with_seed(1)), ..Observer::default() }));
    let model = observer.clone();
    let stage = Stage::new(program, move |request| model.lock().unwrap().answer(request, steps, kills));
    stage.configure("openai-completions", json!({"retry": {"baseDelayMs": 1}, "httpIdleTimeoutMs": 200}));
    loop {
        let (mut observer, started) = (observer.lock().unwrap(), Instant::now());
        let child = stage.start(&JOB);
        (observer.engine, observer.started, observer.replied) = (Some(Pid::from_child(&child)), Some(started), None);
        drop(observer);
        match Ended::of(child) {
            Ended { code: None, .. } => {}
            ended => break assert_eq!((ended.code, &*ended.out), (Some(0), "done\n"), "{}", ended.err),
        }
    }
    assert!(stage.file("ledger").lines().eq((0..steps).map(|step| step.to_string())), "a step is missing or repeated");
    let Observer { figures, times, .. } = std::mem::take(&mut *observer.lock().unwrap());
    let median = |mut times: Vec<Duration>| {
        times.sort();
        times[times.len() / 2]
    };
    Figures {
        steps,
        step: times.map(median),
        allocated: stage.store().metadata().unwrap().blocks() * 512,
        stage: Some(stage),
        ..figures
    }
}
