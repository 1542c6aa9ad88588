//! Reads a pipeline's checkpoint topic.
//!
//! - `reader` makes one pass over the topic, and says whether it is still advancing.
//! - `view` keeps the newest entries of one such pass, for all tasks of a worker that start together.
//! - `replay` streams a pass of its own, for the entries that are too many to keep.
//! - `consumers` provides the librdkafka consumers.

mod consumers;
mod reader;
mod replay;
mod view;

use std::sync::Arc;

use shardgate_api::Entry;

pub(crate) use self::consumers::LogConsumers;
pub(crate) use self::reader::first_partition;
pub(crate) use self::view::Views;
use crate::Connection;

/// A checkpoint topic, and how to reach it.
#[derive(Clone)]
pub(crate) struct Topic {
    pub connection: Connection,
    pub name: Arc<str>,
    /// librdkafka wants a group even of a consumer that joins none and commits nothing.
    pub group: String,
}

/// The offset up to which a replay must read, once `entry` at `offset` has been yielded.
fn target_after(target: i64, offset: i64, entry: &Entry) -> i64 {
    // Compaction removes a tombstone without leaving anything after it, so a tombstone is no target.
    if entry.value.is_some() { target.max(offset) } else { target }
}
