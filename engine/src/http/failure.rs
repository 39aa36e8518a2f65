//! Sorting a provider's errors by what can be done about them. Structured fields count before prose.

use std::time::Duration;

use reqwest::header::HeaderMap;
use serde_json::Value;

use super::{items, text};
use crate::{Failure, FailureKind};

const MAX_MESSAGE_CHARS: usize = 600;
/// A daily quota may name a wait of seconds.
const DAILY_QUOTA_WAIT: Duration = Duration::from_secs(3600);

const NO_CREDIT_CODES: [&str; 5] =
    ["insufficient_quota", "billing", "insufficient_balance", "credit_balance", "spend_limit"];
const NO_CREDIT_WORDS: [&str; 4] = ["credit balance", "insufficient balance", "spend limit", "spending limit"];
const OVERFLOW_CODES: [&str; 4] = ["context_length", "context_size", "context_window", "request_too_large"];
const OVERFLOW_WORDS: [&str; 12] = [
    "context length",
    "context window",
    "context size",
    "context limit",
    "prompt is too long",
    "prompt too long",
    "input is too long",
    "maximum prompt length",
    "input token count",
    "too many tokens",
    "reduce the length",
    "token limit",
];
const STALE_THINKING_WORDS: [&str; 5] = ["signature", "encrypted", "thinking` block", "thinking block", "'reasoning'"];
/// For an error inside a stream, which has no status of its own.
const STATUS_BY_CODE: [(&str, u16); 13] = [
    ("rate_limit", 429),
    ("slow_down", 429),
    ("resource_exhausted", 429),
    ("overloaded", 529),
    ("unavailable", 503),
    ("server_error", 500),
    ("authentication", 401),
    ("invalid_api_key", 401),
    ("permission", 403),
    ("not_found", 404),
    ("invalid", 400),
    ("context_", 400),
    ("policy", 400),
];

pub(super) fn is_error(event: &Value) -> bool {
    event["error"].is_object() || event["error"].is_string() || event["type"] == "error"
}

pub(super) fn of_response(status: u16, headers: &HeaderMap, body: &[u8]) -> Failure {
    let parsed = serde_json::from_slice(body).unwrap_or_else(|_| Value::from(String::from_utf8_lossy(body)));
    let parsed = parsed.get(0).unwrap_or(&parsed);
    match status {
        200 if is_error(parsed) => in_stream(parsed),
        200 => {
            let message = format!(
                "the answer is not an event stream; check baseUrl and api: {}",
                shorten(&String::from_utf8_lossy(body))
            );
            Failure::new(FailureKind::Unreachable, message)
        }
        _ => classify(Some(status), headers, parsed),
    }
}

pub(super) fn in_stream(event: &Value) -> Failure {
    classify(None, &HeaderMap::new(), event)
}

fn shorten(message: &str) -> String {
    message
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
        .split_inclusive(' ')
        .scan(0, |length, word| {
            // Whole words only, since half a key would escape masking.
            *length += word.len();
            (*length <= MAX_MESSAGE_CHARS).then_some(word)
        })
        .collect()
}

fn classify(http_status: Option<u16>, headers: &HeaderMap, body: &Value) -> Failure {
    let error = if body["error"].is_null() { body } else { &body["error"] };
    let said = text(error)
        .or(text(&error["message"]))
        .or(text(&error["detail"]))
        .map_or_else(|| error.to_string(), String::from);
    let codes =
        ["code", "type", "status"].map(|field| text(&error[field]).unwrap_or_default()).join(" ").to_lowercase();
    let prose = said.to_lowercase();
    let any = |text: &str, words: &[&str]| words.iter().any(|word| text.contains(word));
    let own_status =
        [&error["code"], &error["status"]].into_iter().filter_map(Value::as_u64).find(|code| (400..600).contains(code));
    let by_code = STATUS_BY_CODE.iter().find(|(code, _)| codes.contains(code)).map(|(_, status)| *status);
    let status = http_status.or(own_status.map(|status| status as u16)).or(by_code);
    let retry_after = wait_in_headers(headers).or_else(|| wait_in_fields(error)).or_else(|| wait_in_prose(&prose));
    let throttled = status == Some(429) || any(&prose, &["rate limit", "throttl", "too many requests"]);
    let should_retry = headers.get("x-should-retry").map(|value| value == "true");
    let rejected = matches!(status, Some(400 | 422));

    let (kind, advice) = match status.unwrap_or(500) {
        _ if any(&codes, &NO_CREDIT_CODES)
            || status == Some(402)
            || (retry_after.is_none() && any(&prose, &NO_CREDIT_WORDS)) =>
        {
            (FailureKind::Fatal, "; the account has no credit left, so add some")
        }
        413 => (FailureKind::Overflow, ""),
        _ if !throttled && (any(&codes, &OVERFLOW_CODES) || any(&prose, &OVERFLOW_WORDS)) => {
            (FailureKind::Overflow, "")
        }
        _ if rejected && any(&format!("{codes} {prose}"), &STALE_THINKING_WORDS) => (FailureKind::StaleThinking, ""),
        _ if rejected && prose.contains("image") => (FailureKind::BadImage, ""),
        401 | 403 => (FailureKind::Fatal, "; check the API key"),
        404 | 405 | 300..=399 => (FailureKind::Fatal, "; check the model's id and the provider's baseUrl and api"),
        501 => (FailureKind::Fatal, ""),
        status if should_retry.unwrap_or(throttled || matches!(status, 408 | 409 | 500..)) => {
            (FailureKind::Transient, "")
        }
        _ => (FailureKind::Fatal, ""),
    };
    let source = http_status.map_or("an error in the stream".into(), |status| format!("HTTP {status}"));
    Failure { kind, message: format!("{source}: {}{advice}", shorten(&said).trim_end_matches('.')), retry_after }
}

fn seconds(number: f64) -> Option<Duration> {
    Duration::try_from_secs_f64(number).ok()
}

fn until(time: jiff::Timestamp) -> Option<Duration> {
    time.duration_since(jiff::Timestamp::now()).try_into().ok()
}

fn wait_in_headers(headers: &HeaderMap) -> Option<Duration> {
    let header = |name| headers.get(name)?.to_str().ok().map(str::trim);
    let number = |name| header(name)?.parse::<f64>().ok();
    let date = || until(jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(header("retry-after")?).ok()?);
    number("retry-after-ms").map(|millis| millis / 1000.0).or(number("retry-after")).and_then(seconds).or_else(date)
}

fn wait_in_fields(error: &Value) -> Option<Duration> {
    let details = items(&error["details"]);
    let mut quotas = details
        .iter()
        .flat_map(|detail| items(&detail["violations"]))
        .filter_map(|violation| text(&violation["quotaId"]));
    let daily = quotas.any(|quota| quota.contains("PerDay")).then_some(DAILY_QUOTA_WAIT);
    let delay = details.iter().find_map(|detail| duration_at_start(text(&detail["retryDelay"])?));
    let relative = ["retry_after", "resets_in_seconds"].into_iter().find_map(|field| seconds(error[field].as_f64()?));
    let absolute = error["resets_at"].as_i64().and_then(|time| until(jiff::Timestamp::from_second(time).ok()?));
    [daily, delay, relative, absolute].into_iter().flatten().max()
}

fn wait_in_prose(prose: &str) -> Option<Duration> {
    let leads = ["again in ", "again after ", "retry in ", "retry after ", "resets in ", "wait "];
    leads.into_iter().find_map(|lead| duration_at_start(prose.split_once(lead)?.1))
}

/// Reads `17s`, `1m30.5s` or `20 seconds`, whatever follows it.
fn duration_at_start(text: &str) -> Option<Duration> {
    let words: Vec<_> = text.split_whitespace().take(4).collect();
    (1..=words.len()).rev().find_map(|count| {
        let candidate = words[..count].join(" ");
        candidate.trim_end_matches(|c: char| !c.is_alphanumeric()).parse::<jiff::SignedDuration>().ok()?.try_into().ok()
    })
}
