//! Sends requests with a login, and reads their responses within limits.

use std::error::Error as _;
use std::sync::OnceLock;
use std::time::Duration;

use reqwest::redirect::Policy;
use shardgate_api::Context;
use shardgate_api::config::ConfigError;
use shardgate_aws::{Access, proxy_advice};

use crate::auth::Login;
use crate::tls::Certificates;
use crate::{Auth, NoResponse, Request, Response, StatusCode, Tls, Url};

/// Servers commonly close an idle connection after 5 s or more. A request that meets the close fails.
const MAX_IDLE_TIME: Duration = Duration::from_secs(4);

/// The settings of a [`Client`].
pub struct Settings {
    /// The config's `auth` key.
    pub auth: Option<Auth>,
    /// The config's `tls` key.
    pub tls: Option<Tls>,
    /// The time for a request and its whole response. Default: 30 s.
    pub timeout: Duration,
    /// A longer body is cut off. Default: 1 MiB.
    pub max_response_bytes: usize,
    /// Whether to obey `HTTPS_PROXY` and the related variables. Default: true.
    pub uses_proxy: bool,
}

impl Default for Settings {
    fn default() -> Self {
        let timeout = Duration::from_secs(30);
        Self { auth: None, tls: None, timeout, max_response_bytes: 1 << 20, uses_proxy: true }
    }
}

/// An HTTP client for one service.
pub struct Client {
    login: Option<Login>,
    certificates: Certificates,
    timeout: Duration,
    max_response_bytes: usize,
    uses_proxy: bool,
    /// Created on first use, because creating a client reads the system's certificates.
    inner: OnceLock<reqwest::Client>,
}

impl Client {
    /// Validates the settings for a service at `urls`, without connecting. An error names the key
    /// `auth` or `tls`.
    pub fn new(settings: Settings, urls: &[&Url], context: &Context) -> Result<Self, ConfigError> {
        let Settings { auth, tls, timeout, max_response_bytes, uses_proxy } = settings;
        let (tls, is_plain) = (tls.unwrap_or_default(), |url: &&Url| url.scheme() == "http");
        if tls.is_set() && urls.iter().any(is_plain) {
            let error = ConfigError::new("has no effect unless the URL begins with `https`");
            return Err(error.under("tls"));
        }
        let host = urls.first().and_then(|url| url.host_str()).unwrap_or_default();
        let login =
            auth.map(|auth| auth.login(host)).transpose().map_err(|error| error.under("auth"))?;
        let mut certificates = tls.read(context).map_err(|error| error.under("tls"))?;
        // Loading the system's certificates fails on a machine that has none.
        if urls.iter().all(is_plain) {
            certificates.roots = Some(Vec::new());
        }
        Ok(Self {
            login,
            certificates,
            timeout,
            max_response_bytes,
            uses_proxy,
            inner: OnceLock::new(),
        })
    }

    /// For `sigv4`: the service's signing name, and the region and role.
    pub fn aws_login(&self) -> Option<(&str, &Access)> {
        match &self.login {
            Some(Login::Aws { service, access, .. }) => Some((service, access)),
            _ => None,
        }
    }

    /// Sends `request` once.
    pub async fn send(&self, mut request: Request) -> Result<Response, NoResponse> {
        if let Some(login) = &self.login {
            let signed = login.sign(&mut request).await;
            signed.map_err(|failure| NoResponse::new(&request.url, failure))?;
        }
        let Request { method, url, headers, body } = request;
        let client = self.inner().map_err(|cause| NoResponse::new(&url, cause))?;
        let call = client.request(method, url.clone()).headers(headers).body(body);
        let mut response = call.send().await.map_err(|error| {
            let advice = proxy_advice(url.as_str()).filter(|_| self.uses_proxy);
            let advice = advice.map(|advice| format!(". {advice}")).unwrap_or_default();
            NoResponse::new(&url, self.explain(error) + &advice)
        })?;
        let (status, headers) = (response.status(), std::mem::take(response.headers_mut()));
        if let Some(login) = self.login.as_ref().filter(|_| status == StatusCode::UNAUTHORIZED) {
            login.note_refusal().await;
        }
        Ok(Response { status, headers, body: self.read(response).await })
    }

    async fn read(&self, mut response: reqwest::Response) -> Result<Vec<u8>, String> {
        let mut body = Vec::new();
        while let Some(piece) = response.chunk().await.map_err(|error| self.explain(error))? {
            body.extend_from_slice(&piece);
            if body.len() > self.max_response_bytes {
                return Err(match self.max_response_bytes {
                    bytes @ ..0x10_0000 => {
                        format!("its response is larger than {}KiB", bytes >> 10)
                    }
                    bytes => format!("its response is larger than {}MiB", bytes >> 20),
                });
            }
        }
        Ok(body)
    }

    fn inner(&self) -> Result<&reqwest::Client, String> {
        if let Some(client) = self.inner.get() {
            return Ok(client);
        }
        let mut builder = reqwest::Client::builder()
            .user_agent(concat!("shardgate/", env!("CARGO_PKG_VERSION")))
            .redirect(Policy::none())
            .pool_idle_timeout(MAX_IDLE_TIME)
            .timeout(self.timeout)
            .http1_only();
        if !self.uses_proxy {
            builder = builder.no_proxy();
        }
        if let Some(roots) = &self.certificates.roots {
            builder = builder.tls_certs_only(roots.clone());
        }
        if let Some(identity) = &self.certificates.identity {
            builder = builder.identity(identity.clone());
        }
        let client = builder.build().map_err(|error| self.explain(error))?;
        Ok(self.inner.get_or_init(|| client))
    }

    /// Describes the innermost cause. It is the most specific, and the outer error contains the URL.
    fn explain(&self, error: reqwest::Error) -> String {
        if error.is_timeout() {
            return format!("it has not answered within {} s", self.timeout.as_secs_f32());
        }
        let error = error.without_url();
        let causes = std::iter::successors(error.source(), |&cause| cause.source());
        let cause = causes.last().map_or_else(|| error.to_string(), ToString::to_string);
        let is_plain = cause.contains("InvalidContentType");
        cause
            + if is_plain { ". If the server has no TLS, begin the URL with `http://`" } else { "" }
    }
}
