//! The Shardgate worker: command line, pipeline files, cluster and REST API.
//!
//! A worker's `main` passes its connectors to [`Worker::new`] and returns [`Worker::main`].

#![warn(missing_docs)]

mod allocator;
mod api;
mod cli;
mod cluster;
mod commands;
mod descriptors;
mod files;
mod history;
mod listen;
mod offsets;
mod probes;
mod secrets;
mod telemetry;
mod terminal;

#[cfg(feature = "unstable-fuzzing")]
#[doc(hidden)]
pub mod properties;

pub use cli::Worker;
pub use shardgate_api::Registry;
