//! `oncely audit`. It reads the journal twice, for the summary and for the calls, and holds neither in memory.

mod render;
pub(crate) mod summary;
mod walk;

use std::io::Write;
use std::path::{Path, PathBuf};

use clap::Args;
use oncely_engine::audit::Call;
use oncely_engine::{CallState, Millis, glob};

pub(crate) use self::render::{diff, to_json};
use self::summary::Summary;
use self::walk::each_call;
pub(crate) use self::walk::each_call_of_family;
use crate::config::{Home, locate};
use crate::reader::Reader;
use crate::{Error, Result, args, places, text};

#[derive(Args, Clone, Default)]
pub(crate) struct Audit {
    /// A name, the start of an id, or a path [default: this folder's newest]
    session: Option<String>,
    /// Show the call whose key starts with this, in full
    key: Option<String>,
    /// Search every session of every folder
    #[arg(long, conflicts_with = "session")]
    all: bool,
    /// Only calls of these tools
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    tool: Vec<String>,
    /// Only calls in these states: running, done, failed, cancelled, denied, in_doubt, awaiting_approval
    #[arg(long, value_name = "STATES", value_delimiter = ',', value_parser = state)]
    state: Vec<CallState>,
    /// Only calls that touched this file, or anything in this folder
    #[arg(long)]
    path: Option<PathBuf>,
    /// Only calls from this time on: 2027-01-02, "2027-01-02 08:00", or an age such as 3h
    #[arg(long, value_name = "TIME", value_parser = moment)]
    since: Option<Millis>,
    /// Only calls before this time
    #[arg(long, value_name = "TIME", value_parser = moment)]
    until: Option<Millis>,
    /// Show each change to a file as a diff
    #[arg(long)]
    diff: bool,
    /// One JSON object per call
    #[arg(long)]
    json: bool,
    /// One CSV row per call
    #[arg(long, conflicts_with = "json")]
    csv: bool,
}

fn state(name: &str) -> Result<CallState, serde_json::Error> {
    args::named(&name.trim().to_lowercase().replace(['-', ' '], "_"))
}

pub(crate) fn moment(text: &str) -> Result<Millis, &'static str> {
    let local = || jiff::tz::TimeZone::system().to_timestamp(text.parse().ok()?).ok();
    let absolute =
        text.parse::<jiff::Timestamp>().ok().or_else(local).map(|time| time.as_millisecond().max(0) as Millis);
    // A bare number could be a year, seconds or days.
    let age = || args::span(text.trim_end_matches("ago")).ok().filter(|_| text.contains(char::is_alphabetic));
    absolute
        .or_else(|| Some(text::now().saturating_sub(age()?)))
        .ok_or("write a time such as 2027-01-02 or \"2027-01-02 08:00\", or an age such as 3h")
}

impl Audit {
    pub(crate) fn of_call(key: Option<&str>) -> Self {
        Self { key: key.map(String::from), ..Self::default() }
    }

    pub(crate) fn as_json() -> Self {
        Self { json: true, ..Self::default() }
    }

    pub(super) fn run(mut self, home: &Home) -> Result<()> {
        self.path = self.path.map(|path| resolved(&locate(&home.cwd, &path)));
        let mut out = text::buffered_stdout();
        if self.csv {
            out.write_all(&render::csv_header()).map_err(Error::output)?;
        }
        let (listed, mut problems) =
            if self.all { places::list(&places::stores(home, true)?) } else { Default::default() };
        for session in listed.iter().rev() {
            match Reader::open(&session.place()).and_then(|reader| self.print(home, &reader, &[], &mut out)) {
                Err(error @ (Error::ReaderLeft | Error::Io { .. })) => return Err(error),
                result => problems.extend(result.err()),
            }
        }
        if !self.all {
            self.print_family(home, Reader::open(&places::find(home, self.session.as_deref())?)?, &mut out)?;
        }
        out.flush().map_err(Error::output)?;
        super::sessions::all_read(problems)
    }

    /// The session, and then its sub-agents.
    pub(crate) fn print_family(&self, home: &Home, reader: Reader, out: &mut impl Write) -> Result<()> {
        let sub_agents = reader.sub_agents()?;
        let mut found = self.print(home, &reader, &sub_agents, out)?;
        for child in &sub_agents {
            found |= Self { all: true, ..self.clone() }.print(home, child, &[], out)?;
        }
        let missing = self.key.as_ref().filter(|_| !found);
        missing.map_or(Ok(()), |key| Err(Error::Usage(format!("no call has a key that starts with `{key}`"))))
    }

    /// Says whether it had a call to show. `sub_agents` count in the summary.
    fn print(&self, home: &Home, reader: &Reader, sub_agents: &[Reader], out: &mut impl Write) -> Result<bool> {
        let (mut summary, hindsight) = Summary::of(reader)?;
        let heading = match &self.key {
            None if self.json || self.csv => String::new(),
            None if self.all => format!("\n{}\n", summary.title()),
            None => summary.add_sub_agents(sub_agents)?.render(home),
            Some(_) => String::new(),
        };
        let (header, mut heading, mut found) = (&summary.state.header, text::safe(&heading).into_owned(), false);
        let mut emit = |bytes: &[u8]| out.write_all(bytes).map_err(Error::output);
        // Across sessions, one is named only if it has a call to show.
        if !self.all {
            emit(std::mem::take(&mut heading).as_bytes())?;
        }
        let key = self.key.as_deref().map(str::to_ascii_lowercase);
        each_call(reader, hindsight, |call| {
            if !self.wants(&call, &header.cwd) || key.as_ref().is_some_and(|key| !call.key.to_string().starts_with(key))
            {
                return Ok(());
            }
            let diff = if self.diff || key.is_some() { diff(reader, &call, &header.cwd)? } else { None };
            let shown = match (self.json, self.csv) {
                (true, _) => format!("{}\n", to_json(&call, header.id, diff, key.is_some())).into_bytes(),
                (_, true) => render::csv_row(&call, header.id),
                _ if key.is_some() => text::safe(&render::in_full(&call, diff)).into_owned().into_bytes(),
                _ => text::safe(&render::line(&call, diff)).into_owned().into_bytes(),
            };
            found = true;
            emit(std::mem::take(&mut heading).as_bytes()).and_then(|()| emit(&shown))
        })?;
        Ok(found)
    }

    fn wants(&self, call: &Call, cwd: &Path) -> bool {
        let touches = |wanted: &PathBuf| {
            let named = || {
                Some(resolved(&locate(cwd, Path::new(crate::pi::messages::arguments(&call.args)["path"].as_str()?))))
            };
            call.changes.iter().any(|change| change.path.starts_with(wanted))
                || (call.changes.is_empty() && named().is_some_and(|path| path.starts_with(wanted)))
        };
        (self.tool.is_empty() || self.tool.iter().any(|tool| glob(tool, &call.tool)))
            && (self.state.is_empty() || self.state.contains(&call.state))
            && self.since.is_none_or(|since| call.at >= since)
            && self.until.is_none_or(|until| call.at < until)
            && self.path.as_ref().is_none_or(touches)
    }
}

/// With links resolved as far as the path still exists.
fn resolved(path: &Path) -> PathBuf {
    let through = |known: &Path| Some(known.canonicalize().ok()?.join(path.strip_prefix(known).ok()?));
    path.ancestors().find_map(through).unwrap_or_else(|| path.into())
}
