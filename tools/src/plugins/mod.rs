//! Plugins: programs and shared libraries that answer one JSON request with one JSON object.

mod executable;
mod native;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::files::blocking;
use crate::{Call, Effect, Environment, FnTool, Output, Spec, Tool, ToolError, schema};

const MAX_ANSWER_BYTES: usize = 4 << 20;
const PATIENCE: Duration = Duration::from_secs(30);
const DESCRIBING_PATIENCE: Duration = Duration::from_secs(10);

/// What a plugin answers to `describe`.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Description {
    tools: Vec<ToolDescription>,
    /// Its slash commands.
    pub commands: Vec<Command>,
    /// The hooks that it wants to be asked.
    pub hooks: Vec<HookKind>,
    /// Entries for `models.json`.
    pub providers: serde_json::Map<String, Value>,
    /// Files or folders of skills, from the plugin's own folder.
    pub skills: Vec<PathBuf>,
    /// Likewise, of prompt templates.
    pub prompts: Vec<PathBuf>,
}

/// A slash command.
#[derive(Debug, Clone, Deserialize)]
pub struct Command {
    /// Without the slash.
    pub name: String,
    /// For the list of commands.
    #[serde(default)]
    pub description: String,
    /// A key that runs it, such as `alt+x` or `f5`.
    pub key: Option<String>,
}

/// The hooks that a plugin can have. Each is also the `type` of its requests.
#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum HookKind {
    BeforeTool,
    AfterTool,
    Context,
    Compaction,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct ToolDescription {
    name: String,
    description: String,
    #[serde(default)]
    parameters: Value,
    #[serde(default)]
    read_only: bool,
    timeout: Option<std::num::NonZero<u32>>,
}

/// A plugin that has described itself.
#[derive(Debug, Clone)]
pub struct Plugin {
    /// Its file.
    pub path: PathBuf,
    /// What it adds.
    pub description: Description,
}

fn is_native(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "so" || extension == "dylib")
}

/// Changes whenever the file does.
fn version(path: &Path) -> std::io::Result<String> {
    path.metadata().map(|file| format!("{} {} {} {}", file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}

impl Plugin {
    /// Whether this file is one: an executable, or a shared library.
    pub fn is_at(path: &Path) -> bool {
        // One that lacks its permission fails to load, rather than going unnoticed.
        let is_script = || {
            std::fs::read(path)
                .is_ok_and(|content| content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&content).starts_with(b"#!"))
        };
        path.metadata().is_ok_and(|file| file.is_file() && (is_native(path) || file.mode() & 0o111 != 0 || is_script()))
    }

    /// Its description comes from the folder `cache` until its file changes, so this seldom runs anything.
    pub fn load(path: PathBuf, cache: &Path) -> Result<Self, ToolError> {
        let (entry, version) = (blake3::hash(path.as_os_str().as_encoded_bytes()).to_hex(), version(&path)?);
        let cached = std::fs::read(cache.join(entry.as_str()))
            .ok()
            .and_then(|bytes| serde_json::from_slice::<(String, Value)>(&bytes).ok());
        let described = match cached.filter(|(known, _)| *known == version) {
            Some((_, described)) => described,
            None => {
                let described = exchange(
                    &path,
                    &json!({"type": "describe"}),
                    Path::new("/"),
                    &Environment::default(),
                    DESCRIBING_PATIENCE,
                )?;
                // A torn entry does not parse, and is made again.
                crate::sys::create_in(cache, &entry)
                    .map(|file| serde_json::to_writer(file, &(version, &described)))
                    .ok();
                described
            }
        };
        let description =
            Description::deserialize(described).map_err(|error| format!("its description is invalid: {error}"))?;
        match description.tools.iter().find(|tool| schema::tool_name(&tool.name) != tool.name) {
            Some(tool) => {
                Err(format!("`{}` cannot be a tool's name; use up to 64 letters, digits, _ and -", tool.name).into())
            }
            None => Ok(Self { path, description }),
        }
    }

    /// Its file's name.
    pub fn name(&self) -> &str {
        self.path.file_name().and_then(|name| name.to_str()).unwrap_or("plugin")
    }

    /// Sends a request that is not a tool call, and gives it 30 seconds.
    pub async fn ask(&self, request: Value, cwd: PathBuf, environment: Arc<Environment>) -> Result<Value, ToolError> {
        let path = self.path.clone();
        blocking(move || exchange(&path, &request, &cwd, &environment, PATIENCE)).await
    }

    /// An executable's tools run under the keeper. A library's are opaque, unless they are read-only.
    pub fn tools(&self) -> impl Iterator<Item = Arc<dyn Tool>> {
        self.description.tools.iter().map(|tool| -> Arc<dyn Tool> {
            let (path, name) = (self.path.clone(), tool.name.clone());
            let timeout = tool.timeout.map_or(PATIENCE, |seconds| Duration::from_secs(seconds.get().into()));
            let effect = |otherwise| if tool.read_only { Effect::ReadOnly } else { otherwise };
            let parameters = schema::portable(tool.parameters.clone());
            if !is_native(&path) {
                let spec = Spec {
                    parameters: parameters.to_string(),
                    ..Spec::new::<Value>(name, &tool.description, effect(Effect::Supervised))
                };
                return Arc::new(executable::ExecutableTool::new(spec, path, timeout));
            }
            let run = move |_: Value, call: Call| {
                let (path, request) = (path.clone(), tool_request(&name, &call));
                blocking(move || tool_result(&exchange(&path, &request, &call.cwd, &call.environment, timeout)?))
            };
            Arc::new(
                FnTool::new(&tool.name, &tool.description, run)
                    .parameters(&parameters)
                    .effect(effect(Effect::Opaque))
                    .timeout(timeout),
            )
        })
    }
}

fn exchange(
    path: &Path,
    request: &Value,
    cwd: &Path,
    environment: &Environment,
    patience: Duration,
) -> Result<Value, ToolError> {
    let exchange = || match is_native(path) {
        true => native::exchange(path, request.to_string(), patience),
        false => executable::exchange(path, request.to_string(), cwd, environment, patience),
    };
    parse(&environment.confined(exchange)??)
}

fn parse(answer: &[u8]) -> Result<Value, ToolError> {
    if answer.len() > MAX_ANSWER_BYTES {
        return Err("its answer is larger than 4 MiB".into());
    }
    let start = || String::from_utf8_lossy(&answer[..answer.len().min(200)]).into_owned();
    let object =
        serde_json::from_slice(answer.strip_prefix("\u{feff}".as_bytes()).unwrap_or(answer)).map(Value::Object);
    Ok(object.map_err(|error| format!("its answer is not one JSON object ({error}): {}", start()))?)
}

fn tool_request(name: &str, call: &Call) -> Value {
    json!({"type": "tool", "name": name, "args": call.parse::<Value>().unwrap_or_default(), "key": call.key.to_string(), "cwd": call.cwd.to_string_lossy()})
}

fn tool_result(answer: &Value) -> Result<Output, ToolError> {
    let text = answer["text"].as_str().ok_or("its answer has no `text`")?;
    Ok(Output {
        is_error: answer["isError"] == true,
        details: answer.get("details").map(Value::to_string),
        ..Output::text(text)
    })
}
