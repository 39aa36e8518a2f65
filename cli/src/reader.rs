//! Reading a session from its file or, while a process owns that, through the owner.

use std::path::Path;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use oncely_engine::store::{self, Cursor, Digest};
use oncely_engine::{Entries, Entry, Listing, State, Store, Uuid, adopt_sessions};
use serde_json::{Value, json};

use crate::places::{Listed, Place};
use crate::socket::Client;
use crate::{Error, Result, bundle};

/// How long an owner may take to start answering, or to go away.
const OWNER_PATIENCE: Duration = Duration::from_secs(2);
/// About how many bytes of records one answer of the owner holds.
const PAGE_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub(crate) enum Source {
    File(Store),
    Owner(Client),
}

impl Source {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        if let Some(name) = crate::places::in_cluster(path.to_str()) {
            return crate::cluster::read(name).map(Self::File);
        }
        if path.extension().is_none_or(|extension| extension != "redb") && bundle::is_bundle(path) {
            let store = Store::in_memory();
            let adopted = adopt_sessions(&store, bundle::load(path)?, None);
            // The caller is not async, and this waits only for the store's own thread.
            std::thread::scope(|scope| scope.spawn(|| wait_for(adopted)).join().expect("copying does not panic"))??;
            return Ok(Self::File(store));
        }
        Self::open_with(path, |path| Store::read_only(path))
    }

    /// The store as `open` gives it, or else its owner.
    pub(crate) fn open_with(path: &Path, open: impl Fn(&Path) -> Result<Store, store::Error>) -> Result<Self> {
        let began = Instant::now();
        loop {
            if store::is_owned(path)
                && let Ok(client) = Client::connect(path)
            {
                return Ok(Self::Owner(client));
            }
            match open(path) {
                Err(store::Error::Busy { .. }) if began.elapsed() < OWNER_PATIENCE => {}
                Err(error @ store::Error::Busy { .. }) => {
                    return Err(Error::Busy(format!("{error}, which does not answer; try again when it has finished")));
                }
                opened => return Ok(Self::File(opened?)),
            }
        }
    }

    pub(crate) fn is_live(&self) -> bool {
        match self {
            Self::File(store) => crate::places::in_cluster(store.path().to_str()).is_some(),
            Self::Owner(_) => true,
        }
    }

    pub(crate) fn listings(&self) -> Result<Vec<Listing>> {
        match self {
            Self::File(store) => Ok(Listing::all(store)?),
            Self::Owner(client) => decode(client.ask(json!({"type": "get_listings"}))?),
        }
    }

    /// The session that `place` means: the first top-level one, unless it names another.
    pub(crate) fn session_in(&self, place: &Place) -> Result<Uuid> {
        let first = || {
            let listed = Listed::all(&place.path, self.listings()?, false);
            let first = listed.into_iter().min_by_key(|session| (session.is_sub_agent, session.listing.created));
            first
                .map(|session| session.listing.header.id)
                .ok_or_else(|| Error::Usage(format!("{} holds no session", place.path.display())))
        };
        place.id.map_or_else(first, Ok)
    }
}

pub(crate) fn wait_for<T>(work: impl Future<Output = T>) -> Result<T> {
    Ok(tokio::runtime::Builder::new_current_thread().build().map_err(Error::io("start a runtime"))?.block_on(work))
}

fn decode<T: serde::de::DeserializeOwned>(value: Value) -> Result<T> {
    serde_json::from_value(value)
        .map_err(|error| Error::Busy(format!("the session's owner is another version of Oncely ({error})")))
}

/// One session of a [`Source`].
pub(crate) struct Reader {
    pub source: Source,
    pub id: Uuid,
}

type Each<'a, T> = Box<dyn Iterator<Item = Result<(Cursor, T)>> + 'a>;
pub(crate) type Item = Result<(Cursor, Vec<u8>)>;

pub(crate) fn decode_entry(cursor: Cursor, payload: &[u8]) -> Result<Entry> {
    Entry::decode(payload)
        .ok_or_else(|| Error::Damaged(format!("record {} was written by a later version; upgrade Oncely", cursor.seq)))
}

impl Reader {
    pub(crate) fn open(place: &Place) -> Result<Self> {
        let source = Source::open(&place.path)?;
        Ok(Self { id: source.session_in(place)?, source })
    }

    pub(crate) fn of(store: &Store, id: Uuid) -> Self {
        Self { source: Source::File(store.clone()), id }
    }

    /// Oldest first.
    pub(crate) fn sub_agents(&self) -> Result<Vec<Self>> {
        let mut children = self.source.listings()?;
        children.retain(|listing| listing.header.parent == Some(self.id));
        children.sort_by_key(|listing| listing.created);
        Ok(children.into_iter().map(|child| Self { source: self.source.clone(), id: child.header.id }).collect())
    }

    /// Every entry, checked against the chain here, wherever it comes from.
    pub(crate) fn entries(&self) -> Result<Each<'_, Entry>> {
        Ok(match &self.source {
            Source::File(store) => Box::new(Entries::all(store, self.id)?.map(|entry| Ok(entry?))),
            Source::Owner(_) => Box::new(
                self.records()?
                    .map(|record| record.and_then(|(cursor, payload)| Ok((cursor, decode_entry(cursor, &payload)?)))),
            ),
        })
    }

    /// The same as the bytes that were hashed. Stop at the first error.
    pub(crate) fn records(&self) -> Result<Each<'_, Vec<u8>>> {
        let client = match &self.source {
            Source::File(store) => {
                let mut records = store.records(self.id.as_u128(), Cursor::start(self.id.as_u128()))?;
                let next = move || {
                    records
                        .read()
                        .transpose()
                        .map(|record| Ok(record.map(|(cursor, payload)| (cursor, payload.into()))?))
                };
                return Ok(Box::new(std::iter::from_fn(next)));
            }
            Source::Owner(client) => client,
        };
        let (mut cursor, mut end) = (Cursor::start(self.id.as_u128()), None);
        let pages = std::iter::from_fn(move || {
            if end.is_some_and(|end| cursor.seq >= end) {
                return None;
            }
            let page = client
                .ask(json!({"type": "get_records", "sessionId": self.id, "after": cursor}))
                .and_then(decode::<Page>);
            let entries = page.and_then(|page| {
                // A run that keeps going must not keep us reading.
                end.get_or_insert(page.head);
                page.entries(&mut cursor)
            });
            Some(entries.unwrap_or_else(|error| {
                end = Some(0);
                vec![Err(error)]
            }))
        });
        Ok(Box::new(pages.flatten()))
    }

    pub(crate) fn state(&self) -> Result<State> {
        match &self.source {
            Source::File(store) => Ok(State::load(store, self.id)?),
            Source::Owner(_) => State::fold(self.entries()?),
        }
    }

    pub(crate) fn blob(&self, digest: Digest) -> Result<Vec<u8>> {
        match &self.source {
            Source::File(store) => Ok(store.blob(self.id.as_u128(), digest)?),
            Source::Owner(client) => unbase64(&decode::<String>(
                client.ask(json!({"type": "get_blob", "sessionId": self.id, "digest": digest}))?,
            )?),
        }
    }

    /// Content that an undo puts back, which a sub-agent may have kept.
    pub(crate) fn family_blob(&self, digest: Digest) -> Result<Vec<u8>> {
        self.blob(digest)
            .or_else(|error| self.sub_agents()?.iter().find_map(|child| child.blob(digest).ok()).ok_or(error))
    }
}

pub(crate) fn unbase64(text: &str) -> Result<Vec<u8>> {
    BASE64_STANDARD.decode(text).map_err(|error| Error::Usage(format!("invalid base64: {error}")))
}

/// Some of a session's records, as its owner sends them.
#[derive(serde::Serialize, serde::Deserialize)]
pub(crate) struct Page {
    records: Vec<String>,
    /// The place after them.
    end: Cursor,
    /// The session's newest record.
    head: u64,
}

impl Page {
    pub(crate) fn read(store: &Store, id: Uuid, after: Cursor) -> Result<Self> {
        let head = store.head(id.as_u128())?.map_or(0, |head| head.cursor.seq);
        let (mut source, mut page) =
            (store.records(id.as_u128(), after)?, Self { records: Vec::new(), end: after, head });
        while page.end.bytes() - after.bytes() < PAGE_BYTES as u64
            && let Some((cursor, payload)) = source.read()?
        {
            page.records.push(BASE64_STANDARD.encode(payload));
            page.end = cursor;
        }
        Ok(page)
    }

    fn entries(self, cursor: &mut Cursor) -> Result<Vec<Item>> {
        let mut entries = Vec::new();
        for record in &self.records {
            let payload = unbase64(record)?;
            *cursor = cursor.after(&payload);
            entries.push(Ok((*cursor, payload)));
        }
        if *cursor == self.end {
            Ok(entries)
        } else {
            Err(Error::Damaged(format!("the owner's records up to {} do not chain", cursor.seq)))
        }
    }
}
