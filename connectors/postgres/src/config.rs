//! The config of the `postgres` sink, and its validation.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};
use shardgate_api::config::{ConfigError, Secret, Shorthand};
use shardgate_api::connect::ConnectClass;
use shardgate_api::{Context, LetterPlace, Location, TransactionalSink, TransactionalSinkConfig};

use crate::client::connection::Server;
use crate::client::tls::TlsFiles;
use crate::settings::{OnTombstone, OnTruncate, OnUnknownField, Part, Settings};
use crate::sink::PostgresSink;
use crate::table::name::{TableName, check_identifier};
use crate::table::target::Target;

/// Writes rows to PostgreSQL tables, exactly once.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PostgresSinkConfig {
    /// `postgres://USER@HOST:PORT/DATABASE`, optionally with libpq's parameters such as `sslmode`. A JDBC URL works too.
    #[schemars(extend("examples" = ["${DATABASE_URL:-postgres://app@127.0.0.1:5432/shop}"]))]
    url: String,
    /// The user, if it is not in the URL.
    user: Option<String>,
    /// The user's password, if it is not in the URL. It needs no escaping.
    password: Option<Secret>,
    /// `true` to require TLS and verify the server's certificate, or the files for a private CA or
    /// a client certificate. Default: as the URL's `sslmode` says.
    tls: Option<Shorthand<bool, TlsFiles>>,
    /// `NAME` or `SCHEMA.NAME`, in the same letter case as in the catalog. The name may contain `{topic}`,
    /// `{table}` for the part of the topic after its last dot, or `{topic_underscored}`.
    #[schemars(extend("examples" = ["orders"]))]
    table: String,
    /// How each record is written. Default: `insert`.
    #[serde(default)]
    mode: Mode,
    /// For `upsert`: the columns of a primary key or a unique index. Default: the table's primary key, or
    /// for a new table the fields of the record's key.
    #[serde(default)]
    key: Vec<String>,
    /// What happens to a record without a value. Default: `delete` with `upsert`, else `reject`.
    on_tombstone: Option<OnTombstone>,
    /// What happens to a truncation from `debezium`. Default: `truncate` if tombstones delete rows, else as
    /// for a tombstone.
    on_truncate: Option<OnTruncate>,
    /// What happens to a field that has no column. Default: `reject`.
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
    /// Whether to create a table that is missing.
    #[serde(default)]
    create_table: bool,
    /// For `create_table`: each column's name and type, such as `id: bigint`. Default: a column for each
    /// field of the first records.
    #[serde(default)]
    columns: Map<String, Value>,
    /// Whether to add and widen columns as records need them. No column is ever dropped or narrowed.
    #[serde(default)]
    evolve: bool,
    /// Whether the names of tables and new columns are put in lower case.
    #[serde(default)]
    lowercase_names: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Mode {
    /// Each record adds a row.
    #[default]
    Insert,
    /// Each record adds a row, or replaces the row with the same `key`.
    Upsert,
}

fn invalid<T>(key: &str, message: &str) -> Result<T, ConfigError> {
    Err(ConfigError::new(message).under(key))
}

impl TransactionalSinkConfig for PostgresSinkConfig {
    const TYPE: &'static str = "postgres";
    const LOCATION: Location = Location::Shared(&["table"]);
    const CONNECT_CLASSES: &'static [ConnectClass] = crate::connect::CLASSES;

    fn build(self, context: &Context) -> Result<impl TransactionalSink, ConfigError> {
        let on_tombstone = match (self.mode, self.key.is_empty(), self.on_tombstone) {
            (Mode::Upsert, true, _) if self.create_table && self.lists_columns() => {
                return invalid(
                    "mode",
                    "`upsert` needs a `key` for the new table, such as `key: [id]`",
                );
            }
            (Mode::Insert, false, _) => return invalid("key", "needs `mode: upsert`"),
            (Mode::Insert, _, Some(OnTombstone::Delete)) => {
                return invalid("on_tombstone", "`delete` needs `mode: upsert`");
            }
            (Mode::Insert, _, given) => given.unwrap_or(OnTombstone::Reject),
            (Mode::Upsert, _, given) => given.unwrap_or(OnTombstone::Delete),
        };
        let on_truncate = match (self.on_truncate, on_tombstone) {
            (Some(given), _) => given,
            (None, OnTombstone::Delete) => OnTruncate::Truncate,
            (None, OnTombstone::Reject) => OnTruncate::Reject,
            (None, OnTombstone::Ignore) => OnTruncate::Ignore,
        };
        if self.evolve && self.value_column.is_some() {
            return invalid(
                "evolve",
                "has no effect with `value_column`, where fields have no columns",
            );
        }
        self.key
            .iter()
            .try_for_each(|name| check_identifier(name))
            .map_err(|error| error.under("key"))?;
        let table =
            Target::new(&self.table, self.lowercase_names).map_err(|error| error.under("table"))?;
        let dead_letter_table =
            context.dead_letter_table.as_deref().map(TableName::new).transpose();
        let dead_letter_table =
            dead_letter_table.map_err(|error| error.under(LetterPlace::Table.key()))?;
        if dead_letter_table.is_some() && dead_letter_table.as_ref() == table.fixed() {
            return invalid(
                LetterPlace::Table.key(),
                "this is the sink's own table; choose another",
            );
        }
        let parts = self.parts()?;
        Ok(PostgresSink::new(Settings {
            columns: self.columns(&parts)?,
            lists_columns: self.create_table && self.lists_columns(),
            is_upsert: self.mode == Mode::Upsert,
            creates_tables: self.create_table,
            evolves: self.evolve,
            lowercase_names: self.lowercase_names,
            on_truncate,
            server: Server::new(&self.url, self.user, self.password, self.tls, context)?,
            key: self.key,
            on_unknown_field: self.on_unknown_field,
            context: context.clone(),
            table,
            parts,
            on_tombstone,
            dead_letter_table,
        }))
    }
}

impl PostgresSinkConfig {
    fn lists_columns(&self) -> bool {
        !self.columns.is_empty() || self.value_column.is_some()
    }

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
                return invalid(key, "another key names this column too");
            }
            parts.push((part, column.clone()));
        }
        Ok(parts)
    }

    fn columns(&self, parts: &[(Part, String)]) -> Result<Vec<(String, String)>, ConfigError> {
        match (self.create_table, self.columns.is_empty()) {
            (false, true) => return Ok(Vec::new()),
            (false, false) => {
                return invalid(
                    "columns",
                    "needs `create_table: true`; the columns of an existing table are looked up",
                );
            }
            (true, _) => {}
        }
        let mut columns = Vec::new();
        for (name, kind) in &self.columns {
            // The server later checks that the text is exactly one type name.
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
        if self.lists_columns()
            && !self.key.iter().all(|key| columns.iter().any(|(name, _)| name == key))
        {
            return invalid("key", "names a column that is not in `columns`");
        }
        Ok(columns)
    }
}
