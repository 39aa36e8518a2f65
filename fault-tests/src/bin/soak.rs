//! The harness at lengths that are too long for CI.

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Mutex;

use clap::Parser;
use oncely_fault_tests::stage::in_parallel;
use oncely_fault_tests::{breadth, cluster, crowd, fuzz, kill_points, long_run, page, random_kills, sim, telemetry};

/// Scenarios per seed.
const CASES: u32 = 200;

#[derive(Parser)]
enum Soak {
    /// Simulate until there have been this many crashes, starting from a seed
    Sim {
        crashes: u64,
        #[arg(default_value_t = 1)]
        seed: u64,
    },
    /// Send this many real SIGKILLs at random times to BINARY
    Kills { kills: usize, binary: PathBuf },
    /// Kill at every named point, and at every point of the recovery from each
    Points,
    /// Many sessions at once: in this process, through BINARY's server, through its death, and by a PEER command
    Crowd {
        sessions: usize,
        steps: usize,
        binary: PathBuf,
        #[arg(last = true)]
        peer: Vec<String>,
    },
    /// Orders and failover on the cluster that the environment names, with a BINARY that has that feature
    Cluster { sessions: usize, binary: PathBuf },
    /// Use the web page of BINARY's server in Chromium
    Page { binary: PathBuf },
    /// Time the features of BINARY whose names contain FILTER
    Breadth {
        binary: PathBuf,
        #[arg(default_value = "")]
        filter: String,
    },
    #[command(hide = true)]
    Embed { url: String },
    /// Fuzz each parser whose name contains FILTER for this many seconds, starting from a seed
    Fuzz {
        seconds: u64,
        binary: PathBuf,
        #[arg(default_value = "")]
        filter: String,
        #[arg(default_value_t = 1)]
        seed: u64,
    },
    /// Receive the spans of a BINARY that has the feature otlp
    Telemetry { binary: PathBuf },
    /// One run of this many steps with BINARY, under provider faults and kills
    Long {
        steps: usize,
        kills: usize,
        binary: PathBuf,
        /// Keep a copy of the store here
        #[arg(long)]
        keep: Option<PathBuf>,
    },
}

fn main() -> ExitCode {
    let absolute = |binary: PathBuf| binary.canonicalize().expect("the binary exists");
    match Soak::parse() {
        Soak::Sim { crashes, seed } => {
            let total = Mutex::new(sim::Tally::default());
            let explore = |seed: &u64| {
                let wanted = total.lock().unwrap().crashes < crashes;
                wanted
                    .then(|| {
                        sim::explore(*seed, CASES)
                            .map(|tally| *total.lock().unwrap() += tally)
                            .inspect_err(|failure| eprintln!("{failure}"))
                    })?
                    .err()
            };
            let failures = in_parallel(&Vec::from_iter(seed..seed + crashes.div_ceil(CASES.into())), explore)
                .into_iter()
                .flatten()
                .count();
            let sim::Tally { crashes, power_cuts, effects, holds, summaries, .. } = total.into_inner().unwrap();
            println!(
                "{crashes} crashes ({power_cuts} power cuts), {effects} effects, {holds} holds, {summaries} summaries: {failures} failures"
            );
            return ExitCode::from(u8::from(failures > 0));
        }
        Soak::Kills { kills, binary } => {
            let (binary, total) = (absolute(binary), Mutex::new((0, 0)));
            in_parallel(&Vec::from_iter(0..kills as u64), |seed| {
                if total.lock().unwrap().0 < kills {
                    let (more, mut total) = (random_kills::job(&binary, *seed), total.lock().unwrap());
                    *total = (total.0 + more, total.1 + 1);
                }
            });
            let (kills, jobs) = total.into_inner().unwrap();
            println!("{kills} kills in {jobs} jobs: every effect once, none in doubt, nothing acknowledged lost");
        }
        Soak::Points => {
            let faulty = std::env::current_exe().expect("our own path").with_file_name("oncely-faulty");
            println!("{} kills at named points: every promise held", kill_points::visit_all(&faulty, true));
        }
        Soak::Crowd { sessions, steps, binary, peer } => {
            let (binary, files) = (absolute(binary), rustix::process::getrlimit(rustix::process::Resource::Nofile));
            rustix::process::setrlimit(
                rustix::process::Resource::Nofile,
                rustix::process::Rlimit { current: files.maximum, ..files },
            )
            .ok();
            let rate = crowd::in_process(sessions, steps);
            println!("in process: {rate:.0} steps/s, {:.0} MiB", crowd::peak_mib(std::process::id()).unwrap_or(0.0));
            let (rate, memory) = crowd::through_http(&binary, sessions, steps);
            println!("through HTTP: {rate:.0} steps/s, {memory:.0} MiB");
            println!("killed: all moving again in {:.2?}, each effect once", crowd::killed(&binary, sessions, steps));
            if !peer.is_empty() {
                let theirs = crowd::by_peer(&peer, sessions, steps);
                println!("peer: {theirs:.0} steps/s, so HTTP is at {:.1}x", rate / theirs);
            }
        }
        Soak::Cluster { sessions, binary } => {
            println!("orders are carried out once; a step takes {:.1} ms", cluster::orders(&absolute(binary.clone())));
            let (finished, held) = cluster::failover(&absolute(binary), sessions);
            println!("one worker killed and one frozen: {finished} sessions finished, {held} hold, no effect repeated");
        }
        Soak::Page { binary } => {
            page::exercise(&absolute(binary));
            println!("the page works");
        }
        Soak::Breadth { binary, filter } => breadth::run(&absolute(binary), &filter),
        Soak::Embed { url } => breadth::embed(&url),
        Soak::Fuzz { seconds, binary, filter, seed } => {
            for (name, target) in fuzz::TARGETS.into_iter().filter(|(name, _)| name.contains(&filter)) {
                let (began, mut cases) = (std::time::Instant::now(), 0);
                let seeds = (seed..).take_while(|_| began.elapsed().as_secs() < seconds).inspect(|_| cases += 1);
                target(&absolute(binary.clone()), &mut seeds.map(fastrand::Rng::with_seed));
                println!("{name}: {cases} cases, no failure");
            }
        }
        Soak::Telemetry { binary } => {
            telemetry::exercise(&absolute(binary));
            println!("spans are exported, with no content");
        }
        Soak::Long { steps, kills, binary, keep } => {
            let figures = long_run::run(&absolute(binary), steps, kills);
            println!("{figures}");
            keep.zip(figures.stage)
                .map(|(keep, stage)| std::fs::copy(stage.store(), keep).expect("the copy can be written"));
        }
    }
    ExitCode::SUCCESS
}
