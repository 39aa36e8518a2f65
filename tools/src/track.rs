//! Finding out which workspace files a command changed, by comparing the tree before and after it.
//!
//! The first scan of a run copies each file into a pack in the spool. Later scans add only what has changed, so the
//! pack is a log from which a new process can rebuild the tree as it was before any command.

use std::collections::{HashMap, HashSet};
use std::fs::{File, Metadata};
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::files::blocking;
use crate::{BoxFuture, Call, Evidence, FileChange, Output, Prepared, Spec, Subject, Tool, sys};

const PACK: &str = "tracked.pack";
/// A larger file's changes are recorded, but its content is not kept.
const MAX_KEPT_BYTES: u64 = 16 << 20;
/// The most content that one command's changes add to the journal.
const MAX_JOURNALED_BYTES: u64 = 256 << 20;
/// File times are this coarse, so a file that changed this recently may change again and look the same.
const CLOCK_GRAIN: Duration = Duration::from_millis(20);

/// Wraps a tool so that the files which each call changes are journaled, for audit and undo.
///
/// Ignore files are honoured and `.git` is left out. Only regular files are seen. Whatever else changes a file while
/// a call runs, or before it is recovered, is put down to that call.
pub struct Tracked<T> {
    tool: T,
    /// By spool, since a tool can serve several sessions.
    trees: Arc<Mutex<HashMap<Arc<Path>, Tree>>>,
    excluded: Arc<[PathBuf]>,
}

impl<T: Tool> Tracked<T> {
    /// Tracks `tool`, leaving out the `excluded` folders, such as a state folder inside the workspace.
    pub fn new(tool: T, excluded: Vec<PathBuf>) -> Self {
        Self { tool, trees: Arc::default(), excluded: excluded.into() }
    }

    /// Scans. With a mark from before a call, it also reports what has changed since.
    fn scan(&self, call: Call, since: Option<Mark>) -> impl Future<Output = io::Result<Mark>> + use<T> {
        let (trees, excluded, length) = (self.trees.clone(), self.excluded.clone(), since.map(|mark| mark.length));
        blocking(move || {
            let known = trees.lock().unwrap().remove(&call.spool).filter(|tree| tree.is_at(length));
            let mut tree = known.map_or_else(|| Tree::load(&call, length), Ok)?;
            let before = tree.update(&call, &excluded)?;
            since.inspect(|mark| tree.report(before, mark.time, &call));
            // The file system's own clock, which lags the system's.
            let time = sys::create_in(&call.spool, "tracked.time")?.metadata()?.modified()?;
            let (mark, mut trees) = (Mark { length: tree.length, time }, trees.lock().unwrap());
            trees.retain(|_, tree| tree.is_at(None));
            trees.insert(call.spool.clone(), tree);
            Ok(mark)
        })
    }
}

/// The pack's length and the time just before a call. It follows the wrapped tool's own plan in the intent.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Mark {
    length: u64,
    time: SystemTime,
}

async fn then_scan(mut evidence: Evidence, scan: impl Future<Output = io::Result<Mark>>) -> Evidence {
    if !matches!(evidence, Evidence::NotApplied | Evidence::Running)
        && let Err(error) = scan.await
        && let Evidence::Finished(output) | Evidence::Cancelled(output) = &mut evidence
    {
        output.content.push(crate::Content::Text(format!("[Its changes to files were not recorded: {error}.]")));
    }
    evidence
}

/// A call that began before tracking was turned on has no mark.
fn split(plan: &[u8]) -> (Option<Mark>, Bytes) {
    postcard::from_bytes(plan).map_or((None, Bytes::copy_from_slice(plan)), |(plan, mark)| (Some(mark), plan))
}

impl<T: Tool + 'static> Tool for Tracked<T> {
    fn spec(&self) -> &Spec {
        self.tool.spec()
    }

    fn subjects(&self, call: &Call) -> Vec<Subject> {
        self.tool.subjects(call)
    }

    fn prepare(&self, call: Call) -> BoxFuture<'_, Result<Prepared, Output>> {
        Box::pin(async move {
            let Prepared { plan, changes, blobs, effect } = self.tool.prepare(call.clone()).await?;
            let untracked =
                |error| Output::error(format!("Not run: the workspace's files cannot be recorded first: {error}."));
            let mark = self.scan(call.clone(), None).await.map_err(untracked)?;
            let (plan, after) =
                (postcard::to_stdvec(&(plan, mark)).expect("a plan encodes").into(), self.scan(call, Some(mark)));
            Ok(Prepared { plan, changes, blobs, effect: Box::pin(async { then_scan(effect.await, after).await }) })
        })
    }

    fn inspect(&self, call: Call, plan: Bytes) -> BoxFuture<'_, Evidence> {
        let (mark, plan) = split(&plan);
        Box::pin(async move { then_scan(self.tool.inspect(call.clone(), plan).await, self.scan(call, mark)).await })
    }

    fn reattach(&self, call: Call, plan: Bytes) -> BoxFuture<'_, Evidence> {
        let (mark, plan) = split(&plan);
        Box::pin(async move { then_scan(self.tool.reattach(call.clone(), plan).await, self.scan(call, mark)).await })
    }

    fn release(&self, call: &Call, plan: &[u8]) {
        self.tool.release(call, &split(plan).1);
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Stamp {
    inode: u64,
    changed: (i64, i64),
    size: u64,
    mode: u32,
}

impl Stamp {
    fn of(metadata: &Metadata) -> Self {
        let changed = (metadata.ctime(), metadata.ctime_nsec());
        Self { inode: metadata.ino(), changed, size: metadata.len(), mode: metadata.mode() & 0o7777 }
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Version {
    stamp: Stamp,
    /// Whether an unchanged stamp means unchanged content.
    settled: bool,
    hash: blake3::Hash,
    /// Where its masked content is in the pack, its length and its hash.
    content: Option<(u64, u64, blake3::Hash)>,
}

/// In the pack each follows the two `u64` lengths of its content and itself, and that content. No version means gone.
#[derive(Serialize, Deserialize)]
struct Entry {
    #[serde(with = "sys::path_bytes")]
    path: PathBuf,
    version: Option<Version>,
    /// The permission bits, if it is a folder.
    folder: Option<u32>,
}

struct Tree {
    pack: File,
    length: u64,
    files: HashMap<PathBuf, Version>,
    /// The permission bits that each folder was last seen with.
    folders: HashMap<PathBuf, u32>,
}

impl Tree {
    /// Whether its pack still exists, and has this length if one is given.
    fn is_at(&self, length: Option<u64>) -> bool {
        self.pack.metadata().is_ok_and(|pack| pack.nlink() > 0) && length.is_none_or(|length| length == self.length)
    }

    /// The tree when the pack had length `until`. With none, a new and empty pack.
    fn load(call: &Call, until: Option<u64>) -> io::Result<Self> {
        if until.is_none() {
            sys::create_in(&call.spool, PACK)?;
        }
        let pack = File::options().read(true).append(true).open(call.spool.join(PACK))?;
        let (length, mut files, mut reader) = (until.unwrap_or(0), HashMap::new(), BufReader::new(&pack));
        let mut folders = HashMap::new();
        while reader.stream_position()? < length {
            let (mut sizes, mut bytes) = ([[0; 8]; 2], Vec::new());
            reader.read_exact(sizes.as_flattened_mut())?;
            reader.seek_relative(i64::from_le_bytes(sizes[0]))?;
            reader.by_ref().take(u64::from_le_bytes(sizes[1])).read_to_end(&mut bytes)?;
            let Entry { path, version, folder } = postcard::from_bytes(&bytes).map_err(io::Error::other)?;
            folders.extend(folder.map(|mode| (path.clone(), mode)));
            match version {
                Some(version) => files.insert(path, version),
                None => files.remove(&path),
            };
        }
        pack.set_len(length)?;
        Ok(Self { pack, length, files, folders })
    }

    /// Brings the tree up to date, and gives the earlier version of each file that may have changed.
    fn update(&mut self, call: &Call, excluded: &[PathBuf]) -> io::Result<Vec<(PathBuf, Option<Version>)>> {
        let mut suspects = self.suspects(&call.cwd.canonicalize()?, excluded);
        suspects.sort();
        let (mut out, mut before) = (BufWriter::with_capacity(1 << 20, &self.pack), Vec::new());
        for path in suspects {
            let ((mut version, content), old) = (read(&path, call).unzip(), self.files.remove(&path));
            let mut content = content.flatten();
            match (&mut version, &old) {
                (Some(new), Some(old)) if new.hash == old.hash => (new.content, content) = (old.content, None),
                (Some(new), _) => {
                    new.content =
                        content.as_ref().map(|content| (self.length + 16, content.len() as u64, blake3::hash(content)))
                }
                (None, _) => {}
            }
            let folder = version
                .is_none()
                .then(|| path.symlink_metadata().ok().filter(Metadata::is_dir))
                .flatten()
                .map(|folder| Stamp::of(&folder).mode);
            self.folders.extend(folder.map(|mode| (path.clone(), mode)));
            let entry = Entry { path, version, folder };
            let parts = [content.unwrap_or_default(), postcard::to_stdvec(&entry).expect("an entry encodes")];
            let sizes = parts.each_ref().map(|part| part.len() as u64);
            [sizes.map(u64::to_le_bytes).as_flattened(), &parts[0], &parts[1]]
                .into_iter()
                .try_for_each(|bytes| out.write_all(bytes))?;
            self.length += 16 + sizes[0] + sizes[1];
            self.files.extend(entry.version.map(|version| (entry.path.clone(), version)));
            before.push((entry.path, old));
        }
        out.flush().map(|()| before)
    }

    /// The files that are new, gone, or not certainly as they were.
    fn suspects(&self, root: &Path, excluded: &[PathBuf]) -> Vec<PathBuf> {
        let excluded = excluded.to_vec();
        let mut walk = ignore::WalkBuilder::new(root);
        walk.hidden(false).require_git(false).filter_entry(move |entry| {
            entry.file_name() != ".git" && !excluded.iter().any(|folder| folder == entry.path())
        });
        let (seen, fresh) = (Mutex::new(HashSet::with_capacity(self.files.len())), Mutex::new(Vec::new()));
        walk.build_parallel().run(|| {
            Box::new(|entry| {
                if let Some(entry) =
                    entry.ok().filter(|entry| entry.file_type().is_some_and(|kind| kind.is_file() || kind.is_dir()))
                {
                    let stamp = entry.metadata().ok().map(|metadata| Stamp::of(&metadata));
                    let is_known_folder = || {
                        entry.file_type().is_some_and(|kind| kind.is_dir())
                            && self.folders.get(entry.path()).copied() == stamp.map(|stamp| stamp.mode)
                    };
                    match self.files.get(entry.path()).filter(|known| known.settled && Some(known.stamp) == stamp) {
                        None if is_known_folder() => {}
                        Some(known) => drop(seen.lock().unwrap().insert(std::ptr::from_ref(known).addr())),
                        None => fresh.lock().unwrap().push(entry.into_path()),
                    }
                }
                ignore::WalkState::Continue
            })
        });
        let (seen, mut suspects) = (seen.into_inner().unwrap(), fresh.into_inner().unwrap());
        suspects.retain(|path| !self.files.contains_key(path));
        // This includes files that have only become ignored, which are therefore not taken for deleted.
        suspects.extend(
            self.files
                .iter()
                .filter(|(_, known)| !seen.contains(&std::ptr::from_ref(*known).addr()))
                .map(|(path, _)| path.clone()),
        );
        suspects
    }

    fn report(&self, before: Vec<(PathBuf, Option<Version>)>, since: SystemTime, call: &Call) {
        let (mut changes, mut blobs, mut room) = (Vec::new(), Vec::new(), MAX_JOURNALED_BYTES);
        let mut keep = |version: Option<&Version>| {
            let (at, length, hash) = version?.content?;
            let mut content = vec![0; length as usize];
            room = room.checked_sub(length)?;
            self.pack.read_exact_at(&mut content, at).ok().filter(|()| blake3::hash(&content) == hash)?;
            blobs.push(content.into());
            Some(hash)
        };
        let displaced: HashSet<_> = before.iter().filter_map(|(_, old)| Some(old.as_ref()?.stamp.inode)).collect();
        for (path, old) in before {
            let (old, new) = (old.as_ref(), self.files.get(&path));
            let [was, is] = [old, new].map(|version| version.map(|version| (version.hash, version.stamp.mode)));
            let folders = || path.ancestors().skip(1).take_while(|folder| **folder != *call.cwd);
            let predates = |path: &Path| path.metadata().and_then(|file| file.created()).is_ok_and(|born| born < since);
            // An old file in a new place came with a folder that was moved. Otherwise it was there all along and has
            // only stopped being ignored, which is not the command's to undo.
            let untouched = new.filter(|new| old.is_none() && changed_at(new.stamp) < since);
            let was_moved = |folder: &Path| {
                let is_known = untouched.is_some_and(|file| displaced.contains(&file.stamp.inode));
                folder.metadata().is_ok_and(|it| {
                    changed_at(Stamp::of(&it)) >= since && (is_known || it.modified().is_ok_and(|at| at < since))
                })
            };
            let moved = untouched.map_or(Some(0), |_| folders().position(was_moved).map(|at| at + 1));
            if let Some(moved) = moved.filter(|_| was != is) {
                let new_folders =
                    moved + folders().skip(moved).take_while(|folder| old.is_none() && !predates(folder)).count();
                let folder_modes = folders()
                    .take_while(|folder| !folder.is_dir())
                    .map_while(|folder| self.folders.get(folder).copied())
                    .collect();
                let ((before, mode), after) = (was.unzip(), is.map(|(hash, _)| hash));
                changes.push(FileChange {
                    path,
                    before,
                    after,
                    old_blob: keep(old),
                    new_blob: keep(new),
                    mode: mode.unwrap_or(0),
                    new_folders,
                    folder_modes,
                });
            }
        }
        if !changes.is_empty() {
            call.recorder.changed(changes, blobs);
        }
    }
}

fn changed_at(stamp: Stamp) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::new(stamp.changed.0.max(0) as u64, stamp.changed.1 as u32)
}

/// The file's version and its masked content, or `None` if it is gone or cannot be read.
fn read(path: &Path, call: &Call) -> Option<(Version, Option<Vec<u8>>)> {
    let (mut file, metadata) = crate::files::open_regular(path).ok().filter(|_| !path.is_symlink())?;
    let (stamp, mut content) = (Stamp::of(&metadata), Vec::new());
    let settled = changed_at(stamp).elapsed().is_ok_and(|age| age > CLOCK_GRAIN);
    if metadata.len() > MAX_KEPT_BYTES {
        return Some((
            Version { stamp, settled, hash: blake3::Hasher::new().update_reader(file).ok()?.finalize(), content: None },
            None,
        ));
    }
    file.read_to_end(&mut content).ok()?;
    Some((
        Version { stamp, settled, hash: blake3::hash(&content), content: None },
        Some(call.environment.secrets.mask(&content).into_owned()),
    ))
}
