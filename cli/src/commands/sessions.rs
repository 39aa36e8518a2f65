//! `oncely sessions`.

use std::io::Write;

use clap::Args;
use serde_json::{Value, json};

use crate::config::Home;
use crate::places::{self, Listed};
use crate::{Error, Result, text};

#[derive(Args)]
pub(crate) struct Sessions {
    /// Those of every folder
    #[arg(long)]
    all: bool,
    /// Those that workers run
    #[arg(long, conflicts_with = "all")]
    cluster: bool,
    /// One JSON object per line
    #[arg(long)]
    json: bool,
}

impl Sessions {
    pub(super) fn run(self, home: &Home) -> Result<()> {
        let (mut stores, server) = (places::stores(home, self.all)?, places::server_store(home)?);
        stores.extend((!self.all && server.exists()).then(|| server.clone()));
        let (mut listed, problems) = places::list(&if self.cluster { crate::cluster::stores()? } else { stores });
        listed.retain(|session| self.all || session.path != server || session.listing.header.cwd == home.cwd);
        let mut out = text::buffered_stdout();
        let width = listed
            .iter()
            .filter_map(|session| Some(name_of(&session.listing)?.chars().count()))
            .max()
            .unwrap_or(0)
            .clamp(4, 30);
        if listed.is_empty() {
            text::say(if self.all || self.cluster {
                "there are no sessions"
            } else {
                "this folder has no sessions; --all lists those of every folder"
            });
        } else if !self.json {
            writeln!(out, "{:8}  {:width$}  {:11}  {:19}  {:>8}  PROMPT", "ID", "NAME", "STATUS", "UPDATED", "COST")
                .map_err(Error::output)?;
        }
        for session @ Listed { listing, driven, is_sub_agent, .. } in &listed {
            let header = &listing.header;
            let written = if self.json {
                writeln!(out, "{}", to_json(session))
            } else {
                let (id, name) = (text::short(header.id), text::brief(name_of(listing).unwrap_or("-"), 60));
                let (status, updated, cost) = (
                    text::status_word(&listing.status, *driven),
                    text::local_time(listing.updated),
                    format!("${:.2}", listing.cost),
                );
                let folder = if self.all {
                    format!("  ({})", text::brief(&header.cwd.to_string_lossy(), 200))
                } else {
                    String::new()
                };
                writeln!(
                    out,
                    "{id}  {name:width$}  {status:11}  {updated}  {cost:>8}  {}{}{folder}",
                    if *is_sub_agent { "(sub-agent) " } else { "" },
                    text::brief(&listing.title, 50)
                )
            };
            written.map_err(Error::output)?;
        }
        out.flush().map_err(Error::output)?;
        all_read(problems)
    }
}

pub(crate) fn name_of(listing: &oncely_engine::Listing) -> Option<&str> {
    listing.label.as_deref().or(listing.header.name.as_deref())
}

/// Names each store that could not be read, and fails if there was one.
pub(super) fn all_read(mut problems: Vec<Error>) -> Result<()> {
    let last = problems.pop();
    problems.iter().for_each(text::say);
    last.map_or(Ok(()), Err)
}

pub(crate) fn to_json(Listed { path, listing, driven, .. }: &Listed) -> Value {
    let header = &listing.header;
    json!({"id": header.id, "name": name_of(listing), "cwd": header.cwd.to_string_lossy(), "status": text::status_word(&listing.status, *driven),
        "created": text::iso(listing.created), "updated": text::iso(listing.updated), "cost": listing.cost, "inDoubt": listing.doubts,
        "prompt": listing.title, "parent": header.parent, "path": path.to_string_lossy()})
}
