//! Replacing the older part of a conversation by a summary. The journal keeps everything.

use std::fmt::Write;

use super::Machine;
use crate::state::both_ends;
use crate::{
    BlockKind, CallState, Context, Failure, FailureKind, Node, Record, Refusal, Reply, Said, Seq, Stop, Summary, Turn,
    label, wording,
};

/// The most of one message or result that the summariser sees.
const MAX_ITEM_BYTES: usize = 8000;
const MIN_ITEM_BYTES: usize = 200;

/// Where a conversation is cut: always between whole turns.
#[derive(Debug, Clone, Copy)]
pub(super) struct Cut {
    /// The turns to summarise are `from..turns`.
    from: usize,
    turns: usize,
    kept_from: Seq,
}

impl Machine {
    pub(super) fn ask_for_compaction(&mut self, focus: Option<String>) -> Result<(), Refusal> {
        self.require_model()?;
        if !self.is_between_runs() {
            return Err(Refusal::Busy);
        }
        self.cut(true).ok_or(Refusal::NothingToCompact)?;
        self.open();
        (self.live.compaction, self.compaction_error) = (Some(focus), None);
        Ok(())
    }

    pub(super) fn compact_on_request(&mut self) -> bool {
        let cut = self.live.compaction.as_ref().and_then(|_| self.cut(true));
        cut.inspect(|cut| self.request_summary(*cut)).is_some()
    }

    /// Whether a summary was requested, or why the run cannot go on.
    pub(super) fn compact_if_needed(&mut self) -> Result<bool, String> {
        let (rules, window) = (&self.state.rules.compaction, self.model().context_window);
        let Some(run) = self.state.active_run().filter(|run| rules.enabled && !run.just_compacted) else {
            return Ok(false);
        };
        if !run.overflowed && self.state.context.tokens() <= window - rules.reserve_tokens.min(window / 4) {
            return Ok(false);
        }
        match self.cut(run.overflowed) {
            Some(cut) => self.request_summary(cut),
            None if run.overflowed => {
                return Err("the conversation does not fit the model's window and a summary would not shorten it; \
                    choose a larger model, or send less at once"
                    .into());
            }
            // The estimate may be too high, so the provider gets to judge.
            None => return Ok(false),
        }
        Ok(true)
    }

    /// `None` if cutting would free too little. `forced` is for when the window that we know is no guide.
    fn cut(&self, forced: bool) -> Option<Cut> {
        let context = &self.state.context;
        let whole = if forced { context.tokens() } else { self.model().context_window };
        let keep = self.state.rules.compaction.keep_recent_tokens.min(whole / 4);
        let mut kept = 0;
        // The model has yet to read the newest turn, so that one stays.
        let fits = |(age, turn): &(usize, &Turn)| {
            kept += context.corrected(turn.said.tokens());
            *age == 0 || kept <= keep
        };
        let turns = context.turns.len() - context.turns.iter().rev().enumerate().take_while(fits).count();
        let gone = context.turns[..turns].iter().filter(|turn| !matches!(turn.said, Said::Summary(_)));
        let freed = context.corrected(gone.map(|turn| turn.said.tokens()).sum());
        (freed > 0 && (forced || freed >= context.tokens() / 10)).then(|| Cut {
            from: 0,
            turns,
            kept_from: context.turns[turns].seq,
        })
    }

    pub(super) fn request_branch_summary(&mut self, from: usize) {
        self.request_summary(Cut { from, turns: self.state.context.turns.len(), kept_from: 0 });
    }

    fn request_summary(&mut self, cut: Cut) {
        let (context, model) = (&self.state.context, self.model());
        let max_tokens = model.max_tokens.min(model.context_window / 4);
        // Each summary that was refused or came out unusable is tried again with half the input.
        let rejections =
            self.state.active_run().and_then(|run| run.outage.as_ref()).map_or(0, |outage| outage.rejections);
        let room = (model.context_window * 5 / 8).min(context.tokens()) >> rejections;
        let transcript = transcript(&context.turns[cut.from..cut.turns], context.bytes_in(room));
        let question = wording::summary_request(&transcript, self.live.compaction.as_ref().and_then(Option::as_deref));
        self.request(max_tokens, Some((cut, Context::question(wording::SUMMARISER, question))));
    }

    pub(super) fn summarised(&mut self, cut: Cut, model: usize, reply: Reply, failure: Option<Failure>) {
        let (text, asked_for) = (reply.text(), self.live.compaction.take().is_some());
        let unusable = |why| Some(Failure::new(FailureKind::Malformed, format!("the model's summary {why}")));
        let failure = failure.or_else(|| match reply.stop {
            Stop::End if text.trim().is_empty() => unusable("was empty"),
            Stop::Length | Stop::Refused(_) | Stop::Pause => unusable("was cut off"),
            Stop::End | Stop::Aborted => None,
        });
        let destination = self.live.destination.take();
        match failure {
            None if reply.stop == Stop::Aborted => self.compaction_error = Some("the compaction was cancelled".into()),
            None if let Some(to) = destination => {
                self.record(Record::Spent(reply.usage));
                self.land(*to, Some(wording::left_branch(&text)));
            }
            None => {
                let (facts, tokens_before) = (self.facts(cut), self.state.context.tokens());
                let summary = Summary { text, facts, kept_from: cut.kept_from, tokens_before, usage: reply.usage };
                self.add_node(Node::Summary(summary));
            }
            Some(failure) if asked_for => {
                self.compaction_error = Some(failure.message.clone());
                self.record(Record::RequestFailed { failure, fragment: None, retry: None });
            }
            Some(failure) => self.request_failed(model, failure, reply, true),
        }
    }

    /// What the journal knows for certain about the part that goes.
    fn facts(&self, cut: Cut) -> String {
        let (state, memory) = (&self.state, &self.state.memory);
        let share = |part: u64| {
            state.context.bytes_in(self.model().context_window.min(state.context.tokens().max(2000)) / part)
        };
        let mut facts = String::from("From the journal, which is exact.\n");

        let run = state.run.as_ref().map_or(0, |run| run.seq);
        let demands: Vec<_> = memory.demands.iter().filter(|(seq, _)| *seq < cut.kept_from).collect();
        let (earlier, current) = demands.split_at(demands.partition_point(|(seq, _)| *seq < run));
        let quote = |text: &str, bytes| format!("<user>\n{}\n</user>\n", both_ends(text, bytes));
        let earlier = newest_that_fit(earlier.iter().map(|(_, text)| quote(text, share(32))), share(16));
        let steering = newest_that_fit(current.iter().skip(1).map(|(_, text)| quote(text, share(16))), share(8));
        let request = current.first().map(|(_, text)| quote(text, share(4)) + &steering);
        for (heading, quotes) in
            [("The user's earlier messages", earlier), ("The current request", request.unwrap_or_default())]
        {
            if !quotes.is_empty() {
                write!(facts, "\n{heading}, word for word, oldest first:\n{quotes}").ok();
            }
        }

        let mut files: Vec<_> = memory.files.iter().collect();
        files.sort_by_key(|(_, seq)| **seq);
        let files = newest_that_fit(files.iter().map(|(path, _)| format!("- {path}\n")), share(32));
        let effects = memory.effects.iter().filter(|past| past.state != CallState::InDoubt);
        let effects = effects.map(|past| format!("- {}: {}\n", past.state.name(), label(&past.tool, &past.args)));
        let doubts = state.doubts.iter().map(|doubt| format!("- {}\n", doubt.label)).collect();
        let calls = format!("The newest of the {} calls with side effects", memory.effect_count);
        for (heading, list) in [
            ("Files written or edited", files),
            (&calls, newest_that_fit(effects, share(16))),
            ("Calls whose outcome is unknown; check before you repeat one", doubts),
        ] {
            if !list.is_empty() {
                write!(facts, "\n{heading}:\n{list}").ok();
            }
        }
        facts
    }
}

fn newest_that_fit(items: impl DoubleEndedIterator<Item = String>, bytes: usize) -> String {
    let mut used = 0;
    let fits = |item: &String| {
        used += item.len();
        used <= bytes
    };
    let kept: Vec<_> = items.rev().take_while(fits).collect();
    kept.into_iter().rev().collect()
}

/// The turns as text within about `bytes`. Big items lose their middles first, and the whole does last.
pub(super) fn transcript(turns: &[Turn], bytes: usize) -> String {
    let limits =
        std::iter::successors(Some(MAX_ITEM_BYTES), |limit| Some(limit / 2).filter(|half| *half >= MIN_ITEM_BYTES));
    let mut text = String::new();
    for limit in limits {
        text.clear();
        let mut add = |who: &str, said: &str, limit| writeln!(text, "[{who}]\n{}", both_ends(said, limit)).ok();
        for turn in turns {
            match &turn.said {
                Said::Summary(summary) => add("earlier summary", &summary.text, bytes / 2),
                Said::User(content) => add("user", &oncely_tools::Content::text_of(content), 4 * limit),
                Said::Notice(notice) => add("notice", notice, limit),
                Said::Reply(reply, results) => {
                    let mut results = results.iter();
                    reply.blocks.iter().fold(None, |_, block| match &block.kind {
                        BlockKind::Text => add("agent", &block.text, limit),
                        BlockKind::Call { name, .. } => {
                            add(&format!("call {name}"), &block.text, limit);
                            let result = results.next()?;
                            add(if result.is_error { "error" } else { "result" }, &result.as_text(), limit)
                        }
                        BlockKind::Thinking | BlockKind::RedactedThinking => None,
                    })
                }
            };
        }
        if text.len() <= bytes {
            break;
        }
    }
    both_ends(&text, bytes).into_owned()
}
