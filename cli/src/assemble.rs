//! From flags, settings and a session's own past to an agent.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use oncely_engine::http::Endpoint;
use oncely_engine::{Agent, Millis, ModelChoice, Rules, State, Store, Thinking, Uuid, glob};
use oncely_tools::plugins::Plugin;
use oncely_tools::{Bash, Effect, Environment, Secrets, Tool, Tracked, edit, find, grep, ls, read, write};

use crate::args::Launch;
use crate::config::models::{Models, Name, is_credential, without_scheme};
use crate::config::settings::{CacheRetention, QueueMode, Settings, Timeout};
use crate::config::{Home, locate, values};
use crate::context::Resources;
use crate::extensions::mcp;
use crate::extensions::plugins::{self, Placed};
use crate::{Error, Result, environment, manual};

const DEFAULT_TOOLS: [&str; 4] = ["read", "bash", "edit", "write"];

/// What stands in for `bash` when that may not run.
const SEARCH_TOOLS: [&str; 3] = ["grep", "find", "ls"];
/// How many of the tools that [`equip`] gives are built in.
const BUILT_IN: usize = 12;

/// The key from `--api-key`. It belongs to the first provider that it is used for, and no other may see it.
#[derive(Default)]
pub(crate) struct ApiKey(pub Option<String>, pub OnceLock<String>);

impl ApiKey {
    fn for_provider(&self, provider: &str) -> Option<&str> {
        self.0.as_deref().filter(|_| self.1.get_or_init(|| provider.into()) == provider)
    }
}

/// What a session's journal says about how it was being run.
#[derive(Clone, Default)]
pub(crate) struct Past {
    pub id: Uuid,
    pub cwd: PathBuf,
    /// The folder of its store.
    pub folder: PathBuf,
    /// The store, for the content that `undo` puts back.
    pub store: Option<Store>,
    pub model: Option<ModelChoice>,
    pub rules: Arc<Rules>,
}

impl Past {
    pub(crate) fn of(state: &State, store: Store) -> Self {
        Self {
            folder: store.folder(),
            store: Some(store),
            id: state.header.id,
            cwd: state.header.cwd.clone(),
            model: state.context.model.clone(),
            rules: state.rules.clone(),
        }
    }
}

pub(crate) struct Assembly {
    pub agent: Agent,
    pub endpoint: Endpoint,
    pub thinking: Thinking,
    pub rules: Rules,
    pub notify: Option<String>,
    pub resources: Resources,
    pub plugins: Vec<Placed>,
    /// What was not loaded, and why.
    pub left_out: Vec<String>,
    /// The same, and the model's settings that have no effect.
    pub warnings: Vec<String>,
}

impl Assembly {
    /// The plugins' commands, the templates and the skills, in the form of Pi's `get_commands`.
    pub(crate) fn commands(&self) -> Vec<serde_json::Value> {
        let of_plugins = self.plugins.iter().flat_map(|Placed { plugin, .. }| {
            plugin.description.commands.iter().map(|command| {
                serde_json::json!({"name": command.name, "description": command.description, "key": command.key,
                    "source": "extension", "sourceInfo": {"path": plugin.path.to_string_lossy()}})
            })
        });
        of_plugins.chain(self.resources.commands()).collect()
    }

    pub(crate) fn plugin_with(&self, command: &str) -> Option<&Placed> {
        self.plugins.iter().find(|placed| placed.plugin.description.commands.iter().any(|own| own.name == command))
    }
}

pub(crate) async fn assemble(home: &Home, launch: &Launch, api_key: &ApiKey, past: &Past) -> Result<Assembly> {
    if !past.cwd.is_dir() {
        return Err(Error::Usage(format!(
            "the session's workspace {} is gone; put it back to go on",
            past.cwd.display()
        )));
    }
    let (settings, models) = (Settings::load(home, &past.cwd, launch)?, Models::load(home)?);
    let (name, thinking) = choose_model(&models, &settings, launch, past)?;
    let connect = |name: &Name| {
        let mut endpoint = models.endpoint(name, api_key.for_provider(&name.provider))?;
        (endpoint.proxy, endpoint.long_cache) =
            (settings.http_proxy.clone(), settings.cache_retention == CacheRetention::Long);
        endpoint.connections = home.shared.connections_to(&endpoint);
        Ok::<_, Error>(endpoint)
    };
    let endpoint = connect(&name)?;
    let mut secrets = environment::secrets(Some(&models), &settings, launch)?;
    for (header, value) in endpoint
        .headers
        .iter()
        .filter(|(header, value)| is_credential(header) && Secrets::looks_real(without_scheme(value)))
    {
        secrets.add(header, without_scheme(value));
    }
    api_key.0.iter().filter(|key| Secrets::looks_real(key)).for_each(|key| secrets.add("api-key", key));
    let plugins = plugins::all(home, &past.cwd, &settings, launch)?;
    let (mcp::Tools { tools, deferred, warnings, sign_ins }, environment) =
        equip(home, &settings, launch, past, secrets, &plugins).await?;
    let resources = Resources::load_within(&environment, home, &past.cwd, &settings, launch, &plugins)?;
    let place = |plugin| Placed { plugin, cwd: past.cwd.clone(), environment: Arc::new(environment.clone()) };
    let plugins: Vec<_> = plugins.into_iter().map(place).collect();
    let (mut agent, thinking) =
        (Agent::new(endpoint.clone()).environment(environment), endpoint.nearest_level(thinking));
    for (server, oauth) in sign_ins {
        agent = agent.changing_secrets(move |secrets| oauth.add_secrets(&server, secrets));
    }
    for pattern in if launch.fallback.is_empty() { &settings.fallback_models } else { &launch.fallback } {
        let (fallback, _) = models.find(pattern, None)?;
        agent = agent.fallback(connect(&fallback)?);
    }
    // Stored in full, so that it still means this model when the catalogue has changed.
    let launch = &Launch { model: Some(name.to_string()), thinking: Some(thinking), ..launch.clone() };
    let rules = rules(&settings, launch, past, &name);
    let offered = offered(&tools, &settings, launch, &rules, launch.no_mcp || launch.no_tools || !warnings.is_empty())?;
    let hooks = plugins.iter().filter(|placed| !placed.plugin.description.hooks.is_empty()).cloned();
    let agent = hooks
        .fold(agent, Agent::hook)
        .deferring(deferred)
        .tools(tools)
        .tools(undo_tool(past))
        .only(&offered)
        .system_prompt(&resources.system_prompt)
        .thinking(thinking)
        .rules(rules.clone());
    let untrusted = settings.project.undecided().map(|folders| {
        format!("left out {folders}, since this project is not trusted; add -a to trust it once, or -na to say no")
    });
    let left_out = untrusted.into_iter().chain(settings.warnings).chain(resources.warnings.iter().cloned());
    let left_out: Vec<_> = left_out.chain(warnings).collect();
    let warnings = left_out.iter().cloned().chain(models.unhonoured(&name.provider)).collect();
    Ok(Assembly {
        agent,
        endpoint,
        thinking,
        rules,
        notify: launch.notify.clone().or(settings.notify),
        resources,
        plugins,
        left_out,
        warnings,
    })
}

/// Whether `launch` makes an agent in the current folder, so that a host's mistakes show when it starts.
pub(crate) async fn check(home: &Home, launch: &Launch) -> Result<()> {
    let past = Past { cwd: home.cwd.clone(), folder: home.sessions()?, ..Past::default() };
    let assembly = assemble(home, launch, &ApiKey::default(), &past).await?;
    assembly.warnings.iter().filter(|warning| home.shared.is_first_time(warning)).for_each(crate::text::say);
    Ok(())
}

/// For winding a run down, which must work whatever is wrong with the configuration.
pub(crate) async fn tools_only(home: &Home, past: &Past) -> Result<Agent> {
    let launch = Launch::default().over(&past.rules.host);
    let (settings, models) = (Settings::load(home, &past.cwd, &launch).unwrap_or_default(), Models::load(home).ok());
    let secrets = environment::secrets(models.as_ref(), &settings, &launch)
        .or_else(|_| environment::secrets(models.as_ref(), &Settings::default(), &Launch::default()))?;
    // The sandbox stays, so that an undo cannot be led outside it by a link that a command left.
    let plugins = plugins::all(home, &past.cwd, &settings, &launch).unwrap_or_default();
    let (equipment, environment) =
        equip(home, &settings, &Launch { no_mcp: true, ..launch }, past, secrets, &plugins).await?;
    Ok(Agent::without_model().tools(equipment.tools).tools(undo_tool(past)).environment(environment))
}

/// Every tool, the built-in ones first, and where they act.
async fn equip(
    home: &Home,
    settings: &Settings,
    launch: &Launch,
    past: &Past,
    mut secrets: Secrets,
    plugins: &[Plugin],
) -> Result<(mcp::Tools, Environment)> {
    let (servers, mut web) = (mcp::Servers::load(home, &past.cwd, settings, launch)?, settings.web.clone());
    servers.add_secrets(&mut secrets);
    web.brave_key = web.brave_key.map(|key| values::resolve(&key, &Default::default(), "web.braveKey")).transpose()?;
    web.brave_key.iter().filter(|key| Secrets::looks_real(key)).for_each(|key| secrets.add("brave-key", key));
    let mut environment = environment::environment(home, secrets, settings, launch, past)?;
    let (mut equipment, mut tools) =
        (servers.connect(&mut environment).await, tools(home, settings, launch, past, &environment)?);
    tools.extend(web.tools().into_iter().chain(home.tools.iter().cloned()));
    for (plugin, tool) in plugins.iter().flat_map(|plugin| plugin.tools().map(move |tool| (plugin, tool))) {
        match &tool.spec().name {
            name if name == "undo" || tools.iter().any(|other| other.spec().name == *name) => {
                equipment
                    .warnings
                    .push(format!("left out the tool `{name}` of {}: another has that name", plugin.name()));
            }
            _ => tools.push(tool),
        }
    }
    equipment.tools.splice(..0, tools);
    Ok((equipment, environment))
}

fn undo_tool(past: &Past) -> Option<Arc<dyn Tool>> {
    let reader = crate::reader::Reader::of(past.store.as_ref()?, past.id);
    Some(Arc::new(oncely_tools::restore(move |digest| reader.family_blob(digest).map_err(std::io::Error::other))))
}

fn choose_model(models: &Models, settings: &Settings, launch: &Launch, past: &Past) -> Result<(Name, Thinking)> {
    let (name, suffix) = match (&launch.model, &past.model, &settings.default_model) {
        (Some(pattern), ..) => models.find(pattern, launch.provider.as_deref())?,
        (None, Some(ModelChoice { model, .. }), _) => models.find(&model.id, Some(&model.provider))?,
        (None, None, Some(pattern)) => models.find(pattern, settings.default_provider.as_deref())?,
        (None, None, None) => (models.default(settings.default_provider.as_deref())?, None),
    };
    let same_model = past.model.as_ref().filter(|choice| choice.model.to_string() == name.to_string());
    let configured = settings.model_thinking_levels.get(&name.to_string()).copied().or(settings.default_thinking_level);
    let thinking = suffix.or(launch.thinking).or(same_model.map(|choice| choice.thinking)).or(configured);
    Ok((name, thinking.unwrap_or_default()))
}

fn tools(
    home: &Home,
    settings: &Settings,
    launch: &Launch,
    past: &Past,
    environment: &Environment,
) -> Result<Vec<Arc<dyn Tool>>> {
    let mut bash = Bash::default();
    bash.shell = settings.shell_path.as_ref().map_or(bash.shell, |path| shell(&past.cwd, path));
    bash.prefix.clone_from(&settings.shell_command_prefix);
    bash.env = vec![("AI_AGENT".into(), "oncely".into()), ("ONCELY_SESSION_ID".into(), past.id.to_string())];
    bash.env.extend(
        environment
            .sandbox
            .as_ref()
            .map(|_| ("TMPDIR".into(), environment::temporary_folder(past).display().to_string())),
    );
    let (bash, agent): (Arc<dyn Tool>, Arc<dyn Tool>) = if launch.track || settings.track {
        let state = [home.folder.clone(), home.sessions()?].map(|folder| folder.canonicalize().unwrap_or(folder));
        (Arc::new(Tracked::new(bash, state.into())), Arc::new(oncely_engine::sub_agent_in_turn()))
    } else {
        (Arc::new(bash), Arc::new(oncely_engine::sub_agent()))
    };
    Ok(vec![
        Arc::new(read()),
        bash,
        Arc::new(edit()),
        Arc::new(write()),
        Arc::new(grep()),
        Arc::new(find()),
        Arc::new(ls()),
        Arc::new(manual::tool()),
        agent,
    ])
}

/// A bare name is looked up in `PATH`.
pub(crate) fn shell(cwd: &Path, path: &Path) -> PathBuf {
    if path.components().count() > 1 { locate(cwd, path) } else { path.into() }
}

fn offered(
    tools: &[Arc<dyn Tool>],
    settings: &Settings,
    launch: &Launch,
    rules: &Rules,
    some_are_missing: bool,
) -> Result<Vec<String>> {
    let names: Vec<&str> = tools.iter().map(|tool| tool.spec().name.as_str()).collect();
    let matching = |pattern: &str| {
        let found: Vec<_> = names.iter().copied().filter(|name| glob(pattern.trim(), name)).collect();
        let unknown = || Error::Usage(format!("there is no tool `{pattern}`; the tools are {}", names.join(", ")));
        Some(found).filter(|found| !found.is_empty() || pattern.contains('*')).ok_or_else(unknown)
    };
    // A rule for a misspelt tool would guard nothing.
    for tool in rules.policy.ask.iter().chain(&rules.policy.deny).map(|rule| rule.tool()) {
        match tool.starts_with("mcp__") {
            true if tool.contains('-') => {
                return Err(Error::Usage(format!("an MCP tool's name has no `-`; write {}", tool.replace('-', "_"))));
            }
            true if some_are_missing => {}
            _ => drop(matching(tool)?),
        }
    }
    let stand_ins = SEARCH_TOOLS.into_iter().filter(|_| rules.policy.read_only);
    let built_in = DEFAULT_TOOLS.into_iter().chain(stand_ins).filter(|_| !launch.no_builtin_tools);
    let mut offered: Vec<&str> = built_in.chain(names[BUILT_IN..].iter().copied()).collect();
    let excluded: Vec<_> = launch.exclude_tools.iter().map(|name| format!("-{name}")).collect();
    for list in
        settings.default_tools.iter().chain([&launch.tools, &excluded].into_iter().filter(|list| !list.is_empty()))
    {
        if list.is_empty() || !list.iter().all(|item| item.starts_with(['+', '-'])) {
            offered.clear();
        }
        for item in list.iter().filter(|item| !item.trim().is_empty()) {
            let found = matching(item.trim_start_matches(['+', '-']))?;
            offered.retain(|name| !found.contains(name));
            offered.extend(found.into_iter().filter(|_| !item.starts_with('-')));
        }
    }
    let harmless =
        |name: &str| tools.iter().any(|tool| tool.spec().name == name && tool.spec().effect == Effect::ReadOnly);
    offered.retain(|name| !launch.no_tools && (!rules.policy.read_only || harmless(name)));
    Ok(offered.into_iter().map(String::from).collect())
}

fn rules(settings: &Settings, launch: &Launch, past: &Past, model: &Name) -> Rules {
    // A session that a program made through the library has its rules in no settings file.
    let mut rules = if past.rules.host.is_empty() { (*past.rules).clone() } else { Rules::default() };
    rules.host = serde_json::Value::from(launch.stored()).to_string();
    rules.on_doubt = launch.on_doubt.or(settings.on_doubt).unwrap_or(rules.on_doubt);
    rules.steer_all = settings.steering_mode == QueueMode::All;
    rules.follow_up_all = settings.follow_up_mode == QueueMode::All;
    settings.compaction.apply(&model.to_string(), &mut rules.compaction);

    let (limits, set) = (&mut rules.limits, &settings.limits);
    limits.cost = launch.max_cost.or(set.max_cost).or(limits.cost);
    limits.tokens = launch.max_tokens.or(set.max_tokens).or(limits.tokens);
    limits.steps = launch.max_steps.or(set.max_steps).or(limits.steps);
    limits.time_ms = launch.max_time.or(set.max_time_ms).or(limits.time_ms);
    limits.repeats = launch.max_repeats.or(set.max_repeats).or(limits.repeats).filter(|most| *most > 0);

    let (retry, set) = (&mut rules.retry, &settings.retry);
    retry.max_retries = if set.enabled == Some(false) { Some(0) } else { set.max_retries.or(retry.max_retries) };
    retry.base_delay_ms = set.base_delay_ms.unwrap_or(retry.base_delay_ms);
    retry.max_delay_ms = set.max_agent_delay_ms.unwrap_or(retry.max_delay_ms);
    retry.budget_ms = set.budget_ms.unwrap_or(retry.budget_ms);
    retry.stall_ms = match settings.http_idle_timeout_ms {
        None => retry.stall_ms,
        Some(Timeout::Millis(0) | Timeout::Disabled(_)) => Millis::from(u32::MAX),
        Some(Timeout::Millis(millis)) => millis,
    };

    let (policy, set) = (&mut rules.policy, &settings.policy.value);
    policy.allow.extend(set.allow.iter().chain(&launch.allow).cloned());
    policy.ask.extend(set.ask.iter().chain(&launch.ask).cloned());
    policy.deny.extend(set.deny.iter().chain(&launch.deny).cloned());
    policy.read_only |= set.read_only || launch.read_only;
    rules
}
