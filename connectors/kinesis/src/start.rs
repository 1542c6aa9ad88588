//! The `start` setting.

use std::time::Duration;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::Start;
use shardgate_api::config::{ConfigError, Interval};

use crate::position::Position;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub(crate) enum StartSetting {
    #[default]
    TrimHorizon,
    Latest,
    At(Timestamp),
    Ago(Duration),
    Stored,
}

impl TryFrom<String> for StartSetting {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let text = text.trim().to_lowercase();
        if let Some(interval) = text.strip_suffix("ago") {
            return Ok(Self::Ago(Interval::try_from(interval.to_owned())?.0));
        }
        if text.starts_with(|c: char| c.is_ascii_digit()) {
            let expected =
                "expected a time with its zone, such as `2026-01-31T08:00:00Z`, or `2h ago`";
            return text.parse().map(Self::At).map_err(|_| expected.to_owned());
        }
        match text.as_str() {
            "trim_horizon" => Ok(Self::TrimHorizon),
            "latest" => Ok(Self::Latest),
            "stored" => Ok(Self::Stored),
            other => {
                let valid = ["trim_horizon", "latest", "stored", "2h ago", "2026-01-31T08:00:00Z"];
                Err(ConfigError::unknown("start", other, &valid).to_string())
            }
        }
    }
}

impl StartSetting {
    /// Kinesis works out LATEST anew at each request, so every moving start becomes a fixed time.
    pub(crate) fn pin(&self, stream: &str, now: Timestamp) -> Start<Position> {
        let (setting, time) = match *self {
            Self::TrimHorizon => ("trim_horizon".to_owned(), None),
            Self::Stored => ("stored".to_owned(), None),
            Self::Latest => ("latest".to_owned(), Some(now)),
            Self::At(time) => (time.to_string(), Some(time)),
            Self::Ago(ago) => {
                (format!("{ago:?} ago"), Some(now.checked_sub(ago).unwrap_or_default()))
            }
        };
        // Arrival times have milliseconds. Anything finer would skip records of the same one.
        let time =
            time.and_then(|time| Timestamp::from_millisecond(time.as_millisecond().max(0)).ok());
        let mut start = Start::new(stream, setting, time.map(Position::At));
        start.needs_stored = *self == Self::Stored;
        start
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pinned(text: &str) -> Result<Option<Position>, String> {
        let now = "2026-01-31T10:00:00.1239Z".parse().unwrap();
        Ok(StartSetting::try_from(text.to_owned())?.pin("s", now).position)
    }

    #[test]
    fn every_start_but_the_horizon_is_pinned_to_a_time() {
        let at = |time: &str| Ok(Some(Position::At(time.parse().unwrap())));
        assert_eq!(pinned("TRIM_HORIZON"), Ok(None));
        assert_eq!(pinned("Latest"), at("2026-01-31T10:00:00.123Z"));
        assert_eq!(pinned("2h ago"), at("2026-01-31T08:00:00.123Z"));
        assert_eq!(pinned("2026-01-31 09:00:00+01:00"), at("2026-01-31T08:00:00Z"));
        assert_eq!(pinned("999999d ago"), at("1970-01-01T00:00:00Z"));
    }

    #[test]
    fn a_time_without_a_zone_is_not_guessed() {
        assert!(pinned("2026-01-31 08:00").unwrap_err().contains("zone"));
        assert!(pinned("lastest").unwrap_err().contains("did you mean `latest`"));
    }
}
