//! Turns one partition's messages into batches, and passes them to the partition's reader.

use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use rdkafka::Message;
use rdkafka::message::BorrowedMessage;
use shardgate_api::{
    Batch, Bytes, Error, Header, Origin, Reader, Record, Rejected, Reservation, Result, Timestamp,
    async_trait,
};
use shardgate_kafka::message_headers;
use tokio::sync::mpsc;

use super::fetcher::{END_LOOKUP_INTERVAL, Fetcher};
use super::metadata::{MetadataClient, TopicPartition};
use super::position::Position;

const MISSING_PARTITION_INTERVAL: Duration = Duration::from_secs(10);

/// A batch, the memory reservations that it shares with the other batches of its page, and a clone
/// of `Partition::unread`, which counts the batches that the reader has not received yet.
pub(super) type Delivery = Result<(Batch<Position>, Option<Arc<[Reservation; 2]>>, Arc<()>)>;

/// Returns the position after a record. A position includes the topic id, so a record's origin
/// includes it too: `OFFSET` or `OFFSET@ID`.
pub(super) fn position_after(origin: &Origin) -> Result<Position> {
    let text = String::from_utf8_lossy(&origin.offset);
    let (offset, id) = text.split_once('@').map_or((&*text, None), |(at, id)| (at, Some(id)));
    let offset: i64 =
        offset.parse().map_err(|_| Error::fail("a record's origin is not an offset"))?;
    Ok(Position::At { offset: offset + 1, topic_id: id.map(str::to_owned) })
}

pub(super) fn offset_of(origin: &Origin) -> Option<i64> {
    str::from_utf8(origin.offset.split(|byte| *byte == b'@').next()?).ok()?.parse().ok()
}

/// The state of one partition on the consumer thread.
pub(super) struct Partition {
    pub topic_id: Option<String>,
    pub reader: mpsc::UnboundedSender<Delivery>,
    unread: Arc<()>,
    /// The offset after the last message that was taken or skipped.
    next: i64,
    /// The value of `next` when the last batch was sent, if there was one.
    sent: Option<i64>,
    records: Vec<Record>,
    rejected: Option<Rejected>,
    /// The buffer that keys, values and headers are copied into, and the bytes allocated for this
    /// batch.
    buffer: BytesMut,
    retained: usize,
    /// An end offset and the time of its lookup. It is kept until the partition reaches that
    /// offset.
    known_end: Option<(i64, Timestamp)>,
    caught_up: Option<Timestamp>,
    /// Whether record timestamps count as progress. They are good enough for lag. A replay must be
    /// sure that it has seen every record, though, and the producers' clocks may be ahead.
    trusts_timestamps: bool,
    /// The headers to add to each record.
    pub metadata: Vec<Header>,
}

/// The headers for `metadata_headers`.
pub(super) fn metadata_headers((topic, partition): &TopicPartition) -> Vec<Header> {
    let headers = [("kafka.topic", topic.to_string()), ("kafka.partition", partition.to_string())];
    headers.map(|(name, value)| Header::new(name.into(), Some(value.into()))).into()
}

impl Partition {
    pub(super) fn new(
        topic_id: Option<String>,
        next: i64,
        trusts_timestamps: bool,
        reader: mpsc::UnboundedSender<Delivery>,
    ) -> Self {
        Self {
            topic_id,
            reader,
            unread: Arc::default(),
            next,
            sent: None,
            records: Vec::new(),
            rejected: None,
            buffer: BytesMut::new(),
            retained: 0,
            known_end: None,
            caught_up: None,
            trusts_timestamps,
            metadata: Vec::new(),
        }
    }

    /// The offset from which the partition must be fetched again after it was suspended.
    pub(super) fn next(&self) -> i64 {
        self.next
    }

    /// Records that the consumer has skipped transaction markers or aborted records up to
    /// `position`.
    pub(super) fn advance_to(&mut self, position: Option<i64>) {
        self.next = self.next.max(position.unwrap_or(0));
    }

    pub(super) fn is_pending(&self) -> bool {
        !self.records.is_empty()
    }

    /// Whether the batch must be sent before another message is taken.
    pub(super) fn is_closed(&self) -> bool {
        self.rejected.is_some()
    }

    /// Copies a message into the current batch. Returns the bytes of memory that the copy took.
    pub(super) fn take(&mut self, message: &BorrowedMessage<'_>) -> usize {
        if message.offset() < self.next {
            return 0;
        }
        self.next = message.offset() + 1;
        let (headers, before) = (message_headers(message), self.retained);
        let mut digits = itoa::Buffer::new();
        let (offset, id) =
            (digits.format(message.offset()), self.topic_id.as_deref().unwrap_or(""));
        let values = headers.iter().flatten().filter_map(|(_, value)| *value).map(<[u8]>::len);
        let size = message.key_len()
            + message.payload_len()
            + values.sum::<usize>()
            + offset.len()
            + 1
            + id.len();
        if self.buffer.capacity() < size {
            // Growing by 50% wastes little memory, whether a batch has one record or thousands.
            self.buffer = BytesMut::with_capacity(size.max(self.retained / 2));
            self.retained += self.buffer.capacity();
        }
        let mut copy = |parts: &[&[u8]]| -> Bytes {
            parts.iter().for_each(|part| self.buffer.extend_from_slice(part));
            self.buffer.split().freeze()
        };
        let mut record = Record::new(
            message.key().map(|key| copy(&[key])),
            message.payload().map(|value| copy(&[value])),
        );
        record.timestamp = message.timestamp().to_millis();
        let at = if id.is_empty() { "" } else { "@" };
        record.origin = Origin::new(copy(&[offset, at, id].map(str::as_bytes)), None);
        let (mut is_intact, mut names) = (headers.is_some(), 0);
        for (index, (name, value)) in headers.into_iter().flatten().enumerate() {
            let known = self.records.last().and_then(|last| last.headers.get(index));
            let name = match known.filter(|known| known.name.as_bytes() == name) {
                Some(known) => Arc::clone(&known.name),
                None => {
                    (is_intact, names) =
                        (is_intact && str::from_utf8(name).is_ok(), names + name.len());
                    String::from_utf8_lossy(name).into()
                }
            };
            record.headers.push(Header::new(name, value.map(|value| copy(&[value]))));
        }
        record.headers.extend_from_slice(&self.metadata);
        let slots = 2 * size_of::<Record>() + record.headers.capacity() * size_of::<Header>();
        if is_intact {
            self.records.push(record);
        } else {
            let reason = "its headers cannot be read, or a header's name is not UTF-8";
            self.rejected = Some(Rejected::new(record, reason));
        }
        self.retained - before + slots + names
    }

    /// Records that the partition's end offset was `end` at the time `at`.
    pub(super) fn observe_end(&mut self, end: i64, at: Timestamp) {
        if self.known_end.is_none_or(|(known_end, _)| known_end <= self.next) || end <= self.next {
            self.check_caught_up();
            self.known_end = Some((end, at));
        }
        // An empty batch has no reservation, so empty batches must not pile up when the sink is
        // stuck.
        if Arc::strong_count(&self.unread) == 1 {
            self.send(None);
        }
    }

    fn check_caught_up(&mut self) {
        if let Some((_, at)) = self.known_end.take_if(|(known_end, _)| *known_end <= self.next) {
            self.caught_up = Some(at);
        }
    }

    /// Sends the current batch and the position. The first call sends the position even without
    /// records, so that a later loss of records is detected.
    pub(super) fn send(&mut self, reservation: Option<Arc<[Reservation; 2]>>) {
        self.check_caught_up();
        let mut batch = Batch::empty();
        (batch.records, batch.rejected) = (std::mem::take(&mut self.records), self.rejected.take());
        (batch.retained, self.buffer) = (std::mem::take(&mut self.retained), BytesMut::new());
        if self.sent.replace(self.next) != Some(self.next) {
            batch.position =
                Some(Position::At { offset: self.next, topic_id: self.topic_id.clone() });
        }
        let last = batch.records.last().filter(|_| self.trusts_timestamps);
        let written = last.and_then(|last| Timestamp::from_millisecond(last.timestamp?).ok());
        batch.read_through = self.caught_up.max(written.map(|time| time.min(Timestamp::now())));
        batch.idle_for = 2 * END_LOOKUP_INTERVAL;
        let _ = self.reader.send(Ok((batch, reservation, Arc::clone(&self.unread))));
    }
}

/// The reader through which the runtime receives one partition's batches.
pub(super) struct PartitionReader {
    pub deliveries: mpsc::UnboundedReceiver<Delivery>,
    pub reservation: Option<Arc<[Reservation; 2]>>,
    pub _fetcher: Arc<Fetcher>,
}

#[async_trait]
impl Reader<Position> for PartitionReader {
    async fn next(&mut self) -> Result<Batch<Position>> {
        self.reservation = None;
        let ended = || Err(Error::retry("the consumer's thread has ended"));
        let batch;
        (batch, self.reservation, _) = self.deliveries.recv().await.unwrap_or_else(ended)?;
        Ok(batch)
    }
}

/// Yields empty batches for a partition that its topic no longer has.
pub(super) struct MissingPartitionReader(pub Arc<MetadataClient>, pub TopicPartition);

#[async_trait]
impl Reader<Position> for MissingPartitionReader {
    async fn next(&mut self) -> Result<Batch<Position>> {
        let Self(metadata, (topic, partition)) = self;
        tokio::time::sleep(MISSING_PARTITION_INTERVAL).await;
        if metadata.listing().await?.get(topic).is_some_and(|topic| *partition < topic.partitions) {
            return Err(Error::retry("the partition exists again"));
        }
        let mut batch = Batch::empty();
        (batch.read_through, batch.idle_for) = (Some(Timestamp::now()), MISSING_PARTITION_INTERVAL);
        Ok(batch)
    }
}
