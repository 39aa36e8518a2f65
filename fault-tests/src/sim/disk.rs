//! A file that keeps only what was synced, and fails when it is told to.

use std::io;
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use oncely_store::{BackendError, StorageBackend};

/// What a disk writes whole or not at all.
const SECTOR: usize = 512;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Trouble {
    /// The process is killed: this operation and all later ones never happen.
    Death,
    Full,
    WriteError,
    SyncError,
}

#[derive(Debug, Clone)]
pub(super) struct FaultyFile(Arc<Mutex<Inner>>);

#[derive(Debug, Default)]
struct Inner {
    /// What reads see.
    cache: Vec<u8>,
    durable: Vec<u8>,
    unsynced: Vec<Change>,
    armed: Option<(u32, Trouble)>,
    struck: Option<Trouble>,
}

#[derive(Debug)]
enum Change {
    Length(usize),
    Write(usize, Vec<u8>),
}

impl Change {
    fn apply(&self, file: &mut Vec<u8>) {
        match self {
            Self::Length(len) => file.resize(*len, 0),
            Self::Write(at, bytes) => {
                file.resize(file.len().max(at + bytes.len()), 0);
                file[*at..at + bytes.len()].copy_from_slice(bytes);
            }
        }
    }
}

impl FaultyFile {
    pub(super) fn new() -> Self {
        Self(Arc::default())
    }

    /// `trouble` strikes once `operations` more have gone by.
    pub(super) fn arm(&self, operations: u32, trouble: Trouble) {
        self.0.lock().unwrap().armed = Some((operations, trouble));
    }

    pub(super) fn die(&self) {
        self.0.lock().unwrap().struck.get_or_insert(Trouble::Death);
    }

    pub(super) fn is_dead(&self) -> bool {
        self.0.lock().unwrap().struck == Some(Trouble::Death)
    }

    pub(super) fn is_troubled(&self) -> bool {
        self.0.lock().unwrap().struck.is_some()
    }

    /// A power cut drops, reorders and tears what was not synced. So does a failed sync, whose pages the store
    /// has the kernel forget.
    pub(super) fn restart(&self, power_cut: bool, rng: &mut Rng) {
        let inner = &mut *self.0.lock().unwrap();
        if power_cut || inner.struck == Some(Trouble::SyncError) {
            let mut pieces = Vec::new();
            for change in inner.unsynced.drain(..) {
                match change {
                    Change::Write(at, bytes) if rng.u8(..4) == 0 => {
                        pieces.extend(
                            bytes
                                .chunks(SECTOR)
                                .enumerate()
                                .map(|(number, sector)| Change::Write(at + number * SECTOR, sector.into())),
                        );
                    }
                    whole => pieces.push(whole),
                }
            }
            let survival = [0.0, 0.5, 0.9, 1.0][rng.usize(..4)];
            pieces.retain(|_| rng.f64() < survival);
            // A file system keeps a file's length in step with the data that it has stored.
            let (lengths, mut writes): (Vec<_>, Vec<_>) =
                pieces.into_iter().partition(|piece| matches!(piece, Change::Length(_)));
            rng.shuffle(&mut writes);
            lengths.iter().chain(&writes).for_each(|piece| piece.apply(&mut inner.durable));
            inner.cache.clone_from(&inner.durable);
        }
        (inner.armed, inner.struck) = (None, None);
    }

    fn change(&self, change: Option<Change>) -> Result<(), BackendError> {
        let inner = &mut *self.0.lock().unwrap();
        match (&mut inner.armed, &change) {
            (Some((0, Trouble::SyncError)), Some(_))
            | (Some((0, Trouble::Full | Trouble::WriteError)), None)
            | (None, _) => {}
            (Some((0, trouble)), _) => drop(inner.struck.get_or_insert(*trouble)),
            (Some((left, _)), _) => *left -= 1,
        }
        let (done, result) = match (inner.struck, change) {
            (None, None) => {
                inner.unsynced.drain(..).for_each(|change| change.apply(&mut inner.durable));
                (None, Ok(()))
            }
            (None, change) => (change, Ok(())),
            (Some(Trouble::Full), Some(Change::Write(at, bytes))) if inner.armed.take().is_some() => {
                (Some(Change::Write(at, bytes[..bytes.len() / 2 / SECTOR * SECTOR].into())), Err(libc::ENOSPC))
            }
            (Some(Trouble::Full), _) => (None, Err(libc::ENOSPC)),
            (Some(_), _) => (None, Err(libc::EIO)),
        };
        inner.unsynced.extend(done.inspect(|change| change.apply(&mut inner.cache)));
        result.map_err(|code| io::Error::from_raw_os_error(code).into())
    }
}

impl StorageBackend for FaultyFile {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.0.lock().unwrap().cache.len() as u64)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let (inner, at) = (self.0.lock().unwrap(), offset as usize);
        out.copy_from_slice(inner.cache.get(at..at + out.len()).ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))?);
        Ok(())
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.change(Some(Change::Length(len as usize)))
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        self.change(None)
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.change(Some(Change::Write(offset as usize, data.into())))
    }
}
