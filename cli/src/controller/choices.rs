//! Choosing the model and its thinking level while a session is open.

use oncely_engine::http::Endpoint;
use oncely_engine::{Thinking, glob};
use serde_json::{Value, json};

use super::Controller;
use crate::Result;
use crate::config::models::{Models, Name};

/// A model in Pi's form.
pub(super) fn describe(endpoint: &Endpoint) -> Value {
    let info = &endpoint.info;
    json!({"id": info.id.id, "name": info.id.id, "provider": info.id.provider, "baseUrl": endpoint.base_url,
        "input": if info.images { json!(["text", "image"]) } else { json!(["text"]) },
        "cost": info.prices.first().map(|(_, price)| *price).unwrap_or_default(), "api": info.id.api,
        "reasoning": info.reasoning, "contextWindow": info.context_window, "maxTokens": info.max_tokens})
}

fn after<T: Clone>(all: &[T], is_current: impl Fn(&T) -> bool) -> Option<T> {
    let next = all.iter().position(&is_current).map_or(0, |at| at + 1);
    all.iter().cycle().nth(next).filter(|next| !is_current(next)).cloned()
}

impl Controller {
    pub(super) fn available_models(&self) -> Result<Value> {
        let models = Models::load(self.home())?;
        let usable = models.usable().into_iter().filter_map(|name| models.describe(&name).ok());
        Ok(json!({"models": usable.map(|endpoint| describe(&endpoint)).collect::<Value>()}))
    }

    /// `pattern` is as for `--model`.
    pub(super) async fn set_model(&self, provider: Option<String>, pattern: String) -> Result<Value> {
        let assembly = self.change(|launch| (launch.provider, launch.model) = (provider, Some(pattern))).await?;
        Ok(describe(&assembly.endpoint))
    }

    pub(super) async fn cycle_model(&self) -> Result<Value> {
        let (models, mut patterns) = (Models::load(self.home())?, self.launch().models);
        if patterns.is_empty() {
            patterns = self.settings()?.enabled_models;
        }
        let usable = models.usable();
        let matching = |pattern: &String| match pattern.contains('*') {
            true => usable
                .iter()
                .filter(|name| glob(pattern, &name.id) || glob(pattern, &name.to_string()))
                .cloned()
                .collect(),
            false => Vec::from_iter(models.find(pattern, None).ok().map(|(name, _)| name)),
        };
        let scope: Vec<Name> =
            if patterns.is_empty() { usable.clone() } else { patterns.iter().flat_map(matching).collect() };
        let current = self.assembly().map(|assembly| assembly.endpoint.info.id.to_string());
        let Some(next) = after(&scope, |name| Some(name.to_string()) == current) else { return Ok(Value::Null) };
        let model = self.set_model(Some(next.provider), next.id).await?;
        Ok(
            json!({"model": model, "thinkingLevel": self.assembly().map(|it| it.thinking), "isScoped": !patterns.is_empty()}),
        )
    }

    pub(super) async fn set_thinking(&self, level: Thinking) -> Result<Thinking> {
        // A level at the end of --model would win.
        let model = self.assembly().map(|assembly| assembly.endpoint.info.id.to_string());
        Ok(self
            .change(|launch| (launch.provider, launch.model, launch.thinking) = (None, model, Some(level)))
            .await?
            .thinking)
    }

    pub(super) async fn cycle_thinking(&self) -> Result<Value> {
        let assembly = self.reload().await?;
        match after(&assembly.endpoint.levels(), |level| *level == assembly.thinking) {
            Some(level) => Ok(json!({"level": self.set_thinking(level).await?})),
            None => Ok(Value::Null),
        }
    }

    /// Lays `settings` over those in the files, for this session alone.
    pub(super) async fn set(&self, settings: Value) -> Result<Value> {
        self.change(|launch| crate::config::merge(&mut launch.settings, &settings)).await.map(|_| Value::Null)
    }
}
