use std::io;

use oncely_engine::{Refusal, store};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Every way to end with another exit code than 0.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("{0}")]
    Failed(String),
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    Held(String),
    #[error("{0}")]
    Limit(String),
    #[error("{0}")]
    Busy(String),
    #[error("{0}")]
    Damaged(String),
    #[error("{0}")]
    Cancelled(String),
    #[error("{0}")]
    Suspended(String),
    #[error("cannot {doing}: {source}")]
    Io { doing: String, source: io::Error },
    /// Whoever was reading our output has had enough, which is no failure.
    #[error("the output was closed")]
    ReaderLeft,
}

impl Error {
    pub(crate) fn code(&self) -> u8 {
        match self {
            Self::ReaderLeft => 0,
            Self::Failed(_) | Self::Io { .. } => 1,
            Self::Usage(_) => 2,
            Self::Held(_) => 3,
            Self::Limit(_) => 4,
            Self::Busy(_) => 5,
            Self::Damaged(_) => 6,
            Self::Cancelled(_) => 130,
            Self::Suspended(_) => 143,
        }
    }

    /// The error that another process reported with this code.
    pub(crate) fn with_code(code: u64, message: String) -> Self {
        let kinds = [Self::Usage, Self::Held, Self::Limit, Self::Busy, Self::Damaged, Self::Cancelled, Self::Suspended];
        kinds.into_iter().find(|kind| u64::from(kind(String::new()).code()) == code).unwrap_or(Self::Failed)(message)
    }

    pub(crate) fn io(doing: impl std::fmt::Display) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Io { doing: doing.to_string(), source }
    }

    /// For a failed write to stdout.
    pub(crate) fn output(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::BrokenPipe { Self::ReaderLeft } else { Self::io("write the output")(error) }
    }
}

impl From<store::Error> for Error {
    fn from(error: store::Error) -> Self {
        match &error {
            store::Error::Busy { path } if path.ends_with(crate::places::SERVER_STORE) => {
                Self::Busy(format!("{error}; use `oncely attach`, or stop the server first"))
            }
            store::Error::Busy { .. } => {
                Self::Busy(format!("{error}; follow it with `oncely watch`, or end it with `oncely abort`"))
            }
            store::Error::Missing { .. } => Self::Usage(format!("{error}; `oncely sessions` lists the sessions")),
            store::Error::Damaged { path, damage } => Self::Damaged(format!(
                "{error}{}. The file was left as it is; `oncely verify --salvage {}` copies what is intact into a new session",
                extent(path, damage),
                crate::text::shell_word(&path.to_string_lossy())
            )),
            store::Error::Io { .. } => Self::Damaged(format!(
                "{error}. Nothing was started unrecorded; fix the cause, then run the command again"
            )),
            store::Error::NewerFormat { .. } | store::Error::Closed { .. } => Self::Damaged(error.to_string()),
        }
    }
}

impl From<oncely_engine::Error> for Error {
    fn from(error: oncely_engine::Error) -> Self {
        use oncely_engine::Error::*;
        match error {
            Store(error) => error.into(),
            Refused(Refusal::NotCompacted(_)) | Stopped => Self::Failed(error.to_string()),
            Refused(_) | NoSuchSession { .. } => Self::Usage(error.to_string()),
            NewerRecord { .. } => Self::Damaged(error.to_string()),
        }
    }
}

/// Damage to redb's own pages names no record, so this says how far the records reach.
fn extent(path: &std::path::Path, damage: &store::Damage) -> String {
    if matches!(damage, store::Damage::Record { .. } | store::Damage::Blob { .. }) {
        return String::new();
    }
    let intact = store::salvage(path).ok().and_then(|found| Some(found.first()?.records.len())).unwrap_or(0);
    format!("; from record {} on, nothing can be read", intact + 1)
}
