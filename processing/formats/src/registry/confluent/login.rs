//! The `registry.auth` key, and the headers that it adds to a request.

use std::time::{Duration, Instant, SystemTime};

use reqwest::RequestBuilder;
use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::{ConfigError, Secret};
use shardgate_oauth::Endpoint;
use tokio::sync::Mutex;
use tokio::time::timeout;

const TOKEN_TIMEOUT: Duration = Duration::from_secs(10);

/// A token is used for half of its lifetime, and at most this long.
const MAX_TOKEN_USE: Duration = Duration::from_secs(300);

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(in crate::registry) struct Auth {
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
    /// The URL that issues tokens, for `oauth`.
    token_endpoint: Option<String>,
    /// The client's id, for `oauth`.
    client_id: Option<String>,
    /// The client's secret, for `oauth`.
    client_secret: Option<Secret>,
    /// The scope to ask for, for `oauth`.
    scope: Option<String>,
    /// For a token on Confluent Cloud: the registry's cluster id, such as `lsrc-a1b2c3`.
    logical_cluster: Option<String>,
    /// For a token on Confluent Cloud: the identity pool's id.
    identity_pool_id: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Basic,
    Bearer,
    Oauth,
}

pub(super) struct Login {
    method: Method,
    headers: Vec<(&'static str, String)>,
}

enum Method {
    Basic(String, String),
    Bearer(String),
    /// The endpoint, and its last token with the time to replace it.
    Oauth(Box<Endpoint>, Mutex<Option<(String, Instant)>>),
}

impl Auth {
    pub(super) fn login(self) -> Result<Login, ConfigError> {
        let both = self.credentials.as_ref().map(|both| both.expose().split_once(':'));
        let client = match (self.token_endpoint, self.client_id, self.client_secret, self.scope) {
            (None, None, None, None) => None,
            (Some(url), Some(id), Some(secret), scope) => {
                Some(Endpoint::new(&url, id, secret.expose().into(), scope)?)
            }
            _ => {
                return Err(ConfigError::new(
                    "`oauth` needs `token_endpoint`, `client_id` and `client_secret`",
                ));
            }
        };
        let method = match (self.kind, self.username, &self.password, both, &self.token, client) {
            (None | Some(Kind::Basic), Some(name), Some(password), None, None, None) => {
                Method::Basic(name, password.expose().into())
            }
            (None | Some(Kind::Basic), None, None, Some(Some((name, password))), None, None) => {
                Method::Basic(name.into(), password.into())
            }
            (None | Some(Kind::Bearer), None, None, None, Some(token), None) => {
                Method::Bearer(token.expose().into())
            }
            (None | Some(Kind::Oauth), None, None, None, None, Some(endpoint)) => {
                Method::Oauth(endpoint.into(), Mutex::default())
            }
            _ => {
                return Err(ConfigError::new(
                    "`basic` needs `username` and `password`, or `credentials` as `USERNAME:PASSWORD`; `bearer` needs `token`; `oauth` needs `token_endpoint`",
                ));
            }
        };
        let headers = [
            ("target-sr-cluster", self.logical_cluster),
            ("Confluent-Identity-Pool-Id", self.identity_pool_id),
        ];
        let headers =
            headers.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
        Ok(Login { method, headers })
    }
}

impl Login {
    pub(super) async fn sign(&self, request: RequestBuilder) -> Result<RequestBuilder, String> {
        let request = self
            .headers
            .iter()
            .fold(request, |request, (name, value)| request.header(*name, value));
        Ok(match &self.method {
            Method::Basic(name, password) => request.basic_auth(name, Some(password)),
            Method::Bearer(token) => request.bearer_auth(token),
            Method::Oauth(endpoint, last) => {
                let mut last = last.lock().await;
                let (token, _) = match last.take().filter(|(_, until)| Instant::now() < *until) {
                    Some(current) => last.insert(current),
                    None => last.insert(fetch(endpoint).await?),
                };
                request.bearer_auth(token)
            }
        })
    }

    /// Forgets a token that the registry has refused.
    pub(super) async fn refused(&self) {
        if let Method::Oauth(_, last) = &self.method {
            last.lock().await.take();
        }
    }
}

async fn fetch(endpoint: &Endpoint) -> Result<(String, Instant), String> {
    let grant = timeout(TOKEN_TIMEOUT, endpoint.fetch()).await.unwrap_or(Err("no response".into()));
    let grant =
        grant.map_err(|cause| format!("cannot get a token from `auth.token_endpoint`: {cause}"))?;
    let half_life =
        grant.expires.map(|end| end.duration_since(SystemTime::now()).unwrap_or_default() / 2);
    Ok((grant.token, Instant::now() + half_life.unwrap_or(MAX_TOKEN_USE).min(MAX_TOKEN_USE)))
}
