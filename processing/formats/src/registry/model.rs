//! What all registries have in common.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::codec::Format;

/// The names of the formats in both APIs.
pub(super) const TYPES: [(Format, &str); 3] =
    [(Format::Avro, "AVRO"), (Format::Protobuf, "PROTOBUF"), (Format::JsonSchema, "JSON")];

/// A registry's refusal or failure. It is retried, unless the caller can handle its kind.
pub(super) struct Refusal {
    pub kind: RefusalKind,
    pub error: shardgate_api::Error,
}

#[derive(PartialEq)]
pub(super) enum RefusalKind {
    NotFound,
    /// The schema is invalid, or incompatible with the subject's other versions.
    BadSchema,
    Other,
}

impl From<shardgate_api::Error> for Refusal {
    fn from(error: shardgate_api::Error) -> Self {
        Self { kind: RefusalKind::Other, error }
    }
}

impl From<Refusal> for shardgate_api::Error {
    fn from(refusal: Refusal) -> Self {
        refusal.error
    }
}

/// `latest`, or a number from 1.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub(crate) enum Version {
    Latest,
    Pinned(u32),
}

impl TryFrom<String> for Version {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match text.trim().parse() {
            Ok(number @ 1..) => Ok(Self::Pinned(number)),
            _ if text.trim().eq_ignore_ascii_case("latest") => Ok(Self::Latest),
            _ => Err("expected `latest`, or a number from 1"),
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Latest => f.write_str("latest"),
            Self::Pinned(number) => number.fmt(f),
        }
    }
}

/// A schema that another schema references as `name`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Reference {
    pub name: String,
    pub subject: String,
    pub version: i64,
}

/// A schema in the form that the registry stores.
#[derive(Clone)]
pub(crate) struct RegistrySchema {
    pub format: Format,
    pub text: String,
    pub references: Vec<Reference>,
}
