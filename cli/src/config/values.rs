//! Keys and header values: `$NAME` and `${NAME}` interpolate, `!command` takes its output, and the rest is literal.

use std::collections::BTreeMap;
use std::process::{Command, Stdio};
use std::sync::Mutex;

use crate::{Error, Result};

/// `what` names the value in an error. `env` comes before the process's own variables.
pub(crate) fn resolve(value: &str, env: &BTreeMap<String, String>, what: &str) -> Result<String> {
    if let Some(command) = value.strip_prefix('!') {
        return run(command).map_err(|why| Error::Usage(format!("the command that gives {what} {why}")));
    }
    let (mut resolved, mut rest) = (String::new(), value);
    while let Some((before, after)) = rest.split_once('$') {
        resolved.push_str(before);
        let bare = after.split_at(after.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(after.len()));
        let (name, following) = after.strip_prefix('{').and_then(|braced| braced.split_once('}')).unwrap_or(bare);
        if name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_') {
            let found = env.get(name).cloned().or_else(|| std::env::var(name).ok()).filter(|found| !found.is_empty());
            resolved.push_str(
                &found.ok_or_else(|| Error::Usage(format!("{what} needs the variable {name}, which is not set")))?,
            );
            rest = following;
        } else {
            // `$$` and `$!` stand for the second character.
            let escaped = after.starts_with(['$', '!']);
            resolved.push_str(if escaped { &after[..1] } else { "$" });
            rest = &after[usize::from(escaped)..];
        }
    }
    Ok(resolved + rest)
}

/// Once per process, since it may ask for a password.
fn run(command: &str) -> Result<String, String> {
    static OUTPUTS: Mutex<BTreeMap<String, String>> = Mutex::new(BTreeMap::new());
    let mut outputs = OUTPUTS.lock().unwrap();
    if let Some(output) = outputs.get(command) {
        return Ok(output.clone());
    }
    let ran = Command::new("sh").args(["-c", command]).stdin(Stdio::null()).stderr(Stdio::inherit()).output();
    let ran = ran.map_err(|error| format!("cannot be started: {error}"))?;
    match String::from_utf8_lossy(&ran.stdout).trim() {
        _ if !ran.status.success() => Err(format!("failed ({})", ran.status)),
        "" => Err("printed nothing".into()),
        output => Ok(outputs.entry(command.into()).or_insert(output.into()).clone()),
    }
}

/// `text` written so that [`resolve`] takes it neither as a command nor for its variables.
pub(crate) fn literal(text: &str) -> String {
    format!("{}{}", if text.starts_with('!') { "$" } else { "" }, text.replace('$', "$$"))
}
