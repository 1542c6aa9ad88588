//! A point in time, as written in a source's `start` key.

use std::fmt;
use std::time::Duration;

use jiff::Timestamp;

use super::{ConfigError, Interval};

/// A time such as `2026-01-31T08:00:00Z` or `2h ago`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Moment(Form);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    At(Timestamp),
    Ago(Duration),
}

impl Moment {
    /// Parses the value of a `start` key. The value is one of the `named` values, in any letter
    /// case, or else a moment, which is passed to `at`.
    pub fn or_named<T: Copy>(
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
            ConfigError::unknown("start", &text, &valid)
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

/// This text is stored as [`Start::setting`](crate::Start::setting).
impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Form::At(time) => time.fmt(f),
            Form::Ago(ago) => write!(f, "{ago:?} ago"),
        }
    }
}
