//! Shardgate's use of Kafka: client set-up, topics, transactions and the checkpoint topic.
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
mod metadata;
mod names;
mod producer;
mod properties;
mod security;
mod transactions;

pub use admin::{Admin, TopicSettings, TopicSpec};
pub use checkpoints::{CheckpointTopic, Transaction};
pub use connection::{Brokers, Connection};
pub use names::check_topic_name;
pub use properties::Properties;
pub use security::{Auth, Tls};
