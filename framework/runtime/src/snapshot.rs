//! What the checkpoint store held when a claim was made.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::Value;
use shardgate_api::{
    CheckpointLog, CheckpointStore, Entry, Error, Holder, LogEvent, Result, SplitId,
};
use tokio::time::{Instant, timeout};
use tracing::{info, warn};

use crate::stored::state::is_state;
use crate::stored::{
    Bookmark, Checkpoint, FOREIGN_ENTRY, Generation, Phase, Pin, Prepared, Skip, Stored, interest,
    skip,
};

/// Silence never means "no checkpoint": after this much of it, loading has failed.
pub(crate) const GIVE_UP_AFTER: Duration = Duration::from_secs(30);
const STALLED_AFTER: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct Snapshot {
    pub splits: BTreeMap<SplitId, Checkpoint>,
    /// By stream.
    pub starts: BTreeMap<String, Pin>,
    pub generations: BTreeMap<(u32, Phase), Generation>,
    /// By task: the epoch of its last commit.
    pub epochs: BTreeMap<u32, u64>,
    /// By task and index: output that is committed, and may not be published.
    pub prepared: BTreeMap<(u32, u32), Prepared>,
    pub bookmarks: BTreeMap<String, Bookmark>,
}

impl Snapshot {
    pub(crate) fn newest(&self) -> Option<(u32, Phase, &Generation)> {
        let (&(number, phase), generation) = self.generations.last_key_value()?;
        Some((number, phase, generation))
    }

    /// What is committed by now. It disturbs no task, and creates nothing.
    pub(crate) async fn observe(store: &dyn CheckpointStore) -> Result<Self> {
        if !store.exists().await? {
            return Ok(Self::default());
        }
        Loader::load(&mut *store.claim(Holder::Observer).await?.log).await
    }

    /// Whether it has a generation, and no other name has taken it over.
    pub(crate) fn is_in_use(&self) -> bool {
        self.newest().is_some_and(|(.., newest)| newest.renamed_to.is_none())
    }

    /// Where the split is read from.
    pub(crate) fn position(&self, id: &SplitId) -> Option<&Value> {
        let own = self.splits.get(id).and_then(|split| split.position.as_ref());
        own.or_else(|| self.starts.get(&*id.stream)?.position.as_ref())
    }

    /// Whether the newest generation still holds the starts.
    pub(crate) fn is_of_format_1(&self) -> bool {
        self.newest().is_some_and(|(.., newest)| newest.starts.is_some())
    }

    /// Called after an entry of format 2 was stored on top of this snapshot.
    pub(crate) fn note_migration(&self) {
        if self.is_of_format_1() {
            info!("the checkpoints are now in format 2, which the last release cannot read");
        }
    }

    /// How many task ids have ever been in use.
    pub(crate) fn most_tasks(&self) -> u32 {
        self.generations.values().map(|generation| generation.tasks).max().unwrap_or(0)
    }
}

/// Reads a log up to its claim. Only the newest value of a key is parsed, so storing a valid value
/// mends a damaged one.
pub(crate) struct Loader {
    newest: BTreeMap<Vec<u8>, Vec<u8>>,
    heard: Instant,
    has_foreign: bool,
}

impl Loader {
    /// `log` must not have been read yet.
    pub(crate) fn new(log: &mut dyn CheckpointLog) -> Self {
        log.set_filter(interest);
        Self { newest: BTreeMap::new(), heard: Instant::now(), has_foreign: false }
    }

    pub(crate) async fn load(log: &mut dyn CheckpointLog) -> Result<Snapshot> {
        let mut loader = Self::new(log);
        while !loader.advance(log).await? {}
        loader.finish()
    }

    /// Reads until the claim is reached, which yields true, or the log stalls.
    pub(crate) async fn advance(&mut self, log: &mut dyn CheckpointLog) -> Result<bool> {
        loop {
            match timeout(STALLED_AFTER, log.next()).await {
                Ok(event) => match event? {
                    LogEvent::Loaded => return Ok(true),
                    LogEvent::Entry(entry) if !is_state(&entry.key) => self.note(entry),
                    _ => {}
                },
                Err(_) if log.is_advancing() => {}
                Err(_) => break,
            }
            self.heard = Instant::now();
        }
        if self.heard.elapsed() > GIVE_UP_AFTER {
            return Err(Error::retry(
                "the checkpoints cannot be read to their end: the store is unreachable, or \
                 another writer has left a transaction open",
            ));
        }
        Ok(false)
    }

    fn note(&mut self, Entry { key, value, .. }: Entry) {
        let skipped = value.as_ref().and_then(|value| skip(&key, value));
        if skipped == Some(Skip::Foreign) && !std::mem::replace(&mut self.has_foreign, true) {
            warn!("{FOREIGN_ENTRY}");
        }
        match value.filter(|_| skipped.is_none()) {
            Some(value) => self.newest.insert(key, value),
            None => self.newest.remove(&key),
        };
    }

    /// The readable part of what has come so far. Nothing may be resumed from it.
    pub(crate) fn partial(&self) -> Snapshot {
        self.decoded().flatten().collect()
    }

    pub(crate) fn finish(self) -> Result<Snapshot> {
        let snapshot = self.decoded().collect::<Result<Snapshot>>()?;
        // They may be our own entries after a copy that encoded their keys anew.
        if self.has_foreign && snapshot.generations.is_empty() {
            return Err(Error::fail(
                "the checkpoint store holds only entries that Shardgate cannot have written. Nothing \
                 was reset. If it was copied or restored, copy it again with its keys unchanged. If \
                 the pipeline has never run, delete the store or choose another",
            ));
        }
        Ok(snapshot)
    }

    fn decoded(&self) -> impl Iterator<Item = Result<Stored>> {
        self.newest.iter().map(|(key, value)| Stored::decode(key, value))
    }
}

impl FromIterator<Stored> for Snapshot {
    fn from_iter<I: IntoIterator<Item = Stored>>(entries: I) -> Self {
        let mut snapshot = Self::default();
        for entry in entries {
            match entry {
                Stored::Split(id, checkpoint) => drop(snapshot.splits.insert(id, checkpoint)),
                Stored::Start(stream, pin) => drop(snapshot.starts.insert(stream, pin)),
                Stored::Replay(shelf, bookmark) => drop(snapshot.bookmarks.insert(shelf, bookmark)),
                Stored::Writer(task, writer) => drop(snapshot.epochs.insert(task, writer.epoch)),
                Stored::Prepared(place, prepared) => {
                    drop(snapshot.prepared.insert(place, prepared))
                }
                Stored::Generation(number, phase, generation) => {
                    snapshot.generations.insert((number, phase), generation);
                }
            }
        }
        let of_format_1 = snapshot.newest().and_then(|(.., newest)| newest.starts.clone());
        for (stream, pin) in of_format_1.unwrap_or_default() {
            snapshot.starts.entry(stream).or_insert(pin);
        }
        snapshot
    }
}
