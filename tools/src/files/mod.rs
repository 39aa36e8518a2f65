//! `read`, `write` and `edit`.

mod diff;
mod edit;
mod marker;
mod read;
mod replace;
mod restore;
mod splice;
mod write;

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

pub use diff::patch;
pub use edit::edit;
pub use read::read;
pub use restore::{Restore, restore};
pub use write::write;

use crate::{Call, Output, Subject};

/// The kernel's own limit on a chain of links.
const MAX_LINKS: usize = 40;

/// Where a path that the model wrote leads.
pub(crate) fn locate(cwd: &Path, path: impl AsRef<Path>) -> PathBuf {
    match (path.as_ref().strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => cwd.join(&path),
    }
}

/// Resolves every link in `path`, whose last parts need not exist.
fn resolve(path: &Path, links_left: usize) -> io::Result<PathBuf> {
    let error = match path.canonicalize() {
        Err(error) if error.kind() == ErrorKind::NotFound => error,
        found => return found,
    };
    let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else { return Err(error) };
    match std::fs::read_link(path) {
        Ok(target) if links_left > 0 => resolve(&folder.join(target), links_left - 1),
        Ok(_) => Err(error),
        Err(_) => Ok(resolve(folder, links_left)?.join(name)),
    }
}

/// A rule sees where a path really leads: in full, and from the workspace if it is inside.
pub(crate) fn path_subjects(call: &Call) -> Vec<Subject> {
    #[derive(serde::Deserialize, Default)]
    struct Args {
        path: Option<String>,
    }
    let written = call.parse::<Args>().unwrap_or_default().path.unwrap_or_else(|| ".".into());
    let spellings = |path: &Path, cwd: &Path| {
        let home = std::env::home_dir().and_then(|home| Some(Path::new("~").join(path.strip_prefix(home).ok()?)));
        let all = [Some(path.to_owned()), path.strip_prefix(cwd).ok().map(Path::to_owned), home];
        all.into_iter().flatten().map(|path| path.to_string_lossy().into_owned()).collect::<Vec<_>>()
    };
    let (located, cwd) = (locate(&call.cwd, &written), call.cwd.canonicalize().unwrap_or(call.cwd.to_path_buf()));
    let names = resolve(&located, MAX_LINKS).map(|path| spellings(&path, &cwd)).unwrap_or_default();
    vec![Subject { names, hints: spellings(&located, &call.cwd) }]
}

pub(crate) fn cannot(verb: &str, path: &str, error: &io::Error) -> Output {
    let next = match error.kind() {
        ErrorKind::NotFound => " Check the path; it is relative to the working directory.",
        ErrorKind::PermissionDenied => " Its permissions, its folder's or a sandbox forbid it.",
        ErrorKind::StorageFull => " Free some space and try again.",
        _ => "",
    };
    Output::error(format!("Cannot {verb} {path}: {error}.{next}"))
}

/// Opens a regular file. A FIFO would block the open, and a device might never end.
pub(crate) fn open_regular(path: &Path) -> io::Result<(std::fs::File, std::fs::Metadata)> {
    use rustix::fs::{Mode, OFlags};
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = std::fs::File::from(rustix::fs::open(path, flags, Mode::empty())?);
    match file.metadata()? {
        metadata if metadata.is_file() => Ok((file, metadata)),
        metadata if metadata.is_dir() => Err(io::Error::other("it is a directory, not a file")),
        _ => Err(io::Error::other("it is not a regular file")),
    }
}

/// Runs file operations off the async threads. A panic carries on into the caller, where the engine catches it.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => result,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        Err(_runtime_is_stopping) => std::future::pending().await,
    }
}
