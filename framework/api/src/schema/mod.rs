//! The types of a record's key and value.
//!
//! A key or value is always JSON. A [`Schema`] adds what JSON cannot say, such as that a string is a
//! date. Each [`Type`] states the JSON form of its values. A schema may be incomplete: a field that
//! it does not list, or lists as [`Type::Unknown`], has the type that [`Schema::fit`] infers.
//!
//! ```
//! use shardgate_api::json::Json;
//! use shardgate_api::schema::{Schema, Type};
//!
//! let declared = Schema::of_fields([("day", Schema::new(Type::Date))]);
//! let order = Json::parse(&r#"{"day": "2026-01-31", "id": 7}"#.into())?;
//! let complete = declared.fit(&order)?;
//! assert_eq!(complete.field("day").map(Schema::kind), Some(&Type::Date));
//! assert_eq!(complete.field("id").map(Schema::kind), Some(&Type::Int64));
//! # Ok::<(), shardgate_api::Error>(())
//! ```

mod change;
mod fields;
mod infer;
mod time;

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::{Arc, LazyLock};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub use self::fields::Fields;
pub use self::time::{TimeKind, TimeUnit};
use crate::json::Json;

/// The type of a value. A value of any type may also be null.
///
/// A date, time or timestamp is either text in ISO 8601, or the whole number of its units since 1970
/// or since midnight. [`Type::time_text`] converts the number.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Type {
    /// The type is not declared.
    #[default]
    Unknown,
    /// Any JSON value, as for a union of several types.
    Variant,
    /// `true` or `false`.
    Boolean,
    /// A whole number of 16 bits.
    Int16,
    /// A whole number of 32 bits.
    Int32,
    /// A whole number of 64 bits.
    Int64,
    /// A number, `"NaN"`, `"Infinity"` or `"-Infinity"`, with single precision.
    Float32,
    /// The same with double precision.
    Float64,
    /// A number with exact digits.
    Decimal {
        /// The most digits that it can have, if that is limited.
        precision: Option<u32>,
        /// The number of digits after the point, if that is fixed.
        scale: Option<u32>,
    },
    /// A string.
    String,
    /// A string in base64.
    Bytes,
    /// A string such as `550e8400-e29b-41d4-a716-446655440000`.
    Uuid,
    /// A string that holds JSON text.
    Json,
    /// A day, such as `2026-01-31`.
    Date,
    /// A time of day, such as `08:00:00.5`.
    Time(TimeUnit),
    /// A time of day with an offset, such as `08:00:00+01:00`. It is always text.
    ZonedTime,
    /// An instant, such as `2026-01-31T08:00:00Z`.
    Timestamp(TimeUnit),
    /// A date and time without an offset, such as `2026-01-31T08:00:00`.
    LocalTimestamp(TimeUnit),
    /// A string in ISO 8601, such as `P1M2DT3.004S`. Each part may be negative.
    Interval,
    /// An array with items of one type.
    Array(Schema),
    /// An object with any names, and values of one type.
    Map(Schema),
    /// An object with named fields.
    Struct(Fields),
}

impl Type {
    /// A decimal with any number of digits.
    pub const ANY_DECIMAL: Self = Self::Decimal { precision: None, scale: None };

    /// The type's name for messages, such as "a timestamp".
    pub fn description(&self) -> &'static str {
        match self {
            Self::Unknown | Self::Variant => "any JSON value",
            Self::Boolean => "a boolean",
            Self::Int16 | Self::Int32 | Self::Int64 => "a whole number",
            Self::Float32 | Self::Float64 => "a float",
            Self::Decimal { .. } => "a decimal",
            Self::String => "a string",
            Self::Bytes => "bytes",
            Self::Uuid => "a UUID",
            Self::Json => "JSON text",
            Self::Date => "a date",
            Self::Time(_) | Self::ZonedTime => "a time of day",
            Self::Timestamp(_) | Self::LocalTimestamp(_) => "a timestamp",
            Self::Interval => "an interval",
            Self::Array(_) => "an array",
            Self::Map(_) | Self::Struct(_) => "an object",
        }
    }
}

const POSSIBLE_JSON_TEXT: &str = "shardgate.possible_json_text";

/// A [`Type`] with its attributes. Clones share their contents, and hashing takes constant time.
#[derive(Clone, Debug)]
pub struct Schema(Arc<Node>);

#[derive(Debug)]
struct Node {
    definition: Definition,
    hash: u64,
    memory: usize,
    is_complete: bool,
}

/// Its serialized form is stored in dead letters.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
struct Definition {
    #[serde(rename = "type")]
    kind: Type,
    #[serde(rename = "required", skip_serializing_if = "std::ops::Not::not")]
    is_required: bool,
    #[serde(rename = "unchanged", skip_serializing_if = "std::ops::Not::not")]
    is_unchanged: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<Arc<str>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    parameters: Vec<(Arc<str>, Arc<str>)>,
    /// As JSON text.
    #[serde(skip_serializing_if = "Option::is_none")]
    default: Option<Arc<str>>,
}

impl From<Definition> for Schema {
    fn from(definition: Definition) -> Self {
        let (inner, is_complete) = match &definition.kind {
            Type::Array(item) | Type::Map(item) => (item.memory(), item.is_complete()),
            Type::Struct(fields) => {
                (fields.memory(), fields.iter().all(|(_, field)| field.is_complete()))
            }
            other => (0, *other != Type::Unknown),
        };
        let parameters = definition.parameters.iter().flat_map(|(name, value)| [name, value]);
        let texts = parameters.chain(&definition.name).chain(&definition.default);
        let memory = size_of::<Node>() + inner + texts.map(|text| 32 + text.len()).sum::<usize>();
        let hash = foldhash::fast::FixedState::default().hash_one(&definition);
        Self(Arc::new(Node { definition, hash, memory, is_complete }))
    }
}

impl Schema {
    /// A schema for values that may be null.
    pub fn new(kind: Type) -> Self {
        Definition { kind, ..Definition::default() }.into()
    }

    /// The schema that declares nothing.
    pub fn unknown() -> &'static Self {
        static UNKNOWN: LazyLock<Schema> = LazyLock::new(|| Schema::new(Type::Unknown));
        &UNKNOWN
    }

    /// The schema of a [`Type::Struct`].
    pub fn of_fields<N: Into<Arc<str>>>(fields: impl IntoIterator<Item = (N, Self)>) -> Self {
        Self::new(Type::Struct(fields.into_iter().collect()))
    }

    /// The type.
    pub fn kind(&self) -> &Type {
        &self.0.definition.kind
    }

    /// The declared fields, if this is a struct.
    pub fn fields(&self) -> impl Iterator<Item = (&Arc<str>, &Self)> {
        let fields = if let Type::Struct(fields) = self.kind() { Some(fields) } else { None };
        fields.into_iter().flat_map(Fields::iter)
    }

    /// The schema of the field `name`, which is unknown unless `object` declares it.
    pub fn field_or_unknown<'a>(object: Option<&'a Self>, name: &str) -> &'a Self {
        object.and_then(|object| object.field(name)).unwrap_or(Self::unknown())
    }

    /// The schema of an object's field, if this struct or map declares it.
    pub fn field(&self, name: &str) -> Option<&Self> {
        match self.kind() {
            Type::Struct(fields) => fields.get(name),
            Type::Map(item) => Some(item),
            _ => None,
        }
    }

    /// Whether the value is never null or missing.
    pub fn is_required(&self) -> bool {
        self.0.definition.is_required
    }

    /// Whether this field's value is only a placeholder for a value that has not changed. A sink
    /// that updates rows must keep what the row has.
    pub fn is_unchanged(&self) -> bool {
        self.0.definition.is_unchanged
    }

    /// The schema of a string from a source that sends JSON as text, and declares no types. A sink
    /// parses the string only if its destination holds JSON.
    pub fn possible_json_text() -> &'static Self {
        static TEXT: LazyLock<Schema> =
            LazyLock::new(|| Schema::unknown().with_parameter(POSSIBLE_JSON_TEXT, "true"));
        &TEXT
    }

    /// Whether this schema stems from [`possible_json_text`](Self::possible_json_text).
    pub fn may_be_json_text(&self) -> bool {
        self.parameter(POSSIBLE_JSON_TEXT).is_some()
    }

    /// Whether no part has the type [`Type::Unknown`].
    pub fn is_complete(&self) -> bool {
        self.0.is_complete
    }

    /// A struct's full name, or the name of a logical type such as `io.debezium.time.Date`.
    pub fn name(&self) -> Option<&Arc<str>> {
        self.0.definition.name.as_ref()
    }

    /// A parameter of the logical type.
    pub fn parameter(&self, name: &str) -> Option<&str> {
        let mut all = self.0.definition.parameters.iter();
        all.find(|(known, _)| **known == *name).map(|(_, value)| &**value)
    }

    /// The value that this field has in records from before it was added.
    pub fn default_value(&self) -> Option<Json> {
        Json::parse(&self.0.definition.default.as_deref()?.to_owned().into()).ok()
    }

    /// The approximate size in memory, in bytes, as if no part were shared.
    pub fn memory(&self) -> usize {
        self.0.memory
    }

    fn with(&self, change: impl FnOnce(&mut Definition)) -> Self {
        let mut definition = self.0.definition.clone();
        change(&mut definition);
        definition.into()
    }

    /// The same attributes with another type.
    #[must_use]
    pub fn with_kind(&self, kind: Type) -> Self {
        if *self.kind() == kind { self.clone() } else { self.with(|own| own.kind = kind) }
    }

    /// Another type, without the name, parameters and default of the old one.
    #[must_use]
    pub fn converted_to(&self, kind: Type) -> Self {
        let Definition { is_required, is_unchanged, .. } = self.0.definition;
        Definition { kind, is_required, is_unchanged, ..Definition::default() }.into()
    }

    /// A struct in which `name` is replaced or added. A map stays as it is, if `field` is its type.
    #[must_use]
    pub fn with_field(&self, name: &str, field: Self) -> Self {
        if self.field(name) == Some(&field) {
            return self.clone();
        }
        let others = self.fields().map(|(name, field)| (Arc::clone(name), field.clone()));
        self.with_kind(Type::Struct(others.chain([(name.into(), field)]).collect()))
    }

    /// Sets [`is_required`](Self::is_required).
    #[must_use]
    pub fn required(&self, is_required: bool) -> Self {
        if self.is_required() == is_required {
            return self.clone();
        }
        self.with(|own| own.is_required = is_required)
    }

    /// Sets [`is_unchanged`](Self::is_unchanged).
    #[must_use]
    pub fn unchanged(&self) -> Self {
        self.with(|own| own.is_unchanged = true)
    }

    /// Sets the [`name`](Self::name).
    #[must_use]
    pub fn named(&self, name: &str) -> Self {
        self.with(|own| own.name = Some(name.into()))
    }

    /// Adds a [`parameter`](Self::parameter).
    #[must_use]
    pub fn with_parameter(&self, name: &str, value: &str) -> Self {
        self.with(|own| own.parameters.push((name.into(), value.into())))
    }

    /// Sets the [`default_value`](Self::default_value), unless `value` is null.
    #[must_use]
    pub fn with_default(&self, value: &Json) -> Self {
        if *value == Json::Null {
            return self.clone();
        }
        self.with(|own| own.default = Some(value.to_string().into()))
    }
}

impl PartialEq for Schema {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
            || self.0.hash == other.0.hash && self.0.definition == other.0.definition
    }
}

impl Eq for Schema {}

impl Hash for Schema {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.0.hash);
    }
}

impl Serialize for Schema {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.definition.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Schema {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Definition::deserialize(deserializer).map(Self::from)
    }
}

#[cfg(test)]
mod tests;
