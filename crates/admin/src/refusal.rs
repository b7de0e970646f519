//! Any answer but a success: its status, and the reason that the caller is given.

use std::fmt::{self, Display, Write};

use axum::Json;
use axum::http::header::LOCATION;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use cluster::Addresses;
use serde_json::json;

/// A reason may quote the caller's input, so it is cut to this many bytes.
const REASON_BYTES_MAX: usize = 4096;

pub(crate) type Result<T> = std::result::Result<T, Refusal>;

#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    pub(crate) status: StatusCode,
    pub(crate) reason: String,
    /// The broker that can answer, if this one cannot.
    pub(crate) owner: Option<Box<Addresses>>,
}

macro_rules! constructors {
    ($($name:ident: $status:ident,)*) => {$(
        pub(crate) fn $name(reason: impl Display) -> Self {
            Self::new(StatusCode::$status, reason)
        }
    )*};
}

impl Refusal {
    /// Pass `format_args!` to quote part of a body, so that no more of it is copied than is kept.
    pub(crate) fn new(status: StatusCode, reason: impl Display) -> Self {
        Self { status, reason: excerpt(reason), owner: None }
    }

    constructors! {
        bad_request: BAD_REQUEST,
        forbidden: FORBIDDEN,
        not_found: NOT_FOUND,
        not_allowed: METHOD_NOT_ALLOWED,
        conflict: CONFLICT,
        precondition: PRECONDITION_FAILED,
        too_large: PAYLOAD_TOO_LARGE,
        unprocessable: UNPROCESSABLE_ENTITY,
        internal: INTERNAL_SERVER_ERROR,
        unavailable: SERVICE_UNAVAILABLE,
    }

    /// For a feature of Pulsar's that this broker lacks.
    pub(crate) fn unsupported(feature: impl Display) -> Self {
        Self::new(StatusCode::NOT_IMPLEMENTED, format_args!("Not supported by this broker: {feature}"))
    }

    /// Sends the caller to another broker.
    pub(crate) fn elsewhere(owner: Addresses, reason: &str) -> Self {
        Self { owner: Some(Box::new(owner)), ..Self::new(StatusCode::TEMPORARY_REDIRECT, reason) }
    }

    /// A 307 to `location`.
    pub(crate) fn redirect(self, location: &str) -> Response {
        match HeaderValue::from_str(location) {
            Ok(location) => ([(LOCATION, location)], self).into_response(),
            Err(_) => Self::internal(format!("The owner's address is not a URL: {location:?}")).into_response(),
        }
    }
}

/// Formats the start of `text`, and stops there.
pub(crate) fn excerpt(text: impl Display) -> String {
    struct Bounded(String);

    impl Write for Bounded {
        fn write_str(&mut self, piece: &str) -> fmt::Result {
            let end = piece.floor_char_boundary(REASON_BYTES_MAX - self.0.len());
            self.0.push_str(&piece[..end]);
            if end == piece.len() { Ok(()) } else { Err(fmt::Error) }
        }
    }

    let mut bounded = Bounded(String::new());
    let _ = write!(bounded, "{text}");
    bounded.0
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.status, Json(json!({"reason": self.reason}))).into_response()
    }
}

impl From<cluster::Error> for Refusal {
    fn from(error: cluster::Error) -> Self {
        let status = StatusCode::from_u16(error.kind().status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let owner = error.owner().cloned().map(Box::new);
        let has_no_target = status == StatusCode::TEMPORARY_REDIRECT && owner.is_none();
        Self { owner, ..Self::new(if has_no_target { StatusCode::SERVICE_UNAVAILABLE } else { status }, error) }
    }
}

impl From<topic::Error> for Refusal {
    fn from(error: topic::Error) -> Self {
        cluster::Error::from(error).into()
    }
}

impl From<schema::Error> for Refusal {
    fn from(error: schema::Error) -> Self {
        match error {
            schema::Error::Incompatible(_) => Self::conflict(error),
            schema::Error::Invalid(_) => Self::unprocessable(error),
            _ => Self::unavailable(error),
        }
    }
}

impl From<names::NameError> for Refusal {
    fn from(error: names::NameError) -> Self {
        Self::precondition(error)
    }
}
