//! Checks an edit of offsets, and computes the checkpoints that result from it. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use shardgate_api::{Error, Result, Split, SplitId, Timestamp};

use crate::checkpoint::format::{Checkpoint, Stage};
use crate::{Offset, Pipeline, Place};

pub(crate) type Splits = BTreeMap<SplitId, Checkpoint>;

impl Pipeline {
    /// The checkpoints that `offsets` change.
    pub(crate) fn moved(
        &self,
        offsets: &[Offset],
        stored: &Splits,
        listing: &[Split],
    ) -> Result<Splits> {
        let mut all = stored.clone();
        for split in listing {
            all.entry(split.id.clone())
                .or_insert_with(|| Checkpoint::new(split.placement, split.parents.clone()));
        }
        let mut edited = BTreeSet::new();
        for Offset { split, place } in offsets {
            let id = self.resolve(split, &all)?;
            // A split that is missing from the listing may still exist, because the listing may be
            // older than the split.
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
    // The records from here on must replace what the destination has.
    new.version = old.version;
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
                     parent {name} has ended. Reset the child too. Or end the parent, if all of it is delivered"
                )));
            }
        }
    }
    Ok(())
}
