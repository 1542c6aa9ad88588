//! Compares a topic with what was put. Each key's records are numbered from 0, so the next is known.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use shardgate_test_rig::{Isolation, consumer_from_start};

use crate::cluster::PARTITIONS;
use crate::{CATCH_UP, Verdict};

const POLL: Duration = Duration::from_millis(100);

pub struct Topic {
    pub name: &'static str,
    put: Vec<AtomicU64>,
    followed: Mutex<Verdict<Seen>>,
    /// The number of the consumer that may add to `followed`.
    turn: AtomicU64,
}

struct Seen {
    /// For each key, how many records have come, and in which partition.
    keys: Vec<(u64, Option<i32>)>,
    next_offsets: [i64; PARTITIONS],
}

impl Seen {
    fn new(keys: usize) -> Self {
        Self { keys: vec![(0, None); keys], next_offsets: [0; PARTITIONS] }
    }

    /// A value has a line for each record: `[KEY,NUMBER]`, after a `!` if it is to be rejected.
    fn add(&mut self, message: &impl Message) -> Verdict {
        let text = |part: Option<_>| String::from_utf8_lossy(part.unwrap_or_default());
        let (key, value, partition) =
            (text(message.key()), text(message.payload()), message.partition());
        let place = || format!("`{}` has at {partition}/{}", message.topic(), message.offset());
        let known = key.parse().ok().and_then(|key: usize| self.keys.get_mut(key));
        let (count, home) = known.ok_or_else(|| format!("{} the foreign key {key}", place()))?;
        if *home.get_or_insert(partition) != partition {
            return Err(format!("{} the key {key} of another partition", place()));
        }
        for line in value.trim_end().split('\n') {
            if line.trim_start_matches('!') != format!("[{key},{count}]") {
                return Err(format!("{} {line}, where [{key},{count}] is next", place()));
            }
            *count += 1;
        }
        self.next_offsets[partition as usize] = message.offset() + 1;
        Ok(())
    }

    fn counts(&self) -> impl Iterator<Item = u64> {
        self.keys.iter().map(|(count, _)| *count)
    }
}

impl Topic {
    pub fn new(name: &'static str, keys: usize) -> Self {
        let put = (0..keys).map(|_| AtomicU64::new(0)).collect();
        Self { name, put, followed: Mutex::new(Ok(Seen::new(keys))), turn: 0.into() }
    }

    pub fn any_key(&self) -> usize {
        fastrand::usize(..self.put.len())
    }

    /// The key's next value, which must then be put.
    pub fn next(&self, key: usize) -> String {
        format!("[{key},{}]", self.put[key].fetch_add(1, SeqCst))
    }

    pub fn put(&self) -> Vec<u64> {
        self.put.iter().map(|count| count.load(SeqCst)).collect()
    }

    /// One record of `goal` that has not arrived.
    pub fn lacks(&self, goal: &[u64]) -> Verdict<Option<String>> {
        let followed = self.followed.lock().unwrap();
        let mut keys = followed.as_ref().map_err(String::clone)?.counts().enumerate();
        let behind = keys.find(|(key, count)| *count < goal[*key]);
        Ok(behind.map(|(key, count)| format!("`{}` lacks [{key},{count}]", self.name)))
    }

    /// Starts a consumer that goes on where the last one is, and relieves it. Nothing waits for
    /// its thread: a consumer can hang when brokers die, as the worker's can.
    pub fn follow(&'static self, client: &ClientConfig) {
        let (consumer, turn) = (self.consumer(client), self.turn.fetch_add(1, SeqCst) + 1);
        let Ok(Seen { next_offsets, .. }) = *self.followed.lock().unwrap() else { return };
        let mut places = TopicPartitionList::new();
        for (partition, next) in (0..).zip(next_offsets) {
            places.add_partition_offset(self.name, partition, Offset::Offset(next)).unwrap();
        }
        consumer.assign(&places).unwrap();
        thread::spawn(move || {
            while self.turn.load(SeqCst) == turn {
                let Some(Ok(message)) = consumer.poll(POLL) else { continue };
                let mut followed = self.followed.lock().unwrap();
                if self.turn.load(SeqCst) == turn
                    && let Ok(Err(violation)) = followed.as_mut().map(|seen| seen.add(&message))
                {
                    *followed = Err(violation);
                }
            }
        });
    }

    /// Reads it anew, and returns how many records it has.
    pub fn read_whole(&self, client: &ClientConfig) -> Verdict<u64> {
        let (consumer, mut seen) = (self.consumer(client), Seen::new(self.put.len()));
        let (mut is_at_end, mut heard) = ([false; PARTITIONS], Instant::now());
        while is_at_end.contains(&false) && heard.elapsed() < CATCH_UP {
            match consumer.poll(POLL) {
                Some(Ok(message)) => heard = seen.add(&message).map(|()| Instant::now())?,
                Some(Err(KafkaError::PartitionEOF(number))) => is_at_end[number as usize] = true,
                _ => {}
            }
        }
        let (count, put): (u64, u64) = (seen.counts().sum(), self.put().iter().sum());
        if !seen.counts().eq(self.put()) {
            return Err(format!("`{}` has {count} records in the end, of {put}", self.name));
        }
        Ok(count)
    }

    fn consumer(&self, client: &ClientConfig) -> BaseConsumer {
        consumer_from_start(client.clone(), self.name, PARTITIONS, Isolation::Committed)
    }
}
