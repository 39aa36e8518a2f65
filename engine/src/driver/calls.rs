//! Tool calls in flight, each in a task of its own.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use oncely_store::Synced;
use oncely_tools::points::Point;
use oncely_tools::{Call, Evidence, FileChange, Output, Prepared, Tool};
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{Driver, Line};
use crate::machine::{Attempt, Preparation};
use crate::{Agent, CallId, Header, Permission, Rules, Seq, wording};

/// How long an effect gets to finish once it has been cancelled or the process is stopping.
const GRACE: Duration = Duration::from_secs(5);

pub(super) enum Report {
    Prepared(CallId, Preparation),
    Ran(CallId, Evidence),
    Inspected(CallId, Evidence),
    Progress(CallId, String),
    Changed(CallId, Vec<FileChange>, Vec<Bytes>),
    Asked(CallId, Box<dyn FnOnce(&mut Driver) + Send>),
}

type Done = (Report, Option<Prepared>);

pub(super) struct Calls {
    pub agent: Agent,
    /// Those of the call that was last prepared.
    rules: Arc<Rules>,
    cwd: Arc<Path>,
    spool: Arc<Path>,
    archive: Arc<Path>,
    tasks: JoinSet<Done>,
    active: HashMap<CallId, Active>,
    reports: (mpsc::UnboundedSender<Report>, mpsc::UnboundedReceiver<Report>),
}

#[derive(Default)]
struct Active {
    tool: String,
    cancel: CancellationToken,
    /// Starts the grace period.
    hurry: CancellationToken,
    prepared: Option<Prepared>,
    task: Option<AbortHandle>,
}

impl Calls {
    pub(super) fn new(header: &Header, folder: &Path) -> Self {
        let [spool, archive] = crate::session::folders(folder, header.id).map(Arc::from);
        let (tasks, active, reports) = (JoinSet::new(), HashMap::new(), mpsc::unbounded_channel());
        Self {
            agent: Agent::without_model(),
            rules: Arc::default(),
            cwd: header.cwd.as_path().into(),
            spool,
            archive,
            tasks,
            active,
            reports,
        }
    }

    fn call(&self, attempt: &Attempt, active: &Active) -> Call {
        Call {
            args: attempt.args.clone(),
            key: attempt.key,
            nonce: attempt.nonce,
            cwd: self.cwd.clone(),
            spool: self.spool.clone(),
            archive: self.archive.clone(),
            cancel: active.cancel.clone(),
            stopping: active.hurry.clone(),
            step_timeout: Duration::MAX,
            environment: self.agent.environment.clone(),
            recorder: Arc::new(Line::new(attempt, self.rules.clone(), self.reports.0.clone())),
        }
    }

    fn begin(&mut self, attempt: &Attempt) -> (Arc<dyn Tool>, Call) {
        self.agent.refresh_secrets();
        let active = Active { tool: attempt.tool.clone(), ..Active::default() };
        let call = self.call(attempt, &active);
        self.active.insert(attempt.call, active);
        (self.agent.find_tool(&attempt.tool).expect("the machine names only tools that it was given"), call)
    }

    fn spawn(&mut self, id: CallId, task: impl Future<Output = Done> + Send + 'static) {
        if let Some(active) = self.active.get_mut(&id) {
            active.task = Some(self.tasks.spawn(task.instrument(tracing::info_span!("tool", name = active.tool))));
        }
    }

    pub(super) fn prepare(&mut self, attempt: Attempt, clearance: Permission, rules: Arc<Rules>) {
        self.rules = rules.clone();
        let ((tool, call), id) = (self.begin(&attempt), attempt.call);
        let (cancel, hooks) = (call.cancel.clone(), self.agent.hooks.clone());
        let prepare = async move {
            match rules.policy.judge(tool.spec(), || tool.subjects(&call)) {
                permission if permission <= clearance => match hooks.objection(&tool.spec().name, &call).await {
                    Some(refusal) => Err(Preparation::Denied(refusal)),
                    None => tool.prepare(call).await.map_err(Preparation::Failed),
                },
                Permission::Allow | Permission::Ask => Err(Preparation::NeedsApproval),
                Permission::Deny => Err(Preparation::Denied(Output::error(wording::DENIED))),
            }
        };
        self.spawn(id, async move {
            let prepared = cancel.run_until_cancelled(isolated(prepare)).await.unwrap_or(Err(wording::NOT_RUN.into()));
            match prepared.unwrap_or_else(|why| Err(Preparation::Failed(Output::error(why)))) {
                Ok(mut prepared) => {
                    let (plan, changes) = (prepared.plan.clone(), std::mem::take(&mut prepared.changes));
                    (Report::Prepared(id, Preparation::Ready { plan, changes }), Some(prepared))
                }
                Err(preparation) => (Report::Prepared(id, preparation), None),
            }
        });
    }

    pub(super) fn take_blobs(&mut self, id: CallId) -> Vec<Bytes> {
        let prepared = self.active.get_mut(&id).and_then(|active| active.prepared.as_mut());
        prepared.map(|prepared| std::mem::take(&mut prepared.blobs)).unwrap_or_default()
    }

    fn take_prepared(&mut self, id: CallId) -> Option<(Prepared, CancellationToken, CancellationToken)> {
        let active = self.active.get_mut(&id)?;
        Some((active.prepared.take()?, active.cancel.clone(), active.hurry.clone()))
    }

    pub(super) fn start_reading(&mut self, id: CallId) {
        let Some((prepared, cancel, _)) = self.take_prepared(id) else { return };
        Point::AfterIntentCommit.reach();
        self.spawn(id, async move {
            let evidence = cancel.run_until_cancelled(isolated(prepared.effect)).await;
            let cancelled = || Evidence::Cancelled(Output::error(wording::INTERRUPTED));
            (Report::Ran(id, evidence.map_or_else(cancelled, |ran| ran.unwrap_or_else(Evidence::Unknown))), None)
        });
    }

    /// Demands the proof that only a commit can make, so that an effect cannot come before its intent.
    pub(super) fn start_effect(&mut self, id: CallId, intent: Seq, proof: Synced) {
        assert!(proof.covers(intent), "an effect must wait for its intent");
        let Some((prepared, cancel, hurry)) = self.take_prepared(id) else { return };
        Point::AfterIntentCommit.reach();
        self.spawn(id, async move {
            let evidence =
                if cancel.is_cancelled() { Evidence::NotApplied } else { attend(prepared.effect, hurry).await };
            (Report::Ran(id, evidence), None)
        });
    }

    pub(super) fn inspect(&mut self, attempt: Attempt, reattach: bool) {
        let ((tool, call), id) = (self.begin(&attempt), attempt.call);
        let hurry = self.active[&id].hurry.clone();
        let look = async move {
            if reattach { tool.reattach(call, attempt.plan) } else { tool.inspect(call, attempt.plan) }.await
        };
        self.spawn(id, async move { (Report::Inspected(id, attend(look, hurry).await), None) });
    }

    pub(super) fn release(&self, attempt: Attempt) {
        if let Some(tool) = self.agent.find_tool(&attempt.tool) {
            let call = self.call(&attempt, &Active::default());
            std::panic::catch_unwind(AssertUnwindSafe(|| tool.release(&call, &attempt.plan))).ok();
        }
    }

    /// Clears away the evidence of attempts that were prepared and never committed.
    pub(super) fn sweep_spool(&self) {
        // A rival may have begun the next run there.
        let sweep = if self.agent.environment.has_rivals { std::fs::remove_dir } else { std::fs::remove_dir_all };
        sweep(&self.spool).ok();
    }

    pub(super) fn interrupt(&mut self, id: CallId) {
        self.active.get(&id).inspect(|active| active.cancel.cancel());
        self.hurry(id);
    }

    pub(super) fn hurry(&mut self, id: CallId) {
        self.active.get(&id).inspect(|active| active.hurry.cancel());
    }

    pub(super) fn forget(&mut self, id: CallId) {
        self.active.remove(&id).and_then(|active| active.task).inspect(|task| task.abort());
    }

    /// Cancel-safe.
    pub(super) async fn next(&mut self) -> Report {
        loop {
            let (task, (report, prepared)) = tokio::select! {
                biased;
                Some(report) = self.reports.1.recv() => return report,
                Some(joined) = self.tasks.join_next_with_id() => match joined {
                    Ok(done) => done,
                    Err(_aborted) => continue,
                },
            };
            let (Report::Prepared(id, _)
            | Report::Ran(id, _)
            | Report::Inspected(id, _)
            | Report::Progress(id, _)
            | Report::Asked(id, _)
            | Report::Changed(id, ..)) = report;
            // A task may have finished just before it was forgotten.
            let is_current = |active: &&mut Active| active.task.as_ref().is_some_and(|current| current.id() == task);
            match (self.active.get_mut(&id).filter(is_current), prepared) {
                (None, _) => continue,
                (Some(active), Some(prepared)) => active.prepared = Some(prepared),
                (Some(_), None) => drop(self.active.remove(&id)),
            }
            return report;
        }
    }
}

/// A tool's panic is an error for its call alone.
async fn isolated<T>(work: impl Future<Output = T>) -> Result<T, String> {
    AssertUnwindSafe(work).catch_unwind().await.map_err(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        format!("The tool panicked: {}", message.unwrap_or("no message"))
    })
}

async fn attend(work: impl Future<Output = Evidence>, hurry: CancellationToken) -> Evidence {
    let out_of_time = async {
        hurry.cancelled().await;
        tokio::time::sleep(GRACE).await;
    };
    tokio::select! {
        biased;
        evidence = isolated(work) => evidence.unwrap_or_else(Evidence::Unknown),
        () = out_of_time => Evidence::Unknown("It did not stop when it was asked to.".into()),
    }
}
