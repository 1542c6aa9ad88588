//! The validated settings of the sink.

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::Context;

use crate::client::connection::Server;
use crate::table::name::TableName;
use crate::table::target::Target;

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum OnTombstone {
    /// The row with the record's key is deleted.
    Delete,
    /// The record is rejected.
    Reject,
    /// The record is dropped.
    Ignore,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum OnTruncate {
    /// The table is emptied. With a `topic_column`, only the topic's rows are deleted.
    Truncate,
    /// The record is rejected.
    Reject,
    /// The record is dropped.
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

/// A part of a record that can go into a column of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Part {
    Key,
    Topic,
    Timestamp,
    Value,
}

pub(crate) struct Settings {
    pub server: Server,
    pub table: Target,
    pub is_upsert: bool,
    /// Empty for `insert`, and if each table's primary key is used.
    pub key: Vec<String>,
    pub parts: Vec<(Part, String)>,
    pub on_tombstone: OnTombstone,
    pub on_truncate: OnTruncate,
    pub on_unknown_field: OnUnknownField,
    pub creates_tables: bool,
    /// The names and types that the settings give the columns of a new table.
    pub columns: Vec<(String, String)>,
    /// Whether a new table has only those columns, and none for the records' fields.
    pub lists_columns: bool,
    pub evolves: bool,
    pub lowercase_names: bool,
    pub dead_letter_table: Option<TableName>,
    pub context: Context,
}
