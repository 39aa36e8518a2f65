//! Working out which files to put back, from the journal and the files as they are now.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use oncely_engine::audit::Call;
use oncely_engine::{CallState, Seq, child_of, label};
use oncely_tools::{Effect, FileChange, Restore};

use crate::commands::audit::{each_call_of_family, summary::Summary};
use crate::reader::Reader;
use crate::{Error, Result, text};

pub(crate) enum Scope {
    /// The call whose key starts with this.
    Call(String),
    /// That call and all after it.
    Since(String),
    /// Every call after this node.
    After(Seq),
}

#[derive(Default)]
pub(crate) struct Plan {
    pub restores: Vec<Restore>,
    /// Files that are left alone, each with the reason.
    pub refused: Vec<String>,
    /// Calls whose effects no file accounts for.
    pub beyond: Vec<String>,
}

/// A file's changes within the scope.
struct History {
    first: FileChange,
    /// What the file may hold now if nothing else has touched it. A call in doubt leaves two possibilities.
    expected: Vec<Option<blake3::Hash>>,
    /// Whether something else changed it between two of the calls.
    interleaved: bool,
}

/// With `force`, a file that something else has changed is put back too. Its content is kept, so that can be undone.
pub(crate) fn plan(reader: &Reader, scope: &Scope, force: bool) -> Result<Plan> {
    let (summary, hindsight) = Summary::of(reader)?;
    let (mut plan, mut files, mut keys) = (Plan::default(), BTreeMap::<PathBuf, History>::new(), Vec::new());
    let sub_agents = reader.sub_agents()?;
    // A sub-agent's own calls account for all that it did.
    let accounted_for: HashSet<_> = sub_agents.iter().map(|child| child.id).collect();
    each_call_of_family(reader, &sub_agents, hindsight, |call, below| {
        let named = matches!(scope, Scope::Call(key) | Scope::Since(key) if call.key.to_string().starts_with(&key.to_ascii_lowercase()));
        if named && !keys.contains(&call.key) {
            keys.push(call.key);
        }
        let within = match scope {
            Scope::Call(_) => named || below.is_some_and(|(.., parent)| keys.contains(&parent)),
            Scope::Since(_) => !keys.is_empty(),
            Scope::After(node) => below.map_or(call.id, |(_, parent, _)| parent).reply > *node,
        };
        if within && !accounted_for.contains(&child_of(call.key)) {
            plan.beyond.extend(beyond_files(&call));
            note(&mut files, call);
        }
        Ok(())
    })?;
    if let (Scope::Call(key) | Scope::Since(key), 0 | 2..) = (scope, keys.len()) {
        let found = if keys.is_empty() { "no call has" } else { "several calls have" };
        return Err(Error::Usage(format!("{found} a key that starts with `{key}`; `oncely audit` shows the keys")));
    }
    for (path, history) in files {
        let name = path.strip_prefix(&summary.state.header.cwd).unwrap_or(&path).display().to_string();
        match restore(&path, history, force) {
            Ok(restore) => plan.restores.extend(restore),
            Err(why) => plan.refused.push(format!("{name}: {why}")),
        }
    }
    // Deletions first, since a folder may have taken a file's place.
    plan.restores.sort_by_key(|restore| restore.to.is_some());
    Ok(plan)
}

fn beyond_files(call: &Call) -> Option<String> {
    let what = match call.effect? {
        Effect::ReadOnly => return None,
        Effect::Checkable if !call.changes.is_empty() => return None,
        _ if call.changes.is_empty() => "",
        _ => ", apart from its changes to files",
    };
    Some(format!("{} {}{what}", text::short(call.key), label(&call.tool, &call.args)))
}

fn note(files: &mut BTreeMap<PathBuf, History>, call: Call) {
    let certain = call.state == CallState::Done || call.effect == Some(Effect::Supervised);
    for change in
        call.changes.into_iter().filter(|_| certain || matches!(call.state, CallState::InDoubt | CallState::Running))
    {
        let expected = if certain { vec![change.after] } else { vec![change.after, change.before] };
        match files.get_mut(&change.path) {
            Some(history) => {
                (history.interleaved, history.expected) =
                    (history.interleaved || !history.expected.contains(&change.before), expected)
            }
            None => drop(files.insert(change.path.clone(), History { first: change, expected, interleaved: false })),
        }
    }
}

/// `None` if the file is already as it was.
fn restore(
    path: &Path,
    History { first, expected, interleaved }: History,
    force: bool,
) -> Result<Option<Restore>, String> {
    use std::os::unix::fs::PermissionsExt;
    let metadata = path.symlink_metadata().ok();
    let hash = || Ok(blake3::Hasher::new().update_reader(std::fs::File::open(path)?)?.finalize());
    let now = match &metadata {
        Some(metadata) if metadata.is_file() => Some(hash().map_err(|error: std::io::Error| error.to_string())?),
        Some(metadata) if metadata.is_symlink() => return Err("it has become a link".into()),
        Some(_) | None => None,
    };
    let same_mode =
        first.before.is_none() || metadata.is_some_and(|metadata| metadata.permissions().mode() & 0o7777 == first.mode);
    if now == first.before && same_mode {
        Ok(None)
    } else if !force && (interleaved || !expected.contains(&now)) {
        Err("something else has changed it since; --force puts it back all the same".into())
    } else if first.before.is_some() && first.old_blob.is_none() {
        Err("its old content was not kept".into())
    } else if path.to_str().is_none() {
        Err("its name is not UTF-8".into())
    } else {
        let hex = |hash: Option<blake3::Hash>| hash.map(|hash| hash.to_string());
        Ok(Some(Restore {
            path: path.into(),
            from: hex(now),
            to: hex(first.before),
            blob: hex(first.old_blob),
            mode: first.mode,
            folders: first.new_folders,
            folder_modes: first.folder_modes,
        }))
    }
}

impl Plan {
    /// What will be left as it is.
    pub(crate) fn remainder(&self) -> String {
        let lists = [("Refused:", &self.refused), ("Cannot be undone:", &self.beyond)];
        let list = |(heading, items): (&str, &Vec<String>)| {
            format!("{heading}\n{}", items.iter().map(|item| format!("  {item}\n")).collect::<String>())
        };
        lists.into_iter().filter(|(_, items)| !items.is_empty()).map(list).collect()
    }

    pub(crate) fn preview(&self, cwd: &Path) -> String {
        let line = |Restore { path, to, .. }: &Restore| {
            format!(
                "Would {} {}\n",
                if to.is_some() { "restore" } else { "delete" },
                path.strip_prefix(cwd).unwrap_or(path).display()
            )
        };
        self.restores.iter().map(line).collect::<String>() + &self.remainder()
    }
}
