//! Gets credentials from the SDK's cache, for the requests that the SDK does not send.
//!
//! The SDK's client uses the same cache. So both sign with the same credentials, and the SDK's
//! rules for refreshing them apply to both.

use aws_runtime::auth::sigv4::{SCHEME_ID, SigV4AuthScheme};
use aws_sdk_kinesis::config::endpoint::{DefaultResolver, ResolveEndpoint};
use aws_sdk_kinesis::config::retry::RetryConfig;
use aws_sdk_kinesis::config::timeout::TimeoutConfig;
use aws_sdk_kinesis::config::{
    ConfigBag, Layer, ResolveCachedIdentity, RuntimeComponents, SharedIdentityCache,
};
use aws_sdk_kinesis::error::BoxError;
use aws_smithy_runtime_api::client::auth::static_resolver::StaticAuthSchemeOptionResolver;
use aws_smithy_runtime_api::client::identity::{Identity, SharedIdentityResolver};
use aws_smithy_runtime_api::client::interceptors::context::InterceptorContext;
use aws_smithy_runtime_api::client::retries::{RetryStrategy, ShouldAttempt};
use aws_types::SdkConfig;

pub(crate) struct CredentialCache {
    cache: SharedIdentityCache,
    provider: SharedIdentityResolver,
    components: RuntimeComponents,
    config: ConfigBag,
}

impl CredentialCache {
    pub(crate) fn new(aws: &SdkConfig) -> Result<Self, BoxError> {
        let cache = aws.identity_cache().ok_or("the AWS configuration has no credential cache")?;
        let provider =
            aws.credentials_provider().ok_or("the AWS configuration has no credential provider")?;
        let provider = SharedIdentityResolver::new(provider);

        // The cache uses only the time source and the sleep function. The builder requires the rest.
        let components = RuntimeComponents::builder("CredentialCache")
            .with_time_source(Some(aws.time_source().unwrap_or_default()))
            .with_sleep_impl(aws.sleep_impl())
            .with_identity_cache(Some(cache.clone()))
            .with_identity_resolver(SCHEME_ID, provider.clone())
            .with_auth_scheme(SigV4AuthScheme::new())
            .with_auth_scheme_option_resolver(Some(StaticAuthSchemeOptionResolver::new(vec![
                SCHEME_ID,
            ])))
            .with_endpoint_resolver(Some(DefaultResolver::new().into_shared_resolver()))
            .with_retry_strategy(Some(NoRetries))
            .build()?;

        // The cache derives its timeout for a refresh from these. They match the SDK client's.
        let mut layer = Layer::new("CredentialCache");
        layer.store_put(RetryConfig::disabled());
        layer.store_put(TimeoutConfig::disabled());
        let config = ConfigBag::of_layers(vec![layer]);

        cache.validate_final_config(&components, &config)?;
        Ok(Self { cache, provider, components, config })
    }

    /// Returns the current credentials, and refreshes them first if that is due.
    pub(crate) async fn get(&self) -> Result<Identity, BoxError> {
        self.cache
            .resolve_cached_identity(self.provider.clone(), &self.components, &self.config)
            .await
    }

    /// Reports that Kinesis rejected `identity` as expired, so that the cache refreshes it.
    /// Does nothing if the cache has already replaced those credentials.
    pub(crate) fn invalidate(&self, identity: &Identity) {
        self.cache.invalidate(identity, &self.components, &self.config);
    }
}

#[derive(Debug)]
struct NoRetries;

impl RetryStrategy for NoRetries {
    fn should_attempt_initial_request(
        &self,
        _: &RuntimeComponents,
        _: &ConfigBag,
    ) -> Result<ShouldAttempt, BoxError> {
        Ok(ShouldAttempt::Yes)
    }

    fn should_attempt_retry(
        &self,
        _: &InterceptorContext,
        _: &RuntimeComponents,
        _: &ConfigBag,
    ) -> Result<ShouldAttempt, BoxError> {
        Ok(ShouldAttempt::No)
    }
}
