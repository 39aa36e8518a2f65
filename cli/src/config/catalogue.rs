//! The built-in providers and their models. Rows are parsed only when they are used.

use serde_json::{Value, json};

fn rows<const COLUMNS: usize>(table: &'static str) -> impl Iterator<Item = [&'static str; COLUMNS]> {
    table.lines().filter(|line| !line.starts_with('#')).map(|line| {
        let mut cells = line.split('\t');
        std::array::from_fn(|_| cells.next().unwrap_or("-"))
    })
}

#[derive(Clone, Copy)]
pub(crate) struct Preset {
    pub name: &'static str,
    /// Local servers need no key.
    pub key_variable: Option<&'static str>,
    pub default_model: Option<&'static str>,
    settings: &'static str,
}

pub(crate) fn presets() -> impl Iterator<Item = Preset> {
    let given = |cell| Some(cell).filter(|cell| *cell != "-");
    let preset = move |[name, variable, model, settings]: [&'static str; 4]| Preset {
        name,
        key_variable: given(variable),
        default_model: given(model),
        settings,
    };
    rows(include_str!("presets.tsv")).map(preset)
}

impl Preset {
    pub(crate) fn named(name: &str) -> Option<Self> {
        presets().find(|preset| preset.name == name)
    }

    /// The hosted provider that `base_url` belongs to, whatever the user calls it.
    pub(super) fn at(base_url: &str) -> Option<Self> {
        let host = base_url.strip_prefix("https://")?.split('/').next()?;
        presets().find(|preset| preset.settings.contains(&format!("\"https://{host}")))
    }

    /// In the form of a provider in `models.json`.
    pub(super) fn settings(&self) -> Value {
        serde_json::from_str(self.settings).expect("a test parses every preset")
    }

    fn models(self) -> impl Iterator<Item = [&'static str; 7]> {
        rows::<7>(include_str!("catalogue.tsv")).filter(move |[provider, ..]| *provider == self.name)
    }

    pub(super) fn model_ids(self) -> impl Iterator<Item = &'static str> {
        self.models().map(|[_, id, ..]| id)
    }

    /// In the form of a model in `models.json`.
    pub(super) fn model(self, id: &str) -> Option<Value> {
        let [.., window, max_tokens, abilities, prices, other] = self.models().find(|[_, known, ..]| *known == id)?;
        let number = |text: &str| serde_json::from_str::<Value>(text).ok();
        let input = if abilities.contains('i') { json!(["text", "image"]) } else { json!(["text"]) };
        let mut model = json!({"contextWindow": number(window), "maxTokens": number(max_tokens), "reasoning": abilities.contains('r'), "input": input});
        let mut tiers = prices.split(' ').filter_map(|tier| {
            let names = ["inputTokensAbove", "input", "output", "cacheRead", "cacheWrite"];
            names
                .into_iter()
                .zip(tier.split([':', ',']))
                .map(|(name, text)| Some((name, number(text)?)))
                .collect::<Option<Value>>()
        });
        if let Some(base) = tiers.next() {
            model["cost"] = base;
            model["cost"]["tiers"] = tiers.collect();
        }
        super::merge(&mut model, &number(other)?);
        Some(model)
    }
}
