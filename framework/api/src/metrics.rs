//! Metrics of a connector's own, which the worker serves at `/metrics`.
//!
//! ```
//! # let context = shardgate_api::Context::new("cluster", "orders");
//! let metrics = context.metrics();
//! // Served as `shardgate_queue_messages_total{pipeline="orders",size="large"}`.
//! let large = metrics.counter("queue_messages_total", "Messages that were sent", &[("size", "large")]);
//! large.increment(1);
//! ```

pub use ::metrics::{Counter, Gauge, Histogram};
use ::metrics::{
    Label, counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram,
};

/// Makes metrics that have the prefix `shardgate_` and the label `pipeline`.
///
/// Make them when a writer or a reader is opened, and keep them. A pipeline that is only validated then
/// gets none. A series lasts as long as the worker, so never take a label's value from a record.
#[derive(Clone, Debug)]
pub struct Metrics {
    pub(crate) pipeline: String,
}

type Labels<'a> = &'a [(&'static str, &'static str)];

impl Metrics {
    fn series(&self, name: &str, labels: Labels<'_>) -> (String, Vec<Label>) {
        let own = labels.iter().map(|(name, value)| Label::new(*name, *value));
        let labels = [Label::new("pipeline", self.pipeline.clone())].into_iter().chain(own);
        (format!("shardgate_{name}"), labels.collect())
    }

    /// A count that only rises. Its name should end in `_total`.
    pub fn counter(&self, name: &str, help: &'static str, labels: Labels<'_>) -> Counter {
        let (name, labels) = self.series(name, labels);
        describe_counter!(name.clone(), help);
        counter!(name, labels)
    }

    /// A value that rises and falls. The pipeline's tasks in one worker share it.
    pub fn gauge(&self, name: &str, help: &'static str, labels: Labels<'_>) -> Gauge {
        let (name, labels) = self.series(name, labels);
        describe_gauge!(name.clone(), help);
        gauge!(name, labels)
    }

    /// A distribution of durations, with buckets from 2.5 ms to 30 s. Its name should end in `_seconds`.
    pub fn histogram(&self, name: &str, help: &'static str, labels: Labels<'_>) -> Histogram {
        let (name, labels) = self.series(name, labels);
        describe_histogram!(name.clone(), help);
        histogram!(name, labels)
    }
}
