//! The `kinesis` source: reads every shard of its streams, through splits and merges, by polling
//! or by enhanced fan-out. And the `kinesis` sink.

mod client;
mod kpl;
mod position;
mod sink;
mod source;

#[cfg(feature = "unstable-fuzzing")]
#[doc(hidden)]
pub mod properties;

pub use sink::KinesisSinkConfig;
pub use source::KinesisSourceConfig;
