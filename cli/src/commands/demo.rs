//! `oncely demo`: a real job with real tools, killed between a command's end and the commit of its result.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use oncely_engine::testing::{Response, ScriptedModel};
use rustix::process::{Pid, Signal};
use serde_json::json;

use crate::{Error, Result, text};

const PROMPT: &str = "Bill order 1042 and mark it as paid.";
/// It waits for `go` only so that the demo can choose the moment of the kill.
const CHARGE: &str = "touch started; until [ -e go ]; do sleep 0.01; done; \
    echo 'order 1042: charged $25' >> ledger.txt; echo \"receipt R-$$\"; touch ended";
const PATIENCE: Duration = Duration::from_secs(20);

fn script(results: &[String]) -> Response {
    match results {
        [] => Response::call("write", json!({"path": "order-1042.txt", "content": "status: open\n"})),
        [_] => Response::call("bash", json!({"command": CHARGE})),
        [_, receipt] => {
            let edit = json!({"oldText": "open", "newText": format!("paid, {}", receipt.trim())});
            Response::call("edit", json!({"path": "order-1042.txt", "edits": [edit]}))
        }
        [_, receipt, ..] => Response::say(format!("Order 1042 is paid, {}.", receipt.trim())),
    }
}

pub(super) fn run() -> Result<()> {
    let folder = tempfile::tempdir().map_err(Error::io("create a temporary folder"))?;
    let (home, work) = (folder.path().join("home"), folder.path().join("work"));
    let model = ScriptedModel::start(|request| script(&request.results()));
    let provider = json!({"api": "openai-completions", "baseUrl": model.url(), "models": [{"id": "scripted"}]});
    let oncely = |args: &[&str]| {
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(args)
            .current_dir(&work)
            .env("ONCELY_HOME", &home)
            .env("NO_PROXY", "*")
            .stdin(Stdio::null())
            .spawn()
    };
    let step = |title: &str, args: &[&str]| {
        text::print(format_args!(
            "\n{title}\n$ oncely {}\n",
            args.iter().map(|arg| text::shell_word(arg)).collect::<Vec<_>>().join(" ")
        ))?;
        oncely(args).map_err(Error::io("start oncely"))
    };
    let set_up = [&home, &work].into_iter().try_for_each(std::fs::create_dir);
    set_up
        .and_then(|()| std::fs::write(home.join("models.json"), json!({"providers": {"demo": provider}}).to_string()))
        .map_err(Error::io("set up the demo"))?;

    text::print(
        "The model in this demo is scripted and runs on loopback. The tools, the journal and the kill are real.\n",
    )?;
    let mut job = step(
        "1. Start a job that charges a customer.",
        &["--model", "demo/scripted", "--session-id", "billing", "-p", PROMPT],
    )?;
    let frozen = freeze_across_the_charge(&job, &work);
    job.kill().and_then(|()| job.wait()).and(frozen).map_err(Error::io("kill the job at the right moment"))?;
    text::print(
        "\n2. The charge has gone through, and the agent was killed with SIGKILL before it could record that.\n",
    )?;
    for (title, command) in [("3. Resume it.", "resume"), ("4. See what happened.", "audit")] {
        let status = step(title, &[command, "billing"])?.wait().map_err(Error::io("wait for oncely"))?;
        if !status.success() {
            return Err(Error::Failed(format!("`oncely {command}` failed ({status})")));
        }
    }
    let ledger = std::fs::read_to_string(work.join("ledger.txt")).map_err(Error::io("read the ledger"))?;
    text::print(format_args!("\n5. Check the outside world.\n$ cat ledger.txt\n{ledger}"))?;
    match ledger.lines().count() {
        1 => text::print("\nOne charge, and the model got its real receipt.\n"),
        charges => Err(Error::Failed(format!("the ledger has {charges} charges"))),
    }
}

/// A stopped process cannot commit the result, however long the kill then takes.
fn freeze_across_the_charge(job: &Child, work: &Path) -> io::Result<()> {
    let wait_for = |name: &str| {
        let began = Instant::now();
        while !work.join(name).exists() && began.elapsed() < PATIENCE {
            std::thread::sleep(Duration::from_millis(2));
        }
        work.join(name).exists().then_some(()).ok_or(io::Error::from(ErrorKind::TimedOut))
    };
    wait_for("started")?;
    rustix::process::kill_process(Pid::from_child(job), Signal::STOP)?;
    std::fs::write(work.join("go"), "")?;
    wait_for("ended")
}
