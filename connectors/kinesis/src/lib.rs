//! The `kinesis` source: polls every shard of a stream, through splits and merges.

mod aggregate;
mod calls;
mod config;
mod http;
mod page;
mod position;
mod protobuf;
mod reader;
mod source;
mod start;
mod stream;

pub use config::KinesisSourceConfig;
