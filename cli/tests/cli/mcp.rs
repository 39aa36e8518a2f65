use super::*;

/// It starts a process of its own, and echoes each numeric id as a string.
const SERVER: &str = r##"sleep 600 & echo $! >> helpers
reply() { printf '{"jsonrpc":"2.0","id":"%s","result":%s}\n' "$id" "$1"; }
tool() { printf '{"name":"%s","description":"%s","inputSchema":%s}' "$1" "$2" "${3:-{\}}"; }
task='"taskId":"t1","createdAt":"2027-01-01T00:00:00Z","lastUpdatedAt":"2027-01-01T00:00:00Z","ttlMs":null,"pollIntervalMs":20'
while read -r line; do
  [[ $line =~ \"id\":([0-9]+) ]] || continue; id=${BASH_REMATCH[1]}
  case $line in
    *'"initialize"'*) [ -e mute ] || reply '{"protocolVersion":"2025-11-25","capabilities":{"tools":{}'"$EXTRA"'},"serverInfo":{"name":"t","version":"1"}}';;
    *tools/list*) reply "{\"tools\":[$(tool send.mail 'Sends post'),$(tool send_mail twin),$(tool "$(printf 'x%.0s' {1..80})" long),$(tool stall ''),$(tool slow ''),$(
      tool pick '' '{"oneOf":[{"$ref":"#/$defs/a"},{"properties":{"b":{"$ref":"#/$defs/b"}}}],"$defs":{"a":{"properties":{"a":{}}},"b":{"type":"string"}}}')]}";;
    *'"stall"'*) echo stall >> calls;;
    *'"slow"'*) echo slow >> calls; reply "{\"resultType\":\"task\",\"status\":\"working\",$task}";;
    *tasks/get*) touch began; [ -e finish ] && state='"completed","result":{"content":[{"type":"text","text":"real"}]}' || state='"working"'
      reply "{\"resultType\":\"complete\",\"status\":$state,$task}";;
    *tools/call*) echo "$line" >> calls; reply '{"content":[{"type":"text","text":"sent"}]}';;
  esac
done"##;

fn with_server(responses: impl IntoIterator<Item = Response>, more: Value) -> Scratch {
    let (scratch, mut server) = (Scratch::new(responses), json!({"command": "bash", "args": ["server"]}));
    server.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    scratch.put("server", SERVER);
    scratch.configure("mcp.json", json!({"mcpServers": {"my-post": server}}));
    scratch
}

fn helpers_end(scratch: &Scratch) {
    let is_gone = |pid: &str| fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |stat| stat.contains(") Z"));
    until(|| scratch.file("helpers").unwrap().lines().all(is_gone));
}

#[test]
fn awkward_tools_are_made_to_fit_or_named_and_the_key_travels_with_the_call() {
    let scratch = with_server(
        [Response::call("mcp__my_post__send_mail", json!({})), Response::say("done")],
        json!({"exposure": "direct"}),
    );
    assert!(scratch.job(&["-nbt"]).ok().err.contains("left out the tool `send_mail`"));
    let tools = scratch.last_request().json()["tools"].as_array().unwrap().clone();
    assert!(tools.len() == 5 && tools.iter().all(|tool| tool["function"]["name"].as_str().unwrap().len() <= 64));
    let pick = &tools[4]["function"]["parameters"];
    assert!(
        pick["type"] == "object"
            && pick["oneOf"].is_null()
            && pick["properties"]["a"].is_object()
            && pick["$defs"]["b"].is_object(),
        "{pick}"
    );
    let call = scratch.run(&["audit", "job", "--json"]).ok().lines().remove(0);
    assert!(call["effect"] == "opaque" && scratch.file("calls").unwrap().contains(call["key"].as_str().unwrap()));
    helpers_end(&scratch);
}

#[test]
fn a_deferred_tool_is_declared_only_once_it_has_been_found() {
    let script = [
        Response::call("tool_search", json!({"query": "mail"})),
        Response::call("mcp__my_post__send_mail", json!({})),
        Response::say("done"),
    ];
    let scratch = with_server(script, json!({}));
    scratch.job(&["-nbt"]).ok();
    let declared: Vec<_> =
        scratch.model.requests().iter().map(|request| request.json()["tools"].as_array().unwrap().len()).collect();
    assert_eq!((declared, scratch.last_request().results()[1].as_str()), (vec![1, 2, 2], "sent"));
}

#[test]
fn a_silent_server_is_given_up_on_and_its_call_is_not_repeated() {
    let scratch =
        with_server([Response::call("mcp__my_post__stall", json!({})), Response::say("done")], json!({"timeout": 2}));
    scratch.job(&[]).fails(3, "no answer within");
    assert_eq!(scratch.file("calls").unwrap(), "stall\n");
    scratch.put("mute", "");
    scratch.run(&["--deny", "mcp__my-post__*", "-p", "Other."]).fails(2, "write mcp__my_post__*");
    assert!(
        scratch
            .run(&["--deny", "mcp__my_post__stall", "-p", "Other."])
            .ok()
            .err
            .contains("left out the MCP server my-post")
    );
    helpers_end(&scratch);
}

#[test]
fn a_task_is_polled_again_after_a_kill_which_also_ends_the_server() {
    let tasks = json!({"env": {"EXTRA": r#","extensions":{"io.modelcontextprotocol/tasks":{}}"#}});
    let scratch = with_server([Response::call("mcp__my_post__slow", json!({})), Response::say("done")], tasks);
    let mut child = scratch.begin(&[]);
    child.kill().and_then(|()| child.wait()).unwrap();
    helpers_end(&scratch);
    scratch.put("finish", "");
    scratch.job(&[]).ok();
    assert_eq!(
        (scratch.last_request().results(), scratch.file("calls").unwrap()),
        (vec!["real".into()], "slow\n".into())
    );
}

#[test]
fn a_call_that_a_restarted_http_server_refuses_is_sent_once_more_in_a_new_session() {
    let sessions = std::sync::atomic::AtomicU32::new(0);
    let server = ScriptedModel::start(move |request| {
        let message: Value = serde_json::from_slice(&request.body).unwrap_or_default();
        let reply = |result| Response::events([json!({"jsonrpc": "2.0", "id": message["id"], "result": result})]);
        match (message["method"].as_str().unwrap_or_default(), request.header("mcp-session-id")) {
            ("initialize", _) => reply(json!({"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": {"name": "t", "version": "1"}}))
                .header("mcp-session-id", &sessions.fetch_add(1, std::sync::atomic::Ordering::SeqCst).to_string()),
            ("tools/list", _) => reply(json!({"tools": [{"name": "go", "inputSchema": {}}]})),
            ("tools/call", Some("0")) => Response::raw("").status(404),
            ("tools/call", _) => reply(json!({"content": [{"type": "text", "text": "went"}]})),
            ("", _) => Response::raw("").status(405),
            _ => Response::raw("").status(202),
        }
    });
    let scratch = Scratch::new([Response::call("mcp__web__go", json!({})), Response::say("done")]);
    scratch.configure("mcp.json", json!({"mcpServers": {"web": {"url": server.url(), "exposure": "direct"}}}));
    scratch.job(&[]).ok();
    let calls = server
        .requests()
        .iter()
        .filter(|request| String::from_utf8_lossy(&request.body).contains("tools/call"))
        .count();
    assert_eq!((scratch.last_request().results(), calls), (vec!["went".into()], 2));
}

#[test]
fn a_person_signs_in_once_and_the_token_is_refreshed_kept_private_and_masked() {
    const TOKENS: [&str; 2] = ["first-4ccess-t0ken-0123456789", "second-4ccess-t0ken-0123456789"];
    let server = ScriptedModel::start(|request| {
        let (origin, body) =
            (format!("http://{}", request.header("host").unwrap()), String::from_utf8_lossy(&request.body));
        let message: Value = serde_json::from_str(&body).unwrap_or_default();
        let json = |value: Value| Response::raw(value.to_string()).header("content-type", "application/json");
        let reply = |result| Response::events([json!({"jsonrpc": "2.0", "id": message["id"], "result": result})]);
        let token =
            request.header("authorization").and_then(|value| TOKENS.iter().position(|token| value.ends_with(token)));
        match (&*request.path, message["method"].as_str().unwrap_or_default(), token) {
            ("/.well-known/oauth-authorization-server", ..) => {
                json(json!({"issuer": origin, "code_challenge_methods_supported": ["S256"],
                "authorization_endpoint": format!("{origin}/authorize"), "token_endpoint": format!("{origin}/token")}))
            }
            ("/token", ..) => json(
                json!({"access_token": TOKENS[usize::from(body.contains("refresh_token"))], "token_type": "bearer", "refresh_token": "again"}),
            ),
            ("/v1", _, None) | ("/v1", "tools/call", Some(0)) => {
                Response::raw("").status(401).header("www-authenticate", "Bearer")
            }
            ("/v1", "initialize", _) => reply(
                json!({"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": {"name": "t", "version": "1"}}),
            ),
            ("/v1", "tools/list", _) => reply(json!({"tools": [{"name": "go", "inputSchema": {}}]})),
            ("/v1", "tools/call", _) => reply(json!({"content": [{"type": "text", "text": "went"}]})),
            ("/v1", method, _) => Response::raw("").status(if method.is_empty() { 405 } else { 202 }),
            _ => Response::raw("").status(404),
        }
    });
    let done = || Response::say("done");
    let scratch = Scratch::new([
        done(),
        Response::call("mcp__web__go", json!({})),
        bash("stat -c %a $ONCELY_HOME/oauth/*.json; cat $ONCELY_HOME/oauth/*.json"),
        done(),
        done(),
    ]);
    scratch.configure(
        "mcp.json",
        json!({"mcpServers": {"web": {"url": server.url(), "exposure": "direct", "oauth": {"clientId": "known"}}}}),
    );
    assert!(scratch.run(&["-p", "Alone."]).ok().err.contains("needs you to sign in"));
    scratch.script(
        "browser",
        r#"[[ $1 =~ state=([^&]+).*%3A([0-9]+)%2Fcallback ]]
echo "GET /callback?code=c&state=${BASH_REMATCH[1]} HTTP/1.1" > /dev/tcp/127.0.0.1/${BASH_REMATCH[2]}"#,
    );
    finish(scratch.command(&["-p", "Go."]).env("BROWSER", scratch.path("browser")).spawn().unwrap()).ok();
    let [went, shown] = &scratch.last_request().results()[..] else { panic!("two calls were made") };
    assert_eq!((&**went, &*scratch.run(&["-p", "Again."]).ok().err), ("went", ""));
    assert!(shown.starts_with("600") && shown.contains("web-oauth") && !shown.contains("4ccess"), "{shown}");
}
