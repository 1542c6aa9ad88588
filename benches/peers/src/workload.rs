//! What the contenders are given to do.

use serde::Serialize;

use crate::contender::Contender::{self, Connect, Flink, Worker, WorkerWithJq};

pub const PARTITIONS: i32 = 12;
pub const KEY_BYTES: usize = 16;

/// The size of a page that the worker aims at. The peers ask for the same.
const PAGE_BYTES: usize = 1 << 20;

/// The length of a round at a steady rate.
const ROUND_SECONDS: usize = 5;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Load {
    /// In each round, every shard gets this many full pages at once.
    Backlog { pages: usize },
    /// Each shard gets `rate` records a second, and is polled every `poll_millis`.
    Steady { rate: usize, poll_millis: u64 },
}

/// What is done to each value, which is an order in JSON if it has at least 1 KiB.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    None,
    /// One field is masked.
    Mask,
    ToAvro,
    FromAvro,
}

#[derive(Clone, Copy)]
pub struct Workload {
    pub name: &'static str,
    /// Whether the source is a topic, with a partition in place of each shard.
    pub reads_kafka: bool,
    /// TLS to Kinesis and to Kafka, and lz4.
    pub has_tls: bool,
    pub shards: usize,
    pub value_bytes: usize,
    /// Records in each Kinesis record. More than one makes it an aggregate.
    pub packed: usize,
    pub load: Load,
    pub change: Change,
    pub commit_millis: u64,
    pub contenders: &'static [Contender],
}

const SATURATED: Workload = Workload {
    name: "1KiB",
    reads_kafka: false,
    has_tls: false,
    shards: 128,
    value_bytes: 1024,
    packed: 1,
    load: Load::Backlog { pages: 2 },
    change: Change::None,
    commit_millis: 1000,
    contenders: &[Worker, Flink, Connect],
};
const SMALL: Workload =
    Workload { name: "100B", value_bytes: 100, load: Load::Backlog { pages: 1 }, ..SATURATED };

/// The worker alone, with its default commit interval and poll rate.
const EVERYDAY: Workload = Workload {
    load: Load::Steady { rate: 50, poll_millis: 200 },
    commit_millis: 100,
    contenders: &[Worker],
    ..SATURATED
};

pub const WORKLOADS: [Workload; 11] = [
    SATURATED,
    Workload { name: "1KiB-tls", has_tls: true, ..SATURATED },
    SMALL,
    Workload { name: "aggregates", packed: 200, ..SMALL },
    Workload {
        name: "kafka",
        reads_kafka: true,
        shards: 16,
        load: Load::Backlog { pages: 16 },
        ..SATURATED
    },
    Workload {
        name: "transform",
        change: Change::Mask,
        contenders: &[Worker, WorkerWithJq, Flink, Connect],
        ..SATURATED
    },
    Workload {
        name: "1000-shards",
        shards: 1000,
        load: Load::Steady { rate: 50, poll_millis: 1000 },
        ..SATURATED
    },
    Workload { name: "everyday-100", shards: 100, ..EVERYDAY },
    Workload { name: "everyday-1000", shards: 1000, ..EVERYDAY },
    Workload { name: "to-avro", change: Change::ToAvro, contenders: &[Worker], ..SATURATED },
    Workload { name: "from-avro", change: Change::FromAvro, contenders: &[Worker], ..SATURATED },
];

impl Workload {
    /// About what a Kinesis record counts against its shard's rate.
    pub fn entry_bytes(&self) -> usize {
        self.packed * (KEY_BYTES + self.value_bytes)
    }

    fn entries_per_page(&self) -> usize {
        PAGE_BYTES / self.entry_bytes()
    }

    /// The Kinesis records that one shard gets in a round.
    pub fn entries_per_round(&self) -> usize {
        match self.load {
            Load::Backlog { pages } => pages * self.entries_per_page(),
            Load::Steady { rate, .. } => ROUND_SECONDS * rate,
        }
    }

    /// The records that one shard gets in a second, unless they come as a backlog.
    pub fn rate(&self) -> Option<usize> {
        match self.load {
            Load::Backlog { .. } => None,
            Load::Steady { rate, .. } => Some(rate),
        }
    }

    /// The records in so many Kinesis records of each shard.
    pub fn records_in(&self, entries: usize) -> usize {
        entries * self.packed * self.shards
    }
}

/// What a contender is told about its run.
#[derive(Serialize)]
pub struct Job {
    pub brokers: String,
    pub topic: String,
    pub endpoint: String,
    pub reads_kafka: bool,
    pub has_tls: bool,
    pub input: String,
    pub shards: usize,
    pub page_records: usize,
    /// The pause between polls of a shard that is caught up.
    pub poll_millis: u64,
    pub commit_millis: u64,
    pub masks: bool,
}

impl Job {
    /// The worker's default pause after a page with records.
    pub const DEFAULT_POLL_MILLIS: u64 = 200;

    pub fn new(workload: &Workload, brokers: &str) -> Self {
        let topic = format!("t{:08x}", fastrand::u32(..));
        Self {
            brokers: brokers.into(),
            endpoint: String::new(),
            reads_kafka: workload.reads_kafka,
            has_tls: workload.has_tls,
            input: format!("{topic}.in"),
            topic,
            shards: workload.shards,
            page_records: workload.entries_per_page(),
            poll_millis: match workload.load {
                Load::Backlog { .. } => Self::DEFAULT_POLL_MILLIS,
                Load::Steady { poll_millis, .. } => poll_millis,
            },
            commit_millis: workload.commit_millis,
            masks: workload.change == Change::Mask,
        }
    }
}
