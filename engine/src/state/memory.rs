//! What must outlive a summary, kept by the journal so that it does not depend on a model's recall.

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::sync::Arc;

use oncely_tools::{Effect, Key};
use serde::{Deserialize, Serialize};

use super::OpenCall;
use crate::{CallState, Intent, Millis, Seq};

const MAX_EFFECTS: usize = 64;
const MAX_FILES: usize = 256;
const MAX_DEMANDS: usize = 64;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Memory {
    /// The newest calls that had an effect, oldest first.
    pub effects: VecDeque<PastEffect>,
    pub effect_count: u64,
    /// The most recently changed files, with the reply that last changed each.
    pub files: BTreeMap<String, Seq>,
    /// The user's newest messages, oldest first. The current run's first is never dropped.
    pub demands: VecDeque<(Seq, String)>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct PastEffect {
    pub tool: String,
    pub args: Arc<str>,
    pub intent: Intent,
    pub state: CallState,
    pub at: Millis,
}

impl Memory {
    pub(super) fn note_effect(&mut self, call: &OpenCall, state: CallState, at: Millis) {
        let Some(intent) = call.intent.clone().filter(|intent| intent.effect != Effect::ReadOnly) else { return };
        if state == CallState::Done {
            intent.changes.iter().for_each(|change| self.note_file(&change.path, call.id.reply));
        }
        self.effect_count += 1;
        self.effects.push_back(PastEffect { tool: call.tool.clone(), args: call.args.clone(), intent, state, at });
        if self.effects.len() > MAX_EFFECTS {
            self.effects.pop_front();
        }
    }

    pub(super) fn note_file(&mut self, path: &Path, seq: Seq) {
        self.files.insert(path.display().to_string(), seq);
        if self.files.len() > 2 * MAX_FILES {
            let mut ages: Vec<Seq> = self.files.values().copied().collect();
            let cutoff = *ages.select_nth_unstable(MAX_FILES).1;
            self.files.retain(|_, seq| *seq > cutoff);
        }
    }

    pub(super) fn correct(&mut self, key: Key, state: CallState) {
        let in_doubt = |effect: &&mut PastEffect| effect.intent.key == key && effect.state == CallState::InDoubt;
        self.effects.iter_mut().filter(in_doubt).for_each(|effect| effect.state = state);
    }

    pub(super) fn note_demand(&mut self, seq: Seq, text: String, run: Seq) {
        self.demands.push_back((seq, text));
        if self.demands.len() > MAX_DEMANDS {
            self.demands.remove(usize::from(self.demands[0].0 >= run));
        }
    }
}
