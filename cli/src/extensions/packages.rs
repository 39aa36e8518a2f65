//! `oncely install`, `remove` and `list`. A package is a folder of skills, templates, themes and plugins.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::config::{Home, locate, read_json};
use crate::context::children;
use crate::{Error, Result, text};

/// In each installed package: where it came from, exactly.
const ORIGIN: &str = ".oncely-origin.json";
const KINDS: [&str; 4] = ["skills", "prompts", "themes", "plugins"];

pub(crate) fn folders(home: &Home) -> Vec<PathBuf> {
    children(&home.folder.join("packages"))
}

fn paths_in(package: &Path, kind: &str) -> Vec<PathBuf> {
    let manifest: Value = read_json(&package.join("package.json")).unwrap_or_default();
    let Some(listed) = manifest["pi"][kind].as_array() else { return vec![package.join(kind)] };
    // A pattern stands for the folder that it starts in.
    let paths =
        listed.iter().filter_map(|path| path.as_str()?.split('*').next()).filter(|path| !path.starts_with(['!', '/']));
    paths.filter(|path| !path.contains("..")).map(|path| package.join(path)).collect()
}

/// Where the installed packages keep resources of this kind.
pub(crate) fn resources(home: &Home, kind: &str) -> Vec<PathBuf> {
    folders(home).iter().flat_map(|package| paths_in(package, kind)).collect()
}

fn run(folder: &Path, program: &str, args: &[&str]) -> Result<String> {
    let ran = Command::new(program).args(args).current_dir(folder).stdin(Stdio::null()).output();
    let ran = ran.map_err(|error| Error::Usage(format!("cannot run {program}, which this needs: {error}")))?;
    match ran.status.success() {
        true => Ok(String::from_utf8_lossy(&ran.stdout).trim().into()),
        false => Err(Error::Failed(format!(
            "{program} failed, and nothing was installed: {}",
            String::from_utf8_lossy(&ran.stderr).trim()
        ))),
    }
}

/// Puts the package in `staging/package`, and gives its name and the source that pins it.
fn fetch(home: &Home, source: &str, staging: &Path) -> Result<(String, String)> {
    let (package, local) = (staging.join("package"), locate(&home.cwd, source.as_ref()));
    let last_part = |path: &str| {
        path.trim_end_matches('/').rsplit(['/', ':']).next().unwrap_or_default().trim_end_matches(".git").to_owned()
    };
    if let Some(spec) = source.strip_prefix("npm:") {
        // For anything but a registry's package, npm would run its scripts.
        if spec.contains(':')
            || spec.starts_with(['.', '/', '-', '~'])
            || (spec.contains('/') && !spec.starts_with('@'))
        {
            return Err(Error::Usage("write npm:NAME or npm:NAME@VERSION".into()));
        }
        let packed = run(staging, "npm", &["pack", "--ignore-scripts", "--no-update-notifier", "--silent", spec])?;
        fs::create_dir(&package).map_err(Error::io("unpack the package"))?;
        run(
            staging,
            "tar",
            &["-xzf", &format!("./{packed}"), "--no-same-owner", "--strip-components=1", "-C", "package"],
        )?;
        let manifest: Value = read_json(&package.join("package.json"))?;
        let [name, version] = ["name", "version"].map(|field| manifest[field].as_str().unwrap_or_default());
        return Ok((name.trim_start_matches('@').replace('/', "-"), format!("npm:{name}@{version}")));
    }
    let is_bare_repository = local.join("HEAD").is_file() && local.join("objects").is_dir();
    if local.is_dir() && !is_bare_repository {
        let local = local.canonicalize().map_err(Error::io("find the folder"))?.to_string_lossy().into_owned();
        return run(staging, "cp", &["-R", &local, "package"]).map(|_| (last_part(&local), local));
    }
    let source = source.strip_prefix("git:").filter(|rest| !rest.starts_with("//")).unwrap_or(source);
    let folder_at = |path: &str| Some(locate(&home.cwd, path.as_ref())).filter(|path| path.is_dir());
    let has_path = |url: &str| url.rsplit("://").next().is_some_and(|rest| rest.contains('/'));
    let (url, reference) = source
        .rsplit_once('@')
        .filter(|(url, reference)| has_path(url) || (folder_at(url).is_some() && !reference.contains(':')))
        .unwrap_or((source, "HEAD"));
    let url = match url {
        _ if let Some(folder) = folder_at(url) => format!("file://{}", folder.display()),
        _ if url.contains(':') => url.to_owned(),
        _ if url.split_once('/').is_some_and(|(host, _)| host.trim_matches('.').contains('.')) => {
            format!("https://{url}")
        }
        _ => return Err(Error::Usage(format!("`{source}` is no folder, git URL or npm:NAME"))),
    };
    run(staging, "git", &["clone", "--quiet", "--no-checkout", "--", &url, "package"])?;
    let commit = |name: &str| {
        run(&package, "git", &["rev-parse", "--verify", "--end-of-options", &format!("{name}^{{commit}}")])
    };
    let missing = |_| Error::Usage(format!("{url} has no branch, tag or commit `{reference}`"));
    let commit = commit(reference).or_else(|_| commit(&format!("origin/{reference}"))).map_err(missing)?;
    run(&package, "git", &["checkout", "--quiet", "--detach", &commit])?;
    Ok((last_part(&url), format!("{url}@{commit}")))
}

pub(crate) fn install(home: &Home, source: &str) -> Result<()> {
    let (folder, failed) = (home.folder.join("packages"), || Error::io("install the package"));
    oncely_engine::store::create_private_folder(&folder).map_err(failed())?;
    let staging = tempfile::tempdir_in(&folder).map_err(failed())?;
    let ((name, pinned), package) = (fetch(home, source, staging.path())?, staging.path().join("package"));
    fs::remove_dir_all(package.join(".git")).ok();
    let has = |kind: &&str| paths_in(&package, kind).iter().any(|path| path.exists());
    let (kinds, target) = (KINDS.into_iter().filter(has).collect::<Vec<_>>(), folder.join(&name));
    if has(&"extensions") {
        text::say(format_args!("{name} has TypeScript extensions for Pi, which do not load in Oncely"));
    }
    let problem = match () {
        () if kinds.is_empty() => Some(format!("{name} has none of {}, so nothing was installed", KINDS.join(", "))),
        () if name.is_empty() || name.starts_with('.') => Some(format!("`{name}` cannot be a package's name")),
        () if target.exists() => Some(format!("{name} is installed already; run `oncely remove {name}` first")),
        () => None,
    };
    problem.map_or(Ok(()), |problem| Err(Error::Usage(problem)))?;
    fs::remove_file(package.join(ORIGIN)).ok();
    fs::write(package.join(ORIGIN), json!({"name": name, "source": pinned}).to_string())
        .and_then(|()| fs::rename(&package, target))
        .map_err(failed())?;
    text::print(text::safe(&format!("installed {name} ({}) from {pinned}\n", kinds.join(", "))))
}

pub(crate) fn remove(home: &Home, name: &str) -> Result<()> {
    let package = folders(home).into_iter().find(|folder| folder.file_name().is_some_and(|own| own == name));
    let package = package.ok_or_else(|| {
        Error::Usage(format!("there is no package `{name}`; see `oncely list`. Sessions are deleted by `oncely rm`"))
    })?;
    fs::remove_dir_all(package).map_err(Error::io("remove the package"))?;
    text::print(text::safe(&format!("removed {name}\n")))
}

pub(crate) fn list(home: &Home, json: bool) -> Result<()> {
    let mut lines = String::new();
    for package in folders(home) {
        let (name, origin): (_, Value) =
            (package.file_name().unwrap_or_default().to_string_lossy(), read_json(&package.join(ORIGIN))?);
        let line = if json {
            json!({"name": name, "source": origin["source"]}).to_string()
        } else {
            format!("{name}  {}", origin["source"].as_str().unwrap_or(""))
        };
        writeln!(lines, "{line}").ok();
    }
    text::print(text::safe(&lines))
}
