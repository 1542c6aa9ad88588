//! The traits and types for writing a Shardgate connector.
//!
//! This is a complete sink, which prints each record's value at least once:
//!
//! ```
//! use shardgate_api::config::ConfigError;
//! use shardgate_api::{
//!     Context, Record, Registry, Result, Sink, SinkConfig, Writer, WriterId, Written, async_trait,
//! };
//!
//! /// Prints each record's value.
//! #[derive(Clone, serde::Deserialize, schemars::JsonSchema)]
//! #[serde(deny_unknown_fields)]
//! struct Print {
//!     /// The text before each value.
//!     prefix: String,
//! }
//!
//! impl SinkConfig for Print {
//!     const TYPE: &'static str = "print";
//!
//!     fn build(self, _: &Context) -> Result<impl Sink, ConfigError> {
//!         Ok(self)
//!     }
//! }
//!
//! #[async_trait]
//! impl Sink for Print {
//!     async fn open(&self, _: WriterId) -> Result<Box<dyn Writer>> {
//!         Ok(Box::new(self.clone()))
//!     }
//! }
//!
//! #[async_trait]
//! impl Writer for Print {
//!     async fn write(&mut self, records: &[Record]) -> Result<Written> {
//!         for value in records.iter().filter_map(|record| record.value.as_ref()) {
//!             println!("{}{}", self.prefix, value.escape_ascii());
//!         }
//!         Ok(Written::All)
//!     }
//!
//!     // The runtime commits the records' positions after this returns.
//!     async fn flush(&mut self) -> Result<()> {
//!         Ok(())
//!     }
//! }
//!
//! // A worker with this registry accepts `sink: { type: print, prefix: "> " }`.
//! let registry = Registry::default().sink::<Print>();
//! # let section = serde_json::json!({ "type": "print", "prefix": "> " });
//! # assert!(registry.build_sink(&section, &Context::new("cluster", "pipeline")).is_ok());
//! ```
//!
//! Pass the [`Registry`] to `shardgate_worker::Worker::new` to get a worker with your connector.
//!
//! # Which trait to implement
//!
//! | Goal | Traits | Config trait |
//! |---|---|---|
//! | Read records | [`Source`], and a [`Reader`] for each split | [`SourceConfig`] |
//! | Change or drop records | [`Transform`] | [`TransformConfig`] |
//! | Choose the records that a transform sees | [`Predicate`] | [`PredicateConfig`] |
//! | Write records | [`Sink`], and a [`Writer`] for each task | [`SinkConfig`] |
//! | Send records over the network | [`Sink`], and a [`batching::BatchClient`] for each task | [`SinkConfig`] |
//! | Commit records together with their checkpoint | [`TransactionalSink`], [`CheckpointStore`] and [`Transaction`] | [`TransactionalSinkConfig`] |
//!
//! The runtime handles retries, ordering, backpressure and metrics. The crate `shardgate-testkit` has
//! a conformance suite for each kind of connector.
//!
//! Items that are hidden from this documentation exist for the runtime, and may change in any release.

#![warn(missing_docs)]

pub mod batching;
pub mod config;
pub mod connect;
mod deadline;
mod error;
pub mod json;
pub mod metrics;
mod preflight;
mod record;
pub mod schema;
mod sink;
mod source;
mod store;
mod transform;

pub use async_trait::async_trait;
pub use bytes::Bytes;
pub use jiff::Timestamp;
pub use serde_json::Value;

pub use config::context::{Context, InternalTopics, Names};
pub use config::registry::{
    Location, PredicateConfig, Registry, Role, SinkConfig, SourceConfig, TransactionalSinkConfig,
    TransformConfig,
};
pub use deadline::{Progress, with_deadline, without_deadline};
pub use error::{Error, ErrorKind, Result};
pub use preflight::{Checklist, Finding, Need, NeedKind};
pub use record::{Annotations, Header, Identity, Origin, Payload, Record, RecordId, Rejected};
pub use sink::{AnySink, Delivery, Sink, WriteSize, Writer, WriterId, Written};
pub use source::{
    AnySource, Batch, Budget, Destination, End, EndPoint, ExportedSplit, ImportOptions,
    ImportedOffsets, Offset, OffsetFormat, Place, Reader, Reservation, Resume, Source, Split,
    SplitId, Start,
};
pub use store::{
    CheckpointLog, CheckpointStore, Claim, DeadLetter, Entry, EntryFilter, EntryTable, Holder,
    Interest, LetterPlace, LetterReader, LogEvent, Offered, StoredLetter, TableLog, Transaction,
    TransactionalSink,
};
pub use transform::{Clock, Fetch, Predicate, Scope, Timer, Transform, Verdict, work};
