//! The layout inside redb. Keys are plain bytes, whose encoding is the same in every redb version.
//!
//! A stream's log is cut into chunks that each fill one page. A row per record would leave pages half empty.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use redb::{Database, ReadableDatabase, ReadableTable, StorageBackend, Table, TableDefinition};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::disk::Overlay;
use crate::error::{Fault, guarded};
use crate::journal::Queued;
use crate::{Cursor, Damage, Digest, StreamId};

const FORMAT: u32 = 1;
/// redb's default is 1 GiB. Reads are sequential and writes touch a few pages.
const CACHE_BYTES: usize = 512 * 1024;

type Definition = TableDefinition<'static, &'static [u8], &'static [u8]>;
/// [`Meta`] under the empty key, and a [`Head`] under each stream's id.
const HEADS: Definition = TableDefinition::new("heads");
/// Stream id and chunk number, to `CHUNK_MAGIC | that key | length (u16) | log bytes`.
const CHUNKS: Definition = TableDefinition::new("chunks");
/// Stream id and digest, to content. The id alone keys the stream's checkpoint.
const BLOBS: Definition = TableDefinition::new("blobs");

pub(crate) const CHUNK_BYTES: u64 = 4000;
/// Lets salvage find chunks when redb's own structure is gone. It is not UTF-8, so no text contains it.
pub(crate) const CHUNK_MAGIC: &[u8; 8] = b"\xffoncely\x01";

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Meta {
    /// Stays the first field in every format.
    format: u32,
    /// The first stream's id. It ties the witness to this store.
    pub id: StreamId,
    pub commits: u64,
    pub streams: u64,
}

/// The committed end of a stream.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Head {
    /// Whose end it is.
    pub stream: StreamId,
    /// The place after the last record.
    pub cursor: Cursor,
    /// The last [`Batch::note`](crate::Batch::note).
    pub note: Bytes,
}

/// Encodes `value` with a checksum that also covers where it is kept.
pub(crate) fn seal(key: &[u8], value: &impl Serialize) -> Vec<u8> {
    let body = postcard::to_stdvec(value).expect("our own types encode");
    let checksum = blake3::Hasher::new().update(key).update(&body).finalize();
    postcard::to_stdvec(&(checksum, Bytes::from(body))).expect("bytes encode")
}

pub(crate) fn unseal<T: DeserializeOwned>(key: &[u8], sealed: &[u8]) -> Option<T> {
    let (checksum, body): (Digest, &[u8]) = postcard::from_bytes(sealed).ok()?;
    let intact = blake3::Hasher::new().update(key).update(body).finalize() == checksum;
    intact.then(|| postcard::from_bytes(body).ok())?
}

fn key(stream: StreamId, rest: &[u8]) -> Vec<u8> {
    [&stream.to_be_bytes(), rest].concat()
}

/// Splits a chunk into its stream, its number and its log bytes. Bytes past its stated length are ignored.
pub(crate) fn parse_chunk(chunk: &[u8]) -> Option<(StreamId, u64, &[u8])> {
    let (stream, rest) = chunk.strip_prefix(CHUNK_MAGIC)?.split_first_chunk()?;
    let (number, rest) = rest.split_first_chunk()?;
    let (len, rest) = rest.split_first_chunk()?;
    let len = usize::from(u16::from_le_bytes(*len)).min(CHUNK_BYTES as usize).min(rest.len());
    Some((StreamId::from_be_bytes(*stream), u64::from_be_bytes(*number), &rest[..len]))
}

fn read_head(
    heads: &impl ReadableTable<&'static [u8], &'static [u8]>,
    stream: StreamId,
) -> Result<Option<Head>, Fault> {
    let key = key(stream, &[]);
    heads.get(key.as_slice())?.map(|row| parse_head(&key, row.value())).transpose()
}

fn parse_head(key: &[u8], row: &[u8]) -> Result<Head, Fault> {
    unseal(key, row).ok_or_else(|| Fault::structure("a stream's head fails its checksum"))
}

/// A database, and for a mere view of one its [`Overlay::retired`].
pub(crate) struct Tables(Option<Database>, Arc<AtomicBool>);

impl Tables {
    /// With `check`, redb verifies every page first.
    pub(crate) fn open(backend: impl StorageBackend, check: bool) -> Result<Self, Fault> {
        let mut builder = Database::builder();
        builder.set_cache_size(CACHE_BYTES).set_check_integrity_on_open(check);
        Ok(Self(Some(builder.create_with_backend(backend)?), Arc::default()))
    }

    /// Opens `data` without ever writing to it.
    pub(crate) fn view(data: Arc<dyn StorageBackend>, check: bool) -> Result<Self, Fault> {
        let overlay = Overlay::new(data)?;
        let (retired, mut tables) = (overlay.retired.clone(), Self::open(overlay, check)?);
        tables.1 = retired;
        Ok(tables)
    }

    fn database(&self) -> &Database {
        self.0.as_ref().expect("only `drop` takes the database")
    }

    pub(crate) fn meta(&self) -> Result<Meta, Fault> {
        let heads = self.database().begin_read()?.open_table(HEADS)?;
        let row = heads.get(&[][..])?.ok_or_else(|| Fault::structure("it has no header"))?;
        match unseal::<u32>(&[], row.value()) {
            Some(found) if found > FORMAT => Err(Fault::NewerFormat(found)),
            _ => unseal(&[], row.value()).ok_or_else(|| Fault::structure("its header fails its checksum")),
        }
    }

    pub(crate) fn heads(&self) -> Result<Vec<Head>, Fault> {
        let table = self.database().begin_read()?.open_table(HEADS)?;
        let (mut heads, mut expected) = (Vec::new(), None);
        for row in table.iter()? {
            match row? {
                (key, meta) if key.value().is_empty() => expected = unseal::<Meta>(&[], meta.value()),
                (key, head) => heads.push(parse_head(key.value(), head.value())?),
            }
        }
        match expected {
            Some(meta) if meta.streams == heads.len() as u64 => Ok(heads),
            _ => Err(Fault::structure("a stream is missing")),
        }
    }

    pub(crate) fn head(&self, stream: StreamId) -> Result<Option<Head>, Fault> {
        read_head(&self.database().begin_read()?.open_table(HEADS)?, stream)
    }

    /// Appends a range of a stream's log to `out`. It stops early where a chunk is missing or short.
    pub(crate) fn read_log(&self, stream: StreamId, range: Range<u64>, out: &mut Vec<u8>) -> Result<(), Fault> {
        let chunks = self.database().begin_read()?.open_table(CHUNKS)?;
        let mut at = range.start;
        let first = key(stream, &(at / CHUNK_BYTES).to_be_bytes());
        let last = key(stream, &((range.end - 1) / CHUNK_BYTES).to_be_bytes());
        for row in chunks.range(first.as_slice()..=last.as_slice())? {
            let (_, chunk) = row?;
            let origin = at - at % CHUNK_BYTES;
            let wanted = (at - origin) as usize..(range.end - origin).min(CHUNK_BYTES) as usize;
            let bytes = parse_chunk(chunk.value()).and_then(|(_, _, bytes)| bytes.get(wanted));
            let Some(bytes) = bytes else { break };
            out.extend(bytes);
            at += bytes.len() as u64;
        }
        Ok(())
    }

    pub(crate) fn blob(&self, stream: StreamId, digest: Digest) -> Result<Vec<u8>, Fault> {
        let blobs = self.database().begin_read()?.open_table(BLOBS)?;
        let row = blobs.get(key(stream, digest.as_bytes()).as_slice())?;
        let content = row.map(|row| row.value().to_vec()).filter(|content| blake3::hash(content) == digest);
        content.ok_or(Fault::Damaged(Damage::Blob { digest }))
    }

    pub(crate) fn checkpoint(&self, stream: StreamId) -> Result<Option<(Cursor, Bytes)>, Fault> {
        let blobs = self.database().begin_read()?.open_table(BLOBS)?;
        let key = key(stream, &[]);
        Ok(blobs.get(key.as_slice())?.and_then(|row| unseal(&key, row.value())))
    }

    /// Commits `queued` in one transaction and brings `meta` up to date.
    pub(crate) fn commit(&self, meta: &mut Meta, queued: &[Queued], quick_repair: bool) -> Result<(), Fault> {
        let mut transaction = self.database().begin_write()?;
        transaction.set_quick_repair(quick_repair);
        {
            let mut heads = transaction.open_table(HEADS)?;
            let mut chunks = transaction.open_table(CHUNKS)?;
            let mut blobs = transaction.open_table(BLOBS)?;
            for batch @ Queued { stream, cursor, log, .. } in queued {
                append_log(&mut chunks, *stream, cursor.offset - log.len() as u64, log)?;
                for blob in &batch.blobs {
                    let key = key(*stream, blake3::hash(blob).as_bytes());
                    if blobs.get(key.as_slice())?.is_none() {
                        blobs.insert(key.as_slice(), &blob[..])?;
                    }
                }
                let key = key(*stream, &[]);
                if let Some(checkpoint) = &batch.checkpoint {
                    blobs.insert(key.as_slice(), seal(&key, checkpoint).as_slice())?;
                }
                let before = read_head(&heads, *stream)?;
                meta.streams += u64::from(before.is_none());
                let note = batch.note.clone().or(before.map(|head| head.note)).unwrap_or_default();
                heads
                    .insert(key.as_slice(), seal(&key, &Head { stream: *stream, cursor: *cursor, note }).as_slice())?;
            }
            if meta.commits == 0 {
                (meta.format, meta.id) = (FORMAT, queued[0].stream);
            }
            meta.commits += 1;
            heads.insert(&[][..], seal(&[], meta).as_slice())?;
        }
        Ok(transaction.commit()?)
    }
}

fn append_log(chunks: &mut Table<&[u8], &[u8]>, stream: StreamId, mut at: u64, mut log: &[u8]) -> Result<(), Fault> {
    while !log.is_empty() {
        let key = key(stream, &(at / CHUNK_BYTES).to_be_bytes());
        let kept = (at % CHUNK_BYTES) as usize;
        let added;
        (added, log) = log.split_at(log.len().min(CHUNK_BYTES as usize - kept));
        let mut chunk = [CHUNK_MAGIC, key.as_slice(), &((kept + added.len()) as u16).to_le_bytes()].concat();
        if kept > 0 {
            let row = chunks.get(key.as_slice())?;
            let bytes = row.as_ref().and_then(|row| parse_chunk(row.value())?.2.get(..kept));
            chunk.extend(bytes.ok_or_else(|| Fault::structure("a stream's last chunk is missing"))?);
        }
        chunk.extend(added);
        chunks.insert(key.as_slice(), chunk.as_slice())?;
        at += added.len() as u64;
    }
    Ok(())
}

impl Drop for Tables {
    /// Closing commits redb's allocator state, which reads pages too. If that fails, the next open repairs.
    /// A view's pages are unchecked, and a damaged list of free pages makes redb panic twice, which aborts.
    fn drop(&mut self) {
        self.1.store(true, Relaxed);
        guarded(|| Ok(self.0.take().map(Database::close))).ok();
    }
}
