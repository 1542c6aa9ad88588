//! Records the files of a commit before they are written, so that they can be removed if the commit never
//! happens. A record is named `LOCATION/_shardgate/OWNER/TASK/EPOCH-ID.json`.

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use shardgate_api::{Error, Result, WriterId};
use tracing::{debug, info};

use super::marker::{Marker, Standing};
use super::token::Token;
use crate::catalog::name::TableName;
use crate::catalog::table::{StorageAccess, Table};
use crate::config::Settings;
use crate::sink::MAX_CONCURRENT_CALLS;

/// This is part of the stored format.
#[derive(Serialize, Deserialize)]
pub(crate) struct StagingRecord {
    /// As in the token.
    pub after: u64,
    pub uuid: String,
    pub files: Vec<String>,
}

pub(crate) fn folder(settings: &Settings, location: &str, task: u32) -> String {
    format!("{location}/_shardgate/{}/{task}", settings.owner)
}

impl StagingRecord {
    /// Returns the record's URL.
    pub(crate) async fn write(
        &self,
        settings: &Settings,
        table: &Table,
        writer: WriterId,
        id: &str,
    ) -> Result<String> {
        let url = format!(
            "{}/{}-{id}.json",
            folder(settings, table.metadata.location(), writer.task),
            writer.epoch
        );
        let json = serde_json::to_vec(self).map_err(Error::fail)?;
        settings.storage.files(&table.access).write(&url, json).await?;
        Ok(url)
    }
}

/// Deletes the record of a published commit. Some catalogs permit no deletion, and a record does no harm.
pub(super) async fn forget(settings: &Settings, table: &Table, token: &Token) {
    if let Err(error) = settings.storage.files(&table.access).delete(&token.staging).await {
        debug!(%error, "cannot delete a staging record");
    }
}

/// Removes what the task's earlier writers have left in a table.
pub(crate) async fn discard_before(
    settings: &Settings,
    name: &TableName,
    known: Option<(String, StorageAccess)>,
    writer: WriterId,
) -> Result<()> {
    let (location, access) = match known {
        Some(known) => known,
        None => match settings.catalog.load(name).await? {
            Some(table) => (table.metadata.location().into(), table.access),
            None => return Ok(()),
        },
    };
    let (files, folder) =
        (settings.storage.files(&access), folder(settings, &location, writer.task));
    for file in files.list(&folder).await? {
        let Some((epoch, id)) = file.strip_suffix(".json").and_then(|stem| stem.split_once('-'))
        else {
            continue;
        };
        let url = format!("{folder}/{file}");
        if !epoch.parse().is_ok_and(|epoch: u64| epoch < writer.epoch) {
            continue;
        }
        let Some(bytes) = files.find(&url).await? else { continue };
        let Some(table) = settings.catalog.load(name).await? else { return Ok(()) };
        // Files are deleted only if the table itself proves that they are not part of it.
        if let Ok(record) = serde_json::from_slice::<StagingRecord>(&bytes)
            && record.uuid == table.uuid()
            && Marker::read(&table, &settings.owner)?.standing(writer.task, record.after, id)
                == Standing::Unpublished
        {
            let own = record.files.iter().filter(|file| file.contains(id));
            let deletions: Vec<_> = own.map(|file| files.delete(file)).collect();
            stream::iter(deletions)
                .buffer_unordered(MAX_CONCURRENT_CALLS)
                .try_collect::<()>()
                .await?;
            info!(table = %name, "removed the files of a commit that never happened");
        }
        files.delete(&url).await?;
    }
    Ok(())
}
