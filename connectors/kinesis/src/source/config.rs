//! The configuration of the `kinesis` source, and its validation.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::Context;
use shardgate_api::config::{ConfigError, EndSetting, Interval, Shorthand};
use shardgate_aws::{Access, AssumeRole};

use crate::client::arn::is_name;
use crate::source::start::StartSetting;
use crate::source::target::{Defaults, StreamKeys, Target};

const MAX_STREAMS: usize = 500;

/// The minimum matches a shard's five calls a second. The maximum is just below an iterator's
/// lifetime.
const POLL_INTERVALS: RangeInclusive<Duration> =
    Duration::from_millis(200)..=Duration::from_secs(240);

/// Reads Amazon Kinesis data streams. Credentials come from the default AWS provider chain.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KinesisSourceConfig {
    /// The stream's name or ARN.
    #[schemars(extend("examples" = ["orders"]))]
    stream: Option<String>,
    /// Up to 500 streams, instead of `stream`. Each is a name, an ARN, or a map with `stream` and
    /// settings for that stream.
    streams: Option<Vec<Shorthand<String, StreamKeys>>>,
    /// The AWS region. Default: the region in the ARN, else the one from the AWS provider chain.
    region: Option<String>,
    /// A URL to call instead of the AWS endpoint.
    endpoint: Option<String>,
    /// An IAM role to assume for reading.
    assume_role: Option<AssumeRole>,
    /// Where to start a stream that the pipeline has never read: `trim_horizon`, `latest`, or a
    /// time such as `2026-01-31T08:00:00Z` or `2h ago`. `stored` refuses to run without
    /// checkpoints. Default: `trim_horizon`.
    #[serde(default)]
    start: StartSetting,
    /// Where to stop, for a backfill: `now`, or a time such as `2026-01-31T08:00:00Z` or `2h ago`.
    /// Records that arrived at that time or later are not read. Default: no end.
    pub(crate) end: Option<EndSetting>,
    /// How records are fetched. The mode may be changed at any restart. Default: `polling`.
    #[serde(default)]
    mode: Mode,
    /// For polling: the pause between calls once a shard is caught up, from 200ms to 4m. Default:
    /// 200ms, or 1s after an empty page.
    pub(crate) poll_interval: Option<Interval>,
    /// For fan-out: the consumer's name. The consumer is registered if it does not exist. Default:
    /// `CLUSTER.PIPELINE`.
    consumer_name: Option<String>,
    /// For fan-out from one stream: the ARN of a consumer that is already registered.
    consumer_arn: Option<String>,
    /// Whether KPL aggregates are split into their records.
    #[serde(default = "default_true")]
    pub(crate) deaggregate: bool,
    /// What happens to records in an aggregate whose keys belong to another shard. Default: `keep`.
    pub(crate) out_of_range: Option<OutOfRange>,
    /// What happens when records may have expired unread. Default: `fail`.
    #[serde(default)]
    pub(crate) on_data_loss: OnDataLoss,
    /// What happens when a stream was deleted and created again. Default: `fail`.
    #[serde(default)]
    pub(crate) on_stream_recreated: OnStreamRecreated,
    /// Whether records get the headers `kinesis.stream`, `kinesis.shard_id`,
    /// `kinesis.sequence_number` and `kinesis.sub_sequence_number`.
    #[serde(default)]
    pub(crate) metadata_headers: bool,
}

fn default_true() -> bool {
    true
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Mode {
    /// Polls with GetRecords.
    #[default]
    Polling,
    /// Subscribes with SubscribeToShard, as an enhanced fan-out consumer.
    FanOut,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum OnStreamRecreated {
    /// The pipeline stops.
    #[default]
    Fail,
    /// A warning is logged, and the new stream is read from its first record.
    Restart,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum OutOfRange {
    /// The out-of-range records are delivered.
    #[default]
    Keep,
    /// The whole aggregate is dropped, as the KCL does.
    DropAggregate,
    /// Only the out-of-range records are dropped.
    DropRecord,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum OnDataLoss {
    /// The task stops.
    #[default]
    Fail,
    /// A warning is logged, and reading continues with the remaining records.
    Continue,
}

fn invalid<T>(key: &str, message: impl Display) -> Result<T, ConfigError> {
    Err(ConfigError::new(message).under(key))
}

impl KinesisSourceConfig {
    /// Validates the configuration, and returns the streams to read.
    pub(crate) fn resolve(&mut self, context: &Context) -> Result<Vec<Target>, ConfigError> {
        let defaults = Defaults {
            consumer_name: self.consumer_name(context)?,
            start: self.start,
            access: Access {
                region: self.region.clone(),
                endpoint: self.endpoint.take(),
                assume_role: self.assume_role.take(),
            },
        };
        defaults.access.check()?;
        let mut targets = self.targets(&defaults)?;
        if let Some(end) = self.end {
            let mut starts = targets.iter().filter_map(|target| target.start.moment());
            starts.try_for_each(|start| end.check_start(start))?;
        }
        if context.is_observer {
            // An observer polls, because its subscription would end the worker's subscription.
            targets.iter_mut().for_each(|target| target.consumer = None);
        }
        Ok(targets)
    }

    /// Validates the keys that depend on `mode`. Returns the consumer's name, or `None` for
    /// polling.
    fn consumer_name(&mut self, context: &Context) -> Result<Option<String>, ConfigError> {
        match (self.mode, self.consumer_name.take(), self.poll_interval) {
            (Mode::Polling, Some(_), _) => invalid("consumer_name", "needs `mode: fan_out`"),
            (Mode::Polling, _, Some(interval)) if !POLL_INTERVALS.contains(&interval.0) => {
                invalid("poll_interval", "must be from 200ms to 4m")
            }
            (Mode::Polling, ..) => Ok(None),
            (Mode::FanOut, _, Some(_)) => invalid("poll_interval", "needs `mode: polling`"),
            (Mode::FanOut, Some(_), _) if self.consumer_arn.is_some() => {
                invalid("consumer_name", "does not go with `consumer_arn`; remove one")
            }
            (Mode::FanOut, name, _) => {
                let default = || format!("{}.{}", context.cluster, context.pipeline);
                match name.unwrap_or_else(default) {
                    name if is_name(&name) => Ok(Some(name)),
                    _ => invalid(
                        "consumer_name",
                        "expected 1 to 128 letters, digits, `_`, `.` or `-`",
                    ),
                }
            }
        }
    }

    fn targets(&mut self, defaults: &Defaults) -> Result<Vec<Target>, ConfigError> {
        let entries = match (self.stream.take(), self.streams.take()) {
            (Some(stream), None) => {
                let (region, consumer_arn) = (self.region.take(), self.consumer_arn.take());
                let keys = StreamKeys { stream, region, consumer_arn, ..StreamKeys::default() };
                return Ok(vec![keys.resolve(defaults)?]);
            }
            (None, None) => return Err(ConfigError::new("needs `stream` or `streams`; add one")),
            (Some(_), Some(_)) => {
                return invalid("streams", "does not go with `stream`; remove one");
            }
            (None, Some(_)) if self.consumer_arn.is_some() => {
                return invalid(
                    "consumer_arn",
                    "belongs to one stream; move it to an entry of `streams`",
                );
            }
            (None, Some(entries)) if (1..=MAX_STREAMS).contains(&entries.len()) => entries,
            (None, Some(_)) => {
                return invalid("streams", format!("needs 1 to {MAX_STREAMS} entries"));
            }
        };
        let resolve = |(index, entry): (usize, _)| {
            let keys = match entry {
                Shorthand::Short(stream) => StreamKeys { stream, ..StreamKeys::default() },
                Shorthand::Long(keys) => keys,
            };
            keys.resolve(defaults).map_err(|error| error.under(index.to_string()).under("streams"))
        };
        entries.into_iter().enumerate().map(resolve).collect()
    }
}
