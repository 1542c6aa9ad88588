//! Remembers each pipeline's rate and lag over the last minutes, for the status page's charts.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;
use std::time::Duration;

use serde::Serialize;
use shardgate_api::Timestamp;

use super::{Cluster, lock};

const INTERVAL: Duration = Duration::from_secs(5);

/// 15 minutes.
const MAX_POINTS: usize = 180;

#[derive(Clone, Copy, Serialize)]
pub(crate) struct Point {
    /// In Unix seconds.
    at: i64,
    records_per_second: f64,
    lag_seconds: u64,
}

#[derive(Default)]
pub(crate) struct RateHistory(Mutex<BTreeMap<String, VecDeque<Point>>>);

impl RateHistory {
    pub(crate) fn of(&self, name: &str) -> VecDeque<Point> {
        lock(&self.0).get(name).cloned().unwrap_or_default()
    }

    /// Samples the reports of all workers. A pipeline without tasks gets no point. Never returns.
    pub(super) async fn record(&self, cluster: &Cluster) {
        loop {
            tokio::time::sleep(INTERVAL).await;
            let (live_workers, at) =
                (cluster.status_store.live_workers(), Timestamp::now().as_second());
            let mut history = lock(&self.0);
            let mut before = std::mem::take(&mut *history);
            for name in cluster.catalog.names() {
                let mut points = before.remove(&name).unwrap_or_default();
                let reports = cluster.status_store.reports(&name, &live_workers);
                let rates = || reports.iter().flat_map(|(_, report)| report.rates.values());
                if reports.iter().any(|(_, report)| !report.tasks.is_empty()) {
                    points.push_back(Point {
                        at,
                        records_per_second: rates().map(|rate| rate.per_second()).sum(),
                        lag_seconds: rates().map(|rate| rate.lag_seconds).max().unwrap_or(0),
                    });
                }
                points.drain(..points.len().saturating_sub(MAX_POINTS));
                history.insert(name, points);
            }
        }
    }
}
