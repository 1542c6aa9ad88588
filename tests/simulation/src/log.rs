//! The model Kafka: one checkpoint partition with transactions, a last stable offset and compaction.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use shardgate_api::{Entry, Error, Result};
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::oracle::Item;

pub const SNAPSHOT: &[u8] = br#"["claim","snapshot""#;

/// A holder, and the epoch that it was given.
#[derive(Clone)]
pub struct Producer(pub String, u64);

pub struct Open {
    began: Instant,
    pub entries: Vec<(u64, Entry)>,
    pub output: Vec<Item>,
    pub letters: Vec<u32>,
}

/// What compaction must know of a reader.
pub struct Cursor {
    pub opened: Instant,
    /// It will not read below this offset.
    pub lowest: u64,
}

/// What was committed at one moment.
pub struct Backup {
    committed: BTreeMap<u64, Entry>,
    truth: BTreeMap<Vec<u8>, (u64, Option<Vec<u8>>)>,
}

impl Backup {
    /// The epoch that the task's last commit has stored.
    pub fn epoch_of(&self, task: u32) -> Option<u64> {
        let (_, value) = self.truth.get(format!(r#"["writer",{task}]"#).as_bytes())?;
        serde_json::from_slice::<serde_json::Value>(value.as_ref()?).ok()?["epoch"].as_u64()
    }
}

#[derive(Default)]
pub struct Log {
    /// Rises with each restore, as the id of a topic that is created again changes.
    pub incarnation: u32,
    epochs: BTreeMap<String, u64>,
    open: BTreeMap<String, Open>,
    /// By offset. What was aborted is left out, since no reader sees it.
    committed: BTreeMap<u64, Entry>,
    /// Each key's newest committed value and its offset, whatever compaction has removed.
    pub truth: BTreeMap<Vec<u8>, (u64, Option<Vec<u8>>)>,
    /// When each tombstone that compaction has come to may be removed.
    horizons: BTreeMap<u64, Instant>,
    end: u64,
    pub readers: Vec<Weak<Mutex<Cursor>>>,
    pub news: Arc<Notify>,
}

impl Log {
    pub fn fence(&mut self, holder: String) -> Producer {
        self.open.remove(&holder);
        self.news.notify_waiters();
        let epoch = *self.epochs.entry(holder.clone()).and_modify(|epoch| *epoch += 1).or_default();
        Producer(holder, epoch)
    }

    pub fn back_up(&self) -> Backup {
        Backup { committed: self.committed.clone(), truth: self.truth.clone() }
    }

    /// Replaces all that is committed. No earlier producer commits any more, as a store must ensure.
    pub fn restore(&mut self, backup: Backup) {
        (self.committed, self.truth) = (backup.committed, backup.truth);
        self.incarnation += 1;
        for holder in Vec::from_iter(self.epochs.keys().cloned()) {
            self.fence(holder);
        }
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
        for (offset, entry) in open.entries.iter().filter(|_| commits) {
            self.insert(*offset, entry.clone());
        }
        // The marker takes an offset, and no reader sees it.
        self.end += 1;
        self.news.notify_waiters();
        Some(open)
    }

    /// Writes outside any transaction. Returns the offset.
    pub fn put(&mut self, entry: Entry) -> u64 {
        self.insert(self.end, entry);
        self.end += 1;
        self.news.notify_waiters();
        self.end - 1
    }

    fn insert(&mut self, offset: u64, entry: Entry) {
        if self.truth.get(&entry.key).is_none_or(|(newest, _)| *newest < offset) {
            self.truth.insert(entry.key.clone(), (offset, entry.value.clone()));
        }
        self.committed.insert(offset, entry);
    }

    /// Changes one byte of one of the last records of snapshots. Returns its offset.
    pub fn damage_snapshot(&mut self) -> Option<usize> {
        let records =
            self.committed.iter_mut().rev().filter(|(_, entry)| entry.key.starts_with(SNAPSHOT));
        let mut values =
            records.filter_map(|(offset, entry)| Some((*offset, entry.value.as_mut()?)));
        let (offset, value) = values.nth(fastrand::usize(..4))?;
        *fastrand::choice(value)? ^= 1;
        Some(offset as usize)
    }

    /// Aborts a transaction that is older than `limit`, and fences its producer.
    pub fn time_out(&mut self, limit: Duration) -> Option<String> {
        let holder = self.open.iter().find(|(_, open)| open.began.elapsed() > limit)?.0.clone();
        Some(self.fence(holder).0)
    }

    pub fn stable_end(&self) -> u64 {
        self.open
            .values()
            .filter_map(|open| Some(open.entries.first()?.0))
            .min()
            .unwrap_or(self.end)
    }

    /// The committed entries from this offset on, also those that no reader may see yet.
    pub fn read(&self, from: u64) -> impl Iterator<Item = (u64, &Entry)> {
        self.committed.range(from..).map(|(offset, entry)| (*offset, entry))
    }

    /// Compacts the log up to some offset. A tombstone is removed `retention` after compaction first
    /// came to it. A reader is taken to need less than a quarter of that time, however long it is frozen.
    /// Returns how many tombstones were removed.
    pub fn compact(&mut self, retention: Duration) -> usize {
        self.readers.retain(|reader| reader.strong_count() > 0);
        let readers: Vec<_> = self.readers.iter().filter_map(Weak::upgrade).collect();
        let is_needed = |offset: u64, horizon: Instant| {
            let mut readers = readers.iter().map(|reader| reader.lock().unwrap());
            readers
                .any(|reader| reader.lowest <= offset && reader.opened + retention / 4 <= horizon)
        };
        let end = fastrand::u64(..=self.stable_end() * 3 / 2).min(self.stable_end());
        let (mut keys, mut stale, mut tombstones) = (BTreeSet::new(), Vec::new(), 0);
        for (&offset, entry) in self.committed.range(..end).rev() {
            if !keys.insert(&entry.key) {
                stale.push(offset);
            } else if entry.value.is_none() {
                let horizon = *self.horizons.entry(offset).or_insert(Instant::now() + retention);
                if horizon <= Instant::now() && !is_needed(offset, horizon) {
                    stale.push(offset);
                    tombstones += 1;
                }
            }
        }
        for offset in stale {
            self.committed.remove(&offset);
        }
        tombstones
    }
}
