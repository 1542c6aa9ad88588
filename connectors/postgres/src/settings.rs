//! The validated settings of the sink.

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::Context;

use crate::client::connection::Server;
use crate::table_name::TableName;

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
    pub table: TableName,
    /// Empty for `insert`.
    pub key: Vec<String>,
    pub parts: Vec<(Part, String)>,
    pub on_tombstone: OnTombstone,
    pub on_unknown_field: OnUnknownField,
    /// Names and types, if the table may be created.
    pub columns: Option<Vec<(String, String)>>,
    pub dead_letter_table: Option<TableName>,
    pub context: Context,
}
