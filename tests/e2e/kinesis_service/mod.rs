//! The Kinesis connectors under the rules of the service and of the networks around it.

mod auto_streams;
mod permissions;
mod proxies;
pub(crate) mod proxy_server;
mod quiet_shards;
mod throttling;
mod trim_horizon;

use jiff::Timestamp;
use serde_json::json;
use shardgate_test_rig::Rig;

/// The shard's stored "read through" time.
fn read_through(rig: &Rig, shard: usize) -> Option<Timestamp> {
    rig.checkpoints(shard).pop()?.value["read_through"].as_str()?.parse().ok()
}

/// Makes the pipeline copy a file of one line into the stream that it was to read.
fn write_to_stream(rig: &mut Rig) {
    rig.pipeline["sink"] = rig.pipeline["source"].clone();
    rig.pipeline["checkpoints"] = json!({ "brokers": rig.kafka.brokers });
    rig.read_from_file("line\n");
}

fn records_in_stream(rig: &Rig) -> usize {
    rig.kinesis.stream(|stream| stream.contents().len())
}
