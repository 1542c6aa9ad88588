//! Validates and quotes identifiers, and looks tables up by name.

use std::fmt;

use shardgate_api::config::ConfigError;
use shardgate_api::{Error, Result};
use tracing::info;

use crate::client::connection::Connection;

pub(crate) const MAX_NAME_BYTES: usize = 63;

pub(crate) const CHECKPOINT_TABLES: [&str; 2] = ["shardgate_checkpoints", "shardgate_epochs"];

/// Rejects a name that PostgreSQL would truncate.
pub(crate) fn check_identifier(name: &str) -> Result<(), ConfigError> {
    if (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control) {
        return Ok(());
    }
    Err(ConfigError::new("expected a name of 1 to 63 bytes"))
}

pub(crate) fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// A string constant, whatever the server's settings for backslashes.
pub(crate) fn literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}

pub(crate) fn quote_all<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    names.into_iter().map(|name| quote(name)).collect::<Vec<_>>().join(", ")
}

/// A table's name. `Display` gives the quoted form for SQL.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct TableName {
    pub schema: Option<String>,
    pub name: String,
}

impl TableName {
    pub(crate) fn new(text: &str) -> Result<Self, ConfigError> {
        if text.contains(['"', '{']) {
            return Err(ConfigError::new(
                "expected `NAME` or `SCHEMA.NAME`, without quotes or placeholders",
            ));
        }
        let (schema, name) =
            text.split_once('.').map_or((None, text), |(schema, name)| (Some(schema), name));
        schema.into_iter().chain([name]).try_for_each(check_identifier)?;
        if CHECKPOINT_TABLES.contains(&name) {
            return Err(ConfigError::new("this table holds the checkpoints; choose another"));
        }
        Ok(Self { schema: schema.map(Into::into), name: name.into() })
    }

    /// The schema that contains the table, or `None` if the table does not exist.
    pub(crate) async fn find(&self, connection: &Connection) -> Result<Option<String>> {
        let select = "SELECT nspname::text FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = to_regclass($1)";
        let (name, action) = (self.to_string(), format!("look up the table {self}"));
        Ok(connection
            .run(&action, connection.client.query_opt(select, &[&name]))
            .await?
            .map(|row| row.get(0)))
    }

    /// Runs `statements` unless the table exists. Checking first means that an existing table needs
    /// no CREATE privilege.
    pub(crate) async fn ensure(&self, connection: &Connection, statements: &str) -> Result<()> {
        if self.find(connection).await?.is_some() {
            return Ok(());
        }
        match connection
            .run(&format!("create the table {self}"), connection.client.batch_execute(statements))
            .await
        {
            Ok(()) => info!(table = %self, "created a table"),
            // Another worker may have created the table first.
            Err(error) => {
                self.find(connection).await?.ok_or(error)?;
            }
        }
        Ok(())
    }

    /// Fails if a server crash would empty the table or one of its partitions.
    pub(crate) async fn require_logged(&self, connection: &Connection) -> Result<()> {
        let select = "SELECT oid::regclass::text FROM pg_class WHERE relpersistence <> 'p' \
            AND (oid = to_regclass($1) OR oid IN (SELECT relid FROM pg_partition_tree(to_regclass($1)))) LIMIT 1";
        let (name, action) = (self.to_string(), format!("look up the table {self}"));
        let found = connection.run(&action, connection.client.query_opt(select, &[&name])).await?;
        match found.map(|row| row.get::<_, String>(0)) {
            Some(table) => Err(Error::retry(format!(
                "the table {table} is UNLOGGED, so a crash of the server would lose its rows unnoticed. Run: ALTER TABLE {table} SET LOGGED"
            ))),
            None => Ok(()),
        }
    }

    pub(crate) fn missing(&self) -> Error {
        Error::retry(format!(
            "the table {self} does not exist. Check its schema and letter case, or create it, or set `create_table` and restart"
        ))
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.schema.iter().try_for_each(|schema| write!(f, "{}.", quote(schema)))?;
        f.write_str(&quote(&self.name))
    }
}
