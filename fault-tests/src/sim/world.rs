//! Everything outside the process: the clock, the effects that have really happened, and the keeper.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use oncely_engine::store::Cursor;
use oncely_engine::{Host, Millis};
use oncely_tools::Key;

use super::{Downtime, Kind, Scenario, Tally};

/// Milliseconds per tick.
pub(super) const TICK: u64 = 10;
pub(super) const KEY_LIFETIME: Duration = Duration::from_secs(3600);
pub(super) const EFFECTFUL_TOOLS: [&str; 5] = ["opaque", "keyed", "checkable", "supervised", "stepwise"];

pub(super) type Shared = Arc<Mutex<World>>;

/// One thing that a session has to do exactly once.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub(super) struct Job {
    pub session: usize,
    pub step: usize,
    pub part: usize,
}

impl Job {
    pub(super) fn receipt(self) -> String {
        format!("<{}.{}>", self.step, self.part)
    }
}

pub(super) struct Session {
    /// The tool of each part of each step.
    pub steps: Vec<Vec<&'static str>>,
    /// Whether its model checks after a doubt. If not, it insists.
    pub careful: bool,
    pub acknowledged: Option<Cursor>,
    /// The number of the prompt in use. A cancelled run needs a new one.
    pub prompt: usize,
    pub finished: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Command {
    Armed,
    /// The effect comes at one tick left, and the receipt at none.
    Running(Job, Key, u32),
    Ended(Receipt),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Receipt {
    NeverStarted,
    Done,
    Cancelled,
}

pub(super) struct World {
    pub rng: Rng,
    pub sessions: Vec<Session>,
    /// The key that each effect came with, and when.
    pub happened: BTreeMap<Job, (Key, u64)>,
    /// By nonce.
    pub commands: BTreeMap<[u8; 16], Command>,
    /// Deleted receipts, which a power cut can bring back.
    pub deleted: Vec<([u8; 16], Command)>,
    pub store_exists: bool,
    /// Whether nothing but the engine has ever been harmed.
    pub engine_only: bool,
    pub tally: Tally,
    time: u64,
    clock_error: i64,
    boot: u32,
    violation: Option<String>,
}

impl World {
    pub(super) fn new(scenario: &Scenario) -> Self {
        let mut rng = Rng::with_seed(scenario.seed);
        let mut session = |_| {
            let steps = (0..scenario.steps)
                .map(|_| (0..rng.usize(1..4)).map(|_| EFFECTFUL_TOOLS[rng.usize(..EFFECTFUL_TOOLS.len())]).collect())
                .collect();
            Session { steps, careful: rng.bool(), acknowledged: None, prompt: 0, finished: false }
        };
        Self {
            sessions: (0..scenario.sessions).map(&mut session).collect(),
            rng,
            happened: BTreeMap::new(),
            commands: BTreeMap::new(),
            deleted: Vec::new(),
            store_exists: false,
            engine_only: true,
            tally: Tally::default(),
            time: 10_000_000_000_000,
            clock_error: 0,
            boot: 0,
            violation: None,
        }
    }

    pub(super) fn violate(&mut self, promise: impl Into<String>) {
        self.violation.get_or_insert(promise.into());
    }

    pub(super) fn verdict(&self) -> Result<(), String> {
        self.violation.clone().map_or(Ok(()), Err)
    }

    pub(super) fn is_finished(&self) -> bool {
        self.sessions.iter().all(|session| session.finished)
    }

    pub(super) fn final_verdict(&mut self) -> Result<Tally, String> {
        let wanted: usize = self.sessions.iter().flat_map(|session| &session.steps).map(Vec::len).sum();
        if self.happened.len() != wanted {
            return Err(format!("only {} of {wanted} effects happened", self.happened.len()));
        }
        let head = self.sessions.last().and_then(|session| Some(session.acknowledged?.hash));
        Ok(Tally { effects: wanted as u64, head, ..std::mem::take(&mut self.tally) })
    }

    pub(super) fn apply(&mut self, job: Job, key: Key) {
        if self.happened.values().any(|(used, _)| *used == key) && !self.happened.contains_key(&job) {
            self.violate("two calls had the same key");
        }
        if self.happened.insert(job, (key, self.time)).is_some() {
            self.violate(format!("{job:?} ({}) happened twice", self.sessions[job.session].steps[job.step][job.part]));
        }
    }

    /// Whether a service would still recognise `key`. It remembers a little longer than the tool declares.
    pub(super) fn remembers(&self, job: Job, key: Key) -> bool {
        self.happened
            .get(&job)
            .is_some_and(|(used, at)| *used == key && self.time - at < KEY_LIFETIME.as_millis() as u64 + 1000)
    }

    /// Lets time pass and commands run. Says whether the store's writer gets a turn.
    pub(super) fn tick(&mut self) -> bool {
        self.time += TICK;
        for (nonce, command) in self.commands.clone() {
            let Command::Running(job, key, left) = command else { continue };
            if left == 1 {
                self.apply(job, key);
            }
            self.commands.insert(
                nonce,
                left.checked_sub(1).map_or(Command::Ended(Receipt::Done), |left| Command::Running(job, key, left)),
            );
        }
        self.rng.u8(..3) == 0
    }

    pub(super) fn restart(&mut self, kind: Kind, downtime: Downtime) {
        let is_alive = |command: &Command| !matches!(command, Command::Ended(_));
        if matches!(kind, Kind::KillEngineAndKeeper | Kind::PowerCut) {
            self.engine_only = false;
            self.commands.retain(|_, command| !is_alive(command));
        }
        if kind == Kind::PowerCut {
            self.tally.power_cuts += 1;
            self.boot += 1;
            self.commands.extend(self.deleted.drain(..).filter(|(_, command)| !is_alive(command)));
            self.commands.retain(|_, _| self.rng.bool());
        }
        let (passed, jump) = downtime.millis();
        for _ in 0..self.rng.u8(..4) {
            self.tick();
        }
        self.time += passed;
        // Never back to where it was: a clock that is wrong by just the downtime cannot be detected.
        self.clock_error += if self.clock_error < 0 && jump > 0 { 0 } else { jump };
    }
}

pub(super) struct Machine(pub Shared);

impl Host for Machine {
    fn now(&self) -> Millis {
        let world = self.0.lock().unwrap();
        world.time.saturating_add_signed(world.clock_error)
    }

    fn random(&self) -> [u8; 16] {
        self.0.lock().unwrap().rng.u128(..).to_le_bytes()
    }

    fn boot_id(&self) -> Option<String> {
        Some(self.0.lock().unwrap().boot.to_string())
    }
}

/// Lets up to `most` ticks go by.
pub(super) async fn dawdle(world: &Shared, most: u64) {
    let ticks = world.lock().unwrap().rng.u64(..=most);
    if ticks > 0 {
        tokio::time::sleep(Duration::from_millis(ticks * TICK)).await;
    }
}
