//! A seeded simulation: the real core, driver and store, on a faulty disk, with a simulated model and tools.

mod disk;
mod model;
mod operator;
mod tools;
mod world;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use oncely_engine::Store;
use oncely_engine::store::{Digest, Disk};
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

use self::disk::{FaultyFile, Trouble};
use self::operator::Operator;
use self::world::{KEY_LIFETIME, Shared, World};

/// A life with no fault in it must finish within this many ticks.
const MAX_TICKS: u32 = 200_000;

/// What one simulation does. The same scenario always runs the same way.
#[derive(Debug, Clone)]
pub struct Scenario {
    seed: u64,
    sessions: usize,
    steps: usize,
    faults: Vec<Fault>,
}

#[derive(Debug, Clone, Copy)]
struct Fault {
    kind: Kind,
    /// Ticks into the process's life.
    after: u32,
    /// If set, it strikes inside a commit, at this operation on the disk.
    in_commit: Option<u32>,
    downtime: Downtime,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Kind {
    KillEngine,
    KillEngineAndKeeper,
    PowerCut,
    DiskFull,
    WriteError,
    SyncError,
    Terminate,
    /// The user cancels, and the engine is killed while it winds down.
    CancelThenKill,
}

#[derive(Debug, Clone, Copy)]
enum Downtime {
    Brief,
    LongerThanAKeyLives,
    ClockJumpsAhead,
    /// Long as well, so that the wall clock hides how long.
    ClockJumpsBack,
}

/// Scenarios that shrink towards fewer sessions, steps and faults.
pub fn scenarios() -> impl Strategy<Value = Scenario> {
    use {Downtime::*, Kind::*};
    let kinds = [
        KillEngine,
        KillEngine,
        KillEngineAndKeeper,
        PowerCut,
        PowerCut,
        PowerCut,
        DiskFull,
        WriteError,
        SyncError,
        Terminate,
        CancelThenKill,
    ];
    let downtimes = [Brief, Brief, Brief, Brief, LongerThanAKeyLives, ClockJumpsAhead, ClockJumpsBack];
    let parts = (
        prop::sample::select(kinds.to_vec()),
        0..30u32,
        prop::option::of(0..24u32),
        prop::sample::select(downtimes.to_vec()),
    );
    let fault = parts.prop_map(|(kind, after, in_commit, downtime)| Fault { kind, after, in_commit, downtime });
    let faults = (prop::collection::vec(fault, 0..40), prop::bool::weighted(0.2));
    (any::<u64>().no_shrink(), 1..4usize, 1..14usize, faults).prop_map(
        |(seed, sessions, steps, (mut faults, engine_only))| {
            faults.iter_mut().filter(|_| engine_only).for_each(|fault| fault.kind = KillEngine);
            Scenario { seed, sessions, steps, faults }
        },
    )
}

/// What some simulations went through.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Tally {
    /// Processes that ended with work unfinished.
    pub crashes: u64,
    /// Those among them that were power cuts.
    pub power_cuts: u64,
    /// Effects that happened, each once.
    pub effects: u64,
    /// Holds that the simulated operator answered.
    pub holds: u64,
    /// Summaries that the model was asked for.
    pub summaries: u64,
    /// The last session's final hash, to compare two runs by.
    pub head: Option<Digest>,
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, more: Self) {
        self.crashes += more.crashes;
        self.power_cuts += more.power_cuts;
        self.effects += more.effects;
        self.holds += more.holds;
        self.summaries += more.summaries;
        self.head = more.head;
    }
}

/// Runs `cases` scenarios drawn from `seed`. An error describes the smallest scenario that still fails.
pub fn explore(seed: u64, cases: u32) -> Result<Tally, String> {
    let config = ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let total = Mutex::new(Tally::default());
    let result = TestRunner::new(config).run(&scenarios(), |scenario| {
        let tally = run(&scenario).map_err(TestCaseError::fail)?;
        *total.lock().unwrap() += tally;
        Ok(())
    });
    result.map(|()| total.into_inner().unwrap()).map_err(|failure| format!("seed {seed}: {failure}"))
}

/// Runs a scenario to its end. An error names the promise that was broken.
pub fn run(scenario: &Scenario) -> Result<Tally, String> {
    let world: Shared = Arc::new(Mutex::new(World::new(scenario)));
    let mut files = [FaultyFile::new(), FaultyFile::new()];
    for fault in scenario.faults.iter().copied().map(Some).chain([None]) {
        let finished = live(&world, &files, fault)?;
        let mut world = world.lock().unwrap();
        world.verdict()?;
        let Some(fault) = fault.filter(|_| !finished) else { break };
        world.tally.crashes += 1;
        for file in &files {
            file.restart(fault.kind == Kind::PowerCut, &mut world.rng);
        }
        // A store's file gets its name only after its first commit, so one that never had a commit is not there.
        if !world.store_exists {
            files = [FaultyFile::new(), FaultyFile::new()];
        }
        world.restart(fault.kind, fault.downtime);
    }
    let mut world = world.lock().unwrap();
    world.final_verdict()
}

/// One process's life. Says whether every session finished.
fn live(world: &Shared, files: &[FaultyFile; 2], fault: Option<Fault>) -> Result<bool, String> {
    let disk = Disk { data: Arc::new(files[0].clone()), witness: Arc::new(files[1].clone()) };
    let (store, mut writer) = Store::on_disk(disk).map_err(|error| format!("the store does not open: {error}"))?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let finished = runtime.block_on(async {
        let sessions = world.lock().unwrap().sessions.len();
        let operators =
            (0..sessions).map(|index| Operator::start(world, &store, index)).collect::<Result<Vec<_>, _>>()?;
        for tick in 0..MAX_TICKS {
            if let Some(fault) = fault.filter(|fault| tick >= fault.after) {
                if tick == fault.after {
                    strike(fault, &files[0], &operators);
                }
                let lingers = match (fault.kind, fault.in_commit) {
                    (Kind::Terminate | Kind::DiskFull | Kind::WriteError | Kind::SyncError, _) => 60,
                    (Kind::CancelThenKill, ticks) => ticks.unwrap_or(60),
                    (_, Some(_)) if !files[0].is_dead() => 60,
                    (_, Some(_) | None) => 0,
                };
                if tick >= fault.after + lingers {
                    return Ok(false);
                }
            }
            if operators.iter().all(Operator::is_done) && world.lock().unwrap().is_finished() {
                return Ok(true);
            }
            let commit = world.lock().unwrap().tick();
            if commit && writer.commit_queued() && !files[0].is_troubled() {
                world.lock().unwrap().store_exists = true;
            }
            // A killed process is gone before it learns that its commit failed.
            if !files[0].is_dead() {
                tokio::time::advance(Duration::from_millis(world::TICK)).await;
            }
            world.lock().unwrap().verdict()?;
        }
        Err("the run does not finish".to_owned())
    });
    files.iter().for_each(FaultyFile::die);
    finished
}

fn strike(fault: Fault, file: &FaultyFile, operators: &[Operator]) {
    let at = fault.in_commit.unwrap_or(0);
    match fault.kind {
        Kind::KillEngine | Kind::KillEngineAndKeeper | Kind::PowerCut => file.arm(at, Trouble::Death),
        Kind::DiskFull => file.arm(at, Trouble::Full),
        Kind::WriteError => file.arm(at, Trouble::WriteError),
        Kind::SyncError => file.arm(at, Trouble::SyncError),
        Kind::Terminate => operators.iter().for_each(Operator::suspend),
        Kind::CancelThenKill => operators[0].cancel(),
    }
}

impl Downtime {
    /// The time that really passes, and what the wall clock adds to that.
    fn millis(self) -> (u64, i64) {
        let long = 2 * KEY_LIFETIME.as_millis() as u64;
        match self {
            Self::Brief => (100, 0),
            Self::LongerThanAKeyLives => (long, 0),
            Self::ClockJumpsAhead => (100, 10 * long as i64),
            Self::ClockJumpsBack => (long, -10_000 * long as i64),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_fault_breaks_a_promise() {
        let tally = explore(1, 300).unwrap_or_else(|failure| panic!("{failure}"));
        assert!(
            tally.crashes > 1000 && tally.power_cuts > 200 && tally.holds > 50 && tally.summaries > 20,
            "{tally:?}"
        );
    }

    #[test]
    fn a_verdict_that_crosses_with_a_cancel_still_reaches_the_model() {
        let fault = |kind, after, in_commit| Fault { kind, after, in_commit, downtime: Downtime::Brief };
        let faults = vec![
            fault(Kind::KillEngine, 24, None),
            fault(Kind::PowerCut, 3, Some(7)),
            fault(Kind::CancelThenKill, 18, None),
        ];
        assert_eq!(run(&Scenario { seed: 1507931381011106656, sessions: 1, steps: 4, faults }).err(), None);
    }

    #[test]
    fn an_answer_to_a_crash_loop_that_crosses_with_a_cancel_settles_no_doubt() {
        let fault = |kind, after, in_commit| Fault { kind, after, in_commit, downtime: Downtime::Brief };
        let faults = vec![
            fault(Kind::PowerCut, 8, Some(2)),
            fault(Kind::PowerCut, 15, Some(2)),
            fault(Kind::KillEngine, 6, None),
            Fault { downtime: Downtime::LongerThanAKeyLives, ..fault(Kind::KillEngine, 0, Some(19)) },
            fault(Kind::KillEngine, 3, None),
            fault(Kind::CancelThenKill, 2, None),
        ];
        assert_eq!(run(&Scenario { seed: 11626382815595223394, sessions: 2, steps: 2, faults }).err(), None);
    }

    #[test]
    fn a_seed_replays_exactly() {
        assert_eq!(explore(2, 5).unwrap(), explore(2, 5).unwrap());
    }
}
