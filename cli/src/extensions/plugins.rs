//! Finding plugins, and their hooks and commands.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use oncely_engine::{Context, Hook, HookResult};
use oncely_tools::plugins::{HookKind, Plugin};
use oncely_tools::{Call, Environment, Output};
use serde_json::{Value, json};

use super::packages;
use crate::args::Launch;
use crate::config::settings::Settings;
use crate::config::{Home, locate};
use crate::context::children;
use crate::pi::messages;
use crate::{Error, Result, environment};

/// One that does not load may be a guard, so it is an error and not a warning.
fn load(home: &Home, path: PathBuf) -> Result<Plugin> {
    Plugin::load(path.clone(), &home.folder.join("cache/plugins")).map_err(|error| {
        Error::Usage(format!("the plugin {} cannot be loaded: {error}. {}", path.display(), remedy(&path)))
    })
}

fn remedy(plugin: &Path) -> &'static str {
    let Ok(content) = std::fs::read(plugin) else { return "Check its path" };
    let first_line = content.split(|byte| *byte == b'\n').next().unwrap_or_default();
    if first_line.starts_with("\u{feff}#!".as_bytes()) || (first_line.starts_with(b"#!") && first_line.ends_with(b"\r"))
    {
        "Its `#!` line cannot work: save it with LF line ends and no byte order mark"
    } else if rustix::fs::access(plugin, rustix::fs::Access::EXEC_OK).is_err() && first_line.starts_with(b"#!") {
        "Make it executable with chmod +x"
    } else {
        "Fix it or remove it. -ne leaves out all plugins but those of -e"
    }
}

fn in_folder<'a>(home: &'a Home, folder: &Path) -> impl Iterator<Item = Result<Plugin>> + use<'a> {
    children(&folder.join("plugins")).into_iter().filter(|path| Plugin::is_at(path)).map(|path| load(home, path))
}

/// The user's own and those of their packages.
pub(crate) fn installed(home: &Home) -> Result<Vec<Plugin>> {
    let folders = [home.folder.clone()].into_iter().chain(packages::folders(home)).filter(|_| home.loads_plugins);
    folders.flat_map(|folder| in_folder(home, &folder)).collect()
}

pub(crate) fn all(home: &Home, cwd: &Path, settings: &Settings, launch: &Launch) -> Result<Vec<Plugin>> {
    let given = launch.extension.iter().map(|path| locate(cwd, path)).map(|path| {
        let real = |path: &Path| path.canonicalize().unwrap_or(path.into());
        let is_in = |folder: &PathBuf| path.starts_with(folder) || real(&path).starts_with(real(folder));
        // A plugin describes itself unconfined.
        if settings.is_sandboxed(launch)
            && environment::writable(cwd, settings).iter().any(is_in)
            && !is_in(&home.folder)
        {
            return Err(Error::Usage(format!(
                "sandboxed commands could rewrite the plugin {}; move it to {}/plugins",
                path.display(),
                home.folder.display()
            )));
        }
        load(home, path)
    });
    let project = settings
        .project_code(launch)
        .filter(|_| !launch.no_extensions)
        .into_iter()
        .flat_map(|folder| in_folder(home, folder));
    let installed = if launch.no_extensions { Vec::new() } else { installed(home)? };
    installed.into_iter().map(Ok).chain(project).chain(given).collect()
}

/// A plugin in a session's workspace and sandbox.
#[derive(Clone)]
pub(crate) struct Placed {
    pub plugin: Plugin,
    pub cwd: PathBuf,
    pub environment: Arc<Environment>,
}

impl Placed {
    /// The answer may have `say`, `status`, `prompt` and `ask`.
    pub(crate) async fn command(&self, name: &str, args: &str, answers: &[String]) -> Result<Value> {
        let request = json!({"type": "command", "name": name, "args": args, "answers": answers, "cwd": self.cwd.to_string_lossy()});
        let answer = self.plugin.ask(request, self.cwd.clone(), self.environment.clone()).await;
        answer.map_err(|error| Error::Failed(format!("the plugin {} failed: {error}", self.plugin.name())))
    }

    /// The text in `field` of the answer.
    fn hook(&self, kind: HookKind, field: &'static str, request: impl FnOnce() -> Value) -> HookResult<'_, String> {
        let request = self.plugin.description.hooks.contains(&kind).then(request);
        Box::pin(async move {
            let Some(fields) = request else { return Ok(None) };
            let mut request = json!({"type": kind, "cwd": self.cwd.to_string_lossy()});
            crate::config::merge(&mut request, &fields);
            let mut answer = self.plugin.ask(request, self.cwd.clone(), self.environment.clone()).await?;
            // A guard's misspelt refusal must not pass for consent.
            match answer.as_object().and_then(|fields| fields.keys().find(|key| *key != field)) {
                Some(other) => Err(format!("its answer has `{other}`, and may only have `{field}`").into()),
                None => Ok(serde_json::from_value(answer[field].take())?),
            }
        })
    }
}

impl Hook for Placed {
    fn name(&self) -> &str {
        self.plugin.name()
    }

    fn before_tool<'a>(&'a self, tool: &'a str, call: &'a Call) -> HookResult<'a, String> {
        self.hook(HookKind::BeforeTool, "block", || json!({"tool": tool, "args": messages::arguments(&call.args)}))
    }

    fn after_tool<'a>(&'a self, tool: &'a str, call: &'a Call, output: &'a Output) -> HookResult<'a, Output> {
        let request = || json!({"tool": tool, "args": messages::arguments(&call.args), "text": output.as_text(), "isError": output.is_error});
        let text = self.hook(HookKind::AfterTool, "text", request);
        Box::pin(async { Ok(text.await?.map(|text| Output { content: Output::text(text).content, ..output.clone() })) })
    }

    fn adds_context(&self) -> bool {
        self.plugin.description.hooks.contains(&HookKind::Context)
    }

    fn context<'a>(&'a self, context: &'a Context) -> HookResult<'a, String> {
        self.hook(
            HookKind::Context,
            "notice",
            || json!({"tokens": context.tokens(), "messages": context.turns.last().map(messages::turn)}),
        )
    }

    fn compaction<'a>(&'a self, request: &'a str) -> HookResult<'a, String> {
        self.hook(HookKind::Compaction, "summary", || json!({"request": request}))
    }
}
