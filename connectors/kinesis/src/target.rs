//! One stream of a source, and how it is reached.

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::ConfigError;
use shardgate_aws::{Access, AssumeRole};

use crate::start::StartSetting;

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

#[derive(Clone, Debug)]
pub(crate) enum ConsumerId {
    /// Registered if it is missing.
    Name(String),
    Arn(String),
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
    /// Checks the stream's name and how it is reached.
    pub(crate) fn access(&self, defaults: &Access) -> Result<Access, ConfigError> {
        let wrong = |key, message| Err(ConfigError::new(message).under(key));
        let arn = Arn::parse(&self.stream);
        if !is_name(arn.as_ref().map_or(&self.stream, |arn| arn.name)) {
            return wrong(
                "stream",
                "expected a stream's ARN, or its name: 1 to 128 letters, digits, `_`, `.` or `-`",
            );
        }
        let region = match (arn, self.region.clone()) {
            (Some(arn), Some(region)) if arn.region != region => {
                return wrong("region", "differs from the region in the stream's ARN; remove it");
            }
            (Some(arn), _) => Some(arn.region.to_owned()),
            (None, region) => region.or_else(|| defaults.region.clone()),
        };
        let access = Access {
            region,
            endpoint: self.endpoint.clone().or_else(|| defaults.endpoint.clone()),
            assume_role: self.assume_role.clone().or_else(|| defaults.assume_role.clone()),
        };
        access.check().map(|()| access)
    }

    pub(crate) fn resolve(self, defaults: &Defaults) -> Result<Target, ConfigError> {
        let wrong = |key, message| Err(ConfigError::new(message).under(key));
        let access = self.access(&defaults.access)?;
        let consumer = match (self.consumer_arn, &defaults.consumer_name) {
            (None, name) => name.clone().map(ConsumerId::Name),
            (Some(_), None) => return wrong("consumer_arn", "needs `mode: fan_out`"),
            (Some(arn), Some(_)) if is_consumer_of(&arn, &self.stream) => {
                Some(ConsumerId::Arn(arn))
            }
            (Some(_), Some(_)) => {
                return wrong(
                    "consumer_arn",
                    "expected this stream's ARN, then `/consumer/NAME:NUMBER`",
                );
            }
        };
        let start = self.start.unwrap_or(defaults.start);
        Ok(Target { stream: self.stream, access, start, consumer })
    }
}

/// The parts of a stream's ARN.
#[derive(Default)]
pub(crate) struct Arn<'a> {
    pub region: &'a str,
    pub account: &'a str,
    pub name: &'a str,
}

impl<'a> Arn<'a> {
    pub(crate) fn parse(text: &'a str) -> Option<Self> {
        match text.split(':').collect::<Vec<_>>()[..] {
            ["arn", _, "kinesis", region, account, resource] if is_name(account) => {
                Some(Self { region, account, name: resource.strip_prefix("stream/")? })
            }
            _ => None,
        }
    }
}

/// `stream` is a name or an ARN.
pub(crate) fn is_consumer_of(consumer_arn: &str, stream: &str) -> bool {
    consumer_arn.split_once("/consumer/").is_some_and(|(owner, consumer)| {
        (owner == stream || Arn::parse(owner).is_some_and(|arn| arn.name == stream))
            && consumer.split_once(':').is_some_and(|(name, n)| is_name(name) && is_name(n))
    })
}

/// Whether a stream or a consumer can be called this.
pub(crate) fn is_name(text: &str) -> bool {
    (1..=128).contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
}
