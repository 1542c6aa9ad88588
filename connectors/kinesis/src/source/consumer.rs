//! Finds or registers a stream's enhanced fan-out consumer.
//!
//! The consumer is never deregistered. Another worker may be using it, and its slot in the stream's
//! consumer quota may be hard to get back.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use aws_sdk_kinesis::types::{ConsumerDescription, ConsumerStatus};
use shardgate_api::{Error, Result};
use tokio::time::{Instant, sleep, timeout};
use tracing::info;

use crate::client::arn::{ConsumerId, is_consumer_of};
use crate::client::error::Cause;
use crate::client::stream::StreamClient;
use crate::source::single_flight::SingleFlight;

const DESCRIBE_INTERVAL: Duration = Duration::from_millis(500);

/// Creating or deleting a consumer takes seconds. A longer wait is reported as an error.
const ACTIVATION_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Consumer {
    id: ConsumerId,
    active: Mutex<Option<Arc<str>>>,
    /// The consumer's ARN if it is ACTIVE, or else its status.
    lookups: SingleFlight<Result<Result<Arc<str>, ConsumerStatus>>>,
    /// The earliest time of the next SubscribeToShard call for each shard. It is kept here because
    /// a shard's reader is replaced after an error.
    next_calls: Mutex<HashMap<Arc<str>, Instant>>,
}

impl Consumer {
    pub(crate) fn new(id: ConsumerId) -> Self {
        Self {
            id,
            active: Mutex::new(None),
            lookups: SingleFlight::new(DESCRIBE_INTERVAL),
            next_calls: Mutex::default(),
        }
    }

    /// When SubscribeToShard may next be called for `shard`.
    pub(crate) fn next_call(&self, shard: &str) -> Instant {
        let next_calls = self.next_calls.lock().unwrap_or_else(PoisonError::into_inner);
        next_calls.get(shard).copied().unwrap_or_else(Instant::now)
    }

    /// Delays the next SubscribeToShard call for `shard` until at least `pause` from now.
    pub(crate) fn delay_next_call(&self, shard: &Arc<str>, pause: Duration) {
        let mut next_calls = self.next_calls.lock().unwrap_or_else(PoisonError::into_inner);
        let now = Instant::now();
        if next_calls.len() == next_calls.capacity() {
            next_calls.retain(|_, next| *next > now);
        }
        let next = next_calls.entry(Arc::clone(shard)).or_insert(now);
        *next = (*next).max(now + pause);
    }

    /// Waits until the consumer is ACTIVE, and returns its ARN.
    pub(crate) async fn arn(&self, client: &StreamClient, stream_arn: &str) -> Result<Arc<str>> {
        let began = Instant::now();
        loop {
            if let Some(arn) = self.active().clone() {
                return Ok(arn);
            }
            match self
                .lookups
                .since(Instant::now(), || self.find_or_register(client, stream_arn))
                .await?
            {
                Ok(arn) => return Ok(arn),
                Err(status) if began.elapsed() > ACTIVATION_TIMEOUT => {
                    let target = &client.target;
                    return Err(Error::retry(format!(
                        "the consumer of {target} is still {status}"
                    )));
                }
                Err(_) => {}
            }
        }
    }

    /// Forgets the cached ARN if it is `arn`, because that consumer may have been deleted. A
    /// consumer that is registered again gets a new ARN.
    pub(crate) fn invalidate(&self, arn: &str) {
        self.active().take_if(|active| **active == *arn);
    }

    async fn find_or_register(
        &self,
        client: &StreamClient,
        stream_arn: &str,
    ) -> Result<Result<Arc<str>, ConsumerStatus>> {
        if let ConsumerId::Arn(arn) = &self.id
            && !is_consumer_of(arn, stream_arn)
        {
            return Err(Error::fail(format!(
                "`consumer_arn` is not a consumer of {stream_arn}. Name the stream by its ARN"
            )));
        }
        match (client.describe_consumer(stream_arn, &self.id).await, &self.id) {
            (Ok(found), _) if found.consumer_status == ConsumerStatus::Active => {
                let arn: Arc<str> = found.consumer_arn.into();
                *self.active() = Some(Arc::clone(&arn));
                Ok(Ok(arn))
            }
            (Ok(found), _) => Ok(Err(found.consumer_status)),
            (Err(error), ConsumerId::Name(name)) if error.cause == Cause::NotFound => {
                let _creating = client.service.wait_to_register().await;
                register(client, stream_arn, name).await?;
                let _ =
                    timeout(ACTIVATION_TIMEOUT, self.wait_while_creating(client, stream_arn)).await;
                Ok(Err(ConsumerStatus::Creating))
            }
            (Err(error), ConsumerId::Arn(_)) if error.cause == Cause::NotFound => Err(error
                .advise("Set `consumer_arn` to a consumer that exists, or use `consumer_name`")
                .into()),
            (Err(error), _) => Err(error.into()),
        }
    }

    async fn wait_while_creating(&self, client: &StreamClient, stream_arn: &str) {
        let is_creating =
            |found: ConsumerDescription| found.consumer_status == ConsumerStatus::Creating;
        while client.describe_consumer(stream_arn, &self.id).await.is_ok_and(is_creating) {
            sleep(DESCRIBE_INTERVAL).await;
        }
    }

    fn active(&self) -> MutexGuard<'_, Option<Arc<str>>> {
        self.active.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn register(client: &StreamClient, stream_arn: &str, name: &str) -> Result<()> {
    match client.register(stream_arn, name).await {
        Ok(()) => {
            info!(consumer = name, stream = stream_arn, "registered a fan-out consumer");
            Ok(())
        }
        // Another worker registered the consumer first, or the stream is being updated.
        Err(error) if error.cause == Cause::InUse => Ok(()),
        Err(error) if error.cause == Cause::LimitExceeded => Err(error
            .advise(
                "If this persists, the stream's quota of consumers is used up: deregister a consumer, \
                 name an unused consumer in `consumer_name`, or use `mode: polling`",
            )
            .into()),
        Err(error) => Err(error.into()),
    }
}
