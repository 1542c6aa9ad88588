//! The `assume_role` key, and the credentials that it gives.

use std::error::Error as _;

use aws_config::SdkConfig;
use aws_config::sts::AssumeRoleProvider;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider, future};
use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::{ConfigError, Secret};

use crate::{SESSION_NAME, explain};

/// A role to act as. It is assumed again before its credentials expire.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AssumeRole {
    /// The role's ARN.
    arn: String,
    /// What the role's trust policy asks for, if anything.
    external_id: Option<Secret>,
    /// The name that CloudTrail shows. Default: `shardgate`.
    session_name: Option<String>,
}

impl AssumeRole {
    /// The role's ARN.
    pub fn arn(&self) -> &str {
        &self.arn
    }

    /// Refuses what STS would refuse in a message that quotes the value.
    pub fn check(&self) -> Result<(), ConfigError> {
        let wrong = |key, message| Err(ConfigError::new(message).under(key).under("assume_role"));
        let fits = |text: &str, longest: usize, punctuation: &str| {
            (2..=longest).contains(&text.len())
                && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
        };
        let parts: Vec<_> = self.arn.splitn(6, ':').collect();
        if !matches!(parts[..], ["arn", _, "iam", "", _, role] if role.starts_with("role/")) {
            return wrong("arn", "expected an ARN such as `arn:aws:iam::123456789012:role/reader`");
        }
        if self.external_id.as_ref().is_some_and(|id| !fits(id.expose(), 1224, "_+=,.@:/-")) {
            return wrong(
                "external_id",
                "expected 2 to 1224 letters, digits or any of `_+=,.@:/-`",
            );
        }
        if self.session_name.as_ref().is_some_and(|name| !fits(name, 64, "_+=,.@-")) {
            return wrong("session_name", "expected 2 to 64 letters, digits or any of `_+=,.@-`");
        }
        Ok(())
    }

    /// Credentials of this role, which are fetched with the credentials and endpoint of `sts`.
    pub(crate) async fn provider(&self, sts: &SdkConfig) -> SharedCredentialsProvider {
        let mut assume = AssumeRoleProvider::builder(&self.arn)
            .session_name(self.session_name.as_deref().unwrap_or(SESSION_NAME))
            .configure(sts);
        if let Some(id) = &self.external_id {
            assume = assume.external_id(id.expose());
        }
        SharedCredentialsProvider::new(Named(assume.build().await, self.arn.clone()))
    }
}

/// Says which role a failure is about.
#[derive(Debug)]
struct Named(AssumeRoleProvider, String);

impl ProvideCredentials for Named {
    fn provide_credentials<'a>(&'a self) -> future::ProvideCredentials<'a>
    where
        Self: 'a,
    {
        future::ProvideCredentials::new(async {
            self.0.provide_credentials().await.map_err(|error| {
                let cause = explain(error.source().unwrap_or(&error));
                let failed = format!("cannot assume the role {}", self.1);
                match error {
                    // Through such a failure, the SDK goes on with the credentials that it has.
                    CredentialsError::ProviderError(_) => CredentialsError::provider_error(
                        format!("{failed}: the call to STS failed: {cause}"),
                    ),
                    _ => CredentialsError::non_recoverable(format!(
                        "{failed}: {cause}. Check its trust policy and `external_id`"
                    )),
                }
            })
        })
    }
}
