//! Keeps a pipeline from running on checkpoints that are missing, or older than its output.
//!
//! A store cannot prove by itself that it has lost nothing. So two facts are kept outside it, in a
//! [`History`]: that the pipeline has run, and an epoch that each task has committed. Every commit
//! raises its task's epoch. The history is read before a claim, so the load after that claim must
//! show at least those epochs. The history may lag behind the commits, which weakens the check but
//! raises no false alarm.

use std::collections::BTreeMap;

use shardgate_api::{AnySink, Entry, Error, Result, async_trait};

use crate::Pipeline;
use crate::checkpoint::format::{LastWriter, Stored};
use crate::checkpoint::loader::Checkpoints;
use crate::protocol::generation::check_scope;

/// What the history knows of a pipeline.
#[derive(Clone, Debug, Default)]
pub struct Past {
    /// The location of its checkpoints, if it has run.
    pub store: Option<String>,
    /// By task: an epoch that is known to be committed.
    pub epochs: BTreeMap<u32, u64>,
}

/// The record of a pipeline's runs, which is kept apart from its checkpoints.
#[async_trait]
pub trait History: Send + Sync {
    /// Returns what the history knows at this moment.
    async fn recall(&self) -> Result<Past>;

    /// A pipeline that had the same source and sink, and no longer runs.
    async fn predecessor(&self) -> Result<Option<String>> {
        Ok(None)
    }

    /// Whether the pipeline `name` is meant to run at the same time as this one.
    fn runs_beside(&self, name: &str) -> bool {
        let _ = name;
        false
    }

    /// Durably records that the pipeline has a generation. No task delivers before this has succeeded.
    async fn record_run(&self) -> Result<()> {
        Ok(())
    }

    /// Notes that `task` has committed `epoch`. It must not block.
    fn record_commit(&self, task: u32, epoch: u64) {
        let _ = (task, epoch);
    }

    /// Stores the commits that were noted. A worker does that in the background, and a command at its end.
    async fn flush(&self) {}

    /// The names that the pipeline had before its `renamed_from`.
    async fn earlier_names(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// The arguments that select this pipeline in a `shardgate offsets` command.
    fn arguments(&self) -> String {
        "PIPELINE_FILE".into()
    }
}

/// The history of a pipeline whose checkpoints are not meant to last.
pub struct NoHistory;

#[async_trait]
impl History for NoHistory {
    async fn recall(&self) -> Result<Past> {
        Ok(Past::default())
    }
}

impl Pipeline {
    /// Fails as the pipeline would fail to start, if that is because of its history. It disturbs no task.
    pub async fn check_history(&self) -> Result<()> {
        let past = self.history.recall().await?;
        // Reading the checkpoints writes a claim, which a check of a new pipeline should not.
        if past.store.is_none()
            && self.former.is_none()
            && self.history.predecessor().await?.is_none()
        {
            return Ok(());
        }
        let checkpoints = Checkpoints::observe(&*self.store).await?;
        if let Some(former) = self.decide_start(&past, &checkpoints).await? {
            let past = former.history.recall().await?;
            self.check_former(former, &past, &Checkpoints::observe(&*former.store).await?).await?;
        }
        match checkpoints.newest() {
            Some((.., newest)) if self.matches(newest) => self.check_expansion(newest),
            _ => Ok(()),
        }
    }

    /// Fails unless the pipeline may run on `checkpoints`, which was loaded after `past` was recalled.
    /// Returns the pipeline whose checkpoints it must first take over, if any.
    pub(crate) async fn decide_start(
        &self,
        past: &Past,
        checkpoints: &Checkpoints,
    ) -> Result<Option<&Self>> {
        let former = self.former.as_deref();
        if let Some((.., newest)) = checkpoints.newest() {
            return match (&newest.renamed_to, former) {
                (None, Some(former)) if !self.matches(newest) && former.is_in_use().await? => {
                    Err(Error::fail(format!(
                        "`renamed_from` names `{}`, but this name has checkpoints of its own from an \
                         earlier run. To go on from those, remove the key. Or choose a name that was \
                         never used",
                        former.name
                    )))
                }
                (None, _) => self.check_epochs(past, checkpoints).await.map(|()| None),
                (Some(new), Some(former)) if former.name == *new || former.is_in_use().await? => {
                    Ok(Some(former))
                }
                (Some(new), _) => Err(Error::fail(format!(
                    "the pipeline was renamed to `{new}`, which has taken over its offsets. To take \
                     them back, add `renamed_from: {new}`. {}",
                    self.ways_to_start_anew()
                ))),
            };
        }
        if past.store.is_some() || !checkpoints.splits.is_empty() {
            return Err(self.checkpoints_missing(past));
        }
        if former.is_some() {
            return Ok(former);
        }
        match self.history.predecessor().await? {
            Some(old) => Err(Error::fail(format!(
                "the pipeline `{old}` had the same source and sink, and is not set to run beside this \
                 one. Starting afresh would repeat or skip records. If it was renamed, add \
                 `renamed_from: {old}`, which carries over its offsets and state. If both are meant to \
                 run, put their files into one folder. {}",
                self.ways_to_start_anew()
            ))),
            None => Ok(None),
        }
    }

    /// Fails unless a replay may run on `checkpoints`. They record which dead letters were replayed, so
    /// missing or old checkpoints would replay those a second time.
    pub(crate) async fn check_replay(&self, past: &Past, checkpoints: &Checkpoints) -> Result<()> {
        check_scope(self, checkpoints)?;
        match self.decide_start(past, checkpoints).await? {
            Some(_) => Err(Error::fail("the renamed pipeline must run once before a replay")),
            None => Ok(()),
        }
    }

    fn checkpoints_missing(&self, past: &Past) -> Error {
        let now = self.store.location();
        let place = match past.store.as_deref() {
            Some(before) if before != now => format!(". They were in {before}, and {now} has none"),
            _ if now.is_empty() => String::new(),
            _ => format!(" from {now}"),
        };
        Error::fail(format!(
            "the pipeline has run before, but its checkpoints are missing{place}. Starting afresh \
             would repeat or skip records. To go on where it stopped, restore them or name the old \
             store again. {}",
            self.ways_to_start_anew()
        ))
    }

    /// Fails if the store lacks a commit that is known to have been made.
    pub(crate) async fn check_epochs(&self, past: &Past, checkpoints: &Checkpoints) -> Result<()> {
        let task_with_lost_commit = |checkpoints: &Checkpoints| {
            past.epochs.keys().find(|task| self.lacks_commit(**task, past, checkpoints))
        };
        if task_with_lost_commit(checkpoints).is_none() {
            return Ok(());
        }
        // Another task may have committed after our claim, and compaction may then have removed its
        // older epoch before the load came to it. A load after a new claim shows the newer one.
        let Some(task) = task_with_lost_commit(&Checkpoints::observe(&*self.store).await?) else {
            return Err(Error::retry("the checkpoints were compacted while they were loaded"));
        };
        let (name, arguments) = (&self.name, self.history.arguments());
        Err(Error::fail(format!(
            "the checkpoints have gone back in time: they lack commits that task {task} has made, as \
             after a restore, a failover or a copy. Going on would repeat records. Restore the newest \
             checkpoints. Or accept the repeats: shardgate stop {name}; shardgate offsets accept \
             {arguments}; shardgate resume {name}"
        )))
    }

    fn lacks_commit(&self, task: u32, past: &Past, checkpoints: &Checkpoints) -> bool {
        self.counts_commits() && checkpoints.epochs.get(&task) < past.epochs.get(&task)
    }

    /// Whether commits raise an epoch. That is unnecessary if a restore takes the output back together
    /// with the checkpoints.
    pub(crate) fn counts_commits(&self) -> bool {
        !matches!(&self.sink, AnySink::Transactional(sink) if sink.is_restored_as_a_whole())
    }

    /// The entries that make an operator's edit the newest point in the pipeline's history. Their
    /// epochs come from the clock, so they exceed even the epochs that a worker has not recorded yet.
    pub(crate) fn overrule_history(&self, past: &Past, checkpoints: &Checkpoints) -> Vec<Entry> {
        if !self.counts_commits() {
            return Vec::new();
        }
        let now = (self.clock)().as_microsecond().unsigned_abs();
        let mut epochs: BTreeMap<_, _> = (0..self.tasks).map(|task| (task, now)).collect();
        for (task, epoch) in past.epochs.iter().chain(&checkpoints.epochs) {
            let highest = epochs.entry(*task).or_insert(now);
            *highest = (*highest).max(*epoch);
        }
        let entry = |(task, epoch)| Stored::Writer(task, LastWriter { epoch, sink: None }).encode();
        epochs.into_iter().map(entry).collect()
    }

    fn ways_to_start_anew(&self) -> String {
        let (name, arguments) = (&self.name, self.history.arguments());
        format!(
            "Otherwise run `shardgate stop {name}`, then `shardgate offsets import {arguments} --from \
             FILE` to go on from an export or `shardgate offsets reset {arguments} --to start` to \
             start afresh, and then `shardgate resume {name}`"
        )
    }
}
