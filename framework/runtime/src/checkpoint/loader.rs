//! Loads all checkpoints of a pipeline, as of a claim.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::Value;
use shardgate_api::{
    CheckpointLog, CheckpointStore, Entry, Error, Holder, LogEvent, Result, SplitId,
};
use tokio::time::{Instant, timeout};
use tracing::{info, warn};

use crate::checkpoint::format::state::is_state;
use crate::checkpoint::format::{
    Bookmark, Checkpoint, FOREIGN_ENTRY, Generation, Phase, Prepared, REPLAY, ResolvedEnd,
    ResolvedStart, Skip, Stored, interest, skip,
};

/// A load fails after this long without progress. A silent store never counts as an empty one.
pub(crate) const GIVE_UP_AFTER: Duration = Duration::from_secs(30);
const STALLED_AFTER: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct Checkpoints {
    pub splits: BTreeMap<SplitId, Checkpoint>,
    /// By stream.
    pub starts: BTreeMap<String, ResolvedStart>,
    pub end: Option<ResolvedEnd>,
    pub generations: BTreeMap<(u32, Phase), Generation>,
    /// By task: the epoch of its last commit.
    pub epochs: BTreeMap<u32, u64>,
    /// By task: the state of a separate sink's writer.
    pub sink_states: BTreeMap<u32, Value>,
    /// By task and index: output that is committed, and may not be published.
    pub prepared: BTreeMap<(u32, u32), Prepared>,
    pub bookmarks: BTreeMap<String, Bookmark>,
}

impl Checkpoints {
    pub(crate) fn newest(&self) -> Option<(u32, Phase, &Generation)> {
        let (&(number, phase), generation) = self.generations.last_key_value()?;
        Some((number, phase, generation))
    }

    /// Loads the committed checkpoints without fencing any task or creating the store.
    pub(crate) async fn observe(store: &dyn CheckpointStore) -> Result<Self> {
        if !store.exists().await? {
            return Ok(Self::default());
        }
        Loader::load(&mut *store.claim(Holder::Observer).await?.log).await
    }

    /// Adds the splits that only an `earlier` load has, unless an edit may have deleted them since.
    pub(crate) fn with_splits_of(mut self, earlier: Self) -> Self {
        if self.generations.keys().last() == earlier.generations.keys().last() {
            self.splits = earlier.splits.into_iter().chain(self.splits).collect();
        }
        self
    }

    /// Whether it has a generation, and no other name has taken it over.
    pub(crate) fn is_in_use(&self) -> bool {
        self.newest().is_some_and(|(.., newest)| newest.renamed_to.is_none())
    }

    /// The epoch of the next writer of `task`.
    pub(crate) fn next_epoch(&self, task: u32) -> u64 {
        self.epochs.get(&task).map_or(1, |last| last.saturating_add(1))
    }

    /// The tokens of committed output that must be published before `task` writes. They include those
    /// of all tasks of earlier generations, because any of those may have owned this task's splits.
    /// If a row can replace another, a replay's output and the tasks' must keep their order too.
    pub(crate) fn tokens_to_publish(&self, task: u32, replaces: bool) -> Vec<Value> {
        let generation = self.newest().map_or(0, |(number, ..)| number);
        let found = self.prepared.iter().filter(|((owner, _), output)| {
            let has_replay = *owner == REPLAY || task == REPLAY;
            *owner == task || if has_replay { replaces } else { output.generation < generation }
        });
        found.map(|(_, output)| output.token.clone()).collect()
    }

    /// The split's own position, or else its stream's start.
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
    pub(crate) fn max_tasks(&self) -> u32 {
        self.generations.values().map(|generation| generation.tasks).max().unwrap_or(0)
    }
}

/// Reads a log up to its claim. Only the newest value of each key is parsed, so writing a valid value
/// fixes a damaged entry.
pub(crate) struct Loader {
    newest: BTreeMap<Vec<u8>, Vec<u8>>,
    heard: Instant,
    has_foreign: bool,
    is_complete: bool,
}

impl Loader {
    /// `log` must not have been read yet.
    pub(crate) fn new(log: &mut dyn CheckpointLog) -> Self {
        log.set_filter(interest);
        Self::empty()
    }

    /// A loader without a log, which is given its entries with [`note`](Self::note).
    pub(crate) fn empty() -> Self {
        Self {
            newest: BTreeMap::new(),
            heard: Instant::now(),
            has_foreign: false,
            is_complete: false,
        }
    }

    pub(crate) async fn load(log: &mut dyn CheckpointLog) -> Result<Checkpoints> {
        Self::new(log).complete(log).await
    }

    /// Reads the rest of the log up to the claim.
    pub(crate) async fn complete(mut self, log: &mut dyn CheckpointLog) -> Result<Checkpoints> {
        while !self.is_complete {
            self.advance(log).await?;
        }
        self.finish()
    }

    /// Reads on. Returns true when the claim is reached, and false when the log stalls.
    pub(crate) async fn advance(&mut self, log: &mut dyn CheckpointLog) -> Result<bool> {
        loop {
            match timeout(STALLED_AFTER, log.next()).await {
                Ok(event) => match event? {
                    LogEvent::Loaded => {
                        self.is_complete = true;
                        return Ok(true);
                    }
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

    pub(crate) fn note(&mut self, Entry { key, value, .. }: Entry) {
        let skipped = value.as_ref().and_then(|value| skip(&key, value));
        if skipped == Some(Skip::Foreign) && !std::mem::replace(&mut self.has_foreign, true) {
            warn!("{FOREIGN_ENTRY}");
        }
        match value.filter(|_| skipped.is_none()) {
            Some(value) => self.newest.insert(key, value),
            None => self.newest.remove(&key),
        };
    }

    /// The valid entries that were read so far. They are incomplete, so no task may resume from them.
    pub(crate) fn partial(&self) -> Checkpoints {
        self.decoded().flatten().collect()
    }

    pub(crate) fn finish(self) -> Result<Checkpoints> {
        let checkpoints = self.decoded().collect::<Result<Checkpoints>>()?;
        // The unknown entries may be our own, if a copy of the store has changed the encoding of their
        // keys.
        if self.has_foreign && checkpoints.generations.is_empty() {
            return Err(Error::fail(
                "the checkpoint store holds only entries that Shardgate cannot have written. Nothing \
                 was reset. If it was copied or restored, copy it again with its keys unchanged. If \
                 the pipeline has never run, delete the store or choose another",
            ));
        }
        Ok(checkpoints)
    }

    fn decoded(&self) -> impl Iterator<Item = Result<Stored>> {
        self.newest.iter().map(|(key, value)| Stored::decode(key, value))
    }
}

impl FromIterator<Stored> for Checkpoints {
    fn from_iter<I: IntoIterator<Item = Stored>>(entries: I) -> Self {
        let mut checkpoints = Self::default();
        for entry in entries {
            match entry {
                Stored::Split(id, checkpoint) => {
                    checkpoints.splits.insert(id, checkpoint);
                }
                Stored::Start(stream, pin) => {
                    checkpoints.starts.insert(stream, pin);
                }
                Stored::End(end) => checkpoints.end = Some(end),
                Stored::Replay(shelf, bookmark) => {
                    checkpoints.bookmarks.insert(shelf, bookmark);
                }
                Stored::Writer(task, writer) => {
                    checkpoints.epochs.insert(task, writer.epoch);
                    checkpoints.sink_states.extend(writer.sink.map(|state| (task, state)));
                }
                Stored::Prepared(place, prepared) => {
                    checkpoints.prepared.insert(place, prepared);
                }
                Stored::Generation(number, phase, generation) => {
                    checkpoints.generations.insert((number, phase), generation);
                }
            }
        }
        let of_format_1 = checkpoints.newest().and_then(|(.., newest)| newest.starts.clone());
        for (stream, pin) in of_format_1.unwrap_or_default() {
            checkpoints.starts.entry(stream).or_insert(pin);
        }
        checkpoints
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(generation: u32, positions: &[(&str, u32)]) -> Checkpoints {
        let splits = positions.iter().map(|&(name, position)| {
            let checkpoint =
                Checkpoint { position: Some(position.into()), ..Checkpoint::new(0, Vec::new()) };
            Stored::Split(SplitId::new("stream", name), checkpoint)
        });
        let stored = r#"{"definition":"a","tasks":1,"fencing_scope":""}"#;
        let newest =
            Stored::Generation(generation, Phase::Ready, serde_json::from_str(stored).unwrap());
        splits.chain([newest]).collect()
    }

    #[test]
    fn an_earlier_load_adds_the_splits_that_a_later_one_lacks_unless_an_edit_came_between() {
        let earlier = || load(1, &[("a", 1), ("b", 1)]);
        let merged = load(1, &[("b", 2), ("c", 2)]).with_splits_of(earlier());
        assert_eq!(merged.splits, load(1, &[("a", 1), ("b", 2), ("c", 2)]).splits);
        assert!(load(2, &[]).with_splits_of(earlier()).splits.is_empty());
    }
}
