use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::Batch;
use crate::{End, FailureKind, Millis, Origin, Seq, Stop, Usage, Wake};

/// A loop of up to this many different turns counts as repetition.
const LOOP_LENGTH: usize = 3;
/// A turn whose tools took this long is waiting for something, not spinning.
const POLLING: Millis = 1000;

/// The work on one prompt.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Run {
    /// Its first record.
    pub seq: Seq,
    /// The submission that started it.
    pub origin: Origin,
    /// How it ended.
    pub end: Option<End>,
    /// The text of its newest reply.
    pub answer: String,
    /// Whether that has reached whoever asked.
    pub delivered: bool,
    /// Its model usage.
    pub usage: Usage,
    /// How many replies it has had.
    pub steps: u64,
    /// How long it has been driven.
    pub millis: Millis,
    /// Whether the user has cancelled it.
    pub cancelling: bool,
    /// The failed requests since the last one that worked.
    pub outage: Option<Outage>,
    /// How the newest reply ended, if it made no call and nothing has been said since.
    pub(crate) last_word: Option<Stop>,
    /// Which fallback model is in use, and since when.
    pub(crate) fallback: (usize, Millis),
    /// Whether the newest node is a summary.
    pub(crate) just_compacted: bool,
    /// Whether the provider has said that the conversation does not fit.
    pub(crate) overflowed: bool,
    /// Deaths of the process since the run last got anywhere.
    pub(crate) crashes: u32,
    pub(crate) repetition: Repetition,
}

/// A series of failed requests.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Outage {
    /// When the first failed.
    pub since: Millis,
    /// How many have.
    pub failures: u32,
    /// The next try, until it is sent.
    pub wake: Option<Wake>,
    pub(crate) last_at: Millis,
    pub(crate) last_kind: FailureKind,
    /// How many of the failures were the fault of the request or the model rather than of the service.
    pub(crate) rejections: u32,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Repetition {
    recent: VecDeque<Batch>,
    /// Turns in a row that were like a recent one.
    pub count: u32,
}

impl Run {
    pub(super) fn new(seq: Seq, origin: Origin) -> Self {
        Self {
            seq,
            origin,
            end: None,
            answer: String::new(),
            delivered: false,
            usage: Usage::default(),
            steps: 0,
            millis: 0,
            cancelling: false,
            outage: None,
            last_word: None,
            fallback: (0, 0),
            just_compacted: false,
            overflowed: false,
            crashes: 0,
            repetition: Repetition::default(),
        }
    }

    /// Whether [`resume`](crate::Session::resume) would do more work on it.
    pub fn is_resumable(&self) -> bool {
        matches!(self.end, None | Some(End::Failed(_) | End::Limit(_)))
    }

    pub(super) fn fail(&mut self, at: Millis, kind: FailureKind, wake: Option<Wake>) {
        let outage = Outage { since: at, failures: 0, wake, last_at: at, last_kind: kind, rejections: 0 };
        let outage = self.outage.get_or_insert(outage);
        outage.failures += 1;
        outage.rejections += u32::from(matches!(kind, FailureKind::Malformed | FailureKind::Overflow));
        (outage.wake, outage.last_at, outage.last_kind) = (wake, at, kind);
        self.overflowed |= kind == FailureKind::Overflow;
        if let Some(wake) = wake.filter(|wake| wake.fallback != self.fallback.0 || wake.fallback > 0) {
            self.fallback = (wake.fallback, at);
        }
    }
}

impl Repetition {
    pub(super) fn observe(&mut self, batch: Batch, ended: Millis) {
        let spinning =
            self.recent.iter().any(|recent| batch.repeats(recent)) && ended.saturating_sub(batch.began) < POLLING;
        self.count = if spinning { self.count + 1 } else { 0 };
        self.recent.push_front(batch);
        self.recent.truncate(LOOP_LENGTH);
    }
}
