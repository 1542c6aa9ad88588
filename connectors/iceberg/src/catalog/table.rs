//! A table as the catalog has returned it.

use std::collections::{BTreeMap, HashMap};

use iceberg::TableRequirement;
use iceberg::spec::{FormatVersion, SnapshotRef, SnapshotReference, TableMetadata};
use serde::Deserialize;
use serde_json::value::RawValue;
use shardgate_api::{Error, Result};

use super::name::TableName;

pub(crate) type Properties = HashMap<String, String>;

/// What an operator does after a table has lost rows.
pub(crate) const WAYS_ON: &str = "Stop the pipeline. Then run `shardgate offsets accept FILE` to go on \
    without those rows. Or empty the table, and run `shardgate offsets reset FILE --to start` to write all \
    records again. Then resume the pipeline";

pub(crate) struct Table {
    pub name: TableName,
    pub metadata: TableMetadata,
    /// The branches and tags.
    pub refs: BTreeMap<String, SnapshotReference>,
    pub access: StorageAccess,
}

/// The catalog's settings and credentials for the table's files.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(crate) struct StorageAccess {
    pub config: Option<Properties>,
    pub storage_credentials: Option<Vec<PrefixCredentials>>,
}

#[derive(Clone, Deserialize)]
pub(crate) struct PrefixCredentials {
    pub prefix: String,
    pub config: Properties,
}

impl Table {
    /// Reads the response to a load, a creation or a commit.
    pub(super) fn parse(name: &TableName, body: &[u8], defaults: &Properties) -> Result<Self> {
        #[derive(Deserialize)]
        struct Response<'a> {
            #[serde(borrow)]
            metadata: &'a RawValue,
        }
        #[derive(Deserialize)]
        struct Refs {
            refs: Option<BTreeMap<String, SnapshotReference>>,
        }
        let unreadable = |cause: &dyn std::fmt::Display| {
            Error::retry(format!("cannot read the catalog's description of {name}: {cause}"))
        };
        // This error could quote credentials.
        let malformed = |_| unreadable(&"it is not that of Iceberg's REST API");
        let Response { metadata } = serde_json::from_slice(body).map_err(malformed)?;
        let mut access: StorageAccess = serde_json::from_slice(body).map_err(malformed)?;
        let own = access.config.take().unwrap_or_default();
        access.config = Some(defaults.clone().into_iter().chain(own).collect());
        let Refs { refs } = serde_json::from_str(metadata.get()).map_err(malformed)?;
        let metadata: TableMetadata =
            serde_json::from_str(metadata.get()).map_err(|error| unreadable(&error))?;
        match metadata.format_version() {
            FormatVersion::V2 => {
                Ok(Self { name: name.clone(), metadata, refs: refs.unwrap_or_default(), access })
            }
            other => Err(Error::retry(format!(
                "the table {name} has the format version {}, and the sink writes only version 2",
                other as u8
            ))),
        }
    }

    pub(crate) fn uuid(&self) -> String {
        self.metadata.uuid().to_string()
    }

    /// Fails unless `found` is the table that the pipeline has written to.
    pub(crate) fn require(found: Option<Self>, name: &TableName, uuid: &str) -> Result<Self> {
        let change = match found {
            Some(table) if table.uuid() == uuid => return Ok(table),
            Some(_) => "was dropped and created again, or is in another catalog",
            None => "was dropped or renamed",
        };
        Err(Error::fail(format!(
            "the table {name} {change}, so it lacks the rows that this pipeline has written. {WAYS_ON}"
        )))
    }

    pub(crate) fn property(&self, name: &str) -> Option<&str> {
        self.metadata.properties().get(name).map(String::as_str)
    }

    /// The folder for `data` or `metadata` files.
    pub(crate) fn folder(&self, kind: &str) -> String {
        match self.property(&format!("write.{kind}.path")) {
            Some(folder) => folder.trim_end_matches('/').into(),
            None => format!("{}/{kind}", self.metadata.location()),
        }
    }

    /// The current snapshot and its ancestors, newest first, as far as they have not expired.
    pub(crate) fn ancestry(&self) -> impl Iterator<Item = &SnapshotRef> {
        let parent =
            |snapshot: &&SnapshotRef| self.metadata.snapshot_by_id(snapshot.parent_snapshot_id()?);
        // The limit ends a cycle in damaged metadata.
        std::iter::successors(self.metadata.current_snapshot(), parent)
            .take(self.metadata.snapshots().len())
    }

    /// The id of a partition spec without fields.
    pub(crate) fn unpartitioned_spec(&self) -> Option<i32> {
        let specs = self.metadata.partition_specs_iter();
        specs.filter(|spec| spec.fields().is_empty()).map(|spec| spec.spec_id()).min()
    }

    pub(crate) fn is_same_table(&self) -> TableRequirement {
        TableRequirement::UuidMatch { uuid: self.metadata.uuid() }
    }
}
