//! The `kafka` sink: records and checkpoints in one Kafka transaction.

mod config;
mod sink;
mod size;

pub use config::KafkaSinkConfig;
