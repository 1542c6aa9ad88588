//! Expires the oldest snapshots of the main branch, and deletes the files that only they have used.

use std::collections::HashSet;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use iceberg::spec::{
    MAIN_BRANCH, Manifest, ManifestFile, ManifestStatus, Operation, SnapshotRef, SnapshotRetention,
};
use shardgate_api::{Error, Result, Timestamp};
use tracing::warn;

use super::snapshot::manifests_of;
use crate::catalog::table::Table;
use crate::sink::MAX_CONCURRENT_CALLS;
use crate::storage::Files;

/// The property that marks a table that Shardgate has created.
pub(crate) const CREATED_PROPERTY: &str = "shardgate.created";

const DEFAULT_AGE: Duration = Duration::from_hours(1);
const DEFAULT_KEEP: usize = 100;

/// One commit expires at least and at most this many snapshots.
const MIN_EXPIRED: usize = 10;
const MAX_EXPIRED: usize = 100;

/// With more snapshots than this in other branches and tags, manifests are left for a removal of orphans.
const MAX_OTHER_SNAPSHOTS: usize = 200;

/// The `expire_snapshots` key.
pub(crate) struct Retention {
    pub is_enabled: Option<bool>,
    pub after: Option<Duration>,
    pub keep: Option<usize>,
}

impl Retention {
    pub(crate) fn applies_to(&self, table: &Table) -> bool {
        self.is_enabled.unwrap_or(table.property(CREATED_PROPERTY) == Some("true"))
            && table.property("gc.enabled").is_none_or(|value| value.eq_ignore_ascii_case("true"))
    }

    /// The snapshots that the next commit should remove, oldest first.
    pub(super) fn expired(&self, table: &Table) -> Vec<SnapshotRef> {
        let (branch_keep, branch_age) =
            match table.refs.get(MAIN_BRANCH).map(|main| &main.retention) {
                Some(SnapshotRetention::Branch {
                    min_snapshots_to_keep,
                    max_snapshot_age_ms,
                    ..
                }) => (min_snapshots_to_keep.map(i64::from), *max_snapshot_age_ms),
                _ => (None, None),
            };
        let setting = |own: Option<i64>, name| {
            own.or_else(|| table.property(name)?.parse().ok())
                .map(|number| number.max(1).unsigned_abs())
        };
        let keep = self.keep.or(setting(branch_keep, "history.expire.min-snapshots-to-keep")
            .map(|count| count as usize));
        let age =
            self.after.or(setting(branch_age, "history.expire.max-snapshot-age-ms")
                .map(Duration::from_millis));
        let age = i64::try_from(age.unwrap_or(DEFAULT_AGE).as_millis()).unwrap_or(i64::MAX);
        let cutoff = Timestamp::now().as_millisecond().saturating_sub(age);

        let named: HashSet<_> =
            table.refs.values().map(|reference| reference.snapshot_id).collect();
        let shared = ancestors_of_branches(table);
        let ancestry: Vec<_> = table.ancestry().skip(keep.unwrap_or(DEFAULT_KEEP)).collect();
        let old =
            ancestry.into_iter().rev().take_while(|snapshot| snapshot.timestamp_ms() < cutoff);
        let unused = old.filter(|old| {
            !named.contains(&old.snapshot_id()) && !shared.contains(&old.snapshot_id())
        });
        let expired: Vec<_> = unused.take(MAX_EXPIRED).cloned().collect();
        if expired.len() >= MIN_EXPIRED && self.applies_to(table) { expired } else { Vec::new() }
    }
}

/// The history of the branches other than the main one.
fn ancestors_of_branches(table: &Table) -> HashSet<i64> {
    let mut ids = HashSet::new();
    for (_, branch) in
        table.refs.iter().filter(|(name, each)| each.is_branch() && *name != MAIN_BRANCH)
    {
        let mut next = table.metadata.snapshot_by_id(branch.snapshot_id);
        while let Some(snapshot) = next.filter(|snapshot| ids.insert(snapshot.snapshot_id())) {
            next = snapshot.parent_snapshot_id().and_then(|id| table.metadata.snapshot_by_id(id));
        }
    }
    ids
}

/// `table` is the result of the commit that has removed `expired`. Files that stay do no harm to readers.
pub(super) async fn remove_files(files: Files<'_>, table: &Table, expired: &[SnapshotRef]) {
    let is_gone = |old: &SnapshotRef| table.metadata.snapshot_by_id(old.snapshot_id()).is_none();
    if expired.is_empty() || !expired.iter().all(is_gone) {
        return;
    }
    let remove = async {
        let unused = unused_files(files, table, expired).await?;
        let deletions: Vec<_> = unused.iter().map(|url| files.delete(url)).collect();
        stream::iter(deletions).buffer_unordered(MAX_CONCURRENT_CALLS).try_collect::<()>().await
    };
    if let Err(error) = remove.await {
        warn!(%error, table = %table.name, "cannot delete the files of expired snapshots");
    }
}

async fn unused_files(
    files: Files<'_>,
    table: &Table,
    expired: &[SnapshotRef],
) -> Result<Vec<String>> {
    let mut unused: Vec<_> = expired.iter().map(|old| old.manifest_list().to_owned()).collect();
    let ancestry: Vec<_> = table.ancestry().collect();
    let on_main: HashSet<_> = ancestry.iter().map(|snapshot| snapshot.snapshot_id()).collect();
    let others: Vec<_> =
        table.metadata.snapshots().filter(|each| !on_main.contains(&each.snapshot_id())).collect();
    if others.len() > MAX_OTHER_SNAPSHOTS {
        return Ok(unused);
    }
    // A snapshot lists only its parent's manifests and new ones. So of the snapshots that follow the
    // expired ones, the oldest stands for all.
    let remaining = others.iter().chain(ancestry.last()).copied().collect();
    let mut seen: HashSet<_> =
        all_manifests(files, remaining).await?.into_iter().map(|each| each.manifest_path).collect();
    let is_in_table = |url: &str| {
        url.strip_prefix(table.metadata.location()).is_some_and(|rest| rest.starts_with('/'))
    };

    for manifest in all_manifests(files, expired.iter().collect()).await? {
        // A compaction records the files that it has replaced. Only snapshots before it can use those.
        // A file that any other operation has dropped may have been added again.
        let deleter = expired.iter().find(|old| {
            old.snapshot_id() == manifest.added_snapshot_id
                && old.summary().operation == Operation::Replace
        });
        let is_oldest = |deleter: &SnapshotRef| {
            let is_later = |kept: &&SnapshotRef| kept.sequence_number() > deleter.sequence_number();
            others.is_empty() && ancestry.last().is_some_and(is_later)
        };
        if manifest.has_deleted_files() && deleter.is_some_and(is_oldest) {
            unused.extend(
                replaced_files(files, &manifest).await?.into_iter().filter(|url| is_in_table(url)),
            );
        }
        if seen.insert(manifest.manifest_path.clone()) {
            unused.push(manifest.manifest_path);
        }
    }
    Ok(unused)
}

/// Each manifest of `snapshots`, once.
async fn all_manifests(
    files: Files<'_>,
    snapshots: Vec<&SnapshotRef>,
) -> Result<Vec<ManifestFile>> {
    let reads: Vec<_> =
        snapshots.into_iter().map(|snapshot| manifests_of(files, snapshot)).collect();
    let (mut lists, mut paths, mut all) =
        (stream::iter(reads).buffered(MAX_CONCURRENT_CALLS), HashSet::new(), Vec::new());
    while let Some(list) = lists.try_next().await? {
        all.extend(
            list.into_iter().filter(|manifest| paths.insert(manifest.manifest_path.clone())),
        );
    }
    Ok(all)
}

async fn replaced_files(files: Files<'_>, listed: &ManifestFile) -> Result<Vec<String>> {
    let (url, bytes) = (&listed.manifest_path, files.read(&listed.manifest_path).await?);
    let deleted = move || {
        let manifest = Manifest::parse_avro(&bytes)?;
        let deleted =
            manifest.entries().iter().filter(|entry| entry.status() == ManifestStatus::Deleted);
        iceberg::Result::Ok(deleted.map(|entry| entry.file_path().to_owned()).collect())
    };
    let deleted = tokio::task::spawn_blocking(deleted).await.map_err(Error::retry)?;
    deleted.map_err(|error| Error::retry(format!("cannot read {url}: {error}")))
}
