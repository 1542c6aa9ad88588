//! The names of tables.

use std::fmt;

use serde::{Deserialize, Serialize};
use shardgate_api::config::{self, ConfigError, Template};

const MAX_NAME_BYTES: usize = 255;

/// A namespace and a table, separated by dots. No part is empty.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct TableName(String);

impl TableName {
    pub(crate) fn namespace(&self) -> &str {
        self.0.rsplit_once('.').unwrap_or_default().0
    }

    pub(crate) fn table(&self) -> &str {
        self.0.rsplit_once('.').unwrap_or_default().1
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The `table` key.
pub(crate) struct Target {
    pub namespace: String,
    table: Template,
}

impl Target {
    pub(crate) fn parse(text: &str) -> Result<Self, ConfigError> {
        let text = text.trim();
        let is_legal = |part: &str| {
            (1..=MAX_NAME_BYTES).contains(&part.len())
                && !part.contains(|each: char| each.is_control() || "/\\\"`".contains(each))
        };
        let parts = text.rsplit_once('.').filter(|_| text.split('.').all(is_legal));
        let (namespace, table) = parts.ok_or_else(|| {
            ConfigError::new(
                "expected `NAMESPACE.TABLE`, such as `shop.orders`, without quotes or slashes",
            )
        })?;
        if namespace.contains('{') {
            return Err(ConfigError::new(
                "only the table's name can have a placeholder, not its namespace",
            ));
        }
        let table: Template = config::parse(&table.into())?;
        table.render(&[("topic", ""), ("table", "")])?;
        Ok(Self { namespace: namespace.into(), table })
    }

    /// The table, unless its name has a placeholder.
    pub(crate) fn fixed(&self) -> Option<TableName> {
        self.table.as_fixed().map(|table| TableName(format!("{}.{table}", self.namespace)))
    }

    /// The error is the reason to reject the record.
    pub(crate) fn for_topic(&self, topic: &str) -> Result<TableName, String> {
        if let Some(name) = self.fixed() {
            return Ok(name);
        }
        // Glue and S3 Tables accept only these characters.
        let plain = |text: &str| text.to_ascii_lowercase().replace(['.', '-'], "_");
        let (whole, last) = (plain(topic), plain(topic.rsplit('.').next().unwrap_or_default()));
        let is_legal = whole.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        match self.table.render(&[("topic", &whole), ("table", &last)]) {
            Ok(table) if is_legal && !last.is_empty() && table.len() <= MAX_NAME_BYTES => {
                Ok(TableName(format!("{}.{table}", self.namespace)))
            }
            _ => Err(format!(
                "its topic names no table. A topic may have letters, digits, `.`, `-` and `_`, and the \
                 table's name up to {MAX_NAME_BYTES} of them"
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_topic_cannot_leave_its_namespace() {
        let target = Target::parse("lake.raw.{topic}").unwrap();
        assert_eq!(
            target.for_topic("Shop.order-items").unwrap().to_string(),
            "lake.raw.shop_order_items"
        );
        for topic in ["", "..", "a/b", "a?b", "a\u{1f}b", &"a".repeat(256)] {
            assert!(target.for_topic(topic).is_err(), "{topic}");
        }
        for table in ["orders", "a..b", "{topic}.a", "a.{key}", "a.b/c"] {
            assert!(Target::parse(table).is_err(), "{table}");
        }
    }
}
