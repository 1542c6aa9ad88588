//! The model Kinesis: shards with ranges of keys, which split, merge and expire.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::scenario::{chance, one_of};
use crate::world::{clock, millis};

pub const NAME: &str = "stream";
pub const KEYS: u32 = 8;

pub fn late_name(index: usize) -> String {
    format!("late {index}")
}

/// What becomes of a record. Its id says so.
#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    SourceSkips,
    SourceRejects,
    TransformDrops,
    TransformRejects,
    TransformDoubles,
    SinkRejects,
    Arrives,
}

pub fn fate(id: u32) -> Fate {
    match id % 41 {
        3 | 4 | 20 => Fate::SourceSkips,
        7 | 8 => Fate::TransformDrops,
        11 | 30 => Fate::TransformDoubles,
        23 => Fate::SourceRejects,
        29 => Fate::TransformRejects,
        37 => Fate::SinkRejects,
        _ => Fate::Arrives,
    }
}

#[derive(Clone, Copy)]
pub struct Put {
    /// A producer's retry has that of the first attempt.
    pub id: u32,
    pub key: u32,
    pub time: i64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Position {
    Next(usize),
    Time(i64),
}

#[derive(Default)]
pub struct Shard {
    pub keys: Range<u32>,
    pub parents: Vec<usize>,
    pub records: Vec<Put>,
    pub is_closed: bool,
    /// In the run's milliseconds.
    pub born: i64,
    pub expired: Option<i64>,
    pub news: Arc<Notify>,
}

impl Shard {
    /// The index of the record to read there.
    pub fn index(&self, position: Option<Position>) -> usize {
        match position {
            None => 0,
            Some(Position::Next(index)) => index,
            Some(Position::Time(time)) => self.records.partition_point(|put| put.time < time),
        }
    }
}

pub struct Stream {
    pub shards: Vec<Shard>,
    /// How many further streams have appeared. Each has one split, which stays empty.
    pub late_streams: usize,
    puts: Vec<Put>,
}

impl Stream {
    pub fn new(count: usize) -> Self {
        let edge = |index: usize| index as u32 * KEYS / count as u32;
        let shard = |index| Shard {
            keys: edge(index)..edge(index + 1),
            born: i64::MIN,
            ..Shard::default()
        };
        Self { shards: (0..count).map(shard).collect(), late_streams: 0, puts: Vec::new() }
    }

    /// Later than every record so far, and than no record to come.
    pub fn now(&self) -> i64 {
        self.puts.last().map_or(0, |last| last.time + 1)
    }

    pub fn put(&mut self, repeats: bool) {
        let time = self.now().max(clock::<0>().as_millisecond());
        let put = if repeats && !self.puts.is_empty() && chance(0.2) {
            Put { time, ..one_of(&self.puts) }
        } else {
            Put { id: self.puts.len() as u32, key: fastrand::u32(..KEYS), time }
        };
        let shard = self.open_shard(put.key);
        self.shards[shard].records.push(put);
        self.shards[shard].news.notify_waiters();
        self.puts.push(put);
    }

    fn open_shard(&self, key: u32) -> usize {
        self.shards
            .iter()
            .rposition(|shard| shard.keys.contains(&key))
            .expect("open shards cover all keys")
    }

    pub fn split(&mut self) -> Option<usize> {
        let parent = self.open_shard(fastrand::u32(..KEYS));
        let Range { start, end } = self.shards[parent].keys;
        let middle = fastrand::choice(start + 1..end)?;
        self.reshard(&[parent], [start..middle, middle..end]);
        Some(parent)
    }

    pub fn merge(&mut self) -> Option<usize> {
        let lower = self.open_shard(fastrand::u32(..KEYS));
        let upper = self.open_shard(Some(self.shards[lower].keys.end).filter(|key| *key < KEYS)?);
        self.reshard(
            &[lower, upper],
            std::iter::once(self.shards[lower].keys.start..self.shards[upper].keys.end),
        );
        Some(lower)
    }

    fn reshard(&mut self, parents: &[usize], ranges: impl IntoIterator<Item = Range<u32>>) {
        for &parent in parents {
            self.shards[parent].is_closed = true;
            self.shards[parent].news.notify_waiters();
        }
        let child =
            |keys| Shard { keys, parents: parents.into(), born: millis(), ..Shard::default() };
        self.shards.extend(ranges.into_iter().map(child));
    }

    /// A closed shard goes, whether or not it was read, after its parents.
    pub fn expire(&mut self) -> Option<usize> {
        let is_due = |shard: &Shard| {
            shard.is_closed
                && shard.expired.is_none()
                && shard.parents.iter().all(|parent| self.shards[*parent].expired.is_some())
        };
        let index = self.shards.iter().position(is_due)?;
        self.shards[index].expired = Some(millis());
        Some(index)
    }
}
