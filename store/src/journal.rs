use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::watch;

use crate::{Cursor, Error, Store, StreamId};

/// What to commit along with some records. All of it is in the same transaction as they are.
#[derive(Debug, Default)]
pub struct Batch {
    /// Content to keep under its blake3 hash, once per stream.
    pub blobs: Vec<Bytes>,
    /// Replaces the stream's note: a small summary that can be listed without reading records.
    pub note: Option<Bytes>,
    /// Replaces the stream's checkpoint: a cache of whatever the records up to here add up to.
    pub checkpoint: Option<Bytes>,
}

/// How soon a batch should be committed.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Urgency {
    /// Someone is waiting for it.
    Now,
    /// Within a few milliseconds, so that what follows can share its sync.
    Soon,
}

/// Proof that a stream is on disk up to some record. Only a finished commit makes one.
#[derive(Debug, Clone, Copy)]
pub struct Synced(Cursor);

impl Synced {
    /// Whether record `seq` and all before it are on disk.
    pub fn covers(&self, seq: u64) -> bool {
        seq <= self.0.seq
    }
}

type Progress = Result<Cursor, Error>;

/// One stream's share of the next transaction.
pub(crate) struct Queued {
    pub stream: StreamId,
    /// The place after `log`.
    pub cursor: Cursor,
    pub log: Vec<u8>,
    pub blobs: Vec<Bytes>,
    pub note: Option<Bytes>,
    pub checkpoint: Option<(Cursor, Bytes)>,
    pub progress: watch::Sender<Progress>,
    /// Keeps the stream from being claimed again while its committed head is out of date.
    pub _claim: Arc<()>,
}

/// The only appender of one stream.
pub struct Journal {
    store: Store,
    stream: StreamId,
    cursor: Cursor,
    /// Frames that `push` made and `submit` has not yet queued.
    log: Vec<u8>,
    progress: watch::Sender<Progress>,
    committed: watch::Receiver<Progress>,
    claim: Arc<()>,
}

impl Journal {
    pub(crate) fn new(store: Store, stream: StreamId, cursor: Cursor, claim: Arc<()>) -> Self {
        let (progress, committed) = watch::channel(Ok(cursor));
        Self { store, stream, cursor, log: Vec::new(), progress, committed, claim }
    }

    /// The place after the last record pushed, committed or not.
    pub fn cursor(&self) -> Cursor {
        self.cursor
    }

    /// Adds a record to the next [`submit`](Self::submit) and gives the place after it.
    pub fn push(&mut self, payload: &[u8]) -> Cursor {
        self.cursor.write(payload, &mut self.log);
        self.cursor
    }

    /// Queues the pushed records and `batch` for one transaction, without waiting.
    pub fn submit(&mut self, batch: Batch, urgency: Urgency) {
        let queued = self.queued(batch);
        self.store.shared().enqueue([queued], urgency);
    }

    /// Submits to several journals of one store, so that all of it is committed or none.
    pub fn submit_together<'a>(all: impl IntoIterator<Item = (&'a mut Self, Batch)>, urgency: Urgency) {
        let (stores, queued): (Vec<_>, Vec<_>) =
            all.into_iter().map(|(journal, batch)| (journal.store.clone(), journal.queued(batch))).unzip();
        if let Some(store) = stores.first() {
            assert!(stores.iter().all(|other| std::ptr::eq(other.shared(), store.shared())), "they share a store");
            store.shared().enqueue(queued, urgency);
        }
    }

    fn queued(&mut self, batch: Batch) -> Queued {
        Queued {
            stream: self.stream,
            cursor: self.cursor,
            log: std::mem::take(&mut self.log),
            blobs: batch.blobs,
            note: batch.note,
            checkpoint: batch.checkpoint.map(|checkpoint| (self.cursor, checkpoint)),
            progress: self.progress.clone(),
            _claim: self.claim.clone(),
        }
    }

    /// Bytes of records that are not yet on disk. A caller that outruns the disk should [`flush`](Self::flush).
    pub fn backlog(&self) -> u64 {
        self.committed.borrow().as_ref().map_or(0, |committed| self.cursor.offset - committed.offset)
    }

    /// Waits until record `seq` is on disk. Cancel-safe.
    pub async fn synced(&mut self, seq: u64) -> Result<Synced, Error> {
        let reached = self.committed.wait_for(|progress| !matches!(progress, Ok(cursor) if cursor.seq < seq)).await;
        reached.expect("the journal holds a sender").clone().map(Synced)
    }

    /// Makes what has been submitted [`Urgency::Now`].
    pub fn hurry(&self) {
        if self.backlog() > 0 {
            self.store.shared().hurry();
        }
    }

    /// Commits every submitted record at once and waits for it.
    pub async fn flush(&mut self) -> Result<Synced, Error> {
        self.hurry();
        self.synced(self.cursor.seq).await
    }
}
