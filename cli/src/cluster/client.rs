//! The command line's side: giving orders, waiting, and reading shipped journals.

use std::path::PathBuf;
use std::time::Duration;

use oncely_engine::{Header, Session, Store, Submission};
use serde_json::{Value, json};
use temporalio_client::{WorkflowGetResultOptions, WorkflowStartOptions};

use super::shelf::{ORDERS, RECEIPTS, Shelf, Shelves};
use super::worker::{Order, Receipt, order_at};
use super::workflow::OncelySession;
use super::{connect, failed, task_queue};
use crate::args::RunFlags;
use crate::config::Home;
use crate::controller::{Controller, Target};
use crate::{Error, Result, headless, text};

const RECEIPT_POLL: Duration = Duration::from_millis(100);
/// How many polls go by before the user is told that no worker answers.
const QUIET_POLLS: u32 = 100;

enum Until {
    Stored,
    CarriedOut,
    AtRest,
}

pub(crate) fn stores() -> Result<Vec<PathBuf>> {
    let shelves = Shelves::from_env()?;
    shelves.names()?.iter().map(|name| Ok(shelves.of(name)?.handle().into())).collect()
}

pub(crate) fn read(name: &str) -> Result<Store> {
    let shelf = Shelves::from_env()?.of(name)?;
    shelf.store(shelf.handle().into())
}

/// Has a worker carry out an RPC command.
pub(crate) async fn order(name: &str, command: Value) -> Result<()> {
    give(&Shelves::from_env()?.of(name)?, Order::Command(command), Until::CarriedOut).await
}

/// Submits, or without a submission resumes, and reports as a local run would.
pub(crate) async fn run(home: Home, name: &str, submission: Option<Submission>, run: &RunFlags) -> Result<()> {
    if run.api_key.is_some() {
        return Err(Error::Usage("workers use their own keys; leave out --api-key".into()));
    }
    let (shelf, mut flags) = (Shelves::from_env()?.of(name)?, Value::from(run.launch.stored()));
    if let Some((provider, model)) = run.launch.provider.as_ref().zip(run.launch.model.as_ref()) {
        flags["model"] = format!("{provider}/{model}").into();
    }
    let key = submission.as_ref().map(|submission| request_id(&shelf, submission));
    let key = futures_util::future::OptionFuture::from(key).await.transpose()?;
    let order = match submission {
        Some(_) if home.cwd.to_str().is_none() => {
            return Err(Error::Usage("a shared workspace needs a path in UTF-8".into()));
        }
        Some(Submission { messages, .. }) => {
            Order::Submit { cwd: home.cwd.clone(), flags, messages, request_id: key.clone() }
        }
        None => Order::Resume { flags },
    };
    give(&shelf, order, if run.detach { Until::Stored } else { Until::AtRest }).await?;
    if run.detach {
        return text::print(format_args!("{}\n", shelf.handle()));
    }
    let (store, header) = (shelf.store(shelf.handle().into())?, Header { id: shelf.id(), ..Header::default() });
    let controller = Controller::open(home, Target::Guest(store.clone(), header), None).await?;
    let rest = match key {
        Some(key) => Session::rest_in(&store, shelf.id(), &key)?,
        None => controller.session().rest().await?,
    };
    headless::deliver(&controller, &rest, run.mode, false, false)?;
    headless::verdict(&controller, &rest).await
}

/// No worker can know whether an answer reached us, so the newest prompt again is always a retry.
async fn request_id(shelf: &Shelf, submission: &Submission) -> Result<String> {
    if let Some(given) = &submission.request_id {
        return Ok(given.clone());
    }
    let orders = shelf.count(ORDERS)?;
    for number in (0..orders).rev() {
        match order_at(shelf, number).await? {
            Some(Order::Submit { messages, request_id: Some(id), .. }) if messages == submission.messages => {
                return Ok(id);
            }
            Some(Order::Submit { .. }) => break,
            _ => {}
        }
    }
    Ok(format!("{orders}-{}", submission.origin().digest))
}

async fn give(shelf: &Shelf, order: Order, until: Until) -> Result<()> {
    let (client, mut number) = (connect().await?, shelf.count(ORDERS)?);
    match (&order, order_at(shelf, 0).await?) {
        (Order::Submit { cwd, .. }, Some(Order::Submit { cwd: first, .. })) if *cwd != first => {
            return Err(Error::Usage(format!(
                "{} works in {}; go there, or choose another name",
                shelf.handle(),
                first.display()
            )));
        }
        (Order::Submit { .. }, _) | (_, Some(_)) => {}
        (_, None) => {
            return Err(Error::Usage(format!(
                "there is no session {}; `oncely sessions --cluster` lists them",
                shelf.handle()
            )));
        }
    }
    let content = json!(order).to_string().into_bytes();
    // A write that was sent twice finds itself in the way.
    while !shelf.create(ORDERS, number, content.clone()).await?
        && shelf.get(ORDERS, number).await?.is_none_or(|there| there != content)
    {
        number += 1;
    }
    let options = WorkflowStartOptions::new(task_queue(), format!("{}/{}", task_queue(), shelf.name)).build();
    let started =
        client.signal_with_start_workflow(OncelySession::run, shelf.name.clone(), OncelySession::ordered, (), options);
    let workflow = started.await.map_err(|error| {
        Error::Failed(format!(
            "{}. The order is stored; `oncely resume {}` has a worker take it",
            failed(error),
            shelf.handle()
        ))
    })?;
    let at_rest = async {
        let Err(error) = workflow.get_result(WorkflowGetResultOptions::default()).await else { return Ok(()) };
        // Only damage fails the workflow, and reading the journal names it.
        shelf.store(shelf.handle().into()).and(Err(failed(error)))
    };
    match until {
        Until::Stored => Ok(()),
        Until::AtRest => tokio::try_join!(receipt(shelf, number), at_rest).map(drop),
        Until::CarriedOut => tokio::select! {
            received = receipt(shelf, number) => received,
            Err(error) = at_rest => Err(error),
        },
    }
}

async fn receipt(shelf: &Shelf, number: u64) -> Result<()> {
    for polls in 0.. {
        if let Some(receipt) = shelf.get(RECEIPTS, number).await? {
            let refusal = serde_json::from_slice::<Receipt>(&receipt).unwrap_or_default().refusal;
            return refusal.map_or(Ok(()), |(code, why)| Err(Error::with_code(code, why)));
        } else if polls == QUIET_POLLS {
            text::say(
                "no worker has taken it yet, and their logs say if one cannot; it stays stored if you stop waiting",
            );
        }
        tokio::time::sleep(RECEIPT_POLL).await;
    }
    Ok(())
}
