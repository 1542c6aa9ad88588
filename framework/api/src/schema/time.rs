//! Converts a time from a count of units to text.

use jiff::SignedDuration;
use jiff::civil::{DateTime, datetime};
use serde::{Deserialize, Serialize};

use super::{Schema, Type};
use crate::json::{Json, Number};

const EPOCH: DateTime = datetime(1970, 1, 1, 0, 0, 0, 0);
const NANOS_PER_DAY: i128 = 86_400_000_000_000;

/// The calendar repeats after 400 years.
const DAYS_PER_CYCLE: i128 = 146_097;

/// What a time counts when it is a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TimeUnit {
    /// Milliseconds.
    Millis,
    /// Microseconds.
    Micros,
    /// Nanoseconds.
    Nanos,
}

impl TimeUnit {
    /// The unit's length in nanoseconds.
    pub fn nanos(self) -> i128 {
        match self {
            Self::Millis => 1_000_000,
            Self::Micros => 1000,
            Self::Nanos => 1,
        }
    }
}

/// What a [`Number`] counts, as in Kafka Connect's logical types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeKind {
    /// Days since 1970.
    Date,
    /// Milliseconds since midnight.
    Time,
    /// Milliseconds since 1970.
    Timestamp,
}

impl From<TimeKind> for Type {
    fn from(kind: TimeKind) -> Self {
        match kind {
            TimeKind::Date => Self::Date,
            TimeKind::Time => Self::Time(TimeUnit::Millis),
            TimeKind::Timestamp => Self::Timestamp(TimeUnit::Millis),
        }
    }
}

impl Type {
    /// The ISO 8601 text for a count of this type's units, or `None` if this type has no unit.
    ///
    /// A year outside 0 to 9999 has a sign, as in `+12026-01-31`, and the year 0 is 1 BC. A time of
    /// day may have 24 hours or more, or be negative.
    pub fn time_text(&self, count: i64) -> Option<String> {
        let count = i128::from(count);
        Some(match self {
            Self::Date => date_text(count),
            Self::Time(unit) => clock_text(count * unit.nanos()),
            Self::Timestamp(unit) | Self::LocalTimestamp(unit) => {
                let nanos = count * unit.nanos();
                let date = date_text(nanos.div_euclid(NANOS_PER_DAY));
                let zone = if matches!(self, Self::Timestamp(_)) { "Z" } else { "" };
                format!("{date}T{}{zone}", clock_text(nanos.rem_euclid(NANOS_PER_DAY)))
            }
            _ => return None,
        })
    }
}

fn date_text(days: i128) -> String {
    let hours = days.rem_euclid(DAYS_PER_CYCLE) as i64 * 24;
    let date = EPOCH + SignedDuration::from_hours(hours);
    let year = i128::from(date.year()) + days.div_euclid(DAYS_PER_CYCLE) * 400;
    let sign = match year {
        ..0 => "-",
        0..10_000 => "",
        _ => "+",
    };
    format!("{sign}{:04}-{:02}-{:02}", year.abs(), date.month(), date.day())
}

fn clock_text(nanos: i128) -> String {
    let sign = if nanos < 0 { "-" } else { "" };
    let (seconds, fraction) = (nanos.abs() / 1_000_000_000, nanos.abs() % 1_000_000_000);
    let (hours, minutes) = (seconds / 3600, seconds / 60 % 60);
    let text = format!("{sign}{hours:02}:{minutes:02}:{:02}.{fraction:09}", seconds % 60);
    text.trim_end_matches('0').trim_end_matches('.').to_owned()
}

impl Schema {
    /// In a value that was parsed from text, marks the top-level numbers that are Kafka Connect's
    /// times. See [`Number::time`].
    pub fn mark_times(&self, json: &mut Json) {
        let Json::Object(object) = json else { return };
        for (name, field) in self.fields() {
            let kinds = [TimeKind::Date, TimeKind::Time, TimeKind::Timestamp];
            if let Some(kind) = kinds.into_iter().find(|kind| Type::from(*kind) == *field.kind())
                && let Some(Json::Number(number)) = object.get(name)
                && let Some(count) = number.as_i64()
            {
                object.insert(&**name, Number::time(count, kind));
            }
        }
    }
}
