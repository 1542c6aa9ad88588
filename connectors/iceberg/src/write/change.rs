//! Converts a record to a row or a deletion. No I/O.

use iceberg::spec::{Datum, NestedFieldRef, PrimitiveType};
use shardgate_api::json::{Json, Object};
use shardgate_api::schema::{Schema, Type};
use shardgate_api::{Bytes, Record};

use super::layout::{Key, Layout};

pub(super) const NEEDS_UPSERT: &str = "it is a tombstone or a truncation, which only `mode: upsert` applies. Drop those with a `filter`";

/// What a record does to its table.
pub(super) enum Change {
    /// Adds [`Converter::row`] to this partition. An upsert also deletes older rows with [`Converter::key`].
    Row(Vec<Option<Datum>>),
    /// Deletes the rows with [`Converter::key`].
    Delete,
    Truncate,
}

#[derive(Default)]
pub(super) struct Converter {
    pub row: Vec<u8>,
    pub key: Vec<u8>,
    /// The record key of the last upsert that had one, and the key of its row.
    last_keys: Option<(Bytes, Vec<u8>)>,
}

/// The name of a key column, and whether JSON has its values as strings.
pub(super) type KeyColumn<'a> = (&'a str, bool);

/// A record's fields, with their declared types.
pub(super) struct Fields {
    pub json: Json,
    pub schema: Schema,
}

impl Fields {
    /// The fields of the value. The record's key supplies the `key_columns` that the value lacks.
    pub(super) fn of(record: &Record, key_columns: &[KeyColumn<'_>]) -> Result<Self, String> {
        let json = match record.value.as_ref().map(Json::parse) {
            None => Json::Object(Object::default()),
            Some(Ok(json @ Json::Object(_))) => json,
            Some(Ok(other)) => {
                return Err(format!("its value is {}, and must be an object", other.kind()));
            }
            Some(Err(error)) => {
                return Err(format!(
                    "its value is not JSON: {error}. `decode` reads other formats"
                ));
            }
        };
        let mut fields = Self {
            json,
            schema: record.annotations.value_schema().unwrap_or(Schema::unknown()).clone(),
        };
        fields.fill_key(record.key.as_ref(), record.annotations.key_schema(), key_columns);
        Ok(fields)
    }

    fn fill_key(
        &mut self,
        key: Option<&Bytes>,
        declared: Option<&Schema>,
        columns: &[KeyColumn<'_>],
    ) {
        let (Json::Object(own), Some(key)) = (&mut self.json, key) else { return };
        let missing: Vec<_> =
            columns.iter().filter(|(name, _)| find(own, name).is_none()).collect();
        if missing.is_empty() {
            return;
        }
        let parsed = Json::parse(key).ok();
        for &(name, is_text) in missing {
            let found = match &parsed {
                Some(Json::Object(fields)) => find(fields, name)
                    .map(|(own, json)| (json.clone(), Schema::field_or_unknown(declared, own))),
                _ if columns.len() > 1 => None,
                parsed => {
                    let declared = declared.unwrap_or(Schema::unknown());
                    let is_json = |json: &Json| match declared.kind() {
                        Type::String => false,
                        Type::Unknown => !is_text || json.as_str().is_some(),
                        _ => true,
                    };
                    let text = || str::from_utf8(key).ok().map(Json::from);
                    parsed.clone().filter(is_json).or_else(text).map(|json| (json, declared))
                }
            };
            if let Some((json, schema)) = found {
                own.insert(name, json);
                self.schema = self.schema.with_field(name, schema.clone());
            }
        }
    }
}

fn find<'a>(object: &'a Object, name: &str) -> Option<(&'a str, &'a Json)> {
    object.iter().find(|(own, _)| own.eq_ignore_ascii_case(name)).map(|(own, json)| (&**own, json))
}

pub(super) fn key_columns(key: Option<&Key>) -> Vec<KeyColumn<'_>> {
    fn column(field: &NestedFieldRef) -> KeyColumn<'_> {
        use PrimitiveType::{Boolean, Decimal, Int, Long};
        (
            &field.name,
            !matches!(
                field.field_type.as_primitive_type(),
                Some(Boolean | Int | Long | Decimal { .. })
            ),
        )
    }
    key.iter().flat_map(|key| &key.fields).map(column).collect()
}

impl Key {
    pub(super) fn require_values(&self, json: &Json) -> Result<(), String> {
        let has_value = |field: &&NestedFieldRef| matches!(json, Json::Object(object) if find(object, &field.name).is_some_and(|(_, json)| *json != Json::Null));
        match self.fields.iter().find(|field| !has_value(field)) {
            Some(field) => {
                Err(format!("neither its value nor its key has the key column `{}`", field.name))
            }
            None => Ok(()),
        }
    }

    /// Replaces the contents of `out` with the key of the row that has `fields`.
    fn write(&self, Fields { json, schema }: &Fields, out: &mut Vec<u8>) -> Result<(), String> {
        self.require_values(json)?;
        self.columns
            .write(json, Some(schema), out)
            .map_err(|why| format!("its key does not fit the table: {why}"))
    }
}

impl Converter {
    /// Each open table has a converter, so none may keep the buffers of a large record.
    pub(super) fn release_memory(&mut self) {
        for buffer in [&mut self.row, &mut self.key] {
            buffer.clear();
            buffer.shrink_to(16 << 10);
        }
    }

    /// The error is the reason to reject the record.
    pub(super) fn convert(&mut self, layout: &Layout, record: &Record) -> Result<Change, String> {
        match (&layout.key, &record.value) {
            (Some(_), None) if record.annotations.is_truncate() => return Ok(Change::Truncate),
            (None, None) => {
                return Err(NEEDS_UPSERT.into());
            }
            _ => {}
        }
        let columns = key_columns(layout.key.as_ref());
        let fields = Fields::of(record, &columns)?;
        if let Some(key) = &layout.key {
            if key.is_of_table
                && record.key.as_ref().is_some_and(|own| has_more_fields(own, columns.len()))
            {
                return Err("its key has more fields than the table has identifier fields, so it could replace another key's row. Set `key`".into());
            }
            key.write(&fields, &mut self.key)?;
            if record.value.is_none() {
                return self.check_keys_name_rows(key, record).map(|()| Change::Delete);
            }
            if let Some((name, _)) = fields.schema.fields().find(|(_, field)| field.is_unchanged())
            {
                return Err(format!(
                    "the field `{}` stands for a large value that has not changed, and an Iceberg row is replaced \
                     as a whole. Give the origin's table REPLICA IDENTITY FULL",
                    name.escape_debug()
                ));
            }
        }
        let written = layout.columns.write(&fields.json, Some(&fields.schema), &mut self.row);
        written.map_err(|why| format!("its value does not fit the table: {why}"))?;
        let partition = layout
            .partitioners
            .iter()
            .map(|partitioner| partitioner.value(&layout.columns, &self.row));
        let partition = partition.collect::<Result<_, _>>()?;
        if let Some(own) = record.key.as_ref().filter(|_| layout.key.is_some()) {
            // A slice would keep the source's whole page in memory.
            self.last_keys = Some((Bytes::copy_from_slice(own), self.key.clone()));
        }
        Ok(Change::Row(partition))
    }

    /// Fails if the last upsert's record key is not the key of its row. A tombstone would then delete
    /// nothing, or the wrong row.
    fn check_keys_name_rows(&self, key: &Key, tombstone: &Record) -> Result<(), String> {
        let Some((record_key, row_key)) = &self.last_keys else { return Ok(()) };
        let mut earlier = tombstone.clone();
        earlier.key = Some(record_key.clone());
        let mut named = Vec::new();
        let is_named = Fields::of(&earlier, &key_columns(Some(key)))
            .and_then(|fields| key.write(&fields, &mut named));
        if is_named.is_ok() && named == *row_key {
            return Ok(());
        }
        Err("it is a tombstone, and the records' keys do not match their rows' key columns. Give records a key that \
             is those columns as JSON, or the one column's value".into())
    }
}

fn has_more_fields(key: &Bytes, count: usize) -> bool {
    let commas = key.iter().filter(|byte| **byte == b',').count();
    commas >= count && matches!(Json::parse(key), Ok(Json::Object(fields)) if fields.len() > count)
}

/// The table and the key of the row that an upsert replaces.
pub(crate) fn replaced_key(layout: &Layout, record: &Record) -> Option<Vec<u8>> {
    let (key, mut out) = (layout.key.as_ref()?, Vec::new());
    if !record.annotations.is_truncate() {
        key.write(&Fields::of(record, &key_columns(Some(key))).ok()?, &mut out).ok()?;
    }
    Some([layout.name.to_string().into_bytes(), vec![0], out].concat())
}
