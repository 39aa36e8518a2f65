//! Native plugins for Oncely. Build a `cdylib` that calls [`export!`], and put it in a `plugins` folder.
//!
//! ```
//! use oncely_plugin_sdk::{Value, export, json};
//!
//! fn answer(request: Value) -> Value {
//!     match request["type"].as_str() {
//!         Some("describe") => json!({"commands": [{"name": "hello"}]}),
//!         _ => json!({"say": "Hello."}),
//!     }
//! }
//!
//! export!(answer);
//! ```
#![allow(unsafe_code)]

use std::ffi::c_void;

pub use serde_json::{Value, json};

/// The version of the interface in `c/oncely_plugin.h`.
pub const ABI: u32 = 1;

/// Takes the answer, and copies it before it returns.
pub type Reply = unsafe extern "C" fn(context: *mut c_void, answer: *const u8, length: usize);

/// Makes a `fn(Value) -> Value` this library's plugin. It may be called from several threads at once.
#[macro_export]
macro_rules! export {
    ($answer:path) => {
        #[allow(unsafe_code)]
        const _: () = {
            #[unsafe(no_mangle)]
            extern "C" fn oncely_plugin_abi(_newest: u32) -> u32 {
                $crate::ABI
            }

            #[unsafe(no_mangle)]
            unsafe extern "C" fn oncely_plugin_answer(
                request: *const u8,
                length: usize,
                reply: $crate::Reply,
                context: *mut ::std::ffi::c_void,
            ) {
                // SAFETY: the host's promises for this function are those that `serve` needs.
                unsafe { $crate::serve($answer, request, length, reply, context) }
            }
        };
    };
}

/// The body of what [`export!`] defines. A panic gives no answer, which the host reports.
///
/// # Safety
/// `request` must point to `length` bytes, and `reply` must be callable with `context`.
#[doc(hidden)]
pub unsafe fn serve(answer: fn(Value) -> Value, request: *const u8, length: usize, reply: Reply, context: *mut c_void) {
    // SAFETY: the caller vouches for the bytes.
    let request = serde_json::from_slice(unsafe { std::slice::from_raw_parts(request, length) }).unwrap_or_default();
    if let Ok(answer) = std::panic::catch_unwind(|| answer(request).to_string()) {
        // SAFETY: the caller vouches for `reply`, and `answer` outlives the call.
        unsafe { reply(context, answer.as_ptr(), answer.len()) }
    }
}
