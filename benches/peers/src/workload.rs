//! What the contenders are given to do.

use serde::{Deserialize, Serialize};

use crate::contender::Contender::{self, BareLoop, Connect, Flink, Limit, Worker};

pub const PARTITIONS: i32 = 12;
pub const KEY_BYTES: usize = 16;

/// What a shard serves in a second.
pub const SHARD_RATE: usize = 2 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Polling,
    FanOut,
    /// With a partition for each shard.
    Kafka,
}

/// What is done to each value. With any change, values are orders.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    None,
    /// It is parsed as JSON, has one field masked, and is written again.
    Mask,
    ToAvro,
    FromAvro,
}

#[derive(Clone, Copy)]
pub struct Workload {
    pub name: &'static str,
    pub source: Source,
    pub shards: usize,
    pub value_bytes: usize,
    /// Records in each Kinesis record. More than one makes it an aggregate.
    pub packed: usize,
    /// Records put on each shard in a second. Without it, they wait as a backlog.
    pub rate: Option<usize>,
    pub change: Change,
    pub commit_millis: u64,
    pub contenders: &'static [Contender],
}

const PLAIN: Workload = Workload {
    name: "1KiB",
    source: Source::Polling,
    shards: 16,
    value_bytes: 1024,
    packed: 1,
    rate: None,
    change: Change::None,
    commit_millis: 100,
    contenders: &[Worker, Flink, Connect, BareLoop, Limit],
};
const OTHER: Workload = Workload { contenders: &[Worker, Flink, Connect], ..PLAIN };

pub const WORKLOADS: [Workload; 13] = [
    Workload { name: "100B", value_bytes: 100, ..PLAIN },
    PLAIN,
    Workload { name: "50KiB", value_bytes: 50 << 10, ..PLAIN },
    Workload { name: "1KiB-commit-1s", commit_millis: 1000, ..OTHER },
    Workload { name: "aggregates", value_bytes: 100, packed: 200, ..OTHER },
    Workload { name: "fan-out", source: Source::FanOut, ..OTHER },
    Workload { name: "transform", change: Change::Mask, ..OTHER },
    Workload { name: "to-avro", change: Change::ToAvro, contenders: &[Worker], ..PLAIN },
    Workload { name: "from-avro", change: Change::FromAvro, contenders: &[Worker], ..PLAIN },
    Workload { name: "kafka", source: Source::Kafka, ..OTHER },
    Workload { name: "everyday-100", shards: 100, rate: Some(50), ..OTHER },
    Workload { name: "everyday-1000", shards: 1000, rate: Some(50), ..OTHER },
    Workload { name: "busy-100", shards: 100, rate: Some(500), contenders: &[Worker], ..OTHER },
];

impl Workload {
    /// About what a Kinesis record counts against its shard's rate.
    pub fn entry_bytes(&self) -> usize {
        self.packed * (KEY_BYTES + self.value_bytes)
    }

    /// The Kinesis records that one shard yields in this time.
    pub fn entries_in(&self, seconds: usize) -> usize {
        seconds * self.rate.unwrap_or(SHARD_RATE / self.entry_bytes())
    }

    /// The records in so many Kinesis records of each shard.
    pub fn records_in(&self, entries: usize) -> usize {
        entries * self.packed * self.shards
    }
}

/// One run, as the contenders other than the worker are told of it.
#[derive(Serialize, Deserialize)]
pub struct Job {
    pub brokers: String,
    pub topic: String,
    pub mode: String,
    pub endpoint: String,
    pub input: String,
    pub shards: usize,
    /// Makes pages of 1 MiB, which the worker finds out by itself.
    pub page_records: usize,
    pub commit_millis: u64,
    pub masks: bool,
}

impl Job {
    pub fn new(workload: &Workload, brokers: &str, endpoint: &str) -> Self {
        let topic = format!("t{:08x}", fastrand::u32(..));
        let mode = match workload.source {
            Source::Polling => "polling",
            Source::FanOut => "fan_out",
            Source::Kafka => "kafka",
        };
        Self {
            brokers: brokers.into(),
            mode: mode.into(),
            endpoint: endpoint.into(),
            input: format!("{topic}.in"),
            topic,
            shards: workload.shards,
            page_records: ((1 << 20) / workload.entry_bytes()).min(10_000),
            commit_millis: workload.commit_millis,
            masks: workload.change == Change::Mask,
        }
    }
}
