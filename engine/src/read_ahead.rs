//! Reading a long journal on two cores: checking its hashes takes as long as all that is then done with the records.

use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::JoinHandle;

use oncely_store::{Cursor, Error, Records};

/// Small enough for the allocator to reuse, rather than ask the kernel for each.
const PAGE_BYTES: usize = 48 << 10;
const PAGES_AHEAD: usize = 16;

/// Checked records, each with its length, and what came after the last.
#[derive(Default)]
struct Page {
    bytes: Vec<u8>,
    records: std::collections::VecDeque<(Cursor, usize)>,
    error: Option<Error>,
}

pub(crate) struct ReadAhead {
    reader: Option<(Receiver<Page>, JoinHandle<()>)>,
    page: Page,
    at: usize,
}

impl ReadAhead {
    pub(crate) fn new(mut records: Records) -> Self {
        let (sender, pages) = sync_channel(PAGES_AHEAD);
        let thread = std::thread::spawn(move || {
            let mut page = Page::default();
            while let Some((cursor, record)) =
                records.read().unwrap_or_else(|error| page.error.replace(error).and(None))
            {
                page.bytes.reserve(if page.bytes.is_empty() { 2 * PAGE_BYTES } else { 0 });
                page.bytes.extend(record);
                page.records.push_back((cursor, record.len()));
                if page.bytes.len() >= PAGE_BYTES && sender.send(std::mem::take(&mut page)).is_err() {
                    return;
                }
            }
            sender.send(page).ok();
        });
        Self { reader: Some((pages, thread)), page: Page::default(), at: 0 }
    }

    /// As [`Records::read`].
    pub(crate) fn read(&mut self) -> Result<Option<(Cursor, &[u8])>, Error> {
        loop {
            if let Some((cursor, length)) = self.page.records.pop_front() {
                self.at += length;
                return Ok(Some((cursor, &self.page.bytes[self.at - length..self.at])));
            }
            self.page.error.take().map_or(Ok(()), Err)?;
            match self.reader.as_ref().and_then(|(pages, _)| pages.recv().ok()) {
                Some(page) => (self.page, self.at) = (page, 0),
                // A thread that died must not pass for the journal's end.
                None => return self.finish().map_or_else(|panic| std::panic::resume_unwind(panic), |()| Ok(None)),
            }
        }
    }

    fn finish(&mut self) -> std::thread::Result<()> {
        let Some((pages, thread)) = self.reader.take() else { return Ok(()) };
        drop(pages);
        thread.join()
    }
}

impl Drop for ReadAhead {
    /// The thread holds the store open.
    fn drop(&mut self) {
        self.finish().ok();
    }
}
