//! Reads the source again up to the committed positions, and runs it through the transforms.
//!
//! `shardgate verify` compares the result with the sink. Nothing here claims, writes or commits.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use metrics::Gauge;
use serde_json::Value;
use shardgate_api::{
    Batch, Budget, Entry, Error, Origin, Record, Result, Split, SplitId, Timestamp,
};

use crate::admin::source_scan::{Order, SourceScanner};
use crate::checkpoint::format::Stage;
use crate::checkpoint::format::state::is_state;
use crate::checkpoint::loader::{Checkpoints, Loader};
use crate::protocol::lineage::sibling;
use crate::state::split_state::{State, Usage};
use crate::transform::chain::{Chain, Job, TurnEnd};
use crate::{Letters, Pipeline};

const SPLITS_AT_ONCE: usize = 1024;

/// Timestamps in a split are only roughly in order, so it is read this far past the range.
const READ_PAST_RANGE: Duration = Duration::from_mins(10);

/// The timestamps of the records to compare. It includes `from`, and excludes `to`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TimeRange {
    /// `None` is the pipeline's start.
    pub from: Option<Timestamp>,
    /// `None` is the committed positions.
    pub to: Option<Timestamp>,
}

impl TimeRange {
    /// Whether the range has neither limit.
    pub fn is_whole(self) -> bool {
        self == Self::default()
    }

    /// Whether a record with this timestamp is in the range.
    pub fn contains(self, millis: Option<i64>) -> bool {
        self.from.is_none_or(|from| millis >= Some(from.as_millisecond()))
            && self.to.is_none_or(|to| millis < Some(to.as_millisecond()))
    }
}

/// Collects the committed entries of a checkpoint store, oldest first.
pub struct CommittedEntries(Loader);

impl Default for CommittedEntries {
    fn default() -> Self {
        Self(Loader::empty())
    }
}

impl CommittedEntries {
    /// Adds the store's next entry.
    pub fn add(&mut self, key: &[u8], value: Option<&[u8]>) {
        if !is_state(key) && !key.starts_with(br#"["claim","#) {
            self.0.note(Entry::new(key.to_vec(), value.map(<[u8]>::to_vec)));
        }
    }

    /// Fails unless the entries are those of a pipeline that has run under this name.
    pub fn finish(self) -> Result<Committed> {
        let checkpoints = self.0.finish()?;
        if !checkpoints.is_in_use() {
            return Err(Error::fail(
                "the pipeline has no checkpoints. Check its `name` and the worker file's `cluster`",
            ));
        }
        // Parents come before their children.
        let (mut splits, mut waves, mut placed) = (Vec::new(), Vec::new(), BTreeMap::new());
        let mut waiting: Vec<_> = checkpoints.splits.iter().collect();
        while !waiting.is_empty() {
            let is_placed = |id| placed.contains_key(&id) || !checkpoints.splits.contains_key(&id);
            let ready: Vec<_> = waiting
                .extract_if(.., |(id, split)| {
                    split.parents.iter().all(|name| is_placed(sibling(id, name)))
                })
                .collect();
            if ready.is_empty() {
                return Err(Error::fail("the stored splits are each other's parents"));
            }
            waves.push(splits.len()..splits.len() + ready.len());
            for (id, split) in ready {
                let parents =
                    split.parents.iter().filter_map(|name| placed.get(&sibling(id, name)));
                splits.push((id.clone(), parents.copied().collect()));
                placed.insert(id.clone(), splits.len() - 1);
            }
        }
        Ok(Committed { checkpoints, splits, waves })
    }
}

/// How far a pipeline had come at one moment.
pub struct Committed {
    checkpoints: Checkpoints,
    /// Each stored split, with the indexes of its parents. Those are lower than its own.
    pub splits: Vec<(SplitId, Vec<usize>)>,
    /// Ranges of `splits`. No split has a parent in its own wave or a later one.
    waves: Vec<std::ops::Range<usize>>,
}

impl Committed {
    /// Whether the pipeline has an end, and a split that it has yet to read up to there.
    pub fn is_unfinished_backfill(&self) -> bool {
        let Some(end) = &self.checkpoints.end else { return false };
        let has_ended = |id| self.checkpoints.splits[id].stage == Stage::Ended;
        self.splits.iter().any(|(id, parents)| {
            !has_ended(id)
                && self.checkpoints.splits[id].finished_at != Some(end.time)
                && parents.iter().all(|parent| has_ended(&self.splits[*parent].0))
        })
    }

    /// Whether the pipeline has ever run with another definition, or had its offsets edited.
    pub fn was_changed(&self, pipeline: &Pipeline) -> bool {
        let mut generations = self.checkpoints.generations.values();
        generations.any(|each| each.definition.as_ref() != Some(&pipeline.definition))
    }
}

/// One result of reading the source again.
pub enum RereadEvent<'a> {
    /// A record for the sink.
    Output(&'a Record),
    /// The source or a transform rejects the record at this origin.
    Rejected(&'a Origin),
}

/// What was read again.
pub struct Reread {
    /// For each split: its first and its last record that were read.
    read: Vec<Option<RangeInclusive<Order>>>,
    /// The source may have lost records with timestamps up to this, in milliseconds.
    pub expired_through: Option<i64>,
    /// Whether a split is known to have lost its oldest records, at a time that is not known.
    pub is_trimmed: bool,
    /// Whether the results depend on earlier records.
    pub has_state: bool,
}

impl Reread {
    /// Whether the record at `origin` lies in the part of the split that was read.
    pub fn covers(&self, split: usize, origin: &Origin) -> bool {
        self.read[split]
            .as_ref()
            .zip(Order::of(origin))
            .is_some_and(|(all, one)| all.contains(&one))
    }
}

type Visit<'a> = dyn FnMut(usize, RereadEvent<'_>) -> Result<()> + 'a;

/// The second read of all splits.
struct Rereader<'a, 'v> {
    pipeline: &'a Pipeline,
    committed: &'a Committed,
    range: TimeRange,
    listing: BTreeMap<SplitId, Split>,
    /// By stream: the position at the beginning of the range, if that is where to open its splits.
    openings: BTreeMap<String, Value>,
    has_state: bool,
    budget: Budget,
    usage: Usage,
    visit: RefCell<&'a mut Visit<'v>>,
    result: RefCell<Reread>,
}

impl Pipeline {
    /// The dead letters, with the states that they had at `committed`.
    pub async fn letters_at(&self, committed: &Committed) -> Result<Letters> {
        self.letters_as_of(&committed.checkpoints).await
    }

    /// Fails if a second run of the transforms can give other results than the first.
    pub fn check_repeatable(&self) -> Result<()> {
        let is_repeatable = |step: &&crate::Step| {
            step.transform.is_repeatable()
                && step.when.as_ref().is_none_or(|when| when.predicate.is_repeatable())
        };
        match self.transforms.iter().find(|step| !is_repeatable(step)) {
            Some(step) => Err(Error::fail(format!(
                "{step} depends on the clock, so its output cannot be computed again"
            ))),
            None => Ok(()),
        }
    }

    /// Calls `visit` with the index of a split and each of its results in `range`, in the split's
    /// order. `at_range` is this pipeline with `range.from` as its start. Pages take about `memory`
    /// bytes. Fails if the results cannot be known.
    pub async fn reread(
        &self,
        committed: &Committed,
        range: TimeRange,
        at_range: Option<&Self>,
        memory: usize,
        visit: &mut Visit<'_>,
    ) -> Result<Reread> {
        let has_state = self.transforms.iter().any(|step| step.transform.is_stateful());
        let mut openings = BTreeMap::new();
        // State depends on all earlier records.
        if let Some(at_range) = at_range.filter(|_| !has_state) {
            let starts = at_range.source.starts(&[]).await?.into_iter();
            openings.extend(starts.filter_map(|start| Some((start.stream, start.position?))));
        }
        let listing = self.source.splits().await?.into_iter();
        // Ended parents keep their state until their children have copied it.
        let state_limit = self.state_limit.saturating_mul(2 * self.tasks as usize);
        let rereader = Rereader {
            pipeline: self,
            committed,
            range,
            listing: listing.map(|split| (split.id.clone(), split)).collect(),
            openings,
            has_state,
            budget: Budget::new(memory),
            usage: Usage::new(state_limit, Gauge::noop()),
            visit: RefCell::new(visit),
            result: RefCell::new(Reread {
                read: vec![None; committed.splits.len()],
                expired_through: None,
                is_trimmed: false,
                has_state,
            }),
        };
        rereader.read_all().await?;
        Ok(rereader.result.into_inner())
    }
}

impl Rereader<'_, '_> {
    async fn read_all(&self) -> Result<()> {
        let Committed { splits, waves, .. } = self.committed;
        let retentions: BTreeMap<_, _> = (self.listing.values())
            .filter_map(|split| Some((&split.id.stream, split.retention?)))
            .collect();
        for (id, _) in splits {
            self.check_kept(id, retentions.get(&id.stream).copied())?;
        }
        let (all, mut chains) = (0..splits.len(), BTreeMap::new());
        for wave in if self.has_state { waves } else { std::slice::from_ref(&all) } {
            let reads = stream::iter(wave.clone()).map(async |index| {
                let chain = self.read_split(index, &chains).await;
                let chain = chain.map_err(|error| error.context(&splits[index].0))?;
                Ok::<_, Error>(chain.filter(|_| self.has_state).map(|chain| (index, chain)))
            });
            let read: Vec<_> = reads.buffer_unordered(SPLITS_AT_ONCE).try_collect().await?;
            chains.extend(read.into_iter().flatten());
            let needed: BTreeSet<_> = splits[wave.end..].iter().flat_map(|(_, all)| all).collect();
            chains.retain(|index, _| needed.contains(index));
        }
        for retention in retentions.into_values() {
            let horizon = Timestamp::now().checked_sub(retention).unwrap_or_default();
            self.note_expiry(horizon.as_millisecond());
        }
        Ok(())
    }

    fn note_expiry(&self, millis: i64) {
        let through = &mut self.result.borrow_mut().expired_through;
        *through = Some(millis).max(*through);
    }

    /// The time from which the split's records must still exist.
    fn needed_since(&self, id: &SplitId) -> Option<Timestamp> {
        let start = self.committed.checkpoints.starts.get(&*id.stream);
        match self.range.from.filter(|_| !self.has_state) {
            Some(from) => Some(from).max(start.and_then(|start| start.oldest)),
            None => start.map(|start| start.pinned_at),
        }
    }

    /// Fails if the source is known to lack records that are needed.
    fn check_kept(&self, id: &SplitId, retention: Option<Duration>) -> Result<()> {
        let (since, checkpoint) = (self.needed_since(id), &self.committed.checkpoints.splits[id]);
        let Some(retention) = retention else {
            let is_before_range = checkpoint.read_through.is_some_and(|time| Some(time) < since);
            if self.listing.contains_key(id) || is_before_range && self.range.from.is_some() {
                return Ok(());
            }
            return Err(Error::fail(format!(
                "the source no longer has {id}, which the pipeline has read"
            )));
        };
        let horizon = Timestamp::now().checked_sub(retention).unwrap_or_default();
        if since >= Some(horizon) {
            return Ok(());
        }
        let advice = match self.has_state {
            true => "The transforms' state depends on those records".to_owned(),
            false => format!("Pass a later start, such as --from {:.0}", horizon + retention / 24),
        };
        Err(Error::fail(format!(
            "the records of {} from before {horizon:.0} have expired. {advice}",
            self.pipeline.source_name(id)
        )))
    }

    fn is_before(&self, id: &SplitId, record: &Record, position: &Value) -> Result<bool> {
        self.pipeline.source.is_before(id, record, position).ok_or_else(|| {
            Error::fail(
                "the source cannot tell which of its records precede the committed position",
            )
        })
    }

    /// How many of the batch's records precede `position`. A rejected record counts as the last.
    fn count_before(&self, id: &SplitId, batch: &Batch<Value>, position: &Value) -> Result<usize> {
        let rejected = batch.rejected.as_ref().map(|rejected| &rejected.record);
        match rejected.or(batch.records.last()) {
            Some(last) if !self.is_before(id, last, position)? => Ok(batch
                .records
                .partition_point(|record| self.is_before(id, record, position).unwrap_or(false))),
            _ => Ok(batch.records.len() + rejected.iter().len()),
        }
    }

    /// Returns the split's chain, unless the source no longer has the split.
    async fn read_split(
        &self,
        index: usize,
        chains: &BTreeMap<usize, Chain>,
    ) -> Result<Option<Chain>> {
        let (pipeline, checkpoints) = (self.pipeline, &self.committed.checkpoints);
        let (id, parents) = &self.committed.splits[index];
        let Some(split) = self.listing.get(id) else { return Ok(None) };
        let mut state = State::new(pipeline.transforms.len(), self.usage.clone());
        for parent in parents.iter().filter_map(|parent| chains.get(parent)) {
            state.inherit(parent.state());
        }
        let mut chain = Chain::new(Arc::clone(&pipeline.transforms), true, state, None);
        chain.topic = Some(pipeline.topic_for(id).await?);
        chain.source_name = Some(pipeline.source_name(id));

        let checkpoint = &checkpoints.splits[id];
        let last = checkpoint.position.as_ref();
        if last.is_none() && checkpoint.stage == Stage::Open {
            return Ok(Some(chain));
        }
        let start = checkpoints.starts.get(&*id.stream).and_then(|start| start.position.as_ref());
        let opening = self.openings.get(&*id.stream);
        let mut scanner = SourceScanner::new(pipeline, id, opening.or(start).cloned(), false);
        scanner.budget = self.budget.clone();
        scanner.read_through = self.needed_since(id).filter(|_| split.retention.is_some());
        // A reader reports this time until it has passed it, even while it is at older records.
        let assumed = scanner.read_through;
        // The range may begin before the pipeline did.
        let mut skips_to = opening.and(start);
        let mut first_time = None;
        while let Some(mut batch) = scanner.next().await? {
            let mut count = batch.records.len() + batch.rejected.iter().len();
            first_time = first_time.or(batch.records.first().and_then(|first| first.timestamp));
            let kept = last.map_or(Ok(count), |last| self.count_before(id, &batch, last))?;
            let is_past_range =
                (batch.read_through.zip(self.range.to)).is_some_and(|(through, to)| {
                    through > to + READ_PAST_RANGE && Some(through) > assumed
                });
            let is_last =
                kept < count || is_past_range || last.is_some() && batch.position.as_ref() == last;
            if kept < count {
                batch.records.truncate(kept);
                (batch.rejected, count) = (None, kept);
            }
            if let Some(start) = skips_to {
                let skipped = self.count_before(id, &batch, start)?;
                batch.rejected.take_if(|_| skipped == count);
                batch.records.drain(..skipped.min(batch.records.len()));
                skips_to = skips_to.filter(|_| skipped == count);
            }
            self.transform(index, &mut chain, batch).await?;
            if is_last {
                break;
            }
        }
        drop(scanner);
        if pipeline.source.may_have_expired(id).await? {
            self.note_expiry(first_time.unwrap_or(i64::MAX));
            self.result.borrow_mut().is_trimmed = true;
        }
        Ok(Some(chain))
    }

    async fn transform(&self, index: usize, chain: &mut Chain, batch: Batch<Value>) -> Result<()> {
        let Batch { mut records, rejected, .. } = batch;
        let rejected = rejected.map(|rejected| rejected.record);
        self.note_read(
            index,
            records.first().or(rejected.as_ref()),
            rejected.as_ref().or(records.last()),
        );
        if (self.has_state || !self.range.is_whole())
            && records.iter().any(|each| each.timestamp.is_none())
        {
            return Err(Error::fail(
                "its records have no timestamps, which --from, --to and transforms with state need",
            ));
        }
        let visit = |event: RereadEvent<'_>| (self.visit.borrow_mut())(index, event);
        if let Some(record) = rejected.filter(|record| self.range.contains(record.timestamp)) {
            visit(RereadEvent::Rejected(&record.origin))?;
        }
        if self.pipeline.transforms.is_empty() {
            for record in records.iter_mut().filter(|each| self.range.contains(each.timestamp)) {
                record.topic = record.topic.take().or_else(|| chain.topic.clone());
                visit(RereadEvent::Output(record))?;
            }
            return Ok(());
        }

        let times = records.iter().map(|record| (record.origin.clone(), record.timestamp));
        let times: Vec<_> = times.filter(|_| !self.range.is_whole()).collect();
        let mut times = times.into_iter().peekable();
        let mut job = Job::feed(records);
        chain.read_at = std::time::Instant::now();
        loop {
            chain.set_wall_clock(Timestamp::now().as_millisecond());
            let (_, end) = job.run_turn(chain);
            let (output, _) = chain.take(&self.committed.splits[index].0);
            for record in &output.records {
                while times.next_if(|(origin, _)| *origin != record.origin).is_some() {}
                if times.peek().is_some_and(|(_, time)| *time != record.timestamp) {
                    return Err(Error::fail(
                        "the transforms change timestamps, so --from and --to cannot select the same \
                         records in the source and in the topics",
                    ));
                }
                if self.range.contains(record.timestamp) {
                    visit(RereadEvent::Output(record))?;
                }
            }
            for record in output.letters.iter().map(|letter| &letter.original.record) {
                if self.range.contains(record.timestamp) {
                    visit(RereadEvent::Rejected(&record.origin))?;
                }
            }
            match end {
                TurnEnd::Finished => return Ok(()),
                TurnEnd::BundleIsDue => tokio::task::yield_now().await,
                TurnEnd::Needs(fetch) => fetch.await?,
                TurnEnd::RecordFailed(_, error) | TurnEnd::TimerFailed(error) => return Err(error),
            }
        }
    }

    fn note_read(&self, index: usize, first: Option<&Record>, last: Option<&Record>) {
        let [Some(first), Some(last)] = [first, last].map(|record| Order::of(&record?.origin))
        else {
            return;
        };
        let read = &mut self.result.borrow_mut().read[index];
        *read = Some(read.take().map_or(first, |before| before.into_inner().0)..=last);
    }
}
