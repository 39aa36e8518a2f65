//! `oncely export`.

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use ed25519_dalek::SigningKey;

use crate::config::Home;
use crate::pi::session_file;
use crate::reader::Reader;
use crate::{Error, Result, bundle, places, report, text};

#[derive(Args)]
pub(crate) struct Export {
    /// A name, the start of an id, or a path [default: this folder's newest]
    session: Option<String>,
    /// The file to write [default: stdout]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// What to write
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    /// The same as --format html
    #[arg(long, conflicts_with = "format")]
    html: bool,
    /// Sign the bundle with this Ed25519 private key in PEM
    #[arg(long, value_name = "KEY", conflicts_with_all = ["html", "format"])]
    sign: Option<PathBuf>,
}

#[derive(ValueEnum, Clone, Copy, Default)]
pub(crate) enum Format {
    /// Every record and kept file, for `verify` and `import`
    #[default]
    Bundle,
    /// A report that needs nothing but a browser
    Html,
    /// A session file that Pi opens
    Pi,
}

impl Format {
    pub(crate) fn write(
        self,
        home: &Home,
        reader: &Reader,
        key: Option<&SigningKey>,
        out: &mut dyn Write,
    ) -> Result<()> {
        match self {
            Self::Bundle => bundle::write(reader, key, out),
            Self::Html => report::write(home, reader, out),
            Self::Pi => session_file::write(reader, out),
        }
    }
}

impl Export {
    /// Pi's `--export SESSION [FILE]`.
    pub(super) fn like_pi(session: &str, output: Option<&String>) -> Self {
        let stem = Path::new(session).file_stem().unwrap_or_default().to_string_lossy();
        let output = Some(output.map_or_else(|| format!("oncely-{stem}.html").into(), PathBuf::from));
        Self { session: Some(session.into()), output, format: Format::Html, html: true, sign: None }
    }

    pub(super) fn run(self, home: &Home) -> Result<()> {
        let reader = Reader::open(&places::find(home, self.session.as_deref())?)?;
        let key = self.sign.as_deref().map(bundle::signing_key).transpose()?;
        let format = if self.html { Format::Html } else { self.format };
        let write = |out: &mut dyn Write| format.write(home, &reader, key.as_ref(), out);
        let Some(path) = &self.output else {
            let mut out = text::buffered_stdout();
            return write(&mut out).and_then(|()| out.flush().map_err(Error::output));
        };
        write_whole(path, write)?;
        text::say(format_args!("wrote {}", path.display()));
        Ok(())
    }
}

/// A private file that replaces `path` only once it is complete.
pub(crate) fn write_whole(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let failed = || Error::io(format!("write {}", path.display()));
    let path = path.canonicalize().or_else(|_| std::path::absolute(path)).map_err(failed())?;
    if path.extension().is_some_and(|extension| extension == "redb")
        || path.metadata().is_ok_and(|file| !file.is_file())
    {
        return Err(Error::Usage(format!("{} is a store or not a regular file; choose another name", path.display())));
    }
    let mut out = BufWriter::new(tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path)).map_err(failed())?);
    write(&mut out)?;
    let file = out.into_inner().map_err(|error| failed()(error.into_error()))?;
    file.as_file().sync_all().and_then(|()| Ok(file.persist(&path).map(drop)?)).map_err(failed())
}
