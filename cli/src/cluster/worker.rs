//! `oncely worker`, and the activity that drives a session.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use oncely_engine::{Admission, Delivery, Entries, Header, Lull, Millis, OnDoubt, Record, Store, Submission};
use oncely_tools::Content;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use temporalio_macros::activities;
use temporalio_sdk::activities::{ActivityContext, ActivityError};
use temporalio_sdk::runtime::worker_tuner::{FixedSizeSlotSupplier, TunerHolder};
use temporalio_sdk::{ApplicationFailure, Runtime, Worker, WorkerOptions};

use super::shelf::{ORDERS, RECEIPTS, Shelf, Shelves};
use super::workflow::OncelySession;
use super::{connect, failed, task_queue, variable};
use crate::args::Launch;
use crate::config::Home;
use crate::controller::{Controller, Target, has_work};
use crate::headless::Signals;
use crate::server::HostFlags;
use crate::{Error, Result, text};

/// The kind of the application record that says which order was carried out.
const DONE: &str = "order";
const PULSE: Duration = Duration::from_secs(2);
const OWN_SECRETS: [&str; 3] = ["AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "TEMPORAL_API_KEY"];

/// Stored as JSON.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub(super) enum Order {
    Submit { cwd: PathBuf, flags: Value, messages: Vec<Vec<Content>>, request_id: Option<String> },
    Resume { flags: Value },
    Command(Value),
}

/// What became of an order.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Receipt {
    number: u64,
    /// An exit code and a message.
    pub refusal: Option<(u64, String)>,
}

pub(crate) async fn work(home: Home, mut flags: HostFlags) -> Result<()> {
    if flags.launch.on_doubt.replace(OnDoubt::Hold) == Some(OnDoubt::Check) {
        return Err(Error::Usage(
            "a worker always holds on a doubt: what a model has checked, a frozen worker may still change".into(),
        ));
    }
    let unset = || Error::Usage("set ONCELY_SPOOL to a folder that all workers share, outside the workspaces".into());
    let (shelves, spool) = (Shelves::from_env()?, variable("ONCELY_SPOOL").ok_or_else(unset)?);
    let spool = crate::config::locate(&home.cwd, spool.as_ref());
    oncely_engine::store::create_private_folder(&spool).map_err(Error::io(format!("create {}", spool.display())))?;
    let home =
        flags.prepare(home, OWN_SECRETS.into_iter().filter_map(|name| Some((name, variable(name)?))).collect(), true);
    crate::assemble::check(&home, &flags.launch).await?;
    shelves.check_fence().await?;
    let slots = |count: u32| FixedSizeSlotSupplier::new(count as usize);
    let tuner = TunerHolder::builder()
        .activity_task_slot_supplier(slots(flags.max_sessions))
        .workflow_task_slot_supplier(slots(100))
        .local_activity_task_slot_supplier(slots(1))
        .nexus_task_slot_supplier(slots(1));
    let options = WorkerOptions::new(task_queue())
        .register_activities(Driver { home, flags: flags.launch, shelves, spool })
        .register_workflow::<OncelySession>()
        .map_err(failed)?
        .tuner(tuner.build())
        // A cached workflow would wait for its worker, even a dead one. Its history is a few events.
        .max_cached_workflows(0)
        .max_heartbeat_throttle_interval(PULSE)
        .graceful_shutdown_period(Duration::ZERO);
    let (runtime, mut signals) = (Runtime::from_current_tokio(Default::default()).map_err(failed)?, Signals::catch()?);
    let mut worker = Worker::new(&runtime, connect().await?, options.build()).map_err(failed)?;
    let shut_down = worker.shutdown_handle();
    text::say(format_args!("taking sessions from the task queue {}", task_queue()));
    let mut running = std::pin::pin!(worker.run());
    tokio::select! {
        ended = &mut running => ended.map_err(failed),
        signal = signals.next() => {
            shut_down();
            running.await.map_err(failed)?;
            Err(Error::with_code(signal.code().into(), "stopped; other workers go on with its sessions".into()))
        }
    }
}

pub struct Driver {
    home: Home,
    flags: Launch,
    shelves: Shelves,
    spool: PathBuf,
}

#[activities]
impl Driver {
    /// Runs the session until its next lull, and gives the time at which that ends, if it does by itself.
    #[activity]
    pub async fn drive(
        self: Arc<Self>,
        context: ActivityContext,
        name: String,
    ) -> Result<Option<Millis>, ActivityError> {
        let shelf = self.shelves.of(&name)?;
        // A journal that is shorter than the last worker left it is damaged.
        shelf.segments.store(context.heartbeat_details().deserialize()?.unwrap_or(0), Relaxed);
        let beat = async {
            while context.record_heartbeat(shelf.segments.load(Relaxed)).await.is_ok() {
                tokio::time::sleep(PULSE).await;
            }
        };
        let driven = tokio::select! {
            driven = self.take_up(&shelf, &context) => driven,
            () = beat => Err(Error::Failed("a heartbeat cannot be sent".into())),
        };
        match driven.inspect_err(|error| text::say(format_args!("{}: {error}", shelf.handle()))) {
            Err(error @ Error::Damaged(_)) => Err(ApplicationFailure::non_retryable(error).into()),
            driven => Ok(driven?),
        }
    }
}

pub(super) async fn order_at(shelf: &Shelf, number: u64) -> Result<Option<Order>> {
    let unreadable =
        |error| Error::Damaged(format!("order {number} cannot be read ({error}); a later version may have written it"));
    shelf.get(ORDERS, number).await?.map(|order| serde_json::from_slice(&order).map_err(unreadable)).transpose()
}

fn last_receipt(store: &Store, shelf: &Shelf) -> Result<Option<Receipt>> {
    let mut last = None;
    for entry in Entries::after(store, shelf.id(), oncely_engine::store::Cursor::start(shelf.id().as_u128()))? {
        if let Record::Application { kind, data } = entry?.1.record
            && kind == DONE
        {
            last = serde_json::from_str(&data).ok();
        }
    }
    Ok(last)
}

impl Receipt {
    fn text(&self) -> String {
        serde_json::json!(self).to_string()
    }

    /// Gives the number of the next order.
    async fn publish(&self, shelf: &Shelf) -> Result<u64> {
        shelf.mark().await?;
        shelf.create(RECEIPTS, self.number, self.text().into()).await.map(|_| self.number + 1)
    }
}

impl Driver {
    async fn take_up(&self, shelf: &Shelf, context: &ActivityContext) -> Result<Option<Millis>> {
        let Some(Order::Submit { cwd, .. }) = order_at(shelf, 0).await? else { return Ok(None) };
        let (restored, path) = (shelf.clone(), self.spool.join(&shelf.name));
        let restore = move || restored.store(path).and_then(|store| Ok((last_receipt(&store, &restored)?, store)));
        let (last, store) =
            tokio::task::spawn_blocking(restore).await.map_err(|error| Error::Failed(error.to_string()))??;
        let next = match last {
            Some(receipt) => receipt.publish(shelf).await?,
            None => 0,
        };
        let header = Header { id: shelf.id(), name: Some(shelf.handle()), cwd, parent: None };
        let controller = Controller::open(self.home.clone(), Target::Guest(store.clone(), header), None).await?;
        let result = tokio::select! {
            result = self.attend(&controller, shelf, next) => result,
            () = context.cancelled() => Err(Error::Suspended("left to another worker".into())),
        };
        controller.close().await;
        let refusal = store.refusal();
        tokio::task::spawn_blocking(move || store.close()).await.ok();
        match refusal {
            Some(oncely_engine::store::Error::Busy { .. }) => {
                Err(Error::Busy("another worker has taken it over".into()))
            }
            // Storage that is out of reach is no damage.
            Some(error) => Err(Error::Failed(error.to_string())),
            None => shelf.mark().await.and(result),
        }
    }

    async fn attend(&self, controller: &Controller, shelf: &Shelf, mut next: u64) -> Result<Option<Millis>> {
        let (mut standing, woken) = (controller.standing().await?, controller.wake(&self.flags).await);
        loop {
            while let Some(order) = order_at(shelf, next).await? {
                let (mut receipt, needs_agent) =
                    (Receipt { number: next, refusal: None }, matches!(order, Order::Submit { .. }));
                // In the order's own transaction, so that no crash has it carried out twice.
                let recorded = self.carry_out(&controller.recording(DONE, receipt.text()), order).await;
                // The fault is this worker's and not the order's, so another may do better.
                if recorded.is_err() && woken.is_err() && controller.assembly().is_none() && needs_agent {
                    return recorded.map(|_| None);
                }
                if !matches!(recorded, Ok(true)) {
                    receipt.refusal = recorded.err().map(|error| (error.code().into(), error.to_string()));
                    controller.session().record(DONE, receipt.text()).await?;
                }
                next = receipt.publish(shelf).await?;
            }
            // An order that comes after this look also signals the workflow, which then starts us again.
            let Ok(lull) = tokio::time::timeout(PULSE, controller.session().lull()).await else { continue };
            controller.announce(&mut standing).await?;
            let is_stuck =
                controller.assembly().is_none() && controller.read(|state| state.listing().is_unfinished()).await?;
            return match lull? {
                _ if is_stuck => woken.map(|()| None),
                Lull::Input => Ok(None),
                Lull::Until(time) => Ok(Some(time)),
            };
        }
    }

    /// Says whether the journal has a record of it.
    async fn carry_out(&self, controller: &Controller, order: Order) -> Result<bool> {
        if let Order::Submit { flags, .. } | Order::Resume { flags } = &order {
            let given: Launch = serde_json::from_value(flags.clone()).unwrap_or_default();
            let earlier = if controller.read(has_work).await? { controller.launch() } else { Launch::default() };
            let wanted = given.over(&Value::from(earlier.stored()).to_string());
            controller.change(|launch| *launch = self.flags.for_session(wanted)).await?;
        }
        match order {
            Order::Submit { messages, request_id, .. } => {
                let messages = controller.assembly().expect("it was just built").resources.expand_all(messages)?;
                let submission = Submission { messages, delivery: Delivery::FollowUp, request_id };
                Ok(controller.session().submit(submission).await? != Admission::Repeated)
            }
            Order::Resume { .. } => Ok(controller.session().resume().await.map(|()| true)?),
            Order::Command(command) => Ok(controller.command(&command).await?["disposition"] != "handled"),
        }
    }
}
