//! Applies `on_data_loss` when records may have expired unread.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

use metrics::Counter;
use shardgate_api::{Error, Result, SplitId};
use tracing::warn;

use crate::source::config::OnDataLoss;

/// Reports a loss once each time that a shard falls behind the retention period.
pub(crate) struct LossReporter {
    policy: OnDataLoss,
    counter: Counter,
    reported: Mutex<BTreeSet<SplitId>>,
}

impl LossReporter {
    pub(crate) fn new(policy: OnDataLoss, counter: Counter) -> Self {
        Self { policy, counter, reported: Mutex::default() }
    }

    pub(crate) fn report(&self, shard: &SplitId, reason: &str) -> Result<()> {
        if self.policy == OnDataLoss::Fail {
            return Err(Error::fail(format!(
                "records may have expired unread: {reason}. To continue with the remaining records, set `on_data_loss: continue`"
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

    /// Records that the shard's position is within the retention period again.
    pub(crate) fn recovered(&self, shard: &SplitId) {
        self.reported().remove(shard);
    }

    fn reported(&self) -> MutexGuard<'_, BTreeSet<SplitId>> {
        self.reported.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
