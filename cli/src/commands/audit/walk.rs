//! A session's calls, one at a time.

use oncely_engine::audit::{Auditor, Call, Hindsight};
use oncely_engine::{CallId, child_of};
use oncely_tools::{Effect, Key};

use super::summary::Summary;
use crate::Result;
use crate::reader::Reader;

/// Gives each call of the session to `each`, oldest first.
pub(super) fn each_call(reader: &Reader, hindsight: Hindsight, mut each: impl FnMut(Call) -> Result<()>) -> Result<()> {
    let mut auditor = Auditor::new(hindsight);
    for entry in reader.entries()? {
        let (cursor, entry) = entry?;
        auditor.observe(cursor.seq, &entry).try_for_each(&mut each)?;
    }
    auditor.finish().try_for_each(each)
}

/// The sub-agent that made a call, and its parent's call that it worked for.
pub(crate) type Below<'a> = (&'a Reader, CallId, Key);

/// Like [`each_call`], and after calls that started sub-agents gives those sub-agents' calls in the order they began.
pub(crate) fn each_call_of_family(
    reader: &Reader,
    sub_agents: &[Reader],
    hindsight: Hindsight,
    mut each: impl FnMut(Call, Option<Below>) -> Result<()>,
) -> Result<()> {
    let mut below = Vec::<(Call, Below)>::new();
    // With `None`, there are no more of the session's own.
    let mut next = |call: Option<Call>| {
        let stepwise = call.as_ref().filter(|call| call.effect == Some(Effect::Stepwise));
        let child = stepwise.and_then(|call| sub_agents.iter().find(|child| child.id == child_of(call.key)));
        let is_later_reply =
            below.first().zip(stepwise).is_some_and(|((_, (_, id, _)), call)| id.reply != call.id.reply);
        if child.is_none() || is_later_reply {
            below.sort_by_key(|(call, _)| call.attempts.last().map_or(call.at, |(at, _)| *at));
            below.drain(..).try_for_each(|(call, below)| each(call, Some(below)))?;
        }
        if let Some((child, parent)) = child.zip(call.as_ref()) {
            each_call(child, Summary::of(child)?.1, |call| {
                below.push((call, (child, parent.id, parent.key)));
                Ok(())
            })?;
        }
        call.map_or(Ok(()), |call| each(call, None))
    };
    each_call(reader, hindsight, |call| next(Some(call)))?;
    next(None)
}
