use serde::{Deserialize, Serialize};

use crate::{Millis, Policy};

/// How a session behaves. The rules are journaled, so a resumed run can keep them.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Rules {
    /// What to do with a call whose outcome cannot be proved.
    pub on_doubt: OnDoubt,
    /// When to stop a run.
    pub limits: Limits,
    /// How to ride out a failing provider.
    pub retry: Retry,
    /// When to summarise.
    pub compaction: Compaction,
    /// Which calls may run.
    pub policy: Policy,
    /// Whether queued steering messages reach the model together rather than one per turn.
    pub steer_all: bool,
    /// Likewise for follow-ups.
    pub follow_up_all: bool,
    /// Whatever else the host needs in order to resume the run as it began. The engine only stores it.
    pub host: String,
}

/// See [`Rules::on_doubt`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnDoubt {
    /// Tell the model and have it check, if the tool's effects can be inspected. Hold otherwise.
    #[default]
    Check,
    /// Always wait for a person.
    Hold,
}

/// A run's budgets. They are checked before each request and count across restarts.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Limits {
    /// US dollars.
    pub cost: Option<f64>,
    /// Tokens of every kind, summed over all requests.
    pub tokens: Option<u64>,
    /// Replies of the model.
    pub steps: Option<u64>,
    /// Time during which a process was driving the run.
    pub time_ms: Option<Millis>,
    /// Turns in a row that repeat recent calls and get the same results. The model is warned at half of this.
    pub repeats: Option<u32>,
}

impl Default for Limits {
    fn default() -> Self {
        Self { cost: None, tokens: None, steps: None, time_ms: None, repeats: Some(10) }
    }
}

/// See [`Rules::retry`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Retry {
    /// The first wait. Each further one doubles.
    pub base_delay_ms: Millis,
    /// The longest wait, unless the provider asks for more.
    pub max_delay_ms: Millis,
    /// How long after the first of a series of failures to give up.
    pub budget_ms: Millis,
    /// The most retries in a row, whatever time is left.
    pub max_retries: Option<u32>,
    /// How long a request may go without producing anything. Pings do not count.
    pub stall_ms: Millis,
}

impl Default for Retry {
    fn default() -> Self {
        let minute = 60_000;
        Self {
            base_delay_ms: 500,
            max_delay_ms: minute,
            budget_ms: 720 * minute,
            max_retries: None,
            stall_ms: 10 * minute,
        }
    }
}

/// See [`Rules::compaction`]. Both sizes are capped at a quarter of the model's window.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Compaction {
    /// Whether to summarise without being asked.
    pub enabled: bool,
    /// Summarise when less than this is left of the window.
    pub reserve_tokens: u64,
    /// About this much of the newest conversation stays as it is.
    pub keep_recent_tokens: u64,
}

impl Default for Compaction {
    fn default() -> Self {
        Self { enabled: true, reserve_tokens: 16_384, keep_recent_tokens: 20_000 }
    }
}
