//! Opens connections, through an HTTP proxy if the environment names one.
//!
//! Every proxied connection is a CONNECT tunnel, also to a plain `http` endpoint, because HTTP/2
//! cannot pass a proxy in any other way.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use aws_sdk_kinesis::error::BoxError;
use futures_util::future::BoxFuture;
use http::Uri;
use hyper_rustls::{HttpsConnector, MaybeHttpsStream};
use hyper_util::client::legacy::connect::HttpConnector as Tcp;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use shardgate_aws::explain;
use tokio::time::timeout;
use tower_service::Service;

/// Shorter than a call's timeout, so that the error names the proxy.
const TUNNEL_TIMEOUT: Duration = Duration::from_secs(10);

/// The proxy that one environment variable names.
#[derive(Debug)]
struct Proxy {
    variable: String,
    /// The proxy, or the error in the variable's value. Neither reveals the password.
    address: Result<Intercept, &'static str>,
}

/// Chooses the proxy for each destination.
#[derive(Debug)]
pub(super) struct Proxies {
    http: Option<Proxy>,
    https: Option<Proxy>,
    /// Matches each destination that `NO_PROXY` does not exempt.
    proxied: Matcher,
}

impl Proxies {
    /// `lookup` reads an environment variable. `Matcher::from_env` is not used: it does not report
    /// which variable named a proxy, and it connects directly if the value is invalid.
    pub(super) fn new(lookup: impl Fn(&str) -> Option<String>) -> Self {
        let read = |name: &str| {
            [name.to_owned(), name.to_lowercase()].into_iter().find_map(|variable| {
                let value = lookup(&variable).filter(|value| !value.trim().is_empty())?;
                Some((variable, value))
            })
        };
        let proxy = |name| {
            let (variable, value) = read(name).or_else(|| read("ALL_PROXY"))?;
            Some(Proxy { variable, address: parse(value.trim()) })
        };
        let exempt = read("NO_PROXY").map(|(_, hosts)| hosts).unwrap_or_default();
        // The matcher applies `*` to host names, but not to IP addresses.
        let is_all_exempt = exempt.split(',').any(|host| host.trim() == "*");
        let any_proxy = if is_all_exempt { "" } else { "http://proxy.invalid" };
        Self {
            http: proxy("HTTP_PROXY"),
            https: proxy("HTTPS_PROXY"),
            proxied: Matcher::builder().all(any_proxy).no(exempt).build(),
        }
    }

    fn for_destination(&self, destination: &Uri) -> Option<&Proxy> {
        self.proxied.intercept(destination)?;
        if destination.scheme_str() == Some("https") { &self.https } else { &self.http }.as_ref()
    }
}

fn parse(url: &str) -> Result<Intercept, &'static str> {
    // If these characters are not escaped, a part of the password is parsed as the host.
    let rest = url.split_once("://").map_or(url, |(_, rest)| rest);
    if rest.rsplit_once('@').is_some_and(|(login, _)| login.contains(['@', '/', '?', '#'])) {
        return Err("has `@`, `/`, `?` or `#` in its user or password; percent-encode them");
    }
    let proxy = Matcher::builder().all(url).build().intercept(&Uri::from_static("https://any"));
    let is_usable = |proxy: &Intercept| {
        let uri = proxy.uri();
        let has_no_port = uri.authority().map(|authority| authority.as_str()) == uri.host();
        matches!(uri.scheme_str(), Some("http" | "https")) && (has_no_port || uri.port().is_some())
    };
    proxy.filter(is_usable).ok_or("is not an http or https URL such as `http://proxy:3128`")
}

/// Opens the socket on which the TLS session with Kinesis runs.
#[derive(Clone, Debug)]
pub(super) struct Dialer {
    pub proxies: Arc<Proxies>,
    pub direct: Tcp,
    /// A proxy may itself be reached over TLS.
    pub to_proxy: HttpsConnector<Tcp>,
}

type Socket = MaybeHttpsStream<<Tcp as Service<Uri>>::Response>;

impl Dialer {
    async fn dial(mut self, destination: Uri) -> Result<Socket, BoxError> {
        let Some(Proxy { variable, address }) = self.proxies.for_destination(&destination) else {
            return Ok(MaybeHttpsStream::Http(self.direct.call(destination).await?));
        };
        let proxy = address.as_ref().map_err(|problem| format!("`{variable}` {problem}"))?;
        let mut tunnel = Tunnel::new(proxy.uri().clone(), self.to_proxy);
        if let Some(login) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(login.clone());
        }
        let host = destination.host().unwrap_or_default().to_owned();
        let cause = match timeout(TUNNEL_TIMEOUT, tunnel.call(destination)).await {
            Ok(Ok(socket)) => return Ok(socket),
            Ok(Err(error)) => explain(&error),
            Err(_) => format!("no response for {TUNNEL_TIMEOUT:?}"),
        };
        Err(format!(
            "the proxy {} did not connect to {host}: {cause}. Check the address, user and password \
             in `{variable}` and that the proxy allows this host, or add the host to `NO_PROXY`",
            proxy.uri(),
        )
        .into())
    }
}

impl Service<Uri> for Dialer {
    type Response = Socket;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Socket, BoxError>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.direct.poll_ready(context).map_err(Into::into)
    }

    fn call(&mut self, destination: Uri) -> Self::Future {
        Box::pin(self.clone().dial(destination))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KINESIS: &str = "https://1.data-kinesis.eu-west-1.amazonaws.com";

    /// The name of the variable whose proxy is chosen. No connection is opened.
    fn chosen(environment: &[(&str, &str)], destination: &'static str) -> Option<String> {
        let lookup = |name: &str| {
            environment.iter().find(|(set, _)| *set == name).map(|(_, value)| value.to_string())
        };
        let proxies = Proxies::new(lookup);
        proxies.for_destination(&Uri::from_static(destination)).map(|proxy| proxy.variable.clone())
    }

    #[test]
    fn the_scheme_s_variable_comes_first_in_either_case_and_all_proxy_last() {
        let all = [("HTTPS_PROXY", "a"), ("https_proxy", "b"), ("all_proxy", "c")];
        for first in 0..all.len() {
            assert_eq!(chosen(&all[first..], KINESIS).as_deref(), Some(all[first].0));
        }
        assert_eq!(chosen(&[("HTTP_PROXY", "a"), ("HTTPS_PROXY", "")], KINESIS), None);
        assert_eq!(chosen(&[("http_proxy", "a")], "http://local").as_deref(), Some("http_proxy"));
    }

    #[test]
    fn no_proxy_exempts_domains_networks_and_everything() {
        for (exempt, destination, is_direct) in [
            ("other, .amazonaws.com", KINESIS, true),
            ("kinesis.eu-west-1.amazonaws.com", KINESIS, false),
            ("127.0.0.0/8", "http://127.0.0.1:1", true),
            ("*", "http://127.0.0.1:1", true),
        ] {
            let environment = [("ALL_PROXY", "socks5://unusable"), ("no_proxy", exempt)];
            assert_eq!(chosen(&environment, destination).is_none(), is_direct, "{exempt}");
        }
    }

    #[test]
    fn a_url_that_would_be_misread_is_refused_and_a_good_one_shows_no_password() {
        for url in
            ["u:a@hunter2@proxy", "http://u:12/hunter2@proxy", "u:hunter2", "socks5://p", "a b"]
        {
            assert!(parse(url).is_err(), "{url}");
        }
        for url in ["http://u:hunter2%40@proxy:3128/", "u:hunter2@proxy", "https://[::1]:1"] {
            assert!(!format!("{:?}", parse(url).unwrap()).contains("hunter2"));
        }
    }
}
