//! Driving a run to its rest with nobody at the keyboard: output, signals, notification and the exit code.

use std::io::{IsTerminal, Write};
use std::pin::pin;
use std::process::Stdio;
use std::time::{Duration, Instant};

use oncely_engine::{End, Rest, State, Status, Submission};
use serde_json::{Value, json};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::oneshot;

use crate::args::Mode;
use crate::controller::Controller;
use crate::pi::{Feed, messages};
use crate::{Error, Result, progress, text};

const NOTIFY_PATIENCE: Duration = Duration::from_secs(30);
/// Making the socket's files would hold up the first step. Other processes wait far longer than this for it.
const LISTEN_AFTER: Duration = Duration::from_millis(10);

pub(crate) enum Start {
    Submit(Submission),
    Resume,
}

/// Runs the session and closes it. `labelled` puts the session's name on each line, for when several share stdout.
pub(crate) async fn drive(controller: &Controller, start: Start, mode: Mode, labelled: bool) -> Result<()> {
    let result = drive_to_rest(controller, start, mode, labelled).await;
    controller.close().await;
    result
}

async fn drive_to_rest(controller: &Controller, start: Start, mode: Mode, labelled: bool) -> Result<()> {
    let (session, mut signals) = (controller.session(), Signals::catch()?);
    let (created, before, was_told) = controller.read(|state| (state.created, state.seq, was_told(state))).await?;
    let printer = Printer::start(controller, mode, labelled, if created == 0 { text::now() } else { created }).await?;
    let run = async {
        let request_id = match start {
            Start::Submit(submission) => {
                let request_id = submission.request_id.clone();
                session.submit(submission).await.map(|_| request_id)?
            }
            Start::Resume => {
                controller.listen();
                session.resume().await?;
                if let Status::Waiting(until) = controller.read(State::status).await? {
                    text::say(format_args!("waiting for the provider until {}", text::local_time(until)));
                }
                None
            }
        };
        let mut rest = pin!(async {
            match request_id {
                Some(id) => session.rest_of(&id).await,
                None => session.rest().await,
            }
        });
        // An older session may have a dead owner's socket to replace.
        if before == 0
            && let Ok(rest) = tokio::time::timeout(LISTEN_AFTER, &mut rest).await
        {
            return Ok(rest?);
        }
        controller.listen();
        Ok::<_, Error>(rest.await?)
    };
    let rest = signals.during(controller, run).await;
    let result = match &rest {
        Ok(rest) => verdict(controller, rest).await,
        Err(error) => Err(Error::with_code(error.code().into(), error.to_string())),
    };
    let moved = rest.as_ref().is_ok_and(|rest| rest.head.seq > before);
    let printed = signals.or_exit(printer.finish(rest.as_ref().map_or(0, |rest| rest.head.seq))).await;
    if moved || !was_told {
        notify(controller, &result, rest.as_ref().ok());
    }
    let rest = rest?;
    let delivered = printed.and_then(|announced| deliver(controller, &rest, mode, labelled, announced));
    match delivered {
        Ok(()) if rest.is_done() && (moved || !was_told) => session.mark_delivered().await?,
        Ok(()) | Err(Error::ReaderLeft) => {}
        Err(error) => return result.and(Err(error)),
    }
    result
}

fn was_told(state: &State) -> bool {
    state.run.as_ref().is_none_or(|run| run.delivered || run.end.as_ref().is_some_and(|end| *end != End::Done))
}

/// `announced` is whether the events already ended with this rest.
pub(crate) fn deliver(controller: &Controller, rest: &Rest, mode: Mode, labelled: bool, announced: bool) -> Result<()> {
    let cut_off = matches!(&rest.status, Status::Ended(End::Failed(why)) if why.contains("cut off"));
    match mode {
        Mode::Text if rest.answer.is_empty() || !(rest.is_done() || cut_off) => Ok(()),
        Mode::Text => {
            let answer =
                if std::io::stdout().is_terminal() { text::safe(&rest.answer) } else { rest.answer.as_str().into() };
            let label = if labelled { format!("{}: ", controller.handle()) } else { String::new() };
            text::print(format_args!("{label}{}\n", answer.strip_suffix('\n').unwrap_or(&answer)))
        }
        Mode::Json | Mode::Rpc if announced => Ok(()),
        Mode::Json | Mode::Rpc => {
            let (status, head) = (text::status_word(&rest.status, false), rest.head.hash.to_string());
            let settled = json!({"type": "agent_settled", "aborted": status == "cancelled", "status": status, "answer": rest.answer, "head": head});
            text::print(format_args!("{settled}\n"))
        }
    }
}

/// Success only if the task ran to its end. Otherwise the cause and the next step.
pub(crate) async fn verdict(controller: &Controller, rest: &Rest) -> Result<()> {
    let session = controller.handle();
    let resume =
        if controller.is_on_disk() { format!("; go on with `oncely resume {session}`") } else { String::new() };
    let look = |state: &State| {
        let labels: Vec<_> = state.calls().map(|call| (call.id, call.label())).collect();
        (labels, state.doubts.len(), state.queue.len())
    };
    let (labels, doubts, queued) = controller.read(look).await?;
    Err(match &rest.status {
        Status::Ended(End::Done) if doubts > 0 => {
            let count = text::count(doubts, "call");
            text::say(format_args!(
                "the outcome of {count} is unknown, and the model was told so; see `oncely audit {session} --state in_doubt`"
            ));
            return Ok(());
        }
        Status::Ended(End::Done) => return Ok(()),
        Status::New => Error::Usage("the session has had no prompt; give it one with -p".into()),
        Status::Running | Status::Waiting(_) => Error::Suspended(format!("the run is suspended{resume}")),
        Status::Ended(End::Failed(why)) => {
            Error::Failed(format!("{why}{}", resume.replace("; go on", ". Once that is put right, go on")))
        }
        Status::Ended(End::Limit(why)) => Error::Limit(format!(
            "the run reached {why}{resume}{}",
            if resume.is_empty() { "" } else { " and a higher limit" }
        )),
        Status::Ended(End::Cancelled) => {
            Error::Cancelled("the run was cancelled; a new prompt continues the session".into())
        }
        Status::Ended(End::Superseded) => {
            Error::Failed("a later prompt took this run's place before it had finished".into())
        }
        Status::Held(holds) => {
            let label = |hold: &oncely_engine::Hold| {
                labels.iter().find(|(id, _)| Some(*id) == hold.call().map(|(id, _)| id)).map_or("", |(_, label)| label)
            };
            let advice: Vec<_> = holds.iter().map(|hold| text::hold_advice(hold, label(hold), &session)).collect();
            let queued = if queued > 0 {
                format!("\n{} queued until then.", text::count(queued, "message"))
            } else {
                String::new()
            };
            Error::Held(format!("the session is held: {}{queued}", advice.join("\n")))
        }
    })
}

/// Runs the user's notify command. It comes before the answer counts as delivered, so a crash repeats it.
pub(crate) fn notify(controller: &Controller, result: &Result<()>, rest: Option<&Rest>) {
    let (event, message) = match result {
        Ok(()) => ("done", rest.map(|rest| rest.answer.clone()).unwrap_or_default()),
        Err(error @ Error::Held(_)) => ("held", error.to_string()),
        Err(Error::Cancelled(_) | Error::Suspended(_) | Error::Busy(_) | Error::Usage(_)) => return,
        Err(error) => ("failed", error.to_string()),
    };
    let Some(command) = controller.assembly().and_then(|assembly| assembly.notify.clone()) else { return };
    let (header, began) = (controller.header(), Instant::now());
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", &command]).current_dir(&header.cwd).stdin(Stdio::null()).stdout(std::io::stderr());
    shell
        .env("ONCELY_EVENT", event)
        .env("ONCELY_MESSAGE", text::brief(&message, 2000))
        .env("ONCELY_SESSION_ID", header.id.to_string());
    let ran = shell.env("ONCELY_SESSION", header.name.unwrap_or_else(|| text::short(header.id))).spawn().and_then(
        |mut child| {
            while child.try_wait()?.is_none() && began.elapsed() < NOTIFY_PATIENCE {
                std::thread::sleep(Duration::from_millis(2));
            }
            child.kill().and_then(|()| child.wait())
        },
    );
    match ran {
        Ok(status) if status.success() => {}
        Ok(status) => text::say(format_args!("the notify command failed ({status})")),
        Err(error) => text::say(format_args!("the notify command cannot be run: {error}")),
    }
}

pub(crate) struct Signals {
    interrupt: Signal,
    terminate: Signal,
}

impl Signals {
    pub(crate) fn catch() -> Result<Self> {
        let catch = |kind| signal(kind).map_err(Error::io("catch signals"));
        Ok(Self { interrupt: catch(SignalKind::interrupt())?, terminate: catch(SignalKind::terminate())? })
    }

    /// The error that the next signal would end the process with.
    pub(crate) async fn next(&mut self) -> Error {
        tokio::select! {
            _ = self.interrupt.recv() => Error::Cancelled("interrupted".into()),
            _ = self.terminate.recv() => Error::Suspended("terminated".into()),
        }
    }

    async fn or_exit<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            result = work => result,
            signal = self.next() => Err(signal),
        }
    }

    /// SIGINT cancels the run and SIGTERM suspends it. A second SIGINT leaves at once, which is safe as a kill is.
    async fn during<T>(&mut self, controller: &Controller, run: impl Future<Output = Result<T>>) -> Result<T> {
        let (session, mut cancelled) = (controller.session(), false);
        tokio::pin!(run);
        loop {
            tokio::select! {
                biased;
                result = &mut run => return result,
                signal = self.next() => match signal {
                    Error::Cancelled(_) if std::mem::replace(&mut cancelled, true) => std::process::exit(signal.code().into()),
                    Error::Cancelled(_) => session.cancel().await?,
                    _ => session.suspend().await?,
                },
            }
        }
    }
}

/// Shows events from a thread of its own, so that a slow reader of our output holds up neither the run nor a signal.
struct Printer {
    until: oneshot::Sender<u64>,
    done: oneshot::Receiver<Result<bool>>,
}

impl Printer {
    async fn start(controller: &Controller, mode: Mode, labelled: bool, created: u64) -> Result<Self> {
        let ((until, last), (report, done)) = (oneshot::channel(), oneshot::channel());
        let (chatty, header) = (std::io::stderr().is_terminal(), controller.header());
        let label = if labelled { format!("{}: ", controller.handle()) } else { String::new() };
        if mode == Mode::Text && !chatty {
            let events = controller.session().events().await?;
            tokio::spawn(async move { report.send(Ok(report_waits(events, last, &label).await)) });
            return Ok(Self { until, done });
        }
        let (feed, mut out) = (Feed::of(&controller.session()).await?, Vec::new());
        let first = vec![messages::session_header(&header, created)];
        let show = move |events: Vec<Value>| {
            out.clear();
            for mut event in events {
                if let Some(line) = progress::wait(&event) {
                    text::say(format_args!("{label}{line}"));
                } else if let Some(line) = progress::line(&event, false).filter(|_| mode == Mode::Text) {
                    writeln!(std::io::stderr(), "{label}{line}").ok();
                }
                if mode == Mode::Json {
                    if labelled {
                        event["sessionId"] = json!(header.id);
                    }
                    serde_json::to_writer(&mut out, &event).expect("a value encodes");
                    out.push(b'\n');
                }
            }
            let mut stdout = std::io::stdout().lock();
            stdout.write_all(&out).and_then(|()| stdout.flush()).map_err(Error::output)
        };
        std::thread::spawn(move || report.send(crate::reader::wait_for(print(feed, first, last, show)).flatten()).ok());
        Ok(Self { until, done })
    }

    /// Waits until all up to record `seq` is out. Says whether that included the end of a run.
    async fn finish(self, seq: u64) -> Result<bool> {
        self.until.send(seq).ok();
        self.done.await.unwrap_or(Ok(false))
    }
}

async fn print(
    mut feed: Feed,
    first: Vec<Value>,
    mut until: oneshot::Receiver<u64>,
    mut show: impl FnMut(Vec<Value>) -> Result<()>,
) -> Result<bool> {
    let (mut last, mut announced) = (None, false);
    show(first)?;
    while !last.is_some_and(|seq| seq == 0 || feed.has_settled_at(seq)) {
        tokio::select! {
            biased;
            events = feed.next() => {
                let Some(events) = events else { break };
                announced |= events.last().is_some_and(|event| event["type"] == "agent_settled");
                show(events)?;
            }
            seq = &mut until, if last.is_none() => last = Some(seq.unwrap_or(0)),
        }
    }
    Ok(announced)
}

/// When nothing else is shown, this spares the run the cost of translating every event.
async fn report_waits(mut events: oncely_engine::Events, mut until: oneshot::Receiver<u64>, label: &str) -> bool {
    use oncely_engine::{Event, Record};
    while let Ok(Some(event)) =
        tokio::select! { biased; event = events.next() => event, _ = &mut until => return false }
    {
        if let Event::Committed(_, entry) = event
            && let Record::RequestFailed { failure, retry: Some(wake), .. } = &entry.record
        {
            text::say(format_args!(
                "{label}{}",
                progress::retry(&failure.message, wake.until.saturating_sub(entry.at), wake.fallback as u64)
            ));
        }
    }
    false
}
