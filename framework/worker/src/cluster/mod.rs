//! This worker's membership in a cluster.
//!
//! There is no leader. All workers follow two compacted topics: `catalog` says what should run, and
//! `status_store` says what is running. `file_sync` writes this worker's files to the catalog.
//! `reconcile` starts a `supervisor` for each pipeline that this worker takes part in. Kafka's
//! group protocol assigns the tasks. A worker without a Kafka keeps both topics in memory and takes
//! all tasks.
//!
//! Exactly-once depends on none of this. A wrong assignment only causes a fence and a recovery.

pub(crate) mod catalog;
pub(crate) mod entries;
mod file_sync;
mod local_pipeline;
mod membership;
mod memory_report;
pub(crate) mod rate_history;
mod read_only_client;
mod reconcile;
mod rotation;
pub(crate) mod status_store;
mod supervisor;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use shardgate_api::{Error, Registry, Result, Timestamp};
use shardgate_kafka::{Connection, Group, Loading, Table, TopicSpec};
use shardgate_runtime::{Backoff, Edit, Memory, Pipeline, StillWanted};
use tokio::sync::{Notify, watch};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;
use tracing::{error, warn};

use self::catalog::{Catalog, Definition, ManagedBy};
pub(crate) use self::file_sync::Files;
pub(crate) use self::local_pipeline::{ERROR_IS_CURRENT_FOR, LocalPipeline};
use self::membership::Membership;
use self::rate_history::RateHistory;
pub(crate) use self::read_only_client::{ReadOnlyClient, kafka_uses};
use self::rotation::CurrentWorkerFile;
use self::status_store::StatusStore;
use crate::config::api_policy;
use crate::config::expand::each_text;
use crate::config::secrets::Scrubber;
use crate::config::{Diagnostic, Loaded, PipelineFile, State, Watch, WorkerFile};
use crate::history::{self, ClusterView, Journal};

/// How often committed epochs are copied to the history. If a store loses only commits that are not
/// in the history yet, only the worker that made those commits notices.
const HISTORY_INTERVAL: Duration = Duration::from_secs(5);
const HISTORY_INTERVAL_WITHOUT_KAFKA: Duration = Duration::from_millis(500);

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) struct Node {
    /// As it was when the worker started.
    pub worker: Arc<WorkerFile>,
    current_worker_file: CurrentWorkerFile,
    pub registry: Registry,
    /// The worker id that statuses and logs show.
    pub id: String,
    pub stop: CancellationToken,
    pub files: watch::Sender<Files>,
    /// The pipelines that this worker takes part in.
    pub local_pipelines: Mutex<BTreeMap<String, Arc<LocalPipeline>>>,
    pub cluster: OnceLock<Arc<Cluster>>,
    /// Why `cluster` is not set yet.
    pub join_error: Mutex<Option<String>>,
    /// Since when this worker has wanted tasks without being a member of the group.
    pub out_of_group_since: Mutex<Option<Timestamp>>,
    pub scrubber: Scrubber,
    pub rate_history: RateHistory,
    memory: Memory,
    journal: Arc<Journal>,
    /// The pipelines as built at startup, each with the digest of its references' values. A `start`
    /// of `latest` refers to that moment.
    prebuilt: Mutex<BTreeMap<String, (Pipeline, Option<String>)>>,
    /// Notified when anything in `local_pipelines` changes.
    changed: Arc<Notify>,
}

/// The parts of a worker that exist only after it has connected to the cluster's Kafka.
pub(crate) struct Cluster {
    pub catalog: Catalog,
    pub status_store: StatusStore,
    group: Membership,
    pub kafka_id: OnceLock<String>,
}

impl ClusterView for Cluster {
    fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    fn status_store(&self) -> &StatusStore {
        &self.status_store
    }

    fn has_kafka(&self) -> bool {
        matches!(self.group, Membership::Group(_))
    }
}

impl Node {
    /// Returns the node and the future that runs it. The future ends after `stop` is cancelled and
    /// the tasks have committed.
    pub(crate) fn new(
        loaded: Loaded,
        paths: &[PathBuf],
        registry: Registry,
        id: String,
        kafka: Option<Connection>,
    ) -> (Arc<Self>, impl Future<Output = ()> + use<>) {
        let Loaded { worker, pipelines } = loaded;
        let (watch, files) =
            (Watch::new(paths, &pipelines), Files::new(!paths.is_empty(), &pipelines));
        // Any of these sections may describe the cluster's Kafka.
        let sections = pipelines.iter().flat_map(|file| {
            ["sink", "checkpoints", "source"].map(|name| (&file.tree[name], &file.folder))
        });
        let sections = sections.filter(|(keys, _)| keys.get("brokers").is_some());
        let scrubber =
            sections.fold(Scrubber::default(), |all, (keys, folder)| all.with(keys, folder));
        let worker = Arc::new(worker);
        let node = Arc::new(Self {
            scrubber: scrubber
                .with(&worker.tree()["kafka"], worker.folder())
                .with(&worker.tree()["connections"], worker.folder()),
            memory: Memory::new(worker.memory_limit.0),
            prebuilt: Mutex::default(),
            current_worker_file: CurrentWorkerFile::new(&worker),
            rate_history: RateHistory::default(),
            files: watch::Sender::new(files),
            out_of_group_since: Mutex::new(Some(Timestamp::now())),
            stop: CancellationToken::new(),
            local_pipelines: Mutex::default(),
            cluster: OnceLock::new(),
            join_error: Mutex::default(),
            changed: Arc::default(),
            journal: Arc::default(),
            worker,
            registry,
            id,
        });
        for file in pipelines {
            let values = node.digest_of_values(&Definition::of(&file));
            lock(&node.prebuilt).insert(file.pipeline.name.clone(), (file.pipeline, values));
        }
        (Arc::clone(&node), node.run(kafka, watch))
    }

    async fn run(self: Arc<Self>, kafka: Option<Connection>, watch: Watch) {
        tokio::spawn(
            self.stop.clone().run_until_cancelled_owned(file_sync::watch(Arc::clone(&self), watch)),
        );
        if let Some(kafka) = kafka.clone() {
            let follow_login = rotation::follow_login(Arc::clone(&self), kafka);
            tokio::spawn(self.stop.clone().run_until_cancelled_owned(follow_login));
        }
        let mut offered = BTreeMap::new();
        let Some(cluster) =
            self.stop.run_until_cancelled(self.join(kafka.as_ref(), &mut offered)).await
        else {
            return;
        };
        let cluster = Arc::clone(self.cluster.get_or_init(|| Arc::new(cluster)));
        let background = async {
            let identify =
                async { kafka.as_ref()?.cluster_id().await.map(|id| cluster.kafka_id.set(id)) };
            tokio::join!(
                file_sync::sync_catalog(&self, &cluster, offered),
                cluster.status_store.publish(),
                self.flush_history_periodically(&cluster),
                self.rate_history.record(&cluster),
                identify
            );
        };
        tokio::select! {
            () = background => {}
            () = reconcile::run(&self, &cluster) => {}
        }
        // None of these steps is important enough to delay the exit while Kafka is unavailable.
        let cleanup = async {
            tokio::join!(
                self.journal.flush(Some(&*cluster)),
                cluster.group.leave(),
                cluster.status_store.withdraw()
            )
        };
        let _ = tokio::time::timeout(Duration::from_secs(2), cleanup).await;
    }

    /// Never returns.
    async fn flush_history_periodically(&self, cluster: &Cluster) {
        let has_kafka = cluster.has_kafka();
        let interval = if has_kafka { HISTORY_INTERVAL } else { HISTORY_INTERVAL_WITHOUT_KAFKA };
        loop {
            tokio::time::sleep(interval).await;
            self.journal.flush(Some(cluster)).await;
        }
    }

    fn history_sources(&self) -> history::Sources {
        let files = self.files.subscribe();
        let has_file = move |name: &str| {
            files
                .borrow()
                .pipelines
                .get(name)
                .is_some_and(|file| file.definition.state != State::Stopped)
        };
        history::Sources {
            journal: Arc::clone(&self.journal),
            cluster: self.cluster.get().map(|cluster| Arc::clone(cluster) as _),
            has_file: Arc::new(has_file),
        }
    }

    async fn join(
        &self,
        kafka: Option<&Connection>,
        offered: &mut BTreeMap<String, Arc<Definition>>,
    ) -> Cluster {
        let (names, may_create, session) =
            (self.worker.names(), self.worker.create_topics, self.worker.session_timeout.0);
        let mut open = async || {
            let table = async |topic, loading| match kafka {
                Some(kafka) => {
                    let spec = TopicSpec::compacted(topic, &self.worker.internal_topics);
                    Table::open(kafka, &spec, &names.group, may_create, loading).await
                }
                None => Ok(Table::in_memory()),
            };
            let group = async {
                let Some(kafka) = kafka else { return Ok(Membership::alone()) };
                let group = Group::new(kafka, &names.group, session, may_create).await;
                group.map(|group| Membership::Group(Box::new(group)))
            };
            let (pipelines, status, group) = tokio::join!(
                table(&names.pipelines_topic, Loading::Whole),
                table(&names.status_topic, Loading::FromSnapshot),
                group
            );
            let catalog = Catalog::new(pipelines?);
            // Store the files before anything is planned. Otherwise their previous version would
            // run first.
            let files = self.files.borrow().clone();
            file_sync::offer(&catalog, &files, offered).await?;
            let status_store = StatusStore::new(status?, &self.id, session);
            Ok::<_, Error>(Cluster {
                catalog,
                status_store,
                group: group?,
                kafka_id: OnceLock::new(),
            })
        };
        let mut backoff = Backoff::default();
        loop {
            let error = match open().await {
                Ok(cluster) => return cluster,
                Err(error) => error,
            };
            let delay = backoff.next_delay();
            let join_error = self.scrubber.scrub(&error.to_string());
            if lock(&self.join_error).replace(join_error.clone()) != Some(join_error) {
                warn!(%error, retry_in = ?delay, "cannot join the cluster; trying again");
            }
            tokio::time::sleep(delay).await;
        }
    }

    /// The base folder for a definition's relative paths on this worker.
    fn folder_of(&self, name: &str, definition: &Definition) -> PathBuf {
        let own =
            self.files.borrow().pipelines.get(name).and_then(|file| file.definition.folder.clone());
        let folder =
            own.or(definition.folder.clone()).filter(|_| definition.managed_by == ManagedBy::File);
        folder.unwrap_or_else(|| self.worker.folder().to_owned())
    }

    /// The arguments that select the pipeline in a `shardgate offsets` command on this machine.
    fn arguments_for(&self, name: &str) -> String {
        let path = self.files.borrow().pipelines.get(name).map(|file| file.path.clone());
        crate::offsets::arguments_for(name, path.as_deref(), &self.worker)
    }

    /// Builds a pipeline with this worker's variables and files. Also returns a scrubber that
    /// removes their values from messages.
    pub(crate) async fn build(
        self: &Arc<Self>,
        definition: &Definition,
    ) -> Result<(Pipeline, Scrubber), Vec<Diagnostic>> {
        let (node, definition) = (Arc::clone(self), definition.clone());
        let build = move || {
            let is_from_api = definition.managed_by == ManagedBy::Api;
            // A reference that the policy refuses must not be looked up, not even to scrub its value.
            let mut allowed = definition.pipeline.clone();
            if is_from_api && let Err(refused) = api_policy::check(&allowed, &node.worker) {
                each_text(&mut allowed, &mut Vec::new(), &mut |path, text| {
                    if refused.iter().any(|diagnostic| diagnostic.keys == path) {
                        text.clear();
                    }
                });
                api_policy::check(&allowed, &node.worker).map_err(|_| refused)?;
            }
            let folder = node.folder_of(definition.name(), &definition);
            let with_secrets = |scrubber: Scrubber| {
                let worker = &node.worker;
                let sections = ["kafka", "connections"].map(|key| &worker.tree()[key]);
                let scrubber =
                    sections.iter().fold(scrubber, |all, keys| all.with(keys, worker.folder()));
                scrubber.with(&allowed, &folder)
            };
            // A secret can change during the build, so the values from both before and after it count.
            let scrubber = with_secrets(node.scrubber.clone());
            let (tree, worker) = (definition.pipeline.clone(), node.current_worker_file());
            let built =
                PipelineFile::from_tree(tree, &folder, is_from_api, &worker, &node.registry);
            let scrubber = with_secrets(scrubber);
            match built {
                Ok(file) => {
                    let arguments = node.arguments_for(&file.pipeline.name);
                    Ok((node.history_sources().attach(file, &node.worker, arguments), scrubber))
                }
                Err(mut diagnostics) => {
                    diagnostics.iter_mut().for_each(|diagnostic| {
                        diagnostic.message = scrubber.scrub(&diagnostic.message)
                    });
                    Err(diagnostics)
                }
            }
        };
        spawn_blocking(build).await.unwrap_or_else(|panic| {
            error!(%panic, "a connector panicked while its config was validated");
            Err(vec![Diagnostic::at(
                Vec::new(),
                "a bug caused a panic, which is in the worker's log",
            )])
        })
    }

    /// Deletes a pipeline, but not its checkpoints.
    pub(crate) async fn delete(
        self: &Arc<Self>,
        cluster: &Arc<Cluster>,
        definition: Definition,
    ) -> Result<()> {
        let name = definition.name().to_owned();
        cluster.catalog.delete(&name).await?;
        cluster.status_store.forget_topics(&name).await?;
        // Fence the tasks: a worker that cannot read the catalog may still be running one.
        let (node, still_wanted) = (
            Arc::clone(self),
            cluster.still_wanted(move |catalog| catalog.definition(&name).is_none()),
        );
        tokio::spawn(async move {
            tokio::time::sleep(shardgate_kafka::Lease::GRACE).await;
            if let (Ok(()), Ok((pipeline, _))) =
                (still_wanted().await, node.build(&definition).await)
            {
                let _ = pipeline.halt(&Edit::Keep, &still_wanted).await;
            }
        });
        Ok(())
    }
}

impl Cluster {
    /// Returns a check that catches up with the catalog, and passes only if `wants` still holds.
    pub(crate) fn still_wanted(
        self: &Arc<Self>,
        wants: impl Fn(&Catalog) -> bool + Send + Sync + 'static,
    ) -> StillWanted {
        let asked = Arc::new((Arc::clone(self), wants));
        Box::new(move || {
            let asked = Arc::clone(&asked);
            Box::pin(async move {
                let (cluster, wants) = &*asked;
                cluster.catalog.sync().await?;
                wants(&cluster.catalog)
                    .then_some(())
                    .ok_or_else(|| Error::retry("the pipeline was changed in the meantime"))
            })
        })
    }
}

/// Joins the messages of `diagnostics`, without file names and lines.
pub(crate) fn explain(diagnostics: &[Diagnostic]) -> String {
    diagnostics.iter().map(|diagnostic| &*diagnostic.message).collect::<Vec<_>>().join("\n")
}
