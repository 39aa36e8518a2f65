//! The person and program that use a session: they retry their request, watch, steer, and answer holds truthfully.

use std::sync::Arc;

use oncely_engine::{
    Agent, Answer, Decision, Delivery, End, Entries, Error, Event, Header, Hold, Policy, Retry, Rules, Session, State,
    Status, Store, Submission, Uuid, Verdict,
};
use tokio::task::JoinHandle;

use super::model::Forgetful;
use super::tools;
use super::world::{Job, Machine, Shared, dawdle};

pub(super) const STEERING: &str = "Mind the gap.";

pub(super) struct Operator {
    session: Session,
    task: JoinHandle<Result<(), Error>>,
}

impl Operator {
    pub(super) fn start(world: &Shared, store: &Store, index: usize) -> Result<Self, String> {
        let header = Header { id: Uuid::from_u128(index as u128 + 1), cwd: "/".into(), ..Header::default() };
        if let Some(acknowledged) = world.lock().unwrap().sessions[index].acknowledged {
            // Reading on from a cursor checks that the chain still passes through it.
            let rest = Entries::after(store, header.id, acknowledged)
                .and_then(|mut entries| entries.try_for_each(|entry| entry.map(drop)));
            rest.map_err(|error| format!("an acknowledged record is lost: {error}"))?;
        }
        let session =
            Session::on_host(store, header, Arc::new(Machine(world.clone()))).map_err(|error| error.to_string())?;
        tokio::spawn(watch(world.clone(), session.clone(), index));
        Ok(Self { task: tokio::spawn(operate(world.clone(), session.clone(), index)), session })
    }

    pub(super) fn is_done(&self) -> bool {
        self.task.is_finished()
    }

    pub(super) fn suspend(&self) {
        let session = self.session.clone();
        self.task.abort();
        tokio::spawn(async move { session.close().await });
    }

    pub(super) fn cancel(&self) {
        let session = self.session.clone();
        tokio::spawn(async move { session.cancel().await });
    }
}

async fn watch(world: Shared, session: Session, index: usize) -> Result<(), Error> {
    let mut events = session.events().await?;
    while let Some(event) = events.next().await? {
        if let Event::Committed(cursor, _) = event {
            world.lock().unwrap().sessions[index].acknowledged = Some(cursor);
        }
    }
    Ok(())
}

async fn operate(world: Shared, session: Session, index: usize) -> Result<(), Error> {
    let policy = Policy { ask: vec!["checkable(part=1)".parse().expect("a rule")], ..Policy::default() };
    let rules = Rules { policy, retry: Retry { base_delay_ms: 20, ..Retry::default() }, ..Rules::default() };
    session.configure(&Agent::new(Forgetful::new(&world, index)).tools(tools::all(&world)).rules(rules)).await?;
    loop {
        let prompt = world.lock().unwrap().sessions[index].prompt;
        session.submit(Submission::from("Do the jobs.").request_id(prompt.to_string())).await?;
        session.submit(Submission::from(STEERING).delivery(Delivery::Steer).request_id("steer")).await?;
        session.resume().await?;
        let rest = session.rest().await?;
        world.lock().unwrap().sessions[index].acknowledged = Some(rest.head);
        match rest.status {
            Status::Ended(End::Done) => {
                world.lock().unwrap().sessions[index].finished = true;
                return Ok(());
            }
            Status::Ended(End::Cancelled) => world.lock().unwrap().sessions[index].prompt += 1,
            Status::Held(holds) => {
                dawdle(&world, 2).await;
                let state = session.read(State::clone).await?;
                // A cancel may have answered it in the meantime.
                let Some(answer) = truthful_answer(&world, &state, &holds[0]) else { continue };
                session
                    .answer(answer)
                    .await
                    .or_else(|error| if matches!(error, Error::Refused(_)) { Ok(()) } else { Err(error) })?;
            }
            Status::Running | Status::Waiting(_) | Status::Ended(End::Failed(_) | End::Limit(_)) => {}
            status @ (Status::New | Status::Ended(End::Superseded)) => {
                world.lock().unwrap().violate(format!("the session came to rest as {status:?}"))
            }
        }
    }
}

fn truthful_answer(world: &Shared, state: &State, hold: &Hold) -> Option<Answer> {
    let mut world = world.lock().unwrap();
    world.tally.holds += 1;
    let Some((call, key)) = hold.call() else {
        let go_on = Answer::new(Decision::Resolve(Verdict::RunAgain), "operator");
        return Some(Answer { key: Some(Answer::WHOLE_SESSION.into()), ..go_on });
    };
    let call = state.call(call)?;
    let job: Job = serde_json::from_str(&call.args).expect("the model's own arguments");
    if matches!(hold, Hold::InDoubt { .. }) && call.tool == "checkable" {
        world.violate("a checkable call is in doubt");
    }
    let decision = match hold {
        Hold::Approval { .. } => Decision::Approve,
        _ if world.happened.contains_key(&job) => Decision::Resolve(Verdict::Happened),
        _ => Decision::Resolve(if world.rng.bool() { Verdict::RunAgain } else { Verdict::DidNotHappen }),
    };
    Some(Answer { key: Some(key.to_string()), ..Answer::new(decision, "operator") })
}
