//! Implements SubscribeToShard, and produces the events of a subscription.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::faults::{Call, Fault};
use crate::reading::{Cursor, RECORDS_PER_PAGE};
use crate::service::Service;
use crate::stream::sequence_number;
use crate::token::LIFE;
use crate::wire::{Answer, Exception, Request, error_frame, frame, invalid, not_found, refuse};

/// The minimum time between two subscriptions, and the maximum time between two events.
const FIVE_SECONDS: Duration = Duration::from_secs(5);

const BYTES_PER_SECOND: usize = 2 << 20;
const PAUSE: Duration = Duration::from_millis(5);

/// Events that only advance through time without records are sent at the rate of a poller's calls.
const PAUSE_WHILE_BEHIND: Duration = Duration::from_millis(200);

pub(crate) struct Subscription {
    stream: usize,
    shard: usize,
    consumer_arn: String,
    /// The start time by the service's clock. It also distinguishes this subscription from a later
    /// one.
    began: Duration,
    cursor: Cursor,
    earliest: Instant,
    heartbeat: Instant,
    is_over: bool,
}

enum Step {
    Event(Answer),
    Wait,
    Expired,
    Silence,
    Error(&'static str),
}

impl Service {
    /// A consumer may call SubscribeToShard once a second for each shard, whatever the outcome.
    pub(crate) fn admit_subscriber(
        &mut self,
        request: &Request,
        shard: Option<usize>,
    ) -> Result<(), Exception> {
        let Some(key) = request.consumer_arn.clone().zip(shard) else { return Ok(()) };
        if self.subscribe_rates.entry(key).or_default().admit(1) {
            return Ok(());
        }
        refuse("LimitExceededException", "Rate exceeded for the consumer and the shard")
            .inspect_err(|exception| self.count_refusal(exception))
    }

    pub(crate) fn subscribe(
        &mut self,
        stream: usize,
        shard: usize,
        request: &Request,
    ) -> Result<Subscription, Exception> {
        let (Some(arn), Some(start)) = (&request.consumer_arn, &request.starting_position) else {
            return invalid("ConsumerARN and StartingPosition are required");
        };
        let began = self.clock();
        let cursor = self.streams[stream].live_shard(shard)?.locate(start);
        let consumers = self.streams[stream].live_consumers();
        let Some(consumer) = consumers.iter_mut().find(|consumer| consumer.arn == *arn) else {
            return not_found("Consumer not found");
        };
        if consumer.status() != "ACTIVE" {
            return refuse("ResourceInUseException", "The consumer is not ACTIVE");
        }
        let cursor = cursor?;
        if consumer.subscribed.get(&shard).is_some_and(|last| began < *last + FIVE_SECONDS) {
            return refuse("ResourceInUseException", "Another subscription began within 5 seconds");
        }
        consumer.subscribed.insert(shard, began);
        self.changes.send_replace(());
        let (consumer_arn, now) = (arn.clone(), Instant::now());
        Ok(Subscription {
            stream,
            shard,
            consumer_arn,
            began,
            cursor,
            earliest: now,
            heartbeat: now,
            is_over: false,
        })
    }
}

impl Subscription {
    /// Returns the next frame. The server calls this only when the client has room for a frame.
    pub(crate) async fn next(&mut self, service: &Arc<Mutex<Service>>) -> Option<Vec<u8>> {
        let lock = || service.lock().unwrap_or_else(PoisonError::into_inner);
        while !self.is_over {
            if self.earliest > Instant::now() {
                sleep_until(self.earliest).await;
            }
            let mut changes = lock().changes.subscribe();
            let step = self.step(&mut lock());
            match step {
                Ok(Step::Event(event)) => {
                    let mut frame = frame("event", "SubscribeToShardEvent", &event.encode());
                    frame.truncate(frame.len() / if event.is_cut { 2 } else { 1 });
                    return Some(frame);
                }
                Ok(Step::Wait) => drop(timeout_at(self.heartbeat, changes.changed()).await),
                Ok(Step::Expired) => break,
                Ok(Step::Error(code)) => {
                    self.is_over = true;
                    return Some(error_frame(code, "a scripted fault"));
                }
                Ok(Step::Silence) => std::future::pending().await,
                Err(Exception { name, message }) => {
                    self.is_over = true;
                    return Some(frame(
                        "exception",
                        name,
                        &json!({ "message": message }).to_string(),
                    ));
                }
            }
        }
        None
    }

    fn step(&mut self, service: &mut Service) -> Result<Step, Exception> {
        if service.clock() > self.began + LIFE {
            return Ok(Step::Expired);
        }
        let stream = &mut service.streams[self.stream];
        let exists = stream.exists;
        let mut consumers = stream.live_consumers().iter();
        match consumers
            .find(|consumer| consumer.arn == self.consumer_arn && consumer.status() == "ACTIVE")
        {
            Some(consumer) if consumer.subscribed[&self.shard] != self.began => {
                return refuse("ResourceInUseException", "Another subscription has taken over");
            }
            Some(_) if exists => {}
            _ => return not_found("Consumer not found"),
        }
        let shard = stream.live_shard(self.shard)?;
        if self.cursor.record >= shard.records.len()
            && !shard.is_closed()
            && Instant::now() < self.heartbeat
        {
            return Ok(Step::Wait);
        }
        let fault = service.note(Call::Event, Some(self.shard))?;
        match fault {
            Some(Fault::Silence) => return Ok(Step::Silence),
            Some(Fault::ErrorFrame(code)) => return Ok(Step::Error(code)),
            _ => {}
        }

        let stream = &mut service.streams[self.stream];
        let mut page =
            stream.page(self.shard, self.cursor, (RECORDS_PER_PAGE, BYTES_PER_SECOND), fault);
        let fresh = stream.take_serial();
        let shard = &mut stream.shards[self.shard];
        let continuation = if page.records.is_empty() && page.next.record >= shard.records.len() {
            // The continuation sequence number advances even on an idle shard.
            shard.continuations.insert(fresh, page.next.millis);
            fresh
        } else {
            let last = page.next.record.checked_sub(1);
            last.map_or(shard.first_serial, |last| shard.records[last].serial)
        };
        if !page.is_last {
            page.fields["ContinuationSequenceNumber"] = sequence_number(continuation).into();
        } else if self.shard.is_multiple_of(2) {
            // At the shard's end, half of the shards send the field as null, and the others omit
            // it.
            page.fields["ContinuationSequenceNumber"] = Value::Null;
        }
        let is_slow = page.is_crawling || fault == Some(Fault::EmptyPage);
        let pause = if is_slow { PAUSE_WHILE_BEHIND } else { PAUSE };
        let paid_off = Duration::from_secs_f64(page.bytes as f64 / BYTES_PER_SECOND as f64);
        let (now, is_cut) = (Instant::now(), fault == Some(Fault::CutBody));
        self.earliest = now + pause.max(paid_off);
        self.heartbeat = if page.is_crawling { now } else { now + FIVE_SECONDS };
        (self.cursor, self.is_over) = (page.next, page.is_last || is_cut);
        Ok(Step::Event(Answer { fields: page.fields, records: Some(page.records), is_cut }))
    }
}
