//! Describes a task's prepared files in one table. This is part of the stored format.

use iceberg::spec::{FieldSummary, ManifestContentType, ManifestFile, UNASSIGNED_SEQUENCE_NUMBER};
use serde::{Deserialize, Serialize};

use crate::catalog::name::TableName;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Token {
    pub table: TableName,
    pub uuid: String,
    /// The pipeline, as its marker names it.
    pub owner: String,
    pub task: u32,
    pub id: String,
    /// The task's number of commits in the marker, when this one was prepared.
    pub after: u64,
    /// A snapshot of the task that was rolled back, with the operator's consent.
    pub accepted_loss: Option<i64>,
    /// Whether all earlier rows are deleted.
    pub truncates: bool,
    pub manifests: Vec<NewManifest>,
    /// The URL of the commit's staging record.
    pub staging: String,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct NewManifest {
    pub path: String,
    pub length: i64,
    /// Whether it lists delete files instead of data files.
    pub deletes: bool,
    pub spec_id: i32,
    pub files: u32,
    pub rows: u64,
    /// The size of those files.
    pub bytes: u64,
    pub partitions: Option<Vec<FieldSummary>>,
}

impl Token {
    pub(crate) fn has_deletes(&self) -> bool {
        self.manifests.iter().any(|manifest| manifest.deletes)
    }

    pub(crate) fn only_appends(&self) -> bool {
        !self.truncates && !self.has_deletes()
    }
}

impl NewManifest {
    /// The manifest's entry in the manifest list of the snapshot that adds it.
    pub(super) fn listed(&self, snapshot_id: i64) -> ManifestFile {
        ManifestFile {
            manifest_path: self.path.clone(),
            manifest_length: self.length,
            partition_spec_id: self.spec_id,
            content: if self.deletes {
                ManifestContentType::Deletes
            } else {
                ManifestContentType::Data
            },
            sequence_number: UNASSIGNED_SEQUENCE_NUMBER,
            min_sequence_number: UNASSIGNED_SEQUENCE_NUMBER,
            added_snapshot_id: snapshot_id,
            added_files_count: Some(self.files),
            existing_files_count: Some(0),
            deleted_files_count: Some(0),
            added_rows_count: Some(self.rows),
            existing_rows_count: Some(0),
            deleted_rows_count: Some(0),
            partitions: self.partitions.clone(),
            key_metadata: None,
            first_row_id: None,
        }
    }
}
