//! Checks whether the record at a shard's position still exists (G6).
//!
//! Kinesis returns no error for a position that was trimmed. So the reader compares its "read
//! through" time with the trim horizon, and then probes with this module.

use shardgate_api::Result;
use tokio::time::{Instant, sleep};

use crate::client::error::{CallError, Cause};
use crate::position::Position;
use crate::source::context::StreamContext;

/// The maximum number of pages to read while looking for the record. Earlier pages may be empty.
const PROBE_PAGES: usize = 5;

/// Whether the record at `position` still exists. Kinesis trims the oldest records first, and may
/// trim late. So if this record exists, no later record has expired.
pub(crate) async fn is_position_retained(
    context: &StreamContext,
    shard: &str,
    position: Option<&Position>,
) -> Result<bool> {
    let Some(Position::After(number) | Position::Within(number, _)) = position else {
        return Ok(false);
    };
    let (client, at) = (&context.stream.client, Position::Within(number.clone(), 0));
    let probe = async || {
        // The record is read outside the memory budget, so only one probe runs at a time.
        let _guard = context.probe_lock.lock().await;
        let mut iterator = client.iterator(shard, Some(&at)).await?;
        for _ in 0..PROBE_PAGES {
            let (page, ..) = client.records(&iterator, 1, None).await?;
            match (page.records.first(), page.next_shard_iterator) {
                (Some(first), _) => return Ok(first.sequence_number == *number),
                (None, Some(next)) if page.millis_behind_latest != Some(0) => iterator = next,
                (None, _) => break,
            }
        }
        Ok::<_, CallError>(false)
    };
    loop {
        match probe().await {
            Ok(is_kept) => return Ok(is_kept),
            Err(error) => match error.cause {
                _ if error.is_throttling() => sleep(context.throttled(&error)).await,
                // A fan-out source need not have permission to poll. List the stream first: if it
                // is unreachable, that is an error to retry and not yet a loss.
                Cause::NotFound | Cause::InvalidArgument | Cause::Denied
                    if error.cause != Cause::Denied || context.consumer.is_some() =>
                {
                    return context.stream.listing_since(Instant::now()).await.map(|_| false);
                }
                _ => return Err(error.into()),
            },
        }
    }
}
