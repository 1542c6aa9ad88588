//! Chooses the folder that a record goes to. A topic is escaped, so it always stays within one path
//! segment.

use std::fmt::Write;

use jiff::Timestamp;
use shardgate_api::config::{self, ConfigError, Template};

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

pub(crate) struct Layout(Template);

impl Layout {
    pub(crate) fn new(template: Option<Template>) -> Result<Self, ConfigError> {
        let layout = Self(template.map_or_else(|| config::parse(&"{topic}/{date}".into()), Ok)?);
        layout.folder("topic", 0).map(|_| layout)
    }

    /// Returns the record's folder, which is empty or ends in `/`. `time` is in milliseconds, and
    /// only its minute matters.
    pub(crate) fn folder(&self, topic: &str, time: i64) -> Result<String, ConfigError> {
        let time = Timestamp::from_millisecond(time).map_err(|_| {
            ConfigError::new("its timestamp is out of range. A timestamp counts milliseconds")
        })?;
        let times = TIME_PARTS.map(|(name, format)| (name, time.strftime(format).to_string()));
        let values: Vec<_> = times.into_iter().chain([("topic", escape(topic))]).collect();
        let rendered = self.0.render(&values)?;
        let mut folder = String::new();
        for part in rendered.split('/').filter(|part| !part.is_empty()) {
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

/// Percent-encodes a topic, so that different topics get different folders. A leading `_` or `.` is
/// encoded too, because it would hide the folder.
fn escape(topic: &str) -> String {
    let mut escaped = String::new();
    for (index, byte) in topic.bytes().enumerate() {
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
        Layout::new(Some(config::parse(&template.into())?))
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
                layout.folder(topic, 3_660_000).unwrap(),
                format!("{folder}/day=1970-01-01/0101/")
            );
        }
        assert!(
            layout.folder(&"x".repeat(256), 0).is_err() && layout.folder("x", i64::MAX).is_err()
        );
    }

    #[test]
    fn a_template_cannot_leave_its_prefix_or_hide() {
        for template in ["../{topic}", "a/./b", "_tmp/{topic}", "{key}", "a\\b"] {
            assert!(layout(template).is_err(), "{template}");
        }
    }
}
