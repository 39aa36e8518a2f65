//! A really full disk: a small tmpfs in a mount namespace of its own.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use super::*;

struct SmallDisk {
    /// Keeps the namespace alive until its stdin closes.
    holder: Child,
    /// The mount as this process can reach it.
    inside: PathBuf,
}

impl SmallDisk {
    /// `None` where user namespaces are not allowed, unless `ONCELY_REQUIRE_KERNEL` is set.
    fn at(stage: &mut Stage, folder: &Path) -> Option<Self> {
        fs::create_dir_all(folder).unwrap();
        let mut unshare = Command::new("unshare");
        unshare
            .args(["--map-root-user", "--mount", "sh", "-c", "mount -t tmpfs -o size=1m small \"$0\" && echo && cat"])
            .arg(folder);
        let mut holder = unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().ok();
        let mounted = holder
            .as_mut()
            .is_some_and(|holder| BufReader::new(holder.stdout.as_mut().unwrap()).lines().next().is_some());
        assert!(
            mounted || std::env::var_os("ONCELY_REQUIRE_KERNEL").is_none(),
            "cannot mount a tmpfs in a user namespace"
        );
        let Some(holder) = holder.filter(|_| mounted) else {
            eprintln!("not run: this machine does not allow a mount in a user namespace");
            return None;
        };
        let enter = [
            "nsenter",
            "--user",
            "--mount",
            "--preserve-credentials",
            "--target",
            &holder.id().to_string(),
            "env",
            "-C",
        ]
        .map(PathBuf::from);
        stage.program = enter.into_iter().chain([stage.work(""), faulty().into()]).collect();
        Some(Self { inside: format!("/proc/{}/root{}", holder.id(), folder.display()).into(), holder })
    }

    fn fill_but(&self, free: usize) {
        fs::write(self.inside.join("ballast"), vec![1; (1 << 20) - free]).unwrap();
    }

    fn empty(&self) {
        fs::remove_file(self.inside.join("ballast")).unwrap();
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        self.holder.wait().ok();
    }
}

#[test]
fn a_full_state_disk_stops_the_run_with_nothing_started_unrecorded() {
    for free in (0..12).map(|pages| pages * 3 * 4096) {
        let mut stage =
            stage_of((0..40).map(|step| bash(&format!("echo {step} >> ledger; seq {step} 1000"))).collect());
        let folder = stage.home().join("sessions");
        let Some(disk) = SmallDisk::at(&mut stage, &folder) else { return };
        disk.fill_but(free);
        let ended = stage.run(&JOB);
        assert!(ended.code == Some(6) && ended.err.contains("No space left"), "{free}: {ended:?}");
        disk.empty();
        assert_eq!(stage.run(&JOB).code, Some(0));
        let ledger: Vec<usize> = stage.file("ledger").lines().map(|line| line.parse().unwrap()).collect();
        let states = states(&stage);
        let happened: Vec<_> = (0..40)
            .filter(|step| states[*step] == "done" || (states[*step] == "in_doubt" && ledger.contains(step)))
            .collect();
        assert!(
            ledger == happened && states.iter().filter(|state| *state != "done").count() <= 2,
            "{free}: {ledger:?} {states:?}"
        );
    }
}

#[test]
fn output_that_fills_the_spool_costs_only_the_saved_copy() {
    let mut stage = stage_of(vec![bash("echo x >> ledger; seq 1000000")]);
    let folder = stage.home().join("sessions");
    let Some(_disk) = SmallDisk::at(&mut stage, &folder) else { return };
    let ended = stage.run(&JOB);
    assert!(
        ended.code == Some(0) && ended.out.contains("1000000\n") && ended.out.contains("could not be saved"),
        "{}",
        ended.err
    );
    assert_eq!(stage.file("ledger"), "x\n");
}

#[test]
fn a_full_workspace_leaves_the_file_wholly_old() {
    let mut stage = stage_of(vec![Response::call("write", json!({"path": "file", "content": "new ".repeat(20_000)}))]);
    let folder = stage.work("");
    let Some(disk) = SmallDisk::at(&mut stage, &folder) else { return };
    fs::write(disk.inside.join("file"), "old").unwrap();
    disk.fill_but(8 * 4096);
    assert!(stage.run(&JOB).out.contains("No space left on device"));
    disk.empty();
    assert_eq!(
        (fs::read(disk.inside.join("file")).unwrap(), Stage::files_in(&disk.inside).len()),
        (b"old".to_vec(), 1)
    );
}
