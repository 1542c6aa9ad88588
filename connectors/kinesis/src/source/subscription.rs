//! Reads one shard with enhanced fan-out, and renews the subscription whenever it ends.

use std::sync::Arc;
use std::time::Duration;

use aws_smithy_eventstream::smithy::parse_response_headers;
use aws_smithy_types::event_stream::Message;
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;
use shardgate_api::{Budget, Error, Reservation, Result, SplitId, async_trait};
use shardgate_aws::explain;
use tokio::time::sleep_until;

use crate::client::error::{CallError, Cause};
use crate::client::http::{Events, READ_TIMEOUT};
use crate::client::response::RecordsResponse;
use crate::position::Position;
use crate::source::consumer::Consumer;
use crate::source::context::StreamContext;
use crate::source::feed::{Delivery, Feed};
use crate::source::listing::arn_of;

/// Kinesis rejects a subscription within this time of the previous subscription to the same shard.
const RESUBSCRIBE_INTERVAL: Duration = Duration::from_secs(5);

/// Kinesis allows one call a second for each consumer and shard. Failed calls count too.
const CALL_INTERVAL: Duration = Duration::from_secs(1);

/// An idle shard gets an event every five seconds, and each event is dated with the time of the
/// previous event.
const IDLE_FOR: Duration = Duration::from_secs(10);

/// After a restart or a lost response, Kinesis rejects subscriptions for up to five seconds. This
/// many attempts outlast two such periods.
const ATTEMPTS_WHILE_IN_USE: usize = 11;

type Event = (RecordsResponse, Option<Reservation>);

/// Kinesis ends a subscription after five minutes. An event that is received later than this has
/// waited in a buffer, for example while the process was frozen.
const MAX_SUBSCRIPTION_AGE: SignedDuration = SignedDuration::from_mins(6);

struct OpenSubscription {
    events: Events,
    consumer_arn: Arc<str>,
    /// Wall-clock time, because that includes any time for which the machine was suspended.
    began: Timestamp,
}

impl OpenSubscription {
    /// Whether `event` may be much older than it appears. An empty event means that the shard is
    /// read up to the present. Trusting an old empty event could reopen the shard after unread
    /// records.
    fn is_outdated(&self, event: &RecordsResponse) -> bool {
        event.records.is_empty()
            && Timestamp::now().duration_since(self.began) > MAX_SUBSCRIPTION_AGE
    }
}

pub(crate) struct Subscription {
    context: Arc<StreamContext>,
    consumer: Arc<Consumer>,
    shard: SplitId,
    budget: Budget,
    open: Option<OpenSubscription>,
    /// The position that empty events have reached, beyond the reader's position. It is not stored,
    /// because that would need a commit for every idle shard every five seconds.
    continuation: Option<Position>,
}

impl Subscription {
    pub(crate) fn new(
        context: Arc<StreamContext>,
        consumer: Arc<Consumer>,
        shard: SplitId,
        budget: Budget,
    ) -> Self {
        Self { context, consumer, shard, budget, open: None, continuation: None }
    }

    async fn subscribe(
        &mut self,
        consumer_arn: Arc<str>,
        from: Option<&Position>,
    ) -> Result<(), CallError> {
        self.open = None;
        let (client, shard) = (&self.context.stream.client, &self.shard.name);
        let subscribed = loop {
            sleep_until(self.consumer.next_call(shard)).await;
            // Set the delay before the call, so that it applies even if the call is cancelled.
            self.consumer.delay_next_call(shard, CALL_INTERVAL);
            match client.subscribe(&consumer_arn, shard, from, None).await {
                Err(error) if error.is_throttling() => {
                    self.consumer.delay_next_call(shard, self.context.throttled(&error));
                }
                subscribed => break subscribed,
            }
        };
        let pause = if subscribed.is_ok() { RESUBSCRIBE_INTERVAL } else { CALL_INTERVAL };
        self.consumer.delay_next_call(shard, pause);
        match subscribed {
            Ok(events) => {
                self.open =
                    Some(OpenSubscription { events, consumer_arn, began: Timestamp::now() });
                Ok(())
            }
            Err(error) => Err(self.failed(&consumer_arn, error)),
        }
    }

    fn failed(&mut self, consumer_arn: &str, error: CallError) -> CallError {
        self.open = None;
        // Kinesis reports a consumer that is being deleted as "in use".
        if matches!(error.cause, Cause::NotFound | Cause::InUse) {
            self.consumer.invalidate(consumer_arn);
        }
        error
    }

    fn deliver(&mut self, (event, reservation): Event, drained_at: Timestamp) -> Delivery {
        let continuation = event.continuation_sequence_number.filter(|number| !number.is_empty());
        let (is_last, is_empty) = (continuation.is_none(), event.records.is_empty());
        self.continuation = continuation.filter(|_| is_empty).map(Position::After);
        if is_last {
            self.open = None;
        }
        Delivery {
            records: event.records,
            behind: event.millis_behind_latest.map(|ms| Duration::from_millis(ms.unsigned_abs())),
            // Events with records can queue up in Kinesis, and are then older than they appear.
            generated_after: is_empty.then_some(drained_at),
            idle_for: IDLE_FOR,
            is_last,
            has_children: event.has_children,
            reservation,
        }
    }
}

/// The next event of the shard, or `None` at the subscription's end.
async fn receive(
    events: &mut Events,
    budget: &Budget,
    context: &StreamContext,
) -> Result<Option<Event>, CallError> {
    const CALL: &str = "SubscribeToShard";
    let target = &context.stream.client.target;
    let failed = |detail: &str| CallError::failed(CALL, target, detail);
    let refused = |code: &str, text: &str| {
        let error = CallError::refused(CALL, target, code, text);
        let advice = "If this persists, another application or worker is using the same consumer";
        if error.cause == Cause::InUse { error.advise(advice) } else { error }
    };
    loop {
        let next = events.next(budget).await.map_err(|error| {
            if !error.is_timeout() {
                return failed(&explain(&error));
            }
            context.counters.stalls.increment(1);
            CallError::other(format!("a subscription to {target} was silent for {READ_TIMEOUT:?}"))
        })?;
        let Some((message, reservation)) = next else { return Ok(None) };
        // The SDK's parser handles only events, and the exceptions that the API model declares.
        if let Some(code) = text_header(&message, ":error-code") {
            let text = text_header(&message, ":error-message").unwrap_or_default();
            return Err(refused(code, text));
        }
        let headers = parse_response_headers(&message).map_err(|error| failed(&explain(&error)))?;
        match (headers.message_type.as_str(), headers.smithy_type.as_str()) {
            ("event", "SubscribeToShardEvent") => {
                let event =
                    RecordsResponse::decode(message.payload()).map_err(|detail| failed(&detail))?;
                return Ok(Some((event, reservation)));
            }
            ("event", _) => {}
            (_, code) => {
                let fields: Value = serde_json::from_slice(message.payload()).unwrap_or_default();
                return Err(refused(code, fields["message"].as_str().unwrap_or_default()));
            }
        }
    }
}

fn text_header<'a>(message: &'a Message, name: &str) -> Option<&'a str> {
    let header = message.headers().iter().find(|header| header.name().as_str() == name)?;
    Some(header.value().as_string().ok()?.as_str())
}

#[async_trait]
impl Feed for Subscription {
    async fn open(&mut self, position: Option<&Position>) -> Result<Result<(), CallError>> {
        self.open = None;
        self.continuation = None;
        let mut attempts = 1;
        loop {
            let client = &self.context.stream.client;
            let consumer_arn = self.consumer.arn(client, arn_of(&self.shard.stream)).await?;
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
            match receive(&mut open.events, &self.budget, &self.context).await {
                Ok(Some((event, _))) if open.is_outdated(&event) => {}
                Ok(Some(event)) => {
                    let drained_at = open.events.drained_at;
                    return Ok(Some(self.deliver(event, drained_at)));
                }
                // The subscription has reached its five-minute limit.
                Ok(None) => {}
                Err(error) if error.is_throttling() => {
                    self.consumer.delay_next_call(&self.shard.name, self.context.throttled(&error));
                }
                Err(error) => return Err(Error::retry(self.failed(&consumer_arn, error))),
            }
            // A consumer is deleted with its stream. So with the same consumer ARN, this is still
            // the stream that the reader checked. If subscribing fails, the reader calls `open`,
            // which handles the error.
            let from = self.continuation.clone().or_else(|| position.cloned());
            let _ = self.subscribe(consumer_arn, from.as_ref()).await;
        }
        Ok(None)
    }
}
