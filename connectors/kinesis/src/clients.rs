//! The SDK's client and its connections, shared by the streams that are reached in the same way.

use std::sync::Arc;
use std::time::Duration;

use aws_sdk_kinesis::Client;
use aws_sdk_kinesis::config::retry::RetryConfig;
use aws_sdk_kinesis::config::timeout::TimeoutConfig;
use aws_sdk_kinesis::config::{Builder, StalledStreamProtectionConfig};
use shardgate_api::Result;
use shardgate_aws::Access;
use tokio::sync::{Mutex, Semaphore, SemaphorePermit};
use tokio::time::sleep;

use crate::http::{self, Pages, Pool};

/// Bounds new connections, and the buffers of responses that wait for the budget.
const CALLS_AT_ONCE: usize = 64;

/// Each second, an account may describe 20 streams and register 5 consumers, and it may have 5
/// CREATING at once. We are not its only user.
const DESCRIBE_SPACING: Duration = Duration::from_millis(100);
const REGISTER_SPACING: Duration = Duration::from_millis(250);
const CREATING_AT_ONCE: usize = 4;

pub(crate) struct Clients {
    pub calls: Client,
    /// The HTTP client under `calls`.
    pub pages: Pages,
    pub subscriptions: Arc<Pool>,
    /// The endpoint or the region, for messages.
    pub place: String,
    pub turns: Semaphore,
    describing: Mutex<()>,
    registering: Mutex<()>,
    creating: Semaphore,
}

impl Clients {
    pub(crate) async fn connect(access: &Access) -> Result<Self> {
        let (aws, endpoint) = (access.load().await?, access.endpoint.as_deref());
        let mut builder = Builder::from(&aws);
        if let Some(endpoint) = endpoint {
            builder = builder.endpoint_url(endpoint);
        }
        Self::new(builder, endpoint.or(aws.region().map(AsRef::as_ref)).unwrap_or_default().into())
    }

    pub(crate) fn new(builder: Builder, place: String) -> Result<Self> {
        let (pages, subscriptions) = http::clients()?;
        let builder = builder
            .http_client(http::shared(pages.clone()))
            // Hidden retries would spend a shard's five calls a second.
            .retry_config(RetryConfig::disabled())
            // A call may wait long for the budget. The HTTP clients time what they should.
            .timeout_config(TimeoutConfig::disabled())
            .stalled_stream_protection(StalledStreamProtectionConfig::disabled());
        Ok(Self {
            calls: Client::from_conf(builder.build()),
            pages,
            subscriptions: Arc::new(subscriptions),
            place,
            turns: Semaphore::new(CALLS_AT_ONCE),
            describing: Mutex::new(()),
            registering: Mutex::new(()),
            creating: Semaphore::new(CREATING_AT_ONCE),
        })
    }

    /// Waits until DescribeStreamSummary may be called.
    pub(crate) async fn pace_describing(&self) {
        let _turn = self.describing.lock().await;
        sleep(DESCRIBE_SPACING).await;
    }

    /// Waits until a consumer may be registered. Keep the result until that one is ACTIVE.
    pub(crate) async fn pace_registering(&self) -> Option<SemaphorePermit<'_>> {
        let creating = self.creating.acquire().await.ok();
        let _turn = self.registering.lock().await;
        sleep(REGISTER_SPACING).await;
        creating
    }
}
