//! Reading sessions from a store.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use oncely_store::{Cursor, Records, Store};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::read_ahead::ReadAhead;
use crate::{Context, Entry, Error, Header, Millis, Record, Refusal, Seq, State, Status};

/// Tags the two caches that hold our own types rather than records. Raise it when `State` or `Listing` changes in
/// layout or meaning: a cache with another tag is rebuilt from the records.
const CACHE_VERSION: u32 = 2;

/// A session's committed entries, each checked against the chain.
pub struct Entries {
    records: Option<Reading>,
    path: PathBuf,
}

/// A shorter journal is not worth a thread.
const READ_AHEAD_FROM_BYTES: u64 = 1 << 20;

enum Reading {
    Direct(Records),
    Ahead(ReadAhead),
}

impl Entries {
    /// All entries of session `id`.
    pub fn all(store: &Store, id: Uuid) -> Result<Self, Error> {
        let head = store.head(id.as_u128())?.ok_or_else(|| Error::NoSuchSession { path: store.path().into(), id })?;
        let records = store.records(id.as_u128(), Cursor::start(id.as_u128()))?;
        let reading = if head.cursor.bytes() < READ_AHEAD_FROM_BYTES {
            Reading::Direct(records)
        } else {
            Reading::Ahead(ReadAhead::new(records))
        };
        Ok(Self { records: Some(reading), path: store.path().into() })
    }

    /// The entries of session `id` that follow `cursor`.
    pub fn after(store: &Store, id: Uuid, cursor: Cursor) -> Result<Self, Error> {
        Ok(Self { records: Some(Reading::Direct(store.records(id.as_u128(), cursor)?)), path: store.path().into() })
    }
}

impl Iterator for Entries {
    /// An entry and the place after it. Nothing follows an error.
    type Item = Result<(Cursor, Entry), Error>;

    fn next(&mut self) -> Option<Self::Item> {
        let read = match self.records.as_mut()? {
            Reading::Direct(records) => records.read(),
            Reading::Ahead(records) => records.read(),
        };
        let item = read.transpose()?.map_err(Error::from).and_then(|(cursor, bytes)| {
            Ok((
                cursor,
                Entry::decode(bytes).ok_or_else(|| Error::NewerRecord { path: self.path.clone(), seq: cursor.seq })?,
            ))
        });
        self.records.take_if(|_| item.is_err());
        Some(item)
    }
}

fn encode_cache(value: &impl Serialize) -> Bytes {
    postcard::to_stdvec(&(CACHE_VERSION, value)).expect("our own types encode").into()
}

fn decode_cache<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Option<T> {
    let (version, rest): (u32, _) = postcard::take_from_bytes(bytes).ok()?;
    postcard::from_bytes(Some(rest).filter(|_| version == CACHE_VERSION)?).ok()
}

impl Context {
    /// The conversation on the path from the root of session `id` to node `leaf`.
    pub fn at(store: &Store, id: Uuid, leaf: Option<Seq>) -> Result<Self, Error> {
        let mut parents = HashMap::new();
        for entry in Entries::all(store, id)? {
            if let (cursor, Entry { record: Record::Node { parent, .. }, .. }) = entry? {
                parents.insert(cursor.seq, parent.filter(|parent| *parent < cursor.seq));
            }
        }
        leaf.filter(|leaf| !parents.contains_key(leaf)).map_or(Ok(()), |leaf| Err(Refusal::NoSuchNode(leaf)))?;
        let path: HashSet<Seq> = std::iter::successors(leaf, |node| *parents.get(node)?).collect();
        let (mut context, mut on_path) = (Self::default(), true);
        for entry in Entries::all(store, id)? {
            let (Cursor { seq, .. }, Entry { at, record }) = entry?;
            match record {
                Record::Node { .. } => on_path = path.contains(&seq),
                Record::Jumped(to) => on_path = to.is_none_or(|to| path.contains(&to)),
                _ => {}
            }
            if on_path {
                context.apply(seq, at, &record);
            }
        }
        Ok(context)
    }
}

impl State {
    /// The state that `entries` add up to. After a jump, only [`load`](Self::load) gives the right conversation.
    pub fn fold<E>(entries: impl IntoIterator<Item = Result<(Cursor, Entry), E>>) -> Result<Self, E> {
        Self::default().fold_in(entries)
    }

    fn fold_in<E>(mut self, entries: impl IntoIterator<Item = Result<(Cursor, Entry), E>>) -> Result<Self, E> {
        for entry in entries {
            self.apply(&entry?.1);
        }
        Ok(self)
    }

    /// The state of session `id`, from its newest checkpoint and the records after that.
    pub fn load(store: &Store, id: Uuid) -> Result<Self, Error> {
        let checkpoint =
            store.checkpoint(id.as_u128())?.and_then(|(cursor, bytes)| Some((cursor, decode_cache(&bytes)?)));
        let (state, entries) = match checkpoint {
            Some((cursor, state)) => (state, Entries::after(store, id, cursor)?),
            None => (Self::default(), Entries::all(store, id)?),
        };
        let mut jumped = false;
        let mut state = state.fold_in(
            entries.inspect(|entry| jumped |= matches!(entry, Ok((_, Entry { record: Record::Jumped(_), .. })))),
        )?;
        if jumped {
            state.context = Context::at(store, id, state.context.leaf)?;
        }
        Ok(state)
    }

    pub(crate) fn checkpoint(&self) -> Bytes {
        encode_cache(self)
    }

    /// The session in brief.
    pub fn listing(&self) -> Listing {
        let mut status = self.status();
        if let Status::Held(holds) = &mut status {
            for hold in holds {
                match hold {
                    crate::Hold::InDoubt { known, .. } => known.clear(),
                    crate::Hold::SubAgent { below: Some(below), .. } => below.args = "{}".into(),
                    _ => {}
                }
            }
        }
        Listing {
            header: self.header.clone(),
            label: self.label.clone(),
            title: self.title.clone(),
            created: self.created,
            updated: self.updated,
            status,
            doubts: self.doubts.len(),
            cost: self.usage.cost.total(),
        }
    }
}

/// A session in brief, as of its last change of status. It can be had without reading the session's records.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Listing {
    /// Its identity.
    pub header: Header,
    /// The name that the user last gave it.
    pub label: Option<String>,
    /// The start of its first prompt.
    pub title: String,
    /// When it began.
    pub created: Millis,
    /// When its status last changed.
    pub updated: Millis,
    /// Where it stands.
    pub status: Status,
    /// How many calls the model was told are in doubt, and nobody has settled.
    pub doubts: usize,
    /// In US dollars.
    pub cost: f64,
}

impl Listing {
    /// Every session in `store`.
    pub fn all(store: &Store) -> Result<Vec<Self>, Error> {
        store.heads()?.iter().map(|head| Self::at(store, head)).collect()
    }

    /// Session `id`, if `store` has it.
    pub fn of(store: &Store, id: Uuid) -> Result<Option<Self>, Error> {
        store.head(id.as_u128())?.map(|head| Self::at(store, &head)).transpose()
    }

    fn at(store: &Store, head: &oncely_store::Head) -> Result<Self, Error> {
        decode_cache(&head.note).map_or_else(|| Ok(State::load(store, Uuid::from_u128(head.stream))?.listing()), Ok)
    }

    /// Whether it has a run that would go on without a person.
    pub fn is_unfinished(&self) -> bool {
        matches!(self.status, Status::Running | Status::Waiting(_))
    }

    /// The only session of a cleanly closed store, without opening it. On `None`, use [`all`](Self::all).
    pub fn peek(path: &Path) -> Option<Self> {
        decode_cache(&oncely_store::closing_note(path)?)
    }

    /// Whether the session goes by this name.
    pub fn is_called(&self, name: &str) -> bool {
        [&self.header.name, &self.label].into_iter().flatten().any(|known| known == name)
    }

    pub(crate) fn note(&self) -> Bytes {
        encode_cache(self)
    }
}
