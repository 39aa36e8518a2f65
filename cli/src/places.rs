//! Where sessions are kept: one folder per workspace, and in it one store per session.

use std::collections::HashSet;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use oncely_engine::{Listing, Uuid};

use crate::config::Home;
use crate::reader::Source;
use crate::{Error, Result, text};

const EXTENSION: &str = "redb";
pub(crate) const SERVER_STORE: &str = "server/server.redb";
/// Starts the name of a session that workers run. Such a name is also its [`Place::path`].
pub(crate) const CLUSTER: &str = "cluster:";

/// A store, and which of its sessions is meant if it has several.
#[derive(Debug, Clone)]
pub(crate) struct Place {
    pub path: PathBuf,
    pub id: Option<Uuid>,
}

pub(crate) struct Listed {
    pub path: PathBuf,
    pub listing: Listing,
    /// Whether a process owns it.
    pub driven: bool,
    pub is_sub_agent: bool,
}

impl Listed {
    /// The sessions of one store.
    pub(crate) fn all(path: &Path, listings: Vec<Listing>, driven: bool) -> Vec<Self> {
        let ids: HashSet<_> = listings.iter().map(|listing| Some(listing.header.id)).collect();
        let listed = |listing: Listing| Self {
            path: path.into(),
            is_sub_agent: ids.contains(&listing.header.parent),
            listing,
            driven,
        };
        listings.into_iter().map(listed).collect()
    }

    pub(crate) fn place(&self) -> Place {
        Place { path: self.path.clone(), id: Some(self.listing.header.id) }
    }
}

pub(crate) fn only_with_parent(child: &oncely_engine::Header) -> Error {
    let parent = text::short(child.parent.unwrap_or_default());
    Error::Usage(format!("this is a sub-agent, which is only a part of session {parent}; give the command to that"))
}

pub(crate) fn in_cluster(session: Option<&str>) -> Option<&str> {
    session?.strip_prefix(CLUSTER)
}

/// A file name that is readable, safe, and different for different names even where case does not count.
fn slug(readable: &str, identity: &[u8]) -> String {
    let readable: String =
        readable.chars().take(32).map(|c| if c.is_ascii_alphanumeric() || c == '_' { c } else { '-' }).collect();
    format!("{}-{}", readable.trim_start_matches('-'), &blake3::hash(identity).to_hex()[..16])
        .trim_start_matches('-')
        .into()
}

pub(crate) fn folder_of(home: &Home, cwd: &Path) -> Result<PathBuf> {
    Ok(home.sessions()?.join(slug(&cwd.file_name().unwrap_or_default().to_string_lossy(), cwd.as_os_str().as_bytes())))
}

/// The file of a session in workspace `cwd`, whether or not it exists.
pub(crate) fn path_for(home: &Home, cwd: &Path, name: Option<&str>, id: Uuid) -> Result<PathBuf> {
    let stem = name.map_or_else(|| id.to_string(), |name| slug(name, name.as_bytes()));
    Ok(folder_of(home, cwd)?.join(stem).with_added_extension(EXTENSION))
}

/// The store of `oncely serve`, which holds sessions of any workspace.
pub(crate) fn server_store(home: &Home) -> Result<PathBuf> {
    Ok(home.sessions()?.join(SERVER_STORE))
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn stores_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    children(folder).filter(|path| path.extension().is_some_and(|extension| extension == EXTENSION))
}

/// The stores of this workspace, or of all.
pub(crate) fn stores(home: &Home, everywhere: bool) -> Result<Vec<PathBuf>> {
    if everywhere {
        Ok(children(&home.sessions()?).flat_map(|folder| stores_in(&folder)).collect())
    } else {
        Ok(stores_in(&folder_of(home, &home.cwd)?).collect())
    }
}

/// This workspace's most recently used session.
pub(crate) fn newest(home: &Home) -> Result<Option<Place>> {
    let modified = |path: &PathBuf| fs::metadata(path).and_then(|metadata| metadata.modified()).ok();
    Ok(stores(home, false)?.into_iter().max_by_key(modified).map(|path| Place { path, id: None }))
}

/// The sessions in `paths`, newest first, and what is wrong with the stores that cannot be read.
pub(crate) fn list(paths: &[PathBuf]) -> (Vec<Listed>, Vec<Error>) {
    let read = |path: &PathBuf| {
        let (listings, driven) = match Listing::peek(path) {
            Some(listing) => (vec![listing], false),
            None => Source::open(path).and_then(|source| Ok((source.listings()?, source.is_live())))?,
        };
        Ok(Listed::all(path, listings, driven))
    };
    let share = paths.len().div_ceil(std::thread::available_parallelism().map_or(1, usize::from)).max(256);
    let results: Vec<Result<_>> = std::thread::scope(|scope| {
        let parts: Vec<_> =
            paths.chunks(share).map(|part| scope.spawn(move || part.iter().map(read).collect::<Vec<_>>())).collect();
        parts.into_iter().flat_map(|part| part.join().expect("listing does not panic")).collect()
    });
    let (mut listed, mut problems) = (Vec::with_capacity(paths.len()), Vec::new());
    for result in results {
        result.map_or_else(|problem| problems.push(problem), |sessions| listed.extend(sessions));
    }
    listed.sort_by_key(|session| std::cmp::Reverse(session.listing.updated));
    (listed, problems)
}

/// The session that a name, the start of an id or a path means. With none, this workspace's newest.
pub(crate) fn find(home: &Home, wanted: Option<&str>) -> Result<Place> {
    let Some(wanted) = wanted.filter(|wanted| !wanted.is_empty()) else {
        return newest(home)?.ok_or_else(|| {
            Error::Usage("this folder has no session; `oncely sessions --all` lists those of other folders".into())
        });
    };
    if in_cluster(Some(wanted)).is_some() {
        return Ok(Place { path: wanted.into(), id: None });
    }
    let named = path_for(home, &home.cwd, Some(wanted), Uuid::nil())?;
    let is_path = wanted.contains(['/', '.']) && home.cwd.join(wanted).is_file();
    if let Some(path) =
        [Some(named.clone()), is_path.then(|| home.cwd.join(wanted))].into_iter().flatten().find(|path| path.exists())
    {
        return Ok(Place { path, id: None });
    }
    let (paths, prefix) = (stores(home, true)?, wanted.to_ascii_lowercase());
    let is_it = |session: &Listed| {
        session.listing.is_called(wanted) || session.listing.header.id.to_string().starts_with(&prefix)
    };
    let (listed, problems) = list(&paths);
    let mut found: Vec<_> = listed.into_iter().filter(is_it).collect();
    for narrower in [&(|session: &Listed| session.listing.is_called(wanted)) as &dyn Fn(&Listed) -> bool, &|session| {
        session.listing.header.cwd == home.cwd
    }] {
        if found.iter().any(narrower) && found.iter().any(|session| session.listing.is_called(wanted)) {
            found.retain(narrower);
        }
    }
    // A store that cannot be listed can still be known by its file's name.
    let by_file = |path: &&PathBuf| {
        path.file_name().is_some_and(|file| {
            Some(file) == named.file_name() || (prefix.len() >= 8 && file.as_bytes().starts_with(prefix.as_bytes()))
        })
    };
    match &found[..] {
        [only] => Ok(only.place()),
        [] => paths.iter().find(by_file).map(|path| Place { path: path.clone(), id: None }).ok_or_else(|| {
            let unread = if problems.is_empty() {
                String::new()
            } else {
                format!(" ({} could not be read)", text::count(problems.len(), "store"))
            };
            Error::Usage(format!("there is no session `{wanted}`{unread}; `oncely sessions --all` lists them"))
        }),
        several => {
            let are_copies = several.iter().all(|session| session.listing.header.id == several[0].listing.header.id);
            let describe = |Listed { path, listing, .. }: &Listed| {
                let place = if are_copies { path } else { &listing.header.cwd };
                format!("{} in {}", text::short(listing.header.id), place.display())
            };
            let some: Vec<_> = several.iter().take(5).map(describe).collect();
            Err(Error::Usage(format!(
                "`{wanted}` could be {}: {}; give {}",
                text::count(several.len(), "session"),
                some.join(", "),
                if are_copies { "one of those paths" } else { "more of an id" }
            )))
        }
    }
}

/// [`find`] on another thread, since the search may ask this very process about its own sessions.
pub(crate) async fn find_aside(home: &Home, wanted: &str) -> Result<Place> {
    let (home, wanted) = (home.clone(), wanted.to_owned());
    tokio::task::spawn_blocking(move || find(&home, Some(&wanted)))
        .await
        .map_err(|error| Error::Failed(error.to_string()))?
}

/// What to call a session in a command that the user can paste.
pub(crate) fn handle(home: &Home, header: &oncely_engine::Header) -> String {
    let name = header
        .name
        .as_deref()
        .filter(|name| (header.cwd == home.cwd || name.starts_with(CLUSTER)) && !name.starts_with('-'));
    name.map_or_else(|| text::short(header.id), |name| text::shell_word(name).into())
}
