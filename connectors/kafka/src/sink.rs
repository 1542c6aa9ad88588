//! The `kafka` sink: its config keys, and a Kafka checkpoint store that also writes the records.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::{ByteSize, ConfigError, Template};
use shardgate_api::{
    Checklist, CheckpointStore, Claim, Context, Error, Holder, LetterPlace, LetterReader, Location,
    Need, Record, Result, TransactionalSink, TransactionalSinkConfig, async_trait,
};
use shardgate_kafka::{Auth, Brokers, Connection, KafkaStore, Properties, SinkTopics, Tls};

/// Writes to a Kafka topic, exactly once for consumers with `isolation.level=read_committed`.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KafkaSinkConfig {
    /// `HOST:PORT` addresses, as a list or separated by commas. They can also come from a
    /// `connection`, or from the worker file's `kafka`.
    #[schemars(extend("examples" = ["${KAFKA_BROKERS:-127.0.0.1:9092}"]))]
    brokers: Brokers,
    /// `true`, or the files for a private CA or mutual TLS. Default: off, except with `aws_msk_iam`.
    tls: Option<Tls>,
    /// How to log in with SASL.
    auth: Option<Auth>,
    /// The topic, or a template such as `kinesis.{stream}`. It is created if it is missing.
    #[schemars(extend("examples" = ["orders"]))]
    topic: Template,
    /// Partitions of the topic, if it is created. Default: the brokers' `num.partitions`.
    partitions: Option<i32>,
    /// Replicas of the topic, if it is created. Default: 3, or fewer if the cluster is smaller.
    replication_factor: Option<i16>,
    /// Settings of the topic, if it is created. Default: a `max.message.bytes` that fits the
    /// source's largest record.
    #[serde(default)]
    topic_config: BTreeMap<String, String>,
    /// The topic's `max.message.bytes`, for clusters where Shardgate may not read that setting.
    /// Default: 1048588.
    max_message_bytes: Option<ByteSize>,
    /// Properties for librdkafka. Properties that would break a guarantee are refused.
    #[serde(default)]
    properties: Properties,
}

impl TransactionalSinkConfig for KafkaSinkConfig {
    const TYPE: &'static str = "kafka";
    const LOCATION: Location = Location::Shared(&["topic"]);

    fn build(self, context: &Context) -> Result<impl TransactionalSink, ConfigError> {
        let replication_factor = self.replication_factor.map(i32::from);
        for (key, count) in
            [("partitions", self.partitions), ("replication_factor", replication_factor)]
        {
            if count.is_some_and(|count| !(1..=100_000).contains(&count)) {
                return Err(ConfigError::new("must be from 1 to 100000").under(key));
            }
        }
        let max_message_bytes = self.max_message_bytes.map(|size| size.0);
        if max_message_bytes.is_some_and(|bytes| !(1024..=1_000_000_000).contains(&bytes)) {
            return Err(ConfigError::new("must be from 1KiB to 1GB").under("max_message_bytes"));
        }
        let connection = Connection::new(self.brokers, self.tls, self.auth, self.properties)?;
        let wildcards: Vec<_> = context.label_names.iter().map(|name| (*name, "*")).collect();
        let mut prefix = self.topic.render(&wildcards).unwrap_or_default();
        prefix.truncate(prefix.find('*').unwrap_or(0));
        let output = SinkTopics {
            topic: self.topic.as_fixed().map(Arc::from),
            prefix,
            partitions: self.partitions,
            replication_factor,
            topic_config: self.topic_config,
            max_message_bytes,
        };
        let store = KafkaStore::new(connection, context, Some(output))?;
        let sink = KafkaSink { store, template: self.topic };
        // If the source's config is invalid, there are no label names to check the template
        // against.
        if sink.template.as_fixed().is_some() || !context.label_names.is_empty() {
            let labels: Vec<_> = context.label_names.iter().map(|name| (*name, "x")).collect();
            sink.render(&labels).map_err(|error| error.under("topic"))?;
        }
        Ok(sink)
    }
}

struct KafkaSink {
    template: Template,
    store: KafkaStore,
}

impl KafkaSink {
    /// Returns the topic for a split with these labels.
    fn render(&self, labels: &[(&str, impl AsRef<str>)]) -> Result<String, ConfigError> {
        let topic = self.template.render(labels)?;
        self.store.check_topic(&topic).map(|()| topic)
    }
}

#[async_trait]
impl TransactionalSink for KafkaSink {
    fn default_commit_interval(&self) -> Duration {
        Duration::from_millis(100)
    }

    async fn topic_for(&self, labels: &[(&str, String)]) -> Result<Option<Arc<str>>> {
        let unusable = |error| {
            Error::fail(format!("`sink.topic` does not yield a usable topic name: {error}"))
        };
        let topic = self.render(labels).map_err(unusable)?.into();
        self.store.prepare_topic(&topic).await.map(|()| Some(topic))
    }

    /// Each partition fails over independently, so records and checkpoints can go back separately.
    fn is_restored_as_a_whole(&self) -> bool {
        false
    }

    async fn replaced_keys(&self, records: &[Record]) -> Result<Vec<Option<Vec<u8>>>> {
        let mut keys = Vec::new();
        for record in records {
            keys.push(match (&record.topic, &record.key) {
                (Some(topic), Some(key)) if self.store.is_compacted(topic).await? => {
                    Some([topic.as_bytes(), b"/", key].concat())
                }
                _ => None,
            });
        }
        Ok(keys)
    }
}

#[async_trait]
impl CheckpointStore for KafkaSink {
    async fn set_up(&self) -> Result<()> {
        self.store.set_up().await
    }

    async fn claim(&self, holder: Holder) -> Result<Claim> {
        self.store.claim(holder).await
    }

    async fn fence(&self, holder: Holder) -> Result<()> {
        self.store.fence(holder).await
    }

    fn letter_place(&self) -> Option<LetterPlace> {
        self.store.letter_place()
    }

    fn fencing_scope(&self) -> String {
        self.store.fencing_scope()
    }

    fn location(&self) -> String {
        self.store.location()
    }

    async fn exists(&self) -> Result<bool> {
        self.store.exists().await
    }

    async fn letters(&self) -> Result<Box<dyn LetterReader>> {
        self.store.letters().await
    }

    async fn check(&self, list: &mut Checklist) {
        self.store.check(list).await;
    }

    fn needs(&self) -> Vec<Need> {
        self.store.needs()
    }
}
