//! A commit as bytes, for a store whose durable copy is somewhere else.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::error::Fault;
use crate::journal::Queued;
use crate::tables::{seal, unseal};
use crate::{Cursor, StreamId};

/// Makes a segment durable under its number. If that number is taken, it must fail with
/// [`AlreadyExists`](io::ErrorKind::AlreadyExists): that is what stops an owner who has been replaced.
pub type Ship = Box<dyn FnMut(u64, Vec<u8>) -> io::Result<()> + Send>;

/// Stored: never reorder its fields.
#[derive(Serialize, Deserialize)]
struct Piece {
    stream: StreamId,
    cursor: Cursor,
    log: Bytes,
    blobs: Vec<Bytes>,
    note: Option<Bytes>,
}

pub(crate) struct Mirror {
    pub next: u64,
    pub ship: Ship,
}

impl Mirror {
    pub(crate) fn ship(&mut self, queued: &[Queued]) -> Result<(), Fault> {
        let piece = |Queued { stream, cursor, log, blobs, note, .. }: &Queued| Piece {
            stream: *stream,
            cursor: *cursor,
            log: log.clone().into(),
            blobs: blobs.clone(),
            note: note.clone(),
        };
        match (self.ship)(self.next, seal(&self.next.to_be_bytes(), &Vec::from_iter(queued.iter().map(piece)))) {
            Ok(()) => self.next += 1,
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Err(Fault::Busy),
            Err(error) => return Err(Fault::Io(error)),
        }
        Ok(())
    }
}

pub(crate) fn decode(number: u64, segment: &[u8]) -> Result<impl Iterator<Item = Queued> + use<>, Fault> {
    let pieces: Vec<Piece> = unseal(&number.to_be_bytes(), segment)
        .ok_or_else(|| Fault::structure(format_args!("segment {number} fails its checksum")))?;
    Ok(pieces.into_iter().map(|Piece { stream, cursor, log, blobs, note }| {
        let (log, progress) = (log.into(), watch::Sender::new(Ok(cursor)));
        Queued { stream, cursor, log, blobs, note, checkpoint: None, progress, _claim: Arc::default() }
    }))
}
