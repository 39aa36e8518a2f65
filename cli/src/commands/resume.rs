//! `oncely resume`, and handing a session to a background process.

use std::collections::HashMap;
use std::os::unix::fs::OpenOptionsExt;
use std::process::Stdio;
use std::time::Duration;

use clap::Args;
use oncely_engine::{End, Status, Store, store};
use tokio::task::JoinSet;

use crate::args::{Mode, RunFlags};
use crate::config::Home;
use crate::controller::{Controller, Target, has_work};
use crate::headless::{self, Start};
use crate::{Error, Result, places, text};

#[derive(Args)]
pub(crate) struct Resume {
    /// A name, the start of an id, or a path [default: this folder's newest]
    session: Option<String>,
    /// Resume every interrupted session of every folder, side by side
    #[arg(long, conflicts_with = "session")]
    all: bool,
    #[command(flatten)]
    pub run: RunFlags,
}

impl Resume {
    pub(super) async fn run(mut self, home: Home) -> Result<()> {
        if self.run.detached {
            rustix::process::setsid().ok();
            let handover = std::io::read_to_string(std::io::stdin()).map_err(Error::io("read the flags"))?;
            (self.run.api_key, self.run.launch) =
                serde_json::from_str(&handover).map_err(|error| Error::Usage(error.to_string()))?;
        }
        if self.run.mode == Mode::Rpc {
            return Err(Error::Usage(
                "start `oncely --mode rpc --session SESSION` and send it the command `resume`".into(),
            ));
        }
        if self.all {
            return all(home, self.run).await;
        }
        if let Some(name) = places::in_cluster(self.session.as_deref()) {
            return crate::cluster::run(home, name, None, &self.run).await;
        }
        let target = Target::Existing(places::find(&home, self.session.as_deref())?);
        go_on(&Controller::open(home, target, self.run.api_key.clone()).await?, &self.run, false).await
    }
}

pub(super) async fn go_on(controller: &Controller, flags: &RunFlags, labelled: bool) -> Result<()> {
    // A stored answer needs no model, and so no key.
    let (has_work, undelivered) =
        controller.read(move |state| (has_work(state), state.run.as_ref().is_some_and(|run| !run.delivered))).await?;
    if has_work || undelivered {
        controller.configure(&flags.launch, true).await.or_else(|error| if has_work { Err(error) } else { Ok(()) })?;
    }
    if flags.detach && has_work {
        return detach(controller, flags).await;
    }
    headless::drive(controller, Start::Resume, flags.mode, labelled).await
}

/// Sessions that failed, reached a limit or are held need a person, so they are named and left.
async fn all(home: Home, flags: RunFlags) -> Result<()> {
    let (listed, mut problems) = places::list(&places::stores(&home, true)?);
    let mut runs = JoinSet::new();
    let mut shared = HashMap::new();
    for session in listed.into_iter().filter(|session| !session.driven && !session.is_sub_agent) {
        let (home, flags, name) = (home.clone(), flags.clone(), places::handle(&home, &session.listing.header));
        // A store has one owner, so a server's sessions are resumed through one handle on it.
        let target = match session.listing.is_unfinished() && session.path == places::server_store(&home)? {
            true => shared
                .entry(session.path.clone())
                .or_insert_with(|| Store::open(&session.path))
                .clone()
                .map(|store| Target::Guest(store, session.listing.header.clone())),
            false => Ok(Target::Existing(session.place())),
        };
        match &session.listing.status {
            Status::Running | Status::Waiting(_) => drop(runs.spawn(async move {
                let resumed =
                    async { go_on(&Controller::open(home, target?, flags.api_key.clone()).await?, &flags, true).await };
                resumed.await.map_err(|error| Error::with_code(error.code().into(), format!("{name}: {error}")))
            })),
            Status::Held(_) => problems.push(Error::Held(format!("{name} is held; `oncely audit {name}` says why"))),
            Status::Ended(End::Failed(_) | End::Limit(_)) => {
                text::say(format_args!("{name} stopped early and is left as it is; `oncely resume {name}` goes on"));
            }
            Status::New | Status::Ended(End::Done | End::Cancelled | End::Superseded) => {}
        }
    }
    if runs.is_empty() {
        text::say("no session is interrupted");
    }
    problems.iter().for_each(text::say);
    while let Some(result) = runs.join_next().await {
        problems.extend(
            result
                .map_err(|error| Error::Failed(error.to_string()))
                .flatten()
                .inspect_err(|error| text::say(error))
                .err(),
        );
    }
    let code = problems.iter().map(Error::code).max();
    code.map_or(Ok(()), |code| {
        Err(Error::with_code(code.into(), format!("{} did not finish", text::count(problems.len(), "session"))))
    })
}

/// Closes the session and has a process of its own resume it.
pub(super) async fn detach(controller: &Controller, flags: &RunFlags) -> Result<()> {
    let (path, name) = (controller.session().store().path().to_owned(), controller.handle());
    controller.close().await;
    let log = path.with_extension("log");
    let start = || {
        let output = std::fs::OpenOptions::new().create(true).append(true).mode(0o600).open(&log)?;
        let mut command = std::process::Command::new(std::env::current_exe()?);
        command
            .args(["resume", "--detached", "--mode", if flags.mode == Mode::Json { "json" } else { "text" }])
            .arg(&path);
        let mut child = command.stdin(Stdio::piped()).stdout(output.try_clone()?).stderr(output).spawn()?;
        // Through a pipe, where `ps` does not show the key.
        serde_json::to_writer(child.stdin.take().expect("piped"), &(&flags.api_key, &flags.launch))?;
        while !store::is_owned(&path) && child.try_wait()?.is_none() {
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    };
    start().map_err(Error::io(format_args!(
        "start a background process (the work is stored; `oncely resume {name}` goes on)"
    )))?;
    text::say(format_args!(
        "running in the background; follow it with `oncely watch {name}`. Its output goes to {}",
        log.display()
    ));
    text::print(format_args!("{}\n", controller.header().id))
}
