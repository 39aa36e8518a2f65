//! Calls that the user makes themselves.

use oncely_engine::{CallState, Entries, Outcome, Record, State};
use oncely_tools::Key;
use serde_json::{Value, json};

use super::Controller;
use crate::reader::Reader;
use crate::undo::{self, Scope};
use crate::{Error, Result, text};

impl Controller {
    /// Makes the calls and gives their outcomes, in the order that they came.
    pub(crate) async fn act(&self, calls: Vec<(String, Value)>, told: bool) -> Result<Vec<(Key, Outcome)>> {
        let session = self.session();
        let before = session.events().await?.cursor();
        let node = session.act(calls, told).await?;
        session.rest().await?;
        let mut outcomes = Vec::new();
        for entry in Entries::after(session.store(), session.id(), before)? {
            if let Record::Settled { call, key, outcome } = entry?.1.record
                && call.reply == node
            {
                outcomes.push((key, outcome));
            }
        }
        Ok(outcomes)
    }

    /// What [`undo`](Self::undo) would do, and to how many files.
    pub(super) async fn preview_undo(&self, scope: &Scope) -> Result<Value> {
        let plan =
            self.reader().await?.map(|reader| undo::plan(&reader, scope, false)).transpose()?.unwrap_or_default();
        let report = if plan.restores.is_empty() { plan.remainder() } else { plan.preview(&self.header().cwd) };
        Ok(json!({"report": report, "files": plan.restores.len()}))
    }

    /// Gives a report, the number of files that were put back, and of those that should have been and were not.
    pub(crate) async fn undo(&self, scope: &Scope, force: bool) -> Result<(String, usize, usize)> {
        let (session, name) = (self.session(), self.handle());
        match self.read(|state: &State| state.batch.as_ref().map(|batch| batch.by_user)).await? {
            None => {}
            // An earlier undo was interrupted.
            Some(true) => drop(session.finish_actions().await?),
            Some(false) => {
                return Err(Error::Usage(format!(
                    "a call is still open; first run `oncely resume {name}` or `oncely abort {name}`"
                )));
            }
        }
        let plan = undo::plan(&Reader::of(session.store(), session.id()), scope, force)?;
        let calls: Vec<_> = plan.restores.iter().map(|restore| ("undo".to_owned(), json!(restore))).collect();
        let outcomes = if calls.is_empty() { Vec::new() } else { self.act(calls, true).await? };
        let done = outcomes.iter().filter(|(_, outcome)| outcome.state == CallState::Done).count();
        let results: String = outcomes.iter().map(|(_, outcome)| format!("{}\n", outcome.output.as_text())).collect();
        let last_word = match outcomes.first() {
            Some((first, _)) if done > 0 => {
                format!("To take this back: oncely undo {name} --since {}\n", text::short(first))
            }
            _ => "No file was put back.\n".into(),
        };
        Ok((results + &plan.remainder() + &last_word, done, plan.refused.len() + plan.restores.len() - done))
    }
}
