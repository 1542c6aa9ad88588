//! Implements the patterns of Java's `SimpleDateFormat` with jiff's `strftime`, in English and in
//! UTC.

use jiff::Timestamp;
use jiff::fmt::strtime::{self, BrokenDownTime};
use jiff::tz::Offset;
use shardgate_api::config::ConfigError;
use shardgate_api::{Error, Result};

pub(super) struct DateFormat {
    writing: String,
    reading: String,
}

impl DateFormat {
    pub(super) fn new(pattern: &str) -> Result<Self, ConfigError> {
        let (mut writing, mut reading) = (String::new(), String::new());
        let (mut chars, mut is_quoted) = (pattern.chars().peekable(), false);
        while let Some(next) = chars.next() {
            if next == '\'' && chars.next_if_eq(&'\'').is_none() {
                is_quoted = !is_quoted;
            } else if is_quoted || !next.is_ascii_alphabetic() {
                let literal = next.to_string().replace('%', "%%");
                writing += &literal;
                reading += &literal;
            } else {
                let count = 1 + std::iter::from_fn(|| chars.next_if_eq(&next)).count();
                let (write, read) = directives(next, count).ok_or_else(|| {
                    ConfigError::new(format!(
                        "`{}` is not supported; put other letters in single quotes, and use: yyyy yy \
                         M MM MMM MMMM d dd DDD EEE EEEE H HH h hh a m mm s ss SSS X XX XXX Z z",
                        next.to_string().repeat(count.min(9))
                    ))
                })?;
                writing += write;
                reading += read;
            }
        }
        if is_quoted {
            return Err(ConfigError::new("a single quote is never closed"));
        }
        Ok(Self { writing, reading })
    }

    pub(super) fn write(&self, millis: i64) -> Result<String> {
        let time = Timestamp::from_millisecond(millis)
            .and_then(|time| strtime::format(&self.writing, time));
        time.map_err(|_| Error::reject("the time is out of range"))
    }

    /// Parses a time. As in Java, text after the pattern is ignored, and missing fields default to
    /// those of the Unix epoch.
    pub(super) fn read(&self, text: &str) -> Result<i64> {
        let mismatch = || Error::reject("the string is not a time that matches `format`");
        let (mut pieces, mut text) = (self.reading.split(ZONE), text.to_owned());
        let mut pattern = pieces.next().unwrap_or_default().to_owned();
        for after in pieces {
            let (_, at) = BrokenDownTime::parse_prefix(&pattern, &text).map_err(|_| mismatch())?;
            let (offset, length) = text.get(at..).and_then(zone).ok_or_else(mismatch)?;
            text.replace_range(at..at + length, &offset);
            pattern.extend(["%z", after]);
        }
        let (time, _) = BrokenDownTime::parse_prefix(&pattern, &text).map_err(|_| mismatch())?;
        millis(time).map_err(|_| mismatch())
    }
}

/// A placeholder for the time zone in a parsing pattern. Each jiff directive parses only one
/// spelling of a zone.
const ZONE: &str = "\0";

/// Returns the formatting and parsing directives for `letter` repeated `count` times.
fn directives(letter: char, count: usize) -> Option<(&'static str, &'static str)> {
    let both = match (letter, count) {
        ('X', 1..=3) => return Some(("Z", ZONE)),
        ('Z', _) => return Some(("+0000", ZONE)),
        ('z', 1..=3) => return Some(("UTC", ZONE)),
        ('y', 2) => "%y",
        ('y', 1..=4) => "%Y",
        ('M', 1) => "%-m",
        ('M', 2) => "%m",
        ('M', 3) => "%b",
        ('M', _) => "%B",
        ('d', 1) => "%-d",
        ('d', 2) => "%d",
        ('D', 3) => "%j",
        ('E', 1..=3) => "%a",
        ('E', _) => "%A",
        ('H', 1) => "%-H",
        ('H', 2) => "%H",
        ('h', 1) => "%-I",
        ('h', 2) => "%I",
        ('a', _) => "%p",
        ('m', 1) => "%-M",
        ('m', 2) => "%M",
        ('s', 1) => "%-S",
        ('s', 2) => "%S",
        ('S', 3) => "%3f",
        _ => return None,
    };
    Some((both, both))
}

/// Parses the offset at the start of `text`. Returns the offset as `+hhmm`, and its length in
/// `text`.
fn zone(text: &str) -> Option<(String, usize)> {
    let name =
        ["UTC", "GMT", "Z"].into_iter().find(|name| text.starts_with(name)).unwrap_or_default();
    let Some(digits) = text[name.len()..].strip_prefix(['+', '-']) else {
        return (!name.is_empty()).then(|| ("+0000".into(), name.len()));
    };
    let length = digits.bytes().take(5).take_while(|c| c.is_ascii_digit() || *c == b':').count();
    let offset = &text[name.len()..][..=length];
    Some((format!("{:0<5}", offset.replace(':', "")), name.len() + offset.len()))
}

fn millis(mut time: BrokenDownTime) -> Result<i64, jiff::Error> {
    time.set_year(time.year().or(Some(1970)))?;
    time.set_weekday(None);
    if time.day_of_year().is_none() {
        time.set_month(time.month().or(Some(1)))?;
        time.set_day(time.day().or(Some(1)))?;
    }
    time.set_offset(time.offset().or(Some(Offset::UTC)));
    time.set_hour(time.hour().or(Some(0)))?;
    time.set_minute(time.minute().or(Some(0)))?;
    time.set_second(time.second().or(Some(0)))?;
    Ok(time.to_timestamp()?.as_millisecond())
}
