//! The transforms that decide where a record goes: `regex_router`, `timestamp_router` and `filter`.

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::{ConfigError, Template};
use shardgate_api::{Context, Error, Result, Scope, Transform, TransformConfig, Verdict, config};
use shardgate_regex::Regex;

use super::date_format::DateFormat;
use super::regex::{limited, regex, whole_match};
use crate::parts::Record;

/// Drops every record for which the `when` condition is true.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Filter {}

impl TransformConfig for Filter {
    const TYPE: &'static str = "filter";

    fn build(self, _: &Context) -> Result<impl Transform, ConfigError> {
        Ok(self)
    }
}

impl Transform for Filter {
    fn apply(&self, _: &mut Record, _: &mut dyn Scope) -> Result<Verdict> {
        Ok(Verdict::Drop)
    }
}

/// Renames the record's topic if `regex` matches the whole name.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct RegexRouterConfig {
    /// A regular expression.
    regex: String,
    /// The new name. `$1` is the first group.
    replacement: String,
}

struct RegexRouter {
    whole: Regex,
    first: Regex,
    replacement: String,
}

impl TransformConfig for RegexRouterConfig {
    const TYPE: &'static str = "regex_router";

    fn build(self, _: &Context) -> Result<impl Transform, ConfigError> {
        let first = regex("regex", &self.regex)?;
        let replacement = from_java(&self.replacement, &first).ok_or_else(|| {
            ConfigError::new("a `$` refers to a group that `regex` does not have")
                .under("replacement")
        })?;
        Ok(RegexRouter { whole: whole_match("regex", &self.regex)?, first, replacement })
    }
}

/// Converts a replacement from Java's syntax. There, `$1_x` is group 1 followed by `_x`, and a
/// backslash escapes the next character.
fn from_java(replacement: &str, regex: &Regex) -> Option<String> {
    let (mut converted, mut chars) = (String::new(), replacement.chars().peekable());
    while let Some(next) = chars.next() {
        match next {
            '\\' => converted += &chars.next()?.to_string().replace('$', "$$"),
            '$' if chars.next_if_eq(&'{').is_some() => {
                let name: String = chars.by_ref().take_while(|c| *c != '}').collect();
                regex.group_names().flatten().find(|known| *known == name)?;
                converted += &format!("${{{name}}}");
            }
            '$' => {
                let longer = |group: usize, digit: &char| {
                    Some(group * 10 + digit.to_digit(10)? as usize)
                        .filter(|n| *n < regex.group_count())
                };
                let mut group = longer(0, &chars.next()?)?;
                while let Some(next) = chars.peek().and_then(|digit| longer(group, digit)) {
                    group = next;
                    chars.next();
                }
                converted += &format!("${{{group}}}");
            }
            other => converted.push(other),
        }
    }
    Some(converted)
}

impl Transform for RegexRouter {
    fn apply(&self, record: &mut Record, _: &mut dyn Scope) -> Result<Verdict> {
        if let Some(topic) = record.topic.as_mut()
            && limited(|steps| self.whole.is_match(topic, steps))?
        {
            *topic =
                limited(|steps| self.first.replace_first(topic, &self.replacement, steps))?.into();
        }
        Ok(Verdict::Keep)
    }
}

/// Names the topic after the record's timestamp, in UTC.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct TimestampRouterConfig {
    /// The template of the new topic name. Default: `{topic}-{timestamp}`.
    topic_format: Option<String>,
    /// A pattern of Java's `SimpleDateFormat`. Default: `yyyyMMdd`.
    timestamp_format: Option<String>,
}

struct TimestampRouter {
    template: Template,
    format: DateFormat,
}

impl TransformConfig for TimestampRouterConfig {
    const TYPE: &'static str = "timestamp_router";

    fn build(self, _: &Context) -> Result<impl Transform, ConfigError> {
        let text = self.topic_format.as_deref().unwrap_or("{topic}-{timestamp}").replace("${", "{");
        let template: Template = config::parse(&text.into())?;
        template
            .render(&[("topic", ""), ("timestamp", "")])
            .map_err(|error| error.under("topic_format"))?;
        let format = DateFormat::new(self.timestamp_format.as_deref().unwrap_or("yyyyMMdd"));
        Ok(TimestampRouter {
            template,
            format: format.map_err(|error| error.under("timestamp_format"))?,
        })
    }
}

impl Transform for TimestampRouter {
    fn apply(&self, record: &mut Record, _: &mut dyn Scope) -> Result<Verdict> {
        let time = record.timestamp.ok_or_else(|| Error::reject("the record has no timestamp"))?;
        let (topic, time) = (record.topic.as_deref().unwrap_or_default(), self.format.write(time)?);
        let topic = self.template.render(&[("topic", topic), ("timestamp", &time)]);
        record.topic = Some(topic.map_err(Error::fail)?.into());
        Ok(Verdict::Keep)
    }
}
