//! Converts Debezium's dates, times and intervals to ISO 8601.

use shardgate_api::json::Json;
use shardgate_api::schema::{Schema, TimeUnit, Type};

use super::logical::whole;

const SECOND: i128 = 1_000_000_000;

/// PostgreSQL's infinities arrive as counts beyond these, which no database's dates reach.
const INFINITE_DAYS: i64 = 2_146_000_000;
const INFINITE_COUNT: i64 = 9_223_372_036_800_000_000;

/// A count of the new type's units.
pub(super) fn count(json: &Json, _: &Schema, kind: &Type) -> Option<Json> {
    let (count, limit) =
        (whole(json)?, if *kind == Type::Date { INFINITE_DAYS } else { INFINITE_COUNT });
    Some(match count {
        _ if count >= limit => "infinity".into(),
        _ if count <= -limit => "-infinity".into(),
        _ => kind.time_text(count)?.into(),
    })
}

/// Debezium marks these as UTC, although the column has no time zone.
pub(super) fn without_zone(json: &Json, _: &Schema, _: &Type) -> Option<Json> {
    Some(json.as_str()?.trim_end_matches('Z').into())
}

pub(super) fn duration(json: &Json, unit: TimeUnit) -> Option<Json> {
    let Json::Number(number) = json else { return None };
    let count = number.as_i64().unwrap_or_else(|| number.as_f64().round() as i64);
    Some(format!("PT{}", hours_and_less(i128::from(count) * unit.nanos())).into())
}

fn hours_and_less(nanos: i128) -> String {
    let (sign, seconds) = (if nanos < 0 { "-" } else { "" }, nanos.abs() / SECOND);
    let rest = format!("{}.{:09}", seconds % 60, nanos.abs() % SECOND);
    let rest = rest.trim_end_matches('0').trim_end_matches('.');
    format!("{sign}{}H{sign}{}M{sign}{rest}S", seconds / 3600, seconds / 60 % 60)
}

/// A struct with a field for each part, from `time.precision.mode=structured`.
pub(super) fn structured(json: &Json, _: &Schema, kind: &Type) -> Option<Json> {
    match json.get("specialValue").and_then(Json::as_str) {
        Some("POSITIVE_INFINITY") => return Some("infinity".into()),
        Some("NEGATIVE_INFINITY") => return Some("-infinity".into()),
        _ => {}
    }
    let part = |name| json.get(name).and_then(whole);
    let nanos = |names: [&'static str; 3]| {
        let [hours, minutes, seconds] = names.map(|name| i128::from(part(name).unwrap_or(0)));
        ((hours * 60 + minutes) * 60 + seconds) * SECOND + i128::from(part("nanos").unwrap_or(0))
    };
    let date = || {
        let year = part("year")?;
        let year =
            if (0..10_000).contains(&year) { format!("{year:04}") } else { format!("{year:+05}") };
        Some(format!("{year}-{:02}-{:02}", part("month")?, part("day")?))
    };
    let clock = || {
        Type::Time(TimeUnit::Nanos).time_text(nanos(["hour", "minute", "second"]).try_into().ok()?)
    };
    let offset = || {
        let seconds = part("offsetSeconds")?;
        let clock =
            Type::Time(TimeUnit::Millis).time_text(seconds.checked_abs()?.checked_mul(1000)?)?;
        Some(format!(
            "{}{}",
            if seconds < 0 { '-' } else { '+' },
            clock.strip_suffix(":00").unwrap_or(&clock)
        ))
    };
    let text = match kind {
        Type::Date => date()?,
        Type::Time(_) => clock()?,
        Type::ZonedTime => clock()? + &offset()?,
        Type::LocalTimestamp(_) => format!("{}T{}", date()?, clock()?),
        Type::Timestamp(_) => format!("{}T{}{}", date()?, clock()?, offset()?),
        _ => {
            let [years, months, days] =
                ["years", "months", "days"].map(|name| part(name).unwrap_or(0));
            format!(
                "P{years}Y{months}M{days}DT{}",
                hours_and_less(nanos(["hours", "minutes", "seconds"]))
            )
        }
    };
    Some(text.into())
}
