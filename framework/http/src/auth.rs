//! The `auth` config key, and the headers that it adds to a request.

use std::time::{Duration, Instant, SystemTime};

use reqwest::header::{AUTHORIZATION, HeaderValue};
use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::{ConfigError, Secret};
use shardgate_aws::{Access, AssumeRole, Signer};
use shardgate_oauth::{Endpoint, Failure};
use tokio::sync::{Mutex, OnceCell};
use tokio::time::timeout;

use crate::Request;

const TOKEN_TIMEOUT: Duration = Duration::from_secs(10);

/// A token is used for half of its lifetime, and at most this long.
const MAX_TOKEN_USE: Duration = Duration::from_secs(300);

/// How to log in to an HTTP server.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Auth {
    /// The authentication method. Default: inferred from the other keys.
    #[serde(rename = "type")]
    pub kind: Option<AuthKind>,
    /// The user name, for `basic`.
    pub username: Option<String>,
    /// The password, for `basic`.
    pub password: Option<Secret>,
    /// The user name and password together as `USERNAME:PASSWORD`, for `basic`.
    pub credentials: Option<Secret>,
    /// The token, for `bearer`.
    pub token: Option<Secret>,
    /// The URL that issues tokens, for `oauth`.
    pub token_endpoint: Option<String>,
    /// The client's id, for `oauth`.
    pub client_id: Option<String>,
    /// The client's secret, for `oauth`.
    pub client_secret: Option<Secret>,
    /// The scope to ask for, for `oauth`.
    pub scope: Option<String>,
    /// For `sigv4`: the service's signing name, such as `glue`, `s3tables`, `es` or `execute-api`. Default: from the URL's host.
    pub service: Option<String>,
    /// For `sigv4`: the AWS region. Default: from the URL's host, or else the AWS provider chain.
    pub region: Option<String>,
    /// For `sigv4`: an IAM role to assume.
    pub assume_role: Option<AssumeRole>,
}

/// An authentication method.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum AuthKind {
    /// A user name and a password.
    Basic,
    /// A fixed token.
    Bearer,
    /// Tokens from OAuth's client credentials grant.
    Oauth,
    /// AWS's signature, with the worker's AWS credentials.
    Sigv4,
}

pub(crate) enum Login {
    Header(HeaderValue),
    /// The endpoint, and its last token with the time to replace it.
    Oauth(Box<Endpoint>, Mutex<Option<(HeaderValue, Instant)>>),
    Aws {
        access: Access,
        service: String,
        signer: Box<OnceCell<Signer>>,
    },
}

impl Auth {
    pub(crate) fn login(self, host: &str) -> Result<Login, ConfigError> {
        let methods = [
            (
                AuthKind::Basic,
                self.username.is_some() || self.password.is_some() || self.credentials.is_some(),
            ),
            (AuthKind::Bearer, self.token.is_some()),
            (
                AuthKind::Oauth,
                self.token_endpoint.is_some()
                    || self.client_id.is_some()
                    || self.client_secret.is_some()
                    || self.scope.is_some(),
            ),
            (
                AuthKind::Sigv4,
                self.service.is_some() || self.region.is_some() || self.assume_role.is_some(),
            ),
        ];
        let mut named =
            methods.iter().filter(|(kind, has_keys)| *has_keys || self.kind == Some(*kind));
        let only = named.next().filter(|_| named.next().is_none());
        let incomplete = || {
            ConfigError::new(
                "`basic` needs `username` and `password`, or `credentials` as `USERNAME:PASSWORD`; \
                 `bearer` needs `token`; `oauth` needs `token_endpoint`, `client_id` and \
                 `client_secret`. Give the keys of one method",
            )
        };
        let header = |scheme, text: &str| {
            let invalid =
                || ConfigError::new("has a character that a header cannot have").under("token");
            authorization(scheme, text).map(Login::Header).ok_or_else(invalid)
        };
        match only.ok_or_else(incomplete)?.0 {
            AuthKind::Basic => {
                let both = match (self.username, self.password, self.credentials) {
                    (Some(name), Some(password), None) => format!("{name}:{}", password.expose()),
                    (None, None, Some(both)) if both.expose().contains(':') => both.expose().into(),
                    _ => return Err(incomplete()),
                };
                header("Basic", &base64_simd::STANDARD.encode_to_string(both))
            }
            AuthKind::Bearer => header("Bearer", self.token.ok_or_else(incomplete)?.expose()),
            AuthKind::Oauth => {
                let ((url, id), secret) = self
                    .token_endpoint
                    .zip(self.client_id)
                    .zip(self.client_secret)
                    .ok_or_else(incomplete)?;
                let endpoint = Endpoint::new(&url, id, secret.expose().into(), self.scope)?;
                Ok(Login::Oauth(endpoint.into(), Mutex::default()))
            }
            AuthKind::Sigv4 => {
                let (service, region) = service_and_region(host).unzip();
                let service = self.service.or(service.map(Into::into));
                let region = self.region.or(region.map(Into::into));
                let access = Access { region, endpoint: None, assume_role: self.assume_role };
                access.check()?;
                let service = service.ok_or_else(|| ConfigError::missing("service"))?;
                Ok(Login::Aws { access, service, signer: Box::default() })
            }
        }
    }
}

/// Reads a host such as `glue.eu-west-1.amazonaws.com` or `search-a.eu-west-1.es.amazonaws.com`.
fn service_and_region(host: &str) -> Option<(&str, &str)> {
    let own = [".amazonaws.com", ".amazonaws.com.cn", ".on.aws"]
        .iter()
        .find_map(|domain| host.strip_suffix(domain))?;
    let mut labels = own.rsplit('.');
    let (last, before) = (labels.next()?, labels.next()?);
    let is_region = last.ends_with(|each: char| each.is_ascii_digit()) && last.contains('-');
    let (service, region) = if is_region { (before, last) } else { (last, before) };
    Some((service.trim_end_matches("-fips").trim_end_matches("-url"), region))
}

fn authorization(scheme: &str, text: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::try_from(format!("{scheme} {}", text.trim())).ok()?;
    value.set_sensitive(true);
    Some(value)
}

impl Login {
    pub(crate) async fn sign(&self, request: &mut Request) -> Result<(), Failure> {
        let header = match self {
            Self::Header(header) => header.clone(),
            Self::Oauth(endpoint, last) => {
                let mut last = last.lock().await;
                match last.take().filter(|(_, until)| Instant::now() < *until) {
                    Some(current) => last.insert(current),
                    None => last.insert(fetch(endpoint).await?),
                }
                .0
                .clone()
            }
            Self::Aws { access, service, signer } => {
                let Request { method, url, headers, body } = request;
                let signed = async {
                    let load = || async { Signer::new(&access.load().await?) };
                    let signer = signer.get_or_try_init(load).await?;
                    signer.sign(service, method.as_str(), url.as_str(), headers, body).await
                };
                let failed = |error| format!("cannot sign the request: {error}").into();
                return signed.await.map_err(failed);
            }
        };
        request.headers.insert(AUTHORIZATION, header);
        Ok(())
    }

    /// Forgets a token that the server has refused.
    pub(crate) async fn note_refusal(&self) {
        if let Self::Oauth(_, last) = self {
            last.lock().await.take();
        }
    }
}

async fn fetch(endpoint: &Endpoint) -> Result<(HeaderValue, Instant), Failure> {
    let failed = |failure: Failure| Failure {
        cause: format!("cannot get a token from `auth.token_endpoint`: {}", failure.cause),
        ..failure
    };
    let because = |cause: &str| failed(cause.to_owned().into());
    let fetched = timeout(TOKEN_TIMEOUT, endpoint.fetch()).await;
    let grant = fetched.map_err(|_| because("no response"))?.map_err(failed)?;
    let header = authorization("Bearer", &grant.token);
    let header = header.ok_or_else(|| because("the token cannot be sent in a header"))?;
    let half_life =
        grant.expires.map(|end| end.duration_since(SystemTime::now()).unwrap_or_default() / 2);
    Ok((header, Instant::now() + half_life.unwrap_or(MAX_TOKEN_USE).min(MAX_TOKEN_USE)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_aws_host_names_its_service_and_region() {
        for (host, expected) in [
            ("glue.eu-west-1.amazonaws.com", Some(("glue", "eu-west-1"))),
            ("s3tables.cn-north-1.amazonaws.com.cn", Some(("s3tables", "cn-north-1"))),
            ("search-logs.us-east-1.es.amazonaws.com", Some(("es", "us-east-1"))),
            ("a1.execute-api.us-east-2.amazonaws.com", Some(("execute-api", "us-east-2"))),
            ("a1.lambda-url.us-east-2.on.aws", Some(("lambda", "us-east-2"))),
            ("glue.eu-west-1.amazonaws.com.example", None),
        ] {
            assert_eq!(service_and_region(host), expected, "{host}");
        }
    }
}
