//! Merges the sink's small manifests, so that a table's manifest list stays short.
//!
//! Only manifests with a similar number of files are merged. So an entry is copied a few times in all,
//! however many commits follow. Other writers' manifests are left alone.

use std::collections::BTreeMap;

use futures_util::{StreamExt, TryStreamExt, stream};
use iceberg::spec::{Datum, FieldSummary, ManifestFile, UNASSIGNED_SEQUENCE_NUMBER};
use shardgate_api::{Error, Result};

use super::manifest::{Range, append_existing};
use crate::catalog::table::Table;
use crate::sink::MAX_CONCURRENT_CALLS;
use crate::storage::Files;

/// This many manifests of one size class are merged. The classes differ by the same factor.
const FAN_IN: u32 = 10;

/// The size limit of a merged manifest. One of over half that size is final.
const MAX_BYTES: i64 = 8 << 20;

/// See [`family`](super::manifest::family). `None` for a manifest of another writer.
fn family_of(manifest: &ManifestFile) -> Option<&str> {
    let (family, _) = manifest.manifest_path.rsplit_once('/')?.1.rsplit_once('-')?;
    family.starts_with("shardgate-").then_some(family)
}

fn file_count(manifest: &ManifestFile) -> u32 {
    manifest.added_files_count.unwrap_or(0) + manifest.existing_files_count.unwrap_or(0)
}

/// Replaces some of `manifests` with merged ones, and returns the URLs of those.
pub(super) async fn merge_small_manifests(
    files: Files<'_>,
    table: &Table,
    manifests: &mut Vec<ManifestFile>,
    snapshot_id: i64,
) -> Result<Vec<String>> {
    let mut classes = BTreeMap::<_, Vec<ManifestFile>>::new();
    for manifest in manifests.iter().filter(|manifest| manifest.manifest_length <= MAX_BYTES / 2) {
        if let Some(family) = family_of(manifest) {
            let class = (
                family.to_owned(),
                manifest.partition_spec_id,
                file_count(manifest).max(1).ilog(FAN_IN),
            );
            classes.entry(class).or_default().push(manifest.clone());
        }
    }
    let mut urls = Vec::new();
    for ((family, ..), mut group) in
        classes.into_iter().filter(|(_, group)| group.len() >= FAN_IN as usize)
    {
        // The newest one's header has the newest schema.
        group.sort_by_key(|manifest| std::cmp::Reverse(manifest.min_sequence_number));
        let mut bytes = 0;
        group.retain(|manifest| {
            bytes += manifest.manifest_length;
            bytes <= MAX_BYTES
        });
        let reads: Vec<_> =
            group.iter().map(|manifest| files.read(&manifest.manifest_path)).collect();
        let contents: Vec<_> =
            stream::iter(reads).buffered(MAX_CONCURRENT_CALLS).try_collect().await?;
        let mut merged = Vec::new();
        for (manifest, bytes) in group.iter().zip(contents) {
            append_existing(
                &mut merged,
                &bytes,
                manifest.added_snapshot_id,
                manifest.sequence_number,
            )
            .filter(|()| bytes.len() as i64 == manifest.manifest_length)
            .ok_or_else(|| {
                Error::retry(format!("the manifest {} is damaged", manifest.manifest_path))
            })?;
        }
        let rows = |each: &ManifestFile| {
            each.added_rows_count.unwrap_or(0) + each.existing_rows_count.unwrap_or(0)
        };
        let listed = ManifestFile {
            manifest_path: format!(
                "{}/{family}-{snapshot_id:016x}{}.avro",
                table.folder("metadata"),
                urls.len()
            ),
            manifest_length: merged.len() as i64,
            sequence_number: UNASSIGNED_SEQUENCE_NUMBER,
            min_sequence_number: group
                .iter()
                .map(|each| each.min_sequence_number)
                .min()
                .unwrap_or(0),
            added_snapshot_id: snapshot_id,
            added_files_count: Some(0),
            existing_files_count: Some(group.iter().map(file_count).sum()),
            added_rows_count: Some(0),
            existing_rows_count: Some(group.iter().map(rows).sum()),
            partitions: merged_partitions(table, &group),
            ..group[0].clone()
        };
        files.write(&listed.manifest_path, merged).await?;
        urls.push(listed.manifest_path.clone());
        manifests
            .retain(|manifest| group.iter().all(|old| old.manifest_path != manifest.manifest_path));
        manifests.push(listed);
    }
    Ok(urls)
}

/// Returns `None` if the ranges are unknown, as after a partition's column was dropped.
fn merged_partitions(table: &Table, group: &[ManifestFile]) -> Option<Vec<FieldSummary>> {
    let spec = table.metadata.partition_spec_by_id(group[0].partition_spec_id)?;
    let types = spec.partition_type(table.metadata.current_schema()).ok()?;
    let merge = |(index, field): (usize, &iceberg::spec::NestedFieldRef)| {
        let (kind, mut range) = (field.field_type.as_primitive_type()?, Range::default());
        for manifest in group {
            let summary = manifest.partitions.as_ref()?.get(index)?;
            range.has_null |= summary.contains_null;
            range.has_nan |= summary.contains_nan != Some(false);
            for bound in summary.lower_bound.iter().chain(&summary.upper_bound) {
                range.include(Some(Datum::try_from_bytes(bound, kind.clone()).ok()?));
            }
        }
        range.summary()
    };
    types.fields().iter().enumerate().map(merge).collect()
}
