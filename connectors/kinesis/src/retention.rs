//! G6: finds out whether a shard's next records may have expired. A trimmed position raises no
//! error, so it is the time that tells.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

use metrics::Counter;
use shardgate_api::{Error, Result, SplitId};
use tokio::time::{Instant, sleep};
use tracing::warn;

use crate::call_error::{CallError, Cause};
use crate::config::OnDataLoss;
use crate::position::Position;
use crate::reader::Shared;

/// How many empty pages may precede the record that is looked for.
const PROBE_PAGES: usize = 5;

/// Kinesis trims oldest first, and may trim late. So while the record at the position is still
/// there, nothing after it is gone.
pub(crate) async fn is_still_kept(
    shared: &Shared,
    shard: &str,
    position: Option<&Position>,
) -> Result<bool> {
    let Some(Position::After(number) | Position::Within(number, _)) = position else {
        return Ok(false);
    };
    let (calls, at) = (&shared.stream.calls, Position::Within(number.clone(), 0));
    let probe = async || {
        // The one record is outside the budget, so there is only one such call at a time.
        let _turn = shared.probing.lock().await;
        let mut iterator = calls.iterator(shard, Some(&at)).await?;
        for _ in 0..PROBE_PAGES {
            let (page, ..) = calls.records(&iterator, 1, None).await?;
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
                _ if error.is_throttling() => sleep(shared.throttled(&error)).await,
                // Fan-out needs no right to poll. A stream that is out of reach has lost nothing yet.
                Cause::NotFound | Cause::InvalidArgument | Cause::Denied
                    if error.cause != Cause::Denied || shared.consumer.is_some() =>
                {
                    return shared.stream.listing_since(Instant::now()).await.map(|_| false);
                }
                _ => return Err(error.into()),
            },
        }
    }
}

/// Does what `on_data_loss` says, once for each time that a shard falls out of the retention period.
pub(crate) struct Losses {
    policy: OnDataLoss,
    counter: Counter,
    reported: Mutex<BTreeSet<SplitId>>,
}

impl Losses {
    pub(crate) fn new(policy: OnDataLoss, counter: Counter) -> Self {
        Self { policy, counter, reported: Mutex::default() }
    }

    pub(crate) fn report(&self, shard: &SplitId, reason: &str) -> Result<()> {
        if self.policy == OnDataLoss::Fail {
            return Err(Error::fail(format!(
                "records may have expired unread: {reason}. To go on with what is left, set `on_data_loss: continue`"
            )));
        }
        if self.reported().insert(shard.clone()) {
            warn!(
                split = &*shard.name,
                stream = &*shard.stream,
                reason,
                "records may have expired unread"
            );
            self.counter.increment(1);
        }
        Ok(())
    }

    pub(crate) fn is_reported(&self, shard: &SplitId) -> bool {
        self.reported().contains(shard)
    }

    /// The shard is read within the retention period again.
    pub(crate) fn recovered(&self, shard: &SplitId) {
        self.reported().remove(shard);
    }

    fn reported(&self) -> MutexGuard<'_, BTreeSet<SplitId>> {
        self.reported.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
