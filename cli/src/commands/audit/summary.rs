//! What a session came to.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::PathBuf;

use oncely_engine::audit::{Auditor, Call, Hindsight};
use oncely_engine::store::Cursor;
use oncely_engine::{CallState, End, Record, State, Status};
use oncely_tools::Effect;

use crate::config::Home;
use crate::reader::Reader;
use crate::{Result, places, text};

/// How many files or failures the summary names. The calls below it have the rest.
const NAMED: usize = 8;

#[derive(Default)]
pub(crate) struct Summary {
    pub state: State,
    pub head: Option<Cursor>,
    pub driven: bool,
    pub calls: usize,
    pub effects: usize,
    pub recovered: usize,
    pub crashes: usize,
    pub reboots: usize,
    pub files: BTreeSet<PathBuf>,
    pub failed_commands: usize,
    first_failures: Vec<String>,
}

impl Summary {
    pub(crate) fn of(reader: &Reader) -> Result<(Self, Hindsight)> {
        let mut summary = Self { driven: reader.source.is_live(), ..Self::default() };
        let (mut hindsight, mut auditor) = (Hindsight::default(), Auditor::default());
        for entry in reader.entries()? {
            let (cursor, entry) = entry?;
            summary.state.apply(&entry);
            summary.head = Some(cursor);
            summary.crashes += usize::from(matches!(entry.record, Record::Opened { crashed: true, .. }));
            summary.reboots += usize::from(matches!(entry.record, Record::Rebooted { .. }));
            hindsight.observe(cursor.seq, &entry);
            auditor.observe(cursor.seq, &entry).for_each(|call| summary.count(call));
        }
        auditor.finish().for_each(|call| summary.count(call));
        Ok((summary, hindsight))
    }

    /// Adds what they did. Their cost is already the session's own.
    pub(crate) fn add_sub_agents(&mut self, sub_agents: &[Reader]) -> Result<&Self> {
        for child in sub_agents {
            let (child, _) = Self::of(child)?;
            self.calls += child.calls;
            self.effects += child.effects;
            self.recovered += child.recovered;
            self.failed_commands += child.failed_commands;
            self.first_failures.extend(child.first_failures);
            self.files.extend(child.files);
            self.state.doubts.extend(child.state.doubts);
        }
        self.first_failures.truncate(NAMED);
        Ok(self)
    }

    fn count(&mut self, call: Call) {
        self.calls += 1;
        self.effects += usize::from(call.effect.is_some_and(|effect| effect != Effect::ReadOnly));
        self.recovered += usize::from(call.recovery().is_some());
        if call.state == CallState::Failed && call.effect == Some(Effect::Supervised) {
            self.failed_commands += 1;
            if self.first_failures.len() < NAMED {
                self.first_failures.push(format!(
                    "{} {}",
                    text::short(call.key),
                    oncely_engine::label(&call.tool, &call.args)
                ));
            }
        }
        if call.state == CallState::Done || call.effect == Some(Effect::Supervised) {
            self.files.extend(call.changes.into_iter().map(|change| change.path));
        }
    }

    pub(crate) fn title(&self) -> String {
        let header = &self.state.header;
        let name = header.name.as_ref().map_or(String::new(), |name| format!("{} ", text::brief(name, 80)));
        format!("Session {name}({}) in {}", text::short(header.id), header.cwd.display())
    }

    /// Each row's heading and its lines.
    pub(crate) fn rows(&self, handle: &str) -> Vec<(&'static str, Vec<String>)> {
        let (state, status) = (&self.state, self.state.status());
        let word = text::status_word(&status, self.driven);
        let outcome = match &status {
            Status::Ended(End::Failed(why) | End::Limit(why)) => format!("{word}: {why}"),
            Status::Waiting(until) => format!("{word}; the next request is due at {}", text::local_time(*until)),
            Status::Running if !self.driven => format!("{word}; `oncely resume {handle}` goes on"),
            Status::New | Status::Running | Status::Held(_) | Status::Ended(_) => word.into(),
        };
        let holds = if let Status::Held(holds) = status { holds } else { Vec::new() };
        let label = |hold: &oncely_engine::Hold| {
            hold.call().and_then(|(id, _)| state.call(id)).map(|call| call.label()).unwrap_or_default()
        };
        let waiting =
            holds.iter().map(|hold| text::hold_advice(hold, &label(hold), handle)).collect::<Vec<_>>().join("\n");
        let and_more =
            |all: usize| all.checked_sub(NAMED).filter(|more| *more > 0).map(|more| format!("and {more} more"));
        let files = self
            .files
            .iter()
            .take(NAMED)
            .map(|path| path.strip_prefix(&state.header.cwd).unwrap_or(path).display().to_string());
        let (tokens, estimated) = (state.usage.tokens, if state.usage.estimated { ", partly estimated" } else { "" });
        let crashes = format!("{} ({} recovered)", self.crashes, text::count(self.recovered, "call"));
        let reboots = (self.reboots > 0)
            .then(|| "the machine restarted; commands marked below may have lost their writes".into());
        let rows = [
            ("Outcome", vec![outcome]),
            ("Waiting", waiting.lines().map(String::from).collect()),
            (
                "In doubt",
                state.doubts.iter().map(|doubt| format!("{} {}", text::short(doubt.key), doubt.label)).collect(),
            ),
            ("Time", vec![format!("{} to {}", text::local_time(state.created), text::local_time(state.updated))]),
            (
                "Cost",
                vec![format!(
                    "${:.4} for {} tokens ({} from cache{estimated})",
                    state.usage.cost.total(),
                    tokens.total(),
                    tokens.cache_read
                )],
            ),
            ("Calls", vec![format!("{} ({} with side effects)", self.calls, self.effects)]),
            ("Crashes", (self.crashes > 0).then_some(crashes).into_iter().chain(reboots).collect()),
            ("Files changed", files.chain(and_more(self.files.len())).collect()),
            ("Commands failed", self.first_failures.iter().cloned().chain(and_more(self.failed_commands)).collect()),
            ("Head", self.head.iter().map(|head| head.hash.to_string()).collect()),
        ];
        rows.into_iter().filter(|(_, lines): &(_, Vec<String>)| !lines.is_empty()).collect()
    }

    pub(super) fn render(&self, home: &Home) -> String {
        let mut text = self.title() + "\n";
        for (heading, lines) in self.rows(&places::handle(home, &self.state.header)) {
            for (number, line) in lines.iter().enumerate() {
                writeln!(text, "  {:16} {}", if number == 0 { heading } else { "" }, line.replace('\n', " ")).ok();
            }
        }
        text + "\n"
    }
}
