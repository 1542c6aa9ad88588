//! Parses the `start` setting, and resolves it to a position.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::Start;
use shardgate_api::config::{ConfigError, Moment};

use crate::position::Position;

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub(crate) enum StartSetting {
    #[default]
    TrimHorizon,
    Latest,
    At(Moment),
    Stored,
}

impl TryFrom<String> for StartSetting {
    type Error = ConfigError;

    fn try_from(text: String) -> Result<Self, ConfigError> {
        let named = [
            ("trim_horizon", Self::TrimHorizon),
            ("latest", Self::Latest),
            ("stored", Self::Stored),
        ];
        Moment::or_named(&text, &named, Self::At)
    }
}

impl StartSetting {
    pub(crate) fn moment(self) -> Option<Moment> {
        match self {
            Self::Latest => Some(Moment::NOW),
            Self::At(moment) => Some(moment),
            Self::TrimHorizon | Self::Stored => None,
        }
    }

    /// Resolves `latest` and relative times to a fixed time. Kinesis would evaluate LATEST again on
    /// each request.
    pub(crate) fn pin(&self, stream: &str, now: Timestamp) -> Start<Position> {
        let (setting, time) = match *self {
            Self::TrimHorizon => ("trim_horizon".to_owned(), None),
            Self::Stored => ("stored".to_owned(), None),
            Self::Latest => ("latest".to_owned(), Some(now)),
            Self::At(moment) => (moment.to_string(), Some(moment.resolve(now))),
        };
        // Arrival times have millisecond precision. A finer start would skip records in the same
        // millisecond.
        let time = time.and_then(|time| Timestamp::from_millisecond(time.as_millisecond()).ok());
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
        Ok(StartSetting::try_from(text.to_owned())
            .map_err(|error| error.to_string())?
            .pin("s", now)
            .position)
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
