//! The terminal's modes, which must be put back however we end.

use std::io::{self, Write};

use rustix::termios::{InputModes, LocalModes, OptionalActions, Termios, tcgetattr, tcsetattr};

/// Ends synchronized output and bracketed paste, drops any colour and shows the cursor.
const RESET: &[u8] = b"\x1b[?2026l\x1b[?2004l\x1b[0m\x1b[?25h";

pub(super) struct Modes(Termios);

impl Modes {
    pub(super) fn take() -> io::Result<Self> {
        let modes = Self(tcgetattr(io::stdin())?);
        modes.hold();
        Ok(modes)
    }

    /// The editor leaves raw mode between two reads. Keys typed just then must not be echoed, changed or fatal.
    fn hold(&self) {
        let mut quiet = self.0.clone();
        quiet.local_modes.remove(LocalModes::ECHO | LocalModes::ICANON | LocalModes::ISIG);
        quiet.input_modes.remove(InputModes::ICRNL);
        tcsetattr(io::stdin(), OptionalActions::Now, &quiet).ok();
    }

    pub(super) fn restore(&self) {
        tcsetattr(io::stdin(), OptionalActions::Now, &self.0).ok();
        io::stdout().write_all(RESET).and_then(|()| io::stdout().flush()).ok();
    }

    /// Lends the terminal, as we found it, to something else.
    pub(super) fn lend<T>(&self, work: impl FnOnce() -> T) -> T {
        self.restore();
        let result = work();
        self.hold();
        result
    }
}
