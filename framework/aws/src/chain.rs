//! Loads the SDK's configuration and its chain of credential providers.

use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_credential_types::provider::SharedCredentialsProvider;
use shardgate_api::{Error, Result};

use crate::endpoint::is_aws;
use crate::login::WithLogin;
use crate::{AssumeRole, profile, proxy, web_identity};

/// Loads the AWS chain. The result has a region; credentials are fetched when first used.
///
/// `endpoint` is that of the service to be called. If it is an emulator's, the role is assumed there
/// too, unless `AWS_ENDPOINT_URL_STS` says otherwise.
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
        // The chain's last link is the instance's metadata service, which may answer next time.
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
