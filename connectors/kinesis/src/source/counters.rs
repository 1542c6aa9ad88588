//! The metrics that are specific to the Kinesis source.

use metrics::{Counter, counter, describe_counter};

#[derive(Clone)]
pub(crate) struct Counters {
    pub out_of_range_records: Counter,
    pub throttled: Counter,
    pub stalls: Counter,
    pub losses: Counter,
}

impl Counters {
    pub(crate) fn new(pipeline: &str) -> Self {
        let register = |name: &str, description: &'static str| {
            let name = format!("shardgate_kinesis_{name}_total");
            describe_counter!(name.clone(), description);
            counter!(name, "pipeline" => pipeline.to_owned())
        };
        Self {
            out_of_range_records: register(
                "out_of_range_records",
                "Records in aggregates whose keys belong to another shard",
            ),
            throttled: register("throttled", "Calls that a rate limit of Kinesis or KMS refused"),
            stalls: register(
                "subscription_stalls",
                "Subscriptions that went silent and were replaced",
            ),
            losses: register(
                "data_loss",
                "Times that records may have been lost, and reading continued",
            ),
        }
    }
}
