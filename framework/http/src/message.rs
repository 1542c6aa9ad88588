//! Requests, responses and URLs.

use std::io::Write;
use std::time::Duration;

use flate2::write::GzEncoder;
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::{CONTENT_ENCODING, CONTENT_TYPE, RETRY_AFTER};
use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::ConfigError;
use shardgate_api::{Bytes, Error, Result};

use crate::{HeaderMap, HeaderValue, Method, StatusCode, Url};

/// Parses an `http` or `https` URL. The error does not quote it.
pub fn parse_url(text: &str) -> Result<Url, ConfigError> {
    match Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https")) {
        Some(url) if url.authority().contains('@') => {
            Err(ConfigError::new("a URL cannot have a user or a password; put them in `auth`"))
        }
        Some(url) => Ok(url),
        None => Err(ConfigError::new("expected a URL that begins with `https://` or `http://`")),
    }
}

/// The host and port of `url`. Show these in messages, because the rest of a URL can be a secret.
pub fn host_of(url: &Url) -> String {
    format!("{}:{}", url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or(0))
}

/// Escapes a record's text for a URL's path or query. Returns `None` for dots, which cannot be escaped.
pub fn escape_for_url(text: &str) -> Option<String> {
    const RESERVED: &AsciiSet =
        &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
    (!matches!(text, "." | "..")).then(|| utf8_percent_encode(text, RESERVED).to_string())
}

/// How a request's body is compressed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Compression {
    /// No compression.
    #[default]
    None,
    /// gzip.
    Gzip,
}

/// An HTTP request.
#[derive(Clone)]
#[non_exhaustive]
pub struct Request {
    /// The method.
    pub method: Method,
    /// The URL.
    pub url: Url,
    /// The headers, without those of the login.
    pub headers: HeaderMap,
    /// The body.
    pub body: Bytes,
}

impl Request {
    /// A request without headers or a body.
    pub fn new(method: Method, url: Url) -> Self {
        Self { method, url, headers: HeaderMap::new(), body: Bytes::new() }
    }

    /// Sets a body of JSON.
    #[must_use]
    pub fn json(mut self, body: impl Into<Bytes>) -> Self {
        self.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        Self { body: body.into(), ..self }
    }

    /// Compresses the body, on a blocking thread.
    pub async fn compressed(mut self, compression: Compression) -> Result<Self> {
        if compression == Compression::None {
            return Ok(self);
        }
        self.headers.insert(CONTENT_ENCODING, HeaderValue::from_static("gzip"));
        let compress = move || {
            let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
            encoder.write_all(&self.body)?;
            std::io::Result::Ok(Self { body: encoder.finish()?.into(), ..self })
        };
        tokio::task::spawn_blocking(compress).await.map_err(Error::retry)?.map_err(Error::retry)
    }
}

/// An HTTP response.
#[non_exhaustive]
pub struct Response {
    /// The status.
    pub status: StatusCode,
    /// The headers.
    pub headers: HeaderMap,
    /// The body, or why it was cut off. A body can quote the request's secrets, so do not log it.
    pub body: Result<Vec<u8>, String>,
}

impl Response {
    /// How long the `Retry-After` header asks to wait.
    pub fn retry_after(&self) -> Option<Duration> {
        retry_after(&self.headers)
    }
}

pub(crate) fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    let until = || DateTimeParser::new().parse_timestamp(text).ok();
    let seconds = text.parse().ok().map(Duration::from_secs);
    seconds.or_else(|| until()?.duration_since(Timestamp::now()).try_into().ok())
}
