//! A session and its sub-agents as JSON Lines that can be checked and resumed on another machine.

use std::collections::HashSet;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use ed25519_dalek::pkcs8::{DecodePrivateKey, DecodePublicKey};
use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use oncely_engine::store::{Cursor, Digest};
use oncely_engine::{Entry, Header, Original, Record, Uuid};
use serde::{Deserialize, Serialize};

use crate::config::read_text;
use crate::reader::{Reader, decode_entry, unbase64};
use crate::{Error, Result};

const VERSION: u32 = 1;
const MARK: &str = "oncely-bundle";

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case", rename_all_fields = "camelCase", deny_unknown_fields)]
enum Line {
    OncelyBundle {
        version: u32,
        session: Uuid,
        /// How many sessions follow this one.
        #[serde(default)]
        following: usize,
    },
    /// Each comes before the first record that names it.
    Blob {
        hash: String,
        data: String,
    },
    Record {
        seq: u64,
        hash: String,
        data: String,
    },
    End {
        records: u64,
        head: String,
        public_key: Option<String>,
        signature: Option<String>,
    },
}

/// The chain's head vouches for every record, and the records for every blob.
fn statement(heads: &[(Uuid, Cursor)]) -> String {
    let heads: String = heads.iter().map(|(session, head)| format!(" {session} {} {}", head.seq, head.hash)).collect();
    format!("{MARK} {VERSION}{heads}")
}

fn read_key<K, E: std::fmt::Display>(path: &Path, parse: impl Fn(&str) -> Result<K, E>, how: &str) -> Result<K> {
    let pem = read_text(path)?.ok_or_else(|| Error::Usage(format!("{} does not exist", path.display())))?;
    parse(pem.trim()).map_err(|error| {
        Error::Usage(format!("{} is not such an Ed25519 key in PEM ({error}); make one with `{how}`", path.display()))
    })
}

pub(crate) fn signing_key(path: &Path) -> Result<SigningKey> {
    read_key(path, SigningKey::from_pkcs8_pem, "openssl genpkey -algorithm ed25519 -out key.pem")
}

pub(crate) fn public_key(path: &Path) -> Result<VerifyingKey> {
    read_key(path, VerifyingKey::from_public_key_pem, "openssl pkey -in key.pem -pubout -out key.pub")
}

pub(crate) fn write(reader: &Reader, key: Option<&SigningKey>, out: &mut dyn Write) -> Result<()> {
    let mut put = |line: Line| {
        serde_json::to_writer(&mut *out, &line)
            .map_err(Into::into)
            .and_then(|()| out.write_all(b"\n"))
            .map_err(Error::output)
    };
    let (sub_agents, mut heads) = (reader.sub_agents()?, Vec::new());
    for (reader, following) in std::iter::once(reader).chain(&sub_agents).zip((0..=sub_agents.len()).rev()) {
        put(Line::OncelyBundle { version: VERSION, session: reader.id, following })?;
        let (mut head, mut written) = (Cursor::start(reader.id.as_u128()), HashSet::new());
        for record in reader.records()? {
            let payload;
            (head, payload) = record?;
            for digest in decode_entry(head, &payload)?.record.blobs().filter(|digest| written.insert(*digest)) {
                put(Line::Blob { hash: digest.to_string(), data: BASE64_STANDARD.encode(reader.blob(digest)?) })?;
            }
            put(Line::Record { seq: head.seq, hash: head.hash.to_string(), data: BASE64_STANDARD.encode(payload) })?;
        }
        heads.push((reader.id, head));
        let key = key.filter(|_| following == 0);
        let signature = key.map(|key| BASE64_STANDARD.encode(key.sign(statement(&heads).as_bytes()).to_bytes()));
        let public_key = key.map(|key| BASE64_STANDARD.encode(key.verifying_key()));
        put(Line::End { records: head.seq, head: head.hash.to_string(), public_key, signature })?;
    }
    Ok(())
}

pub(crate) fn is_bundle(path: &Path) -> bool {
    let mut start = Vec::new();
    path.is_file()
        && File::open(path).and_then(|file| file.take(64).read_to_end(&mut start)).is_ok()
        && String::from_utf8_lossy(&start).contains(MARK)
}

pub(crate) enum Piece {
    /// What follows is of this session. All but the first are its sub-agents.
    Session(Uuid),
    Blob(Vec<u8>),
    /// As it was hashed, and decoded.
    Record(Cursor, Vec<u8>, Box<Entry>),
}

/// A bundle that has been checked to its end.
pub(crate) struct Seal {
    pub signer: Option<VerifyingKey>,
}

#[derive(Default)]
struct Checker {
    head: Option<(Uuid, Cursor)>,
    /// Those of the sessions that have ended.
    heads: Vec<(Uuid, Cursor)>,
    following: usize,
    blobs: HashSet<Digest>,
    seal: Option<Seal>,
}

/// Gives each piece to `each` once it has been checked. The pieces count only if this returns the seal.
pub(crate) fn read(path: &Path, mut each: impl FnMut(Piece)) -> Result<Seal> {
    let file = File::open(path).map_err(|error| Error::Usage(format!("cannot read {}: {error}", path.display())))?;
    let mut checker = Checker::default();
    for (number, line) in (1..).zip(BufReader::with_capacity(1 << 20, file).split(b'\n')) {
        let line = line.map_err(Error::io(format_args!("read {}", path.display())))?;
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
        if !line.is_empty() {
            let piece =
                serde_json::from_slice(line).map_err(|error| error.to_string()).and_then(|line| checker.check(line));
            piece
                .map_err(|why| Error::Damaged(format!("{}:{number}: {why}; export the session again", path.display())))?
                .map(&mut each);
        }
    }
    let records = checker.head.or(checker.heads.pop()).map_or(0, |(_, head)| head.seq);
    checker.seal.ok_or_else(|| {
        Error::Damaged(format!("{} is cut short after record {records}; export the session again", path.display()))
    })
}

impl Checker {
    fn check(&mut self, line: Line) -> Result<Option<Piece>, String> {
        let decode = |data: &str| unbase64(data).map_err(|error| error.to_string());
        match (line, &mut self.head) {
            _ if self.seal.is_some() => return Err("something follows the bundle's end".into()),
            (Line::OncelyBundle { version: VERSION, session, following }, None) => {
                if !self.heads.is_empty() && following != self.following - 1 {
                    return Err("a sub-agent is missing".into());
                }
                (self.head, self.following) = (Some((session, Cursor::start(session.as_u128()))), following);
                self.blobs.clear();
                return Ok(Some(Piece::Session(session)));
            }
            (Line::OncelyBundle { version, .. }, None) => {
                return Err(format!("bundle format {version} needs a later version of Oncely"));
            }
            (Line::OncelyBundle { .. }, Some(_)) | (_, None) => {
                return Err("each session has one header, on its first line".into());
            }
            (Line::Blob { hash, data }, Some(_)) => {
                let content = decode(&data)?;
                let digest = Some(blake3::hash(&content)).filter(|digest| digest.to_hex().as_str() == hash);
                self.blobs.insert(digest.ok_or(format!("blob {hash} fails its checksum"))?);
                return Ok(Some(Piece::Blob(content)));
            }
            (Line::Record { seq, hash, data }, Some((session, head))) => {
                let payload = decode(&data)?;
                *head = head.after(&payload);
                if head.seq != seq || head.hash.to_hex().as_str() != hash {
                    return Err(format!("record {} is missing or fails its checksum", head.seq));
                }
                let entry = Entry::decode(&payload).ok_or(format!("record {seq} needs a later version of Oncely"))?;
                let parent = self.heads.first().map(|(parent, _)| *parent);
                let begins = |header: &Header| header.id == *session && (parent.is_none() || header.parent == parent);
                if seq == 1 && !matches!(&entry.record, Record::Created(header) if begins(header)) {
                    return Err("the record does not begin its session".into());
                }
                let missing = entry.record.blobs().find(|digest| !self.blobs.contains(digest));
                return missing.map_or(Ok(Some(Piece::Record(*head, payload, entry.into()))), |digest| {
                    Err(format!("record {seq} names blob {digest}, which is missing"))
                });
            }
            (Line::End { records, head: hash, public_key, signature }, Some((_, head))) => {
                if records == 0 || records != head.seq || head.hash.to_hex().as_str() != hash {
                    return Err(format!("record {} is missing", head.seq + 1));
                }
                self.heads.extend(self.head.take());
                let verify = || {
                    let key = VerifyingKey::try_from(&decode(public_key.as_ref()?).ok()?[..]).ok()?;
                    let signature = Signature::from_slice(&decode(signature.as_ref()?).ok()?).ok()?;
                    key.verify_strict(statement(&self.heads).as_bytes(), &signature).ok().map(|()| key)
                };
                let signer = (public_key.is_some() || signature.is_some())
                    .then(|| verify().ok_or("the signature does not match the records"))
                    .transpose()?;
                self.seal = (self.following == 0).then_some(Seal { signer });
            }
        }
        Ok(None)
    }
}

/// A whole bundle in memory: the session and then its sub-agents, each with at least its first record.
pub(crate) fn load(path: &Path) -> Result<Vec<Original>> {
    let mut sessions = Vec::<Original>::new();
    read(path, |piece| match (piece, sessions.last_mut()) {
        (Piece::Session(id), _) => sessions.push(Original { id, ..Original::default() }),
        (Piece::Blob(content), Some(session)) => session.blobs.push(content),
        (Piece::Record(_, payload, _), Some(session)) => session.records.push(payload),
        (_, None) => unreachable!("a header comes first"),
    })?;
    Ok(sessions)
}
