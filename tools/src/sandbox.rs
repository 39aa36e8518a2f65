//! Confining tools with Landlock. A confined thread stays so, as does every process that it starts.

use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// What tools may touch. They can read everything that is not hidden, and write only where they are told.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Sandbox {
    /// Folders that may be changed.
    pub writable: Vec<PathBuf>,
    /// Folders whose files may be neither read nor changed, even inside a writable one. Landlock can only grant, so
    /// the folders above these get no new entries, and entries that appear there later cannot be read.
    pub hidden: Vec<PathBuf>,
    /// Folders inside hidden ones that may be read all the same.
    pub readable: Vec<PathBuf>,
    /// Variables that commands do not get.
    pub hidden_variables: Vec<String>,
    /// Whether to forbid TCP connections and listeners.
    pub no_tcp: bool,
}

impl Sandbox {
    /// Runs `work` on a confined thread. It fails, and runs nothing, unless the kernel enforces all of the sandbox.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> io::Result<T> {
        std::thread::scope(|scope| {
            let confined =
                std::thread::Builder::new().spawn_scoped(scope, || self.confine_this_thread().map(|()| work()))?;
            confined.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    #[cfg(not(all(feature = "sandbox", target_os = "linux")))]
    fn confine_this_thread(&self) -> io::Result<()> {
        Err(io::Error::other("a sandbox needs Linux and the `sandbox` feature"))
    }

    #[cfg(all(feature = "sandbox", target_os = "linux"))]
    fn confine_this_thread(&self) -> io::Result<()> {
        use std::os::unix::fs::FileTypeExt;

        use landlock::{
            ABI, Access, AccessFs, AccessNet, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr,
            path_beneath_rules,
        };
        const DEVICES: [&str; 5] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/ptmx", "/dev/shm"];
        // Version 3 is the first that covers truncation.
        let (everything, reading) = (AccessFs::from_all(ABI::V3), AccessFs::from_read(ABI::V3));
        let writing = everything & !AccessFs::MakeChar & !AccessFs::MakeBlock;
        // Root could read any file from the disk itself.
        let devices = std::fs::read_dir("/dev").into_iter().flatten().flatten();
        let disks = devices
            .filter(|device| device.file_type().is_ok_and(|kind| kind.is_block_device()))
            .map(|device| device.path());
        let hidden: Vec<_> = self.hidden.iter().filter_map(|path| path.canonicalize().ok()).chain(disks).collect();
        drop_powers()?;
        let around_hidden = |roots: &[PathBuf]| {
            let roots = roots.iter().filter_map(|root| root.canonicalize().ok());
            roots.flat_map(|root| around(root, &hidden)).collect::<Vec<_>>()
        };
        let confine = || {
            let mut ruleset =
                Ruleset::default().set_compatibility(CompatLevel::HardRequirement).handle_access(everything)?;
            if self.no_tcp {
                ruleset = ruleset.handle_access(AccessNet::from_all(ABI::V4))?;
            }
            (ruleset.create()?.set_compatibility(CompatLevel::BestEffort))
                .add_rules(path_beneath_rules(["/"], AccessFs::ReadDir))?
                .add_rules(path_beneath_rules(around_hidden(&["/".into()]).iter().chain(&self.readable), reading))?
                .add_rules(path_beneath_rules(around_hidden(&self.writable), writing))?
                .add_rules(path_beneath_rules(around_hidden(&DEVICES.map(PathBuf::from)), writing))?
                .restrict_self()
        };
        match confine() {
            Ok(status) if status.ruleset != landlock::RulesetStatus::NotEnforced && status.no_new_privs => Ok(()),
            Ok(_) => Err(io::Error::other("this kernel does not enforce Landlock")),
            Err(error) => {
                Err(io::Error::other(format!("it needs Landlock, from Linux 6.2, or 6.7 to cut TCP ({error})")))
            }
        }
    }
}

/// The largest parts of `root` that hold nothing hidden.
#[cfg(all(feature = "sandbox", target_os = "linux"))]
fn around(root: PathBuf, hidden: &[PathBuf]) -> Vec<PathBuf> {
    // A link would grant its target, which is either granted under its own name or not meant to be.
    if root.is_symlink() || hidden.iter().any(|hidden| root.starts_with(hidden)) {
        Vec::new()
    } else if hidden.iter().any(|hidden| hidden.starts_with(&root)) {
        root.read_dir().into_iter().flatten().flatten().flat_map(|entry| around(entry.path(), hidden)).collect()
    } else {
        vec![root]
    }
}

/// Root's other capabilities reach past Landlock, such as into the environment of the engine's process.
#[cfg(all(feature = "sandbox", target_os = "linux"))]
fn drop_powers() -> io::Result<()> {
    use rustix::thread::{CapabilitySet, CapabilitySets};
    let kept = CapabilitySet::CHOWN | CapabilitySet::DAC_OVERRIDE | CapabilitySet::FOWNER | CapabilitySet::FSETID;
    let permitted = rustix::thread::capabilities(None)?.permitted & kept;
    Ok(rustix::thread::set_capabilities(
        None,
        CapabilitySets { effective: permitted, permitted, inheritable: CapabilitySet::empty() },
    )?)
}
