//! The Unix socket on which a store's owner answers other processes, in the RPC protocol.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::Value;
use tokio::io::AsyncReadExt;
use tokio::net::UnixListener;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::task::{JoinHandle, JoinSet};

use crate::{Error, Result, controller};

/// An owner that takes longer is stopped or stuck.
const ANSWER_PATIENCE: Duration = Duration::from_secs(15);
const FIRST_ANSWER_PATIENCE: Duration = Duration::from_secs(2);
const MAX_ADDRESS_BYTES: usize = 100;

fn path_of(store: &Path) -> PathBuf {
    store.with_extension("sock")
}

/// A socket's address is far shorter than a path may be, so a long one goes through a descriptor of its folder.
fn at_address<T>(path: &Path, open: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    match (path.parent(), path.file_name()) {
        (Some(folder), Some(name)) if path.as_os_str().len() > MAX_ADDRESS_BYTES => {
            let folder = File::open(folder)?;
            open(&Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name))
        }
        _ => open(path),
    }
}

/// Serves until dropped.
pub(crate) struct Listener {
    path: PathBuf,
    task: JoinHandle<()>,
}

impl Listener {
    /// Only for the store's owner, who may therefore replace a socket that is there.
    pub(crate) fn bind<F>(
        store: &Path,
        serve: impl Fn(OwnedReadHalf, OwnedWriteHalf) -> F + Clone + Send + 'static,
    ) -> io::Result<Self>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let path = path_of(store);
        std::fs::remove_file(&path).ok();
        let listener = at_address(&path, |address| UnixListener::bind(address))?;
        let token = oncely_engine::Uuid::new_v4().to_string();
        File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(path.with_extension("key"))?
            .write_all(token.as_bytes())?;
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((connection, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                let ((mut input, output), token, serve) = (connection.into_split(), token.clone(), serve.clone());
                connections.spawn(async move {
                    if gives(&mut input, &token).await {
                        serve(input, output).await.ok();
                    }
                });
            }
        });
        Ok(Self { path, task })
    }
}

/// A sandboxed command can reach the socket, but cannot read the token beside it.
async fn gives(input: &mut OwnedReadHalf, token: &str) -> bool {
    let mut given = vec![0; token.len()];
    input.read_exact(&mut given).await.is_ok() && blake3::hash(&given) == blake3::hash(token.as_bytes())
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.task.abort();
        std::fs::remove_file(&self.path).ok();
        std::fs::remove_file(self.path.with_extension("key")).ok();
    }
}

#[derive(Clone)]
pub(crate) struct Client {
    store: PathBuf,
    connection: Arc<Mutex<BufReader<UnixStream>>>,
}

impl Client {
    /// Fails unless the owner answers.
    pub(crate) fn connect(store: &Path) -> Result<Self> {
        let connect = || {
            let mut connection = at_address(&path_of(store), |address| UnixStream::connect(address))?;
            connection.write_all(&std::fs::read(store.with_extension("key"))?).map(|()| connection)
        };
        let connection = connect().map_err(Error::io("reach the session's owner"))?;
        let client = Self { store: store.into(), connection: Arc::new(Mutex::new(BufReader::new(connection))) };
        client.set_patience(Some(FIRST_ANSWER_PATIENCE));
        client.ask(serde_json::json!({"type": "ping"}))?;
        client.set_patience(Some(ANSWER_PATIENCE));
        Ok(client)
    }

    pub(crate) fn set_patience(&self, patience: Option<Duration>) {
        self.connection.lock().unwrap().get_ref().set_read_timeout(patience).ok();
    }

    fn lost(&self, error: &io::Error) -> Error {
        let what = if error.kind() == ErrorKind::WouldBlock { "does not answer" } else { "has just ended" };
        Error::Busy(format!("the process that owns {} {what}; run the command again", self.store.display()))
    }

    /// Sends a command and gives its response's data.
    pub(crate) fn ask(&self, command: Value) -> Result<Value> {
        self.connection
            .lock()
            .unwrap()
            .get_mut()
            .write_all(format!("{command}\n").as_bytes())
            .map_err(|error| self.lost(&error))?;
        loop {
            let line = self.next()?.ok_or_else(|| self.lost(&ErrorKind::UnexpectedEof.into()))?;
            if line["type"] == "response" {
                return controller::outcome(line);
            }
        }
    }

    /// The next event or response, or `None` once the owner has gone.
    pub(crate) fn next(&self) -> Result<Option<Value>> {
        let mut line = String::new();
        self.connection.lock().unwrap().read_line(&mut line).map_err(|error| self.lost(&error))?;
        Ok(serde_json::from_str(&line).ok())
    }
}
