//! A lane reads one split into the hold buffer, in order, until it ends.

use std::sync::Arc;

use serde_json::Value;
use shardgate_api::{
    AnySource, Batch, Budget, Error, ErrorKind, Origin, Rejected, Result, Resume, TransactionalSink,
};
use tracing::warn;

use crate::backoff::Backoff;
use crate::cycle::Progress;
use crate::hold::{Bundle, Inlet};
use crate::lag::Labels;
use crate::lineage::Released;
use crate::repeats::Repeats;
use crate::status::TaskMetrics;

/// A record that the sink has refused.
///
/// By then the transaction holds records that follow it, so the task recovers, and the lane stops
/// short of the record when it meets it again.
#[derive(Clone)]
pub(crate) struct Refusal {
    pub origin: Origin,
    pub reason: String,
}

pub(crate) struct Lane {
    /// Moves on with every bundle that enters the buffer.
    pub at: Released,
    pub refusal: Option<Refusal>,
    pub labels: Labels,
    pub source: AnySource,
    pub sink: Arc<dyn TransactionalSink>,
    pub budget: Budget,
    pub inlet: Inlet,
    pub metrics: TaskMetrics,
    pub repeats: Repeats,
}

impl Lane {
    /// Returns after the split's last bundle, or with an error that stops the task.
    pub(crate) async fn run(mut self) -> Result<()> {
        let mut backoff = Backoff::new();
        loop {
            match self.read().await {
                Err(error) if error.kind() == ErrorKind::Retry => {
                    if self.repeats.is_news(&error) {
                        warn!(split = &*self.at.id.name, %error, "cannot read; retrying");
                    }
                    self.metrics.source_errors.increment(1);
                    tokio::time::sleep(backoff.next()).await;
                }
                done => return done.map_err(|error| error.context(&self.at.id)),
            }
        }
    }

    async fn read(&mut self) -> Result<()> {
        let topic = self.sink.topic_for(&self.labels).await?;
        let mut resume = Resume::new(self.at.position.clone(), self.budget.clone());
        resume.read_through = self.at.read_through;
        let mut reader = self.source.open(&self.at.id, resume).await?;
        loop {
            let mut batch = reader.next().await?;
            if batch.position.is_none() && !batch.records.is_empty() {
                return Err(Error::fail("the source returned records without a position"));
            }
            if let Some(topic) = &topic {
                for record in &mut batch.records {
                    record.topic.get_or_insert_with(|| Arc::clone(topic));
                }
            }
            if let Some(rejected) = self.first_rejected(&mut batch) {
                return Err(self.stop_before(batch, &rejected).await);
            }
            let is_last = batch.end.is_some();
            self.hand_on(batch).await;
            if is_last {
                return Ok(());
            }
            // A reader that is always ready must not keep the thread.
            tokio::task::consume_budget().await;
        }
    }

    /// Cuts the batch off at its first record that cannot be delivered, and returns that record.
    fn first_rejected(&self, batch: &mut Batch<Value>) -> Option<Rejected> {
        let refused = self.refusal.as_ref().and_then(|refusal| {
            let index = batch.records.iter().position(|record| record.origin == refusal.origin)?;
            Some(Rejected::new(batch.records.drain(index..).next()?, &refusal.reason))
        });
        refused.or_else(|| batch.rejected.take())
    }

    async fn stop_before(&mut self, batch: Batch<Value>, rejected: &Rejected) -> Error {
        let last = batch.records.last().map(|record| &record.origin);
        if let Some(position) = last.and_then(|origin| self.source.position_after(origin)) {
            let mut before = Batch::new(batch.records, position);
            before.retained = batch.retained;
            self.hand_on(before).await;
        }
        let origin = &rejected.record.origin;
        let place = match self.source.position_after(origin) {
            Some(Value::Object(fields)) => {
                let fields = fields.iter().map(|(name, value)| format!("{name} {value}"));
                fields.collect::<Vec<_>>().join(", ").replace('_', " ").replace('"', "")
            }
            _ => format!("offset {}", origin.offset.escape_ascii()),
        };
        Error::fail(format!("the record at {place} cannot be delivered: {}", rejected.reason))
    }

    async fn hand_on(&mut self, batch: Batch<Value>) {
        let Batch { records, position, read_through, idle_for, end, retained, .. } = batch;
        if position.is_some() {
            self.at.position.clone_from(&position);
        }
        self.at.read_through = read_through.or(self.at.read_through);
        let count = records.len() as u64;
        let progress = Progress { position, read_through, idle_for, end };
        self.inlet.push(Bundle { split: self.at.id.clone(), records, progress }, retained).await;
        self.metrics.records_read.increment(count);
    }
}
