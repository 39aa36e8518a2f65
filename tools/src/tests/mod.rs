mod bash;
mod files;

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::*;

/// Cancels its token at the first progress.
#[derive(Default)]
struct Listener(tokio_util::sync::CancellationToken);

impl Recorder for Listener {
    fn progress(&self, _: String) {
        self.0.cancel();
    }

    fn changed(&self, _: Vec<FileChange>, _: Vec<bytes::Bytes>) {}

    fn note(&self, _: &str, _: Option<String>, _: Vec<(String, String)>) -> BoxFuture<'static, ()> {
        unreachable!("no built-in tool has steps")
    }

    fn recall(&self, _: &str) -> BoxFuture<'static, Option<Option<String>>> {
        unreachable!("no built-in tool has steps")
    }

    fn signal(&self, _: &str) -> BoxFuture<'static, String> {
        unreachable!("no built-in tool has steps")
    }

    fn attach(&self, _: String, _: String) {}

    fn may_show(&self, _: &[Subject], _: &[Subject]) -> bool {
        true
    }

    fn offer(&self, _: &str) {}
}

struct Scratch(TempDir);

impl Scratch {
    fn new() -> Self {
        let scratch = Self(tempfile::tempdir().unwrap());
        fs::create_dir(scratch.path("")).unwrap();
        scratch
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join("it's work").join(name)
    }

    fn put(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    fn get(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    fn call(&self, args: Value) -> Call {
        static CALLS: AtomicU64 = AtomicU64::new(0);
        let number = u128::from(CALLS.fetch_add(1, Relaxed)).to_be_bytes();
        Call {
            args: args.to_string().into(),
            key: Key(blake3::hash(&number)),
            nonce: Nonce(number),
            cwd: self.path("").into(),
            spool: self.0.path().join("spool").into(),
            archive: self.0.path().join("archive").into(),
            cancel: Default::default(),
            stopping: Default::default(),
            step_timeout: std::time::Duration::MAX,
            environment: Arc::default(),
            recorder: Arc::new(Listener::default()),
        }
    }

    async fn run(&self, tool: &dyn Tool, args: Value) -> Output {
        let prepared = match tool.prepare(self.call(args)).await {
            Ok(prepared) => prepared,
            Err(refusal) => return refusal,
        };
        match prepared.effect.await {
            Evidence::Finished(output) => output,
            other => panic!("{other:?}"),
        }
    }
}

async fn until(mut condition: impl FnMut() -> bool) {
    let wait = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(20), wait).await.expect("the condition never came true");
}

#[test]
fn schemas_are_plain_and_keep_their_order() {
    let schema = |tool: &dyn Tool| serde_json::from_str::<Value>(&tool.spec().parameters).unwrap();
    let text = |description| json!({"type": "string", "description": description});
    let properties = json!({"path": text("Relative or absolute path"), "content": text("The whole new content")});
    assert_eq!(schema(&write()), json!({"type": "object", "properties": properties, "required": ["path", "content"]}));
    assert_eq!(schema(&write())["properties"].as_object().unwrap().keys().collect::<Vec<_>>(), ["path", "content"]);
    assert_eq!(
        schema(&read())["properties"]["limit"],
        json!({"type": "number", "description": "Most lines to return"})
    );
    assert_eq!(schema(&edit())["properties"]["edits"]["items"]["required"], json!(["oldText", "newText"]));
}

#[tokio::test]
async fn an_error_or_a_timeout_in_a_function_is_not_a_known_failure() {
    #[derive(serde::Deserialize, JsonSchema)]
    struct Args {
        hang: bool,
    }
    let run = |args: Args, _| async move {
        if args.hang {
            std::future::pending::<()>().await;
        }
        Err::<String, _>("connection reset".into())
    };
    let (scratch, tool) = (Scratch::new(), FnTool::new("pay", "", run).timeout(Duration::from_millis(1)));
    for (hang, known) in
        [(false, "The tool gave an error: connection reset"), (true, "The tool gave no answer within 1ms.")]
    {
        let prepared = tool.prepare(scratch.call(json!({"hang": hang}))).await.unwrap();
        assert_eq!(prepared.effect.await, Evidence::Unknown(known.into()));
    }
    assert!(scratch.run(&tool, json!({})).await.as_text().contains("missing field `hang`"));
}
