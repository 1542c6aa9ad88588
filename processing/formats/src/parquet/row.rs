//! Validates a value against its columns, and converts it to a row.
//!
//! A row is its length followed by one cell. A cell begins with a count, which is absent for null. The
//! count is that of a primitive's bytes, of a list's items, or of a struct's fields, which follow as
//! cells. A map is a list of structs. Rows never outlive the process, so this is not a stored format.

use std::ops::Range;

use shardgate_api::json::{Json, Number, Object};
use shardgate_api::schema::{Schema, Type};

use super::ColumnTypes;
use super::columns::{Columns, Fields, Kind, Node};
use crate::codec::error::{CodecError, CodecResult};
use crate::codec::limits::Meter;
use crate::codec::scalar::time::{self, Unit};
use crate::codec::scalar::{Raw, Scalar, decimal, is_past_floats};
use crate::codec::wire::Input;

/// The memory of a cell while a file is written, excluding a string's text.
pub(super) const CELL_BYTES: usize = 12;
const STRING_BYTES: usize = 28;

/// A first byte that says that the count follows in four more.
const LONG_COUNT: u8 = u8::MAX;

/// The milliseconds of the years 1973 to 2286. Seconds and microseconds of our time lie outside.
const PLAUSIBLE_MILLIS: Range<i64> = 100_000_000_000..10_000_000_000_000;

pub(crate) fn write(
    columns: &Columns,
    json: &Json,
    declared: Option<&Schema>,
    out: &mut Vec<u8>,
) -> CodecResult {
    out.clear();
    out.extend([0; 4]);
    let is_iceberg = columns.options.types == ColumnTypes::Iceberg;
    RowWriter { out, meter: Meter::default(), columns, is_iceberg }.node(
        &columns.root,
        json,
        declared,
    )?;
    let length = out.len() as u32 - 4;
    out[..4].copy_from_slice(&length.to_le_bytes());
    Ok(())
}

/// Reads the count at the beginning of a cell. Returns `None` for null.
pub(super) fn read_count(input: &mut Input<'_>) -> CodecResult<Option<usize>> {
    Ok(match input.array()? {
        [LONG_COUNT] => Some(u32::from_le_bytes(input.array()?) as usize),
        [first] => usize::from(first).checked_sub(1),
    })
}

/// The bytes of the primitive that `path` leads to, through the indexes of struct fields.
pub(super) fn find<'a>(root: &Node, row: &'a [u8], path: &[usize]) -> Option<&'a [u8]> {
    let (mut input, mut node) = (Input(row.get(4..)?), root);
    for index in path {
        let Kind::Struct(Fields { nodes, .. }) = &node.kind else { return None };
        read_count(&mut input).ok()??;
        nodes.get(..*index)?.iter().try_for_each(|(_, before)| skip(before, &mut input)).ok()?;
        node = &nodes.get(*index)?.1;
    }
    let length = read_count(&mut input).ok()??;
    input.take(length).ok()
}

fn skip(node: &Node, input: &mut Input<'_>) -> CodecResult {
    let count = read_count(input)?.unwrap_or(0);
    match &node.kind {
        Kind::Struct(fields) => {
            fields.nodes[..count].iter().try_for_each(|(_, field)| skip(field, input))
        }
        Kind::List(item) => (0..count).try_for_each(|_| skip(item, input)),
        Kind::Map(value) => (0..count).try_for_each(|_| {
            read_count(input)?;
            let key_length = read_count(input)?.unwrap_or(0);
            input.take(key_length).and_then(|_| skip(value, input))
        }),
        _ => input.take(count).map(drop),
    }
}

/// Whether `json` is more than null, or containers of nothing but null.
fn has_value(json: &Json) -> bool {
    match json {
        Json::Null => false,
        Json::Array(items) => items.iter().any(has_value),
        Json::Object(fields) => fields.iter().any(|(_, value)| has_value(value)),
        _ => true,
    }
}

struct RowWriter<'a> {
    out: &'a mut Vec<u8>,
    meter: Meter,
    columns: &'a Columns,
    is_iceberg: bool,
}

impl RowWriter<'_> {
    fn node(&mut self, node: &Node, json: &Json, declared: Option<&Schema>) -> CodecResult {
        let is_unchanged = self.is_iceberg && declared.is_some_and(Schema::is_unchanged);
        if node.is_optional && (matches!(json, Json::Null) || is_unchanged) {
            return self.null(node);
        }
        let kind = declared.map_or(&Type::Unknown, Schema::kind);
        let item = if let Type::Array(item) | Type::Map(item) = kind { Some(item) } else { None };
        match (&node.kind, json) {
            (Kind::String, _) if self.is_iceberg => self.any_as_text(json, kind),
            (Kind::String | Kind::Symbol, Json::String(text)) => self.string(text.as_bytes()),
            (Kind::Json, _) | (Kind::Symbol, Json::Number(_)) => self.string(&json.to_bytes()?),
            (Kind::String | Kind::Symbol, _) => Err(CodecError::expected("a string", json)),
            (Kind::Text(scalar), _) => match scalar.to_json(self.raw(*scalar, json, kind)?)? {
                Json::String(text) => self.string(text.as_bytes()),
                _ => Err(CodecError::expected(scalar.form(), json)),
            },
            (Kind::Scalar(scalar), _) => match self.raw(*scalar, json, kind)? {
                Raw::Bool(flag) => self.primitive(&[flag.into()]),
                Raw::Int(int) => self.primitive(&int.to_le_bytes()),
                Raw::Float(float) => self.primitive(&float.to_le_bytes()),
                Raw::Double(float) => self.primitive(&float.to_le_bytes()),
                Raw::Bytes(bytes) if matches!(scalar, Scalar::Decimal { .. }) => {
                    let mut unscaled = decimal::widened(&bytes, size_of::<i128>())?;
                    unscaled.reverse();
                    self.primitive(&unscaled)
                }
                Raw::Bytes(bytes) => self.string(&bytes),
            },
            (Kind::List(inner), Json::Array(items)) => {
                self.container(inner, items.len())?;
                items.iter().enumerate().try_for_each(|(index, json)| {
                    self.node(inner, json, item).map_err(|error| error.in_item(index))
                })
            }
            (Kind::List(_), _) => Err(CodecError::expected("an array", json)),
            (Kind::Map(inner), Json::Object(entries)) => {
                self.container(inner, entries.len())?;
                entries.iter().try_for_each(|(key, value)| {
                    self.count(2);
                    self.string(key.as_bytes())?;
                    let declared = declared.and_then(|declared| declared.field(key));
                    self.node(inner, value, declared).map_err(|error| error.in_field(key))
                })
            }
            (Kind::Struct(fields), Json::Object(object)) => self.fields(fields, object, declared),
            (Kind::Map(_) | Kind::Struct(_), _) => Err(CodecError::expected("an object", json)),
        }
    }

    /// Iceberg has no type for JSON or for a decimal without a scale, so its strings hold those too.
    fn any_as_text(&mut self, json: &Json, kind: &Type) -> CodecResult {
        match json {
            Json::Null => Err(CodecError::expected("a string", json)),
            Json::String(text) if *kind != Type::Variant => self.string(text.as_bytes()),
            Json::Number(number)
                if let Some(time) = number.as_i64().and_then(|count| kind.time_text(count)) =>
            {
                self.string(time.as_bytes())
            }
            _ => self.string(&json.to_bytes()?),
        }
    }

    fn raw<'j>(&self, scalar: Scalar, json: &'j Json, kind: &Type) -> CodecResult<Raw<'j>> {
        let nanos = match json {
            Json::Number(number) if scalar.is_time() => self.nanos(scalar, number, kind),
            Json::String(text) if scalar.is_time() => Some(match scalar {
                // Many tables keep UTC in such a column.
                Scalar::LocalTimestamp(unit) if self.is_iceberg => {
                    time::read_nanos(Scalar::Timestamp(unit), text)
                        .or_else(|_| time::read_nanos(scalar, text))?
                }
                _ => time::read_nanos(scalar, text)?,
            }),
            Json::Number(number) if self.is_iceberg && is_rounded(number, kind, scalar) => {
                return Err(CodecError::new(
                    "has more digits than its column of floating-point numbers can hold",
                ));
            }
            _ => None,
        };
        let Some(nanos) = nanos else {
            return match json {
                Json::Number(_) if scalar.is_time() && self.is_iceberg => Err(CodecError::new(
                    "is a number, and not the milliseconds since 1970 of a time from 1973 to 2286. Convert it with `timestamp_converter`",
                )),
                Json::Number(_) if scalar.is_time() && !self.columns.accepts_numeric_times => {
                    Err(CodecError::expected(scalar.form(), json))
                }
                _ => scalar.to_raw(json),
            };
        };
        let step = time::step_nanos(scalar);
        let count = match scalar {
            Scalar::Date => time::count(scalar, nanos)?,
            Scalar::Time(_) if !(0..time::DAY).contains(&nanos) => {
                return Err(CodecError::new("is not within a day"));
            }
            _ if nanos % step != 0 && !self.columns.options.truncates_times => {
                return Err(CodecError::new(
                    "is finer than its column. `truncate_times: true` truncates it",
                ));
            }
            _ => time::count(scalar, nanos - nanos.rem_euclid(step))?,
        };
        if scalar == Scalar::Date && i32::try_from(count).is_err() {
            return Err(CodecError::new("is too far from 1970"));
        }
        Ok(Raw::Int(count))
    }

    /// The nanoseconds that a number stands for in a time column, if its unit is known.
    fn nanos(&self, scalar: Scalar, number: &Number, kind: &Type) -> Option<i128> {
        let count = number.as_i64()?;
        let step = match (kind, scalar) {
            (Type::Time(unit), Scalar::Time(_)) => unit.nanos(),
            (_, Scalar::Time(_)) => return None,
            (Type::Date, _) => time::DAY,
            (Type::Timestamp(unit) | Type::LocalTimestamp(unit), _) => unit.nanos(),
            _ if self.is_iceberg && PLAUSIBLE_MILLIS.contains(&count) => Unit::Millis.nanos(),
            _ => return None,
        };
        Some(i128::from(count) * step)
    }

    fn fields(
        &mut self,
        fields: &Fields,
        object: &Object,
        declared: Option<&Schema>,
    ) -> CodecResult {
        let (mut given, mut next, mut unknown) = (vec![None; fields.nodes.len()], 0, None);
        for (name, value) in object.iter() {
            // Fields usually come in the order of their columns.
            let guess = fields.nodes.get(next).filter(|(own, _)| own == name).map(|_| &next);
            let in_lower_case =
                || self.is_iceberg.then(|| fields.indexes.get(&name.to_lowercase()))?;
            match guess.or_else(|| fields.indexes.get(&**name)).or_else(in_lower_case).copied() {
                Some(index) if given[index].replace((name, value)).is_some() => {
                    return Err(CodecError::new("differs from another field only in letter case")
                        .in_field(name));
                }
                Some(index) => next = index + 1,
                None if self.columns.options.ignores_unknown => {}
                None if self.columns.is_inferred && !has_value(value) => {}
                None => unknown = unknown.or(Some(name)),
            }
        }
        self.count(given.len());
        for ((name, node), given) in fields.nodes.iter().zip(given) {
            let written = match (given, &node.default) {
                (Some((own, value)), _) => {
                    self.node(node, value, declared.and_then(|all| all.field(own)))
                }
                (None, Some(default)) => self.node(node, default, None),
                (None, None) if node.is_optional => self.null(node),
                (None, None) => Err(CodecError::missing()),
            };
            written.map_err(|error| error.in_field(name))?;
        }
        match unknown {
            Some(name) if self.is_iceberg => {
                Err(CodecError::new("has no column; see `evolve` and `on_unknown_field`")
                    .in_field(name))
            }
            Some(name) => Err(CodecError::unknown(name)),
            None => Ok(()),
        }
    }

    fn null(&mut self, node: &Node) -> CodecResult {
        self.out.push(0);
        self.meter.take(CELL_BYTES * node.leaves)
    }

    fn container(&mut self, item: &Node, length: usize) -> CodecResult {
        self.count(length);
        self.meter.take(if length == 0 { CELL_BYTES * item.leaves } else { CELL_BYTES })
    }

    fn string(&mut self, bytes: &[u8]) -> CodecResult {
        self.meter.take(STRING_BYTES + bytes.len())?;
        self.primitive(bytes)
    }

    fn primitive(&mut self, bytes: &[u8]) -> CodecResult {
        self.meter.take(CELL_BYTES)?;
        self.count(bytes.len());
        self.out.extend_from_slice(bytes);
        Ok(())
    }

    fn count(&mut self, count: usize) {
        match u8::try_from(count + 1) {
            Ok(short) if short != LONG_COUNT => self.out.push(short),
            _ => {
                self.out.push(LONG_COUNT);
                self.out.extend((count as u32).to_le_bytes());
            }
        }
    }
}

/// Whether a column of floats or doubles would change `number` by more than its producer can expect. A
/// fraction of up to 17 digits may itself be a printed double.
fn is_rounded(number: &Number, kind: &Type, column: Scalar) -> bool {
    let stored = match column {
        _ if matches!(kind, Type::Float32 | Type::Float64) => return false,
        Scalar::Float => f64::from(number.as_f64() as f32),
        Scalar::Double => number.as_f64(),
        _ => return false,
    };
    if let Some(whole) = number.as_i64() {
        return stored as i128 != i128::from(whole);
    }
    let Some(text) = number.as_written() else { return stored == 0.0 && number.as_f64() != 0.0 };
    let mantissa = text.split(['e', 'E']).next().unwrap_or_default();
    let digits = mantissa.trim_matches(['-', '0', '.']).bytes().filter(u8::is_ascii_digit).count();
    is_past_floats(number) || digits > 17 && text.contains('.') || digits > 0 && stored == 0.0
}

#[cfg(all(test, feature = "json-schema", feature = "protobuf"))]
mod tests {
    use super::*;
    use crate::codec::{CodecOptions, Format, Sources};
    use crate::parquet::Options;

    fn row(format: Format, schema: &str, json: &'static str) -> Vec<u8> {
        let sources = Sources { format, text: schema.into(), references: Vec::new() };
        let table = Columns::of_codec(
            &*sources.compile(&CodecOptions::default()).unwrap(),
            Options::default(),
        )
        .unwrap();
        let mut row = Vec::new();
        write(&table, &Json::parse(&json.into()).unwrap(), None, &mut row).unwrap();
        row
    }

    #[test]
    fn each_part_of_an_all_of_gives_columns() {
        let parts = r#"{"properties":{"a":{"type":"integer"}},"allOf":[{"required":["a"]},{"properties":{"a":{},"b":{"type":"string"}}}]}"#;
        let whole = r#"{"properties":{"a":{"type":"integer"},"b":{"type":"string"}}}"#;
        let [parts, whole] =
            [parts, whole].map(|schema| row(Format::JsonSchema, schema, r#"{"a":1,"b":"c"}"#));
        assert_eq!(parts, whole);
    }

    #[test]
    fn a_number_without_a_symbol_becomes_its_digits() {
        let schema = "syntax = 'proto3'; message A { E e = 1; } enum E { NONE = 0; }";
        assert!(row(Format::Protobuf, schema, r#"{"e":57}"#).ends_with(b"57"));
    }
}
