//! Reads records straight from a file's bytes, for when redb refuses the file.

use std::collections::BTreeMap;
use std::path::Path;

use crate::error::Fault;
use crate::tables::{CHUNK_BYTES, CHUNK_MAGIC, parse_chunk};
use crate::{Cursor, Error, StreamId};

/// The start of a stream, as far as its chain holds.
#[derive(Debug)]
pub struct Remains {
    /// Whose records these are.
    pub stream: StreamId,
    /// The payloads, from record 1 on.
    pub records: Vec<Vec<u8>>,
}

/// Finds what is intact in the store at `path`, longest stream first, and changes nothing.
/// Later records may have existed, and the last ones found may never have been acknowledged.
pub fn salvage(path: &Path) -> Result<Vec<Remains>, Error> {
    let read = || if path.metadata()?.is_file() { std::fs::read(path) } else { Ok(Vec::new()) };
    let file = read().map_err(|error| Fault::Io(error).at(path))?;
    let mut streams: BTreeMap<StreamId, BTreeMap<u64, Vec<&[u8]>>> = BTreeMap::new();
    for (stream, number, bytes) in
        memchr::memmem::find_iter(&file, CHUNK_MAGIC).filter_map(|at| parse_chunk(&file[at..]))
    {
        streams.entry(stream).or_default().entry(number).or_default().push(bytes);
    }
    let mut found: Vec<Remains> = streams.into_iter().map(|(stream, chunks)| follow_chain(stream, &chunks)).collect();
    found.retain(|remains| !remains.records.is_empty());
    found.sort_by_key(|remains| std::cmp::Reverse(remains.records.len()));
    Ok(found)
}

/// Freed pages hold older copies of a chunk. The best copy is the one that takes the chain furthest.
fn follow_chain(stream: StreamId, chunks: &BTreeMap<u64, Vec<&[u8]>>) -> Remains {
    let (mut cursor, mut unread, mut records) = (Cursor::start(stream), Vec::new(), Vec::new());
    for copies in (0..).map_while(|number| chunks.get(&number)) {
        let kept = unread.len();
        let best = copies.iter().max_by_key(|copy| {
            unread.extend(**copy);
            let reached = read_frames(cursor, &unread, |_| ());
            unread.truncate(kept);
            (reached.seq, copy.len())
        });
        let best = best.expect("a chunk has a copy");
        unread.extend(*best);
        let reached = read_frames(cursor, &unread, |payload| records.push(payload.to_vec()));
        unread.drain(..(reached.offset - cursor.offset) as usize);
        cursor = reached;
        if (best.len() as u64) < CHUNK_BYTES {
            break;
        }
    }
    Remains { stream, records }
}

fn read_frames(from: Cursor, log: &[u8], mut each: impl FnMut(&[u8])) -> Cursor {
    let mut cursor = from;
    while let Some(payload) = cursor.read(&log[(cursor.offset - from.offset) as usize..]) {
        each(payload);
    }
    cursor
}
