//! `models.json` and `auth.json`, laid over the built-in providers.

use std::collections::BTreeMap;
use std::path::PathBuf;

use oncely_engine::http::{Api, Compat, Endpoint};
use oncely_engine::{ByKind, Thinking};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::catalogue::{Preset, presets};
use super::{Home, merge, read_checked, read_json, values};
use crate::{Error, Result};

/// A provider's fields that its models inherit.
const INHERITED: [&str; 4] = ["api", "baseUrl", "headers", "compat"];
/// Fields that describe, and so ask nothing of us.
const DESCRIPTIVE: [&str; 5] = ["name", "id", "type", "promptCache", "$schema"];

#[derive(Default, Deserialize)]
struct ModelsFile {
    #[serde(default)]
    providers: BTreeMap<String, Provider>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

/// Parsed for its errors and its unknown keys. The values are merged as JSON.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
#[expect(dead_code)]
struct Provider {
    api: Option<String>,
    base_url: Option<String>,
    api_key: Option<String>,
    headers: Option<BTreeMap<String, String>>,
    auth_header: Option<bool>,
    compat: Option<Compat>,
    models: Option<Vec<Fields>>,
    model_overrides: Option<BTreeMap<String, Fields>>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Fields {
    api: Option<String>,
    base_url: Option<String>,
    headers: BTreeMap<String, String>,
    compat: Compat,
    reasoning: bool,
    input: Vec<String>,
    context_window: Option<std::num::NonZero<u32>>,
    max_tokens: Option<std::num::NonZero<u32>>,
    thinking_level_map: BTreeMap<Thinking, Option<String>>,
    sampling_params: Map<String, Value>,
    sampling_params_by_thinking_level: BTreeMap<Thinking, Map<String, Value>>,
    cost: Option<Cost>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Cost {
    input_tokens_above: u64,
    #[serde(flatten)]
    price: ByKind<f64>,
    tiers: Vec<Cost>,
}

#[derive(Deserialize)]
struct Credential {
    #[serde(rename = "type")]
    kind: Option<String>,
    key: Option<String>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    access: Option<String>,
    refresh: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Name {
    pub provider: String,
    pub id: String,
}

impl std::fmt::Display for Name {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.pad(&format!("{}/{}", self.provider, self.id))
    }
}

pub(crate) struct Models {
    path: PathBuf,
    file: Value,
    auth: BTreeMap<String, Credential>,
}

impl Models {
    pub(crate) fn load(home: &Home) -> Result<Self> {
        let path = home.folder.join("models.json");
        let mut file = Value::Null;
        for plugin in crate::extensions::plugins::installed(home)?
            .into_iter()
            .filter(|plugin| !plugin.description.providers.is_empty())
        {
            let providers = serde_json::json!({"providers": plugin.description.providers});
            ModelsFile::deserialize(&providers).map_err(|error| {
                Error::Usage(format!("a provider of {} is invalid: {error}", plugin.path.display()))
            })?;
            merge(&mut file, &providers);
        }
        merge(&mut file, &read_checked::<ModelsFile>(&path)?);
        Ok(Self { file, auth: read_json(&home.folder.join("auth.json"))?, path })
    }

    fn own(&self, provider: &str) -> &Value {
        &self.file["providers"][provider]
    }

    /// Whether `models.json` mentions the provider.
    pub(crate) fn is_own(&self, provider: &str) -> bool {
        !self.own(provider).is_null()
    }

    fn own_models(&self, provider: &str) -> impl Iterator<Item = &Value> {
        self.own(provider)["models"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|model| model["type"].is_null() || model["type"] == "chat")
    }

    /// The user's own providers first.
    pub(crate) fn providers(&self) -> Vec<&str> {
        let own = self.file["providers"].as_object().into_iter().flat_map(Map::keys).map(String::as_str);
        own.chain(presets().map(|preset| preset.name).filter(|name| !self.is_own(name))).collect()
    }

    pub(crate) fn of(&self, provider: &str) -> Vec<Name> {
        let mut ids: Vec<_> = self.own_models(provider).filter_map(|model| model["id"].as_str()).collect();
        let own = ids.len();
        for id in Preset::named(provider).into_iter().flat_map(Preset::model_ids) {
            ids.extend(Some(id).filter(|id| !ids[..own].contains(id)));
        }
        ids.into_iter().map(|id| Name { provider: provider.into(), id: id.into() }).collect()
    }

    /// Whether the provider has a key or needs none. No key command is run.
    pub(crate) fn is_usable(&self, provider: &str) -> bool {
        match self.key_source(provider) {
            Ok(Some((command, _))) if command.starts_with('!') => true,
            _ => self.key(provider).is_ok(),
        }
    }

    pub(crate) fn usable(&self) -> Vec<Name> {
        self.providers()
            .into_iter()
            .filter(|provider| self.is_usable(provider))
            .flat_map(|provider| self.of(provider))
            .collect()
    }

    /// The key as it is written, and where.
    pub(crate) fn key_source(&self, provider: &str) -> Result<Option<(String, &'static str)>> {
        let (stored, variable) =
            (self.auth.get(provider), Preset::named(provider).and_then(|preset| preset.key_variable));
        let in_environment = variable.filter(|name| std::env::var_os(name).is_some_and(|key| !key.is_empty()));
        let found = (stored.and_then(|stored| Some((stored.key.clone()?, "auth.json"))))
            .or_else(|| Some((self.own(provider)["apiKey"].as_str()?.into(), "models.json")))
            .or_else(|| Some((format!("${}", in_environment?), "the environment")));
        match variable.filter(|_| found.is_none() && self.own(provider)["baseUrl"].is_null()) {
            None => Ok(found),
            Some(variable) if stored.is_some_and(|stored| stored.kind.as_deref() == Some("oauth")) => {
                Err(Error::Usage(format!(
                    "auth.json holds a subscription sign-in (OAuth) for {provider}, which Oncely does not support; set {variable} to an API key"
                )))
            }
            Some(variable) => {
                Err(Error::Usage(format!("there is no key for {provider}; set {variable}, or add one to auth.json")))
            }
        }
    }

    pub(crate) fn key(&self, provider: &str) -> Result<Option<String>> {
        let resolve =
            |(key, file): (String, _)| self.value(provider, &key, &format!("the key for {provider} in {file}"));
        self.key_source(provider)?.map(resolve).transpose()
    }

    /// Each key, token and credential header that can be had without running a command, with a name for its mask.
    pub(crate) fn credentials(&self) -> Vec<(String, String)> {
        let stored = self.auth.iter().flat_map(|(provider, Credential { key, access, refresh, .. })| {
            [key, access, refresh].into_iter().flatten().map(move |value| (provider.as_str(), value.as_str()))
        });
        let own = self.file["providers"].as_object().into_iter().flatten().flat_map(|(provider, own)| {
            let models = own["models"]
                .as_array()
                .into_iter()
                .flatten()
                .chain(own["modelOverrides"].as_object().into_iter().flat_map(Map::values));
            let headers = models.chain([own]).flat_map(|fields| fields["headers"].as_object()).flatten();
            let values =
                headers.filter(|(name, _)| is_credential(name)).map(|(_, value)| value).chain([&own["apiKey"]]);
            values.filter_map(move |value| Some((provider.as_str(), value.as_str()?)))
        });
        let resolve = |(provider, written): (&str, &str)| {
            Some((format!("{provider}-key"), without_scheme(&self.value(provider, written, "").ok()?).into()))
        };
        stored.chain(own).filter(|(_, written)| !written.starts_with('!')).filter_map(resolve).collect()
    }

    fn value(&self, provider: &str, value: &str, what: &str) -> Result<String> {
        values::resolve(value, self.auth.get(provider).map_or(&BTreeMap::new(), |stored| &stored.env), what)
    }

    /// The model to use when none is named.
    pub(crate) fn default(&self, provider: Option<&str>) -> Result<Name> {
        let first = |provider: &str| {
            let own = self.own_models(provider).find_map(|model| model["id"].as_str());
            Some(Name { provider: provider.into(), id: own.or_else(|| Preset::named(provider)?.default_model)?.into() })
        };
        let any = || self.providers().into_iter().filter(|provider| self.is_usable(provider)).find_map(first);
        // A provider of the user's own that lacks only its key gives the more useful error.
        let own = || self.providers().into_iter().filter(|provider| self.is_own(provider)).find_map(first);
        provider.and_then(first).or_else(any).or_else(own).ok_or_else(|| {
            Error::Usage(format!(
                "no model is configured. Set a key such as ANTHROPIC_API_KEY, OPENAI_API_KEY or GEMINI_API_KEY, \
                 name a local model (--model ollama/NAME), or describe a provider in {}. `oncely demo` needs none",
                self.path.display()
            ))
        })
    }

    /// The model that `[PROVIDER/]ID[:THINKING]` means.
    pub(crate) fn find(&self, pattern: &str, provider: Option<&str>) -> Result<(Name, Option<Thinking>)> {
        let (pattern, thinking) =
            match pattern.trim().rsplit_once(':').map(|(rest, level)| (rest, Thinking::named(level))) {
                Some((rest, Some(level))) => (rest, Some(level)),
                Some((_, None)) | None => (pattern.trim(), None),
            };
        let providers = self.providers();
        let known = |name: &str| providers.iter().copied().find(|known| known.eq_ignore_ascii_case(name));
        let scoped = match provider {
            Some(name) => {
                let unknown =
                    || Error::Usage(format!("there is no provider `{name}`; these exist: {}", providers.join(", ")));
                Some((known(name).ok_or_else(unknown)?, pattern.strip_prefix(&format!("{name}/")).unwrap_or(pattern)))
            }
            None => pattern.split_once('/').and_then(|(name, id)| Some((known(name)?, id))),
        };
        let found = match scoped {
            Some((provider, id)) => {
                // A host may have models that are newer than the catalogue, and a local server has its own.
                let unlisted = || Preset::named(provider).map(|_| Name { provider: provider.into(), id: id.into() });
                best_match(self.of(provider), id).or_else(unlisted).filter(|_| !id.is_empty())
            }
            None => best_match(self.usable(), pattern)
                .or_else(|| best_match(providers.iter().flat_map(|provider| self.of(provider)).collect(), pattern)),
        };
        let missing = || {
            Error::Usage(format!(
                "there is no model `{pattern}`; see `oncely --list-models`, or add it to {}",
                self.path.display()
            ))
        };
        Ok((found.ok_or_else(missing)?, thinking))
    }

    fn fields(&self, Name { provider, id }: &Name) -> Result<Fields> {
        let (own, preset) = (self.own(provider), Preset::named(provider));
        let listed = self.own_models(provider).find(|model| model["id"] == **id);
        let mut fields = preset.map_or_else(|| Value::Object(Map::new()), |preset| preset.settings());
        if let Some(host) = own["baseUrl"].as_str().filter(|_| preset.is_none()).and_then(Preset::at) {
            merge(&mut fields["compat"], &host.settings()["compat"]);
        }
        merge(
            &mut fields,
            &preset.filter(|_| listed.is_none()).and_then(|preset| preset.model(id)).unwrap_or_default(),
        );
        INHERITED.into_iter().for_each(|name| merge(&mut fields[name], &own[name]));
        merge(&mut fields, listed.unwrap_or_default());
        merge(&mut fields, &own["modelOverrides"][id]);
        fields.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
        serde_json::from_value(fields).map_err(|error| self.invalid(format_args!("{provider}/{id}: {error}")))
    }

    fn invalid(&self, what: impl std::fmt::Display) -> Error {
        Error::Usage(format!("{}: {what}", self.path.display()))
    }

    /// The model without its key and headers.
    pub(crate) fn describe(&self, name: &Name) -> Result<Endpoint> {
        let fields = self.fields(name)?;
        let apis = Api::ALL.map(Api::name).join(", ");
        let (Some(api), Some(base_url)) = (fields.api, fields.base_url) else {
            return Err(self
                .invalid(format_args!("provider `{}` needs a `baseUrl` and an `api` (one of {apis})", name.provider)));
        };
        let unsupported = |_| self.invalid(format_args!("{name} has the api `{api}`; Oncely speaks {apis}"));
        if !["http://", "https://"].iter().any(|scheme| base_url.trim().starts_with(scheme)) {
            return Err(self.invalid(format_args!("the baseUrl of {name} must start with http:// or https://")));
        }
        let mut endpoint = Endpoint::new(crate::args::named(&api).map_err(unsupported)?, base_url.trim(), &name.id);
        let info = &mut endpoint.info;
        info.id.provider.clone_from(&name.provider);
        info.context_window = fields.context_window.map_or(info.context_window, |tokens| tokens.get().into());
        info.max_tokens = fields.max_tokens.map_or(info.max_tokens, |tokens| tokens.get().into());
        (info.reasoning, info.images) = (fields.reasoning, fields.input.iter().any(|kind| kind == "image"));
        let tiers = fields.cost.iter().flat_map(|cost| [cost].into_iter().chain(&cost.tiers));
        info.prices = tiers.map(|tier| (tier.input_tokens_above, tier.price)).collect();
        let by_level =
            fields.sampling_params_by_thinking_level.into_iter().map(|(level, params)| (Some(level), params));
        endpoint.sampling = by_level.chain([(None, fields.sampling_params)]).collect();
        (endpoint.compat, endpoint.thinking_levels) = (fields.compat, fields.thinking_level_map);
        endpoint.headers = fields.headers.into_iter().collect();
        endpoint.bearer = self.own(&name.provider)["authHeader"] == true;
        Ok(endpoint)
    }

    pub(crate) fn endpoint(&self, name: &Name, key: Option<&str>) -> Result<Endpoint> {
        let mut endpoint = self.describe(name)?;
        endpoint.key = key.map_or_else(|| self.key(&name.provider), |key| Ok(Some(key.into())))?;
        for (header, value) in &mut endpoint.headers {
            *value = self.value(&name.provider, value, &format!("the header {header} for {name}"))?;
        }
        Ok(endpoint)
    }

    /// What `models.json` says about `provider` that has no effect.
    pub(crate) fn unhonoured(&self, provider: &str) -> Option<String> {
        let file: ModelsFile = serde_json::from_value(self.file.clone()).unwrap_or_default();
        let mut keys: Vec<_> = file.other.keys().cloned().collect();
        if let Some(own) = file.providers.get(provider) {
            let models = || own.models.iter().flatten().chain(own.model_overrides.iter().flat_map(BTreeMap::values));
            keys.extend(own.other.keys().chain(models().flat_map(|model| model.other.keys())).cloned());
            let compat = own.compat.iter().chain(models().map(|model| &model.compat));
            keys.extend(compat.flat_map(Compat::unhonoured).map(|key| format!("compat.{key}")));
            keys.extend(
                self.own_models(provider).any(|model| !model["id"].is_string()).then(|| "a model without an id".into()),
            );
        }
        keys.retain(|key| !DESCRIPTIVE.contains(&key.as_str()));
        keys.sort();
        keys.dedup();
        (!keys.is_empty())
            .then(|| format!("{}: not used, for provider {provider}: {}", self.path.display(), keys.join(", ")))
    }
}

/// The very id, else the newest id that contains the pattern, an alias before a dated version.
fn best_match(names: Vec<Name>, pattern: &str) -> Option<Name> {
    let pattern = pattern.to_lowercase();
    let first_provider = names.iter().find(|name| name.id.to_lowercase().contains(&pattern))?.provider.clone();
    let rank = |name: &Name| {
        let dated = name
            .id
            .rsplit('-')
            .next()
            .is_some_and(|end| end.len() == 8 && end.bytes().all(|byte| byte.is_ascii_digit()));
        (name.id.to_lowercase() == pattern, name.provider == first_provider, !dated, name.id.clone())
    };
    names.into_iter().filter(|name| name.id.to_lowercase().contains(&pattern)).rev().max_by_key(rank)
}

pub(crate) fn is_credential(header: &str) -> bool {
    ["auth", "key", "token", "secret", "cookie"].iter().any(|word| header.to_lowercase().contains(word))
}

/// `Bearer x` gives `x`.
pub(crate) fn without_scheme(value: &str) -> &str {
    value.trim().rsplit(' ').next().unwrap_or_default()
}
