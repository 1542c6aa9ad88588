//! Models a stream: its shards, their records, and reshards.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use md5::{Digest, Md5};

use crate::consumers::Consumer;
use crate::limits::{ByteRate, CallRate};

/// Makes sequence numbers as long as real ones, which do not fit into 128 bits.
const SEQUENCE_PREFIX: &str = "495903382714902566085596925383615710";

/// The hash key of a partition key.
pub fn hash_key(key: &str) -> u128 {
    u128::from_be_bytes(Md5::digest(key).into())
}

pub(crate) fn sequence_number(serial: u64) -> String {
    format!("{SEQUENCE_PREFIX}{serial:020}")
}

pub(crate) fn serial(sequence_number: &str) -> Option<u64> {
    sequence_number.strip_prefix(SEQUENCE_PREFIX)?.parse().ok()
}

pub(crate) fn now_millis() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

#[derive(Clone)]
pub(crate) struct Record {
    pub serial: u64,
    pub arrival_millis: u64,
    pub key: String,
    pub data: Arc<[u8]>,
}

/// A shard, identified by its index in the stream.
pub struct Shard {
    pub range: RangeInclusive<u128>,
    pub parents: Vec<usize>,
    /// Whether the shard has passed the retention period, and is no longer listed.
    pub is_expired: bool,
    pub(crate) records: Vec<Record>,
    pub(crate) first_serial: u64,
    /// Set once the shard is closed.
    pub(crate) last_serial: Option<u64>,
    pub(crate) opened_millis: u64,
    pub(crate) closed_millis: Option<u64>,
    /// The continuation sequence numbers that idle subscriptions have issued, each with the time
    /// that it represents. They belong to no record, but are valid positions.
    pub(crate) continuations: BTreeMap<u64, u64>,
    pub(crate) iterator_calls: CallRate,
    pub(crate) record_calls: CallRate,
    pub(crate) bytes: ByteRate,
    pub(crate) puts: CallRate,
}

impl Shard {
    /// The id of the shard with this index.
    pub fn id(index: usize) -> String {
        format!("shardId-{index:012}")
    }

    pub fn is_closed(&self) -> bool {
        self.last_serial.is_some()
    }

    pub fn record_count(&self) -> usize {
        self.records.len()
    }
}

pub struct Stream {
    pub shards: Vec<Shard>,
    /// If false, every call reports that the stream does not exist.
    pub exists: bool,
    /// Whether a resource policy lets other accounts read the stream.
    pub is_shared: bool,
    pub retention_hours: u32,
    /// How long records remain readable after the retention period.
    pub trims_late_hours: u32,
    /// Whether a closed shard's end comes on a page of its own, after the last records.
    pub ends_with_empty_page: bool,
    /// How much time without records one page or event can cover.
    pub empty_time_per_page: Duration,
    /// Whether the distribution strategy is AUTO, under which keys do not decide the shard.
    pub is_auto: bool,
    pub(crate) max_record_bytes: usize,
    /// How many records AUTO has placed.
    auto_placed: usize,
    pub(crate) account: String,
    pub(crate) name: String,
    pub(crate) consumers: Vec<Consumer>,
    /// Seconds since the epoch.
    pub(crate) created: u64,
    next_serial: u64,
}

impl Stream {
    pub(crate) fn new(account: &str, name: &str, shards: usize, created: u64) -> Self {
        let mut stream = Self {
            shards: Vec::new(),
            exists: true,
            is_shared: false,
            retention_hours: 24,
            trims_late_hours: 0,
            empty_time_per_page: Duration::from_secs(300),
            is_auto: false,
            max_record_bytes: 1 << 20,
            auto_placed: 0,
            account: account.to_owned(),
            name: name.to_owned(),
            consumers: Vec::new(),
            ends_with_empty_page: false,
            created,
            // As in the service, sequence numbers depend on the time.
            next_serial: created * 1_000_000_000,
        };
        let count = shards as u128;
        let start = |index: u128| index * (u128::MAX / count) + index.min(1);
        for index in 0..count {
            let end = if index + 1 == count { u128::MAX } else { start(index + 1) - 1 };
            stream.add_shard(start(index)..=end, Vec::new());
        }
        stream
    }

    pub fn arn(&self) -> String {
        format!("arn:aws:kinesis:us-east-1:{}:stream/{}", self.account, self.name)
    }

    /// The ARN and the creation time.
    pub fn identity(&self) -> String {
        format!("{}@{}", self.arn(), self.created)
    }

    /// The open shard whose hash key range contains the hash of `key`.
    pub fn shard_for(&self, key: &str) -> usize {
        let hash = hash_key(key);
        let takes = |shard: &Shard| !shard.is_closed() && shard.range.contains(&hash);
        self.shards.iter().position(takes).expect("the open shards cover every hash key")
    }

    /// Sets the maximum record size that PutRecords accepts: a whole number of KiB, from 1 MiB to
    /// 10 MiB.
    pub fn set_max_record_bytes(&mut self, bytes: usize) {
        assert!((1 << 20..=10 << 20).contains(&bytes) && bytes.is_multiple_of(1 << 10));
        self.max_record_bytes = bytes;
    }

    /// The shard for the next record with `key`. Under AUTO, the open shards are used round-robin.
    pub(crate) fn place(&mut self, key: &str) -> usize {
        if !self.is_auto {
            return self.shard_for(key);
        }
        let open: Vec<_> =
            (0..self.shards.len()).filter(|&i| !self.shards[i].is_closed()).collect();
        self.auto_placed += 1;
        open[self.auto_placed % open.len()]
    }

    /// Adds a record as a producer would, and returns its sequence number.
    pub fn put(&mut self, key: &str, data: impl Into<Arc<[u8]>>) -> String {
        let shard = self.place(key);
        self.put_in(shard, key, data)
    }

    /// Adds a record to a chosen open shard, as an explicit hash key would. An empty `key` means
    /// that the record has no key.
    pub fn put_in(&mut self, shard: usize, key: &str, data: impl Into<Arc<[u8]>>) -> String {
        self.put_aged(shard, key, data, Duration::ZERO)
    }

    /// Adds a record whose arrival time is `age` ago. The record still follows the shard's other
    /// records.
    pub fn put_aged(
        &mut self,
        shard: usize,
        key: &str,
        data: impl Into<Arc<[u8]>>,
        age: Duration,
    ) -> String {
        assert!(!self.shards[shard].is_closed(), "a closed shard takes no records");
        let arrival_millis = now_millis() - age.as_millis() as u64;
        self.shards[shard].opened_millis = self.shards[shard].opened_millis.min(arrival_millis);
        let serial = self.take_serial();
        let record = Record { serial, arrival_millis, key: key.to_owned(), data: data.into() };
        self.shards[shard].records.push(record);
        sequence_number(serial)
    }

    /// The key and the data of every record, shard by shard.
    pub fn contents(&self) -> Vec<(String, Arc<[u8]>)> {
        let records = self.shards.iter().flat_map(|shard| &shard.records);
        records.map(|record| (record.key.clone(), Arc::clone(&record.data))).collect()
    }

    /// Moves all existing records and reshards into the past. The time since then has no records.
    pub fn backdate(&mut self, millis: u64) {
        for shard in &mut self.shards {
            let arrivals = shard.records.iter_mut().map(|record| &mut record.arrival_millis);
            let life = [&mut shard.opened_millis].into_iter().chain(&mut shard.closed_millis);
            for time in arrivals.chain(life).chain(shard.continuations.values_mut()) {
                *time -= millis;
            }
        }
    }

    /// Splits an open shard in the middle, and returns its children.
    pub fn split(&mut self, shard: usize) -> [usize; 2] {
        let (start, end) = self.close(shard).into_inner();
        let middle = start.midpoint(end);
        [start..=middle, middle + 1..=end].map(|range| self.add_shard(range, vec![shard]))
    }

    /// Merges an open shard with the open shard whose range is just above it, and returns their
    /// child.
    pub fn merge(&mut self, lower: usize, upper: usize) -> usize {
        let (low, high) = (self.close(lower), self.close(upper));
        assert_eq!(low.end() + 1, *high.start(), "only adjacent shards merge");
        self.add_shard(*low.start()..=*high.end(), vec![lower, upper])
    }

    /// The ending sequence number is the last record's own, which is the hardest case for a reader.
    fn close(&mut self, index: usize) -> RangeInclusive<u128> {
        let shard = &mut self.shards[index];
        assert!(!shard.is_closed(), "the shard is closed already");
        shard.last_serial =
            Some(shard.records.last().map_or(shard.first_serial, |record| record.serial));
        shard.closed_millis = Some(now_millis());
        shard.range.clone()
    }

    fn add_shard(&mut self, range: RangeInclusive<u128>, parents: Vec<usize>) -> usize {
        let first_serial = self.take_serial();
        self.shards.push(Shard {
            range,
            parents,
            is_expired: false,
            records: Vec::new(),
            first_serial,
            last_serial: None,
            opened_millis: now_millis(),
            closed_millis: None,
            continuations: BTreeMap::new(),
            iterator_calls: CallRate::default(),
            record_calls: CallRate::default(),
            bytes: ByteRate::default(),
            puts: CallRate::default(),
        });
        self.shards.len() - 1
    }

    /// Sequence numbers rise, but are not consecutive.
    pub(crate) fn take_serial(&mut self) -> u64 {
        self.next_serial += 7;
        self.next_serial
    }
}
