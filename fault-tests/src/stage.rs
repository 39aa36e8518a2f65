//! A scratch home and workspace in which a real binary works for a scripted model.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use oncely_engine::testing::{Received, Response, ScriptedModel};
use serde_json::{Value, json};
use tempfile::TempDir;

/// The command that starts the job, and that is simply given again after a crash.
pub const JOB: [&str; 6] = ["--session-id", "job", "--request-id", "once", "-p", "Do the job."];

/// See the module's description.
pub struct Stage {
    /// The model.
    pub model: ScriptedModel,
    /// What to run, with any arguments that come before Oncely's own.
    pub program: Vec<PathBuf>,
    root: TempDir,
}

/// How a process ended.
#[derive(Debug)]
pub struct Ended {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    /// Its stdout.
    pub out: String,
    /// Its stderr.
    pub err: String,
}

impl Ended {
    /// Waits for `child`.
    pub fn of(child: Child) -> Self {
        let output = child.wait_with_output().expect("the child can be waited for");
        let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
        Self { code: output.status.code(), out: text(output.stdout), err: text(output.stderr) }
    }

    /// The whole lines of its stdout, as JSON.
    pub fn records(&self) -> Vec<Value> {
        self.out.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }
}

/// Waits for `condition`, and panics if it takes very long.
#[track_caller]
pub fn until(mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(60), "the condition never came true");
        std::thread::sleep(Duration::from_millis(1));
    }
}

impl Stage {
    /// A stage for `program` and a model that follows `script`.
    pub fn new(program: &Path, script: impl Fn(&Received) -> Response + Send + Sync + 'static) -> Self {
        let stage = Self {
            model: ScriptedModel::start(script).forgetful(),
            program: vec![program.into()],
            root: tempfile::tempdir().unwrap(),
        };
        [stage.home(), stage.work("")].iter().for_each(|folder| fs::create_dir(folder).unwrap());
        stage.configure("openai-completions", json!({"retry": {"baseDelayMs": 1}}));
        stage
    }

    /// Writes `models.json` and `settings.json`.
    pub fn configure(&self, api: &str, settings: Value) {
        let provider = json!({"api": api, "baseUrl": self.model.url(), "models": [{"id": "scripted"}]});
        fs::write(self.home().join("models.json"), json!({"providers": {"local": provider}}).to_string()).unwrap();
        fs::write(self.home().join("settings.json"), settings.to_string()).unwrap();
    }

    /// Adds these fields to the provider in `models.json`.
    pub fn configure_provider(&self, fields: Value) {
        let path = self.home().join("models.json");
        let mut models: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        models["providers"]["local"].as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        // A running program must never see half of it.
        fs::write(path.with_extension("new"), models.to_string())
            .and_then(|()| fs::rename(path.with_extension("new"), path))
            .unwrap();
    }

    /// `$ONCELY_HOME`.
    pub fn home(&self) -> PathBuf {
        self.root.path().join("home")
    }

    /// A path in the workspace.
    pub fn work(&self, name: &str) -> PathBuf {
        self.root.path().join("work").join(name)
    }

    /// A workspace file's text, or nothing.
    pub fn file(&self, name: &str) -> String {
        fs::read_to_string(self.work(name)).unwrap_or_default()
    }

    /// Every file below `folder`.
    pub fn files_in(folder: &Path) -> Vec<PathBuf> {
        let entries = fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
        entries.flat_map(|path| if path.is_dir() { Self::files_in(&path) } else { vec![path] }).collect()
    }

    /// The job's store.
    pub fn store(&self) -> PathBuf {
        let is_it = |path: &PathBuf| {
            path.extension().is_some_and(|extension| extension == "redb")
                && !path.to_string_lossy().contains("salvaged")
        };
        Self::files_in(&self.home()).into_iter().find(is_it).expect("the job has a store")
    }

    /// The program with these arguments, in the workspace, with its output piped.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(&self.program[0]);
        command.args(&self.program[1..]).args(args).current_dir(self.work("")).env_clear();
        command
            .env("PATH", std::env::var_os("PATH").unwrap_or_default())
            .env("ONCELY_HOME", self.home())
            .env("HOME", self.root.path());
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// Starts it.
    pub fn start(&self, args: &[&str]) -> Child {
        self.command(args).spawn().expect("the program starts")
    }

    /// Runs it to its end.
    pub fn run(&self, args: &[&str]) -> Ended {
        Ended::of(self.start(args))
    }

    /// Runs the job with `fault` armed, and also gives the points and syncs that it went through.
    pub fn run_traced(&self, fault: Option<&str>) -> (Ended, Vec<String>) {
        let trace = tempfile::NamedTempFile::new_in(self.root.path()).unwrap();
        let ended = Ended::of(
            self.command(&JOB)
                .env("FAULT_TRACE", trace.path())
                .envs(fault.map(|fault| ("FAULT_AT", fault)))
                .spawn()
                .unwrap(),
        );
        (ended, fs::read_to_string(trace.path()).unwrap().lines().map(String::from).collect())
    }

    /// The job's calls.
    pub fn audit(&self) -> Vec<Value> {
        let audit = self.run(&["audit", "job", "--json"]);
        assert_eq!(audit.code, Some(0), "{audit:?}");
        audit.records()
    }
}

/// Does `work` for each item, on every core.
pub fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let next = std::sync::Mutex::new(items.iter());
    let worker = || std::iter::from_fn(|| next.lock().unwrap().next()).map(&work).collect::<Vec<_>>();
    std::thread::scope(|scope| {
        let workers: Vec<_> =
            (0..std::thread::available_parallelism().map_or(1, usize::from)).map(|_| scope.spawn(worker)).collect();
        workers
            .into_iter()
            .flat_map(|worker| worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}
