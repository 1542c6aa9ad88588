//! What polling and fan-out have in common: a way to get a shard's pages, one after another.

use std::time::Duration;

use jiff::Timestamp;
use shardgate_api::{Reservation, Result, async_trait};

use crate::client::error::CallError;
use crate::client::response::KinesisRecord;
use crate::position::Position;

/// It keeps to the service's pace. What a page or an error means is for the reader to decide.
#[async_trait]
pub(crate) trait Feed: Send {
    /// Begins at `position`. The inner error is the service's refusal of this shard or position.
    async fn open(&mut self, position: Option<&Position>) -> Result<Result<(), CallError>>;

    /// Waits for the next page. All earlier ones have been handed on, and `position` is where
    /// to begin again after them. `None` asks to be opened again, which must also follow an end.
    async fn next(&mut self, position: Option<&Position>) -> Result<Option<Delivery>>;
}

/// A page, or an event.
pub(crate) struct Delivery {
    pub records: Vec<KinesisRecord>,
    pub behind: Option<Duration>,
    /// The service made it no earlier than this. Without it, only its records tell the time.
    pub generated_after: Option<Timestamp>,
    /// How much older that time gets, on a shard that is caught up, before the next one.
    pub idle_for: Duration,
    /// Whether the service says that nothing follows.
    pub is_last: bool,
    pub has_children: bool,
    pub reservation: Option<Reservation>,
}
