//! The `kafka` sink: records and checkpoints in one Kafka transaction.

mod config;
mod sink;
mod size;
mod topics;
mod writer;

pub use config::KafkaSinkConfig;
