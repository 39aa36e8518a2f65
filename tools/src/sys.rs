//! What differs between Unix systems, and all of this crate's `unsafe`.

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::OnceLock;

/// Names the machine's current boot, where the system has such a name.
pub fn boot_id() -> Option<&'static str> {
    static BOOT_ID: OnceLock<Option<String>> = OnceLock::new();
    BOOT_ID.get_or_init(|| std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()).as_deref().map(str::trim)
}

/// Opens a file in a private folder that is created on first use.
pub fn create_in(folder: &Path, name: &str) -> io::Result<std::fs::File> {
    use std::os::unix::fs::OpenOptionsExt;
    let create =
        || std::fs::OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(folder.join(name));
    create().or_else(|_| create_folder(folder).and_then(|()| create()))
}

pub(crate) fn create_folder(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Stores a path as its bytes, since serde refuses one that is not UTF-8. For `#[serde(with)]`.
#[allow(missing_docs)]
pub mod path_bytes {
    use std::ffi::OsString;
    use std::os::unix::ffi::{OsStrExt, OsStringExt};
    use std::path::{Path, PathBuf};

    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(path: &Path, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_bytes(path.as_os_str().as_bytes())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<PathBuf, D::Error> {
        Ok(OsString::from_vec(bytes::Bytes::deserialize(input)?.into()).into())
    }
}

/// Renames `from` to a name that must be free.
#[cfg(feature = "files")]
pub(crate) fn rename_new(from: &Path, to: &Path) -> io::Result<()> {
    use rustix::fs::{CWD, RenameFlags, renameat_with};
    match renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE) {
        // Network file systems lack the flag. The caller has just seen that the name is free.
        Err(rustix::io::Errno::INVAL | rustix::io::Errno::NOTSUP) => std::fs::rename(from, to),
        result => Ok(result?),
    }
}

#[cfg(feature = "bash")]
pub(crate) use keeper::*;

#[cfg(feature = "bash")]
#[allow(unsafe_code)]
mod keeper {
    use std::io::{self, IoSlice, IoSliceMut};
    use std::mem::MaybeUninit;
    use std::os::fd::{BorrowedFd, OwnedFd};
    use std::os::unix::net::UnixStream;
    use std::os::unix::process::CommandExt;
    use std::process::{Child, Command, Stdio};

    use rustix::net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    };

    use rustix::process::{Pid, WaitId, WaitIdOptions};

    /// Set in a process that is to be a keeper.
    pub(crate) const KEEPER_VARIABLE: &str = "ONCELY_KEEPER";

    /// A keeper is the host's own executable, taken over before `main`, so a host needs no helper program.
    // SAFETY: the loader calls each entry of this section once, as a C function, and ours needs no arguments.
    #[used]
    #[cfg_attr(target_vendor = "apple", unsafe(link_section = "__DATA,__mod_init_func"))]
    #[cfg_attr(not(target_vendor = "apple"), unsafe(link_section = ".init_array"))]
    static BEFORE_MAIN: extern "C" fn() = become_keeper_if_asked;

    extern "C" fn become_keeper_if_asked() {
        if std::env::var_os(KEEPER_VARIABLE).is_none() {
            return;
        }
        // SAFETY: ignoring a signal installs no handler. Rust's runtime would have done this before `main`.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
        // Not the host's name, so that `pkill oncely` spares it.
        #[cfg(target_os = "linux")]
        rustix::thread::set_name(c"keeper").ok();
        crate::bash::keeper::serve();
        std::process::exit(0);
    }

    /// Starts a keeper in a session of its own, out of reach of the terminal and of a kill of our process group.
    pub(crate) fn spawn_keeper(control: UnixStream) -> io::Result<Child> {
        // The link still works after an upgrade has replaced the file.
        let program = if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? };
        let mut command = Command::new(program);
        command.arg0("keeper").env(KEEPER_VARIABLE, "1").current_dir("/");
        command.stdin(OwnedFd::from(control)).stdout(Stdio::null()).stderr(Stdio::null());
        // SAFETY: `setsid` is async-signal-safe, and the closure neither allocates nor locks.
        unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
        command.spawn()
    }

    /// A descriptor that becomes readable when the child `pid` has exited, and leaves it unreaped.
    pub(crate) fn exit_notice(pid: Pid) -> io::Result<OwnedFd> {
        #[cfg(target_os = "linux")]
        if let Ok(notice) = rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty()) {
            return Ok(notice);
        }
        let (notice, alive) = io::pipe()?;
        std::thread::Builder::new().spawn(move || {
            let exited = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            rustix::io::retry_on_intr(|| rustix::process::waitid(WaitId::Pid(pid), exited)).ok();
            drop(alive);
        })?;
        Ok(notice.into())
    }

    /// When process `pid` started, in clock ticks since boot. With the boot id it tells a process from its pid's heirs.
    pub(crate) fn start_time(pid: u32) -> Option<u64> {
        let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
        String::from_utf8_lossy(&stat).rsplit_once(')')?.1.split_whitespace().nth(19)?.parse().ok()
    }

    /// A lock on a descriptor holds while that is in transit, even if the sender dies.
    pub(crate) fn send_descriptors(socket: &UnixStream, descriptors: [BorrowedFd; 2]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        rustix::net::sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::empty())?;
        Ok(())
    }

    /// `None` once the sender is gone.
    pub(crate) fn receive_descriptors(socket: BorrowedFd) -> Option<[OwnedFd; 2]> {
        #[cfg(target_os = "linux")]
        let flags = RecvFlags::CMSG_CLOEXEC;
        #[cfg(not(target_os = "linux"))]
        let flags = RecvFlags::empty();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        rustix::io::retry_on_intr(|| {
            rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)
        })
        .ok()?;
        let RecvAncillaryMessage::ScmRights(mut received) = control.drain().next()? else { return None };
        let descriptors = [received.next()?, received.next()?];
        #[cfg(not(target_os = "linux"))]
        for descriptor in &descriptors {
            rustix::io::fcntl_setfd(descriptor, rustix::io::FdFlags::CLOEXEC).ok()?;
        }
        Some(descriptors)
    }
}
