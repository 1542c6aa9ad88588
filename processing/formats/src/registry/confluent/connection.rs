//! The HTTP client that sends requests to the registry.

use std::error::Error as _;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use reqwest::redirect::Policy;
use reqwest::{Certificate, Client, Identity, Method, Url};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use shardgate_api::config::ConfigError;
use shardgate_api::{Context, Error, Result};

use super::login::{Auth, Login};
use crate::codec::MAX_SCHEMA_BYTES;
use crate::registry::model::{Refusal, RefusalKind};

const TIMEOUT: Duration = Duration::from_secs(10);
const MEDIA_TYPE: &str = "application/vnd.schemaregistry.v1+json";
const SHOWN_CHARS: usize = 300;

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(in crate::registry) struct Tls {
    /// The certificates to trust, as PEM. Default: the system's.
    ca_file: Option<String>,
    /// The client certificate and its chain, as PEM, for mutual TLS.
    cert_file: Option<String>,
    /// The client certificate's private key, as unencrypted PEM.
    key_file: Option<String>,
}

pub(in crate::registry) struct Connection {
    /// Whether the registry should normalize a schema before it compares or stores it.
    pub normalizes: bool,
    /// Whether subjects' schemas are identified by their GUIDs, as in a header.
    pub uses_guids: bool,
    urls: Vec<Url>,
    /// The index of the URL that responded last.
    current: AtomicUsize,
    login: Option<Login>,
    roots: Option<Vec<Certificate>>,
    identity: Option<Identity>,
    /// Created on first use, because creating a client reads the system's certificates.
    client: OnceLock<Client>,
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
        tls: Tls,
        context: &Context,
    ) -> Result<Self, ConfigError> {
        let is_usable =
            |url: &Url| matches!(url.scheme(), "http" | "https") && url.query().is_none();
        let urls = url.split(',').map(|url| Url::parse(url.trim()).ok().filter(is_usable));
        let urls: Vec<_> = urls.collect::<Option<_>>().ok_or_else(|| {
            ConfigError::new("expected a URL such as `https://registry.example:8081`")
        })?;
        if (tls.ca_file.is_some() || tls.cert_file.is_some())
            && urls.iter().any(|url| url.scheme() == "http")
        {
            return Err(
                ConfigError::new("has no effect unless the URL begins with `https`").under("tls")
            );
        }
        let login = auth.map(Auth::login).transpose().map_err(|error| error.under("auth"))?;
        let (roots, identity) = tls.read(context).map_err(|error| error.under("tls"))?;
        Ok(Self {
            normalizes: false,
            uses_guids: false,
            urls,
            current: 0.into(),
            login,
            roots,
            identity,
            client: OnceLock::new(),
        })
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
            let from = format!(
                "{}:{}",
                url.host_str().unwrap_or_default(),
                url.port_or_known_default().unwrap_or(0)
            );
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
        let request =
            self.client()?.request(if body.is_some() { Method::POST } else { Method::GET }, url);
        let request = match &self.login {
            Some(login) => login.sign(request).await?,
            None => request,
        };
        let request = match body {
            Some(body) => request.header("content-type", MEDIA_TYPE).body(body.to_string()),
            None => request,
        };
        let request = request.header("accept", format!("{MEDIA_TYPE}, application/json"));
        let (mut response, mut body) = (request.send().await.map_err(explain)?, Vec::new());
        while let Some(piece) = response.chunk().await.map_err(explain)? {
            body.extend_from_slice(&piece);
            if body.len() > MAX_SCHEMA_BYTES {
                return Err(format!("its response is larger than {}MiB", MAX_SCHEMA_BYTES >> 20));
            }
        }
        if let Some(login) = self.login.as_ref().filter(|_| response.status() == 401) {
            login.refused().await;
        }
        Ok((response.status().as_u16(), serde_json::from_slice(&body).unwrap_or_default()))
    }

    fn client(&self) -> Result<&Client, String> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        // Requests are rare, so idle connections are not kept.
        let mut builder =
            Client::builder().redirect(Policy::none()).no_proxy().pool_max_idle_per_host(0);
        if self.roots.is_some() || self.urls.iter().all(|url| url.scheme() == "http") {
            builder = builder.tls_certs_only(self.roots.clone().unwrap_or_default());
        }
        if let Some(identity) = &self.identity {
            builder = builder.identity(identity.clone());
        }
        let client = builder.http1_only().timeout(TIMEOUT).build().map_err(explain)?;
        Ok(self.client.get_or_init(|| client))
    }
}

impl Tls {
    fn read(
        self,
        context: &Context,
    ) -> Result<(Option<Vec<Certificate>>, Option<Identity>), ConfigError> {
        let read = |key: &str, file: &str| {
            crate::schema::read_file(file, context).map_err(|error| error.under(key))
        };
        let roots = self.ca_file.map(|file| {
            let all = Certificate::from_pem_bundle(read("ca_file", &file)?.as_bytes());
            let all = all.ok().filter(|all| !all.is_empty());
            all.ok_or_else(|| ConfigError::new("holds no certificate in PEM").under("ca_file"))
        });
        let identity = match (self.cert_file, self.key_file) {
            (None, None) => None,
            (Some(cert), Some(key)) => {
                let both = [read("cert_file", &cert)?, read("key_file", &key)?].join("\n");
                Some(Identity::from_pem(both.as_bytes()).map_err(|_| {
                    ConfigError::new("expected a certificate and its key as PEM, not encrypted")
                        .under("key_file")
                })?)
            }
            _ => return Err(ConfigError::new("mutual TLS needs both `cert_file` and `key_file`")),
        };
        Ok((roots.transpose()?, identity))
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

/// Describes the innermost cause. It is the most specific, and the outer error contains the URL,
/// which can hold a password.
fn explain(error: reqwest::Error) -> String {
    if error.is_timeout() {
        return format!("it has not answered within {} s", TIMEOUT.as_secs());
    }
    let error = error.without_url();
    let causes = std::iter::successors(error.source(), |&cause| cause.source());
    causes.last().map_or_else(|| error.to_string(), ToString::to_string)
}
