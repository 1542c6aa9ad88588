//! G6: finds out whether a shard's next records may have expired. A trimmed position raises no
//! error, so it is the time that tells.

use shardgate_api::Result;
use tokio::time::{Instant, sleep};

use crate::client::error::{CallError, Cause};
use crate::position::Position;
use crate::source::context::StreamContext;

/// How many empty pages may precede the record that is looked for.
const PROBE_PAGES: usize = 5;

/// Kinesis trims oldest first, and may trim late. So while the record at the position is still
/// there, nothing after it is gone.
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
        // The one record is outside the budget, so there is only one such call at a time.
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
                // Fan-out needs no right to poll. A stream that is out of reach has lost nothing yet.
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
