//! Validates the text for a date or time column, so that the server never has to guess its meaning.
//! No I/O.

use std::borrow::Cow;

use shardgate_api::Timestamp;

/// The type of a date or time column.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum TimeType {
    Date,
    /// With or without a time zone.
    Time {
        has_zone: bool,
    },
    Timestamp {
        has_zone: bool,
    },
    Interval,
}

const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];
const DAYS: [&str; 7] =
    ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];

/// Other words, such as `now`, `tomorrow` or `CST`, depend on the server's clock or settings.
const PLAIN_WORDS: [&str; 8] = ["t", "z", "utc", "gmt", "am", "pm", "ad", "bc"];

impl TimeType {
    /// The type that has this output function in the catalog.
    pub(crate) fn of_output(function: &str) -> Option<Self> {
        Some(match function {
            "date_out" => Self::Date,
            "time_out" => Self::Time { has_zone: false },
            "timetz_out" => Self::Time { has_zone: true },
            "timestamp_out" => Self::Timestamp { has_zone: false },
            "timestamptz_out" => Self::Timestamp { has_zone: true },
            "interval_out" => Self::Interval,
            _ => return None,
        })
    }

    /// Returns the text to send in a session whose time zone is UTC. An error completes a sentence
    /// that begins with "the field".
    pub(crate) fn check<'a>(self, text: &'a str) -> Result<Cow<'a, str>, &'static str> {
        let trimmed = text.trim();
        if trimmed.bytes().all(|byte| byte.is_ascii_digit() || b"+-.eE".contains(&byte))
            && trimmed.parse::<f64>().is_ok()
        {
            return Err(match self {
                Self::Interval => {
                    "is a bare number, whose unit an interval column cannot know. Write one such as `90 seconds`"
                }
                _ => {
                    "is a bare number, whose unit a date or time column cannot know. Convert it to text with `timestamp_converter`, or with jq's `todate`"
                }
            });
        }
        if self == Self::Interval
            || trimmed.trim_start_matches(['+', '-']).eq_ignore_ascii_case("infinity")
        {
            return Ok(text.into());
        }
        // The name of a zone, such as `Europe/Oslo`, has one meaning.
        let is_zone_name = |word: &str| {
            word.contains('/')
                && word.starts_with(char::is_alphabetic)
                && !word.contains(|c: char| c.is_ascii_digit())
        };
        let (rest, has_zone_name) = match trimmed.rsplit_once(' ') {
            Some((rest, last)) if is_zone_name(last) => (rest, true),
            _ => (trimmed, false),
        };
        let words = || rest.split(|c: char| !c.is_alphabetic()).filter(|word| !word.is_empty());
        let is_plain =
            |word: &str| PLAIN_WORDS.iter().any(|plain| plain.eq_ignore_ascii_case(word));
        if !words()
            .all(|word| is_plain(word) || abbreviates(word, &MONTHS) || abbreviates(word, &DAYS))
        {
            return Err(
                "has a word whose meaning depends on the server. Write a time such as 2026-01-31T08:00:00+01:00",
            );
        }
        let lower = rest.to_ascii_lowercase();
        let mut after_zone =
            ["gmt", "utc"].iter().filter_map(|zone| Some(lower.split_once(zone)?.1));
        if after_zone.any(|offset| {
            offset.starts_with(['+', '-']) && offset.contains(|c| matches!(c, '1'..='9'))
        }) {
            return Err(
                "has an offset after GMT or UTC, whose sign the server would reverse. Write a time such as 2026-01-31T08:00:00+01:00",
            );
        }
        let is_date_clear = || {
            let mut numbers = rest.split(|c: char| !c.is_ascii_digit());
            numbers.clone().next().is_some_and(|year| year.len() >= 4)
                || words().any(|word| abbreviates(word, &MONTHS))
                    && numbers.any(|year| year.len() == 4)
        };
        if !matches!(self, Self::Time { .. }) && !is_date_clear() {
            return Err(
                "has a date whose order depends on the server. Write one such as 2026-01-31",
            );
        }
        match self {
            // The server would drop the zone without converting.
            Self::Timestamp { has_zone: false } if has_zone_name || has_offset(rest) => {
                match trimmed.parse::<Timestamp>() {
                    Ok(time) => Ok(time.to_string().into()),
                    Err(_) => Err(
                        "has a time zone that its column would drop. Write a time such as 2026-01-31T08:00:00+01:00, which is converted to UTC",
                    ),
                }
            }
            Self::Time { has_zone: false } if has_zone_name || has_offset(rest) => {
                Err("has a time zone that its column would drop. Give the time in UTC")
            }
            _ => Ok(text.into()),
        }
    }
}

fn abbreviates(word: &str, names: &[&str]) -> bool {
    word.len() >= 3
        && names.iter().any(|name| {
            name.get(..word.len()).is_some_and(|start| start.eq_ignore_ascii_case(word))
        })
}

/// Whether the time of day is followed by an offset other than zero.
fn has_offset(text: &str) -> bool {
    let is_start_of_time = |pair: &[u8]| matches!(pair, [b'0'..=b'9', b':' | b'T' | b't' | b' ']);
    let time = text.as_bytes().windows(2).position(is_start_of_time).map_or("", |at| &text[at..]);
    time.split_once(['+', '-'])
        .is_some_and(|(_, offset)| offset.contains(|c| matches!(c, '1'..='9')))
}
