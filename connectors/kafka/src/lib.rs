//! The `kafka` source, and the `kafka` sink, which puts records and checkpoints in one transaction.

mod sink;
mod source;

pub use sink::KafkaSinkConfig;
pub use source::KafkaSourceConfig;
