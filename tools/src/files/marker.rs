//! How far each attempt to replace a file got, whatever has happened to that file since. It is not synced, so it is
//! believed only within the boot that wrote it. A run's attempts share one log, since making a file costs far more.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;

use crate::{Call, sys};

/// The current log and the one before it. Only the newest few attempts are ever asked about.
const LOGS: [&str; 2] = ["markers", "markers.old"];
const MAX_LOG_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    Planned = 1,
    Renaming,
    Renamed,
}

pub(super) struct Marker {
    log: File,
    attempt: String,
}

fn name_of(call: &Call, boot: &str) -> String {
    format!("\n{} {boot} ", call.nonce)
}

impl Marker {
    pub(super) fn create(call: &Call) -> io::Result<Self> {
        let [current, old] = LOGS.map(|name| call.spool.join(name));
        let open = || File::options().append(true).create(true).mode(0o600).open(&current);
        let mut log = open().or_else(|_| sys::create_folder(&call.spool).and_then(|()| open()))?;
        if log.metadata()?.len() > MAX_LOG_BYTES {
            log = fs::rename(&current, old).and_then(|()| open())?;
        }
        let marker = Self { log, attempt: name_of(call, sys::boot_id().unwrap_or_default()) };
        marker.set(Phase::Planned).map(|()| marker)
    }

    pub(super) fn set(&self, phase: Phase) -> io::Result<()> {
        (&self.log).write_all(format!("{}{}", self.attempt, phase as u8).as_bytes())
    }

    pub(super) fn read(call: &Call) -> Option<Phase> {
        let attempt = name_of(call, sys::boot_id()?);
        let log = LOGS.map(|name| fs::read(call.spool.join(name)).unwrap_or_default()).concat();
        let has = |phase: &Phase| memchr::memmem::find(&log, format!("{attempt}{}", *phase as u8).as_bytes()).is_some();
        [Phase::Renamed, Phase::Renaming, Phase::Planned].into_iter().find(has)
    }
}
