//! What a handler gives back when it succeeds.

use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use serde_json::value::RawValue;

use crate::refusal::{self, Refusal};

pub(crate) type Result<T = Reply> = refusal::Result<T>;

pub(crate) enum Reply {
    /// 204, which Pulsar's libraries also read as "not set".
    Empty,
    /// JSON is kept as text, which is many times smaller than a tree of values.
    Json(Box<RawValue>),
    Other(Box<Response>),
}

impl Reply {
    /// Text with no quotes, which is how Pulsar sends a Java string.
    pub(crate) fn text(text: impl Into<String>) -> Result {
        Self::other(text.into())
    }

    pub(crate) fn other(response: impl IntoResponse) -> Result {
        Ok(Self::Other(Box::new(response.into_response())))
    }
}

/// The reply of a route that only changes something.
pub(crate) fn done<T, E: Into<Refusal>>(outcome: std::result::Result<T, E>) -> Result {
    outcome.map(|_| Reply::Empty).map_err(Into::into)
}

impl IntoResponse for Reply {
    fn into_response(self) -> Response {
        match self {
            Self::Empty => StatusCode::NO_CONTENT.into_response(),
            Self::Json(text) => ([(CONTENT_TYPE, "application/json")], Box::<str>::from(text)).into_response(),
            Self::Other(response) => *response,
        }
    }
}
