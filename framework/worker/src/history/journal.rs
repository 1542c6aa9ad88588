//! This process's cache of the history, and the changes that it has not stored yet.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use tokio::task::spawn_blocking;
use tracing::{debug, warn};

use super::{ClusterView, Run, folder};
use crate::cluster::lock;

#[derive(Default)]
pub(crate) struct Journal {
    /// The entries of each history folder, read once when the folder is first needed.
    folders: Mutex<BTreeMap<PathBuf, Vec<Run>>>,
    /// The runs of this worker, by pipeline name and store.
    own: Mutex<BTreeMap<(String, String), OwnRun>>,
    /// Locked while files are written. Lists the folders for which a write error was already
    /// logged.
    writing: tokio::sync::Mutex<Vec<PathBuf>>,
}

#[derive(Clone)]
struct OwnRun {
    run: Run,
    folder: Option<PathBuf>,
    is_dirty: bool,
}

fn key(run: &Run) -> (String, String) {
    (run.name.clone(), run.store.clone())
}

impl Journal {
    /// The entries in `folder` and this worker's own entries, filtered by `wanted`.
    pub(super) fn runs(&self, folder: Option<&Path>, wanted: impl Fn(&Run) -> bool) -> Vec<Run> {
        let (mut folders, own) = (lock(&self.folders), lock(&self.own));
        let stored =
            folder.map(|path| &*folders.entry(path.into()).or_insert_with(|| folder::read(path)));
        let all = stored.into_iter().flatten().chain(own.values().map(|own| &own.run));
        all.filter(|run| wanted(run)).cloned().collect()
    }

    /// Adds a run of this worker, and writes it to `folder`.
    pub(super) async fn begin(&self, mut run: Run, folder: Option<PathBuf>, has_kafka: bool) {
        let mut reported = self.writing.lock().await;
        let own = {
            let mut all = lock(&self.own);
            if let Some(before) = all.get(&key(&run)) {
                run.raise(&before.run.epochs);
            }
            let own = OwnRun { run, folder, is_dirty: true };
            all.insert(key(&own.run), own.clone());
            own
        };
        write_file(own, has_kafka, &mut reported).await;
    }

    pub(super) fn note_commit(&self, run: &Run, task: u32, epoch: u64) {
        if let Some(own) = lock(&self.own).get_mut(&key(run)) {
            own.run.raise(&[(task, epoch)].into());
            own.is_dirty = true;
        }
    }

    /// Stores the epochs that have increased since the last call. Cancel safe.
    pub(crate) async fn flush(&self, cluster: Option<&dyn ClusterView>) {
        let mut reported = self.writing.lock().await;
        let changed: Vec<_> = lock(&self.own)
            .values()
            .filter(|own| own.is_dirty && !own.run.epochs.is_empty())
            .cloned()
            .collect();
        for own in &changed {
            write_file(own.clone(), cluster.is_some_and(ClusterView::has_kafka), &mut reported)
                .await;
        }
        drop(reported);
        let Some(cluster) = cluster else { return };
        let with_others = |own: &OwnRun| {
            let mut run = Run { sources: BTreeSet::new(), ..own.run.clone() };
            let others = cluster.status_store().epochs(&run.name);
            for other in others.iter().filter(|other| other.store == own.run.store) {
                run.raise(&other.epochs);
            }
            run
        };
        let shared: Vec<_> = changed.iter().map(with_others).collect();
        if let Err(error) = cluster.status_store().put_epochs(&shared).await {
            return debug!(%error, "cannot store the tasks' committed epochs");
        }
        let mut all = lock(&self.own);
        for stored in &changed {
            all.entry(key(&stored.run)).and_modify(|now| now.is_dirty = now.run != stored.run);
        }
    }
}

/// Failures are logged only if the worker has no Kafka. With a Kafka, the folder is only a second
/// copy, and is often read-only.
async fn write_file(own: OwnRun, has_kafka: bool, reported: &mut Vec<PathBuf>) {
    let Some(path) = own.folder else { return };
    let target = path.clone();
    let written = spawn_blocking(move || folder::write(&target, &own.run)).await;
    if let Ok(Err(error)) = written
        && !has_kafka
        && !reported.contains(&path)
    {
        warn!(folder = ?path, %error, "cannot record the pipelines' history here, so checkpoints that are \
            lost or restored may go unnoticed. Set `history_path` in the worker file to a persistent folder");
        reported.push(path);
    }
}
