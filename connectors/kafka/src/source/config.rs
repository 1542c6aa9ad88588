//! The keys of a `kafka` source.

use std::collections::BTreeSet;

use regex_lite::Regex;
use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::{ConfigError, Moment};
use shardgate_api::{Context, Location, Source, SourceConfig};
use shardgate_kafka::{Auth, Brokers, Connection, Properties, Tls, check_topic_name};

use super::KafkaSource;

const MOST_TOPICS: usize = 1000;

/// Reads the committed records of Kafka topics.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KafkaSourceConfig {
    /// `HOST:PORT` addresses, as a list or with commas. A `connection`, or the worker file's `kafka`, can give them.
    #[schemars(extend("examples" = ["${KAFKA_BROKERS:-127.0.0.1:9092}"]))]
    brokers: Brokers,
    /// `true`, or the files for a private CA or mutual TLS. Default: off, except with `aws_msk_iam`.
    tls: Option<Tls>,
    /// How to log in with SASL.
    auth: Option<Auth>,
    /// The topics' names, up to 1,000.
    #[schemars(extend("examples" = [["incoming"]]))]
    topics: Option<Vec<String>>,
    /// In place of `topics`: a regular expression that a topic's whole name must match.
    pattern: Option<String>,
    /// Where a pipeline that has never read a topic starts: `earliest`, `latest`, a time such as
    /// `2026-01-31T08:00:00Z` or `2h ago`, `group_offsets` to go on where `group_id` has stopped,
    /// or `stored` to refuse to run without checkpoints. Default: `earliest`.
    start: Option<StartSetting>,
    /// The consumer group to which positions are copied, for lag tools. Offsets that others have stored there are left alone. Default: `CLUSTER.PIPELINE`.
    group_id: Option<String>,
    /// What happens when records were deleted unread. Default: `fail`.
    #[serde(default)]
    on_data_loss: OnDataLoss,
    /// Passed to librdkafka. Those that would break a guarantee are refused.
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
    /// A warning is logged, and reading goes on with the oldest record that is left.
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
    /// Whether a `group_id` is given without a `start`.
    pub may_mean_takeover: bool,
    pub group: String,
    /// Whether the group may be another program's, because the file names it.
    pub is_group_named: bool,
    pub on_data_loss: OnDataLoss,
    pub context: Context,
}

impl Settings {
    /// Whether the source reads the topic `name`, if that exists.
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
        let wrong = |key, message| Err(ConfigError::new(message).under(key));
        let is_group_named = self.group_id.is_some();
        let may_mean_takeover = is_group_named && self.start.is_none();
        let group = match self.group_id {
            Some(group) if group == context.names.group => {
                return wrong("group_id", "this is the workers' own group; choose another");
            }
            Some(group)
                if group.is_empty() || group.len() > 249 || group.contains(char::is_control) =>
            {
                return wrong("group_id", "expected 1 to 249 printable characters");
            }
            Some(group) => group,
            None if self.start == Some(StartSetting::GroupOffsets) => {
                return wrong("start", "`group_offsets` needs the `group_id` to take over from");
            }
            None => format!("{}.{}", context.cluster, context.pipeline),
        };
        Ok(KafkaSource::new(Settings {
            selection: selection(self.topics, self.pattern)?,
            connection: Connection::new(self.brokers, self.tls, self.auth, self.properties)?,
            start: self.start.unwrap_or_default(),
            may_mean_takeover,
            is_group_named,
            on_data_loss: self.on_data_loss,
            context: context.clone(),
            group,
        }))
    }
}

fn selection(
    topics: Option<Vec<String>>,
    pattern: Option<String>,
) -> Result<Selection, ConfigError> {
    let wrong = |key, message: &str| Err(ConfigError::new(message).under(key));
    match (topics, pattern) {
        (None, None) => Err(ConfigError::new("needs `topics` or `pattern`; add one")),
        (Some(_), Some(_)) => wrong("pattern", "does not go with `topics`; remove one"),
        (Some(topics), None) if !(1..=MOST_TOPICS).contains(&topics.len()) => {
            wrong("topics", &format!("needs 1 to {MOST_TOPICS} names"))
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
                Err(error) => wrong("pattern", &format!("expected a regular expression: {error}")),
            }
        }
    }
}
