//! Oncely's fault-injection harness. Every check judges by the outside world, never by the journal alone.

pub mod breadth;
pub mod cluster;
pub mod crowd;
mod extensions;
pub mod fuzz;
pub mod kill_points;
pub mod long_run;
pub mod page;
pub mod random_kills;
pub mod server;
pub mod sim;
pub mod stage;
pub mod telemetry;
