//! From the engine's events to Pi's.

use std::collections::VecDeque;
use std::sync::Arc;

use oncely_engine::store::Cursor;
use oncely_engine::{
    BlockKind, CallId, Delivery, Delta, Draft, End, Entry, Event, Failure, FailureKind, Hold, Millis, ModelChoice,
    Node, Outcome, Record, Reply, Seq, Source, State, Stop, Summary, Usage, Wake,
};
use oncely_tools::{Content, Effect, Key};
use serde_json::{Value, json};

use super::messages;

/// `agent_end` repeats the run's messages. A long run's are cut to the newest, so that memory stays bounded.
const MAX_RECAP_MESSAGES: usize = 500;

#[derive(Default)]
pub(crate) struct Translator {
    out: Vec<Value>,
    model: Option<ModelChoice>,
    max_retries: Option<u32>,
    cursor: Option<Cursor>,
    at: Millis,
    /// Between `agent_start` and `agent_end`.
    in_agent: bool,
    /// Whether `agent_settled` is still to come.
    unsettled: bool,
    in_turn: bool,
    recap: VecDeque<Value>,
    request: Option<(Millis, Draft)>,
    compaction: Option<&'static str>,
    overflowed: bool,
    retries: u32,
    reply: Value,
    calls: Vec<Call>,
    /// The user's own calls belong to no turn.
    by_user: bool,
    queue: Vec<(Seq, Delivery, String)>,
    /// How the run stands, if it is no longer going.
    rest: Option<(&'static str, Option<String>)>,
}

struct Call {
    place: CallId,
    id: String,
    tool: String,
    args: Arc<str>,
    started: Option<Millis>,
    /// For a command: whether any of its output has been reported.
    streams: Option<bool>,
    result: Option<Value>,
    by_user: bool,
}

impl Call {
    fn new(place: CallId, id: &str, tool: &str, args: &Arc<str>) -> Self {
        let id = if id.is_empty() { format!("call_{}_{}", place.reply, place.index) } else { id.into() };
        Self {
            place,
            id,
            tool: tool.into(),
            args: args.clone(),
            started: None,
            streams: None,
            result: None,
            by_user: false,
        }
    }

    fn all_of(seq: Seq, reply: &Reply) -> Vec<Self> {
        reply
            .calls()
            .enumerate()
            .map(|(index, call)| Self::new(CallId { reply: seq, index }, call.id, call.name, call.args))
            .collect()
    }

    fn event(&self, kind: &str, more: Value) -> Value {
        let mut event = json!({"type": kind, "toolCallId": self.id, "toolName": self.tool});
        if kind != "tool_execution_end" {
            event["args"] = messages::arguments(&self.args);
        }
        if self.by_user {
            event["byUser"] = true.into();
        }
        crate::config::merge(&mut event, &more);
        event
    }

    fn update(&self, partial: Value) -> Value {
        self.event("tool_execution_update", json!({"partialResult": partial}))
    }
}

impl Translator {
    /// A translator for what follows `state`.
    pub(crate) fn after(state: &State) -> Self {
        let call = |open: &oncely_engine::OpenCall| {
            let call = Call::new(open.id, &open.provider_id, &open.tool, &open.args);
            let result = open
                .outcome
                .as_ref()
                .map(|outcome| messages::tool_result(&call.id, &call.tool, &outcome.output, state.updated));
            Call { result, ..call }
        };
        let queue = state
            .queue
            .iter()
            .map(|(seq, prompt)| (*seq, prompt.delivery, Content::text_of(&prompt.content).into_owned()));
        Self {
            model: state.context.model.clone(),
            max_retries: state.rules.retry.max_retries,
            reply: state.context.open_reply().map_or(Value::Null, |(at, reply)| messages::assistant(reply, at)),
            calls: state.calls().map(call).collect(),
            by_user: state.batch.as_ref().is_some_and(|batch| batch.by_user),
            queue: queue.collect(),
            ..Self::default()
        }
    }

    pub(crate) fn is_active(&self) -> bool {
        self.unsettled
    }

    /// Whether a summary that belongs to no run is being made.
    pub(crate) fn is_only_compacting(&self) -> bool {
        self.compaction.is_some() && !self.unsettled
    }

    pub(crate) fn translate(&mut self, event: Event) -> Vec<Value> {
        match event {
            Event::Committed(cursor, entry) => {
                self.cursor = Some(cursor);
                self.entry(cursor.seq, &entry);
            }
            Event::Delta(delta) => self.delta(&delta),
            Event::Progress(place, output) => {
                if let Some(call) = self.calls.iter_mut().find(|call| call.place == place && call.result.is_none()) {
                    call.streams = Some(true);
                    self.out.push(call.update(json!({"content": [{"type": "text", "text": output}], "details": {}})));
                }
            }
            Event::Idle => self.settle(),
        }
        std::mem::take(&mut self.out)
    }

    fn entry(&mut self, seq: Seq, Entry { at, record }: &Entry) {
        self.at = *at;
        match record {
            Record::Opened { crashed: true, .. } => self.out.push(json!({"type": "recovery_start"})),
            Record::Configured(rules) => self.max_retries = rules.retry.max_retries,
            Record::Node { node, .. } => self.node(seq, node),
            Record::Queued(prompt) => {
                self.queue.push((seq, prompt.delivery, Content::text_of(&prompt.content).into_owned()));
                self.queue_update();
            }
            Record::Spent(_) if self.compaction.is_some() => {
                let reason = self.compaction.take();
                self.out
                    .push(json!({"type": "compaction_end", "reason": reason, "aborted": false, "willRetry": false}));
            }
            Record::Named(name) => self.out.push(json!({"type": "session_info_changed", "name": name})),
            Record::CancelRequested | Record::Dequeued if !self.queue.is_empty() => {
                self.queue.clear();
                self.queue_update();
            }
            Record::RunStarted(_) | Record::RunResumed => self.begin_turn(),
            Record::RunEnded(end) => self.end_run(end),
            Record::Suspended => self.rest = Some(("suspended", None)),
            Record::Requested { summary: true } => {
                let reason = if self.overflowed {
                    "overflow"
                } else if self.unsettled {
                    "threshold"
                } else {
                    "manual"
                };
                self.out.push(json!({"type": "compaction_start", "reason": self.compaction.insert(reason)}));
            }
            Record::Requested { summary: false } => self.begin_reply(),
            Record::RequestFailed { failure, fragment, retry } => self.failed(failure, fragment.as_deref(), *retry),
            Record::Intended(intent) => self.start_call(intent.call, intent.key, intent.effect == Effect::Supervised),
            Record::Reattached(place) => self.start_call(*place, None, true),
            Record::Settled { call, key, outcome } => self.end_call(*call, *key, outcome),
            Record::Held(hold) => self.held(hold),
            _ => {}
        }
    }

    fn node(&mut self, seq: Seq, node: &Node) {
        match node {
            Node::Instructions(instructions) => self.whole_message(messages::system(instructions, self.at)),
            Node::Model(choice) => self.model = Some(choice.clone()),
            Node::User { content, queued } => {
                self.begin_turn();
                if queued.is_some() {
                    self.queue.retain(|(seq, ..)| Some(*seq) != *queued);
                    self.queue_update();
                }
                self.whole_message(messages::user(content, self.at));
            }
            Node::Notice(text) => self.whole_message(messages::notice(text, self.at)),
            Node::Reply(reply) => {
                self.calls = Call::all_of(seq, reply);
                self.end_reply(reply, None);
                if self.retries > 0 {
                    self.out.push(json!({"type": "auto_retry_end", "success": true, "attempt": std::mem::take(&mut self.retries)}));
                }
                self.end_turn_if_answered();
            }
            Node::Action { calls, .. } => {
                self.calls = Call::all_of(seq, calls).into_iter().map(|call| Call { by_user: true, ..call }).collect();
                self.by_user = true;
            }
            Node::Summary(summary) => self.end_compaction(Ok(summary), self.overflowed),
        }
    }

    fn begin_turn(&mut self) {
        (self.unsettled, self.rest) = (true, None);
        for (within, event) in [(&mut self.in_agent, "agent_start"), (&mut self.in_turn, "turn_start")] {
            if !std::mem::replace(within, true) {
                self.out.push(json!({"type": event}));
            }
        }
    }

    fn whole_message(&mut self, message: Value) {
        if self.unsettled {
            self.begin_turn();
        }
        self.out.push(json!({"type": "message_start", "message": message}));
        self.end_message(message);
    }

    fn end_message(&mut self, message: Value) {
        self.out.push(json!({"type": "message_end", "message": message}));
        self.recap.push_back(message);
        if self.recap.len() > MAX_RECAP_MESSAGES {
            self.recap.pop_front();
        }
    }

    fn empty_reply(&self) -> Reply {
        let model = self.model.as_ref().map(|choice| choice.model.clone()).unwrap_or_default();
        Reply { model, blocks: Vec::new(), stop: Stop::Aborted, usage: Usage::default(), id: None }
    }

    fn begin_reply(&mut self) {
        self.begin_turn();
        let mut message = messages::assistant(&self.empty_reply(), self.at);
        message["stopReason"] = "pending".into();
        message.as_object_mut().map(|fields| fields.shift_remove("rawStopReason"));
        self.out.push(json!({"type": "message_start", "message": message}));
        (self.request, self.overflowed) = (Some((self.at, Draft::default())), false);
    }

    fn delta(&mut self, delta: &Delta) {
        let Some((_, draft)) = &mut self.request else { return };
        let known = draft.blocks().len();
        let Some(index) = draft.apply(delta) else { return };
        let (kind, usage) = (&draft.blocks()[index].kind, draft.usage());
        let (phase, mut event) = match (delta, kind) {
            (Delta::Open { .. }, BlockKind::Call { id, name }) if index == known => {
                ("start", json!({"id": id, "toolName": name}))
            }
            (Delta::Open { .. }, _) if index == known => ("start", json!({})),
            (Delta::Text { text, .. }, _) => ("delta", json!({"delta": text})),
            _ => return,
        };
        (event["type"], event["contentIndex"]) = (format!("{}_{phase}", family(kind)).into(), index.into());
        self.out
            .push(json!({"type": "message_update", "usage": messages::usage(&usage), "assistantMessageEvent": event}));
    }

    fn end_reply(&mut self, reply: &Reply, error: Option<&str>) {
        if self.request.is_none() {
            self.begin_reply();
        }
        let (began, _) = self.request.take().unwrap_or_default();
        let mut message = messages::assistant(reply, began);
        let mut calls = self.calls.iter();
        for (index, block) in reply.blocks.iter().enumerate().filter(|_| error.is_none()) {
            let mut event = json!({"type": format!("{}_end", family(&block.kind)), "contentIndex": index});
            match block.as_call().and_then(|_| calls.next()) {
                Some(call) => {
                    message["content"][index]["id"] = call.id.as_str().into();
                    event["toolCall"] = message["content"][index].clone();
                }
                None => event["content"] = json!(block.text),
            }
            self.out.push(json!({"type": "message_update", "usage": message["usage"], "assistantMessageEvent": event}));
        }
        if let Some(error) = error {
            (message["stopReason"], message["errorMessage"]) = ("error".into(), error.into());
        }
        message["durationMs"] = self.at.saturating_sub(began).into();
        message["thinkingLevel"] = json!(self.model.as_ref().map(|choice| choice.thinking));
        self.reply = message.clone();
        self.end_message(message);
    }

    fn failed(&mut self, failure: &Failure, fragment: Option<&Reply>, retry: Option<Wake>) {
        if self.compaction.is_some() {
            self.end_compaction(Err(&failure.message), retry.is_some());
        } else {
            self.end_reply(&fragment.cloned().unwrap_or_else(|| self.empty_reply()), Some(&failure.message));
            self.end_turn_if_answered();
        }
        self.overflowed |= failure.kind == FailureKind::Overflow;
        if let Some(Wake { until, fallback }) = retry.filter(|_| failure.kind != FailureKind::Overflow) {
            self.end_agent(true);
            self.retries += 1;
            self.out.push(json!({"type": "auto_retry_start", "attempt": self.retries, "maxAttempts": self.max_retries,
                "delayMs": until.saturating_sub(self.at), "errorMessage": failure.message, "fallback": fallback}));
        }
    }

    fn end_compaction(&mut self, result: Result<&Summary, &str>, will_retry: bool) {
        let mut event = json!({"type": "compaction_end", "reason": self.compaction.take(), "aborted": false, "willRetry": will_retry});
        match result {
            Ok(summary) => event["result"] = messages::compaction(summary),
            Err("") => event["aborted"] = true.into(),
            Err(error) => event["errorMessage"] = error.into(),
        }
        self.out.push(event);
    }

    fn start_call(&mut self, place: CallId, key: impl Into<Option<Key>>, streams: bool) {
        if !self.by_user {
            self.begin_turn();
        }
        let Some(call) = self.calls.iter_mut().find(|call| call.place == place && call.started.is_none()) else {
            return;
        };
        (call.started, call.streams) = (Some(self.at), streams.then_some(false));
        self.out.push(call.event("tool_execution_start", json!({"key": key.into().map(|key| key.to_string())})));
        self.out.extend(streams.then(|| call.update(json!({"content": []}))));
    }

    fn end_call(&mut self, place: CallId, key: Key, Outcome { state, source, output, .. }: &Outcome) {
        self.start_call(place, key, false);
        let Some(call) = self.calls.iter_mut().find(|call| call.place == place) else { return };
        let (text, duration) = (output.as_text(), self.at.saturating_sub(call.started.unwrap_or(self.at)));
        let mut result = json!({"content": messages::content(&output.content)});
        match messages::details(output) {
            Some(details) if details.get("exitCode").is_some() => {
                let seconds = details["wallTimeMs"].as_f64().map(|millis| millis / 1000.0);
                self.out.extend(
                    (call.streams == Some(false))
                        .then(|| call.update(json!({"content": result["content"], "details": {}}))),
                );
                result["structuredContent"] = json!({"output": text, "truncated": details["truncated"], "exit_code": details["exitCode"], "wall_time_seconds": seconds});
            }
            Some(details) => result["details"] = details,
            None if call.tool == "read" && !output.is_error => result["structuredContent"] = json!(text),
            None => {}
        }
        let more = json!({"result": result, "isError": output.is_error, "durationMs": duration, "key": key.to_string(),
            "state": state, "recovered": *source == Source::Recovery});
        self.out.push(call.event("tool_execution_end", more));
        call.result.insert(messages::tool_result(&call.id, &call.tool, output, self.at))["durationMs"] =
            duration.into();
        self.end_turn_if_answered();
    }

    fn end_turn_if_answered(&mut self) {
        if self.calls.iter().all(|call| call.result.is_some()) {
            let results: Vec<_> = self.calls.drain(..).filter_map(|call| call.result).collect();
            if std::mem::take(&mut self.by_user) {
                return;
            }
            results.iter().for_each(|result| self.whole_message(result.clone()));
            self.out.push(json!({"type": "turn_end", "message": self.reply.take(), "toolResults": results}));
            self.in_turn = false;
        }
    }

    fn held(&mut self, hold: &Hold) {
        let call = hold.call().and_then(|(place, _)| self.calls.iter().find(|call| call.place == place));
        self.out.push(messages::hold(hold, call.map(|call| (call.tool.as_str(), &*call.args))));
        (self.unsettled, self.rest) = (true, Some(("held", None)));
    }

    fn end_run(&mut self, end: &End) {
        self.abort_request();
        let why = match end {
            End::Failed(why) | End::Limit(why) => Some(why.clone()),
            End::Done | End::Cancelled | End::Superseded => None,
        };
        if self.retries > 0 {
            self.out.push(json!({"type": "auto_retry_end", "success": false, "attempt": std::mem::take(&mut self.retries), "finalError": why}));
        }
        let status = crate::text::status_word(&oncely_engine::Status::Ended(end.clone()), true);
        (self.unsettled, self.rest) = (true, Some((status, why)));
    }

    /// A request that was aborted before anything came leaves no record.
    fn abort_request(&mut self) {
        if self.request.is_some() {
            self.end_reply(&self.empty_reply(), None);
            self.end_turn_if_answered();
        } else if self.compaction.is_some() {
            self.end_compaction(Err(""), false);
        }
    }

    fn end_agent(&mut self, will_retry: bool) {
        if std::mem::take(&mut self.in_agent) {
            self.out.push(
                json!({"type": "agent_end", "messages": std::mem::take(&mut self.recap), "willRetry": will_retry}),
            );
        }
        self.in_turn = false;
    }

    fn settle(&mut self) {
        self.abort_request();
        self.end_agent(false);
        if std::mem::take(&mut self.unsettled) {
            let (status, why) = self.rest.take().unwrap_or(("held", None));
            let head = self.cursor.map(|cursor| cursor.hash.to_string());
            self.out.push(json!({"type": "agent_settled", "aborted": status == "cancelled", "status": status, "reason": why, "head": head}));
        }
    }

    fn queue_update(&mut self) {
        let texts = |steering: bool| {
            self.queue
                .iter()
                .filter(move |(_, delivery, _)| (*delivery == Delivery::Steer) == steering)
                .map(|(.., text)| text)
        };
        self.out.push(json!({"type": "queue_update", "steering": Vec::from_iter(texts(true)), "followUp": Vec::from_iter(texts(false))}));
    }
}

fn family(kind: &BlockKind) -> &'static str {
    match kind {
        BlockKind::Text => "text",
        BlockKind::Thinking | BlockKind::RedactedThinking => "thinking",
        BlockKind::Call { .. } => "toolcall",
    }
}
