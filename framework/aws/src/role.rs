//! The `assume_role` configuration key, and the credential provider for it.

use std::error::Error as _;

use aws_config::SdkConfig;
use aws_config::sts::AssumeRoleProvider;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider, future};
use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::{ConfigError, Secret};

use crate::{SESSION_NAME, explain};

/// An IAM role to assume. The role is assumed again before its credentials expire.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AssumeRole {
    /// The role's ARN.
    arn: String,
    /// The external ID, if the role's trust policy requires one.
    external_id: Option<Secret>,
    /// The session name, which CloudTrail shows. Default: `shardgate`.
    session_name: Option<String>,
}

impl AssumeRole {
    /// The role's ARN.
    pub fn arn(&self) -> &str {
        &self.arn
    }

    /// Validates the keys without any network call. STS would also reject invalid values, but its
    /// error would quote them, including the secret `external_id`.
    pub fn check(&self) -> Result<(), ConfigError> {
        let invalid = |key, message| Err(ConfigError::new(message).under(key).under("assume_role"));
        let fits = |text: &str, max_length: usize, punctuation: &str| {
            (2..=max_length).contains(&text.len())
                && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
        };
        let parts: Vec<_> = self.arn.splitn(6, ':').collect();
        if !matches!(parts[..], ["arn", _, "iam", "", _, role] if role.starts_with("role/")) {
            return invalid(
                "arn",
                "expected an ARN such as `arn:aws:iam::123456789012:role/reader`",
            );
        }
        if self.external_id.as_ref().is_some_and(|id| !fits(id.expose(), 1224, "_+=,.@:/-")) {
            return invalid(
                "external_id",
                "expected 2 to 1224 letters, digits or any of `_+=,.@:/-`",
            );
        }
        if self.session_name.as_ref().is_some_and(|name| !fits(name, 64, "_+=,.@-")) {
            return invalid("session_name", "expected 2 to 64 letters, digits or any of `_+=,.@-`");
        }
        Ok(())
    }

    /// A provider of this role's credentials. It calls STS with the credentials and the endpoint in
    /// `sts`.
    pub(crate) async fn provider(&self, sts: &SdkConfig) -> SharedCredentialsProvider {
        let mut assume = AssumeRoleProvider::builder(&self.arn)
            .session_name(self.session_name.as_deref().unwrap_or(SESSION_NAME))
            .configure(sts);
        if let Some(id) = &self.external_id {
            assume = assume.external_id(id.expose());
        }
        SharedCredentialsProvider::new(RoleProvider(assume.build().await, self.arn.clone()))
    }
}

/// Adds the role's ARN to the provider's errors.
#[derive(Debug)]
struct RoleProvider(AssumeRoleProvider, String);

impl ProvideCredentials for RoleProvider {
    fn provide_credentials<'a>(&'a self) -> future::ProvideCredentials<'a>
    where
        Self: 'a,
    {
        future::ProvideCredentials::new(async {
            self.0.provide_credentials().await.map_err(|error| {
                let cause = explain(error.source().unwrap_or(&error));
                let failed = format!("cannot assume the role {}", self.1);
                match error {
                    // After this kind of error, the SDK keeps using its cached credentials.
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
