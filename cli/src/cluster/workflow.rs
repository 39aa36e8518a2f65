//! The workflow of one session. Its history grows with orders and long waits, and not with steps.

use std::time::{Duration, UNIX_EPOCH};

use temporalio_common::RetryPolicy;
use temporalio_macros::{workflow, workflow_methods};
use temporalio_sdk::{ActivityOptions, ContinueAsNewOptions, SyncWorkflowContext, WorkflowContext, WorkflowResult};

use super::worker::Driver;

/// How long a worker may be silent before its sessions go to others.
const FAILOVER: Duration = Duration::from_secs(10);
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(30);
/// Temporal wants a limit. An activity that reaches it is started again.
const A_YEAR: Duration = Duration::from_secs(365 * 24 * 60 * 60);

#[workflow]
#[derive(Default)]
pub struct OncelySession {
    has_orders: bool,
}

#[workflow_methods]
impl OncelySession {
    /// Ends when the session needs a person or a prompt. The next order starts it again.
    #[run]
    pub async fn run(context: &mut WorkflowContext<Self>, name: String) -> WorkflowResult<()> {
        while !context.continue_as_new_suggested() {
            context.state_mut(|session| session.has_orders = false);
            let retry = RetryPolicy::builder().maximum_interval(MAX_RETRY_PAUSE).build();
            let options =
                ActivityOptions::with_start_to_close_timeout(A_YEAR).heartbeat_timeout(FAILOVER).retry_policy(retry);
            match context.execute_activity(Driver::drive, name.clone(), options.build()).await? {
                _ if context.state(|session| session.has_orders) => {}
                None => return Ok(()),
                Some(wake) => {
                    let (wake, now) =
                        (UNIX_EPOCH + Duration::from_millis(wake), context.workflow_time().unwrap_or(UNIX_EPOCH));
                    temporalio_sdk::workflows::select! {
                        _ = context.timer(wake.duration_since(now).unwrap_or_default().clamp(Duration::from_millis(1), A_YEAR)) => {}
                        _ = context.wait_condition(|session: &Self| session.has_orders) => {}
                    }
                }
            }
        }
        context.continue_as_new(name, ContinueAsNewOptions::default())?;
        Ok(())
    }

    #[signal]
    pub fn ordered(&mut self, _: &mut SyncWorkflowContext<Self>, (): ()) {
        self.has_orders = true;
    }
}
