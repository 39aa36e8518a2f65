//! The real command line, plus kill points, a trace of its syncs, and a tool of each remaining effect class.
//!
//! `FAULT_TRACE` names a file that gets a line per point reached and per sync. `FAULT_AT` names the point at which
//! the engine is killed, or `keeper:POINT` for the keeper.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use oncely_tools::{Call, Effect, FnTool, JsonSchema, Tool};
use rustix::process::{Signal, getpid, getppid, kill_process};

/// The keeper takes over before `main`, so the hooks must be in place earlier still.
// SAFETY: the loader calls each entry of this section once, as a C function, and ours needs no arguments.
#[used]
#[unsafe(link_section = ".init_array.00200")]
static EARLY: extern "C" fn() = install_hooks;

extern "C" fn install_hooks() {
    oncely_store::ON_POINT.set(|point| reach(&format!("{point:?}"))).ok();
    oncely_tools::points::ON_POINT.set(|point| reach(&format!("{point:?}"))).ok();
}

fn append(path: impl AsRef<Path>, line: &str) -> std::io::Result<()> {
    OpenOptions::new().create(true).append(true).open(path)?.write_all(format!("{line}\n").as_bytes())
}

fn trace(line: &str) {
    std::env::var_os("FAULT_TRACE").map(|path| append(path, line));
}

fn reach(point: &str) {
    static STRUCK: std::sync::Once = std::sync::Once::new();
    trace(point);
    let Ok(wanted) = std::env::var("FAULT_AT") else { return };
    let in_keeper = std::env::var_os("ONCELY_KEEPER").is_some();
    let victim = match wanted.strip_prefix("keeper:") {
        Some(wanted) if wanted == point && in_keeper => Some(getpid()),
        None if wanted == point && in_keeper => {
            getppid().filter(|parent| std::env::var("FAULT_ENGINE") == Ok(parent.to_string()))
        }
        None if wanted == point => Some(getpid()),
        Some(_) | None => None,
    };
    if let Some(victim) = victim {
        STRUCK.call_once(|| kill_process(victim, Signal::KILL).unwrap_or_default());
    }
}

/// These replace the C library's, so the trace shows the calls that the kernel really got.
#[unsafe(no_mangle)]
extern "C" fn fsync(descriptor: c_int) -> c_int {
    sync(libc::SYS_fsync, descriptor)
}

#[unsafe(no_mangle)]
extern "C" fn fdatasync(descriptor: c_int) -> c_int {
    sync(libc::SYS_fdatasync, descriptor)
}

fn sync(number: libc::c_long, descriptor: c_int) -> c_int {
    // SAFETY: both calls take one descriptor and touch no memory of ours.
    let result = unsafe { libc::syscall(number, descriptor) } as c_int;
    if result == 0 && std::env::var_os("FAULT_TRACE").is_some() {
        trace(&format!(
            "synced {}",
            fs::read_link(format!("/proc/self/fd/{descriptor}")).unwrap_or_default().display()
        ));
    }
    result
}

#[derive(serde::Deserialize, JsonSchema)]
#[schemars(crate = "oncely_tools::schemars")]
struct Nothing {}

/// A service that logs every request that reaches it, with its key.
async fn request(_: Nothing, call: Call) -> Result<&'static str, oncely_tools::ToolError> {
    append(call.cwd.join("requests"), &call.key.to_string())?;
    Ok("receipt")
}

async fn look_up(_: Nothing, call: Call) -> Result<Option<&'static str>, oncely_tools::ToolError> {
    Ok(fs::read_to_string(call.cwd.join("requests"))
        .unwrap_or_default()
        .contains(&call.key.to_string())
        .then_some("receipt"))
}

/// The kill between its steps is the one that must not repeat the first.
async fn fulfil(_: Nothing, call: Call) -> Result<String, oncely_tools::ToolError> {
    let receipt = call.step("request", |_| async { request(Nothing {}, call.clone()).await.map(String::from) }).await?;
    call.repeatable_step("report", |_| async { Ok(receipt) }).await
}

/// Waits for a signal that says how long to sleep, and then makes its request.
async fn remind(_: Nothing, call: Call) -> Result<String, oncely_tools::ToolError> {
    let delay = Duration::from_secs(call.signal("seconds").await?.parse()?);
    call.sleep_until("delay", std::time::SystemTime::now() + delay).await?;
    fulfil(Nothing {}, call).await
}

fn main() -> std::process::ExitCode {
    // SAFETY: there is no other thread yet.
    unsafe { std::env::set_var("FAULT_ENGINE", getpid().to_string()) };
    let tools: [Arc<dyn Tool>; 5] = [
        Arc::new(FnTool::new("remind", "", remind).effect(Effect::Stepwise)),
        Arc::new(FnTool::new("fulfil", "", fulfil).effect(Effect::Stepwise)),
        Arc::new(FnTool::new("charge", "", request).effect(Effect::Keyed { lifetime: Duration::from_secs(3600) })),
        Arc::new(FnTool::new("ship", "", request).lookup(look_up)),
        Arc::new(FnTool::new("email", "", request)),
    ];
    oncely::main_with(tools.into())
}
