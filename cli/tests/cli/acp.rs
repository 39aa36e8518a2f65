//! Through the protocol's own client library.

use std::sync::{Arc, Mutex};

use agent_client_protocol::schema::ProtocolVersion;
use agent_client_protocol::v1::ConnectionTo;
use agent_client_protocol::v1::schema::*;
use agent_client_protocol::{AcpAgent, Agent, Client};
use oncely_engine::testing::Response;

use super::*;

type Editor = ConnectionTo<Agent>;
type Outcome<T> = Result<T, agent_client_protocol::Error>;

/// Runs `work` as an editor that allows all that it can, and gives the updates that it was sent.
fn as_editor<T>(scratch: &Scratch, flags: &[&str], work: impl AsyncFnOnce(Editor) -> Outcome<T>) -> (T, Vec<Value>) {
    let home = format!("ONCELY_HOME={}", scratch.home().display());
    let agent = AcpAgent::from_args([&[&*home, env!("CARGO_BIN_EXE_oncely"), "acp"], flags].concat()).unwrap();
    let updates = Arc::new(Mutex::new(Vec::new()));
    let seen = updates.clone();
    let note = async move |notification: SessionNotification, _| {
        seen.lock().unwrap().push(json!(notification.update));
        Ok(())
    };
    let editor = Client
        .v1()
        .on_receive_notification(note, agent_client_protocol::on_receive_notification!())
        .on_receive_request(
            async |request: RequestPermissionRequest, responder, _| {
                let option = request
                    .options
                    .iter()
                    .find(|option| option.kind == PermissionOptionKind::AllowOnce)
                    .unwrap_or(&request.options[0]);
                responder.respond(RequestPermissionResponse::new(RequestPermissionOutcome::Selected(
                    SelectedPermissionOutcome::new(option.option_id.clone()),
                )))
            },
            agent_client_protocol::on_receive_request!(),
        );
    let result = oncely_engine::block_on(editor.connect_with(agent, async |editor: Editor| {
        assert!(
            editor
                .send_request(InitializeRequest::new(ProtocolVersion::V1))
                .block_task()
                .await?
                .agent_capabilities
                .load_session
        );
        work(editor).await
    }));
    (result.unwrap(), updates.lock().unwrap().clone())
}

fn prompt(session: &SessionId, text: &str) -> PromptRequest {
    PromptRequest::new(session.clone(), vec![ContentBlock::Text(TextContent::new(text))])
}

fn said(updates: &[Value], kind: &str) -> String {
    updates
        .iter()
        .filter(|update| update["sessionUpdate"] == kind)
        .map(|update| update["content"]["text"].as_str().unwrap())
        .collect()
}

async fn began(scratch: &Scratch) {
    while scratch.file("began").is_none() {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

#[test]
fn an_editor_prompts_approves_sees_the_diff_and_cancels() {
    let edit = Response::call("edit", json!({"path": "a", "edits": [{"oldText": "old", "newText": "new"}]}));
    let scratch = Scratch::new([edit, Response::say("Changed it."), bash(WAITING)]);
    scratch.put("a", "old");
    let (reasons, updates) = as_editor(&scratch, &["--ask", "edit"], async |editor| {
        let session = editor.send_request(NewSessionRequest::new(scratch.path(""))).block_task().await?.session_id;
        let first = editor.send_request(prompt(&session, "Edit.")).block_task().await?;
        let second = editor.send_request(prompt(&session, "Wait."));
        began(&scratch).await;
        editor.send_notification(CancelNotification::new(session))?;
        Ok([first.stop_reason, second.block_task().await?.stop_reason])
    });
    assert_eq!((reasons, scratch.file("a").unwrap()), ([StopReason::EndTurn, StopReason::Cancelled], "new".into()));
    let call = updates.iter().find(|update| update["sessionUpdate"] == "tool_call").unwrap();
    assert!(
        call["kind"] == "edit"
            && call["content"][0]["newText"] == "new"
            && said(&updates, "agent_message_chunk") == "Changed it."
    );
    assert!(updates.iter().any(|update| update["toolCallId"] == call["toolCallId"] && update["status"] == "completed"));
    assert!(updates.iter().any(|update| update["availableCommands"][0]["name"] == "continue"));
}

#[test]
fn an_interrupted_session_is_listed_replayed_and_finished() {
    let scratch = Scratch::new([bash(WAITING), Response::say("done")]);
    let mut child = scratch.begin(&[]);
    child.kill().and_then(|()| child.wait()).unwrap();
    scratch.put("finish", "");
    let (reason, updates) = as_editor(&scratch, &[], async |editor| {
        let session = editor.send_request(ListSessionsRequest::new()).block_task().await?.sessions.remove(0).session_id;
        editor.send_request(LoadSessionRequest::new(session.clone(), scratch.path(""))).block_task().await?;
        Ok(editor.send_request(prompt(&session, "/continue")).block_task().await?.stop_reason)
    });
    assert_eq!(
        (reason, said(&updates, "user_message_chunk"), scratch.file("ledger").unwrap()),
        (StopReason::EndTurn, "Go.".into(), "x\n".into())
    );
    assert!(
        said(&updates, "agent_message_chunk").ends_with("go on with it.done")
            && scratch.last_request().results()[0].contains("real")
    );
}

#[test]
fn an_editor_that_allows_everything_settles_no_doubt() {
    let scratch = Scratch::new([bash("echo x >> ledger; kill -9 $$"), Response::say("done")]);
    let (error, _) = as_editor(&scratch, &["--on-doubt", "hold"], async |editor| {
        let session = editor.send_request(NewSessionRequest::new(scratch.path(""))).block_task().await?.session_id;
        Ok(editor.send_request(prompt(&session, "Go.")).block_task().await.unwrap_err())
    });
    assert!(error.message.contains("is held") && scratch.file("ledger").unwrap() == "x\n", "{error:?}");
}

#[test]
fn a_cancel_that_comes_before_the_run_has_begun_still_stops_it() {
    let scratch = Scratch::new([Response::say("late").stall_after(0)]);
    let (reason, _) = as_editor(&scratch, &[], async |editor| {
        let session = editor.send_request(NewSessionRequest::new(scratch.path(""))).block_task().await?.session_id;
        let answer = editor.send_request(prompt(&session, "Go."));
        editor.send_notification(CancelNotification::new(session))?;
        Ok(answer.block_task().await?.stop_reason)
    });
    assert_eq!(reason, StopReason::Cancelled);
}
