//! Makes the name of a subject in a registry.

use shardgate_api::config::{ConfigError, Template};
use shardgate_api::schema::Schema;

pub(crate) struct Subject {
    template: Template,
    /// The value of `{record}`, if the config gives it.
    record: Option<String>,
}

/// Why a record has no subject.
pub(crate) enum NoSubject {
    /// The template has this placeholder, and the record has no value for it.
    Lacks(&'static str),
    Invalid,
}

impl Subject {
    pub(crate) fn new(template: Template, record: Option<String>) -> Result<Self, ConfigError> {
        if !is_valid(&template.render(&[("topic", "topic"), ("record", "record")])?) {
            return Err(ConfigError::new("expected a name of up to 512 bytes"));
        }
        Ok(Self { template, record })
    }

    /// `schema` is the record's own, whose name is used unless the config gives one.
    pub(crate) fn of(
        &self,
        topic: Option<&str>,
        schema: Option<&Schema>,
    ) -> Result<String, NoSubject> {
        let record = self.record.as_deref().or_else(|| schema?.name().map(|name| &**name));
        let rendered = match (topic.filter(|topic| !topic.is_empty()), record) {
            (Some(topic), Some(record)) => {
                self.template.render(&[("topic", topic), ("record", record)]).ok()
            }
            (Some(topic), None) => self.template.render(&[("topic", topic)]).ok(),
            (None, record) => {
                let known: Vec<_> = record.map(|record| ("record", record)).into_iter().collect();
                Some(self.template.render(&known).map_err(|_| NoSubject::Lacks("topic"))?)
            }
        };
        Some(rendered.ok_or(NoSubject::Lacks("record"))?)
            .filter(|name| is_valid(name))
            .ok_or(NoSubject::Invalid)
    }
}

fn is_valid(name: &str) -> bool {
    !["", ".", ".."].contains(&name) && name.len() <= 512 && !name.contains(char::is_control)
}
