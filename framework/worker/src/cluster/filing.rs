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

use super::board::{Holding, Holdings};
use super::catalog::{Catalog, Definition, Manager};
use super::{Cluster, Node};
use crate::files::{OnRemoved, PipelineFile, Watch};
use crate::secrets;

const LOOK_INTERVAL: Duration = Duration::from_millis(500);

/// This worker's pipeline files.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Files {
    /// Whether the worker was started with at least one path.
    pub are_watched: bool,
    pub pipelines: BTreeMap<String, File>,
    /// The errors of edits that were refused.
    pub mistakes: Vec<String>,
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

    pub(super) fn holdings(&self) -> Option<Holdings> {
        let pipelines = self.pipelines.iter().map(|(name, file)| {
            (
                name.clone(),
                Holding {
                    definition: file.digest.clone(),
                    state: file.definition.state,
                    error: file.error.as_deref().map(super::local::shortened),
                },
            )
        });
        self.are_watched.then(|| Holdings { pipelines: pipelines.collect() })
    }
}

/// Polls the files and keeps `node.files` up to date. Returns at once if no path is watched.
pub(super) async fn watch(node: Arc<Node>, mut watch: Watch) {
    while node.files.borrow().are_watched {
        sleep(LOOK_INTERVAL).await;
        let looker = Arc::clone(&node);
        let look = move || (watch.look(&looker.worker, &looker.registry), watch);
        let findings;
        (findings, watch) = match spawn_blocking(look).await {
            Ok(looked) => looked,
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
        let mistakes: Vec<_> = findings.mistakes.iter().map(ToString::to_string).collect();
        for error in mistakes.iter().filter(|mistake| !files.mistakes.contains(mistake)) {
            error!(error, "a pipeline file is wrong; its last good version stays");
        }
        files.mistakes = mistakes;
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
                    "the file has a lower revision than the cluster's version, which stays. To go back to it, raise `revision`"
                );
                continue;
            }
            Some(stored) if stored.managed_by == Manager::Api => {
                warn!(pipeline, "a file takes over a pipeline that the API managed")
            }
            Some(stored)
                if !stored.is_removed
                    && (stored.state, stored.digest()) == (ours.state, ours.digest()) =>
            {
                continue;
            }
            _ => info!(pipeline, revision = ours.revision, "storing its file's definition"),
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
pub(super) async fn keep_catalog(
    node: &Arc<Node>,
    cluster: &Arc<Cluster>,
    mut offered: BTreeMap<String, Arc<Definition>>,
) {
    let (mut changes, mut orphans) = (node.files.subscribe(), BTreeMap::new());
    loop {
        let files = changes.borrow_and_update().clone();
        let kept = async {
            offer(&cluster.catalog, &files, &mut offered).await?;
            adopt(node, cluster, &files, &mut orphans).await
        };
        if let Err(error) = kept.await {
            warn!(%error, "cannot store a pipeline file; trying again");
        }
        let _ = timeout(LOOK_INTERVAL * 2, changes.changed()).await;
    }
}

/// Replaces, marks or deletes the definitions that have matched no live worker's file for a session
/// timeout. `orphans` records since when each one has been in that state.
async fn adopt(
    node: &Arc<Node>,
    cluster: &Arc<Cluster>,
    files: &Files,
    orphans: &mut BTreeMap<(String, String), Instant>,
) -> Result<()> {
    let (roll, catalog, before) = (cluster.board.roll(), &cluster.catalog, std::mem::take(orphans));
    if !roll.has_self || !files.are_watched {
        return Ok(());
    }
    let missing = files.pipelines.iter().filter(|(name, _)| catalog.definition(name).is_none());
    write(catalog, &missing.map(|(_, file)| &*file.definition).collect::<Vec<_>>()).await?;

    for stored in catalog.definitions() {
        let (name, digest) = (stored.name().to_owned(), stored.digest());
        let ours = files.pipelines.get(&name).map(|file| &*file.definition);
        if stored.managed_by == Manager::Api && ours.is_none()
            || roll.holdings_of(&name).any(|held| {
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
        let is_gone = roll.is_removed(&stored) && (deletes || !stored.is_removed);
        if since.elapsed() < node.worker.session_timeout.0 || !(is_replaced || is_gone) {
            continue;
        }
        catalog.sync().await?;
        match ours {
            _ if catalog.definition(&name).as_ref() != Some(&stored) => {}
            Some(ours) => {
                warn!(
                    pipeline = name,
                    "no worker's file has the version that runs; going over to this worker's"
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
