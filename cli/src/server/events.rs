//! A session's events from any record on, across its sleeps and the server's restarts.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::IntoResponse;
use axum::response::sse::{self, KeepAlive, Sse};
use oncely_engine::store::Cursor;
use oncely_engine::{Entries, Entry, Event, Events, Record, Seq, Uuid};
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::watch;

use super::pool::{Pool, Slot};
use super::problem::Problem;
use super::reading::aside;
use super::routes::{Named, Query};
use crate::controller::Controller;
use crate::pi::Translator;
use crate::{Error, Result};

pub(crate) const KEEP_ALIVE: Duration = Duration::from_secs(10);

pub(super) struct Watcher {
    pool: Arc<Pool>,
    id: Uuid,
    _slot: Arc<Slot>,
    awake: watch::Receiver<Option<Controller>>,
    source: Option<Source>,
    cursor: Cursor,
    translator: Translator,
    /// Deltas make sense only from the start of their reply.
    in_step: bool,
}

enum Source {
    Live(Events),
    Stored(Entries),
}

impl Watcher {
    /// Watches from record `after` on, or from now.
    pub(super) async fn start(pool: Arc<Pool>, id: Uuid, after: Option<Seq>) -> Result<Self, Problem> {
        aside(move || {
            // Translating is slow, so all up to the last request is only folded.
            let (mut state, mut recent) = (oncely_engine::State::default(), Vec::<(Cursor, Entry)>::new());
            for entry in Entries::all(&pool.store, id)?.take(after.map_or(usize::MAX, |after| after as usize)) {
                let entry = entry?;
                if matches!(entry.1.record, Record::Requested { .. }) {
                    recent.drain(..).for_each(|(_, entry)| state.apply(&entry));
                }
                recent.push(entry);
            }
            let (slot, cursor, translator) = (pool.slot(id), Cursor::start(id.as_u128()), Translator::after(&state));
            let mut watcher = Self {
                awake: slot.awake.subscribe(),
                _slot: slot,
                pool,
                id,
                source: None,
                cursor,
                translator,
                in_step: false,
            };
            recent
                .into_iter()
                .for_each(|(cursor, entry)| drop(watcher.translate(Event::Committed(cursor, Arc::new(entry)))));
            watcher.in_step = false;
            match after.filter(|after| *after > watcher.cursor.seq) {
                Some(after) => Err(Error::Usage(format!(
                    "the session has no record {after}; its newest is {}",
                    watcher.cursor.seq
                ))),
                None => Ok(watcher),
            }
        })
        .await
    }

    /// What the next thing that happens amounts to, with its record if it has one. Cancel-safe.
    pub(super) async fn next(&mut self) -> Result<(Option<Seq>, Vec<Value>)> {
        loop {
            let event = self.next_event().await?;
            let seq = if let Event::Committed(cursor, _) = &event { Some(cursor.seq) } else { None };
            if let events @ [_, ..] = &mut self.translate(event)[..] {
                return Ok((seq, events.iter_mut().map(Value::take).collect()));
            }
        }
    }

    async fn next_event(&mut self) -> Result<Event> {
        loop {
            match &mut self.source {
                Some(Source::Live(events)) => {
                    if let Some(event) = events.next().await? {
                        return Ok(event);
                    }
                }
                Some(Source::Stored(entries)) => match entries.next().transpose()? {
                    Some((cursor, entry)) => return Ok(Event::Committed(cursor, Arc::new(entry))),
                    None => drop(self.awake.changed().await),
                },
                None => {}
            }
            self.source = None;
            let session = self.awake.borrow_and_update().as_ref().map(Controller::session);
            self.source = Some(match session {
                Some(session) if let Ok(events) = session.events_after(self.cursor).await => Source::Live(events),
                _ => Source::Stored(Entries::after(&self.pool.store, self.id, self.cursor)?),
            });
        }
    }

    /// A run settles at a record and not when its driver is idle, so that the events are the same on any reading.
    fn translate(&mut self, event: Event) -> Vec<Value> {
        let settles = match &event {
            Event::Committed(cursor, entry) => {
                self.cursor = *cursor;
                self.in_step |= matches!(entry.record, Record::Requested { .. });
                matches!(entry.record, Record::RunEnded(_) | Record::Held(_))
            }
            Event::Delta(_) if !self.in_step => return Vec::new(),
            Event::Idle if !self.translator.is_only_compacting() => return Vec::new(),
            Event::Delta(_) | Event::Progress(..) | Event::Idle => false,
        };
        let mut events = self.translator.translate(event);
        if settles {
            events.extend(self.translator.translate(Event::Idle));
        }
        events
    }
}

#[derive(Deserialize)]
pub(super) struct Start {
    after: Option<Seq>,
}

pub(super) async fn follow(
    State(pool): State<Arc<Pool>>,
    Named(session): Named,
    Query(Start { after }): Query<Start>,
    headers: HeaderMap,
) -> Result<impl IntoResponse, Problem> {
    let last = headers.get("last-event-id").map(|id| id.to_str().ok().and_then(|id| id.parse().ok()));
    let last =
        last.map(|id| id.ok_or_else(|| Error::Usage("Last-Event-ID must be a record's number".into()))).transpose()?;
    let watcher = Watcher::start(pool, session.header.id, last.or(after)).await?;
    // With an id from the start, a client that is cut off before the first record still knows where it was.
    let first = sse::Event::default().id(watcher.cursor.seq.to_string()).data("[]");
    let later = futures_util::stream::unfold(watcher, |mut watcher| async {
        let (seq, events) = watcher.next().await.ok()?;
        let message = seq.map_or_else(sse::Event::default, |seq| sse::Event::default().id(seq.to_string()));
        Some((Ok::<_, Infallible>(message.data(Value::from(events).to_string())), watcher))
    });
    let all = futures_util::StreamExt::chain(futures_util::stream::iter([Ok(first)]), later);
    Ok(Sse::new(all).keep_alive(KeepAlive::new().interval(KEEP_ALIVE)))
}
