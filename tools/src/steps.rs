//! What a [`Stepwise`](crate::Effect::Stepwise) tool can do across restarts.

use std::cell::RefCell;
use std::time::{Duration, SystemTime};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::points::Point;
use crate::{Call, Key, ToolError};

/// The wall clock may be set, or the machine may sleep.
const CLOCK_CHECK: Duration = Duration::from_secs(60);

tokio::task_local! {
    /// What the step that is being polled has attached.
    static ATTACHED: RefCell<Vec<(String, String)>>;
}

/// The call was cancelled, or its process is stopping, between two steps. Pass it on with `?`.
#[derive(Debug, thiserror::Error)]
#[error("the call was stopped between two steps")]
pub struct Stopped;

impl Call {
    /// Commits a record of the application's own in the same transaction as the result of the step that this is called
    /// in, or else of the call. Without that result there is no record, so a lookup must attach what its tool would.
    pub fn attach(&self, kind: impl Into<String>, data: impl Into<String>) {
        let mut record = Some((kind.into(), data.into()));
        ATTACHED.try_with(|attached| attached.borrow_mut().extend(record.take())).ok();
        record.into_iter().for_each(|(kind, data)| self.recorder.attach(kind, data));
    }

    /// Runs `work` at most once for this call and `name`, and journals its result as JSON. After a restart the result
    /// is given again. `work` gets a key of the step's own. If it fails or is cut short, the call is in doubt.
    pub async fn step<T, F>(&self, name: &str, work: impl FnOnce(Key) -> F) -> Result<T, ToolError>
    where
        T: Serialize + DeserializeOwned,
        F: Future<Output = Result<T, ToolError>>,
    {
        if self.recorder.recall(name).await == Some(None) {
            return Err(format!("its step `{name}` began, and its result was lost").into());
        }
        self.repeatable_step(name, work).await
    }

    /// Like [`step`](Self::step), for work that is safe to repeat: it only reads, or its target honours the key.
    pub async fn repeatable_step<T, F>(&self, name: &str, work: impl FnOnce(Key) -> F) -> Result<T, ToolError>
    where
        T: Serialize + DeserializeOwned,
        F: Future<Output = Result<T, ToolError>>,
    {
        match self.recorder.recall(name).await {
            Some(Some(result)) => return Ok(serde_json::from_str(&result)?),
            // A step that began must be accounted for, even by a call that is stopping.
            Some(None) if self.cancel.is_cancelled() => {
                return Err(format!("its step `{name}` began, and was cancelled").into());
            }
            Some(None) => {}
            None if self.stopping.is_cancelled() => return Err(Stopped.into()),
            None => self.recorder.note(name, None, Vec::new()).await,
        }
        let key = Key(blake3::keyed_hash(self.key.0.as_bytes(), name.as_bytes()));
        let running =
            async { (tokio::time::timeout(self.step_timeout, work(key)).await, ATTACHED.with(RefCell::take)) };
        let (result, attached) = ATTACHED.scope(RefCell::default(), running).await;
        let result =
            result.map_err(|_| format!("its step `{name}` gave no answer within {:?}", self.step_timeout))??;
        Point::BeforeStepCommit.reach();
        self.recorder.note(name, Some(serde_json::to_string(&result)?), attached).await;
        Point::AfterStepCommit.reach();
        Ok(result)
    }

    /// Waits until the time that was first given under this `name`.
    pub async fn sleep_until(&self, name: &str, time: SystemTime) -> Result<(), ToolError> {
        let time = self.repeatable_step(name, |_| async move { Ok(time) }).await?;
        let _asleep = self.recorder.asleep(time);
        while let Ok(left) = time.duration_since(SystemTime::now()) {
            self.stopping.run_until_cancelled(tokio::time::sleep(left.min(CLOCK_CHECK))).await.ok_or(Stopped)?;
        }
        Ok(())
    }

    /// Waits for the session to be sent a signal of this name, takes it and gives its payload. A signal that came
    /// first is kept. Within one call, the same name gives the same payload.
    pub async fn signal(&self, name: &str) -> Result<String, ToolError> {
        Ok(self.stopping.run_until_cancelled(self.recorder.signal(name)).await.ok_or(Stopped)?)
    }
}
