use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;

use bytes::Bytes;

use crate::error::{Fault, guarded};
use crate::files::{self, Access};
use crate::segment::{self, Mirror};
use crate::tables::Tables;
use crate::witness::Witness;
use crate::writer::{Origin, Shared};
use crate::{Cursor, Damage, Digest, Disk, Error, Head, Journal, Records, Ship, StreamId, Urgency, Writer};

const MEMORY: &str = ":memory:";
const CUSTOM: &str = ":disk:";
const RESTORED_AT_ONCE: u64 = 256;

/// A handle on one store. Clones share it; dropping the last one commits what is queued and closes the file.
#[derive(Clone)]
pub struct Store(Arc<Inner>);

struct Inner {
    shared: Arc<Shared>,
    thread: Mutex<Option<JoinHandle<()>>>,
    claims: Mutex<HashMap<StreamId, Weak<()>>>,
}

impl Store {
    /// Owns a new store at `path`. This returns at once: the file appears, whole, with the first commit.
    /// If another process creates it first, that commit fails with [`Error::Busy`].
    pub fn create(path: impl Into<PathBuf>) -> Self {
        Self::threaded(Shared::new(path.into(), None), Origin::NewFile)
    }

    /// Owns the store at `path` until it is closed or the process dies.
    pub fn open(path: impl Into<PathBuf>) -> Result<Self, Error> {
        let path = path.into();
        let disk = files::open(&path, Access::Own)?;
        let tables = view(&disk, false).map_err(|fault| fault.at(&path))?;
        Ok(Self::threaded(Shared::new(path, Some(tables)), Origin::File(disk)))
    }

    /// [`open`](Self::open) if `path` exists, else [`create`](Self::create).
    pub fn open_or_create(path: impl Into<PathBuf>) -> Result<Self, Error> {
        match Self::open(path) {
            Err(Error::Missing { path }) => Ok(Self::create(path)),
            opened => opened,
        }
    }

    /// Opens a store that has no owner for reading. Nothing in it changes, even if it needs repair after a crash.
    pub fn read_only(path: impl Into<PathBuf>) -> Result<Self, Error> {
        Self::reader(path.into(), false)
    }

    /// Like [`read_only`](Self::read_only), but first checks every page against redb's checksums.
    pub fn read_only_checked(path: impl Into<PathBuf>) -> Result<Self, Error> {
        Self::reader(path.into(), true)
    }

    /// A store that is gone with its last handle.
    pub fn in_memory() -> Self {
        Self::threaded(Shared::new(MEMORY.into(), None), Origin::Custom(Disk::in_memory()))
    }

    /// A store whose durable copy is elsewhere: the `segments` so far, numbered from 0, and one more for each commit,
    /// which counts only once `ship` has taken it. Nothing is put at `path`, which gives its name and its folder.
    pub fn mirrored(
        path: impl Into<PathBuf>,
        segments: impl IntoIterator<Item = std::io::Result<Bytes>>,
        ship: Ship,
    ) -> Result<Self, Error> {
        let (shared, mut next) = (Shared::new(path.into(), None), 0);
        let scratch = files::scratch().map_err(|error| Fault::Io(error).at(&shared.path))?;
        let mut writer = Writer::new(shared.clone(), Origin::Scratch(scratch));
        for bytes in segments {
            let pieces = bytes.map_err(Fault::Io).and_then(|bytes| segment::decode(next, &bytes));
            shared.enqueue(pieces.map_err(|fault| fault.at(&shared.path))?, Urgency::Soon);
            next += 1;
            if next.is_multiple_of(RESTORED_AT_ONCE) {
                writer.commit_queued();
            }
        }
        writer.commit_queued();
        writer.mirror = Some(Mirror { next, ship });
        shared.refusal().map_or_else(|| Ok(Self::run_by(writer, shared.clone())), Err)
    }

    /// Why the store takes no more commits, if it does not.
    pub fn refusal(&self) -> Option<Error> {
        self.0.shared.refusal()
    }

    /// A store on `disk`, new if that is empty, which commits only when the returned [`Writer`] is told to.
    pub fn on_disk(disk: Disk) -> Result<(Self, Writer), Error> {
        let path = PathBuf::from(CUSTOM);
        let tables = match disk.data.len() {
            Ok(0) => None,
            _ => Some(view(&disk, false).map_err(|fault| fault.at(&path))?),
        };
        let shared = Shared::new(path, tables);
        Ok((Self::new(shared.clone(), None), Writer::new(shared, Origin::Custom(disk))))
    }

    fn reader(path: PathBuf, check: bool) -> Result<Self, Error> {
        let tables = view(&files::open(&path, Access::Read)?, check).map_err(|fault| fault.at(&path))?;
        let shared = Shared::new(path.clone(), Some(tables));
        shared.refuse(Error::Closed { path });
        Ok(Self::new(shared, None))
    }

    fn threaded(shared: Arc<Shared>, origin: Origin) -> Self {
        Self::run_by(Writer::new(shared.clone(), origin), shared)
    }

    fn run_by(writer: Writer, shared: Arc<Shared>) -> Self {
        match std::thread::Builder::new().name("oncely-writer".into()).spawn(|| writer.run()) {
            Ok(thread) => Self::new(shared, Some(thread)),
            Err(error) => {
                shared.refuse(Fault::Io(error).at(&shared.path));
                Self::new(shared, None)
            }
        }
    }

    fn new(shared: Arc<Shared>, thread: Option<JoinHandle<()>>) -> Self {
        Self(Arc::new(Inner { shared, thread: Mutex::new(thread), claims: Mutex::default() }))
    }

    /// Where the store is, or a name in colons if it is not a file.
    pub fn path(&self) -> &Path {
        &self.0.shared.path
    }

    /// Where files that belong with the store go: its own folder, or the temporary one if it is not a file.
    pub fn folder(&self) -> PathBuf {
        let is_file = ![MEMORY, CUSTOM].map(Path::new).contains(&self.path());
        let file = std::path::absolute(self.path()).ok().filter(|_| is_file);
        file.and_then(|file| file.parent().map(Path::to_owned)).unwrap_or_else(std::env::temp_dir)
    }

    /// The committed end of every stream.
    pub fn heads(&self) -> Result<Vec<Head>, Error> {
        self.tables(Tables::heads)
    }

    /// The committed end of `stream`, if it has one.
    pub fn head(&self, stream: StreamId) -> Result<Option<Head>, Error> {
        self.tables(|tables| tables.head(stream))
    }

    /// The committed records of `stream` after `from`.
    pub fn records(&self, stream: StreamId, from: Cursor) -> Result<Records, Error> {
        Ok(Records::new(self.clone(), stream, from, self.end(stream)?))
    }

    /// The content that `stream` stored under `digest`.
    pub fn blob(&self, stream: StreamId, digest: Digest) -> Result<Vec<u8>, Error> {
        let content = self.tables(|tables| tables.blob(stream, digest).map(Some))?;
        content.ok_or_else(|| Fault::Damaged(Damage::Blob { digest }).at(self.path()))
    }

    /// The stream's last intact checkpoint and the place that it was taken at.
    pub fn checkpoint(&self, stream: StreamId) -> Result<Option<(Cursor, Bytes)>, Error> {
        self.tables(|tables| tables.checkpoint(stream))
    }

    /// Claims `stream`, new or old, for appending. It is [`Error::Busy`] while another journal has it.
    pub fn journal(&self, stream: StreamId) -> Result<Journal, Error> {
        let mut claims = self.0.claims.lock().unwrap();
        if claims.get(&stream).is_some_and(|claim| claim.strong_count() > 0) {
            return Err(Fault::Busy.at(self.path()));
        }
        // Only when the map is about to grow, so that the cost is constant.
        if claims.len() == claims.capacity() {
            claims.retain(|_, claim| claim.strong_count() > 0);
        }
        let claim = Arc::new(());
        claims.insert(stream, Arc::downgrade(&claim));
        Ok(Journal::new(self.clone(), stream, self.end(stream)?, claim))
    }

    /// Commits what is queued and releases the file, whatever handles remain.
    pub fn close(&self) {
        self.0.close();
    }

    /// Deletes the store's files. Only its owner may.
    pub fn delete(self) -> Result<(), Error> {
        if self.0.shared.refusal().is_some() {
            return Err(Error::Closed { path: self.path().into() });
        }
        files::unlink(self.path())
    }

    fn end(&self, stream: StreamId) -> Result<Cursor, Error> {
        Ok(self.head(stream)?.map_or(Cursor::start(stream), |head| head.cursor))
    }

    pub(crate) fn shared(&self) -> &Shared {
        &self.0.shared
    }

    /// Reads from the tables. A store without a commit has nothing in it.
    pub(crate) fn tables<T: Default>(&self, read: impl FnOnce(&Tables) -> Result<T, Fault>) -> Result<T, Error> {
        match &*self.0.shared.tables.read().unwrap() {
            Some(tables) => guarded(|| read(tables)).map_err(|fault| fault.at(self.path())),
            None if self.0.shared.refusal().is_some() => Err(Error::Closed { path: self.path().to_owned() }),
            None => Ok(T::default()),
        }
    }
}

impl Inner {
    fn close(&self) {
        self.shared.refuse(Error::Closed { path: self.shared.path.clone() });
        if let Some(thread) = self.thread.lock().unwrap().take() {
            thread.join().ok();
        }
        self.shared.tables.write().unwrap().take();
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.close();
    }
}

/// Opens `disk` without writing to it, and checks that it holds every commit that was ever synced.
fn view(disk: &Disk, check: bool) -> Result<Tables, Fault> {
    guarded(|| {
        if disk.data.len()? == 0 {
            return Err(Fault::structure("the file is empty"));
        }
        // A killed owner's last commit may be in the page cache only. A read-only mount has nothing to sync.
        disk.data.sync_data().ok();
        let tables = Tables::view(disk.data.clone(), check)?;
        let meta = tables.meta()?;
        match Witness::read(&*disk.witness) {
            Some(witness) if witness.store == meta.id && witness.commits > meta.commits => {
                Err(Fault::Damaged(Damage::Rewound { found: meta.commits, synced: witness.commits }))
            }
            Some(_) | None => Ok(tables),
        }
    })
}
