//! What the user does to a session directly.

use std::collections::HashSet;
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

    pub(super) fn dequeue(&mut self) {
        if !self.state.queue.is_empty() {
            self.record(Record::Dequeued);
        }
    }

    pub(super) fn jump(&mut self, to: Box<Context>, summarise: bool) -> Result<(), Refusal> {
        if !self.is_between_runs() || !self.state.queue.is_empty() {
            return Err(Refusal::Busy);
        }
        let turns = &self.state.context.turns;
        let shared: HashSet<_> = to.turns.iter().map(|turn| turn.seq).collect();
        let left = turns.iter().rposition(|turn| shared.contains(&turn.seq)).map_or(0, |last| last + 1);
        self.compaction_error = None;
        if !summarise || left == turns.len() {
            self.land(*to, None);
            return Ok(());
        }
        self.require_model()?;
        self.open();
        (self.live.compaction, self.live.destination) = (Some(None), Some(to));
        self.request_branch_summary(left);
        Ok(())
    }

    pub(super) fn land(&mut self, to: Context, note: Option<String>) {
        if self.state.run.as_ref().is_some_and(|run| run.is_resumable()) {
            self.record(Record::RunEnded(crate::End::Superseded));
        }
        self.record(Record::Jumped(to.leaf));
        (self.state.context, self.live.adopted) = (to, None);
        self.tell(note);
    }
}
