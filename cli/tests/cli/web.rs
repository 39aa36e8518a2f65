use super::*;

fn host(server: &ScriptedModel) -> String {
    server.url().split('/').nth(2).unwrap().into()
}

#[test]
fn a_private_address_is_reached_only_if_allowed_and_not_through_a_redirect() {
    let inner = ScriptedModel::start(|_| Response::raw("internal"));
    let (inner_url, results) = (inner.url(), json!({"results": [{"title": "Hit", "url": "u", "content": "c"}]}));
    let site = ScriptedModel::start(move |request| match request.path.rsplit('/').next().unwrap() {
        "page" => {
            Response::raw("<script>code()</script><h1>Title</h1><p>A &amp; B</p>").header("content-type", "text/html")
        }
        "away" => Response::raw("").status(302).header("location", &inner_url),
        _ => Response::raw(results.to_string()),
    });
    let fetch = |path: &str| json!({"url": format!("{}/{path}", site.url())});
    let calls = Response::call("web_fetch", fetch("page"))
        .and_call("web_fetch", fetch("away"))
        .and_call("http", json!({"method": "POST", "url": inner.url()}));
    let scratch = Scratch::new([calls.and_call("web_search", json!({"query": "a b"})), Response::say("done")]);
    scratch.configure("settings.json", json!({"web": {"allowPrivate": [host(&site)], "searxng": site.url()}}));
    scratch.job(&["--tools", "web_*,http"]).ok();
    let results = scratch.last_request().results();
    assert_eq!((results[0].trim(), results[3].as_str()), ("# Title\n\nA & B", "Hit\nu\nc"));
    assert!(
        results[1..3].iter().all(|result| result.contains("private or local")) && inner.requests().is_empty(),
        "{results:?}"
    );
}

#[test]
fn a_request_is_sent_again_after_a_kill_only_to_a_host_that_honours_its_key() {
    for declared in [true, false] {
        let bank = ScriptedModel::in_order([Response::raw("x").stall_after(0), Response::raw("charged")]);
        let scratch = Scratch::new([
            Response::call("http", json!({"method": "post", "url": bank.url(), "body": "5"})),
            Response::say("done"),
        ]);
        let web =
            json!({"allowPrivate": [host(&bank)], "idempotentHosts": Vec::from_iter(declared.then(|| host(&bank)))});
        scratch.configure("settings.json", json!({"web": web, "defaultTools": ["http"]}));
        let mut child = scratch.command(&["--session-id", "job", "-p", "Go."]).spawn().unwrap();
        until(|| bank.requests().len() == 1);
        child.kill().and_then(|()| child.wait()).unwrap();
        assert_eq!(scratch.job(&[]).code, if declared { 0 } else { 3 });
        let keys: Vec<_> =
            bank.requests().iter().map(|request| request.header("idempotency-key").unwrap().to_owned()).collect();
        assert_eq!(keys, vec![keys[0].clone(); 1 + usize::from(declared)]);
    }
}
