//! Request bodies, responses, and Kafka Connect's error format.

use std::fmt::Display;

use axum::body::Bytes;
use axum::extract::{FromRequest, RawQuery, Request};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

pub(super) type Reply = Result<Response, ApiError>;

/// Builds a JSON response. A null `body` gives a response without a body.
pub(super) fn reply(code: u16, body: Value) -> Reply {
    let code = StatusCode::from_u16(code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    Ok(match body {
        Value::Null => code.into_response(),
        body => {
            (code, [(header::CONTENT_TYPE, "application/json")], body.to_string()).into_response()
        }
    })
}

pub(super) struct ApiError {
    code: u16,
    pub message: String,
}

impl ApiError {
    pub(super) fn new(code: u16, message: impl Display) -> Self {
        Self { code, message: message.to_string() }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        reply(self.code, json!({ "error_code": self.code, "message": self.message }))
            .unwrap_or_default()
    }
}

/// Truncates and escapes a client's text for use in a message.
pub(super) fn quoted(text: &str) -> String {
    text.chars().take(120).flat_map(char::escape_debug).collect()
}

/// A request's JSON body. Other content types are refused, because a browser sends only those to
/// another site without a CORS preflight.
pub(super) struct Body(pub Value);

impl<S: Send + Sync> FromRequest<S> for Body {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self, ApiError> {
        let kind = request.headers().get(header::CONTENT_TYPE).and_then(|kind| kind.to_str().ok());
        if kind.is_some_and(|kind| !kind.to_lowercase().starts_with("application/json")) {
            return Err(ApiError::new(415, "Send the body with `Content-Type: application/json`"));
        }
        let bytes = Bytes::from_request(request, state).await.map_err(|refusal| {
            match refusal.status().as_u16() {
                413 => ApiError::new(413, "The body is larger than 256KiB"),
                code => ApiError::new(code, "The body was cut off"),
            }
        })?;
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        serde_json::from_slice(text)
            .map(Self)
            .map_err(|error| ApiError::new(400, format!("The body is not JSON: {error}")))
    }
}

/// The values of the parameter `name`, in lower case.
pub(super) fn parameter(RawQuery(query): &RawQuery, name: &str) -> Vec<String> {
    let pairs = form_urlencoded::parse(query.as_deref().unwrap_or_default().as_bytes());
    pairs.filter(|(key, _)| key == name).map(|(_, value)| value.to_lowercase()).collect()
}
