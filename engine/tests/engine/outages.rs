//! Failing providers.

use futures_util::StreamExt;

use super::*;

/// The wait that `response` leads to, in milliseconds, or why the run gave up.
async fn reaction(response: Response) -> Result<u64, String> {
    let (world, model) = (World::new(), ScriptedModel::start(move |_| response.clone()));
    world.session.configure(&world.agent(model.endpoint()).rules(Rules::default())).await.unwrap();
    world.session.submit("Go.").await.unwrap();
    let entry = world.committed(|record| matches!(record, Record::RequestFailed { .. })).await;
    let Record::RequestFailed { failure, retry, .. } = &entry.record else { unreachable!() };
    retry.map(|wake| wake.until - entry.at).ok_or(failure.message.clone())
}

#[tokio::test]
async fn a_wait_is_read_from_headers_fields_or_prose_in_that_order() {
    let limited = |message| Response::error(429, message);
    assert_eq!(reaction(limited("try again in 5s").header("retry-after", "30")).await, Ok(30_000));
    assert_eq!(reaction(limited("").header("retry-after-ms", "1500").header("retry-after", "2")).await, Ok(1500));
    assert_eq!(reaction(limited("Quota exceeded for tokens. Please retry in 1m30.5s.")).await, Ok(90_500));
    assert!(matches!(reaction(limited("").header("retry-after", "soon")).await, Ok(375..=500)));
    let in_an_hour = jiff::fmt::rfc2822::DateTimePrinter::new()
        .timestamp_to_rfc9110_string(&(jiff::Timestamp::now() + Duration::from_secs(3600)));
    assert!(matches!(
        reaction(limited("").header("retry-after", &in_an_hour.unwrap())).await,
        Ok(3_500_000..=3_600_000)
    ));
    let daily = json!({"error": {"details": [{"retryDelay": "9s"}, {"violations": [{"quotaId": "RequestsPerDay"}]}]}});
    assert_eq!(reaction(Response::raw(daily.to_string()).status(429)).await, Ok(3_600_000));
}

#[tokio::test]
async fn no_credit_and_a_bad_key_stop_at_once_with_the_cause() {
    let no_credit =
        Response::raw(json!({"error": {"type": "insufficient_quota", "message": "Quota exceeded"}}).to_string())
            .status(429);
    assert_eq!(
        reaction(no_credit).await.unwrap_err(),
        "local/scripted: HTTP 429: Quota exceeded; the account has no credit left, so add some"
    );
    assert_eq!(
        reaction(Response::error(401, "Bad key")).await.unwrap_err(),
        "local/scripted: HTTP 401: Bad key; check the API key"
    );
    assert!(reaction(Response::error(500, "No").header("x-should-retry", "false")).await.is_err());
}

#[tokio::test]
async fn a_usage_window_is_a_stored_wake_time_that_survives_a_restart_and_can_be_cancelled() {
    let (mut world, model) =
        (World::new(), ScriptedModel::in_order([Response::error(429, "Limit").header("retry-after", "18000")]));
    let agent = world.agent(model.endpoint());
    world.session.configure(&agent).await.unwrap();
    world.session.submit("Go.").await.unwrap();
    let failed = world.committed(|record| matches!(record, Record::RequestFailed { .. })).await;
    world.restart().await;
    world.session.configure(&agent).await.unwrap();
    world.session.resume().await.unwrap();
    assert_eq!(world.session.read(State::status).await.unwrap(), Status::Waiting(failed.at + 18_000_000));
    world.session.cancel().await.unwrap();
    assert_eq!(
        (world.session.rest().await.unwrap().status, model.requests().len()),
        (Status::Ended(End::Cancelled), 1)
    );
}

#[tokio::test]
async fn pings_are_not_progress_and_a_stall_can_be_cancelled_with_its_text_kept() {
    let stalled = || Response::say("partial").stall_after(1);
    let (world, model) = (World::new(), ScriptedModel::in_order([stalled(), Response::say("done"), stalled()]));
    let impatient = Rules { retry: Retry { stall_ms: 300, ..quick_rules().retry }, ..quick_rules() };
    assert_eq!(world.ask(&world.agent(model.endpoint()).rules(impatient), "Go.").await.answer, "done");

    world.session.configure(&world.agent(model.endpoint())).await.unwrap();
    world.session.submit("Again.").await.unwrap();
    world.committed(|record| matches!(record, Record::Streamed(text) if text == "partial")).await;
    until(|| model.requests().len() == 3).await;
    let mut events = world.session.events().await.unwrap();
    tokio::time::timeout(Duration::from_millis(1500), events.next()).await.ok();
    world.session.cancel().await.unwrap();
    let rest = world.session.rest().await.unwrap();
    assert_eq!((rest.status, rest.answer), (Status::Ended(End::Cancelled), "partial".into()));
}

/// A model that is down for a while, on tokio's paused clock.
struct Outage {
    info: ModelInfo,
    began: tokio::time::Instant,
    lasts: Duration,
    tries: Arc<Mutex<Vec<Duration>>>,
}

impl Model for Outage {
    fn info(&self) -> &ModelInfo {
        &self.info
    }

    fn stream(&self, _: Request<'_>) -> futures_util::stream::BoxStream<'static, Result<Delta, Failure>> {
        self.tries.lock().unwrap().push(self.began.elapsed());
        let down = self.began.elapsed() < self.lasts;
        futures_util::stream::iter([if down {
            Err(Failure::new(FailureKind::Transient, "down"))
        } else {
            Ok(Delta::Stop(Stop::End))
        }])
        .boxed()
    }
}

struct PausedClock(tokio::time::Instant);

impl Host for PausedClock {
    fn now(&self) -> Millis {
        self.0.elapsed().as_millis() as Millis
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_is_ridden_out_with_capped_waits_and_giving_up_can_be_resumed() {
    let (began, tries) = (tokio::time::Instant::now(), Arc::new(Mutex::new(Vec::new())));
    let model = Outage {
        info: ModelInfo::new(ModelId::default()),
        began,
        lasts: Duration::from_secs(13 * 3600),
        tries: tries.clone(),
    };
    let session = Session::on_host(&Store::in_memory(), Header::default(), Arc::new(PausedClock(began))).unwrap();
    session.configure(&Agent::new(model)).await.unwrap();
    assert!(failure(&session.prompt("Go.").await.unwrap()).contains("retry budget"));
    let waits: Vec<_> = tries.lock().unwrap().windows(2).map(|pair| (pair[1] - pair[0]).as_millis()).collect();
    assert!(
        waits[0] <= 500 && waits[10..].iter().all(|wait| (45_000..=60_001).contains(wait)) && waits[10] != waits[11]
    );
    assert_eq!(began.elapsed().as_secs().div_ceil(3600), 12);
    session.resume().await.unwrap();
    assert!(session.rest().await.unwrap().is_done());
}

#[tokio::test]
async fn a_wrong_address_fails_fast_but_one_that_has_answered_is_retried() {
    let closed = format!("http://{}/v1", std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap());
    let (world, model) = (World::new(), ScriptedModel::in_order([Response::say("up")]));
    let mut gone = model.endpoint();
    gone.base_url = closed;
    assert!(
        failure(&world.run(gone.clone()).await)
            .ends_with("check the provider's baseUrl and that its server is running")
    );
    world.run(model.endpoint()).await;
    let bounded = Rules { retry: Retry { max_retries: Some(6), ..quick_rules().retry }, ..quick_rules() };
    assert!(failure(&world.ask(&world.agent(gone).rules(bounded), "Go.").await).ends_with("(after 7 tries)"));

    let page = ScriptedModel::start(|_| Response::raw("<html>Welcome</html>"));
    assert!(
        failure(&World::new().run(page.endpoint()).await)
            .contains("not an event stream; check baseUrl and api: <html>")
    );
}

#[tokio::test]
async fn a_fallback_takes_over_and_stays_for_the_next_steps() {
    let (down, spare) = (
        ScriptedModel::start(|_| Response::error(503, "Down")),
        ScriptedModel::in_order([note("a"), Response::say("done")]),
    );
    let world = World::new();
    assert!(
        world.ask(&world.agent(down.endpoint()).fallback(spare.endpoint_for(Api::Anthropic)), "Go.").await.is_done()
    );
    assert_eq!((down.requests().len(), last(&spare).results()), (3, vec!["a".into()]));
}
