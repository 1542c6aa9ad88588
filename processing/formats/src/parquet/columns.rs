//! Derives the Parquet columns from a schema.

use std::ops::Range;
use std::sync::Arc;

use parquet::basic::{LogicalType, Repetition, TimeUnit, Type as Physical};
use parquet::errors::Result;
use parquet::schema::types::{Type, TypePtr};
use shardgate_api::json::{Json, Text};

use super::{ColumnTypes, Options};
use crate::codec::Codec;
use crate::codec::scalar::Scalar;
use crate::codec::scalar::time::Unit;
use crate::codec::shape::{Shape, Slot};

/// Query engines cannot read decimals of a higher precision.
const MAX_PRECISION: usize = 38;

/// The Parquet columns of one schema. [`Rows::write`](super::Rows::write) returns the table of each
/// row.
///
/// Rows can share a file if their tables are the same `Arc`.
pub struct Table {
    pub(super) root: Node,
    pub(super) schema: TypePtr,
    pub(super) accepts_numeric_times: bool,
    pub(super) options: Options,
}

/// A [`Slot`] with the range of columns that store it.
pub(super) struct Node {
    pub kind: Kind,
    pub is_optional: bool,
    pub default: Option<Json>,
    pub columns: Range<u16>,
}

pub(super) enum Kind {
    Scalar(Scalar, Physical, usize),
    String,
    /// A time or a UUID, as a string.
    Text(Scalar),
    /// An enum symbol, or the digits of an enum number that has no symbol.
    Symbol,
    Json,
    List(Box<Node>),
    /// A map. The key column comes directly before the value columns.
    Map(Box<Node>),
    Struct(Vec<(Text, Node)>),
}

impl Table {
    pub(crate) fn new(codec: &dyn Codec, options: Options) -> Result<Self, String> {
        let shape @ Shape::Struct(_) = codec.shape()?.without_empty_struct() else {
            return Err("it must describe a record, message or object with fields".into());
        };
        let (root, group) = build("schema", Slot::new(shape, false), options, &mut 0)
            .map_err(|error| error.to_string())?;
        let schema =
            Type::group_type_builder("schema").with_fields(group.get_fields().to_vec()).build();
        let schema = Arc::new(schema.map_err(|error| error.to_string())?);
        Ok(Self { root, schema, accepts_numeric_times: codec.accepts_numeric_times(), options })
    }
}

/// `next` is the index of the next column.
fn build(name: &str, slot: Slot, options: Options, next: &mut u16) -> Result<(Node, TypePtr)> {
    let Slot { shape, is_optional, default, .. } = slot;
    let (first, repetition) =
        (*next, if is_optional { Repetition::OPTIONAL } else { Repetition::REQUIRED });
    let group = |name, repetition, logical, fields| {
        Type::group_type_builder(name)
            .with_repetition(repetition)
            .with_logical_type(logical)
            .with_fields(fields)
            .build()
    };
    let wrapped = |logical, inner, fields| {
        group(
            name,
            repetition,
            Some(logical),
            vec![Arc::new(group(inner, Repetition::REPEATED, None, fields)?)],
        )
    };
    let text = |logical| {
        let column = Type::primitive_type_builder(name, Physical::BYTE_ARRAY);
        column.with_repetition(repetition).with_logical_type(Some(logical)).build()
    };
    let (kind, column) = match shape.without_empty_struct() {
        Shape::Scalar(Scalar::Duration | Scalar::String) => {
            (Kind::String, text(LogicalType::String)?)
        }
        Shape::Symbol => (Kind::Symbol, text(LogicalType::String)?),
        Shape::Json
        | Shape::Null
        | Shape::AnyDecimal
        | Shape::Scalar(Scalar::Decimal { precision: WIDE.., .. }) => {
            (Kind::Json, text(LogicalType::Json)?)
        }
        Shape::Scalar(scalar) if options.types == ColumnTypes::Portable && !is_portable(scalar) => {
            (Kind::Text(scalar), text(LogicalType::String)?)
        }
        Shape::Scalar(scalar) => {
            let (physical, length, logical) = storage(scalar);
            let mut column =
                Type::primitive_type_builder(name, physical).with_repetition(repetition);
            if let Scalar::Decimal { precision, scale } = scalar {
                column = column.with_precision(precision as i32).with_scale(scale as i32);
            }
            if length > 0 {
                column = column.with_length(length as i32);
            }
            (Kind::Scalar(scalar, physical, length), column.with_logical_type(logical).build()?)
        }
        Shape::List(item) => {
            let (node, element) = build("element", *item, options, next)?;
            (Kind::List(node.into()), wrapped(LogicalType::List, "list", vec![element])?)
        }
        Shape::Map(value) => {
            let (_, key) =
                build("key", Slot::new(Shape::Scalar(Scalar::String), false), options, next)?;
            let (node, value) = build("value", *value, options, next)?;
            (Kind::Map(node.into()), wrapped(LogicalType::Map, "key_value", vec![key, value])?)
        }
        Shape::Struct(slots) => {
            let (mut nodes, mut fields) = (Vec::new(), Vec::new());
            for (name, slot) in slots {
                let (node, field) = build(&name, slot, options, next)?;
                nodes.push((name, node));
                fields.push(field);
            }
            (Kind::Struct(nodes), group(name, repetition, None, fields)?)
        }
    };
    *next += u16::from(column.is_primitive());
    Ok((Node { kind, is_optional, default, columns: first..*next }, Arc::new(column)))
}

/// Whether Spark 3 can read the native Parquet type of `scalar`.
fn is_portable(scalar: Scalar) -> bool {
    !matches!(
        scalar,
        Scalar::Time(_)
            | Scalar::Uuid
            | Scalar::Timestamp(Unit::Nanos)
            | Scalar::LocalTimestamp(Unit::Nanos)
    )
}

const WIDE: usize = MAX_PRECISION + 1;

/// Returns the physical type, the length of a value if that is fixed, and the logical type.
fn storage(scalar: Scalar) -> (Physical, usize, Option<LogicalType>) {
    let unit = |unit| match unit {
        Unit::Millis => TimeUnit::MILLIS,
        Unit::Micros => TimeUnit::MICROS,
        Unit::Nanos => TimeUnit::NANOS,
    };
    let (physical, logical) = match scalar {
        Scalar::Bool => (Physical::BOOLEAN, None),
        Scalar::Int32 => (Physical::INT32, None),
        Scalar::Int64 | Scalar::Uint32 => (Physical::INT64, None),
        Scalar::Uint64 => (Physical::INT64, Some(LogicalType::integer(64, false))),
        Scalar::Float => (Physical::FLOAT, None),
        Scalar::Double => (Physical::DOUBLE, None),
        Scalar::String | Scalar::Duration | Scalar::Bytes(_) => (Physical::BYTE_ARRAY, None),
        Scalar::Date => (Physical::INT32, Some(LogicalType::Date)),
        Scalar::Time(Unit::Millis) => {
            (Physical::INT32, Some(LogicalType::time(true, TimeUnit::MILLIS)))
        }
        Scalar::Time(own) => (Physical::INT64, Some(LogicalType::time(true, unit(own)))),
        Scalar::Timestamp(own) => (Physical::INT64, Some(LogicalType::timestamp(true, unit(own)))),
        Scalar::LocalTimestamp(own) => {
            (Physical::INT64, Some(LogicalType::timestamp(false, unit(own))))
        }
        Scalar::Uuid => return (Physical::FIXED_LEN_BYTE_ARRAY, 16, Some(LogicalType::Uuid)),
        Scalar::Decimal { precision, scale } => {
            let bits = 10_u128.pow(precision as u32).ilog2() as usize + 2;
            let logical = LogicalType::decimal(scale as i32, precision as i32);
            return (Physical::FIXED_LEN_BYTE_ARRAY, bits.div_ceil(8), Some(logical));
        }
    };
    (physical, 0, logical)
}
