//! The `kinesis` source and sink, for Amazon Kinesis Data Streams.
//!
//! The source reads every shard of its streams by polling or by enhanced fan-out, and follows shard
//! splits and merges. The sink writes with PutRecords.

mod client;
mod kcl;
mod kpl;
mod position;
mod sink;
mod source;

#[cfg(feature = "unstable-fuzzing")]
#[doc(hidden)]
pub mod properties;

pub use sink::KinesisSinkConfig;
pub use source::KinesisSourceConfig;
