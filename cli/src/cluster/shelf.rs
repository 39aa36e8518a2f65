//! One session's objects. Each is written once, under the next free number.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use axum::body::Bytes;
use futures_util::TryStreamExt;
use futures_util::future::join_all;
use object_store::aws::AmazonS3Builder;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ObjectStore, ObjectStoreExt, PutMode};
use oncely_engine::store::{self, Ship};
use oncely_engine::{Store, Uuid, id_from};
use tokio::runtime::{Builder, Runtime};

use super::variable;
use crate::{Error, Result};

const JOURNAL: &str = "journal";
/// Empty objects, each of which says that the segment with its number once existed.
const MARKS: &str = "marks";
pub(super) const ORDERS: &str = "orders";
/// What became of the order with the same number.
pub(super) const RECEIPTS: &str = "receipts";
const MAX_NAME_BYTES: usize = 100;
const FETCHED_AT_ONCE: u64 = 64;
/// With none of these, the client would ask the cloud's metadata address, which nobody has configured.
const CREDENTIALS: [&str; 5] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_METADATA_ENDPOINT",
];

/// A store's writer waits for its segment while other threads wait for that writer, so requests have their own.
static REQUESTS: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(2).enable_all().build().expect("a runtime starts"));

async fn request<T: Send + 'static>(
    work: impl Future<Output = object_store::Result<T>> + Send + 'static,
) -> io::Result<T> {
    REQUESTS.spawn(work).await?.map_err(|error| match error {
        object_store::Error::AlreadyExists { .. } => io::Error::new(io::ErrorKind::AlreadyExists, error),
        object_store::Error::NotFound { .. } => io::Error::new(io::ErrorKind::NotFound, error),
        error => io::Error::other(error),
    })
}

fn wait<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    let (sender, result) = std::sync::mpsc::sync_channel(1);
    REQUESTS.spawn(async move { sender.send(work.await) });
    result.recv().expect("the runtime is never shut down")
}

/// Every session's objects.
#[derive(Clone)]
pub(super) struct Shelves(Arc<dyn ObjectStore>);

impl Shelves {
    pub(super) fn from_env() -> Result<Self> {
        let unset = || Error::Usage("set ONCELY_JOURNAL to s3://BUCKET/PREFIX or to a shared folder".into());
        let place = variable("ONCELY_JOURNAL").ok_or_else(unset)?;
        let unusable = |error| Error::Usage(format!("ONCELY_JOURNAL={place} cannot be used: {error}"));
        let Some(in_s3) = place.strip_prefix("s3://") else {
            if !std::path::Path::new(&place).is_dir() {
                return Err(Error::Usage(format!("ONCELY_JOURNAL={place} is no folder; create or mount it")));
            }
            return Ok(Self(Arc::new(LocalFileSystem::new_with_prefix(&place).map_err(unusable)?.with_fsync(true))));
        };
        if CREDENTIALS.into_iter().all(|name| variable(name).is_none()) {
            return Err(Error::Usage(format!("S3 needs credentials; set one of {}", CREDENTIALS.join(", "))));
        }
        oncely_tools::net::choose_cryptography();
        let (bucket, prefix) = in_s3.split_once('/').unwrap_or((in_s3, ""));
        let bucket = AmazonS3Builder::from_env().with_bucket_name(bucket).build().map_err(unusable)?;
        Ok(Self(Arc::new(PrefixStore::new(bucket, prefix))))
    }

    pub(super) fn of(&self, name: &str) -> Result<Shelf> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if name.len() > MAX_NAME_BYTES
            || !name.starts_with(|c: char| c.is_ascii_alphanumeric())
            || !name.chars().all(is_plain)
        {
            return Err(Error::Usage(format!(
                "a cluster's session is named by up to {MAX_NAME_BYTES} letters, digits, `-`, `_` and `.`, starting with a letter or digit"
            )));
        }
        Ok(Shelf { objects: self.0.clone(), name: name.into(), segments: Arc::default() })
    }

    pub(super) fn names(&self) -> Result<Vec<String>> {
        let objects = self.0.clone();
        let listed = wait(request(async move { objects.list_with_delimiter(None).await }))
            .map_err(Error::io("list the sessions"))?;
        let names = listed.common_prefixes.iter().filter_map(Path::filename);
        Ok(names.filter(|name| self.of(name).is_ok()).map(String::from).collect())
    }

    /// Some servers that speak S3 ignore the condition, and then nothing would stop a worker that was replaced.
    pub(super) async fn check_fence(&self) -> Result<()> {
        let probe = Shelf { objects: self.0.clone(), name: "_probe".into(), segments: Arc::default() };
        for _ in 0..2 {
            if !probe.create(JOURNAL, 0, Vec::new()).await? {
                return Ok(());
            }
        }
        Err(Error::Usage(
            "ONCELY_JOURNAL overwrites an object when told not to; use storage that honours If-None-Match".into(),
        ))
    }
}

#[derive(Clone)]
pub(super) struct Shelf {
    objects: Arc<dyn ObjectStore>,
    pub name: String,
    /// How many segments the journal is known to have.
    pub segments: Arc<AtomicU64>,
}

impl Shelf {
    pub(super) fn id(&self) -> Uuid {
        id_from(self.handle().as_bytes())
    }

    pub(super) fn handle(&self) -> String {
        format!("{}{}", crate::places::CLUSTER, self.name)
    }

    fn path(&self, kind: &str, number: u64) -> Path {
        Path::from(format!("{}/{kind}/{number:012}", self.name))
    }

    fn put(&self, kind: &str, number: u64, content: Vec<u8>) -> impl Future<Output = io::Result<()>> + use<> {
        let (objects, path) = (self.objects.clone(), self.path(kind, number));
        request(async move { objects.put_opts(&path, content.into(), PutMode::Create.into()).await.map(drop) })
    }

    fn fetch(&self, kind: &str, number: u64) -> impl Future<Output = io::Result<Bytes>> + use<> {
        let (objects, path) = (self.objects.clone(), self.path(kind, number));
        request(async move { objects.get(&path).await?.bytes().await })
    }

    /// Says whether the number was free.
    pub(super) async fn create(&self, kind: &str, number: u64, content: Vec<u8>) -> Result<bool> {
        match self.put(kind, number, content).await {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            put => put.map(|()| true).map_err(Error::io(format!("write {}", self.path(kind, number)))),
        }
    }

    pub(super) async fn get(&self, kind: &str, number: u64) -> Result<Option<Bytes>> {
        match self.fetch(kind, number).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            fetched => fetched.map(Some).map_err(Error::io(format!("read {}", self.path(kind, number)))),
        }
    }

    /// One more than the highest number.
    pub(super) fn count(&self, kind: &str) -> Result<u64> {
        let listed = self.objects.list(Some(&format!("{}/{kind}", self.name).into()));
        let highest = |most: u64, object: object_store::ObjectMeta| async move {
            Ok(object
                .location
                .filename()
                .and_then(|name| name.parse::<u64>().ok())
                .map_or(most, |number| most.max(number + 1)))
        };
        wait(request(listed.try_fold(0, highest))).map_err(Error::io(format!("list {}/{kind}", self.name)))
    }

    /// The session's store, with its spool beside `path`. A commit is the next segment, unless a rival made that first.
    pub(super) fn store(&self, path: PathBuf) -> Result<Store> {
        let count = self.count(MARKS)?.max(self.count(JOURNAL)?).max(self.segments.load(Relaxed));
        self.segments.store(count, Relaxed);
        let fetch = |from: u64| {
            wait(join_all((from..count.min(from + FETCHED_AT_ONCE)).map(|number| self.fetch(JOURNAL, number))))
        };
        let shelf = self.clone();
        let ship: Ship = Box::new(move |number, segment| {
            wait(shelf.put(JOURNAL, number, segment)).map(|()| shelf.segments.store(number + 1, Relaxed))
        });
        let segments = (0..count).step_by(FETCHED_AT_ONCE as usize).flat_map(fetch);
        Store::mirrored(path, segments, ship).map_err(|error| match &error {
            store::Error::Io { source, .. } if source.kind() != io::ErrorKind::NotFound => {
                Error::Failed(error.to_string())
            }
            _ => Error::Damaged(format!("the shipped journal is damaged: {error}. Put its objects back from a backup")),
        })
    }

    /// Notes how long the journal is, so that the loss of its end cannot pass for a shorter history.
    pub(super) async fn mark(&self) -> Result<()> {
        match self.segments.load(Relaxed).checked_sub(1) {
            Some(last) => self.create(MARKS, last, Vec::new()).await.map(drop),
            None => Ok(()),
        }
    }
}
