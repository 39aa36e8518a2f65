//! `settings.json`: the user's, with a trusted project's on top.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use oncely_engine::{Compaction, Millis, OnDoubt, Policy, Thinking};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{Home, read_checked};
use crate::{Error, Result};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Settings {
    pub default_provider: Option<String>,
    pub default_model: Option<String>,
    pub default_thinking_level: Option<Thinking>,
    pub model_thinking_levels: BTreeMap<String, Thinking>,
    pub fallback_models: Vec<String>,
    pub default_tools: Option<Vec<String>>,
    pub steering_mode: QueueMode,
    pub follow_up_mode: QueueMode,
    pub compaction: CompactionSettings,
    pub retry: RetrySettings,
    pub http_idle_timeout_ms: Option<Timeout>,
    pub http_proxy: Option<String>,
    pub cache_retention: CacheRetention,
    pub shell_path: Option<PathBuf>,
    pub shell_command_prefix: Option<String>,
    pub policy: Strict<Policy>,
    pub on_doubt: Option<OnDoubt>,
    pub limits: LimitSettings,
    pub notify: Option<String>,
    pub track: bool,
    pub sandbox: SandboxSettings,
    pub shell_launcher: Vec<String>,
    pub secrets: Vec<String>,
    #[serde(rename = "sessionDir")]
    _session_dir: Option<PathBuf>,
    /// Keys that mean nothing to Oncely.
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum QueueMode {
    #[default]
    OneAtATime,
    All,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum CacheRetention {
    #[default]
    Short,
    Long,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct CompactionSettings {
    enabled: Option<bool>,
    reserve_tokens: Option<u64>,
    keep_recent_tokens: Option<u64>,
    model_overrides: BTreeMap<String, CompactionSettings>,
}

impl CompactionSettings {
    pub(crate) fn apply(&self, model: &str, rules: &mut Compaction) {
        rules.enabled = self.enabled.unwrap_or(rules.enabled);
        rules.reserve_tokens = self.reserve_tokens.unwrap_or(rules.reserve_tokens);
        rules.keep_recent_tokens = self.keep_recent_tokens.unwrap_or(rules.keep_recent_tokens);
        self.model_overrides.get(model).inspect(|overrides| overrides.apply(model, rules));
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct RetrySettings {
    pub enabled: Option<bool>,
    pub max_retries: Option<u32>,
    pub base_delay_ms: Option<Millis>,
    pub max_agent_delay_ms: Option<Millis>,
    pub budget_ms: Option<Millis>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected milliseconds, or \"disabled\"")]
pub(crate) enum Timeout {
    Millis(Millis),
    Disabled(Disabled),
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Disabled {
    Disabled,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct SandboxSettings {
    pub enabled: bool,
    pub no_tcp: bool,
    pub writable: Vec<PathBuf>,
    pub hidden: Vec<PathBuf>,
}

/// A misspelt limit must not be no limit.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct LimitSettings {
    pub max_cost: Option<f64>,
    pub max_tokens: Option<u64>,
    pub max_steps: Option<u64>,
    pub max_time_ms: Option<Millis>,
    pub max_repeats: Option<u32>,
}

/// Refuses keys that `T` does not have, since a misspelt `deny` would allow.
#[derive(Default, Deserialize)]
pub(crate) struct Strict<T> {
    #[serde(flatten)]
    pub value: T,
    #[serde(flatten, deserialize_with = "nothing_else")]
    _rest: (),
}

fn nothing_else<'de, D: serde::Deserializer<'de>>(rest: D) -> Result<(), D::Error> {
    match Map::deserialize(rest)?.keys().next() {
        Some(key) => Err(serde::de::Error::custom(format_args!("unknown field `{key}`"))),
        None => Ok(()),
    }
}

impl Settings {
    pub(crate) fn load(home: &Home, _cwd: &Path) -> Result<Self> {
        let path = home.folder.join("settings.json");
        let settings = read_checked::<Self>(&path)?;
        let parsed = serde_json::from_value::<Option<Self>>(settings);
        parsed.map(Option::unwrap_or_default).map_err(|error| Error::Usage(format!("{}: {error}", path.display())))
    }
}
