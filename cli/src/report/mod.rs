//! The HTML report: one file with its data, style and script inside.

use std::io::Write;

use oncely_engine::{End, Entry, Node, Record, Status};
use serde_json::{Value, json};

use crate::commands::audit::summary::Summary;
use crate::commands::audit::{diff, each_call_of_family, to_json};
use crate::config::Home;
use crate::reader::Reader;
use crate::tree::Branch;
use crate::{Error, Result, places, text};

const STYLE: &str = include_str!("report.css");
const SCRIPT: &str = include_str!("report.js");
/// The most of one argument, result or message that the page holds. The audit has the rest.
const MAX_TEXT_BYTES: usize = 4000;

fn shorten(value: &mut Value) {
    match value {
        Value::String(text) if text.len() > MAX_TEXT_BYTES => {
            let kept = text.floor_char_boundary(MAX_TEXT_BYTES);
            text.replace_range(kept.., &format!("\n[{} more bytes; `oncely audit` has them]", text.len() - kept));
        }
        Value::Array(items) => items.iter_mut().for_each(shorten),
        Value::Object(fields) => {
            fields.iter_mut().filter(|(name, _)| *name != "diff").for_each(|(_, field)| shorten(field))
        }
        _ => {}
    }
}

/// What belongs on the timeline between the calls.
fn mark(record: &Record) -> Option<(&'static str, String)> {
    Some(match record {
        Record::Opened { crashed: true, .. } => ("crash", "The process had died. Resumed here.".into()),
        Record::Suspended => ("pause", "Suspended.".into()),
        Record::RunResumed => ("pause", "Resumed.".into()),
        Record::Rebooted { .. } => ("crash", "The machine had restarted.".into()),
        Record::Moved(cwd) => ("pause", format!("Moved to {}.", cwd.display())),
        Record::Held(_) => ("hold", "Held for a person.".into()),
        Record::RequestFailed { failure, .. } => ("outage", failure.message.clone()),
        Record::Node { node: Node::User { content, .. }, .. } => {
            ("user", oncely_tools::Content::text_of(content).into())
        }
        Record::Node { node: Node::Reply(reply), .. } => {
            ("model", Some(reply.text()).filter(|said| !said.trim().is_empty())?)
        }
        Record::Node { node: Node::Summary(_), .. } => ("pause", "The conversation was summarised.".into()),
        Record::Jumped(_) => ("pause", "Went to another branch.".into()),
        Record::RunEnded(End::Failed(why) | End::Limit(why)) => ("crash", format!("The run stopped: {why}")),
        Record::RunEnded(end) => {
            ("end", format!("The run is {}.", text::status_word(&Status::Ended(end.clone()), false)))
        }
        _ => return None,
    })
}

/// All that the page shows.
pub(crate) fn data(home: &Home, reader: &Reader, driven: bool) -> Result<Value> {
    let (mut summary, hindsight) = Summary::of(reader)?;
    summary.driven |= driven;
    let sub_agents = reader.sub_agents()?;
    summary.add_sub_agents(&sub_agents)?;
    let (header, mut timeline, mut tree) = (&summary.state.header, Vec::new(), Vec::new());
    let (mut spent, mut cost) = (oncely_engine::Usage::default(), Vec::new());
    for entry in reader.entries()? {
        let (cursor, entry @ Entry { at, .. }) = entry?;
        timeline.extend(
            mark(&entry.record)
                .map(|(kind, text)| (cursor.seq, json!({"mark": kind, "text": text, "time": text::iso(at)}))),
        );
        tree.extend(Branch::of(cursor.seq, &entry));
        if let Some(usage) = entry.record.usage() {
            spent += usage;
            cost.push(json!([at, spent.cost.total(), spent.tokens.total()]));
        }
    }
    each_call_of_family(reader, &sub_agents, hindsight, |call, below| {
        let (by, place, prefix) =
            below.map_or((reader, call.id, ""), |(child, parent, _)| (child, parent, "sub-agent: "));
        let mut row = to_json(&call, by.id, diff(by, &call, &header.cwd)?, true);
        row["label"] = format!("{prefix}{}", oncely_engine::label(&call.tool, &call.args)).into();
        timeline.push((place.reply, row));
        Ok(())
    })?;
    timeline.sort_by_key(|(seq, _)| *seq);
    let mut timeline: Value = timeline.into_iter().map(|(_, row)| row).collect();
    shorten(&mut timeline);
    let rows = summary.rows(&places::handle(home, header));
    let mut data = json!({"title": summary.title(), "summary": rows, "cost": cost, "tree": tree, "leaf": summary.state.context.leaf});
    data["timeline"] = timeline;
    Ok(data)
}

pub(crate) fn write(home: &Home, reader: &Reader, out: &mut dyn Write) -> Result<()> {
    const SHOW: &str =
        "showReport(document.getElementById('report'), JSON.parse(document.getElementById('data').textContent));";
    out.write_all(page("Oncely report", "", "", &data(home, reader, false)?.to_string(), SHOW).as_bytes())
        .map_err(Error::output)
}

/// A page with the report's style and script, and then its own. `allowed` adds to a policy that allows nothing.
pub(crate) fn page(title: &str, allowed: &str, style: &str, data: &str, script: &str) -> String {
    // With no `<` in it, nothing in the data can end its element. The scripts only ever set text.
    let (data, nonce) = (data.replace('<', "\\u003c"), oncely_engine::Uuid::new_v4().simple());
    format!(
        "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\"><title>{title}</title>\n\
         <meta name=\"viewport\" content=\"width=device-width\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'nonce-{nonce}'; script-src 'nonce-{nonce}'; {allowed}\">\n\
         <style nonce=\"{nonce}\">{STYLE}{style}</style>\n<main id=\"report\"></main><noscript>This page needs JavaScript.</noscript>\n\
         <script type=\"application/json\" id=\"data\">{data}</script>\n\
         <script nonce=\"{nonce}\">{SCRIPT}\n{script}</script>\n"
    )
}
