//! Runs a task's consumer on its own thread, and passes each partition's messages to its reader.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::{Duration, Instant};

use rdkafka::consumer::Consumer as _;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message, Offset};
use shardgate_api::{Budget, Error, Reader, Reservation, Result, Timestamp};
use shardgate_kafka::{Acl, Consumer, ConsumerExt, classify, is_transient, watch_for_hang};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::fairness::{Fairness, PartitionProgress, PriorityWindow};
use super::fetch_tuner::FetchTuner;
use super::metadata::{Listing, MetadataClient, TopicPartition, partition_list};
use super::partition::{Delivery, Partition, PartitionReader};
use super::position::Position;

/// How often the end offsets are looked up. They show whether a partition is caught up.
pub(super) const END_LOOKUP_INTERVAL: Duration = Duration::from_secs(2);

/// Topic ids are checked once in this many lookups of the end offsets.
const END_LOOKUPS_PER_LISTING: u32 = 5;

/// How many bytes of messages are taken from the consumer at a time. When readers are slow, a quiet
/// partition's record waits until a page of this size has been read.
const PAGE_BYTES: usize = 256 << 10;

/// The limit on pages that wait for their readers. With a slow sink, more pages would only fill the
/// worker's memory budget.
const AHEAD_BYTES: usize = 8 << 20;

const POLL: Duration = Duration::from_millis(100);

/// The poll timeout while partitions are suspended. It is short so that they resume promptly.
const POLL_IN_WINDOW: Duration = Duration::from_millis(10);

/// How often the fetch size is adjusted and starved partitions are looked for.
const REVIEW_INTERVAL: Duration = Duration::from_millis(100);

/// The memory budget does not cover prefetched messages, so these limits are far below librdkafka's
/// defaults.
const DEFAULTS: [(&str, &str); 5] = [
    ("queued.max.messages.kbytes", "1024"),
    ("queued.min.messages", "10000"),
    ("fetch.max.bytes", "2097152"),
    ("fetch.queue.backoff.ms", "2"),
    ("fetch.wait.max.ms", "250"),
];

enum Command {
    Read(TopicPartition, i64, Box<Partition>),
    Ends(Vec<(TopicPartition, i64)>, Timestamp),
    Listed(Listing),
}

/// The handle to a task's consumer thread. Each partition reader holds a reference to it.
pub(super) struct Fetcher {
    commands: mpsc::UnboundedSender<Command>,
    /// Every partition that this fetcher was ever given, with a weak sender that shows whether the
    /// partition's reader still exists.
    topic_partitions: Mutex<BTreeMap<TopicPartition, mpsc::WeakUnboundedSender<Delivery>>>,
    end_lookup: JoinHandle<()>,
    watchdog: JoinHandle<Option<()>>,
    hang: OnceLock<Error>,
    _budget_handle: Arc<BudgetHandle>,
}

/// The consumer thread's reservation in the worker's memory budget. The thread holds this handle
/// only between calls to the consumer, so the reservation is released even if such a call hangs.
struct BudgetHandle {
    budget: Budget,
    page: Mutex<Option<Reservation>>,
}

impl BudgetHandle {
    fn swap(&self, page: Option<Reservation>) -> Option<Reservation> {
        std::mem::replace(&mut self.page.lock().unwrap_or_else(PoisonError::into_inner), page)
    }
}

impl Drop for Fetcher {
    fn drop(&mut self) {
        self.end_lookup.abort();
        self.watchdog.abort();
    }
}

impl Fetcher {
    pub(super) async fn start(metadata: Arc<MetadataClient>, budget: Budget) -> Result<Arc<Self>> {
        let settings = &metadata.settings;
        let fixed = [("group.id", &*settings.group), ("isolation.level", "read_committed")];
        let consumer = Arc::new(settings.connection.consumer(&DEFAULTS, &fixed).await?);
        let watched = Arc::downgrade(&consumer);
        let ((commands, queue), runtime) = (mpsc::unbounded_channel(), Handle::current());
        let owned_handle = Arc::new(BudgetHandle { budget, page: Mutex::default() });
        let budget_handle = Arc::downgrade(&owned_handle);
        let serve = move || {
            let mut thread = FetchLoop {
                consumer: &consumer,
                partitions: BTreeMap::new(),
                queue,
                budget_handle,
                ahead: Budget::new(AHEAD_BYTES),
                runtime,
                fetch_tuner: FetchTuner::new(&consumer),
                fairness: Fairness::default(),
                window: None,
                reviewed: Instant::now(),
            };
            if let Err(error) = thread.serve() {
                thread.queue.close();
                for partition in thread.partitions.values().flat_map(BTreeMap::values) {
                    let _ = partition.reader.send(Err(error.clone()));
                }
            }
        };
        std::thread::Builder::new().name("kafka-source".into()).spawn(serve).map_err(|error| {
            Error::retry(format!("cannot start a thread for a Kafka client: {error}"))
        })?;
        Ok(Arc::new_cyclic(|this| Self {
            commands,
            topic_partitions: Mutex::default(),
            end_lookup: tokio::spawn(keep_looking_up_ends(Weak::clone(this), metadata)),
            watchdog: tokio::spawn(report_hang(Weak::clone(this), watched)),
            hang: OnceLock::new(),
            _budget_handle: owned_handle,
        }))
    }

    /// Whether this fetcher can read the partition. A fetcher reads each partition only once,
    /// because the position that librdkafka remembers for an earlier reader could be mistaken for a
    /// later reader's.
    pub(super) fn can_take(&self, topic_partition: &TopicPartition) -> bool {
        !self.commands.is_closed()
            && self.hang.get().is_none()
            && !self.topic_partitions().contains_key(topic_partition)
    }

    pub(super) fn read(
        self: Arc<Self>,
        topic_partition: TopicPartition,
        topic_id: Option<String>,
        offset: i64,
        trusts_timestamps: bool,
        adds_metadata: bool,
    ) -> Box<dyn Reader<Position>> {
        let (reader, deliveries) = mpsc::unbounded_channel();
        self.topic_partitions().insert(topic_partition.clone(), reader.downgrade());
        if let Some(error) = self.hang.get() {
            let _ = reader.send(Err(error.clone()));
        }
        let mut partition = Box::new(Partition::new(topic_id, offset, trusts_timestamps, reader));
        if adds_metadata {
            partition.metadata = super::partition::metadata_headers(&topic_partition);
        }
        let _ = self.commands.send(Command::Read(topic_partition, offset, partition));
        Box::new(PartitionReader { deliveries, reservation: None, _fetcher: self })
    }

    fn topic_partitions(
        &self,
    ) -> MutexGuard<'_, BTreeMap<TopicPartition, mpsc::WeakUnboundedSender<Delivery>>> {
        self.topic_partitions.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Fails every reader when the consumer hangs, so that the runtime reopens them on a new fetcher.
async fn report_hang(fetcher: Weak<Fetcher>, consumer: Weak<Consumer>) -> Option<()> {
    let (error, fetcher) = (watch_for_hang(consumer).await?, fetcher.upgrade()?);
    let error = fetcher.hang.get_or_init(|| error);
    for reader in fetcher.topic_partitions().values().filter_map(|reader| reader.upgrade()) {
        let _ = reader.send(Err(error.clone()));
    }
    Some(())
}

/// Looks up the end offsets periodically. Errors are ignored here: they show as lag, and the
/// runtime reports them when it lists the splits.
async fn keep_looking_up_ends(fetcher: Weak<Fetcher>, metadata: Arc<MetadataClient>) {
    let send = |command| fetcher.upgrade().map(|fetcher| fetcher.commands.send(command).is_ok());
    for round in (0..END_LOOKUPS_PER_LISTING).cycle().skip(1) {
        tokio::time::sleep(END_LOOKUP_INTERVAL).await;
        let Some(topic_partitions) = fetcher.upgrade().map(|fetcher| {
            let topic_partitions = fetcher.topic_partitions();
            let read = topic_partitions.iter().filter(|(_, reader)| reader.strong_count() > 0);
            read.map(|(topic_partition, _)| topic_partition.clone()).collect::<Vec<_>>()
        }) else {
            return;
        };
        let at = Timestamp::now();
        let ends = metadata.offsets(&topic_partitions, Offset::End).await;
        if (round == 0 || ends.is_err())
            && let Ok(listing) = metadata.listing().await
        {
            send(Command::Listed(listing));
        }
        let ends = topic_partitions.into_iter().zip(ends.unwrap_or_default());
        send(Command::Ends(
            ends.filter_map(|(topic_partition, end)| Some((topic_partition, end?))).collect(),
            at,
        ));
    }
}

struct FetchLoop<'a> {
    consumer: &'a Consumer,
    partitions: BTreeMap<Arc<str>, BTreeMap<i32, Partition>>,
    queue: mpsc::UnboundedReceiver<Command>,
    budget_handle: Weak<BudgetHandle>,
    ahead: Budget,
    runtime: Handle,
    fetch_tuner: FetchTuner<'a>,
    fairness: Fairness,
    window: Option<PriorityWindow>,
    reviewed: Instant,
}

impl<'a> FetchLoop<'a> {
    /// Runs until the fetcher is dropped. After an error the runtime reopens each reader, which
    /// checks whether records were lost.
    fn serve(&mut self) -> Result<()> {
        while !self.queue.is_closed() {
            while let Ok(command) = self.queue.try_recv() {
                self.handle_command(command)?;
            }
            self.consumer.renew_token();
            // No command may run until `next` is handled, because the consumer's position is
            // already past it.
            let mut next = self.poll(if self.window.is_some() { POLL_IN_WINDOW } else { POLL })?;
            let is_queue_empty = next.is_none();
            while let Some(first) = next {
                next = self.page(first)?;
            }
            self.review(is_queue_empty)?;
        }
        Ok(())
    }

    /// Adjusts the fetch size, and starts or ends a priority window. Call this only after every
    /// polled message has been passed to its partition.
    fn review(&mut self, is_queue_empty: bool) -> Result<()> {
        let (now, partitions) = (Instant::now(), &self.partitions);
        let next =
            |(topic, number): &TopicPartition| Some(partitions.get(topic)?.get(number)?.next());
        if self
            .window
            .as_ref()
            .is_some_and(|window| self.fairness.ends(window, is_queue_empty, next, now))
        {
            self.reviewed = now;
            return self.end_window();
        }
        if now - self.reviewed < REVIEW_INTERVAL {
            return Ok(());
        }
        self.reviewed = now;
        let has_polled = self.fetch_tuner.adjust(now);
        if self.window.is_some() {
            return Ok(());
        }
        self.fetch_tuner.restore_wait();
        if has_polled {
            self.update_positions()?;
            self.window = self.fairness.review(self.progress(), now);
        }
        let Some(window) = &self.window else { return Ok(()) };
        self.fetch_tuner.shorten_wait();
        // Unassign instead of `pause`, because after a pause librdkafka chooses the offset to
        // resume from.
        let suspended = partition_list(
            window.suspended.iter().map(|topic_partition| (topic_partition, Offset::Invalid)),
        );
        self.consumer.incremental_unassign(&suspended).map_err(|error| self.explain(&error))
    }

    /// Assigns the suspended partitions again, each right after the last message that it received.
    fn end_window(&mut self) -> Result<()> {
        let Some(window) = self.window.take() else { return Ok(()) };
        let resumed = partition_list(window.suspended.iter().filter_map(|topic_partition| {
            Some((
                topic_partition,
                Offset::Offset(self.partition(&topic_partition.0, topic_partition.1)?.next()),
            ))
        }));
        self.consumer.incremental_assign(&resumed).map_err(|error| self.explain(&error))
    }

    fn progress(&self) -> Vec<PartitionProgress> {
        let mut progress = Vec::new();
        for (topic, partitions) in &self.partitions {
            for (&number, partition) in partitions {
                if let Some(end) = self.consumer.known_end(topic, number) {
                    let topic_partition = (Arc::clone(topic), number);
                    progress.push(PartitionProgress {
                        topic_partition,
                        next: partition.next(),
                        end,
                    });
                }
            }
        }
        progress
    }

    /// Moves each partition past the transaction markers that the consumer has skipped.
    fn update_positions(&mut self) -> Result<()> {
        let positions = self.consumer.position().map_err(|error| self.explain(&error))?;
        for position in positions.elements() {
            if let Some(partition) = self.partition(position.topic(), position.partition()) {
                partition.advance_to(position.offset().to_raw());
            }
        }
        Ok(())
    }

    fn handle_command(&mut self, command: Command) -> Result<()> {
        match command {
            Command::Read(topic_partition, offset, mut partition) => {
                partition.send(None);
                let assigned = self.consumer.incremental_assign(&partition_list([(
                    &topic_partition,
                    Offset::Offset(offset),
                )]));
                self.partitions
                    .entry(topic_partition.0)
                    .or_default()
                    .insert(topic_partition.1, *partition);
                assigned.map_err(|error| self.explain(&error))
            }
            Command::Ends(ends, at) => {
                self.update_positions()?;
                for ((topic, number), end) in ends {
                    if let Some(partition) = self.partition(&topic, number) {
                        partition.observe_end(end, at);
                    }
                }
                self.remove_partitions(|_, partition| partition.reader.is_closed())
            }
            Command::Listed(listing) => self.remove_partitions(|topic, partition| {
                let is_same = listing.get(topic).is_some_and(|now| now.id == partition.topic_id);
                if !is_same {
                    let _ = partition.reader.send(Err(Error::retry("the topic was deleted")));
                }
                !is_same
            }),
        }
    }

    fn remove_partitions(&mut self, is_over: impl Fn(&str, &Partition) -> bool) -> Result<()> {
        let mut gone = Vec::new();
        for (topic, partitions) in &mut self.partitions {
            let over = partitions.extract_if(.., |_, partition| is_over(topic, partition));
            gone.extend(over.map(|(number, _)| (Arc::clone(topic), number)));
        }
        // A suspended partition is not assigned.
        gone.retain(|topic_partition| {
            !self.window.as_ref().is_some_and(|window| window.suspended.contains(topic_partition))
        });
        if gone.is_empty() {
            return Ok(());
        }
        let gone =
            partition_list(gone.iter().map(|topic_partition| (topic_partition, Offset::Invalid)));
        self.consumer.incremental_unassign(&gone).map_err(|error| self.explain(&error))
    }

    /// Collects a page of `first` and the messages queued behind it. Memory is reserved only now,
    /// so an idle task holds none. Returns the next message if it is too large for this page.
    fn page(&mut self, first: BorrowedMessage<'a>) -> Result<Option<BorrowedMessage<'a>>> {
        let size = |message: &BorrowedMessage<'_>| message.key_len() + message.payload_len();
        let wanted = 2 * (PAGE_BYTES + size(&first));
        let ahead = self.runtime.block_on(self.ahead.reserve(wanted));
        if let Some(budget_handle) = self.budget_handle.upgrade() {
            budget_handle.swap(Some(self.runtime.block_on(budget_handle.budget.reserve(wanted))));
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
        self.fetch_tuner.record_polled(messages, bytes);
        // The handle is gone only when all readers are gone.
        let Some(held) =
            self.budget_handle.upgrade().and_then(|budget_handle| budget_handle.swap(None))
        else {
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
            // The next listing detects a topic that was really deleted.
            Err(KafkaError::MessageConsumption(
                Code::UnknownTopicOrPartition | Code::UnknownPartition | Code::UnknownTopic,
            )) => Ok(None),
            Err(error) if is_transient(&error) => Ok(None),
            polled => polled.map_err(|error| self.explain(&error)),
        }
    }

    fn explain(&self, error: &KafkaError) -> Error {
        if error.rdkafka_error_code() == Some(Code::AutoOffsetReset) {
            return Error::retry("a position is outside its partition's offset range");
        }
        let needs: Vec<_> = self.partitions.keys().map(|topic| Acl::Topic("Read", topic)).collect();
        classify("fetch records", error, &needs)
    }
}
