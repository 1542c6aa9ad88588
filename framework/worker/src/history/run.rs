//! One entry of the history.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::files::short_digest;

/// Says that a pipeline has run with a store. Part of the stored format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Run {
    pub cluster: String,
    pub name: String,
    /// Where its checkpoints are, in words.
    pub store: String,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub sources: BTreeSet<String>,
    pub sink: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub renamed_from: Option<String>,
    /// By task: an epoch that it has committed.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub epochs: BTreeMap<u32, u64>,
}

impl Run {
    /// With its cluster and name, this tells it from other entries.
    pub(crate) fn store_digest(&self) -> String {
        short_digest(&self.store.as_str().into())
    }

    /// Whether it is a run of the pipeline that `now` describes, perhaps with another store.
    pub(super) fn is_of(&self, now: &Self) -> bool {
        let is_same_work = if self.cluster == now.cluster {
            self.store == now.store || !self.sources.is_disjoint(&now.sources)
        } else {
            self.has_ends_of(now)
        };
        self.name == now.name && is_same_work
    }

    /// Whether the two read a stream in common, and write to the same place.
    pub(super) fn has_ends_of(&self, other: &Self) -> bool {
        self.sink == other.sink && !self.sources.is_disjoint(&other.sources)
    }

    pub(super) fn raise(&mut self, epochs: &BTreeMap<u32, u64>) {
        for (task, epoch) in epochs {
            let known = self.epochs.entry(*task).or_default();
            *known = (*known).max(*epoch);
        }
    }
}
