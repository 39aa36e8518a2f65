//! The order of the sync calls that the kernel really got.

use oncely_fault_tests::kill_points::cases;

use super::*;

/// What was synced between two points, with the scratch folder and random names taken out.
fn synced_between(trace: &[String], from: &str, to: &str) -> Vec<String> {
    let span = trace.iter().skip_while(|line| *line != from).take_while(|line| *line != to);
    let name = |path: &str| match path.split_once("/work") {
        _ if path.contains("/home/") => {
            (if path.contains(".redb") || path.contains(".new-") { "store" } else { "state folder" }).into()
        }
        Some((_, rest)) if rest.contains(".oncely-") => "staged file".into(),
        Some((_, rest)) => format!("work{rest}"),
        None => path.into(),
    };
    span.filter_map(|line| line.strip_prefix("synced ")).map(name).collect()
}

fn in_workspace(mut synced: Vec<String>) -> Vec<String> {
    synced.retain(|name| name.starts_with("work") || name == "staged file");
    synced
}

#[test]
fn every_effect_waits_for_a_sync_of_the_store() {
    for case in cases().iter().filter(|case| case.tool() != "read") {
        let (_, trace) = case.stage(faulty()).run_traced(None);
        assert!(
            synced_between(&trace, "BeforeIntentCommit", "AfterIntentCommit").contains(&"store".into()),
            "{}: {trace:?}",
            case.tool()
        );
        assert_eq!(synced_between(&trace, "StoreStaged", "StoreFilled").last().unwrap(), "store");
        assert_eq!(synced_between(&trace, "StorePublished", "StoreCommitted"), ["state folder"]);
    }
}

#[test]
fn a_file_is_synced_before_its_rename_and_its_folders_before_the_outcome_also_in_recovery() {
    let (folders, write) = (["work/new/deep", "work/new", "work"], &cases()[1]);
    let (_, trace) = write.stage(faulty()).run_traced(None);
    assert_eq!(in_workspace(synced_between(&trace, "FileWritten", "BeforeRename")), ["staged file"]);
    assert_eq!(in_workspace(synced_between(&trace, "AfterRename", "BeforeOutcomeCommit")), folders);
    for point in ["FileStaged", "AfterRename"] {
        let stage = write.stage(faulty());
        stage.run_traced(Some(point));
        assert_eq!(
            in_workspace(synced_between(&stage.run_traced(None).1, "RecoveryBegun", "EvidenceGathered"))[..3],
            folders
        );
    }
}

#[test]
fn after_a_kill_a_users_later_change_to_the_file_stands() {
    for (point, state) in [("FileSynced", "failed"), ("BeforeOutcomeCommit", "done")] {
        let stage = stage_of(vec![Response::call("write", json!({"path": "file", "content": "ours"}))]);
        fs::write(stage.work("file"), "old").unwrap();
        stage.run_traced(Some(point));
        fs::write(stage.work("file"), "the user's").unwrap();
        assert_eq!(stage.run(&JOB).code, Some(0));
        assert_eq!(
            (stage.file("file"), states(&stage), Stage::files_in(&stage.work("")).len()),
            ("the user's".into(), vec![state.into()], 1)
        );
    }
}
