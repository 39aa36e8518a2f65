//! `oncely [flags] [@file...] [message...]`.

use oncely_engine::{Delivery, End, State, Submission};

use super::resume;
use crate::args::Prompting;
use crate::config::Home;
use crate::controller::{Controller, Target};
use crate::headless::{self, Start};
use crate::{Error, Result, input, places};

pub(super) async fn run(args: Prompting, home: Home) -> Result<()> {
    let messages = input::messages(&args.words, &home.cwd, true)?;
    if messages.is_empty() {
        return Err(Error::Usage(
            "there is no prompt; give one as an argument or on stdin, or go on with `oncely resume`".into(),
        ));
    }
    let controller = Controller::open(home.clone(), target(&args, &home)?, args.run.api_key.clone()).await?;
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
