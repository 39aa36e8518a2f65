use std::sync::Arc;

use oncely_store::{Cursor, Store};
use tokio::sync::broadcast::{self, error::RecvError};
use uuid::Uuid;

use crate::{CallId, Delta, Entries, Entry, Error};

/// Something that happened in a session. Events come in order.
#[derive(Debug, Clone)]
pub enum Event {
    /// An entry is on disk. The cursor is the place after it.
    Committed(Cursor, Arc<Entry>),
    /// A piece of the model's reply, which is not yet on disk.
    Delta(Delta),
    /// A running call's output so far, which is not yet on disk.
    Progress(CallId, String),
    /// Nothing more will happen until the session is asked for something.
    Idle,
}

/// A subscription. It never slows the run: one that falls behind reads the entries that it missed from the store,
/// and skips only deltas and progress.
pub struct Events {
    pub(crate) store: Store,
    pub(crate) id: Uuid,
    pub(crate) live: broadcast::Receiver<Event>,
    pub(crate) cursor: Cursor,
    pub(crate) missed: Option<Entries>,
    pub(crate) in_step: bool,
}

impl Events {
    /// The place after the last entry that was given.
    pub fn cursor(&self) -> Cursor {
        self.cursor
    }

    /// The next event, or `None` once the session has stopped. Cancel-safe.
    pub async fn next(&mut self) -> Result<Option<Event>, Error> {
        loop {
            if let Some((cursor, entry)) = self.missed.as_mut().and_then(Iterator::next).transpose()? {
                self.cursor = cursor;
                return Ok(Some(Event::Committed(cursor, Arc::new(entry))));
            }
            self.missed = None;
            match self.live.recv().await {
                Ok(Event::Committed(cursor, entry)) => {
                    self.in_step = cursor.seq >= self.cursor.seq;
                    if cursor.seq > self.cursor.seq {
                        self.cursor = cursor;
                        return Ok(Some(Event::Committed(cursor, entry)));
                    }
                }
                // These belong between entries that were already given.
                Ok(Event::Delta(_) | Event::Progress(..)) if !self.in_step => {}
                Ok(event) => return Ok(Some(event)),
                Err(RecvError::Lagged(_)) => {
                    (self.missed, self.in_step) = (Some(Entries::after(&self.store, self.id, self.cursor)?), false);
                }
                Err(RecvError::Closed) => return Ok(None),
            }
        }
    }
}
