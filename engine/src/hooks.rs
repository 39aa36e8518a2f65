//! A host's say in tool calls, the context and compaction.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use oncely_tools::{BoxFuture, Call, Evidence, Output, Prepared, Spec, Subject, Tool, ToolError};

use crate::Context;

const PATIENCE: Duration = Duration::from_secs(30);

/// What a [`Hook`] answers.
pub type HookResult<'a, T> = BoxFuture<'a, Result<Option<T>, ToolError>>;

fn nothing<'a, T: Send + 'a>() -> HookResult<'a, T> {
    Box::pin(async { Ok(None) })
}

/// Each method has 30 seconds, and `None` changes nothing. A hook may be asked again after a crash, so it must have no
/// effects. What it answers is journaled.
pub trait Hook: Send + Sync {
    /// What to call it in an error.
    fn name(&self) -> &str;

    /// A reason to refuse a call that the policy allows. A hook that fails refuses it too. The tool has not yet
    /// checked the arguments.
    fn before_tool<'a>(&'a self, _tool: &'a str, _call: &'a Call) -> HookResult<'a, String> {
        nothing()
    }

    /// A result to use in place of `output`. If this fails, the model is not shown the result.
    fn after_tool<'a>(&'a self, _tool: &'a str, _call: &'a Call, _output: &'a Output) -> HookResult<'a, Output> {
        nothing()
    }

    /// Say no to skip [`context`](Self::context), which costs a copy of the conversation's outline per request.
    fn adds_context(&self) -> bool {
        true
    }

    /// A note to append to the conversation before the next request.
    fn context<'a>(&'a self, _context: &'a Context) -> HookResult<'a, String> {
        nothing()
    }

    /// A summary to use instead of asking the model `request`. If this fails, the model is asked.
    fn compaction<'a>(&'a self, _request: &'a str) -> HookResult<'a, String> {
        nothing()
    }
}

#[derive(Clone, Default)]
pub(crate) struct Hooks(pub Vec<Arc<dyn Hook>>);

async fn ask<'a, T>(hook: &dyn Hook, question: impl FnOnce() -> HookResult<'a, T>) -> Result<Option<T>, String> {
    let answer =
        tokio::time::timeout(PATIENCE, std::panic::AssertUnwindSafe(async { question().await }).catch_unwind());
    let why = match answer.await {
        Ok(Ok(Ok(answer))) => return Ok(answer),
        Ok(Ok(Err(error))) => format!("failed: {error}"),
        Ok(Err(_)) => "panicked".into(),
        Err(_) => format!("gave no answer within {PATIENCE:?}"),
    };
    Err(format!("the hook `{}` {why}", hook.name()))
}

impl Hooks {
    pub(crate) async fn objection(&self, tool: &str, call: &Call) -> Option<Output> {
        for hook in &self.0 {
            let refusal = ask(&**hook, || hook.before_tool(tool, call)).await;
            if let Some(why) =
                refusal.map_or_else(Some, |why| Some(format!("the hook `{}` refused it: {}", hook.name(), why?)))
            {
                return Some(Output::error(format!("Not run: {why}")));
            }
        }
        None
    }

    pub(crate) async fn context(&self, context: &Context) -> Option<String> {
        let mut notes = Vec::new();
        for hook in self.0.iter().filter(|hook| hook.adds_context()) {
            notes.extend(
                ask(&**hook, || hook.context(context))
                    .await
                    .unwrap_or_else(|why| Some(format!("Some context is missing: {why}."))),
            );
        }
        (!notes.is_empty()).then(|| notes.join("\n\n"))
    }

    pub(crate) async fn summary(&self, request: &str) -> Option<String> {
        for hook in &self.0 {
            match ask(&**hook, || hook.compaction(request)).await {
                Ok(None) => {}
                Ok(summary) => return summary,
                Err(why) => tracing::warn!(why),
            }
        }
        None
    }

    async fn revise(self, tool: String, call: Call, evidence: impl Future<Output = Evidence>) -> Evidence {
        let mut evidence = evidence.await;
        if let Evidence::Finished(output) | Evidence::Cancelled(output) = &mut evidence {
            for hook in &self.0 {
                let withheld = |why| {
                    let details = serde_json::json!({"withheld": output.as_text()});
                    let text = format!("The call ran, but its result cannot be shown: {why}.");
                    Some(Output { is_error: output.is_error, ..Output::text(text) }.with_details(&details))
                };
                if let Some(revised) =
                    ask(&**hook, || hook.after_tool(&tool, &call, output)).await.unwrap_or_else(withheld)
                {
                    *output = revised;
                }
            }
        }
        evidence
    }

    /// `tool`, with its results going through the hooks.
    pub(crate) fn around(&self, tool: Arc<dyn Tool>) -> Arc<dyn Tool> {
        if self.0.is_empty() { tool } else { Arc::new(Hooked { tool, hooks: self.clone() }) }
    }
}

struct Hooked {
    tool: Arc<dyn Tool>,
    hooks: Hooks,
}

impl Hooked {
    fn revised<'a>(&self, call: Call, evidence: BoxFuture<'a, Evidence>) -> BoxFuture<'a, Evidence> {
        Box::pin(self.hooks.clone().revise(self.spec().name.clone(), call, evidence))
    }
}

impl Tool for Hooked {
    fn spec(&self) -> &Spec {
        self.tool.spec()
    }

    fn subjects(&self, call: &Call) -> Vec<Subject> {
        self.tool.subjects(call)
    }

    fn prepare(&self, call: Call) -> BoxFuture<'_, Result<Prepared, Output>> {
        Box::pin(async move {
            let prepared = self.tool.prepare(call.clone()).await?;
            Ok(Prepared { effect: self.revised(call, prepared.effect), ..prepared })
        })
    }

    fn inspect(&self, call: Call, plan: Bytes) -> BoxFuture<'_, Evidence> {
        self.revised(call.clone(), self.tool.inspect(call, plan))
    }

    fn reattach(&self, call: Call, plan: Bytes) -> BoxFuture<'_, Evidence> {
        self.revised(call.clone(), self.tool.reattach(call, plan))
    }

    fn release(&self, call: &Call, plan: &[u8]) {
        self.tool.release(call, plan);
    }
}
