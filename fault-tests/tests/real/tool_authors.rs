//! The public crash test tells a true effect class from a false one.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use oncely_engine::testing::{CrashPoint, CrashReport, crash_test};
use oncely_tools::{Bash, Call, Effect, FnTool, JsonSchema, Key};

use super::*;

#[derive(serde::Deserialize, JsonSchema)]
#[schemars(crate = "oncely_tools::schemars")]
struct Nothing {}

type Charges = Arc<Mutex<Vec<Key>>>;

/// Tests a tool that charges a service, after `declare` has given it a class.
async fn payments(honours_keys: bool, declare: fn(FnTool<Nothing>, Charges) -> FnTool<Nothing>) -> CrashReport {
    let world = |_: &Path| {
        let charges = Charges::default();
        let (counted, service) = (charges.clone(), charges.clone());
        let charge = move |_, call: Call| {
            let service = service.clone();
            async move {
                tokio::task::yield_now().await;
                let is_repeat = service.lock().unwrap().contains(&call.key);
                service.lock().unwrap().extend(Some(call.key).filter(|_| !(honours_keys && is_repeat)));
                tokio::task::yield_now().await;
                Ok("charged")
            }
        };
        (
            move || declare(FnTool::new("charge", "", charge.clone()), charges.clone()),
            move || counted.lock().unwrap().len(),
        )
    };
    crash_test(json!({}), world).await
}

fn broken_at(report: &CrashReport) -> Vec<CrashPoint> {
    report.trials.iter().filter(|trial| trial.violation.is_some()).map(|trial| trial.point).collect()
}

#[tokio::test]
async fn true_declarations_hold_and_false_ones_are_named() {
    let keyed = |tool: FnTool<_>, _| tool.effect(Effect::Keyed { lifetime: Duration::from_secs(60) });
    let honest = |tool: FnTool<_>, charges: Charges| {
        tool.lookup(move |_, call| {
            std::future::ready(Ok(charges.lock().unwrap().contains(&call.key).then_some("charged")))
        })
    };
    for report in [payments(false, |tool, _| tool).await, payments(true, keyed).await, payments(false, honest).await] {
        assert!(report.holds() && report.trials.len() == 6, "{report}");
    }
    let after_the_charge = [CrashPoint::DuringEffect(2), CrashPoint::BeforeOutcome];
    assert_eq!(broken_at(&payments(false, keyed).await), after_the_charge);
    assert_eq!(
        broken_at(&payments(false, |tool, _| tool.lookup(|_, _| async { Ok(None::<String>) })).await),
        after_the_charge
    );
    assert!(
        payments(false, |tool, _| tool.effect(Effect::ReadOnly))
            .await
            .to_string()
            .contains("declared read-only and has an effect")
    );
}

#[tokio::test]
async fn bash_in_an_embedding_program_passes() {
    let world = |workspace: &Path| {
        let ledger = workspace.join("ledger");
        (Bash::default, move || fs::read_to_string(&ledger).unwrap_or_default().lines().count())
    };
    let report = crash_test(json!({"command": "echo x >> ledger"}), world).await;
    assert!(report.holds(), "{report}");
}
