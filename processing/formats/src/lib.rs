//! The `decode` and `encode` transforms, and the `s3` sink's Parquet. `docs/formats.md` describes
//! them for users.
//!
//! Schemas are parsed by the formats' own crates. Records are read and written here, straight from
//! and to [`Json`](shardgate_api::json::Json), so that every fault names its field and every claim
//! of a length is weighed before memory is taken for it.

// The formats share their parts, and a build without one of them leaves some unused.
#![cfg_attr(
    not(all(
        feature = "avro",
        feature = "json-schema",
        feature = "parquet",
        feature = "protobuf"
    )),
    allow(dead_code, unused_variables)
)]

#[cfg(feature = "avro")]
mod avro;
mod codec;
mod decode;
mod encode;
mod envelope;
#[cfg(feature = "json-schema")]
mod json_schema;
mod keys;
mod misfit;
#[cfg(feature = "parquet")]
#[doc(hidden)]
pub mod parquet;
#[cfg(feature = "unstable-fuzzing")]
#[doc(hidden)]
pub mod properties;
#[cfg(feature = "protobuf")]
mod protobuf;
mod registry;
mod scalar;
mod schemas;
mod shape;
mod wire;

use shardgate_api::Registry;

/// Adds `decode` and `encode` to `registry`.
#[must_use]
pub fn register(registry: Registry) -> Registry {
    registry.transform::<decode::DecodeConfig>().transform::<encode::EncodeConfig>()
}
