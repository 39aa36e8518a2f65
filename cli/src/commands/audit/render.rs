//! One call as a line, a page, JSON or CSV.

use std::path::Path;

use oncely_engine::audit::Call;
use oncely_engine::{CallState, Source, Uuid, label};
use oncely_tools::{Effect, FileChange};
use serde_json::{Value, json};

use crate::pi::messages;
use crate::reader::Reader;
use crate::{Result, text};

const CSV_COLUMNS: [&str; 14] = [
    "session",
    "time",
    "key",
    "tool",
    "state",
    "effect",
    "attempts",
    "approved_by",
    "resolved_by",
    "exit_code",
    "duration_ms",
    "recovery",
    "files",
    "args",
];

fn effect_name(call: &Call) -> Option<&'static str> {
    Some(match call.effect? {
        Effect::ReadOnly => "read-only",
        Effect::Checkable => "checkable",
        Effect::Keyed { .. } => "keyed",
        Effect::Supervised => "supervised",
        Effect::Opaque => "opaque",
        Effect::Stepwise => "stepwise",
    })
}

fn details(call: &Call) -> Value {
    call.outcome.as_ref().and_then(|outcome| messages::details(&outcome.output)).unwrap_or_default()
}

/// A command's own time, which leaves out any time that its engine was dead.
fn duration(call: &Call, details: &Value) -> Option<u64> {
    details["wallTimeMs"].as_u64().or_else(|| Some(call.ended?.saturating_sub(call.attempts.last()?.0)))
}

fn refused_by(call: &Call) -> Option<&str> {
    match &call.outcome.as_ref()?.source {
        Source::Person(name) if call.state == CallState::Denied => Some(name),
        _ => None,
    }
}

fn remarks(call: &Call, details: &Value) -> Vec<String> {
    let remarks = [
        details["exitCode"].as_i64().map(|code| format!("exit {code}")),
        (call.attempts.len() > 1).then(|| format!("{} attempts", call.attempts.len())),
        call.approved_by.as_ref().map(|name| format!("approved by {name}")),
        refused_by(call).map(|name| format!("refused by {name}")),
        call.by_user.then(|| "by the user".into()),
        (call.effect == Some(Effect::Supervised) && !call.changes.is_empty())
            .then(|| format!("changed {}", text::count(call.changes.len(), "file"))),
        call.repeat.then(|| "repeats a call that was in doubt".into()),
        call.resolved
            .as_ref()
            .map(|(name, _)| format!("resolved by {name}"))
            .or(call.recovery().map(|how| format!("recovered: {how}"))),
        call.may_have_lost_writes.then(|| "may have lost its writes in a reboot".into()),
    ];
    remarks.into_iter().flatten().collect()
}

/// What the call did to files, as a unified diff.
pub(crate) fn diff(reader: &Reader, call: &Call, cwd: &Path) -> Result<Option<String>> {
    if let Some(patch) = details(call)["patch"].as_str() {
        return Ok(Some(patch.into()));
    }
    let restored =
        (call.tool == "undo").then(|| messages::arguments(&call.args)["blob"].as_str()?.parse().ok()).flatten();
    // A fork lacks what its original's sub-agents kept. Damage is named at the call that kept the content.
    let restored = restored.and_then(|digest| reader.family_blob(digest).ok());
    let written = (call.tool == "write").then(|| messages::arguments(&call.args)["content"].take());
    let of = |change: &FileChange| {
        let name = change.path.strip_prefix(cwd).unwrap_or(&change.path).to_string_lossy();
        let has_new = change.new_blob.is_some() || restored.is_some();
        let stored = |digest: Option<blake3::Hash>| digest.map_or(Ok(Vec::new()), |digest| reader.family_blob(digest));
        if change.before.is_some() != change.old_blob.is_some()
            || (written.is_none() && change.after.is_some() != has_new)
        {
            return Ok(format!("{name}: its content was not kept\n"));
        }
        let new = match (written.as_ref().and_then(Value::as_str), change.new_blob, &restored) {
            (Some(content), ..) => content.into(),
            (None, None, Some(content)) => content.clone(),
            (None, new_blob, _) => stored(new_blob)?,
        };
        let old = stored(change.old_blob)?;
        Ok(if old.contains(&0) || new.contains(&0) {
            format!("{name}: binary content changed\n")
        } else {
            oncely_tools::patch(&name, &old, &new)
        })
    };
    let applied = call.state == CallState::Done || call.effect == Some(Effect::Supervised);
    Ok(Some(call.changes.iter().filter(|_| applied).map(of).collect::<Result<String>>()?)
        .filter(|diff| !diff.is_empty()))
}

pub(super) fn line(call: &Call, diff: Option<String>) -> String {
    let details = details(call);
    let (time, key, took) =
        (text::local_time(call.at), text::short(call.key), duration(call, &details).map(text::duration));
    let (state, effect, took) = (call.state.name(), effect_name(call).unwrap_or("-"), took.unwrap_or("-".into()));
    let remarks = Some(remarks(call, &details).join(", "))
        .filter(|remarks| !remarks.is_empty())
        .map(|remarks| format!("  [{remarks}]"));
    let diff: String = diff.iter().flat_map(|diff| diff.lines()).map(|line| format!("    {line}\n")).collect();
    let label = text::brief(&label(&call.tool, &call.args), 200);
    format!(
        "{time}  {key}  {state:9}  {effect:10} {took:>7}  {label}{}\n{diff}",
        remarks.unwrap_or_default().replace('\n', " ")
    )
}

pub(super) fn in_full(call: &Call, diff: Option<String>) -> String {
    let (details, mut page) = (details(call), String::new());
    let mut field = |name: &str, value: &str| {
        value
            .lines()
            .enumerate()
            .for_each(|(number, line)| page += &format!("{:11} {line}\n", if number == 0 { name } else { "" }))
    };
    field("Key", &call.key.to_string());
    field("Tool", &format!("{} ({})", call.tool, effect_name(call).unwrap_or("never started")));
    field("State", &[vec![call.state.name().into()], remarks(call, &details)].concat().join(", "));
    field("Time", &text::local_time(call.at));
    field("Duration", &duration(call, &details).map(text::duration).unwrap_or_default());
    for (number, (at, nonce)) in call.attempts.iter().enumerate() {
        field(&format!("Attempt {}", number + 1), &format!("{} (nonce {nonce})", text::local_time(*at)));
    }
    field("Arguments", &format!("{:#}", messages::arguments(&call.args)));
    field("Files", &paths(call).join("\n"));
    field("Known", call.known.as_deref().unwrap_or_default());
    field("Result", &call.outcome.as_ref().map(|outcome| outcome.output.as_text()).unwrap_or_default());
    field("Diff", &diff.unwrap_or_default());
    page + "\n"
}

fn paths(call: &Call) -> Vec<String> {
    call.changes.iter().map(|change| change.path.to_string_lossy().into_owned()).collect()
}

pub(crate) fn to_json(call: &Call, session: Uuid, diff: Option<String>, with_result: bool) -> Value {
    let details = details(call);
    let hex = |hash: Option<blake3::Hash>| hash.map(|hash| hash.to_string());
    let attempts: Value =
        call.attempts.iter().map(|(at, nonce)| json!({"time": text::iso(*at), "nonce": nonce.to_string()})).collect();
    let file = |change: &FileChange| json!({"path": change.path.to_string_lossy(), "before": hex(change.before), "after": hex(change.after)});
    let mut object = json!({"key": call.key.to_string(), "tool": call.tool, "args": null, "state": call.state, "session": session,
        "time": text::iso(call.at), "effect": effect_name(call), "attempts": attempts, "durationMs": duration(call, &details),
        "exitCode": details["exitCode"], "approvedBy": call.approved_by, "refusedBy": refused_by(call),
        "resolvedBy": call.resolved.as_ref().map(|(name, _)| name), "verdict": call.resolved.as_ref().map(|(_, verdict)| verdict),
        "recovery": call.recovery(), "repeat": call.repeat, "byUser": call.by_user, "mayHaveLostWrites": call.may_have_lost_writes,
        "files": call.changes.iter().map(file).collect::<Value>()});
    object["args"] = messages::arguments(&call.args);
    if let Some(diff) = diff {
        object["diff"] = diff.into();
    }
    if with_result {
        object["result"] = json!(
            call.outcome.as_ref().map(|outcome| outcome.output.as_text()).or(call.known.as_deref().map(Into::into))
        );
    }
    object
}

fn csv_line(cells: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    let mut writer = csv::WriterBuilder::new().buffer_capacity(512).from_writer(Vec::new());
    writer.write_record(cells).ok();
    writer.into_inner().unwrap_or_default()
}

pub(super) fn csv_header() -> Vec<u8> {
    csv_line(CSV_COLUMNS)
}

pub(super) fn csv_row(call: &Call, session: Uuid) -> Vec<u8> {
    let details = details(call);
    let optional = |value: Option<&str>| value.unwrap_or_default().to_owned();
    let number = |value: Option<u64>| value.map(|value| value.to_string()).unwrap_or_default();
    let cells: [String; CSV_COLUMNS.len()] = [
        session.to_string(),
        text::iso(call.at),
        call.key.to_string(),
        call.tool.clone(),
        call.state.name().into(),
        optional(effect_name(call)),
        call.attempts.len().to_string(),
        optional(call.approved_by.as_deref()),
        optional(call.resolved.as_ref().map(|(name, _)| name.as_str())),
        number(details["exitCode"].as_u64()),
        number(duration(call, &details)),
        optional(call.recovery()),
        paths(call).join("\n"),
        call.args.to_string(),
    ];
    // A spreadsheet would run a cell that starts like a formula.
    let as_text = |cell: String| {
        format!("{}{}", if cell.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" }, text::safe(&cell))
    };
    csv_line(cells.map(as_text))
}
