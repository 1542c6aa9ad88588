//! Parses the ISO 8601 text that `decode` produces for dates and times. Kafka Connect would hold
//! these values as logical types.

use jiff::civil::{Date, DateTime, Time};
use jiff::fmt::temporal::Pieces;
use shardgate_api::schema::TimeKind;

const EPOCH: DateTime = Date::constant(1970, 1, 1).at(0, 0, 0, 0);
pub(super) const NANOS_PER_MILLI: i128 = 1_000_000;

/// Returns the kind of time, and its nanoseconds since 1970 or since midnight. Text without an
/// offset is in UTC.
pub(super) fn read(text: &str) -> Option<(TimeKind, i128)> {
    // Require separators. The parser also accepts ISO 8601 without them, which a plain number could
    // match.
    match text.as_bytes() {
        [_, _, b':', ..] if !text.contains(['+', '-']) => {
            let time: Time = text.parse().ok()?;
            Some((TimeKind::Time, time.duration_since(Time::midnight()).as_nanos()))
        }
        [_, _, _, _, b'-', ..] if !text.contains(' ') => {
            let pieces =
                Pieces::parse(text).ok().filter(|all| all.time_zone_annotation().is_none())?;
            let time = pieces.date().to_datetime(pieces.time().unwrap_or(Time::midnight()));
            let ahead = pieces
                .to_numeric_offset()
                .map_or(0, |offset| offset.duration_since(jiff::tz::Offset::UTC).as_nanos());
            let kind = if pieces.time().is_some() { TimeKind::Timestamp } else { TimeKind::Date };
            Some((kind, time.duration_since(EPOCH).as_nanos() - ahead))
        }
        _ => None,
    }
}

/// Returns the number that Connect stores for the text: days for a date, otherwise milliseconds.
/// Returns `None` if the time is finer than a millisecond.
pub(super) fn as_count(text: &str) -> Option<i64> {
    let (kind, nanos) = read(text)?;
    let step = if kind == TimeKind::Date { 86_400_000 * NANOS_PER_MILLI } else { NANOS_PER_MILLI };
    (nanos % step == 0).then(|| i64::try_from(nanos / step).ok())?
}
