//! A durable agent with one tool of its own. The model is scripted, so this needs no key.

use oncely_engine::testing::{Response, ScriptedModel};
use oncely_engine::tools::{ToolError, serde_json::json};
use oncely_engine::{Agent, Session, Store, Submission, block_on, tool};

/// Counts the words in a text.
#[tool(read_only)]
async fn count_words(text: String) -> Result<String, ToolError> {
    Ok(text.split_whitespace().count().to_string())
}

pub(crate) fn main() -> Result<(), ToolError> {
    let model = ScriptedModel::start(|request| match request.results().pop() {
        None => Response::call("count_words", json!({"text": "to be or not"})),
        Some(count) => Response::say(format!("It has {count} words.")),
    });
    let folder = tempfile::tempdir()?;
    block_on(async {
        let (store, agent) = (
            Store::open_or_create(folder.path().join("agent.redb"))?,
            Agent::new(model.endpoint()).tool(count_words()),
        );
        let session = Session::named(&store, "count", &agent).await?;
        for _retry in 0..2 {
            let rest = session.prompt(Submission::from("How long is `to be or not`?").request_id("1")).await?;
            println!("{}", rest.answer);
            assert_eq!((rest.answer.as_str(), model.requests().len()), ("It has 4 words.", 2));
        }
        Ok(())
    })
}
