//! The keys of a `kafka` sink.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::{ByteSize, ConfigError};
use shardgate_api::{Context, SinkConfig, TransactionalSink};
use shardgate_kafka::{
    Brokers, CheckpointTopic, Connection, Properties, TopicSpec, check_topic_name,
};

use crate::sink::KafkaSink;

/// Kafka's default `max.message.bytes`.
const DEFAULT_MAX_MESSAGE_BYTES: usize = 1_048_588;

/// Writes to a Kafka topic, exactly once for consumers with `isolation.level=read_committed`.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KafkaSinkConfig {
    /// The brokers to connect to first.
    brokers: Brokers,
    /// The topic. It is created if it is missing.
    topic: String,
    /// Partitions of the topic, if it is created. Default: the brokers' `num.partitions`.
    partitions: Option<i32>,
    /// Replicas of the topic, if it is created. Default: 3, or the number of brokers if lower.
    replication_factor: Option<i16>,
    /// Settings of the topic, if it is created.
    #[serde(default)]
    topic_config: BTreeMap<String, String>,
    /// The topic's `max.message.bytes`, for clusters where we may not read it. Default: Kafka's.
    max_message_bytes: Option<ByteSize>,
    /// Passed to librdkafka. Those that would break a guarantee are refused.
    #[serde(default)]
    properties: Properties,
}

impl SinkConfig for KafkaSinkConfig {
    const TYPE: &'static str = "kafka";

    fn build(self, context: &Context) -> Result<impl TransactionalSink, ConfigError> {
        check_topic_name(&self.topic).map_err(|error| error.under("topic"))?;
        if self.topic.starts_with(&format!("{}.", context.cluster))
            && self.topic.ends_with(".checkpoints")
        {
            return Err(ConfigError::new("this is the name of a checkpoint topic; choose another")
                .under("topic"));
        }
        let replication_factor = self.replication_factor.map(i32::from);
        for (key, count) in
            [("partitions", self.partitions), ("replication_factor", replication_factor)]
        {
            if count.is_some_and(|count| !(1..=100_000).contains(&count)) {
                return Err(ConfigError::new("must be from 1 to 100000").under(key));
            }
        }
        let assumed_limit = self.max_message_bytes.map_or(DEFAULT_MAX_MESSAGE_BYTES, |size| size.0);
        if !(1024..=1_000_000_000).contains(&assumed_limit) {
            return Err(ConfigError::new("must be from 1KiB to 1GB").under("max_message_bytes"));
        }
        let connection = Connection::new(self.brokers, self.properties)?;
        let checkpoints = CheckpointTopic::new(connection.clone(), context)?;
        let topic = TopicSpec {
            name: self.topic,
            partitions: self.partitions,
            replication_factor,
            config: self.topic_config,
        };
        Ok(KafkaSink::new(connection, checkpoints, topic, assumed_limit))
    }
}
