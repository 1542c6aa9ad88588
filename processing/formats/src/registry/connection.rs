//! The `registry` config key, and the HTTP client that sends requests to the registry.

use std::error::Error as _;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use reqwest::redirect::Policy;
use reqwest::{Certificate, Client, Identity, Method, Url};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use shardgate_api::config::{ConfigError, Secret, Shorthand};
use shardgate_api::{Context, Error, Result};

use crate::codec::MAX_SCHEMA_BYTES;

const TIMEOUT: Duration = Duration::from_secs(10);
const MEDIA_TYPE: &str = "application/vnd.schemaregistry.v1+json";
const SHOWN_CHARS: usize = 300;

/// A URL, or a map with `url`, `auth` and `tls`.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(transparent)]
pub(crate) struct RegistryKeys(Shorthand<String, Keys>);

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Keys {
    /// The URL of a registry with Confluent's API. Separate several URLs with commas for failover.
    url: String,
    /// The credentials for the registry.
    auth: Option<Auth>,
    /// Certificates for an `https` URL.
    #[serde(default)]
    tls: Tls,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Auth {
    /// The authentication method. Default: inferred from the other keys.
    #[serde(rename = "type")]
    kind: Option<Kind>,
    /// The user name, for `basic`.
    username: Option<String>,
    /// The password, for `basic`.
    password: Option<Secret>,
    /// The user name and password together as `USERNAME:PASSWORD`, for `basic`.
    credentials: Option<Secret>,
    /// The token, for `bearer`.
    token: Option<Secret>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Basic,
    Bearer,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Tls {
    /// The certificates to trust, as PEM. Default: the system's.
    ca_file: Option<String>,
    /// The client certificate and its chain, as PEM, for mutual TLS.
    cert_file: Option<String>,
    /// The client certificate's private key, as unencrypted PEM.
    key_file: Option<String>,
}

enum Login {
    Basic(String, String),
    Bearer(String),
}

impl Auth {
    fn login(self) -> Result<Login, ConfigError> {
        let both = self.credentials.as_ref().map(|both| both.expose().split_once(':'));
        match (self.kind, self.username, &self.password, both, &self.token) {
            (None | Some(Kind::Basic), Some(name), Some(password), None, None) => {
                Ok(Login::Basic(name, password.expose().into()))
            }
            (None | Some(Kind::Basic), None, None, Some(Some((name, password))), None) => {
                Ok(Login::Basic(name.into(), password.into()))
            }
            (None | Some(Kind::Bearer), None, None, None, Some(token)) => {
                Ok(Login::Bearer(token.expose().into()))
            }
            _ => Err(ConfigError::new(
                "`basic` needs `username` and `password`, or `credentials` as `USERNAME:PASSWORD`; `bearer` needs `token`",
            )),
        }
    }
}

pub(crate) struct Connection {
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
    pub(crate) fn new(keys: RegistryKeys, context: &Context) -> Result<Self, ConfigError> {
        let Keys { url, auth, tls } = match keys.0 {
            Shorthand::Short(url) => Keys { url, auth: None, tls: Tls::default() },
            Shorthand::Long(keys) => keys,
        };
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
        Ok(Self { urls, current: 0.into(), login, roots, identity, client: OnceLock::new() })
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
            Some(Login::Basic(name, password)) => request.basic_auth(name, Some(password)),
            Some(Login::Bearer(token)) => request.bearer_auth(token),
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

    /// Converts a refusal to an error. The error is always retried, because no refusal is a
    /// record's fault.
    pub(super) fn refusal(&self, action: &str) -> Error {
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
        Error::retry(format!(
            "the schema registry at {} would not {action} (HTTP {}): {cause}",
            self.from, self.status
        ))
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
