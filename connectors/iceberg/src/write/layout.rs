//! How records become the rows and files of a table, at one version of its schema and partition spec.

use std::collections::HashSet;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use iceberg::spec::{NestedFieldRef, PrimitiveType, SchemaRef};
use shardgate_api::{Error, Result};
use shardgate_formats::parquet::{self, Compression, Options};

use crate::catalog::name::TableName;
use crate::catalog::table::Table;
use crate::config::Settings;
use crate::partition::Partitioner;
use crate::schema::{file_schema, path_to, unsupported_required_field};

/// As in Iceberg's own writers, only this many columns have statistics in a manifest.
const MAX_COLUMNS_WITH_STATISTICS: usize = 100;

pub(crate) struct Layout {
    pub name: TableName,
    pub uuid: String,
    pub schema: SchemaRef,
    pub last_column_id: i32,
    /// The number of fields in all of the table's schemas, which every commit carries along.
    pub fields_in_history: usize,
    pub highest_schema_id: i32,
    pub columns: parquet::Table,
    pub spec_id: i32,
    pub partitioners: Vec<Partitioner>,
    /// `None` unless the mode is `upsert`.
    pub key: Option<Key>,
    pub compression: Compression,
    /// The ids of the columns whose counts go into manifests, and of those whose bounds do.
    pub counted: HashSet<i32>,
    pub bounded: HashSet<i32>,
    read_at: Mutex<Instant>,
}

/// The columns that identify a row.
pub(crate) struct Key {
    pub fields: Vec<NestedFieldRef>,
    pub columns: parquet::Table,
    /// Whether they are the table's identifier fields, because the config names none.
    pub is_of_table: bool,
}

impl Layout {
    /// Whether `table` now has a column that rows of this layout leave null, although their records may have
    /// had a value for it. The column was then dropped and added again, or its field was ignored.
    pub(crate) fn would_lose_values(&self, table: &Table, settings: &Settings) -> bool {
        let names = table.metadata.current_schema().field_id_to_name_map();
        let mut added = names.iter().filter(|(id, _)| self.schema.field_by_id(**id).is_none());
        added.any(|(_, name)| {
            settings.columns.ignores_unknown
                || self.schema.field_by_name_case_insensitive(name).is_some()
        })
    }

    pub(crate) fn new(settings: &Settings, table: &Table) -> Result<Self> {
        let metadata = &table.metadata;
        let unusable = |cause: String| {
            Error::retry(format!("cannot write to the table {}: {cause}", table.name))
        };
        let (schema, spec) = (metadata.current_schema(), metadata.default_partition_spec());
        let fields = schema.as_struct().fields();
        if let Some(name) = unsupported_required_field(fields) {
            return Err(unusable(format!(
                "its required column `{name}` has a type that the sink cannot write"
            )));
        }
        let in_file = file_schema(fields);
        let partitioners = spec
            .fields()
            .iter()
            .map(|field| Partitioner::new(field, schema, path_to(&in_file, field.source_id)));
        let compression = match table
            .property("write.parquet.compression-codec")
            .map(str::to_lowercase)
            .as_deref()
        {
            Some("uncompressed") => Compression::UNCOMPRESSED,
            Some("snappy") => Compression::SNAPPY,
            Some("gzip") => Compression::GZIP(Default::default()),
            _ => Compression::ZSTD(Default::default()),
        };
        let mut leaves: Vec<_> = schema
            .field_id_to_fields()
            .values()
            .filter(|field| field.field_type.is_primitive())
            .map(|field| field.id)
            .collect();
        leaves.sort_unstable();
        let mode = |(index, id): (usize, &i32)| {
            let own = table.property(&format!(
                "write.metadata.metrics.column.{}",
                schema.name_by_field_id(*id)?
            ));
            let usual = if index < MAX_COLUMNS_WITH_STATISTICS { "full" } else { "none" };
            Some((
                *id,
                own.or(table.property("write.metadata.metrics.default"))
                    .unwrap_or(usual)
                    .to_lowercase(),
            ))
        };
        let modes: Vec<_> =
            leaves.iter().enumerate().filter_map(mode).filter(|(_, mode)| mode != "none").collect();
        Ok(Self {
            name: table.name.clone(),
            uuid: table.uuid(),
            schema: schema.clone(),
            last_column_id: metadata.last_column_id(),
            fields_in_history: metadata
                .schemas_iter()
                .map(|schema| schema.field_id_to_fields().len())
                .sum(),
            highest_schema_id: metadata
                .schemas_iter()
                .map(|schema| schema.schema_id())
                .max()
                .unwrap_or(0),
            columns: parquet::Table::new(&in_file, settings.columns).map_err(unusable)?,
            spec_id: spec.spec_id(),
            partitioners: partitioners.collect::<Result<_, _>>().map_err(unusable)?,
            key: settings
                .is_upsert
                .then(|| Key::new(settings, schema))
                .transpose()
                .map_err(unusable)?,
            compression,
            counted: modes.iter().map(|(id, _)| *id).collect(),
            bounded: modes.iter().filter(|(_, mode)| mode != "counts").map(|(id, _)| *id).collect(),
            read_at: Mutex::new(Instant::now()),
        })
    }

    pub(super) fn is_same_as(&self, other: &Self) -> bool {
        let version = |own: &Self| {
            (own.schema.schema_id(), own.highest_schema_id, own.spec_id, own.compression)
        };
        version(self) == version(other)
            && (&self.counted, &self.bounded) == (&other.counted, &other.bounded)
    }

    pub(super) fn key_ids(&self) -> Vec<i32> {
        self.key.iter().flat_map(|key| &key.fields).map(|field| field.id).collect()
    }

    /// When the table was last seen to have this layout.
    pub(super) fn read_at(&self) -> Instant {
        *self.read_at.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn note_fresh(&self) {
        *self.read_at.lock().unwrap_or_else(PoisonError::into_inner) = Instant::now();
    }
}

impl Key {
    pub(super) fn new(settings: &Settings, schema: &iceberg::spec::Schema) -> Result<Self, String> {
        let top_level = schema.as_struct().fields();
        let by_name = |name: &String| {
            let exact = top_level.iter().find(|field| field.name == *name);
            let found = exact
                .or_else(|| top_level.iter().find(|field| field.name.eq_ignore_ascii_case(name)));
            found
                .cloned()
                .ok_or_else(|| format!("`key` names `{name}`, which is no top-level column"))
        };
        let by_id = |id| {
            schema
                .as_struct()
                .field_by_id(id)
                .cloned()
                .ok_or_else(|| "its identifier fields are nested; set `key`".to_owned())
        };
        let mut fields: Vec<_> = match settings.key.is_empty() {
            true => schema.identifier_field_ids().map(by_id).collect::<Result<_, _>>()?,
            false => settings.key.iter().map(by_name).collect::<Result<_, _>>()?,
        };
        if fields.is_empty() {
            return Err("it has no identifier fields, which `upsert` needs. Set `key`".into());
        }
        let is_exact =
            |kind: &PrimitiveType| !matches!(kind, PrimitiveType::Float | PrimitiveType::Double);
        if let Some(field) =
            fields.iter().find(|field| !field.field_type.as_primitive_type().is_some_and(is_exact))
        {
            return Err(format!(
                "the key column `{}` cannot be a floating-point number, a struct, a list or a map",
                field.name.escape_debug()
            ));
        }
        fields.sort_by_key(|field| field.id);
        let columns = parquet::Table::new(
            &file_schema(&fields),
            Options { ignores_unknown: true, ..settings.columns },
        )?;
        Ok(Self { fields, columns, is_of_table: settings.key.is_empty() })
    }
}
