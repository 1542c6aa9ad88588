//! Creates or checks each topic that a pipeline writes to, and caches the topic's limits.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use shardgate_api::config::ConfigError;
use shardgate_api::{Context, Destination, Error, Names, Result, without_deadline};
use tokio::time::Instant;
use tracing::warn;

use crate::admin::{Purpose, TopicSettings};
use crate::producer::record_size::{
    DEFAULT_MAX_MESSAGE_BYTES, MAX_MESSAGE_BYTES, ROOM_FOR_HEADERS,
};
use crate::{Connection, TopicSpec, check_topic_name};

/// How long a failure to prepare a topic is cached, so that all waiting splits share one attempt.
const FAILURE_TTL: Duration = Duration::from_secs(2);

/// A topic's settings are read again before a record is rejected, but at most this often.
const RULES_TTL: Duration = Duration::from_millis(250);

/// Records can name their topics, so the number of topics that a pipeline creates needs a limit.
const MAX_TOPICS: usize = 10_000;

/// The topic settings that decide whether the brokers accept and keep a record.
#[derive(Clone, Copy)]
pub(crate) struct TopicRules {
    pub max_bytes: usize,
    pub is_compacted: bool,
    pub max_millis_ahead: i64,
    pub max_millis_behind: i64,
    pub retention_millis: Option<i64>,
    read_at: Instant,
}

impl TopicRules {
    fn new(settings: &TopicSettings) -> Self {
        Self {
            max_bytes: settings.max_message_bytes,
            is_compacted: settings.cleanup_policy.contains("compact"),
            max_millis_ahead: settings.max_millis_ahead,
            max_millis_behind: settings.max_millis_behind,
            retention_millis: settings.retention_millis,
            read_at: Instant::now(),
        }
    }
}

pub(crate) struct OutputTopics {
    pub dead_letters: Option<Arc<str>>,
    connection: Connection,
    context: Context,
    checkpoint_topic: Arc<str>,
    /// The spec for new topics. Its name is ignored.
    spec: TopicSpec,
    /// The `max.message.bytes` to assume for a topic whose settings the client may not read.
    assumed_limit: usize,
    known: Mutex<BTreeMap<Arc<str>, TopicRules>>,
    /// Whether each topic is compacted, for the topics that `is_compacted` has looked up.
    compaction_cache: Mutex<BTreeMap<Arc<str>, bool>>,
    /// Recent failures, by topic. The lock is held while a topic is prepared.
    failures: tokio::sync::Mutex<BTreeMap<Arc<str>, (Instant, Error)>>,
}

impl OutputTopics {
    pub(crate) fn new(
        connection: Connection,
        context: &Context,
        checkpoint_topic: Arc<str>,
        spec: TopicSpec,
        assumed_limit: usize,
    ) -> Self {
        Self {
            dead_letters: context.dead_letter_topic.as_deref().map(Arc::from),
            context: context.clone(),
            checkpoint_topic,
            known: Mutex::default(),
            compaction_cache: Mutex::default(),
            failures: tokio::sync::Mutex::default(),
            connection,
            spec,
            assumed_limit,
        }
    }

    /// Returns an error if records may not be written to `topic`.
    pub(crate) fn check_name(&self, topic: &str) -> Result<(), ConfigError> {
        if self.dead_letters.as_deref() == Some(topic) {
            return Err(ConfigError::new("this is the dead-letter topic; choose another"));
        }
        check_not_reserved(topic, &self.context.names)
    }

    /// The lowest and the highest `max.message.bytes` of the topics prepared so far.
    pub(crate) fn size_limits(&self) -> Option<(usize, usize)> {
        let known = self.known();
        let limits = known.values().map(|rules| rules.max_bytes);
        limits.clone().min().zip(limits.max())
    }

    /// Creates or checks `topic` on the first call, and returns its cached rules afterwards.
    pub(crate) async fn prepare(&self, topic: &Arc<str>) -> Result<TopicRules> {
        let known = || self.known().get(topic).copied();
        if let Some(rules) = known() {
            return Ok(rules);
        }
        let mut failures = without_deadline(self.failures.lock()).await;
        failures.retain(|_, (at, _)| at.elapsed() < FAILURE_TTL);
        match (known(), failures.get(topic)) {
            (Some(rules), _) => return Ok(rules),
            (None, Some((_, error))) => return Err(error.clone()),
            (None, None) => {}
        }
        if self.known().len() >= MAX_TOPICS {
            return Err(Error::fail(format!(
                "the pipeline has written to {MAX_TOPICS} topics, which is the limit. Check what \
                 its transforms build the topic name from"
            )));
        }
        let rules = Box::pin(self.ensure(topic)).await.inspect_err(|error| {
            failures.insert(Arc::clone(topic), (Instant::now(), error.clone()));
        })?;
        self.known().insert(Arc::clone(topic), rules);
        Ok(rules)
    }

    /// Reads a prepared topic's rules again, unless they are recent. An operator may have raised a
    /// limit, and expects the next record to pass.
    pub(crate) async fn refresh(&self, topic: &Arc<str>) -> Result<()> {
        let _guard = without_deadline(self.failures.lock()).await;
        let known = self.known().get(topic).copied();
        let Some(old) = known.filter(|rules| rules.read_at.elapsed() > RULES_TTL) else {
            return Ok(());
        };
        let settings = self.connection.topic_settings(topic).await?;
        let unchanged = TopicRules { read_at: Instant::now(), ..old };
        self.known()
            .insert(Arc::clone(topic), settings.as_ref().map_or(unchanged, TopicRules::new));
        Ok(())
    }

    /// Whether `topic` is compacted. A missing topic is not. Fails if the client may not read the
    /// settings.
    pub(crate) async fn is_compacted(&self, topic: &Arc<str>) -> Result<bool> {
        let compaction_cache =
            || self.compaction_cache.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(is_compacted) = compaction_cache().get(topic) {
            return Ok(*is_compacted);
        }
        let exists = self.check_name(topic).is_ok() && self.connection.has_topic(topic).await?;
        let settings = if exists { self.connection.topic_settings(topic).await? } else { None };
        if exists && settings.is_none() {
            return Err(Error::fail(format!(
                "cannot tell whether the topic {topic} is compacted, in which case a replay could \
                 overwrite newer records. Allow DescribeConfigs on it"
            )));
        }
        let is_compacted = settings.is_some_and(|settings| TopicRules::new(&settings).is_compacted);
        compaction_cache().insert(Arc::clone(topic), is_compacted);
        Ok(is_compacted)
    }

    /// Returns the spec for `topic`, given that the source's largest record has `max_record_bytes`.
    pub(crate) fn spec(&self, topic: &str, max_record_bytes: Option<usize>) -> TopicSpec {
        let mut spec = TopicSpec { name: topic.to_owned(), max_record_bytes, ..self.spec.clone() };
        // If the topic's limit is not readable later, the assumed limit must really apply.
        let assumed = Some(self.assumed_limit).filter(|limit| *limit > DEFAULT_MAX_MESSAGE_BYTES);
        spec.wanted_limit = max_record_bytes.map(|bytes| bytes + ROOM_FOR_HEADERS).max(assumed);
        if self.dead_letters.as_deref() == Some(topic) {
            let internal = self.context.internal_topics.replication_factor.map(i32::from);
            spec.purpose = Purpose::DeadLetters;
            spec.partitions = None;
            spec.replication_factor = spec.replication_factor.or(internal);
            let least = spec.wanted_limit.unwrap_or(DEFAULT_MAX_MESSAGE_BYTES);
            let is_raised = |value: &str| value.parse().is_ok_and(|bytes: usize| bytes > least);
            spec.config.retain(|name, value| name == MAX_MESSAGE_BYTES && is_raised(value));
            spec.config.insert("cleanup.policy".into(), "delete".into());
        }
        spec
    }

    /// Returns the spec for `topic`. The source is asked for its maximum record size only if the
    /// topic must be created.
    async fn spec_to_ensure(&self, topic: &str) -> Result<TopicSpec> {
        if !self.context.create_topics || self.connection.topic_info(topic, "Write").await?.exists {
            return Ok(self.spec(topic, None));
        }
        let mut spec = self.spec(topic, self.context.max_record_bytes().await?);
        // A topic must not get a lower limit than the brokers' default. The checkpoint topic's
        // settings show that default, even if the client may not read the brokers' settings.
        let settings = self.connection.topic_settings(&self.checkpoint_topic).await?;
        let default = settings.and_then(|settings| settings.default_max_message_bytes);
        spec.wanted_limit = spec.wanted_limit.filter(|wanted| Some(*wanted) > default);
        Ok(spec)
    }

    async fn ensure(&self, topic: &str) -> Result<TopicRules> {
        let is_for_letters = self.dead_letters.as_deref() == Some(topic);
        if let Some(cluster_id) = self.connection.cluster_id().await {
            self.context
                .refuse_loop(Destination::Topic { cluster_id: &cluster_id, name: topic })
                .await?;
        }
        let spec = self.spec_to_ensure(topic).await?;
        let Some(settings) =
            self.connection.ensure_topic(&spec, self.context.create_topics).await?
        else {
            warn!(
                topic,
                max_message_bytes = self.assumed_limit,
                "may not read the topic's settings without the ACL DescribeConfigs on it; taking \
                 its limit from `sink.max_message_bytes`"
            );
            let max_bytes = self.assumed_limit;
            return Ok(TopicRules {
                max_bytes,
                is_compacted: false,
                max_millis_ahead: i64::MAX,
                max_millis_behind: i64::MAX,
                retention_millis: None,
                read_at: Instant::now(),
            });
        };
        let rules = TopicRules::new(&settings);
        if is_for_letters && rules.is_compacted {
            return Err(Error::fail(format!(
                "the dead-letter topic {topic} is compacted, so a dead letter would replace others with \
                 its key. Set cleanup.policy=delete"
            )));
        }
        Ok(rules)
    }

    fn known(&self) -> MutexGuard<'_, BTreeMap<Arc<str>, TopicRules>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Returns an error if the name is invalid, or is reserved by Kafka or by the cluster of workers.
pub(crate) fn check_not_reserved(topic: &str, names: &Names) -> Result<(), ConfigError> {
    check_topic_name(topic)?;
    if names.is_internal(topic) {
        return Err(ConfigError::new(
            "this is the name of a checkpoint topic, or of another internal topic; choose another",
        ));
    }
    if topic.starts_with("__") {
        return Err(ConfigError::new("names that start with `__` are Kafka's own; choose another"));
    }
    Ok(())
}
