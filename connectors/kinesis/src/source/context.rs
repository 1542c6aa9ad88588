//! The state that all shard readers of one stream share.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use jiff::Timestamp;
use shardgate_api::Result;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};
use tracing::debug;

use crate::client::error::CallError;
use crate::source::consumer::Consumer;
use crate::source::counters::Counters;
use crate::source::data_loss::LossReporter;
use crate::source::listing::{Distribution, Stream};
use crate::source::page::RecordOptions;

const PAUSE_WHEN_THROTTLED: Duration = Duration::from_secs(1);

pub(crate) struct StreamContext {
    pub stream: Stream,
    /// `None` for polling.
    pub consumer: Option<Arc<Consumer>>,
    pub poll_interval: Option<Duration>,
    pub options: Arc<RecordOptions>,
    pub losses: LossReporter,
    pub counters: Counters,
    pub has_warned_of_future_start: AtomicBool,
    /// Allows one retention probe at a time, across all streams of the source.
    pub probe_lock: Arc<Mutex<()>>,
}

impl StreamContext {
    /// The current time by the service's clock.
    pub(crate) fn now(&self) -> Timestamp {
        self.stream.client.service.http1.clock.at(Timestamp::now(), Instant::now())
    }

    /// Gets the stream's distribution strategy. Retries while the call is throttled.
    pub(crate) async fn distribution_since(&self, mut since: Instant) -> Result<Distribution> {
        loop {
            match self.stream.distribution_since(since).await {
                Err(error) if error.is_throttling() => {
                    since = Instant::now();
                    sleep(self.throttled(&error)).await;
                }
                result => return Ok(result?),
            }
        }
    }

    /// Counts a throttled call, and returns how long to wait.
    pub(crate) fn throttled(&self, error: &CallError) -> Duration {
        debug!(%error, "throttled");
        self.counters.throttled.increment(1);
        PAUSE_WHEN_THROTTLED.mul_f64(1.0 + fastrand::f64())
    }
}
