//! Reads one shard by enhanced fan-out, in one subscription after another.

use std::sync::Arc;
use std::time::Duration;

use aws_sdk_kinesis::operation::subscribe_to_shard::SubscribeToShardOutput;
use aws_sdk_kinesis::types::{SubscribeToShardEvent, SubscribeToShardEventStream};
use jiff::Timestamp;
use shardgate_api::{Budget, Error, Result, SplitId, async_trait};
use tokio::time::{Instant, sleep_until};

use crate::call_error::{CallError, Cause};
use crate::consumer::Consumer;
use crate::feed::{Delivery, Feed};
use crate::http::{Meter, SILENCE};
use crate::position::Position;
use crate::reader::Shared;
use crate::stream::arn_of;

/// Kinesis refuses a subscription this soon after the last one to the same shard.
const SPACING: Duration = Duration::from_secs(5);

/// An idle shard has an event every five seconds, each dated by the time of the one before.
const IDLE_FOR: Duration = Duration::from_secs(10);

/// Being refused once or twice is what follows a restart, or a lost reply.
const ATTEMPTS_WHILE_IN_USE: usize = 3;

struct Open {
    output: Box<SubscribeToShardOutput>,
    consumer_arn: Arc<str>,
}

pub(crate) struct Subscription {
    shared: Arc<Shared>,
    consumer: Arc<Consumer>,
    shard: SplitId,
    meter: Arc<Meter>,
    open: Option<Open>,
    next_call: Instant,
    /// Where empty events have led, beyond the reader's position. It is not stored: that would
    /// take a commit for every idle shard every five seconds.
    continuation: Option<Position>,
}

impl Subscription {
    pub(crate) fn new(
        shared: Arc<Shared>,
        consumer: Arc<Consumer>,
        shard: SplitId,
        budget: Budget,
    ) -> Self {
        let (meter, next_call) = (Meter::new(budget), Instant::now());
        Self { shared, consumer, shard, meter, open: None, next_call, continuation: None }
    }

    async fn subscribe(
        &mut self,
        consumer_arn: Arc<str>,
        from: Option<&Position>,
    ) -> Result<(), CallError> {
        self.close();
        sleep_until(self.next_call).await;
        self.meter.reading().drained_at = Timestamp::now();
        let calls = &self.shared.stream.calls;
        let subscribed = calls.subscribe(&consumer_arn, &self.shard.name, from, &self.meter).await;
        match &subscribed {
            Err(error) if error.cause != Cause::InUse => {}
            _ => self.next_call = Instant::now() + SPACING,
        }
        match subscribed {
            Ok(output) => {
                self.open = Some(Open { output, consumer_arn });
                Ok(())
            }
            Err(error) => Err(self.failed(&consumer_arn, error)),
        }
    }

    fn close(&mut self) {
        self.open = None;
        self.meter.reading().reservation = None;
    }

    fn failed(&mut self, consumer_arn: &str, error: CallError) -> CallError {
        self.close();
        // A consumer that is being deleted is "in use".
        if matches!(error.cause, Cause::NotFound | Cause::InUse) {
            self.consumer.doubt(consumer_arn);
        }
        if std::mem::take(&mut self.meter.reading().went_silent) {
            self.shared.counters.stalls.increment(1);
            let target = &self.shared.stream.calls.target;
            return CallError::other(format!(
                "a subscription to {target} was silent for {SILENCE:?}"
            ));
        }
        error
    }

    fn deliver(&mut self, event: SubscribeToShardEvent) -> Delivery {
        let (reservation, made_after) = {
            let mut reading = self.meter.reading();
            // Events with records can queue up in the service, and then are older than they look.
            (reading.reservation.take(), event.records.is_empty().then_some(reading.drained_at))
        };
        // The SDK turns the null that ends a shard into an empty string.
        let is_last = event.continuation_sequence_number.is_empty();
        self.continuation = (event.records.is_empty() && !is_last)
            .then_some(Position::After(event.continuation_sequence_number));
        if is_last {
            self.close();
        }
        Delivery {
            records: event.records,
            behind: Some(Duration::from_millis(event.millis_behind_latest.unsigned_abs())),
            made_after,
            idle_for: IDLE_FOR,
            is_last,
            has_children: event.child_shards.is_some_and(|children| !children.is_empty()),
            reservation,
        }
    }
}

#[async_trait]
impl Feed for Subscription {
    async fn open(&mut self, position: Option<&Position>) -> Result<Result<(), CallError>> {
        self.close();
        self.continuation = None;
        let mut attempts = 1;
        loop {
            let calls = &self.shared.stream.calls;
            let consumer_arn = self.consumer.arn(calls, arn_of(&self.shard.stream)).await?;
            match self.subscribe(consumer_arn, position).await {
                Err(error) if error.cause == Cause::InUse && attempts < ATTEMPTS_WHILE_IN_USE => {
                    attempts += 1;
                }
                opened => return Ok(opened),
            }
        }
    }

    async fn next(&mut self, position: Option<&Position>) -> Result<Option<Delivery>> {
        while let Some(open) = &mut self.open {
            let consumer_arn = Arc::clone(&open.consumer_arn);
            match open.output.event_stream.recv().await {
                Ok(Some(SubscribeToShardEventStream::SubscribeToShardEvent(event))) => {
                    return Ok(Some(self.deliver(event)));
                }
                Ok(Some(_)) => {}
                // Its five minutes are over. A consumer dies with its stream, so under the same one
                // this is still the stream that the reader checked. A refusal is left to `open`.
                Ok(None) => {
                    let from = self.continuation.clone().or_else(|| position.cloned());
                    let _ = self.subscribe(consumer_arn, from.as_ref()).await;
                }
                Err(error) => {
                    let error =
                        CallError::in_subscription(&self.shared.stream.calls.target, &error);
                    return Err(Error::retry(self.failed(&consumer_arn, error)));
                }
            }
        }
        Ok(None)
    }
}
