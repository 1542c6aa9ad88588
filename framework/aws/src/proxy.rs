//! Adds the proxy to the error of a failed call. The HTTP clients report only "connection refused".

use aws_smithy_http_client::Connector;
use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::tls::Provider;
use aws_smithy_http_client::tls::rustls_provider::CryptoMode;
use aws_smithy_runtime_api::client::http::{
    HttpConnector, HttpConnectorFuture, SharedHttpClient, SharedHttpConnector, http_client_fn,
};
use aws_smithy_runtime_api::client::orchestrator::HttpRequest;
use aws_smithy_runtime_api::client::result::ConnectorError;
use hyper_util::client::proxy::matcher::Matcher;

use crate::explain;

/// Advice to append to a connection error, if the environment sends calls to `url` through a proxy.
///
/// The advice is one sentence. It names the proxy, without its password, and the environment
/// variables to check.
pub fn proxy_advice(url: &str) -> Option<String> {
    let url: http::Uri = url.parse().ok()?;
    let proxy = Matcher::from_env().intercept(&url)?;
    let for_scheme = match url.scheme_str() {
        Some("https") => ["HTTPS_PROXY", "https_proxy"],
        _ => ["HTTP_PROXY", "http_proxy"],
    };
    let mut variables = for_scheme.into_iter().chain(["ALL_PROXY", "all_proxy"]);
    let variable = variables.find(|name| std::env::var(name).is_ok_and(|url| !url.is_empty()))?;
    Some(format!(
        "The call went through the proxy {}: check {variable}, or add {} to NO_PROXY",
        proxy.uri().authority()?,
        url.host()?
    ))
}

/// The HTTP client for fetching credentials. It is the SDK's default client, but its errors include
/// [`proxy_advice`]. These calls are minutes apart, so the client keeps no connections open.
pub(crate) fn http_client() -> SharedHttpClient {
    http_client_fn(|settings, components| {
        let mut builder = Connector::builder()
            .tls_provider(Provider::Rustls(CryptoMode::AwsLc))
            .proxy_config(ProxyConfig::from_env())
            .connector_settings(settings.clone());
        builder.set_sleep_impl(components.sleep_impl());
        SharedHttpConnector::new(WithProxyAdvice(builder.build()))
    })
}

#[derive(Debug)]
struct WithProxyAdvice(Connector);

impl HttpConnector for WithProxyAdvice {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let url = request.uri().to_owned();
        let response = self.0.call(request);
        HttpConnectorFuture::new(async move {
            response.await.map_err(|error| {
                let Some(advice) = proxy_advice(&url) else { return error };
                let message = format!("{}. {advice}", explain(&error)).into();
                if error.is_timeout() {
                    ConnectorError::timeout(message)
                } else {
                    ConnectorError::io(message)
                }
            })
        })
    }
}
