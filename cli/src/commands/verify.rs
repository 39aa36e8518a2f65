//! `oncely verify`.

use std::collections::{HashMap, HashSet};

use clap::Args;
use oncely_engine::store::{Cursor, Digest};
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
struct Checked {
    id: Uuid,
    end: Option<Cursor>,
    blobs: usize,
    sub_agents: usize,
    /// The record whose hash was asked for.
    head_at: Option<u64>,
    /// The heads of sub-agents that the session's records name, until their chains have reached them.
    vouched: HashMap<Digest, Uuid>,
}

impl Checked {
    fn observe(&mut self, cursor: Cursor, entry: &Entry, head: Option<&str>) {
        self.end = Some(cursor);
        if head.is_some_and(|head| cursor.hash.to_hex().starts_with(head)) {
            self.head_at = Some(cursor.seq);
        }
        if let Record::SubAgentEnded { parent, child, head } = entry.record
            && parent == self.id
        {
            self.vouched.insert(head, child);
        }
    }

    fn report(&self, head: Option<&str>) -> Result<()> {
        if let Some(child) = self.vouched.values().min().map(text::short) {
            return Err(Error::Damaged(format!("the journal of sub-agent {child} is missing, cut short or rewritten")));
        }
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
            return super::salvage::run(home, &place).await;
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
            bundle::Piece::Session(id) if checked.end.is_none() => checked.id = id,
            bundle::Piece::Session(_) => checked.sub_agents += 1,
            bundle::Piece::Blob(_) => checked.blobs += 1,
            bundle::Piece::Record(cursor, _, entry) if checked.sub_agents == 0 => checked.observe(cursor, &entry, head),
            bundle::Piece::Record(cursor, ..) => drop(checked.vouched.remove(&cursor.hash)),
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
    let reader = Reader::open(place)?;
    let mut checked = Checked { id: reader.id, ..Checked::default() };
    std::thread::scope(|scope| {
        let pages = (!reader.source.is_live()).then(|| scope.spawn(|| Store::read_only_checked(&place.path).map(drop)));
        checked.blobs = check_chain(&reader, |cursor, entry| checked.observe(cursor, entry, head))?;
        for child in reader.sub_agents()? {
            checked.blobs += check_chain(&child, |cursor, _| {
                checked.vouched.remove(&cursor.hash);
            })?;
            checked.sub_agents += 1;
        }
        let pages = pages.map(|pages| pages.join().expect("the store turns panics into errors"));
        Ok(pages.unwrap_or(Ok(())).map(|()| checked)?)
    })
}

/// Reads every record and blob, and gives the number of blobs.
fn check_chain(reader: &Reader, mut each: impl FnMut(Cursor, &Entry)) -> Result<usize> {
    let mut blobs = HashSet::new();
    for entry in reader.entries()? {
        let (cursor, entry) = entry?;
        each(cursor, &entry);
        for digest in entry.record.blobs().filter(|digest| blobs.insert(*digest)) {
            let placed =
                |error: Error| Error::with_code(error.code().into(), format!("in record {}: {error}", cursor.seq));
            reader.blob(digest).map_err(placed)?;
        }
    }
    Ok(blobs.len())
}
