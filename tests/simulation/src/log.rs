//! The model Kafka: one checkpoint partition with transactions, a last stable offset and compaction.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use shardgate_api::{Entry, Error, Result};
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::oracle::Item;

/// A holder, and the epoch that it was given.
#[derive(Clone)]
pub struct Producer(pub String, u64);

pub struct Open {
    began: Instant,
    pub entries: Vec<(u64, Entry)>,
    pub output: Vec<Item>,
    pub letters: Vec<u32>,
}

#[derive(Default)]
pub struct Log {
    epochs: BTreeMap<String, u64>,
    open: BTreeMap<String, Open>,
    /// By offset. What was aborted is left out, since no reader sees it.
    committed: BTreeMap<u64, Entry>,
    end: u64,
    /// Each reader's next offset.
    pub readers: Vec<Weak<AtomicU64>>,
    pub news: Arc<Notify>,
}

impl Log {
    pub fn fence(&mut self, holder: String) -> Producer {
        self.open.remove(&holder);
        self.news.notify_waiters();
        let epoch = *self.epochs.entry(holder.clone()).and_modify(|epoch| *epoch += 1).or_default();
        Producer(holder, epoch)
    }

    pub fn is_current(&self, Producer(holder, epoch): &Producer) -> bool {
        self.epochs[holder] == *epoch
    }

    pub fn transaction(&mut self, producer: &Producer) -> Result<&mut Open> {
        if !self.is_current(producer) {
            return Err(Error::retry("fenced"));
        }
        let begin = || Open {
            began: Instant::now(),
            entries: Vec::new(),
            output: Vec::new(),
            letters: Vec::new(),
        };
        Ok(self.open.entry(producer.0.clone()).or_insert_with(begin))
    }

    /// Returns the offset after them.
    pub fn append(&mut self, producer: &Producer, entries: Vec<Entry>) -> Result<u64> {
        let (first, count) = (self.end, entries.len() as u64);
        self.transaction(producer)?.entries.extend((first..).zip(entries));
        self.end += count;
        Ok(self.end)
    }

    /// `None` if it was fenced or aborted.
    pub fn end(&mut self, producer: &Producer, commits: bool) -> Option<Open> {
        let open = self.is_current(producer).then(|| self.open.remove(&producer.0))??;
        self.committed.extend(open.entries.iter().filter(|_| commits).cloned());
        self.news.notify_waiters();
        Some(open)
    }

    /// Aborts a transaction that is older than `limit`, and fences its producer.
    pub fn time_out(&mut self, limit: Duration) -> Option<String> {
        let holder = self.open.iter().find(|(_, open)| open.began.elapsed() > limit)?.0.clone();
        Some(self.fence(holder).0)
    }

    fn stable_end(&self) -> u64 {
        self.open
            .values()
            .filter_map(|open| Some(open.entries.first()?.0))
            .min()
            .unwrap_or(self.end)
    }

    /// The next committed entry, and whether a reader may see it yet.
    pub fn read(&self, from: u64) -> Option<(u64, &Entry, bool)> {
        let (offset, entry) = self.committed.range(from..).next()?;
        Some((*offset, entry, *offset < self.stable_end()))
    }

    /// A tombstone outlasts the readers that have begun, as `delete.retention.ms` makes sure.
    /// Returns how many entries are left.
    pub fn compact(&mut self) -> usize {
        self.readers.retain(|reader| reader.strong_count() > 0);
        let begun = self
            .readers
            .iter()
            .filter_map(Weak::upgrade)
            .map(|next| next.load(SeqCst))
            .filter(|next| *next > 0);
        let (slowest, mut keys) = (begun.min().unwrap_or(u64::MAX), BTreeSet::new());
        let stable = self
            .committed
            .range(..fastrand::u64(..=self.stable_end()).max(fastrand::u64(..=self.stable_end())));
        let stale = stable.rev().filter(|(offset, entry)| {
            !keys.insert(&entry.key) || entry.value.is_none() && **offset < slowest
        });
        for offset in stale.map(|(offset, _)| *offset).collect::<Vec<_>>() {
            self.committed.remove(&offset);
        }
        self.committed.len()
    }
}
