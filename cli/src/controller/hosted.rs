//! A session that a server or a worker takes up when it has work, and lets go of when it only waits.

use oncely_engine::{Seq, State, Status};

use super::Controller;
use crate::args::Launch;
use crate::{Result, headless};

/// Changes whenever there is news for the user.
pub(crate) type Standing = (Option<Seq>, Status);

fn standing(state: &State) -> Standing {
    (state.run.as_ref().map(|run| run.seq), state.status())
}

impl Controller {
    pub(crate) async fn standing(&self) -> Result<Standing> {
        self.read(standing).await
    }

    /// Builds the agent and goes on with any run. After an error the session can still be cancelled and answered.
    pub(crate) async fn wake(&self, host: &Launch) -> Result<()> {
        let (stored, status) = self.read(|state| (state.rules.host.clone(), state.status())).await?;
        // What was chosen for this session alone outlasts its sleep.
        let own: Launch = serde_json::from_str(&stored).unwrap_or_default();
        let flags = host.for_session(Launch {
            model: own.model,
            thinking: own.thinking,
            settings: own.settings,
            ..Launch::default()
        });
        if let Err(error) = self.start_with(&flags).await {
            return self.configure_for_winding_down().await.and(Err(error));
        }
        if !matches!(status, Status::New | Status::Ended(_)) {
            self.session().resume().await?;
        }
        Ok(())
    }

    /// Runs the notify command if the session stands elsewhere than `before`.
    pub(crate) async fn announce(&self, before: &mut Standing) -> Result<()> {
        let now = self.standing().await?;
        let is_news = *before != now && matches!(now.1, Status::Held(_) | Status::Ended(_));
        if is_news && self.assembly().is_some_and(|assembly| assembly.notify.is_some()) {
            let (rest, controller) = (self.session().rest().await?, self.clone());
            let verdict = headless::verdict(self, &rest).await;
            tokio::task::spawn_blocking(move || headless::notify(&controller, &verdict, Some(&rest))).await.ok();
        }
        *before = now;
        Ok(())
    }
}
