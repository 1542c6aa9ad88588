//! The keys of a `kinesis` source.

use aws_sdk_kinesis::config::http::HttpRequest;
use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::ConfigError;
use shardgate_api::{Context, Source, SourceConfig};

use crate::source::KinesisSource;
use crate::start::StartSetting;

/// Reads an Amazon Kinesis data stream. Credentials come from the AWS chain.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KinesisSourceConfig {
    /// The stream's name or ARN.
    pub(crate) stream: String,
    /// Default: the ARN's region, else the AWS chain's.
    pub(crate) region: Option<String>,
    /// A URL to call in place of AWS.
    pub(crate) endpoint: Option<String>,
    /// Where a pipeline that has never read the stream starts: `trim_horizon`, `latest`, a time
    /// such as `2026-01-31T08:00:00Z` or `2h ago`, or `stored` to refuse to run without checkpoints.
    #[serde(default)]
    pub(crate) start: StartSetting,
    /// How records are fetched.
    #[serde(default)]
    mode: Mode,
    /// Whether KPL aggregates are taken apart.
    #[serde(default = "yes")]
    pub(crate) deaggregate: bool,
    /// What becomes of an aggregate's records whose keys belong to another shard.
    #[serde(default)]
    pub(crate) out_of_range: OutOfRange,
    /// What happens when records may have expired unread.
    #[serde(default)]
    pub(crate) on_data_loss: OnDataLoss,
}

fn yes() -> bool {
    true
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Mode {
    /// With GetRecords.
    #[default]
    Polling,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum OutOfRange {
    /// They are delivered.
    #[default]
    Keep,
    /// The whole aggregate is dropped, as the KCL does.
    DropAggregate,
    /// Only they are dropped.
    DropRecord,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum OnDataLoss {
    /// The task stops.
    #[default]
    Fail,
    /// A warning is logged, and reading goes on with what is left.
    Continue,
}

impl SourceConfig for KinesisSourceConfig {
    const TYPE: &'static str = "kinesis";

    fn build(mut self, context: &Context) -> Result<impl Source, ConfigError> {
        let Mode::Polling = self.mode;
        let wrong = |key, message| Err(ConfigError::new(message).under(key));
        let name = match self.stream.split(':').collect::<Vec<_>>()[..] {
            [name] => Some(name),
            ["arn", _, "kinesis", region, _, resource] => {
                if self.region.get_or_insert_with(|| region.to_owned()) != region {
                    return wrong(
                        "region",
                        "differs from the region in the stream's ARN; remove it",
                    );
                }
                resource.strip_prefix("stream/")
            }
            _ => None,
        };
        if !name.is_some_and(|name| is_word(name, "_.-")) {
            return wrong(
                "stream",
                "expected a stream's ARN, or its name: 1 to 128 letters, digits, `_`, `.` or `-`",
            );
        }
        if self.region.as_deref().is_some_and(|region| !is_word(region, "-")) {
            return wrong("region", "expected a region such as `us-east-1`");
        }
        if self.endpoint.as_deref().is_some_and(|endpoint| !is_url(endpoint)) {
            return wrong(
                "endpoint",
                "expected a URL such as `http://127.0.0.1:4567`, without a password",
            );
        }
        Ok(KinesisSource::new(self, &context.pipeline))
    }
}

fn is_word(text: &str, punctuation: &str) -> bool {
    (1..=128).contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

fn is_url(text: &str) -> bool {
    let rest = text.strip_prefix("http://").or(text.strip_prefix("https://"));
    rest.is_some_and(|rest| !rest.is_empty() && !rest.contains('@'))
        && HttpRequest::get(text).is_ok()
}
