//! The HTTP client that sends requests to the registry.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use serde_json::Value;
use shardgate_api::config::ConfigError;
use shardgate_api::{Context, Error, Result};
use shardgate_http::{
    Client, HeaderMap, HeaderValue, Method, Request, Settings, Tls, Url, host_of,
};

use super::login::Auth;
use crate::codec::MAX_SCHEMA_BYTES;
use crate::registry::model::{Refusal, RefusalKind};

const TIMEOUT: Duration = Duration::from_secs(10);
const MEDIA_TYPE: &str = "application/vnd.schemaregistry.v1+json";
const ACCEPTED_TYPES: &str = "application/vnd.schemaregistry.v1+json, application/json";
const SHOWN_CHARS: usize = 300;

pub(in crate::registry) struct Connection {
    /// Whether the registry should normalize a schema before it compares or stores it.
    pub normalizes: bool,
    /// Whether subjects' schemas are identified by their GUIDs, as in a header.
    pub uses_guids: bool,
    urls: Vec<Url>,
    /// The index of the URL that responded last.
    current: AtomicUsize,
    headers: HeaderMap,
    client: Client,
}

pub(super) struct Reply {
    pub status: u16,
    /// The response body, or null if the body is not JSON.
    pub body: Value,
    /// The registry's host and port.
    pub from: String,
}

impl Connection {
    pub(in crate::registry) fn new(
        url: &str,
        auth: Option<Auth>,
        tls: Option<Tls>,
        context: &Context,
    ) -> Result<Self, ConfigError> {
        let is_usable =
            |url: &Url| matches!(url.scheme(), "http" | "https") && url.query().is_none();
        let urls = url.split(',').map(|url| Url::parse(url.trim()).ok().filter(is_usable));
        let urls: Vec<_> = urls.collect::<Option<_>>().ok_or_else(|| {
            ConfigError::new("expected a URL such as `https://registry.example:8081`")
        })?;
        let login = auth.map(Auth::split).transpose().map_err(|error| error.under("auth"))?;
        let (auth, headers) = login.unzip();
        let mut headers = headers.unwrap_or_default();
        headers.insert("accept", HeaderValue::from_static(ACCEPTED_TYPES));
        let settings = Settings {
            auth,
            tls,
            timeout: TIMEOUT,
            max_response_bytes: MAX_SCHEMA_BYTES,
            uses_proxy: false,
        };
        let client = Client::new(settings, &Vec::from_iter(&urls), context)?;
        Ok(Self { normalizes: false, uses_guids: false, urls, current: 0.into(), headers, client })
    }

    /// Sends a request, with each item of `path` as one URL segment. The call fails only if no node
    /// gives a usable response. It reports a schema as unknown only if no node knows it.
    pub(super) async fn call(
        &self,
        path: &[&str],
        query: Option<&str>,
        body: Option<&Value>,
    ) -> Result<Reply> {
        let (mut index, mut left, mut unknown) =
            (self.current.load(Relaxed), self.urls.len(), None);
        loop {
            let mut url = self.urls[index].clone();
            if let Ok(mut parts) = url.path_segments_mut() {
                parts.pop_if_empty().extend(path);
            }
            url.set_query(query);
            let from = host_of(&url);
            let reply = match self.send(url, body).await {
                Ok((status, body)) => Ok(Reply { status, body, from }),
                Err(cause) => Err(Error::retry(format!(
                    "cannot reach the schema registry at {from}: {cause}"
                ))),
            };
            left -= 1;
            match reply {
                Ok(reply) if reply.is_unknown() && left > 0 => unknown = Some(reply),
                Ok(reply) if reply.status < 500 => {
                    self.current.store(index, Relaxed);
                    return Ok(reply);
                }
                failed if left == 0 => return unknown.map_or(failed, Ok),
                _ => {}
            }
            index = (index + 1) % self.urls.len();
        }
    }

    async fn send(&self, url: Url, body: Option<&Value>) -> Result<(u16, Value), String> {
        let mut request = Request::new(Method::GET, url);
        request.headers = self.headers.clone();
        if let Some(body) = body {
            (request.method, request.body) = (Method::POST, body.to_string().into());
            request.headers.insert("content-type", HeaderValue::from_static(MEDIA_TYPE));
        }
        let response = self.client.send(request).await.map_err(|failure| failure.to_string())?;
        Ok((response.status.as_u16(), serde_json::from_slice(&response.body?).unwrap_or_default()))
    }
}

impl Reply {
    /// Whether the registry itself reports that the item does not exist. A bare 404 may mean a
    /// wrong URL.
    pub(super) fn is_unknown(&self) -> bool {
        self.status == 404 && self.body["error_code"].as_u64().is_some_and(|code| code / 100 == 404)
    }

    pub(super) fn refusal(&self, action: &str) -> Refusal {
        let message = self.body["message"].as_str().unwrap_or_default();
        let cause: String = match self.status {
            // Do not show the registry's message, which could quote the credentials.
            401 | 403 => "check `registry.auth` and its permissions".into(),
            ..300 => "its response is not that of Confluent's API; check the URL's path".into(),
            300..500 if message.is_empty() || self.status == 404 && !self.is_unknown() => {
                "check the URL's path".into()
            }
            _ => message.chars().filter(|each| !each.is_control()).take(SHOWN_CHARS).collect(),
        };
        let kind = match self.status {
            409 | 422 => RefusalKind::BadSchema,
            _ if self.is_unknown() => RefusalKind::NotFound,
            _ => RefusalKind::Other,
        };
        let error = Error::retry(format!(
            "the schema registry at {} would not {action} (HTTP {}): {cause}",
            self.from, self.status
        ));
        Refusal { kind, error }
    }
}
