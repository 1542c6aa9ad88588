//! Looks topics up, and makes sure that they exist.

use std::time::Duration;

use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::producer::Producer;
use shardgate_api::{Error, Result};
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::creation::DEFAULT_REPLICAS;
use super::{AdminClient, TIMEOUT, TopicSpec};
use crate::Connection;
use crate::errors::{Acl, classify};
use crate::native::topics::{Description, Settings};
use crate::native::{self, Refusal};
use crate::size::{DEFAULT_MAX_MESSAGE_BYTES, MAX_MESSAGE_BYTES};

/// How often to look whether a change to a topic has reached the broker that we ask.
const LOOK_INTERVAL: Duration = Duration::from_millis(50);

/// What the cluster says when asked about a topic.
#[derive(Default)]
pub(crate) struct Presence {
    pub exists: bool,
    pub partitions: usize,
    /// Its id, if the brokers have such ids.
    pub id: Option<String>,
    /// Whether it has fewer replicas than it would get by default.
    pub has_few_replicas: bool,
    /// The operations that we may do on it, if the broker tells them.
    pub rights: Option<Vec<String>>,
}

/// The settings of an existing topic that matter to us.
#[derive(Clone, Debug)]
pub(crate) struct TopicSettings {
    /// Its `max.message.bytes`.
    pub max_message_bytes: usize,
    /// The `max.message.bytes` of a topic that sets none.
    pub default_max_message_bytes: Option<usize>,
    /// Its `cleanup.policy`.
    pub cleanup_policy: String,
    /// How many milliseconds a record's timestamp may lie in the future.
    pub max_millis_ahead: i64,
    /// How many milliseconds it may lie in the past.
    pub max_millis_behind: i64,
    /// The age of a record's own timestamp at which the record is deleted, if it ever is.
    pub retention_millis: Option<i64>,
    /// Its `delete.retention.ms`.
    pub tombstone_retention: Option<Duration>,
}

impl TopicSettings {
    fn read(settings: &Settings) -> Option<Self> {
        let value = |name: &str| settings.get(name).map(|setting| setting.value.as_str());
        let size = settings.get(MAX_MESSAGE_BYTES)?;
        let policy = value("cleanup.policy")?;
        let goes_by_record = value("message.timestamp.type") != Some("LogAppendTime");
        let millis = |name| value(name).filter(|_| goes_by_record)?.parse::<i64>().ok();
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
        Ok(self.presence(topic, "Read").await?.exists)
    }

    /// The names of all topics that we may describe.
    pub async fn topic_names(&self) -> Result<Vec<String>> {
        let list = |admin: &AdminClient, _: &[i32]| {
            let metadata = admin.client().fetch_metadata(None, TIMEOUT);
            let metadata =
                metadata.map_err(|error| error.rdkafka_error_code().unwrap_or(Code::Unknown))?;
            Ok(metadata.topics().iter().map(|topic| topic.name().to_owned()).collect())
        };
        self.ask(list).await?.map_err(|refusal| self.failed("list the topics", refusal))
    }

    /// Describes those of `topics` that exist and that we may describe.
    pub async fn describe_topics(&self, topics: Vec<String>) -> Result<Vec<(String, Description)>> {
        if topics.is_empty() {
            return Ok(Vec::new());
        }
        let describe = move |admin: &AdminClient, brokers: &[i32]| {
            let answers = native::topics::describe(admin, &topics, false, brokers[0], TIMEOUT)?;
            let mut found = Vec::new();
            for (name, answer) in topics.into_iter().zip(answers) {
                match answer {
                    Ok(description) if description.partitions == 0 => {}
                    Ok(description) => found.push((name, description)),
                    Err(refusal) if is_missing(&refusal) || is_not_allowed(&refusal) => {}
                    Err(refusal) => return Err(refusal),
                }
            }
            Ok(found)
        };
        self.ask(describe).await?.map_err(|refusal| self.failed("describe the topics", refusal))
    }

    /// The highest `max.message.bytes` among `topics`. Kafka's default stands in for one that we may not read.
    pub async fn highest_size_limit(&self, topics: Vec<String>) -> Result<Option<usize>> {
        if topics.is_empty() {
            return Ok(None);
        }
        let ask = move |admin: &AdminClient, brokers: &[i32]| {
            native::topics::topic_settings(admin, &topics, brokers[0], TIMEOUT)
        };
        let limit = |answer: native::Answer<Settings>| {
            let settings = answer.ok().as_ref().and_then(TopicSettings::read);
            settings.map_or(DEFAULT_MAX_MESSAGE_BYTES, |settings| settings.max_message_bytes)
        };
        match self.ask(ask).await? {
            Ok(answers) => Ok(answers.into_iter().map(limit).max()),
            Err(refusal) if is_not_allowed(&refusal) => Ok(Some(DEFAULT_MAX_MESSAGE_BYTES)),
            Err(refusal) => Err(self.failed("read the topics' settings", refusal)),
        }
    }

    /// `needs` is the operation to ask for if the topic is denied. Describe comes with any other.
    pub(crate) async fn presence(&self, topic: &str, needs: &'static str) -> Result<Presence> {
        let topics = [topic.to_owned()];
        let look = move |admin: &AdminClient, brokers: &[i32]| {
            let mut answers = native::topics::describe(admin, &topics, true, brokers[0], TIMEOUT)?;
            let found = answers.pop().ok_or(Code::UnknownTopicOrPartition)??;
            let usual = brokers.len().min(DEFAULT_REPLICAS as usize);
            Ok(Presence {
                exists: true,
                partitions: found.partitions,
                id: found.id,
                has_few_replicas: found.replicas.is_some_and(|replicas| replicas < usual),
                rights: found.rights,
            })
        };
        match self.ask(look).await? {
            Err(refusal) if is_missing(&refusal) => Ok(Presence::default()),
            answer => answer.map_err(|refusal| {
                let needs = [Acl::Topic(needs, topic)];
                classify(format_args!("look up the topic {topic}"), &refusal.into(), &needs)
            }),
        }
    }

    /// The settings of a topic that exists, unless we may not read them.
    pub(crate) async fn topic_settings(&self, topic: &str) -> Result<Option<TopicSettings>> {
        let deadline = Instant::now() + TIMEOUT;
        loop {
            let topics = [topic.to_owned()];
            let ask = move |admin: &AdminClient, brokers: &[i32]| {
                let mut all = native::topics::topic_settings(admin, &topics, brokers[0], TIMEOUT)?;
                all.pop().ok_or(Code::UnknownTopicOrPartition)?
            };
            match self.ask(ask).await? {
                Ok(settings) => return Ok(TopicSettings::read(&settings)),
                Err(refusal) if is_not_allowed(&refusal) => return Ok(None),
                // This broker has yet to hear of a new topic.
                Err(refusal) if is_missing(&refusal) && Instant::now() < deadline => {
                    sleep(LOOK_INTERVAL).await;
                }
                Err(refusal) => {
                    return Err(self.failed(&format!("describe the topic {topic}"), refusal));
                }
            }
        }
    }

    /// Creates the topic unless it exists. Returns its settings, unless we may not read them.
    pub(crate) async fn ensure_topic(
        &self,
        spec: &TopicSpec,
        may_create: bool,
    ) -> Result<Option<TopicSettings>> {
        let presence = self.presence(&spec.name, "Write").await?;
        if !presence.exists && !may_create {
            let policy = spec.config.get("cleanup.policy");
            return Err(Error::retry(format!(
                "the topic {} does not exist, and `create_topics` is false. Create it{}",
                spec.name,
                policy.map(|policy| format!(" with cleanup.policy={policy}")).unwrap_or_default()
            )));
        }
        if !presence.exists {
            self.create_topic(spec).await?;
            self.wait_for_partitions(&spec.name, 1).await?;
        } else if presence.has_few_replicas && spec.replication_factor.is_none() {
            warn!(
                topic = spec.name,
                "the topic has few replicas, so a lost disk can lose or repeat records; add some"
            );
        }
        self.topic_settings(&spec.name).await
    }

    /// The same for a [compacted](TopicSpec::compacted) topic. Returns its `max.message.bytes`, if known.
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
        let presence = self.presence(name, "Describe").await?;
        if presence.partitions >= count {
            return Ok(());
        }
        if !may_create {
            return Err(Error::retry(format!(
                "the topic {name} needs {count} or more partitions, one for each task, and \
                 `create_topics` is false. It has {}",
                presence.partitions
            )));
        }
        if presence.exists {
            self.add_partitions(spec, count).await?;
        } else {
            self.create_topic(spec).await?;
        }
        self.wait_for_partitions(name, count).await
    }

    async fn wait_for_partitions(&self, topic: &str, count: usize) -> Result<()> {
        let deadline = Instant::now() + TIMEOUT;
        while self.presence(topic, "Describe").await?.partitions < count {
            if Instant::now() > deadline {
                return Err(Error::retry(format!(
                    "the topic {topic} does not have its {count} partitions yet"
                )));
            }
            sleep(LOOK_INTERVAL).await;
        }
        Ok(())
    }

    fn failed(&self, action: &str, refusal: Refusal) -> Error {
        classify(format_args!("{action} at {}", self.brokers()), &refusal.into(), &[])
    }
}

/// A topic that is being created can be without a leader for a moment.
fn is_missing(refusal: &Refusal) -> bool {
    matches!(refusal.code, Code::UnknownTopicOrPartition | Code::LeaderNotAvailable)
}

fn is_not_allowed(refusal: &Refusal) -> bool {
    matches!(
        refusal.code,
        Code::TopicAuthorizationFailed
            | Code::ClusterAuthorizationFailed
            | Code::UnsupportedFeature
    )
}
