//! The interface that polling and enhanced fan-out share: a sequence of pages from one shard.

use std::time::Duration;

use jiff::Timestamp;
use shardgate_api::{Reservation, Result, async_trait};

use crate::client::error::CallError;
use crate::client::response::KinesisRecord;
use crate::position::Position;

/// A feed observes the service's rate limits. The reader interprets its pages and errors.
#[async_trait]
pub(crate) trait Feed: Send {
    /// Starts reading at `position`. The inner error means that Kinesis rejected the shard or the
    /// position.
    async fn open(&mut self, position: Option<&Position>) -> Result<Result<(), CallError>>;

    /// Waits for the next page. Call it only after all earlier pages were passed to the runtime.
    /// `position` is the position after those pages, in case the feed has to reconnect.
    ///
    /// After `None`, or after a delivery with `is_last`, the caller must call `open` again.
    async fn next(&mut self, position: Option<&Position>) -> Result<Option<Delivery>>;
}

/// A GetRecords page or a SubscribeToShard event.
pub(crate) struct Delivery {
    pub records: Vec<KinesisRecord>,
    pub behind: Option<Duration>,
    /// Kinesis generated the delivery no earlier than this. If `None`, only the records' arrival
    /// times show how far the shard is read.
    pub generated_after: Option<Timestamp>,
    /// On a shard that is caught up, how much older `generated_after` gets before the next
    /// delivery.
    pub idle_for: Duration,
    /// Whether Kinesis reports that the shard has no more records.
    pub is_last: bool,
    pub has_children: bool,
    pub reservation: Option<Reservation>,
}
