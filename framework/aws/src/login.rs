//! Credentials of a profile that `aws login` has made.
//!
//! The AWS CLI, which made the session, also renews it and prints its credentials. The SDK's own
//! support is the feature `credentials-login` of `aws-config`, which can replace this module.

use std::error::Error as _;

use aws_config::credential_process::CredentialProcessProvider;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider, future};

/// A shell runs this, so the profile's name is never parsed as a command.
const COMMAND: &str =
    r#"aws configure export-credentials --format process --profile "${AWS_PROFILE:-default}""#;

/// The SDK's chain, and then the AWS CLI.
#[derive(Debug)]
pub(crate) struct WithLogin(pub SharedCredentialsProvider);

impl ProvideCredentials for WithLogin {
    fn provide_credentials<'a>(&'a self) -> future::ProvideCredentials<'a>
    where
        Self: 'a,
    {
        future::ProvideCredentials::new(async {
            // Keys in the environment come before the profile. Without them, the chain fails at
            // the profile's `login_session`.
            if let Ok(credentials) = self.0.provide_credentials().await {
                return Ok(credentials);
            }
            let cli = CredentialProcessProvider::new(COMMAND.into());
            cli.provide_credentials().await.map_err(|error| {
                // The CLI's message begins with an empty line.
                let cause = error.source().unwrap_or(&error).to_string();
                let cause = Vec::from_iter(cause.split_whitespace()).join(" ");
                CredentialsError::provider_error(format!(
                    "the profile has a `login_session`, and `aws configure export-credentials` \
                     failed: {}. Run `aws login`, and check that `aws` is on the PATH",
                    cause.trim_end_matches('.')
                ))
            })
        })
    }
}
