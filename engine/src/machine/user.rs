//! What the user does to a session directly.

use std::sync::Arc;

use super::Machine;
use crate::{Block, BlockKind, Context, ModelId, Node, Record, Refusal, Reply, Stop, Usage};

impl Machine {
    pub(super) fn is_users_batch(&self) -> bool {
        self.state.batch.as_ref().is_some_and(|batch| batch.by_user)
    }

    /// An unfinished run may stand, as long as none of its own work is open. With no calls, this finishes earlier ones.
    pub(super) fn act_for_user(&mut self, calls: Vec<(String, String)>, told: bool) -> Result<(), Refusal> {
        if calls.is_empty() {
            self.is_users_batch().then(|| self.open());
            return Ok(());
        }
        if self.state.batch.is_some() || self.state.hold.is_some() || !self.is_idle() {
            return Err(Refusal::Busy);
        }
        self.open();
        let call = |(name, args): (String, String)| Block {
            kind: BlockKind::Call { id: String::new(), name },
            text: args.into(),
            signature: String::new(),
        };
        let blocks = calls.into_iter().map(call).collect();
        let calls =
            Arc::new(Reply { model: ModelId::default(), blocks, stop: Stop::End, usage: Usage::default(), id: None });
        self.add_node(Node::Action { calls, told });
        Ok(())
    }

    pub(super) fn jump(&mut self, context: Context, note: Option<String>) -> Result<(), Refusal> {
        if !self.is_between_runs() || !self.state.queue.is_empty() {
            return Err(Refusal::Busy);
        }
        if self.state.run.as_ref().is_some_and(|run| run.is_resumable()) {
            self.record(Record::RunEnded(crate::End::Superseded));
        }
        self.record(Record::Jumped(context.leaf));
        (self.state.context, self.live.adopted) = (context, None);
        self.tell(note);
        Ok(())
    }
}
