//! Secrets and the sandbox.

use std::path::Path;

use super::*;

const KEY: &str = "sk-live-4f9c2e7a1b8d";
const OTHER: &str = "gsk_Zx81mQp0Lr55";

fn with_key(scratch: &Scratch, args: &[&str]) -> Ran {
    scratch.configure("auth.json", json!({"local": {"type": "api_key", "key": KEY}}));
    finish(scratch.command(args).env("GROQ_API_KEY", OTHER).env("DB_PASSWORD", "hunter\"2").spawn().unwrap())
}

fn everything_in(path: &Path) -> Vec<u8> {
    fs::read(path).unwrap_or_else(|_| {
        fs::read_dir(path).into_iter().flatten().flat_map(|entry| everything_in(&entry.unwrap().path())).collect()
    })
}

#[test]
fn a_credential_appears_nowhere_and_its_mask_is_never_written_back() {
    let edit = |old: &str, new: &str| {
        Response::call("edit", json!({"path": ".env", "edits": [{"oldText": old, "newText": new}]}))
    };
    let scratch = Scratch::new([
        bash(
            "cat .env; echo $GROQ_API_KEY $DB_PASSWORD; printf %s ${GROQ_API_KEY%????}; sleep 0.15; echo ${GROQ_API_KEY#????????????}; seq 3000; cat .env",
        ),
        Response::call("read", json!({"path": ".env"})),
        Response::call("write", json!({"path": ".env", "content": "KEY=<masked-secret:local-key>\nDEBUG=1\n"})),
        bash("echo 'KEY=<masked-secret:local-key>' > .env"),
        edit("DEBUG=0", "DEBUG=1"),
        bash("cp .env copy"),
        Response::error(401, &format!("Incorrect API key provided: {KEY}")),
    ]);
    scratch.put(".env", format!("KEY={KEY}\nDEBUG=0\n"));
    let ran = with_key(
        &scratch,
        &["--session-id", "job", "--track", "--secret", "DB_PASSWORD", "--mode", "json", "@.env", "Go."],
    )
    .fails(1, "<masked-secret:local-key>");
    assert_eq!(scratch.file(".env").unwrap(), format!("KEY={KEY}\nDEBUG=1\n"));
    assert_eq!(scratch.states(), ["done", "done", "failed", "failed", "done", "done"]);
    assert_eq!(scratch.last_request().results()[1], "KEY=<masked-secret:local-key>\nDEBUG=0\n");

    let mut seen = [ran.out, ran.err].concat().into_bytes();
    seen.extend(
        scratch
            .model
            .requests()
            .iter()
            .flat_map(|request| request.body.clone())
            .chain(everything_in(&scratch.home().join("sessions"))),
    );
    for command in [&["export", "--html"][..], &["audit", "--diff"], &["show", "--full"]] {
        seen.extend(scratch.run(command).ok().out.bytes());
    }
    let seen = String::from_utf8_lossy(&seen);
    assert!(
        !seen.contains(KEY)
            && !seen.contains(&OTHER[..10])
            && !seen.contains("hunter")
            && seen.contains("<masked-secret:DB_PASSWORD>")
    );

    with_key(&scratch, &["undo", "job", "--all"]).ok();
    assert_eq!([scratch.file(".env"), scratch.file("copy")], [Some(format!("KEY={KEY}\nDEBUG=0\n")), None]);
}

#[test]
fn a_short_key_or_a_stand_in_is_not_a_secret() {
    for key in ["ollama", "sk-no-key-required"] {
        let scratch = Scratch::new([bash(&format!("echo {key}")), Response::say("done")]);
        scratch.job(&["--api-key", key]).ok();
        assert_eq!(scratch.last_request().results(), [format!("{key}\n")]);
    }
}

#[test]
fn the_sandbox_confines_every_tool_and_hides_state_keys_and_tcp() {
    let outside = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (victim, listener) = (outside.path().join("file"), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    fs::write(&victim, "safe").unwrap();
    let attempts = [
        bash("echo a > inside && echo b > $TMPDIR/scratch && mkdir d && mv inside d/ && cat /etc/passwd >/dev/null"),
        Response::call("write", json!({"path": "d/file", "content": "x"})),
        bash("seq 5000"),
        bash("test -z \"$GROQ_API_KEY\" && wc -l $ONCELY_HOME/sessions/*/*.archive/*"),
        bash(&format!("ln -s {0} link; echo x > {0}", victim.display())),
        bash("truncate -s 0 link"),
        Response::call("write", json!({"path": "link", "content": "x"})),
        Response::call("edit", json!({"path": victim, "edits": [{"oldText": "safe", "newText": "x"}]})),
        bash("cat $ONCELY_HOME/auth.json"),
        bash("cat $ONCELY_HOME/sessions/*/*.key"),
        bash("cat /proc/$PPID/environ"),
        bash("rm $ONCELY_HOME/sessions/*/*.redb"),
        Response::call("read", json!({"path": "../home/auth.json"})),
        bash(&format!("echo > /dev/tcp/127.0.0.1/{}", listener.local_addr().unwrap().port())),
    ];
    let scratch = Scratch::new(attempts.into_iter().chain([Response::say("done")]));
    let ran = with_key(&scratch, &["--no-tcp", "--session-id", "job", "-p", "Go."]);
    if ran.err.contains("the sandbox cannot be enforced") && std::env::var_os("ONCELY_REQUIRE_KERNEL").is_none() {
        return assert!(ran.code == 2 && scratch.model.requests().is_empty());
    }
    ran.ok();
    assert_eq!(
        scratch.states(),
        [vec!["done"; 4], vec!["failed"; 10]].concat(),
        "{:#?}",
        scratch.last_request().results()
    );
    assert_eq!(fs::read_to_string(victim).unwrap(), "safe");
    finish(scratch.command(&["--sandbox", "-p", "Go."]).current_dir(scratch.root.path()).spawn().unwrap())
        .fails(2, "cannot part the workspace");
}

#[test]
fn a_signal_that_a_launcher_reports_as_an_exit_code_is_a_doubt() {
    let scratch = Scratch::new([bash("kill -9 $$")]);
    scratch.configure("settings.json", json!({"shellLauncher": ["sh", "-c", r#""$@"; exit $?"#, "sh"]}));
    scratch.job(&["--on-doubt", "hold"]).fails(3, "signal 9");
}
