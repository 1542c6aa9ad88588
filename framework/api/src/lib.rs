//! What a Shardgate connector is written against.
//!
//! A [`Source`] lists splits and opens a [`Reader`] for each. A [`Transform`] reshapes records. A
//! [`TransactionalSink`] commits them together with their checkpoint. The runtime between them owns
//! retries, ordering, backpressure and metrics. A connector is made known to a worker by its config
//! struct: see [`SourceConfig`], [`TransformConfig`] and [`SinkConfig`].

#![warn(missing_docs)]

mod budget;
pub mod config;
mod context;
mod erased;
mod error;
pub mod json;
mod payload;
mod record;
mod registry;
mod sink;
mod source;
mod split;
mod transform;

pub use async_trait::async_trait;
pub use bytes::Bytes;
pub use jiff::Timestamp;

pub use budget::{Budget, Reservation};
pub use context::{Context, Names};
pub use erased::AnySource;
pub use error::{Error, ErrorKind, Result};
pub use payload::Payload;
pub use record::{Header, Origin, Record, Rejected};
pub use registry::{PredicateConfig, Registry, Role, SinkConfig, SourceConfig, TransformConfig};
pub use sink::{CheckpointLog, Claim, Entry, Holder, LogEvent, TransactionalSink, Writer};
pub use source::{Batch, End, Reader, Resume, Source, Start};
pub use split::{Split, SplitId};
pub use transform::{Clock, Predicate, Scope, Timer, Transform, Verdict};
