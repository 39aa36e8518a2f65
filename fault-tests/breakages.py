#!/usr/bin/env python3
"""A test of the tests: breaks a promise on purpose, in a copy of the tree, and expects the harness to fail.

With --check it only checks that each breakage still applies to the source.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SIMULATION, REAL = ["--lib"], ["--test", "real", "--"]

# What is broken, where, the text to replace and its replacement, and the tests that must notice.
BREAKAGES = [
    ("no sync before the effect", "engine/src/machine/calls.rs",
     "Action::AfterSync(Durable::Start(id))", "Action::Read(id)", SIMULATION),
    ("a commit that does not sync", "store/src/disk.rs",
     "if self.syncing.load(Relaxed) {", "if self.syncing.load(Relaxed) && false {", SIMULATION),
    ("a blind re-run", "engine/src/machine/recovery.rs",
     "(Effect::Opaque, None) => Recovery::Doubt(String::new())",
     "(Effect::Opaque, None) => Recovery::Run { maybe_applied: false }", SIMULATION),
    ("a stale receipt believed", "engine/src/machine/calls.rs",
     'Nonce(*self.derive("nonce", [self.live.nonces, 0]).as_bytes()', "Nonce(*key.0.as_bytes()", SIMULATION),
    ("a key that changes per attempt", "engine/src/machine/calls.rs",
     "call.key.unwrap_or_else(", "None.unwrap_or_else(", SIMULATION),
    ("a key trusted past its lifetime", "engine/src/machine/recovery.rs",
     "if age < lifetime", "if age < lifetime * 100", SIMULATION),
    ("a repeat allowed without a check", "engine/src/machine/calls.rs",
     "if before(doubt.checked_in) {", "if true {", SIMULATION),
    ("evidence deleted before the outcome is synced", "engine/src/driver/mod.rs",
     "Action::AfterSync(durable) =>",
     "Action::AfterSync(Durable::Release(attempt)) => self.calls.release(attempt),\nAction::AfterSync(durable) =>", SIMULATION),
    ("an event shown before its commit", "engine/src/driver/mod.rs",
     "self.defer(Deferred::Event(event()));", "self.events.as_ref().unwrap().send(event()).ok();", SIMULATION),
    ("an outcome before the folder's sync", "tools/src/files/replace.rs",
     "match self.sync_folders() {", "match io::Result::Ok(()) {", [*REAL, "syncs"]),
    ("a keeper that dies with its engine", "tools/src/sys.rs",
     "Ok(rustix::process::setsid().map(drop)?)", "Ok(())", [*REAL, "random_times"]),
    ("a silent rewind", "store/src/store.rs",
     "witness.commits > meta.commits", "false", [*REAL, "damage"]),
]


def main() -> int:
    stale = [name for name, file, old, *_ in BREAKAGES if (ROOT / file).read_text().count(old) != 1]
    if stale or "--check" in sys.argv:
        print(f"these no longer apply: {stale}" if stale else f"all {len(BREAKAGES)} breakages apply")
        return int(bool(stale))
    missed = 0
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(shutil.copytree(ROOT, Path(scratch) / "tree", ignore=shutil.ignore_patterns("target", ".git")))
        environment = os.environ | {"CARGO_TARGET_DIR": str(ROOT / "target/breakages"), "PROPTEST_MAX_SHRINK_ITERS": "0"}
        for name, file, old, new, tests in BREAKAGES:
            source = (tree / file).read_text()
            (tree / file).write_text(source.replace(old, new))
            features = ["--no-default-features"] if tests == SIMULATION else []
            command = ["cargo", "test", "--quiet", "--package", "oncely-fault-tests", *features, *tests]
            run = subprocess.run(command, cwd=tree, env=environment, capture_output=True, text=True)
            (tree / file).write_text(source)
            finding = re.search(r"panicked at .*\n(.*)", run.stdout) if "test result: FAILED" in run.stdout else None
            missed += not finding
            print(f"{name}: {'caught: ' + finding[1][:140] if finding else 'NOT CAUGHT ' + run.stderr[-300:]}", flush=True)
    return int(bool(missed))


sys.exit(main())
