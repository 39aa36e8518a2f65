//! `settings.json`: the user's, with a trusted project's on top.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use oncely_engine::{Compaction, Millis, OnDoubt, Policy, Thinking, glob};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::project::{Project, Trust};
use super::{Home, locate, merge, read_checked};
use crate::args::Launch;
use crate::{Error, Result};

const PATH_LISTS: [&str; 2] = ["skills", "prompts"];
/// The model can write a project's files, so these are not a project's to set.
const USER_ONLY: [&str; 13] = [
    "defaultTools",
    "shellPath",
    "shellCommandPrefix",
    "web",
    "defaultProjectTrust",
    "sessionDir",
    "httpProxy",
    "sandbox",
    "shellLauncher",
    "notify",
    "secrets",
    "limits",
    "externalEditor",
];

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
    default_project_trust: Trust,
    pub enabled_models: Vec<String>,
    pub skills: Paths,
    pub prompts: Paths,
    pub theme: Option<String>,
    pub external_editor: Option<String>,
    pub hide_thinking_block: bool,
    pub quiet_startup: Value,
    pub branch_summary: BranchSummary,
    pub web: oncely_tools::web::Web,
    #[serde(skip)]
    pub project: Project,
    /// What was left out, and why.
    #[serde(skip)]
    pub warnings: Vec<String>,
    #[serde(rename = "sessionDir")]
    _session_dir: Option<PathBuf>,
    /// Keys that mean nothing to Oncely.
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct BranchSummary {
    pub skip_prompt: bool,
}

/// Files and folders to load, and with `!GLOB` or `-PATH` those to leave out.
#[derive(Default, Deserialize)]
pub(crate) struct Paths(Vec<String>);

impl Paths {
    pub(crate) fn included(&self) -> impl Iterator<Item = PathBuf> {
        self.0.iter().filter(|entry| !entry.starts_with(['!', '-'])).map(PathBuf::from)
    }

    pub(crate) fn keeps(&self, path: &Path) -> bool {
        let matches = |pattern: &str| path.ancestors().any(|path| glob(pattern, &path.to_string_lossy()));
        !self.0.iter().filter_map(|entry| entry.strip_prefix(['!', '-'])).any(matches)
    }
}

#[derive(Clone, Copy, Default, PartialEq, serde::Serialize, Deserialize)]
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
    pub(crate) fn load(home: &Home, cwd: &Path, launch: &Launch) -> Result<Self> {
        let mut merged = Self::read(&home.folder)?;
        let trust = Trust::deserialize(&merged["defaultProjectTrust"]).unwrap_or_default();
        let (project, mut warnings) = (Project::at(home, cwd, launch, trust)?, Vec::new());
        if let Some(folder) = project.folder() {
            let refused = add_project(&mut merged, Self::read(folder)?).join(", ");
            let warning =
                format!("left out of {}/settings.json, since only your own may set it: {refused}", folder.display());
            warnings.extend(Some(warning).filter(|_| !refused.is_empty()));
        }
        merge(&mut merged, &launch.settings);
        let parsed = serde_json::from_value(merged).map_err(|error| Error::Usage(format!("settings.json: {error}")))?;
        let mut settings = Self { project, warnings, ..parsed };
        let code = settings
            .project
            .folder()
            .into_iter()
            .flat_map(|folder| ["plugins", "mcp.json"].map(|name| folder.join(name)));
        let skipped: Vec<_> = code.filter(|path| settings.is_sandboxed(launch) && path.exists()).collect();
        settings.warnings.extend(
            skipped.iter().map(|path| format!("left out {}, since it could lead out of the sandbox", path.display())),
        );
        Ok(settings)
    }

    pub(crate) fn is_sandboxed(&self, launch: &Launch) -> bool {
        launch.sandbox || launch.no_tcp || self.sandbox.enabled
    }

    /// The folder whose plugins and MCP servers may run. In a sandbox there is none, since the model can write them.
    pub(crate) fn project_code(&self, launch: &Launch) -> Option<&Path> {
        self.project.folder().filter(|_| !self.is_sandboxed(launch))
    }

    /// The settings in `folder`, with their paths made absolute.
    fn read(folder: &Path) -> Result<Value> {
        let mut settings = Value::Object(Map::new());
        merge(&mut settings, &read_checked::<Self>(&folder.join("settings.json"))?);
        for list in PATH_LISTS {
            for entry in settings.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten() {
                let written = entry.as_str().unwrap_or_default();
                let place =
                    |path: &str| locate(folder, path.as_ref()).components().collect::<PathBuf>().display().to_string();
                *entry = Value::from(match written.split_at_checked(1) {
                    Some(("!", pattern)) => format!("!*{}", pattern.trim_start_matches(['*', '/'])),
                    Some(("-", path)) => format!("-{}", place(path)),
                    _ => place(written.trim_start_matches('+')),
                });
            }
        }
        Ok(settings)
    }
}

/// Lists add up and a policy can only get stricter. Gives the keys that were refused.
fn add_project(user: &mut Value, mut project: Value) -> Vec<&'static str> {
    let take = |object: &mut Value, key: &str| object.as_object_mut().and_then(|fields| fields.shift_remove(key));
    let mut refused: Vec<_> = USER_ONLY.into_iter().filter(|key| take(&mut project, key).is_some()).collect();
    let join = |first: &mut Value, second: &Value| {
        *first = [&*first, second].into_iter().filter_map(Value::as_array).flatten().cloned().collect();
    };
    PATH_LISTS.into_iter().for_each(|list| join(&mut project[list], &user[list]));
    if let Some(policy) = project.get_mut("policy") {
        refused.extend(take(policy, "allow").map(|_| "policy.allow"));
        ["ask", "deny"].into_iter().for_each(|list| join(&mut policy[list], &user["policy"][list]));
        policy["readOnly"] = (policy["readOnly"] == true || user["policy"]["readOnly"] == true).into();
    }
    merge(user, &project);
    refused
}
