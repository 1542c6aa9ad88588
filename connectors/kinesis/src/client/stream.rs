//! The Kinesis API calls for one stream. Callers decide whether to retry a failed call.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use aws_sdk_kinesis::config::{Config, Credentials};
use aws_sdk_kinesis::error::BoxError;
use aws_sdk_kinesis::primitives::DateTime;
use aws_sdk_kinesis::types::{
    ConsumerDescription, RecordDistributionStrategy, Shard, ShardIteratorType, StartingPosition,
    StreamDescriptionSummary,
};
use aws_smithy_runtime_api::client::identity::Identity;
use shardgate_api::{Budget, Reservation};
use shardgate_aws::explain;

use crate::client::arn::ConsumerId;
use crate::client::error::{CallError, Cause, ErrorResponse};
use crate::client::http::{Events, Subscriber, sdk_http_client};
use crate::client::response::RecordsResponse;
use crate::client::service::ServiceClient;
use crate::client::signer::{Endpoint, GetRecords};
use crate::position::Position;

/// A ListShards pagination token lasts five minutes, so it expires only if the process was frozen.
const LISTING_ATTEMPTS: usize = 3;

/// Whether the stream picks a record's shard without regard to its key. An unknown strategy may.
pub(crate) fn ignores_keys(summary: &StreamDescriptionSummary) -> bool {
    let strategy = summary.record_distribution_strategy.as_ref();
    strategy.is_some_and(|known| *known != RecordDistributionStrategy::UserPartitionKey)
}

/// The SDK's futures are large, so the calls that every shard makes box them.
pub(crate) struct StreamClient {
    pub service: Arc<ServiceClient>,
    /// Exactly one of `name` and `arn` is set.
    name: Option<String>,
    arn: Option<String>,
    /// The stream and its region or endpoint, for messages.
    pub target: String,
    endpoint: Mutex<Option<CachedEndpoint>>,
}

struct CachedEndpoint {
    account_id: Option<String>,
    endpoint: Arc<Endpoint>,
}

impl StreamClient {
    /// `stream` is a name or an ARN.
    pub(crate) fn new(service: Arc<ServiceClient>, stream: &str) -> Self {
        let is_arn = stream.starts_with("arn:");
        Self {
            name: (!is_arn).then(|| stream.to_owned()),
            arn: is_arn.then(|| stream.to_owned()),
            target: format!("the stream {stream} in {}", service.location),
            service,
            endpoint: Mutex::default(),
        }
    }

    pub(crate) async fn describe(&self) -> Result<StreamDescriptionSummary, CallError> {
        const CALL: &str = "DescribeStreamSummary";
        self.service.wait_to_describe().await;
        let call = self.service.sdk.describe_stream_summary();
        let call = call.set_stream_name(self.name.clone()).set_stream_arn(self.arn.clone());
        let output =
            call.send().await.map_err(|error| CallError::new(CALL, &self.target, &error))?;
        output.stream_description_summary.ok_or_else(|| self.incomplete(CALL))
    }

    pub(crate) async fn list_shards(&self) -> Result<Vec<Shard>, CallError> {
        let (mut shards, mut token, mut attempts) = (Vec::new(), None, 1);
        loop {
            // A request with a pagination token must not name the stream.
            let call = match token.take() {
                None => self
                    .service
                    .sdk
                    .list_shards()
                    .set_stream_name(self.name.clone())
                    .set_stream_arn(self.arn.clone()),
                token => self.service.sdk.list_shards().set_next_token(token),
            };
            match call
                .send()
                .await
                .map_err(|error| CallError::new("ListShards", &self.target, &error))
            {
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
        const CALL: &str = "GetShardIterator";
        let _permit = self.service.call_permits.acquire().await;
        let send = async {
            let (kind, number, time) = starting_at(position);
            let call = self.service.sdk.get_shard_iterator().shard_id(shard);
            let call = call.set_stream_name(self.name.clone()).set_stream_arn(self.arn.clone());
            let call = call.shard_iterator_type(kind).set_starting_sequence_number(number);
            let output = call.set_timestamp(time).send().await;
            output.map_err(|error| CallError::new(CALL, &self.target, &error))
        };
        Box::pin(send).await?.shard_iterator.ok_or_else(|| self.incomplete(CALL))
    }

    /// Calls GetRecords for at most `limit` records. Reads the response only once `budget` has room
    /// for it. Also returns the time spent waiting for the budget.
    pub(crate) async fn records(
        &self,
        iterator: &str,
        limit: usize,
        budget: Option<&Budget>,
    ) -> Result<(RecordsResponse, Option<Reservation>, Duration), CallError> {
        const CALL: &str = "GetRecords";
        let _permit = self.service.call_permits.acquire().await;
        let failed = |detail: &str| CallError::failed(CALL, &self.target, detail);
        let identity = self.service.credentials.get().await;
        let identity = identity.map_err(|error| failed(&explain(&*error)))?;
        let endpoint = self.endpoint(&identity).await.map_err(|error| failed(&explain(&*error)))?;
        let call = GetRecords { shard_iterator: iterator, limit, stream_arn: self.arn.as_deref() };
        let time = self.service.signer.signing_time(self.service.http1.clock.skew());
        let request = self.service.signer.sign(&call, &endpoint, &identity, time);
        let request = request.map_err(|error| failed(&explain(&*error)))?;

        let fetched = self.service.http1.fetch(request, budget).await;
        let (response, reservation, waited) = fetched.map_err(|error| failed(&explain(&error)))?;
        if response.status().is_success() {
            let page =
                RecordsResponse::decode(response.body()).map_err(|detail| failed(&detail))?;
            return Ok((page, reservation, waited));
        }
        let Some(error) = ErrorResponse::parse(&response) else {
            return Err(failed(&format!("HTTP status {}", response.status())));
        };
        if error.has_expired_credentials() {
            self.service.credentials.invalidate(&identity);
        }
        Err(CallError::refused(CALL, &self.target, &error.code, &error.message))
    }

    /// The endpoint for GetRecords. It is resolved again only when the credentials' account changes.
    async fn endpoint(&self, identity: &Identity) -> Result<Arc<Endpoint>, BoxError> {
        let account_id =
            identity.data::<Credentials>().and_then(Credentials::account_id).map(|id| id.as_str());
        if let Some(cached) = &*self.cached_endpoint()
            && cached.account_id.as_deref() == account_id
        {
            return Ok(Arc::clone(&cached.endpoint));
        }
        let uri = Box::pin(self.service.endpoints.resolve(self.arn.as_deref(), account_id)).await?;
        let endpoint = Arc::new(Endpoint::from(uri));
        *self.cached_endpoint() = Some(CachedEndpoint {
            account_id: account_id.map(str::to_owned),
            endpoint: Arc::clone(&endpoint),
        });
        Ok(endpoint)
    }

    fn cached_endpoint(&self) -> MutexGuard<'_, Option<CachedEndpoint>> {
        self.endpoint.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) async fn subscribe(
        &self,
        consumer_arn: &str,
        shard: &str,
        position: Option<&Position>,
        dry_run: Option<bool>,
    ) -> Result<Events, CallError> {
        const CALL: &str = "SubscribeToShard";
        let _permit = self.service.call_permits.acquire().await;
        let send = async {
            let (kind, number, time) = starting_at(position);
            let start = StartingPosition::builder().r#type(kind).set_sequence_number(number);
            let start = start.set_timestamp(time).build().map_err(CallError::other)?;
            let subscriber = Subscriber::new(Arc::clone(&self.service.subscriptions));
            let changes = Config::builder().http_client(sdk_http_client(subscriber.clone()));
            let call = self.service.sdk.subscribe_to_shard().consumer_arn(consumer_arn);
            let call =
                call.shard_id(shard).starting_position(start).set_dry_run(dry_run).customize();
            let sent = call.config_override(changes).send().await;
            sent.map_err(|error| CallError::new(CALL, &self.target, &error))?;
            subscriber.events().ok_or_else(|| self.incomplete(CALL))
        };
        Box::pin(send).await
    }

    pub(crate) async fn describe_consumer(
        &self,
        stream_arn: &str,
        consumer: &ConsumerId,
    ) -> Result<ConsumerDescription, CallError> {
        const CALL: &str = "DescribeStreamConsumer";
        let call = self.service.sdk.describe_stream_consumer();
        let call = match consumer {
            ConsumerId::Name(name) => call.stream_arn(stream_arn).consumer_name(name),
            ConsumerId::Arn(arn) => call.consumer_arn(arn),
        };
        let output =
            call.send().await.map_err(|error| CallError::new(CALL, &self.target, &error))?;
        output.consumer_description.ok_or_else(|| self.incomplete(CALL))
    }

    pub(crate) async fn register(&self, stream_arn: &str, name: &str) -> Result<(), CallError> {
        let call = self.service.sdk.register_stream_consumer();
        let output = call.stream_arn(stream_arn).consumer_name(name).send().await;
        output
            .map(drop)
            .map_err(|error| CallError::new("RegisterStreamConsumer", &self.target, &error))
    }

    fn incomplete(&self, call: &str) -> CallError {
        CallError::other(format!("{call} returned an empty response for {}", self.target))
    }
}

fn starting_at(
    position: Option<&Position>,
) -> (ShardIteratorType, Option<String>, Option<DateTime>) {
    match position {
        None => (ShardIteratorType::TrimHorizon, None, None),
        Some(Position::At(time)) => (
            ShardIteratorType::AtTimestamp,
            None,
            Some(DateTime::from_millis(time.as_millisecond())),
        ),
        Some(Position::After(number)) => {
            (ShardIteratorType::AfterSequenceNumber, Some(number.clone()), None)
        }
        Some(Position::Within(number, _)) => {
            (ShardIteratorType::AtSequenceNumber, Some(number.clone()), None)
        }
    }
}

#[cfg(test)]
pub(crate) mod tests;
