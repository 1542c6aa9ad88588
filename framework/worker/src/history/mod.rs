//! The history: a record, outside the checkpoints, of which pipelines have run and how far they
//! have committed.
//!
//! Entries are written to every place that the worker has: the cluster's topics, a local folder,
//! and (only without a Kafka) the checkpoint store. An entry counts if any of these places has it.
//! So a pipeline is still recognised after it has moved to another kind of checkpoint store.

mod folder;
mod journal;
mod run;
pub(crate) mod store;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use shardgate_api::{CheckpointStore, Result, async_trait};
use shardgate_runtime::{History, Past, Pipeline};
use tokio::sync::OnceCell;

pub(crate) use self::journal::Journal;
pub(crate) use self::run::Run;
use crate::cluster::catalog::{Catalog, ManagedBy};
use crate::cluster::lock;
use crate::cluster::status_store::StatusStore;
use crate::config::{Identity, PipelineFile, State, WorkerFile};

/// Created next to a pipeline's file, unless the worker file sets `history_path`.
const DEFAULT_FOLDER: &str = ".shardgate";

/// Access to the cluster's topics, for a worker or a command.
pub(crate) trait ClusterView: Send + Sync {
    fn catalog(&self) -> &Catalog;

    fn status_store(&self) -> &StatusStore;

    /// If false, the catalog and the status store exist only in memory.
    fn has_kafka(&self) -> bool;
}

/// The places from which all pipelines in one process read their history.
#[derive(Clone)]
pub(crate) struct Sources {
    pub journal: Arc<Journal>,
    pub cluster: Option<Arc<dyn ClusterView>>,
    /// Whether this process's own files define a pipeline with this name that is not stopped.
    pub has_file: Arc<dyn Fn(&str) -> bool + Send + Sync>,
}

impl Sources {
    /// Returns the pipeline of `file` with its history attached. `arguments` select that pipeline
    /// in a `shardgate offsets` command.
    pub(crate) fn attach(
        &self,
        file: PipelineFile,
        worker: &WorkerFile,
        arguments: String,
    ) -> Pipeline {
        let PipelineFile { mut pipeline, identity, history_store, folder, is_from_api, .. } = file;
        let folder = match &worker.history_path {
            Some(path) => Some(path.clone()),
            None => (!is_from_api).then(|| folder.join(DEFAULT_FOLDER)),
        };
        let history = |pipeline: &Pipeline, store| {
            Arc::new(PipelineHistory {
                now: run_of(pipeline, &identity, worker),
                sources: self.clone(),
                folder: folder.clone(),
                store: Mutex::new(store),
                in_store: OnceCell::new(),
                arguments: arguments.clone(),
                is_from_api,
            })
        };
        if let Some(former) = &mut pipeline.former {
            former.history = history(former, None);
        }
        pipeline.history = history(&pipeline, history_store);
        pipeline
    }
}

fn run_of(pipeline: &Pipeline, identity: &Identity, worker: &WorkerFile) -> Run {
    Run {
        cluster: worker.cluster.clone(),
        name: pipeline.name.clone(),
        store: pipeline.store.location(),
        sources: identity.sources.clone(),
        sink: identity.sink.clone(),
        renamed_from: pipeline.former.as_ref().map(|former| former.name.clone()),
        epochs: BTreeMap::new(),
    }
}

struct PipelineHistory {
    /// The pipeline as it is defined now.
    now: Run,
    is_from_api: bool,
    sources: Sources,
    folder: Option<PathBuf>,
    /// Dropped once the run is recorded, which closes its connections.
    store: Mutex<Option<Arc<dyn CheckpointStore>>>,
    in_store: OnceCell<Vec<Run>>,
    arguments: String,
}

impl PipelineHistory {
    /// The entries of the pipeline `name`, or of all pipelines if it is `None`.
    async fn runs(&self, name: Option<&str>) -> Result<Vec<Run>> {
        let read_store = async || {
            let store = lock(&self.store).clone();
            match store {
                Some(store) => store::read(&*store).await,
                None => Ok(Vec::new()),
            }
        };
        let in_store = self.in_store.get_or_try_init(read_store).await?;
        let wanted = |run: &Run| name.is_none_or(|name| run.name == name);
        let mut runs = self.sources.journal.runs(self.folder.as_deref(), wanted);
        runs.extend(in_store.iter().filter(|run| wanted(run)).cloned());
        if let Some(cluster) = &self.sources.cluster {
            runs.extend(cluster.catalog().runs(name));
            runs.extend(name.map(|name| cluster.status_store().epochs(name)).unwrap_or_default());
        }
        Ok(runs)
    }

    /// Whether `run` wrote to the same output as this pipeline. If so, this pipeline's checkpoints
    /// must not be behind that run.
    fn shares_output_with(&self, run: &Run) -> bool {
        run.cluster == self.now.cluster
            && (run.store == self.now.store || run.has_same_source_and_sink(&self.now))
    }
}

#[async_trait]
impl History for PipelineHistory {
    async fn recall(&self) -> Result<Past> {
        let (runs, mut newest) = (self.runs(Some(&self.now.name)).await?, self.now.clone());
        // Entries with epochs omit their sources. They are matched through another entry for the
        // same store.
        let related = runs.iter().filter(|run| self.shares_output_with(run));
        let stores: Vec<_> = related.map(|run| (&run.cluster, &run.store)).collect();
        for run in runs.iter().filter(|run| stores.contains(&(&run.cluster, &run.store))) {
            newest.raise(&run.epochs);
        }
        let own = runs.into_iter().filter(|run| run.is_of(&self.now));
        let store = own.map(|run| run.store).max_by_key(|store| *store == self.now.store);
        Ok(Past { store, epochs: newest.epochs })
    }

    async fn predecessor(&self) -> Result<Option<String>> {
        let mut runs = self.runs(None).await?;
        runs.retain(|run| {
            run.cluster == self.now.cluster && run.has_same_source_and_sink(&self.now)
        });
        let was_renamed =
            |name: &String| runs.iter().any(|run| run.renamed_from.as_ref() == Some(name));
        let gone = runs.iter().map(|run| &run.name);
        let gone = gone.filter(|name| **name != self.now.name && !self.runs_beside(name));
        // If a pipeline was renamed and then renamed back, each of its names has a successor.
        let has_live_successor = |name: &String| {
            runs.iter()
                .any(|run| run.renamed_from.as_ref() == Some(name) && self.runs_beside(&run.name))
        };
        Ok(gone
            .filter(|name| !has_live_successor(name))
            .min_by_key(|name| was_renamed(name))
            .cloned())
    }

    /// During a rolling deploy, some workers have the old name and some have the new name. That
    /// does not count as two pipelines running side by side.
    fn runs_beside(&self, name: &str) -> bool {
        let known = self.sources.cluster.as_ref();
        let Some((cluster, definition)) =
            known.and_then(|cluster| Some((cluster, cluster.catalog().definition(name)?)))
        else {
            return (self.sources.has_file)(name);
        };
        let live_workers = cluster.status_store().live_workers();
        cluster.catalog().state(name) != State::Stopped
            && (definition.managed_by == ManagedBy::Api
                || (self.sources.has_file)(name)
                || self.is_from_api && !live_workers.is_removed(&definition)
                || live_workers.has_both_files(name, &self.now.name))
    }

    async fn record_run(&self) -> Result<()> {
        let mut run = self.now.clone();
        let known = self.runs(Some(&run.name)).await?;
        // Keep the chain of former names even after `renamed_from` is removed from the file.
        if run.renamed_from.is_none() {
            let same = known.iter().filter(|earlier| earlier.store == run.store);
            run.renamed_from = same.filter_map(|earlier| earlier.renamed_from.clone()).next();
        }
        let store = lock(&self.store).clone();
        if let Some(store) = store
            && !self.in_store.get().is_some_and(|runs| runs.contains(&run))
        {
            store::write(&*store, &run).await?;
        }
        lock(&self.store).take();
        if let Some(cluster) = &self.sources.cluster {
            cluster.catalog().put_run(&run).await?;
        }
        for earlier in known.iter().filter(|earlier| earlier.store == self.now.store) {
            run.raise(&earlier.epochs);
        }
        let has_kafka = self.sources.cluster.as_ref().is_some_and(|cluster| cluster.has_kafka());
        self.sources.journal.begin(run, self.folder.clone(), has_kafka).await;
        Ok(())
    }

    fn record_commit(&self, task: u32, epoch: u64) {
        self.sources.journal.note_commit(&self.now, task, epoch);
    }

    async fn flush(&self) {
        self.sources.journal.flush(self.sources.cluster.as_deref()).await;
    }

    async fn earlier_names(&self) -> Result<Vec<String>> {
        let runs = self.runs(None).await?;
        let mut names = Vec::from_iter(self.now.renamed_from.clone());
        while let Some(earlier) = runs.iter().find_map(|run| {
            let is_ours = run.cluster == self.now.cluster && names.contains(&run.name);
            run.renamed_from.as_ref().filter(|name| is_ours && !names.contains(name))
        }) {
            names.push(earlier.clone());
        }
        Ok(names.into_iter().skip(1).collect())
    }

    fn arguments(&self) -> String {
        self.arguments.clone()
    }
}
