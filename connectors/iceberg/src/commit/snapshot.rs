//! Builds the request that adds a snapshot.

use std::collections::HashMap;

use iceberg::io::FileIO;
use iceberg::spec::{
    FormatVersion, MAIN_BRANCH, ManifestContentType, ManifestFile, ManifestList,
    ManifestListWriter, Operation, Snapshot, SnapshotRef, SnapshotReference, SnapshotRetention,
    Summary,
};
use iceberg::{TableRequirement, TableUpdate};
use shardgate_api::{Bytes, Error, Result, Timestamp};
use tracing::debug;

use super::marker::{self, Marker};
use super::merge::merge_small_manifests;
use super::token::{NewManifest, Token};
use crate::catalog::table::Table;
use crate::config::Settings;
use crate::storage::Files;

/// One attempt to add a snapshot on top of the table's current one.
pub(super) struct Attempt {
    pub requirements: Vec<TableRequirement>,
    pub updates: Vec<TableUpdate>,
    id: i64,
    sequence: i64,
    /// The files that only this attempt uses.
    files: Vec<String>,
}

impl Attempt {
    /// The tokens must have the same owner. The request also removes the snapshots in `expired`.
    pub(super) async fn prepare(
        settings: &Settings,
        table: &Table,
        tokens: &[&Token],
        expired: &[SnapshotRef],
    ) -> Result<Self> {
        let (files, metadata) = (settings.storage.files(&table.access), &table.metadata);
        let (id, sequence) = (fastrand::i64(1..), metadata.next_sequence_number());
        let parent = metadata.current_snapshot();
        let base = parent.filter(|_| !tokens.iter().any(|token| token.truncates));
        let mut kept = match base {
            Some(base) => manifests_of(files, base).await?,
            None => Vec::new(),
        };
        kept.retain(|manifest| manifest.has_added_files() || manifest.has_existing_files());
        let mut own_files = merge_small_manifests(files, table, &mut kept, id).await?;

        let new: Vec<_> = tokens.iter().flat_map(|token| &token.manifests).collect();
        let mut manifests: Vec<_> = new.iter().map(|manifest| manifest.listed(id)).collect();
        for deletes in
            manifests.iter_mut().filter(|each| each.content == ManifestContentType::Deletes)
        {
            deletes.partition_spec_id =
                table.unpartitioned_spec().unwrap_or(deletes.partition_spec_id);
        }
        manifests.append(&mut kept);
        let parent_id = parent.map(|parent| parent.snapshot_id());
        let list = encode_list(manifests, id, parent_id, sequence).await.map_err(Error::fail)?;
        let list_url = format!("{}/snap-{id}-{}.avro", table.folder("metadata"), tokens[0].id);
        files.write(&list_url, list).await?;
        own_files.push(list_url.clone());

        let mut marker = Marker::read(table, &tokens[0].owner)?;
        tokens.iter().for_each(|token| marker.add(token, id, sequence));
        let marker = (
            marker::property(&tokens[0].owner),
            serde_json::to_string(&marker).map_err(Error::fail)?,
        );
        let now = Timestamp::now().as_millisecond();
        let snapshot = Snapshot::builder()
            .with_snapshot_id(id)
            .with_parent_snapshot_id(parent_id)
            .with_sequence_number(sequence)
            .with_timestamp_ms(now.max(parent.map_or(0, |parent| parent.timestamp_ms())))
            .with_manifest_list(list_url)
            .with_summary(summary(tokens, &new, base))
            .with_schema_id(metadata.current_schema_id())
            .build();
        let retention = table
            .refs
            .get(MAIN_BRANCH)
            .map_or(SnapshotRetention::branch(None, None, None), |main| main.retention.clone());
        let mut updates = vec![
            TableUpdate::AddSnapshot { snapshot },
            TableUpdate::SetSnapshotRef {
                ref_name: MAIN_BRANCH.into(),
                reference: SnapshotReference::new(id, retention),
            },
            TableUpdate::SetProperties { updates: [marker].into() },
        ];
        // Catalogs on Iceberg 1.8 or older take only one id in each update.
        updates.extend(
            expired
                .iter()
                .map(|old| TableUpdate::RemoveSnapshots { snapshot_ids: vec![old.snapshot_id()] }),
        );
        let is_on_parent = TableRequirement::RefSnapshotIdMatch {
            r#ref: MAIN_BRANCH.into(),
            snapshot_id: parent_id,
        };
        Ok(Self {
            requirements: vec![table.is_same_table(), is_on_parent],
            updates,
            id,
            sequence,
            files: own_files,
        })
    }

    /// Deletes the attempt's files if another snapshot has taken its sequence number. Nothing else proves
    /// that the attempt has not succeeded and never will.
    pub(super) async fn remove_if_lost(self, settings: &Settings, table: &Table) {
        let is_winner = |other: &SnapshotRef| {
            other.sequence_number() == self.sequence && other.snapshot_id() != self.id
        };
        for file in self.files.iter().filter(|_| table.metadata.snapshots().any(is_winner)) {
            if let Err(error) = settings.storage.files(&table.access).delete(file).await {
                debug!(%error, "cannot delete a file of a commit that has lost a conflict");
            }
        }
    }
}

pub(super) async fn manifests_of(
    files: Files<'_>,
    snapshot: &Snapshot,
) -> Result<Vec<ManifestFile>> {
    let url = snapshot.manifest_list();
    let list = ManifestList::parse_with_version(&files.read(url).await?, FormatVersion::V2);
    let list = list.map_err(|error| Error::retry(format!("cannot read {url}: {error}")))?;
    Ok(list.consume_entries().into_iter().collect())
}

async fn encode_list(
    manifests: Vec<ManifestFile>,
    id: i64,
    parent: Option<i64>,
    sequence: i64,
) -> iceberg::Result<Bytes> {
    let output = FileIO::new_with_memory().new_output("list")?;
    let mut writer = ManifestListWriter::v2(output.writer().await?, id, parent, sequence);
    writer.add_manifests(manifests.into_iter())?;
    writer.close().await?;
    output.to_input_file().read().await
}

/// `base` is the snapshot whose files are kept.
fn summary(tokens: &[&Token], new: &[&NewManifest], base: Option<&SnapshotRef>) -> Summary {
    let sum = |deletes, amount: fn(&NewManifest) -> u64| -> u64 {
        new.iter()
            .filter(|manifest| manifest.deletes == deletes)
            .map(|manifest| amount(manifest))
            .sum()
    };
    let mut properties = HashMap::new();
    for (added, total, amount) in [
        ("added-data-files", "total-data-files", sum(false, |each| each.files.into())),
        ("added-records", "total-records", sum(false, |each| each.rows)),
        ("added-delete-files", "total-delete-files", sum(true, |each| each.files.into())),
        ("added-equality-deletes", "total-equality-deletes", sum(true, |each| each.rows)),
        ("added-position-deletes", "total-position-deletes", 0),
        ("added-files-size", "total-files-size", new.iter().map(|each| each.bytes).sum()),
    ] {
        let before = |base: &SnapshotRef| {
            base.summary().additional_properties.get(total)?.parse::<u64>().ok()
        };
        properties.extend(
            base.map_or(Some(0), before)
                .map(|before| (total.into(), before.saturating_add(amount).to_string())),
        );
        properties.extend((amount > 0).then(|| (added.into(), amount.to_string())));
    }
    let ids: Vec<_> = tokens.iter().map(|token| format!("{}:{}", token.task, token.id)).collect();
    properties.insert(marker::property(&tokens[0].owner), ids.join(","));
    let operation = match tokens.iter().all(|token| token.only_appends()) {
        true => Operation::Append,
        false if properties.contains_key("added-data-files") => Operation::Overwrite,
        false => Operation::Delete,
    };
    Summary { operation, additional_properties: properties }
}
