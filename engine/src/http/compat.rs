use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::Endpoint;
use crate::Request;

/// Keys that only permit something which Oncely never sends, so that any value is honoured.
const PERMISSIONS: [&str; 13] = [
    "supportsAdditionalTools",
    "supportsCacheControlOnTools",
    "supportsExplicitPromptCacheMode",
    "supportsMessageThreads",
    "supportsMidConvoEffort",
    "supportsMidConvoSystemMessages",
    "supportsMidConvoToolAdditions",
    "supportsMidConvoToolChanges",
    "supportsOpenAIGrammarTools",
    "supportsStrictMode",
    "supportsStrictTools",
    "supportsTemperature",
    "supportsToolSearch",
];

/// How a host differs from its protocol's owner: the `compat` object of `models.json`, with the same keys.
/// `None` means the protocol's default.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[allow(missing_docs)]
pub struct Compat {
    pub supports_store: Option<bool>,
    pub supports_developer_role: Option<bool>,
    pub supports_usage_in_streaming: Option<bool>,
    pub supports_finish_reason: Option<bool>,
    pub supports_max_output_tokens: Option<bool>,
    pub max_tokens_field: Option<String>,
    pub requires_tool_result_name: bool,
    pub requires_assistant_after_tool_result: bool,
    pub requires_non_null_assistant_content: bool,
    pub requires_tools_with_tool_history: bool,
    pub requires_thinking_as_text: bool,
    pub requires_reasoning_content_on_assistant_messages: bool,
    pub requires_tool_call_id: Option<bool>,
    /// Call ids of exactly nine letters and digits, as Mistral demands.
    pub requires_short_tool_call_ids: bool,
    pub supports_reasoning_effort: Option<bool>,
    pub thinking_format: ThinkingFormat,
    pub thinking_token_budget_field: Option<String>,
    pub supports_thinking_token_budget: bool,
    pub thinking_config: Option<String>,
    pub chat_template_kwargs: Map<String, Value>,
    pub chat_template_args: Map<String, Value>,
    pub force_adaptive_thinking: bool,
    pub allow_empty_signature: bool,
    pub supports_eager_tool_input_streaming: Option<bool>,
    pub cache_control_format: Option<String>,
    pub prompt_cache_key_mode: Option<String>,
    pub supports_long_cache_retention: Option<bool>,
    pub send_session_affinity_headers: bool,
    pub session_affinity_format: Option<String>,
    pub open_router_routing: Map<String, Value>,
    pub vercel_gateway_routing: Map<String, Value>,
    pub zai_tool_stream: bool,
    pub vllm_priority: Option<i64>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

/// How a Chat Completions host is told to think.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs)]
pub enum ThinkingFormat {
    #[default]
    Openai,
    Openrouter,
    #[serde(alias = "ant-ling")]
    Deepseek,
    Together,
    Baseten,
    Zai,
    Qwen,
    ChatTemplate,
    QwenChatTemplate,
    StringThinking,
}

impl Compat {
    /// The keys that were given and have no effect.
    pub fn unhonoured(&self) -> impl Iterator<Item = &str> {
        self.other.keys().map(String::as_str).filter(|key| !PERMISSIONS.contains(key))
    }
}

impl Endpoint {
    pub(super) fn caches_long(&self) -> bool {
        self.long_cache && self.compat.supports_long_cache_retention != Some(false)
    }

    pub(super) fn cache_marker(&self) -> Value {
        if self.caches_long() { json!({"type": "ephemeral", "ttl": "1h"}) } else { json!({"type": "ephemeral"}) }
    }

    pub(super) fn bearer_header(&self) -> Option<(&'static str, String)> {
        self.key.as_ref().map(|key| ("authorization", format!("Bearer {key}")))
    }

    /// Headers that keep a session on the server that has its cache. `usual` is the protocol's own set.
    pub(super) fn affinity_headers(&self, request: &Request, usual: &[&'static str]) -> Vec<(&'static str, String)> {
        let names: &[&str] = match self.compat.session_affinity_format.as_deref() {
            _ if !self.compat.send_session_affinity_headers => &[],
            Some("openrouter") => &["x-session-id"],
            Some("openai-nosession") => &usual[1..],
            Some(_) | None => usual,
        };
        names.iter().map(|name| (*name, request.session.to_string())).collect()
    }

    /// The cache fields of both OpenAI protocols.
    pub(super) fn cache_options(&self, request: &Request, by_default: bool) -> Vec<(String, Value)> {
        let mode = self.compat.prompt_cache_key_mode.as_deref();
        let keyed = mode == Some("enabled") || (mode != Some("disabled") && (by_default || self.caches_long()));
        let key = keyed.then(|| ("prompt_cache_key".into(), json!(request.session)));
        let long = self.caches_long() && self.compat.cache_control_format.is_none();
        key.into_iter().chain(long.then(|| ("prompt_cache_retention".into(), json!("24h")))).collect()
    }
}
