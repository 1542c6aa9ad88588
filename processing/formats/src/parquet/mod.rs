//! Parquet, for the `s3` sink. Nothing here is promised to other crates.
//!
//! A record is checked and cut into its columns' values as it comes, and waits as such a row in the
//! sink's spool. At a commit, an object's rows are sorted into columns, one row group at a time.

mod columns;
mod file;
pub(crate) mod row;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::{ConfigError, Template};
use shardgate_api::json::Json;
use shardgate_api::{Checklist, Context, Error, Record, Result};

pub use self::columns::Table;
pub use self::file::{Compression, GROUP_BYTES, ParquetFile};
use crate::codec::{Codec, Format};
use crate::keys::{Keys, OnUnknownField, ReferenceKeys};
use crate::registry::{RegistryKeys, Version};
use crate::schemas::{Schemas, Setback};

const MOST_TABLES: usize = 100;

/// The schema that defines the Parquet columns.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ParquetConfig {
    /// What the schema is written in. Default: what the registry says, or the ending of `schema_file`.
    format: Option<Format>,
    /// The schema's file.
    schema_file: Option<String>,
    /// The same, as text.
    schema: Option<String>,
    /// The schemas that it uses.
    #[serde(default)]
    references: Vec<ReferenceKeys>,
    /// A schema registry to take it from instead.
    registry: Option<RegistryKeys>,
    /// The subject there. Default: `{topic}-value`.
    subject: Option<Template>,
    /// Its version. Default: `latest`.
    version: Option<Version>,
    /// The Protobuf message. Default: the schema's first.
    message: Option<String>,
    /// What becomes of a field that has no column. Default: `reject`.
    #[serde(default)]
    on_unknown_field: OnUnknownField,
    /// The column types of times of day, nanosecond timestamps and UUIDs. Default: `portable`.
    #[serde(default)]
    types: ColumnTypes,
    /// Whether a time that is finer than its column is cut short. Default: it is rejected.
    #[serde(default)]
    truncate_times: bool,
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
        let Self {
            format,
            schema_file,
            schema,
            references,
            registry,
            subject,
            version,
            message,
            on_unknown_field,
            types,
            truncate_times,
        } = self;
        let ignores_unknown = on_unknown_field == OnUnknownField::Ignore;
        let options = Options { types, truncates_times: truncate_times, ignores_unknown };
        if registry.is_some() && (schema.is_some() || schema_file.is_some()) {
            return Err(ConfigError::new("cannot be combined with a given schema; remove one")
                .under("registry"));
        }
        let keys = Keys {
            format,
            registry,
            subject,
            version,
            schema,
            schema_file,
            references,
            message,
            on_unknown_field,
            tries_earlier: true,
            ..Keys::default()
        };
        let schemas = keys.build(context)?;
        if let Schemas::Local(codec) = &schemas {
            Table::new(&**codec, options)
                .map_err(|why| ConfigError::new(format!("the schema makes no Parquet: {why}")))?;
        }
        Ok(Parquet { schemas: schemas.into(), options })
    }
}

/// Converts records to rows. Each writer of a sink has its own.
pub struct Rows {
    parquet: Parquet,
    /// The tables by schema id. Above `MAX_TABLES`, only the tables that the caller still holds are
    /// kept.
    tables: HashMap<Option<u32>, Arc<Table>>,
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
                    "it is a tombstone, which has no row. Drop those with a `filter`".into()
                ));
            }
        };
        record.times.restore(&mut json);
        let schemas = Arc::clone(&self.parquet.schemas);
        loop {
            let written = schemas.for_topic(
                record.topic.as_deref().unwrap_or_default(),
                read_at,
                |id, codec| match self.table(id, &**codec) {
                    Ok(table) => row::write(&table, &json, row).map(|()| Ok(table)),
                    failed => Ok(failed),
                },
            );
            match written {
                Ok(table) => return table.map(Ok),
                Err(Setback::Rejected(why)) => return Ok(Err(format!("its value {why}"))),
                Err(Setback::Wait(fetch)) => fetch.await?,
            }
        }
    }

    fn table(&mut self, id: Option<u32>, codec: &dyn Codec) -> Result<Arc<Table>> {
        if let Some(table) = self.tables.get(&id) {
            return Ok(Arc::clone(table));
        }
        let table = Table::new(codec, self.parquet.options).map_err(|why| {
            Error::fail(format!(
                "the schema with the id {} makes no Parquet: {why}",
                id.unwrap_or_default()
            ))
        })?;
        if self.tables.len() >= MOST_TABLES {
            self.tables.retain(|_, table| Arc::strong_count(table) > 1);
        }
        Ok(Arc::clone(self.tables.entry(id).or_insert(table.into())))
    }
}
