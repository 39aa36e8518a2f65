//! What the sessions that use one host share.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use tokio::sync::Semaphore;

use crate::{Delta, Failure};

const QUEUE_NOTICE: Duration = Duration::from_millis(500);

type Deltas = BoxStream<'static, Result<Delta, Failure>>;

/// A pool of connections, which clones share. All endpoints that use it must have the same address and proxy.
#[derive(Clone, Default)]
pub struct Connections {
    pub(super) client: Arc<OnceLock<reqwest::Client>>,
    turns: Option<Arc<Semaphore>>,
}

impl Connections {
    /// A pool with at most this many requests under way. Others wait their turn, in order.
    pub fn at_most(requests: usize) -> Self {
        Self { turns: Some(Arc::new(Semaphore::new(requests))), ..Self::default() }
    }

    /// `reply` must send nothing until it is polled.
    pub(super) fn in_turn(&self, reply: Deltas) -> Deltas {
        let Some(turns) = self.turns.clone() else { return reply };
        let turn = turns.acquire_owned().map(Arc::new).shared();
        let pause = |()| tokio::time::sleep(QUEUE_NOTICE).map(|()| Ok(Delta::Queued));
        let waiting = stream::repeat(()).then(pause).take_until(turn.clone().map(drop));
        // The turn lasts as long as the stream.
        waiting
            .chain(reply)
            .inspect(move |_| {
                let _held = &turn;
            })
            .boxed()
    }
}
