//! Converts text to the type that its key asks for.
//!
//! The type decides, never the look of the value: `stream: 2024` is a name, and `tasks: ${N}` is a
//! number although it expands to text.

use std::str::FromStr;

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, Deserializer, IntoDeserializer, Visitor};
use serde_json::Value;
use serde_path_to_error::Segment;

use super::ConfigError;

/// Reads a `T` from a tree whose scalars may all be strings.
pub fn parse<T: DeserializeOwned>(tree: &Value) -> Result<T, ConfigError> {
    serde_path_to_error::deserialize(Node(tree)).map_err(|error| {
        let path = error.path().clone();
        path.iter().rev().fold(error.into_inner(), |error, segment| match segment {
            Segment::Seq { index } => error.under(index.to_string()),
            Segment::Map { key } => error.under(key),
            Segment::Enum { .. } | Segment::Unknown => error,
        })
    })
}

#[derive(Clone, Copy)]
struct Node<'a>(&'a Value);

impl Node<'_> {
    fn scalar<T: FromStr>(self, expected: &str) -> Result<T, ConfigError> {
        let text = match self.0 {
            Value::String(text) => text.trim().to_lowercase(),
            other => other.to_string(),
        };
        text.parse().map_err(|_| ConfigError::new(format!("expected {expected}")))
    }
}

impl<'de> IntoDeserializer<'de, ConfigError> for Node<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

macro_rules! scalars {
    ($($visit:ident, $expected:literal: $($method:ident)+;)+) => {$($(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ConfigError> {
            visitor.$visit(self.scalar($expected)?)
        }
    )+)+};
}

impl<'de> Deserializer<'de> for Node<'de> {
    type Error = ConfigError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ConfigError> {
        match self.0 {
            Value::Null => visitor.visit_unit(),
            Value::String(text) => visitor.visit_borrowed_str(text),
            Value::Bool(_) | Value::Number(_) => visitor.visit_string(self.0.to_string()),
            Value::Array(items) => visitor.visit_seq(SeqDeserializer::new(items.iter().map(Node))),
            Value::Object(keys) => visitor
                .visit_map(MapDeserializer::new(keys.iter().map(|(k, v)| (k.as_str(), Node(v))))),
        }
    }

    scalars! {
        visit_bool, "`true` or `false`": deserialize_bool;
        visit_i64, "a whole number": deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64;
        visit_u64, "a whole number that is not negative":
            deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64;
        visit_f64, "a number": deserialize_f32 deserialize_f64;
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ConfigError> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    /// A section whose keys are all commented out is an empty one.
    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ConfigError> {
        match self.0 {
            Value::Null => {
                visitor.visit_map(MapDeserializer::new(std::iter::empty::<(&str, Self)>()))
            }
            Value::Array(_) => Err(ConfigError::new("expected a map of keys, found a list")),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ConfigError> {
        match self.0 {
            Value::Null => visitor.visit_seq(SeqDeserializer::new(std::iter::empty::<Self>())),
            // As Kafka Connect writes a list.
            Value::String(text) => {
                let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
                visitor.visit_seq(SeqDeserializer::new(items))
            }
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, ConfigError> {
        self.deserialize_map(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, ConfigError> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, ConfigError> {
        let given = self.0.as_str().unwrap_or_default().trim();
        let known = variants.iter().copied().find(|name| name.eq_ignore_ascii_case(given));
        visitor.visit_enum(known.unwrap_or(given).into_deserializer())
    }

    serde::forward_to_deserialize_any! {
        char str string bytes byte_buf unit unit_struct tuple tuple_struct identifier ignored_any
    }
}
