use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use crate::{BoxFuture, Call, Effect, Evidence, Output, Prepared, Spec, Stopped, Subject, Tool};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// Any error. From a tool with an effect it leaves the call in doubt, since a request that timed out may still
/// have arrived. Return [`Output::error`] for a failure that is certain.
pub type ToolError = Box<dyn std::error::Error + Send + Sync>;

type Function<A> = Arc<dyn Fn(A, Call) -> BoxFuture<'static, Result<Evidence, ToolError>> + Send + Sync>;

/// A tool made from an async function of its typed arguments. It is [`Effect::Opaque`] unless told otherwise.
///
/// ```
/// use oncely_tools::{Effect, FnTool, JsonSchema};
///
/// #[derive(serde::Deserialize, JsonSchema)]
/// struct Sum {
///     /// The numbers to add.
///     numbers: Vec<f64>,
/// }
///
/// let add = |args: Sum, _call| async move { Ok(args.numbers.iter().sum::<f64>().to_string()) };
/// let tool = FnTool::new("sum", "Adds numbers.", add).effect(Effect::ReadOnly);
/// ```
pub struct FnTool<A> {
    spec: Spec,
    run: Function<A>,
    lookup: Option<Function<A>>,
    timeout: Duration,
    subjects: fn(&Call) -> Vec<Subject>,
}

impl<A: DeserializeOwned + JsonSchema + Send + 'static> FnTool<A> {
    /// A tool that calls `run`.
    pub fn new<F, R>(
        name: impl Into<String>,
        description: impl Into<String>,
        run: impl Fn(A, Call) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<R, ToolError>> + Send + 'static,
        R: Into<Output>,
    {
        let run: Function<A> = Arc::new(move |args, call| {
            let running = run(args, call);
            Box::pin(async { Ok(Evidence::Finished(running.await?.into())) })
        });
        Self {
            spec: Spec::new::<A>(name, description, Effect::Opaque),
            run,
            lookup: None,
            timeout: DEFAULT_TIMEOUT,
            subjects: Subject::of_arguments,
        }
    }

    /// Replaces the schema that came from the argument type.
    pub fn parameters(mut self, schema: &serde_json::Value) -> Self {
        self.spec.parameters = schema.to_string();
        self
    }

    /// Declares the effect class.
    pub fn effect(mut self, effect: Effect) -> Self {
        self.spec.effect = effect;
        self
    }

    /// Makes the tool [`Effect::Checkable`]. After a crash, `lookup` gives the call's result if it took effect,
    /// and `None` only if it did not and no request still on its way can make it.
    pub fn lookup<F, R>(mut self, lookup: impl Fn(A, Call) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Option<R>, ToolError>> + Send + 'static,
        R: Into<Output>,
    {
        self.lookup = Some(Arc::new(move |args, call| {
            let looking = lookup(args, call);
            Box::pin(async {
                Ok(looking.await?.map_or(Evidence::NotApplied, |found| Evidence::Finished(found.into())))
            })
        }));
        self.effect(Effect::Checkable)
    }

    /// Lets calls run alongside other independent ones.
    pub fn independent(mut self) -> Self {
        self.spec.independent = true;
        self
    }

    /// Replaces the default of [`Tool::subjects`].
    pub fn subjects(mut self, subjects: fn(&Call) -> Vec<Subject>) -> Self {
        self.subjects = subjects;
        self
    }

    /// Replaces the default limit of 30 seconds. An effect that runs out of time is in doubt. For a
    /// [`Effect::Stepwise`] tool the limit is on each step.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }
}

async fn within<A>(timeout: Duration, function: Function<A>, args: A, call: Call) -> Evidence {
    let cancel = call.cancel.clone();
    match tokio::time::timeout(timeout, function(args, call)).await {
        Ok(Ok(evidence)) => evidence,
        Ok(Err(error)) if error.is::<Stopped>() && cancel.is_cancelled() => {
            Evidence::Cancelled(Output::error("Cancelled by the user. The steps that were done stay done."))
        }
        Ok(Err(error)) if error.is::<Stopped>() => Evidence::Running,
        Ok(Err(error)) => Evidence::Unknown(format!("The tool gave an error: {error}")),
        Err(_) => Evidence::Unknown(format!("The tool gave no answer within {timeout:?}.")),
    }
}

impl<A: DeserializeOwned + Send + 'static> FnTool<A> {
    fn start(&self, call: Call) -> Result<impl Future<Output = Evidence> + Send + use<A>, Output> {
        let overall = if self.spec.effect == Effect::Stepwise { Duration::MAX } else { self.timeout };
        Ok(within(overall, self.run.clone(), call.parse()?, Call { step_timeout: self.timeout, ..call }))
    }
}

impl<A: DeserializeOwned + Send + 'static> Tool for FnTool<A> {
    fn spec(&self) -> &Spec {
        &self.spec
    }

    fn subjects(&self, call: &Call) -> Vec<Subject> {
        (self.subjects)(call)
    }

    fn prepare(&self, call: Call) -> BoxFuture<'_, Result<Prepared, Output>> {
        Box::pin(async move { Ok(Prepared::new(self.start(call)?)) })
    }

    fn reattach(&self, call: Call, plan: Bytes) -> BoxFuture<'_, Evidence> {
        match self.start(call.clone()).ok().filter(|_| self.spec.effect == Effect::Stepwise) {
            Some(running) => Box::pin(running),
            None => self.inspect(call, plan),
        }
    }

    fn inspect(&self, call: Call, _plan: Bytes) -> BoxFuture<'_, Evidence> {
        Box::pin(async move {
            match (&self.lookup, call.parse()) {
                (Some(lookup), Ok(args)) => within(self.timeout, lookup.clone(), args, call).await,
                (None, _) | (_, Err(_)) => Evidence::Unknown(String::new()),
            }
        })
    }
}
