//! The columns that a set of rows shares.

use std::sync::{Arc, PoisonError, RwLock};

use shardgate_api::json::Json;
use shardgate_api::schema::Schema;

use super::columns::Columns;
use super::{Options, row};

/// For [`ColumnTypes::Iceberg`](super::ColumnTypes::Iceberg): the schema parameter with a field's id.
pub const FIELD_ID: &str = "iceberg.field_id";
/// The same for the id of a map's key.
pub const KEY_ID: &str = "iceberg.key_id";
/// The same for the length of fixed bytes.
pub const FIXED_LENGTH: &str = "iceberg.length";

/// The columns of a Parquet file. Rows can share a file if their tables are the same `Arc`.
///
/// Inferred columns can grow while a file is open. Earlier rows have null in the new columns.
pub struct Table(RwLock<Arc<Columns>>);

impl From<Columns> for Table {
    fn from(columns: Columns) -> Self {
        Self(RwLock::new(columns.into()))
    }
}

impl Table {
    /// The columns for `schema`, which must be a struct. The error says why it cannot be stored.
    pub fn new(schema: &Schema, options: Options) -> Result<Self, String> {
        Columns::of_schema(schema, options).map(Self::from)
    }

    /// Replaces the contents of `row` with the row for `json`, whose types are `declared`. The error
    /// names the field that does not fit.
    pub fn write(
        &self,
        json: &Json,
        declared: Option<&Schema>,
        row: &mut Vec<u8>,
    ) -> Result<(), String> {
        row::write(&self.columns(), json, declared, row).map_err(|error| error.to_string())
    }

    /// A primitive value in `row`, or `None` for null. `path` has the index of a field in each struct
    /// that leads to the value.
    ///
    /// Numbers are little-endian. Integers, dates and times have 8 bytes, and decimals have 16.
    pub fn value<'a>(&self, row: &'a [u8], path: &[usize]) -> Option<&'a [u8]> {
        row::find(&self.columns().root, row, path)
    }

    pub(super) fn columns(&self) -> Arc<Columns> {
        Arc::clone(&self.0.read().unwrap_or_else(PoisonError::into_inner))
    }

    /// `columns` must be the present ones, with fields appended to structs.
    pub(super) fn extend(&self, columns: Columns) {
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = columns.into();
    }
}
