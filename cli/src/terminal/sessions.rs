//! Moving between sessions and within one's tree.

use oncely_engine::{State, Status};
use serde_json::json;

use super::App;
use super::view::View;
use crate::commands::sessions::name_of;
use crate::controller::Target;
use crate::pi::messages::entry_id;
use crate::tree::{self, Branch};
use crate::undo::{self, Scope};
use crate::{Result, places, text};

/// How much of a reopened conversation is shown.
const REPLAYED_TURNS: usize = 10;

impl App {
    async fn replay(&self) -> Result<()> {
        View::new(self.screen.clone(), true).replay(&self.controller.messages(REPLAYED_TURNS).await?);
        self.refresh().await;
        Ok(())
    }

    /// Shows where the current session stands, and goes on with it if it was interrupted.
    pub(super) async fn take_up(&self) -> Result<()> {
        self.replay().await?;
        match self.controller.read(State::status).await? {
            Status::Running | Status::Waiting(_) => self.ask(json!({"type": "resume"})).await.map(drop),
            Status::Held(_) => self.answer_holds().await,
            Status::New | Status::Ended(_) => Ok(()),
        }
    }

    pub(super) async fn pick_session(&self, wanted: &str) -> Result<()> {
        let home = self.controller.home();
        let place = if wanted.is_empty() {
            // Our own store would have to answer through the thread that is waiting for it.
            let own = self.controller.session().store().path().to_owned();
            let (listed, _) =
                places::list(&places::stores(home, false)?.into_iter().filter(|path| *path != own).collect::<Vec<_>>());
            let listed: Vec<_> = listed
                .iter()
                .filter(|session| {
                    !listed.iter().any(|other| {
                        other.path == session.path && Some(other.listing.header.id) == session.listing.header.parent
                    })
                })
                .collect();
            let describe = |session: &places::Listed| {
                let (listing, name) = (&session.listing, name_of(&session.listing).map(|name| format!("[{name}] ")));
                let status = text::status_word(&listing.status, session.driven);
                format!(
                    "{}  {}  {status:11}  {}{}",
                    &text::local_time(listing.updated)[5..16],
                    text::short(listing.header.id),
                    name.unwrap_or_default(),
                    listing.title
                )
            };
            let options: Vec<_> = listed.iter().copied().map(describe).collect();
            let Some(choice) = self.screen.choose("Which session?", &options, 0).await else { return Ok(()) };
            listed[choice].place()
        } else {
            self.controller.find(wanted).await?
        };
        self.controller.switch(Target::Existing(place)).await?;
        self.take_up().await
    }

    pub(super) async fn fork(&self) -> Result<()> {
        let messages = self.controller.fork_messages().await?;
        let options: Vec<_> =
            messages.iter().map(|message| text::brief(message["text"].as_str().unwrap_or_default(), 200)).collect();
        let Some(choice) =
            self.screen.choose("Fork before which message?", &options, options.len().saturating_sub(1)).await
        else {
            return Ok(());
        };
        let forked = self.ask(json!({"type": "fork", "entryId": messages[choice]["entryId"]})).await?;
        self.screen.note("This is now a fork. Files are as they were.");
        self.screen.put_back(forked["text"].as_str().map(String::from));
        self.replay().await
    }

    async fn branches(&self) -> Result<Vec<Branch>> {
        let Some(reader) = self.controller.reader().await? else { return Ok(Vec::new()) };
        reader
            .entries()?
            .filter_map(|entry| entry.map(|(cursor, entry)| Branch::of(cursor.seq, &entry)).transpose())
            .collect()
    }

    pub(super) async fn tree(&self) -> Result<()> {
        let (branches, leaf) = (self.branches().await?, self.controller.read(|state| state.context.leaf).await?);
        let current = self.controller.reader().await?.as_ref().map(tree::current_path).transpose()?.unwrap_or_default();
        let rows = tree::outline(&branches);
        let label = |(indent, branch): &(String, &Branch)| {
            format!(
                "{} {indent}{}: {}",
                if current.contains(&branch.id) { "•" } else { " " },
                branch.kind,
                branch.label
            )
        };
        let (options, here) = (
            rows.iter().map(label).collect::<Vec<_>>(),
            rows.iter().rposition(|(_, branch)| current.contains(&branch.id)),
        );
        let Some(choice) = self.screen.choose("Go on from where?", &options, here.unwrap_or(0)).await else {
            return Ok(());
        };
        // Choosing a message of one's own is for rewording it.
        let (chosen, is_message) = (rows[choice].1, rows[choice].1.kind == "user");
        let to = if is_message { chosen.parent } else { Some(chosen.id) };
        if to == leaf {
            return Ok(());
        }
        let summarise = match self.controller.settings()?.branch_summary.skip_prompt {
            true => Some(0),
            false => self.screen.choose("Take along a summary of the branch that you leave?", &["no", "yes"], 0).await,
        };
        let Some(summarise) = summarise else { return Ok(()) };
        self.controller.stop().await?;
        self.ask(json!({"type": "navigate", "targetId": to.map(entry_id), "summarize": summarise == 1})).await?;
        self.screen.note("Moved. The branch that you left stays in /tree and /audit.");
        self.replay().await?;
        let message = self
            .controller
            .fork_messages()
            .await?
            .into_iter()
            .find(|message| message["entryId"] == *entry_id(chosen.id));
        self.screen.put_back(message.and_then(|message| message["text"].as_str().map(String::from)));
        self.offer_undo(Scope::After(to.unwrap_or(0)), "Put the files back as they were at that point?", false).await
    }

    pub(super) async fn offer_undo(&self, scope: Scope, question: &str, say_if_nothing: bool) -> Result<()> {
        let plan = self
            .controller
            .reader()
            .await?
            .map(|reader| undo::plan(&reader, &scope, false))
            .transpose()?
            .unwrap_or_default();
        if plan.restores.is_empty() {
            if say_if_nothing {
                self.screen.note(format_args!("{}There is no file to put back.", plan.remainder()));
            }
            return Ok(());
        }
        self.screen.note(plan.preview(&self.controller.header().cwd));
        if self.screen.choose(question, &["no", "yes"], 0).await == Some(1) {
            let (_, failures) = self.controller.undo(&scope, false).await?;
            self.screen.note(format_args!(
                "{} put back.",
                text::count((plan.restores.len() + plan.refused.len()).saturating_sub(failures), "file")
            ));
        }
        Ok(())
    }
}
