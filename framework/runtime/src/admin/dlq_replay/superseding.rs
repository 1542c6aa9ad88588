//! Finds the dead letters that a later record of their key has overtaken.
//!
//! This matters where a record replaces the last of its key, as in an upsert or a compacted topic. The
//! destination cannot say which record it has, and shows nothing at all of a deleted row. So the source
//! is read again from the oldest dead letter on, through today's transforms, as are its split's descendants.
//!
//! Tasks go on meanwhile. A replay therefore catches up once more after it has written, and before it
//! commits. A record that arrives even later reaches the destination after the replay's own. That does not
//! hold for a sink that publishes after its commit, so there the tasks must be stopped.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures_util::{FutureExt, StreamExt, stream};
use serde_json::Value;
use shardgate_api::{Error, Record, Result, SplitId};

use super::load_record::LoadedRecord;
use crate::Pipeline;
use crate::admin::source_scan::{Order, SourceScanner};
use crate::protocol::lineage::sibling;

const SPLITS_AT_ONCE: usize = 8;

/// What names a row or an entry in the destination.
pub(super) type Key = Vec<u8>;

/// An output's source record, and its index among that record's outputs.
type Place = (Order, usize);

/// An output that replaces what its key has.
#[derive(Clone)]
pub(super) struct Replacement {
    pub key: Key,
    value_hash: u64,
    topic: Option<Arc<str>>,
    /// Whether it replaces every key of its topic.
    is_truncate: bool,
}

pub(super) enum Verdict {
    Newest,
    Superseded,
    /// The source cannot tell, for this reason.
    Unknown(String),
    /// The dead letter was written after the source was read.
    TooNew,
}

/// What is known of one key in one split.
#[derive(Default)]
struct KeyHistory {
    /// The outputs of waiting dead letters: each one's value, and its index once the source has shown it.
    letters: BTreeMap<Order, Vec<(u64, Option<usize>)>>,
    /// For each record that has such dead letters: how many of its outputs match none of them.
    unmatched: BTreeMap<Order, usize>,
    /// The last output that is no waiting dead letter's.
    in_source: Option<Place>,
    /// The last dead letter that this replay has written.
    replayed: Option<Place>,
}

type Keys = HashMap<Key, BTreeMap<SplitId, KeyHistory>>;

type Truncations = BTreeMap<Option<Arc<str>>, BTreeMap<SplitId, Place>>;

#[derive(Default)]
struct Scan {
    /// Where it may begin: at the record before each of these positions. Emptied once it has begun.
    beginnings: BTreeMap<Order, Value>,
    position: Option<Value>,
    /// The first record that the source gave.
    first: Option<Order>,
    has_ended: bool,
    failure: Option<Error>,
}

pub(super) struct Superseding<'a> {
    pipeline: &'a Pipeline,
    keys: Mutex<Keys>,
    /// The last truncation of each topic in each split.
    truncations: Mutex<Truncations>,
    scans: BTreeMap<SplitId, Scan>,
    /// For each split that has dead letters.
    descendants: BTreeMap<SplitId, BTreeSet<SplitId>>,
}

impl Pipeline {
    /// For each record, what it replaces.
    pub(super) async fn replacements(
        &self,
        records: &[Record],
    ) -> Result<Vec<Option<Replacement>>> {
        let replacement = |(key, record): (Option<Key>, &Record)| {
            let mut hasher = DefaultHasher::new();
            record.value.hash(&mut hasher);
            let (topic, is_truncate) = (record.topic.clone(), record.annotations.is_truncate());
            Some(Replacement { key: key?, value_hash: hasher.finish(), topic, is_truncate })
        };
        Ok(self
            .sink
            .replaced_keys(records)
            .await?
            .into_iter()
            .zip(records)
            .map(replacement)
            .collect())
    }

    /// What each output of a record replaces, if the record passes the transforms alone.
    pub(super) async fn replacements_of(
        &self,
        split: &SplitId,
        record: &Record,
        made_by: Option<usize>,
    ) -> Result<Vec<Option<Replacement>>> {
        if !self.sink.may_replace() {
            return Ok(Vec::new());
        }
        let (mut chain, mut cursor) = (self.chain_for(split).await?, None);
        chain.expect(record);
        chain.retry_after_fetches(|chain| chain.feed_after(record.clone(), made_by)).await?;
        while chain.retry_after_fetches(|chain| chain.drain(&mut cursor)).await? {}
        self.replacements(&chain.take(split).0.records).await
    }
}

impl<'a> Superseding<'a> {
    pub(super) fn new(pipeline: &'a Pipeline) -> Self {
        Self {
            pipeline,
            keys: Mutex::default(),
            truncations: Mutex::default(),
            scans: BTreeMap::new(),
            descendants: BTreeMap::new(),
        }
    }

    pub(super) fn is_needed(&self) -> bool {
        !self.scans.is_empty()
    }

    /// Adds a waiting dead letter. All must be added before the first [`catch_up`](Self::catch_up).
    pub(super) async fn add(&mut self, letter: &LoadedRecord) -> Result<()> {
        let LoadedRecord { split, record, made_by, position } = letter;
        let (Some(order), Some(position)) = (Order::of(&record.origin), position) else {
            return Ok(());
        };
        let outputs = self.pipeline.replacements_of(split, record, *made_by).await?;
        for Replacement { key, value_hash, .. } in outputs.into_iter().flatten() {
            let scan = self.scans.entry(split.clone()).or_default();
            scan.beginnings.insert(order.clone(), position.clone());
            self.descendants.entry(split.clone()).or_default();
            let mut keys = self.keys();
            let seen = keys.entry(key).or_default().entry(split.clone()).or_default();
            seen.letters.entry(order.clone()).or_default().push((value_hash, None));
        }
        Ok(())
    }

    /// Reads all that the source has by now.
    pub(super) async fn catch_up(&mut self) -> Result<()> {
        self.find_descendants().await;
        let mut scans = std::mem::take(&mut self.scans);
        let open = scans.iter_mut().filter(|(_, scan)| !scan.has_ended && scan.failure.is_none());
        let reads: Vec<_> = open.map(|(split, scan)| self.read(split, scan).boxed()).collect();
        let results: Vec<_> = stream::iter(reads).buffer_unordered(SPLITS_AT_ONCE).collect().await;
        self.scans = scans;
        results.into_iter().collect()
    }

    async fn find_descendants(&mut self) {
        let listing = match self.pipeline.source.splits().await {
            Ok(listing) => listing,
            Err(error) => {
                return self.scans.values_mut().for_each(|scan| scan.failure = Some(error.clone()));
            }
        };
        let mut children = BTreeMap::<SplitId, Vec<&SplitId>>::new();
        for split in &listing {
            for parent in &split.parents {
                children.entry(sibling(&split.id, parent)).or_default().push(&split.id);
            }
        }
        for (split, descendants) in &mut self.descendants {
            let mut open: Vec<_> = descendants.iter().chain([split]).cloned().collect();
            while let Some(parent) = open.pop() {
                for &child in children.get(&parent).into_iter().flatten() {
                    if descendants.insert(child.clone()) {
                        open.push(child.clone());
                        // All of it follows the dead letter, so it is read from its beginning.
                        self.scans.entry(child.clone()).or_default().beginnings.clear();
                    }
                }
            }
        }
    }

    /// A failure of the source is kept in `scan`. Any other is returned.
    async fn read(&self, split: &SplitId, scan: &mut Scan) -> Result<()> {
        let beginnings = Vec::from_iter(std::mem::take(&mut scan.beginnings).into_values());
        if !beginnings.is_empty() {
            scan.position = Some(self.oldest_kept(split, beginnings).await);
        }
        let repeats_last = scan.first.is_none() && scan.position.is_some();
        let mut reader =
            SourceScanner::new(self.pipeline, split, scan.position.clone(), repeats_last);
        loop {
            let batch = match reader.next().await {
                Ok(Some(batch)) => batch,
                Ok(None) => break,
                Err(error) => {
                    scan.failure = Some(error);
                    break;
                }
            };
            for record in &batch.records {
                let Some(order) = Order::of(&record.origin) else { continue };
                let outputs = self.pipeline.replacements_of(split, record, None).await?;
                self.note(split, &order, outputs);
                scan.first.get_or_insert(order);
            }
        }
        (scan.position, scan.has_ended) = (reader.position, reader.has_ended);
        Ok(())
    }

    /// The first of `positions` at which the source can still be opened, or else the last.
    async fn oldest_kept(&self, split: &SplitId, mut positions: Vec<Value>) -> Value {
        let (mut low, mut high, mut tried) = (0, positions.len() - 1, 0);
        while low < high {
            let mut reader =
                SourceScanner::new(self.pipeline, split, Some(positions[tried].clone()), true);
            match reader.next().await {
                Ok(_) => high = tried,
                Err(_) => low = tried + 1,
            }
            tried = low.midpoint(high);
        }
        positions.swap_remove(low)
    }

    fn note(&self, split: &SplitId, order: &Order, outputs: Vec<Option<Replacement>>) {
        let mut keys = self.keys();
        for (index, output) in outputs.into_iter().enumerate() {
            let Some(Replacement { key, value_hash, topic, is_truncate }) = output else {
                continue;
            };
            if is_truncate {
                let place = (order.clone(), index);
                self.truncations().entry(topic).or_default().insert(split.clone(), place);
            }
            let Some(splits) = keys.get_mut(&key) else { continue };
            let seen = splits.entry(split.clone()).or_default();
            let mut letters = seen.letters.get_mut(order).into_iter().flatten();
            match letters.find(|(hash, _)| *hash == value_hash) {
                Some((_, own_index)) => *own_index = Some(index),
                None => {
                    seen.in_source = Some((order.clone(), index));
                    if seen.letters.contains_key(order) {
                        *seen.unmatched.entry(order.clone()).or_default() += 1;
                    }
                }
            }
        }
    }

    /// Whether `output`, of the dead letter at `order` in `split`, may be written.
    pub(super) fn judge(
        &self,
        split: &SplitId,
        order: Option<&Order>,
        output: &Replacement,
    ) -> Verdict {
        let Some(order) = order else {
            return Verdict::Unknown("it has no place in the source".into());
        };
        let Some(place) = self.place_of(split, order, output) else { return Verdict::TooNew };
        if self.is_overtaken(split, &place, output, true) {
            return Verdict::Superseded;
        }
        if place.1 == usize::MAX && self.has_unknown_siblings(split, order, &output.key) {
            return Verdict::Unknown(
                "its record has several pieces with that key, and none is the same as before"
                    .into(),
            );
        }
        let family = self.descendants.get(split).into_iter().flatten().chain([split]);
        if let Some(error) = family.filter_map(|each| self.scans.get(each)?.failure.as_ref()).next()
        {
            return Verdict::Unknown(format!("the source cannot be read again: {error}"));
        }
        match self.scans.get(split).and_then(|scan| scan.first.as_ref()) {
            Some(first) if first <= order => Verdict::Newest,
            _ => Verdict::Unknown("the source no longer has the records that followed it".into()),
        }
    }

    /// Notes that the sink has taken `output`.
    pub(super) fn note_written(&self, split: &SplitId, order: &Order, output: &Replacement) {
        let place = self.place_of(split, order, output);
        let mut keys = self.keys();
        if let Some(seen) = keys.get_mut(&output.key).and_then(|splits| splits.get_mut(split)) {
            seen.replayed = seen.replayed.take().max(place);
        }
    }

    /// Whether the source has by now shown a later record than `output`, which was written.
    pub(super) fn was_overtaken(
        &self,
        split: &SplitId,
        order: &Order,
        output: &Replacement,
    ) -> bool {
        self.place_of(split, order, output)
            .is_some_and(|place| self.is_overtaken(split, &place, output, false))
    }

    /// Whether the record at `order` has more outputs with `key` than its waiting dead letters account for.
    fn has_unknown_siblings(&self, split: &SplitId, order: &Order, key: &Key) -> bool {
        let keys = self.keys();
        keys.get(key).and_then(|splits| splits.get(split)).is_some_and(|seen| {
            let letters = seen.letters.get(order).into_iter().flatten();
            let not_found = letters.filter(|(_, index)| index.is_none()).count();
            seen.unmatched.get(order).is_some_and(|unmatched| *unmatched > not_found)
        })
    }

    /// An output that the source has not shown counts as the last of its record.
    fn place_of(&self, split: &SplitId, order: &Order, output: &Replacement) -> Option<Place> {
        let keys = self.keys();
        let letters = keys.get(&output.key)?.get(split)?.letters.get(order)?;
        let index =
            letters.iter().find(|(hash, _)| *hash == output.value_hash).and_then(|own| own.1);
        Some((order.clone(), index.unwrap_or(usize::MAX)))
    }

    fn is_overtaken(
        &self,
        split: &SplitId,
        place: &Place,
        output: &Replacement,
        counts_replayed: bool,
    ) -> bool {
        let is_later = |other: &SplitId, last: &Place| {
            if other == split {
                last > place
            } else {
                self.descendants.get(split).is_some_and(|later| later.contains(other))
            }
        };
        let (keys, truncations) = (self.keys(), self.truncations());
        let is_replaced = keys.get(&output.key).into_iter().flatten().any(|(other, seen)| {
            let replayed = seen.replayed.as_ref().filter(|_| counts_replayed);
            seen.in_source.as_ref().max(replayed).is_some_and(|last| is_later(other, last))
        });
        let mut truncations = truncations.get(&output.topic).into_iter().flatten();
        is_replaced || truncations.any(|(other, last)| is_later(other, last))
    }

    fn truncations(&self) -> MutexGuard<'_, Truncations> {
        self.truncations.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn keys(&self) -> MutexGuard<'_, Keys> {
        self.keys.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
