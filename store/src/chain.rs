//! A stream is a byte log of frames: `length (u32, little-endian) | payload | blake3(previous hash | payload)`.

use serde::{Deserialize, Serialize};

use crate::{Damage, Digest, Error, Store, StreamId};

const LENGTH_BYTES: usize = 4;
const READ_AHEAD: u64 = 128 * 1024;

/// A place between two records of a stream, with the hash of all that comes before it.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    /// The number of the record before this place. Records count from 1.
    pub seq: u64,
    pub(crate) offset: u64,
    /// The chain's hash up to here.
    pub hash: Digest,
}

impl Cursor {
    /// The place before the first record.
    pub fn start(stream: StreamId) -> Self {
        Self { seq: 0, offset: 0, hash: blake3::hash(&stream.to_be_bytes()) }
    }

    /// How many bytes of the stream lie before this place.
    pub fn bytes(&self) -> u64 {
        self.offset
    }

    /// The place after `payload`, if that is the next record.
    pub fn after(&self, payload: &[u8]) -> Self {
        let hash = blake3::Hasher::new().update(self.hash.as_bytes()).update(payload).finalize();
        Self { seq: self.seq + 1, offset: self.offset + frame_size(payload.len()) as u64, hash }
    }

    /// Appends the next record's frame to `log`.
    pub(crate) fn write(&mut self, payload: &[u8], log: &mut Vec<u8>) {
        *self = self.after(payload);
        log.extend(u32::try_from(payload.len()).expect("a record is under 4 GiB").to_le_bytes());
        log.extend(payload);
        log.extend(self.hash.as_bytes());
    }

    /// Moves past the frame that `log` starts with, if it is whole and continues the chain.
    pub(crate) fn read<'a>(&mut self, log: &'a [u8]) -> Option<&'a [u8]> {
        let (payload, rest) = log[LENGTH_BYTES.min(log.len())..].split_at_checked(payload_size(log)?)?;
        let next = self.after(payload);
        rest.starts_with(next.hash.as_bytes()).then(|| {
            *self = next;
            payload
        })
    }
}

fn payload_size(log: &[u8]) -> Option<usize> {
    Some(u32::from_le_bytes(*log.first_chunk()?) as usize)
}

fn frame_size(payload: usize) -> usize {
    LENGTH_BYTES + payload + blake3::OUT_LEN
}

/// Reads a stream's records in order and checks each against the chain. Memory is bounded by the largest record.
pub struct Records {
    store: Store,
    stream: StreamId,
    cursor: Cursor,
    head: Cursor,
    buffer: Vec<u8>,
    /// Where `cursor` is in `buffer`.
    start: usize,
}

impl Records {
    pub(crate) fn new(store: Store, stream: StreamId, cursor: Cursor, head: Cursor) -> Self {
        Self { store, stream, cursor, head, buffer: Vec::new(), start: 0 }
    }

    /// The next record and the place after it, up to the head as it was when reading began.
    pub fn read(&mut self) -> Result<Option<(Cursor, &[u8])>, Error> {
        if self.cursor.offset >= self.head.offset {
            return if self.cursor == self.head { Ok(None) } else { Err(self.damaged(self.head.seq)) };
        }
        self.fill(LENGTH_BYTES)?;
        let size = frame_size(payload_size(&self.buffer[self.start..]).unwrap_or(0));
        self.fill(size)?;
        let frame = &self.buffer[self.start..];
        let Some(payload) = self.cursor.read(frame) else { return Err(self.damaged(self.cursor.seq + 1)) };
        self.start += size;
        Ok(Some((self.cursor, payload)))
    }

    fn fill(&mut self, wanted: usize) -> Result<(), Error> {
        let held = self.buffer.len() - self.start;
        if held >= wanted {
            return Ok(());
        }
        let (from, needed) = (self.cursor.offset + held as u64, self.cursor.offset + wanted as u64);
        if needed > self.head.offset {
            return Err(self.damaged(self.cursor.seq + 1));
        }
        self.buffer.drain(..self.start);
        self.start = 0;
        let until = needed.max(from + READ_AHEAD).min(self.head.offset);
        match self.store.tables(|tables| tables.read_log(self.stream, from..until, &mut self.buffer)) {
            // Damage further on is reported when its own record is reached.
            Ok(()) | Err(Error::Damaged { .. }) if self.buffer.len() >= wanted => Ok(()),
            Ok(()) | Err(Error::Damaged { .. }) => Err(self.damaged(self.cursor.seq + 1)),
            Err(error) => Err(error),
        }
    }

    fn damaged(&self, seq: u64) -> Error {
        Error::Damaged { path: self.store.path().to_owned(), damage: Damage::Record { seq } }
    }
}
