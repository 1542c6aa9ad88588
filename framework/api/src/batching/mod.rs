//! A [`Writer`](crate::Writer) for destinations that take records in requests.
//!
//! Implement [`BatchClient`], and return a [`Batcher`] from [`Sink::open`](crate::Sink::open). The batcher
//! fills requests, sends several at once while it keeps each key's order, retries in place, and finds the
//! record for which a request was refused. The sink delivers at least once.
//!
//! ```
//! use shardgate_api::batching::{Answer, BatchClient, Batcher, Item};
//! use shardgate_api::{Bytes, Record, Result, async_trait};
//!
//! struct Queue;
//!
//! #[async_trait]
//! impl BatchClient for Queue {
//!     type Payload = Bytes;
//!
//!     fn encode(&mut self, record: &Record) -> Result<Item<Bytes>, String> {
//!         let value = record.value.clone().ok_or("the queue takes no tombstones")?;
//!         Ok(Item::new(value.len(), value).ordered_by(record.key.clone()))
//!     }
//!
//!     async fn send(&self, payloads: &[&Bytes]) -> Result<Answer> {
//!         println!("{} messages", payloads.len());
//!         Ok(Answer::Accepted)
//!     }
//! }
//!
//! # let context = shardgate_api::Context::new("cluster", "pipeline");
//! let writer = Batcher::new(Queue, &context.metrics());
//! ```

mod batcher;
mod freeze;
mod schedule;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;

pub use self::batcher::Batcher;
use crate::config::{ByteSize, ConfigError, Interval};
use crate::{Bytes, Record, Result};

/// The most memory that a [`Batcher`] needs for a write's payloads and requests, if each payload is about as
/// large as its record. Return it from [`Sink::task_memory`](crate::Sink::task_memory).
pub const TASK_MEMORY: usize = 24 << 20;

/// The part of a network sink that knows its destination. Each task has its own.
#[async_trait]
pub trait BatchClient: Send + Sync + 'static {
    /// One record in the destination's form.
    type Payload: Send + Sync;

    /// The limits for the next records. Called before those are encoded.
    async fn limits(&mut self) -> Result<Limits> {
        Ok(Limits::default())
    }

    /// Converts a record. The error is the reason to reject it.
    fn encode(&mut self, record: &Record) -> Result<Item<Self::Payload>, String>;

    /// Sends one request, once, and classifies the answer. The payloads are in the order of their records.
    /// Calls overlap, and each must end within a minute.
    ///
    /// Return an error for what no retry of this request can fix and no record has caused, such as a
    /// refused login. The task then shows the cause, and returns to its checkpoint.
    async fn send(&self, payloads: &[&Self::Payload]) -> Result<Answer>;
}

/// An encoded record, and what decides which request it goes into.
pub struct Item<P> {
    payload: P,
    bytes: usize,
    key: Option<Bytes>,
    destination: Option<Arc<str>>,
}

impl<P> Item<P> {
    /// `bytes` counts towards [`Limits::max_bytes`].
    pub fn new(bytes: usize, payload: P) -> Self {
        Self { payload, bytes, key: None, destination: None }
    }

    /// Items with the same key are first accepted in their order. Items without a key have no order.
    #[must_use]
    pub fn ordered_by(self, key: Option<Bytes>) -> Self {
        Self { key, ..self }
    }

    /// Only items with the same destination, such as a URL, share a request.
    #[must_use]
    pub fn to(self, destination: impl Into<Arc<str>>) -> Self {
        Self { destination: Some(destination.into()), ..self }
    }
}

/// What became of a request, or of one item in it. A cause is logged and a reason goes into a dead letter,
/// so neither may hold a secret.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Answer {
    /// The destination has stored it.
    Accepted,
    /// The destination asks for less load, perhaps for a certain time. It is sent again for as long as that
    /// takes.
    Throttled(String, Option<Duration>),
    /// A failure that may pass. It is sent again. If nothing is accepted for 20 s, the task reports the
    /// cause and returns to its checkpoint.
    Failed(String),
    /// The destination will never accept this content. The items of a request are sent again in halves, until
    /// one is refused alone. That item's record is rejected.
    Refused(String),
    /// Like `Refused`, and later requests are smaller too.
    TooLarge(String),
    /// An answer for each item, in order. An item that is sent again is followed by the later items of its
    /// key, even if those were accepted. If they must not arrive before it, set [`Limits::max_key_bytes`] to 0.
    Items(Vec<Answer>),
}

/// The size and the number of requests. A request always has at least one item.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Limits {
    /// The most items in a request. Default: 1,000.
    pub max_items: usize,
    /// The most bytes in a request. Default: 1,000,000.
    pub max_bytes: usize,
    /// The most different keys in a request. An item without a key counts as one. Default: no limit.
    pub max_keys: usize,
    /// The most bytes of one key in a request. With 0, a request has one item of each key. Default: no limit.
    pub max_key_bytes: usize,
    /// The most requests in flight. Default: 8.
    pub concurrency: usize,
    /// How long records may wait for others to fill a request. Default: 10 ms.
    pub linger: Duration,
    /// The least time between the starts of two requests. Default: none.
    pub spacing: Duration,
    /// The pause after a failure doubles from 50 ms up to this. Default: 5 s.
    pub max_backoff: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_items: 1000,
            max_bytes: 1_000_000,
            max_keys: usize::MAX,
            max_key_bytes: usize::MAX,
            concurrency: 8,
            linger: Duration::from_millis(10),
            spacing: Duration::ZERO,
            max_backoff: Duration::from_secs(5),
        }
    }
}

/// The size and the number of a task's requests.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BatchConfig {
    /// The most records in a request, up to 100000. Default: 1000.
    max_records: Option<usize>,
    /// The most bytes in a request before compression, up to 8MiB. A larger record goes alone. Default: 1MB.
    max_size: Option<ByteSize>,
    /// How long records may wait for others to fill a request, up to 3s. Default: 10ms.
    linger: Option<Interval>,
    /// The most requests that a task has in flight, up to 256. Default: 8.
    concurrency: Option<usize>,
}

impl BatchConfig {
    /// Validates the keys. The error names the invalid one.
    pub fn limits(&self) -> Result<Limits, ConfigError> {
        let usual = Limits::default();
        let limits = Limits {
            max_items: self.max_records.unwrap_or(usual.max_items),
            max_bytes: self.max_size.map_or(usual.max_bytes, |size| size.0),
            linger: self.linger.map_or(usual.linger, |linger| linger.0),
            concurrency: self.concurrency.unwrap_or(usual.concurrency),
            ..usual
        };
        let checks = [
            ((1..=100_000).contains(&limits.max_items), "max_records", "must be from 1 to 100000"),
            (
                (1 << 10..=8 << 20).contains(&limits.max_bytes),
                "max_size",
                "must be from 1KiB to 8MiB",
            ),
            (limits.linger <= Duration::from_secs(3), "linger", "must be at most 3s"),
            ((1..=256).contains(&limits.concurrency), "concurrency", "must be from 1 to 256"),
        ];
        let failed = checks.into_iter().find(|(holds, ..)| !holds);
        failed.map_or(Ok(limits), |(_, key, message)| Err(ConfigError::new(message).under(key)))
    }
}
