use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::*;

/// Every file and folder with its mode and bytes.
fn tree(folder: &Path) -> BTreeMap<PathBuf, (u32, Option<Vec<u8>>)> {
    let entries = fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    let entry = |path: PathBuf| (path.clone(), (path.metadata().unwrap().permissions().mode(), fs::read(path).ok()));
    entries.flat_map(|path| tree(&path).into_iter().chain([entry(path)])).collect()
}

fn keys(scratch: &Scratch) -> Vec<String> {
    scratch
        .run(&["audit", "job", "--json"])
        .ok()
        .lines()
        .iter()
        .map(|call| call["key"].as_str().unwrap()[..12].into())
        .collect()
}

fn write(path: &str, content: &str) -> Response {
    Response::call("write", json!({"path": path, "content": content}))
}

#[test]
fn a_tracked_task_with_a_kill_in_it_is_undone_byte_for_byte_and_so_is_the_undo() {
    let command = "sed -i s/b/B/ text; rm gone; chmod 755 script; mkdir -p made/deep; printf '\\0\\377' > made/deep/bin; \
        mv old new; echo built > target/out; touch ../began; until [ -e ../finish ]; do sleep 0.01; done";
    let edit = Response::call("edit", json!({"path": "text", "edits": [{"oldText": "a", "newText": "A"}]}));
    let scratch = Scratch::new([
        edit,
        write("fresh/dir/file", "x"),
        bash(command),
        write("text", "last"),
        Response::say("done"),
        Response::say("seen"),
    ]);
    for (name, content) in [
        ("text", &b"a\r\nb\xe9\r\n"[..]),
        ("gone", b"keep me"),
        ("script", b"#!"),
        ("old", b"moved"),
        (".gitignore", b"target\n"),
        ("target/out", b"built\n"),
    ] {
        scratch.put(name, content);
    }
    let before = tree(&scratch.path(""));
    let mut child = scratch.command(&["--track", "--session-id", "job", "-p", "Go."]).spawn().unwrap();
    until(|| scratch.file("../began").is_some());
    child.kill().and_then(|()| child.wait()).unwrap();
    scratch.run(&["undo", "job", "--all"]).fails(2, "a call is still open");
    scratch.put("../finish", "");
    scratch.run(&["resume", "job"]).ok();
    let (after, command) = (
        tree(&scratch.path("")),
        scratch.run(&["audit", "job", "--json", "--diff", "--tool", "bash"]).lines().remove(0),
    );
    let changed: Vec<_> = command["files"]
        .as_array()
        .unwrap()
        .iter()
        .map(|file| file["path"].as_str().unwrap().split_once("/work/").unwrap().1)
        .collect();
    assert_eq!(changed, ["gone", "made/deep/bin", "new", "old", "script", "text"]);
    assert!(command["diff"].as_str().unwrap().contains("-keep me"));

    let preview = scratch.run(&["undo", "job", "--since", &keys(&scratch)[0], "--dry-run"]).ok().out;
    assert!(
        preview.contains("Would delete made/deep/bin\n")
            && preview.contains("Cannot be undone:")
            && tree(&scratch.path("")) == after
    );
    let report = scratch.run(&["undo", "job", "--since", &keys(&scratch)[0]]).ok().out;
    assert_eq!(tree(&scratch.path("")), before);
    let take_back: Vec<_> = report.lines().last().unwrap().split(' ').skip_while(|word| *word != "undo").collect();
    scratch.run(&take_back).ok();
    assert_eq!(tree(&scratch.path("")), after);
    scratch.run(&["-c", "-p", "Well?"]).ok();
    assert!(scratch.last_request().user_messages()[1].contains("The user did this themselves:\n`undo "));
}

#[test]
fn a_file_that_something_else_has_changed_is_refused_and_the_others_are_restored() {
    let scratch = Scratch::new([
        write("a", "1"),
        write("b", "1"),
        write("c", "1"),
        bash("echo more >> c"),
        write("c", "2"),
        Response::say("done"),
    ]);
    ["a", "b", "c"].iter().for_each(|name| scratch.put(name, "0"));
    scratch.job(&[]).ok();
    scratch.put("b", "the user's");
    let files = || ["a", "b", "c"].map(|name| scratch.file(name).unwrap());
    let out = scratch.run(&["undo", "job", "--all"]).fails(1, "2 files not put back").out;
    assert!(
        out.contains("Refused:\n  b: something else has changed it since") && files() == ["0", "the user's", "2"],
        "{out}"
    );
    scratch.run(&["undo", "job", "--call", &keys(&scratch)[4]]).ok();
    scratch.run(&["undo", "job", "--call", &keys(&scratch)[1], "--force"]).ok();
    assert_eq!(files(), ["0", "0", "1more\n"]);
    scratch.run(&["undo", "job", "--call", keys(&scratch).last().unwrap()]).ok();
    assert_eq!(files()[1], "the user's");
}

#[test]
fn tracking_does_not_take_a_file_that_only_stopped_being_ignored_for_a_new_one() {
    let scratch = Scratch::new([bash("rm .gitignore"), Response::say("done")]);
    scratch.put(".gitignore", "private\n");
    scratch.put("private", "mine");
    scratch.job(&["--track"]).ok();
    scratch.run(&["undo", "--all"]).ok();
    assert_eq!([scratch.file("private"), scratch.file(".gitignore")], [Some("mine".into()), Some("private\n".into())]);
}

#[test]
fn moved_and_deleted_folders_come_back_as_they_were() {
    let scratch = Scratch::new([bash("mv src lib; mv kept/inner empty/; rm -r private"), Response::say("done")]);
    ["src/deep/a", "kept/inner/b", "kept/c", "private/sub/d", "empty/.keep"]
        .into_iter()
        .for_each(|name| scratch.put(name, name));
    fs::set_permissions(scratch.path("private"), PermissionsExt::from_mode(0o700)).unwrap();
    let before = tree(&scratch.path(""));
    scratch.job(&["--track"]).ok();
    scratch.run(&["undo", "job", "--all"]).ok();
    assert_eq!(tree(&scratch.path("")), before);
}
