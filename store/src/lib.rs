//! Append-only, hash-chained journals in one redb file, with group commit.
//!
//! A [`Store`] has one owning process and any number of streams. A [`Journal`] appends to one stream without
//! waiting; one writer commits all that is queued in a single transaction, and [`Synced`] proves that it did.
//! Every read checks the chain, so damage is an [`Error`] and never a wrong record.

mod chain;
mod disk;
mod error;
mod files;
mod journal;
mod points;
mod salvage;
mod segment;
mod store;
mod tables;
mod witness;
mod writer;

#[cfg(test)]
mod tests;

pub use chain::{Cursor, Records};
pub use disk::Disk;
pub use error::{Damage, Error};
pub use files::{create_private_folder, is_owned, remove};
pub use journal::{Batch, Journal, Synced, Urgency};
#[cfg(feature = "kill-points")]
pub use points::{ON_POINT, Point};
pub use redb::{BackendError, StorageBackend};
pub use salvage::{Remains, salvage};
pub use segment::Ship;
pub use store::Store;
pub use tables::Head;
pub use witness::closing_note;
pub use writer::Writer;

/// Names a stream within its store.
pub type StreamId = u128;

/// A blake3 hash: a link of a chain, or the address of a blob.
pub type Digest = blake3::Hash;
