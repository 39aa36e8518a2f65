//! The keeper process. The engine sends it two descriptors per call: the locked receipt file, and a socket that
//! carries the [`Job`], then *go*, then the last note back. The end of that socket before *go* means "never".

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use super::report;
use super::shell::Shell;
use super::spool::{Captured, Ending, Note, Receipt, Spool};
use crate::output::MAX_BYTES;
use crate::points::Point;
use crate::sys;

/// The most output that one command may put on disk.
const MAX_SAVED_BYTES: u64 = 64 << 20;
const CANCEL_POLL: Duration = Duration::from_millis(50);
/// How long a background process may keep the call open after the shell has exited.
const DRAIN: Duration = Duration::from_millis(100);
/// Between SIGTERM and SIGKILL to the command's process group.
const TERM_GRACE: Duration = Duration::from_millis(500);
/// Exit codes of a shell whose child died of SIGHUP, SIGKILL or SIGTERM.
const SHUTDOWN_CODES: [i32; 3] = [129, 137, 143];
/// How long a shutdown may take to get from the command to the keeper.
const SHUTDOWN_GRACE: Duration = Duration::from_millis(250);

static SPARE: Mutex<Option<Shell>> = Mutex::new(None);

#[derive(Serialize, Deserialize)]
pub(super) struct Job {
    pub spool: Spool,
    #[serde(with = "sys::path_bytes")]
    pub archive: PathBuf,
    #[serde(with = "sys::path_bytes")]
    pub shell: PathBuf,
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
        Err(error) => (Note::NoShell(format!("{}: {error}", job.shell.display())), None),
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
    Ok(())
}

fn take_shell(program: &Path) -> io::Result<Shell> {
    let spare = SPARE.lock().unwrap().take();
    if let Some(mut spare) = spare {
        if spare.program == program && spare.is_waiting() {
            return Ok(spare);
        }
        spare.reap()?;
    }
    Shell::start(program)
}

fn start_spare(program: PathBuf) {
    let mut spare = SPARE.lock().unwrap();
    if spare.is_none() {
        *spare = Shell::start(&program).ok();
    }
}

fn run(job: &Job, shell: &mut Shell, engine: &mut UnixStream, receipt: &mut File) -> io::Result<Note> {
    receipt.write_all(&job.spool.encode(&shell.note())).ok();
    let armed = shell.arm(&job.orders);
    let mut capture = Capture::new(job.spool.create_output().ok());
    let program = job.shell.clone();
    std::thread::Builder::new().spawn(|| start_spare(program)).ok();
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
    Ok(Note::Ended(Receipt { ending, duration: began.elapsed(), output: capture.finish(job) }))
}

fn ending_of(shell: &mut Shell) -> io::Result<Ending> {
    let status = shell.reap()?;
    let Some(code) = status.code() else {
        // What the shell started must not go on behind a call that is in doubt.
        shell.signal_group(Signal::KILL);
        return Ok(Ending::Signalled(status.signal().unwrap_or(0)));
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

/// Which of `descriptors` can be read within `wait`.
fn ready<const N: usize>(descriptors: [std::os::fd::BorrowedFd; N], wait: Duration) -> io::Result<[bool; N]> {
    let mut polled = descriptors.map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN));
    let wait = Timespec::try_from(wait).map_err(io::Error::other)?;
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, Some(&wait)))?;
    Ok(polled.map(|polled| !polled.revents().is_empty()))
}

/// A command's output: its start on disk and its end in memory, both bounded.
struct Capture {
    file: Option<File>,
    saved: u64,
    recent: Vec<u8>,
    bytes: u64,
    lines: u64,
    ended: bool,
}

impl Capture {
    fn new(file: Option<File>) -> Self {
        Self { file, saved: 0, recent: Vec::new(), bytes: 0, lines: 0, ended: false }
    }

    /// Reads output for up to `wait`, and says whether the shell has exited.
    fn until_exit(&mut self, shell: &mut Shell, wait: Duration) -> io::Result<bool> {
        let began = Instant::now();
        loop {
            let left = wait.saturating_sub(began.elapsed());
            let watched = if self.ended { &shell.exit } else { &shell.output };
            match ready([shell.exit.as_fd(), watched.as_fd()], left)? {
                [true, _] => return Ok(true),
                [false, true] if !left.is_zero() => self.read(shell)?,
                [false, _] => return Ok(false),
            }
        }
    }

    /// Reads output to its end, within a deadline that more output does not extend.
    fn drain(&mut self, shell: &mut Shell, wait: Duration) -> io::Result<()> {
        let began = Instant::now();
        while !self.ended
            && let Some(left) = wait.checked_sub(began.elapsed())
            && ready([shell.output.as_fd()], left)? == [true]
        {
            self.read(shell)?;
        }
        Ok(())
    }

    fn read(&mut self, shell: &mut Shell) -> io::Result<()> {
        if self.recent.len() > 8 * MAX_BYTES {
            // One byte more than fits, to show whether the tail starts on a new line.
            self.recent.drain(..self.recent.len() - MAX_BYTES - 1);
        }
        let start = self.recent.len();
        self.recent.reserve(64 * 1024);
        rustix::io::retry_on_intr(|| {
            rustix::io::read(&shell.output, rustix::buffer::spare_capacity(&mut self.recent))
        })?;
        let fresh = &self.recent[start..];
        self.ended = fresh.is_empty();
        self.bytes += fresh.len() as u64;
        self.lines += memchr::memchr_iter(b'\n', fresh).count() as u64;
        let allowed = &fresh[..fresh.len().min((MAX_SAVED_BYTES - self.saved) as usize)];
        match self.file.as_mut().map(|file| file.write_all(allowed)) {
            Some(Ok(())) => self.saved += allowed.len() as u64,
            Some(Err(_)) => {
                // On a full disk, the receipt and the journal need the room more.
                self.file.take().map(|file| file.set_len(0));
                self.saved = 0;
            }
            None => {}
        }
        Ok(())
    }

    fn finish(self, job: &Job) -> Captured {
        let tail = Bytes::copy_from_slice(report::tail(&self.recent));
        let lines = self.lines + u64::from(tail.last().is_some_and(|last| *last != b'\n'));
        let path = job.archive.join(format!("{}.log", job.spool.nonce));
        let archive = || sys::create_folder(&job.archive).and_then(|()| fs::rename(job.spool.output_path(), &path));
        let saved = self.bytes > tail.len() as u64 && self.saved > 0 && archive().is_ok();
        Captured { tail, bytes: self.bytes, lines, saved: saved.then(|| (path.display().to_string(), self.saved)) }
    }
}
