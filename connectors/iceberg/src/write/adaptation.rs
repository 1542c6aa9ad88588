//! Creates a table, or changes its columns, so that a record fits.

use std::collections::{BTreeMap, HashSet};

use iceberg::spec::{NestedFieldRef, Schema};
use iceberg::{TableRequirement, TableUpdate};
use serde_json::json;
use shardgate_api::json::Json;
use shardgate_api::{Error, Record, Result};
use shardgate_formats::parquet;
use tracing::info;

use super::change::{Fields, KeyColumn, NEEDS_UPSERT, key_columns};
use super::layout::{Key, Layout};
use crate::catalog::Outcome;
use crate::catalog::name::TableName;
use crate::commit::expiry::CREATED_PROPERTY;
use crate::config::Settings;
use crate::schema::evolution::Evolution;
use crate::schema::{file_schema, path_to};

/// Other tasks change a table at the same time, so one record may need this many attempts.
pub(super) const MAX_ATTEMPTS: usize = 100;

/// New columns get their types from up to this many records, of up to this size together.
const MAX_SAMPLES: usize = 1000;
const MAX_SAMPLE_BYTES: usize = 1 << 20;

const MAX_TABLES: usize = 1000;

/// A table keeps its old schemas. This many fields make about 8 MB of metadata, and Glue allows 20.
const MAX_FIELDS_IN_HISTORY: usize = 100_000;

/// The id of a table's first partition field.
const FIRST_PARTITION_ID: i32 = 1000;

pub(super) struct Adaptation<'a> {
    pub settings: &'a Settings,
    pub name: &'a TableName,
    /// The first one must fit. The others help to choose the columns.
    pub records: &'a [Record],
}

/// What new columns are derived from.
struct Base<'a> {
    schema: Option<&'a Schema>,
    last_id: i32,
    /// See [`Evolution`].
    key: Vec<String>,
    times: Vec<String>,
}

impl Base<'_> {
    /// The schema for `samples`, and the columns of its files.
    fn extended(
        &self,
        settings: &Settings,
        samples: &[&Fields],
    ) -> Result<(Schema, parquet::Table), String> {
        let samples: Vec<_> =
            samples.iter().map(|Fields { json, schema }| (json, schema)).collect();
        let (old, count) = self
            .schema
            .map_or((&[][..], 0), |old| (old.as_struct().fields(), old.field_id_to_fields().len()));
        let fields =
            Evolution::new(self.last_id, count, &self.key, &self.times).columns(old, &samples)?;
        if fields.is_empty() {
            return Err("its value has no field with a value, from which to make a column".into());
        }
        let is_key = |field: &&NestedFieldRef| self.key.contains(&field.name.to_lowercase());
        let identifiers: Vec<_> = match self.schema {
            Some(old) => old.identifier_field_ids().collect(),
            None => fields.iter().filter(is_key).map(|field| field.id).collect(),
        };
        let columns = parquet::Table::new(&file_schema(&fields), settings.columns)?;
        let schema =
            Schema::builder().with_fields(fields).with_identifier_field_ids(identifiers).build();
        let schema = schema.map_err(|error| {
            format!("its fields make no valid table: {}", error.message().escape_debug())
        })?;
        let names: HashSet<_> =
            schema.field_id_to_name_map().values().map(|name| name.to_lowercase()).collect();
        if names.len() < schema.field_id_to_name_map().len() {
            return Err("the full names of two of its fields differ only in letter case".into());
        }
        Ok((schema, columns))
    }

    /// The schema for the first of `samples`, and for as many of the others as fit it.
    fn schema_for(&self, settings: &Settings, samples: &[Fields]) -> Result<Schema, String> {
        let fits = |columns: &parquet::Table, sample: &Fields| {
            columns.write(&sample.json, Some(&sample.schema), &mut Vec::new())
        };
        let mut chosen: Vec<_> = samples.iter().collect();
        // A record that will be rejected must leave no trace in the table.
        for _ in 0..2 {
            let Ok((schema, columns)) = self.extended(settings, &chosen) else { break };
            let count = chosen.len();
            if fits(&columns, &samples[0]).is_err() {
                break;
            }
            chosen.retain(|sample| fits(&columns, sample).is_ok());
            if chosen.len() == count {
                return Ok(schema);
            }
        }
        let (schema, columns) = self.extended(settings, &[&samples[0]])?;
        fits(&columns, &samples[0])
            .map_err(|why| format!("its value does not fit the table: {why}"))?;
        Ok(schema)
    }
}

impl Adaptation<'_> {
    fn samples(&self, key: &[KeyColumn<'_>], limit: usize) -> Result<Vec<Fields>, String> {
        let mut bytes = 0;
        let others = self.records[1..].iter().take(limit - 1).take_while(|record| {
            bytes += record.size();
            bytes <= MAX_SAMPLE_BYTES
        });
        let others = others
            .filter(|record| record.value.is_some())
            .filter_map(|record| Fields::of(record, key).ok());
        Ok([Fields::of(&self.records[0], key)?].into_iter().chain(others).collect())
    }

    /// Returns whether the table must be read again, because it may have changed. The inner error is why no
    /// change would help.
    pub(super) async fn evolve(&self, layout: &Layout) -> Result<Result<bool, String>> {
        let schema = match self.evolved(layout) {
            Ok(Some(schema)) => schema
                .into_builder()
                .with_schema_id(layout.highest_schema_id + 1)
                .build()
                .map_err(Error::fail)?,
            unchanged => return Ok(unchanged.map(|_| false)),
        };
        let requirements = [
            TableRequirement::UuidMatch { uuid: layout.uuid.parse().map_err(Error::fail)? },
            TableRequirement::CurrentSchemaIdMatch { current_schema_id: layout.schema.schema_id() },
            TableRequirement::LastAssignedFieldIdMatch {
                last_assigned_field_id: layout.last_column_id,
            },
        ];
        // -1 stands for the schema that this request adds.
        let updates =
            [TableUpdate::AddSchema { schema }, TableUpdate::SetCurrentSchema { schema_id: -1 }];
        match self.settings.catalog.commit(self.name, &requirements, &updates).await? {
            Outcome::Applied(_) => info!(table = %self.name, "changed the table's columns"),
            Outcome::Conflict => {}
            Outcome::Refused(error) | Outcome::Unknown(error) => return Err(error),
        }
        Ok(Ok(true))
    }

    fn evolved(&self, layout: &Layout) -> Result<Option<Schema>, String> {
        let (old, columns) = (&*layout.schema, key_columns(layout.key.as_ref()));
        let identifiers = old.identifier_field_ids().filter_map(|id| old.name_by_field_id(id));
        let key = identifiers
            .chain(columns.iter().map(|(name, _)| *name))
            .map(str::to_lowercase)
            .collect();
        let base =
            Base { schema: Some(old), last_id: layout.last_column_id, key, times: Vec::new() };
        // Most records that do not fit cannot be helped, so the first look is at this one alone.
        let first = self.samples(&columns, 1)?;
        if let Some(key) = &layout.key {
            key.require_values(&first[0].json)?;
        }
        if base.schema_for(self.settings, &first)?.as_struct() == old.as_struct() {
            return Ok(None);
        }
        if layout.fields_in_history > MAX_FIELDS_IN_HISTORY {
            return Err(format!(
                "it needs a change of columns, and the table's old schemas already have over {MAX_FIELDS_IN_HISTORY} \
                 fields together. Remove them with the catalog's maintenance"
            ));
        }
        base.schema_for(self.settings, &self.samples(&columns, MAX_SAMPLES)?).map(Some)
    }

    /// The inner error is why no table can be made for the record.
    pub(super) async fn create(&self) -> Result<Result<(), String>> {
        let Self { settings, name, .. } = self;
        let request = match self.creation() {
            Ok(request) => request,
            Err(reason) => return Ok(Err(reason)),
        };
        if settings.target.fixed().is_none()
            && settings.catalog.count_tables(name.namespace(), MAX_TABLES).await?
                >= Some(MAX_TABLES)
        {
            return Ok(Err(format!(
                "its table {name} does not exist, and the sink creates none in a namespace that has {MAX_TABLES}"
            )));
        }
        info!(table = %name, "creating a table");
        settings.catalog.create(name, &request).await.map(Ok)
    }

    fn creation(&self) -> Result<serde_json::Value, String> {
        let Self { settings, name, records } = self;
        if records[0].value.is_none() {
            return Err(NEEDS_UPSERT.into());
        }
        let key = match records[0].key.as_ref().map(Json::parse) {
            _ if !settings.is_upsert || !settings.key.is_empty() => settings.key.clone(),
            Some(Ok(Json::Object(fields))) if (1..=32).contains(&fields.len()) => {
                fields.iter().map(|(name, _)| name.to_string()).collect()
            }
            _ => return Err(
                "its key is no JSON object whose fields could identify the table's rows. Set `key`"
                    .into(),
            ),
        };
        let by_time = settings.partition_by.iter().filter(|term| term.is_by_time());
        let times = by_time.map(|term| term.column.to_lowercase()).collect();
        let base = Base {
            schema: None,
            last_id: 0,
            key: key.iter().map(|name| name.to_lowercase()).collect(),
            times,
        };
        let columns: Vec<_> = key.iter().map(|name| (&**name, true)).collect();
        let samples = self.samples(&columns, MAX_SAMPLES)?;
        let schema = base.schema_for(settings, &samples)?;
        if settings.is_upsert {
            let key = Key::new(settings, &schema)
                .map_err(|why| format!("its fields make no table for upserts: {why}"))?;
            key.require_values(&samples[0].json)?;
            if key.fields.len() < columns.len() {
                return Err("a field of its key is null".into());
            }
        }

        let mut spec = Vec::new();
        for (id, term) in (FIRST_PARTITION_ID..).zip(&settings.partition_by) {
            let (column, transform) = (&term.column, term.transform);
            let source = schema.field_by_name_case_insensitive(column).filter(|source| {
                path_to(&file_schema(schema.as_struct().fields()), source.id).is_some()
            });
            let source = source.ok_or_else(|| format!("the field `{column}` of `partition_by` is missing, null or in a list, so no table can be created"))?;
            transform.result_type(&source.field_type).map_err(|_| {
                format!(
                    "the field `{column}` is a {}, which cannot be partitioned by `{transform}`",
                    source.field_type
                )
            })?;
            let name = term.name().replacen(
                column,
                schema.name_by_field_id(source.id).unwrap_or(column),
                1,
            );
            let is_taken = schema.field_by_name(&name).is_some_and(|field| field.id != source.id);
            let name = if is_taken { format!("{name}_partition") } else { name };
            spec.push(json!({ "source-id": source.id, "field-id": id, "name": name, "transform": transform }));
        }
        let defaults = [
            ("format-version", "2"),
            ("write.parquet.compression-codec", "zstd"),
            ("write.metadata.delete-after-commit.enabled", "true"),
            (CREATED_PROPERTY, "true"),
        ];
        let own = settings.properties.iter().map(|(key, value)| (&**key, &**value));
        let properties: BTreeMap<_, _> = defaults.into_iter().chain(own).collect();
        let mut request = json!({ "name": name.table(), "schema": schema, "partition-spec": { "spec-id": 0, "fields": spec }, "properties": properties });
        if let Some(folder) = &settings.location {
            request["location"] =
                format!("{}/{}", folder.trim_end_matches('/'), name.table()).into();
        }
        Ok(request)
    }
}
