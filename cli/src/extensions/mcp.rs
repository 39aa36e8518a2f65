//! `mcp.json`.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use oncely_engine::glob;
use oncely_tools::mcp::{Config, Grant, OAuth, Server, Transport, tool_search};
use oncely_tools::{Effect, Environment, Secrets, Tool};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::args::Launch;
use crate::config::models::{is_credential, without_scheme};
use crate::config::settings::Settings;
use crate::config::{Home, locate, read_json, values};
use crate::{Error, Result};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// They outlive an agent, which is built anew for each prompt.
static CONNECTED: Mutex<Vec<Arc<Server>>> = Mutex::new(Vec::new());

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct File {
    mcp_servers: BTreeMap<String, Entry>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Entry {
    #[serde(rename = "type")]
    kind: Option<String>,
    command: Option<String>,
    args: Vec<String>,
    env: BTreeMap<String, String>,
    cwd: PathBuf,
    url: Option<String>,
    headers: BTreeMap<String, String>,
    oauth: Option<OAuth>,
    elicitation: Elicitation,
    enabled: Option<bool>,
    timeout: Option<f64>,
    description: Option<String>,
    protocol: Option<String>,
    exposure: Exposure,
    tool_exposure: BTreeMap<String, Exposure>,
    effects: BTreeMap<String, Declared>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Exposure {
    #[default]
    #[serde(alias = "codemode")]
    Deferred,
    Direct,
    Hidden,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Elicitation {
    #[default]
    Decline,
    Defaults,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Declared {
    ReadOnly,
    KeyedSeconds(u64),
}

/// An exact name wins over a pattern, and a longer pattern over a shorter.
fn for_tool<T: Copy>(by_pattern: &BTreeMap<String, T>, tool: &str) -> Option<T> {
    let matching = by_pattern.iter().filter(|(pattern, _)| glob(pattern, tool));
    matching.max_by_key(|(pattern, _)| (*pattern == tool, pattern.len())).map(|(_, value)| *value)
}

/// The servers that are configured, with their variables resolved.
pub(crate) struct Servers(Vec<(String, Entry, Result<Transport>)>);

#[derive(Default)]
pub(crate) struct Tools {
    pub tools: Vec<Arc<dyn Tool>>,
    pub deferred: Vec<String>,
    pub warnings: Vec<String>,
    /// By server. Their tokens may be replaced at any time.
    pub sign_ins: Vec<(String, OAuth)>,
}

impl Servers {
    pub(crate) fn load(home: &Home, cwd: &Path, settings: &Settings, launch: &Launch) -> Result<Self> {
        let mut entries = BTreeMap::new();
        for folder in [&*home.folder]
            .into_iter()
            .chain(settings.project_code(launch))
            .filter(|_| !launch.no_mcp && !launch.no_tools)
        {
            entries.extend(read_json::<File>(&folder.join("mcp.json"))?.mcp_servers);
        }
        let given = serde_json::from_value::<BTreeMap<_, _>>(home.mcp_servers.clone().into());
        entries.extend(given.map_err(|error| Error::Usage(format!("an MCP server is not valid: {error}")))?);
        let resolve = |(name, entry): (String, Entry)| {
            let transport = entry.transport(home, cwd);
            (name, entry, transport)
        };
        Ok(Self(entries.into_iter().filter(|(_, entry)| entry.enabled != Some(false)).map(resolve).collect()))
    }

    pub(crate) fn add_secrets(&self, secrets: &mut Secrets) {
        for Transport::Stdio { env: pairs, .. } | Transport::Http { headers: pairs, .. } in
            self.0.iter().flat_map(|(.., transport)| transport)
        {
            let credentials =
                pairs.iter().filter(|(name, value)| is_credential(name) && Secrets::looks_real(without_scheme(value)));
            credentials.for_each(|(name, value)| secrets.add(name, without_scheme(value)));
        }
        for (name, _, transport) in &self.0 {
            if let Ok(Transport::Http { oauth: Some(oauth), .. }) = transport {
                oauth.add_secrets(name, secrets);
            }
        }
    }

    /// A server that cannot be reached is named and left out.
    pub(crate) async fn connect(self, environment: &mut Environment) -> Tools {
        let (mut found, mut connecting, mut sources) = (Tools::default(), Vec::new(), Vec::new());
        for (name, entry, transport) in self.0 {
            let timeout =
                entry.timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).unwrap_or(DEFAULT_TIMEOUT);
            let discover =
                entry.protocol.as_deref().is_some_and(|protocol| protocol == "auto" || protocol.starts_with("2026"));
            let config = transport.map(|transport| Config {
                name: name.clone(),
                transport,
                timeout,
                discover,
                accepts_defaults: entry.elicitation == Elicitation::Defaults,
                // Without the secrets, a change of which needs no new connection.
                environment: Environment { secrets: Secrets::default(), ..environment.clone() },
            });
            found
                .warnings
                .extend(entry.other.keys().map(|key| format!("mcp.json: `{key}` of {name} is not supported")));
            connecting.push((name, entry, tokio::spawn(connect(config))));
        }
        for (name, entry, server) in connecting {
            let server = match server.await.map_err(|error| Error::Failed(error.to_string())).flatten() {
                Ok(server) => server,
                Err(error) => {
                    let mut warning = format!("left out the MCP server {name}: {error}");
                    environment.secrets.mask_text(&mut warning);
                    found.warnings.push(warning);
                    continue;
                }
            };
            // Connecting may have brought new ones.
            if let Transport::Http { oauth: Some(oauth), .. } = &server.config.transport {
                oauth.add_secrets(&name, &mut environment.secrets);
                found.sign_ins.push((name.clone(), OAuth::clone(oauth)));
            }
            let effect = |tool: &str| match for_tool(&entry.effects, tool)? {
                Declared::ReadOnly => Some(Effect::ReadOnly),
                Declared::KeyedSeconds(seconds) => Some(Effect::Keyed { lifetime: Duration::from_secs(seconds) }),
            };
            for (own_name, tool) in server.tools(effect) {
                let (exposure, called) =
                    (for_tool(&entry.tool_exposure, &own_name).unwrap_or(entry.exposure), tool.spec().name.clone());
                if found.tools.iter().any(|other| other.spec().name == called) {
                    found
                        .warnings
                        .push(format!("left out the tool `{own_name}` of {name}: another is already called {called}"));
                } else if exposure != Exposure::Hidden {
                    found.deferred.extend((exposure == Exposure::Deferred).then_some(called));
                    found.tools.push(tool);
                }
            }
            sources.push(entry.description.map_or(name.clone(), |description| format!("{name} ({description})")));
        }
        let deferred: Vec<_> = found
            .tools
            .iter()
            .map(|tool| tool.spec().clone())
            .filter(|spec| found.deferred.contains(&spec.name))
            .collect();
        if !deferred.is_empty() {
            found.tools.push(Arc::new(tool_search(deferred, &sources.join(", "))));
        }
        found
    }
}

async fn connect(config: Result<Config>) -> Result<Arc<Server>> {
    let config = config?;
    if let Some(server) = CONNECTED.lock().unwrap().iter().find(|server| server.config == config) {
        return Ok(server.clone());
    }
    let server = Server::connect(config).await.map_err(|error| Error::Failed(error.to_string()))?;
    let mut connected = CONNECTED.lock().unwrap();
    connected.retain(|other| other.config.name != server.config.name);
    connected.push(server.clone());
    Ok(server)
}

/// Has the next agent connect afresh.
pub(crate) fn disconnect() {
    CONNECTED.lock().unwrap().clear();
}

impl Entry {
    fn transport(&self, home: &Home, workspace: &Path) -> Result<Transport> {
        let resolved = |pairs: &BTreeMap<String, String>| {
            pairs
                .iter()
                .map(|(name, value)| Ok((name.clone(), values::resolve(value, &BTreeMap::new(), name)?)))
                .collect::<Result<_>>()
        };
        match (self.kind.as_deref(), &self.command, &self.url) {
            (Some("sse"), ..) => {
                Err(Error::Usage("the SSE transport is not supported; use the server's streamable HTTP address".into()))
            }
            (_, Some(command), None) => Ok(Transport::Stdio {
                command: command.clone(),
                args: self.args.clone(),
                env: resolved(&self.env)?,
                cwd: locate(workspace, &self.cwd),
            }),
            (_, None, Some(url)) => {
                let oauth = self.oauth.clone().map(|oauth| completed(oauth, home, url)).transpose()?;
                Ok(Transport::Http { url: url.clone(), headers: resolved(&self.headers)?, oauth })
            }
            _ => Err(Error::Usage("it needs either a `command` or a `url`".into())),
        }
    }
}

/// Resolves the variables, and says where tokens go and who can sign in.
fn completed(mut oauth: OAuth, home: &Home, url: &str) -> Result<Box<OAuth>> {
    /// Also shown, for when there is no browser on this machine.
    const OPEN: &str =
        r#"show() { printf 'Sign in at %s\r\n' "$1" >&2; (xdg-open "$1" || open "$1") 2>/dev/null; }; show"#;
    let of_grant = match &mut oauth.grant {
        Some(Grant::PrivateKey(secret) | Grant::IdentityProvider { id_token: secret, .. }) => Some(secret),
        Some(Grant::ClientCredentials) | None => None,
    };
    for value in [oauth.client_id.as_mut(), oauth.client_secret.as_mut(), of_grant].into_iter().flatten() {
        *value = values::resolve(value, &BTreeMap::new(), "oauth")?;
    }
    let identity = blake3::hash(format!("{url} {:?}", oauth.client_id).as_bytes());
    oauth.file = home.folder.join("oauth").join(format!("{:.16}.json", identity.to_hex()));
    let chosen = std::env::var("BROWSER").ok().filter(|browser| !browser.is_empty());
    oauth.browser = chosen.or_else(|| std::io::stderr().is_terminal().then(|| OPEN.into()));
    Ok(Box::new(oauth))
}
