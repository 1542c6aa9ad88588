//! The blocking calls of a transactional producer. After any error, the producer must be dropped.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::producer::{Producer, PurgeConfig};
use shardgate_api::{Error, Progress, Record, Result};

use crate::client::AnyClient;
use crate::client::TIMEOUT;
use crate::client::builder::ClientBuilder;
use crate::client::errors::{Acl, classify, no_transactions, unreachable};
use crate::producer::stopwatch::Stopwatch;
use crate::producer::zero_copy::{ZeroCopyProducer, java_partition};

/// How long any one step may take before the task recovers.
const DEADLINE: Duration = Duration::from_secs(20);
const ABORT_DEADLINE: Duration = Duration::from_secs(2);

/// A commit that took longer may have been sent twice.
const SLOW_COMMIT: Duration = Duration::from_secs(5);

/// A flush returns as soon as the last record is released, and otherwise stops this often to poll.
/// A record with a delivery report is released only by a poll, so its flush takes short steps.
const FLUSH_STEP: Duration = Duration::from_millis(50);
const FLUSH_STEP_WITH_REPORTS: Duration = Duration::from_millis(1);

/// The interval at which librdkafka and Java's producer look for new partitions.
const RECOUNT_AFTER: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Idle,
    Open,
    /// A commit has failed or may still be in progress. An abort would conflict with that commit.
    Unknown,
    /// The last commit succeeded, but a duplicate of its request may still arrive. The duplicate
    /// would end whichever transaction this producer has open at that time.
    Suspect,
}

pub(crate) struct TransactionalProducer {
    producer: ZeroCopyProducer,
    brokers: String,
    id: String,
    /// The partition count of each topic that is known to exist, and the time of the lookup.
    topics: BTreeMap<Arc<str>, (i32, Instant)>,
    /// The topics of the open transaction, with their partition counts. An authorization error
    /// names them.
    in_use: BTreeMap<Arc<str>, i32>,
    /// Whether the partitioner matches Java's, so that a key's partition can be computed before
    /// sending.
    picks_partitions: bool,
    /// How long a partition count is cached.
    recount_after: Duration,
    state: State,
    /// Tells the waiting task that this thread is not stuck. Each loop in this file has its own
    /// deadline.
    progress: Progress,
}

impl TransactionalProducer {
    /// Checks that all `topics` exist, and then initializes the transactional id, which fences its
    /// previous holder.
    pub(crate) fn init(
        mut builder: ClientBuilder,
        topics: &[Arc<str>],
        progress: Progress,
    ) -> Result<Self> {
        // Only this debug context logs every commit request that got no response.
        builder.add_debug_context("eos");
        let refresh = builder.config.get("topic.metadata.refresh.interval.ms");
        let mut this = Self {
            picks_partitions: builder.config.get("partitioner") == Some("murmur2_random"),
            recount_after: refresh
                .and_then(|text| text.parse().ok().filter(|millis| *millis > 0))
                .map_or(RECOUNT_AFTER, Duration::from_millis),
            brokers: builder.brokers.clone(),
            id: builder.config.get("transactional.id").unwrap_or_default().to_owned(),
            producer: ZeroCopyProducer::new(builder.create(false)?),
            topics: BTreeMap::new(),
            in_use: BTreeMap::new(),
            state: State::Idle,
            progress,
        };
        this.producer.report_deliveries(false);
        // This lookup also opens a connection. Without one, librdkafka delays the coordinator
        // lookup by half a second.
        topics.iter().try_for_each(|topic| this.partitions(topic).map(drop))?;
        this.until_deadline("take the transactional id", |left| {
            this.producer.init_transactions(left)
        })?;
        Ok(this)
    }

    /// Sets the call to which progress is reported from now on.
    pub(crate) fn report_to(&mut self, progress: Progress) {
        self.progress = progress;
    }

    /// Returns the topic's partition count. Fails if the topic does not exist, because a record for
    /// a deleted topic would only time out.
    fn partitions(&mut self, topic: &Arc<str>) -> Result<i32> {
        let known = self.topics.get(topic).copied();
        if let Some((count, _)) = known.filter(|(_, at)| at.elapsed() < self.recount_after) {
            return Ok(count);
        }
        let count = match (self.count_partitions(topic), known) {
            // Keep the old count. A real problem will fail the deliveries, which have a longer
            // timeout.
            (Ok(0) | Err(_), Some((count, _))) => count,
            (Ok(0), None) => {
                return Err(Error::retry(format!(
                    "the topic {topic} does not exist. One that was deleted is created again only when the worker starts"
                )));
            }
            (Ok(fewer), Some((count, _))) if fewer < count => {
                return Err(Error::retry(format!(
                    "the topic {topic} has fewer partitions than before, so its producer is replaced"
                )));
            }
            (found, _) => found?,
        };
        self.topics.insert(Arc::clone(topic), (count, Instant::now()));
        Ok(count)
    }

    /// Fetches the partition count from the brokers. It is 0 for a topic that does not exist.
    fn count_partitions(&self, topic: &str) -> Result<i32> {
        self.producer.renew_token();
        let metadata = self.producer.client().fetch_metadata(Some(topic), TIMEOUT);
        self.progress.report();
        let metadata = metadata.map_err(|error| {
            self.poll();
            let cause = self.producer.context().reports().connection_error.take();
            unreachable(&self.brokers, cause.as_ref(), error)
        })?;
        let Some(found) = metadata.topics().first() else { return Ok(0) };
        match found.error().map(RDKafkaErrorCode::from) {
            None | Some(RDKafkaErrorCode::UnknownTopicOrPartition) => {
                Ok(found.partitions().len() as i32)
            }
            Some(code) => Err(classify(
                format_args!("look up the topic {topic}"),
                &KafkaError::MetadataFetch(code),
                &[Acl::Topic("Write", topic)],
            )),
        }
    }

    /// Queues records, opening a transaction if needed. Their values are kept until a flush.
    pub(crate) fn send(&mut self, mut records: Vec<Record>) -> Result<()> {
        self.begin()?;
        for run in records.chunk_by_mut(|one, next| one.topic == next.topic) {
            let topic = run[0].topic.clone().ok_or_else(|| Error::fail("a record has no topic"))?;
            self.send_to(&topic, run)?;
        }
        Ok(())
    }

    fn send_to(&mut self, topic: &Arc<str>, records: &mut [Record]) -> Result<()> {
        let count = match self.in_use.get(topic) {
            Some(count) => *count,
            None => {
                let count = self.partitions(topic)?;
                *self.in_use.entry(Arc::clone(topic)).or_insert(count)
            }
        };
        let mut placed = Vec::with_capacity(records.len());
        for record in records {
            if self.picks_partitions && record.partition.is_none() {
                record.partition = record.key.as_ref().map(|key| java_partition(key, count));
            }
            placed.push((record.partition, record));
        }
        // librdkafka iterates over each partition's messages several times, which is faster if they
        // are adjacent in memory. G2: the sort is stable, and is skipped if any record's partition
        // is unknown.
        if placed.iter().all(|(partition, _)| *partition >= Some(0)) {
            placed.sort_by_key(|(partition, _)| *partition);
        }
        placed.into_iter().try_for_each(|(_, record)| self.queue(topic, record))
    }

    /// Writes records after a flush, and waits until they are acknowledged. Returns the offset of the
    /// last one, which is negative if the broker did not report it.
    pub(crate) fn write_with_offset(&mut self, records: Vec<Record>) -> Result<i64> {
        self.producer.report_deliveries(true);
        self.send(records)?;
        self.flush_in_steps(FLUSH_STEP_WITH_REPORTS)?;
        self.producer.report_deliveries(false);
        Ok(self.producer.context().reports().last_offset)
    }

    /// Queues one record. If the queue is full, flushes it first, so that no later record overtakes
    /// this one.
    fn queue(&mut self, topic: &Arc<str>, record: &mut Record) -> Result<()> {
        let is_full = |queued: &KafkaResult<()>| {
            matches!(queued, Err(KafkaError::MessageProduction(RDKafkaErrorCode::QueueFull)))
        };
        let mut queued = self.producer.queue(topic, record);
        if is_full(&queued) {
            self.flush()?;
            queued = self.producer.queue(topic, record);
        }
        if is_full(&queued) {
            return Err(Error::fail(format!(
                "a record of {} bytes does not fit the producer's queue. Raise \
                 `queue.buffering.max.kbytes` in `sink.properties`",
                record.size()
            )));
        }
        queued.map_err(|error| self.explain(&format!("write to {topic}"), &error))
    }

    /// Waits until every queued record is acknowledged. Slow progress, for example under a quota,
    /// is not a failure, because a restart would only send the same page again.
    pub(crate) fn flush(&mut self) -> Result<()> {
        self.flush_in_steps(FLUSH_STEP)
    }

    fn flush_in_steps(&mut self, step: Duration) -> Result<()> {
        let (mut stalled, mut fewest) = (Stopwatch::start(), i32::MAX);
        loop {
            self.progress.report();
            self.poll();
            let waiting = self.producer.in_flight_count();
            if waiting < fewest {
                (stalled, fewest) = (Stopwatch::start(), waiting);
            }
            let is_flushed = self.producer.flush_step(step);
            self.check_deliveries()?;
            if is_flushed {
                return Ok(());
            }
            if stalled.elapsed() > DEADLINE {
                let error = KafkaError::Flush(RDKafkaErrorCode::OperationTimedOut);
                return Err(self.explain("deliver records", &error));
            }
        }
    }

    /// Commits the open transaction.
    pub(crate) fn commit(&mut self) -> Result<()> {
        self.begin()?;
        self.flush()?;
        self.state = State::Unknown;

        let started = Instant::now();
        self.until_deadline("commit", |left| self.producer.commit_transaction(left))?;
        // No record is in flight, so this counts only events. Any of them may report a stray
        // request.
        while self.producer.in_flight_count() > 0 {
            self.producer.poll(Duration::ZERO);
        }
        let mut reports = self.producer.context().reports();
        let is_suspect = reports.has_stray_request || started.elapsed() > SLOW_COMMIT;
        self.state = if is_suspect { State::Suspect } else { State::Idle };
        reports.connection_error = None;
        Ok(())
    }

    /// Aborts an open transaction, so that consumers need not wait for its timeout.
    pub(crate) fn abort(&mut self) {
        if std::mem::replace(&mut self.state, State::Unknown) == State::Open {
            // An abort waits for every delivery report, and nothing else would poll for them.
            self.producer.purge(PurgeConfig::default().queue().inflight());
            let _ = self.producer.flush(ABORT_DEADLINE);
            let _ = self.producer.abort_transaction(ABORT_DEADLINE);
        }
    }

    /// Serves the callbacks that are waiting.
    pub(crate) fn poll(&self) {
        self.producer.renew_token();
        // The count includes waiting events, and each poll serves one.
        let mut waiting = self.producer.in_flight_count();
        while waiting > 0 {
            self.producer.poll(Duration::ZERO);
            let before = std::mem::replace(&mut waiting, self.producer.in_flight_count());
            if waiting >= before {
                break;
            }
        }
    }

    fn begin(&mut self) -> Result<()> {
        match self.state {
            State::Open => Ok(()),
            State::Idle => {
                self.producer
                    .begin_transaction()
                    .map_err(|error| self.explain("begin a transaction", &error))?;
                self.state = State::Open;
                self.in_use.clear();
                Ok(())
            }
            State::Unknown | State::Suspect => Err(Error::retry(
                "the last commit was slow or was sent twice, so its producer is replaced",
            )),
        }
    }

    /// Repeats `call` until it succeeds or the deadline passes. After a retriable error the
    /// operation continues in the background, so the same call must be repeated.
    fn until_deadline(
        &self,
        action: &str,
        call: impl Fn(Duration) -> KafkaResult<()>,
    ) -> Result<()> {
        let mut waited = Stopwatch::start();
        loop {
            self.progress.report();
            self.producer.renew_token();
            match call(Duration::from_secs(1)) {
                Ok(()) => return Ok(()),
                Err(KafkaError::Transaction(error))
                    if error.is_retriable()
                        && !is_unsupported(error.code())
                        && waited.elapsed() < DEADLINE =>
                {
                    sleep(Duration::from_millis(10));
                }
                Err(KafkaError::Flush(_)) if waited.elapsed() < DEADLINE => {}
                Err(error) => return Err(self.explain(action, &error)),
            }
        }
    }

    fn check_deliveries(&self) -> Result<()> {
        let Some((topic, error)) = self.producer.context().reports().undelivered.clone() else {
            return Ok(());
        };
        // After a transaction has failed, its queued records report only that they were purged. An
        // attempt to begin another transaction fails with the real cause.
        let cause = match error.rdkafka_error_code() {
            Some(RDKafkaErrorCode::PurgeQueue) => self.producer.begin_transaction().err(),
            _ => None,
        };
        let fatal = self.producer.client().fatal_error().map(|(code, _)| KafkaError::Global(code));
        Err(self.classify(
            &format!("write to {topic} at {}", self.brokers),
            &fatal.or(cause).unwrap_or(error),
        ))
    }

    fn classify(&self, action: &str, error: &KafkaError) -> Error {
        if error.rdkafka_error_code().is_some_and(is_unsupported) {
            return Error::retry(no_transactions(&self.brokers, error));
        }
        let topics = self.in_use.keys().map(|topic| Acl::Topic("Write", topic));
        classify(action, error, &topics.chain([Acl::TransactionalId(&self.id)]).collect::<Vec<_>>())
    }

    /// Converts `error`, and adds its cause, which often only a callback reports.
    fn explain(&self, action: &str, error: &KafkaError) -> Error {
        self.poll();
        if let Err(undelivered) = self.check_deliveries() {
            return undelivered;
        }
        let mut reports = self.producer.context().reports();
        let causes = (reports.connection_error.take(), reports.coordinator_error.take());
        drop(reports);
        let cause = match causes {
            (Some(cause), _) => format!(" ({cause})"),
            (None, Some(cause)) => format!(
                " (no broker coordinates transactions: {cause}. If this lasts, the cluster does not \
                 support transactions, or has fewer brokers than its \
                 `transaction.state.log.replication.factor`)"
            ),
            (None, None) => String::new(),
        };
        self.classify(&format!("{action} at {}{cause}", self.brokers), error)
    }
}

/// Whether this error code means that the cluster does not support transactions.
fn is_unsupported(code: RDKafkaErrorCode) -> bool {
    use RDKafkaErrorCode::{UnsupportedFeature, UnsupportedForMessageFormat, UnsupportedVersion};
    matches!(code, UnsupportedFeature | UnsupportedVersion | UnsupportedForMessageFormat)
}

#[cfg(test)]
mod tests {
    use rdkafka::mocking::MockCluster;
    use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};

    use super::*;
    use crate::{Brokers, Connection, Properties};

    #[tokio::test]
    async fn a_producer_whose_commit_was_sent_twice_opens_no_further_transaction() {
        let cluster = MockCluster::new(1).unwrap();
        cluster.create_topic("topic", 1, 1).unwrap();
        let brokers = Brokers::Text(cluster.bootstrap_servers());
        let connection = Connection::new(brokers, None, None, Properties::default()).unwrap();
        let mut builder = connection.client_builder().await.unwrap();
        builder.config.set("transactional.id", "id");
        let mut producer =
            TransactionalProducer::init(builder, &["topic".into()], Progress::default()).unwrap();
        let mut record = Record::new(None, None);
        record.topic = Some("topic".into());
        let mut commit_one =
            || producer.send(vec![record.clone()]).and_then(|()| producer.commit());

        assert!(commit_one().is_ok() && commit_one().is_ok());
        cluster
            .request_errors(RDKafkaApiKey::EndTxn, &[RDKafkaRespErr::RD_KAFKA_RESP_ERR__TRANSPORT]);
        commit_one().unwrap();
        assert!(commit_one().unwrap_err().to_string().contains("producer is replaced"));
    }
}
