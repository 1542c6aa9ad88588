//! The Shardgate worker: command line, pipeline files and HTTP endpoints.
//!
//! A worker's `main` gives [`Worker::new`] its connectors and returns [`Worker::main`].

#![warn(missing_docs)]

mod allocator;
mod cli;
mod files;
mod http;
mod rehearse;
mod run;
mod telemetry;

pub use cli::Worker;
pub use shardgate_api::Registry;
