//! The Shardgate worker: command line, pipeline files, cluster and REST API.
//!
//! A worker's `main` passes its connectors to [`Worker::new`] and returns [`Worker::main`].

// How the crate is organised:
//
// - `cli` parses the command line, and has one module for each command.
// - `config` turns pipeline files and the worker file into the runtime's pipelines.
// - `cluster` stores definitions and statuses in Kafka, and runs this worker's share of the tasks.
// - `rest` serves Kafka Connect's REST API and the status page.
// - `history` records which pipelines have run, to detect lost or restored checkpoints.
// - `verify` compares a Kafka sink's topics with the source.
// - `telemetry` has the logs, the metrics and the health probes.
// - `offsets` and `terminal` format offsets and text for several of the above.

#![warn(missing_docs)]

mod cli;
mod cluster;
mod config;
mod history;
mod offsets;
mod rest;
mod telemetry;
mod terminal;
mod verify;

#[cfg(feature = "unstable-fuzzing")]
#[doc(hidden)]
pub mod properties;

pub use cli::Worker;
#[doc(hidden)]
pub use cli::{DemoKafka, DemoSettings};
pub use shardgate_api::Registry;
