//! Derives the Parquet columns from a schema.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_schema::SchemaRef;
use parquet::arrow::parquet_to_arrow_schema;
use parquet::basic::{LogicalType, Repetition, TimeUnit, Type as Physical};
use parquet::errors::Result;
use parquet::schema::types::{SchemaDescriptor, Type, TypePtr};
use shardgate_api::json::{Json, Text};
use shardgate_api::schema::{self, Schema};

use super::{ColumnTypes, FIELD_ID, FIXED_LENGTH, KEY_ID, Options};
use crate::codec::scalar::Scalar;
use crate::codec::scalar::time::Unit;
use crate::codec::shape::{Shape, Slot};

/// Query engines cannot read decimals of a higher precision.
const MAX_PRECISION: usize = 38;

/// The columns of a file, and how a value is converted to them.
pub(crate) struct Columns {
    pub(super) root: Node,
    pub(super) parquet: SchemaDescriptor,
    pub(super) arrow: SchemaRef,
    pub(super) options: Options,
    /// Whether a number without a declared type counts the units of its time column.
    pub(super) accepts_numeric_times: bool,
    /// Whether the columns were made from records. A field gets no column until a value shows its type.
    pub(super) is_inferred: bool,
}

/// A [`Slot`], as it is stored.
pub(super) struct Node {
    pub kind: Kind,
    pub is_optional: bool,
    pub default: Option<Json>,
    /// The number of primitive columns that store it.
    pub leaves: usize,
}

pub(super) enum Kind {
    Scalar(Scalar),
    String,
    /// A time or a UUID, as a string.
    Text(Scalar),
    /// An enum symbol, or the digits of an enum number that has no symbol.
    Symbol,
    Json,
    List(Box<Node>),
    Map(Box<Node>),
    Struct(Fields),
}

pub(super) struct Fields {
    pub nodes: Vec<(Text, Node)>,
    /// Indexes by name. For Iceberg, also by lower-case name.
    pub indexes: HashMap<String, usize, foldhash::fast::RandomState>,
}

impl Columns {
    pub(crate) fn of_codec(
        codec: &dyn crate::codec::Codec,
        options: Options,
    ) -> Result<Self, String> {
        let columns = Self::of_shape(codec.shape()?, options)?;
        Ok(Self {
            accepts_numeric_times: codec.accepts_numeric_times(),
            is_inferred: false,
            ..columns
        })
    }

    pub(super) fn of_schema(schema: &Schema, options: Options) -> Result<Self, String> {
        Self::of_shape(slot_of(schema).shape, options)
    }

    fn of_shape(shape: Shape, options: Options) -> Result<Self, String> {
        let shape @ Shape::Struct(_) = shape.without_empty_struct() else {
            return Err("it must describe a record, message or object with fields".into());
        };
        let make = || {
            let (root, group) = build("schema", Slot::new(shape, false), options)?;
            let fields = group.get_fields().to_vec();
            let schema = Type::group_type_builder("schema").with_fields(fields).build()?;
            let parquet = SchemaDescriptor::new(schema.into());
            let arrow = parquet_to_arrow_schema(&parquet, None)?.into();
            Ok(Self {
                root,
                parquet,
                arrow,
                options,
                accepts_numeric_times: false,
                is_inferred: true,
            })
        };
        make().map_err(|error: parquet::errors::ParquetError| error.to_string())
    }
}

fn slot_of(schema: &Schema) -> Slot {
    use schema::Type as Of;
    let scalar = Shape::Scalar;
    let shape = match schema.kind() {
        Of::Boolean => scalar(Scalar::Bool),
        Of::Int16 | Of::Int32 => scalar(Scalar::Int32),
        Of::Int64 => scalar(Scalar::Int64),
        Of::Float32 => scalar(Scalar::Float),
        Of::Float64 => scalar(Scalar::Double),
        Of::Decimal { precision, scale: Some(scale) } => {
            let precision = precision.unwrap_or(MAX_PRECISION as u32).max(*scale).max(1);
            scalar(Scalar::Decimal { precision: precision as usize, scale: *scale as usize })
        }
        Of::String | Of::Json | Of::ZonedTime | Of::Interval => scalar(Scalar::String),
        Of::Bytes => scalar(Scalar::Bytes(number(schema, FIXED_LENGTH))),
        Of::Uuid => scalar(Scalar::Uuid),
        Of::Date => scalar(Scalar::Date),
        Of::Time(unit) => scalar(Scalar::Time(*unit)),
        Of::Timestamp(unit) => scalar(Scalar::Timestamp(*unit)),
        Of::LocalTimestamp(unit) => scalar(Scalar::LocalTimestamp(*unit)),
        Of::Array(item) => Shape::List(slot_of(item).into()),
        Of::Map(item) => Shape::Map(slot_of(item).into()),
        Of::Struct(fields) => Shape::Struct(
            fields.iter().map(|(name, field)| ((&**name).into(), slot_of(field))).collect(),
        ),
        _ => Shape::Json,
    };
    Slot { label: Some(schema.clone()), ..Slot::new(shape, !schema.is_required()) }
}

fn number<T: std::str::FromStr>(schema: &Schema, parameter: &str) -> Option<T> {
    schema.parameter(parameter)?.parse().ok()
}

fn build(name: &str, slot: Slot, options: Options) -> Result<(Node, TypePtr)> {
    let Slot { shape, is_optional, default, label } = slot;
    let repetition = if is_optional { Repetition::OPTIONAL } else { Repetition::REQUIRED };
    let is_iceberg = options.types == ColumnTypes::Iceberg;
    let id = |parameter| number(label.as_ref().filter(|_| is_iceberg)?, parameter);
    let group = |logical, fields| {
        let group =
            Type::group_type_builder(name).with_id(id(FIELD_ID)).with_repetition(repetition);
        group.with_logical_type(logical).with_fields(fields).build()
    };
    let wrapped = |logical, inner, fields| {
        let inner = Type::group_type_builder(inner).with_repetition(Repetition::REPEATED);
        group(Some(logical), vec![Arc::new(inner.with_fields(fields).build()?)])
    };
    let primitive = |physical| {
        Type::primitive_type_builder(name, physical)
            .with_id(id(FIELD_ID))
            .with_repetition(repetition)
    };
    let text = |logical| primitive(Physical::BYTE_ARRAY).with_logical_type(Some(logical)).build();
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
            let (physical, length, logical) = storage(scalar, is_iceberg);
            let mut column = primitive(physical);
            if let Scalar::Decimal { precision, scale } = scalar {
                column = column.with_precision(precision as i32).with_scale(scale as i32);
            }
            if length > 0 {
                column = column.with_length(length as i32);
            }
            (Kind::Scalar(scalar), column.with_logical_type(logical).build()?)
        }
        Shape::List(item) => {
            let (node, element) = build("element", *item, options)?;
            (Kind::List(node.into()), wrapped(LogicalType::List, "list", vec![element])?)
        }
        Shape::Map(value) => {
            let key = Type::primitive_type_builder("key", Physical::BYTE_ARRAY)
                .with_id(id(KEY_ID))
                .with_repetition(Repetition::REQUIRED)
                .with_logical_type(Some(LogicalType::String));
            let (key, (node, value)) = (key.build()?.into(), build("value", *value, options)?);
            (Kind::Map(node.into()), wrapped(LogicalType::Map, "key_value", vec![key, value])?)
        }
        Shape::Struct(slots) => {
            let (mut nodes, mut fields) = (Vec::new(), Vec::new());
            for (name, slot) in slots {
                let (node, field) = build(&name, slot, options)?;
                nodes.push((name, node));
                fields.push(field);
            }
            let names = || nodes.iter().map(|(name, _)| name.to_string()).zip(0..);
            let lower =
                names().filter(|_| is_iceberg).map(|(name, index)| (name.to_lowercase(), index));
            let indexes = lower.chain(names()).collect();
            (Kind::Struct(Fields { nodes, indexes }), group(None, fields)?)
        }
    };
    let leaves = match &kind {
        Kind::List(item) => item.leaves,
        Kind::Map(value) => 1 + value.leaves,
        Kind::Struct(fields) => fields.nodes.iter().map(|(_, node)| node.leaves).sum(),
        _ => 1,
    };
    Ok((Node { kind, is_optional, default, leaves }, Arc::new(column)))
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
fn storage(scalar: Scalar, is_iceberg: bool) -> (Physical, usize, Option<LogicalType>) {
    let unit = |unit| match unit {
        Unit::Millis => TimeUnit::MILLIS,
        Unit::Micros => TimeUnit::MICROS,
        Unit::Nanos => TimeUnit::NANOS,
    };
    let time = |own| LogicalType::Time { is_adjusted_to_u_t_c: !is_iceberg, unit: unit(own) };
    let timestamp =
        |own, is_utc| LogicalType::Timestamp { is_adjusted_to_u_t_c: is_utc, unit: unit(own) };
    let (physical, logical) = match scalar {
        Scalar::Bool => (Physical::BOOLEAN, None),
        Scalar::Int32 => (Physical::INT32, None),
        Scalar::Int64 | Scalar::Uint32 => (Physical::INT64, None),
        Scalar::Uint64 => {
            (Physical::INT64, Some(LogicalType::Integer { bit_width: 64, is_signed: false }))
        }
        Scalar::Float => (Physical::FLOAT, None),
        Scalar::Double => (Physical::DOUBLE, None),
        Scalar::Bytes(Some(length)) if is_iceberg => {
            return (Physical::FIXED_LEN_BYTE_ARRAY, length, None);
        }
        Scalar::String | Scalar::Duration | Scalar::Bytes(_) => (Physical::BYTE_ARRAY, None),
        Scalar::Date => (Physical::INT32, Some(LogicalType::Date)),
        Scalar::Time(Unit::Millis) => (Physical::INT32, Some(time(Unit::Millis))),
        Scalar::Time(own) => (Physical::INT64, Some(time(own))),
        Scalar::Timestamp(own) => (Physical::INT64, Some(timestamp(own, true))),
        Scalar::LocalTimestamp(own) => (Physical::INT64, Some(timestamp(own, false))),
        Scalar::Uuid => return (Physical::FIXED_LEN_BYTE_ARRAY, 16, Some(LogicalType::Uuid)),
        Scalar::Decimal { precision, scale } => {
            let bits = 10_u128.pow(precision as u32).ilog2() as usize + 2;
            let logical =
                Some(LogicalType::Decimal { scale: scale as i32, precision: precision as i32 });
            match precision {
                ..=9 if is_iceberg => (Physical::INT32, logical),
                ..=18 if is_iceberg => (Physical::INT64, logical),
                _ => return (Physical::FIXED_LEN_BYTE_ARRAY, bits.div_ceil(8), logical),
            }
        }
    };
    (physical, 0, logical)
}
