//! The `kafka` sink: records and checkpoints in one Kafka transaction.

mod config;
mod sink;
mod size;
mod topics;

pub use config::KafkaSinkConfig;
