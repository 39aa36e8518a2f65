//! Knowing when a session has nothing to do but wait, so that a host can let go of it.

use super::Driver;
use crate::{CallId, Millis, Status};

/// A shorter wait is not worth closing the session for.
const LONG_WAIT: Millis = 5000;

/// What a session with nothing to do is waiting for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Lull {
    /// A prompt, an answer or a signal.
    Input,
    /// This time, or such input before it.
    Until(Millis),
}

impl Driver {
    pub(crate) fn lull(&self) -> Option<Lull> {
        if self.machine.is_idle() {
            return Some(Lull::Input);
        }
        let sleepers = self.sleepers.iter().filter(|(.., waiting)| !waiting.is_closed());
        let listeners = self.listeners.iter().filter(|(.., waiting)| !waiting.is_closed());
        let waiting = || sleepers.clone().map(|(call, ..)| *call).chain(listeners.clone().map(|(call, ..)| *call));
        // A call may wait in one branch and be in the middle of a step in another.
        let is_between_steps =
            |call: CallId| self.machine.state.call(call).is_some_and(|call| call.notes.values().all(Option::is_some));
        if !self.machine.only_waits(|call| waiting().any(|other| other == call) && is_between_steps(call)) {
            return None;
        }
        let retry = if let Status::Waiting(until) = self.machine.state.status() { Some(until) } else { None };
        match sleepers.map(|(_, until, _)| *until).chain(retry).min() {
            Some(until) => (until > self.host.now() + LONG_WAIT).then_some(Lull::Until(until)),
            None => Some(Lull::Input),
        }
    }
}
