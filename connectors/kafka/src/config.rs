//! The keys of a `kafka` sink.

use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::{ByteSize, ConfigError, Template};
use shardgate_api::{Context, SinkConfig, TransactionalSink};
use shardgate_kafka::{Auth, Brokers, CheckpointTopic, Connection, Properties, Tls, TopicSpec};

use crate::sink::KafkaSink;
use crate::topics::{DEFAULT_MAX_MESSAGE_BYTES, Topics, check_not_reserved};

/// Writes to a Kafka topic, exactly once for consumers with `isolation.level=read_committed`.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KafkaSinkConfig {
    /// The brokers to connect to first.
    brokers: Brokers,
    /// `true`, or the files for a private CA or mutual TLS. Default: off, except with `aws_msk_iam`.
    tls: Option<Tls>,
    /// How to log in with SASL.
    auth: Option<Auth>,
    /// The topic, or a template such as `kinesis.{stream}`. It is created if it is missing.
    topic: Template,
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
        let connection = Connection::new(self.brokers, self.tls, self.auth, self.properties)?;
        let spec = TopicSpec {
            name: String::new(),
            partitions: self.partitions,
            replication_factor,
            config: self.topic_config,
        };
        let sink = KafkaSink {
            checkpoints: Arc::new(CheckpointTopic::new(connection.clone(), context)?),
            topics: Arc::new(Topics::new(connection, context, spec, assumed_limit)),
            template: self.topic,
        };
        if let Some(topic) = &context.dead_letter_topic {
            check_not_reserved(topic, &sink.checkpoints)
                .map_err(|error| error.under(Context::DEAD_LETTER_TOPIC))?;
        }
        // A source that is wrong itself has no labels to check against.
        if sink.template.as_fixed().is_some() || !context.label_names.is_empty() {
            let labels: Vec<_> = context.label_names.iter().map(|name| (*name, "x")).collect();
            sink.render(&labels).map_err(|error| error.under("topic"))?;
        }
        Ok(sink)
    }
}
