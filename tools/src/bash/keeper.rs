//! The keeper process. The engine sends it two descriptors per call: the locked receipt file, and a socket that
//! carries the [`Job`], then *go*, then the last note back. The end of that socket before *go* means "never".

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use super::capture::{Capture, ready};
use super::shell::{Recipe, Shell};
use super::spool::{Ending, Note, Receipt, Spool};
use crate::points::Point;
use crate::{Secrets, sys};

const CANCEL_POLL: Duration = Duration::from_millis(50);
/// How long a background process may keep the call open after the shell has exited.
const DRAIN: Duration = Duration::from_millis(100);
/// Between SIGTERM and SIGKILL to the command's process group.
const TERM_GRACE: Duration = Duration::from_millis(500);
/// Exit codes of a shell whose child died of SIGHUP, SIGKILL or SIGTERM.
const SHUTDOWN_CODES: [i32; 3] = [129, 137, 143];
/// How long a shutdown may take to get from the command to the keeper.
const SHUTDOWN_GRACE: Duration = Duration::from_millis(250);

/// One is ready for the next call while its replacement starts.
const SPARE_SHELLS: usize = 2;

static SPARES: Mutex<VecDeque<Shell>> = Mutex::new(VecDeque::new());

#[derive(Serialize, Deserialize)]
pub(super) struct Job {
    pub spool: Spool,
    #[serde(with = "sys::path_bytes")]
    pub archive: PathBuf,
    pub shell: Recipe,
    pub secrets: Secrets,
    pub orders: Bytes,
    pub timeout: Option<Duration>,
}

/// Returns when the engine is gone and every call is done.
pub(crate) fn serve() {
    std::thread::scope(|calls| {
        while let Some([socket, receipt]) = sys::receive_descriptors(io::stdin().as_fd()) {
            calls.spawn(|| serve_call(socket.into(), receipt.into()));
        }
    });
}

fn serve_call(mut socket: UnixStream, mut receipt: File) -> io::Result<()> {
    let mut length = [0; 8];
    socket.read_exact(&mut length)?;
    let mut job = vec![0; u64::from_le_bytes(length) as usize];
    socket.read_exact(&mut job)?;
    let job: Job = postcard::from_bytes(&job).map_err(io::Error::other)?;
    let (note, shell) = match take_shell(&job.shell) {
        Ok(mut shell) => (run(&job, &mut shell, &mut socket, &mut receipt)?, Some(shell)),
        Err(error) => {
            let program = job.shell.launcher.first().map_or(job.shell.program.as_path(), Path::new);
            (Note::NoShell(format!("{}: {error}", program.display())), None)
        }
    };
    let note = job.spool.encode(&note);
    Point::BeforeReceipt.reach();
    // On a full disk, a live engine still gets the result.
    receipt.write_all(&note).ok();
    Point::AfterReceipt.reach();
    drop(receipt);
    socket.write_all(&note).ok();
    drop(socket);
    if let Some(mut shell) = shell {
        shell.reap()?;
        // A background process would die of a closed pipe.
        if ready([shell.output.as_fd()], Duration::ZERO)? != [true] || shell.output.read(&mut [0])? > 0 {
            std::thread::spawn(move || io::copy(&mut shell.output, &mut io::sink()));
        }
    }
    start_spares(&job.shell)
}

fn take_shell(recipe: &Recipe) -> io::Result<Shell> {
    let next = || SPARES.lock().unwrap().pop_front();
    while let Some(mut spare) = next() {
        if spare.recipe == *recipe && spare.is_waiting() {
            return Ok(spare);
        }
        spare.reap()?;
    }
    Shell::start(recipe)
}

/// A sandbox grants what exists when its shell starts, so that cannot be ahead of time.
fn start_spares(recipe: &Recipe) -> io::Result<()> {
    while recipe.sandbox.is_none() && SPARES.lock().unwrap().len() < SPARE_SHELLS {
        let spare = Shell::start(recipe)?;
        SPARES.lock().unwrap().push_back(spare);
    }
    Ok(())
}

fn run(job: &Job, shell: &mut Shell, engine: &mut UnixStream, receipt: &mut File) -> io::Result<Note> {
    receipt.write_all(&job.spool.encode(&shell.note())).ok();
    let armed = shell.arm(&job.orders);
    let mut capture = Capture::new(job);
    if armed.and_then(|()| engine.read_exact(&mut [0])).and_then(|()| shell.go()).is_err() {
        return Ok(Note::NeverStarted);
    }
    let began = Instant::now();
    let ending = loop {
        let left = job.timeout.map_or(CANCEL_POLL, |timeout| timeout.saturating_sub(began.elapsed()));
        if capture.until_exit(shell, left.min(CANCEL_POLL))? {
            capture.drain(shell, DRAIN)?;
            break ending_of(shell)?;
        } else if let Some(timeout) = job.timeout.filter(|timeout| began.elapsed() >= *timeout) {
            break stop(shell, &mut capture).map(|()| Ending::TimedOut(timeout))?;
        } else if job.spool.is_cancelled() {
            break stop(shell, &mut capture).map(|()| Ending::Cancelled)?;
        }
    };
    Ok(Note::Ended(Receipt { ending, duration: began.elapsed(), output: capture.finish() }))
}

fn ending_of(shell: &mut Shell) -> io::Result<Ending> {
    let status = shell.reap()?;
    // A launcher reports the signal that ended its shell, or its container, as an exit code.
    let is_launched = !shell.recipe.launcher.is_empty();
    let Some(code) = status.code().filter(|code| !(is_launched && SHUTDOWN_CODES.contains(code))) else {
        // What the shell started must not go on behind a call that is in doubt.
        shell.signal_group(Signal::KILL);
        return Ok(Ending::Signalled(status.signal().or(status.code().map(|code| code - 128)).unwrap_or(0)));
    };
    if SHUTDOWN_CODES.contains(&code) {
        // If this is a shutdown, the keeper dies here without a receipt, and the call is in doubt.
        std::thread::sleep(SHUTDOWN_GRACE);
    }
    Ok(Ending::Exited(code))
}

fn stop(shell: &mut Shell, capture: &mut Capture) -> io::Result<()> {
    shell.kill();
    shell.signal_group(Signal::TERM);
    capture.drain(shell, TERM_GRACE)?;
    shell.signal_group(Signal::KILL);
    Ok(())
}
