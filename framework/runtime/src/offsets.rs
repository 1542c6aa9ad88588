//! An operator's view of the checkpoints, and their edits.
//!
//! An edit is committed with a generation in which no task runs, after every task was fenced and
//! the checkpoints were read again. So it is neither overwritten nor based on a stale position.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::Value;
use shardgate_api::{Entry, Error, ErrorKind, Holder, Result, Split, SplitId, Timestamp};
use tracing::warn;

use crate::Pipeline;
use crate::destination::publish;
use crate::generation::{Authority, Change};
use crate::recall::next_state;
use crate::snapshot::{Loader, Snapshot};
use crate::stored::{Checkpoint, Generation, Phase, Prepared, Stage, Stored};

/// Where a split is read from.
#[derive(Clone, Debug, PartialEq)]
pub enum Place {
    /// Its stream's start, and without any state.
    Start,
    /// A position of the source's.
    At(Value),
    /// Nowhere: it has ended.
    End,
}

/// A split and its place.
#[derive(Clone, Debug, PartialEq)]
pub struct Offset {
    /// In an edit, its stream may also be named by its first label.
    pub split: SplitId,
    /// The place.
    pub place: Place,
}

/// What is done to the checkpoints of a pipeline that is halted.
pub enum Edit {
    /// Nothing.
    Keep,
    /// They are deleted, with the transforms' state and the pinned starts.
    Reset,
    /// These splits are moved.
    Move(Vec<Offset>),
}

type Splits = BTreeMap<SplitId, Checkpoint>;

impl Pipeline {
    /// The offsets of all splits that have one. It disturbs no task.
    pub async fn offsets(&self) -> Result<Vec<Offset>> {
        self.store.set_up().await?;
        let mut claim = self.store.claim(Holder::Observer).await?;
        let splits = Loader::load(&mut *claim.log).await?.splits.into_iter();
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

    /// Makes sure that no task commits until the pipeline is next run, and carries out `edit`, whole
    /// or not at all. An error of the kind `Reject` is a fault of the edit.
    pub async fn halt(&self, edit: &Edit, authority: &Authority) -> Result<()> {
        if !matches!(edit, Edit::Keep) {
            self.store.set_up().await?;
        }
        let mut change = Change::claim(self).await?;
        let mut listing = Vec::new();
        if let Edit::Move(offsets) = edit {
            if offsets.iter().any(|offset| {
                offset.place == Place::End || !change.snapshot.splits.contains_key(&offset.split)
            }) {
                listing = self.source.splits().await?;
            }
            self.moved(offsets, &change.snapshot.splits, &listing)?;
        }
        authority().await?;
        // Whoever finds this unfinished completes it without the edit, and so with the old starts.
        let mut halted = Generation {
            definition: None,
            tasks: self.tasks,
            fencing_scope: self.store.fencing_scope(),
            starts: change
                .snapshot
                .newest()
                .map(|(.., newest)| newest.starts.clone())
                .unwrap_or_default(),
        };
        let number = change.announce(&halted).await?;

        let mut change = Change::claim_as_it_is(self).await?;
        if change.snapshot.newest().map(|(number, phase, _)| (number, phase))
            != Some((number, Phase::Changing))
        {
            return Err(Error::retry("someone else has changed the pipeline meanwhile"));
        }
        let Snapshot { splits: stored, prepared, .. } = &change.snapshot;
        let (mut entries, mut stateless): (Vec<_>, BTreeSet<_>) = Default::default();
        match edit {
            Edit::Keep => {}
            Edit::Reset => {
                halted.starts.clear();
                entries.extend(stored.keys().map(Stored::deletion));
                stateless.extend(stored.keys().cloned());
            }
            Edit::Move(offsets) => {
                for (id, checkpoint) in self.moved(offsets, stored, &listing)? {
                    stateless.extend((!checkpoint.has_state).then(|| id.clone()));
                    entries.push(Stored::Split(id, checkpoint).encode());
                }
            }
        }
        entries.extend(self.publish_rest(prepared, matches!(edit, Edit::Reset)).await?);
        if !stateless.is_empty() {
            let (mut log, mut keys) = (change.log.replay(), BTreeSet::new());
            while let Some((key, entry)) = next_state(&mut *log).await? {
                match entry.value {
                    Some(_) if stateless.contains(&key.split) => keys.insert(entry.key),
                    _ => keys.remove(&entry.key),
                };
            }
            entries.extend(keys.into_iter().map(|key| Entry::new(key, None)));
        }
        change.complete(number, halted, entries).await
    }

    /// Publishes what is committed, since the pipeline may never run again. Returns the deletions
    /// of its tokens. A reset is also the way past output that can never be published.
    async fn publish_rest(
        &self,
        prepared: &BTreeMap<(u32, u32), Prepared>,
        is_reset: bool,
    ) -> Result<Vec<Entry>> {
        let tokens: Vec<_> = prepared.values().map(|each| each.token.clone()).collect();
        match publish(&self.sink, &tokens).await {
            Ok(()) => {}
            Err(error) if !is_reset => {
                warn!(%error, "committed output stays hidden until the pipeline runs again");
                return Ok(Vec::new());
            }
            Err(_) => {
                for token in tokens.chunks(1) {
                    match publish(&self.sink, token).await {
                        Err(error) if error.kind() == ErrorKind::Fail => {
                            warn!(%error, "the reset gives up committed output")
                        }
                        other => other.map_err(|error| {
                            error.context("committed output must be published first")
                        })?,
                    }
                }
            }
        }
        Ok(prepared.keys().map(|place| Stored::unprepared(*place)).collect())
    }

    /// The checkpoints that `offsets` change.
    fn moved(&self, offsets: &[Offset], stored: &Splits, listing: &[Split]) -> Result<Splits> {
        let mut all = stored.clone();
        for split in listing {
            all.entry(split.id.clone())
                .or_insert_with(|| Checkpoint::new(split.placement, split.parents.clone()));
        }
        let mut edited = BTreeSet::new();
        for Offset { split, place } in offsets {
            let id = self.resolve(split, &all)?;
            if let Place::At(position) = place {
                self.source.check_position(position).map_err(|error| error.context(&id))?;
            }
            // That a listing lacks it proves nothing: the listing may be older than the split.
            let is_child = |(other, split): (&SplitId, &Checkpoint)| {
                other.stream == id.stream && split.parents.contains(&id.name)
            };
            if *place == Place::End && all[&id].stage != Stage::Ended && !all.iter().any(is_child) {
                return Err(Error::reject(format!(
                    "{id} has no children, so its later records would never be read. Give it a position instead"
                )));
            }
            let checkpoint = all.get_mut(&id).expect("it was found there");
            *checkpoint = placed(checkpoint, place).map_err(|error| error.context(&id))?;
            if !edited.insert(id) {
                return Err(Error::reject(format!("{split} is named twice")));
            }
        }
        check_order(&all, &edited, !listing.is_empty())?;
        all.retain(|id, _| edited.contains(id));
        Ok(all)
    }

    fn resolve(&self, named: &SplitId, all: &Splits) -> Result<SplitId> {
        let is_meant = |id: &&SplitId| {
            id.name == named.name
                && (id.stream == named.stream
                    || self
                        .source
                        .label_values(id)
                        .first()
                        .is_some_and(|label| **label == *named.stream))
        };
        match &all.keys().filter(is_meant).collect::<Vec<_>>()[..] {
            [only] => Ok((*only).clone()),
            [] => Err(Error::reject(format!(
                "the source has no {}",
                named.to_string().escape_debug()
            ))),
            several => {
                let streams: Vec<_> = several.iter().map(|id| &*id.stream).collect();
                Err(Error::reject(format!(
                    "several streams have that name; write one of: {}",
                    streams.join(", ")
                )))
            }
        }
    }
}

fn placed(old: &Checkpoint, place: &Place) -> Result<Checkpoint> {
    let mut new = Checkpoint::new(old.placement, old.parents.clone());
    new.unlisted_parents.clone_from(&old.unlisted_parents);
    let with_state =
        Checkpoint { has_state: old.has_state, inherited: old.inherited, ..new.clone() };
    match place {
        Place::Start => Ok(new),
        Place::At(position) if old.position.as_ref() == Some(position) => Ok(old.clone()),
        // Its age is unknown, so the source must find out whether it has expired.
        Place::At(position) => Ok(Checkpoint {
            position: Some(position.clone()),
            read_through: Some(Timestamp::UNIX_EPOCH),
            ..with_state
        }),
        Place::End if old.stage == Stage::Ended => Ok(old.clone()),
        Place::End if old.has_state => Err(Error::reject(
            "its transforms' state may hold records, which are sent only when it ends by itself. \
             Move it to its last position instead",
        )),
        Place::End => {
            Ok(Checkpoint { stage: Stage::Ended, read_through: old.read_through, ..with_state })
        }
    }
}

/// G2: a split may have begun only if all of its parents have ended.
fn check_order(all: &Splits, edited: &BTreeSet<SplitId>, has_listing: bool) -> Result<()> {
    let begun = all.iter().filter(|(_, split)| {
        split.position.is_some() || split.stage != Stage::Open || split.inherited
    });
    for (child, checkpoint) in begun {
        for name in &checkpoint.parents {
            let parent = SplitId::new(Arc::clone(&child.stream), Arc::clone(name));
            let has_ended = match all.get(&parent) {
                Some(parent) => parent.stage == Stage::Ended,
                None => has_listing || checkpoint.unlisted_parents.contains(name),
            };
            if !has_ended && (edited.contains(child) || edited.contains(&parent)) {
                return Err(Error::reject(format!(
                    "this would break the order of records: {child} would have begun before its \
                     parent {name} has ended. In the same edit, end the parent, or reset the child"
                )));
            }
        }
    }
    Ok(())
}
