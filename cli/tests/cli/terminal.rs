use std::io::{Read, Write};
use std::sync::{Arc, Mutex};

use portable_pty::{CommandBuilder, MasterPty, PtySize};

use super::*;

const CURSOR_QUERY: &[u8] = b"\x1b[6n";

struct Terminal {
    pty: Box<dyn MasterPty + Send>,
    child: Box<dyn portable_pty::Child + Send + Sync>,
    keys: Arc<Mutex<Box<dyn Write + Send>>>,
    /// The screen, and every byte that made it.
    seen: Arc<Mutex<(vt100::Parser, Vec<u8>)>>,
    modes_before: String,
}

fn cells(count: u16) -> std::num::NonZero<u16> {
    count.try_into().unwrap()
}

fn size(cols: u16) -> PtySize {
    PtySize { rows: 24, cols, ..PtySize::default() }
}

impl Terminal {
    fn open(scratch: &Scratch, args: &[&str], variables: &[(&str, &str)]) -> Self {
        let (pair, like) = (portable_pty::native_pty_system().openpty(size(80)).unwrap(), scratch.command(args));
        let mut command = CommandBuilder::new(like.get_program());
        command.args(args);
        command.cwd(scratch.path(""));
        command.env_clear();
        like.get_envs().for_each(|(name, value)| command.env(name, value.unwrap()));
        variables.iter().for_each(|(name, value)| command.env(name, value));
        let modes_before = format!("{:?}", pair.master.get_termios());
        let (child, mut output) = (pair.slave.spawn_command(command).unwrap(), pair.master.try_clone_reader().unwrap());
        let keys = Arc::new(Mutex::new(pair.master.take_writer().unwrap()));
        let seen = Arc::new(Mutex::new((vt100::Parser::new(cells(24), cells(80), 0), Vec::new())));
        let (answers, shown) = (keys.clone(), seen.clone());
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(read @ 1..) = output.read(&mut buffer) {
                let (parser, bytes) = &mut *shown.lock().unwrap();
                for byte in &buffer[..read] {
                    parser.process(&[*byte]);
                    bytes.push(*byte);
                    if bytes.ends_with(CURSOR_QUERY) {
                        let (row, column) = parser.screen().cursor_position();
                        answers.lock().unwrap().write_all(format!("\x1b[{};{}R", row + 1, column + 1).as_bytes()).ok();
                    }
                }
            }
        });
        Self { pty: pair.master, child, keys, seen, modes_before }
    }

    fn ready(scratch: &Scratch, args: &[&str]) -> Self {
        let terminal = Self::open(scratch, args, &[]);
        terminal.shows("scripted ·");
        terminal
    }

    fn screen(&self) -> String {
        self.seen.lock().unwrap().0.screen().contents()
    }

    fn bytes(&self) -> String {
        String::from_utf8_lossy(&self.seen.lock().unwrap().1).into()
    }

    #[track_caller]
    fn shows(&self, text: &str) -> &Self {
        let began = Instant::now();
        while !self.screen().contains(text) {
            assert!(began.elapsed() < Duration::from_secs(20), "no {text:?} in:\n{}", self.screen());
            std::thread::sleep(Duration::from_millis(2));
        }
        self
    }

    fn press(&self, keys: &str) -> &Self {
        self.keys.lock().unwrap().write_all(keys.as_bytes()).unwrap();
        self
    }

    fn idle(&self) -> &Self {
        until(|| !self.screen().contains("Esc aborts"));
        self
    }

    fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_raw(self.child.process_id().unwrap() as i32).unwrap(), signal).unwrap();
    }

    fn ends_restored(&mut self) -> u32 {
        until(|| self.child.try_wait().unwrap().is_some());
        let code = self.child.wait().unwrap().exit_code();
        assert_eq!(format!("{:?}", self.pty.get_termios()), self.modes_before);
        until(|| {
            let (parser, _) = &*self.seen.lock().unwrap();
            !parser.screen().bracketed_paste() && !parser.screen().hide_cursor()
        });
        code
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.child.kill().ok();
    }
}

#[test]
fn a_reply_is_rendered_once_and_its_control_sequences_stay_text() {
    let edit = Response::call("edit", json!({"path": "a", "edits": [{"oldText": "old", "newText": "new"}]}));
    let answer = "# Title\nSome **bold** 日本語 \x1b]0;owned\x07 &#27;[2J\n```\nlet x = **y**;\n```\nThe end.";
    let scratch = Scratch::new([edit, Response::say(answer), Response::say("second").byte_by_byte()]);
    scratch.put("a", "old\n");
    let mut terminal = Terminal::ready(&scratch, &[]);
    terminal
        .press("\x1b[200~two\nlines\x1b[201~\r")
        .shows("+1 new")
        .shows("Some bold 日本語 ␛]0;owned␇")
        .shows("let x = **y**;")
        .shows("The end.")
        .idle();
    assert_eq!(scratch.last_request().user_messages(), ["two\nlines"]);
    let before = terminal.bytes().len();
    terminal.press("more\r").shows("second").idle();
    let bytes = terminal.bytes();
    assert!(!bytes[before..].contains("Title") && !bytes.contains("\x1b]0;") && bytes.contains("\x1b[?2026h"));
    terminal.pty.resize(size(40)).unwrap();
    terminal.seen.lock().unwrap().0.screen_mut().set_size(cells(24), cells(40));
    terminal.press("\x1b[A!").shows("> more!").press("\x03");
    until(|| !terminal.screen().contains("more!"));
    terminal.press("\x04");
    assert_eq!(terminal.ends_restored(), 0);
}

#[test]
fn typing_steers_and_escape_aborts_and_hands_back_what_was_queued() {
    let scratch = Scratch::new([bash(WAITING), bash("echo so far; sleep 60 # second")]);
    let terminal = Terminal::ready(&scratch, &["--session-id", "job", "go"]);
    terminal.shows("  partial").press("turn left\r").shows("steering: turn left");
    scratch.put("finish", "");
    terminal.shows("  so far").press("and later\x1b\r").shows("afterwards: and later").press("\x1b");
    terminal.shows("Aborted.").shows("[cancelled]").shows("  so far").idle();
    until(|| terminal.screen().matches("> and later").count() == 2);
    assert_eq!(
        (scratch.last_request().user_messages(), scratch.states()),
        (vec!["go".into(), "turn left".into()], vec!["done".into(), "cancelled".into()])
    );
}

#[test]
fn a_signal_restores_the_terminal_and_reopening_recovers_the_command() {
    for (signal, code) in [(Signal::TERM, Some(143)), (Signal::HUP, Some(143)), (Signal::KILL, None)] {
        let scratch = Scratch::new([bash(WAITING), Response::say("all done")]);
        let mut terminal = Terminal::ready(&scratch, &["go"]);
        terminal.shows("  partial").signal(signal);
        match code {
            Some(code) => assert_eq!(terminal.ends_restored(), code),
            None => drop(terminal.child.wait()),
        }
        scratch.put("finish", "");
        Terminal::ready(&scratch, &["-c"]).shows("[recovered]").shows("  real").shows("all done");
        assert_eq!(scratch.file("ledger").unwrap(), "x\n");
    }
}

#[test]
fn an_approval_is_answered_in_place_and_never_by_a_stray_enter() {
    let scratch = Scratch::new([bash("touch ran"), Response::say("all done")]);
    let terminal = Terminal::open(&scratch, &["--ask", "bash", "go"], &[]);
    terminal.shows("command: touch ran").shows("→ later").press("\r").shows("is held");
    assert_eq!(scratch.file("ran"), None);
    terminal.press("/continue\r").shows("→ later").press("y\r").shows("all done");
    assert!(scratch.file("ran").is_some());
}

#[test]
fn the_tree_goes_back_and_offers_to_put_files_back() {
    let write = Response::call("write", json!({"path": "made", "content": "x"}));
    let scratch = Scratch::new([Response::say("first answer"), write, Response::say("second answer")]);
    let terminal = Terminal::ready(&scratch, &["one", "two"]);
    terminal.shows("second answer").idle().press("/tr\t").shows("> /tree").press("\r").shows("user: two");
    terminal
        .press("user two\r")
        .shows("summary of the branch")
        .press("\r")
        .shows("Would delete made")
        .shows("→ no")
        .press("y\r");
    terminal.shows("1 file put back");
    assert_eq!(scratch.file("made"), None);
    terminal.press(" again\r");
    until(|| scratch.model.requests().len() == 4);
    let sent = scratch.last_request().json().to_string();
    assert!(sent.contains("two again") && sent.contains("first answer") && !sent.contains("second answer"), "{sent}");
}

#[test]
fn a_first_start_says_how_to_get_a_model_and_login_shows_and_logs_no_key() {
    let scratch = Scratch::new([]);
    scratch.configure("models.json", "");
    scratch.configure("auth.json", "{\n  // mine\n}");
    let terminal = Terminal::open(&scratch, &[], &[("NO_COLOR", "1"), ("EDITOR", "echo '!echo from-$((6*7))' >")]);
    terminal.shows("no model is configured").press("\x07").shows("> !echo").press("\r").shows("from-42").idle();
    terminal
        .press("/login anthropic\r")
        .shows("The API key")
        .press("sk-very-private\r")
        .shows("Stored in")
        .shows("claude");
    let auth = scratch.file("../home/auth.json").unwrap();
    assert!(auth.contains("// mine") && auth.contains("sk-very-private"), "{auth}");
    let bytes = terminal.bytes() + &scratch.file("../home/history").unwrap();
    assert!(
        !bytes.contains("private")
            && !["\x1b[3", "\x1b[2m"]
                .iter()
                .any(|colour| bytes.split(colour).skip(1).any(|rest| rest.get(1..2) == Some("m")))
    );
}

#[test]
fn a_plugins_key_asks_a_question_sets_the_status_and_sends_a_prompt() {
    let scratch = Scratch::new([Response::say("all done")]);
    let plugin = r#"read -r request; case $request in
        *describe*) echo '{"commands": [{"name": "ship", "key": "alt+s"}]}';;
        *'["staging"]'*) echo '{"status": "on staging", "prompt": "Ship to staging."}';;
        *) echo '{"ask": {"question": "Where to?", "options": ["production", "staging"]}}';; esac"#;
    scratch.script("../home/plugins/ship", plugin);
    let terminal = Terminal::ready(&scratch, &[]);
    terminal.press("\x1bs").shows("→ production").press("st\r").shows("all done").shows("on staging");
    assert_eq!(scratch.last_request().user_messages(), ["Ship to staging."]);
}

#[test]
fn attached_to_a_server_it_misses_nothing_across_a_kill_and_has_the_tree_commands() {
    let scratch = Scratch::with(ScriptedModel::start(|request| {
        match (&*request.user_messages().pop().unwrap(), request.results().len()) {
            ("first", 0) => bash(WAITING),
            (_, _) => Response::say(format!("heard {}", request.user_messages().join("+"))),
        }
    }));
    let server = server::Server::start(&scratch, &["--ask", "bash"]);
    let (address, mut terminal) = (server.address.clone(), Terminal::ready(&scratch, &["attach", &server.address]));
    terminal.press("first\r").shows("Allow this call?").press("yes\r");
    until(|| scratch.file("began").is_some());
    let id = server.ask("GET /v1/sessions", Value::Null)["sessions"][0]["id"].take();
    Terminal::ready(&scratch, &["attach", &address, &id.as_str().unwrap()[..8]])
        .shows("Esc aborts")
        .shows("bash echo partial");
    drop(server);
    terminal.shows("out of reach");
    scratch.put("finish", "");
    // Finished while no server runs, so that none of it can come as deltas.
    scratch.run(&["resume", "--all"]).ok();
    let server = server::Server::at(&scratch, &address, &[]);
    terminal.shows("real").shows("heard first").idle().press("second\r").shows("heard first+second").idle();
    terminal.press("/tree\r").shows("Go on from where?").press("user: second\r").shows("Take along").press("\r");
    terminal.shows("Moved.").shows("> second\nscripted").press("-b\r").shows("heard first+second-b").idle();
    terminal.press("/fork\r").shows("Fork before").press("\r").shows("now a fork");
    terminal.shows("> second-b\nscripted").press("-c\r").shows("heard first+second-b-c").idle().press("/quit\r");
    assert_eq!((terminal.ends_restored(), scratch.file("ledger").unwrap()), (0, "x\n".into()));
    assert_eq!(server.ask("GET /v1/sessions", Value::Null)["total"], 2);
}
