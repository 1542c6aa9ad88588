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
//! Enable the feature `parquet`, and `avro`, `protobuf` or `json-schema` for each kind of schema
//! that the sink should accept. [`Compression`] is re-exported from the `parquet` crate.

mod columns;
mod file;
pub(crate) mod row;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::ConfigError;
use shardgate_api::json::Json;
use shardgate_api::{Checklist, Context, Error, Need, Record, Result};

pub use self::columns::Table;
pub use self::file::{Compression, GROUP_BYTES, ParquetFile};
use crate::codec::Codec;
use crate::codec::frame::SchemaId;
use crate::schema::{ConvertError, OnUnknownField, SchemaKeys, Schemas, schema_config};

const MAX_TABLES: usize = 100;

schema_config! {
    /// The schema that defines the Parquet columns.
    #[derive(Debug, Deserialize, JsonSchema)]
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ColumnTypes {
    /// Strings, which every query engine can read.
    #[default]
    Portable,
    /// Parquet's native types, which Spark 3 cannot read.
    Native,
}

/// Settings for converting values to columns.
#[derive(Clone, Copy, Default)]
pub(crate) struct Options {
    pub types: ColumnTypes,
    pub truncates_times: bool,
    pub ignores_unknown: bool,
}

/// The validated Parquet settings of a sink. Clones are cheap and share one schema cache.
#[derive(Clone)]
pub struct Parquet {
    schemas: Arc<Schemas>,
    options: Options,
}

impl Parquet {
    /// The permissions that the schema registry needs, for the sink's own `needs`.
    pub fn needs(&self) -> Vec<Need> {
        self.schemas.needs()
    }

    /// Adds a preflight check of the schema registry to `list`, if a registry is configured.
    ///
    /// A subject that depends on the topic is not checked, because a transform may change the
    /// topic.
    pub async fn check(&self, list: &mut Checklist) {
        if let Some(fetch) = self.schemas.check(None) {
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
        let schemas = keys.build(context)?;
        if let Schemas::Local(codec) = &schemas {
            Table::new(&**codec, options).map_err(|why| {
                ConfigError::new(format!("the schema cannot be mapped to Parquet columns: {why}"))
            })?;
        }
        Ok(Parquet { schemas: schemas.into(), options })
    }
}

/// Converts records to rows. Each writer of a sink has its own.
pub struct Rows {
    parquet: Parquet,
    /// The tables by schema id. Above `MAX_TABLES`, only the tables that the caller still holds are
    /// kept.
    tables: HashMap<Option<SchemaId>, Arc<Table>>,
}

impl Rows {
    /// Creates a converter with the sink's settings.
    pub fn new(parquet: Parquet) -> Self {
        Self { parquet, tables: HashMap::new() }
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
        let mut json = match record.value.as_ref().map(Json::parse) {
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
        own.inspect(|schema| schema.mark_times(&mut json));
        let schemas = Arc::clone(&self.parquet.schemas);
        loop {
            let written = schemas.for_topic(
                record.topic.as_deref().unwrap_or_default(),
                own,
                read_at,
                |id, codec| match self.table(id, &**codec) {
                    Ok(table) => row::write(&table, &json, row).map(|()| Ok(table)),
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
        let table = Table::new(codec, self.parquet.options).map_err(|why| {
            Error::fail(format!(
                "the schema with the id {} cannot be mapped to Parquet columns: {why}",
                id.unwrap_or(SchemaId::Number(0))
            ))
        })?;
        if self.tables.len() >= MAX_TABLES {
            self.tables.retain(|_, table| Arc::strong_count(table) > 1);
        }
        Ok(Arc::clone(self.tables.entry(id).or_insert(table.into())))
    }
}
