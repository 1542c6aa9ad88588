//! Numbers that are known to be times. JSON text loses that information, so the record carries it
//! to the sink.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::SignedDuration;
use jiff::civil::DateTime;
use serde::{Deserialize, Serialize};

use crate::json::{Json, Number};

const EPOCH: DateTime = jiff::civil::datetime(1970, 1, 1, 0, 0, 0, 0);
const MILLIS_PER_DAY: i64 = 86_400_000;

/// What a number counts, as in Kafka Connect's logical types.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TimeKind {
    /// Days since 1970.
    Date,
    /// Milliseconds since midnight.
    Time,
    /// Milliseconds since 1970.
    Timestamp,
}

impl TimeKind {
    /// The time in ISO 8601, if it lies in the years 1 to 9999.
    pub fn to_text(self, count: i64) -> Option<String> {
        let millis = if self == Self::Date { count.checked_mul(MILLIS_PER_DAY)? } else { count };
        let time = EPOCH.checked_add(SignedDuration::from_millis(millis)).ok()?;
        (time.year() > 0).then(|| match self {
            Self::Date => time.date().to_string(),
            Self::Time => time.time().to_string(),
            Self::Timestamp => format!("{time}Z"),
        })
    }
}

/// The top-level fields of a value that are known to be times, by name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TimeFields(Option<Arc<BTreeMap<String, TimeKind>>>);

impl TimeFields {
    pub(crate) fn of(json: &Json) -> Self {
        let Json::Object(fields) = json else { return Self(None) };
        let mut times = BTreeMap::new();
        for (name, value) in fields.iter() {
            if let Json::Number(number) = value
                && let Some((_, kind)) = number.as_time()
            {
                times.insert(name.to_string(), kind);
            }
        }
        Self((!times.is_empty()).then(|| Arc::new(times)))
    }

    /// Whether no field is known to be a time.
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// What the field `name` counts, if it is a time.
    pub fn get(&self, name: &str) -> Option<TimeKind> {
        self.0.as_ref()?.get(name).copied()
    }

    /// Marks these fields as times again, in a value that was parsed from text.
    pub fn restore(&self, json: &mut Json) {
        let (Some(times), Json::Object(fields)) = (&self.0, json) else { return };
        for (name, kind) in times.iter() {
            if let Some(Json::Number(number)) = fields.get(name)
                && let Some(count) = number.as_i64()
            {
                fields.insert(name.as_str(), Json::from(Number::time(count, *kind)));
            }
        }
    }
}
