//! Loads the SDK's configuration and its chain of credential providers.

use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_credential_types::provider::SharedCredentialsProvider;
use shardgate_api::{Error, Result};

use crate::endpoint::is_aws;
use crate::login::WithLogin;
use crate::{AssumeRole, profile, proxy, web_identity};

/// Loads the SDK's configuration from the environment and the profile. The result always has a
/// region. Credentials are fetched when they are first used.
///
/// `endpoint` is the endpoint of the service that the connector calls. It is not set in the result.
/// If it is not an AWS endpoint, it is taken to be an emulator, and `role` is assumed there too
/// unless `AWS_ENDPOINT_URL_STS` is set.
///
/// # Errors
///
/// Returns a retryable error if no region is found.
pub async fn load(
    region: Option<&str>,
    endpoint: Option<&str>,
    role: Option<&AssumeRole>,
) -> Result<SdkConfig> {
    let profiles = profile::read().await;
    let profile_files = profile::files_with_session_name(profiles.as_ref());
    let mut loader = aws_config::defaults(BehaviorVersion::latest())
        .http_client(proxy::http_client())
        .profile_files(profile_files.clone());
    if let Some(region) = region {
        loader = loader.region(Region::new(region.to_owned()));
    }
    let mut chain = Box::pin(loader.load()).await;
    let Some(region) = chain.region().cloned() else {
        // The last region provider is the instance metadata service, which may respond to a retry.
        return Err(Error::retry("no AWS region is known. Set `region` or AWS_REGION"));
    };
    if let Some(provider) = web_identity::chain(&region, profile_files).await {
        chain = chain.into_builder().credentials_provider(provider).build();
    }
    if let Some(provider) = chain.credentials_provider()
        && profiles.as_ref().is_some_and(profile::uses_login)
    {
        let provider = SharedCredentialsProvider::new(WithLogin(provider));
        chain = chain.into_builder().credentials_provider(provider).build();
    }
    let Some(role) = role else { return Ok(chain) };

    let mut sts = chain.to_builder();
    if let Some(endpoint) = endpoint
        && !is_aws(endpoint, region.as_ref()).await
    {
        let url = std::env::var("AWS_ENDPOINT_URL_STS").unwrap_or_else(|_| endpoint.to_owned());
        sts.set_endpoint_url(Some(url));
    }
    let provider = role.provider(&sts.build()).await;
    Ok(chain.into_builder().credentials_provider(provider).build())
}
