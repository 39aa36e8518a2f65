//! `oncely rm`. Nothing else ever deletes a session.

use std::fs;

use clap::Args;
use oncely_engine::{End, Listing, Millis, Status, Store, store};

use crate::config::Home;
use crate::places::{self, Place};
use crate::{Error, Result, args, text};

#[derive(Args)]
#[command(group = clap::ArgGroup::new("which").required(true))]
pub(crate) struct Remove {
    /// Names, starts of ids, or paths
    #[arg(group = "which")]
    sessions: Vec<String>,
    /// Every session of this folder that has not changed for this long, such as 30d
    #[arg(long, value_name = "AGE", value_parser = args::span, group = "which")]
    older_than: Option<Millis>,
    /// With --older-than: those of every folder
    #[arg(long, requires = "older_than")]
    all: bool,
    /// Also sessions that are unfinished, held or damaged
    #[arg(long)]
    force: bool,
}

impl Remove {
    pub(super) fn run(self, home: &Home) -> Result<()> {
        // An empty name would mean the newest session.
        if self.sessions.iter().any(|name| name.trim().is_empty()) {
            return Err(Error::Usage("a session's name must not be empty; is a variable unset?".into()));
        }
        let mut doomed = self.sessions.iter().map(|name| places::find(home, Some(name))).collect::<Result<Vec<_>>>()?;
        let mut problems = Vec::new();
        if let Some(age) = self.older_than {
            let (listed, unread) = places::list(&places::stores(home, self.all)?);
            let (server, limit) = (places::server_store(home)?, text::now().saturating_sub(age));
            let is_old = |session: &&places::Listed| {
                !session.is_sub_agent && session.listing.updated < limit && session.path != server
            };
            doomed.extend(listed.iter().filter(is_old).map(places::Listed::place));
            problems.extend(unread);
        }
        for place in doomed {
            match self.remove(home, &place) {
                Ok(removed) => text::print(text::safe(&removed))?,
                Err(problem) => problems.push(problem),
            }
        }
        super::sessions::all_read(problems)
    }

    fn remove(&self, home: &Home, Place { path, id }: &Place) -> Result<String> {
        if places::in_cluster(path.to_str()).is_some() {
            return Err(Error::Usage("a cluster's session is removed by deleting its folder in ONCELY_JOURNAL".into()));
        }
        if !path.exists() {
            return Ok(String::new());
        }
        // Owned from the check to the deletion, so that nobody resumes it in between.
        let opened = Store::open(path).map_err(Error::from).and_then(|store| Ok((Listing::all(&store)?, store)));
        let is_ours = path.extension().is_some_and(|extension| extension == "redb");
        let (listings, store) = match opened {
            Ok(opened) => opened,
            Err(Error::Damaged(_)) if self.force && is_ours => {
                return store::remove(path).map(|()| format!("removed {}\n", path.display())).map_err(Error::from);
            }
            Err(error) => return Err(error),
        };
        let roots: Vec<_> = listings.iter().filter(|listing| !listing.header.is_sub_agent_in(&store)).collect();
        let [root] = roots[..] else {
            return Err(Error::Usage(format!(
                "{} holds {} sessions, and only a store of one can be removed",
                path.display(),
                roots.len()
            )));
        };
        let name = places::handle(home, &root.header);
        if let Some(child) = listings.iter().find(|listing| *id == Some(listing.header.id) && *listing != root) {
            return Err(places::only_with_parent(&child.header));
        }
        if !self.force
            && !matches!(root.status, Status::New | Status::Ended(End::Done | End::Cancelled | End::Superseded))
        {
            let status = text::status_word(&root.status, false);
            return Err(Error::Usage(format!(
                "{name} is unfinished ({status}) and was kept; resume or abort it, or add --force"
            )));
        }
        let folder = store.folder();
        store.delete()?;
        listings
            .iter()
            .flat_map(|listing| oncely_engine::folders(&folder, listing.header.id))
            .for_each(|folder| drop(fs::remove_dir_all(folder)));
        ["sock", "key", "log"].into_iter().for_each(|extension| drop(fs::remove_file(path.with_extension(extension))));
        Ok(format!("removed {name}\n"))
    }
}
