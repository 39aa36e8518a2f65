//! The worst model for duplicates: it has no memory but its context, and asks again for any receipt it cannot see.

use std::collections::BTreeSet;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use oncely_engine::{BlockKind, Context, Delta, Failure, FailureKind, Model, ModelId, ModelInfo, Request, Said, Stop};

use super::operator::STEERING;
use super::world::{Job, Shared, World, dawdle};

pub(super) struct Forgetful {
    info: ModelInfo,
    world: Shared,
    session: usize,
}

impl Forgetful {
    pub(super) fn new(world: &Shared, session: usize) -> Self {
        let mut info = ModelInfo::new(ModelId::default());
        // Only a model that looks around after a summary can do without its history.
        if world.lock().unwrap().sessions[session].careful {
            info.context_window = 1600;
        }
        Self { info, world: world.clone(), session }
    }

    fn next_calls(&self, world: &World, context: &Context) -> Vec<(&'static str, Job)> {
        let (plan, job) = (&world.sessions[self.session], |step, part| Job { session: self.session, step, part });
        let jobs = || {
            plan.steps
                .iter()
                .enumerate()
                .flat_map(|(step, tools)| tools.iter().enumerate().map(move |(part, tool)| (*tool, job(step, part))))
        };
        let (mut seen, mut doubted, mut summary, mut should_look) = (BTreeSet::new(), BTreeSet::new(), None, false);
        for turn in &context.turns {
            let Said::Reply(reply, results) = &turn.said else {
                // A doubt that a person settles while the session is not held reaches the model as a notice.
                if let Said::Notice(notice) = &turn.said {
                    let confirms = |job: &Job| {
                        let call = serde_json::to_string(job).expect("a job encodes");
                        notice.lines().any(|line| line.contains(&call) && line.contains("took effect, though"))
                    };
                    seen.extend(jobs().map(|(_, job)| job).filter(confirms));
                }
                summary = summary.or(matches!(turn.said, Said::Summary(_)).then_some(turn.seq));
                continue;
            };
            for (call, result) in reply.calls().zip(results) {
                let (asked, text): (Job, _) =
                    (serde_json::from_str(call.args).expect("our own arguments"), result.as_text());
                seen.extend(jobs().map(|(_, job)| job).filter(|job| text.contains(&job.receipt())));
                seen.extend(text.contains("took effect, though").then_some(asked));
                doubted.extend(text.starts_with("Outcome unknown").then_some(asked));
                should_look |= result.is_error;
                if call.name == "look" && !result.is_error {
                    (should_look, summary) = (false, summary.filter(|summary| turn.seq < *summary));
                }
            }
        }
        if plan.careful && (should_look || summary.is_some()) {
            return vec![("look", job(0, 0))];
        }
        let step = jobs().find(|(_, job)| !seen.contains(job)).map(|(_, job)| job.step);
        let todo: Vec<_> = jobs().filter(|(_, job)| Some(job.step) == step && !seen.contains(job)).collect();
        todo.iter()
            .find(|(_, job)| !plan.careful && doubted.contains(job))
            .map_or_else(|| todo.clone(), |only| vec![*only])
    }
}

impl Model for Forgetful {
    fn info(&self) -> &ModelInfo {
        &self.info
    }

    fn stream(&self, Request { context, .. }: Request<'_>) -> BoxStream<'static, Result<Delta, Failure>> {
        let mut world = self.world.lock().unwrap();
        let steered = context.turns.iter().filter(|turn| matches!(&turn.said, Said::User(content) if content[..] == [oncely_tools::Content::Text(STEERING.into())]));
        if steered.count() > 1 {
            world.violate("a queued message was delivered twice");
        }
        let mut blocks = vec![(BlockKind::Thinking, "hm ".repeat(150)), (BlockKind::Text, "fine".into())];
        if context.instructions.tools.is_empty() {
            world.tally.summaries += 1;
        } else {
            let call = |(tool, job): (&str, Job)| {
                (BlockKind::Call { id: "same".into(), name: tool.into() }, serde_json::to_string(&job).unwrap())
            };
            blocks.extend(self.next_calls(&world, context).into_iter().map(call));
        }
        let deltas =
            (0..).zip(blocks).flat_map(|(slot, (kind, text))| [Delta::Open { slot, kind }, Delta::Text { slot, text }]);
        let end = if world.rng.u8(..16) == 0 {
            Err(Failure::new(FailureKind::Transient, "dropped"))
        } else {
            Ok(Delta::Stop(Stop::End))
        };
        let world = self.world.clone();
        stream::iter(deltas.map(Ok))
            .chain(stream::once(async move {
                dawdle(&world, 2).await;
                end
            }))
            .boxed()
    }
}
