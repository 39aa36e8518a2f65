//! Crash-testing a tool against the effect class that it declares.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::Poll;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use oncely_store::{Disk, Writer};
use oncely_tools::{BoxFuture, Call, Effect, Evidence, Output, Prepared, Spec, Tool};
use serde_json::Value;
use tokio::sync::Notify;
use uuid::Uuid;

use crate::{
    Agent, BlockKind, CallState, Delta, Failure, Header, Model, ModelId, ModelInfo, OnDoubt, Request, Rules, Said,
    Session, Stop, Store, System, audit,
};

/// An effect is cut at no more than this many of its await points.
const MAX_AWAITS: usize = 32;

/// Where a trial's process dies.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum CrashPoint {
    /// Nowhere.
    Never,
    /// After `prepare`, before the intent is committed.
    BeforeIntent,
    /// After the intent is committed, before the effect starts.
    BeforeEffect,
    /// When the effect has had to wait this many times.
    DuringEffect(usize),
    /// After the effect, before its outcome is committed.
    BeforeOutcome,
}

/// One crash and recovery.
#[derive(Debug, Clone, PartialEq)]
pub struct Trial {
    /// Where the crash was.
    pub point: CrashPoint,
    /// How many times the effect had happened after recovery.
    pub effects: usize,
    /// What the audit then said.
    pub state: CallState,
    /// How that contradicts the tool's declaration, if it does.
    pub violation: Option<&'static str>,
}

/// The result of [`crash_test`]. It prints as a table.
#[derive(Debug, Clone, PartialEq)]
pub struct CrashReport {
    /// What the tool declares.
    pub effect: Effect,
    /// One per crash point.
    pub trials: Vec<Trial>,
}

impl CrashReport {
    /// Whether the declared class was true at every point.
    pub fn holds(&self) -> bool {
        self.trials.iter().all(|trial| trial.violation.is_none())
    }
}

impl fmt::Display for CrashReport {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "declared {:?}: {}", self.effect, if self.holds() { "true" } else { "NOT TRUE" })?;
        self.trials.iter().try_for_each(|Trial { point, effects, state, violation }| {
            writeln!(
                out,
                "  {:18} effects {effects}  {:10} {}",
                format!("{point:?}"),
                state.name(),
                violation.unwrap_or("ok")
            )
        })
    }
}

/// Calls a tool through the real engine, crashes at each point of the call, recovers, and checks the tool's
/// declared [`Effect`] against the outside world.
///
/// For each trial, `world` gets an empty workspace and sets up a fresh world. It returns a way to make the tool,
/// which is used again after the crash, and a way to count how often the effect has happened. A crash drops the
/// call's future and the tool, so work that the tool has handed to another thread or process goes on.
///
/// # Panics
/// If the engine itself fails, or no temporary folder can be had.
pub async fn crash_test<T, Make, Count>(args: Value, mut world: impl FnMut(&Path) -> (Make, Count)) -> CrashReport
where
    T: Tool + 'static,
    Make: Fn() -> T,
    Count: Fn() -> usize,
{
    use CrashPoint::*;
    let mut report = CrashReport { effect: Effect::Opaque, trials: Vec::new() };
    let mut effect_ends_at = MAX_AWAITS;
    for point in
        [Never, BeforeIntent, BeforeEffect].into_iter().chain((1..=MAX_AWAITS).map(DuringEffect)).chain([BeforeOutcome])
    {
        if matches!(point, DuringEffect(waits) if waits > effect_ends_at) {
            continue;
        }
        let workspace = tempfile::tempdir().expect("a temporary folder");
        let (make, count) = world(workspace.path());
        let (disk, header) =
            (Disk::in_memory(), Header { id: Uuid::new_v4(), cwd: workspace.path().into(), ..Header::default() });
        let tool = make();
        report.effect = tool.spec().effect;
        let mut state = life(&disk, &header, tool, &args, point).await;
        match (state, point) {
            (Some(_), DuringEffect(_)) => effect_ends_at = 0,
            (Some(_), _) => {}
            (None, _) => state = life(&disk, &header, make(), &args, Never).await,
        }
        let (state, effects) = (state.expect("no crash was asked for"), count());
        if effect_ends_at > 0 || point == BeforeOutcome {
            report.trials.push(Trial { point, effects, state, violation: judge(report.effect, point, effects, state) });
        }
    }
    report
}

fn judge(effect: Effect, point: CrashPoint, effects: usize, state: CallState) -> Option<&'static str> {
    Some(match (effect, effects, state) {
        (Effect::ReadOnly, 0, CallState::Done) => return None,
        (Effect::ReadOnly, 1.., _) => "it is declared read-only and has an effect",
        (_, 2.., _) if point == CrashPoint::BeforeIntent => "`prepare` has an effect",
        (Effect::Keyed { .. }, 2.., _) => "a repeat with the same key had the effect again",
        (_, 2.., _) => "it was reported as not applied when it had been",
        (_, 1, CallState::Done) => return None,
        (_, 0, CallState::Done) => "it was reported as done and had no effect",
        (Effect::Opaque | Effect::Stepwise, _, CallState::InDoubt) if point != CrashPoint::Never => return None,
        (_, _, CallState::InDoubt) => "its outcome could not be recovered",
        (..) => "the call failed",
    })
}

/// One process's life. Gives the call's state, or `None` if the process crashed.
async fn life(
    disk: &Disk,
    header: &Header,
    tool: impl Tool + 'static,
    args: &Value,
    point: CrashPoint,
) -> Option<CallState> {
    let (store, mut writer) = Store::on_disk(disk.clone()).expect("the store opens");
    let session = Session::on_host(&store, header.clone(), Arc::new(System)).expect("the session opens");
    let (crash, info) = (Arc::new(Crash::default()), ModelInfo::new(ModelId::default()));
    let agent = Agent::new(OneCall { info, tool: tool.spec().name.clone(), args: args.to_string() });
    let agent = agent
        .tool(Crashing { tool, point, crash: crash.clone() })
        .rules(Rules { on_doubt: OnDoubt::Hold, ..Rules::default() });
    let run = async {
        session.configure(&agent).await?;
        session.prompt(crate::Submission::from("Call the tool.").request_id("trial")).await
    };
    tokio::select! {
        biased;
        () = keep_committing(&mut writer, &crash) => None,
        rest = run => {
            rest.expect("the engine works");
            audit::calls(&store, header.id).expect("the journal is intact").pop().map(|call| call.state)
        }
    }
}

async fn keep_committing(writer: &mut Writer, crash: &Crash) {
    while !crash.happened.load(SeqCst) {
        writer.commit_queued();
        tokio::time::timeout(std::time::Duration::from_millis(1), crash.notice.notified()).await.ok();
    }
}

#[derive(Default)]
struct Crash {
    happened: AtomicBool,
    notice: Notify,
}

impl Crash {
    async fn now<T>(&self) -> T {
        self.happened.store(true, SeqCst);
        self.notice.notify_one();
        std::future::pending().await
    }
}

struct Crashing<T> {
    tool: T,
    point: CrashPoint,
    crash: Arc<Crash>,
}

impl<T: Tool> Tool for Crashing<T> {
    fn spec(&self) -> &Spec {
        self.tool.spec()
    }

    fn prepare(&self, call: Call) -> BoxFuture<'_, Result<Prepared, Output>> {
        Box::pin(async move {
            let (prepared, point, crash) = (self.tool.prepare(call).await?, self.point, self.crash.clone());
            if point == CrashPoint::BeforeIntent {
                drop(prepared);
                return crash.now().await;
            }
            let effect = async move {
                match run_until(prepared.effect, point).await {
                    Some(evidence) if point != CrashPoint::BeforeOutcome => evidence,
                    Some(_) | None => crash.now().await,
                }
            };
            Ok(Prepared { effect: Box::pin(effect), ..prepared })
        })
    }

    fn inspect(&self, call: Call, plan: Bytes) -> BoxFuture<'_, Evidence> {
        self.tool.inspect(call, plan)
    }

    fn reattach(&self, call: Call, plan: Bytes) -> BoxFuture<'_, Evidence> {
        self.tool.reattach(call, plan)
    }

    fn release(&self, call: &Call, plan: &[u8]) {
        self.tool.release(call, plan);
    }
}

/// `None` if `point` came before the effect's end.
async fn run_until(mut effect: BoxFuture<'static, Evidence>, point: CrashPoint) -> Option<Evidence> {
    let mut waits = 0;
    std::future::poll_fn(|context| {
        if point == CrashPoint::BeforeEffect {
            return Poll::Ready(None);
        }
        let polled = effect.as_mut().poll(context).map(Some);
        waits += 1;
        if polled.is_pending() && point == CrashPoint::DuringEffect(waits) { Poll::Ready(None) } else { polled }
    })
    .await
}

/// A model that calls one tool once and then stops.
struct OneCall {
    info: ModelInfo,
    tool: String,
    args: String,
}

impl Model for OneCall {
    fn info(&self) -> &ModelInfo {
        &self.info
    }

    fn stream(&self, request: Request<'_>) -> BoxStream<'static, Result<Delta, Failure>> {
        let called = request.context.turns.iter().any(|turn| matches!(turn.said, Said::Reply(..)));
        let kind = BlockKind::Call { id: String::new(), name: self.tool.clone() };
        let call = [Delta::Open { slot: 0, kind }, Delta::Text { slot: 0, text: self.args.clone() }];
        stream::iter(call.into_iter().filter(move |_| !called).chain([Delta::Stop(Stop::End)]).map(Ok)).boxed()
    }
}
