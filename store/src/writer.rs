//! Group commit: the queue that journals fill, and the one writer that drains it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, RwLock};
use std::time::Duration;

use tempfile::NamedTempFile;

use crate::disk::Direct;
use crate::error::{Fault, guarded};
use crate::journal::Queued;
use crate::points::Point;
use crate::segment::Mirror;
use crate::tables::{Meta, Tables};
use crate::witness::Witness;
use crate::{Disk, Error, StreamId, Urgency, files};

/// How long a batch that nobody waits for stays queued, in the hope of sharing a sync.
const LINGER: Duration = Duration::from_millis(3);
/// Up to this size, walking the file on open is cheaper than quick-repair's second sync on every commit.
const SMALL_FILE: u64 = 32 << 20;

pub(crate) struct Shared {
    pub path: PathBuf,
    /// `None` until a new store's first commit, and once closed.
    pub tables: RwLock<Option<Arc<Tables>>>,
    queue: Mutex<Queue>,
    wake: Condvar,
}

#[derive(Default)]
struct Queue {
    streams: BTreeMap<StreamId, Queued>,
    urgent: bool,
    /// Why nothing more is accepted.
    refusal: Option<Error>,
}

impl Shared {
    pub(crate) fn new(path: PathBuf, tables: Option<Tables>) -> Arc<Self> {
        Arc::new(Self {
            path,
            tables: RwLock::new(tables.map(Arc::new)),
            queue: Mutex::default(),
            wake: Condvar::new(),
        })
    }

    pub(crate) fn enqueue(&self, batches: impl IntoIterator<Item = Queued>, urgency: Urgency) {
        let mut queue = self.queue.lock().unwrap();
        if let Some(refusal) = &queue.refusal {
            return batches.into_iter().for_each(|next| drop(next.progress.send_replace(Err(refusal.clone()))));
        }
        let wake = queue.streams.is_empty() || urgency == Urgency::Now;
        queue.urgent |= urgency == Urgency::Now;
        for mut next in batches {
            match queue.streams.get_mut(&next.stream) {
                Some(queued) => {
                    queued.checkpoint = next.checkpoint.or(queued.checkpoint.take());
                    queued.note = next.note.or(queued.note.take());
                    queued.blobs.append(&mut next.blobs);
                    queued.log.append(&mut next.log);
                    queued.cursor = next.cursor;
                }
                None => drop(queue.streams.insert(next.stream, next)),
            }
        }
        drop(queue);
        if wake {
            self.wake.notify_one();
        }
    }

    pub(crate) fn hurry(&self) {
        let mut queue = self.queue.lock().unwrap();
        queue.urgent = !queue.streams.is_empty();
        self.wake.notify_one();
    }

    pub(crate) fn refusal(&self) -> Option<Error> {
        self.queue.lock().unwrap().refusal.clone()
    }

    /// Refuses further batches. The writer commits those that it has and stops.
    pub(crate) fn refuse(&self, why: Error) {
        self.queue.lock().unwrap().refusal.get_or_insert(why);
        self.wake.notify_one();
    }
}

/// What the writer starts from. It touches no file before its first commit, so a store that is only read,
/// or that turns out to be damaged, stays as it was.
pub(crate) enum Origin {
    NewFile,
    File(Disk),
    Custom(Disk),
    /// A working copy, which is never synced.
    Scratch(Disk),
}

struct Open {
    disk: Disk,
    tables: Arc<Tables>,
    meta: Meta,
}

/// Commits what journals have queued. A store runs one on a thread; a simulation steps it by hand.
pub struct Writer {
    shared: Arc<Shared>,
    origin: Origin,
    open: Option<Open>,
    failed: bool,
    pub(crate) mirror: Option<Mirror>,
}

impl Writer {
    pub(crate) fn new(shared: Arc<Shared>, origin: Origin) -> Self {
        Self { shared, origin, open: None, failed: false, mirror: None }
    }

    pub(crate) fn run(mut self) {
        loop {
            let shared = &self.shared;
            let idle = |queue: &mut Queue| queue.streams.is_empty() && queue.refusal.is_none();
            let mut queue = shared.wake.wait_while(shared.queue.lock().unwrap(), idle).unwrap();
            if queue.streams.is_empty() {
                drop(queue);
                return self.close();
            }
            // Opening is slow enough to be worth starting at once.
            if self.open.is_some() {
                let patient = |queue: &mut Queue| !queue.urgent && queue.refusal.is_none();
                queue = shared.wake.wait_timeout_while(queue, LINGER, patient).unwrap().0;
            }
            drop(queue);
            self.commit_queued();
        }
    }

    /// Commits all that is queued in one transaction and tells the journals. Returns whether there was anything.
    pub fn commit_queued(&mut self) -> bool {
        let mut queued = Vec::new();
        if self.shared.queue.lock().unwrap().streams.is_empty() {
            return false;
        }
        let result = guarded(|| self.commit(&mut queued)).map_err(|fault| fault.at(&self.shared.path));
        if let Err(error) = &result {
            // The commit may be on disk or not, so nothing may be built on it.
            self.failed = true;
            self.shared.refuse(error.clone());
            queued.extend(self.take_queued());
            files::forget_cached_pages(&self.shared.path);
        }
        for queued in queued {
            let (progress, cursor) = (queued.progress.clone(), queued.cursor);
            drop(queued);
            progress.send_modify(|progress| *progress = result.clone().map(|()| cursor));
        }
        true
    }

    fn take_queued(&self) -> Vec<Queued> {
        let mut queue = self.shared.queue.lock().unwrap();
        queue.urgent = false;
        std::mem::take(&mut queue.streams).into_values().collect()
    }

    fn commit(&mut self, queued: &mut Vec<Queued>) -> Result<(), Fault> {
        let first = self.open.is_none();
        let staged = if first { self.open_for_writing()? } else { None };
        *queued = self.take_queued();
        let _span = tracing::debug_span!("commit", streams = queued.len()).entered();
        self.mirror.as_mut().map(|mirror| mirror.ship(queued)).transpose()?;
        let (path, open) = (&self.shared.path, self.open.as_mut().expect("just opened"));
        open.tables.commit(&mut open.meta, queued, open.disk.data.len()? > SMALL_FILE)?;
        if open.meta.commits == 1 {
            *self.shared.tables.write().unwrap() = Some(open.tables.clone());
        }
        if let Some(staged) = staged {
            files::publish(staged, path)?;
            open.disk.witness = files::writable_witness(path)?;
        }
        // An earlier owner may have died between publishing the name and syncing it.
        if first && matches!(self.origin, Origin::NewFile | Origin::File(_)) {
            files::sync_name(path)?;
        }
        Point::StoreCommitted.reach();
        // A witness that lags is still true.
        open.witness(None).write(&*open.disk.witness).ok();
        Ok(())
    }

    fn open_for_writing(&mut self) -> Result<Option<NamedTempFile>, Fault> {
        let path = &self.shared.path;
        let (disk, staged) = match &self.origin {
            Origin::NewFile => {
                let (staged, data) = files::stage(path)?;
                (Disk { data, ..Disk::in_memory() }, Some(staged))
            }
            Origin::File(disk) => (Disk { witness: files::writable_witness(path)?, ..disk.clone() }, None),
            Origin::Custom(disk) | Origin::Scratch(disk) => (disk.clone(), None),
        };
        let len = disk.data.len()?;
        let is_durable = !matches!(self.origin, Origin::Scratch(_));
        let syncing = Arc::new(AtomicBool::new(is_durable && staged.is_none()));
        // Readers wait, since their view is of pages that are about to change.
        let mut slot = self.shared.tables.write().unwrap();
        // Checked, because a damaged allocator state would hand out pages that hold records.
        let backend = Direct { data: disk.data.clone(), syncing: syncing.clone() };
        let tables = Arc::new(guarded(|| Tables::open(backend, len > 0 && len <= SMALL_FILE))?);
        syncing.store(is_durable, Relaxed);
        let meta = if len == 0 { Meta::default() } else { guarded(|| tables.meta())? };
        let view = if len == 0 { None } else { slot.replace(tables.clone()) };
        drop((slot, view));
        let open = self.open.insert(Open { disk, tables, meta });
        if Witness::read(&*open.disk.witness).is_some_and(|witness| witness.closing_note.is_some()) {
            // The note is about to go stale, and a power cut must not bring it back.
            open.witness(None).write(&*open.disk.witness)?;
            open.disk.witness.sync_data()?;
        }
        Ok(staged)
    }

    fn close(self) {
        if let Some(open) = &self.open
            && !self.failed
            && open.meta.streams == 1
            && let Ok(Some(head)) = guarded(|| open.tables.head(open.meta.id))
        {
            open.witness(Some(head.note)).write(&*open.disk.witness).ok();
        }
    }
}

impl Open {
    fn witness(&self, closing_note: Option<bytes::Bytes>) -> Witness {
        Witness { store: self.meta.id, commits: self.meta.commits, closing_note }
    }
}
