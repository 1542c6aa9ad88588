//! Decides whether the stream can take aggregates.
//!
//! A stream with the strategy AUTO ignores keys when it picks a shard. The KCL drops an aggregate
//! whose keys belong to another shard, so such a stream gets plain records.

use std::time::Duration;

use shardgate_api::Result;
use tokio::sync::Mutex;
use tokio::time::Instant;
use tracing::warn;

use crate::client::stream::{StreamClient, ignores_keys};

/// The strategy can be switched at any time.
const RECHECK_AFTER: Duration = Duration::from_secs(10);

/// The sink's tasks share one check, because an account may describe only 20 streams a second.
#[derive(Default)]
pub(super) struct DistributionCheck {
    /// When the stream was last described, and whether it could take aggregates.
    last: Mutex<Option<(Instant, bool)>>,
}

impl DistributionCheck {
    pub(super) async fn allows_aggregates(&self, client: &StreamClient) -> Result<bool> {
        let mut last = self.last.lock().await;
        if let Some((_, allows)) = last.filter(|(at, _)| at.elapsed() < RECHECK_AFTER) {
            return Ok(allows);
        }
        let allowed_before = last.map(|(_, allows)| allows);
        let allows = match (client.describe().await, allowed_before) {
            (Ok(summary), _) => !ignores_keys(&summary),
            (Err(error), Some(allowed)) if error.is_throttling() => allowed,
            (Err(error), _) => return Err(error.into()),
        };
        if !allows && allowed_before != Some(false) {
            warn!(
                "{} has the distribution strategy AUTO, so its records are not aggregated",
                client.target
            );
        }
        *last = Some((Instant::now(), allows));
        Ok(allows)
    }
}
