//! The four Kinesis calls that polling needs, each made once, with their errors sorted.

use std::error::Error as _;
use std::fmt;

use aws_config::BehaviorVersion;
use aws_sdk_kinesis::Client;
use aws_sdk_kinesis::config::retry::RetryConfig;
use aws_sdk_kinesis::config::timeout::TimeoutConfig;
use aws_sdk_kinesis::config::{Region, StalledStreamProtectionConfig};
use aws_sdk_kinesis::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_kinesis::operation::get_records::GetRecordsOutput;
use aws_sdk_kinesis::primitives::DateTime;
use aws_sdk_kinesis::types::{Shard, ShardIteratorType, StreamDescriptionSummary};

use shardgate_api::{Budget, Error, Reservation, Result};
use tokio::sync::Semaphore;

use crate::config::KinesisSourceConfig;
use crate::http;
use crate::position::Position;

/// Bounds connections, and the buffers of responses that wait for the budget.
const CALLS_AT_ONCE: usize = 64;

/// A listing's token lasts five minutes, so it expires only if we were frozen.
const LISTING_ATTEMPTS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    Throttled,
    ExpiredIterator,
    ExpiredToken,
    NotFound,
    InvalidArgument,
    /// Transport, the service's own failures, credentials, permissions and KMS: all can pass.
    Other,
}

#[derive(Debug)]
pub(crate) struct CallError {
    pub cause: Cause,
    message: String,
}

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl From<CallError> for Error {
    fn from(error: CallError) -> Self {
        match error.cause {
            Cause::InvalidArgument => Self::fail(error),
            _ => Self::retry(error),
        }
    }
}

pub(crate) struct Calls {
    client: Client,
    /// Exactly one of these is set.
    name: Option<String>,
    arn: Option<String>,
    /// The stream and where it is looked for, for messages.
    target: String,
    turns: Semaphore,
}

impl Calls {
    pub(crate) async fn connect(config: &KinesisSourceConfig) -> Result<Self> {
        let mut loader = aws_config::defaults(BehaviorVersion::latest());
        if let Some(region) = &config.region {
            loader = loader.region(Region::new(region.clone()));
        }
        let shared = loader.load().await;
        // The chain's last link is the instance's metadata service, which may answer next time.
        let region = shared.region().ok_or_else(|| {
            Error::retry("no AWS region is known. Set `source.region` or AWS_REGION")
        })?;

        let mut builder = aws_sdk_kinesis::config::Builder::from(&shared)
            .http_client(http::client()?)
            // Hidden retries would spend a shard's five calls a second.
            .retry_config(RetryConfig::disabled())
            // A call may wait long for the budget. The HTTP client times what it should.
            .timeout_config(TimeoutConfig::disabled())
            .stalled_stream_protection(StalledStreamProtectionConfig::disabled());
        if let Some(endpoint) = &config.endpoint {
            builder = builder.endpoint_url(endpoint);
        }
        let is_arn = config.stream.starts_with("arn:");
        Ok(Self {
            client: Client::from_conf(builder.build()),
            name: (!is_arn).then(|| config.stream.clone()),
            arn: is_arn.then(|| config.stream.clone()),
            target: format!(
                "the stream {} in {}",
                config.stream,
                config.endpoint.as_deref().unwrap_or(region.as_ref())
            ),
            turns: Semaphore::new(CALLS_AT_ONCE),
        })
    }

    pub(crate) async fn describe(&self) -> Result<StreamDescriptionSummary, CallError> {
        let call = self.client.describe_stream_summary();
        let call = call.set_stream_name(self.name.clone()).set_stream_arn(self.arn.clone());
        let output =
            call.send().await.map_err(|error| self.sort("DescribeStreamSummary", &error))?;
        output.stream_description_summary.ok_or_else(|| self.incomplete("DescribeStreamSummary"))
    }

    pub(crate) async fn list_shards(&self) -> Result<Vec<Shard>, CallError> {
        let (mut shards, mut token, mut attempts) = (Vec::new(), None, 1);
        loop {
            // A later page must name no stream.
            let call = match token.take() {
                None => self
                    .client
                    .list_shards()
                    .set_stream_name(self.name.clone())
                    .set_stream_arn(self.arn.clone()),
                token => self.client.list_shards().set_next_token(token),
            };
            match call.send().await.map_err(|error| self.sort("ListShards", &error)) {
                Ok(page) => {
                    shards.extend(page.shards.unwrap_or_default());
                    token = page.next_token.filter(|token| !token.is_empty());
                    if token.is_none() {
                        return Ok(shards);
                    }
                }
                Err(error) if error.cause == Cause::ExpiredToken && attempts < LISTING_ATTEMPTS => {
                    shards.clear();
                    attempts += 1;
                }
                Err(error) => return Err(error),
            }
        }
    }

    pub(crate) async fn iterator(
        &self,
        shard: &str,
        position: Option<&Position>,
    ) -> Result<String, CallError> {
        let call = self.client.get_shard_iterator().shard_id(shard);
        let call = call.set_stream_name(self.name.clone()).set_stream_arn(self.arn.clone());
        let call = match position {
            None => call.shard_iterator_type(ShardIteratorType::TrimHorizon),
            Some(Position::At(time)) => call
                .shard_iterator_type(ShardIteratorType::AtTimestamp)
                .timestamp(DateTime::from_millis(time.as_millisecond())),
            Some(Position::After(number)) => call
                .shard_iterator_type(ShardIteratorType::AfterSequenceNumber)
                .starting_sequence_number(number),
            Some(Position::Within(number, _)) => call
                .shard_iterator_type(ShardIteratorType::AtSequenceNumber)
                .starting_sequence_number(number),
        };
        let _turn = self.turns.acquire().await;
        let output =
            Box::pin(call.send()).await.map_err(|error| self.sort("GetShardIterator", &error))?;
        output.shard_iterator.ok_or_else(|| self.incomplete("GetShardIterator"))
    }

    /// Fetches a page, and returns it with its share of `budget`.
    pub(crate) async fn records(
        &self,
        iterator: &str,
        budget: &Budget,
    ) -> Result<(GetRecordsOutput, Option<Reservation>), CallError> {
        let _turn = self.turns.acquire().await;
        let call =
            self.client.get_records().shard_iterator(iterator).set_stream_arn(self.arn.clone());
        // Boxed, because the call's future is large, and every idle shard would carry it.
        let (output, reservation) = http::metered(budget, Box::pin(call.send())).await;
        Ok((output.map_err(|error| self.sort("GetRecords", &error))?, reservation))
    }

    fn sort<E>(&self, call: &str, error: &SdkError<E>) -> CallError
    where
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        let cause = match error.code() {
            Some("ProvisionedThroughputExceededException") => Cause::Throttled,
            Some("ExpiredIteratorException") => Cause::ExpiredIterator,
            Some("ExpiredNextTokenException") => Cause::ExpiredToken,
            Some("ResourceNotFoundException") => Cause::NotFound,
            Some("InvalidArgumentException" | "ValidationException") => Cause::InvalidArgument,
            _ => Cause::Other,
        };
        let detail = match error.code() {
            // A signature error quotes the request after its first line, session token included.
            Some(code) => format!(
                "{code}: {}",
                error.message().and_then(|m| m.lines().next()).unwrap_or_default()
            ),
            None => {
                let causes = std::iter::successors(error.source(), |&cause| cause.source());
                causes.fold(error.to_string(), |text, cause| format!("{text}: {cause}"))
            }
        };
        CallError { cause, message: format!("{call} failed for {}: {detail}", self.target) }
    }

    fn incomplete(&self, call: &str) -> CallError {
        CallError {
            cause: Cause::Other,
            message: format!("{call} gave an empty answer for {}", self.target),
        }
    }
}
