//! Plugins that are shared libraries. They are trusted code: nothing here can check that one keeps to the interface.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use super::{MAX_ANSWER_BYTES, version};
use crate::ToolError;

const ABI: u32 = 1;

type Reply = unsafe extern "C" fn(*mut c_void, *const u8, usize);
type Answer = unsafe extern "C" fn(*const u8, usize, Reply, *mut c_void);

/// A library is never unloaded, since its threads may live on.
static LOADED: Mutex<Vec<(PathBuf, String, Answer)>> = Mutex::new(Vec::new());

fn load(path: &Path) -> Result<Answer, ToolError> {
    let (mut loaded, version) = (LOADED.lock().unwrap(), version(path)?);
    match loaded.iter().find(|(known, ..)| known == path) {
        Some((_, known, answer)) if *known == version => return Ok(*answer),
        Some(_) => return Err("it has changed since it was loaded; restart to use the new one".into()),
        None => {}
    }
    let explain = |error: libloading::Error| {
        format!("{error}: {}", std::error::Error::source(&error).map(ToString::to_string).unwrap_or_default())
    };
    // SAFETY: the user installed this library as trusted code, and the header gives these two signatures.
    let answer = unsafe {
        let library = std::mem::ManuallyDrop::new(libloading::Library::new(path).map_err(explain)?);
        match library.get::<unsafe extern "C" fn(u32) -> u32>(b"oncely_plugin_abi").map_err(explain)?(ABI) {
            ABI => *library.get::<Answer>(b"oncely_plugin_answer").map_err(explain)?,
            other => {
                return Err(format!(
                    "it speaks version {other} of the plugin interface, and Oncely version {ABI}; rebuild it"
                )
                .into());
            }
        }
    };
    loaded.push((path.into(), version, answer));
    Ok(answer)
}

unsafe extern "C" fn keep(context: *mut c_void, answer: *const u8, length: usize) {
    if !answer.is_null() {
        // SAFETY: `context` is the vector in `exchange`, and the plugin vouches for `length` bytes.
        unsafe {
            *context.cast::<Vec<u8>>() = std::slice::from_raw_parts(answer, length.min(MAX_ANSWER_BYTES + 1)).into()
        }
    }
}

/// On a thread of its own, which is left behind if the plugin never returns.
pub(super) fn exchange(path: &Path, request: String, patience: Duration) -> Result<Vec<u8>, ToolError> {
    let (function, (sender, answered)) = (load(path)?, std::sync::mpsc::channel());
    std::thread::spawn(move || {
        let (request, mut answer) = (request + "\0", Vec::<u8>::new());
        // SAFETY: the request and the vector outlive the call, after which the plugin may use neither.
        unsafe { function(request.as_ptr(), request.len() - 1, keep, (&raw mut answer).cast()) };
        sender.send(answer)
    });
    let answer = answered.recv_timeout(patience).map_err(|_| format!("it gave no answer within {patience:?}"))?;
    if answer.is_empty() { Err("it returned without an answer".into()) } else { Ok(answer) }
}
