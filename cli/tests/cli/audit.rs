use super::*;

const NASTY: &str = "\u{1b}]0;title\u{7}</script><img src=x onerror=alert(1)>";

/// A finished job with a write, an edit, a failed command, a read and an unknown tool.
fn worked() -> Scratch {
    let edit = json!({"path": "src/a", "edits": [{"oldText": "one", "newText": "two"}]});
    let scratch = Scratch::new([
        Response::call("write", json!({"path": "src/a", "content": "one\n"})),
        Response::say(NASTY).and_call("edit", edit),
        bash(&format!("echo '{NASTY}'; exit 3")),
        Response::call("read", json!({"path": "src/a"})).and_call("=cmd|calc", json!({})),
        Response::say("done"),
        Response::say("elsewhere"),
    ]);
    scratch.put("src/a", "zero\n");
    scratch.job(&[]).ok();
    scratch
}

fn elsewhere(scratch: &Scratch) -> Scratch {
    let other = Scratch::new([]);
    fs::copy(scratch.home().join("models.json"), other.home().join("models.json")).unwrap();
    other
}

#[test]
fn the_audit_opens_with_a_summary_and_can_be_filtered_or_opened_at_one_call() {
    let scratch = worked();
    let out = scratch.run(&["audit"]).ok().out;
    for expected in [
        "Outcome          done",
        "Calls            5 (3 with side effects)",
        "Files changed    src/a",
        "Commands failed  ",
        "[exit 3]",
    ] {
        assert!(out.contains(expected), "{expected}: {out}");
    }
    let tools = |filter: &[&str]| {
        let calls = scratch.run(&[&["audit", "--json"], filter].concat()).ok().lines();
        calls.iter().map(|call| call["tool"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(tools(&["--tool", "bash,read"]), "bash read");
    assert_eq!(tools(&["--state", "failed"]), "bash =cmd|calc");
    assert_eq!(tools(&["--all", "--path", "./src"]), "write edit read");
    assert_eq!([tools(&["--since", "1h", "--tool", "w*"]), tools(&["--until", "2020-01-01"])], ["write", ""]);

    let key = scratch.run(&["audit", "--json"]).lines()[0]["key"].as_str().unwrap().to_owned();
    let page = scratch.run(&["audit", "job", &key[..6]]).ok().out;
    assert!(
        page.contains(&key) && page.contains("Attempt 1") && page.contains("-zero\n") && page.contains("+one\n"),
        "{page}"
    );
    scratch.run(&["audit", "job", "zzz"]).fails(2, "no call has a key");
}

#[test]
fn text_from_a_model_or_a_tool_stays_text_on_a_terminal_in_csv_and_in_html() {
    let scratch = worked();
    for command in [&["audit", "--diff"][..], &["show", "--full"], &["watch"], &["audit", "--csv"]] {
        assert!(!scratch.run(command).ok().out.contains(['\u{1b}', '\u{7}']), "{command:?}");
    }
    let table = scratch.run(&["audit", "--csv"]).out;
    let rows: Vec<_> = csv::Reader::from_reader(table.as_bytes()).into_records().map(Result::unwrap).collect();
    assert_eq!((rows.len(), &rows[2][9], &rows[4][3]), (5, "3", "'=cmd|calc"));
    scratch.run(&["--export", "job", "report.html"]).ok();
    let page = scratch.file("report.html").unwrap();
    assert!(page.contains("onerror=alert") && !page.contains("<img") && page.matches("</script>").count() == 2);
}

#[test]
fn a_bundle_is_verified_read_and_resumed_elsewhere_and_imports_once() {
    let (scratch, head) =
        (worked(), |ran: Ran| ran.out.lines().find_map(|line| line.strip_prefix("head ")).unwrap().to_owned());
    let (other, noted) = (elsewhere(&scratch), head(scratch.run(&["verify"]).ok()));
    other.put("job.jsonl", scratch.run(&["export", "job"]).ok().out.replace('\n', "\r\n"));
    other.put("src/a", "two\n");
    assert!(other.run(&["verify", "job.jsonl", "--head", &noted]).ok().out.contains("it ends at the given head"));
    assert_eq!(
        other.run(&["audit", "job.jsonl", "--json", "--diff"]).ok().out,
        scratch.run(&["audit", "--json", "--diff"]).out
    );
    assert!(other.run(&["import", "job.jsonl"]).ok().out.starts_with("imported job"));
    assert_eq!(other.run(&["-c", "-p", "More."]).ok().out, "elsewhere\n");
    assert_eq!(other.run(&["import", "job.jsonl"]).ok().out, "job is already here\n");
    assert!(other.run(&["verify", "job", "--head", &noted]).ok().out.contains("vouches for none of the"));
    scratch.run(&["verify", "--head", &head(other.run(&["verify"]))]).fails(6, "cut short or rewritten");
    other.run(&["undo", "job", "--all"]).ok();
    assert_eq!([other.file("src/a"), scratch.file("src/a")], [Some("zero\n".into()), Some("two\n".into())]);
}

#[test]
fn any_change_to_a_bundle_is_named_and_a_signature_binds_it_to_its_key() {
    use ed25519_dalek::pkcs8::spki::der::pem::LineEnding::LF;
    use ed25519_dalek::pkcs8::{EncodePrivateKey, EncodePublicKey};
    let scratch = worked();
    for (name, seed) in [("ours", 1), ("theirs", 2)] {
        let key = ed25519_dalek::SigningKey::from_bytes(&[seed; 32]);
        scratch.put(&format!("{name}.pem"), key.to_pkcs8_pem(LF).unwrap());
        scratch.put(&format!("{name}.pub"), key.verifying_key().to_public_key_pem(LF).unwrap());
    }
    scratch.run(&["export", "--sign", "ours.pem", "-o", "signed.jsonl"]).ok();
    scratch.run(&["export", "-o", "plain.jsonl"]).ok();
    assert!(
        scratch.run(&["verify", "signed.jsonl", "--key", "ours.pub"]).ok().out.ends_with("signed by the given key\n")
    );
    scratch.run(&["verify", "signed.jsonl", "--key", "theirs.pub"]).fails(6, "not signed by the given key");
    scratch.run(&["verify", "plain.jsonl", "--key", "ours.pub"]).fails(6, "not signed by the given key");
    scratch.run(&["export", "--sign", "ours.pub"]).fails(2, "openssl genpkey");

    let bundle = scratch.file("signed.jsonl").unwrap();
    let lines: Vec<_> = bundle.lines().collect();
    let blob = lines.iter().position(|line| line.contains("\"blob\"")).unwrap();
    let without = |at: usize| [&lines[..at], &lines[at + 1..]].concat().join("\n");
    let (last, end): (Value, Value) =
        (lines[lines.len() - 3].parse().unwrap(), lines[lines.len() - 1].parse().unwrap());
    let shortened = json!({"type": "end", "records": last["seq"], "head": last["hash"], "publicKey": end["publicKey"], "signature": end["signature"]});
    for (changed, finding) in [
        (without(3), "bad.jsonl:4: record 3 is missing or fails its checksum"),
        (bundle.replacen("\"data\":\"", "\"data\":\"AAAA", 1), "bad.jsonl:2: record 1 is missing"),
        (without(blob), "which is missing"),
        (without(lines.len() - 1), "is cut short"),
        (format!("{}\n{shortened}", lines[..lines.len() - 2].join("\n")), "the signature does not match"),
    ] {
        scratch.put("bad.jsonl", changed);
        scratch.run(&["verify", "bad.jsonl"]).fails(6, finding);
        elsewhere(&scratch).run(&["import", scratch.path("bad.jsonl").to_str().unwrap()]).fails(6, finding);
    }
}

#[test]
fn a_call_that_was_open_at_export_is_in_doubt_where_it_is_imported() {
    let scratch = Scratch::new([bash(WAITING), Response::say("done")]);
    let (child, other) = (scratch.begin(&[]), elsewhere(&scratch));
    other.put("job.jsonl", scratch.run(&["export"]).ok().out);
    scratch.put("finish", "");
    finish(child).ok();
    other.run(&["import", "job.jsonl"]).ok();
    other.run(&["resume", "job"]).fails(3, "may or may not have taken effect");
}

#[test]
fn nothing_is_deleted_unless_asked_and_unfinished_work_only_by_force() {
    let scratch = Scratch::new([bash("seq 5000"), Response::say("done"), Response::error(401, "No")]);
    scratch.job(&[]).ok();
    scratch.run(&["--session-id", "failed", "-p", "Go."]).fails(1, "401");
    assert_eq!(scratch.run(&["rm", "--older-than", "1d"]).ok().out, "");
    scratch.run(&["rm", ""]).fails(2, "must not be empty");
    assert_eq!(
        scratch.run(&["rm", "--older-than", "0s"]).fails(2, "failed is unfinished (failed) and was kept").out,
        "removed job\n"
    );
    scratch.run(&["rm", "failed", "--force"]).ok();
    let folder = fs::read_dir(scratch.home().join("sessions")).unwrap().next().unwrap().unwrap().path();
    assert_eq!(fs::read_dir(folder).unwrap().count(), 0);
}
