//! Transforms that unpack what producers and AWS services put into a stream.

mod cloudwatch_logs;
mod decompress;
mod dynamodb;
mod split;

use shardgate_api::Registry;

pub(crate) fn register(registry: Registry) -> Registry {
    registry
        .transform::<decompress::Decompress>()
        .transform::<split::Split>()
        .transform::<cloudwatch_logs::CloudWatchLogs>()
        .transform::<dynamodb::DynamoDb>()
}
