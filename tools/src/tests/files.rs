use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

async fn edited(before: &[u8], edits: &[(&str, &str)]) -> (Vec<u8>, Output) {
    let scratch = Scratch::new();
    scratch.put("f", before);
    let edits: Vec<_> = edits.iter().map(|(old, new)| json!({"oldText": old, "newText": new})).collect();
    let output = scratch.run(&edit(), json!({"path": "f", "edits": edits})).await;
    (scratch.get("f"), output)
}

#[tokio::test]
async fn edit_matches_across_line_endings_and_new_lines_follow_their_neighbours() {
    assert_eq!(edited(b"a\r\nb\r\nc\r\n", &[("a\nb", "x\ny\nz")]).await.0, b"x\r\ny\r\nz\r\nc\r\n");
    assert_eq!(edited(b"a\nb\r\nc\nd\re\n", &[("a\nb\nc\nd", "a\nB\nB\nc\nd")]).await.0, b"a\nB\r\nB\r\nc\nd\re\n");
    assert_eq!(edited(b"a\r\nlast", &[("last", "one\ntwo")]).await.0, b"a\r\none\r\ntwo");
}

#[tokio::test]
async fn a_byte_order_mark_is_hidden_and_kept() {
    for old in ["first", "\u{feff}first"] {
        assert_eq!(edited("\u{feff}first\n".as_bytes(), &[(old, "1st")]).await.0, "\u{feff}1st\n".as_bytes());
    }
    let scratch = Scratch::new();
    scratch.put("f", "\u{feff}first\n");
    assert_eq!(scratch.run(&read(), json!({"path": "f"})).await.as_text(), "first\n");
}

#[tokio::test]
async fn edit_keeps_bytes_that_are_not_utf8() {
    assert_eq!(edited(b"caf\xe9\nold\n", &[("old", "new")]).await.0, b"caf\xe9\nnew\n");
}

#[tokio::test]
async fn a_loose_match_changes_only_its_span_and_inserts_literally() {
    let before = "“keep”  \nsay(“hi”)  \nend\n‘also’ \n";
    let (after, output) = edited(before.as_bytes(), &[("say(\"hi\")\nend", "$& $1\nfin")]).await;
    assert_eq!(String::from_utf8(after).unwrap(), "“keep”  \n$& $1\nfin\n‘also’ \n");
    let details: Value = serde_json::from_str(&output.details.unwrap()).unwrap();
    let patch = "--- f\n+++ f\n@@ -1,4 +1,4 @@\n “keep”  \n-say(“hi”)  \n-end\n+$& $1\n+fin\n ‘also’ \n";
    assert_eq!((&details["patch"], &details["firstChangedLine"]), (&json!(patch), &json!(2)));
}

#[tokio::test]
async fn a_diff_deep_in_a_file_has_the_right_line_numbers() {
    let before: String = (1..=500).map(|line| format!("line {line}\n")).collect();
    let details = edited(before.as_bytes(), &[("line 300\n", "")]).await.1.details.unwrap();
    let patch = "--- f\n+++ f\n@@ -297,7 +297,6 @@\n line 297\n line 298\n line 299\n-line 300\n line 301\n line 302\n line 303\n";
    assert_eq!(serde_json::from_str::<Value>(&details).unwrap()["patch"], patch);
}

#[tokio::test]
async fn an_edit_that_cannot_be_placed_changes_nothing() {
    let cases: [(&[(&str, &str)], &str); 6] = [
        (&[("abc", "x"), ("nope", "x")], "edit 2 was not found"),
        (&[("zz", "x")], "more than once"),
        (&[("ab", "x"), ("bc", "y")], "edits 1 and 2 overlap"),
        (&[("", "x")], "is empty"),
        (&[("abc", "abc")], "leave it as it is"),
        (&[], "at least one"),
    ];
    for (edits, cause) in cases {
        let (after, output) = edited(b"abc zzz", edits).await;
        assert!(after == b"abc zzz" && output.is_error && output.as_text().contains(cause), "{output:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn an_edit_to_a_crlf_file_is_the_edit_to_its_lf_twin(head in "[ab\n]{0,9}", old in "[a\n]{0,4}", new in "[ac\n]{0,6}") {
        let (old, crlf) = (format!("{old}<{old}"), |text: String| text.replace('\n', "\r\n").into_bytes());
        let (before, edits) = (crlf(format!("{head}{old}{head}\n")), [(old.as_str(), new.as_str())]);
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        prop_assert_eq!(runtime.block_on(edited(&before, &edits)).0, crlf(format!("{head}{new}{head}\n")));
    }
}

#[tokio::test]
async fn write_goes_through_links_keeps_the_mode_and_says_when_it_parts_hard_links() {
    let scratch = Scratch::new();
    scratch.put("script", "old");
    fs::set_permissions(scratch.path("script"), fs::Permissions::from_mode(0o750)).unwrap();
    fs::hard_link(scratch.path("script"), scratch.path("twin")).unwrap();
    symlink("script", scratch.path("link")).unwrap();
    symlink("new/deep/file", scratch.path("dangling")).unwrap();
    let output = scratch.run(&write(), json!({"path": "link", "content": "new"})).await;
    scratch.run(&write(), json!({"path": "dangling", "content": "made"})).await;

    assert_eq!(output.as_text(), "Wrote 3 bytes to link.\nIts other hard links keep the old content.");
    assert_eq!(["script", "twin", "new/deep/file"].map(|name| scratch.get(name)), [&b"new"[..], b"old", b"made"]);
    assert!(scratch.path("link").is_symlink() && scratch.path("dangling").is_symlink());
    assert_eq!(fs::metadata(scratch.path("script")).unwrap().mode() & 0o777, 0o750);
}

#[tokio::test]
async fn a_file_that_changes_after_it_was_hashed_is_not_overwritten() {
    for existed in [true, false] {
        let (scratch, tool) = (Scratch::new(), write());
        if existed {
            scratch.put("f", "old");
        }
        let call = scratch.call(json!({"path": "f", "content": "ours"}));
        let prepared = tool.prepare(call.clone()).await.unwrap();
        scratch.put("f", "the user's");
        assert!(matches!(prepared.effect.await, Evidence::Finished(output) if output.is_error));
        tool.release(&call, &prepared.plan);
        assert_eq!((scratch.get("f"), fs::read_dir(scratch.path("")).unwrap().count()), (b"the user's".to_vec(), 1));
    }
}

#[tokio::test]
async fn two_sessions_editing_one_file_both_land() {
    let (scratch, tool) = (Scratch::new(), edit());
    scratch.put("f", "a b");
    let change = |old, new| scratch.run(&tool, json!({"path": "f", "oldText": old, "newText": new}));
    tokio::join!(change("a", "A"), change("b", "B"));
    assert_eq!(scratch.get("f"), b"A B");
}

/// `rebooted` loses the marker, which leaves only the file to judge by.
#[tokio::test]
async fn inspecting_a_write_acts_on_positive_evidence_only() {
    let done = Evidence::Finished(Output::text("Wrote 3 bytes to f."));
    let unknown = Evidence::Unknown("The file is neither as it was nor as this call would leave it.".into());
    let cases = [
        // existed, applied, then the user left it as, rebooted
        (true, false, None, false, &Evidence::NotApplied),
        (true, false, None, true, &Evidence::NotApplied),
        (false, false, None, false, &Evidence::NotApplied),
        (false, false, None, true, &unknown),
        (true, true, None, true, &done),
        (true, true, Some("old"), false, &done),
        (true, true, Some("old"), true, &unknown),
    ];
    for (existed, applied, then, rebooted, expected) in cases {
        let (scratch, tool) = (Scratch::new(), write());
        if existed {
            scratch.put("f", "old");
        }
        let call = scratch.call(json!({"path": "f", "content": "new"}));
        let Prepared { plan, effect, .. } = tool.prepare(call.clone()).await.unwrap();
        if applied {
            effect.await;
        }
        then.inspect(|content| scratch.put("f", content));
        if rebooted {
            fs::remove_dir_all(&call.spool).unwrap();
        }
        assert_eq!(&tool.inspect(call, plan).await, expected, "{existed} {applied} {then:?} {rebooted}");
    }
}

#[tokio::test]
async fn read_streams_a_huge_file_and_shows_part_of_a_huge_line() {
    let scratch = Scratch::new();
    scratch.put("log", "line\n".repeat(30_000));
    fs::File::options().write(true).open(scratch.path("log")).unwrap().set_len(5 << 30).unwrap();
    let output = scratch.run(&read(), json!({"path": "log", "offset": 3, "limit": 10})).await;
    assert_eq!(output.as_text(), "line\n".repeat(10) + "\n[Showing lines 3-12. Use offset=13 to go on.]");

    scratch.put("min.js", "日本".repeat(400_000));
    let output = scratch.run(&read(), json!({"path": "min.js"})).await;
    let (shown, notice) = output.as_text().split_once("\n\n").map(|(a, b)| (a.to_owned(), b.to_owned())).unwrap();
    assert!(shown == "日本".repeat(8533) && notice.starts_with("[Line 1 is cut after 50 KB."));
}

#[tokio::test]
async fn read_stops_at_its_limits_and_names_what_it_cannot_read() {
    let scratch = Scratch::new();
    scratch.put("long", "x\n".repeat(2001));
    scratch.put("short", "a\nb");
    scratch.put("binary", b"\x7fELF\0\xff");
    rustix::fs::mkfifoat(rustix::fs::CWD, scratch.path("fifo"), 0o600.into()).unwrap();
    for (args, ending) in [
        (json!({"path": "long"}), "[Showing lines 1-2000. Use offset=2001 to go on.]"),
        (json!({"path": "short", "offset": 2}), "b"),
        (json!({"path": "short", "offset": 3}), "which has 2 lines."),
        (json!({"path": "binary"}), "convert it with a command."),
        (json!({"path": "fifo"}), "it is not a regular file."),
        (json!({"path": "."}), "it is a directory, not a file."),
        (json!({"path": "absent"}), "relative to the working directory."),
    ] {
        let output = scratch.run(&read(), args).await;
        assert!(output.as_text().ends_with(ending), "{output:?}");
    }
}

#[cfg(feature = "images")]
#[tokio::test]
async fn a_picture_is_judged_by_its_content_and_shrunk_or_refused() {
    use image::ImageFormat::{Jpeg, Png};
    let encoded = |width, format| {
        let mut bytes = std::io::Cursor::new(Vec::new());
        image::RgbImage::new(width, 8).write_to(&mut bytes, format).map(|()| bytes.into_inner()).unwrap()
    };
    let scratch = Scratch::new();
    let shown = async |content: &[u8]| {
        scratch.put("a.png", content);
        let output = scratch.run(&read(), json!({"path": "a.png"})).await;
        match output.content.last().unwrap() {
            Content::Image { mime, data } => format!("{mime} {}", image::load_from_memory(data).unwrap().width()),
            Content::Text(text) => text.clone(),
        }
    };
    assert_eq!(shown(b"<html>").await, "<html>");
    assert_eq!(shown(b"BMW parts").await, "BMW parts");
    assert_eq!(shown(&encoded(40, Jpeg)).await, "image/jpeg 40");
    assert_eq!(shown(&encoded(9600, Png)).await, "image/png 2000");
    assert!(shown(&encoded(40, Png)[..50]).await.contains("an image that cannot be decoded"));
}
