//! Damage gives the right data or exit 6, never a panic or a silent rewind.

use oncely_fault_tests::stage::in_parallel;

use super::*;

const STEPS: usize = 12;

/// A job that is finished, or was killed at its last step.
fn job(killed: bool) -> Stage {
    let command = |step| {
        format!("echo {step} >> ledger; seq {step} 200; [ {step} != {STEPS} -o -e spare ] || kill -9 $FAULT_ENGINE")
    };
    let stage = stage_of((1..=STEPS).map(|step| bash(&command(step))).collect());
    if !killed {
        fs::write(stage.work("spare"), "").unwrap();
    }
    assert_eq!(stage.run(&JOB).code, (!killed).then_some(0));
    stage
}

/// Reads a copy of the store that `harm` has changed. Says whether the damage was reported.
fn read_harmed(stage: &Stage, truth: &str, harm: impl Fn(&mut Vec<u8>)) -> bool {
    let folder = tempfile::tempdir().unwrap();
    let (copy, mut bytes) = (folder.path().join("copy.redb"), fs::read(stage.store()).unwrap());
    harm(&mut bytes);
    fs::write(&copy, &bytes).unwrap();
    fs::copy(stage.store().with_added_extension("head"), copy.with_added_extension("head")).unwrap();
    let shown = stage.run(&["show", copy.to_str().unwrap(), "--json"]);
    let reported = shown.code == Some(6)
        && shown.err.contains("is damaged")
        && shown.err.contains("record")
        && truth.starts_with(&shown.out);
    assert!(
        (reported || (shown.code == Some(0) && shown.out == truth)) && !shown.err.contains("panicked"),
        "{:?} {}",
        shown.code,
        shown.err
    );
    if reported {
        assert_eq!(stage.run(&["--session", copy.to_str().unwrap(), "-p", "More."]).code, Some(6));
    }
    assert!(fs::read(&copy).unwrap() == bytes, "a damaged store was written to");
    reported
}

#[test]
fn flipped_bits_zeroed_runs_and_truncation() {
    for killed in [false, true] {
        let stage = job(killed);
        let (truth, bytes) = (stage.run(&["show", "job", "--json"]).out, fs::read(stage.store()).unwrap());
        let mut rng = fastrand::Rng::with_seed(1);
        // The start of a page is redb's structure, and the rest is mostly our records.
        let used: Vec<_> = (0..bytes.len()).filter(|at| bytes[*at] != 0).collect();
        let structure: Vec<_> = used.iter().copied().filter(|at| at % 4096 < 64 || *at < 320).collect();
        let harms: Vec<_> = (0..150)
            .map(|round| (round % 10, *rng.choice([&used, &structure][round % 2]).unwrap(), rng.u8(..8)))
            .collect();
        let reported = in_parallel(&harms, |&(kind, at, bit)| {
            read_harmed(&stage, &truth, |bytes| match kind {
                0 => bytes.truncate(at),
                1 | 2 => bytes.iter_mut().skip(at).take(300).for_each(|byte| *byte = 0),
                _ => bytes[at] ^= 1 << bit,
            })
        });
        assert!(reported.iter().filter(|reported| **reported).count() > 30);
    }
}

#[test]
fn salvage_copies_what_is_intact_holds_it_and_leaves_the_original_alone() {
    for killed in [false, true] {
        let stage = job(killed);
        let mut bytes = fs::read(stage.store()).unwrap();
        memchr::memmem::find_iter(&bytes.clone(), "echo 7 >>").for_each(|at| bytes[at] ^= 1);
        fs::write(stage.store(), &bytes).unwrap();
        for command in [&["verify", "job"][..], &JOB] {
            let ended = stage.run(command);
            assert!(
                ended.code == Some(6) && ended.err.contains("record 33") && ended.err.contains("--salvage"),
                "{ended:?}"
            );
        }
        let salvaged = stage.run(&["verify", "job", "--salvage"]);
        assert!(
            salvaged.out.starts_with("copied 32 records into session job-salvaged\nLater calls may have had effects"),
            "{salvaged:?}"
        );
        assert_eq!(stage.run(&["audit", "job-salvaged", "--json"]).records().len(), 6);
        assert_eq!(stage.run(&["resume", "job-salvaged"]).code, Some(3));
        assert_eq!(stage.run(&["--session", "job-salvaged", "-p", "More."]).code, Some(3));
        assert_eq!(stage.file("ledger").lines().count(), STEPS);
        assert!(fs::read(stage.store()).unwrap() == bytes);
    }
}

#[test]
fn salvage_of_an_intact_store_is_whole_and_not_held() {
    let stage = job(false);
    assert!(stage.run(&["verify", "job", "--salvage"]).out.contains("That is all of them"));
    assert_eq!(stage.run(&["resume", "job-salvaged"]).out, stage.run(&JOB).out);
}

#[test]
fn a_store_put_back_from_an_older_copy_is_not_a_silent_rewind() {
    let stage = job(true);
    let older = fs::read(stage.store()).unwrap();
    assert_eq!(stage.run(&JOB).code, Some(0));
    fs::write(stage.store(), older).unwrap();
    let ended = stage.run(&JOB);
    assert!(ended.code == Some(6) && ended.err.contains("the last records are lost"), "{ended:?}");
}

#[test]
fn a_file_that_is_no_session_is_named_and_left_alone() {
    let stage = stage_of(Vec::new());
    fs::write(stage.work("notes.redb"), "my notes").unwrap();
    let ended = stage.run(&["--session", "notes.redb", "-p", "Go."]);
    assert!(
        ended.code == Some(6) && ended.err.contains("notes.redb is damaged: it is not an intact store"),
        "{ended:?}"
    );
    assert_eq!(stage.file("notes.redb"), "my notes");
}
