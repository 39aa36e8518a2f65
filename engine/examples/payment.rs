//! A payment tool that charges once, wherever its process dies.

use std::path::Path;
use std::time::Duration;

use oncely_engine::testing::crash_test;
use oncely_engine::tools::{Call, ToolError, serde_json::json};
use oncely_engine::{block_on, tool};

/// Charges the customer.
#[tool(keyed = Duration::from_secs(24 * 3600))]
async fn charge(
    /// The amount
    cents: u64,
    call: Call,
) -> Result<String, ToolError> {
    // The bank is a folder with one file per key, so a repeat changes nothing.
    tokio::task::yield_now().await;
    std::fs::write(call.cwd.join(call.key.to_string()), cents.to_string())?;
    tokio::task::yield_now().await;
    Ok(format!("Charged {cents} cents."))
}

pub(crate) fn main() {
    let world = |bank: &Path| {
        let bank = bank.to_owned();
        (charge, move || bank.read_dir().map_or(0, Iterator::count))
    };
    let report = block_on(crash_test(json!({"cents": 500}), world));
    print!("{report}");
    assert!(report.holds() && report.trials.iter().all(|trial| trial.effects == 1));
}
