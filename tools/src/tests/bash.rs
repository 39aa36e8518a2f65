use super::*;

async fn sh(scratch: &Scratch, command: &str) -> Output {
    scratch.run(&Bash::default(), json!({"command": command})).await
}

/// The process whose id the command left in `file`.
fn process(scratch: &Scratch, file: &str) -> rustix::process::Pid {
    rustix::process::Pid::from_raw(String::from_utf8(scratch.get(file)).unwrap().trim().parse().unwrap()).unwrap()
}

fn is_running(pid: rustix::process::Pid) -> bool {
    fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero())).is_ok_and(|stat| !stat.contains(") Z "))
}

fn end(pid: rustix::process::Pid) {
    rustix::process::kill_process(pid, rustix::process::Signal::KILL).unwrap();
}

#[tokio::test]
async fn a_command_reaches_any_posix_shell_unchanged() {
    let scratch = Scratch::new();
    let command =
        "cat <<'END'\nit's \"$1\" \\ 日本\nEND\necho $# \"${PWD##*/}\" ${#ONCELY_IDEMPOTENCY_KEY} >&2; exit 3";
    for shell in ["bash", "sh"] {
        let mut tool = Bash::default();
        tool.shell = shell.into();
        let output = scratch.run(&tool, json!({"command": command})).await;
        assert_eq!(output.as_text(), "it's \"$1\" \\ 日本\n0 it's work 64\n\nCommand exited with code 3.");
        assert!(output.is_error);
    }
    assert_eq!(
        sh(&scratch, "true\nnope").await.as_text().lines().next(),
        Some("bash: line 2: nope: command not found")
    );
    assert_eq!(sh(&scratch, &format!(": {}", "x".repeat(200_000))).await.as_text(), "(no output)");
}

#[tokio::test]
async fn a_missing_shell_is_named() {
    let mut tool = Bash::default();
    tool.shell = "no-such-shell".into();
    let output = Scratch::new().run(&tool, json!({"command": "true"})).await;
    assert!(output.is_error && output.as_text().contains("no-such-shell: No such file"), "{output:?}");
}

#[tokio::test]
async fn a_call_returns_when_its_shell_exits_and_background_work_lives_on() {
    let scratch = Scratch::new();
    for background in ["sleep 600", "while :; do echo more; sleep 0.01; done"] {
        assert!(sh(&scratch, &format!("{background} & echo $! > pid; echo ok")).await.as_text().contains("ok\n"));
        sh(&scratch, "true").await;
        assert!(is_running(process(&scratch, "pid")));
        end(process(&scratch, "pid"));
    }
}

#[tokio::test]
async fn a_timeout_bounds_the_call_keeps_its_output_and_never_starts_the_next_part() {
    let scratch = Scratch::new();
    let command = "trap '' TERM; setsid sleep 600 & echo $! > escaped; sleep 600 & echo $! > stubborn; \
        echo partial; wait; touch next";
    let output = scratch.run(&Bash::default(), json!({"command": command, "timeout": 0.5})).await;
    end(process(&scratch, "escaped"));
    assert_eq!(output.as_text(), "partial\n\nCommand was killed after 500ms. Set `timeout` to allow longer.");
    until(|| !is_running(process(&scratch, "stubborn"))).await;
    assert!(!scratch.path("next").exists());
}

#[tokio::test]
async fn cancelling_keeps_the_partial_output() {
    let (scratch, tool) = (Scratch::new(), Bash::default());
    let mut call = scratch.call(json!({"command": "echo partial; sleep 600; touch next"}));
    call.recorder = Arc::new(Listener(call.cancel.clone()));
    let Evidence::Cancelled(output) = tool.prepare(call).await.unwrap().effect.await else { panic!("not cancelled") };
    assert_eq!(output.as_text(), "partial\n\nCommand was cancelled by the user.");
    assert!(!scratch.path("next").exists());
}

#[tokio::test]
async fn a_command_has_no_input_and_no_terminal() {
    let output = sh(&Scratch::new(), "cat; (: </dev/tty) 2>/dev/null || echo no terminal").await;
    assert_eq!(output.as_text(), "no terminal\n");
}

#[tokio::test]
async fn endless_output_is_bounded_in_memory_and_on_disk() {
    let scratch = Scratch::new();
    let output = sh(&scratch, "yes 123456789 | head -c 100000000").await;
    let details: Value = serde_json::from_str(output.details.as_ref().unwrap()).unwrap();
    let path = details["fullOutputPath"].as_str().unwrap();
    let footer = format!(
        "[Showing the last 20000 of 100000000 bytes (10000000 lines). \
         The first 67108864 bytes are in {path}; those between are lost.]"
    );
    assert_eq!(output.as_text(), "123456789\n".repeat(2000) + "\n" + &footer);
    assert_eq!(fs::metadata(path).unwrap().len(), 64 << 20);
}

#[tokio::test]
async fn output_that_cannot_be_saved_still_gives_its_tail() {
    let scratch = Scratch::new();
    fs::write(scratch.0.path().join("archive"), "a file is in the way").unwrap();
    let text = sh(&scratch, "seq 3000").await.as_text().into_owned();
    assert!(text.starts_with("1001\n") && text.ends_with("The rest could not be saved and is lost.]"), "{text}");
}

#[tokio::test]
async fn output_is_cut_between_characters_and_binary_is_decoded_leniently() {
    let scratch = Scratch::new();
    let text = sh(&scratch, r"printf '\033[31m'; yes 日 | head -n 30000 | tr -d '\n'").await.as_text().into_owned();
    assert_eq!(text.lines().next().unwrap(), "日".repeat(17066));
    assert_eq!(sh(&scratch, r"printf 'a\377\0b'").await.as_text(), "a\u{fffd}\0b");
}

#[tokio::test]
async fn a_call_that_was_armed_and_dropped_never_starts() {
    let (scratch, tool) = (Scratch::new(), Bash::default());
    let call = scratch.call(json!({"command": "touch ran"}));
    drop(tool.prepare(call.clone()).await.unwrap());
    assert_eq!(tool.reattach(call, Default::default()).await, Evidence::NotApplied);
    assert!(!scratch.path("ran").exists());
}

#[tokio::test]
async fn an_abandoned_command_runs_on_and_only_its_own_receipt_counts() {
    let (scratch, tool) = (Scratch::new(), Bash::default());
    let call = scratch.call(json!({"command": "touch began; until [ -e finish ]; do sleep 0.01; done; echo real"}));
    tokio::select! {
        _ = tool.prepare(call.clone()).await.unwrap().effect => panic!("ended early"),
        () = until(|| scratch.path("began").exists()) => {}
    }
    assert_eq!(tool.inspect(call.clone(), Default::default()).await, Evidence::Running);
    scratch.put("finish", "");
    let evidence = tool.reattach(call.clone(), Default::default()).await;
    assert!(matches!(evidence, Evidence::Finished(output) if output.as_text() == "real\n"));

    let later = scratch.call(json!({}));
    let receipt = |call: &Call| call.spool.join(format!("{}.receipt", call.nonce));
    fs::copy(receipt(&call), receipt(&later)).unwrap();
    assert_eq!(tool.inspect(later, Default::default()).await, Evidence::Unknown(String::new()));
}

#[tokio::test]
async fn a_shell_ended_by_a_signal_is_in_doubt() {
    let (scratch, tool) = (Scratch::new(), Bash::default());
    let prepared = tool.prepare(scratch.call(json!({"command": "echo half; kill $$"}))).await.unwrap();
    assert_eq!(prepared.effect.await, Evidence::Unknown("half\n\nThe shell was ended by signal 15.".into()));
}
