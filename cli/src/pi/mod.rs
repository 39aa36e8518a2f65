//! Pi's JSON: its messages, and its events for `--mode json`, RPC and everything that displays a run.

mod events;
pub(crate) mod import;
pub(crate) mod messages;
pub(crate) mod session_file;

use oncely_engine::{Events, Session};
use serde_json::Value;

pub(crate) use self::events::Translator;
use crate::Result;

/// A session's events from now on, in Pi's form.
pub(crate) struct Feed {
    events: Events,
    translator: Translator,
}

impl Feed {
    pub(crate) async fn of(session: &Session) -> Result<Self> {
        let (translator, events) = session.read_and_subscribe(Translator::after).await?;
        Ok(Self { events, translator })
    }

    /// What the next thing that happens amounts to, or `None` once the session has stopped. Cancel-safe.
    pub(crate) async fn next(&mut self) -> Option<Vec<Value>> {
        Some(self.translator.translate(self.events.next().await.ok()??))
    }

    /// Whether all up to record `seq` has been given, with the end of the run.
    pub(crate) fn has_settled_at(&self, seq: u64) -> bool {
        self.events.cursor().seq >= seq && !self.translator.is_active()
    }
}
