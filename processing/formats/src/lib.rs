//! The `decode`, `encode` and `debezium` transforms, and a Parquet writer for sinks. `docs/formats.md`
//! describes them for users.
//!
//! The supported API is [`register`] and, with the feature `parquet`, the `parquet` module.
//!
//! Each format's own crate parses its schemas. This crate reads and writes the records itself,
//! directly from and to [`Json`](shardgate_api::json::Json). That way every error names its field,
//! and every length in the input is checked before memory is allocated for it.

// The formats share code, and a build without one of them leaves some of that code unused.
#![cfg_attr(
    not(all(
        feature = "avro",
        feature = "json-schema",
        feature = "parquet",
        feature = "protobuf"
    )),
    allow(dead_code, unused_variables)
)]

mod codec;
mod debezium;
mod derive;
#[cfg(feature = "parquet")]
pub mod parquet;
#[cfg(feature = "unstable-fuzzing")]
#[doc(hidden)]
pub mod properties;
mod registry;
mod schema;
mod transform;

use shardgate_api::Registry;

/// Adds the transforms of this crate to `registry`.
#[must_use]
pub fn register(registry: Registry) -> Registry {
    registry
        .transform::<transform::DecodeConfig>()
        .transform::<transform::EncodeConfig>()
        .transform::<debezium::DebeziumConfig>()
        .transform::<debezium::ExtractNewRecordState>()
}
