//! The cases that are commands of their own, and the stated limits.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use oncely_engine::testing::Response;
use serde_json::json;

use super::jobs::{mixed_step, staged};
use super::{Cost, cost_of_command, source};
use crate::stage::{JOB, Stage};

type Rows = Vec<(&'static str, Cost)>;
type Cases = fn(&Path, usize) -> Rows;

pub(super) const CASES: [(&str, Cases); 3] = [("history", history), ("sessions", sessions), ("grep", grep)];

fn time(stage: &Stage, args: &[&str]) -> Cost {
    cost_of_command(&mut stage.command(args), 0)
}

fn history(program: &Path, scale: usize) -> Rows {
    let stage = staged(program, |_| ((0..400 * scale).map(mixed_step).collect(), "<new>".into()));
    time(&stage, &JOB);
    let elsewhere = stage.home().join("elsewhere");
    let import = |file| ["import", file, "--session-dir", elsewhere.to_str().unwrap()];
    let commands: [(_, &[&str]); 10] = [
        ("4,000 steps: `show`", &["show", "job"]),
        ("4,000 steps: `audit --diff`", &["audit", "job", "--diff"]),
        ("4,000 steps: `verify`", &["verify", "job"]),
        ("4,000 steps: `export`", &["export", "job", "-o", "../bundle"]),
        ("4,000 steps: `export --html`", &["export", "job", "--html", "-o", "../report.html"]),
        ("4,000 steps: `export --format pi`", &["export", "job", "--format", "pi", "-o", "../pi.jsonl"]),
        ("4,000 steps: `import` of a bundle", &import("../bundle")),
        ("4,000 steps: `import` from Pi", &import("../pi.jsonl")),
        ("4,000 steps: `--fork` and a prompt", &["--fork", "job", "-p", "More."]),
        ("4,000 steps: `undo --all`", &["undo", "job", "--all"]),
    ];
    commands.map(|(name, args)| (name, time(&stage, args))).into()
}

fn sessions(program: &Path, scale: usize) -> Rows {
    let stage = staged(program, |_| Default::default());
    time(&stage, &JOB);
    let store = stage.store();
    for copy in (1..1000 * scale).map(|number| store.with_file_name(format!("{number}.redb"))) {
        fs::copy(&store, &copy)
            .and_then(|_| fs::copy(store.with_added_extension("head"), copy.with_added_extension("head")))
            .unwrap();
    }
    vec![
        ("10,000 sessions: `sessions`", time(&stage, &["sessions"])),
        ("10,000 sessions: `-c` and a prompt", time(&stage, &["-c", "-p", "More."])),
    ]
}

fn grep(program: &Path, scale: usize) -> Rows {
    const PATTERN: &str = r"needle_\w+\(";
    let stage = staged(program, |stage| {
        for file in 0..5000 * scale {
            let (folder, last) =
                (stage.work(&(file / 50).to_string()), if file % 1000 == 999 { "needle_x()" } else { "" });
            fs::create_dir_all(&folder)
                .and_then(|()| fs::write(folder.join(format!("{file}.rs")), source(4000) + last))
                .unwrap();
        }
        (vec![Response::call("grep", json!({"pattern": PATTERN}))], "needle_x()".into())
    });
    rustix::fs::sync();
    let mut ripgrep = Command::new("rg");
    ripgrep.args(["--line-number", PATTERN, "."]).current_dir(stage.work("")).stdout(std::process::Stdio::piped());
    let peer = ripgrep.output().is_ok().then(|| ("50,000 files: ripgrep", cost_of_command(&mut ripgrep, 0)));
    [("50,000 files: a run with one `grep`", time(&stage, &["--tools", "grep", "-p", "Go."]))]
        .into_iter()
        .chain(peer)
        .collect()
}

pub(super) fn limits(program: &Path) -> Rows {
    let edit = Response::call("edit", json!({"path": "huge", "edits": [{"oldText": "a", "newText": "b"}]}));
    let endless = Response::raw(format!("data: {}", "x".repeat(80 << 20)));
    let cases: [(_, Vec<Response>, _, &[&str], _); 5] = [
        ("`edit` of 2 GiB", vec![edit], "128 MiB", &["-p", "Go."], 0),
        ("`@file` of 2 GiB", vec![], "", &["-p", "@huge"], 2),
        ("2 GiB on stdin", vec![], "", &["-p"], 2),
        ("An RPC line of 2 GiB", vec![], "", &["--mode", "rpc"], 0),
        ("An event of 80 MiB from the model", vec![endless], "", &["-p", "Go."], 0),
    ];
    let refuse = |(name, replies, wanted, args, code): (_, _, &str, &[&str], _)| {
        let mut stage = staged(program, |_| (replies, wanted.into()));
        stage.program = ["sh", "-c", r#"ulimit -d 524288; exec "$0" "$@""#]
            .map(Path::new)
            .into_iter()
            .chain([program])
            .map(Path::to_owned)
            .collect();
        File::create(stage.work("huge")).and_then(|huge| huge.set_len(2 << 30)).unwrap();
        let mut command = stage.command(args);
        if args.len() == 1 || args[0] == "--mode" {
            command.stdin(File::open(stage.work("huge")).unwrap());
        }
        (name, cost_of_command(&mut command, code))
    };
    cases.map(refuse).into()
}
