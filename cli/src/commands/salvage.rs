//! `oncely verify --salvage`.

use oncely_engine::store::{self, Remains};
use oncely_engine::{Entry, Header, Hold, Record, Store, Uuid, child_of, copy_sessions};
use oncely_tools::Effect;

use crate::config::Home;
use crate::places::{self, Place};
use crate::{Error, Result, text};

/// The intact start of a session, with its header as it last stood.
fn decoded(remains: Remains) -> Option<(Header, Vec<Entry>)> {
    let entries: Vec<_> = remains.records.iter().map_while(|record| Entry::decode(record)).collect();
    let Record::Created(header) = &entries.first()?.record else { return None };
    let moved =
        entries.iter().rev().find_map(|entry| if let Record::Moved(cwd) = &entry.record { Some(cwd) } else { None });
    Some((Header { cwd: moved.unwrap_or(&header.cwd).clone(), ..header.clone() }, entries))
}

pub(super) async fn run(home: &Home, place: &Place) -> Result<()> {
    if store::is_owned(&place.path) {
        return Err(store::Error::Busy { path: place.path.clone() }.into());
    }
    let original = Store::read_only(&place.path).ok();
    let mut found: Vec<_> = store::salvage(&place.path)?.into_iter().filter_map(decoded).collect();
    let is_sub_agent = |header: &Header| found.iter().any(|(other, _)| Some(other.id) == header.parent);
    let meant =
        found.iter().position(|(header, _)| place.id.map_or_else(|| !is_sub_agent(header), |id| id == header.id));
    let nothing =
        || Error::Damaged(format!("no record in {} is intact, so nothing can be salvaged", place.path.display()));
    let (header, entries) = found.remove(meant.ok_or_else(nothing)?);
    found.retain(|(child, _)| child.parent == Some(header.id));
    found.insert(0, (header.clone(), entries));
    let end_of = |header: &Header| Some(original.as_ref()?.head(header.id.as_u128()).ok()??.cursor.seq);
    let mut cut_short: Vec<_> =
        found.iter().map(|(header, entries)| end_of(header).is_none_or(|end| end > entries.len() as u64)).collect();
    let complete =
        !cut_short.contains(&true) && original.as_ref().is_some_and(|original| has_everyone(original, &found));
    cut_short[0] = !complete;

    let name = header.name.as_ref().map(|name| format!("{name}-salvaged"));
    let copy = Header { id: Uuid::new_v4(), name, parent: Some(header.id), ..header };
    let (path, handle) =
        (places::path_for(home, &copy.cwd, copy.name.as_deref(), copy.id)?, places::handle(home, &copy));
    if path.exists() {
        return Err(Error::Usage(format!(
            "it has been salvaged before, as {handle}; go on with that, or remove it first"
        )));
    }
    let streams: Vec<_> = found.iter().map(|(header, _)| header.id.as_u128()).collect();
    let blob = |digest| streams.iter().find_map(|stream| original.as_ref()?.blob(*stream, digest).ok());
    let count = text::count(found.iter().map(|(_, entries)| entries.len()).sum(), "record");
    found.iter_mut().for_each(|(child, _)| child.parent = Some(copy.id));
    found[0].0 = copy;
    for ((_, entries), _) in found.iter_mut().zip(cut_short).filter(|(_, is_cut)| *is_cut) {
        entries.push(Entry { at: text::now(), record: Record::Held(Hold::Incomplete) });
    }
    copy_sessions(&Store::create(path), found, blob).await?;
    let next = if complete {
        format!("That is all of them. `oncely resume {handle}` goes on")
    } else {
        format!(
            "Later calls may have had effects that it does not show, so it is held. Check, then run: oncely resolve {handle} session --run-again"
        )
    };
    text::print(format_args!("copied {count} into session {handle}\n{next}\n"))
}

/// Whether `family`, a session and then its sub-agents, lacks no relative whose very first record was lost.
fn has_everyone(original: &Store, family: &[(Header, Vec<Entry>)]) -> bool {
    let (header, entries) = &family[0];
    let children = entries.iter().filter_map(|entry| match &entry.record {
        Record::Intended(intent) if intent.effect == Effect::Stepwise => Some(child_of(intent.key)),
        _ => None,
    });
    let was_found = |id: Uuid| family.iter().any(|(header, _)| header.id == id);
    children.chain(header.parent).all(|id| was_found(id) || matches!(original.head(id.as_u128()), Ok(None)))
}
