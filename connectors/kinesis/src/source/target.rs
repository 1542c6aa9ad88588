//! Resolves the settings of one stream from its own keys and the source's defaults.

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::ConfigError;
use shardgate_aws::{Access, AssumeRole};

use crate::client::access::resolve_access;
use crate::client::arn::{ConsumerId, is_consumer_of};
use crate::source::start::StartSetting;

/// An entry of `streams`. Keys that it omits are taken from the source.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct StreamKeys {
    /// The stream's name or ARN.
    pub stream: String,
    /// The AWS region. Default: the region in the ARN, else the source's region.
    pub region: Option<String>,
    /// A URL to call instead of the AWS endpoint.
    pub endpoint: Option<String>,
    /// An IAM role to assume for reading this stream.
    pub assume_role: Option<AssumeRole>,
    /// Where this stream starts.
    pub start: Option<StartSetting>,
    /// For fan-out: the ARN of a consumer that is already registered for this stream.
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

/// The source's settings, which apply to each stream that does not override them.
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
