//! Looks up and classifies the endpoint overrides that the user has set.

use aws_config::SdkConfig;
use aws_types::service_config::ServiceConfigKey;
use shardgate_api::{Error, Result};

use crate::dns_suffix;

/// The endpoint that the environment or the profile sets for `service`, such as `S3`.
///
/// As in the SDK's own clients, the environment takes precedence over the profile. Within each, a
/// setting for that service takes precedence over a setting for all services.
///
/// # Errors
///
/// Fails if the value is not an `http` or `https` URL, or contains a user or password.
pub fn configured_endpoint(aws: &SdkConfig, service: &str) -> Result<Option<String>> {
    let key = ServiceConfigKey::builder()
        .service_id(service)
        .env("AWS_ENDPOINT_URL")
        .profile("endpoint_url")
        .build()
        .map_err(Error::fail)?;
    let for_service = aws.service_config().and_then(|config| config.load_config(key));
    match for_service.or_else(|| aws.endpoint_url().map(str::to_owned)) {
        Some(url) if !is_url(&url) => Err(Error::fail(format!(
            "the endpoint of {service} must be a URL such as `https://HOST`, without a password. \
             Check AWS_ENDPOINT_URL_{}, AWS_ENDPOINT_URL and the profile's `endpoint_url`",
            service.to_uppercase()
        ))),
        url => Ok(url),
    }
}

pub(crate) fn is_url(text: &str) -> bool {
    let rest = text.strip_prefix("http://").or(text.strip_prefix("https://"));
    rest.is_some_and(|rest| !rest.is_empty() && !rest.contains('@'))
        && text.parse::<http::Uri>().is_ok()
}

/// Whether `endpoint` belongs to AWS (a VPC endpoint, for example) rather than to an emulator.
pub(crate) async fn is_aws(endpoint: &str, region: &str) -> bool {
    const PUBLIC_DOMAINS: [&str; 5] = [
        "amazonaws.com",
        "amazonaws.com.cn",
        "aws",
        "amazonwebservices.com.cn",
        "amazonwebservices.eu",
    ];
    let host = endpoint.split('/').nth(2).and_then(|host| host.split(':').next());
    let host = host.unwrap_or_default().to_lowercase();
    let of_region = dns_suffix(region).await.ok();
    let mut domains = PUBLIC_DOMAINS.into_iter().chain(of_region.as_deref());
    domains.any(|domain| host.ends_with(&format!(".{domain}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_private_endpoint_of_aws_is_no_emulator() {
        for (endpoint, region) in [
            ("https://vpce-1.kinesis.eu-west-1.vpce.amazonaws.com:443/", "eu-west-1"),
            ("https://kinesis.us-east-1.api.aws", "us-east-1"),
            ("https://s3.eusc-de-east-1.amazonaws.eu", "eusc-de-east-1"),
            ("https://kinesis.cn-north-1.api.amazonwebservices.com.cn", "cn-north-1"),
        ] {
            assert!(is_aws(endpoint, region).await, "{endpoint}");
        }
        assert!(!is_aws("http://127.0.0.1:4566/a.amazonaws.com", "us-east-1").await);
    }
}
