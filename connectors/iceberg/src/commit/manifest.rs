//! Encodes manifests, which are Avro files that list data files or delete files. No I/O.
//!
//! The `iceberg` crate's writer leaks memory for each partition value that it writes, and cannot write
//! every partition type. Here each entry is an Avro block of its own, so a merge copies the entries
//! without decoding them.

use std::collections::BTreeMap;

use iceberg::spec::{Datum, FieldSummary, PrimitiveLiteral, PrimitiveType, Schema, Type};
use serde_json::{Value, json};

use super::avro::{
    MAGIC, NULL, SYNC_MARKER, put_array, put_block, put_bytes, put_long, put_map, put_optional,
    take_bytes, take_long,
};
use crate::partition::Partitioner;

const EXISTING: i64 = 0;
const ADDED: i64 = 1;

/// What a manifest says of one file. The maps are by field id.
#[derive(Default)]
pub(crate) struct FileEntry {
    pub url: String,
    pub partition: Vec<Option<Datum>>,
    pub rows: u64,
    pub bytes: u64,
    pub column_sizes: BTreeMap<i32, i64>,
    pub value_counts: BTreeMap<i32, i64>,
    pub null_counts: BTreeMap<i32, i64>,
    pub lower_bounds: BTreeMap<i32, Vec<u8>>,
    pub upper_bounds: BTreeMap<i32, Vec<u8>>,
    pub split_offsets: Vec<i64>,
    /// For a delete file: the ids of its key columns.
    pub equality_ids: Option<Vec<i32>>,
}

/// A manifest that is being written.
pub(crate) struct Manifest {
    pub bytes: Vec<u8>,
    /// The range of each partition field's values.
    ranges: Vec<Range>,
}

/// The start of a manifest's file name. Manifests can be merged if theirs are the same.
pub(crate) fn family(spec_id: i32, partitioners: &[Partitioner], deletes: bool) -> String {
    let digest = crc32fast::hash(entry_schema(partitioners).to_string().as_bytes());
    format!("shardgate-{}{spec_id}{digest:08x}", if deletes { 'd' } else { 'm' })
}

impl Manifest {
    pub(crate) fn new(
        schema: &Schema,
        spec_id: i32,
        partitioners: &[Partitioner],
        deletes: bool,
    ) -> Self {
        let spec: Vec<_> = partitioners.iter().map(|partitioner| &partitioner.field).collect();
        let metadata = [
            ("avro.schema", entry_schema(partitioners).to_string()),
            ("avro.codec", "null".into()),
            ("schema", json!(schema).to_string()),
            ("schema-id", schema.schema_id().to_string()),
            ("partition-spec", json!(spec).to_string()),
            ("partition-spec-id", spec_id.to_string()),
            ("format-version", "2".into()),
            ("content", if deletes { "deletes" } else { "data" }.into()),
        ];
        let mut bytes = MAGIC.to_vec();
        put_array(&mut bytes, metadata.iter(), |out, (key, value)| {
            put_bytes(out, key.as_bytes());
            put_bytes(out, value.as_bytes());
        });
        bytes.extend(SYNC_MARKER);
        Self { bytes, ranges: partitioners.iter().map(|_| Range::default()).collect() }
    }

    /// The entry inherits its snapshot and its sequence number from the manifest list. So the manifest is
    /// valid for any attempt to commit it.
    pub(crate) fn add(&mut self, file: &FileEntry) {
        let mut entry = Vec::new();
        let out = &mut entry;
        let content = if file.equality_ids.is_some() { 2 } else { 0 };
        [ADDED, NULL, NULL, NULL, content].into_iter().for_each(|number| put_long(out, number));
        put_bytes(out, file.url.as_bytes());
        put_bytes(out, b"PARQUET");
        for (value, range) in file.partition.iter().zip(&mut self.ranges) {
            range.include(value.clone());
            put_optional(out, value.as_ref(), put_datum);
        }
        put_long(out, file.rows.cast_signed());
        put_long(out, file.bytes.cast_signed());
        for counts in [&file.column_sizes, &file.value_counts, &file.null_counts] {
            put_map(out, counts, |out, count| put_long(out, *count));
        }
        for bounds in [&file.lower_bounds, &file.upper_bounds] {
            put_map(out, bounds, |out, bound| put_bytes(out, bound));
        }
        put_optional(out, Some(&file.split_offsets), |out, all| {
            put_array(out, all.iter().copied(), put_long)
        });
        put_optional(out, file.equality_ids.as_ref(), |out, all| {
            put_array(out, all.iter().map(|id| i64::from(*id)), put_long)
        });
        put_block(&mut self.bytes, &entry);
    }

    pub(crate) fn partitions(&self) -> Option<Vec<FieldSummary>> {
        self.ranges.iter().map(Range::summary).collect()
    }
}

/// Appends the entries of one of our own manifests to `merged`, as existing entries. The first manifest
/// also supplies the header. Returns `None` if `manifest` is damaged.
pub(super) fn append_existing(
    merged: &mut Vec<u8>,
    manifest: &[u8],
    snapshot_id: i64,
    sequence: i64,
) -> Option<()> {
    let mut input = manifest.strip_prefix(MAGIC)?;
    for _ in 0..take_long(&mut input)?.checked_mul(2)? {
        take_bytes(&mut input)?;
    }
    input = input.strip_prefix(&[0])?.strip_prefix(SYNC_MARKER)?;
    if merged.is_empty() {
        merged.extend(&manifest[..manifest.len() - input.len()]);
    }
    while !input.is_empty() {
        take_long(&mut input).filter(|entries| *entries == 1)?;
        let mut old = take_bytes(&mut input)?;
        input = input.strip_prefix(SYNC_MARKER)?;
        let mut entry = Vec::new();
        take_long(&mut old)?;
        put_long(&mut entry, EXISTING);
        for inherited in [snapshot_id, sequence, sequence] {
            let number =
                if take_long(&mut old)? == NULL { inherited } else { take_long(&mut old)? };
            put_optional(&mut entry, Some(number), put_long);
        }
        entry.extend(old);
        put_block(merged, &entry);
    }
    Some(())
}

/// The values of one partition field in a manifest.
#[derive(Default)]
pub(super) struct Range {
    pub has_null: bool,
    pub has_nan: bool,
    bounds: Option<(Datum, Datum)>,
}

impl Range {
    pub(super) fn include(&mut self, value: Option<Datum>) {
        match (value, &mut self.bounds) {
            (None, _) => self.has_null = true,
            (Some(value), _) if value.is_nan() => self.has_nan = true,
            (Some(value), None) => self.bounds = Some((value.clone(), value)),
            (Some(value), Some((lower, _))) if value < *lower => *lower = value,
            (Some(value), Some((_, upper))) if value > *upper => *upper = value,
            (Some(_), Some(_)) => {}
        }
    }

    /// Returns `None` for UUIDs, because readers disagree on their order.
    pub(super) fn summary(&self) -> Option<FieldSummary> {
        let (lower, upper) = self.bounds.as_ref().map(|(lower, upper)| (lower, upper)).unzip();
        let bytes = |bound: Option<&Datum>| bound?.to_bytes().ok();
        let is_ordered = lower.is_none_or(|lower| *lower.data_type() != PrimitiveType::Uuid);
        is_ordered.then(|| FieldSummary {
            contains_null: self.has_null,
            contains_nan: Some(self.has_nan),
            lower_bound: bytes(lower),
            upper_bound: bytes(upper),
        })
    }
}

/// The Avro schema of an entry, with the field ids of Iceberg's specification.
fn entry_schema(partitioners: &[Partitioner]) -> Value {
    let required =
        |id: i32, name: &str, kind: Value| json!({ "name": name, "type": kind, "field-id": id });
    let optional = |id: i32, name: &str, kind: Value| json!({ "name": name, "type": ["null", kind], "default": null, "field-id": id });
    let record = |name: &str, fields: Vec<Value>| json!({ "type": "record", "name": name, "fields": fields });
    let map = |key: i32, value: i32, kind: &str| {
        let fields =
            vec![required(key, "key", json!("int")), required(value, "value", json!(kind))];
        json!({ "type": "array", "items": record(&format!("k{key}_v{value}"), fields), "logicalType": "map" })
    };
    let list = |id: i32, kind: &str| json!({ "type": "array", "items": kind, "element-id": id });
    let partition = partitioners.iter().map(|Partitioner { field, result_type, .. }| {
        optional(field.field_id, &avro_name(&field.name), avro_type(result_type, field.field_id))
    });
    let file = vec![
        required(134, "content", json!("int")),
        required(100, "file_path", json!("string")),
        required(101, "file_format", json!("string")),
        required(102, "partition", record("r102", partition.collect())),
        required(103, "record_count", json!("long")),
        required(104, "file_size_in_bytes", json!("long")),
        optional(108, "column_sizes", map(117, 118, "long")),
        optional(109, "value_counts", map(119, 120, "long")),
        optional(110, "null_value_counts", map(121, 122, "long")),
        optional(125, "lower_bounds", map(126, 127, "bytes")),
        optional(128, "upper_bounds", map(129, 130, "bytes")),
        optional(132, "split_offsets", list(133, "long")),
        optional(135, "equality_ids", list(136, "int")),
    ];
    let entry = vec![
        required(0, "status", json!("int")),
        optional(1, "snapshot_id", json!("long")),
        optional(3, "sequence_number", json!("long")),
        optional(4, "file_sequence_number", json!("long")),
        required(2, "data_file", record("r2", file)),
    ];
    record("manifest_entry", entry)
}

/// Escapes a name as Iceberg's Java library does.
fn avro_name(name: &str) -> String {
    let escape = |(index, each): (usize, char)| match each {
        '0'..='9' if index == 0 => format!("_{each}"),
        'a'..='z' | 'A'..='Z' | '0'..='9' | '_' => each.into(),
        other => format!("_x{:X}", u32::from(other)),
    };
    name.chars().enumerate().map(escape).collect()
}

fn avro_type(kind: &PrimitiveType, id: i32) -> Value {
    let name = format!("fixed_{id}");
    let timestamp = |is_utc| json!({ "type": "long", "logicalType": "timestamp-micros", "adjust-to-utc": is_utc });
    match kind {
        PrimitiveType::Date => json!({ "type": "int", "logicalType": "date" }),
        PrimitiveType::Time => json!({ "type": "long", "logicalType": "time-micros" }),
        PrimitiveType::Timestamp => timestamp(false),
        PrimitiveType::Timestamptz => timestamp(true),
        PrimitiveType::Uuid => {
            json!({ "type": "fixed", "name": name, "size": 16, "logicalType": "uuid" })
        }
        // Iceberg's Java library expects a length before a value of Avro's type `fixed`, unlike other readers.
        PrimitiveType::Fixed(_) | PrimitiveType::Binary => json!("bytes"),
        PrimitiveType::Decimal { precision, scale } => json!({
            "type": "fixed", "name": name, "size": decimal_bytes(*precision), "logicalType": "decimal", "precision": precision, "scale": scale,
        }),
        // The other types have the same names in Avro.
        other => json!(other.to_string()),
    }
}

fn decimal_bytes(precision: u32) -> usize {
    Type::decimal_required_bytes(precision).map_or(size_of::<i128>(), |bytes| bytes as usize)
}

fn put_datum(out: &mut Vec<u8>, value: &Datum) {
    match (value.literal(), value.data_type()) {
        (PrimitiveLiteral::Int(int), _) => put_long(out, (*int).into()),
        (PrimitiveLiteral::Long(long), _) => put_long(out, *long),
        (PrimitiveLiteral::String(text), _) => put_bytes(out, text.as_bytes()),
        (PrimitiveLiteral::Binary(bytes), _) => put_bytes(out, bytes),
        (PrimitiveLiteral::Int128(unscaled), PrimitiveType::Decimal { precision, .. }) => {
            out.extend(&unscaled.to_be_bytes()[size_of::<i128>() - decimal_bytes(*precision)..]);
        }
        // For booleans, floats and UUIDs, Avro's form is Iceberg's own.
        _ => out.extend(value.to_bytes().unwrap_or_default()),
    }
}
