//! The settings with which each kind of topic is created.

use std::collections::BTreeMap;

use shardgate_api::InternalTopics;

use crate::producer::record_size::MAX_MESSAGE_BYTES;

/// The highest `max.message.bytes` on MSK Serverless and on Confluent Cloud's shared clusters.
const MANAGED_SIZE_LIMIT: usize = 8 << 20;

/// Optional settings for compacted topics. Only closed segments are compacted, so small segments
/// save disk space. Nothing depends on these settings, and managed services refuse them.
const TUNING: [(&str, &str); 4] = [
    ("segment.bytes", "8388608"),
    ("segment.ms", "3600000"),
    ("min.compaction.lag.ms", "0"),
    (MAX_MESSAGE_BYTES, "1048588"),
];

type Config = BTreeMap<String, String>;

/// What a topic is used for. The purpose decides which config keys apply to the topic.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Purpose {
    #[default]
    Records,
    DeadLetters,
    /// Checkpoints, definitions or statuses.
    Compacted,
    Tasks,
}

/// A topic, and how to create it if it is missing.
#[derive(Clone, Debug, Default)]
pub struct TopicSpec {
    pub(crate) name: String,
    pub(crate) purpose: Purpose,
    /// Default: the brokers' `num.partitions`.
    pub(crate) partitions: Option<i32>,
    /// Default: 3, or fewer in a smaller cluster.
    pub(crate) replication_factor: Option<i32>,
    /// The required settings. The topic is never created without them.
    pub(crate) config: Config,
    /// The size of the largest record that the source allows, if that is known.
    pub(crate) max_record_bytes: Option<usize>,
    /// The `max.message.bytes` to request, unless `config` sets that key.
    pub(crate) wanted_limit: Option<usize>,
}

impl TopicSpec {
    /// The spec for a sink's record topics. The caller fills in the name.
    pub(crate) fn for_records(
        partitions: Option<i32>,
        replication_factor: Option<i32>,
        config: Config,
    ) -> Self {
        Self { partitions, replication_factor, config, ..Self::default() }
    }

    /// A topic with one partition, which keeps the newest value of each key forever.
    pub fn compacted(name: &str, settings: &InternalTopics) -> Self {
        let mut spec = Self::internal(name, Purpose::Compacted, 1, settings);
        spec.config.insert("cleanup.policy".into(), "compact".into());
        spec
    }

    /// An empty topic with a partition for each of a pipeline's tasks.
    pub fn for_tasks(name: &str, tasks: u32, settings: &InternalTopics) -> Self {
        let mut spec = Self::internal(name, Purpose::Tasks, tasks as i32, settings);
        // Managed services allow only a few compacted partitions.
        spec.config.remove("cleanup.policy");
        spec
    }

    fn internal(name: &str, purpose: Purpose, partitions: i32, settings: &InternalTopics) -> Self {
        Self {
            name: name.to_owned(),
            purpose,
            partitions: Some(partitions),
            replication_factor: settings.replication_factor.map(i32::from),
            config: settings.config.clone(),
            ..Self::default()
        }
    }

    /// Returns the configs to try, best first. The next is tried if the cluster refuses the
    /// previous one.
    pub(super) fn configs(&self, with_tuning: bool) -> Vec<Config> {
        let mut optional = Vec::<Config>::new();
        if self.purpose == Purpose::Compacted && with_tuning {
            optional.push(TUNING.map(|(name, value)| (name.into(), value.into())).into());
        }
        if let Some(limit) = self.wanted_limit {
            let limits = [limit, limit.min(MANAGED_SIZE_LIMIT)];
            optional
                .extend(limits.map(|size| [(MAX_MESSAGE_BYTES.into(), size.to_string())].into()));
        }
        optional.push(Config::new());
        optional.iter_mut().for_each(|config| config.extend(self.config.clone()));
        optional.dedup();
        optional
    }

    /// The advice for the error message when the cluster refuses the topic.
    pub(super) fn advice(&self) -> &'static str {
        match self.purpose {
            Purpose::Records => {
                "Check `sink.partitions`, `sink.replication_factor` and `sink.topic_config`"
            }
            Purpose::DeadLetters => {
                "Check `sink.replication_factor` or the worker file's \
                 `internal_topics.replication_factor`, or name an existing topic in \
                 `errors.dead_letter_topic`"
            }
            Purpose::Compacted | Purpose::Tasks => {
                "Check the worker file's `internal_topics.replication_factor` and \
                 `internal_topics.config`"
            }
        }
    }

    /// The advice for the error message when the cluster's partition quota is used up.
    pub(super) fn quota_advice(&self) -> &'static str {
        match self.purpose {
            Purpose::Records => "delete unused topics, or lower `sink.partitions`",
            Purpose::Tasks if self.partitions > Some(1) => "delete unused topics, or lower `tasks`",
            Purpose::Compacted => {
                "delete unused compacted topics, such as the checkpoint topics of deleted pipelines"
            }
            Purpose::Tasks | Purpose::DeadLetters => "delete unused topics",
        }
    }
}
