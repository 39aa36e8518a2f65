//! `oncely import`.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use clap::Args;
use oncely_engine::store::Cursor;
use oncely_engine::{Entry, Header, Original, Record, Store, adopt_sessions, copy_sessions};

use crate::config::{Home, locate, read_json, write_private};
use crate::pi::{self, import::Imported};
use crate::places::{self, Place};
use crate::reader::{Reader, Source};
use crate::{Error, Result, bundle, text};

/// What is copied from the folder of Pi or rpi.
const CONFIGURATION: [&str; 11] = [
    "settings.json",
    "models.json",
    "auth.json",
    "trust.json",
    "mcp.json",
    "AGENTS.md",
    "SYSTEM.md",
    "APPEND_SYSTEM.md",
    "skills",
    "prompts",
    "themes",
];
const UNSUPPORTED: [(&str, &str); 2] =
    [("extensions", "TypeScript extensions do not load"), ("keybindings.json", "Oncely's keys are fixed")];

#[derive(Args)]
pub(crate) struct Import {
    /// Bundles, session files of Pi or rpi, or folders of theirs [default: their usual folders]
    paths: Vec<PathBuf>,
}

impl Import {
    pub(super) async fn run(mut self, home: &Home) -> Result<()> {
        if self.paths.is_empty() {
            let usual = |(variable, default): (&str, &str)| {
                std::env::var_os(variable).map_or_else(|| locate(&home.cwd, default.as_ref()), PathBuf::from)
            };
            let folders = [("PI_CODING_AGENT_DIR", "~/.pi/agent"), ("RPI_CODING_AGENT_DIR", "~/.rpi/agent")].map(usual);
            self.paths =
                folders.into_iter().chain([home.cwd.join(".rpi/sessions")]).filter(|folder| folder.is_dir()).collect();
        }
        if self.paths.is_empty() {
            return Err(Error::Usage("found no folder of Pi's or rpi's; name one, or a file".into()));
        }
        let mut problems = Vec::new();
        let mut report = |result: Result<String>| match result {
            Ok(report) => text::print(text::safe(&report)),
            Err(problem) => {
                problems.push(problem);
                Ok(())
            }
        };
        for path in &self.paths {
            let is_agent_folder =
                ["settings.json", "models.json", "auth.json", "sessions"].iter().any(|name| path.join(name).exists());
            if is_agent_folder {
                for file in CONFIGURATION.iter().flat_map(|name| files_in(&path.join(name))) {
                    report(copy(&file, &home.folder.join(file.strip_prefix(path).expect("it is in there"))))?;
                }
                report(unsupported(path))?;
            }
            let in_folder = files_in(&if is_agent_folder { path.join("sessions") } else { path.clone() });
            let sessions = in_folder.filter(|file| file.extension().is_some_and(|end| end == "jsonl"));
            for file in if path.is_dir() { sessions.collect() } else { vec![path.clone()] } {
                report(if bundle::is_bundle(&file) {
                    import_bundle(home, &file).await
                } else {
                    import_session(home, &file).await
                })?;
            }
        }
        super::sessions::all_read(problems)
    }
}

fn files_in(path: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let mut walk = ignore::WalkBuilder::new(path);
    let walk = walk
        .standard_filters(false)
        .follow_links(true)
        .sort_by_file_name(Ord::cmp)
        .filter_entry(|entry| entry.file_name() != ".git");
    walk.build().flatten().map(ignore::DirEntry::into_path).filter(|path| path.is_file())
}

fn copy(from: &Path, to: &Path) -> Result<String> {
    let content = std::fs::read(from).map_err(Error::io(format_args!("read {}", from.display())))?;
    match std::fs::read(to) {
        Ok(there) if there == content => Ok(String::new()),
        _ if to.exists() => Ok(format!("kept your {}, which differs from {}\n", to.display(), from.display())),
        _ => {
            write_private(to, &content)?;
            // A skill's scripts must still run.
            let mode = from.metadata().map_or(0, |file| file.permissions().mode()) & 0o100 | 0o600;
            std::fs::set_permissions(to, PermissionsExt::from_mode(mode))
                .map_err(Error::io(format_args!("write {}", to.display())))?;
            Ok(format!("copied {}\n", from.display()))
        }
    }
}

fn unsupported(folder: &Path) -> Result<String> {
    let auth: serde_json::Map<_, _> = read_json(&folder.join("auth.json"))?;
    let sign_ins = auth.iter().filter(|(_, credential)| credential["type"] == "oauth");
    let sign_ins = sign_ins
        .map(|(provider, _)| format!("unsupported: the subscription sign-in (OAuth) for {provider}; use an API key\n"));
    let present = UNSUPPORTED.iter().filter(|(name, _)| files_in(&folder.join(name)).next().is_some());
    Ok(sign_ins
        .chain(present.map(|(name, why)| format!("unsupported: {} ({why})\n", folder.join(name).display())))
        .collect())
}

async fn import_session(home: &Home, file: &Path) -> Result<String> {
    let Imported { mut header, entries } = pi::import::read(file)?;
    if !header.cwd.is_dir() {
        header.cwd.clone_from(&home.cwd);
    }
    // A file that has changed since it was imported becomes a session of its own, and neither is lost.
    let content: Vec<_> = entries.iter().flat_map(Entry::encode).collect();
    for id in [header.id, oncely_engine::id_from(&content)] {
        let (path, name) = (places::path_for(home, &header.cwd, None, id)?, id.to_string());
        if !path.exists() {
            let store = Store::create(path);
            let state = copy_sessions(&store, [(Header { id, ..header }, entries)], |_| None).await?.remove(0);
            store.close();
            return Ok(format!("imported {name}  {}\n", text::brief(&state.title, 40)));
        }
        let reader = Reader::open(&Place { path, id: None })?;
        let stored =
            reader.entries()?.take(entries.len()).skip(1).map(|entry| Ok(entry?.1)).collect::<Result<Vec<_>>>()?;
        if stored == entries[1..] {
            break;
        }
    }
    Ok(format!("{} is already here\n", file.display()))
}

async fn import_bundle(home: &Home, file: &Path) -> Result<String> {
    let mut sessions = bundle::load(file)?;
    let Some(Entry { at, record: Record::Created(mut header) }) = Entry::decode(&sessions[0].records[0]) else {
        unreachable!("loading checks how a session begins")
    };
    // Under its own name, commands would go to the cluster.
    if let Some(name) = places::in_cluster(header.name.as_deref()) {
        header.name = Some(name.into());
        sessions[0].records[0] = Entry { at, record: Record::Created(header.clone()) }.encode();
    }
    let header = Header { cwd: home.cwd.clone(), ..header };
    let (path, name) =
        (places::path_for(home, &home.cwd, header.name.as_deref(), header.id)?, places::handle(home, &header));
    if path.exists() {
        let source = Source::open(&path)?;
        let is_here = |Original { id, records, .. }: &Original| {
            let head = records.iter().fold(Cursor::start(id.as_u128()), |cursor, record| cursor.after(record));
            let reader = Reader { source: source.clone(), id: *id };
            reader.records().is_ok_and(|records| records.map_while(Result::ok).any(|(cursor, _)| cursor == head))
        };
        return match sessions.iter().all(is_here) {
            true => Ok(format!("{name} is already here\n")),
            false => Err(Error::Usage(format!(
                "this folder has another session {name}, or an older state of it; import elsewhere, or remove that first"
            ))),
        };
    }
    let state = adopt_sessions(&Store::create(path), sessions, Some(&home.cwd)).await?.remove(0);
    Ok(format!("imported {name} ({}); `oncely resume {name}` goes on\n", text::status_word(&state.status(), false)))
}
