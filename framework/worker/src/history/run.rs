//! One entry of the history.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::config::short_digest;

/// Records that a pipeline has run with a checkpoint store. Part of the stored format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Run {
    pub cluster: String,
    pub name: String,
    /// A human-readable location of the checkpoint store.
    pub store: String,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub sources: BTreeSet<String>,
    pub sink: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub renamed_from: Option<String>,
    /// For each task, an epoch that the task is known to have committed.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub epochs: BTreeMap<u32, u64>,
}

impl Run {
    /// Identifies the entry, together with `cluster` and `name`.
    pub(crate) fn store_digest(&self) -> String {
        short_digest(&self.store.as_str().into())
    }

    /// Whether this is a run of the pipeline that `now` describes, possibly with another store.
    pub(super) fn is_of(&self, now: &Self) -> bool {
        let is_same_work = if self.cluster == now.cluster {
            self.store == now.store || !self.sources.is_disjoint(&now.sources)
        } else {
            self.has_same_source_and_sink(now)
        };
        self.name == now.name && is_same_work
    }

    /// Whether both runs read a common stream and write to the same destination.
    pub(super) fn has_same_source_and_sink(&self, other: &Self) -> bool {
        self.sink == other.sink && !self.sources.is_disjoint(&other.sources)
    }

    pub(super) fn raise(&mut self, epochs: &BTreeMap<u32, u64>) {
        for (task, epoch) in epochs {
            let known = self.epochs.entry(*task).or_default();
            *known = (*known).max(*epoch);
        }
    }
}
