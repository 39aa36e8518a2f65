//! Reading a command's output, in the keeper.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rustix::event::{PollFd, PollFlags, Timespec};

use super::keeper::Job;
use super::report;
use super::shell::Shell;
use super::spool::Captured;
use crate::output::MAX_BYTES;
use crate::sys;

/// The most output that one command may put on disk.
const MAX_SAVED_BYTES: u64 = 64 << 20;

/// Which of `descriptors` can be read within `wait`.
pub(super) fn ready<const N: usize>(
    descriptors: [std::os::fd::BorrowedFd; N],
    wait: Duration,
) -> io::Result<[bool; N]> {
    let mut polled = descriptors.map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN));
    let wait = Timespec::try_from(wait).map_err(io::Error::other)?;
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, Some(&wait)))?;
    Ok(polled.map(|polled| !polled.revents().is_empty()))
}

/// A command's output: its start on disk and its end in memory, both bounded.
pub(super) struct Capture<'a> {
    job: &'a Job,
    /// Read, and held back while it may be the start of a secret.
    unmasked: Vec<u8>,
    file: Option<File>,
    saved: u64,
    recent: Vec<u8>,
    bytes: u64,
    lines: u64,
    ended: bool,
}

impl<'a> Capture<'a> {
    pub(super) fn new(job: &'a Job) -> Self {
        let file = job.spool.create_output().ok();
        Self { job, unmasked: Vec::new(), file, saved: 0, recent: Vec::new(), bytes: 0, lines: 0, ended: false }
    }

    /// Reads output for up to `wait`, and says whether the shell has exited.
    pub(super) fn until_exit(&mut self, shell: &mut Shell, wait: Duration) -> io::Result<bool> {
        let began = Instant::now();
        loop {
            let left = wait.saturating_sub(began.elapsed());
            let watched = if self.ended { shell.exit.as_fd() } else { shell.output.as_fd() };
            match ready([shell.exit.as_fd(), watched], left)? {
                [true, _] => return Ok(true),
                [false, true] if !left.is_zero() => self.read(shell)?,
                [false, _] => return Ok(false),
            }
        }
    }

    /// Reads output to its end, within a deadline that more output does not extend.
    pub(super) fn drain(&mut self, shell: &mut Shell, wait: Duration) -> io::Result<()> {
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
        let mut buffer = std::mem::take(&mut self.unmasked);
        buffer.reserve(64 * 1024);
        self.ended =
            rustix::io::retry_on_intr(|| rustix::io::read(&shell.output, rustix::buffer::spare_capacity(&mut buffer)))?
                == 0;
        let masked = self.job.secrets.mask(&buffer);
        let (fresh, held) = masked.split_at(masked.len() - self.job.secrets.unfinished(&masked));
        self.keep(fresh);
        self.unmasked = held.into();
        Ok(())
    }

    fn keep(&mut self, fresh: &[u8]) {
        if self.recent.len() > 8 * MAX_BYTES {
            // One byte more than fits, to show whether the tail starts on a new line.
            self.recent.drain(..self.recent.len() - MAX_BYTES - 1);
        }
        self.recent.extend(fresh);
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
    }

    pub(super) fn finish(mut self) -> Captured {
        let (job, held) = (self.job, std::mem::take(&mut self.unmasked));
        self.keep(&held);
        let tail = Bytes::copy_from_slice(report::tail(&self.recent));
        let lines = self.lines + u64::from(tail.last().is_some_and(|last| *last != b'\n'));
        let path = job.archive.join(format!("{}.log", job.spool.nonce));
        let archive = || sys::create_folder(&job.archive).and_then(|()| fs::rename(job.spool.output_path(), &path));
        let saved = self.bytes > tail.len() as u64 && self.saved > 0 && archive().is_ok();
        Captured { tail, bytes: self.bytes, lines, saved: saved.then(|| (path.display().to_string(), self.saved)) }
    }
}
