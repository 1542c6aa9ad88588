//! A task's one consumer, on a thread of its own. It hands each partition's messages to its reader.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::{Duration, Instant};

use rdkafka::consumer::Consumer as _;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message, Offset};
use shardgate_api::{Budget, Error, Reader, Reservation, Result, Timestamp};
use shardgate_kafka::native::fetching;
use shardgate_kafka::{
    Acl, AnyClient, Consumer, classify, heals_by_itself, no_thread, watch_for_hang,
};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::fairness::{Fairness, Standing, Turn};
use super::partition::{Delivery, Partition, PartitionReader};
use super::position::Position;
use super::survey::{Listing, Place, Survey, list};
use super::throttle::Throttle;

/// How often the partitions' ends are looked up, which tells whether they are caught up.
pub(super) const SURVEY_INTERVAL: Duration = Duration::from_secs(2);

/// A topic's id is checked at every so many surveys.
const SURVEYS_PER_LISTING: u32 = 5;

/// The messages that are taken from the consumer at a time. Behind slow readers, a quiet
/// partition's record waits until a page of this size has been read.
const PAGE_BYTES: usize = 256 << 10;

/// Pages that wait for their readers. More would only fill the worker's budget behind a slow sink.
const AHEAD_BYTES: usize = 8 << 20;

const POLL: Duration = Duration::from_millis(100);

/// The same while partitions are suspended, so that they return promptly.
const POLL_IN_TURN: Duration = Duration::from_millis(10);

/// How often the fetch size is adjusted, and partitions that wait are looked for.
const REVIEW_INTERVAL: Duration = Duration::from_millis(100);

/// What the consumer fetches ahead comes on top of the budget, so it is far below librdkafka's default.
const DEFAULTS: [(&str, &str); 5] = [
    ("queued.max.messages.kbytes", "1024"),
    ("queued.min.messages", "10000"),
    ("fetch.max.bytes", "2097152"),
    ("fetch.queue.backoff.ms", "2"),
    ("fetch.wait.max.ms", "250"),
];

enum Command {
    Read(Place, i64, Box<Partition>),
    Ends(Vec<(Place, i64)>, Timestamp),
    Listed(Listing),
}

/// Its readers keep it alive.
pub(super) struct Fetcher {
    commands: mpsc::UnboundedSender<Command>,
    /// All that it was ever given, each with whether its reader is still there.
    places: Mutex<BTreeMap<Place, mpsc::WeakUnboundedSender<Delivery>>>,
    surveyor: JoinHandle<()>,
    watchdog: JoinHandle<Option<()>>,
    hang: OnceLock<Error>,
    _purse: Arc<Purse>,
}

/// What the thread has of the worker's budget. The thread holds it only between calls to the
/// consumer, so it is given back also if one of those hangs.
struct Purse {
    budget: Budget,
    page: Mutex<Option<Reservation>>,
}

impl Purse {
    fn swap(&self, page: Option<Reservation>) -> Option<Reservation> {
        std::mem::replace(&mut self.page.lock().unwrap_or_else(PoisonError::into_inner), page)
    }
}

impl Drop for Fetcher {
    fn drop(&mut self) {
        self.surveyor.abort();
        self.watchdog.abort();
    }
}

impl Fetcher {
    pub(super) async fn start(survey: Arc<Survey>, budget: Budget) -> Result<Arc<Self>> {
        let settings = &survey.settings;
        let fixed = [("group.id", &*settings.group), ("isolation.level", "read_committed")];
        let consumer = Arc::new(settings.connection.consumer(&DEFAULTS, &fixed).await?);
        let watched = Arc::downgrade(&consumer);
        let ((commands, queue), runtime) = (mpsc::unbounded_channel(), Handle::current());
        let owned_purse = Arc::new(Purse { budget, page: Mutex::default() });
        let purse = Arc::downgrade(&owned_purse);
        let serve = move || {
            let mut thread = Thread {
                consumer: &consumer,
                partitions: BTreeMap::new(),
                queue,
                purse,
                ahead: Budget::new(AHEAD_BYTES),
                runtime,
                throttle: Throttle::new(&consumer),
                fairness: Fairness::default(),
                turn: None,
                reviewed: Instant::now(),
            };
            if let Err(error) = thread.serve() {
                thread.queue.close();
                for partition in thread.partitions.values().flat_map(BTreeMap::values) {
                    let _ = partition.reader.send(Err(error.clone()));
                }
            }
        };
        std::thread::Builder::new().name("kafka-source".into()).spawn(serve).map_err(no_thread)?;
        Ok(Arc::new_cyclic(|this| Self {
            commands,
            places: Mutex::default(),
            surveyor: tokio::spawn(keep_surveying(Weak::clone(this), survey)),
            watchdog: tokio::spawn(report_hang(Weak::clone(this), watched)),
            hang: OnceLock::new(),
            _purse: owned_purse,
        }))
    }

    /// It reads a partition only once. What librdkafka remembers of an earlier reader could
    /// otherwise pass for the position of a later one.
    pub(super) fn can_take(&self, place: &Place) -> bool {
        !self.commands.is_closed()
            && self.hang.get().is_none()
            && !self.places().contains_key(place)
    }

    pub(super) fn read(
        self: Arc<Self>,
        place: Place,
        topic_id: Option<String>,
        offset: i64,
        trusts_timestamps: bool,
    ) -> Box<dyn Reader<Position>> {
        let (reader, deliveries) = mpsc::unbounded_channel();
        self.places().insert(place.clone(), reader.downgrade());
        if let Some(error) = self.hang.get() {
            let _ = reader.send(Err(error.clone()));
        }
        let partition = Box::new(Partition::new(topic_id, offset, trusts_timestamps, reader));
        let _ = self.commands.send(Command::Read(place, offset, partition));
        Box::new(PartitionReader { deliveries, reservation: None, _fetcher: self })
    }

    fn places(&self) -> MutexGuard<'_, BTreeMap<Place, mpsc::WeakUnboundedSender<Delivery>>> {
        self.places.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Fails each reader, so that it is opened again on another fetcher.
async fn report_hang(fetcher: Weak<Fetcher>, consumer: Weak<Consumer>) -> Option<()> {
    let (error, fetcher) = (watch_for_hang(consumer).await?, fetcher.upgrade()?);
    let error = fetcher.hang.get_or_init(|| error);
    for reader in fetcher.places().values().filter_map(|reader| reader.upgrade()) {
        let _ = reader.send(Err(error.clone()));
    }
    Some(())
}

/// Its errors are left to the runtime's own listings to report. They show as lag.
async fn keep_surveying(fetcher: Weak<Fetcher>, survey: Arc<Survey>) {
    let send = |command| fetcher.upgrade().map(|fetcher| fetcher.commands.send(command).is_ok());
    for round in (0..SURVEYS_PER_LISTING).cycle().skip(1) {
        tokio::time::sleep(SURVEY_INTERVAL).await;
        let Some(places) = fetcher.upgrade().map(|fetcher| {
            let places = fetcher.places();
            let read = places.iter().filter(|(_, reader)| reader.strong_count() > 0);
            read.map(|(place, _)| place.clone()).collect::<Vec<_>>()
        }) else {
            return;
        };
        let at = Timestamp::now();
        let ends = survey.offsets(&places, Offset::End).await;
        if (round == 0 || ends.is_err())
            && let Ok(listing) = survey.listing().await
        {
            send(Command::Listed(listing));
        }
        let ends = places.into_iter().zip(ends.unwrap_or_default());
        send(Command::Ends(ends.filter_map(|(place, end)| Some((place, end?))).collect(), at));
    }
}

struct Thread<'a> {
    consumer: &'a Consumer,
    partitions: BTreeMap<Arc<str>, BTreeMap<i32, Partition>>,
    queue: mpsc::UnboundedReceiver<Command>,
    purse: Weak<Purse>,
    ahead: Budget,
    runtime: Handle,
    throttle: Throttle<'a>,
    fairness: Fairness,
    turn: Option<Turn>,
    reviewed: Instant,
}

impl<'a> Thread<'a> {
    /// After an error each reader is opened again, which finds out whether records are lost.
    fn serve(&mut self) -> Result<()> {
        while !self.queue.is_closed() {
            while let Ok(command) = self.queue.try_recv() {
                self.obey(command)?;
            }
            self.consumer.renew_token();
            // No command may come between: the consumer's position is already past `next`.
            let mut next = self.poll(if self.turn.is_some() { POLL_IN_TURN } else { POLL })?;
            let is_queue_empty = next.is_none();
            while let Some(first) = next {
                next = self.page(first)?;
            }
            self.review(is_queue_empty)?;
        }
        Ok(())
    }

    /// Adjusts the fetch size, and begins or ends a turn. Every polled message must have been taken.
    fn review(&mut self, is_queue_empty: bool) -> Result<()> {
        let (now, partitions) = (Instant::now(), &self.partitions);
        let next = |(topic, number): &Place| Some(partitions.get(topic)?.get(number)?.next());
        if self
            .turn
            .as_ref()
            .is_some_and(|turn| self.fairness.ends(turn, is_queue_empty, next, now))
        {
            self.reviewed = now;
            return self.end_turn();
        }
        if now - self.reviewed < REVIEW_INTERVAL {
            return Ok(());
        }
        self.reviewed = now;
        let has_polled = self.throttle.adjust(now);
        if self.turn.is_some() {
            return Ok(());
        }
        self.throttle.restore_wait();
        if has_polled {
            self.note_positions()?;
            self.turn = self.fairness.review(self.standings(), now);
        }
        let Some(turn) = &self.turn else { return Ok(()) };
        self.throttle.shorten_wait();
        // Not `pause`, after which librdkafka would choose the offset to resume from.
        let suspended = list(turn.suspended.iter().map(|place| (place, Offset::Invalid)));
        self.consumer.incremental_unassign(&suspended).map_err(|error| self.explain(&error))
    }

    /// Assigns the suspended partitions again, each right after the last message that it has taken.
    fn end_turn(&mut self) -> Result<()> {
        let Some(turn) = self.turn.take() else { return Ok(()) };
        let resumed = list(turn.suspended.iter().filter_map(|place| {
            Some((place, Offset::Offset(self.partition(&place.0, place.1)?.next())))
        }));
        self.consumer.incremental_assign(&resumed).map_err(|error| self.explain(&error))
    }

    fn standings(&self) -> Vec<Standing> {
        let mut standings = Vec::new();
        for (topic, partitions) in &self.partitions {
            for (&number, partition) in partitions {
                if let Some(end) = fetching::known_end(self.consumer, topic, number) {
                    let place = (Arc::clone(topic), number);
                    standings.push(Standing { place, next: partition.next(), end });
                }
            }
        }
        standings
    }

    /// Moves each partition past the transaction markers that the consumer has skipped.
    fn note_positions(&mut self) -> Result<()> {
        let positions = self.consumer.position().map_err(|error| self.explain(&error))?;
        for position in positions.elements() {
            if let Some(partition) = self.partition(position.topic(), position.partition()) {
                partition.passed(position.offset().to_raw());
            }
        }
        Ok(())
    }

    fn obey(&mut self, command: Command) -> Result<()> {
        match command {
            Command::Read(place, offset, mut partition) => {
                partition.send(None);
                let assigned =
                    self.consumer.incremental_assign(&list([(&place, Offset::Offset(offset))]));
                self.partitions.entry(place.0).or_default().insert(place.1, *partition);
                assigned.map_err(|error| self.explain(&error))
            }
            Command::Ends(ends, at) => {
                self.note_positions()?;
                for ((topic, number), end) in ends {
                    if let Some(partition) = self.partition(&topic, number) {
                        partition.surveyed(end, at);
                    }
                }
                self.let_go(|_, partition| partition.reader.is_closed())
            }
            Command::Listed(listing) => self.let_go(|topic, partition| {
                let is_same = listing.get(topic).is_some_and(|now| now.id == partition.topic_id);
                if !is_same {
                    let _ = partition.reader.send(Err(Error::retry("the topic was deleted")));
                }
                !is_same
            }),
        }
    }

    fn let_go(&mut self, is_over: impl Fn(&str, &Partition) -> bool) -> Result<()> {
        let mut gone = Vec::new();
        for (topic, partitions) in &mut self.partitions {
            let over = partitions.extract_if(.., |_, partition| is_over(topic, partition));
            gone.extend(over.map(|(number, _)| (Arc::clone(topic), number)));
        }
        // A suspended partition is not assigned.
        gone.retain(|place| !self.turn.as_ref().is_some_and(|turn| turn.suspended.contains(place)));
        if gone.is_empty() {
            return Ok(());
        }
        let gone = list(gone.iter().map(|place| (place, Offset::Invalid)));
        self.consumer.incremental_unassign(&gone).map_err(|error| self.explain(&error))
    }

    /// Takes `first` and what waits behind it. The budget is asked only now, so that an idle task has none of it.
    /// Returns a message that is too large to join this page.
    fn page(&mut self, first: BorrowedMessage<'a>) -> Result<Option<BorrowedMessage<'a>>> {
        let size = |message: &BorrowedMessage<'_>| message.key_len() + message.payload_len();
        let wanted = 2 * (PAGE_BYTES + size(&first));
        let ahead = self.runtime.block_on(self.ahead.reserve(wanted));
        if let Some(purse) = self.purse.upgrade() {
            purse.swap(Some(self.runtime.block_on(purse.budget.reserve(wanted))));
        }
        let (mut next, mut bytes, mut touched) = (Some(first), 0, BTreeSet::new());
        let mut messages = 0;
        while let Some(message) = next.take_if(|next| 2 * size(next) + bytes <= wanted) {
            if let Some(partition) = self.partition(message.topic(), message.partition()) {
                if !partition.is_pending() {
                    touched.insert((message.topic().to_owned(), message.partition()));
                }
                bytes += partition.take(&message);
                messages += 1;
                if partition.is_closed() {
                    break;
                }
            }
            if bytes < PAGE_BYTES {
                next = self.poll(Duration::ZERO)?;
            }
        }
        self.throttle.note_polled(messages, bytes);
        // Without the purse there are no readers.
        let Some(held) = self.purse.upgrade().and_then(|purse| purse.swap(None)) else {
            return Ok(None);
        };
        let mut reservation = [ahead, held];
        reservation.iter_mut().for_each(|each| each.shrink_to(bytes));
        let reservation = Arc::new(reservation);
        for (topic, number) in touched {
            if let Some(partition) = self.partition(&topic, number) {
                partition.send(Some(Arc::clone(&reservation)));
            }
        }
        Ok(next)
    }

    fn partition(&mut self, topic: &str, number: i32) -> Option<&mut Partition> {
        self.partitions.get_mut(topic)?.get_mut(&number)
    }

    fn poll(&self, timeout: Duration) -> Result<Option<BorrowedMessage<'a>>> {
        match self.consumer.poll(timeout).transpose() {
            // A topic that is gone for good shows in the next listing.
            Err(KafkaError::MessageConsumption(
                Code::UnknownTopicOrPartition | Code::UnknownPartition | Code::UnknownTopic,
            )) => Ok(None),
            Err(error) if heals_by_itself(&error) => Ok(None),
            polled => polled.map_err(|error| self.explain(&error)),
        }
    }

    fn explain(&self, error: &KafkaError) -> Error {
        if error.rdkafka_error_code() == Some(Code::AutoOffsetReset) {
            return Error::retry("a position lies outside its partition");
        }
        let needs: Vec<_> = self.partitions.keys().map(|topic| Acl::Topic("Read", topic)).collect();
        classify("fetch records", error, &needs)
    }
}
