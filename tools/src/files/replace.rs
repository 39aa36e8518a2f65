//! Replacing a file so that it is wholly old or wholly new, and so that recovery can tell which.

use std::fs::{self, File, Metadata, OpenOptions, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bytes::Bytes;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{MAX_LINKS, blocking, cannot, locate, open_regular, resolve};
use crate::points::Point;
use crate::{BoxFuture, Call, Effect, Evidence, FileChange, Output, Prepared, Spec, Tool, sys};

/// A larger file cannot be edited, and is not kept for undo when it is overwritten.
const MAX_FILE_BYTES: u64 = 128 << 20;
const LOCK_PATIENCE: Duration = Duration::from_secs(10);
const CHANGED: &str = "something else changed it in the meantime, so nothing was written. Read it again first";

/// A tool whose effect is to replace one file.
pub(super) struct FileTool {
    spec: Spec,
    prepare: fn(&Call) -> Result<Prepared, Output>,
}

impl FileTool {
    pub(super) fn new<A: JsonSchema>(name: &str, about: &str, prepare: fn(&Call) -> Result<Prepared, Output>) -> Self {
        Self { spec: Spec { inspectable: true, ..Spec::new::<A>(name, about, Effect::Checkable) }, prepare }
    }
}

impl Tool for FileTool {
    fn spec(&self) -> &Spec {
        &self.spec
    }

    fn subjects(&self, call: &Call) -> Vec<crate::Subject> {
        super::path_subjects(call)
    }

    fn prepare(&self, call: Call) -> BoxFuture<'_, Result<Prepared, Output>> {
        let prepare = self.prepare;
        Box::pin(blocking(move || prepare(&call)))
    }

    fn inspect(&self, call: Call, plan: Bytes) -> BoxFuture<'_, Evidence> {
        Box::pin(blocking(move || {
            let plan = postcard::from_bytes::<Plan>(&plan).map_err(io::Error::other);
            let evidence = plan.and_then(|plan| plan.inspect(&call));
            evidence.unwrap_or_else(|error| Evidence::Unknown(format!("The file cannot be examined: {error}.")))
        }))
    }

    fn release(&self, call: &Call, plan: &[u8]) {
        if let Ok(plan) = postcard::from_bytes::<Plan>(plan) {
            fs::remove_file(plan.staged(call)).ok();
        }
        fs::remove_file(call.spool.join(Marker::name(call))).ok();
    }
}

/// Tells a file from a later one with the same content, such as a user's revert.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Identity {
    inode: u64,
    changed: (i64, i64),
    size: u64,
}

impl Identity {
    fn of(metadata: &Metadata) -> Self {
        Self { inode: metadata.ino(), changed: (metadata.ctime(), metadata.ctime_nsec()), size: metadata.len() }
    }

    fn at(path: &Path) -> io::Result<Option<Self>> {
        Ok(if_present(fs::symlink_metadata(path))?.as_ref().map(Self::of))
    }
}

fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

fn hash(file: &File) -> io::Result<blake3::Hash> {
    Ok(blake3::Hasher::new().update_reader(file)?.finalize())
}

/// A file about to be replaced.
pub(super) struct Target {
    path: PathBuf,
    old: Option<Old>,
}

struct Old {
    /// Locked, so that other sessions wait until the replacement is in place.
    _file: File,
    metadata: Metadata,
    hash: blake3::Hash,
    content: Option<Bytes>,
}

impl Target {
    pub(super) fn lock(call: &Call, path: &str) -> io::Result<Self> {
        if path.is_empty() || path.ends_with('/') {
            return Err(io::Error::other("the path must end in a file's name"));
        }
        let (path, began) = (resolve(&locate(&call.cwd, path), MAX_LINKS)?, Instant::now());
        while let Some((mut file, metadata)) = if_present(open_regular(&path))? {
            // The rename would succeed even on a read-only file.
            rustix::fs::access(&path, rustix::fs::Access::WRITE_OK)?;
            let busy = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
            if busy || Identity::at(&path)? != Some(Identity::of(&metadata)) {
                if began.elapsed() > LOCK_PATIENCE || call.cancel.is_cancelled() {
                    return Err(io::Error::other("another process keeps it locked; try again when that has finished"));
                }
                std::thread::sleep(Duration::from_millis(1));
                continue;
            }
            let (hash, content) = if metadata.len() > MAX_FILE_BYTES {
                (hash(&file)?, None)
            } else {
                let mut content = Vec::new();
                file.read_to_end(&mut content)?;
                (blake3::hash(&content), Some(content.into()))
            };
            return Ok(Self { path, old: Some(Old { _file: file, metadata, hash, content }) });
        }
        Ok(Self { path, old: None })
    }

    pub(super) fn content(&self) -> io::Result<&[u8]> {
        let old = self.old.as_ref().ok_or(rustix::io::Errno::NOENT)?;
        old.content.as_deref().ok_or_else(|| io::Error::other("it is larger than 128 MiB; change it with a command"))
    }

    /// Plans the replacement. `done` is the result if it succeeds, also when a later process finds that it did.
    pub(super) fn replace_with(self, content: Vec<u8>, mut done: Output, call: &Call) -> Result<Prepared, Output> {
        let Self { path, old } = self;
        if old.as_ref().is_some_and(|old| old.metadata.nlink() > 1) {
            done.content.push(crate::Content::Text("Its other hard links keep the old content.".into()));
        }
        let plan = Plan {
            before: old.as_ref().map(|old| Identity::of(&old.metadata)),
            after: blake3::hash(&content),
            new_folders: path.ancestors().skip(1).take_while(|folder| old.is_none() && !folder.exists()).count(),
            path: path.clone(),
            done,
        };
        let marker = Marker::create(call).map_err(|error| plan.failure(&error))?;
        let blobs: Vec<Bytes> = old.iter().filter_map(|old| old.content.clone()).collect();
        let (before, mode) =
            (old.as_ref().map(|old| old.hash), old.as_ref().map_or(0, |old| old.metadata.mode() & 0o7777));
        let staged = plan.staged(call);
        Ok(Prepared {
            plan: postcard::to_stdvec(&plan).expect("a plan encodes").into(),
            changes: vec![FileChange { path, before, after: Some(plan.after), kept: !blobs.is_empty(), mode }],
            blobs,
            effect: Box::pin(blocking(move || plan.apply(&content, old, &staged, &marker))),
        })
    }
}

/// Stored in the intent: never reorder its fields.
#[derive(Serialize, Deserialize)]
struct Plan {
    #[serde(with = "sys::path_bytes")]
    path: PathBuf,
    before: Option<Identity>,
    after: blake3::Hash,
    new_folders: usize,
    done: Output,
}

impl Plan {
    fn staged(&self, call: &Call) -> PathBuf {
        self.path.with_file_name(format!(".oncely-{}", call.nonce))
    }

    fn failure(&self, error: &io::Error) -> Output {
        cannot("write", &self.path.to_string_lossy(), error)
    }

    fn apply(self, content: &[u8], old: Option<Old>, staged: &Path, marker: &Marker) -> Evidence {
        let old_metadata = old.as_ref().map(|old| &old.metadata);
        // On failure the staged file stays, as proof, until `release`.
        if let Err(error) = self.stage(content, old_metadata, staged).and_then(|()| self.rename(staged, marker)) {
            return Evidence::Finished(self.failure(&error));
        }
        Point::AfterRename.reach();
        marker.set(Phase::Renamed).ok();
        Point::BeforeFolderSync.reach();
        match self.sync_folders() {
            Ok(()) => Evidence::Finished(self.done),
            Err(error) => {
                Evidence::Unknown(format!("The file was replaced, but its folder cannot be synced: {error}."))
            }
        }
    }

    fn stage(&self, content: &[u8], old: Option<&Metadata>, staged: &Path) -> io::Result<()> {
        if let Some(folder) = self.path.parent().filter(|_| self.new_folders > 0) {
            fs::create_dir_all(folder)?;
        }
        Point::FoldersCreated.reach();
        let mode = if old.is_some() { 0o600 } else { 0o666 };
        let mut file = OpenOptions::new().write(true).create_new(true).mode(mode).open(staged)?;
        Point::FileStaged.reach();
        file.write_all(content)?;
        if let Some(old) = old {
            // Only root can give a file away, but a member can keep its group.
            let chown = |user| std::os::unix::fs::fchown(&file, user, Some(old.gid()));
            chown(Some(old.uid())).or_else(|_| chown(None)).ok();
            file.set_permissions(old.permissions())?;
        }
        Point::FileWritten.reach();
        file.sync_all()?;
        Point::FileSynced.reach();
        Ok(())
    }

    fn rename(&self, staged: &Path, marker: &Marker) -> io::Result<()> {
        marker.set(Phase::Renaming)?;
        Point::BeforeRename.reach();
        match self.before {
            before if before != Identity::at(&self.path)? => Err(io::Error::other(CHANGED)),
            Some(_) => fs::rename(staged, &self.path),
            None => sys::rename_new(staged, &self.path),
        }
    }

    fn sync_folders(&self) -> io::Result<()> {
        for folder in self.path.ancestors().skip(1).take(self.new_folders + 1) {
            if_present(File::open(folder))?.map(|folder| folder.sync_all()).transpose()?;
        }
        Ok(())
    }

    fn inspect(self, call: &Call) -> io::Result<Evidence> {
        // Whatever the finding: a second attempt would take the new folders for old ones.
        self.sync_folders()?;
        let (phase, now) = (Marker::read(call), if_present(open_regular(&self.path))?);
        if let Some((file, _)) = &now
            && hash(file)? == self.after
        {
            file.sync_all()?;
            return Ok(Evidence::Finished(self.done));
        }
        let unchanged = now.map(|(_, metadata)| Identity::of(&metadata)) == self.before;
        let never_renamed = phase == Some(Phase::Planned) || self.staged(call).exists();
        Ok(match (phase, never_renamed, unchanged) {
            (Some(Phase::Renamed), ..) => Evidence::Finished(self.done),
            (_, true, true) => Evidence::NotApplied,
            (_, true, false) => Evidence::Finished(self.failure(&io::Error::other(CHANGED))),
            // That a file is missing proves nothing: it may have been written and then deleted.
            (_, false, true) if self.before.is_some() => Evidence::NotApplied,
            (_, false, _) => Evidence::Unknown("The file is neither as it was nor as this call would leave it.".into()),
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Planned = 1,
    Renaming,
    Renamed,
}

/// Says how far an attempt got, whatever has happened to the file since. It is not synced, so it is believed only
/// within the boot that wrote it.
struct Marker(File);

impl Marker {
    fn name(call: &Call) -> String {
        format!("{}.marker", call.nonce)
    }

    fn create(call: &Call) -> io::Result<Self> {
        let mut file = sys::create_in(&call.spool, &Self::name(call))?;
        file.write_all(&[&[Phase::Planned as u8], sys::boot_id().unwrap_or_default().as_bytes()].concat())?;
        Ok(Self(file))
    }

    fn set(&self, phase: Phase) -> io::Result<()> {
        self.0.write_all_at(&[phase as u8], 0)
    }

    fn read(call: &Call) -> Option<Phase> {
        let bytes = fs::read(call.spool.join(Self::name(call))).ok()?;
        let written = bytes.strip_suffix(sys::boot_id()?.as_bytes())?;
        [Phase::Planned, Phase::Renaming, Phase::Renamed].into_iter().find(|phase| written == [*phase as u8])
    }
}
