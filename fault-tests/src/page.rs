//! The server's web page, used in Chromium as a person would use it.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use oncely_engine::testing::Response;
use serde_json::{Value, json};

use crate::server::Server;
use crate::stage::Stage;

const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
    --disable-component-update --disable-sync --no-proxy-server --remote-debugging-pipe";

/// Speaks the DevTools protocol on the descriptors that Chromium expects.
struct Browser {
    child: Child,
    answers: BufReader<ChildStdout>,
    tab: Value,
}

impl Browser {
    fn open(profile: &Path, url: &str) -> Self {
        let as_root = if rustix::process::geteuid().is_root() { "--no-sandbox" } else { "" };
        let line = format!("exec chromium {FLAGS} {as_root} --user-data-dir=\"$0\" 3<&0 4>&1 >/dev/null 2>&1");
        let mut child = Command::new("sh")
            .args(["-c", &line])
            .arg(profile)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut browser = Self { answers: BufReader::new(child.stdout.take().unwrap()), child, tab: Value::Null };
        let target = browser.ask("Target.createTarget", json!({"url": url}))["targetId"].take();
        browser.tab =
            browser.ask("Target.attachToTarget", json!({"targetId": target, "flatten": true}))["sessionId"].take();
        browser
    }

    fn ask(&mut self, method: &str, params: Value) -> Value {
        let mut request = json!({"id": 1, "method": method, "params": params, "sessionId": self.tab});
        request.as_object_mut().unwrap().retain(|_, field| !field.is_null());
        write!(self.child.stdin.as_mut().unwrap(), "{request}\0").unwrap();
        let messages =
            (&mut self.answers).split(0).map(|message| serde_json::from_slice::<Value>(&message.unwrap()).unwrap());
        messages.into_iter().find(|message| message["id"] == 1).expect("Chromium answers")["result"].take()
    }

    fn evaluate(&mut self, expression: &str) -> Value {
        self.ask("Runtime.evaluate", json!({"expression": expression, "returnByValue": true}))["result"]["value"].take()
    }

    #[track_caller]
    fn until(&mut self, expression: &str) -> &mut Self {
        let began = Instant::now();
        while self.evaluate(expression) != true {
            assert!(
                began.elapsed() < Duration::from_secs(30),
                "{expression}: {}",
                self.evaluate("document.body.innerText")
            );
            std::thread::sleep(Duration::from_millis(10));
        }
        self
    }

    #[track_caller]
    fn shows(&mut self, text: &str) -> &mut Self {
        self.until(&format!("document.body.innerText.includes({})", json!(text)))
    }

    #[track_caller]
    fn click(&mut self, text: &str) -> &mut Self {
        let target = format!(
            "[...document.querySelectorAll('button:not([hidden]), a')].find(it => it.innerText.includes({}))",
            json!(text)
        );
        self.until(&format!("(it => (it?.click(), !!it))({target})"))
    }

    #[track_caller]
    fn fill(&mut self, label: &str, text: &str) -> &mut Self {
        self.until(&format!(
            "(it => (it?.select(), it?.focus(), !!it))(document.querySelector('[aria-label=\"{label}\"]'))"
        ));
        self.ask("Input.insertText", json!({"text": text}));
        self
    }
}

impl Drop for Browser {
    /// It ends with its input.
    fn drop(&mut self) {
        self.child.wait().ok();
    }
}

/// Signs in, starts a task, and denies, approves, steers and resolves. It panics if the page does not do its part.
pub fn exercise(program: &Path) {
    const COMMANDS: [&str; 3] = [
        "touch denied",
        "echo '<img src=x onerror=document.title=1>' so$((1+1))far; until [ -e finish ]; do sleep 0.01; done",
        "echo x >> ledger; kill -9 $$",
    ];
    let stage = Stage::new(program, |request| match COMMANDS.get(request.results().len()) {
        Some(command) => Response::call("bash", json!({"command": command})),
        None => Response::say(format!("heard {}", request.user_messages().join("+"))),
    });
    let server = Server::start(&stage, &["--ask", "bash(touch*)", "--ask", "bash(sleep*)", "--on-doubt", "hold"]);
    let token = |name| std::fs::read_to_string(stage.home().join("server").join(name)).unwrap();
    let mut page = Browser::open(&stage.home().join("browser"), &format!("http://{}/", server.address));
    page.fill("Token", "wrong").click("Sign in").shows("That token is wrong.");
    page.fill("Token", token("token").trim()).fill("Name", "someone").click("Sign in").shows("None yet.");
    page.fill("A new task", "Go.").click("Start").shows("touch denied").click("no, refuse it");
    page.until("document.querySelector('.question')?.innerText.includes('finish')")
        .click("yes, run it")
        .shows("so2far");
    page.fill("A message", "More.").click("Steer").shows("1 queued");
    std::fs::write(stage.work("finish"), "").unwrap();
    page.shows("cannot be proved").click("yes, it happened").shows("heard Go.+More.").shows("The run is done.");
    assert_eq!(page.evaluate("document.images.length"), 0);
    let session = server.ask("/v1/sessions", &Value::Null)["sessions"][0]["id"].take();
    let audit = stage.run(&["audit", session.as_str().unwrap(), "--json"]).records();
    assert_eq!(
        [&audit[0]["refusedBy"], &audit[1]["approvedBy"], &audit[2]["resolvedBy"]]
            .map(|by| by.to_string().contains("someone")),
        [true; 3]
    );
    assert!(!stage.work("denied").exists() && stage.file("ledger") == "x\n");

    page.evaluate("sessionStorage.clear(); location.hash = ''");
    page.fill("Token", token("read-token").trim()).click("Sign in").click("Go.").shows("Timeline");
    assert_eq!(page.evaluate("document.querySelector('textarea')"), Value::Null);
}
