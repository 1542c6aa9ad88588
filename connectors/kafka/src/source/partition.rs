//! One partition: its messages as batches, and the reader that takes those.

use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use rdkafka::Message;
use rdkafka::message::BorrowedMessage;
use shardgate_api::{
    Batch, Bytes, Error, Header, Origin, Reader, Record, Rejected, Reservation, Result, Timestamp,
    async_trait,
};
use shardgate_kafka::native;
use tokio::sync::mpsc;

use super::fetcher::{Fetcher, SURVEY_INTERVAL};
use super::position::Position;
use super::survey::{Place, Survey};

const ABSENT_INTERVAL: Duration = Duration::from_secs(10);

/// A batch, the shares of the budgets that it and the others of its page have, and a clone of `unread`.
pub(super) type Delivery = Result<(Batch<Position>, Option<Arc<[Reservation; 2]>>, Arc<()>)>;

/// A position must name its topic's id, so an origin has that too: `OFFSET` or `OFFSET@ID`.
pub(super) fn position_after(origin: &Origin) -> Result<Position> {
    let text = String::from_utf8_lossy(&origin.offset);
    let (offset, id) = text.split_once('@').map_or((&*text, None), |(at, id)| (at, Some(id)));
    let offset: i64 = offset.parse().map_err(|_| Error::fail("a record's origin is no offset"))?;
    Ok(Position::At { offset: offset + 1, topic_id: id.map(str::to_owned) })
}

/// The fetcher's side.
pub(super) struct Partition {
    pub topic_id: Option<String>,
    pub reader: mpsc::UnboundedSender<Delivery>,
    unread: Arc<()>,
    /// The offset after all that was taken.
    next: i64,
    /// The same for what was sent, if anything was.
    sent: Option<i64>,
    records: Vec<Record>,
    rejected: Option<Rejected>,
    /// What the records' parts are cut from, and how much was allocated for them.
    buffer: BytesMut,
    retained: usize,
    /// Where the partition ended at some time, until that is reached.
    goal: Option<(i64, Timestamp)>,
    caught_up: Option<Timestamp>,
    /// Whether records' timestamps count as progress. They are good enough for lag, but a replay must
    /// know that it has seen every record, and the producers' clocks may be ahead.
    trusts_timestamps: bool,
}

impl Partition {
    pub(super) fn new(
        topic_id: Option<String>,
        next: i64,
        trusts_timestamps: bool,
        reader: mpsc::UnboundedSender<Delivery>,
    ) -> Self {
        let (sent, records, rejected, buffer, retained, goal, caught_up) = Default::default();
        Self {
            topic_id,
            reader,
            unread: Arc::default(),
            next,
            sent,
            records,
            rejected,
            buffer,
            retained,
            goal,
            caught_up,
            trusts_timestamps,
        }
    }

    /// The offset from which the partition must be fetched again after it was suspended.
    pub(super) fn next(&self) -> i64 {
        self.next
    }

    /// The consumer has passed transaction markers or aborted records up to `position`.
    pub(super) fn passed(&mut self, position: Option<i64>) {
        self.next = self.next.max(position.unwrap_or(0));
    }

    pub(super) fn is_pending(&self) -> bool {
        !self.records.is_empty()
    }

    /// Whether nothing more may be taken before the next send.
    pub(super) fn is_closed(&self) -> bool {
        self.rejected.is_some()
    }

    /// Copies a message. Returns the memory that this took.
    pub(super) fn take(&mut self, message: &BorrowedMessage<'_>) -> usize {
        if message.offset() < self.next {
            return 0;
        }
        self.next = message.offset() + 1;
        let (headers, before) = (native::headers(message), self.retained);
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
            // Growing by halves wastes little on a partition with one record or with thousands.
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
        let slots = 2 * size_of::<Record>() + record.headers.capacity() * size_of::<Header>();
        if is_intact {
            self.records.push(record);
        } else {
            let reason = "its headers cannot be read, or the name of one is not UTF-8";
            self.rejected = Some(Rejected::new(record, reason));
        }
        self.retained - before + slots + names
    }

    /// The partition ended at `end` at the time `at`.
    pub(super) fn surveyed(&mut self, end: i64, at: Timestamp) {
        if self.goal.is_none_or(|(goal, _)| goal <= self.next) || end <= self.next {
            self.note_goal();
            self.goal = Some((end, at));
        }
        // Such a batch has no reservation, so they must not pile up before a sink that is stuck.
        if Arc::strong_count(&self.unread) == 1 {
            self.send(None);
        }
    }

    fn note_goal(&mut self) {
        if let Some((_, at)) = self.goal.take_if(|(goal, _)| *goal <= self.next) {
            self.caught_up = Some(at);
        }
    }

    /// Sends what was taken, and the position. The first call sends that even if nothing was, so
    /// that a later loss of records is noticed.
    pub(super) fn send(&mut self, reservation: Option<Arc<[Reservation; 2]>>) {
        self.note_goal();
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
        batch.idle_for = 2 * SURVEY_INTERVAL;
        let _ = self.reader.send(Ok((batch, reservation, Arc::clone(&self.unread))));
    }
}

/// The runtime's side.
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

/// Reads a partition that its topic no longer has.
pub(super) struct Absent(pub Arc<Survey>, pub Place);

#[async_trait]
impl Reader<Position> for Absent {
    async fn next(&mut self) -> Result<Batch<Position>> {
        let Self(survey, (topic, partition)) = self;
        tokio::time::sleep(ABSENT_INTERVAL).await;
        if survey.listing().await?.get(topic).is_some_and(|topic| *partition < topic.partitions) {
            return Err(Error::retry("the partition exists again"));
        }
        let mut batch = Batch::empty();
        (batch.read_through, batch.idle_for) = (Some(Timestamp::now()), ABSENT_INTERVAL);
        Ok(batch)
    }
}
