//! The `kinesis` source: reads every shard of its streams, through splits and merges, by polling
//! or by enhanced fan-out. And the `kinesis` sink.

mod aggregate;
mod answer;
mod call_error;
mod calls;
mod clients;
mod config;
mod consumer;
mod counters;
mod feed;
mod http;
mod inspection;
mod page;
mod pattern;
mod polling;
mod position;
mod progress;
mod protobuf;
mod reader;
mod recent;
mod retention;
mod sink;
mod source;
mod start;
mod stream;
mod subscription;
mod target;

#[cfg(feature = "unstable-fuzzing")]
#[doc(hidden)]
pub mod properties;

pub use config::KinesisSourceConfig;
pub use sink::KinesisSinkConfig;
