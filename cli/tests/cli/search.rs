use super::*;

fn results(files: &[(&str, &str)], calls: &[(&str, Value)]) -> Vec<String> {
    let scratch = Scratch::new(
        calls.iter().map(|(tool, args)| Response::call(tool, args.clone())).chain([Response::say("done")]),
    );
    files.iter().for_each(|(name, content)| scratch.put(name, content));
    scratch.job(&["--read-only", "--tools", "+docs"]).ok();
    scratch.last_request().results()
}

#[test]
fn grep_find_and_ls_honour_ignore_files_and_say_when_there_is_more() {
    let files = [
        (".gitignore", "built/\n"),
        ("built/out.rs", "needle\n"),
        ("src/a.rs", "one\r\nNeedle\r\nthree\r\n"),
        ("src/deep/b.txt", "needle (x)\nneedle\n"),
        ("blob", "\0needle\n"),
    ];
    let (calls, expected): (Vec<_>, Vec<_>) = [
        (("grep", json!({"pattern": "^needle$", "ignoreCase": true})), "src/a.rs:2: Needle\nsrc/deep/b.txt:2: needle"),
        (
            ("grep", json!({"pattern": "Needle", "glob": "*.rs", "context": 1})),
            "src/a.rs-1- one\nsrc/a.rs:2: Needle\nsrc/a.rs-3- three",
        ),
        (("grep", json!({"pattern": "(x", "literal": true, "path": "src/deep/b.txt"})), "b.txt:1: needle (x)"),
        (("grep", json!({"pattern": "needle", "limit": 1})), "src/deep/b.txt:1: needle (x)\n[Stopped at 1 results"),
        (("grep", json!({"pattern": "("})), "Cannot search .: regex parse error"),
        (("find", json!({"pattern": "*.rs"})), "src/a.rs"),
        (("find", json!({"pattern": "src/*"})), "src/a.rs\nsrc/deep/"),
        (("ls", json!({})), ".gitignore\nblob\nbuilt/\nsrc/"),
        (("ls", json!({"path": "nowhere"})), "Cannot search nowhere"),
        (("docs", json!({"topic": "durability"})), "# "),
    ]
    .into_iter()
    .unzip();
    for (result, expected) in results(&files, &calls).iter().zip(expected) {
        assert!(result.starts_with(expected) && !result.contains("out.rs"), "{result}");
    }
}

#[test]
fn grep_shows_nothing_of_a_file_that_the_policy_guards() {
    for rule in [["--deny", "*(*.env)"], ["--ask", "read(*.env)"]] {
        let scratch =
            Scratch::new([Response::call("grep", json!({"pattern": "PW", "context": 1})), Response::say("done")]);
        scratch.put("a.env", "user\nPW=1\n");
        scratch.put("b.txt", "PW=2\n");
        scratch.job(&[&["--read-only"], &rule[..]].concat()).ok();
        assert_eq!(scratch.last_request().results(), ["b.txt:1: PW=2"]);
    }
}
