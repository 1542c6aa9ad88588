//! A config key that accepts either a single value or a map of detailed settings.

use std::fmt;
use std::marker::PhantomData;

use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::de::{Deserialize, Deserializer, Error, MapAccess, Visitor};

/// A single value or a map. Unlike serde's untagged enums, this type reports an error in the map
/// with its key.
#[derive(Clone, Debug, JsonSchema)]
#[schemars(untagged)]
pub enum Shorthand<S, M> {
    /// The single value.
    Short(S),
    /// The map.
    Long(M),
}

impl<'de, S, M> Deserialize<'de> for Shorthand<S, M>
where
    S: serde::de::DeserializeOwned,
    M: Deserialize<'de>,
{
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Either(PhantomData))
    }
}

struct Either<S, M>(PhantomData<(S, M)>);

impl<'de, S, M> Visitor<'de> for Either<S, M>
where
    S: serde::de::DeserializeOwned,
    M: Deserialize<'de>,
{
    type Value = Shorthand<S, M>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a single value or a map of keys")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Self::Value, E> {
        let short = super::parse(&text.into()).map(Shorthand::Short);
        short.map_err(|error| E::custom(format_args!("{error}, or a map of keys")))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
        M::deserialize(MapAccessDeserializer::new(map)).map(Shorthand::Long)
    }
}
