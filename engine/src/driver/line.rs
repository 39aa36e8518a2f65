//! A running call's line to its driver.

use std::sync::Arc;

use bytes::Bytes;
use oncely_tools::{BoxFuture, FileChange, Recorder, Subject};
use tokio::sync::{mpsc, oneshot};

use super::Driver;
use super::calls::Report;
use crate::machine::{Attempt, Input};
use crate::state::signal_note;
use crate::{CallId, HeldBelow, Record, Rules};

pub(crate) struct Line {
    call: CallId,
    reports: mpsc::UnboundedSender<Report>,
    tool: String,
    rules: Arc<Rules>,
}

/// A call that waits for the signal of this name.
pub(super) type Listener = (CallId, String, oneshot::Sender<String>);

/// A call that sleeps until this time.
pub(super) type Sleeper = (CallId, crate::Millis, oneshot::Sender<()>);

impl Line {
    pub(super) fn new(attempt: &Attempt, rules: Arc<Rules>, reports: mpsc::UnboundedSender<Report>) -> Self {
        Self { call: attempt.call, reports, tool: attempt.tool.clone(), rules }
    }

    /// Has the driver do `work`. It never ends if the driver has, since the call must then go no further.
    pub(crate) fn ask<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Driver, CallId, oneshot::Sender<T>) + Send + 'static,
    ) -> BoxFuture<'static, T> {
        let ((reply, replied), call) = (oneshot::channel(), self.call);
        self.reports.send(Report::Asked(call, Box::new(move |driver| work(driver, call, reply)))).ok();
        Box::pin(async {
            match replied.await {
                Ok(answer) => answer,
                Err(_) => std::future::pending().await,
            }
        })
    }

    /// Ends this task, and holds its call until a person has answered its sub-agent.
    pub(crate) async fn hold_for<T: Send + 'static>(&self, below: Option<HeldBelow>) -> T {
        self.ask(|driver, call, _| {
            driver.calls.forget(call);
            driver.feed(Input::HeldBelow(call, below));
        })
        .await
    }

    /// Commits `record` together with the call's outcome.
    pub(crate) fn attach_record(&self, record: Record) {
        drop(self.ask::<()>(|driver, call, _| driver.attached.push((call, record))));
    }
}

impl Recorder for Line {
    fn progress(&self, output: String) {
        self.reports.send(Report::Progress(self.call, output)).ok();
    }

    fn changed(&self, changes: Vec<FileChange>, blobs: Vec<Bytes>) {
        self.reports.send(Report::Changed(self.call, changes, blobs)).ok();
    }

    fn note(&self, name: &str, value: Option<String>, attached: Vec<(String, String)>) -> BoxFuture<'static, ()> {
        let name = name.to_owned();
        let attached = attached.into_iter().map(|(kind, data)| Record::Application { kind, data }).collect();
        self.ask(|driver, call, reply| {
            driver.feed(Input::With(Box::new(Input::Noted(call, name, value)), attached));
            driver.reply_after_sync(reply, ());
        })
    }

    fn recall(&self, name: &str) -> BoxFuture<'static, Option<Option<String>>> {
        let name = name.to_owned();
        self.ask(move |driver, call, reply| driver.reply_after_sync(reply, driver.note(call, &name)))
    }

    fn signal(&self, name: &str) -> BoxFuture<'static, String> {
        let name = name.to_owned();
        self.ask(|driver, call, reply| {
            driver.listeners.push((call, name, reply));
            driver.pass_signals_on();
        })
    }

    fn asleep(&self, time: std::time::SystemTime) -> Box<dyn Send> {
        let until = time.duration_since(std::time::UNIX_EPOCH).unwrap_or_default().as_millis() as crate::Millis;
        Box::new(self.ask(move |driver, call, waiting| {
            driver.sleepers.retain(|(.., waiting)| !waiting.is_closed());
            driver.sleepers.push((call, until, waiting));
        }))
    }

    fn attach(&self, kind: String, data: String) {
        self.attach_record(Record::Application { kind, data });
    }

    fn may_show(&self, whole: &[Subject], part: &[Subject]) -> bool {
        let judge = |tool, subjects: &[Subject]| self.rules.policy.judge_by_name(tool, || subjects.into());
        [self.tool.as_str(), "read"].into_iter().all(|tool| judge(tool, part) <= judge(tool, whole))
    }

    fn offer(&self, tool: &str) {
        let tool = tool.to_owned();
        drop(self.ask::<()>(|driver, _, _| driver.feed(Input::Offer(tool))));
    }
}

impl Driver {
    fn reply_after_sync<T: Send + 'static>(&mut self, reply: oneshot::Sender<T>, value: T) {
        self.after_sync(Box::new(|synced| drop(synced.map(|_| reply.send(value)))));
    }

    fn note(&self, call: CallId, name: &str) -> Option<Option<String>> {
        self.machine.state.call(call)?.notes.get(name).cloned()
    }

    pub(crate) fn pass_signals_on(&mut self) {
        for (call, name, reply) in
            std::mem::take(&mut self.listeners).into_iter().filter(|(.., reply)| !reply.is_closed())
        {
            let waiting =
                self.machine.state.signals.iter().find(|(sent, _)| *sent == name).map(|(_, payload)| payload.clone());
            if waiting.is_some() && self.note(call, &signal_note(&name)).is_none() {
                self.feed(Input::Noted(call, signal_note(&name), waiting));
            }
            match self.note(call, &signal_note(&name)).flatten() {
                Some(payload) => self.reply_after_sync(reply, payload),
                None => self.listeners.push((call, name, reply)),
            }
        }
    }
}
