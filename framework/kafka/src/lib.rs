//! Kafka clients for Shardgate: connection settings, admin requests, transactions, the checkpoint
//! store, and the consumer group and topics of a cluster of workers.
//!
//! # Supported API for connector authors
//!
//! A connector may rely on the items in this table. The built-in Kafka connector uses no others.
//!
//! | Purpose | Items |
//! |---|---|
//! | Parse the config keys and connect | [`Connection`], [`Brokers`], [`Tls`], [`Auth`], [`Properties`], [`check_topic_name`] |
//! | Write records and checkpoints in one transaction | [`KafkaStore`], [`SinkTopics`] |
//! | Read records | [`Consumer`], [`ConsumerExt`], [`message_headers`], [`watch_for_hang`] |
//! | Look up topics and offsets | [`TopicDescription`], [`OffsetClient`] |
//! | Report errors and required ACLs | [`classify`], [`is_transient`], [`Acl`], [`Use`] |
//!
//! These items expose types of the `rdkafka` crate, so a connector must use the same version of it.
//!
//! Nearly every librdkafka call blocks, and so does dropping a client. Keep each [`Consumer`] on
//! a thread of its own, and let async code only wait for that thread.
//!
//! # Items that belong to the worker
//!
//! `Group`, `Assignment`, `Lease`, `Table`, `Contents`, `Cell`, `Loading`, `TopicSpec`,
//! `TopicScanner`, `ScannedRecord`,
//! `limit_connections_per_second`, `DEFAULT_CONNECTIONS_PER_SECOND` and two variants of [`Use`] are
//! hidden from these docs. They can change in any release, so a connector must not use them.

// Each module builds only on those above it:
//
// client     settings, security, callbacks, the connection rate limit and the C calls
// producer   the transactional producer, and the appender for compacted topics
// admin      topics, groups, ACLs and the preflight check
// store      the checkpoint store: checkpoints, records and dead letters
// scan       reads ranges of topics for `verify`
// cluster    the workers' consumer group and their shared tables
mod admin;
mod client;
mod cluster;
mod producer;
mod scan;
mod store;

// The supported API.
pub use admin::{Use, check_topic_name};
pub use client::Consumer;
pub use client::connection::{Brokers, Connection};
pub use client::consumer_ext::ConsumerExt;
pub use client::errors::{Acl, classify, is_transient};
pub use client::ffi::message_headers;
pub use client::ffi::topics::TopicDescription;
pub use client::offset_client::OffsetClient;
pub use client::properties::Properties;
pub use client::security::{Auth, Tls};
pub use client::watchdog::watch_for_hang;
pub use store::{KafkaStore, SinkTopics};

// For the worker only.
#[doc(hidden)]
pub use admin::TopicSpec;
#[doc(hidden)]
pub use client::rate_limit::{DEFAULT_CONNECTIONS_PER_SECOND, limit_connections_per_second};
#[doc(hidden)]
pub use cluster::{Assignment, Cell, Contents, Group, Lease, Loading, Table};
#[doc(hidden)]
pub use scan::{ScannedRecord, TopicScanner};
