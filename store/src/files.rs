//! A store's files: locking, atomic creation and removal. All platform code of this crate is here.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use redb::backends::{FileBackend, InMemoryBackend};
use tempfile::NamedTempFile;

use crate::error::Fault;
use crate::points::Point;
use crate::{Disk, Error};

/// How long an owner waits for readers, or for a killed owner that the kernel has not yet cleared away.
const OWNER_PATIENCE: Duration = Duration::from_millis(500);
const READER_PATIENCE: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    Own,
    Read,
}

pub(crate) fn witness_path(path: &Path) -> PathBuf {
    path.with_added_extension("head")
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Creates `folder` and its missing parents with mode 0700, so that they survive a power cut.
pub fn create_private_folder(folder: &Path) -> io::Result<()> {
    if folder.is_dir() {
        return Ok(());
    }
    create_private_folder(folder_of(folder))?;
    match DirBuilder::new().mode(0o700).create(folder) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        Ok(()) | Err(_) => File::open(folder_of(folder))?.sync_all(),
    }
}

fn lock(path: &Path, access: Access) -> Result<File, Error> {
    let opened = OpenOptions::new().read(true).write(access == Access::Own).open(path);
    let file = opened.map_err(|error| match error.kind() {
        ErrorKind::NotFound => Error::Missing { path: path.to_owned() },
        _ => Fault::Io(error).at(path),
    })?;
    let began = Instant::now();
    loop {
        let (attempt, patience) = match access {
            Access::Own => (file.try_lock(), OWNER_PATIENCE),
            Access::Read => (file.try_lock_shared(), READER_PATIENCE),
        };
        match attempt {
            // It may have been deleted while we waited for it.
            Ok(()) if file.metadata().is_ok_and(|file| file.nlink() == 0) => {
                return Err(Error::Missing { path: path.into() });
            }
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) if began.elapsed() < patience => std::thread::sleep(Duration::from_millis(1)),
            Err(TryLockError::WouldBlock) => return Err(Fault::Busy.at(path)),
            Err(TryLockError::Error(error)) => return Err(Fault::Io(error).at(path)),
        }
    }
}

/// Whether a live process owns the store at `path`.
pub fn is_owned(path: &Path) -> bool {
    File::open(path).is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

/// Deletes a store that no process has open, even one too damaged to open.
pub fn remove(path: &Path) -> Result<(), Error> {
    lock(path, Access::Own).and_then(|_owned| unlink(path))
}

pub(crate) fn unlink(path: &Path) -> Result<(), Error> {
    fs::remove_file(path).map_err(|error| Fault::Io(error).at(path))?;
    // A witness without its store is ignored.
    fs::remove_file(witness_path(path)).ok();
    Ok(())
}

/// Locks an existing store and gives a view for reading it.
pub(crate) fn open(path: &Path, access: Access) -> Result<Disk, Error> {
    let data = lock(path, access)?;
    let data = Arc::new(FileBackend::new(data));
    Ok(match File::open(witness_path(path)) {
        Ok(witness) => Disk { data, witness: Arc::new(FileBackend::new(witness)) },
        Err(_) => Disk { data, witness: Arc::new(InMemoryBackend::new()) },
    })
}

/// A disk that goes with its last handle.
pub(crate) fn scratch() -> io::Result<Disk> {
    Ok(Disk { data: Arc::new(FileBackend::new(tempfile::tempfile()?)), ..Disk::in_memory() })
}

pub(crate) fn writable_witness(path: &Path) -> io::Result<Arc<FileBackend>> {
    let mut options = OpenOptions::new();
    options.read(true).write(true).create(true).mode(0o600);
    Ok(Arc::new(FileBackend::new(options.open(witness_path(path))?)))
}

/// A locked file under a temporary name, because redb's creation is not atomic.
pub(crate) fn stage(path: &Path) -> io::Result<(NamedTempFile, Arc<FileBackend>)> {
    create_private_folder(folder_of(path))?;
    let staged = tempfile::Builder::new().prefix(".new-").tempfile_in(folder_of(path))?;
    staged.as_file().lock()?;
    Point::StoreStaged.reach();
    let data = Arc::new(FileBackend::new(staged.as_file().try_clone()?));
    Ok((staged, data))
}

/// Gives a synced, staged file its real name, unless another process took the name first.
pub(crate) fn publish(staged: NamedTempFile, path: &Path) -> Result<(), Fault> {
    Point::StoreFilled.reach();
    staged.persist_noclobber(path).map_err(|refusal| match refusal.error.kind() {
        ErrorKind::AlreadyExists => Fault::Busy,
        _ => Fault::Io(refusal.error),
    })?;
    Point::StorePublished.reach();
    Ok(())
}

pub(crate) fn sync_name(path: &Path) -> io::Result<()> {
    File::open(folder_of(path))?.sync_all()
}

/// After a failed sync Linux marks the unwritten pages clean. The next owner must not build on them.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub(crate) fn forget_cached_pages(path: &Path) {
    #[cfg(target_os = "linux")]
    if let Ok(file) = File::open(path) {
        rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed).ok();
    }
}
