//! The files of one attempt, and the notes that the keeper leaves in them.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::output::MAX_BYTES;
use crate::points::Point;
use crate::{Call, Nonce, sys};

const RECEIPT: &str = "receipt";
const OUTPUT: &str = "out";
const CANCEL: &str = "cancel";

/// A later version of the engine may read these: add variants last and never reorder fields.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Note {
    /// The shell that will run the command, and leads its process group.
    Armed {
        pid: u32,
        start_time: Option<u64>,
        boot: Option<String>,
    },
    NeverStarted,
    NoShell(String),
    Ended(Receipt),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Receipt {
    pub ending: Ending,
    pub output: Captured,
    pub duration: Duration,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Ending {
    Exited(i32),
    /// By a signal that the keeper did not send.
    Signalled(i32),
    TimedOut(Duration),
    Cancelled,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Captured {
    /// What fits within the limits of a result.
    pub tail: Bytes,
    pub bytes: u64,
    pub lines: u64,
    /// If `tail` is not everything: the file that holds the output's start, and how many bytes of it.
    pub saved: Option<(String, u64)>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Spool {
    #[serde(with = "sys::path_bytes")]
    folder: PathBuf,
    pub nonce: Nonce,
}

impl Spool {
    pub(super) fn of(call: &Call) -> Self {
        Self { folder: call.spool.to_path_buf(), nonce: call.nonce }
    }

    fn name(&self, kind: &str) -> String {
        format!("{}.{kind}", self.nonce)
    }

    fn path(&self, kind: &str) -> PathBuf {
        self.folder.join(self.name(kind))
    }

    /// Whoever holds this file open is alive and answers for the attempt.
    pub(super) fn create_locked_receipt(&self) -> io::Result<File> {
        let file = sys::create_in(&self.folder, &self.name(RECEIPT))?;
        file.lock().map(|()| file)
    }

    pub(super) fn is_locked(&self) -> bool {
        File::open(self.path(RECEIPT)).is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    /// The checksum covers the nonce, so a note of another attempt is no note at all.
    pub(super) fn encode(&self, note: &Note) -> Vec<u8> {
        let body = postcard::to_stdvec(note).expect("a note encodes");
        postcard::to_stdvec(&(self.checksum(&body), Bytes::from(body))).expect("bytes encode")
    }

    /// The last of the intact notes that `bytes` starts with.
    pub(super) fn decode(&self, mut bytes: &[u8]) -> Option<Note> {
        let mut last = None;
        while let Ok(((checksum, body), rest)) = postcard::take_from_bytes::<(blake3::Hash, &[u8])>(bytes)
            && checksum == self.checksum(body)
        {
            (last, bytes) = (postcard::from_bytes(body).ok(), rest);
        }
        last
    }

    fn checksum(&self, body: &[u8]) -> blake3::Hash {
        blake3::Hasher::new().update(&self.nonce.0).update(body).finalize()
    }

    pub(super) fn last_note(&self) -> Option<Note> {
        self.decode(&fs::read(self.path(RECEIPT)).ok()?)
    }

    pub(super) fn create_output(&self) -> io::Result<File> {
        sys::create_in(&self.folder, &self.name(OUTPUT))
    }

    pub(super) fn output_path(&self) -> PathBuf {
        self.path(OUTPUT)
    }

    /// The end of the output so far.
    pub(super) fn partial_output(&self) -> io::Result<String> {
        let (mut file, mut bytes) = (File::open(self.path(OUTPUT))?, Vec::new());
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(2 * MAX_BYTES as u64)))?;
        file.take(2 * MAX_BYTES as u64).read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(super::report::tail(&bytes)).into_owned())
    }

    /// A file, because the keeper may belong to an engine that is gone.
    pub(super) fn request_cancel(&self) -> io::Result<()> {
        sys::create_in(&self.folder, &self.name(CANCEL)).map(drop)
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.path(CANCEL).exists()
    }

    pub(super) fn delete(&self) {
        fs::remove_file(self.path(RECEIPT)).ok();
        Point::MidSpoolDeletion.reach();
        fs::remove_file(self.path(OUTPUT)).ok();
        fs::remove_file(self.path(CANCEL)).ok();
    }
}
