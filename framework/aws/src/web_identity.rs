//! Gets credentials with a web identity token that the environment names, as on EKS with IRSA.

use std::error::Error as _;

use aws_config::Region;
use aws_config::default_provider::use_dual_stack::use_dual_stack_provider;
use aws_config::default_provider::use_fips::use_fips_provider;
use aws_config::environment::EnvironmentVariableCredentialsProvider;
use aws_config::meta::credentials::CredentialsProviderChain;
use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::web_identity_token::{StaticConfiguration, WebIdentityTokenCredentialsProvider};
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider, future};
use aws_runtime::env_config::file::EnvConfigFiles;

use crate::{SESSION_NAME, explain, proxy};

/// The SDK's default provider chain with a stable session name, or `None` without a web identity.
///
/// The default chain takes the session name only from `AWS_ROLE_SESSION_NAME`, so this function
/// rebuilds the chain. The web identity is its last provider, because the SDK tries no other
/// provider after a web identity fails.
pub(crate) async fn chain(
    region: &Region,
    profile_files: EnvConfigFiles,
) -> Option<SharedCredentialsProvider> {
    let variable = |name| std::env::var(name).ok();
    let role_arn = variable("AWS_ROLE_ARN")?;
    let identity = StaticConfiguration {
        web_identity_token_file: variable("AWS_WEB_IDENTITY_TOKEN_FILE")?.into(),
        role_arn: role_arn.clone(),
        session_name: variable("AWS_ROLE_SESSION_NAME").unwrap_or_else(|| SESSION_NAME.into()),
    };
    let config = ProviderConfig::without_region()
        .with_region(Some(region.clone()))
        .with_http_client(proxy::http_client());
    let use_fips = use_fips_provider(&config).await;
    let use_dual_stack = use_dual_stack_provider(&config).await;
    let config = config.with_use_fips(use_fips).with_use_dual_stack(use_dual_stack);

    let environment = EnvironmentVariableCredentialsProvider::new();
    let profile =
        ProfileFileCredentialsProvider::builder().configure(&config).profile_files(profile_files);
    let provider = WebIdentityTokenCredentialsProvider::builder()
        .configure(&config)
        .static_configuration(identity)
        .build();
    let chain = CredentialsProviderChain::first_try("Environment", environment)
        .or_else("Profile", profile.build())
        .or_else("WebIdentityToken", WebIdentity { provider, role_arn });
    Some(SharedCredentialsProvider::new(chain))
}

/// Adds the role and the settings to check to the provider's errors.
#[derive(Debug)]
struct WebIdentity {
    provider: WebIdentityTokenCredentialsProvider,
    role_arn: String,
}

impl ProvideCredentials for WebIdentity {
    fn provide_credentials<'a>(&'a self) -> future::ProvideCredentials<'a>
    where
        Self: 'a,
    {
        future::ProvideCredentials::new(async {
            self.provider.provide_credentials().await.map_err(|error| {
                let cause = explain(error.source().unwrap_or(&error));
                let failed = format!(
                    "cannot assume the role {} (AWS_ROLE_ARN) with the token in \
                     AWS_WEB_IDENTITY_TOKEN_FILE: {cause}",
                    self.role_arn
                );
                match error {
                    // After this kind of error, the SDK keeps using its cached credentials.
                    CredentialsError::ProviderError(_) => CredentialsError::provider_error(failed),
                    _ => CredentialsError::non_recoverable(format!(
                        "{failed}. Check the role's trust policy"
                    )),
                }
            })
        })
    }
}
