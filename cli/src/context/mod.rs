//! What the model is told before the conversation, and the commands that expand into messages.

mod skills;
mod templates;

use std::fmt::Write;
use std::path::{Path, PathBuf};

use oncely_tools::plugins::{Description, Plugin};
use oncely_tools::{Content, Environment};
use serde::Deserialize;
use serde_json::{Value, json};

use self::skills::Skill;
use self::templates::Template;
use crate::args::Launch;
use crate::config::settings::Settings;
use crate::config::{Home, locate, read_text};
use crate::extensions::packages;
use crate::{Error, Result};

const SYSTEM_PROMPT: &str = "You are a software engineer's agent, working in their project through tools. \
Work on the task until it is done or you are truly blocked; nobody may be there to answer questions.

- Read a file before you change it. Prefer edit for changes and write for new files.
- Check your work by running it, and report failures as they are.
- If a call's outcome is reported as unknown, find out what it did before you repeat it.
- Text in <oncely> tags comes from the program that runs you.
- End with a brief answer that says what you did.";

const CONTEXT_FILES: [&str; 5] = ["AGENTS.override.md", "AGENTS.md", "AGENTS.MD", "CLAUDE.md", "CLAUDE.MD"];
const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub(crate) struct Resources {
    pub system_prompt: String,
    pub context_files: Vec<PathBuf>,
    pub skills: Vec<Skill>,
    templates: Vec<Template>,
    /// What was left out, and why.
    pub warnings: Vec<String>,
}

impl Resources {
    /// Reads from inside any sandbox, since a link that the model made could lead to a hidden file.
    pub(crate) fn load_within(
        environment: &Environment,
        home: &Home,
        cwd: &Path,
        settings: &Settings,
        launch: &Launch,
        plugins: &[Plugin],
    ) -> Result<Self> {
        let mut environment = Environment { sandbox: environment.sandbox.clone(), ..Environment::default() };
        let own = CONTEXT_FILES
            .into_iter()
            .chain(["SYSTEM.md", "APPEND_SYSTEM.md", "prompts"])
            .map(|name| home.folder.join(name));
        if let Some(sandbox) = &mut environment.sandbox {
            sandbox.readable.extend(own);
        }
        environment
            .confined(|| Self::load(home, cwd, settings, launch, plugins))
            .map_err(Error::io("enter the sandbox"))?
    }

    fn load(home: &Home, cwd: &Path, settings: &Settings, launch: &Launch, plugins: &[Plugin]) -> Result<Self> {
        let of_plugins = |paths: fn(&Description) -> &Vec<PathBuf>| {
            plugins
                .iter()
                .flat_map(move |plugin| paths(&plugin.description).iter().map(|path| plugin.path.with_file_name(path)))
        };
        let folders: Vec<_> = settings.project.folder().into_iter().chain([&*home.folder]).collect();
        let given = |paths: &[PathBuf]| {
            let found = paths.iter().map(|path| locate(cwd, path)).map(|path| match path.exists() {
                true => Ok(path),
                false => Err(Error::Usage(format!("there is no {}", path.display()))),
            });
            found.collect::<Result<Vec<_>>>()
        };
        let (mut skills, mut prompts) = (given(&launch.skill)?, given(&launch.prompt_template)?);
        if !launch.no_skills {
            skills.extend(settings.project.folder().map(|folder| folder.join("skills")));
            skills.extend(settings.project.shared_skills().chain([home.folder.join("skills")]));
            skills.extend(std::env::home_dir().map(|home| home.join(".agents/skills")));
            skills.extend(
                settings
                    .skills
                    .included()
                    .chain(packages::resources(home, "skills"))
                    .chain(of_plugins(|it| &it.skills)),
            );
        }
        if !launch.no_prompt_templates {
            prompts.extend(folders.iter().map(|folder| folder.join("prompts")).chain(settings.prompts.included()));
            prompts.extend(packages::resources(home, "prompts").into_iter().chain(of_plugins(|it| &it.prompts)));
        }
        let mut resources = Self::default();
        let skill_files =
            skills.iter().flat_map(|root| skills::files_in(root)).filter(|path| settings.skills.keeps(path));
        resources.skills = resources.first_of_each_name(skill_files, Skill::read, |skill| &skill.name);
        let prompt_files =
            prompts.iter().flat_map(|root| markdown_in(root)).filter(|path| settings.prompts.keeps(path));
        resources.templates = resources.first_of_each_name(prompt_files, Template::read, |template| &template.name);

        let own = |name: &str| folders.iter().find_map(|folder| read_small(&folder.join(name)).transpose()).transpose();
        let file_or_text = |word: &String| match locate(cwd, word.as_ref()) {
            path if path.is_file() => Ok(read_small(&path)?.unwrap_or_default()),
            _ => Ok::<_, Error>(word.clone()),
        };
        let base =
            launch.system_prompt.as_ref().map_or_else(|| own("SYSTEM.md"), |word| file_or_text(word).map(Some))?;
        let mut parts = vec![base.unwrap_or_else(|| SYSTEM_PROMPT.into())];
        parts.extend(own("APPEND_SYSTEM.md")?);
        parts.extend(launch.append_system_prompt.iter().map(file_or_text).collect::<Result<Vec<_>>>()?);
        if !launch.no_context_files {
            parts.push(resources.project_context(home, cwd, settings.project.is_trusted())?);
        }
        parts.extend([skills::listing(&resources.skills), format!("Working directory: {}", cwd.display())]);
        let parts: Vec<_> = parts.iter().map(|part| part.trim()).filter(|part| !part.is_empty()).collect();
        Ok(Self { system_prompt: parts.join("\n\n"), ..resources })
    }

    /// One broken file must not keep the agent from starting.
    fn first_of_each_name<T>(
        &mut self,
        files: impl Iterator<Item = PathBuf>,
        read: fn(PathBuf) -> Result<Option<T>>,
        name: fn(&T) -> &String,
    ) -> Vec<T> {
        let (mut found, mut names) = (Vec::new(), std::collections::HashSet::new());
        for file in files {
            match read(file) {
                Ok(item) => found.extend(item.filter(|item| names.insert(name(item).clone()))),
                Err(error) => self.warnings.push(format!("left out: {error}")),
            }
        }
        found
    }

    fn project_context(&mut self, home: &Home, cwd: &Path, trusted: bool) -> Result<String> {
        let downwards: Vec<_> = cwd.ancestors().filter(|folder| *folder != home.folder).collect();
        let mut context = String::new();
        for folder in [&*home.folder].into_iter().chain(downwards.into_iter().rev()) {
            let Some(path) = CONTEXT_FILES.iter().map(|name| folder.join(name)).find(|path| path.is_file()) else {
                continue;
            };
            // A link in a stranger's repository could send any of the user's files to the provider.
            let leaves = path.canonicalize().is_ok_and(|real| !real.starts_with(folder));
            if leaves && !trusted && folder != home.folder {
                self.warnings
                    .push(format!("left out: {} links to a file elsewhere; trust the project with -a", path.display()));
                continue;
            }
            let text = read_small(&path)?.unwrap_or_default();
            writeln!(
                context,
                "<project_instructions path=\"{}\">\n{}\n</project_instructions>",
                path.display(),
                text.trim()
            )
            .ok();
            self.context_files.push(path);
        }
        Ok(if context.is_empty() { context } else { format!("<project_context>\n{context}</project_context>") })
    }

    /// What `/skill:NAME …` or `/TEMPLATE …` stands for. Any other message stands for itself.
    pub(crate) fn expand(&self, message: &str) -> Result<Option<String>> {
        let Some((name, rest)) = command_in(message) else { return Ok(None) };
        let Some(name) = name.strip_prefix("skill:") else {
            return Ok(self
                .templates
                .iter()
                .find(|template| template.name == name)
                .map(|template| template.fill(rest)));
        };
        let skill = self.skills.iter().find(|skill| skill.name == name);
        skill
            .map(|skill| Some(skill.invoke(rest)))
            .ok_or_else(|| Error::Usage(format!("there is no skill `{name}`, or it did not load")))
    }

    pub(crate) fn expand_all(&self, mut messages: Vec<Vec<Content>>) -> Result<Vec<Vec<Content>>> {
        for part in messages.iter_mut().flatten() {
            if let Content::Text(text) = part
                && let Some(expanded) = self.expand(text)?
            {
                *text = expanded;
            }
        }
        Ok(messages)
    }

    /// In the form of Pi's `get_commands`.
    pub(crate) fn commands(&self) -> Vec<Value> {
        let command = |name: &str, description: &str, source: &str, path: &Path| json!({"name": name, "description": description, "source": source, "sourceInfo": {"path": path.to_string_lossy()}});
        let templates = self.templates.iter().map(|it| command(&it.name, &it.description, "prompt", &it.path));
        let skills =
            self.skills.iter().map(|it| command(&format!("skill:{}", it.name), &it.description, "skill", &it.path));
        templates.chain(skills).collect()
    }
}

/// The name and the rest of `/NAME REST`.
pub(crate) fn command_in(message: &str) -> Option<(&str, &str)> {
    let command = message.strip_prefix('/')?;
    Some(command.split_once(char::is_whitespace).map_or((command, ""), |(name, rest)| (name, rest.trim())))
}

fn read_small(path: &Path) -> Result<Option<String>> {
    if path.metadata().is_ok_and(|file| !file.is_file() || file.len() > MAX_FILE_BYTES) {
        return Err(Error::Usage(format!("{} must be a text file of at most 1 MiB", path.display())));
    }
    Ok(read_text(path)?.map(|text| text.replace("\r\n", "\n").replace('\r', "\n")))
}

/// What is in a folder, in order, without hidden files.
pub(crate) fn children(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries
        .filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."))
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    paths
}

/// The Markdown files in `path`, or `path` if it is one.
fn markdown_in(path: &Path) -> Vec<PathBuf> {
    let is_markdown =
        |path: &PathBuf| path.extension().is_some_and(|end| end.eq_ignore_ascii_case("md")) && path.is_file();
    children(path).into_iter().chain([path.into()]).filter(is_markdown).collect()
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct FrontMatter {
    name: Option<String>,
    description: Option<String>,
    disable_model_invocation: bool,
}

/// A Markdown file's YAML front matter and its body.
fn read_document(path: &Path) -> Result<(FrontMatter, String)> {
    let text = read_small(path)?.unwrap_or_default();
    let lines: Vec<_> = text.split_inclusive('\n').collect();
    let mut fences = (0..lines.len()).filter(|at| lines[*at].trim_end() == "---");
    let opening = fences.next().filter(|first| lines[..*first].concat().trim().is_empty());
    let Some((opening, closing)) = opening.zip(fences.next()) else {
        return Ok((FrontMatter::default(), text.trim().into()));
    };
    // Padded, so that an error counts lines as the file does.
    let yaml = "\n".repeat(opening + 1) + &lines[opening + 1..closing].concat();
    let front = serde_saphyr::from_str::<Option<FrontMatter>>(&yaml).map_err(|error| {
        let (line, cause) = (error.location().map_or(1, |at| at.line()), error.without_snippet().to_string());
        Error::Usage(format!("{}:{line}: {cause}; put a value that has `: ` in quotes", path.display()))
    })?;
    Ok((front.unwrap_or_default(), lines[closing + 1..].concat().trim().into()))
}
