//! Making a session from another one's records.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use oncely_store::{Batch, Digest, Journal, Store, Urgency};
use oncely_tools::Effect;
use uuid::Uuid;

use crate::{Entry, Error, Header, Hold, Host, Record, State, System};

/// Writes each header and its entries into `store` as a new session, and gives their states. Records keep their numbers.
///
/// An effect that has an intent and no outcome is held in doubt, since its evidence belongs to the original.
/// Where `blob` gives nothing, the copy records that the content was not kept.
pub async fn copy_sessions(
    store: &Store,
    sessions: impl IntoIterator<Item = (Header, Vec<Entry>)>,
    mut blob: impl FnMut(Digest) -> Option<Vec<u8>>,
) -> Result<Vec<State>, Error> {
    let mut copies = Vec::new();
    for (header, entries) in sessions {
        let (mut copy, mut kept) = (Copy::new(store, header.id)?, HashSet::new());
        for mut entry in entries {
            match &mut entry.record {
                Record::Created(original) => original.clone_from(&header),
                record => record.forget_blobs(|digest| {
                    let content = (!kept.contains(digest)).then(|| blob(*digest)).flatten();
                    kept.extend(content.is_some().then_some(*digest));
                    copy.batch.blobs.extend(content.map(Into::into));
                    !kept.contains(digest)
                }),
            }
            copy.add(&entry.encode(), &entry);
        }
        copy.go_on_in(header.cwd);
        copies.push(copy);
    }
    commit(copies).await
}

/// A session's records as they were hashed, with the blobs that they name.
#[derive(Debug, Default)]
#[allow(missing_docs)]
pub struct Original {
    pub id: Uuid,
    pub records: Vec<Vec<u8>>,
    pub blobs: Vec<Vec<u8>>,
}

/// Like [`copy_sessions`], but keeps each session's id and its records byte for byte, and so its hash chain.
/// With a `cwd`, they go on there. Without, nothing is added, which is right only for reading them.
pub async fn adopt_sessions(store: &Store, originals: Vec<Original>, cwd: Option<&Path>) -> Result<Vec<State>, Error> {
    let adopt = |Original { id, records, blobs }| {
        let mut copy = Copy::new(store, id)?;
        for (seq, record) in (1..).zip(&records) {
            let entry = Entry::decode(record).ok_or_else(|| Error::NewerRecord { path: store.path().into(), seq })?;
            copy.add(record, &entry);
        }
        copy.batch.blobs.extend(blobs.into_iter().map(Into::into));
        cwd.into_iter().for_each(|cwd| copy.go_on_in(cwd.into()));
        Ok(copy)
    };
    commit(originals.into_iter().map(adopt).collect::<Result<_, Error>>()?).await
}

/// One transaction, so that a crash cannot leave a shorter history that looks whole.
async fn commit(mut copies: Vec<Copy>) -> Result<Vec<State>, Error> {
    let batches = copies.iter_mut().map(|Copy { journal, state, batch }| {
        (journal, Batch { note: Some(state.listing().note()), ..std::mem::take(batch) })
    });
    Journal::submit_together(batches, Urgency::Now);
    for copy in &mut copies {
        copy.journal.flush().await?;
    }
    Ok(copies.into_iter().map(|copy| copy.state).collect())
}

struct Copy {
    journal: Journal,
    state: State,
    batch: Batch,
}

impl Copy {
    fn new(store: &Store, id: Uuid) -> Result<Self, Error> {
        Ok(Self { journal: store.journal(id.as_u128())?, state: State::default(), batch: Batch::default() })
    }

    fn add(&mut self, bytes: &[u8], entry: &Entry) {
        self.journal.push(bytes);
        self.state.apply(entry);
    }

    fn go_on_in(&mut self, cwd: PathBuf) {
        let is_under_way = |hold: &Option<Hold>| matches!(hold, None | Some(Hold::SubAgent { .. }));
        let open = self.state.calls().filter(|call| call.outcome.is_none() && is_under_way(&call.hold));
        let started = open.filter_map(|call| call.intent.as_ref().filter(|intent| intent.effect != Effect::ReadOnly));
        let known = || "It was under way when this session was copied from another.".to_owned();
        let doubts = started.map(|intent| Hold::InDoubt { call: intent.call, key: intent.key, known: known() });
        let holds: Vec<_> = doubts.map(Record::Held).collect();
        for record in (cwd != self.state.header.cwd).then_some(Record::Moved(cwd)).into_iter().chain(holds) {
            let entry = Entry { at: System.now(), record };
            self.add(&entry.encode(), &entry);
        }
    }
}
