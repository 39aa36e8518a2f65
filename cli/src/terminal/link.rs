//! The terminal's line to its session, which is in this process or on a server.

use serde_json::Value;
use tokio::sync::mpsc;

use super::remote::Remote;
use crate::Result;
use crate::controller::{Controller, Follower};

#[derive(Clone)]
pub(crate) enum Link {
    Local(Controller),
    Remote(Remote),
}

pub(super) enum Events {
    Local(Box<Follower>),
    Remote(mpsc::Receiver<Vec<Value>>),
}

impl Link {
    pub(super) async fn ask(&self, command: &Value) -> Result<Value> {
        match self {
            Self::Local(controller) => controller.command(command).await,
            Self::Remote(server) => server.command(command).await,
        }
    }

    pub(super) async fn follow(&self) -> Result<Events> {
        Ok(match self {
            Self::Local(controller) => Events::Local(Box::new(controller.follow().await?)),
            Self::Remote(server) => Events::Remote(server.follow()),
        })
    }
}

impl Events {
    /// Cancel-safe.
    pub(super) async fn next(&mut self) -> Option<Vec<Value>> {
        match self {
            Self::Local(follower) => follower.next().await,
            Self::Remote(events) => events.recv().await,
        }
    }
}
