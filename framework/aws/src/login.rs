//! Gets credentials for a profile that `aws login` created.
//!
//! The AWS CLI created the session, so it is also asked to renew the session and print the
//! credentials. The SDK's own support is the `credentials-login` feature of `aws-config`, which
//! could replace this module.

use std::error::Error as _;

use aws_config::credential_process::CredentialProcessProvider;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider, future};

/// A shell runs this command. The profile's name is passed in a quoted variable, so it is never
/// parsed as a command.
const COMMAND: &str =
    r#"aws configure export-credentials --format process --profile "${AWS_PROFILE:-default}""#;

/// Tries the SDK's provider chain, and then the AWS CLI.
#[derive(Debug)]
pub(crate) struct WithLogin(pub SharedCredentialsProvider);

impl ProvideCredentials for WithLogin {
    fn provide_credentials<'a>(&'a self) -> future::ProvideCredentials<'a>
    where
        Self: 'a,
    {
        future::ProvideCredentials::new(async {
            // Access keys in the environment take precedence over the profile. Without them, the
            // chain fails on the profile's `login_session`.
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
