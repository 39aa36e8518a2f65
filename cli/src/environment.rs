//! What the tools are kept from: secrets, and with `--sandbox` most of the file system.

use std::path::{Path, PathBuf};

use oncely_engine::store::create_private_folder;
use oncely_tools::{Environment, Sandbox, Secrets};

use crate::args::Launch;
use crate::assemble::Past;
use crate::config::catalogue::presets;
use crate::config::models::Models;
use crate::config::settings::Settings;
use crate::config::{Home, locate, values};
use crate::{Error, Result};

const MIN_NAMED_SECRET: usize = 4;

/// Every credential that the configuration gives without running a command, and those that the user names.
pub(crate) fn secrets(models: Option<&Models>, settings: &Settings, launch: &Launch) -> Result<Secrets> {
    let mut secrets = Secrets::default();
    let from_variables =
        presets().filter_map(|preset| Some((preset.key_variable?.into(), std::env::var(preset.key_variable?).ok()?)));
    for (name, key) in from_variables.chain(models.into_iter().flat_map(Models::credentials)) {
        if Secrets::looks_real(key.trim()) {
            secrets.add(&name, key.trim());
        }
    }
    let variables = launch.secret.iter().map(|name| format!("${}", name.trim_start_matches('$')));
    for (number, written) in settings.secrets.iter().cloned().chain(variables).enumerate() {
        let name = written
            .strip_prefix('$')
            .map_or_else(|| format!("number-{}", number + 1), |name| name.trim_matches(['{', '}']).into());
        let value = values::resolve(&written, &Default::default(), &format!("the secret {name}"))?;
        if value.len() < MIN_NAMED_SECRET {
            return Err(Error::Usage(format!(
                "the secret {name} has under {MIN_NAMED_SECRET} characters, so masking it would mangle ordinary text"
            )));
        }
        secrets.add(&name, &value);
    }
    Ok(secrets)
}

pub(crate) fn environment(
    home: &Home,
    mut secrets: Secrets,
    settings: &Settings,
    launch: &Launch,
    past: &Past,
) -> Result<Environment> {
    for path in crate::server::token_paths(home) {
        let token = std::fs::read_to_string(path).unwrap_or_default();
        Secrets::looks_real(token.trim()).then(|| secrets.add("server-token", token.trim()));
    }
    home.shared.secrets.iter().for_each(|(name, secret)| secrets.add(name, secret));
    let wanted = settings.is_sandboxed(launch);
    let sandbox = wanted.then(|| sandbox(home, &secrets, settings, launch, past)).transpose()?;
    Ok(Environment { secrets, sandbox, launcher: settings.shell_launcher.clone(), has_rivals: home.shared.has_rivals })
}

/// Where sandboxed commands are told to put temporary files. It works even if the state folder is under `/tmp`.
pub(crate) fn temporary_folder(past: &Past) -> PathBuf {
    std::env::temp_dir().join(format!("oncely-{}", past.id))
}

/// Where sandboxed tools may write.
pub(crate) fn writable(cwd: &Path, settings: &Settings) -> Vec<PathBuf> {
    let usual = [cwd.into(), std::env::temp_dir(), "/tmp".into(), "/var/tmp".into()];
    usual.into_iter().chain(settings.sandbox.writable.iter().map(|path| locate(cwd, path))).collect()
}

fn sandbox(home: &Home, secrets: &Secrets, settings: &Settings, launch: &Launch, past: &Past) -> Result<Sandbox> {
    let (hidden, temporary) =
        (vec![home.folder.clone(), home.sessions()?, past.folder.clone()], temporary_folder(past));
    let hidden: Vec<_> = hidden.into_iter().filter(|folder| *folder != std::env::temp_dir()).collect();
    let [_, archive] = oncely_engine::folders(&past.folder, past.id);
    // Landlock can only name what exists.
    for folder in hidden.iter().chain([&temporary, &archive]) {
        create_private_folder(folder).map_err(Error::io(format_args!("create {}", folder.display())))?;
    }
    let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.into());
    if let Some(state) =
        hidden.iter().find(|state| real(state).starts_with(real(&past.cwd)) || real(&past.cwd).starts_with(real(state)))
    {
        let state = state.display();
        return Err(Error::Usage(format!(
            "the sandbox cannot part the workspace from Oncely's state in {state}; work in another folder, or move ONCELY_HOME"
        )));
    }
    let holds_a_secret = |value: &std::ffi::OsStr| *secrets.mask(value.as_encoded_bytes()) != *value.as_encoded_bytes();
    let sandbox = Sandbox {
        writable: writable(&past.cwd, settings).into_iter().chain([temporary]).collect(),
        hidden: hidden.into_iter().chain(settings.sandbox.hidden.iter().map(|path| locate(&past.cwd, path))).collect(),
        readable: vec![archive, home.folder.join("skills"), home.folder.join("packages"), home.folder.join("plugins")],
        hidden_variables: std::env::vars_os()
            .filter(|(_, value)| holds_a_secret(value))
            .filter_map(|(name, _)| name.into_string().ok())
            .collect(),
        no_tcp: launch.no_tcp || settings.sandbox.no_tcp,
    };
    sandbox.run(|| ()).map_err(|error| {
        Error::Usage(format!("the sandbox cannot be enforced, so nothing was run: {error}. Use a container instead"))
    })?;
    Ok(sandbox)
}
