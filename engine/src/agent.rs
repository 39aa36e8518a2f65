use std::sync::Arc;
use std::time::SystemTime;

use oncely_tools::{Environment, Secrets, Tool};

use crate::hooks::Hooks;
use crate::machine::Setup;
use crate::{Hook, Millis, Model, Rules, Thinking};

type SecretSource = Arc<dyn Fn(&mut Secrets) + Send + Sync>;

/// A model with its tools, instructions and rules. It holds no state, so one can serve any number of sessions.
#[derive(Clone)]
pub struct Agent {
    pub(crate) setup: Arc<Setup>,
    pub(crate) models: Vec<Arc<dyn Model>>,
    pub(crate) environment: Arc<Environment>,
    pub(crate) hooks: Hooks,
    changing_secrets: Vec<SecretSource>,
    tools: Vec<Arc<dyn Tool>>,
}

impl Agent {
    /// An agent with no tools, no system prompt and the default [`Rules`].
    pub fn new(model: impl Model + 'static) -> Self {
        Self::without_model().fallback(model)
    }

    /// An agent that cannot run, but whose tools can still account for open calls when a session is cancelled.
    pub fn without_model() -> Self {
        Self {
            setup: Arc::default(),
            models: Vec::new(),
            environment: Arc::default(),
            hooks: Hooks::default(),
            changing_secrets: Vec::new(),
            tools: Vec::new(),
        }
    }

    fn with(mut self, change: impl FnOnce(&mut Setup)) -> Self {
        change(Arc::make_mut(&mut self.setup));
        self
    }

    /// Adds a model to turn to while those before it are failing.
    pub fn fallback(mut self, model: impl Model + 'static) -> Self {
        let info = model.info().clone();
        if let Some(key) = model.secret().filter(|key| Secrets::looks_real(key)) {
            Arc::make_mut(&mut self.environment).secrets.add(&format!("{}-key", info.id.provider), key);
        }
        self.models.push(Arc::new(model));
        self.with(|setup| setup.models.push(info))
    }

    /// Adds a tool, in place of any with the same name.
    pub fn tool(self, tool: impl Tool + 'static) -> Self {
        self.tools([Arc::new(tool) as Arc<dyn Tool>])
    }

    /// Adds several.
    pub fn tools(mut self, tools: impl IntoIterator<Item = Arc<dyn Tool>>) -> Self {
        for tool in tools {
            let spec = tool.spec().clone();
            self.tools.retain(|other| other.spec().name != spec.name);
            self.tools.push(tool);
            self = self.with(|setup| {
                [&mut setup.tools, &mut setup.retired]
                    .into_iter()
                    .for_each(|specs| specs.retain(|other| other.name != spec.name));
                setup.tools.push(spec);
            });
        }
        self
    }

    /// Offers the model only these of its tools, in this order. The others can still recover their open calls.
    pub fn only(self, names: &[impl AsRef<str>]) -> Self {
        self.with(|setup| {
            let position = |spec: &oncely_tools::Spec| names.iter().position(|name| name.as_ref() == spec.name);
            setup.retired.extend(setup.tools.extract_if(.., |spec| position(spec).is_none()));
            setup.tools.sort_by_key(position);
        })
    }

    /// Keeps these of its tools out of requests until a call offers them with [`Recorder::offer`](oncely_tools::Recorder::offer).
    pub fn deferring(self, names: Vec<String>) -> Self {
        self.with(|setup| setup.deferred = names)
    }

    /// Adds a hook. They are asked in this order.
    pub fn hook(mut self, hook: impl Hook + 'static) -> Self {
        let consults = hook.adds_context();
        self.hooks.0.push(Arc::new(hook));
        self.with(|setup| setup.consults |= consults)
    }

    /// Sets the system prompt. A session that began with another one is told of the change in a message.
    pub fn system_prompt(self, prompt: impl Into<String>) -> Self {
        self.with(|setup| setup.prompt = prompt.into())
    }

    /// Sets the thinking level of a reasoning model.
    pub fn thinking(self, thinking: Thinking) -> Self {
        self.with(|setup| setup.thinking = thinking)
    }

    /// Sets limits, policy and the like.
    pub fn rules(self, rules: Rules) -> Self {
        self.with(|setup| setup.rules = Arc::new(rules))
    }

    /// Sets where tools act and what is kept secret. The keys of the agent's models stay secret too.
    pub fn environment(self, mut environment: Environment) -> Self {
        environment.secrets.absorb(&self.environment.secrets);
        Self { environment: Arc::new(environment), ..self }
    }

    /// Has `add` name more secrets before and after each call, for those that are replaced during a run.
    pub fn changing_secrets(mut self, add: impl Fn(&mut Secrets) + Send + Sync + 'static) -> Self {
        self.changing_secrets.push(Arc::new(add));
        self
    }

    pub(crate) fn refresh_secrets(&mut self) {
        self.changing_secrets.iter().for_each(|add| add(&mut Arc::make_mut(&mut self.environment).secrets));
    }

    pub(crate) fn find_tool(&self, name: &str) -> Option<Arc<dyn Tool>> {
        self.tools.iter().find(|tool| tool.spec().name == name).map(|tool| self.hooks.around(tool.clone()))
    }
}

/// The machine that a session runs on. A simulation supplies its own.
pub trait Host: Send + Sync {
    /// The wall clock.
    fn now(&self) -> Millis {
        SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as Millis)
    }

    /// A value that was never returned before.
    fn random(&self) -> [u8; 16] {
        uuid::Uuid::new_v4().into_bytes()
    }

    /// Names the current boot.
    fn boot_id(&self) -> Option<String> {
        oncely_tools::sys::boot_id().map(String::from)
    }
}

/// The real machine.
pub struct System;

impl Host for System {}
