//! A call that waits, with no process running, until a person approves it.

use oncely_engine::testing::{Response, ScriptedModel};
use oncely_engine::tools::{ToolError, serde_json::json};
use oncely_engine::{Agent, Answer, Decision, Policy, Rules, Session, Status, Store, audit, block_on, tool};

/// Deploys the service.
#[tool]
async fn deploy(target: String) -> Result<String, ToolError> {
    Ok(format!("Deployed to {target}."))
}

pub(crate) fn main() -> Result<(), ToolError> {
    let model = ScriptedModel::in_order([
        Response::call("deploy", json!({"target": "production"})),
        Response::say("It is live."),
    ]);
    let policy = Policy { ask: vec!["deploy(target=production)".parse()?], ..Policy::default() };
    let agent = Agent::new(model.endpoint()).tool(deploy()).rules(Rules { policy, ..Rules::default() });
    block_on(async {
        let store = Store::in_memory();
        let session = Session::named(&store, "release", &agent).await?;
        assert!(matches!(session.prompt("Release it.").await?.status, Status::Held(_)));
        session.close().await?;

        let session = Session::named(&store, "release", &agent).await?;
        session.answer(Answer::new(Decision::Approve, "release manager")).await?;
        session.resume().await?;
        println!("{}", session.rest().await?.answer);
        assert_eq!(audit::calls(&store, session.id())?[0].approved_by.as_deref(), Some("release manager"));
        Ok(())
    })
}
