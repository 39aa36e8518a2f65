//! Many sessions in one store, which wait for an outside signal across a restart.

use oncely_engine::testing::{Response, ScriptedModel};
use oncely_engine::tools::{Call, ToolError, serde_json::json};
use oncely_engine::{Agent, Event, Record, Session, Store, block_on, tool};

const ORDERS: usize = 50;

/// Reserves the goods, and ships them once they are paid for.
#[tool(stepwise)]
async fn fulfil(call: Call) -> Result<String, ToolError> {
    let reservation = call.step("reserve", |key| async move { Ok(format!("{key:.8}")) }).await?;
    let payment = call.signal("paid").await?;
    call.step("ship", |_| async move { Ok(format!("Shipped {reservation}, paid by {payment}.")) }).await
}

pub(crate) fn main() -> Result<(), ToolError> {
    let model = ScriptedModel::start(|request| {
        request.results().pop().map_or_else(|| Response::call("fulfil", json!({})), Response::say)
    });
    let (folder, agent) = (tempfile::tempdir()?, Agent::new(model.endpoint()).tool(fulfil()));
    let path = folder.path().join("orders.redb");
    block_on(async {
        let store = Store::open_or_create(&path)?;
        for order in 0..ORDERS {
            let session = Session::named(&store, &format!("order {order}"), &agent).await?;
            let mut events = session.events().await?;
            session.submit("Fulfil the order.").await?;
            while !matches!(events.next().await?, Some(Event::Committed(_, entry)) if matches!(entry.record, Record::Noted { value: Some(_), .. }))
            {
            }
            session.close().await?;
        }
        store.close();

        let sessions = Session::resume_all(&Store::open(&path)?, |_| agent.clone()).await?;
        assert_eq!(sessions.len(), ORDERS);
        for session in sessions {
            session.signal("paid", "card").await?;
            let answer = session.rest().await?.answer;
            println!("{answer}");
            assert!(answer.ends_with("paid by card."));
        }
        Ok(())
    })
}
