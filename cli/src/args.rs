//! The command surface.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};
use oncely_engine::{Millis, OnDoubt, Rule, Thinking};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::commands::{audit, control, export, import, inspect, remove, resume, sessions, undo, verify};

/// Pi's short flags of more than one letter, which clap cannot express.
const LONG_SHORTS: [(&str, &str); 8] = [
    ("-xt", "--exclude-tools"),
    ("-nt", "--no-tools"),
    ("-nbt", "--no-builtin-tools"),
    ("-nc", "--no-context-files"),
    ("-na", "--no-approve"),
    ("-ns", "--no-skills"),
    ("-np", "--no-prompt-templates"),
    ("-ne", "--no-extensions"),
];

const EXIT_CODES: &str = "Exit codes: 0 done, 1 failed, 2 usage or configuration, 3 held for a person, 4 limit reached,\n\
    5 owned by another process, 6 store damaged or not writable, 130 cancelled, 143 suspended.";

/// An agent that can be killed anywhere and resumed, with each side effect done once.
#[derive(Parser)]
#[command(name = "oncely", version, disable_version_flag = true, args_conflicts_with_subcommands = true, after_help = EXIT_CODES)]
#[command(disable_help_subcommand = true)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub prompt: Prompting,
    /// Keep sessions here instead of in $ONCELY_HOME/sessions
    #[arg(long, global = true, value_name = "DIR")]
    pub session_dir: Option<PathBuf>,
    /// Keep configuration and state here instead of in $ONCELY_HOME
    #[arg(long, global = true, value_name = "DIR")]
    pub agent_dir: Option<PathBuf>,
    /// Print the version
    #[arg(short = 'v', short_alias = 'V', long, action = clap::ArgAction::Version)]
    version: (),
}

#[derive(Subcommand)]
#[command(defer = true)]
pub(crate) enum Command {
    /// Go on with an interrupted run, or print a finished run's answer
    Resume(resume::Resume),
    /// List sessions
    Sessions(sessions::Sessions),
    /// Print a session's conversation
    Show(inspect::Show),
    /// Follow a running session
    Watch(inspect::Watch),
    /// Send a message to a running session
    Steer(control::Steer),
    /// Cancel a session's run and end its command
    Abort(control::Abort),
    /// List what a session's tool calls did
    Audit(audit::Audit),
    /// Check a session's records against their hash chain
    Verify(verify::Verify),
    /// Settle a call that is in doubt, and go on
    Resolve(control::Resolve),
    /// Allow a call that waits for approval, and go on
    Approve(control::Reply),
    /// Refuse a call that waits for approval, and go on
    Deny(control::Reply),
    /// Put files back as they were before a call
    Undo(undo::Undo),
    /// Write a session as a bundle or a report
    Export(export::Export),
    /// Bring in sessions from elsewhere
    Import(import::Import),
    /// Delete sessions
    Rm(remove::Remove),
    /// Run many sessions behind an HTTP API and a web page
    Serve(crate::server::Serve),
    /// Open the terminal on a server's session
    Attach(crate::terminal::remote::Attach),
    /// Be an editor's agent, in the Agent Client Protocol
    Acp(Launch),
    /// Run sessions that Temporal hands out
    Worker(crate::server::HostFlags),
    /// Install a package of skills, templates, themes and plugins
    Install {
        /// A folder, a git URL with an optional @REF, or npm:NAME[@VERSION]
        source: String,
    },
    /// Remove a package
    Remove {
        /// Its name in `oncely list`
        name: String,
    },
    /// List the installed packages
    List {
        /// One JSON object per line
        #[arg(long)]
        json: bool,
    },
    /// Check the configuration, keys and state folder
    Doctor,
    /// Kill a job in the middle and resume it; needs no key
    Demo,
    /// Print the completions for a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Print the man page
    Man,
}

#[derive(Args, Default)]
pub(crate) struct Prompting {
    /// Messages, each a prompt of its own. @FILE adds a file to the first, and @- waits for stdin
    #[arg(value_name = "MESSAGE")]
    pub words: Vec<String>,
    /// Print the answer and exit
    #[arg(short, long)]
    pub print: bool,
    /// Continue this folder's newest session
    #[arg(short = 'c', long = "continue", group = "which", help_heading = "Session")]
    pub newest: bool,
    /// Continue this session: a name, the start of an id, or a path
    #[arg(long, group = "which", help_heading = "Session")]
    pub session: Option<String>,
    /// Open or create this folder's session of this name. The same prompt again resumes an unfinished run
    #[arg(long, group = "which", value_name = "NAME", help_heading = "Session")]
    pub session_id: Option<String>,
    /// Choose a session from a list
    #[arg(short = 'r', long = "resume", group = "which", help_heading = "Session")]
    pub pick: bool,
    /// Go on in a copy of this session
    #[arg(long, value_name = "SESSION", conflicts_with_all = ["newest", "session", "pick", "no_session", "request_id"], help_heading = "Session")]
    pub fork: Option<String>,
    /// Give the session a name
    #[arg(short, long, help_heading = "Session")]
    pub name: Option<String>,
    /// Keep nothing on disk, and so survive no crash
    #[arg(long, group = "which", conflicts_with_all = ["request_id", "detach"], help_heading = "Session")]
    pub no_session: bool,
    /// Submit at most once per KEY: a repeat resumes, or prints the stored answer
    #[arg(long, value_name = "KEY", help_heading = "Session")]
    pub request_id: Option<String>,
    /// Write this session as an HTML report, to the file that follows
    #[arg(long, value_name = "SESSION")]
    pub export: Option<String>,
    /// List the models that can be used, or all that match QUERY
    #[arg(long, value_name = "QUERY", num_args = 0..=1, default_missing_value = "")]
    pub list_models: Option<String>,
    #[command(flatten)]
    pub run: RunFlags,
}

/// Flags of every command that drives a run.
#[derive(Args, Clone, Default)]
pub(crate) struct RunFlags {
    /// What to write to stdout
    #[arg(long, value_enum, default_value_t)]
    pub mode: Mode,
    /// Store the work, leave it to a background process and return
    #[arg(long)]
    pub detach: bool,
    /// Set in the process that `--detach` starts
    #[arg(long, hide = true)]
    pub detached: bool,
    /// Accepted for Pi's sake: Oncely only ever contacts the endpoints that you configure
    #[arg(long, hide = true)]
    pub offline: bool,
    /// The provider's key, in place of auth.json, models.json and the environment
    #[arg(long, value_name = "KEY", help_heading = "Model")]
    pub api_key: Option<String>,
    #[command(flatten)]
    pub launch: Launch,
}

#[derive(ValueEnum, Clone, Copy, Default, PartialEq)]
pub(crate) enum Mode {
    /// The answer
    #[default]
    Text,
    /// One JSON event per line
    Json,
    /// Take JSON commands on stdin, and answer with responses and events
    Rpc,
}

/// The flags that a run keeps across `resume`. They are journaled as JSON under these names.
#[derive(Args, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Launch {
    /// The model, as [PROVIDER/]ID[:THINKING]. A part of the id will do
    #[arg(long, help_heading = "Model")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// The provider of --model
    #[arg(long, requires = "model", help_heading = "Model")]
    #[serde(skip)]
    pub provider: Option<String>,
    /// off, minimal, low, medium, high, xhigh or max
    #[arg(long, value_name = "LEVEL", value_parser = named::<Thinking>, help_heading = "Model")]
    pub thinking: Option<Thinking>,
    /// The models to cycle through (* matches any text)
    #[arg(long, value_name = "PATTERNS", value_delimiter = ',', help_heading = "Model")]
    pub models: Vec<String>,
    /// Models to turn to while the chosen one is failing
    #[arg(long, value_name = "MODELS", value_delimiter = ',', help_heading = "Model")]
    pub fallback: Vec<String>,
    /// Offer only these tools (* matches any text), or change the default set with +NAME and -NAME
    #[arg(
        short,
        long,
        value_name = "NAMES",
        value_delimiter = ',',
        allow_hyphen_values = true,
        help_heading = "Tools"
    )]
    pub tools: Vec<String>,
    /// Leave these tools out
    #[arg(long, value_name = "NAMES", value_delimiter = ',', help_heading = "Tools")]
    pub exclude_tools: Vec<String>,
    /// Offer no tools
    #[arg(long, help_heading = "Tools")]
    pub no_tools: bool,
    /// Offer only tools from plugins and MCP servers
    #[arg(long, help_heading = "Tools")]
    pub no_builtin_tools: bool,
    /// Offer only tools that change nothing
    #[arg(long, help_heading = "Tools")]
    pub read_only: bool,
    /// Run calls that match TOOL or TOOL(PATTERN), despite a wider rule
    #[arg(long, value_name = "RULE", help_heading = "Tools")]
    pub allow: Vec<Rule>,
    /// Hold the run for approval before calls that match
    #[arg(long, value_name = "RULE", help_heading = "Tools")]
    pub ask: Vec<Rule>,
    /// Refuse calls that match
    #[arg(long, value_name = "RULE", help_heading = "Tools")]
    pub deny: Vec<Rule>,
    /// Record which workspace files each command changes, for audit and undo
    #[arg(long, help_heading = "Tools")]
    pub track: bool,
    /// Confine the tools' writes to the workspace and temporary folders, and hide Oncely's state and keys
    #[arg(long, help_heading = "Tools")]
    pub sandbox: bool,
    /// --sandbox, and no TCP for the tools
    #[arg(long, help_heading = "Tools")]
    pub no_tcp: bool,
    /// Mask the value of this environment variable too
    #[arg(long, value_name = "VARIABLE", help_heading = "Tools")]
    pub secret: Vec<String>,
    /// When a call's outcome cannot be proved: `check` has the model look first where it can, `hold` always waits for you
    #[arg(long, value_name = "check|hold", value_parser = named::<OnDoubt>, help_heading = "Tools")]
    pub on_doubt: Option<OnDoubt>,
    /// Stop the run once it has cost this many US dollars
    #[arg(long, value_name = "USD", value_parser = dollars, help_heading = "Limits")]
    pub max_cost: Option<f64>,
    /// Stop it once it has used this many tokens
    #[arg(long, value_name = "N", help_heading = "Limits")]
    pub max_tokens: Option<u64>,
    /// Stop it after this many replies of the model
    #[arg(long, value_name = "N", help_heading = "Limits")]
    pub max_steps: Option<u64>,
    /// Stop it once it has run this long, such as 90s, 45m or 2d
    #[arg(long, value_name = "TIME", value_parser = span, help_heading = "Limits")]
    pub max_time: Option<Millis>,
    /// Stop it after this many repeats of the same calls with the same results; 0 for never [default: 10]
    #[arg(long, value_name = "N", help_heading = "Limits")]
    pub max_repeats: Option<u32>,
    /// Run this shell command when the run is held, has failed or is done
    #[arg(long, value_name = "COMMAND")]
    pub notify: Option<String>,
    /// Use this file or text in place of the system prompt
    #[arg(long, value_name = "FILE|TEXT", help_heading = "Context")]
    pub system_prompt: Option<String>,
    /// Add this file or text to the system prompt
    #[arg(long, value_name = "FILE|TEXT", help_heading = "Context")]
    pub append_system_prompt: Vec<String>,
    /// Leave out AGENTS.md and CLAUDE.md
    #[arg(long, help_heading = "Context")]
    pub no_context_files: bool,
    /// Load this skill, or the skills in this folder
    #[arg(long, value_name = "PATH", help_heading = "Context")]
    pub skill: Vec<PathBuf>,
    /// Load no skills but those of --skill
    #[arg(long, help_heading = "Context")]
    pub no_skills: bool,
    /// Load this prompt template, or those in this folder
    #[arg(long, value_name = "PATH", help_heading = "Context")]
    pub prompt_template: Vec<PathBuf>,
    /// Load no templates but those of --prompt-template
    #[arg(long, help_heading = "Context")]
    pub no_prompt_templates: bool,
    /// Load this plugin
    #[arg(short, long, value_name = "PATH", help_heading = "Tools")]
    pub extension: Vec<PathBuf>,
    /// Load no plugins but those of --extension
    #[arg(long, help_heading = "Tools")]
    pub no_extensions: bool,
    /// Connect to no MCP server
    #[arg(long, help_heading = "Tools")]
    pub no_mcp: bool,
    /// Trust this project's own settings and resources, this once
    #[arg(short, long, help_heading = "Context")]
    pub approve: bool,
    /// Leave this project's own settings and resources out
    #[arg(long, conflicts_with = "approve", help_heading = "Context")]
    pub no_approve: bool,
    /// Settings that were changed for this session alone.
    #[arg(skip)]
    pub settings: Value,
}

impl Launch {
    /// The flags that were given, as JSON.
    pub(crate) fn stored(&self) -> serde_json::Map<String, Value> {
        let Ok(Value::Object(mut flags)) = serde_json::to_value(self) else { unreachable!("a struct is an object") };
        flags.retain(|_, value| !(value.is_null() || *value == false || value.as_array().is_some_and(Vec::is_empty)));
        flags
    }

    /// A host's flags on top of a session's `own`, which alone choose its model.
    pub(crate) fn for_session(&self, own: Self) -> Self {
        let mut flags = self.over(&Value::from(own.stored()).to_string());
        flags.thinking = own.thinking.or(self.thinking);
        if own.model.is_some() {
            (flags.provider, flags.model) = (None, own.model);
        }
        flags
    }

    /// These flags on top of those that the run began with. Policy rules add up, so that none is lost by accident.
    pub(crate) fn over(&self, stored: &str) -> Self {
        let earlier: Self = serde_json::from_str(stored).unwrap_or_default();
        let mut flags = earlier.stored();
        flags.extend(self.stored());
        let both = |earlier: &[Rule], now: &[Rule]| {
            earlier.iter().filter(|rule| !now.contains(rule)).chain(now).cloned().collect()
        };
        Self {
            provider: self.provider.clone(),
            allow: both(&earlier.allow, &self.allow),
            ask: both(&earlier.ask, &self.ask),
            deny: both(&earlier.deny, &self.deny),
            ..serde_json::from_value(flags.into()).expect("it was just encoded")
        }
    }
}

impl Cli {
    pub(crate) fn from_env() -> Self {
        let mut in_flags = true;
        Self::parse_from(std::env::args_os().map(|word| {
            in_flags &= word != "--";
            LONG_SHORTS
                .iter()
                .find(|(short, _)| in_flags && word == *short)
                .map_or(word, |(_, long)| OsString::from(long))
        }))
    }

    /// Whether the command runs many sessions at once.
    pub(crate) fn is_host(&self) -> bool {
        matches!(self.command, Some(Command::Serve(_) | Command::Worker(_)))
    }

    pub(crate) fn run_flags(&self) -> Option<&RunFlags> {
        match &self.command {
            None => Some(&self.prompt.run),
            Some(Command::Resume(resume)) => Some(&resume.run),
            Some(Command::Resolve(control::Resolve { reply, .. }) | Command::Approve(reply) | Command::Deny(reply)) => {
                Some(&reply.run)
            }
            Some(_) => None,
        }
    }
}

/// A value under the name that it has in JSON.
pub(crate) fn named<T: serde::de::DeserializeOwned>(name: &str) -> Result<T, serde_json::Error> {
    serde_json::from_value(name.into())
}

fn dollars(text: &str) -> Result<f64, &'static str> {
    let amount = text.trim().trim_start_matches('$').parse::<f64>().ok();
    amount.filter(|amount| amount.is_finite() && *amount >= 0.0).ok_or("write an amount in US dollars, such as 2.50")
}

/// A length of time. A bare number is seconds.
pub(crate) fn span(text: &str) -> Result<Millis, &'static str> {
    let seconds =
        text.trim().parse::<f64>().ok().and_then(|seconds| std::time::Duration::try_from_secs_f64(seconds).ok());
    let spelled = || {
        text.trim()
            .parse::<jiff::Span>()
            .ok()?
            .to_duration(jiff::SpanRelativeTo::days_are_24_hours())
            .ok()?
            .try_into()
            .ok()
    };
    let millis = seconds.or_else(spelled).and_then(|duration| duration.as_millis().try_into().ok());
    millis.ok_or("write a length of time, such as 90s, 45m, 1h30m or 2d")
}
