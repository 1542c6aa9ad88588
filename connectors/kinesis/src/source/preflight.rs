//! The IAM permissions that the source needs, and calls that test them without changing anything.

use shardgate_api::{Checklist, Error, Need, Result};
use shardgate_aws::allow;

use crate::client::access::iam_resource;
use crate::client::arn::ConsumerId;
use crate::client::error::Cause;
use crate::client::stream::StreamClient;
use crate::source::target::Target;

pub(crate) fn needs(target: &Target) -> Vec<Need> {
    let stream = iam_resource(&target.stream, &target.access);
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
            // A call that gives the consumer's name is authorized against an ARN without
            // `:TIMESTAMP`.
            let by_name = format!("{stream}/consumer/{name}");
            statements.push((subscribing, format!("{by_name}:*")));
            statements.push((vec!["kinesis:DescribeStreamConsumer"], by_name));
        }
    }
    statements.push((actions, stream));
    allow(target.access.role(), statements)
}

/// Reads one record of `shard`. That also tests access to the stream's KMS key.
pub(crate) async fn try_polling(client: &StreamClient, shard: &str) -> Result<()> {
    let read = async { client.records(&client.iterator(shard, None).await?, 1, None).await };
    match read.await {
        Err(error) if !error.is_throttling() => Err(error.into()),
        _ => Ok(()),
    }
}

pub(crate) async fn try_fan_out(
    client: &StreamClient,
    stream_arn: &str,
    consumer: &ConsumerId,
    list: &mut Checklist,
) {
    let found = match (client.describe_consumer(stream_arn, consumer).await, consumer) {
        (Err(error), ConsumerId::Name(name)) if error.cause == Cause::NotFound => {
            let remark = "RegisterStreamConsumer and SubscribeToShard cannot be tested without registering the consumer";
            return list.warn(
                format_args!("the consumer {name} of {} does not exist yet", client.target),
                remark,
            );
        }
        (found, _) => found,
    };
    let subscribe = async {
        // Use a shard that does not exist. Otherwise a server that ignores `DryRun` would end the
        // subscription of the worker that reads the shard.
        match client.subscribe(&found?.consumer_arn, "shardId-999999999999", None, Some(true)).await
        {
            Err(error) if error.is_throttling() => Ok(()),
            Err(error) if !matches!(error.cause, Cause::DryRun | Cause::NotFound) => Err(error),
            _ => Ok(()),
        }
    };
    list.tried(format!("subscribe to {}", client.target), subscribe.await.map_err(Error::from));
}
