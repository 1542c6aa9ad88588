//! The `kafka` source and the `kafka` sink. The sink writes records and checkpoints in one
//! transaction.
//!
//! This crate uses only the supported API of `shardgate-kafka`, as an outside connector would.

mod sink;
mod source;

pub use sink::KafkaSinkConfig;
pub use source::KafkaSourceConfig;
