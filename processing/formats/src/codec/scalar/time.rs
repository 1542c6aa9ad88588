//! Converts dates and times between ISO 8601 and counts since 1970 or since midnight.

use jiff::civil::{DateTime, Time, datetime};
use jiff::fmt::temporal::Pieces;
use jiff::{SignedDuration, Span};

pub(crate) use shardgate_api::schema::TimeUnit as Unit;

use super::Scalar;
use crate::codec::error::{CodecError, CodecResult};

/// Times are computed as civil times, because the range of `Timestamp` ends a day before
/// 9999-12-31. Many tables use that date for "never".
const EPOCH: DateTime = datetime(1970, 1, 1, 0, 0, 0, 0);
const SECOND: i128 = 1_000_000_000;
pub(crate) const DAY: i128 = 86_400 * SECOND;

/// Returns the length of the type's unit in nanoseconds, and the unit's name.
fn step(scalar: Scalar) -> Option<(i128, &'static str)> {
    match scalar {
        Scalar::Date => Some((DAY, "days")),
        Scalar::Time(unit) | Scalar::Timestamp(unit) | Scalar::LocalTimestamp(unit) => {
            Some(match unit {
                Unit::Millis => (1_000_000, "milliseconds"),
                Unit::Micros => (1000, "microseconds"),
                Unit::Nanos => (1, "nanoseconds"),
            })
        }
        _ => None,
    }
}

/// Formats a time. Returns `None` if `scalar` is not a time type, or the time is outside the years
/// 1 to 9999.
pub(crate) fn show(scalar: Scalar, count: i64) -> Option<String> {
    show_nanos(scalar, i128::from(count) * step(scalar)?.0)
}

pub(crate) fn show_nanos(scalar: Scalar, nanos: i128) -> Option<String> {
    let since = SignedDuration::new((nanos / SECOND).try_into().ok()?, (nanos % SECOND) as i32);
    let time = EPOCH.checked_add(since).ok().filter(|time| time.year() > 0)?;
    match scalar {
        Scalar::Date => Some(time.date().to_string()),
        Scalar::Time(_) => (0..DAY).contains(&nanos).then(|| time.time().to_string()),
        Scalar::Timestamp(_) => Some(format!("{time}Z")),
        _ => Some(time.to_string()),
    }
}

pub(crate) fn read(scalar: Scalar, text: &str) -> CodecResult<i64> {
    count(scalar, read_nanos(scalar, text)?)
}

/// The length of the type's unit in nanoseconds.
pub(crate) fn step_nanos(scalar: Scalar) -> i128 {
    step(scalar).map_or(1, |(nanos, _)| nanos)
}

/// Converts nanoseconds to the type's units, without rounding.
pub(crate) fn count(scalar: Scalar, nanos: i128) -> CodecResult<i64> {
    let (step, unit) = step(scalar).unwrap_or((1, ""));
    if nanos % step != 0 {
        return Err(CodecError::new(format!("is finer than the {unit} that its type counts")));
    }
    (nanos / step)
        .try_into()
        .map_err(|_| CodecError::new(format!("is too far from 1970 to count in {unit}")))
}

pub(crate) fn read_nanos(scalar: Scalar, text: &str) -> CodecResult<i128> {
    if text.contains(":60") {
        return Err(CodecError::new("is a leap second, which its type cannot hold"));
    }
    let nanos = || {
        let (time, offset) = match scalar {
            Scalar::Time(_) if text.contains(['+', '-']) => return None,
            Scalar::Time(_) => (EPOCH.date().to_datetime(text.parse().ok()?), None),
            _ => {
                let pieces = Pieces::parse(text).ok()?;
                let time = pieces.date().to_datetime(pieces.time().unwrap_or(Time::midnight()));
                (time, pieces.to_numeric_offset())
            }
        };
        let ahead = offset.map_or(0, |offset| i128::from(offset.seconds()) * SECOND);
        (offset.is_some() == matches!(scalar, Scalar::Timestamp(_)))
            .then(|| time.duration_since(EPOCH).as_nanos() - ahead)
    };
    nanos().ok_or_else(|| CodecError::new(format!("is not {}", scalar.form())))
}

pub(crate) fn show_duration(bytes: &[u8]) -> String {
    let part = |index: usize| bytes.as_chunks().0.get(index).copied().map_or(0, u32::from_le_bytes);
    format!("P{}M{}DT{}.{:03}S", part(0), part(1), part(2) / 1000, part(2) % 1000)
}

pub(crate) fn read_duration(text: &str) -> CodecResult<Vec<u8>> {
    let parts = || {
        let span: Span = text.parse().ok()?;
        let nanos =
            SignedDuration::try_from(span.years(0).months(0).weeks(0).days(0)).ok()?.as_nanos();
        let months = i128::from(span.get_years()) * 12 + i128::from(span.get_months());
        let days = i128::from(span.get_weeks()) * 7 + i128::from(span.get_days());
        let [a, b, c] = [months, days, nanos / 1_000_000].map(|part| u32::try_from(part).ok());
        (nanos % 1_000_000 == 0).then_some([a?, b?, c?].map(u32::to_le_bytes).concat())
    };
    parts().ok_or_else(|| CodecError::new(format!("is not {}", Scalar::Duration.form())))
}
