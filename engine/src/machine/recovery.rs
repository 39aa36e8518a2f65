//! What to do with an intent that has no outcome. The caller looks at the world; this only decides.

use std::time::Duration;

use oncely_tools::{Effect, Evidence, Output};

#[derive(Debug, PartialEq)]
pub(super) enum Recovery {
    /// Ask the tool for evidence.
    Inspect,
    Settle(Output),
    SettleCancelled(Output),
    Reattach,
    /// Start a new attempt. With `maybe_applied`, only the key makes that safe.
    Run {
        maybe_applied: bool,
    },
    Doubt(String),
}

/// `age` is the time since the first attempt.
pub(super) fn decide(effect: Effect, age: Duration, evidence: Option<Evidence>) -> Recovery {
    match (effect, evidence) {
        (_, Some(Evidence::Finished(output))) => Recovery::Settle(output),
        (_, Some(Evidence::Cancelled(output))) => Recovery::SettleCancelled(output),
        (_, Some(Evidence::Running)) | (Effect::Stepwise, None) => Recovery::Reattach,
        (_, Some(Evidence::NotApplied)) | (Effect::ReadOnly, None) => Recovery::Run { maybe_applied: false },
        (Effect::ReadOnly, Some(Evidence::Unknown(why))) => Recovery::Settle(Output::error(why)),
        (_, Some(Evidence::Unknown(known))) => Recovery::Doubt(known),
        (Effect::Checkable | Effect::Supervised, None) => Recovery::Inspect,
        (Effect::Keyed { lifetime }, None) if age < lifetime => Recovery::Run { maybe_applied: true },
        (Effect::Keyed { .. }, None) => Recovery::Doubt("Its target may no longer remember its key.".into()),
        (Effect::Opaque, None) => Recovery::Doubt(String::new()),
    }
}
