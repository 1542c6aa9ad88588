//! Splits a record into one row of column entries.
//!
//! A row is its length followed by its entries. An entry is a column index, the definition and
//! repetition levels, and the value unless it is null. Rows never outlive the process, so this
//! layout is not a stored format.

use parquet::basic::Type as Physical;
use shardgate_api::json::{Json, Object, Text};

use super::Options;
use super::columns::{Kind, Node, Table};
use crate::codec::error::{CodecError, CodecResult};
use crate::codec::limits::Meter;
use crate::codec::scalar::{Raw, Scalar, decimal, time};

/// The memory of an entry in a row group, excluding its value: the levels alone, or the levels and
/// a slice.
pub(super) const ENTRY_BYTES: usize = 4;
pub(super) const SLICE_BYTES: usize = 32;

pub(crate) fn write(table: &Table, json: &Json, out: &mut Vec<u8>) -> CodecResult {
    out.clear();
    out.extend([0; 4]);
    RowWriter {
        out,
        meter: Meter::default(),
        options: table.options,
        accepts_numeric_times: table.accepts_numeric_times,
    }
    .node(&table.root, json, Levels::default())?;
    let length = out.len() as u32 - 4;
    out[..4].copy_from_slice(&length.to_le_bytes());
    Ok(())
}

#[derive(Clone, Copy, Default)]
struct Levels {
    definition: u8,
    repetition: u8,
    /// The number of enclosing lists and maps.
    lists: u8,
}

impl Levels {
    fn of_item(self, index: usize) -> Self {
        let lists = self.lists + 1;
        Self {
            definition: self.definition + 1,
            repetition: if index == 0 { self.repetition } else { lists },
            lists,
        }
    }
}

struct RowWriter<'a> {
    out: &'a mut Vec<u8>,
    meter: Meter,
    options: Options,
    accepts_numeric_times: bool,
}

impl RowWriter<'_> {
    fn node(&mut self, node: &Node, json: &Json, mut at: Levels) -> CodecResult {
        if node.is_optional {
            if *json == Json::Null {
                return self.nulls(node, at);
            }
            at.definition += 1;
        }
        let column = node.columns.start;
        match (&node.kind, json) {
            (Kind::String | Kind::Symbol, Json::String(text)) => {
                self.bytes(column, at, text.as_bytes())
            }
            (Kind::Json, _) | (Kind::Symbol, Json::Number(_)) => {
                self.bytes(column, at, &json.to_bytes()?)
            }
            (Kind::String | Kind::Symbol, _) => Err(CodecError::expected("a string", json)),
            (Kind::Scalar(scalar, ..) | Kind::Text(scalar), Json::Number(number))
                if scalar.is_time()
                    && !self.accepts_numeric_times
                    && number.as_time().is_none() =>
            {
                Err(CodecError::expected(scalar.form(), json))
            }
            (Kind::Text(scalar), _) => match scalar.to_json(self.raw(*scalar, json)?)? {
                Json::String(text) => self.bytes(column, at, text.as_bytes()),
                _ => Err(CodecError::expected(scalar.form(), json)),
            },
            (Kind::Scalar(scalar, physical, length), _) => match self.raw(*scalar, json)? {
                Raw::Bool(flag) => self.entry(column, at, &[flag.into()]),
                Raw::Int(int) if *physical == Physical::INT32 => {
                    self.entry(column, at, &(int as i32).to_le_bytes())
                }
                Raw::Int(int) => self.entry(column, at, &int.to_le_bytes()),
                Raw::Float(float) => self.entry(column, at, &float.to_le_bytes()),
                Raw::Double(float) => self.entry(column, at, &float.to_le_bytes()),
                Raw::Bytes(bytes) if *length > 0 => {
                    self.bytes(column, at, &decimal::widened(&bytes, *length)?)
                }
                Raw::Bytes(bytes) => self.bytes(column, at, &bytes),
            },
            (Kind::List(_), Json::Array(items)) if items.is_empty() => self.nulls(node, at),
            (Kind::List(inner), Json::Array(items)) => {
                items.iter().enumerate().try_for_each(|(index, item)| {
                    self.node(inner, item, at.of_item(index))
                        .map_err(|codec_error| codec_error.in_item(index))
                })
            }
            (Kind::List(_), _) => Err(CodecError::expected("an array", json)),
            (Kind::Map(_), Json::Object(entries)) if entries.is_empty() => self.nulls(node, at),
            (Kind::Map(inner), Json::Object(entries)) => {
                entries.iter().enumerate().try_for_each(|(index, (key, value))| {
                    self.bytes(column, at.of_item(index), key.as_bytes())?;
                    self.node(inner, value, at.of_item(index))
                        .map_err(|codec_error| codec_error.in_field(key))
                })
            }
            (Kind::Struct(fields), Json::Object(object)) => self.fields(fields, object, at),
            (Kind::Map(_) | Kind::Struct(_), _) => Err(CodecError::expected("an object", json)),
        }
    }

    fn raw<'j>(&self, scalar: Scalar, json: &'j Json) -> CodecResult<Raw<'j>> {
        scalar.to_raw(json).or_else(|codec_error| {
            let text = json.as_str().filter(|_| scalar.is_time() && scalar != Scalar::Date);
            match text
                .and_then(|text| time::truncate(scalar, text))
                .map(|cut| time::read(scalar, &cut))
            {
                Some(Ok(count)) if self.options.truncates_times => Ok(Raw::Int(count)),
                Some(Ok(_)) => Err(CodecError::new(
                    "is finer than its column. `truncate_times: true` truncates it",
                )),
                _ => Err(codec_error),
            }
        })
    }

    fn fields(&mut self, fields: &[(Text, Node)], object: &Object, at: Levels) -> CodecResult {
        let mut found = 0;
        for (name, node) in fields {
            let given = object.get(name);
            found += usize::from(given.is_some());
            let written = match given.or(node.default.as_ref()) {
                Some(value) => self.node(node, value, at),
                None if node.is_optional => self.nulls(node, at),
                None => Err(CodecError::missing()),
            };
            written.map_err(|codec_error| codec_error.in_field(name))?;
        }
        if found == object.len() || self.options.ignores_unknown {
            return Ok(());
        }
        let unknown =
            object.iter().find(|(name, _)| fields.iter().all(|(known, _)| known != *name));
        unknown.map_or(Ok(()), |(name, _)| Err(CodecError::unknown(name)))
    }

    fn nulls(&mut self, node: &Node, at: Levels) -> CodecResult {
        node.columns.clone().try_for_each(|column| self.entry(column, at, &[]))
    }

    fn bytes(&mut self, column: u16, at: Levels, bytes: &[u8]) -> CodecResult {
        self.meter.take(SLICE_BYTES + bytes.len())?;
        self.entry(column, at, &(bytes.len() as u32).to_le_bytes())?;
        self.out.extend_from_slice(bytes);
        Ok(())
    }

    fn entry(&mut self, column: u16, at: Levels, value: &[u8]) -> CodecResult {
        self.meter.take(ENTRY_BYTES + value.len())?;
        self.out.extend(column.to_le_bytes());
        self.out.extend([at.definition, at.repetition]);
        self.out.extend_from_slice(value);
        Ok(())
    }
}

#[cfg(all(test, feature = "json-schema", feature = "protobuf"))]
mod tests {
    use super::*;
    use crate::codec::{CodecOptions, Format, Sources};

    fn row(format: Format, schema: &str, json: &'static str) -> Vec<u8> {
        let sources = Sources { format, text: schema.into(), references: Vec::new() };
        let table =
            Table::new(&*sources.compile(&CodecOptions::default()).unwrap(), Options::default())
                .unwrap();
        let mut row = Vec::new();
        write(&table, &Json::parse(&json.into()).unwrap(), &mut row).unwrap();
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
