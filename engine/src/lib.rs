//! A crash-durable agent engine. Every message, request and tool intent is committed before anything depends on it,
//! so a session can be killed anywhere and resumed, and no side effect is repeated on a guess.

mod agent;
pub mod audit;
mod copy;
mod driver;
mod error;
mod events;
mod history;
mod hooks;
#[cfg(feature = "http")]
pub mod http;
mod machine;
mod message;
mod model;
mod policy;
mod read_ahead;
mod record;
mod rules;
mod session;
mod state;
mod sub_agent;
#[cfg(feature = "testing")]
pub mod testing;
mod wording;

pub use agent::{Agent, Host, System};
pub use copy::{Original, adopt_sessions, copy_sessions};
pub use driver::Lull;
pub use error::{Error, Refusal};
pub use events::{Event, Events};
pub use history::{Entries, Listing};
pub use hooks::{Hook, HookResult};
pub use machine::{Admission, Answer, Decision, Submission};
pub use message::*;
pub use model::{Delta, Draft, DraftBlock, Model, ModelInfo, Request};
pub use oncely_store::{self as store, Store};
pub use oncely_tools::{self as tools, tool};
pub use policy::{BadRule, Permission, Policy, Rule, glob};
pub use record::*;
pub use rules::{Compaction, Limits, OnDoubt, Retry, Rules};
pub use session::{Rest, Session, folders, id_from};
pub use state::{Batch, Context, Doubt, OpenCall, Outage, Run, Said, State, Status, Turn, label};
pub use sub_agent::{child_of, sub_agent, sub_agent_in_turn};
pub use uuid::Uuid;

/// Runs `work` on a tokio runtime, for a program that has none of its own.
///
/// # Panics
/// If the runtime cannot be started.
pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime starts").block_on(work)
}
