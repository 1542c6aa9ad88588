//! Shardgate's use of Kafka: client set-up, topics, transactions, the checkpoint topic, and the
//! group and tables of a cluster of workers.
//!
//! Nearly every librdkafka call blocks, and so does dropping a client. Each client therefore lives
//! on a thread of its own, and async code only waits for that thread's answers.

mod admin;
mod checkpoints;
mod client;
mod connection;
mod context;
mod errors;
mod follower;
mod group;
mod metadata;
mod names;
mod producer;
mod properties;
mod security;
mod table;
mod transactions;

pub use admin::{Admin, TopicSettings, TopicSpec};
pub use checkpoints::{CheckpointTopic, Transaction};
pub use connection::{Brokers, Connection};
pub use group::{Assignment, Group, Lease};
pub use names::check_topic_name;
pub use properties::Properties;
pub use security::{Auth, Tls};
pub use table::{Cell, Contents, Table};
