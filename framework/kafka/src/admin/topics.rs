//! Describes topics, and creates those that are missing.

use std::time::Duration;

use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::producer::Producer;
use shardgate_api::{Error, Result};
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::creation::DEFAULT_REPLICAS;
use super::{AdminClient, TIMEOUT, TopicSpec};
use crate::Connection;
use crate::client::errors::{Acl, classify};
use crate::client::ffi::topics::{Settings, TopicDescription};
use crate::client::ffi::{self, AdminError};
use crate::producer::record_size::{DEFAULT_MAX_MESSAGE_BYTES, MAX_MESSAGE_BYTES, RECORD_OVERHEAD};

/// How often to check whether a topic change has reached the broker that serves the admin requests.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The result of looking up a topic, which may not exist.
#[derive(Default)]
pub(crate) struct TopicInfo {
    pub exists: bool,
    pub partitions: usize,
    /// The topic id, if the brokers support topic ids.
    pub id: Option<String>,
    /// Whether the topic has fewer replicas than Shardgate would give it by default.
    pub has_few_replicas: bool,
    /// The operations that the client may perform on the topic, if the broker reports them.
    pub permissions: Option<Vec<String>>,
}

/// The settings of an existing topic that Shardgate depends on.
#[derive(Clone, Debug)]
pub(crate) struct TopicSettings {
    /// The topic's `max.message.bytes`.
    pub max_message_bytes: usize,
    /// The `max.message.bytes` that the brokers apply to a topic that does not set it.
    pub default_max_message_bytes: Option<usize>,
    /// The topic's `cleanup.policy`.
    pub cleanup_policy: String,
    /// How far a record's timestamp may be in the future, in milliseconds.
    pub max_millis_ahead: i64,
    /// How far a record's timestamp may be in the past, in milliseconds.
    pub max_millis_behind: i64,
    /// `retention.ms`, if the topic deletes records by the timestamps that the producer gave them.
    pub retention_millis: Option<i64>,
    /// The topic's `delete.retention.ms`.
    pub tombstone_retention: Option<Duration>,
}

impl TopicSettings {
    fn read(settings: &Settings) -> Option<Self> {
        let value = |name: &str| settings.get(name).map(|setting| setting.value.as_str());
        let size = settings.get(MAX_MESSAGE_BYTES)?;
        let policy = value("cleanup.policy")?;
        let uses_create_time = value("message.timestamp.type") != Some("LogAppendTime");
        let millis = |name| value(name).filter(|_| uses_create_time)?.parse::<i64>().ok();
        // Brokers before 3.6 have only one limit for both directions.
        let limit = |name| {
            let limits = [name, "message.timestamp.difference.max.ms"].map(millis);
            limits.into_iter().flatten().min().unwrap_or(i64::MAX)
        };
        Some(Self {
            max_message_bytes: size.value.parse().ok()?,
            default_max_message_bytes: size.default.as_ref().and_then(|size| size.parse().ok()),
            cleanup_policy: policy.to_owned(),
            max_millis_ahead: limit("message.timestamp.after.max.ms"),
            max_millis_behind: limit("message.timestamp.before.max.ms"),
            retention_millis: millis("retention.ms")
                .filter(|millis| *millis >= 0 && policy.contains("delete")),
            tombstone_retention: value("delete.retention.ms")
                .and_then(|millis| millis.parse().ok())
                .map(Duration::from_millis),
        })
    }
}

impl Connection {
    /// Whether the topic exists.
    pub async fn has_topic(&self, topic: &str) -> Result<bool> {
        Ok(self.topic_info(topic, "Read").await?.exists)
    }

    /// Whether an existing topic is compacted. `None` if the client may not read its settings.
    pub async fn is_compacted(&self, topic: &str) -> Result<Option<bool>> {
        let settings = self.topic_settings(topic).await?;
        Ok(settings.map(|settings| settings.cleanup_policy.contains("compact")))
    }

    /// Returns the names of all topics that the client may describe.
    pub async fn topic_names(&self) -> Result<Vec<String>> {
        let list = |admin: &AdminClient, _: &[i32]| {
            let metadata = admin.client().fetch_metadata(None, TIMEOUT);
            let metadata =
                metadata.map_err(|error| error.rdkafka_error_code().unwrap_or(Code::Unknown))?;
            Ok(metadata.topics().iter().map(|topic| topic.name().to_owned()).collect())
        };
        self.call_admin(list).await?.map_err(|error| self.failed("list the topics", error))
    }

    /// Describes `topics`. Topics that are missing, or that the client may not describe, are left
    /// out.
    pub async fn describe_topics(
        &self,
        topics: Vec<String>,
    ) -> Result<Vec<(String, TopicDescription)>> {
        if topics.is_empty() {
            return Ok(Vec::new());
        }
        let describe = move |admin: &AdminClient, brokers: &[i32]| {
            let responses = ffi::topics::describe(admin, &topics, false, brokers[0], TIMEOUT)?;
            let mut found = Vec::new();
            for (name, response) in topics.into_iter().zip(responses) {
                match response {
                    Ok(description) if description.partitions == 0 => {}
                    Ok(description) => found.push((name, description)),
                    Err(error) if is_missing(&error) || is_not_allowed(&error) => {}
                    Err(error) => return Err(error),
                }
            }
            Ok(found)
        };
        self.call_admin(describe).await?.map_err(|error| self.failed("describe the topics", error))
    }

    /// Returns the size of the largest key and value that a record in any of `topics` can have.
    /// Returns `None` if `topics` is empty.
    pub async fn max_record_bytes(&self, topics: Vec<String>) -> Result<Option<usize>> {
        let limit = self.highest_size_limit(topics).await?;
        Ok(limit.map(|limit| limit.saturating_sub(RECORD_OVERHEAD)))
    }

    /// Returns the highest `max.message.bytes` among `topics`. Kafka's default is assumed for a
    /// topic whose settings the client may not read.
    async fn highest_size_limit(&self, topics: Vec<String>) -> Result<Option<usize>> {
        if topics.is_empty() {
            return Ok(None);
        }
        let call = move |admin: &AdminClient, brokers: &[i32]| {
            ffi::topics::topic_settings(admin, &topics, brokers[0], TIMEOUT)
        };
        let limit = |response: ffi::AdminResult<Settings>| {
            let settings = response.ok().as_ref().and_then(TopicSettings::read);
            settings.map_or(DEFAULT_MAX_MESSAGE_BYTES, |settings| settings.max_message_bytes)
        };
        match self.call_admin(call).await? {
            Ok(responses) => Ok(responses.into_iter().map(limit).max()),
            Err(error) if is_not_allowed(&error) => Ok(Some(DEFAULT_MAX_MESSAGE_BYTES)),
            Err(error) => Err(self.failed("read the topics' settings", error)),
        }
    }

    /// Looks up a topic. If access is denied, the error asks for the ACL operation `needs`, because
    /// any operation implies Describe.
    pub(crate) async fn topic_info(&self, topic: &str, needs: &'static str) -> Result<TopicInfo> {
        let topics = [topic.to_owned()];
        let look = move |admin: &AdminClient, brokers: &[i32]| {
            let mut responses = ffi::topics::describe(admin, &topics, true, brokers[0], TIMEOUT)?;
            let found = responses.pop().ok_or(Code::UnknownTopicOrPartition)??;
            let usual = brokers.len().min(DEFAULT_REPLICAS as usize);
            Ok(TopicInfo {
                exists: true,
                partitions: found.partitions,
                id: found.id,
                has_few_replicas: found.replicas.is_some_and(|replicas| replicas < usual),
                permissions: found.permissions,
            })
        };
        match self.call_admin(look).await? {
            Err(error) if is_missing(&error) => Ok(TopicInfo::default()),
            response => response.map_err(|error| {
                let needs = [Acl::Topic(needs, topic)];
                classify(format_args!("look up the topic {topic}"), &error.into(), &needs)
            }),
        }
    }

    /// Returns the settings of an existing topic, or `None` if the client may not read them.
    pub(crate) async fn topic_settings(&self, topic: &str) -> Result<Option<TopicSettings>> {
        let deadline = Instant::now() + TIMEOUT;
        loop {
            let topics = [topic.to_owned()];
            let call = move |admin: &AdminClient, brokers: &[i32]| {
                let mut all = ffi::topics::topic_settings(admin, &topics, brokers[0], TIMEOUT)?;
                all.pop().ok_or(Code::UnknownTopicOrPartition)?
            };
            match self.call_admin(call).await? {
                Ok(settings) => return Ok(TopicSettings::read(&settings)),
                Err(error) if is_not_allowed(&error) => return Ok(None),
                // This broker does not know about the new topic yet.
                Err(error) if is_missing(&error) && Instant::now() < deadline => {
                    sleep(POLL_INTERVAL).await;
                }
                Err(error) => {
                    return Err(self.failed(&format!("describe the topic {topic}"), error));
                }
            }
        }
    }

    /// Creates the topic if it is missing. Returns its settings, or `None` if the client may not
    /// read them.
    pub(crate) async fn ensure_topic(
        &self,
        spec: &TopicSpec,
        may_create: bool,
    ) -> Result<Option<TopicSettings>> {
        let info = self.topic_info(&spec.name, "Write").await?;
        if !info.exists && !may_create {
            let policy = spec.config.get("cleanup.policy");
            return Err(Error::retry(format!(
                "the topic {} does not exist, and `create_topics` is false. Create it{}",
                spec.name,
                policy.map(|policy| format!(" with cleanup.policy={policy}")).unwrap_or_default()
            )));
        }
        if !info.exists {
            self.create_topic(spec).await?;
            self.wait_for_partitions(&spec.name, 1).await?;
        } else if info.has_few_replicas && spec.replication_factor.is_none() {
            warn!(
                topic = spec.name,
                "the topic has few replicas, so a lost disk can lose or repeat records; add replicas"
            );
        }
        self.topic_settings(&spec.name).await
    }

    /// Creates a [compacted](TopicSpec::compacted) topic if it is missing, and checks its cleanup
    /// policy. Returns its `max.message.bytes`, if that is known.
    pub(crate) async fn ensure_compacted(
        &self,
        spec: &TopicSpec,
        may_create: bool,
    ) -> Result<Option<usize>> {
        let name = &spec.name;
        match self.ensure_topic(spec, may_create).await? {
            Some(settings) if settings.cleanup_policy != "compact" => Err(Error::fail(format!(
                "the topic {name} has cleanup.policy={}, so what is stored in it would expire. \
                 Set cleanup.policy=compact",
                settings.cleanup_policy
            ))),
            Some(settings) => Ok(Some(settings.max_message_bytes)),
            None => {
                warn!(
                    topic = name,
                    "may not read the topic's settings without the ACL DescribeConfigs on it; it must have cleanup.policy=compact"
                );
                Ok(None)
            }
        }
    }

    /// Makes sure that a [tasks topic](TopicSpec::for_tasks) exists, with a partition for each task.
    pub(crate) async fn ensure_partitions(&self, spec: &TopicSpec, may_create: bool) -> Result<()> {
        let (name, count) = (&spec.name, spec.partitions.unwrap_or(1) as usize);
        let info = self.topic_info(name, "Describe").await?;
        if info.partitions >= count {
            return Ok(());
        }
        if !may_create {
            return Err(Error::retry(format!(
                "the topic {name} needs {count} or more partitions, one for each task, and \
                 `create_topics` is false. It has {}",
                info.partitions
            )));
        }
        if info.exists {
            self.add_partitions(spec, count).await?;
        } else {
            self.create_topic(spec).await?;
        }
        self.wait_for_partitions(name, count).await
    }

    async fn wait_for_partitions(&self, topic: &str, count: usize) -> Result<()> {
        let deadline = Instant::now() + TIMEOUT;
        while self.topic_info(topic, "Describe").await?.partitions < count {
            if Instant::now() > deadline {
                return Err(Error::retry(format!(
                    "the topic {topic} does not have its {count} partitions yet"
                )));
            }
            sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    fn failed(&self, action: &str, error: AdminError) -> Error {
        classify(format_args!("{action} at {}", self.brokers()), &error.into(), &[])
    }
}

/// A topic that is being created can briefly have no leader, and still counts as missing.
fn is_missing(error: &AdminError) -> bool {
    matches!(error.code, Code::UnknownTopicOrPartition | Code::LeaderNotAvailable)
}

fn is_not_allowed(error: &AdminError) -> bool {
    matches!(
        error.code,
        Code::TopicAuthorizationFailed
            | Code::ClusterAuthorizationFailed
            | Code::UnsupportedFeature
    )
}
