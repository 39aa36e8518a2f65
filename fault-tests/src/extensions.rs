//! A plugin of each kind and an MCP server, each of which logs its effects in the workspace.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use serde_json::json;

use crate::stage::Stage;

const PROGRAM: &str = r#"#!/bin/sh
read -r request
case $request in
  *describe*) echo '{"tools": [{"name": "program", "description": ""}]}';;
  *) printf x >> ledger; echo '{"text": "receipt"}';;
esac"#;

const LIBRARY: &str = r#"#include <stdio.h>
#include <string.h>
unsigned oncely_plugin_abi(unsigned newest) { return 1; }
void oncely_plugin_answer(const char *request, size_t length, void (*reply)(void *, const char *, size_t), void *context) {
    const char *answer = "{\"tools\": [{\"name\": \"library\", \"description\": \"\"}]}";
    if (!strstr(request, "describe")) {
        FILE *log = fopen("requests", "a");
        fputs("x\n", log);
        fclose(log);
        answer = "{\"text\": \"receipt\"}";
    }
    reply(context, answer, strlen(answer));
}"#;

const SERVER: &str = r#"while read -r line; do
  [[ $line =~ \"id\":([0-9]+) ]] || continue
  case $line in
    *tools/list*) result='{"tools":[{"name":"send","inputSchema":{}}]}';;
    *tools/call*) echo x >> requests; result='{"content":[{"type":"text","text":"receipt"}]}';;
    *) result='{"protocolVersion":"2025-11-25","capabilities":{"tools":{}},"serverInfo":{"name":"post","version":"1"}}';;
  esac
  echo "{\"jsonrpc\":\"2.0\",\"id\":${BASH_REMATCH[1]},\"result\":$result}"
done"#;

static COMPILED: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new("cc");
    let mut compiler = command
        .args(["-shared", "-fPIC", "-xc", "-", "-o", "library"])
        .current_dir(&folder)
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    compiler.stdin.take().unwrap().write_all(LIBRARY.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success());
    fs::read(folder.path().join("library")).unwrap()
});

/// Sets up whatever gives `tool`.
pub(crate) fn install(tool: &str, stage: &Stage) {
    let plugin = |name: &str, content: &[u8]| {
        let path = stage.home().join("plugins").join(name);
        fs::create_dir(stage.home().join("plugins")).and_then(|()| fs::write(&path, content)).unwrap();
        fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
    };
    match tool {
        "program" => plugin("program", PROGRAM.as_bytes()),
        "library" => plugin("library.so", &COMPILED),
        "mcp__post__send" => {
            let server = json!({"command": "bash", "args": ["-c", SERVER], "exposure": "direct"});
            fs::write(stage.home().join("mcp.json"), json!({"mcpServers": {"post": server}}).to_string()).unwrap();
        }
        "agent" | "http" => {
            let web = json!({"allowPrivate": ["127.0.0.1"], "idempotentHosts": ["127.0.0.1"]});
            stage.configure("openai-completions", json!({"defaultTools": ["+agent", "+http"], "web": web}));
        }
        _ => {}
    }
}
