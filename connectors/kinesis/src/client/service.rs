//! The SDK client and its connections. Streams with the same region, endpoint and role share them.

use std::sync::Arc;
use std::time::Duration;

use aws_sdk_kinesis::Client;
use aws_sdk_kinesis::config::retry::RetryConfig;
use aws_sdk_kinesis::config::timeout::TimeoutConfig;
use aws_sdk_kinesis::config::{Builder, StalledStreamProtectionConfig};
use aws_sdk_kinesis::error::BoxError;
use aws_types::SdkConfig;
use shardgate_api::{Error, Result};
use shardgate_aws::Access;
use tokio::sync::{Mutex, Semaphore, SemaphorePermit};
use tokio::time::sleep;

use crate::client::credentials::CredentialCache;
use crate::client::endpoint::{EndpointResolver, configured_override};
use crate::client::http::{self, Http1Client, Http2Pool};
use crate::client::signer::Signer;

/// Limits the number of new connections, and the buffers of responses that wait for the memory
/// budget.
const MAX_CONCURRENT_CALLS: usize = 64;

/// An account may describe 20 streams and register 5 consumers per second, and may have 5 consumers
/// in the state CREATING. These limits leave room for the account's other users.
const DESCRIBE_INTERVAL: Duration = Duration::from_millis(100);
const REGISTER_INTERVAL: Duration = Duration::from_millis(250);
const MAX_CREATING_CONSUMERS: usize = 4;

pub(crate) struct ServiceClient {
    /// Makes every call except GetRecords, which uses the next three fields.
    pub sdk: Client,
    pub credentials: CredentialCache,
    pub endpoints: EndpointResolver,
    pub signer: Signer,
    /// The HTTP client for GetRecords. `sdk` uses it too.
    pub http1: Http1Client,
    pub subscriptions: Arc<Http2Pool>,
    /// The endpoint or the region, for messages.
    pub location: String,
    pub call_permits: Semaphore,
    describing: Mutex<()>,
    registering: Mutex<()>,
    creating: Semaphore,
}

impl ServiceClient {
    pub(crate) async fn connect(access: &Access) -> Result<Self> {
        Self::new(&access.load().await?, access.endpoint.as_deref()).map_err(Error::fail)
    }

    /// `endpoint` overrides any endpoint that the environment or the profile sets.
    pub(crate) fn new(aws: &SdkConfig, endpoint: Option<&str>) -> Result<Self, BoxError> {
        let location = endpoint.or(aws.region().map(AsRef::as_ref)).unwrap_or_default().to_owned();
        let endpoint = match endpoint {
            Some(endpoint) => Some(endpoint.to_owned()),
            None => configured_override(aws)?,
        };
        let (http1, subscriptions) = http::clients()?;
        let mut builder = Builder::from(aws);
        builder.set_endpoint_url(endpoint.clone());
        let builder = builder
            .http_client(http::sdk_http_client(http1.clone()))
            // Retries inside the SDK would use up a shard's five calls a second unnoticed.
            .retry_config(RetryConfig::disabled())
            // A call may wait a long time for the memory budget. The HTTP clients apply their own
            // timeouts to the network operations.
            .timeout_config(TimeoutConfig::disabled())
            .stalled_stream_protection(StalledStreamProtectionConfig::disabled());
        Ok(Self {
            sdk: Client::from_conf(builder.build()),
            credentials: CredentialCache::new(aws)?,
            endpoints: EndpointResolver::new(aws, endpoint),
            signer: Signer::new(aws)?,
            http1,
            subscriptions: Arc::new(subscriptions),
            location,
            call_permits: Semaphore::new(MAX_CONCURRENT_CALLS),
            describing: Mutex::new(()),
            registering: Mutex::new(()),
            creating: Semaphore::new(MAX_CREATING_CONSUMERS),
        })
    }

    /// Waits until DescribeStreamSummary may be called.
    pub(crate) async fn wait_to_describe(&self) {
        let _guard = self.describing.lock().await;
        sleep(DESCRIBE_INTERVAL).await;
    }

    /// Waits until a consumer may be registered. Hold the permit until the consumer is ACTIVE.
    pub(crate) async fn wait_to_register(&self) -> Option<SemaphorePermit<'_>> {
        let creating = self.creating.acquire().await.ok();
        let _guard = self.registering.lock().await;
        sleep(REGISTER_INTERVAL).await;
        creating
    }
}
