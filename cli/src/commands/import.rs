//! `oncely import`.

use std::path::{Path, PathBuf};

use clap::Args;
use oncely_engine::{Entry, Header, Record, Store, adopt_session};

use crate::config::Home;
use crate::places::{self, Place};
use crate::reader::Reader;
use crate::{Error, Result, bundle, text};

#[derive(Args)]
pub(crate) struct Import {
    /// Bundles. Each session's workspace becomes the current folder
    #[arg(required = true)]
    files: Vec<PathBuf>,
}

impl Import {
    pub(super) async fn run(self, home: &Home) -> Result<()> {
        let mut problems = Vec::new();
        for file in &self.files {
            match import_bundle(home, file).await {
                Ok(report) => text::print(text::safe(&report))?,
                Err(problem) => problems.push(problem),
            }
        }
        super::sessions::all_read(problems)
    }
}

async fn import_bundle(home: &Home, file: &Path) -> Result<String> {
    let bundle::Loaded { session, records, blobs, head } = bundle::load(file)?;
    let header = match records.first().and_then(|record| Entry::decode(record)).map(|entry| entry.record) {
        Some(Record::Created(header)) if header.id == session => Header { cwd: home.cwd.clone(), ..header },
        _ => return Err(Error::Damaged(format!("{} does not begin a session", file.display()))),
    };
    let (path, name) =
        (places::path_for(home, &home.cwd, header.name.as_deref(), session)?, places::handle(home, &header));
    if path.exists() {
        let reader = Reader::open(&Place { path, id: None })?;
        return match reader.records()?.any(|record| record.is_ok_and(|(cursor, _)| Some(cursor) == head)) {
            true => Ok(format!("{name} is already here\n")),
            false => Err(Error::Usage(format!(
                "this folder has another session {name}, or an older state of it; import elsewhere, or remove that first"
            ))),
        };
    }
    let state = adopt_session(&Store::create(path), session, &records, blobs, Some(home.cwd.clone())).await?;
    Ok(format!("imported {name} ({}); `oncely resume {name}` goes on\n", text::status_word(&state.status(), false)))
}
