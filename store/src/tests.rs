use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;

use super::*;

fn scratch() -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state/a.redb");
    (folder, path)
}

fn read_all(store: &Store, stream: StreamId) -> Result<Vec<Vec<u8>>, Error> {
    let (mut records, mut all) = (store.records(stream, Cursor::start(stream))?, Vec::new());
    while let Some((_, payload)) = records.read()? {
        all.push(payload.to_vec());
    }
    Ok(all)
}

async fn commit(journal: &mut Journal, payload: &[u8]) -> Result<Synced, Error> {
    journal.push(payload);
    journal.submit(Batch::default(), Urgency::Soon);
    journal.flush().await
}

fn sample(number: usize) -> Vec<u8> {
    format!("<record {number}>").repeat(100).into_bytes()
}

async fn fill(store: &Store, count: usize) -> Vec<Vec<u8>> {
    let (mut journal, records) = (store.journal(7).unwrap(), (1..=count).map(sample).collect::<Vec<_>>());
    for record in &records {
        commit(&mut journal, record).await.unwrap();
    }
    records
}

/// A copy of an open store is what a kill would leave.
fn copy_as_if_killed(from: &Path, to: &Path) {
    fs::copy(from, to).unwrap();
    fs::copy(files::witness_path(from), files::witness_path(to)).unwrap();
}

fn spoil(path: &Path, text: &str) {
    let mut bytes = fs::read(path).unwrap();
    for at in memchr::memmem::find_iter(&bytes.clone(), text) {
        bytes[at] ^= 1;
    }
    fs::write(path, bytes).unwrap();
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn interleaved_streams_read_back_after_reopening(steps in prop::collection::vec((0..3usize, 0..9000usize, any::<bool>()), 1..40)) {
        let disk = Disk::in_memory();
        let (store, mut writer) = Store::on_disk(disk.clone()).unwrap();
        let mut journals = [0, 1, 2].map(|stream| store.journal(stream).unwrap());
        let mut expected = [vec![], vec![], vec![]];
        for (step, (stream, size, commit)) in steps.into_iter().enumerate() {
            expected[stream].push(vec![step as u8; size]);
            journals[stream].push(&vec![step as u8; size]);
            journals[stream].submit(Batch::default(), Urgency::Soon);
            if commit {
                writer.commit_queued();
            }
        }
        writer.commit_queued();
        drop((journals, writer, store));
        let (store, _writer) = Store::on_disk(disk).unwrap();
        prop_assert_eq!([0, 1, 2].map(|stream| read_all(&store, stream).unwrap()), expected);
    }
}

#[tokio::test]
async fn blobs_note_and_checkpoint_share_the_records_transaction() {
    let (_folder, path) = scratch();
    let store = Store::create(&path);
    let mut journal = store.journal(7).unwrap();
    let at = journal.push(b"one");
    let batch = Batch { blobs: vec!["old".into()], note: Some("note".into()), checkpoint: Some("sum".into()) };
    journal.submit(batch, Urgency::Soon);
    commit(&mut journal, b"two").await.unwrap();
    assert_eq!(closing_note(&path), None);
    store.close();

    assert_eq!(closing_note(&path), Some("note".into()));
    let store = Store::read_only_checked(&path).unwrap();
    assert_eq!(store.blob(7, blake3::hash(b"old")).unwrap(), b"old");
    assert_eq!(store.checkpoint(7).unwrap(), Some((at, "sum".into())));
    assert_eq!(store.records(7, at).unwrap().read().unwrap().unwrap().1, b"two");
    assert!(matches!(store.blob(7, blake3::hash(b"new")), Err(Error::Damaged { .. })));
    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!([mode(path.parent().unwrap()), mode(&path), mode(&files::witness_path(&path))], [0o700, 0o600, 0o600]);
}

#[tokio::test]
async fn a_file_and_a_stream_have_one_owner() {
    let (_folder, path) = scratch();
    let (store, rival) = (Store::create(&path), Store::create(&path));
    let records = fill(&store, 1).await;
    assert!(matches!(commit(&mut rival.journal(8).unwrap(), b"x").await, Err(Error::Busy { .. })));
    assert!(matches!(Store::open(&path), Err(Error::Busy { .. })));
    let journal = store.journal(7).unwrap();
    assert!(matches!(store.journal(7), Err(Error::Busy { .. })));
    drop((journal, store, rival));
    assert_eq!(read_all(&Store::open(&path).unwrap(), 7).unwrap(), records);
    assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 2);
}

#[tokio::test]
async fn reading_a_crashed_store_changes_nothing() {
    let (folder, path) = scratch();
    let (store, crashed) = (Store::create(&path), folder.path().join("crashed"));
    let records = fill(&store, 5).await;
    copy_as_if_killed(&path, &crashed);
    let before = fs::read(&crashed).unwrap();
    assert_eq!(read_all(&Store::read_only(&crashed).unwrap(), 7).unwrap(), records);
    assert_eq!(read_all(&Store::open(&crashed).unwrap(), 7).unwrap(), records);
    assert!(fs::read(&crashed).unwrap() == before);
}

#[tokio::test]
async fn a_damaged_last_commit_is_not_a_silent_rewind() {
    let (folder, path) = scratch();
    let (store, crashed) = (Store::create(&path), folder.path().join("crashed"));
    let records = fill(&store, 5).await;
    copy_as_if_killed(&path, &crashed);
    spoil(&crashed, "<record 5>");
    let Err(Error::Damaged { damage, .. }) = Store::open(&crashed) else { panic!("opened") };
    assert_eq!(damage, Damage::Rewound { found: 4, synced: 5 });
    assert_eq!(salvage(&crashed).unwrap()[0].records, records[..4]);
}

#[tokio::test]
async fn a_damaged_record_is_named_and_those_before_it_are_salvaged() {
    let (_folder, path) = scratch();
    let records = fill(&Store::create(&path), 20).await;
    assert_eq!(salvage(&path).unwrap()[0].records, records);
    spoil(&path, "<record 12>");
    let Err(Error::Damaged { damage, .. }) = read_all(&Store::open(&path).unwrap(), 7) else { panic!("read") };
    assert_eq!(damage, Damage::Record { seq: 12 });
    assert_eq!(salvage(&path).unwrap()[0].records, records[..11]);
}

#[test]
fn a_file_that_is_not_a_store_is_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("notes");
    for content in ["", "my notes"] {
        fs::write(&path, content).unwrap();
        assert!(matches!(Store::open_or_create(&path), Err(Error::Damaged { .. })));
        assert_eq!(fs::read_to_string(&path).unwrap(), content);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}

#[test]
fn a_newer_format_is_refused_by_number() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("future.redb");
    let transaction = redb::Database::create(&path).unwrap().begin_write().unwrap();
    let heads = redb::TableDefinition::<&[u8], &[u8]>::new("heads");
    transaction.open_table(heads).unwrap().insert(&[][..], tables::seal(&[], &(2u32, "more")).as_slice()).unwrap();
    transaction.commit().unwrap();
    assert!(matches!(Store::open(&path), Err(Error::NewerFormat { found: 2, .. })));
}

#[tokio::test]
async fn no_flipped_bit_in_a_page_header_gives_a_reader_wrong_records_or_aborts_it() {
    let (folder, path) = scratch();
    let records = fill(&Store::create(&path), 6).await;
    let (bytes, harmed) = (fs::read(&path).unwrap(), folder.path().join("harmed"));
    fs::copy(files::witness_path(&path), files::witness_path(&harmed)).unwrap();
    for (at, bit) in
        (0..bytes.len()).filter(|at| at % 4096 < 12 && bytes[*at] != 0).flat_map(|at| (0..8).map(move |bit| (at, bit)))
    {
        let mut bytes = bytes.clone();
        bytes[at] ^= 1 << bit;
        fs::write(&harmed, bytes).unwrap();
        let read = Store::read_only(&harmed).and_then(|store| store.heads().and_then(|_| read_all(&store, 7)));
        assert!(read.is_err() || read.unwrap() == records, "byte {at}, bit {bit}");
    }
}

type Shelf = std::sync::Arc<std::sync::Mutex<Vec<bytes::Bytes>>>;

fn mirrored(shelf: &Shelf) -> Result<Store, Error> {
    let (segments, shelf) = (shelf.lock().unwrap().clone(), shelf.clone());
    let ship = move |number, segment: Vec<u8>| {
        let mut shelf = shelf.lock().unwrap();
        (number == shelf.len() as u64)
            .then(|| shelf.push(segment.into()))
            .ok_or(std::io::ErrorKind::AlreadyExists.into())
    };
    Store::mirrored("shelf", segments.into_iter().map(Ok), Box::new(ship))
}

#[tokio::test]
async fn an_owner_that_was_replaced_commits_nothing_more() {
    let shelf = Shelf::default();
    let stale = mirrored(&shelf).unwrap();
    let mut records = fill(&stale, 300).await;
    records.extend(fill(&mirrored(&shelf).unwrap(), 1).await);
    assert!(matches!(commit(&mut stale.journal(7).unwrap(), b"intent").await, Err(Error::Busy { .. })));
    assert_eq!(read_all(&mirrored(&shelf).unwrap(), 7).unwrap(), records);
    shelf.lock().unwrap().swap(3, 4);
    assert!(mirrored(&shelf).is_err_and(|error| error.to_string().contains("segment 3 fails")));
}

#[test]
fn a_second_panic_in_redb_names_the_damage_and_exits_with_6() {
    struct PanicsAgain;
    impl Drop for PanicsAgain {
        fn drop(&mut self) {
            panic!("second");
        }
    }
    if std::env::var_os("PANIC_TWICE").is_some() {
        let _ = crate::error::guarded::<()>(|| {
            let _unwound = PanicsAgain;
            panic!("first")
        });
        return;
    }
    let mut test = std::process::Command::new(std::env::current_exe().unwrap());
    let ended = test.args(["a_second_panic", "--nocapture"]).env("PANIC_TWICE", "1").output().unwrap();
    let said = String::from_utf8(ended.stderr).unwrap();
    assert!(ended.status.code() == Some(6) && said.contains("damaged") && !said.contains("panicked"), "{said}");
}
