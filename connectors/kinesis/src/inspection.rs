//! The permissions that a stream takes, and calls that try them without changing anything.

use aws_sdk_kinesis::primitives::Blob;
use aws_sdk_kinesis::types::PutRecordsRequestEntry;
use shardgate_api::{Checklist, Error, Need, Result};
use shardgate_aws::{Access, allow, partition};

use crate::call_error::{CallError, Cause};
use crate::calls::Calls;
use crate::target::{Arn, ConsumerId, Target};

/// A name tells no account, and perhaps no region.
fn arn(stream: &str, access: &Access) -> String {
    let region = access.region.as_deref().unwrap_or("*");
    match Arn::parse(stream) {
        Some(_) => stream.to_owned(),
        None => format!("arn:{}:kinesis:{region}:*:stream/{stream}", partition(region)),
    }
}

pub(crate) fn needs_of_reading(target: &Target) -> Vec<Need> {
    let stream = arn(&target.stream, &target.access);
    let mut actions = vec![
        "kinesis:DescribeStreamSummary",
        "kinesis:ListShards",
        "kinesis:GetShardIterator",
        "kinesis:GetRecords",
    ];
    let mut statements = Vec::new();
    let subscribing = vec!["kinesis:DescribeStreamConsumer", "kinesis:SubscribeToShard"];
    match &target.consumer {
        None => {}
        Some(ConsumerId::Arn(arn)) => statements.push((subscribing, arn.clone())),
        Some(ConsumerId::Name(name)) => {
            actions.extend(["kinesis:DescribeStreamConsumer", "kinesis:RegisterStreamConsumer"]);
            // A call that names the consumer is authorized on an ARN without the `:TIMESTAMP`.
            let by_name = format!("{stream}/consumer/{name}");
            statements.push((subscribing, format!("{by_name}:*")));
            statements.push((vec!["kinesis:DescribeStreamConsumer"], by_name));
        }
    }
    statements.push((actions, stream));
    allow(target.access.role(), statements)
}

pub(crate) fn needs_of_writing(stream: &str, access: &Access) -> Vec<Need> {
    allow(access.role(), [(vec!["kinesis:PutRecords"], arn(stream, access))])
}

/// Reads one record of `shard`, which also tries the stream's key.
pub(crate) async fn try_polling(calls: &Calls, shard: &str) -> Result<()> {
    let read = async { calls.records(&calls.iterator(shard, None).await?, 1, None).await };
    match read.await {
        Err(error) if !error.is_throttling() => Err(error.into()),
        _ => Ok(()),
    }
}

pub(crate) async fn try_fan_out(
    calls: &Calls,
    stream_arn: &str,
    consumer: &ConsumerId,
    list: &mut Checklist,
) {
    let found = match (calls.describe_consumer(stream_arn, consumer).await, consumer) {
        (Err(error), ConsumerId::Name(name)) if error.cause == Cause::NotFound => {
            let remark = "RegisterStreamConsumer and SubscribeToShard cannot be tried without registering it";
            return list.warn(
                format_args!("the consumer {name} of {} does not exist yet", calls.target),
                remark,
            );
        }
        (found, _) => found,
    };
    let subscribe = async {
        // A server that ignores `DryRun` must not take a shard from the worker that reads it.
        match calls.subscribe(&found?.consumer_arn, "shardId-999999999999", None, Some(true)).await
        {
            Err(error) if error.is_throttling() => Ok(()),
            Err(error) if !matches!(error.cause, Cause::DryRun | Cause::NotFound) => Err(error),
            _ => Ok(()),
        }
    };
    list.tried(format!("subscribe to {}", calls.target), subscribe.await.map_err(Error::from));
}

pub(crate) async fn try_putting(calls: &Calls, stream: &str) -> Result<()> {
    // No shard has this hash key, so a server that ignores `DryRun` stores nothing either.
    let entry =
        PutRecordsRequestEntry::builder().partition_key("check").explicit_hash_key("9".repeat(39));
    let call = calls
        .clients
        .calls
        .put_records()
        .records(entry.data(Blob::default()).build().map_err(Error::fail)?);
    let call = if Arn::parse(stream).is_some() {
        call.stream_arn(stream)
    } else {
        call.stream_name(stream)
    };
    match call
        .dry_run(true)
        .send()
        .await
        .map_err(|error| CallError::new("PutRecords", &calls.target, &error))
    {
        Err(error) if error.is_throttling() => Ok(()),
        Err(error) if !matches!(error.cause, Cause::DryRun | Cause::InvalidArgument) => {
            Err(error.into())
        }
        _ => Ok(()),
    }
}
