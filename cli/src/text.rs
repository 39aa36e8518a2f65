//! Text for people.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::Write;

use oncely_engine::{End, Hold, Millis, Status};

use crate::{Error, Result};

/// `text` with nothing that a terminal would obey: control characters and direction overrides become visible.
pub(crate) fn safe(text: &str) -> Cow<'_, str> {
    let is_hidden = |c: char| {
        (c.is_control() && c != '\n' && c != '\t') || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    if !text.contains(is_hidden) {
        return text.into();
    }
    let mut shown = String::with_capacity(text.len());
    for c in text.replace("\r\n", "\n").chars() {
        match c {
            // Unicode has a picture for each C0 control.
            '\0'..='\x1f' if is_hidden(c) => shown.extend(char::from_u32(0x2400 + c as u32)),
            _ if is_hidden(c) => shown.extend(c.escape_unicode()),
            _ => shown.push(c),
        }
    }
    shown.into()
}

/// The start of `text` on one line.
pub(crate) fn brief(text: &str, most: usize) -> String {
    let mut chars = text.trim().chars().map(|c| if c.is_whitespace() { ' ' } else { c });
    let start: String = chars.by_ref().take(most).collect();
    format!("{}{}", safe(&start), if chars.next().is_some() { "…" } else { "" })
}

pub(crate) fn shell_word(word: &str) -> Cow<'_, str> {
    let plain = !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "/._-+=:@".contains(c));
    if plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")).into() }
}

/// Tells the person at stderr, if there still is one.
pub(crate) fn say(message: impl Display) {
    match &*LISTENER.lock().unwrap() {
        Some(listener) => listener(message.to_string()),
        None => drop(std::io::stderr().write_all(format!("oncely: {}\n", safe(&message.to_string())).as_bytes())),
    }
}

type Listener = Box<dyn Fn(String) + Send>;

/// Takes what [`say`] would print, while the interactive terminal has the screen.
pub(crate) static LISTENER: std::sync::Mutex<Option<Listener>> = std::sync::Mutex::new(None);

pub(crate) fn print(text: impl Display) -> Result<()> {
    let mut out = std::io::stdout().lock();
    out.write_all(text.to_string().as_bytes()).and_then(|()| out.flush()).map_err(Error::output)
}

/// Stdout for many lines. It must be flushed.
pub(crate) fn buffered_stdout() -> impl Write {
    std::io::BufWriter::with_capacity(64 * 1024, std::io::stdout().lock())
}

pub(crate) fn now() -> Millis {
    oncely_engine::Host::now(&oncely_engine::System)
}

fn timestamp(at: Millis) -> jiff::Timestamp {
    jiff::Timestamp::from_millisecond(at.try_into().unwrap_or(i64::MAX)).unwrap_or(jiff::Timestamp::MAX)
}

/// RFC 3339 in UTC, for programs.
pub(crate) fn iso(at: Millis) -> String {
    format!("{:.3}", timestamp(at))
}

/// In the user's time zone.
pub(crate) fn local_time(at: Millis) -> String {
    static ZONE: std::sync::LazyLock<jiff::tz::TimeZone> = std::sync::LazyLock::new(jiff::tz::TimeZone::system);
    ZONE.to_datetime(timestamp(at)).strftime("%Y-%m-%d %H:%M:%S").to_string()
}

pub(crate) fn duration(millis: Millis) -> String {
    match millis / 1000 {
        0 => format!("{millis}ms"),
        1..60 => format!("{:.1}s", millis as f64 / 1000.0),
        seconds @ 60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
    }
}

pub(crate) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The start of a key or an id, which is enough to name it.
pub(crate) fn short(key: impl Display) -> String {
    key.to_string().chars().take(8).collect()
}

/// One word for a session's status. `driven` is whether a process owns it.
pub(crate) fn status_word(status: &Status, driven: bool) -> &'static str {
    match status {
        Status::New => "new",
        Status::Running | Status::Waiting(_) if !driven => "interrupted",
        Status::Running => "running",
        Status::Waiting(_) => "waiting",
        Status::Held(_) => "held",
        Status::Ended(End::Done) => "done",
        Status::Ended(End::Failed(_)) => "failed",
        Status::Ended(End::Limit(_)) => "limit",
        Status::Ended(End::Cancelled) => "cancelled",
        Status::Ended(End::Superseded) => "superseded",
    }
}

/// What a hold is about and the command that answers it. `call` is the held call's label.
pub(crate) fn hold_advice(hold: &Hold, call: &str, session: &str) -> String {
    let resolve = |key| {
        format!(
            "Find out, then run: oncely resolve {session} {} --happened | --did-not-happen | --run-again",
            short(key)
        )
    };
    match hold {
        Hold::SubAgent { call, key, below: Some(below) } => {
            let (call, child, key) = (*call, short(oncely_engine::child_of(*key)), below.key);
            let label = format!("{}` of a sub-agent `{child}", oncely_engine::label(&below.tool, &below.args));
            let own = if below.needs_approval {
                Hold::Approval { call, key }
            } else {
                Hold::InDoubt { call, key, known: String::new() }
            };
            hold_advice(&own, &label, session)
        }
        Hold::InDoubt { key, known, .. } => {
            let known = if known.is_empty() { String::new() } else { format!(" {}", brief(known, 300)) };
            format!("`{call}` may or may not have taken effect.{known}\n{}", resolve(key))
        }
        Hold::Insisted { key, .. } => {
            format!(
                "`{call}` may already have taken effect, and the model wants to repeat it without checking.\n{}",
                resolve(key)
            )
        }
        Hold::Approval { key, .. } => {
            let key = short(key);
            format!(
                "`{call}` needs approval.\nSee it in full with `oncely audit {session} {key}`, then run: oncely approve {session} {key}, or oncely deny {session} {key}"
            )
        }
        Hold::Incomplete => format!(
            "it was salvaged, and calls that it does not show may have had effects.\nCheck, then run: oncely resolve {session} session --run-again"
        ),
        Hold::SubAgent { below: None, key, .. } => format!(
            "the sub-agent of `{call}` keeps crashing, or was salvaged and may have had effects that it does not show.\nCheck, then run: oncely resolve {session} {} --run-again, or oncely abort {session}",
            short(key)
        ),
        Hold::CrashLoop => format!(
            "the process has died five times at the same step.\nRemove the cause, then run: oncely resolve {session} session --run-again, or oncely abort {session}"
        ),
    }
}
