//! Reads secrets from Secrets Manager, and parameters from Systems Manager's Parameter Store.

use std::time::Duration;

use serde_json::{Value, json};
use shardgate_api::{Error, Need, Result};

use crate::{JsonService, allow, load, partition};

const TIMEOUT: Duration = Duration::from_secs(10);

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
        let service_id = if self == Self::SecretsManager { "Secrets Manager" } else { "SSM" };
        let service = JsonService { name: self.name(), id: service_id };
        let call =
            async { service.call(&load(region, None, None).await?, None, target, &request).await };
        let response = tokio::time::timeout(TIMEOUT, call).await;
        let response =
            response.map_err(|_| Error::fail(format!("no response within {TIMEOUT:?}")))??;
        if response.status.is_success() {
            let value = response.body.pointer(field).and_then(Value::as_str).map(str::to_owned);
            return value.ok_or_else(|| Error::fail("its value is not text"));
        }
        Err(match response.error_code() {
            "ResourceNotFoundException" | "ParameterNotFound" | "ParameterVersionNotFound" => {
                Error::fail("it does not exist. Check the name, the account and AWS_REGION")
            }
            "AccessDeniedException" | "DecryptionFailure" | "403" => Error::fail(format!(
                "access is denied. Allow {} on it, and kms:Decrypt if it has a key of your own",
                self.action()
            )),
            code if code.contains("Throttling") || response.status.is_server_error() => {
                Error::retry(format!("AWS responds with {code}"))
            }
            // The response's message is left out, because a signature error quotes the session token.
            code => Error::fail(format!("AWS responds with {code}")),
        })
    }
}
