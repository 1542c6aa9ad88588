//! What a Shardgate connector is written against.
//!
//! A [`Source`] lists splits and opens a [`Reader`] for each. A [`TransactionalSink`] commits
//! records together with their checkpoint. The runtime between them owns retries, ordering,
//! backpressure and metrics. A connector is made known to a worker by its config struct: see
//! [`SourceConfig`] and [`SinkConfig`].

#![warn(missing_docs)]

mod budget;
pub mod config;
mod context;
mod erased;
mod error;
mod record;
mod registry;
mod sink;
mod source;
mod split;

pub use async_trait::async_trait;
pub use bytes::Bytes;
pub use jiff::Timestamp;

pub use budget::{Budget, Reservation};
pub use context::{Context, Names};
pub use erased::AnySource;
pub use error::{Error, ErrorKind, Result};
pub use record::{Header, Origin, Record, Rejected};
pub use registry::{Registry, SinkConfig, SourceConfig};
pub use sink::{CheckpointLog, Claim, Entry, Holder, LogEvent, TransactionalSink, Writer};
pub use source::{Batch, End, Reader, Resume, Source, Start};
pub use split::{Split, SplitId};
