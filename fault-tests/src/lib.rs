//! Oncely's fault-injection harness. Every check judges by the outside world, never by the journal alone.

mod extensions;
pub mod kill_points;
pub mod long_run;
pub mod random_kills;
pub mod sim;
pub mod stage;
