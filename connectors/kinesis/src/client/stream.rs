//! The calls to Kinesis for one stream, each made once.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use aws_sdk_kinesis::config::{self, Config};
use aws_sdk_kinesis::operation::get_records::GetRecordsOutput;
use aws_sdk_kinesis::primitives::DateTime;
use aws_sdk_kinesis::types::{
    ConsumerDescription, Shard, ShardIteratorType, StartingPosition, StreamDescriptionSummary,
};
use bytes::Bytes;
use serde_json::json;
use shardgate_api::{Budget, Reservation};
use shardgate_aws::explain;

use crate::client::arn::ConsumerId;
use crate::client::error::{CallError, Cause};
use crate::client::http::{Events, Subscriber, answering, sdk_http_client};
use crate::client::pattern::{Pattern, Tracer};
use crate::client::response::RecordsResponse;
use crate::client::service::ServiceClient;
use crate::position::Position;

/// A listing's token lasts five minutes, so it expires only if we were frozen.
const LISTING_ATTEMPTS: usize = 3;

/// The futures of the SDK's calls are large, so those that every shard makes are boxed.
pub(crate) struct StreamClient {
    pub service: Arc<ServiceClient>,
    /// Exactly one of these is set.
    name: Option<String>,
    arn: Option<String>,
    /// The stream and where it is looked for, for messages.
    pub target: String,
    pattern: Mutex<Option<Arc<Pattern>>>,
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
            pattern: Mutex::default(),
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
            // A later page must name no stream.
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

    /// Fetches a page of at most `limit` records, once `budget` has room for it, and says how long it waited for that.
    pub(crate) async fn records(
        &self,
        iterator: &str,
        limit: usize,
        budget: Option<&Budget>,
    ) -> Result<(RecordsResponse, Option<Reservation>, Duration), CallError> {
        const CALL: &str = "GetRecords";
        let _permit = self.service.call_permits.acquire().await;
        let failed = |detail: &str| CallError::failed(CALL, &self.target, detail);
        let known = self.known_pattern().clone().filter(|pattern| pattern.is_fresh());
        let pattern = match known {
            Some(pattern) => pattern,
            None => Box::pin(self.new_pattern()).await?,
        };
        let request = pattern.request(self.records_body(iterator, limit));
        let request = request.map_err(|error| failed(&explain(&*error)))?;
        let fetched = self.service.http1.fetch(request, budget).await;
        let (response, reservation, waited) = fetched.map_err(|error| failed(&explain(&error)))?;
        if response.status().is_success() {
            let page =
                RecordsResponse::decode(response.body()).map_err(|detail| failed(&detail))?;
            return Ok((page, reservation, waited));
        }
        if self.known_pattern().as_ref().is_none_or(|known| !Arc::ptr_eq(known, &pattern))
            && String::from_utf8_lossy(response.body()).contains("ExpiredToken")
        {
            // The SDK would blame the credentials that it has by now.
            return Err(failed("ExpiredTokenException: the credentials are being renewed"));
        }
        let error = match Box::pin(self.read_by_sdk(response)).await {
            Err(error) => error,
            Ok(_) => self.incomplete(CALL),
        };
        if !error.is_throttling() {
            // The SDK has now learnt whatever the error says of the credentials or the clock.
            *self.known_pattern() = None;
        }
        Err(error)
    }

    fn records_body(&self, iterator: &str, limit: usize) -> Vec<u8> {
        let mut body = json!({ "ShardIterator": iterator, "Limit": limit });
        if let Some(arn) = &self.arn {
            body["StreamARN"] = json!(arn);
        }
        serde_json::to_vec(&body).expect("memory takes every write")
    }

    fn known_pattern(&self) -> MutexGuard<'_, Option<Arc<Pattern>>> {
        self.pattern.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn new_pattern(&self) -> Result<Arc<Pattern>, CallError> {
        let tracer = Tracer::default();
        let stopped = self.rehearse(Config::builder().push_auth_scheme(tracer.clone())).await;
        match tracer.pattern() {
            Some(pattern) => Ok(Arc::clone(self.known_pattern().insert(pattern))),
            None => Err(stopped.err().unwrap_or_else(|| self.incomplete("GetRecords"))),
        }
    }

    /// What the SDK makes of an answer to GetRecords.
    pub(crate) async fn read_by_sdk(
        &self,
        response: http::Response<Bytes>,
    ) -> Result<GetRecordsOutput, CallError> {
        self.rehearse(Config::builder().http_client(answering(response))).await
    }

    /// A GetRecords by the SDK, which `changes` keep from being sent.
    async fn rehearse(&self, changes: config::Builder) -> Result<GetRecordsOutput, CallError> {
        let call = self.service.sdk.get_records().shard_iterator("none").limit(1);
        let call = call.set_stream_arn(self.arn.clone()).customize().config_override(changes);
        call.send().await.map_err(|error| CallError::new("GetRecords", &self.target, &error))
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
        CallError::other(format!("{call} gave an empty answer for {}", self.target))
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
