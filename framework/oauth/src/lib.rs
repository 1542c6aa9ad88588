//! Fetches tokens with the OAuth client credentials grant.

#![warn(missing_docs)]

use std::error::Error as _;
use std::time::{Duration, SystemTime};

use reqwest::header::HeaderMap;
use reqwest::redirect::Policy;
use reqwest::{Client, StatusCode, Url};
use serde_json::Value;
use shardgate_api::config::ConfigError;

const MAX_RESPONSE_BYTES: usize = 256 << 10;

/// An access token.
pub struct Grant {
    /// The token, which is a secret.
    pub token: String,
    /// When the token expires, if the endpoint says so.
    pub expires: Option<SystemTime>,
}

/// Why an endpoint has given no token.
pub struct Failure {
    /// The cause, which holds no secret.
    pub cause: String,
    /// The status and the headers, if the endpoint has responded.
    pub response: Option<Box<(StatusCode, HeaderMap)>>,
}

impl From<String> for Failure {
    fn from(cause: String) -> Self {
        Self { cause, response: None }
    }
}

/// A token endpoint, and a client's credentials for it.
pub struct Endpoint {
    url: Url,
    client_id: String,
    client_secret: String,
    scope: Option<String>,
}

impl Endpoint {
    /// Validates `url`. The error names the key `token_endpoint`.
    pub fn new(
        url: &str,
        client_id: String,
        client_secret: String,
        scope: Option<String>,
    ) -> Result<Self, ConfigError> {
        let is_usable =
            |url: &Url| matches!(url.scheme(), "http" | "https") && !url.authority().contains('@');
        match Url::parse(url).ok().filter(is_usable) {
            Some(url) => Ok(Self { url, client_id, client_secret, scope }),
            None => {
                let expected =
                    "expected a URL such as `https://login.example/token`, without a password";
                Err(ConfigError::new(expected).under("token_endpoint"))
            }
        }
    }

    /// Requests a token. The caller sets the deadline.
    pub async fn fetch(&self) -> Result<Grant, Failure> {
        let failed = |error: reqwest::Error| {
            let error = error.without_url();
            let causes = std::iter::successors(error.source(), |&cause| cause.source());
            causes.last().map_or_else(|| error.to_string(), ToString::to_string)
        };
        let mut form = vec![("grant_type", "client_credentials")];
        form.extend(self.scope.as_deref().map(|scope| ("scope", scope)));
        let asked_at = SystemTime::now();
        let client =
            Client::builder().redirect(Policy::none()).no_proxy().build().map_err(failed)?;
        let request = client.post(self.url.clone()).header("accept", "application/json");
        let request = request.basic_auth(&self.client_id, Some(&self.client_secret)).form(&form);
        let mut response = request.send().await.map_err(failed)?;

        let mut body = Vec::new();
        while let Some(piece) = response.chunk().await.map_err(failed)? {
            body.extend_from_slice(&piece);
            if body.len() > MAX_RESPONSE_BYTES {
                return Err("the response is larger than 256KiB".to_owned().into());
            }
        }
        let json: Value = serde_json::from_slice(&body).unwrap_or_default();
        match json["access_token"].as_str() {
            Some(token) if response.status().is_success() => {
                let seconds = &json["expires_in"];
                let seconds = seconds.as_u64().or_else(|| seconds.as_str()?.parse().ok());
                let expires = seconds.and_then(|s| asked_at.checked_add(Duration::from_secs(s)));
                Ok(Grant { token: token.into(), expires })
            }
            _ => Err(Failure {
                cause: format!(
                    "the endpoint responded with {} without a token{}{}",
                    response.status(),
                    self.error_code(&json).map(|code| format!(" ({code})")).unwrap_or_default(),
                    match response.status().as_u16() {
                        429 | 500.. => "",
                        _ => ". Check `client_id`, `client_secret` and `scope`",
                    },
                ),
                response: Some(Box::new((response.status(), response.headers().clone()))),
            }),
        }
    }

    /// Returns only the error code, because an error description can quote the secret that was
    /// sent.
    fn error_code<'a>(&self, json: &'a Value) -> Option<&'a str> {
        json["error"].as_str().filter(|code| {
            code.len() <= 64
                && code.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_')
                && !code.contains(&self.client_secret)
        })
    }
}
