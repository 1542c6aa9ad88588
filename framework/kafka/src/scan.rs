//! Reads ranges of topics as a `read_committed` consumer sees them. It writes nothing.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use rdkafka::consumer::Consumer as _;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::{Message, Offset, TopicPartitionList};
use shardgate_api::{Error, Result};

use crate::Connection;
use crate::client::errors::{Acl, classify, is_transient};
use crate::client::{AnyClient, Consumer, Detached, ffi};

const TIMEOUT: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(100);

/// Outlasts the transaction that a killed worker with the default commit interval leaves open.
const OPEN_TRANSACTION_TIMEOUT: Duration = Duration::from_secs(120);

/// A record of a topic.
pub struct ScannedRecord<'a> {
    /// Its partition.
    pub partition: usize,
    /// Its offset.
    pub offset: i64,
    /// Its key.
    pub key: Option<&'a [u8]>,
    /// Its value.
    pub value: Option<&'a [u8]>,
    /// The names and values of its headers.
    pub headers: Vec<(&'a [u8], Option<&'a [u8]>)>,
    /// Its timestamp in milliseconds, unless the broker has replaced the producer's.
    pub create_time: Option<i64>,
}

/// Looks up offsets and reads records. All methods but [`new`](Self::new) block.
///
/// Offsets are listed by partition. A topic that does not exist has none.
pub struct TopicScanner {
    committed: Detached<Consumer>,
    uncommitted: Detached<Consumer>,
}

fn failed(topic: &str, error: &KafkaError) -> Error {
    classify(format_args!("read the topic {topic}"), error, &[Acl::Topic("Read", topic)])
}

impl TopicScanner {
    /// `group` is never joined, and gets no offsets.
    pub async fn new(connection: &Connection, group: &str) -> Result<Self> {
        let defaults = [
            ("queued.max.messages.kbytes", "8192"),
            ("fetch.max.bytes", "4194304"),
            ("fetch.queue.backoff.ms", "2"),
            ("fetch.wait.max.ms", "20"),
        ];
        let consumer = async |isolation| {
            let fixed = [
                ("group.id", group),
                ("isolation.level", isolation),
                ("enable.partition.eof", "true"),
            ];
            connection.consumer(&defaults, &fixed).await.map(Detached::new)
        };
        let (committed, uncommitted) =
            (consumer("read_committed").await?, consumer("read_uncommitted").await?);
        Ok(Self { committed, uncommitted })
    }

    /// The oldest offsets that the topic still has.
    pub fn oldest_offsets(&self, topic: &str) -> Result<Vec<i64>> {
        look_up(&self.committed, topic, Offset::Beginning)
    }

    /// The first offsets with this timestamp or a later one, or `i64::MAX` where there is none.
    pub fn offsets_at(&self, topic: &str, millis: i64) -> Result<Vec<i64>> {
        look_up(&self.uncommitted, topic, Offset::Offset(millis))
    }

    /// Offsets below which no transaction is open.
    pub fn stable_offsets(&self, topic: &str) -> Result<Vec<i64>> {
        look_up(&self.committed, topic, Offset::End)
    }

    /// The current end offsets. Waits until every transaction below them has ended.
    pub fn settled_end_offsets(&self, topic: &str) -> Result<Vec<i64>> {
        let (ends, began) = (look_up(&self.uncommitted, topic, Offset::End)?, Instant::now());
        while self.stable_offsets(topic)?.iter().zip(&ends).any(|(stable, end)| stable < end) {
            if began.elapsed() > OPEN_TRANSACTION_TIMEOUT {
                return Err(Error::retry(format!(
                    "a transaction has been open in the topic {topic} for {OPEN_TRANSACTION_TIMEOUT:?}. \
                     Start the pipeline's workers, or wait for the transaction's timeout"
                )));
            }
            std::thread::sleep(POLL);
        }
        Ok(ends)
    }

    /// Visits the records in each partition's range of offsets, up to any open transaction.
    pub fn scan(
        &self,
        topic: &str,
        ranges: &[Range<i64>],
        mut visit: impl FnMut(ScannedRecord<'_>) -> Result<()>,
    ) -> Result<()> {
        let (consumer, failed) = (&self.committed, |error| failed(topic, &error));
        let (mut assignment, mut ends) = (TopicPartitionList::new(), BTreeMap::new());
        for (partition, range) in (0..).zip(ranges).filter(|(_, range)| !range.is_empty()) {
            let start =
                if range.start == 0 { Offset::Beginning } else { Offset::Offset(range.start) };
            assignment.add_partition_offset(topic, partition, start).map_err(failed)?;
            ends.insert(partition, range.end);
        }
        consumer.incremental_assign(&assignment).map_err(failed)?;
        let mut silent_since = None;
        while !ends.is_empty() {
            consumer.renew_token();
            let finished = match consumer.poll(POLL) {
                Some(Ok(message)) => {
                    silent_since = None;
                    let Some(&end) = ends.get(&message.partition()) else { continue };
                    if message.offset() < end {
                        visit(ScannedRecord {
                            partition: message.partition() as usize,
                            offset: message.offset(),
                            key: message.key(),
                            value: message.payload(),
                            headers: ffi::message_headers(&message).unwrap_or_default(),
                            create_time: match message.timestamp() {
                                rdkafka::Timestamp::CreateTime(millis) => Some(millis),
                                _ => None,
                            },
                        })?;
                        continue;
                    }
                    message.partition()
                }
                Some(Err(KafkaError::PartitionEOF(partition))) => partition,
                Some(Err(error)) if !is_transient(&error) => return Err(failed(error)),
                // The position moves without any record while the consumer skips transaction markers.
                _ => {
                    let position = consumer.position().map_err(failed)?;
                    match &silent_since {
                        Some((before, _)) if *before != position => silent_since = None,
                        Some((_, since)) if Instant::elapsed(since) > TIMEOUT => {
                            let cause = format!("Kafka sends nothing for the topic {topic}");
                            return Err(Error::retry(cause));
                        }
                        Some(_) => {}
                        None => silent_since = Some((position, Instant::now())),
                    }
                    continue;
                }
            };
            if ends.remove(&finished).is_some() {
                let mut partition = TopicPartitionList::new();
                partition.add_partition(topic, finished);
                consumer.incremental_unassign(&partition).map_err(failed)?;
            }
        }
        Ok(())
    }
}

fn look_up(consumer: &Consumer, topic: &str, which: Offset) -> Result<Vec<i64>> {
    let failed = |error| failed(topic, &error);
    consumer.renew_token();
    let metadata = consumer.fetch_metadata(Some(topic), TIMEOUT).map_err(failed)?;
    let Some(found) = metadata.topics().first() else { return Ok(Vec::new()) };
    match found.error().map(Code::from) {
        Some(Code::UnknownTopicOrPartition) => return Ok(Vec::new()),
        Some(code) => return Err(failed(KafkaError::MetadataFetch(code))),
        None => {}
    }
    let mut request = TopicPartitionList::new();
    for partition in 0..found.partitions().len() as i32 {
        request.add_partition_offset(topic, partition, which).map_err(failed)?;
    }
    let response = consumer.offsets_for_times(request, TIMEOUT).map_err(failed)?;
    let mut offsets = BTreeMap::new();
    for each in response.elements() {
        each.error().map_err(failed)?;
        let offset = match each.offset() {
            Offset::Offset(offset) => offset,
            Offset::End if matches!(which, Offset::Offset(_)) => i64::MAX,
            _ => return Err(Error::retry(format!("the topic {topic} has no offsets yet"))),
        };
        offsets.insert(each.partition(), offset);
    }
    Ok(offsets.into_values().collect())
}
