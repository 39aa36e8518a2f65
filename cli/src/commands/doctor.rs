//! `oncely doctor` and `--list-models`. Neither contacts a provider.

use std::fmt::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use oncely_engine::store::create_private_folder;
use oncely_engine::{Status, Uuid};

use crate::args::Launch;
use crate::assemble::{Past, assemble};
use crate::config::Home;
use crate::config::models::Models;
use crate::config::settings::Settings;
use crate::{Error, Result, places, text};

const LOW_SPACE: u64 = 256 << 20;

pub(super) fn list_models(home: &Home, query: &str) -> Result<()> {
    let models = Models::load(home)?;
    let mut names = if query.is_empty() {
        models.usable()
    } else {
        models.providers().into_iter().flat_map(|provider| models.of(provider)).collect()
    };
    names.retain(|name| {
        query.split_whitespace().all(|word| name.to_string().to_lowercase().contains(&word.to_lowercase()))
    });
    if names.is_empty() {
        return Err(if query.is_empty() { models.default(None).err() } else { None }
            .unwrap_or(Error::Usage(format!("no model matches `{query}`"))));
    }
    let width = names.iter().map(|name| name.to_string().len()).max().unwrap_or(0);
    let mut table = format!("{:width$}  {:>8}  {:>7}  {:>13}  NOTES\n", "MODEL", "CONTEXT", "OUTPUT", "$/M IN/OUT");
    for name in &names {
        match models.describe(name).map(|endpoint| endpoint.info) {
            Ok(info) => {
                let price =
                    info.prices.first().map_or("-".into(), |(_, price)| format!("{}/{}", price.input, price.output));
                let notes = [
                    (info.reasoning, "thinking"),
                    (info.images, "images"),
                    (!models.is_usable(&name.provider), "no key"),
                ];
                let notes: Vec<_> = notes.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note).collect();
                writeln!(
                    table,
                    "{name:width$}  {:>8}  {:>7}  {price:>13}  {}",
                    info.context_window,
                    info.max_tokens,
                    notes.join(", ")
                )
            }
            Err(error) => writeln!(table, "{name:width$}  {error}"),
        }
        .ok();
    }
    text::print(text::safe(&table))
}

#[derive(Default)]
struct Findings {
    lines: String,
    problems: usize,
}

impl Findings {
    fn add(&mut self, mark: &str, finding: impl std::fmt::Display) {
        writeln!(self.lines, "{mark:7} {finding}").ok();
    }

    fn check(&mut self, result: Result<String>) {
        self.problems += usize::from(result.is_err());
        match result {
            Ok(finding) => self.add("ok", finding),
            Err(problem) => self.add("PROBLEM", problem),
        }
    }
}

pub(super) async fn run(home: &Home) -> Result<()> {
    let mut findings = Findings::default();
    let settings = Settings::load(home, &home.cwd, &Launch::default());
    let unknown: Vec<_> =
        settings.iter().flat_map(|settings| settings.other.keys()).filter(|key| *key != "$schema").cloned().collect();
    let shell = settings.as_ref().ok().and_then(|settings| settings.shell_path.clone()).unwrap_or("bash".into());
    let launcher = settings.as_ref().map(|settings| settings.shell_launcher.clone()).unwrap_or_default();
    let configured = settings.is_ok();
    findings.check(settings.map(|_| format!("settings in {}", home.folder.display())));
    if !unknown.is_empty() {
        findings.add("note", format_args!("settings.json: not used: {}", unknown.join(", ")));
    }
    match Models::load(home) {
        Ok(models) if configured => check_models(home, &models, &mut findings).await,
        loaded => findings.check(loaded.map(|_| "models.json".into())),
    }
    findings.check(check_shell(launcher, crate::assemble::shell(&home.cwd, &shell)));
    if let Ok(folder) = home.sessions() {
        findings.check(check_folder(&folder));
        check_sessions(home, &mut findings)?;
    }
    text::print(text::safe(&findings.lines))?;
    if findings.problems == 0 {
        Ok(())
    } else {
        Err(Error::Usage(format!("found {}", text::count(findings.problems, "problem"))))
    }
}

async fn check_models(home: &Home, models: &Models, findings: &mut Findings) {
    for provider in models.providers() {
        if let Ok(Some((_, source))) = models.key_source(provider) {
            findings.check(models.key(provider).map(|_| format!("a key for {provider}, from {source}")));
        }
        if let Some(problem) = models.of(provider).iter().find_map(|name| models.describe(name).err()) {
            findings.check(Err(problem));
        }
        models.unhonoured(provider).filter(|_| models.is_own(provider)).inspect(|note| findings.add("note", note));
    }
    let past = Past { id: Uuid::nil(), cwd: home.cwd.clone(), folder: std::env::temp_dir(), ..Past::default() };
    let assembled = assemble(home, &Launch::default(), &Default::default(), &past).await;
    assembled.iter().flat_map(|assembly| &assembly.left_out).for_each(|note| findings.add("note", note));
    findings.check(assembled.map(|assembly| format!("the default model is {}", assembly.endpoint.info.id)));
    let auth = home.folder.join("auth.json");
    if is_shared(&auth) {
        findings.check(Err(Error::Usage(format!("others can read {0}; run: chmod 600 {0}", auth.display()))));
    }
}

fn is_shared(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| metadata.permissions().mode() & 0o077 != 0)
}

fn check_folder(folder: &Path) -> Result<String> {
    let name = folder.display();
    let probe = || {
        create_private_folder(folder)?;
        let file = tempfile::tempfile_in(folder)?;
        file.lock().and_then(|()| std::io::Write::write_all(&mut &file, &[0; 4096])).and_then(|()| file.sync_data())?;
        Ok(rustix::fs::fstatvfs(&file).map(|space| space.f_bavail * space.f_frsize)?)
    };
    match probe().map_err(Error::io(format_args!("write, lock and sync a file in {name}")))? {
        free if free < LOW_SPACE => {
            Err(Error::Usage(format!("{name} has only {} MiB free; free some space", free >> 20)))
        }
        _ if is_shared(folder) => Err(Error::Usage(format!("others can list {name}; run: chmod 700 {name}"))),
        free => Ok(format!("the state folder {name} locks and syncs, with {} GiB free", free >> 30)),
    }
}

fn check_sessions(home: &Home, findings: &mut Findings) -> Result<()> {
    let (listed, problems) = places::list(&places::stores(home, true)?);
    findings.add("ok", text::count(listed.len(), "session"));
    problems.into_iter().for_each(|problem| findings.check(Err(problem)));
    for session in listed
        .iter()
        .filter(|session| !session.driven && !matches!(session.listing.status, Status::New | Status::Ended(_)))
    {
        let (name, status) =
            (places::handle(home, &session.listing.header), text::status_word(&session.listing.status, false));
        findings.add("note", format_args!("{name} is {status}; see `oncely audit {name}`"));
    }
    Ok(())
}

fn check_shell(launcher: Vec<String>, shell: std::path::PathBuf) -> Result<String> {
    let words: Vec<_> = launcher.into_iter().map(Into::into).chain([shell]).collect();
    let name = format!("the shell {}", words[0].display());
    let ran = std::process::Command::new(&words[0]).args(&words[1..]).args(["-c", "true"]).status();
    match ran.map_err(Error::io(format_args!("run {name}")))? {
        status if status.success() => Ok(name),
        status => Err(Error::Failed(format!("{name} ended with {status}"))),
    }
}
