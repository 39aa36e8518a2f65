//! The storage under a store, and the two views of it that redb is given.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use redb::backends::InMemoryBackend;
use redb::{BackendError, StorageBackend};

const PAGE: u64 = 4096;

/// The two files of a store. Tests put faulty ones here.
#[derive(Debug, Clone)]
pub struct Disk {
    /// The redb file.
    pub data: Arc<dyn StorageBackend>,
    /// The small side file that remembers how far `data` was synced.
    pub witness: Arc<dyn StorageBackend>,
}

impl Disk {
    /// An empty disk that lasts as long as its clones.
    pub fn in_memory() -> Self {
        Self { data: Arc::new(InMemoryBackend::new()), witness: Arc::new(InMemoryBackend::new()) }
    }
}

/// Writes through. It offers redb no locks, since the store holds its own for longer than redb has the file open.
#[derive(Debug)]
pub(crate) struct Direct {
    pub data: Arc<dyn StorageBackend>,
    /// Off while a new file has no name yet, when nothing depends on the order of its writes.
    pub syncing: Arc<AtomicBool>,
}

impl StorageBackend for Direct {
    fn len(&self) -> Result<u64, BackendError> {
        self.data.len()
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.data.read(offset, out)
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.data.set_len(len)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        if self.syncing.load(Relaxed) { self.data.sync_data() } else { Ok(()) }
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.data.write(offset, data)
    }
}

/// Keeps writes in memory, so that redb can repair a crashed file for reading without changing it.
#[derive(Debug)]
pub(crate) struct Overlay {
    base: Arc<dyn StorageBackend>,
    changes: Mutex<Changes>,
    /// Once set, all IO fails, which is the only way to keep redb from committing as it closes.
    pub retired: Arc<AtomicBool>,
}

#[derive(Debug)]
struct Changes {
    len: u64,
    /// How much of the base still shows: what was cut off reads as zeros if the file grows again.
    base_len: u64,
    pages: HashMap<u64, Vec<u8>>,
}

impl Overlay {
    pub(crate) fn new(base: Arc<dyn StorageBackend>) -> Result<Self, BackendError> {
        let len = base.len()?;
        Ok(Self {
            base,
            retired: Arc::default(),
            changes: Mutex::new(Changes { len, base_len: len, pages: HashMap::new() }),
        })
    }

    fn changes(&self) -> io::Result<MutexGuard<'_, Changes>> {
        if self.retired.load(Relaxed) { Err(io::ErrorKind::Other.into()) } else { Ok(self.changes.lock().unwrap()) }
    }

    fn read_base(&self, base_len: u64, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let (shown, beyond) = out.split_at_mut(base_len.saturating_sub(offset).min(out.len() as u64) as usize);
        beyond.fill(0);
        if shown.is_empty() { Ok(()) } else { self.base.read(offset, shown) }
    }
}

/// Splits a byte range by page: the page's number, the range within the page, and the range within the buffer.
fn pieces(offset: u64, len: usize) -> impl Iterator<Item = (u64, std::ops::Range<usize>, std::ops::Range<usize>)> {
    let end = offset + len as u64;
    (offset / PAGE..end.div_ceil(PAGE)).map(move |page| {
        let (from, to) = (offset.max(page * PAGE), end.min((page + 1) * PAGE));
        let relative_to = |origin: u64| (from - origin) as usize..(to - origin) as usize;
        (page, relative_to(page * PAGE), relative_to(offset))
    })
}

impl StorageBackend for Overlay {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.changes.lock().unwrap().len)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let changes = self.changes()?;
        if offset.saturating_add(out.len() as u64) > changes.len {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "a page lies past the end of the file").into());
        }
        self.read_base(changes.base_len, offset, out)?;
        for (page, in_page, in_buffer) in pieces(offset, out.len()) {
            if let Some(changed) = changes.pages.get(&page) {
                out[in_buffer].copy_from_slice(&changed[in_page]);
            }
        }
        Ok(())
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        let mut changes = self.changes()?;
        (changes.len, changes.base_len) = (len, changes.base_len.min(len));
        changes.pages.retain(|page, _| page * PAGE < len);
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        let mut changes = self.changes()?;
        for (page, in_page, in_buffer) in pieces(offset, data.len()) {
            let mut bytes = changes.pages.remove(&page).unwrap_or_default();
            if bytes.is_empty() {
                bytes.resize(PAGE as usize, 0);
                self.read_base(changes.base_len, page * PAGE, &mut bytes)?;
            }
            bytes[in_page].copy_from_slice(&data[in_buffer]);
            changes.pages.insert(page, bytes);
        }
        Ok(())
    }
}
