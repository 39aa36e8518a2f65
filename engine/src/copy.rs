//! Making a new session from another one's records.

use oncely_store::{Batch, Digest, Store, Urgency};
use oncely_tools::Effect;

use crate::{Entry, Error, Header, Hold, Host, Record, State, System};

/// Writes `entries` into `store` as a new session with `header`, and gives its state. Records keep their numbers.
///
/// An effect that has an intent and no outcome is held in doubt, since its evidence belongs to the original.
/// If `incomplete`, the original went on after these entries, and the whole session is held for that reason.
/// Where `blob` gives nothing, the copy records that the old content was not kept.
pub async fn copy_session<E: From<Error>>(
    store: &Store,
    header: Header,
    entries: impl IntoIterator<Item = Result<Entry, E>>,
    mut blob: impl FnMut(Digest) -> Option<Vec<u8>>,
    incomplete: bool,
) -> Result<State, E> {
    let mut journal = store.journal(header.id.as_u128()).map_err(Error::from)?;
    let (mut state, mut batch) = (State::default(), Batch::default());
    for entry in entries {
        let mut entry = entry?;
        if let Record::Created(original) = &mut entry.record {
            original.clone_from(&header);
        }
        for change in entry.record.changes_mut().iter_mut().filter(|change| change.kept) {
            let contents: Option<Vec<_>> = change.before.into_iter().map(&mut blob).collect();
            change.kept = contents.is_some();
            batch.blobs.extend(contents.into_iter().flatten().map(Into::into));
        }
        journal.push(&entry.encode());
        state.apply(&entry);
    }
    let open = state.calls().filter(|call| call.outcome.is_none() && call.hold.is_none());
    let started = open.filter_map(|call| call.intent.as_ref().filter(|intent| intent.effect != Effect::ReadOnly));
    let known = || "It was under way when this session was copied from another.".to_owned();
    let holds: Vec<_> =
        started.map(|intent| Hold::InDoubt { call: intent.call, key: intent.key, known: known() }).collect();
    for hold in holds.into_iter().chain(incomplete.then_some(Hold::Incomplete)) {
        let entry = Entry { at: System.now(), record: Record::Held(hold) };
        journal.push(&entry.encode());
        state.apply(&entry);
    }
    // One transaction, so that a crash cannot leave a shorter history that looks whole.
    journal.submit(Batch { note: Some(state.listing().note()), ..batch }, Urgency::Now);
    journal.flush().await.map_err(Error::from)?;
    Ok(state)
}
