//! Lists a source's splits periodically.

use std::sync::Arc;
use std::time::Duration;

use shardgate_api::{AnySource, ErrorKind, Result, Split};
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

use crate::backoff::Backoff;
use crate::status::log_throttle::LogThrottle;
use crate::status::task::TaskMetrics;

const INTERVAL: Duration = Duration::from_secs(10);

/// After a split has ended, a listing may not show its children yet, so the next listings follow
/// quickly.
const INTERVAL_AFTER_END: Duration = Duration::from_millis(500);

/// Sends listings, each with the time of its call, until the task stops taking them. `None` is a
/// listing that failed. `list_again` is notified when the last listing is known to be out of date.
pub(crate) async fn discover(
    source: AnySource,
    listings: mpsc::Sender<Option<(Vec<Split>, Instant)>>,
    list_again: Arc<Notify>,
    metrics: TaskMetrics,
    log_throttle: LogThrottle,
) -> Result<()> {
    let mut backoff = Backoff::default();
    let mut interval = INTERVAL;
    loop {
        let asked = Instant::now();
        match source.splits().await {
            Ok(listing) => {
                if listings.send(Some((listing, asked))).await.is_err() {
                    return Ok(());
                }
                interval = match timeout(interval, list_again.notified()).await {
                    Ok(()) => INTERVAL_AFTER_END,
                    Err(_) => INTERVAL.min(interval * 2),
                };
            }
            Err(error) if error.kind() == ErrorKind::Retry => {
                if log_throttle.should_log(&error) {
                    warn!(%error, "cannot list the splits; retrying");
                }
                metrics.source_error(&error);
                let _ = listings.try_send(None);
                sleep(backoff.next_delay()).await;
            }
            Err(error) => return Err(error),
        }
    }
}
