//! The side file. redb answers a damaged last commit by falling back to the one before, without a word. The
//! witness is written after each sync and is not synced itself, so it is never ahead of an intact store.

use std::io::Read;
use std::path::Path;

use bytes::Bytes;
use redb::{BackendError, StorageBackend};
use serde::{Deserialize, Serialize};

use crate::StreamId;
use crate::files::witness_path;
use crate::tables::{seal, unseal};

const DOMAIN: &[u8] = b"witness";
const MAX_BYTES: usize = 4096;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Witness {
    pub store: StreamId,
    pub commits: u64,
    /// Present only while the store is cleanly closed.
    pub closing_note: Option<Bytes>,
}

impl Witness {
    /// A missing or torn witness says nothing.
    pub(crate) fn read(file: &dyn StorageBackend) -> Option<Self> {
        let mut bytes = vec![0; MAX_BYTES.min(file.len().ok()? as usize)];
        file.read(0, &mut bytes).ok()?;
        unseal(DOMAIN, &bytes)
    }

    pub(crate) fn write(&self, file: &dyn StorageBackend) -> Result<(), BackendError> {
        let bytes = seal(DOMAIN, self);
        if file.len()? < bytes.len() as u64 {
            file.set_len(bytes.len() as u64)?;
        }
        file.write(0, &bytes)
    }
}

/// The note of a cleanly closed store that has one stream, at the cost of one small read.
/// On `None`, open the store to get the note.
pub fn closing_note(path: &Path) -> Option<Bytes> {
    let mut bytes = [0; MAX_BYTES];
    let len = std::fs::File::open(witness_path(path)).ok()?.read(&mut bytes).ok()?;
    unseal::<Witness>(DOMAIN, &bytes[..len])?.closing_note
}
