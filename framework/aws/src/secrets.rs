//! Reads secrets from Secrets Manager, and parameters from Systems Manager's Parameter Store.
//!
//! Each takes one JSON call, which is signed here. The SDK's client for Systems Manager would add
//! minutes to every build.

use std::time::{Duration, SystemTime};

use aws_config::SdkConfig;
use aws_credential_types::provider::ProvideCredentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use serde_json::{Value, json};
use shardgate_api::{Error, Need, Result};

use crate::{allow, configured_endpoint, dns_suffix, explain, load, partition, proxy_advice};

const TIMEOUT: Duration = Duration::from_secs(10);

/// A secret has at most 64 KiB, which JSON can make six times as long.
const MAX_RESPONSE_BYTES: usize = 1 << 20;

/// An AWS service that keeps secrets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SecretStore {
    /// Secrets Manager.
    SecretsManager,
    /// Systems Manager's Parameter Store.
    ParameterStore,
}

impl SecretStore {
    /// The service's name in hosts, ARNs and IAM actions.
    pub fn name(self) -> &'static str {
        match self {
            Self::SecretsManager => "secretsmanager",
            Self::ParameterStore => "ssm",
        }
    }

    fn action(self) -> &'static str {
        match self {
            Self::SecretsManager => "secretsmanager:GetSecretValue",
            Self::ParameterStore => "ssm:GetParameter",
        }
    }

    /// The permission to read `id`, which is a name or an ARN. A name may end in `*`.
    pub fn needs(self, id: &str) -> Vec<Need> {
        let prefix = format!("arn:{}:{}:*:*", partition(""), self.name());
        let arn = match self {
            _ if id.starts_with("arn:") => id.to_owned(),
            // Secrets Manager appends six random characters to a secret's name.
            Self::SecretsManager => format!("{prefix}:secret:{id}-??????"),
            Self::ParameterStore => {
                let without_version = id.split(':').next().unwrap_or(id);
                format!("{prefix}:parameter/{}", without_version.trim_start_matches('/'))
            }
        };
        allow("", [(vec![self.action()], arn)])
    }

    /// Reads the current value of `id` with the worker's own credentials. An error never holds a
    /// value, and is retryable only if the cause may pass within seconds.
    pub async fn read(self, id: &str) -> Result<String> {
        let (target, request, field) = match self {
            Self::SecretsManager => {
                ("secretsmanager.GetSecretValue", json!({ "SecretId": id }), "/SecretString")
            }
            Self::ParameterStore => (
                "AmazonSSM.GetParameter",
                json!({ "Name": id, "WithDecryption": true }),
                "/Parameter/Value",
            ),
        };
        let region = id.strip_prefix("arn:").and_then(|rest| rest.split(':').nth(2));
        let call = async { self.call(&load(region, None, None).await?, target, &request).await };
        let response = tokio::time::timeout(TIMEOUT, call).await;
        let (status, body) =
            response.map_err(|_| Error::fail(format!("no response within {TIMEOUT:?}")))??;
        if status.is_success() {
            let value = body.pointer(field).and_then(Value::as_str).map(str::to_owned);
            return value.ok_or_else(|| Error::fail("its value is not text"));
        }
        let code = body["__type"].as_str().and_then(|name| name.rsplit('#').next());
        Err(match code.unwrap_or(status.as_str()) {
            "ResourceNotFoundException" | "ParameterNotFound" | "ParameterVersionNotFound" => {
                Error::fail("it does not exist. Check the name, the account and AWS_REGION")
            }
            "AccessDeniedException" | "DecryptionFailure" | "403" => Error::fail(format!(
                "access is denied. Allow {} on it, and kms:Decrypt if it has a key of your own",
                self.action()
            )),
            code if code.contains("Throttling") || status.is_server_error() => {
                Error::retry(format!("AWS responds with {code}"))
            }
            // The response's message is left out, because a signature error quotes the session token.
            code => Error::fail(format!("AWS responds with {code}")),
        })
    }

    async fn url(self, aws: &SdkConfig, region: &str) -> Result<String> {
        let service_id = if self == Self::SecretsManager { "Secrets Manager" } else { "SSM" };
        if let Some(url) = configured_endpoint(aws, service_id)? {
            return Ok(url);
        }
        let fips = if aws.use_fips() == Some(true) { "-fips" } else { "" };
        Ok(format!("https://{}{fips}.{region}.{}", self.name(), dns_suffix(region).await?))
    }

    async fn call(
        self,
        aws: &SdkConfig,
        target: &str,
        request: &Value,
    ) -> Result<(http::StatusCode, Value)> {
        let region = aws.region().map(ToString::to_string).unwrap_or_default();
        let url = self.url(aws, &region).await?;
        let provider = aws.credentials_provider().ok_or(Error::fail("no AWS credentials"))?;
        let credentials = provider.provide_credentials().await;
        let identity = credentials.map_err(|error| Error::fail(explain(&error)))?.into();

        let body = request.to_string();
        let headers = [("content-type", "application/x-amz-json-1.1"), ("x-amz-target", target)];
        let signable = SignableBody::Bytes(body.as_bytes());
        let signable = SignableRequest::new("POST", &url, headers.into_iter(), signable)
            .map_err(Error::fail)?;
        let params = SigningParams::builder()
            .identity(&identity)
            .region(&region)
            .name(self.name())
            .time(SystemTime::now())
            .settings(SigningSettings::default())
            .build()
            .map_err(Error::fail)?;
        let (signature, _) = sign(signable, &params.into()).map_err(Error::fail)?.into_parts();

        let unreachable = |error: reqwest::Error| {
            let advice = proxy_advice(&url).map(|advice| format!(". {advice}"));
            Error::retry(explain(&error) + &advice.unwrap_or_default())
        };
        let client = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none());
        // Loading the system's certificates fails on a machine that has none.
        let client = if url.starts_with("http:") { client.tls_certs_only([]) } else { client };
        let mut request = client.build().map_err(unreachable)?.post(&url).body(body.clone());
        for (name, value) in headers.into_iter().chain(signature.headers()) {
            request = request.header(name, value);
        }
        let (mut response, mut bytes) = (request.send().await.map_err(unreachable)?, Vec::new());
        while let Some(chunk) = response.chunk().await.map_err(unreachable)? {
            bytes.extend(chunk);
            if bytes.len() > MAX_RESPONSE_BYTES {
                return Err(Error::fail("the response is larger than 1MiB"));
            }
        }
        Ok((response.status(), serde_json::from_slice(&bytes).unwrap_or_default()))
    }
}
