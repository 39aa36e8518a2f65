//! `oncely [flags] [@file...] [message...]`.

use std::io::IsTerminal;

use oncely_engine::{Delivery, End, State, Submission};
use oncely_tools::Content;

use super::resume;
use crate::args::{Mode, Prompting};
use crate::config::Home;
use crate::controller::{self, Controller, Target};
use crate::headless::{self, Signals, Start};
use crate::{Error, Result, input, places, terminal};

pub(super) async fn run(args: Prompting, home: Home) -> Result<()> {
    let at_terminal = std::io::stdin().is_terminal() && std::io::stdout().is_terminal();
    let interactive =
        at_terminal && args.run.mode == Mode::Text && !args.print && !args.run.detach && args.request_id.is_none();
    let rpc = args.run.mode == Mode::Rpc;
    let mut messages = input::messages(&args.words, &home.cwd, !rpc)?;
    let misuse = match () {
        () if args.pick && !interactive => Some("-r needs the interactive terminal; use --session or -c"),
        () if rpc && !messages.is_empty() => Some("--mode rpc takes its prompts as commands on stdin"),
        () if !rpc && !interactive && messages.is_empty() => {
            Some("there is no prompt; give one as an argument or on stdin, or go on with `oncely resume`")
        }
        () => None,
    };
    misuse.map_or(Ok(()), |why| Err(Error::Usage(why.into())))?;
    if let Some(name) = places::in_cluster(args.session_id.as_deref().or(args.session.as_deref())) {
        if interactive || rpc || args.fork.is_some() {
            return Err(Error::Usage("a cluster's session takes its prompts with -p".into()));
        }
        let submission = Submission { messages, delivery: Delivery::FollowUp, request_id: args.request_id };
        return crate::cluster::run(home, name, Some(submission), &args.run).await;
    }
    let target = match &args.fork {
        Some(session) => controller::fork(&home, session, args.session_id.clone()).await?,
        None => target(&args, &home)?,
    };
    let controller = Controller::open(home, target, args.run.api_key.clone()).await?;
    if let Some(name) = &args.name {
        controller.session().rename(name.trim()).await?;
    }
    if interactive || rpc {
        if controller.read(|state| state.seq > 0).await? {
            controller.listen();
        }
        let result =
            if rpc { serve_rpc(&controller, &args).await } else { terminal::run(&controller, &args, messages).await };
        controller.close().await;
        return result;
    }
    if messages.iter().any(|message| Content::text_of(message).starts_with('/')) {
        controller.configure(&args.run.launch, false).await?;
        messages = controller.assembly().expect("it was just built").resources.expand_all(messages)?;
    }
    let submission = Submission { messages, delivery: Delivery::Replace, request_id: args.request_id };
    let start = controller.read(|state| start(state, submission)).await?;
    let Start::Submit(submission) = start else { return resume::go_on(&controller, &args.run, false).await };
    controller.configure(&args.run.launch, false).await?;
    if args.run.detach {
        controller.session().enqueue(submission).await?;
        return resume::detach(&controller, &args.run).await;
    }
    headless::drive(&controller, Start::Submit(submission), args.run.mode, false).await
}

async fn serve_rpc(controller: &Controller, args: &Prompting) -> Result<()> {
    let mut signals = Signals::catch()?;
    controller.start_with(&args.run.launch).await?;
    tokio::select! {
        result = controller::serve(controller.clone(), tokio::io::stdin(), tokio::io::stdout(), true) => result,
        signal = signals.next() => {
            if matches!(signal, Error::Cancelled(_)) {
                controller.stop().await?;
            }
            Err(signal)
        }
    }
}

fn target(args: &Prompting, home: &Home) -> Result<Target> {
    if [&args.session_id, &args.request_id, &args.session].into_iter().flatten().any(|name| name.trim().is_empty()) {
        return Err(Error::Usage("a session's name and a request id must not be empty; is a variable unset?".into()));
    }
    Ok(match (&args.session, &args.session_id, &args.request_id) {
        _ if args.no_session => Target::InMemory,
        _ if args.newest => places::newest(home)?.map_or(Target::New { name: None }, Target::Existing),
        (Some(session), ..) => Target::Existing(places::find(home, Some(session))?),
        (None, Some(name), _) => Target::Named(name.clone()),
        // The key must lead back to the same session.
        (None, None, Some(key)) => Target::Named(format!("request-{key}")),
        (None, None, None) => Target::New { name: None },
    })
}

/// The same prompt again is a retry of the command, not a second task, until its answer has been delivered.
fn start(state: &State, submission: Submission) -> Start {
    let (origin, run) = (submission.origin(), state.run.as_ref());
    let unfinished = run.filter(|run| run.is_resumable() || (run.end == Some(End::Done) && !run.delivered));
    let queued = state.queue.iter().any(|(_, prompt)| prompt.origin == origin);
    if origin.request_id.is_none() && (queued || unfinished.is_some_and(|run| run.origin == origin)) {
        return Start::Resume;
    }
    // Whoever sent a request id will be back for its answer, so that run is finished first.
    let is_owed = unfinished.is_some_and(|run| run.origin.request_id.is_some());
    Start::Submit(if is_owed { submission.delivery(Delivery::FollowUp) } else { submission })
}
