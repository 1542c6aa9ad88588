//! Creates topics and reads their settings, where the cluster allows it.

use std::collections::BTreeMap;
use std::time::Duration;

use rdkafka::admin::{
    AdminClient, AdminOptions, NewPartitions, NewTopic, ResourceSpecifier, TopicReplication,
};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};

use shardgate_api::{Error, Result};
use tracing::{info, warn};

use crate::Connection;
use crate::client::AnyClient;
use crate::context::Callbacks;
use crate::errors::{Acl, classify};
use crate::metadata::Presence;

const TIMEOUT: Duration = Duration::from_secs(5);

/// A topic, and how to create it if it is missing.
#[derive(Clone, Debug, Default)]
pub struct TopicSpec {
    /// Its name.
    pub name: String,
    /// Default: the brokers' `num.partitions`.
    pub partitions: Option<i32>,
    /// Default: 3, or the number of brokers if that is lower.
    pub replication_factor: Option<i32>,
    /// Its settings.
    pub config: BTreeMap<String, String>,
}

impl TopicSpec {
    /// One partition that keeps the newest value of each key for good.
    pub fn compacted(name: &str) -> Self {
        // Only closed segments are compacted, so small ones keep the load at a start short.
        let config = [
            ("cleanup.policy", "compact"),
            ("segment.bytes", "8388608"),
            ("segment.ms", "3600000"),
            ("min.compaction.lag.ms", "0"),
            ("max.message.bytes", "1048588"),
        ];
        Self {
            name: name.to_owned(),
            partitions: Some(1),
            replication_factor: None,
            config: config.map(|(name, value)| (name.to_owned(), value.to_owned())).into(),
        }
    }
}

/// The settings of an existing topic that matter to us.
#[derive(Clone, Debug)]
pub(crate) struct TopicSettings {
    /// Its `max.message.bytes`.
    pub max_message_bytes: usize,
    /// Its `cleanup.policy`.
    pub cleanup_policy: String,
    /// How many milliseconds a record's timestamp may lie in the future.
    pub max_millis_ahead: i64,
}

/// A short-lived admin client.
pub(crate) struct Admin {
    connection: Connection,
    may_create: bool,
    /// `None` only while being dropped.
    client: Option<AdminClient<Callbacks>>,
}

impl Admin {
    /// Makes a client, which connects on first use.
    pub(crate) async fn new(connection: &Connection, may_create: bool) -> Result<Self> {
        let client = connection.blueprint().await?.create(false)?;
        Ok(Self { connection: connection.clone(), may_create, client: Some(client) })
    }

    /// Creates the topic unless it exists. Returns its settings, unless we may not read them.
    pub(crate) async fn ensure(&self, topic: &TopicSpec) -> Result<Option<TopicSettings>> {
        let Presence { exists, mut brokers, replicas, .. } =
            self.connection.presence(&topic.name, "Write").await?;
        if !exists && !self.may_create {
            return Err(Error::retry(format!(
                "the topic {} does not exist, and `create_topics` is false. Create it{}",
                topic.name,
                (topic.config.get("cleanup.policy"))
                    .map(|policy| format!(" with cleanup.policy={policy}"))
                    .unwrap_or_default()
            )));
        }
        let is_few = |count: &usize| {
            topic.replication_factor.is_none() && *count < default_replicas(brokers.len())
        };
        if !exists {
            self.create(topic, brokers.len(), false).await?;
        } else if let Some(replicas) = replicas.filter(is_few) {
            warn!(
                topic = topic.name,
                replicas,
                "the topic has few replicas, so a lost disk can lose or repeat records; add some"
            );
        }
        // Any broker can describe a topic, or say at once that it will not. Left to itself, the
        // client waits for a controller, which not every cluster names.
        fastrand::shuffle(&mut brokers);
        // A broker that has yet to hear of the topic answers like one that denies us.
        let tries = if exists { brokers.len().clamp(1, 3) } else { 20 };
        for attempt in 0..tries {
            if attempt > 0 {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            let broker = brokers.iter().cycle().nth(attempt).copied();
            if let Some(settings) = self.describe(&topic.name, broker).await? {
                return Ok(Some(settings));
            }
        }
        Ok(None)
    }

    /// The same for a [compacted](TopicSpec::compacted) topic.
    pub(crate) async fn ensure_compacted(&self, name: &str) -> Result<()> {
        let spec = TopicSpec::compacted(name);
        match self.ensure(&spec).await? {
            Some(settings) if settings.cleanup_policy != "compact" => Err(Error::fail(format!(
                "the topic {name} has cleanup.policy={}, so what is stored in it would expire. \
                 Set cleanup.policy=compact",
                settings.cleanup_policy
            ))),
            Some(_) => Ok(()),
            None => {
                warn!(
                    topic = name,
                    "may not read the topic's settings without the ACL DescribeConfigs on it; it must have cleanup.policy=compact"
                );
                Ok(())
            }
        }
    }

    /// Makes sure that the topic exists, with at least `count` partitions.
    pub(crate) async fn ensure_partitions(&self, name: &str, count: usize) -> Result<()> {
        let presence = self.connection.presence(name, "Describe").await?;
        if presence.partitions >= count {
            return Ok(());
        }
        if !self.may_create {
            return Err(Error::retry(format!(
                "the topic {name} needs {count} or more partitions, one for each task, and \
                 `create_topics` is false. It has {}",
                presence.partitions
            )));
        }
        if presence.exists {
            let more = NewPartitions::new(name, count);
            let error = match self
                .client()
                .create_partitions([&more], &options())
                .await
                .map(|mut all| all.pop())
            {
                // Another worker was quicker.
                Ok(Some(Err((_, code)))) if code != Code::InvalidPartitions => {
                    Some(KafkaError::AdminOp(code))
                }
                other => other.err(),
            };
            if let Some(error) = error {
                return Err(classify(
                    format_args!("add partitions to {name}"),
                    &error,
                    &[Acl::Topic("Alter", name)],
                ));
            }
        } else {
            let (name, partitions) = (name.to_owned(), Some(count as i32));
            let spec =
                TopicSpec { name, partitions, replication_factor: None, config: BTreeMap::new() };
            self.create(&spec, presence.brokers.len(), false).await?;
        }
        for _ in 0..40 {
            if self.connection.presence(name, "Describe").await?.partitions >= count {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Err(Error::retry(format!("the topic {name} does not have its {count} partitions yet")))
    }

    fn client(&self) -> &AdminClient<Callbacks> {
        let client = self.client.as_ref().expect("the client is taken only on drop");
        client.renew_token();
        client
    }

    pub(crate) async fn create(
        &self,
        topic: &TopicSpec,
        brokers: usize,
        is_dry_run: bool,
    ) -> Result<()> {
        let replication = topic.replication_factor.unwrap_or(default_replicas(brokers) as i32);
        let new = NewTopic::new(
            &topic.name,
            topic.partitions.unwrap_or(-1),
            TopicReplication::Fixed(replication),
        );
        let new = topic.config.iter().fold(new, |new, (name, value)| new.set(name, value));
        let created =
            self.client().create_topics([&new], &options().validate_only(is_dry_run)).await;
        let error = match created.map(|mut results| results.pop()) {
            Ok(Some(Err((_, Code::TopicAlreadyExists)))) => return Ok(()),
            Ok(Some(Err((_, code)))) => KafkaError::AdminOp(code),
            Err(error) => error,
            Ok(_) if is_dry_run => return Ok(()),
            Ok(_) => {
                info!(topic = topic.name, replication, "created a topic");
                return Ok(());
            }
        };
        let action = format!("create the missing topic {}", topic.name);
        Err(classify(action, &error, &[Acl::Topic("Create", &topic.name)]))
    }

    pub(crate) async fn describe(
        &self,
        topic: &str,
        broker: Option<i32>,
    ) -> Result<Option<TopicSettings>> {
        let resource = ResourceSpecifier::Topic(topic);
        let described =
            match self.client().describe_configs([&resource], &options().broker_id(broker)).await {
                Ok(mut results) => results.pop().and_then(|result| result.ok()),
                Err(error) if is_not_allowed(&error) => None,
                Err(error) => {
                    return Err(classify(format_args!("describe the topic {topic}"), &error, &[]));
                }
            };
        // A denied topic comes back without entries.
        Ok(described.and_then(|described| {
            let value = |name| described.get(name)?.value.clone();
            let ahead = value("message.timestamp.after.max.ms")
                .filter(|_| value("message.timestamp.type").as_deref() != Some("LogAppendTime"));
            Some(TopicSettings {
                max_millis_ahead: ahead.and_then(|millis| millis.parse().ok()).unwrap_or(i64::MAX),
                max_message_bytes: value("max.message.bytes")?.parse().ok()?,
                cleanup_policy: value("cleanup.policy")?,
            })
        }))
    }
}

impl Drop for Admin {
    fn drop(&mut self) {
        let client = self.client.take();
        // If no thread can be had, the client is dropped here, which only blocks for a moment.
        let _ = std::thread::Builder::new().spawn(move || drop(client));
    }
}

fn default_replicas(brokers: usize) -> usize {
    brokers.clamp(1, 3)
}

fn options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(TIMEOUT)).operation_timeout(Some(TIMEOUT))
}

fn is_not_allowed(error: &KafkaError) -> bool {
    matches!(
        error,
        KafkaError::AdminOp(
            Code::TopicAuthorizationFailed
                | Code::ClusterAuthorizationFailed
                | Code::UnsupportedFeature
        )
    )
}
