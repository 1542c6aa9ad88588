//! Writes records as Parquet files. This module is a supported API for sinks outside this project.
//!
//! The built-in `s3` sink uses only these steps:
//!
//! 1. Put a [`ParquetConfig`] in the sink's config, and [build](ParquetConfig::build) it into a
//!    [`Parquet`]. Call [`Parquet::check`] from the sink's preflight check.
//! 2. Give each writer its own [`Rows`]. [`Rows::write`] validates a record, converts it to a row
//!    of bytes, and returns the row's [`Table`].
//! 3. Buffer the rows of each table, in memory or on disk. The bytes are opaque, and only the
//!    process that made them may read them.
//! 4. At a commit, pass each table's rows to a [`ParquetFile`], and read the file from that. It
//!    holds one row group of about [`GROUP_BYTES`] at a time.
//!
//! ```
//! use std::io::{self, Read};
//!
//! use shardgate_formats::parquet::{Compression, ParquetFile, Table};
//!
//! /// `rows` are the concatenated rows for which `Rows::write` returned `table`.
//! fn to_file(table: &Table, rows: &[u8]) -> io::Result<Vec<u8>> {
//!     let mut file = Vec::new();
//!     ParquetFile::new(table, rows, Compression::SNAPPY)?.read_to_end(&mut file)?;
//!     Ok(file)
//! }
//! ```
//!
//! A sink whose destination dictates the columns makes its own [`Table`] instead of steps 1 and 2.
//!
//! Enable the feature `parquet`, and `avro`, `protobuf` or `json-schema` for each kind of schema
//! that the sink should accept. [`Compression`] is re-exported from the `parquet` crate.

mod arrays;
pub(crate) mod columns;
mod file;
mod inferred;
pub(crate) mod row;
mod table;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::ConfigError;
use shardgate_api::json::Json;
use shardgate_api::{Checklist, Context, Error, Need, Record, Result};

use self::columns::Columns;
pub use self::file::{Compression, GROUP_BYTES, ParquetFile};
use self::inferred::Inference;
pub use self::table::{FIELD_ID, FIXED_LENGTH, KEY_ID, Table};
use crate::codec::Codec;
use crate::codec::frame::SchemaId;
use crate::schema::{ConvertError, OnUnknownField, SchemaKeys, Schemas, schema_config};

const MAX_TABLES: usize = 100;

schema_config! {
    /// The schema that defines the Parquet columns. Without one, each record's own types do.
    #[derive(Debug, Default, Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct ParquetConfig {
        format,
        /// The file with the schema.
        schema_file,
        schema,
        references,
        /// A schema registry to take the schema from, instead of `schema_file` or `schema`.
        registry,
        /// The subject in the registry. Default: `{topic}-value`.
        subject,
        version,
        message,
        /// What to do with a field that has no column. Default: `reject`.
        on_unknown_field,
    } with {
        /// The column types of times of day, nanosecond timestamps and UUIDs. Default: `portable`.
        #[serde(default)]
        types: ColumnTypes,
        /// Whether to truncate a time that is more precise than its column. Default: the record is rejected.
        #[serde(default)]
        truncate_times: bool,
    }
}

/// The column types of times of day, nanosecond timestamps and UUIDs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ColumnTypes {
    /// Strings, which every query engine can read.
    #[default]
    Portable,
    /// Parquet's native types, which Spark 3 cannot read.
    Native,
    /// The types and field ids of Apache Iceberg. Fields match columns in any letter case, and a string
    /// column takes any value as its JSON text.
    #[serde(skip)]
    Iceberg,
}

/// Settings for converting values to columns.
#[derive(Clone, Copy, Default)]
pub struct Options {
    /// The column types.
    pub types: ColumnTypes,
    /// Whether to truncate a time that is finer than its column, instead of rejecting it.
    pub truncates_times: bool,
    /// Whether to drop a field that has no column, instead of rejecting it.
    pub ignores_unknown: bool,
}

/// The validated Parquet settings of a sink. Clones are cheap and share one schema cache.
#[derive(Clone)]
pub struct Parquet {
    /// `None` if the records' own types define the columns.
    schemas: Option<Arc<Schemas>>,
    options: Options,
}

impl Parquet {
    /// The permissions that the schema registry needs, for the sink's own `needs`.
    pub fn needs(&self) -> Vec<Need> {
        self.schemas.iter().flat_map(|schemas| schemas.needs()).collect()
    }

    /// Adds a preflight check of the schema registry to `list`, if a registry is configured.
    ///
    /// A subject that depends on the topic is not checked, because a transform may change the
    /// topic.
    pub async fn check(&self, list: &mut Checklist) {
        if let Some(fetch) = self.schemas.as_ref().and_then(|schemas| schemas.check(None)) {
            list.tried("ask the schema registry", fetch.await);
        }
    }
}

impl ParquetConfig {
    /// Validates the config, and compiles the schema if it is local. This makes no network calls.
    pub fn build(self, context: &Context) -> Result<Parquet, ConfigError> {
        let options = Options {
            types: self.types,
            truncates_times: self.truncate_times,
            ignores_unknown: self.on_unknown_field == OnUnknownField::Ignore,
        };
        let keys = SchemaKeys { tries_earlier: true, ..self.into_schema_keys() };
        if keys.registry.is_some() && (keys.schema.is_some() || keys.schema_file.is_some()) {
            return Err(ConfigError::new("cannot be combined with a given schema; remove one")
                .under("registry"));
        }
        let describes_schema = keys.format.is_some()
            || keys.subject.is_some()
            || keys.version.is_some()
            || keys.message.is_some()
            || !keys.references.is_empty();
        if keys.registry.is_none()
            && keys.schema.is_none()
            && keys.schema_file.is_none()
            && !describes_schema
        {
            return Ok(Parquet { schemas: None, options });
        }
        let schemas = keys.build(context)?;
        if let Schemas::Local(codec) = &schemas {
            Columns::of_codec(&**codec, options).map_err(|why| {
                ConfigError::new(format!("the schema cannot be mapped to Parquet columns: {why}"))
            })?;
        }
        Ok(Parquet { schemas: Some(schemas.into()), options })
    }
}

/// Converts records to rows. Each writer of a sink has its own.
pub struct Rows {
    parquet: Parquet,
    /// The tables by schema id. Above `MAX_TABLES`, only the tables that the caller still holds are
    /// kept.
    tables: HashMap<Option<SchemaId>, Arc<Table>>,
    inference: Inference,
}

impl Rows {
    /// Creates a converter with the sink's settings.
    pub fn new(parquet: Parquet) -> Self {
        Self { parquet, tables: HashMap::new(), inference: Inference::default() }
    }

    /// Replaces the contents of `row` with the row for `record`, and returns the row's table.
    ///
    /// `read_at` must be no earlier than the time when the record was read from the source. A
    /// cached registry response that is older than `read_at` is fetched again before it can reject
    /// the record.
    ///
    /// The inner error is the reason to reject this record. The outer error is not the record's
    /// fault: the registry failed, or the schema cannot be used.
    pub async fn write(
        &mut self,
        record: &Record,
        read_at: Instant,
        row: &mut Vec<u8>,
    ) -> Result<Result<Arc<Table>, String>> {
        let json = match record.value.as_ref().map(Json::parse) {
            Some(Ok(json)) => json,
            Some(Err(error)) => {
                return Ok(Err(format!(
                    "its value is not JSON: {error}. `decode` reads other formats"
                )));
            }
            None => {
                return Ok(Err(
                    "it is a tombstone, which has no row. Drop tombstones with a `filter`".into(),
                ));
            }
        };
        let own = record.annotations.value_schema();
        let Some(schemas) = self.parquet.schemas.clone() else {
            let source = (record.topic.clone(), own.cloned());
            return Ok(self.inference.table_for(source, &json, self.parquet.options).and_then(
                |table| {
                    table
                        .write(&json, own, row)
                        .map_err(|why| format!("its value does not fit its columns: {why}"))?;
                    Ok(table)
                },
            ));
        };
        loop {
            let written = schemas.for_topic(
                record.topic.as_deref().unwrap_or_default(),
                own,
                read_at,
                |id, codec| match self.table(id, &**codec) {
                    Ok(table) => row::write(&table.columns(), &json, own, row).map(|()| Ok(table)),
                    failed => Ok(failed),
                },
            );
            match written {
                Ok(table) => return table.map(Ok),
                Err(ConvertError::Rejected(why)) => return Ok(Err(format!("its value {why}"))),
                Err(ConvertError::Wait(fetch)) => fetch.await?,
            }
        }
    }

    fn table(&mut self, id: Option<SchemaId>, codec: &dyn Codec) -> Result<Arc<Table>> {
        if let Some(table) = self.tables.get(&id) {
            return Ok(Arc::clone(table));
        }
        let table = Columns::of_codec(codec, self.parquet.options).map_err(|why| {
            Error::fail(format!(
                "the schema with the id {} cannot be mapped to Parquet columns: {why}",
                id.unwrap_or(SchemaId::Number(0))
            ))
        })?;
        if self.tables.len() >= MAX_TABLES {
            self.tables.retain(|_, table| Arc::strong_count(table) > 1);
        }
        Ok(Arc::clone(self.tables.entry(id).or_insert(Arc::new(table.into()))))
    }
}
