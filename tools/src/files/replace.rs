//! Replacing a file so that it is wholly old or wholly new, and so that recovery can tell which.

use std::fs::{self, File, Metadata, OpenOptions, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::marker::{Marker, Phase};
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
    decide: Arc<Decide>,
}

type Decide = dyn Fn(&Call) -> Result<(Target, Replacement), Output> + Send + Sync;

/// What a file is to become.
pub(super) struct Replacement {
    /// `None` deletes it.
    pub content: Option<Vec<u8>>,
    /// `None` keeps its permission bits.
    pub mode: Option<u32>,
    /// After a deletion: how many folders above it to delete too, if they are empty.
    pub empty_folders: usize,
    /// For folders above it that have to be created, nearest first.
    pub folder_modes: Vec<u32>,
    /// The result if it succeeds, also when a later process finds that it did.
    pub done: Output,
}

impl Replacement {
    pub(super) fn new(content: Vec<u8>, done: Output) -> Self {
        Self { content: Some(content), mode: None, empty_folders: 0, folder_modes: Vec::new(), done }
    }
}

impl FileTool {
    pub(super) fn new<A: JsonSchema>(
        name: &str,
        about: &str,
        decide: impl Fn(&Call) -> Result<(Target, Replacement), Output> + Send + Sync + 'static,
    ) -> Self {
        Self {
            spec: Spec { inspectable: true, ..Spec::new::<A>(name, about, Effect::Checkable) },
            decide: Arc::new(decide),
        }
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
        let decide = self.decide.clone();
        Box::pin(blocking(move || {
            let decided = call.environment.confined(|| decide(&call));
            let (target, replacement) = decided.map_err(|error| Output::error(format!("Not run: {error}.")))??;
            target.prepare(replacement, &call)
        }))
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
    file: File,
    metadata: Metadata,
    hash: OnceLock<blake3::Hash>,
    content: Option<Bytes>,
}

impl Target {
    pub(super) fn lock(call: &Call, path: &Path, honour_read_only: bool) -> io::Result<Self> {
        if path.as_os_str().as_encoded_bytes().last().is_none_or(|last| *last == b'/') {
            return Err(io::Error::other("the path must end in a file's name"));
        }
        let (path, began) = (resolve(&locate(&call.cwd, path), MAX_LINKS)?, Instant::now());
        while let Some((mut file, metadata)) = if_present(open_regular(&path))? {
            // The rename would succeed even on a read-only file.
            if honour_read_only {
                rustix::fs::access(&path, rustix::fs::Access::WRITE_OK)?;
            }
            let busy = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
            if busy || Identity::at(&path)? != Some(Identity::of(&metadata)) {
                if began.elapsed() > LOCK_PATIENCE || call.cancel.is_cancelled() {
                    return Err(io::Error::other("another process keeps it locked; try again when that has finished"));
                }
                std::thread::sleep(Duration::from_millis(1));
                continue;
            }
            let mut content = (metadata.len() <= MAX_FILE_BYTES).then(Vec::new);
            content.as_mut().map(|content| file.read_to_end(content)).transpose()?;
            let old = Old { file, metadata, hash: OnceLock::new(), content: content.map(Bytes::from) };
            return Ok(Self { path, old: Some(old) });
        }
        Ok(Self { path, old: None })
    }

    pub(super) fn content(&self) -> io::Result<&[u8]> {
        let old = self.old.as_ref().ok_or(rustix::io::Errno::NOENT)?;
        old.content.as_deref().ok_or_else(|| io::Error::other("it is larger than 128 MiB; change it with a command"))
    }

    /// Not before it is needed, so that a file too large to edit is refused at once.
    pub(super) fn hash(&self) -> io::Result<Option<blake3::Hash>> {
        let Some(Old { file, hash: known, content, .. }) = &self.old else { return Ok(None) };
        if known.get().is_none() {
            known.set(content.as_deref().map_or_else(|| hash(file), |content| Ok(blake3::hash(content)))?).ok();
        }
        Ok(known.get().copied())
    }

    fn prepare(self, replacement: Replacement, call: &Call) -> Result<Prepared, Output> {
        let before = self.hash().map_err(|error| cannot("read", &self.path.to_string_lossy(), &error))?;
        let Self { path, old } = self;
        let Replacement { content, mode, empty_folders, folder_modes, mut done } = replacement;
        if old.as_ref().is_some_and(|old| old.metadata.nlink() > 1) {
            done.content.push(crate::Content::Text("Its other hard links keep the old content.".into()));
        }
        let new_folders = path.ancestors().skip(1).take_while(|folder| old.is_none() && !folder.exists()).count();
        let old_mode = old.as_ref().map(|old| old.metadata.mode() & 0o7777);
        let plan = Plan {
            path: path.clone(),
            before: old.as_ref().map(|old| Identity::of(&old.metadata)),
            after: content.as_deref().map(blake3::hash),
            mode: mode.or(old_mode),
            folders: if content.is_some() { new_folders } else { empty_folders },
            folder_modes,
            done,
        };
        let marker = Marker::create(call).map_err(|error| plan.failure(&error))?;
        let kept = old.as_ref().and_then(|old| old.content.clone());
        let (old_blob, blob) = kept
            .map(|kept| match call.environment.secrets.mask(&kept) {
                std::borrow::Cow::Owned(masked) => (Some(blake3::hash(&masked)), masked.into()),
                std::borrow::Cow::Borrowed(_) => (before, kept.clone()),
            })
            .unzip();
        let (old_blob, mode) = (old_blob.flatten(), old_mode.unwrap_or(0));
        let change = FileChange {
            path,
            before,
            after: plan.after,
            old_blob,
            new_blob: None,
            mode,
            new_folders,
            folder_modes: Vec::new(),
        };
        let (encoded, staged, environment) =
            (postcard::to_stdvec(&plan).expect("a plan encodes"), plan.staged(call), call.environment.clone());
        let apply = move || {
            environment
                .confined(|| plan.apply(content.as_deref(), old, &staged, &marker))
                .unwrap_or(Evidence::NotApplied)
        };
        Ok(Prepared {
            plan: encoded.into(),
            changes: vec![change],
            blobs: blob.into_iter().collect(),
            effect: Box::pin(blocking(apply)),
        })
    }
}

/// Stored in the intent: never reorder its fields.
#[derive(Serialize, Deserialize)]
struct Plan {
    #[serde(with = "sys::path_bytes")]
    path: PathBuf,
    before: Option<Identity>,
    after: Option<blake3::Hash>,
    mode: Option<u32>,
    /// How many folders above the file come or go with it.
    folders: usize,
    folder_modes: Vec<u32>,
    done: Output,
}

impl Plan {
    fn staged(&self, call: &Call) -> PathBuf {
        self.path.with_file_name(format!(".oncely-{}", call.nonce))
    }

    fn failure(&self, error: &io::Error) -> Output {
        cannot("write", &self.path.to_string_lossy(), error)
    }

    fn apply(self, content: Option<&[u8]>, old: Option<Old>, staged: &Path, marker: &Marker) -> Evidence {
        let stage = |content| self.stage(content, old.as_ref().map(|old| &old.metadata), staged);
        // On failure the staged file stays, as proof, until `release`.
        if let Err(error) = content.map_or(Ok(()), stage).and_then(|()| self.rename(staged, marker)) {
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
        if let Some(folder) = self.path.parent().filter(|_| self.folders > 0) {
            fs::create_dir_all(folder)?;
            for (folder, mode) in folder.ancestors().take(self.folders).zip(&self.folder_modes) {
                // The owner must be able to put the files back.
                fs::set_permissions(folder, std::os::unix::fs::PermissionsExt::from_mode(mode | 0o700))?;
            }
        }
        Point::FoldersCreated.reach();
        let mut file =
            OpenOptions::new().write(true).create_new(true).mode(self.mode.map_or(0o666, |_| 0o600)).open(staged)?;
        Point::FileStaged.reach();
        file.write_all(content)?;
        if let Some(old) = old {
            // Only root can give a file away, but a member can keep its group.
            let chown = |user| std::os::unix::fs::fchown(&file, user, Some(old.gid()));
            chown(Some(old.uid())).or_else(|_| chown(None)).ok();
        }
        self.mode.map_or(Ok(()), |mode| file.set_permissions(fs::Permissions::from_mode(mode)))?;
        Point::FileWritten.reach();
        file.sync_all()?;
        Point::FileSynced.reach();
        Ok(())
    }

    fn rename(&self, staged: &Path, marker: &Marker) -> io::Result<()> {
        marker.set(Phase::Renaming)?;
        Point::BeforeRename.reach();
        match (self.before, self.after) {
            (before, _) if before != Identity::at(&self.path)? => Err(io::Error::other(CHANGED)),
            (_, None) => fs::remove_file(&self.path),
            (Some(_), Some(_)) => fs::rename(staged, &self.path),
            (None, Some(_)) => sys::rename_new(staged, &self.path),
        }
    }

    /// After a deletion this first removes the folders that came with the file, as far as they are empty.
    fn sync_folders(&self) -> io::Result<()> {
        for (level, folder) in self.path.ancestors().skip(1).take(self.folders + 1).enumerate() {
            if self.after.is_some() || level == self.folders || fs::remove_dir(folder).is_err() {
                if_present(File::open(folder))?.map(|folder| folder.sync_all()).transpose()?;
            }
        }
        Ok(())
    }

    fn inspect(self, call: &Call) -> io::Result<Evidence> {
        // Whatever the finding: a second attempt would take the new folders for old ones.
        self.sync_folders()?;
        let (phase, now) = (Marker::read(call), if_present(open_regular(&self.path))?);
        let has_mode = now.as_ref().is_none_or(|(_, file)| self.mode.is_none_or(|mode| file.mode() & 0o7777 == mode));
        if has_mode && now.as_ref().map(|(file, _)| hash(file)).transpose()? == self.after {
            now.map(|(file, _)| file.sync_all()).transpose()?;
            return Ok(Evidence::Finished(self.done));
        }
        let is_locked =
            || now.as_ref().is_some_and(|(file, _)| matches!(file.try_lock(), Err(TryLockError::WouldBlock)));
        let unchanged = now.as_ref().map(|(_, metadata)| Identity::of(metadata)) == self.before;
        // Without its staged file, a rival that wakes has nothing to rename.
        if call.environment.has_rivals && phase != Some(Phase::Renamed) {
            return Ok(match (fs::remove_file(self.staged(call)), unchanged) {
                (Ok(()), true) if is_locked() => {
                    Evidence::Unknown("It was not written, and the worker that began it still has it locked.".into())
                }
                (Ok(()), true) => Evidence::NotApplied,
                (Ok(()), false) => Evidence::Finished(self.failure(&io::Error::other(CHANGED))),
                (Err(_), _) => Evidence::Unknown("The worker that began it may still write the file.".into()),
            });
        }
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
