//! This worker's membership in a cluster.
//!
//! There is no leader. All workers follow two compacted topics: `catalog` says what should run, and
//! `status_store` says what is running. `file_sync` writes this worker's files to the catalog.
//! `reconcile` starts a `supervisor` for each pipeline that this worker takes part in. Kafka's
//! group protocol assigns the tasks. A worker without a Kafka keeps both topics in memory and takes
//! all tasks.
//!
//! Exactly-once depends on none of this. A wrong assignment only causes a fence and a recovery.

pub(crate) mod board;
pub(crate) mod catalog;
pub(crate) mod entries;
mod filing;
mod local;
mod membership;
mod memory_report;
mod reconcile;
mod supervisor;
mod visitor;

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

use self::board::Board;
use self::catalog::{Catalog, Definition, Manager};
pub(crate) use self::filing::Files;
pub(crate) use self::local::Local;
use self::membership::Membership;
pub(crate) use self::visitor::{Visitor, uses};
use crate::api::policy;
use crate::files::{Loaded, Mistake, PipelineFile, State, Watch, WorkerFile};
use crate::history::{self, ClusterView, Journal};
use crate::secrets::Scrubber;

/// How often committed epochs are copied to the history. If a store loses only commits that are not
/// in the history yet, only the worker that made those commits notices.
const HISTORY_INTERVAL: Duration = Duration::from_secs(5);
const HISTORY_INTERVAL_WITHOUT_KAFKA: Duration = Duration::from_millis(500);

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) struct Node {
    pub worker: WorkerFile,
    pub registry: Registry,
    /// The worker id that statuses and logs show.
    pub id: String,
    pub stop: CancellationToken,
    pub files: watch::Sender<Files>,
    /// The pipelines that this worker takes part in.
    pub locals: Mutex<BTreeMap<String, Arc<Local>>>,
    pub cluster: OnceLock<Arc<Cluster>>,
    /// Why `cluster` is not set yet.
    pub obstacle: Mutex<Option<String>>,
    /// Since when this worker has wanted tasks without being a member of the group.
    pub cut_off: Mutex<Option<Timestamp>>,
    pub scrubber: Scrubber,
    memory: Memory,
    journal: Arc<Journal>,
    /// The pipelines as built at startup. A `start` of `latest` refers to that moment.
    prebuilt: Mutex<BTreeMap<String, Pipeline>>,
    /// Notified when anything in `locals` changes.
    changed: Arc<Notify>,
}

/// The parts of a worker that exist only after it has connected to the cluster's Kafka.
pub(crate) struct Cluster {
    pub catalog: Catalog,
    pub board: Board,
    group: Membership,
    pub kafka_id: OnceLock<String>,
}

impl ClusterView for Cluster {
    fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    fn board(&self) -> &Board {
        &self.board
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
        let prebuilt =
            pipelines.into_iter().map(|file| (file.pipeline.name.clone(), file.pipeline));
        let node = Arc::new(Self {
            scrubber: scrubber
                .with(&worker.tree()["kafka"], worker.folder())
                .with(&worker.tree()["connections"], worker.folder()),
            memory: Memory::new(worker.memory_limit.0),
            prebuilt: Mutex::new(prebuilt.collect()),
            files: watch::Sender::new(files),
            cut_off: Mutex::new(Some(Timestamp::now())),
            stop: CancellationToken::new(),
            locals: Mutex::default(),
            cluster: OnceLock::new(),
            obstacle: Mutex::default(),
            changed: Arc::default(),
            journal: Arc::default(),
            worker,
            registry,
            id,
        });
        (Arc::clone(&node), node.take_part(kafka, watch))
    }

    async fn take_part(self: Arc<Self>, kafka: Option<Connection>, watch: Watch) {
        tokio::spawn(
            self.stop.clone().run_until_cancelled_owned(filing::watch(Arc::clone(&self), watch)),
        );
        let mut offered = BTreeMap::new();
        let Some(cluster) =
            self.stop.run_until_cancelled(self.reach(kafka.as_ref(), &mut offered)).await
        else {
            return;
        };
        let cluster = Arc::clone(self.cluster.get_or_init(|| Arc::new(cluster)));
        let chores = async {
            let identify =
                async { kafka.as_ref()?.cluster_id().await.map(|id| cluster.kafka_id.set(id)) };
            tokio::join!(
                filing::keep_catalog(&self, &cluster, offered),
                cluster.board.publish(),
                self.keep_history(&cluster),
                identify
            );
        };
        tokio::select! {
            () = chores => {}
            () = reconcile::run(&self, &cluster) => {}
        }
        // None of these steps is important enough to delay the exit while Kafka is unavailable.
        let farewell = async {
            tokio::join!(
                self.journal.flush(Some(&*cluster)),
                cluster.group.leave(),
                cluster.board.withdraw()
            )
        };
        let _ = tokio::time::timeout(Duration::from_secs(2), farewell).await;
    }

    /// Never returns.
    async fn keep_history(&self, cluster: &Cluster) {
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

    async fn reach(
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
            filing::offer(&catalog, &files, offered).await?;
            let board = Board::new(status?, &self.id, session);
            Ok::<_, Error>(Cluster { catalog, board, group: group?, kafka_id: OnceLock::new() })
        };
        let mut backoff = Backoff::default();
        loop {
            let error = match open().await {
                Ok(cluster) => return cluster,
                Err(error) => error,
            };
            let delay = backoff.next_delay();
            let obstacle = self.scrubber.scrub(&error.to_string());
            if lock(&self.obstacle).replace(obstacle.clone()) != Some(obstacle) {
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
            own.or(definition.folder.clone()).filter(|_| definition.managed_by == Manager::File);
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
    ) -> Result<(Pipeline, Scrubber), Vec<Mistake>> {
        let (node, definition) = (Arc::clone(self), definition.clone());
        let build = move || {
            let is_from_api = definition.managed_by == Manager::Api;
            if is_from_api {
                policy::check(&definition.pipeline, &node.worker)?;
            }
            let folder = node.folder_of(definition.name(), &definition);
            let scrubber = node.scrubber.clone().with(&definition.pipeline, &folder);
            match PipelineFile::from_tree(
                definition.pipeline,
                &folder,
                is_from_api,
                &node.worker,
                &node.registry,
            ) {
                Ok(file) => {
                    let arguments = node.arguments_for(&file.pipeline.name);
                    Ok((node.history_sources().attach(file, &node.worker, arguments), scrubber))
                }
                Err(mut mistakes) => {
                    mistakes
                        .iter_mut()
                        .for_each(|mistake| mistake.message = scrubber.scrub(&mistake.message));
                    Err(mistakes)
                }
            }
        };
        spawn_blocking(build).await.unwrap_or_else(|panic| {
            error!(%panic, "a connector crashed while it was checked");
            Err(vec![Mistake::at(Vec::new(), "a bug caused a panic, which is in the worker's log")])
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
        cluster.board.forget_topics(&name).await?;
        // Fence the tasks: a worker that cannot read the catalog may still be running one.
        let (node, authority) = (
            Arc::clone(self),
            cluster.authority(move |catalog| catalog.definition(&name).is_none()),
        );
        tokio::spawn(async move {
            tokio::time::sleep(shardgate_kafka::Lease::GRACE).await;
            if let (Ok(()), Ok((pipeline, _))) = (authority().await, node.build(&definition).await)
            {
                let _ = pipeline.halt(&Edit::Keep, &authority).await;
            }
        });
        Ok(())
    }
}

impl Cluster {
    /// Returns a check that catches up with the catalog, and passes only if `wants` still holds.
    pub(crate) fn authority(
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
                    .ok_or_else(|| Error::retry("the pipeline was changed meanwhile"))
            })
        })
    }
}

/// Joins the messages of `diagnostics`, without file names and lines.
pub(crate) fn explain(mistakes: &[Mistake]) -> String {
    mistakes.iter().map(|mistake| &*mistake.message).collect::<Vec<_>>().join("\n")
}
