//! Taking up the host's model, tools, prompt and rules.

use std::sync::Arc;

use super::{Machine, Mode, Setup};
use crate::{Declaration, Instructions, ModelChoice, Node, Record, Refusal, Said, wording};

impl Machine {
    pub(super) fn configure(&mut self, setup: Arc<Setup>) -> Result<(), Refusal> {
        if setup.rules.limits.cost.is_some()
            && let Some(model) = setup.models.iter().find(|model| model.prices.is_empty())
        {
            return Err(Refusal::NoPrice(model.id.to_string()));
        }
        self.setup = setup;
        if self.live.mode != Mode::Parked {
            self.adopt_rules();
        }
        Ok(())
    }

    pub(super) fn adopt_rules(&mut self) {
        if !self.setup.models.is_empty() && self.state.rules != self.setup.rules {
            self.record(Record::Configured(self.setup.rules.clone()));
        }
    }

    pub(super) fn require_model(&self) -> Result<(), Refusal> {
        if self.setup.models.is_empty() { Err(Refusal::NoAgent) } else { Ok(()) }
    }

    /// Brings the conversation in line with the host's setup, by appending where that is possible: a changed prefix
    /// loses the provider's cache and the model's signed reasoning.
    pub(super) fn adopt_setup(&mut self) {
        let (setup, context) = (self.setup.clone(), &self.state.context);
        let choice = ModelChoice { model: setup.models[0].id.clone(), thinking: setup.thinking };
        let has_model = context.model.as_ref() == Some(&choice);
        let declare = |spec: &oncely_tools::Spec| Declaration {
            name: spec.name.clone(),
            description: spec.description.clone(),
            parameters: spec.parameters.clone(),
        };
        let mut wanted = Instructions { prompt: setup.prompt.clone(), tools: Vec::new() };
        let mut notice = None;
        let frozen = context.turns.iter().any(|turn| turn.seq > context.epoch && matches!(turn.said, Said::Reply(..)));
        if frozen {
            wanted = (*context.instructions).clone();
            let prompt = wording::new_instructions(&setup.prompt);
            let told = context.turns.iter().rev().find_map(|turn| match &turn.said {
                Said::Notice(told) if turn.seq > context.epoch && told.contains(&wording::new_instructions("")) => {
                    Some(told)
                }
                Said::Notice(_) | Said::User(_) | Said::Summary(_) | Said::Reply(..) => None,
            });
            let current = told.map_or(wanted.prompt == setup.prompt, |told| told.ends_with(&prompt));
            notice = (!current).then_some(prompt);
        }
        for spec in setup
            .tools
            .iter()
            .filter(|spec| !setup.deferred.contains(&spec.name) || self.state.offered.contains(&spec.name))
        {
            match wanted.tools.iter_mut().find(|tool| tool.name == spec.name) {
                Some(tool) if tool.parameters != spec.parameters => *tool = declare(spec),
                Some(_) => {}
                None => wanted.tools.push(declare(spec)),
            }
        }
        let changed = wanted != *context.instructions;
        if !has_model {
            self.add_node(Node::Model(choice));
        }
        if changed {
            self.add_node(Node::Instructions(Arc::new(Instructions { prompt: setup.prompt.clone(), ..wanted })));
        } else if notice.is_some() {
            self.tell(notice);
        }
        self.live.adopted = Some((self.setup.clone(), self.state.context.epoch));
    }
}
