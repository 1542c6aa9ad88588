//! A format-independent description of a schema's JSON, from which Parquet columns and a record's
//! [`Schema`] are derived.

use shardgate_api::json::{Json, Text};
use shardgate_api::schema::{Schema, Type};

use crate::codec::scalar::Scalar;

/// Values that are nested more deeply are stored as JSON text.
const MAX_DEPTH: usize = 32;
const MAX_SLOTS: usize = 2000;

pub(crate) enum Shape {
    Scalar(Scalar),
    /// An enum symbol, or an enum number that has no symbol.
    Symbol,
    /// Stored as JSON text: a union of several types, or a recursive type.
    Json,
    /// A type whose only value is null.
    Null,
    /// A decimal without a fixed scale.
    AnyDecimal,
    List(Box<Slot>),
    Map(Box<Slot>),
    Struct(Vec<(Text, Slot)>),
}

impl Shape {
    /// Parquet has no group without fields, so there such a struct is JSON text.
    pub(crate) fn without_empty_struct(self) -> Self {
        if matches!(&self, Self::Struct(fields) if fields.is_empty()) { Self::Json } else { self }
    }
}

pub(crate) struct Slot {
    pub shape: Shape,
    pub is_optional: bool,
    pub default: Option<Json>,
    /// The name and parameters of the type. If its type is known, that is more exact than `shape`.
    pub label: Option<Schema>,
}

impl Slot {
    pub(crate) fn new(shape: Shape, is_optional: bool) -> Self {
        Self { shape, is_optional, default: None, label: None }
    }

    pub(crate) fn to_schema(&self) -> Schema {
        let label = self.label.as_ref().unwrap_or(Schema::unknown());
        let kind = match &self.shape {
            _ if *label.kind() != Type::Unknown => label.kind().clone(),
            Shape::Scalar(scalar) => (*scalar).into(),
            Shape::Symbol => Type::String,
            Shape::Json => Type::Variant,
            Shape::Null => Type::Unknown,
            Shape::AnyDecimal => Type::ANY_DECIMAL,
            Shape::List(item) => Type::Array(item.to_schema()),
            Shape::Map(item) => Type::Map(item.to_schema()),
            Shape::Struct(fields) => Type::Struct(
                fields.iter().map(|(name, slot)| (&**name, slot.to_schema())).collect(),
            ),
        };
        let schema = label.with_kind(kind).required(!self.is_optional);
        schema.with_default(self.default.as_ref().unwrap_or(&Json::Null))
    }
}

/// Keeps the expansion of a recursive or very large schema finite. `T` identifies a type.
pub(crate) struct Expansion<T> {
    within: Vec<T>,
    slots: usize,
}

impl<T: PartialEq> Expansion<T> {
    pub(crate) fn new() -> Self {
        Self { within: Vec::new(), slots: 0 }
    }

    /// Returns the shape that `expand` gives to the type `id`, or [`Shape::Json`] if the type is
    /// recursive.
    pub(crate) fn enter(
        &mut self,
        id: T,
        expand: impl FnOnce(&mut Self) -> Result<Shape, String>,
    ) -> Result<Shape, String> {
        self.slots += 1;
        if self.slots > MAX_SLOTS {
            return Err(format!("it has more than {MAX_SLOTS} fields, counting nested ones"));
        }
        if self.within.len() == MAX_DEPTH || self.within.contains(&id) {
            return Ok(Shape::Json);
        }
        self.within.push(id);
        let shape = expand(self)?;
        self.within.pop();
        Ok(shape)
    }
}
