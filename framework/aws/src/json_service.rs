//! Signs and sends a call to an AWS service that has a JSON API. The SDK's clients for services such as
//! Systems Manager and Glue would add minutes to every build.

use aws_config::SdkConfig;
use http::{HeaderMap, HeaderValue};
use serde_json::Value;
use shardgate_api::{Error, Result};

use crate::{Signer, configured_endpoint, dns_suffix, explain, proxy_advice};

/// A secret or a schema has at most 170,000 characters, which JSON can make six times as long.
const MAX_RESPONSE_BYTES: usize = 1 << 20;

/// A service with version 1.1 of AWS's JSON protocol.
#[derive(Clone, Copy)]
pub struct JsonService {
    /// The service's name in hosts and signatures, such as `glue`.
    pub name: &'static str,
    /// The service's name in the SDK's settings, such as `Glue`.
    pub id: &'static str,
}

/// A service's response.
pub struct JsonResponse {
    /// The HTTP status.
    pub status: http::StatusCode,
    /// The body, or null if the body is not JSON.
    pub body: Value,
}

impl JsonResponse {
    /// The name of the error, or else the HTTP status.
    pub fn error_code(&self) -> &str {
        let code = self.body["__type"].as_str().and_then(|name| name.rsplit('#').next());
        code.unwrap_or(self.status.as_str())
    }
}

impl JsonService {
    async fn url(self, aws: &SdkConfig, region: &str) -> Result<String> {
        if let Some(url) = configured_endpoint(aws, self.id)? {
            return Ok(url);
        }
        let fips = if aws.use_fips() == Some(true) { "-fips" } else { "" };
        Ok(format!("https://{}{fips}.{region}.{}", self.name, dns_suffix(region).await?))
    }

    /// Calls the operation `target`, at `endpoint` if one is given. The caller sets the deadline.
    pub async fn call(
        self,
        aws: &SdkConfig,
        endpoint: Option<&str>,
        target: &str,
        request: &Value,
    ) -> Result<JsonResponse> {
        let region = aws.region().map(ToString::to_string).unwrap_or_default();
        let url = match endpoint {
            Some(url) => url.to_owned(),
            None => self.url(aws, &region).await?,
        };
        let (body, mut headers) = (request.to_string(), HeaderMap::new());
        headers.insert("content-type", HeaderValue::from_static("application/x-amz-json-1.1"));
        headers.insert("x-amz-target", target.parse().map_err(Error::fail)?);
        let signed = async {
            Signer::new(aws)?.sign(self.name, "POST", &url, &mut headers, body.as_bytes()).await
        };
        signed.await.map_err(Error::fail)?;

        let unreachable = |error: reqwest::Error| {
            let advice = proxy_advice(&url).map(|advice| format!(". {advice}"));
            Error::retry(explain(&error) + &advice.unwrap_or_default())
        };
        let client = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none());
        // Loading the system's certificates fails on a machine that has none.
        let client = if url.starts_with("http:") { client.tls_certs_only([]) } else { client };
        let request = client.build().map_err(unreachable)?.post(&url).headers(headers).body(body);
        let (mut response, mut bytes) = (request.send().await.map_err(unreachable)?, Vec::new());
        while let Some(chunk) = response.chunk().await.map_err(unreachable)? {
            bytes.extend(chunk);
            if bytes.len() > MAX_RESPONSE_BYTES {
                return Err(Error::fail("the response is larger than 1MiB"));
            }
        }
        let body = serde_json::from_slice(&bytes).unwrap_or_default();
        Ok(JsonResponse { status: response.status(), body })
    }
}
