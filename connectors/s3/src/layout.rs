//! Chooses the folder that a record goes to. A record's text is escaped, so it always stays within one
//! path segment.

use std::fmt::Write;
use std::sync::Arc;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::{self, ConfigError, Template};
use shardgate_api::json::Json;
use shardgate_api::schema::{Schema, TimeUnit, Type};
use shardgate_api::{Payload, Record};

/// Most file systems allow 255 bytes for a name. S3 allows 1,024 bytes for a key, including its
/// prefix.
const MAX_PART_BYTES: usize = 255;
const MAX_PATH_BYTES: usize = 500;

const TIME_PARTS: [(&str, &str); 6] = [
    ("date", "%F"),
    ("year", "%Y"),
    ("month", "%m"),
    ("day", "%d"),
    ("hour", "%H"),
    ("minute", "%M"),
];

/// The folder name that query engines read as null.
const NULL_FOLDER: &str = "__HIVE_DEFAULT_PARTITION__";

/// A number below this is no time in milliseconds after 1973, and probably counts seconds.
const FIRST_MILLIS: i64 = 100_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Clock {
    /// The record's timestamp.
    Record,
    /// The worker's clock, when the record is written.
    Wall,
}

pub(crate) struct Layout {
    template: Template,
    /// The placeholders that begin with `field:` or `header:`.
    lookups: Vec<String>,
    zone: TimeZone,
    time_field: Option<String>,
    clock: Clock,
}

/// All that a record's folder depends on.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Place {
    topic: Arc<str>,
    /// Minutes since 1970.
    minute: i64,
    /// The value of each lookup. `None` for null.
    values: Vec<Option<String>>,
}

impl Place {
    pub(crate) fn text_bytes(&self) -> usize {
        self.topic.len() + self.values.iter().flatten().map(String::len).sum::<usize>()
    }
}

impl Layout {
    pub(crate) fn new(
        path: Option<&str>,
        zone: Option<&str>,
        time_field: Option<String>,
        clock: Option<Clock>,
    ) -> Result<Self, ConfigError> {
        if time_field.is_some() && clock.is_some() {
            return Err(
                ConfigError::new("does not go with `time_field`; remove one").under("clock")
            );
        }
        let zone = TimeZone::get(zone.unwrap_or("UTC").trim()).map_err(|_| {
            ConfigError::new("expected a time zone such as `UTC` or `Europe/Oslo`")
                .under("timezone")
        })?;
        let template: Template = config::parse(&path.unwrap_or("{topic}/{date}").into())?;
        let names = TIME_PARTS.map(|(name, _)| name).into_iter().chain(["topic"]);
        let lookups = template.lookups_beside(names).map_err(|error| error.under("path"))?;
        let clock = clock.unwrap_or(Clock::Record);
        let layout = Self { template, lookups, zone, time_field, clock };
        let values = vec![Some("value".into()); layout.lookups.len()];
        layout
            .folder(&Place { topic: "topic".into(), minute: 0, values })
            .map_err(|error| error.under("path"))?;
        Ok(layout)
    }

    /// `now` is in milliseconds. The error is the reason to reject the record.
    pub(crate) fn place(&self, record: &Record, now: i64) -> Result<Place, String> {
        let mut value = None;
        let mut field = |path: &str| {
            let value = value.get_or_insert_with(|| record.value.clone().map(Payload::from));
            let json = value
                .as_mut()
                .ok_or("it is a tombstone")?
                .json()
                .map_err(|error| error.to_string())?;
            let found = json.get(path).or_else(|| path.split('.').try_fold(json, Json::get));
            let schema = record.annotations.value_schema().and_then(|all| {
                all.field(path).or_else(|| path.split('.').try_fold(all, Schema::field))
            });
            Ok::<_, String>((
                found.cloned().unwrap_or_default(),
                schema.map_or(&Type::Unknown, Schema::kind),
            ))
        };
        let time = match (&self.time_field, self.clock) {
            (Some(name), _) => field(name).and_then(|(json, kind)| {
                self.millis(&json, kind).ok_or_else(|| match json {
                    Json::Null => format!("the field {name:?} is missing or null, and must be a time"),
                    _ => format!(
                        "the field {name:?} is neither text in ISO 8601 nor a number of milliseconds (not seconds or microseconds). \
                         Convert it with `timestamp_converter`"
                    ),
                })
            })?,
            (None, Clock::Record) => record.timestamp.unwrap_or(now),
            (None, Clock::Wall) => now,
        };
        let mut values = Vec::new();
        for lookup in &self.lookups {
            values.push(match lookup.split_once(':').unwrap_or_default() {
                ("header", name) => {
                    let header = record.headers.iter().rfind(|header| *header.name == *name);
                    header.and_then(|header| {
                        Some(String::from_utf8_lossy(header.value.as_ref()?).into_owned())
                    })
                }
                (_, name) => match field(name)?.0 {
                    Json::Null => None,
                    Json::String(text) => Some(text.to_string()),
                    json @ (Json::Bool(_) | Json::Number(_)) => Some(json.to_string()),
                    other => {
                        return Err(format!(
                            "the field {name:?} is {}, which names no folder",
                            other.kind()
                        ));
                    }
                },
            });
        }
        Ok(Place {
            topic: record.topic.clone().unwrap_or_default(),
            minute: time.div_euclid(60_000),
            values,
        })
    }

    /// Text without an offset is a time in the layout's zone.
    fn millis(&self, json: &Json, kind: &Type) -> Option<i64> {
        let text = match json {
            Json::String(text) => text.to_string(),
            Json::Number(number) => {
                let count = number.as_i64()?;
                let assumed = || {
                    Type::Timestamp(TimeUnit::Millis)
                        .time_text(count)
                        .filter(|_| count >= FIRST_MILLIS)
                };
                kind.time_text(count).or_else(assumed)?
            }
            _ => return None,
        };
        let local = || self.zone.to_timestamp(text.parse::<DateTime>().ok()?).ok();
        text.parse().ok().or_else(local).map(Timestamp::as_millisecond)
    }

    /// Returns the folder, which is empty or ends in `/`.
    pub(crate) fn folder(&self, place: &Place) -> Result<String, ConfigError> {
        let time = Timestamp::from_second(place.minute * 60).map_err(|_| {
            ConfigError::new("its timestamp is out of range. A timestamp counts milliseconds")
        })?;
        let (time, topic) = (self.zone.to_datetime(time), &*place.topic);
        let times = TIME_PARTS.map(|(name, format)| (name, time.strftime(format).to_string()));
        let looked_up = self.lookups.iter().zip(&place.values).map(|(name, value)| {
            (
                &**name,
                value
                    .as_deref()
                    .filter(|value| !value.is_empty())
                    .map_or(NULL_FOLDER.into(), escape),
            )
        });
        let values: Vec<_> =
            times.into_iter().chain([("topic", escape(topic))]).chain(looked_up).collect();
        let rendered = self.template.render(&values)?;
        let mut folder = String::new();
        for part in rendered.split('/').filter(|part| !part.is_empty()) {
            // On its own, that name would hide the folder.
            let part = if part == NULL_FOLDER { "%5F_HIVE_DEFAULT_PARTITION__" } else { part };
            check_part(part)?;
            if part.starts_with(['_', '.']) {
                return Err(ConfigError::new(
                    "a folder that starts with `_` or `.` would be hidden",
                ));
            }
            folder.extend([part, "/"]);
        }
        if folder.len() > MAX_PATH_BYTES {
            return Err(ConfigError::new(format!(
                "the path would be longer than {MAX_PATH_BYTES} bytes"
            )));
        }
        Ok(folder)
    }
}

pub(crate) fn check_part(part: &str) -> Result<(), ConfigError> {
    if part.len() > MAX_PART_BYTES {
        return Err(ConfigError::new(format!(
            "a folder's name would be longer than {MAX_PART_BYTES} bytes"
        )));
    }
    if ["", ".", ".."].contains(&part)
        || part.contains(|c: char| c.is_control() || "\\#?".contains(c))
    {
        return Err(ConfigError::new(
            "a folder's name cannot be empty, `.` or `..`, or hold `\\`, `#`, `?` or a control character",
        ));
    }
    Ok(())
}

/// Percent-encodes a text, so that different texts get different folders. A leading `_` or `.` is
/// encoded too, because it would hide the folder.
fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for (index, byte) in text.bytes().enumerate() {
        if byte.is_ascii_alphanumeric() || byte == b'-' || index > 0 && b"_.".contains(&byte) {
            escaped.push(byte.into());
        } else {
            let _ = write!(escaped, "%{byte:02X}");
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout(template: &str) -> Result<Layout, ConfigError> {
        Layout::new(Some(template), None, None, None)
    }

    fn folder_of(
        layout: &Layout,
        topic: &str,
        time: i64,
        value: &'static str,
    ) -> Result<String, String> {
        let mut record = Record::new(None, Some(value.into()));
        (record.topic, record.timestamp) = (Some(topic.into()), Some(time));
        layout.folder(&layout.place(&record, 0)?).map_err(|error| error.to_string())
    }

    #[test]
    fn fields_and_a_time_field_choose_the_folder_in_the_time_zone() {
        let path = Some("city={field:to.city}/{date}/{hour}");
        let layout = Layout::new(path, Some("America/New_York"), Some("at".into()), None).unwrap();
        for (value, expected) in [
            (
                r#"{"to":{"city":"../a b"},"at":"2026-07-01T02:00:00Z"}"#,
                Ok("city=%2E.%2Fa%20b/2026-06-30/22/"),
            ),
            (r#"{"to":{"city":7},"at":1769846400000}"#, Ok("city=7/2026-01-31/03/")),
            (
                r#"{"at":"2026-01-31 08:00:00"}"#,
                Ok("city=__HIVE_DEFAULT_PARTITION__/2026-01-31/08/"),
            ),
            (r#"{"at":1769846400}"#, Err("not seconds")),
            (r#"{"to":{"city":[]},"at":"2026-01-31"}"#, Err("names no folder")),
        ] {
            match (folder_of(&layout, "t", 0, value), expected) {
                (Err(reason), Err(part)) => assert!(reason.contains(part), "{reason}"),
                (found, expected) => assert_eq!(found.as_deref().ok(), expected.ok()),
            }
        }
    }

    #[test]
    fn a_topic_stays_one_visible_folder() {
        let layout = layout("/{topic}/day={date}/{hour}{minute}/").unwrap();
        for (topic, folder) in [
            ("a.b_c", "a.b_c"),
            ("../../x", "%2E.%2F..%2Fx"),
            ("_shardgate", "%5Fshardgate"),
            ("é\0%", "%C3%A9%00%25"),
        ] {
            assert_eq!(
                folder_of(&layout, topic, 3_660_000, "").unwrap(),
                format!("{folder}/day=1970-01-01/0101/")
            );
        }
        assert!(
            folder_of(&layout, &"x".repeat(256), 0, "").is_err()
                && folder_of(&layout, "x", i64::MAX, "").is_err()
        );
    }

    #[test]
    fn a_template_cannot_leave_its_prefix_or_hide() {
        for template in ["../{topic}", "a/./b", "_tmp/{topic}", "{key}", "a\\b"] {
            assert!(layout(template).is_err(), "{template}");
        }
    }
}
