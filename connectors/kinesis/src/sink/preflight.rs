//! The IAM permissions that the sink needs, and a call that tests them without writing a record.

use aws_sdk_kinesis::primitives::Blob;
use aws_sdk_kinesis::types::PutRecordsRequestEntry;
use shardgate_api::{Error, Need, Result};
use shardgate_aws::{Access, allow};

use crate::client::access::iam_resource;
use crate::client::arn::Arn;
use crate::client::error::{CallError, Cause};
use crate::client::stream::StreamClient;

pub(crate) fn needs(stream: &str, access: &Access, aggregates: bool) -> Vec<Need> {
    let mut actions = vec!["kinesis:PutRecords"];
    actions.extend(aggregates.then_some("kinesis:DescribeStreamSummary"));
    allow(access.role(), [(actions, iam_resource(stream, access))])
}

pub(crate) async fn try_putting(client: &StreamClient, stream: &str) -> Result<()> {
    // No shard has this hash key, so nothing is stored even if the server ignores `DryRun`.
    let entry =
        PutRecordsRequestEntry::builder().partition_key("check").explicit_hash_key("9".repeat(39));
    let call = client
        .service
        .sdk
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
        .map_err(|error| CallError::new("PutRecords", &client.target, &error))
    {
        Err(error) if error.is_throttling() => Ok(()),
        Err(error) if !matches!(error.cause, Cause::DryRun | Cause::InvalidArgument) => {
            Err(error.into())
        }
        _ => Ok(()),
    }
}
