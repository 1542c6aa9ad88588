//! The config keys of the `kafka` source, and their validation.

use std::collections::BTreeSet;

use regex_lite::Regex;
use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::{ConfigError, EndSetting, Moment};
use shardgate_api::{Context, Location, Source, SourceConfig};
use shardgate_kafka::{Auth, Brokers, Connection, Properties, Tls, check_topic_name};

use super::KafkaSource;

const MAX_TOPICS: usize = 1000;

/// Reads the committed records of Kafka topics.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KafkaSourceConfig {
    /// `HOST:PORT` addresses, as a list or separated by commas. They can also come from a
    /// `connection`, or from the worker file's `kafka`.
    #[schemars(extend("examples" = ["${KAFKA_BROKERS:-127.0.0.1:9092}"]))]
    brokers: Brokers,
    /// `true`, or the files for a private CA or mutual TLS. Default: off, except with `aws_msk_iam`.
    tls: Option<Tls>,
    /// How to log in with SASL.
    auth: Option<Auth>,
    /// The topics' names, up to 1,000.
    #[schemars(extend("examples" = [["incoming"]]))]
    topics: Option<Vec<String>>,
    /// Instead of `topics`: a regular expression that a topic's whole name must match.
    pattern: Option<String>,
    /// Where to start a topic that the pipeline has never read: `earliest`, `latest`, a time such
    /// as `2026-01-31T08:00:00Z` or `2h ago`, `group_offsets` to continue from the offsets of
    /// `group_id`, or `stored` to refuse to run without checkpoints. Default: `earliest`.
    start: Option<StartSetting>,
    /// Where to stop, for a backfill. `now` stops at the partitions' current end offsets. A time
    /// such as `2026-01-31T08:00:00Z` or `2h ago` stops each partition before its first record with
    /// that timestamp or a later one. Default: no end.
    end: Option<EndSetting>,
    /// The consumer group to which positions are copied, for lag monitoring tools. Offsets that
    /// other programs have committed there are not overwritten. Default: `CLUSTER.PIPELINE`.
    group_id: Option<String>,
    /// What happens when records were deleted before they were read. Default: `fail`.
    #[serde(default)]
    on_data_loss: OnDataLoss,
    /// Whether records get the headers `kafka.topic` and `kafka.partition`, which say where they were read.
    #[serde(default)]
    metadata_headers: bool,
    /// Properties for librdkafka. Properties that would break a guarantee are refused.
    #[serde(default)]
    properties: Properties,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub(super) enum StartSetting {
    #[default]
    Earliest,
    Latest,
    GroupOffsets,
    Stored,
    At(Moment),
}

const NAMED_STARTS: [(&str, StartSetting); 4] = [
    ("earliest", StartSetting::Earliest),
    ("latest", StartSetting::Latest),
    ("group_offsets", StartSetting::GroupOffsets),
    ("stored", StartSetting::Stored),
];

impl TryFrom<String> for StartSetting {
    type Error = ConfigError;

    fn try_from(text: String) -> Result<Self, ConfigError> {
        Moment::or_named(&text, &NAMED_STARTS, Self::At)
    }
}

impl StartSetting {
    pub(super) fn moment(self) -> Option<Moment> {
        match self {
            Self::Latest => Some(Moment::NOW),
            Self::At(moment) => Some(moment),
            Self::Earliest | Self::GroupOffsets | Self::Stored => None,
        }
    }

    pub(super) fn name(self) -> String {
        match self {
            Self::At(moment) => moment.to_string(),
            named => {
                NAMED_STARTS.iter().filter(|each| each.1 == named).map(|each| each.0).collect()
            }
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum OnDataLoss {
    /// The task stops.
    #[default]
    Fail,
    /// A warning is logged, and reading continues at the oldest remaining record.
    Continue,
}

pub(super) enum Selection {
    Named(BTreeSet<String>),
    Matching(Regex),
}

pub(super) struct Settings {
    pub connection: Connection,
    pub selection: Selection,
    pub start: StartSetting,
    pub end: Option<EndSetting>,
    /// Whether `group_id` is set and `start` is not. The user may then expect to resume from the
    /// group.
    pub has_group_without_start: bool,
    pub group: String,
    /// Whether the pipeline file sets `group_id`. Such a group may belong to another program.
    pub is_group_named: bool,
    pub on_data_loss: OnDataLoss,
    pub metadata_headers: bool,
    pub context: Context,
}

impl Settings {
    /// Whether `topics` or `pattern` selects the topic `name`. The topic need not exist.
    pub(super) fn selects(&self, name: &str) -> bool {
        match &self.selection {
            Selection::Named(names) => names.contains(name),
            Selection::Matching(pattern) => {
                pattern.is_match(name)
                    && !name.starts_with("__")
                    && !self.context.names.is_internal(name)
                    && self.context.dead_letter_topic.as_deref() != Some(name)
            }
        }
    }
}

impl SourceConfig for KafkaSourceConfig {
    const TYPE: &'static str = "kafka";
    const LOCATION: Location = Location::Shared(&["topics", "pattern"]);

    fn build(self, context: &Context) -> Result<impl Source, ConfigError> {
        let invalid = |key, message| Err(ConfigError::new(message).under(key));
        let is_group_named = self.group_id.is_some();
        let has_group_without_start = is_group_named && self.start.is_none();
        let group = match self.group_id {
            Some(group) if group == context.names.group => {
                return invalid("group_id", "this is the workers' own group; choose another");
            }
            Some(group)
                if group.is_empty() || group.len() > 249 || group.contains(char::is_control) =>
            {
                return invalid("group_id", "expected 1 to 249 printable characters");
            }
            Some(group) => group,
            None if self.start == Some(StartSetting::GroupOffsets) => {
                return invalid("start", "`group_offsets` needs the `group_id` to take over from");
            }
            None => format!("{}.{}", context.cluster, context.pipeline),
        };
        if let Some((end, start)) = self.end.zip(self.start.and_then(StartSetting::moment)) {
            end.check_start(start)?;
        }
        Ok(KafkaSource::new(Settings {
            end: self.end,
            selection: selection(self.topics, self.pattern)?,
            connection: Connection::new(self.brokers, self.tls, self.auth, self.properties)?,
            start: self.start.unwrap_or_default(),
            has_group_without_start,
            is_group_named,
            on_data_loss: self.on_data_loss,
            metadata_headers: self.metadata_headers,
            context: context.clone(),
            group,
        }))
    }
}

fn selection(
    topics: Option<Vec<String>>,
    pattern: Option<String>,
) -> Result<Selection, ConfigError> {
    let invalid = |key, message: &str| Err(ConfigError::new(message).under(key));
    match (topics, pattern) {
        (None, None) => Err(ConfigError::new("needs `topics` or `pattern`; add one")),
        (Some(_), Some(_)) => invalid("pattern", "does not go with `topics`; remove one"),
        (Some(topics), None) if !(1..=MAX_TOPICS).contains(&topics.len()) => {
            invalid("topics", &format!("needs 1 to {MAX_TOPICS} names"))
        }
        (Some(topics), None) => {
            topics
                .iter()
                .try_for_each(|topic| check_topic_name(topic))
                .map_err(|e| e.under("topics"))?;
            Ok(Selection::Named(topics.into_iter().collect()))
        }
        (None, Some(pattern)) => {
            match Regex::new(&pattern).and_then(|_| Regex::new(&format!("^(?:{pattern})$"))) {
                Ok(regex) => Ok(Selection::Matching(regex)),
                Err(error) => {
                    invalid("pattern", &format!("expected a regular expression: {error}"))
                }
            }
        }
    }
}
