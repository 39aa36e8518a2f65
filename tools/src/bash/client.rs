//! The engine's side of the keeper.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::sync::Mutex;
use std::time::Duration;

use rustix::process::{Pid, Signal};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::keeper::Job;
use super::report;
use super::spool::{Note, Spool};
use crate::points::Point;
use crate::{Call, Evidence, Output, sys};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
const LOCK_POLL: Duration = Duration::from_millis(5);
/// How long the processes of a killed group may take to go.
const GROUP_PATIENCE: Duration = Duration::from_millis(250);

/// This process's keeper and the socket to it.
static KEEPER: Mutex<Option<(Child, UnixStream)>> = Mutex::new(None);

/// Gives the keeper the job. It starts nothing before [`go`], and never will if the socket is dropped.
pub(super) async fn arm(job: Job) -> io::Result<tokio::net::UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    hand_over([theirs.as_fd(), job.spool.create_locked_receipt()?.as_fd()])?;
    drop(theirs);
    Point::LockHandedOver.reach();
    ours.set_nonblocking(true)?;
    let mut socket = tokio::net::UnixStream::from_std(ours)?;
    let job = postcard::to_stdvec(&job).expect("a job encodes");
    socket.write_all(&[&(job.len() as u64).to_le_bytes()[..], &job].concat()).await?;
    Point::Armed.reach();
    Ok(socket)
}

fn hand_over(descriptors: [std::os::fd::BorrowedFd; 2]) -> io::Result<()> {
    let mut keeper = KEEPER.lock().unwrap();
    if let Some((process, control)) = &mut *keeper {
        if sys::send_descriptors(control, descriptors).is_ok() {
            return Ok(());
        }
        process.try_wait().ok();
    }
    let (control, theirs) = UnixStream::pair()?;
    let (_, control) = keeper.insert((sys::spawn_keeper(theirs)?, control));
    sys::send_descriptors(control, descriptors)
}

pub(super) async fn go(mut socket: tokio::net::UnixStream, call: Call) -> Evidence {
    let (spool, mut answer) = (Spool::of(&call), Vec::new());
    let sent = socket.write_all(&[1]).await;
    Point::GoSent.reach();
    attend(&call, socket.read_to_end(&mut answer)).await.ok();
    match spool.decode(&answer) {
        None if sent.is_err() => Evidence::NotApplied,
        None => reattach(&call).await,
        note => judge(&spool, note).await,
    }
}

/// The lock comes first: once it is free, the notes are final.
pub(super) async fn inspect(call: &Call) -> Evidence {
    let spool = Spool::of(call);
    if spool.is_locked() { Evidence::Running } else { judge(&spool, spool.last_note()).await }
}

pub(super) async fn reattach(call: &Call) -> Evidence {
    let spool = Spool::of(call);
    attend(call, async {
        while spool.is_locked() {
            tokio::time::sleep(LOCK_POLL).await;
        }
    })
    .await;
    judge(&spool, spool.last_note()).await
}

/// Waits for `end`, meanwhile showing output and passing on a cancellation.
async fn attend<T>(call: &Call, end: impl Future<Output = T>) -> T {
    let (spool, mut shown, mut cancelled) = (Spool::of(call), String::new(), false);
    tokio::pin!(end);
    loop {
        tokio::select! {
            ended = &mut end => return ended,
            () = call.cancel.cancelled(), if !cancelled => {
                cancelled = true;
                spool.request_cancel().ok();
            }
            () = tokio::time::sleep(PROGRESS_INTERVAL) => {
                if let Some(output) = spool.partial_output().ok().filter(|output| *output != shown) {
                    shown.clone_from(&output);
                    call.recorder.progress(output);
                }
            }
        }
    }
}

async fn judge(spool: &Spool, last_note: Option<Note>) -> Evidence {
    match last_note {
        Some(Note::Ended(receipt)) => return report::evidence(receipt),
        Some(Note::NeverStarted) => return Evidence::NotApplied,
        Some(Note::NoShell(why)) => {
            return Evidence::Finished(Output::error(format!(
                "Cannot start the shell {why}. The user must install it."
            )));
        }
        Some(Note::Armed { pid, start_time, boot }) if boot.is_some() && boot.as_deref() == sys::boot_id() => {
            end_group(pid, start_time).await;
        }
        Some(Note::Armed { .. }) | None => {}
    }
    Evidence::Unknown(match spool.partial_output() {
        Ok(output) if !output.is_empty() => format!("Its output up to then:\n{output}"),
        Ok(_) | Err(_) => String::new(),
    })
}

/// With its keeper dead, a command must not go on changing things after the model has checked them.
async fn end_group(pid: u32, start_time: Option<u64>) {
    // Without its leader a group cannot be told from a later one with the same id.
    let is_ours = start_time.is_some() && sys::start_time(pid) == start_time;
    let Some(group) = Pid::from_raw(pid as i32).filter(|_| is_ours) else { return };
    rustix::process::kill_process_group(group, Signal::KILL).ok();
    let gone = async {
        while rustix::process::test_kill_process_group(group).is_ok() {
            tokio::time::sleep(LOCK_POLL).await;
        }
    };
    tokio::time::timeout(GROUP_PATIENCE, gone).await.ok();
}
