//! The `table` key: one table, or a template that chooses a table for each topic.

use std::fmt;

use shardgate_api::config::{self, ConfigError, Template};

use super::name::{CHECKPOINT_TABLES, TableName, check_identifier};
use crate::settings::Settings;

pub(crate) enum Target {
    Fixed(TableName),
    /// Only the table's name has placeholders, so a record can never choose a schema.
    Template {
        schema: Option<String>,
        name: Template,
        text: String,
    },
}

fn render(template: &Template, topic: &str) -> Result<String, ConfigError> {
    let last_part = topic.rsplit('.').next().unwrap_or(topic);
    template.render(&[
        ("topic", topic),
        ("topic_underscored", &topic.replace('.', "_")),
        ("table", last_part),
    ])
}

impl Target {
    pub(crate) fn new(text: &str, is_lowercase: bool) -> Result<Self, ConfigError> {
        let text = if is_lowercase { text.to_lowercase() } else { text.to_owned() };
        if !text.contains('{') {
            return TableName::new(&text).map(Self::Fixed);
        }
        let (schema, name) =
            text.split_once('.').map_or((None, &*text), |(schema, name)| (Some(schema), name));
        if text.contains('"') || schema.is_some_and(|schema| schema.contains('{')) {
            return Err(ConfigError::new(
                "expected `NAME` or `SCHEMA.NAME` without quotes. The schema holds the checkpoints, so it cannot have a placeholder",
            ));
        }
        let name: Template = config::parse(&name.into())?;
        schema.into_iter().chain([&*render(&name, "t")?]).try_for_each(check_identifier)?;
        Ok(Self::Template { schema: schema.map(Into::into), name, text })
    }

    pub(crate) fn fixed(&self) -> Option<&TableName> {
        if let Self::Fixed(table) = self { Some(table) } else { None }
    }

    /// The schema, if the key names one.
    pub(crate) fn schema(&self) -> Option<&String> {
        match self {
            Self::Fixed(TableName { schema, .. }) | Self::Template { schema, .. } => {
                schema.as_ref()
            }
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(table) => table.fmt(f),
            Self::Template { text, .. } => text.fmt(f),
        }
    }
}

impl Settings {
    /// The table for records of `topic`, or the reason to reject them. A template's tables are all in
    /// `schema`, so that the search path cannot lead a topic's name to a system table.
    pub(crate) fn table_for(&self, topic: &str, schema: &str) -> Result<TableName, String> {
        let template = match &self.table {
            Target::Fixed(table) => return Ok(table.clone()),
            Target::Template { name, .. } => name,
        };
        let name = render(template, topic).map(|name| self.folded(&name)).unwrap_or_default();
        if check_identifier(&name).is_err() {
            return Err(
                "its topic gives no table name of 1 to 63 bytes without control characters".into(),
            );
        }
        let dead_letters = self
            .dead_letter_table
            .as_ref()
            .filter(|table| table.schema.as_deref().is_none_or(|own| own == schema));
        if CHECKPOINT_TABLES.contains(&&*name)
            || dead_letters.is_some_and(|table| table.name == name)
        {
            return Err(
                "its topic names the table of the checkpoints or of the dead letters".into()
            );
        }
        Ok(TableName { schema: Some(schema.into()), name })
    }

    /// A name from a record, as it is used for a table or a new column.
    pub(crate) fn folded(&self, name: &str) -> String {
        if self.lowercase_names { name.to_lowercase() } else { name.to_owned() }
    }
}
