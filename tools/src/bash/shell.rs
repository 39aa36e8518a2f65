//! A shell that is started ahead of its command, so that its start-up costs the call nothing.

use std::io::{self, PipeReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use bytes::Bytes;
use rustix::process::{Pid, Signal};

use super::spool::Note;
use crate::{Sandbox, sys};

/// Reads a line of [`orders`], then waits for an empty line. If its input ends first, it runs nothing.
const SCRIPT: &str = r#"IFS= read -r _oncely && read -r _ || exit; exec </dev/null; eval "$_oncely"; eval "$_oncely""#;

/// One line of shell that enters `cwd`, exports `env` and leaves `command` in `$_oncely`.
pub(super) fn orders<'a>(cwd: &Path, env: impl Iterator<Item = &'a (String, String)>, command: &str) -> Bytes {
    let mut line = [b"cd -- ", &quote(cwd.as_os_str().as_bytes())[..], b" || exit; unset OLDPWD; export"].concat();
    for (name, value) in env {
        line.push(b' ');
        line.extend(quote(format!("{name}={value}").as_bytes()));
    }
    [&line[..], b"; _oncely=", &quote(command.as_bytes()), b"; shift\n"].concat().into()
}

/// The shell's `$1` is a line break, which cannot itself stand in a line.
fn quote(text: &[u8]) -> Vec<u8> {
    let mut quoted = vec![b'\''];
    for byte in text {
        match byte {
            b'\'' => quoted.extend(br"'\''"),
            b'\n' => quoted.extend(br#"'"$1"'"#),
            _ => quoted.push(*byte),
        }
    }
    quoted.push(b'\'');
    quoted
}

/// How to start a shell.
#[derive(Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub(super) struct Recipe {
    pub launcher: Vec<String>,
    #[serde(with = "sys::path_bytes")]
    pub program: PathBuf,
    pub sandbox: Option<Sandbox>,
}

pub(super) struct Shell {
    pub recipe: Recipe,
    child: Child,
    start_time: Option<u64>,
    /// Its stdout and stderr.
    pub output: PipeReader,
    /// Becomes readable when the shell has exited. The shell stays unreaped, so its group's id cannot be reused.
    pub exit: OwnedFd,
}

impl Shell {
    pub(super) fn start(recipe: &Recipe) -> io::Result<Self> {
        let (output, sink) = io::pipe()?;
        let words: Vec<&Path> = recipe.launcher.iter().map(Path::new).chain([recipe.program.as_path()]).collect();
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).args(["-c", SCRIPT]).arg(&recipe.program).arg("\n").env_remove(sys::KEEPER_VARIABLE);
        command.process_group(0).stdin(Stdio::piped()).stdout(sink.try_clone()?).stderr(sink);
        let child = match &recipe.sandbox {
            Some(sandbox) => {
                sandbox.run(|| sandbox.hidden_variables.iter().fold(&mut command, Command::env_remove).spawn())??
            }
            None => command.spawn()?,
        };
        let exit = sys::exit_notice(Pid::from_child(&child))?;
        Ok(Self { recipe: recipe.clone(), start_time: sys::start_time(child.id()), child, output, exit })
    }

    pub(super) fn is_waiting(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    pub(super) fn note(&self) -> Note {
        Note::Armed { pid: self.child.id(), start_time: self.start_time, boot: sys::boot_id().map(String::from) }
    }

    pub(super) fn arm(&mut self, orders: &[u8]) -> io::Result<()> {
        self.child.stdin.as_mut().expect("open until `go`").write_all(orders)
    }

    pub(super) fn go(&mut self) -> io::Result<()> {
        self.child.stdin.take().expect("open until `go`").write_all(b"\n")
    }

    /// The shell gets no chance to trap this, so it never starts the command's next part.
    pub(super) fn kill(&mut self) {
        self.child.kill().ok();
    }

    pub(super) fn signal_group(&self, signal: Signal) {
        rustix::process::kill_process_group(Pid::from_child(&self.child), signal).ok();
    }

    pub(super) fn reap(&mut self) -> io::Result<ExitStatus> {
        self.child.wait()
    }
}
