//! Sends the requests of a schedule, and waits after failures.

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep_until};
use tracing::warn;

use super::freeze::FreezeDetector;
use super::schedule::{Request, Schedule, Standing};
use super::{Answer, BatchClient, Limits};
use crate::metrics::{Counter, Histogram, Metrics};
use crate::{Error, Progress, Record, Result, Value, WriteSize, Writer, Written, without_deadline};

const MIN_BACKOFF: Duration = Duration::from_millis(50);
const MAX_RETRY_AFTER: Duration = Duration::from_mins(10);

/// See [`Answer::Failed`].
const GIVE_UP_AFTER: Duration = Duration::from_secs(20);

const LOG_INTERVAL: Duration = Duration::from_secs(30);

/// The assumed memory of a record, for the size of a write.
const RECORD_BYTES: usize = 1024;

/// A write has about this many times the requests that can be in flight at once.
const ROUNDS_IN_A_WRITE: usize = 4;

/// The [`Writer`] for a [`BatchClient`]. A write returns once its records are accepted.
pub struct Batcher<C: BatchClient> {
    client: C,
    sender: Sender,
    /// If a write has returned at a rejected record: how many records followed it, and the part that holds it.
    unfinished: Option<(usize, Part<C::Payload>)>,
}

/// Consecutive records of a write, encoded. Most writes have one part.
struct Part<P> {
    schedule: Schedule,
    payloads: Vec<Option<P>>,
    /// The index after the last rejected record that was reported.
    first: usize,
}

impl<P> Part<P> {
    /// Takes as many of `records` as one schedule holds.
    fn encode(client: &mut impl BatchClient<Payload = P>, records: &[Record]) -> Self {
        let encode =
            |record: &Record| client.encode(record).map_err(|reason| (record.key.clone(), reason));
        let (schedule, payloads) = Schedule::new(records.iter().map(encode));
        Self { schedule, payloads, first: 0 }
    }
}

struct Sender {
    limits: Limits,
    /// Lowered once the destination has found a request too large.
    max_bytes: usize,
    not_before: Instant,
    backoff: Duration,
    backed_off_at: Option<Instant>,
    /// Since when requests have failed, without one that was accepted or throttled.
    failing_since: Option<Instant>,
    logged_at: Option<Instant>,
    freeze: Option<FreezeDetector>,
    requests: RequestCounts,
    durations: Histogram,
}

struct RequestCounts {
    accepted: Counter,
    throttled: Counter,
    failed: Counter,
    refused: Counter,
}

impl<C: BatchClient> Batcher<C> {
    /// A writer that sends with `client`.
    pub fn new(client: C, metrics: &Metrics) -> Self {
        let [accepted, throttled, failed, refused] = ["accepted", "throttled", "failed", "refused"]
            .map(|outcome| {
                metrics.counter(
                    "sink_requests_total",
                    "Requests of the sink, by their outcome",
                    &[("outcome", outcome)],
                )
            });
        let sender = Sender {
            limits: Limits::default(),
            max_bytes: usize::MAX,
            not_before: Instant::now(),
            backoff: Duration::ZERO,
            backed_off_at: None,
            failing_since: None,
            logged_at: None,
            freeze: None,
            requests: RequestCounts { accepted, throttled, failed, refused },
            durations: metrics.histogram(
                "sink_request_duration_seconds",
                "Time from a request of the sink to its answer",
                &[],
            ),
        };
        Self { client, sender, unfinished: None }
    }
}

#[async_trait]
impl<C: BatchClient> Writer for Batcher<C> {
    async fn restore(&mut self, _: &BTreeMap<u32, Value>) -> Result<()> {
        self.sender.freeze = Some(FreezeDetector::start());
        self.sender.limits = self.client.limits().await?;
        Ok(())
    }

    async fn write(&mut self, records: &[Record]) -> Result<Written> {
        let Self { client, sender, unfinished } = self;
        let mut resumed = unfinished.take().filter(|(left, _)| *left == records.len());
        let mut written = 0;
        while written < records.len() {
            let mut part = match resumed.take() {
                Some((_, mut part)) => {
                    part.schedule.pass_rejected();
                    part
                }
                None => {
                    sender.limits = client.limits().await?;
                    Part::encode(client, &records[written..])
                }
            };
            let standing = sender.run(client, &mut part.schedule, &part.payloads).await?;
            if let Standing::Rejected(index, reason) = standing {
                written += index - part.first;
                part.first = index + 1;
                let left = records.len() - written - 1;
                *unfinished = (part.first < part.schedule.len()).then_some((left, part));
                return Ok(Written::Until(written, reason));
            }
            written += part.schedule.len() - part.first;
        }
        Ok(Written::All)
    }

    async fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    fn write_size(&self) -> WriteSize {
        let Limits {
            max_items,
            max_bytes,
            max_keys,
            max_key_bytes,
            concurrency,
            linger,
            spacing,
            ..
        } = self.sender.limits;
        let items = if max_key_bytes == 0 { max_items.min(max_keys) } else { max_items };
        let request = max_bytes.min(items.saturating_mul(RECORD_BYTES));
        // Nothing is committed during a write, so a write should not last long.
        let in_a_second = Duration::from_secs(1).div_duration_f64(spacing) as usize;
        let requests = concurrency.saturating_mul(ROUNDS_IN_A_WRITE).min(in_a_second).max(1);
        WriteSize {
            max_bytes: request.saturating_mul(requests),
            max_records: items.saturating_mul(requests),
            enough_bytes: request,
            linger: if items > 1 { linger } else { Duration::ZERO },
        }
    }
}

impl Sender {
    /// Returns once no request is in flight, and the schedule is done or has come to a rejected item.
    async fn run<C: BatchClient>(
        &mut self,
        client: &C,
        schedule: &mut Schedule,
        payloads: &[Option<C::Payload>],
    ) -> Result<Standing> {
        let mut in_flight = FuturesUnordered::new();
        loop {
            let standing = schedule.standing();
            if standing != Standing::Open && in_flight.is_empty() {
                return Ok(standing);
            }
            let has_room = standing == Standing::Open
                && schedule.has_ready()
                && in_flight.len() < self.limits.concurrency.max(1);
            let limits =
                Limits { max_bytes: self.max_bytes.min(self.limits.max_bytes), ..self.limits };
            if has_room
                && self.not_before <= Instant::now()
                && let Some(request) = schedule.take_request(&limits)
            {
                if self.freeze.as_ref().is_some_and(FreezeDetector::was_frozen) {
                    return Err(Error::retry(
                        "the worker was frozen, so another may have taken this task",
                    ));
                }
                self.not_before = Instant::now() + limits.spacing;
                in_flight.push(async move {
                    let items: Vec<_> = request
                        .items
                        .iter()
                        .filter_map(|index| payloads[*index].as_ref())
                        .collect();
                    let started = Instant::now();
                    let answer = client.send(&items).await;
                    (request, started, answer)
                });
                continue;
            }
            tokio::select! {
                biased;
                Some((request, started, answer)) = in_flight.next() => {
                    Progress::current().report();
                    self.durations.record(started.elapsed());
                    let answer = answer.inspect_err(|_| self.requests.failed.increment(1))?;
                    self.settle(schedule, request, started, answer)?;
                }
                () = without_deadline(sleep_until(self.not_before)), if has_room => {}
                else => return Err(Error::fail("a bug has left records unsent")),
            }
        }
    }

    fn settle(
        &mut self,
        schedule: &mut Schedule,
        request: Request,
        started: Instant,
        answer: Answer,
    ) -> Result<()> {
        if matches!(answer, Answer::TooLarge(_)) && request.items.len() > 1 {
            self.max_bytes = self.max_bytes.min(request.bytes / 2);
        }
        // The answer that decides what happens next, and whether any item was stored.
        let (worst, has_accepted) = match answer {
            Answer::Items(answers) if answers.len() != request.items.len() => {
                return Err(Error::retry(
                    "the destination has answered for another number of records than were sent",
                ));
            }
            Answer::Items(answers) => settle_items(schedule, &request, answers),
            Answer::Accepted => {
                request.items.iter().for_each(|index| schedule.accept(*index));
                (Answer::Accepted, true)
            }
            Answer::Refused(reason) | Answer::TooLarge(reason) => {
                schedule.refuse(&request, reason);
                (Answer::Refused(String::new()), false)
            }
            retry => (retry, false),
        };
        schedule.finish(request);
        let failing_since = self.failing_since.take().filter(|_| !has_accepted);
        match worst {
            Answer::Throttled(cause, retry_after) => {
                self.requests.throttled.increment(1);
                self.back_off(&cause, started, retry_after);
            }
            Answer::Failed(cause) => {
                self.requests.failed.increment(1);
                if self.failing_since.insert(failing_since.unwrap_or(started)).elapsed()
                    > GIVE_UP_AFTER
                    && !has_accepted
                {
                    return Err(Error::retry(cause));
                }
                self.back_off(&cause, started, None);
            }
            Answer::Accepted => {
                self.requests.accepted.increment(1);
                self.backoff = Duration::ZERO;
            }
            _ => self.requests.refused.increment(1),
        }
        Ok(())
    }

    /// Holds all requests back. `started` is when the request that has failed was sent.
    fn back_off(&mut self, cause: &str, started: Instant, retry_after: Option<Duration>) {
        let now = Instant::now();
        // Requests that were in flight together count as one failure.
        if self.backed_off_at.is_none_or(|at| at <= started) || self.backoff.is_zero() {
            self.backoff = (self.backoff * 2).max(MIN_BACKOFF).min(self.limits.max_backoff);
            self.backed_off_at = Some(now);
        }
        let pause = self
            .backoff
            .mul_f64(0.5 + fastrand::f64() / 2.0)
            .max(retry_after.unwrap_or_default().min(MAX_RETRY_AFTER));
        self.not_before = self.not_before.max(now + pause);
        if self.logged_at.is_none_or(|at| at.elapsed() >= LOG_INTERVAL) {
            warn!(cause, retry_in = ?pause, "sending records again");
            self.logged_at = Some(now);
        }
    }
}

/// Returns the answer that most needs a reaction, and whether any item was accepted.
fn settle_items(
    schedule: &mut Schedule,
    request: &Request,
    answers: Vec<Answer>,
) -> (Answer, bool) {
    let (mut worst, mut has_accepted) = (Answer::Accepted, false);
    for (&index, answer) in request.items.iter().zip(answers) {
        match answer {
            Answer::Accepted => {
                schedule.accept(index);
                has_accepted = true;
            }
            Answer::Refused(reason) | Answer::TooLarge(reason) => schedule.reject(index, reason),
            _ if matches!(worst, Answer::Throttled(..)) => {}
            Answer::Items(_) => worst = Answer::Failed("the sink has nested its answers".into()),
            retry => worst = retry,
        }
    }
    (worst, has_accepted)
}
