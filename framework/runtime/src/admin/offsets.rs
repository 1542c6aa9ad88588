//! Shows and edits a pipeline's offsets.
//!
//! An edit is committed with a generation in which no task runs, after every task was fenced and
//! the checkpoints were read again. So it is neither overwritten nor based on a stale position.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use serde_json::Value;
use shardgate_api::{Entry, Error, ErrorKind, Holder, Result, Split, SplitId, Start, Timestamp};
pub use shardgate_api::{Offset, Place};
use tracing::warn;

use crate::Pipeline;
use crate::admin::offset_rules::Splits;
use crate::checkpoint::format::{
    Checkpoint, Phase, Prepared, REPLAY, ResolvedStart, Stage, Stored,
};
use crate::checkpoint::loader::Checkpoints;
use crate::protocol::generation::{Change, StillWanted};
use crate::protocol::separate_sink::publish;
use crate::state::loader::StateEntries;

/// What is done to the checkpoints of a pipeline that is halted.
pub enum Edit {
    /// The checkpoints stay as they are.
    Keep,
    /// The checkpoints count as current, although the history knows of later commits.
    Accept,
    /// The pipeline with this name takes over the checkpoints.
    RenameTo(String),
    /// The checkpoints are deleted, with the transforms' state, the stored starts and the stored end.
    Reset,
    /// These splits are moved.
    Move(Vec<Offset>),
    /// As `Reset`, and the streams then begin at these starts.
    Restart(Vec<Start<Value>>),
    /// A split is moved, if it is still read from `from`.
    Skip {
        /// The split, and the position after the record.
        to: Offset,
        /// The position before the record.
        from: Option<Value>,
        /// The record's time.
        at: Option<Timestamp>,
    },
    /// Streams that have no offsets get these.
    Import {
        /// The offsets.
        offsets: Vec<Offset>,
        /// By stream: where its other splits start, if not at their beginning.
        starts: BTreeMap<String, Value>,
    },
}

impl Edit {
    fn offsets(&self) -> &[Offset] {
        match self {
            Self::Move(offsets) | Self::Import { offsets, .. } => offsets,
            Self::Skip { to, .. } => std::slice::from_ref(to),
            Self::Keep | Self::Accept | Self::RenameTo(_) | Self::Reset | Self::Restart(_) => &[],
        }
    }

    fn is_reset(&self) -> bool {
        matches!(self, Self::Reset | Self::Restart(_))
    }

    /// Whether the operator has chosen where the whole pipeline goes on, whatever it did before.
    fn overrules_history(&self, checkpoints: &Checkpoints) -> bool {
        match self {
            Self::Accept | Self::Reset | Self::Restart(_) | Self::Import { .. } => true,
            Self::Move(_) => checkpoints.newest().is_none(),
            Self::Keep | Self::RenameTo(_) | Self::Skip { .. } => false,
        }
    }
}

const CHECKS_AT_ONCE: usize = 16;

/// What an edit needs to know from the source.
#[derive(Default)]
struct SourceInfo {
    listing: Vec<Split>,
    /// By stream: the pipeline's `start` setting. A stored start repeats it, so that the setting does
    /// not look edited.
    settings: BTreeMap<String, String>,
}

/// What an edit stores, beside the deletions of a reset.
struct Plan {
    splits: Splits,
    pins: BTreeMap<String, ResolvedStart>,
}

impl Pipeline {
    /// The offsets of all splits that have one. It disturbs no task.
    pub async fn offsets(&self) -> Result<Vec<Offset>> {
        let splits = self.observe_splits().await?.splits.into_iter();
        let offsets = splits.filter_map(|(split, checkpoint)| {
            let place = if checkpoint.stage == Stage::Ended {
                Place::End
            } else {
                Place::At(checkpoint.position?)
            };
            Some(Offset { split, place })
        });
        Ok(offsets.collect())
    }

    /// Checks `edit` as [`halt`](Self::halt) would, without changing anything.
    pub async fn try_out(&self, edit: &Edit) -> Result<()> {
        self.validate(edit, &Checkpoints::observe(&*self.store).await?).await.map(drop)
    }

    /// Fences all tasks until the pipeline is next run, and applies `edit` atomically. An error of the
    /// kind `Reject` means that the edit is invalid.
    pub async fn halt(&self, edit: &Edit, still_wanted: &StillWanted) -> Result<()> {
        if !matches!(edit, Edit::Keep | Edit::RenameTo(_)) {
            self.store.set_up().await?;
        }
        let past = self.history.recall().await?;
        let mut change = Change::claim(self).await?;
        // No task can be running, and a generation would hide that the checkpoints are missing.
        if matches!(edit, Edit::Keep) && change.checkpoints.newest().is_none() {
            return Ok(());
        }
        change.finish_unfinished().await?;
        let answers = self.validate(edit, &change.checkpoints).await?;
        still_wanted().await?;

        // If this change is interrupted, the next worker completes it without the edit.
        let mut halted = self.generation(None);
        let overrules_history = edit.overrules_history(&change.checkpoints);
        halted.renamed_to = match edit {
            Edit::RenameTo(name) => Some(name.clone()),
            _ => change.checkpoints.newest().and_then(|(.., newest)| newest.renamed_to.clone()),
        };
        // An empty store has no task to fence. It gets its first generation together with the edit,
        // since a generation without offsets would let the pipeline start afresh.
        let announced = match change.checkpoints.newest() {
            Some(_) => Some(change.announce(&halted, Vec::new()).await?),
            None => None,
        };
        if overrules_history || matches!(edit, Edit::RenameTo(_)) {
            self.store.fence(Holder::Replay).await?;
        }
        let mut change = Change::claim(self).await?;
        if change.checkpoints.newest().map(|(number, phase, _)| (number, phase))
            != announced.map(|number| (number, Phase::Changing))
        {
            return Err(Error::retry("someone else has changed the pipeline meanwhile"));
        }

        let Checkpoints { splits: stored, starts, prepared, .. } = &change.checkpoints;
        let Plan { splits, pins } = self.plan(edit, &change.checkpoints, &answers)?;
        let (mut entries, mut stateless): (Vec<_>, BTreeSet<_>) = Default::default();
        if edit.is_reset() {
            entries.extend(stored.keys().map(Stored::deletion));
            entries.extend(change.checkpoints.end.as_ref().map(|_| Stored::end_deletion()));
            stateless.extend(stored.keys().cloned());
        }
        for (id, checkpoint) in splits {
            stateless.extend((!checkpoint.has_state).then(|| id.clone()));
            entries.push(Stored::Split(id, checkpoint).encode());
        }
        entries.extend(
            self.publish_rest(prepared, edit.is_reset() || matches!(edit, Edit::Accept)).await?,
        );
        if !stateless.is_empty() {
            let (mut log, mut keys) = (StateEntries::new(change.log.replay()), BTreeSet::new());
            while let Some((key, entry)) = log.next().await? {
                match entry.value {
                    Some(_) if stateless.contains(&key.split) => keys.insert(entry.key),
                    _ => keys.remove(&entry.key),
                };
            }
            entries.extend(keys.into_iter().map(|key| Entry::new(key, None)));
        }
        let dropped = starts.keys().filter(|stream| !pins.contains_key(*stream));
        entries.extend(dropped.map(|stream| Stored::start_deletion(stream)));
        let changed = pins.into_iter().filter(|(stream, pin)| starts.get(stream) != Some(pin));
        entries.extend(changed.map(|(stream, pin)| Stored::Start(stream, pin).encode()));
        if overrules_history {
            entries.extend(self.overrule_history(&past, &change.checkpoints));
            halted.renamed_to = None;
        }
        if announced.is_none() {
            entries.push(Stored::Generation(1, Phase::Changing, halted.clone()).encode());
        }
        change.complete(announced.unwrap_or(1), halted, entries).await
    }

    /// Asks the source what `edit` needs, and refuses it unless it fits `checkpoints` and the source.
    async fn validate(&self, edit: &Edit, checkpoints: &Checkpoints) -> Result<SourceInfo> {
        if matches!(edit, Edit::Accept) && checkpoints.newest().is_none() {
            return Err(Error::reject(
                "there are no checkpoints to accept. Use `offsets import` or `offsets reset`",
            ));
        }
        let pins_starts = matches!(edit, Edit::Restart(_) | Edit::Import { .. });
        let needs_listing = |offset: &Offset| {
            offset.place == Place::End || !checkpoints.splits.contains_key(&offset.split)
        };
        let mut answers = SourceInfo::default();
        if pins_starts || edit.offsets().iter().any(needs_listing) {
            answers.listing = self.source.splits().await?;
        }
        if pins_starts {
            let streams: BTreeSet<_> =
                answers.listing.iter().map(|split| &*split.id.stream).collect();
            let starts = self.source.starts(&Vec::from_iter(streams)).await?.into_iter();
            answers.settings = starts.map(|start| (start.stream, start.setting)).collect();
        }
        let moved = self.plan(edit, checkpoints, &answers)?.splits.into_iter();
        let check = async |(id, checkpoint): (SplitId, Checkpoint)| match checkpoint.position {
            Some(position) if checkpoint.stage == Stage::Open => {
                self.source.check_position(&id, position).await.map_err(|error| error.context(&id))
            }
            _ => Ok(()),
        };
        let checks: Vec<_> = moved.map(|split| check(split).boxed()).collect();
        stream::iter(checks).buffered(CHECKS_AT_ONCE).try_collect::<()>().await.map(|()| answers)
    }

    fn plan(&self, edit: &Edit, checkpoints: &Checkpoints, answers: &SourceInfo) -> Result<Plan> {
        let mut splits = self.moved(edit.offsets(), &checkpoints.splits, &answers.listing)?;
        let mut pins = if edit.is_reset() { BTreeMap::new() } else { checkpoints.starts.clone() };
        // A source that names no start for a stream must not get one.
        let mut pin = |stream: &str, position, oldest| {
            let pin =
                |setting| ResolvedStart { setting, position, pinned_at: self.pin_time(), oldest };
            pins.extend(
                answers.settings.get(stream).cloned().map(pin).map(|pin| (stream.into(), pin)),
            );
        };
        match edit {
            Edit::Restart(starts) => {
                starts
                    .iter()
                    .for_each(|start| pin(&start.stream, start.position.clone(), start.oldest));
            }
            Edit::Skip { to, from, .. } if checkpoints.position(&to.split) != from.as_ref() => {
                return Err(Error::reject(format!("{} has moved meanwhile; look again", to.split)));
            }
            // An unknown age would reach the split's children, and look like a loss there.
            Edit::Skip { at: Some(at), .. } => {
                splits.values_mut().for_each(|split| split.read_through = Some(*at))
            }
            Edit::Import { starts, .. } => {
                let streams: BTreeSet<_> = splits
                    .keys()
                    .map(|id| &*id.stream)
                    .chain(starts.keys().map(String::as_str))
                    .collect();
                let has_begun = |(id, split): &(&SplitId, &Checkpoint)| {
                    streams.contains(&*id.stream)
                        && (split.position.is_some() || split.stage != Stage::Open)
                };
                if let Some((id, _)) = checkpoints.splits.iter().find(has_begun) {
                    return Err(Error::reject(format!(
                        "the pipeline already has an offset for {id}. To replace its offsets, first \
                         run `shardgate offsets reset {} --to start`",
                        self.history.arguments()
                    )));
                }
                streams
                    .into_iter()
                    .for_each(|stream| pin(stream, starts.get(stream).cloned(), None));
            }
            _ => {}
        }
        Ok(Plan { splits, pins })
    }

    /// Publishes all committed output, because the pipeline may never run again. Returns the deletions
    /// of its tokens. With `gives_up`, it also drops output that can never be published.
    async fn publish_rest(
        &self,
        prepared: &BTreeMap<(u32, u32), Prepared>,
        gives_up: bool,
    ) -> Result<Vec<Entry>> {
        let tokens: Vec<_> = prepared.values().map(|each| each.token.clone()).collect();
        match publish(&self.sink, &tokens).await {
            Ok(()) => {}
            Err(error) if !gives_up => {
                warn!(%error, "committed output stays hidden until the pipeline runs again");
                return Ok(Vec::new());
            }
            Err(_) => {
                for token in tokens.chunks(1) {
                    match publish(&self.sink, token).await {
                        Err(error) if error.kind() == ErrorKind::Fail => {
                            warn!(%error, "giving up committed output")
                        }
                        other => other.map_err(|error| {
                            error.context("committed output must be published first")
                        })?,
                    }
                }
            }
        }
        // An edit that gives up has fenced the replay. Otherwise a running replay may have stored new
        // tokens by now.
        let fenced = prepared.keys().filter(|(task, _)| gives_up || *task != REPLAY);
        Ok(fenced.map(|place| Stored::unprepared(*place)).collect())
    }
}
