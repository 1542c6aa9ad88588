//! What a Shardgate connector is written against.
//!
//! A [`Source`] lists splits and opens a [`Reader`] for each. A [`Transform`] reshapes records. A
//! [`Sink`] opens a [`Writer`] for each task, and a [`TransactionalSink`] commits records together
//! with their checkpoint. The runtime between them owns retries, ordering, backpressure and metrics.
//! A connector is made known to a worker by its config struct: see [`SourceConfig`],
//! [`TransformConfig`] and [`SinkConfig`].
//!
//! What these pages do not show serves the runtime, and may change with any release.

#![warn(missing_docs)]

mod budget;
mod checklist;
pub mod config;
mod context;
mod deadline;
mod erased;
mod error;
pub mod json;
mod letter;
mod log;
mod need;
mod payload;
mod record;
mod registry;
mod sink;
mod source;
mod split;
mod store;
mod time_fields;
mod transform;
pub mod work;

pub use async_trait::async_trait;
pub use bytes::Bytes;
pub use jiff::Timestamp;
pub use serde_json::Value;

pub use budget::{Budget, Reservation};
pub use checklist::{Checklist, Finding};
pub use context::{Context, InternalTopics, Names};
pub use deadline::{Progress, with_deadline, without_deadline};
pub use erased::{AnySink, AnySource};
pub use error::{Error, ErrorKind, Result};
pub use letter::{DeadLetter, LetterPlace, LetterReader, StoredLetter};
pub use log::{CheckpointLog, Entry, EntryFilter, EntryTable, Interest, LogEvent, TableLog};
pub use need::{Need, NeedKind};
pub use payload::Payload;
pub use record::{Header, Origin, Record, Rejected};
pub use registry::{
    Location, PredicateConfig, Registry, Role, SinkConfig, SourceConfig, TransactionalSinkConfig,
    TransformConfig,
};
pub use sink::{Delivery, Sink, Writer, WriterId, Written};
pub use source::{Batch, Destination, End, Reader, Resume, Source, Start};
pub use split::{Split, SplitId};
pub use store::{CheckpointStore, Claim, Holder, Transaction, TransactionalSink};
pub use time_fields::{TimeFields, TimeKind};
pub use transform::{Clock, Fetch, Predicate, Scope, Timer, Transform, Verdict};
