//! One stream of a source, and how it is reached.

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::ConfigError;
use shardgate_aws::{Access, AssumeRole};

use crate::client::access::resolve_access;
use crate::client::arn::{ConsumerId, is_consumer_of};
use crate::source::start::StartSetting;

/// An entry of `streams`. What it leaves out is taken from the source.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct StreamKeys {
    /// The stream's name or ARN.
    pub stream: String,
    /// Default: the ARN's region, else the source's.
    pub region: Option<String>,
    /// A URL to call in place of AWS.
    pub endpoint: Option<String>,
    /// A role to read this stream as.
    pub assume_role: Option<AssumeRole>,
    /// Where this stream starts.
    pub start: Option<StartSetting>,
    /// For fan-out: a consumer of this stream that someone else has registered.
    pub consumer_arn: Option<String>,
}

pub(crate) struct Target {
    /// A name or an ARN.
    pub stream: String,
    pub access: Access,
    pub start: StartSetting,
    /// `None` for polling.
    pub consumer: Option<ConsumerId>,
}

/// What a source has for the streams that do not say otherwise.
pub(crate) struct Defaults {
    pub access: Access,
    pub start: StartSetting,
    /// `None` for polling.
    pub consumer_name: Option<String>,
}

impl StreamKeys {
    pub(crate) fn resolve(self, defaults: &Defaults) -> Result<Target, ConfigError> {
        let invalid = |key, message| Err(ConfigError::new(message).under(key));
        let own =
            Access { region: self.region, endpoint: self.endpoint, assume_role: self.assume_role };
        let access = resolve_access(&self.stream, own, &defaults.access)?;
        let consumer = match (self.consumer_arn, &defaults.consumer_name) {
            (None, name) => name.clone().map(ConsumerId::Name),
            (Some(_), None) => return invalid("consumer_arn", "needs `mode: fan_out`"),
            (Some(arn), Some(_)) if is_consumer_of(&arn, &self.stream) => {
                Some(ConsumerId::Arn(arn))
            }
            (Some(_), Some(_)) => {
                return invalid(
                    "consumer_arn",
                    "expected this stream's ARN, then `/consumer/NAME:NUMBER`",
                );
            }
        };
        let start = self.start.unwrap_or(defaults.start);
        Ok(Target { stream: self.stream, access, start, consumer })
    }
}
