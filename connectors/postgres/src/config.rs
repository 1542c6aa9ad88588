//! The keys of a `postgres` sink.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};
use shardgate_api::config::{ConfigError, Secret, Shorthand};
use shardgate_api::{Context, LetterPlace, Location, TransactionalSink, TransactionalSinkConfig};

use crate::connection::Server;
use crate::sink::PostgresSink;
use crate::table::{TableName, check_identifier};
use crate::tls::TlsFiles;

/// Writes rows to a PostgreSQL table, exactly once.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PostgresSinkConfig {
    /// `postgres://USER@HOST:PORT/DATABASE`, perhaps with libpq's parameters such as `sslmode`.
    #[schemars(extend("examples" = ["${DATABASE_URL:-postgres://app@127.0.0.1:5432/shop}"]))]
    url: String,
    /// The user's password, if the URL lacks it. It needs no escaping.
    password: Option<Secret>,
    /// `true` to require TLS and check the server's certificate, or the files for a private CA or
    /// a client certificate. Default: as the URL's `sslmode` says.
    tls: Option<Shorthand<bool, TlsFiles>>,
    /// `NAME` or `SCHEMA.NAME`, in the letter case that the catalog has.
    #[schemars(extend("examples" = ["orders"]))]
    table: String,
    /// What a record does. Default: `insert`.
    #[serde(default)]
    mode: Mode,
    /// For `upsert`: the columns of a primary key or a unique index.
    #[serde(default)]
    key: Vec<String>,
    /// What a record without a value does. Default: `delete` with `upsert`, else `reject`.
    on_tombstone: Option<OnTombstone>,
    /// What a field without a column does. Default: `reject`.
    #[serde(default)]
    on_unknown_field: OnUnknownField,
    /// A column for the whole value. Default: each field goes to the column of its name.
    value_column: Option<String>,
    /// A column for the record's key.
    key_column: Option<String>,
    /// A column for the record's topic.
    topic_column: Option<String>,
    /// A column for the record's timestamp.
    timestamp_column: Option<String>,
    /// Whether a missing table is created, from `columns`, the four keys above and `key`.
    #[serde(default)]
    create_table: bool,
    /// For `create_table`: each column's name and type, such as `id: bigint`.
    #[serde(default)]
    columns: Map<String, Value>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Mode {
    /// It adds a row.
    #[default]
    Insert,
    /// It adds a row, or replaces the one with its `key`.
    Upsert,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum OnTombstone {
    /// It deletes the row with its key.
    Delete,
    /// It is rejected.
    Reject,
    /// It is dropped.
    Ignore,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum OnUnknownField {
    /// The record is rejected.
    #[default]
    Reject,
    /// The field is dropped.
    Ignore,
}

/// What a column can hold beside a field.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Part {
    Key,
    Topic,
    Timestamp,
    Value,
}

pub(crate) struct Settings {
    pub server: Server,
    pub table: TableName,
    /// Empty for `insert`.
    pub key: Vec<String>,
    pub parts: Vec<(Part, String)>,
    pub on_tombstone: OnTombstone,
    pub on_unknown_field: OnUnknownField,
    /// Names and types, if the table may be created.
    pub columns: Option<Vec<(String, String)>>,
    pub letters: Option<TableName>,
    pub context: Context,
}

fn wrong<T>(key: &str, message: &str) -> Result<T, ConfigError> {
    Err(ConfigError::new(message).under(key))
}

impl TransactionalSinkConfig for PostgresSinkConfig {
    const TYPE: &'static str = "postgres";
    const LOCATION: Location = Location::Shared(&["table"]);

    fn build(self, context: &Context) -> Result<impl TransactionalSink, ConfigError> {
        let on_tombstone = match (self.mode, self.key.is_empty(), self.on_tombstone) {
            (Mode::Upsert, true, _) => {
                return wrong("mode", "`upsert` needs a `key`, such as `key: [id]`");
            }
            (Mode::Insert, false, _) => return wrong("key", "needs `mode: upsert`"),
            (Mode::Insert, _, Some(OnTombstone::Delete)) => {
                return wrong("on_tombstone", "`delete` needs `mode: upsert`");
            }
            (Mode::Insert, _, given) => given.unwrap_or(OnTombstone::Reject),
            (Mode::Upsert, _, given) => given.unwrap_or(OnTombstone::Delete),
        };
        self.key
            .iter()
            .try_for_each(|name| check_identifier(name))
            .map_err(|error| error.under("key"))?;
        let table = TableName::new(&self.table).map_err(|error| error.under("table"))?;
        let letters = context.dead_letter_table.as_deref().map(TableName::new).transpose();
        let letters = letters.map_err(|error| error.under(LetterPlace::Table.key()))?;
        if letters.as_ref() == Some(&table) {
            return wrong(LetterPlace::Table.key(), "this is the sink's own table; choose another");
        }
        let parts = self.parts()?;
        Ok(PostgresSink::new(Settings {
            columns: self.columns(&parts)?,
            server: Server::new(&self.url, self.password, self.tls, context)?,
            key: self.key,
            on_unknown_field: self.on_unknown_field,
            context: context.clone(),
            table,
            parts,
            on_tombstone,
            letters,
        }))
    }
}

impl PostgresSinkConfig {
    fn parts(&self) -> Result<Vec<(Part, String)>, ConfigError> {
        let mut parts = Vec::new();
        for (key, part, column) in [
            ("key_column", Part::Key, &self.key_column),
            ("topic_column", Part::Topic, &self.topic_column),
            ("timestamp_column", Part::Timestamp, &self.timestamp_column),
            ("value_column", Part::Value, &self.value_column),
        ] {
            let Some(column) = column else { continue };
            check_identifier(column).map_err(|error| error.under(key))?;
            if parts.iter().any(|(_, taken)| taken == column) {
                return wrong(key, "another key names this column too");
            }
            parts.push((part, column.clone()));
        }
        Ok(parts)
    }

    fn columns(
        &self,
        parts: &[(Part, String)],
    ) -> Result<Option<Vec<(String, String)>>, ConfigError> {
        match (self.create_table, self.columns.is_empty()) {
            (false, true) => return Ok(None),
            (false, false) => {
                return wrong(
                    "columns",
                    "needs `create_table: true`; an existing table's are looked up",
                );
            }
            (true, true) if self.value_column.is_none() => {
                return wrong(
                    "create_table",
                    "needs `columns`, such as `{ id: bigint, name: text }`, or a `value_column`",
                );
            }
            (true, _) => {}
        }
        let mut columns = Vec::new();
        for (name, kind) in &self.columns {
            // The server also checks that it is a type and nothing more.
            let is_legal = |c: char| c.is_ascii_alphanumeric() || " _.,()[]".contains(c);
            let kind = kind.as_str().filter(|kind| !kind.is_empty() && kind.chars().all(is_legal));
            let kind = kind.ok_or_else(|| {
                ConfigError::new("expected a type, such as `text`. Inside `{ }`, put quotes around one with a comma")
            });
            let kind = check_identifier(name)
                .and(kind)
                .map_err(|error| error.under(name).under("columns"))?;
            columns.push((name.clone(), kind.to_owned()));
        }
        for (part, name) in parts.iter().filter(|(_, name)| !self.columns.contains_key(name)) {
            let kind = match part {
                Part::Key | Part::Topic => "text",
                Part::Timestamp => "timestamptz",
                Part::Value => "jsonb",
            };
            columns.push((name.clone(), kind.into()));
        }
        if !self.key.iter().all(|key| columns.iter().any(|(name, _)| name == key)) {
            return wrong("key", "names a column that `columns` lacks");
        }
        Ok(Some(columns))
    }
}
