//! The table property in which a pipeline records its commits. This is part of the stored format.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use shardgate_api::{Error, Result};

use super::token::Token;
use crate::catalog::table::{Table, WAYS_ON};

const REMEMBERED_IDS: usize = 8;

/// The commits of each task.
#[derive(Default, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Marker(BTreeMap<u32, Commits>);

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Commits {
    count: u64,
    /// The latest ones, oldest first.
    ids: Vec<String>,
    /// The id and the sequence number of the last one's snapshot.
    snapshot: i64,
    sequence: i64,
}

/// What the marker says of a commit.
#[derive(Debug, PartialEq)]
pub(crate) enum Standing {
    Published,
    Unpublished,
    /// The task has made so many commits since that the id may have been dropped.
    Forgotten,
    /// The marker lacks commits that it had when this one was prepared.
    Ahead,
}

pub(super) fn property(owner: &str) -> String {
    format!("shardgate.commits.{owner}")
}

pub(crate) fn gone_back(table: &Table, owner: &str) -> Error {
    Error::fail(format!(
        "the table {} lacks commits that this pipeline has made. It was restored from older metadata, or \
         its property `{}` was removed. {WAYS_ON}",
        table.name,
        property(owner)
    ))
}

impl Marker {
    pub(crate) fn read(table: &Table, owner: &str) -> Result<Self> {
        let property = property(owner);
        table.property(&property).map_or(Ok(Self::default()), serde_json::from_str).map_err(
            |error| {
                Error::fail(format!(
                    "cannot read the property `{property}` of {}: {error}. Restore its value",
                    table.name
                ))
            },
        )
    }

    pub(crate) fn count(&self, task: u32) -> u64 {
        self.0.get(&task).map_or(0, |commits| commits.count)
    }

    /// `after` is the task's count when the commit was prepared.
    pub(crate) fn standing(&self, task: u32, after: u64, id: &str) -> Standing {
        let ids = self.0.get(&task).map_or(&[][..], |commits| &commits.ids);
        match self.count(task).checked_sub(after) {
            _ if ids.iter().any(|known| known == id) => Standing::Published,
            None => Standing::Ahead,
            Some(since) if since > ids.len() as u64 => Standing::Forgotten,
            Some(_) => Standing::Unpublished,
        }
    }

    /// The task's last snapshot, if the table was rolled back to before it.
    pub(crate) fn lost_snapshot(&self, table: &Table, task: u32) -> Option<i64> {
        let &Commits { snapshot, sequence, .. } = self.0.get(&task)?;
        let oldest = table.ancestry().find(|each| each.sequence_number() <= sequence);
        let is_lost = match oldest.or_else(|| table.ancestry().last()) {
            None => true,
            Some(oldest) if oldest.sequence_number() <= sequence => {
                oldest.snapshot_id() != snapshot
            }
            // The history in between has expired, or else the table's contents were replaced.
            Some(oldest) => {
                oldest.parent_snapshot_id().is_none()
                    && table.metadata.snapshot_by_id(snapshot).is_some()
            }
        };
        is_lost.then_some(snapshot)
    }

    /// Fails if the table was rolled back to before the task's last snapshot, unless that is `accepted`.
    pub(crate) fn refuse_rollback(
        &self,
        table: &Table,
        task: u32,
        accepted: Option<i64>,
    ) -> Result<()> {
        match self.lost_snapshot(table, task) {
            Some(lost) if Some(lost) != accepted => Err(Error::fail(format!(
                "the table {} was rolled back or replaced, so it lacks rows that this pipeline has written. \
                 Make the snapshot {lost} or a later one current again. Or else: {WAYS_ON}",
                table.name
            ))),
            _ => Ok(()),
        }
    }

    /// Records that the snapshot with this id and sequence number publishes `token`.
    pub(super) fn add(&mut self, token: &Token, snapshot: i64, sequence: i64) {
        let commits = self.0.entry(token.task).or_default();
        commits.count += 1;
        commits.ids.push(token.id.clone());
        commits.ids.drain(..commits.ids.len().saturating_sub(REMEMBERED_IDS));
        (commits.snapshot, commits.sequence) = (snapshot, sequence);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_commit_is_unpublished_only_if_the_marker_proves_that() {
        let stored = r#"{"0":{"count":10,"ids":["i","j"],"snapshot":1,"sequence":1}}"#;
        let marker: Marker = serde_json::from_str(stored).unwrap();
        assert_eq!(marker.standing(0, 9, "j"), Standing::Published);
        assert_eq!(marker.standing(0, 10, "k"), Standing::Unpublished);
        assert_eq!(marker.standing(0, 8, "of a rival"), Standing::Unpublished);
        assert_eq!(marker.standing(0, 7, "h"), Standing::Forgotten);
        assert_eq!(marker.standing(0, 11, "l"), Standing::Ahead);
        assert_eq!(marker.standing(1, 0, "a"), Standing::Unpublished);
    }
}
