//! Chooses a record's columns from its own types, if the config names no schema.

use std::collections::HashMap;
use std::sync::Arc;

use shardgate_api::json::Json;
use shardgate_api::schema::{Schema, Type};

use super::columns::Columns;
use super::{Options, Table};

/// A writer remembers this many combinations of a topic and a declared schema.
const MAX_SOURCES: usize = 100;

/// Records whose types contradict each other go to different files. This many are open for more.
const MAX_ALTERNATIVES: usize = 4;

const MAX_COLUMNS: usize = 2000;

/// The columns for records that have much the same fields.
struct Candidate {
    /// Covers all those records.
    schema: Schema,
    /// The parts of `schema` that have a column, in the columns' order.
    stored: Schema,
    table: Arc<Table>,
}

type Source = (Option<Arc<str>>, Option<Schema>);

#[derive(Default)]
pub(super) struct Inference(HashMap<Source, Vec<Candidate>, foldhash::fast::RandomState>);

impl Inference {
    /// The error is the reason to reject the record.
    pub(super) fn table_for(
        &mut self,
        source: Source,
        json: &Json,
        options: Options,
    ) -> Result<Arc<Table>, String> {
        if !matches!(json, Json::Object(_)) {
            return Err(format!("its value is {}, and must be an object", json.kind()));
        }
        if self.0.len() >= MAX_SOURCES && !self.0.contains_key(&source) {
            self.0.clear();
        }
        let declared = source.1.clone().unwrap_or_else(|| Schema::unknown().clone());
        let candidates = self.0.entry(source).or_default();
        for candidate in candidates.iter_mut() {
            if candidate
                .schema
                .fit(json)
                .is_ok_and(|schema| candidate.widen(schema, options).is_ok())
            {
                return Ok(Arc::clone(&candidate.table));
            }
        }
        let schema = declared
            .fit(json)
            .map_err(|error| format!("its value does not fit its types: {error}"))?;
        let stored = storable(&schema, None).ok_or("its value has no field with a value")?;
        let table = Arc::new(Table::from(columns(&stored, options)?));
        candidates.truncate(MAX_ALTERNATIVES - 1);
        candidates.insert(0, Candidate { schema, stored, table: Arc::clone(&table) });
        Ok(table)
    }
}

impl Candidate {
    fn widen(&mut self, schema: Schema, options: Options) -> Result<(), String> {
        if schema == self.schema {
            return Ok(());
        }
        if let Some(stored) =
            storable(&schema, Some(&self.stored)).filter(|new| *new != self.stored)
        {
            let columns = columns(&stored, options)?;
            if only_appends(&self.stored, &stored) {
                self.table.extend(columns);
            } else {
                self.table = Arc::new(columns.into());
            }
            self.stored = stored;
        }
        self.schema = schema;
        Ok(())
    }
}

fn columns(stored: &Schema, options: Options) -> Result<Columns, String> {
    let columns = Columns::of_schema(stored, options);
    let columns =
        columns.map_err(|why| format!("its value cannot be mapped to Parquet columns: {why}"))?;
    if columns.root.leaves > MAX_COLUMNS {
        return Err(format!("its value needs more than {MAX_COLUMNS} columns"));
    }
    Ok(columns)
}

/// The parts of `schema` whose types are known, all optional. The fields of `before` come first.
fn storable(schema: &Schema, before: Option<&Schema>) -> Option<Schema> {
    let item_before = before.and_then(|before| match before.kind() {
        Type::Array(item) | Type::Map(item) => Some(item),
        _ => None,
    });
    Some(Schema::new(match schema.kind() {
        Type::Unknown => return None,
        Type::Array(item) => Type::Array(storable(item, item_before)?),
        Type::Map(item) => Type::Map(storable(item, item_before)?),
        Type::Struct(fields) => {
            let old = before.into_iter().flat_map(Schema::fields).map(|(name, _)| name);
            let is_new = |name: &&Arc<str>| before.and_then(|before| before.field(name)).is_none();
            let names = old.chain(fields.iter().map(|(name, _)| name).filter(is_new));
            let stored: Vec<_> = names
                .filter_map(|name| {
                    let before = before.and_then(|before| before.field(name));
                    Some((Arc::clone(name), storable(fields.get(name)?, before)?))
                })
                .collect();
            return (!stored.is_empty()).then(|| Schema::of_fields(stored));
        }
        other => other.clone(),
    }))
}

/// Whether the rows of `old` are also rows of `new`.
fn only_appends(old: &Schema, new: &Schema) -> bool {
    match (old.kind(), new.kind()) {
        (Type::Struct(old), Type::Struct(new)) => {
            old.iter().zip(new.iter()).all(|((_, old), (_, new))| only_appends(old, new))
        }
        _ => old == new,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_share_a_file_until_a_column_s_type_changes() {
        let mut inference = Inference::default();
        let mut table = |text: &'static str| {
            let json = Json::parse(&text.into()).unwrap();
            inference.table_for((None, None), &json, Options::default()).unwrap()
        };
        let first = table(r#"{"a":null,"b":1}"#);
        assert!(Arc::ptr_eq(&first, &table(r#"{"a":{"c":true},"d":[]}"#)));
        assert!(!Arc::ptr_eq(&first, &table(r#"{"b":1.5}"#)));
        assert!(!Arc::ptr_eq(&first, &table(r#"{"b":"text"}"#)));
        let columns = first.columns();
        assert_eq!(
            Vec::from_iter(columns.arrow.fields().iter().map(|field| field.name())),
            ["b", "a"]
        );
    }
}
