//! Sub-agents: child sessions in their parent's store.

mod answers;

use std::any::Any;
use std::sync::Arc;

use oncely_store::Store;
use oncely_tools::{Call, Effect, FnTool, JsonSchema, Key, Output, Stopped, Tool, ToolError};
use serde::Deserialize;
use uuid::Uuid;

use crate::driver::{Driver, Line};
use crate::{Agent, End, Header, HeldBelow, Limits, Record, Rules, Session, State, Status, Submission, System};

const NAME: &str = "agent";
const DESCRIPTION: &str = "Hand a task to another agent and get its answer.";

#[derive(Deserialize, JsonSchema)]
#[schemars(crate = "oncely_tools::schemars")]
struct Args {
    /// All that it needs to know; it does not see this conversation
    task: String,
    /// Limit it to these of your tools
    tools: Option<Vec<String>>,
}

/// The `agent` tool. Each call is a child session with its parent's model, rules and tools, less this one, and a share
/// of what is left of its budget. Children run side by side, and are resumed and cancelled with their parent.
pub fn sub_agent() -> impl Tool {
    let description = format!("{DESCRIPTION} Several calls in one reply run side by side.");
    FnTool::new(NAME, description, run).effect(Effect::Stepwise).independent()
}

/// Like [`sub_agent`], but children run one after another, so that each change to the workspace has one author.
pub fn sub_agent_in_turn() -> impl Tool {
    FnTool::new(NAME, DESCRIPTION, run).effect(Effect::Stepwise)
}

/// The child session of the call with this key.
pub fn child_of(key: Key) -> Uuid {
    crate::id_from(key.0.as_bytes())
}

impl Header {
    /// Whether the session works for another in `store`. A copy's parent is never in the same store.
    pub fn is_sub_agent_in(&self, store: &Store) -> bool {
        self.parent.is_some_and(|parent| matches!(store.head(parent.as_u128()), Ok(Some(_))))
    }
}

async fn run(Args { task, tools }: Args, call: Call) -> Result<Output, ToolError> {
    let line = (&*call.recorder as &dyn Any).downcast_ref::<Line>().ok_or("a sub-agent needs the engine")?;
    let (store, agent, parent, limits) = line.ask(|driver, _, reply| drop(reply.send(inheritance(driver)))).await;
    let own: Vec<_> = agent.setup.tools.iter().map(|spec| spec.name.clone()).filter(|name| name != NAME).collect();
    if let Some(unknown) = tools.iter().flatten().find(|name| !own.contains(name)) {
        return Ok(Output::error(format!("A sub-agent cannot have `{unknown}`. The tools are: {}.", own.join(", "))));
    }
    let rules = Rules { limits, ..(*agent.setup.rules).clone() };
    let child = Session::on_host(
        &store,
        Header { id: child_of(call.key), name: None, parent: Some(parent.id), ..parent },
        Arc::new(System),
    )?;
    let agent = if tools.is_some() { agent.deferring(Vec::new()) } else { agent };
    child.configure(&agent.only(&tools.unwrap_or(own)).rules(rules)).await?;
    if !call.cancel.is_cancelled() {
        child.submit(Submission::from(task).request_id(NAME)).await?;
        call.stopping.run_until_cancelled(child.rest()).await.transpose()?;
    }
    if call.cancel.is_cancelled() {
        child.cancel().await?;
    } else {
        child.suspend().await?;
    }
    let (rest, below) = (child.rest().await?, child.read(what_holds).await?);
    child.close().await?;
    let output = match rest.status {
        // Cancelling lifts these holds, except that of a salvaged sub-agent.
        Status::Held(_) if call.cancel.is_cancelled() && below.as_ref().is_none_or(|below| below.needs_approval) => {
            return Err("its sub-agent cannot be cancelled".into());
        }
        Status::Held(_) => return line.hold_for(below).await,
        Status::New | Status::Running | Status::Waiting(_) => return Err(Stopped.into()),
        Status::Ended(End::Done) => Output::text(rest.answer),
        Status::Ended(End::Failed(why) | End::Limit(why)) => {
            Output::error(format!("The sub-agent stopped early: {why}. Its effects remain."))
        }
        Status::Ended(End::Cancelled | End::Superseded) => {
            Output::error("The sub-agent was cancelled. Its effects remain.")
        }
    };
    line.attach_record(Record::Spent(rest.usage));
    line.attach_record(Record::SubAgentEnded { parent: parent.id, child: child.id(), head: rest.head.hash });
    Ok(output.with_details(&serde_json::json!({"sessionId": child.id()})))
}

fn what_holds(state: &State) -> Option<HeldBelow> {
    state.calls().find_map(|call| {
        let (hold, tool, args) = (call.hold.as_ref()?, call.tool.clone(), call.args.clone());
        Some(HeldBelow { key: hold.call()?.1, tool, args, needs_approval: hold.needs_approval() })
    })
}

fn inheritance(driver: &Driver) -> (Store, Agent, Header, Limits) {
    let state = &driver.machine.state;
    let (limits, run) = (&state.rules.limits, state.run.as_ref());
    let (usage, steps, millis) = run.map_or_else(Default::default, |run| (run.usage, run.steps, run.millis));
    let siblings = state.calls().filter(|call| call.tool == NAME && call.outcome.is_none()).count().max(1) as u64;
    let share = Limits {
        cost: limits.cost.map(|most| (most - usage.cost.total()).max(0.0) / siblings as f64),
        tokens: limits.tokens.map(|most| most.saturating_sub(usage.tokens.total()) / siblings),
        steps: limits.steps.map(|most| most.saturating_sub(steps)),
        time_ms: limits.time_ms.map(|most| most.saturating_sub(millis)),
        repeats: limits.repeats,
    };
    (driver.store.clone(), driver.agent().clone(), state.header.clone(), share)
}
