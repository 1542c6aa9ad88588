//! Keeps the catalog in sync with this worker's pipeline files.
//!
//! A file is written to the catalog when the worker starts and when the file changes, unless the
//! catalog has a higher revision. Workers whose files differ run the catalog's version and do not
//! write theirs back. They replace it only after no live worker has had that version for a whole
//! session timeout. So a rolling deploy ends up with the files that remain, in whatever order its
//! workers started.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use shardgate_api::Result;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};
use tracing::{error, info, warn};

use super::catalog::{Catalog, Definition, ManagedBy};
use super::status_store::{FileInventory, FileVersion};
use super::{Cluster, Node};
use crate::config::secrets;
use crate::config::{Diagnostic, OnRemoved, PipelineFile, Watch};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

const MAX_REPORTED_ERRORS: usize = 10;

/// This worker's pipeline files.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Files {
    /// Whether the worker was started with at least one path.
    pub are_watched: bool,
    pub pipelines: BTreeMap<String, File>,
    /// The errors of edits that were refused.
    pub diagnostics: Vec<String>,
    /// Those of the errors whose files hold no pipeline yet.
    new_file_errors: Vec<String>,
}

#[derive(Clone, PartialEq)]
pub(crate) struct File {
    pub definition: Arc<Definition>,
    pub path: PathBuf,
    digest: String,
    error: Option<String>,
}

impl Files {
    pub(super) fn new(are_watched: bool, loaded: &[PipelineFile]) -> Self {
        let mut files = Self { are_watched, ..Self::default() };
        files.add(loaded);
        files
    }

    fn add(&mut self, loaded: &[PipelineFile]) {
        for file in loaded {
            let (definition, digest) =
                (Arc::new(Definition::of(file)), file.pipeline.definition.clone());
            self.pipelines.insert(
                file.pipeline.name.clone(),
                File { definition, path: file.path.clone(), digest, error: None },
            );
        }
    }

    pub(super) fn inventory(&self) -> Option<FileInventory> {
        let pipelines = self.pipelines.iter().map(|(name, file)| {
            (
                name.clone(),
                FileVersion {
                    definition: file.digest.clone(),
                    state: file.definition.state,
                    error: file.error.as_deref().map(super::local_pipeline::shortened),
                },
            )
        });
        let errors = self.new_file_errors.iter().take(MAX_REPORTED_ERRORS);
        let errors = errors.map(|error| super::local_pipeline::shortened(error)).collect();
        self.are_watched.then(|| FileInventory { pipelines: pipelines.collect(), errors })
    }
}

/// Polls the files and keeps `node.files` up to date. Returns at once if no path is watched.
pub(super) async fn watch(node: Arc<Node>, mut watch: Watch) {
    while node.files.borrow().are_watched {
        sleep(POLL_INTERVAL).await;
        let poller = Arc::clone(&node);
        let poll = move || (watch.poll(&poller.worker, &poller.registry), watch);
        let findings;
        (findings, watch) = match spawn_blocking(poll).await {
            Ok(polled) => polled,
            Err(panic) => return error!(%panic, "changes to the files are no longer picked up"),
        };
        let Some(findings) = findings else { continue };

        let mut files = node.files.borrow().clone();
        files.add(&findings.changed);
        files.pipelines.retain(|name, file| match findings.present.get(name) {
            Some(error) => {
                file.error.clone_from(error);
                true
            }
            None => {
                warn!(
                    pipeline = name,
                    "its file is gone; unless another worker has it, the pipeline stops"
                );
                false
            }
        });
        let diagnostics: Vec<_> = findings.diagnostics.iter().map(ToString::to_string).collect();
        for error in diagnostics.iter().filter(|diagnostic| !files.diagnostics.contains(diagnostic))
        {
            error!(error, "a pipeline file is wrong; its last good version stays");
        }
        files.diagnostics = diagnostics;
        let is_new = |error: &&Diagnostic| {
            files.pipelines.values().all(|file| !file.path.starts_with(&error.file))
        };
        files.new_file_errors =
            findings.diagnostics.iter().filter(is_new).map(ToString::to_string).collect();
        node.files.send_if_modified(|old| std::mem::replace(old, files) != *old);
    }
}

/// Writes the files that have changed since they were last `offered` to the catalog.
pub(super) async fn offer(
    catalog: &Catalog,
    files: &Files,
    offered: &mut BTreeMap<String, Arc<Definition>>,
) -> Result<()> {
    let new =
        files.pipelines.iter().filter(|(name, file)| offered.get(*name) != Some(&file.definition));
    let new: Vec<_> = new.map(|(_, file)| &*file.definition).collect();
    if !new.is_empty() {
        catalog.sync().await?;
        write(catalog, &new).await?;
    }
    *offered = files
        .pipelines
        .iter()
        .map(|(name, file)| (name.clone(), Arc::clone(&file.definition)))
        .collect();
    Ok(())
}

async fn write(catalog: &Catalog, definitions: &[&Definition]) -> Result<()> {
    let mut writes = Vec::new();
    for &ours in definitions {
        let (pipeline, stored) = (ours.name(), catalog.definition(ours.name()));
        match &stored {
            Some(stored) if stored.revision > ours.revision => {
                warn!(
                    pipeline,
                    revision = ours.revision,
                    stored = stored.revision,
                    "the file has a lower revision than the cluster's version, which is kept. To use the file, raise `revision`"
                );
                continue;
            }
            Some(stored) if stored.managed_by == ManagedBy::Api => {
                warn!(pipeline, "a file takes over a pipeline that the API managed")
            }
            Some(stored)
                if !stored.is_removed
                    && (stored.state, stored.digest()) == (ours.state, ours.digest()) =>
            {
                continue;
            }
            _ => info!(
                pipeline,
                revision = ours.revision,
                "storing the definition from the pipeline's file"
            ),
        }
        for (key, _) in secrets::literals(&ours.pipeline) {
            warn!(
                pipeline,
                key,
                "a secret that is written out is stored with the definition; use `${{VAR}}` or `${{file:PATH}}`"
            );
        }
        writes.push((
            ours,
            stored.is_none_or(|stored| stored.state != ours.state).then_some(ours.state),
        ));
    }
    catalog.put(&writes).await
}

/// Writes each change of the files to the catalog, and resolves orphaned definitions. Never
/// returns.
pub(super) async fn sync_catalog(
    node: &Arc<Node>,
    cluster: &Arc<Cluster>,
    mut offered: BTreeMap<String, Arc<Definition>>,
) {
    let (mut changes, mut orphans) = (node.files.subscribe(), BTreeMap::new());
    loop {
        let files = changes.borrow_and_update().clone();
        let kept = async {
            offer(&cluster.catalog, &files, &mut offered).await?;
            resolve_orphans(node, cluster, &files, &mut orphans).await
        };
        if let Err(error) = kept.await {
            warn!(%error, "cannot store a pipeline file; trying again");
        }
        let _ = timeout(POLL_INTERVAL * 2, changes.changed()).await;
    }
}

/// Replaces, marks or deletes the definitions that have matched no live worker's file for a session
/// timeout. `orphans` records since when each one has been in that state.
async fn resolve_orphans(
    node: &Arc<Node>,
    cluster: &Arc<Cluster>,
    files: &Files,
    orphans: &mut BTreeMap<(String, String), Instant>,
) -> Result<()> {
    let (live_workers, catalog, before) =
        (cluster.status_store.live_workers(), &cluster.catalog, std::mem::take(orphans));
    if !live_workers.has_self || !files.are_watched {
        return Ok(());
    }
    let missing = files.pipelines.iter().filter(|(name, _)| catalog.definition(name).is_none());
    write(catalog, &missing.map(|(_, file)| &*file.definition).collect::<Vec<_>>()).await?;

    for stored in catalog.definitions() {
        let (name, digest) = (stored.name().to_owned(), stored.digest());
        let ours = files.pipelines.get(&name).map(|file| &*file.definition);
        if stored.managed_by == ManagedBy::Api && ours.is_none()
            || live_workers.file_versions(&name).any(|held| {
                held.definition == digest && held.state == stored.state && !stored.is_removed
            })
        {
            continue;
        }
        let key = (name.clone(), digest);
        let since = *orphans
            .entry(key.clone())
            .or_insert(before.get(&key).copied().unwrap_or_else(Instant::now));
        let is_replaced = ours.is_some_and(|ours| ours.revision >= stored.revision);
        let deletes = node.worker.on_removed == OnRemoved::Delete;
        let is_gone = live_workers.is_removed(&stored) && (deletes || !stored.is_removed);
        if since.elapsed() < node.worker.session_timeout.0 || !(is_replaced || is_gone) {
            continue;
        }
        catalog.sync().await?;
        match ours {
            _ if catalog.definition(&name).as_ref() != Some(&stored) => {}
            Some(ours) => {
                warn!(
                    pipeline = name,
                    "no worker's file has the version that runs; switching to this worker's version"
                );
                write(catalog, &[ours]).await?;
            }
            None if !deletes => {
                catalog.put(&[(&Definition { is_removed: true, ..stored }, None)]).await?
            }
            None => {
                info!(pipeline = name, "deleting a pipeline whose file is gone");
                node.delete(cluster, stored).await?;
            }
        }
    }
    Ok(())
}
