//! The top-level keys of a pipeline file.

use std::time::Duration;

use schemars::JsonSchema;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use shardgate_api::config::{ByteSize, ConfigError, Interval};
use shardgate_api::{AnySink, Delivery};
use shardgate_runtime::Pipeline;

use super::check_name;

/// Even with its safety margin, this stays within the brokers' default transaction timeout limit.
const MAX_TRANSACTION: Duration = Duration::from_secs(600);

/// The limit for a sink that does not hold the checkpoints, and so keeps no transaction open.
const MAX_COMMIT_INTERVAL: Duration = Duration::from_hours(24);

/// One source, its transforms, and one sink.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Keys {
    /// The pipeline's name: up to 100 letters, digits, `_`, `.` or `-`. Checkpoints are stored
    /// under this name.
    #[schemars(extend("examples" = ["orders"]))]
    pub name: String,
    /// The pipeline's former name. On its first run, the pipeline takes over the offsets and state
    /// stored under that name.
    pub renamed_from: Option<String>,
    /// The version number of this definition. A lower revision never replaces a higher one, so a
    /// rolling deploy does not flap.
    #[serde(default)]
    pub revision: u64,
    /// The desired state. It is applied when the pipeline is created, and whenever this key
    /// changes.
    #[serde(default)]
    pub state: State,
    /// The number of tasks, from 1 to 256. Each task has a share of the splits and its own
    /// transactions. The number may be changed at any time. Default: 1.
    pub tasks: Option<u32>,
    /// Where records come from: a `type`, and its keys.
    pub source: Value,
    /// The transforms to apply to each record, in order. Each item has a `type`, its keys, and
    /// optionally `id` and `when`.
    #[serde(default)]
    pub transforms: Vec<Value>,
    /// The memory limit for the transforms' state in each task. Default: 256MiB.
    pub state_limit: Option<ByteSize>,
    /// Removed transforms whose stored state may be deleted.
    #[serde(default)]
    pub discard_state: Vec<String>,
    /// Where records go: a `type`, and its keys.
    pub sink: Value,
    /// The weakest delivery guarantee to accept. A sink that offers less is refused. Default: the
    /// sink's own guarantee.
    delivery: Option<Delivery>,
    /// Where to store the checkpoints if the sink cannot hold them. Default: the worker's Kafka.
    #[serde(rename = "checkpoints")]
    #[schemars(with = "Option<Value>")]
    _checkpoints: Option<IgnoredAny>,
    /// When output is committed.
    #[serde(default)]
    pub commit: Commit,
    /// What happens to a record that cannot be delivered. Default: the record stops its task.
    #[serde(default)]
    pub errors: Errors,
    /// Test cases for `shardgate test`.
    #[serde(rename = "tests")]
    #[schemars(with = "Option<Vec<Value>>")]
    _tests: Option<IgnoredAny>,
}

/// The desired state of a pipeline.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum State {
    #[default]
    Running,
    Paused,
    Stopped,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Commit {
    /// How long a transaction stays open: at most 10m, or 24h if the sink does not hold the
    /// checkpoints. Default: the sink's.
    pub interval: Option<Interval>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Errors {
    /// The topic for dead letters, if the checkpoints are in Kafka.
    pub dead_letter_topic: Option<String>,
    /// The table for dead letters, if the checkpoints are in PostgreSQL.
    pub dead_letter_table: Option<String>,
    /// The path for dead letters, if the checkpoints are in a folder.
    pub dead_letter_path: Option<String>,
    /// A task stops when more than this share of recent records is rejected. Default: 100%.
    #[schemars(with = "Option<String>")]
    pub max_rate: Option<Fraction>,
}

impl Errors {
    pub(super) fn has_dead_letter_queue(&self) -> bool {
        [&self.dead_letter_topic, &self.dead_letter_table, &self.dead_letter_path]
            .iter()
            .any(|place| place.is_some())
    }
}

/// A number from 0 to 1, written as a percentage.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Fraction(pub f64);

impl TryFrom<String> for Fraction {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let percent = text.trim().strip_suffix('%').and_then(|number| number.trim().parse().ok());
        let percent = percent.filter(|percent: &f64| (0.0..=100.0).contains(percent));
        percent.map(|percent| Self(percent / 100.0)).ok_or("expected a share from `0%` to `100%`")
    }
}

impl Keys {
    pub(super) fn check(&self, sink: Option<&AnySink>) -> Vec<ConfigError> {
        let mut errors = Vec::new();
        errors.extend(check_name(&self.name).err().map(|error| error.under("name")));
        if let Some(former) = &self.renamed_from {
            let is_own =
                (*former == self.name).then(|| ConfigError::new("must differ from `name`"));
            let error = check_name(former).err().or(is_own);
            errors.extend(error.map(|error| error.under("renamed_from")));
        }
        if let Some(offered) =
            sink.map(AnySink::delivery).filter(|offered| Some(*offered) < self.delivery)
        {
            let message = format!(
                "this sink delivers {offered}. Remove the key to accept that, or choose another sink"
            );
            errors.push(ConfigError::new(message).under("delivery"));
        }
        if self.tasks.is_some_and(|tasks| !(1..=Pipeline::MAX_TASKS).contains(&tasks)) {
            errors.push(
                ConfigError::new(format!("must be from 1 to {}", Pipeline::MAX_TASKS))
                    .under("tasks"),
            );
        }
        if self.errors.max_rate.is_some() && !self.errors.has_dead_letter_queue() {
            let error = ConfigError::new(
                "needs a `dead_letter_topic`, `dead_letter_table` or `dead_letter_path`; without one, the first rejected record stops its task",
            );
            errors.push(error.under("max_rate").under("errors"));
        }
        let (longest, shown) = match sink {
            Some(AnySink::Separate(_)) => (MAX_COMMIT_INTERVAL, "24h"),
            _ => (MAX_TRANSACTION, "10m"),
        };
        if self.commit.interval.is_some_and(|interval| interval.0.is_zero() || interval.0 > longest)
        {
            let error = ConfigError::new(format!("must be more than zero and at most {shown}"));
            errors.push(error.under("interval").under("commit"));
        }
        errors
    }
}
