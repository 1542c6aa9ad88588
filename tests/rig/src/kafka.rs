//! A real Kafka broker, and plain clients for it.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use rdkafka::admin::{
    AdminClient, AdminOptions, AlterConfig, NewTopic, ResourceSpecifier, TopicReplication,
};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::{Headers, ToBytes};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{ClientConfig, Message as _, Offset, TopicPartitionList};
use tempfile::TempDir;

use crate::process::free_port;
use crate::{Process, Proxy, WAIT_TIMEOUT, block_on, required_env, wait_until};

pub struct Kafka {
    pub brokers: String,
    own: Option<OwnBroker>,
}

struct OwnBroker {
    process: Option<Process>,
    command: Command,
    folder: TempDir,
}

impl Drop for OwnBroker {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = std::fs::read_to_string(self.folder.path().join("log")).unwrap_or_default();
            let lines: Vec<_> = log.lines().collect();
            let end = lines[lines.len().saturating_sub(30)..].join("\n");
            eprintln!("the end of the broker's log:\n{end}");
        }
    }
}

#[derive(Clone, Copy)]
pub enum Isolation {
    Committed,
    Uncommitted,
}

#[derive(Clone, Debug)]
pub struct Message {
    pub key: String,
    pub value: String,
    /// The raw value, for messages that are not text.
    pub bytes: Vec<u8>,
    pub partition: i32,
    pub offset: i64,
    pub timestamp: i64,
    /// Whether the key and the value are null rather than empty.
    pub nulls: (bool, bool),
    /// The headers, each as `NAME=VALUE`.
    pub headers: Vec<String>,
}

impl Message {
    /// The value of the last header of this name.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().rev().find_map(|header| header.strip_prefix(name)?.strip_prefix('='))
    }
}

impl Kafka {
    /// The broker that `tests/run` started.
    pub fn shared() -> Self {
        let kafka = Self { brokers: required_env("SHARDGATE_BROKERS"), own: None };
        kafka.wait_until_up();
        kafka
    }

    /// Creates a broker for one test, without starting it. The test may stop this broker. In a
    /// setting, `{brokers}` is replaced by the broker's address.
    pub fn own(settings: &[&str]) -> Self {
        Self::with_controller(free_port(), settings)
    }

    /// Starts a broker and a proxy. The broker advertises the proxy's address to its clients.
    pub fn behind_proxy() -> (Self, Proxy) {
        Self::behind_proxy_with(&[])
    }

    /// Like [`behind_proxy`](Self::behind_proxy), with more settings. The proxy forwards to the
    /// listener `PROXIED`.
    pub fn behind_proxy_with(settings: &[&str]) -> (Self, Proxy) {
        let backend = format!("127.0.0.1:{}", free_port());
        let proxy = Proxy::for_kafka(&backend);
        let listeners: &[&str] = &[
            &format!("listeners=PROXIED://{backend}"),
            &format!("advertised.listeners=PLAINTEXT://{{brokers}},PROXIED://{}", proxy.address),
            "listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,PROXIED:PLAINTEXT",
        ];
        let mut kafka = Self::own(&[listeners, settings].concat());
        kafka.start();
        (kafka, proxy)
    }

    /// Three started brokers of one cluster.
    pub fn cluster_of_three() -> [Self; 3] {
        let ports = [(); 3].map(|()| free_port());
        let voters = [0, 1, 2].map(|id| format!("{id}@127.0.0.1:{}", ports[id])).join(",");
        let mut brokers = [0, 1, 2].map(|id| {
            let settings: &[&str] = &[
                &format!("node.id={id}"),
                &format!("controller.quorum.voters={voters}"),
                "transaction.state.log.replication.factor=3",
                "offsets.topic.replication.factor=3",
            ];
            Self::with_controller(ports[id], settings)
        });
        brokers.iter_mut().for_each(Self::launch);
        wait_until("all brokers are up", || brokers.iter().all(|one| one.live_brokers() == 3));
        brokers
    }

    /// Like [`own`](Self::own), with a fixed controller port that other brokers can connect to.
    pub fn with_controller(controller_port: u16, settings: &[&str]) -> Self {
        let (folder, port) = (TempDir::new().unwrap(), free_port());
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../servers/kafka"));
        let log = File::create(folder.path().join("log")).unwrap();
        command.env("SHARDGATE_SERVERS", required_env("SHARDGATE_SERVERS"));
        command.arg(folder.path()).args([port, controller_port].map(|port| port.to_string())).args(
            settings.iter().map(|line| line.replace("{brokers}", &format!("127.0.0.1:{port}"))),
        );
        command.stdout(log.try_clone().unwrap()).stderr(log);
        Self {
            brokers: format!("127.0.0.1:{port}"),
            own: Some(OwnBroker { process: None, command, folder }),
        }
    }

    pub fn start(&mut self) {
        self.launch();
        self.wait_until_up();
    }

    /// Starts the broker without waiting for it.
    pub fn launch(&mut self) {
        let own = self.own.as_mut().unwrap();
        own.process = Some(Process::start(&mut own.command));
    }

    pub fn process(&mut self) -> &mut Process {
        self.own
            .as_mut()
            .and_then(|own| own.process.as_mut())
            .expect("the test runs its own broker")
    }

    /// The folder in which the broker runs.
    pub(crate) fn folder(&self) -> PathBuf {
        match &self.own {
            Some(own) => own.folder.path().to_owned(),
            None => PathBuf::from(required_env("SHARDGATE_KAFKA_DATA")).join(".."),
        }
    }

    fn wait_until_up(&self) {
        wait_until("Kafka is up", || self.live_brokers() == 1);
    }

    /// Returns how many brokers this broker lists, or 0 if it does not respond.
    pub fn live_brokers(&self) -> usize {
        let metadata = self.admin().inner().fetch_metadata(None, Duration::from_secs(2));
        metadata.map_or(0, |metadata| metadata.brokers().len())
    }

    /// How many replicas the topic's first partition has.
    pub fn replicas(&self, topic: &str) -> usize {
        let metadata = self.admin().inner().fetch_metadata(Some(topic), WAIT_TIMEOUT).unwrap();
        metadata.topics()[0].partitions()[0].replicas().len()
    }

    pub fn config(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.brokers).set("reconnect.backoff.max.ms", "200");
        config
    }

    pub fn admin(&self) -> AdminClient<DefaultClientContext> {
        self.config().create().unwrap()
    }

    pub fn create_topic(&self, name: &str, partitions: i32, settings: &[(&str, &str)]) {
        let topic = NewTopic::new(name, partitions, TopicReplication::Fixed(1));
        let topic = settings.iter().fold(topic, |topic, (name, value)| topic.set(name, value));
        block_on(self.admin().create_topics([&topic], &AdminOptions::new()))
            .unwrap()
            .remove(0)
            .unwrap();
        self.partitions(name);
    }

    /// Replaces the topic's settings.
    pub fn configure_topic(&self, name: &str, settings: &[(&str, &str)]) {
        let change = AlterConfig::new(ResourceSpecifier::Topic(name));
        let change = settings.iter().fold(change, |change, (name, value)| change.set(name, value));
        block_on(self.admin().alter_configs([&change], &AdminOptions::new()))
            .unwrap()
            .remove(0)
            .unwrap();
        wait_until("the settings apply", || {
            settings.iter().all(|(key, value)| self.setting(name, key) == *value)
        });
    }

    pub fn setting(&self, topic: &str, name: &str) -> String {
        let described = block_on(
            self.admin().describe_configs([&ResourceSpecifier::Topic(topic)], &AdminOptions::new()),
        );
        described.unwrap().remove(0).unwrap().get(name).unwrap().value.clone().unwrap()
    }

    pub fn delete_topics(&self, names: &[&str]) {
        block_on(self.admin().delete_topics(names, &AdminOptions::new())).unwrap();
    }

    pub fn topics(&self) -> Vec<String> {
        let metadata = self.admin().inner().fetch_metadata(None, WAIT_TIMEOUT).unwrap();
        metadata.topics().iter().map(|topic| topic.name().to_owned()).collect()
    }

    /// Waits for the topic, and returns its partition count.
    pub fn partitions(&self, topic: &str) -> usize {
        let probe: BaseProducer =
            self.config().set("allow.auto.create.topics", "false").create().unwrap();
        let mut count = 0;
        wait_until(&format!("the topic {topic} exists"), || {
            let metadata = probe.client().fetch_metadata(Some(topic), WAIT_TIMEOUT);
            count = metadata.map_or(0, |metadata| metadata.topics()[0].partitions().len());
            count > 0
        });
        count
    }

    /// Counts the topic's offsets before its open transactions, including both records and markers.
    pub fn committed_offsets(&self, topic: &str, partitions: i32) -> usize {
        let probe: BaseConsumer = self.config().create().unwrap();
        (0..partitions)
            .map(|partition| {
                probe.fetch_watermarks(topic, partition, WAIT_TIMEOUT).unwrap().1 as usize
            })
            .sum()
    }

    /// Returns the compression codec of the topic's first batch, read from the shared broker's log
    /// file.
    pub fn stored_codec(&self, topic: &str) -> &'static str {
        const ATTRIBUTES_END: usize = 22;
        let folder = required_env("SHARDGATE_KAFKA_DATA");
        let log = std::fs::read(format!("{folder}/{topic}-0/{:020}.log", 0)).unwrap();
        ["none", "gzip", "snappy", "lz4", "zstd"][usize::from(log[ATTRIBUTES_END] & 7)]
    }

    /// Writes one message, outside any transaction.
    pub fn produce(&self, topic: &str, key: &str, value: &str) {
        self.send([BaseRecord::to(topic).key(key).payload(value)]);
    }

    /// Writes the records in order, outside any transaction.
    pub fn send<'a, K, V>(&self, records: impl IntoIterator<Item = BaseRecord<'a, K, V>>)
    where
        K: ToBytes + ?Sized + 'a,
        V: ToBytes + ?Sized + 'a,
    {
        self.send_with(&[], records);
    }

    /// Like [`send`](Self::send), with extra producer properties.
    pub fn send_with<'a, K, V>(
        &self,
        properties: &[(&str, &str)],
        records: impl IntoIterator<Item = BaseRecord<'a, K, V>>,
    ) where
        K: ToBytes + ?Sized + 'a,
        V: ToBytes + ?Sized + 'a,
    {
        let mut config = self.config();
        config.set("max.in.flight", "1");
        for (name, value) in properties {
            config.set(*name, *value);
        }
        let producer: BaseProducer = config.create().unwrap();
        for mut record in records {
            while let Err((error, back)) = producer.send(record) {
                assert_eq!(error.rdkafka_error_code(), Some(RDKafkaErrorCode::QueueFull));
                producer.poll(Duration::from_millis(10));
                record = back;
            }
        }
        while producer.in_flight_count() > 0 {
            producer.poll(Duration::from_millis(1));
        }
    }

    /// Writes one message in a transaction, and leaves the transaction open.
    pub fn open_transaction(&self, id: &str, topic: &str, key: &str, value: &str) -> BaseProducer {
        let mut config = self.config();
        let producer: BaseProducer = config
            .set("transactional.id", id)
            .set("transaction.timeout.ms", "600000")
            .create()
            .unwrap();
        producer.init_transactions(WAIT_TIMEOUT).unwrap();
        producer.begin_transaction().unwrap();
        producer.send(BaseRecord::to(topic).key(key).payload(value)).unwrap();
        producer.flush(WAIT_TIMEOUT).unwrap();
        producer
    }

    /// Waits until the broker has expired a transactional id, which writes a tombstone.
    pub fn wait_until_forgotten(&self, id: &str) {
        let mut states = self.tail("__transaction_state", Isolation::Uncommitted);
        let end = states.end_offsets()[0];
        wait_until("the transactional id has expired", || {
            let states = states.poll();
            let newest = states.iter().rfind(|state| state.key.ends_with(id));
            states.last().is_some_and(|last| last.offset + 1 >= end)
                && newest.is_some_and(|state| state.value.is_empty())
        });
    }

    /// Follows a topic from its beginning.
    pub fn tail(&self, topic: &str, isolation: Isolation) -> Tail {
        let partitions = self.partitions(topic);
        let mut config = self.config();
        config.set("fetch.wait.max.ms", "20");
        let consumer = consumer_from_start(config, topic, partitions, isolation);
        Tail {
            consumer,
            topic: topic.to_owned(),
            partitions,
            at_end: BTreeSet::new(),
            messages: Vec::new(),
        }
    }

    /// Returns the messages that a consumer can see in the topic now.
    pub fn read(&self, topic: &str, isolation: Isolation) -> Vec<Message> {
        let mut tail = self.tail(topic, isolation);
        wait_until("the topic's end is reached", || {
            tail.poll();
            tail.at_end.len() == tail.partitions
        });
        tail.messages
    }

    /// Returns the raw values of the messages that [`read`](Self::read) finds.
    pub fn read_bytes(&self, topic: &str, isolation: Isolation) -> Vec<Vec<u8>> {
        self.read(topic, isolation).into_iter().map(|message| message.bytes).collect()
    }

    /// The committed messages of a compacted topic with one partition.
    pub fn back_up(&self, topic: &str) -> Vec<Message> {
        self.read(topic, Isolation::Committed)
    }

    /// Replaces the topic with a new one that holds the messages of a backup.
    pub fn restore(&self, topic: &str, backup: &[Message]) {
        self.delete_topics(&[topic]);
        wait_until("the topic is gone", || !self.topics().iter().any(|name| name == topic));
        self.create_topic(topic, 1, &[("cleanup.policy", "compact")]);
        self.send(backup.iter().map(|message| {
            let record = BaseRecord::<str, [u8]>::to(topic).key(&message.key);
            if message.nulls.1 { record } else { record.payload(&message.bytes) }
        }));
    }
}

/// Creates a consumer that reads all `partitions` of the topic, reports their ends, and joins no
/// group.
pub fn consumer_from_start(
    mut config: ClientConfig,
    topic: &str,
    partitions: usize,
    isolation: Isolation,
) -> BaseConsumer {
    let isolation = match isolation {
        Isolation::Committed => "read_committed",
        Isolation::Uncommitted => "read_uncommitted",
    };
    let consumer: BaseConsumer = (config.set("group.id", "test").set("isolation.level", isolation))
        .set("enable.auto.commit", "false")
        .set("enable.partition.eof", "true")
        .set("auto.offset.reset", "earliest")
        .set("fetch.queue.backoff.ms", "10")
        .create()
        .unwrap();
    let mut assignment = TopicPartitionList::new();
    for partition in 0..partitions {
        assignment.add_partition_offset(topic, partition as i32, Offset::Beginning).unwrap();
    }
    consumer.assign(&assignment).unwrap();
    consumer
}

pub struct Tail {
    consumer: BaseConsumer,
    topic: String,
    partitions: usize,
    at_end: BTreeSet<i32>,
    messages: Vec<Message>,
}

impl Tail {
    /// Receives the messages that have arrived, and returns all messages so far.
    pub fn poll(&mut self) -> &[Message] {
        let text =
            |bytes: Option<&[u8]>| String::from_utf8_lossy(bytes.unwrap_or_default()).into_owned();
        while let Some(event) = self.consumer.poll(Duration::from_millis(2)) {
            match event {
                Ok(message) => self.messages.push(Message {
                    key: text(message.key()),
                    value: text(message.payload()),
                    bytes: message.payload().unwrap_or_default().to_vec(),
                    partition: message.partition(),
                    offset: message.offset(),
                    timestamp: message.timestamp().to_millis().unwrap(),
                    nulls: (message.key().is_none(), message.payload().is_none()),
                    headers: (message.headers().iter().flat_map(|headers| headers.iter()))
                        .map(|header| format!("{}={}", header.key, text(header.value)))
                        .collect(),
                }),
                Err(KafkaError::PartitionEOF(partition)) => drop(self.at_end.insert(partition)),
                Err(_) => {}
            }
        }
        &self.messages
    }

    /// Returns each partition's current end offset, at this tail's isolation level.
    pub fn end_offsets(&self) -> Vec<i64> {
        let end = |partition| {
            self.consumer.fetch_watermarks(&self.topic, partition as i32, WAIT_TIMEOUT).unwrap().1
        };
        (0..self.partitions).map(end).collect()
    }

    #[track_caller]
    pub fn wait_for(&mut self, count: usize) -> &[Message] {
        wait_until(&format!("{count} messages have arrived"), || self.poll().len() >= count);
        &self.messages
    }
}
