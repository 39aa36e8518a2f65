//! The RPC commands.

use base64::prelude::{BASE64_STANDARD, Engine};
use oncely_engine::store::{Cursor, Digest};
use oncely_engine::{Admission, Answer, Decision, Delivery, Listing, Submission, Uuid, Verdict};
use oncely_tools::{Content, images};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Controller;
use crate::reader::{Page, unbase64};
use crate::{Error, Result};

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", rename_all_fields = "camelCase")]
enum Command {
    Ping,
    Steer(Message),
    FollowUp(Message),
    Abort,
    Resolve {
        verdict: Verdict,
        #[serde(flatten)]
        reply: Reply,
    },
    Approve(Reply),
    Deny(Reply),
    GetListings,
    GetRecords {
        session_id: Uuid,
        after: Cursor,
    },
    GetBlob {
        session_id: Uuid,
        digest: Digest,
    },
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Message {
    message: String,
    images: Option<Vec<Image>>,
    request_id: Option<String>,
}

#[derive(Deserialize)]
struct Image {
    data: String,
}

#[derive(Deserialize)]
struct Reply {
    key: Option<String>,
    by: Option<String>,
    note: Option<String>,
}

impl Controller {
    /// Carries out one command and gives its response's data.
    pub(crate) async fn command(&self, command: &Value) -> Result<Value> {
        let command =
            Command::deserialize(command).map_err(|error| Error::Usage(format!("invalid command: {error}")))?;
        let (session, store) = (self.session(), self.session().store().clone());
        match command {
            Command::Ping => Ok(Value::Null),
            Command::Steer(message) => self.send(message, Delivery::Steer).await,
            Command::FollowUp(message) => self.send(message, Delivery::FollowUp).await,
            Command::Abort => {
                session.cancel().await?;
                // The owner may close the session as soon as it is at rest.
                session.rest().await.ok();
                Ok(Value::Null)
            }
            Command::Resolve { verdict, reply } => self.answer(Decision::Resolve(verdict), reply).await,
            Command::Approve(reply) => self.answer(Decision::Approve, reply).await,
            Command::Deny(reply) => self.answer(Decision::Deny, reply).await,
            Command::GetListings => Ok(json!(Listing::all(&store)?)),
            Command::GetRecords { session_id, after } => Ok(json!(Page::read(&store, session_id, after)?)),
            Command::GetBlob { session_id, digest } => {
                Ok(BASE64_STANDARD.encode(store.blob(session_id.as_u128(), digest)?).into())
            }
        }
    }

    async fn send(&self, Message { message, images, request_id }: Message, delivery: Delivery) -> Result<Value> {
        let mut content = vec![Content::Text(message)];
        for image in images.unwrap_or_default() {
            content.push(
                images::fit(&unbase64(&image.data)?[..])
                    .map_err(|error| Error::Usage(format!("cannot use an image: {error}")))?,
            );
        }
        let admission = self.session().submit(Submission { messages: vec![content], delivery, request_id }).await?;
        self.listen();
        let disposition = match admission {
            Admission::Started => "started",
            Admission::Queued => "queued",
            Admission::Repeated => "handled",
        };
        Ok(json!({"disposition": disposition}))
    }

    async fn answer(&self, decision: Decision, Reply { key, by, note }: Reply) -> Result<Value> {
        let by = by.unwrap_or_else(crate::commands::control::whoami);
        self.session().answer(Answer { key, decision, by, note }).await?;
        Ok(Value::Null)
    }
}
