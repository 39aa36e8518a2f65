use std::cell::Cell;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};

use crate::Digest;

const EXIT_DAMAGED: i32 = 6;

/// Why a store could not be opened, read or written.
#[derive(Debug, Clone, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error("{} is open in another process", path.display())]
    Busy { path: PathBuf },
    #[error("{} does not exist", path.display())]
    Missing { path: PathBuf },
    #[error("{} has store format {found}, which this version cannot read; upgrade Oncely", path.display())]
    NewerFormat { path: PathBuf, found: u32 },
    #[error("{} is damaged: {damage}", path.display())]
    Damaged { path: PathBuf, damage: Damage },
    /// After a failed commit the store refuses all writes: reopen it to learn what reached the disk.
    #[error("cannot use {}: {source}", path.display())]
    Io { path: PathBuf, source: Arc<io::Error> },
    #[error("{} is not open for writing", path.display())]
    Closed { path: PathBuf },
}

/// What is wrong with a damaged store.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[allow(missing_docs)]
pub enum Damage {
    #[error("record {seq} is missing or fails its checksum")]
    Record { seq: u64 },
    #[error("blob {digest} is missing or fails its checksum")]
    Blob { digest: Digest },
    #[error("it ends at commit {found}, but commit {synced} was synced; the last records are lost")]
    Rewound { found: u64, synced: u64 },
    #[error("it is not an intact store ({0})")]
    Structure(String),
}

/// An [`Error`] that does not yet know its path.
#[derive(Debug)]
pub(crate) enum Fault {
    Busy,
    NewerFormat(u32),
    Damaged(Damage),
    Io(io::Error),
}

impl Fault {
    pub(crate) fn structure(what: impl ToString) -> Self {
        Self::Damaged(Damage::Structure(what.to_string()))
    }

    pub(crate) fn at(self, path: &Path) -> Error {
        let path = path.to_owned();
        match self {
            Self::Busy => Error::Busy { path },
            Self::NewerFormat(found) => Error::NewerFormat { path, found },
            Self::Damaged(damage) => Error::Damaged { path, damage },
            Self::Io(source) => Error::Io { path, source: Arc::new(source) },
        }
    }
}

impl<E: Into<redb::Error>> From<E> for Fault {
    fn from(error: E) -> Self {
        use io::ErrorKind::{InvalidData, InvalidInput, UnexpectedEof};
        match error.into() {
            // These are reads that a broken page pointer sent astray.
            redb::Error::Io(error) if matches!(error.kind(), InvalidData | InvalidInput | UnexpectedEof) => {
                Self::structure(error)
            }
            redb::Error::Io(error) => Self::Io(error),
            error @ redb::Error::PreviousIo => Self::Io(io::Error::other(error.to_string())),
            error => Self::structure(error),
        }
    }
}

/// Runs redb code. redb trusts the pages that it reads and can panic on a damaged one, so a panic is damage.
pub(crate) fn guarded<T>(work: impl FnOnce() -> Result<T, Fault>) -> Result<T, Fault> {
    // The number of panics so far, while this thread is in here.
    thread_local!(static GUARDED: Cell<Option<u32>> = const { Cell::new(None) });
    static SILENCE: Once = Once::new();
    // The hook cannot be changed while unwinding, which is when a dropped store may get here.
    if !std::thread::panicking() {
        SILENCE.call_once(|| {
            let report = panic::take_hook();
            panic::set_hook(Box::new(move |info| match GUARDED.replace(GUARDED.get().map(|panics| panics + 1)) {
                None => report(info),
                Some(0) => {}
                // A panic while unwinding cannot be caught, and an abort would have a supervisor start us again.
                Some(_) => {
                    eprintln!(
                        "a store is damaged: redb cannot parse one of its pages; verify the store, and salvage it"
                    );
                    std::process::exit(EXIT_DAMAGED)
                }
            }));
        });
    }
    let outer = GUARDED.replace(Some(0));
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    GUARDED.set(outer);
    result.unwrap_or_else(|_| Err(Fault::structure("a page cannot be parsed")))
}
