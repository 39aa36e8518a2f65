//! `$ONCELY_HOME` and the files in it.

pub(crate) mod catalogue;
pub(crate) mod models;
pub(crate) mod project;
pub(crate) mod settings;
pub(crate) mod shared;
pub(crate) mod values;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jsonc_parser::cst::{CstInputValue, CstRootNode};
use oncely_tools::Tool;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Error, Result};

/// Where this process finds its configuration and state, and what it was started with.
#[derive(Clone)]
pub(crate) struct Home {
    pub folder: PathBuf,
    pub cwd: PathBuf,
    pub session_dir: Option<PathBuf>,
    pub loads_plugins: bool,
    pub shared: Arc<shared::Shared>,
    /// Tools on top of the built-in ones.
    pub tools: Vec<Arc<dyn Tool>>,
    /// Entries on top of those in `mcp.json`.
    pub mcp_servers: serde_json::Map<String, Value>,
}

impl Home {
    pub(crate) fn find(
        folder: Option<PathBuf>,
        session_dir: Option<PathBuf>,
        tools: Vec<Arc<dyn Tool>>,
    ) -> Result<Self> {
        let cwd = std::env::current_dir()
            .map_err(|error| Error::Usage(format!("the current folder cannot be used: {error}")))?;
        let chosen = std::env::var_os("ONCELY_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
        let folder = folder.or(chosen).or_else(|| Some(std::env::home_dir()?.join(".oncely")));
        let folder = folder.ok_or_else(|| Error::Usage("there is no home folder; set ONCELY_HOME".into()))?;
        Ok(Self {
            folder: locate(&cwd, &folder),
            session_dir: session_dir.map(|dir| locate(&cwd, &dir)),
            cwd,
            loads_plugins: true,
            shared: Arc::default(),
            tools,
            mcp_servers: Default::default(),
        })
    }

    /// The folder that holds one folder of sessions per workspace.
    pub(crate) fn sessions(&self) -> Result<PathBuf> {
        #[derive(Default, serde::Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Where {
            session_dir: Option<PathBuf>,
        }
        if let Some(chosen) = &self.session_dir {
            return Ok(chosen.clone());
        }
        let Where { session_dir } = read_json(&self.folder.join("settings.json"))?;
        Ok(session_dir.map_or_else(|| self.folder.join("sessions"), |dir| locate(&self.cwd, &dir)))
    }
}

/// Where a path that a person typed leads.
pub(crate) fn locate(base: &Path, path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => base.join(path),
    }
}

/// A text file without its byte order mark, or `None` if there is none.
pub(crate) fn read_text(path: &Path) -> Result<Option<String>> {
    match std::fs::read_to_string(path) {
        Ok(text) => Ok(Some(text.strip_prefix('\u{feff}').map_or_else(|| text.clone(), String::from))),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        Err(error) if error.kind() == ErrorKind::InvalidData => {
            Err(Error::Usage(format!("{} is not UTF-8 text; save it as UTF-8", path.display())))
        }
        Err(error) => Err(Error::Usage(format!("cannot read {}: {error}", path.display()))),
    }
}

/// A JSON file, with comments and trailing commas. One that is missing or empty gives the default.
pub(crate) fn read_json<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    parse_json(path, &read_text(path)?.unwrap_or_default())
}

/// The file as plain JSON for merging, having checked that it is a `T` while an error can still name its line.
pub(crate) fn read_checked<T: DeserializeOwned + Default>(path: &Path) -> Result<Value> {
    let text = read_text(path)?.unwrap_or_default();
    parse_json::<T>(path, &text)?;
    parse_json(path, &text)
}

fn parse_json<T: DeserializeOwned + Default>(path: &Path, text: &str) -> Result<T> {
    let parsed = jsonc_parser::parse_to_serde_value::<Option<T>>(text, &Default::default());
    parsed.map(Option::unwrap_or_default).map_err(|error| {
        let (line, column) = (error.line_display(), error.column_display());
        Error::Usage(format!(
            "{}:{line}:{column}: {}; fix the file and run the command again",
            path.display(),
            error.kind()
        ))
    })
}

/// Lays `top` over `base`, field by field where both are objects.
pub(crate) fn merge(base: &mut Value, top: &Value) {
    match (base.as_object_mut(), top.as_object()) {
        (Some(fields), Some(more)) => more.iter().for_each(|(name, value)| match fields.get_mut(name) {
            Some(field) if value.is_object() => merge(field, value),
            Some(_) | None => drop(fields.insert(name.clone(), value.clone())),
        }),
        _ if top.is_null() => {}
        _ => base.clone_from(top),
    }
}

/// Sets one top-level key of a private JSON file, and keeps its comments and layout.
pub(crate) fn update_json(path: &Path, key: &str, value: Value) -> Result<()> {
    fn input(value: Value) -> CstInputValue {
        match value {
            Value::Null => CstInputValue::Null,
            Value::Bool(truth) => truth.into(),
            Value::Number(number) => CstInputValue::Number(number.to_string()),
            Value::String(text) => text.into(),
            Value::Array(items) => CstInputValue::Array(items.into_iter().map(input).collect()),
            Value::Object(fields) => {
                CstInputValue::Object(fields.into_iter().map(|(key, value)| (key, input(value))).collect())
            }
        }
    }
    let text = read_text(path)?.unwrap_or_default();
    parse_json::<serde_json::Map<String, Value>>(path, &text)?;
    let root = CstRootNode::parse(&text, &Default::default()).expect("it was just parsed");
    let object = root.object_value_or_set();
    match object.get(key) {
        Some(field) => field.set_value(input(value)),
        None => drop(object.append(key, input(value))),
    }
    write_private(path, root.to_string().as_bytes())
}

/// Writes a file of the home folder.
pub(crate) fn write_private(path: &Path, content: &[u8]) -> Result<()> {
    let failed = || Error::io(format!("write {}", path.display()));
    oncely_engine::store::create_private_folder(path.parent().unwrap_or(path)).map_err(failed())?;
    crate::commands::export::write_whole(path, |out| out.write_all(content).map_err(failed()))
}
