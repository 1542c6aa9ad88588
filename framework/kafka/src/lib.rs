//! Shardgate's use of Kafka: client set-up, topics, transactions, the checkpoint store, and the
//! group and tables of a cluster of workers.
//!
//! Nearly every librdkafka call blocks, and so does dropping a client. Each client therefore lives
//! on a thread of its own, and async code only waits for that thread's answers.
//!
//! Only the worker and the Kafka connectors use this crate. Nothing in it is promised to others.

mod admin;
mod appender;
mod blocking;
mod checkpoints;
mod client;
mod connection;
mod context;
mod errors;
mod group;
mod inspection;
mod letters;
mod log;
mod names;
pub mod native;
mod outbox;
mod pacing;
mod producer;
mod properties;
mod security;
mod shared;
mod size;
mod stopwatch;
mod store;
mod table;
mod topics;
mod transactions;
mod uses;
mod watchdog;
mod writer;

pub use admin::TopicSpec;
pub use blocking::call_blocking;
pub use client::{AnyClient, Consumer, Detached};
pub use connection::{Brokers, Connection};
pub use errors::{Acl, classify, heals_by_itself, no_thread};
pub use group::{Assignment, Group, Lease};
pub use names::check_topic_name;
pub use pacing::{DEFAULT_CONNECTIONS_PER_SECOND, limit_connections_per_second};
pub use properties::Properties;
pub use security::{Auth, Tls};
pub use size::{DEFAULT_MAX_MESSAGE_BYTES, RECORD_OVERHEAD};
pub use store::{KafkaStore, Output};
pub use table::{Cell, Contents, Loading, Table};
pub use uses::Use;
pub use watchdog::watch_for_hang;
