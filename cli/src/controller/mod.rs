//! A session that this process owns, with the commands that any front end can give it.

mod actions;
mod choices;
mod commands;
mod hosted;
mod lines;
mod queries;
mod switching;

use std::sync::{Arc, Mutex};

pub(crate) use commands::{Image, Message, about_store, disposition, node};
pub(crate) use hosted::Standing;
pub(crate) use lines::{commands_from, outcome, response, serve};
use oncely_engine::{Header, Session, State, Store, System, Uuid};
pub(crate) use switching::{Follower, Fork, fork};
use tokio::sync::mpsc;

use crate::args::Launch;
use crate::assemble::{self, ApiKey, Assembly, Past};
use crate::config::Home;
use crate::config::settings::Settings;
use crate::pi::Feed;
use crate::places::{self, Place};
use crate::reader::Source;
use crate::socket::Listener;
use crate::{Result, text};

#[derive(Clone)]
pub(crate) struct Controller(Arc<Inner>, Option<Arc<(&'static str, String)>>);

struct Inner {
    home: Home,
    api_key: ApiKey,
    current: Mutex<Current>,
    /// Each gets the feed of every session that is switched to.
    followers: Mutex<Vec<mpsc::UnboundedSender<Feed>>>,
}

struct Current {
    session: Session,
    header: Header,
    launch: Launch,
    assembly: Option<Arc<Assembly>>,
    /// False for `--no-session`.
    on_disk: bool,
    /// Whether the store is somebody else's to close and to answer for.
    is_guest: bool,
    listener: Option<Listener>,
}

/// Which session to own.
pub(crate) enum Target {
    New {
        name: Option<String>,
    },
    /// This workspace's session of this name, old or new.
    Named(String),
    Existing(Place),
    /// One in a store that is already open.
    Opened(Store, Uuid),
    /// One, old or new, in a store that the caller goes on owning.
    Guest(Store, Header),
    InMemory,
}

impl Target {
    fn open(self, home: &Home) -> Result<Session> {
        let create = |store: Store, id, name| {
            let header = Header { id, name, cwd: home.cwd.clone(), parent: None };
            Ok(Session::on_host(&store, header, Arc::new(System))?)
        };
        let id = Uuid::new_v4();
        match self {
            Self::InMemory => create(Store::in_memory(), id, None),
            Self::New { name } => {
                create(Store::create(places::path_for(home, &home.cwd, name.as_deref(), id)?), id, name)
            }
            Self::Named(name) => match places::path_for(home, &home.cwd, Some(&name), id)? {
                path if path.exists() => Self::Existing(Place { path, id: None }).open(home),
                path => create(Store::create(path), id, Some(name)),
            },
            Self::Existing(place) => {
                let store = Store::open(&place.path)?;
                let id = Source::File(store.clone()).session_in(&place)?;
                Self::Opened(store, id).open(home)
            }
            Self::Opened(store, id) => Ok(Session::open(&store, id)?),
            Self::Guest(store, header) => Ok(Session::on_host(&store, header, Arc::new(System))?),
        }
    }
}

pub(crate) fn has_work(state: &State) -> bool {
    !state.queue.is_empty() || state.batch.is_some() || state.run.as_ref().is_some_and(|run| run.is_resumable())
}

pub(crate) fn refuse_sub_agent(header: &Header, store: &Store) -> Result<()> {
    if header.is_sub_agent_in(store) { Err(places::only_with_parent(header)) } else { Ok(()) }
}

impl Controller {
    /// Takes the session over. It has no agent until [`configure`](Self::configure).
    pub(crate) async fn open(home: Home, target: Target, api_key: Option<String>) -> Result<Self> {
        let (on_disk, is_guest) = (!matches!(target, Target::InMemory), matches!(target, Target::Guest(..)));
        let session = target.open(&home)?;
        let header = session.read(|state| state.header.clone()).await?;
        let current =
            Current { session, header, launch: Launch::default(), assembly: None, on_disk, is_guest, listener: None };
        Ok(Self(
            Arc::new(Inner {
                home,
                api_key: ApiKey(api_key, Default::default()),
                current: Mutex::new(current),
                followers: Mutex::default(),
            }),
            None,
        ))
    }

    fn current(&self) -> std::sync::MutexGuard<'_, Current> {
        self.0.current.lock().unwrap()
    }

    pub(crate) fn home(&self) -> &Home {
        &self.0.home
    }

    pub(crate) fn session(&self) -> Session {
        let session = self.current().session.clone();
        self.1.as_deref().map_or_else(|| session.clone(), |(kind, data)| session.recording(*kind, data))
    }

    /// See [`Session::recording`].
    #[cfg(feature = "cluster")]
    pub(crate) fn recording(&self, kind: &'static str, data: String) -> Self {
        Self(self.0.clone(), Some(Arc::new((kind, data))))
    }

    pub(crate) fn header(&self) -> Header {
        self.current().header.clone()
    }

    /// What to call the session in a command that the user can paste.
    pub(crate) fn handle(&self) -> String {
        places::handle(self.home(), &self.header())
    }

    pub(crate) fn is_on_disk(&self) -> bool {
        self.current().on_disk
    }

    pub(crate) fn assembly(&self) -> Option<Arc<Assembly>> {
        self.current().assembly.clone()
    }

    pub(crate) async fn read<T: Send + 'static>(&self, look: impl FnOnce(&State) -> T + Send + 'static) -> Result<T> {
        Ok(self.session().read(look).await?)
    }

    async fn past(&self) -> Result<Past> {
        let store = self.session().store().clone();
        self.read(|state| Past::of(state, store)).await
    }

    /// Builds the agent. When `resuming`, the flags go on top of those that the run began with.
    pub(crate) async fn configure(&self, flags: &Launch, resuming: bool) -> Result<()> {
        let past = self.past().await?;
        refuse_sub_agent(&self.header(), self.session().store())?;
        let launch = if resuming { flags.over(&past.rules.host) } else { flags.clone() };
        let assembly = assemble::assemble(self.home(), &launch, &self.0.api_key, &past).await?;
        self.session().configure(&assembly.agent).await?;
        let mut current = self.current();
        if current.assembly.as_ref().is_none_or(|before| before.warnings != assembly.warnings) {
            // A host would repeat them each time that a session wakes.
            let is_new = |warning: &&String| !current.is_guest || self.home().shared.is_first_time(warning);
            assembly.warnings.iter().filter(is_new).for_each(text::say);
        }
        (current.launch, current.assembly) = (launch, Some(Arc::new(assembly)));
        Ok(())
    }

    pub(crate) fn launch(&self) -> Launch {
        self.current().launch.clone()
    }

    pub(crate) fn settings(&self) -> Result<Settings> {
        Settings::load(self.home(), &self.header().cwd, &self.launch())
    }

    /// Like [`configure`](Self::configure), for a front end that stays open. The flags are kept even if no agent can
    /// be built, and an unfinished run keeps those that it began with.
    pub(crate) async fn start_with(&self, flags: &Launch) -> Result<()> {
        let stored = self.read(|state| has_work(state).then(|| state.rules.host.clone())).await?;
        self.current().launch = stored.map_or_else(|| flags.clone(), |stored| flags.over(&stored));
        self.reload().await.map(drop)
    }

    /// Reads the configuration afresh.
    pub(crate) async fn reload(&self) -> Result<Arc<Assembly>> {
        self.change(|_| {}).await
    }

    /// Changes the flags, unless no agent can be built from the result.
    pub(crate) async fn change(&self, change: impl FnOnce(&mut Launch)) -> Result<Arc<Assembly>> {
        let mut launch = self.launch();
        change(&mut launch);
        self.configure(&launch, false).await?;
        Ok(self.assembly().expect("it was just built"))
    }

    /// Gives the session its tools and no model, which is enough to cancel its run.
    pub(crate) async fn configure_for_winding_down(&self) -> Result<()> {
        Ok(self.session().configure(&assemble::tools_only(self.home(), &self.past().await?).await?).await?)
    }

    /// Starts answering other processes. Call it once the store exists, and so is known to be ours.
    pub(crate) fn listen(&self) {
        let mut current = self.current();
        if current.on_disk && !current.is_guest && current.listener.is_none() {
            let controller = self.clone();
            let bound = Listener::bind(current.session.store().path(), move |input, output| {
                serve(controller.clone(), input, output, false)
            });
            current.listener = bound
                .inspect_err(|error| text::say(format_args!("other terminals cannot reach this session: {error}")))
                .ok();
        }
    }

    /// Suspends any run and lets go of the store.
    pub(crate) async fn close(&self) {
        let session = self.session();
        // An error here has already been seen by whoever was waiting on the session.
        session.close().await.ok();
        self.current().listener = None;
        if !self.current().is_guest {
            session.store().close();
        }
    }
}
