//! The calls to Kinesis for one stream, each made once.

use std::sync::Arc;

use aws_sdk_kinesis::operation::get_records::GetRecordsOutput;
use aws_sdk_kinesis::operation::subscribe_to_shard::SubscribeToShardOutput;
use aws_sdk_kinesis::primitives::DateTime;
use aws_sdk_kinesis::types::{
    ConsumerDescription, Shard, ShardIteratorType, StartingPosition, StreamDescriptionSummary,
};

use crate::call_error::{CallError, Cause};
use crate::clients::Clients;
use crate::http::Meter;
use crate::position::Position;
use crate::target::ConsumerId;

/// A listing's token lasts five minutes, so it expires only if we were frozen.
const LISTING_ATTEMPTS: usize = 3;

/// The futures of the SDK's calls are large, so those that every shard makes are boxed.
pub(crate) struct Calls {
    pub clients: Arc<Clients>,
    /// Exactly one of these is set.
    name: Option<String>,
    arn: Option<String>,
    /// The stream and where it is looked for, for messages.
    pub target: String,
}

impl Calls {
    /// `stream` is a name or an ARN.
    pub(crate) fn new(clients: Arc<Clients>, stream: &str) -> Self {
        let is_arn = stream.starts_with("arn:");
        Self {
            name: (!is_arn).then(|| stream.to_owned()),
            arn: is_arn.then(|| stream.to_owned()),
            target: format!("the stream {stream} in {}", clients.place),
            clients,
        }
    }

    pub(crate) async fn describe(&self) -> Result<StreamDescriptionSummary, CallError> {
        const CALL: &str = "DescribeStreamSummary";
        self.clients.pace_describing().await;
        let call = self.clients.calls.describe_stream_summary();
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
                    .clients
                    .calls
                    .list_shards()
                    .set_stream_name(self.name.clone())
                    .set_stream_arn(self.arn.clone()),
                token => self.clients.calls.list_shards().set_next_token(token),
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
        let _turn = self.clients.turns.acquire().await;
        let send = async {
            let (kind, number, time) = starting_at(position);
            let call = self.clients.calls.get_shard_iterator().shard_id(shard);
            let call = call.set_stream_name(self.name.clone()).set_stream_arn(self.arn.clone());
            let call = call.shard_iterator_type(kind).set_starting_sequence_number(number);
            let output = call.set_timestamp(time).send().await;
            output.map_err(|error| CallError::new(CALL, &self.target, &error))
        };
        Box::pin(send).await?.shard_iterator.ok_or_else(|| self.incomplete(CALL))
    }

    /// Fetches a page of at most `limit` records. Run it under a [`Meter`].
    pub(crate) async fn records(
        &self,
        iterator: &str,
        limit: Option<i32>,
    ) -> Result<GetRecordsOutput, CallError> {
        let _turn = self.clients.turns.acquire().await;
        let send = async {
            let call = self.clients.calls.get_records().shard_iterator(iterator).set_limit(limit);
            let output = call.set_stream_arn(self.arn.clone()).send().await;
            output.map_err(|error| CallError::new("GetRecords", &self.target, &error))
        };
        Box::pin(send).await
    }

    pub(crate) async fn subscribe(
        &self,
        consumer_arn: &str,
        shard: &str,
        position: Option<&Position>,
        meter: &Arc<Meter>,
    ) -> Result<Box<SubscribeToShardOutput>, CallError> {
        let _turn = self.clients.turns.acquire().await;
        let send = async {
            let (kind, number, time) = starting_at(position);
            let start = StartingPosition::builder().r#type(kind).set_sequence_number(number);
            let start = start.set_timestamp(time).build().map_err(CallError::other)?;
            let call = self.clients.subscriptions.subscribe_to_shard().consumer_arn(consumer_arn);
            let output = meter.run(call.shard_id(shard).starting_position(start).send()).await;
            output.map(Box::new).map_err(|e| CallError::new("SubscribeToShard", &self.target, &e))
        };
        Box::pin(send).await
    }

    pub(crate) async fn describe_consumer(
        &self,
        stream_arn: &str,
        consumer: &ConsumerId,
    ) -> Result<ConsumerDescription, CallError> {
        const CALL: &str = "DescribeStreamConsumer";
        let call = self.clients.calls.describe_stream_consumer();
        let call = match consumer {
            ConsumerId::Name(name) => call.stream_arn(stream_arn).consumer_name(name),
            ConsumerId::Arn(arn) => call.consumer_arn(arn),
        };
        let output =
            call.send().await.map_err(|error| CallError::new(CALL, &self.target, &error))?;
        output.consumer_description.ok_or_else(|| self.incomplete(CALL))
    }

    pub(crate) async fn register(&self, stream_arn: &str, name: &str) -> Result<(), CallError> {
        let call = self.clients.calls.register_stream_consumer();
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
