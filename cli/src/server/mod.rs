//! `oncely serve`: many sessions in one store, behind an HTTP API.

mod events;
mod guard;
mod local;
mod pool;
mod problem;
mod reading;
mod routes;
mod writing;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum_server::accept::NoDelayAcceptor;
use axum_server::tls_rustls::{RustlsAcceptor, RustlsConfig};
use clap::Args;
use oncely_engine::{Store, store};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub(crate) use self::events::KEEP_ALIVE;
use self::guard::Guard;
pub(crate) use self::guard::token_paths;
use self::pool::Pool;
use crate::args::Launch;
use crate::config::Home;
use crate::config::shared::Shared;
use crate::headless::Signals;
use crate::socket::Listener;
use crate::{Error, Result, places, text};

const BACKLOG: u32 = 4096;
const FIRST_REQUEST_PATIENCE: Duration = Duration::from_secs(30);

/// Flags of the commands that run many sessions.
#[derive(Args)]
pub(crate) struct HostFlags {
    /// The most sessions at work at once. One that is finished, held or asleep does not count
    #[arg(long, value_name = "N", default_value_t = 2000, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    pub max_sessions: u32,
    /// The most requests under way at one provider. Others wait their turn
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    pub max_requests: u32,
    #[command(flatten)]
    pub launch: Launch,
}

impl HostFlags {
    /// Readies this process for many sessions.
    pub(crate) fn prepare(&self, home: Home, secrets: Vec<(&'static str, String)>, has_rivals: bool) -> Home {
        let files = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).ok();
        let shared = Arc::new(Shared::of_host(self.max_requests as usize, secrets, has_rivals));
        Home { shared, loads_plugins: !self.launch.no_extensions, ..home }
    }
}

#[derive(Args)]
pub(crate) struct Serve {
    /// Where to listen. Any address but loopback needs --tls-cert
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:7411")]
    listen: SocketAddr,
    /// A name under which clients may reach the server, besides localhost and its addresses
    #[arg(long, value_name = "NAME")]
    host: Vec<String>,
    /// The certificate chain, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    #[command(flatten)]
    flags: HostFlags,
}

impl Serve {
    pub(crate) async fn run(self, home: Home) -> Result<()> {
        let (tls, mut signals, path) = (self.tls().await?, Signals::catch()?, places::server_store(&home)?);
        let (store, _only_server) = own(&path)?;
        let (listener, address) = self.bind().map_err(|error| {
            Error::Usage(format!("cannot listen on {}: {error}; choose another address with --listen", self.listen))
        })?;
        let guard = Guard::new(&home, self.host)?;
        let home = self.flags.prepare(home, guard.secrets(), false);
        let pool = Pool::start(home.clone(), store, self.flags.launch, self.flags.max_sessions as usize).await?;
        let served = pool.clone();
        let _local = Listener::bind(&path, move |input, output| local::serve(served.clone(), input, output))
            .map_err(Error::io("listen for the local commands"))?;
        let scheme = if tls.is_some() { "https" } else { "http" };
        text::print(format_args!("{scheme}://{address}\n"))?;
        text::say(format_args!(
            "the token is in {}, and an auditor's in read-token beside it",
            token_paths(&home)[0].display()
        ));
        let service = routes::all(pool.clone(), guard).into_make_service();
        let server = axum_server::from_tcp(listener).map_err(Error::io("listen"))?;
        let server = server.first_request_timeout(FIRST_REQUEST_PATIENCE).acceptor(NoDelayAcceptor);
        let serving = async {
            match tls {
                Some(tls) => server.map(|plain| RustlsAcceptor::new(tls).acceptor(plain)).serve(service).await,
                None => server.serve(service).await,
            }
        };
        let result = tokio::select! {
            served = serving => served.map_err(Error::io("serve")),
            error = pool.broken() => Err(error),
            signal = signals.next() => {
                Err(Error::with_code(signal.code().into(), "stopped; unfinished runs go on at the next start".into()))
            }
        };
        pool.close().await;
        result
    }

    async fn tls(&self) -> Result<Option<RustlsConfig>> {
        let Some((chain, key)) = self.tls_cert.as_ref().zip(self.tls_key.as_ref()) else {
            let open =
                "other machines could read the token on its way; add --tls-cert and --tls-key, or listen on loopback";
            return if self.listen.ip().is_loopback() { Ok(None) } else { Err(Error::Usage(open.into())) };
        };
        oncely_tools::net::choose_cryptography();
        let unusable = |error| Error::Usage(format!("cannot use {} and {}: {error}", chain.display(), key.display()));
        RustlsConfig::from_pem_file(chain, key).await.map(Some).map_err(unusable)
    }

    fn bind(&self) -> std::io::Result<(std::net::TcpListener, SocketAddr)> {
        use tokio::net::TcpSocket;
        let socket = if self.listen.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true).and_then(|()| socket.bind(self.listen))?;
        let address = socket.local_addr()?;
        Ok((socket.listen(BACKLOG)?.into_std()?, address))
    }
}

/// A new store has no file to lock until its first commit, so a lock beside it keeps a second server out.
fn own(path: &std::path::Path) -> Result<(Store, std::fs::File)> {
    let create = || {
        store::create_private_folder(path.parent().unwrap_or(path))?;
        std::fs::File::create(path.with_extension("lock"))
    };
    let (lock, store) =
        (create().map_err(Error::io(format!("create {}", path.display())))?, Store::open_or_create(path));
    if lock.try_lock().is_err() || matches!(store, Err(store::Error::Busy { .. })) {
        let path = path.display();
        return Err(Error::Busy(format!(
            "{path} is open in another process; end that, or give this server its own --session-dir"
        )));
    }
    Ok((store?, lock))
}
