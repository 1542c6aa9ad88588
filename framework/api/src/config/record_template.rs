//! Text with placeholders for the parts of a record.

use jiff::Timestamp;

use super::{ConfigError, Template};
use crate::Record;
use crate::json::Json;

const TIME_PARTS: [(&str, &str); 5] =
    [("date", "%F"), ("year", "%Y"), ("month", "%m"), ("day", "%d"), ("hour", "%H")];

/// A [`Template`] with `{topic}`, `{key}`, `{field:NAME}` and `{header:NAME}`, and with `{date}`, `{year}`,
/// `{month}`, `{day}` and `{hour}` for the record's timestamp in UTC.
#[derive(Clone, Debug)]
pub struct RecordTemplate {
    template: Template,
    placeholders: Vec<String>,
}

impl RecordTemplate {
    /// Fails for an unknown placeholder.
    pub fn new(text: &str) -> Result<Self, ConfigError> {
        let template: Template = super::parse(&text.into())?;
        let placeholders: Vec<String> = template.placeholders().map(Into::into).collect();
        template
            .lookups_beside(["topic", "key"].into_iter().chain(TIME_PARTS.map(|(name, _)| name)))?;
        Ok(Self { template, placeholders })
    }

    /// The text, if it has no placeholder.
    pub fn as_fixed(&self) -> Option<&str> {
        self.template.as_fixed()
    }

    /// Whether the text depends on the record's timestamp.
    pub fn uses_time(&self) -> bool {
        self.placeholders.iter().any(|name| TIME_PARTS.iter().any(|(part, _)| part == name))
    }

    /// The text with `value` in place of each placeholder.
    pub fn example(&self, value: &str) -> String {
        let values: Vec<_> = self.placeholders.iter().map(|name| (&**name, value)).collect();
        self.template.render(&values).unwrap_or_default()
    }

    /// Fills in the placeholders. `escape` makes each value safe for its place, or returns `None` if it cannot.
    ///
    /// The error is the reason to reject the record. A value that is missing or empty is one.
    pub fn render(
        &self,
        record: &Record,
        escape: impl Fn(&str) -> Option<String>,
    ) -> Result<String, String> {
        let (mut json, mut values) = (None, Vec::new());
        for name in &self.placeholders {
            let text = |bytes: Option<&[u8]>| Some(str::from_utf8(bytes?).ok()?.to_owned());
            let value = match name.split_once(':') {
                Some(("header", header)) => text(
                    record
                        .headers
                        .iter()
                        .rfind(|each| *each.name == *header)
                        .and_then(|each| each.value.as_deref()),
                ),
                Some((_, path)) => {
                    let json = json.get_or_insert_with(|| {
                        record
                            .value
                            .as_ref()
                            .and_then(|value| Json::parse(value).ok())
                            .unwrap_or_default()
                    });
                    match json.get(path).or_else(|| path.split('.').try_fold(&*json, Json::get)) {
                        Some(Json::String(text)) => Some(text.to_string()),
                        Some(other @ (Json::Number(_) | Json::Bool(_))) => Some(other.to_string()),
                        _ => None,
                    }
                }
                None if name == "topic" => record.topic.as_deref().map(Into::into),
                None if name == "key" => text(record.key.as_deref()),
                None => {
                    let time = record
                        .timestamp
                        .map_or(Ok(Timestamp::now()), Timestamp::from_millisecond)
                        .ok();
                    let format = TIME_PARTS.iter().find(|(part, _)| part == name);
                    time.zip(format).map(|(time, (_, format))| time.strftime(format).to_string())
                }
            };
            let value = value.filter(|value| !value.is_empty());
            let value = value.ok_or_else(|| {
                format!("`{{{name}}}` is missing, empty, or not text or a number")
            })?;
            values.push((
                &**name,
                escape(&value)
                    .ok_or_else(|| format!("`{{{name}}}` has a value that is not allowed there"))?,
            ));
        }
        self.template.render(&values).map_err(|error| error.to_string())
    }
}
