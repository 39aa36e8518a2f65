//! Commands that act on a session through its owner, or own it briefly if it has none.

use clap::Args;
use oncely_engine::{Answer, Decision, Delivery, State, Status, Store, Submission, Uuid, Verdict};
use serde_json::{Value, json};

use super::resume;
use crate::args::RunFlags;
use crate::config::Home;
use crate::controller::{Controller, Target};
use crate::places::Listed;
use crate::reader::Source;
use crate::socket::Client;
use crate::{Error, Result, headless, places, text};

pub(crate) enum Access {
    Owned(Controller),
    Remote(Owner),
}

/// Whoever else runs a session.
pub(crate) enum Owner {
    Process(Client, Uuid),
    Cluster(String),
}

impl Owner {
    async fn ask(&mut self, mut command: Value) -> Result<()> {
        match self {
            Self::Process(client, id) => {
                command["sessionId"] = json!(id);
                client.ask(command).map(drop)
            }
            Self::Cluster(name) => crate::cluster::order(name, command).await,
        }
    }
}

impl Access {
    pub(crate) async fn to(home: Home, session: Option<&str>, api_key: Option<String>) -> Result<Self> {
        if let Some(name) = places::in_cluster(session) {
            return Ok(Self::Remote(Owner::Cluster(name.into())));
        }
        let place = places::find(&home, session)?;
        let source = Source::open_with(&place.path, |path| Store::open(path))?;
        // Only a search by id or name can lead to a sub-agent.
        if let Some(id) = place.id {
            let listed = Listed::all(&place.path, source.listings()?, false);
            if let Some(child) = listed.iter().find(|session| session.is_sub_agent && session.listing.header.id == id) {
                return Err(places::only_with_parent(&child.listing.header));
            }
        }
        let id = source.session_in(&place)?;
        Ok(match source {
            Source::File(store) => Self::Owned(Controller::open(home, Target::Opened(store, id), api_key).await?),
            Source::Owner(client) => Self::Remote(Owner::Process(client, id)),
        })
    }
}

/// The name that the audit gives for what this user decides.
pub(crate) fn whoami() -> String {
    let name = ["SUDO_USER", "USER", "LOGNAME"]
        .into_iter()
        .find_map(|name| std::env::var(name).ok().filter(|name| !name.is_empty()));
    name.unwrap_or_else(|| format!("uid {}", rustix::process::getuid().as_raw()))
}

#[derive(Args)]
pub(crate) struct Steer {
    /// A name, the start of an id, or a path
    session: String,
    /// What to tell the model once its current tool calls are done
    #[arg(required = true)]
    message: Vec<String>,
    /// Deliver it when the run has finished instead
    #[arg(long)]
    follow_up: bool,
    /// Queue it at most once per KEY
    #[arg(long, value_name = "KEY")]
    request_id: Option<String>,
}

impl Steer {
    pub(super) async fn run(self, home: Home) -> Result<()> {
        let message = self.message.join(" ");
        let (command, delivery) =
            if self.follow_up { ("follow_up", Delivery::FollowUp) } else { ("steer", Delivery::Steer) };
        match Access::to(home, Some(&self.session), None).await? {
            Access::Remote(mut owner) => {
                owner.ask(json!({"type": command, "message": message, "requestId": self.request_id})).await?;
                text::print("queued\n")
            }
            Access::Owned(controller) => {
                let queued = controller
                    .session()
                    .enqueue(Submission { delivery, request_id: self.request_id, ..message.into() })
                    .await;
                controller.close().await;
                queued?;
                text::print(format_args!(
                    "queued; no process is running the session, so `oncely resume {}` delivers it\n",
                    controller.handle()
                ))
            }
        }
    }
}

#[derive(Args)]
pub(crate) struct Abort {
    /// A name, the start of an id, or a path [default: this folder's newest]
    session: Option<String>,
}

impl Abort {
    pub(super) async fn run(self, home: Home) -> Result<()> {
        let controller = match Access::to(home.clone(), self.session.as_deref(), None).await? {
            Access::Owned(controller) => controller,
            Access::Remote(mut owner) => match owner.ask(json!({"type": "abort"})).await {
                Ok(()) => return text::print("cancelled\n"),
                // It left before it answered, so the session's own records have the last word.
                Err(Error::Busy(_)) => return Box::pin(self.run(home)).await,
                Err(error) => return Err(error),
            },
        };
        let cancel = async {
            let session = controller.session();
            controller.configure_for_winding_down().await?;
            session.cancel().await?;
            let rest = session.rest().await?;
            match rest.status {
                Status::Held(_) => headless::verdict(&controller, &rest).await,
                Status::Ended(oncely_engine::End::Cancelled) => text::print("cancelled\n"),
                _ => text::print("no run is under way\n"),
            }
        };
        let result = cancel.await;
        controller.close().await;
        result
    }
}

#[derive(Args)]
pub(crate) struct Reply {
    /// A name, the start of an id, or a path [default: this folder's newest]
    session: Option<String>,
    /// The start of the call's key, or `session` for a hold on the whole session [default: whatever waits]
    key: Option<String>,
    /// Tell the model this as well
    #[arg(long, value_name = "TEXT")]
    note: Option<String>,
    /// Only record the answer, and leave the run for `oncely resume`
    #[arg(long)]
    no_resume: bool,
    #[command(flatten)]
    pub run: RunFlags,
}

impl Reply {
    pub(super) async fn run(self, home: Home, decision: Decision) -> Result<()> {
        let Self { session, key, note, no_resume, run } = self;
        let controller = match Access::to(home, session.as_deref(), run.api_key.clone()).await? {
            Access::Owned(controller) => controller,
            Access::Remote(mut owner) => {
                let (kind, verdict) = match decision {
                    Decision::Resolve(verdict) => ("resolve", json!(verdict)),
                    Decision::Approve => ("approve", Value::Null),
                    Decision::Deny => ("deny", Value::Null),
                };
                owner.ask(json!({"type": kind, "verdict": verdict, "key": key, "note": note, "by": whoami()})).await?;
                return text::print("recorded\n");
            }
        };
        let recorded = controller.session().answer(Answer { key, decision, by: whoami(), note }).await;
        if recorded.is_ok() && !no_resume && controller.read(|state: &State| state.active_run().is_some()).await? {
            text::say("recorded; going on");
            return resume::go_on(&controller, &run, false).await;
        }
        controller.close().await;
        recorded.map_err(Error::from).and_then(|()| text::print("recorded\n"))
    }
}

#[derive(Args)]
pub(crate) struct Resolve {
    #[command(flatten)]
    pub reply: Reply,
    #[command(flatten)]
    finding: Finding,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
struct Finding {
    /// The call took effect
    #[arg(long)]
    happened: bool,
    /// It had no effect; the model decides what to do next
    #[arg(long)]
    did_not_happen: bool,
    /// Run it again, with the same key
    #[arg(long)]
    run_again: bool,
}

impl Resolve {
    pub(super) async fn run(self, home: Home) -> Result<()> {
        let verdict = match self.finding {
            Finding { happened: true, .. } => Verdict::Happened,
            Finding { did_not_happen: true, .. } => Verdict::DidNotHappen,
            Finding { .. } => Verdict::RunAgain,
        };
        self.reply.run(home, Decision::Resolve(verdict)).await
    }
}
