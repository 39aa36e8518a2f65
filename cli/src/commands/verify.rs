//! `oncely verify`.

use clap::Args;
use oncely_engine::store::{self, Cursor};
use oncely_engine::{Entry, Record, Store, Uuid};

use crate::config::Home;
use crate::places::{self, Place};
use crate::reader::Reader;
use crate::{Error, Result, bundle, text};

#[derive(Args)]
pub(crate) struct Verify {
    /// A name, the start of an id, or the path of a store or a bundle [default: this folder's newest]
    session: Option<String>,
    /// Also check that the journal still leads to this hash, noted when a run ended
    #[arg(long, value_name = "HASH", value_parser = head_hash)]
    head: Option<String>,
    /// Demand that the bundle is signed by this Ed25519 public key in PEM
    #[arg(long, value_name = "KEY", conflicts_with = "salvage")]
    key: Option<std::path::PathBuf>,
    /// Copy what is intact into a new session. The original is left as it is
    #[arg(long, conflicts_with = "head")]
    salvage: bool,
}

fn head_hash(text: &str) -> Result<String, &'static str> {
    let valid = (32..=64).contains(&text.trim().len()) && text.trim().bytes().all(|byte| byte.is_ascii_hexdigit());
    valid.then(|| text.trim().to_ascii_lowercase()).ok_or("give at least 32 of the hash's 64 hex digits")
}

/// What checking a session found.
#[derive(Default)]
pub(crate) struct Checked {
    pub end: Option<Cursor>,
    pub blobs: usize,
    pub sub_agents: usize,
    /// The record whose hash was asked for.
    pub head_at: Option<u64>,
}

impl Checked {
    pub(crate) fn observe(&mut self, cursor: Cursor, head: Option<&str>) {
        self.end = Some(cursor);
        if head.is_some_and(|head| cursor.hash.to_hex().starts_with(head)) {
            self.head_at = Some(cursor.seq);
        }
    }

    pub(crate) fn report(&self, head: Option<&str>) -> Result<()> {
        let (records, hash) = self.end.map_or((0, String::new()), |end| (end.seq, end.hash.to_string()));
        let vouched = match (head, self.head_at) {
            (None, _) => String::new(),
            (Some(_), Some(seq)) if seq == records => "; it ends at the given head".into(),
            (Some(_), Some(seq)) => {
                format!("; the given head is record {seq}, and vouches for none of the {} after it", records - seq)
            }
            (Some(_), None) => {
                return Err(Error::Damaged(format!(
                    "none of the {records} records has the given hash: the journal was cut short or rewritten"
                )));
            }
        };
        let family = Some(self.sub_agents).filter(|count| *count > 0);
        let family = family.map(|count| format!(", {}", text::count(count, "sub-agent"))).unwrap_or_default();
        text::print(format_args!(
            "intact: {}{family} and {}{vouched}\nhead {hash}\n",
            text::count(records as usize, "record"),
            text::count(self.blobs, "blob")
        ))
    }
}

impl Verify {
    pub(super) async fn run(self, home: &Home) -> Result<()> {
        let place = places::find(home, self.session.as_deref())?;
        if self.salvage {
            return salvage(home, &place).await;
        }
        let (head, key) = (self.head.as_deref(), self.key.as_deref().map(bundle::public_key).transpose()?);
        if !bundle::is_bundle(&place.path) {
            return if key.is_some() {
                Err(Error::Usage("only a bundle has a signature; see `oncely export --sign`".into()))
            } else {
                check(&place, head)?.report(head)
            };
        }
        let mut checked = Checked::default();
        let seal = bundle::read(&place.path, |piece| match piece {
            bundle::Piece::Session(_) => checked.sub_agents += usize::from(checked.end.is_some()),
            bundle::Piece::Blob(_) => checked.blobs += 1,
            bundle::Piece::Record(cursor, _) if checked.sub_agents == 0 => checked.observe(cursor, head),
            bundle::Piece::Record(..) => {}
        })?;
        let signed = match (seal.signer, key) {
            (None, None) => "not signed, so whoever had it could have rewritten it; check it with --head",
            (Some(_), None) => "signed, but by whom is not checked; give the signer's public key with --key",
            (Some(signer), Some(key)) if signer == key => "signed by the given key",
            (_, Some(_)) => return Err(Error::Damaged("the bundle is not signed by the given key".into())),
        };
        checked.report(head).and_then(|()| text::print(format_args!("{signed}\n")))
    }
}

fn check(place: &Place, head: Option<&str>) -> Result<Checked> {
    let (reader, mut checked) = (Reader::open(place)?, Checked::default());
    std::thread::scope(|scope| {
        let pages = (!reader.source.is_live()).then(|| scope.spawn(|| Store::read_only_checked(&place.path).map(drop)));
        checked.blobs = check_chain(&reader, |cursor| checked.observe(cursor, head))?;
        for child in reader.sub_agents()? {
            checked.blobs += check_chain(&child, drop)?;
            checked.sub_agents += 1;
        }
        let pages = pages.map(|pages| pages.join().expect("the store turns panics into errors"));
        Ok(pages.unwrap_or(Ok(())).map(|()| checked)?)
    })
}

/// Reads every record and blob, and gives the number of blobs.
fn check_chain(reader: &Reader, mut each: impl FnMut(Cursor)) -> Result<usize> {
    let mut blobs = std::collections::HashSet::new();
    for entry in reader.entries()? {
        let (cursor, entry) = entry?;
        each(cursor);
        for digest in entry.record.blobs().filter(|digest| blobs.insert(*digest)) {
            let placed =
                |error: Error| Error::with_code(error.code().into(), format!("in record {}: {error}", cursor.seq));
            reader.blob(digest).map_err(placed)?;
        }
    }
    Ok(blobs.len())
}

async fn salvage(home: &Home, place: &Place) -> Result<()> {
    if store::is_owned(&place.path) {
        return Err(store::Error::Busy { path: place.path.clone() }.into());
    }
    let original = Store::read_only(&place.path).ok();
    let found = store::salvage(&place.path)?;
    let is_sub_agent = |remains: &store::Remains| {
        let first = Entry::decode(&remains.records[0]).map(|entry| entry.record);
        let parent = if let Some(Record::Created(header)) = first { header.parent } else { None };
        found.iter().any(|other| Some(Uuid::from_u128(other.stream)) == parent)
    };
    let remains =
        found.iter().find(|remains| place.id.map_or(!is_sub_agent(remains), |id| id.as_u128() == remains.stream));
    let entries: Vec<_> =
        remains.iter().flat_map(|remains| &remains.records).map_while(|record| Entry::decode(record)).collect();
    let (Some(remains), Some(Record::Created(header))) = (remains, entries.first().map(|entry| &entry.record)) else {
        return Err(Error::Damaged(format!(
            "no record in {} is intact, so nothing can be salvaged",
            place.path.display()
        )));
    };
    let head = original.as_ref().and_then(|store| store.head(remains.stream).ok()?);
    let complete = head.is_some_and(|head| head.cursor.seq <= entries.len() as u64);
    let moved =
        entries.iter().rev().find_map(|entry| if let Record::Moved(cwd) = &entry.record { Some(cwd) } else { None });
    let name = header.name.as_ref().map(|name| format!("{name}-salvaged"));
    let copy = oncely_engine::Header {
        id: Uuid::new_v4(),
        name,
        cwd: moved.unwrap_or(&header.cwd).clone(),
        parent: Some(header.id),
    };
    let path = places::path_for(home, &copy.cwd, copy.name.as_deref(), copy.id)?;
    let handle = places::handle(home, &copy);
    if path.exists() {
        return Err(Error::Usage(format!(
            "it has been salvaged before, as {handle}; go on with that, or remove it first"
        )));
    }
    let (store, count) = (Store::create(path), entries.len());
    let blob = |digest| original.as_ref()?.blob(remains.stream, digest).ok();
    oncely_engine::copy_session(&store, copy, entries.into_iter().map(Ok::<_, oncely_engine::Error>), blob, !complete)
        .await?;
    let next = if complete {
        format!("That is all of them. `oncely resume {handle}` goes on")
    } else {
        format!(
            "Later calls may have had effects that it does not show, so it is held. Check, then run: oncely resolve {handle} --run-again"
        )
    };
    text::print(format_args!("copied {} into session {handle}\n{next}\n", text::count(count, "record")))
}
