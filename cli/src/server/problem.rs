//! Errors as HTTP responses.

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use oncely_engine::Refusal;
use serde_json::{Value, json};

use crate::Error;

pub(super) struct Problem {
    status: StatusCode,
    pub error: Error,
}

impl Problem {
    pub(super) fn new(status: StatusCode, why: impl Into<String>) -> Self {
        Self { status, error: Error::Usage(why.into()) }
    }

    pub(super) fn no_session() -> Self {
        Self::new(StatusCode::NOT_FOUND, "there is no such session; GET /v1/sessions lists them")
    }

    pub(super) fn full(most: usize) -> Self {
        let why = format!("{most} sessions are at work, which is this server's --max-sessions; try again later");
        Self { status: StatusCode::TOO_MANY_REQUESTS, error: Error::Busy(why) }
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Usage(_) => StatusCode::BAD_REQUEST,
            Error::Damaged(_) | Error::Io { .. } => StatusCode::INTERNAL_SERVER_ERROR,
            _ => StatusCode::CONFLICT,
        };
        Self { status, error }
    }
}

impl From<oncely_engine::Error> for Problem {
    fn from(error: oncely_engine::Error) -> Self {
        match error {
            oncely_engine::Error::Refused(refusal @ Refusal::RequestIdReused(_)) => {
                Self::new(StatusCode::UNPROCESSABLE_ENTITY, refusal.to_string())
            }
            error => Error::from(error).into(),
        }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let advice = match self.status {
            StatusCode::UNAUTHORIZED => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            StatusCode::TOO_MANY_REQUESTS => Some([(header::RETRY_AFTER, "1")]),
            _ => None,
        };
        (self.status, advice, Json(json!({"error": self.error.to_string()}))).into_response()
    }
}

pub(super) struct Json(pub Value);

impl IntoResponse for Json {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, "application/json")], self.0.to_string()).into_response()
    }
}
