//! Points in time, as written in a source's `start` and `end` keys.

use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{ConfigError, Interval};
use crate::Error;

/// A time such as `2026-01-31T08:00:00Z` or `2h ago`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Moment(Form);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    At(Timestamp),
    Ago(Duration),
}

impl Moment {
    /// The current time, whenever the moment is resolved.
    pub const NOW: Self = Self(Form::Ago(Duration::ZERO));

    /// Parses the value of a `start` key. The value is one of the `named` values, in any letter
    /// case, or else a moment, which is passed to `at`.
    pub fn or_named<T: Copy>(
        text: &str,
        named: &[(&str, T)],
        at: impl FnOnce(Self) -> T,
    ) -> Result<T, ConfigError> {
        Self::parse("start", text, named, at)
    }

    fn parse<T: Copy>(
        what: &str,
        text: &str,
        named: &[(&str, T)],
        at: impl FnOnce(Self) -> T,
    ) -> Result<T, ConfigError> {
        let text = text.trim().to_lowercase();
        if let Some(interval) = text.strip_suffix("ago") {
            let ago = Interval::try_from(interval.to_owned()).map_err(ConfigError::new)?;
            return Ok(at(Self(Form::Ago(ago.0))));
        }
        if text.starts_with(|c: char| c.is_ascii_digit()) {
            let expected =
                "expected a time with its zone, such as `2026-01-31T08:00:00Z`, or `2h ago`";
            return Ok(at(Self(Form::At(text.parse().map_err(|_| ConfigError::new(expected))?))));
        }
        named.iter().find(|(name, _)| *name == text).map(|(_, value)| *value).ok_or_else(|| {
            let names = named.iter().map(|(name, _)| *name);
            let valid: Vec<_> = names.chain(["2h ago", "2026-01-31T08:00:00Z"]).collect();
            ConfigError::unknown(what, &text, &valid)
        })
    }

    /// Returns the absolute time, given that the current time is `now`. The result is never before
    /// 1970.
    pub fn resolve(self, now: Timestamp) -> Timestamp {
        let time = match self.0 {
            Form::At(time) => time,
            Form::Ago(ago) => now.checked_sub(ago).unwrap_or_default(),
        };
        time.max(Timestamp::UNIX_EPOCH)
    }
}

/// Parses a time or `now`.
impl std::str::FromStr for Moment {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        Self::parse("time", text, &[("now", Self::NOW)], |moment| moment)
    }
}

/// This text is stored as [`Start::setting`](crate::Start::setting).
impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Form::At(time) => time.fmt(f),
            Form::Ago(ago) => write!(f, "{ago:?} ago"),
        }
    }
}

/// The value of a source's `end` key: `now`, or a [`Moment`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub struct EndSetting(pub Moment);

impl TryFrom<String> for EndSetting {
    type Error = ConfigError;

    fn try_from(text: String) -> Result<Self, ConfigError> {
        text.parse().map(Self)
    }
}

impl EndSetting {
    /// Fails if the end is not after `start`, whatever the current time is. A fixed time cannot be
    /// compared with a relative one here, because a valid file would become invalid as time passes.
    pub fn check_start(self, start: Moment) -> Result<(), ConfigError> {
        let is_empty = match (start.0, self.0.0) {
            (Form::At(start), Form::At(end)) => end <= start,
            (Form::Ago(start), Form::Ago(end)) => end >= start,
            _ => false,
        };
        if is_empty {
            let message = "must be later than `start`, or nothing would be read";
            return Err(ConfigError::new(message).under("end"));
        }
        Ok(())
    }

    /// Fails if the end is not after `start`, the time that a new stream's start has resolved to.
    pub fn check_resolved_start(self, start: Timestamp, now: Timestamp) -> crate::Result<()> {
        let end = self.0.resolve(now);
        if end <= start {
            return Err(Error::fail(format!(
                "`end` is {end:.0} and `start` is {start:.0}, so nothing would be read. Set a later \
                 `end` or an earlier `start`"
            )));
        }
        Ok(())
    }
}

/// This text is stored, to notice when the key changes.
impl fmt::Display for EndSetting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == Moment::NOW { f.write_str("now") } else { self.0.fmt(f) }
    }
}
