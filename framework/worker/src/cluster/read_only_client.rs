//! A read-only view of the cluster's topics, for commands that run outside a worker.

use std::time::{Duration, Instant};

use shardgate_api::{Error, Result};
use shardgate_kafka::{Loading, Table, TopicSpec, Use};
use tokio::time::sleep;

use super::catalog::Catalog;
use super::status_store::StatusStore;
use crate::config::{self, State, WorkerFile};
use crate::history::ClusterView;
use crate::terminal::print_stderr;

/// After waiting this long for a worker, the command prints why it is waiting.
const SILENT_WAIT: Duration = Duration::from_secs(3);

pub(crate) struct ReadOnlyClient {
    pub catalog: Catalog,
    status_store: StatusStore,
    connected_at: Instant,
    /// The longest time that a worker can take to release its tasks, or to be considered dead.
    max_wait: Duration,
}

impl ReadOnlyClient {
    /// Returns `None` if the cluster has no Kafka, or if no worker has created its topics yet.
    pub(crate) async fn connect(worker: &WorkerFile) -> Result<Option<Self>> {
        let Some(keys) = worker.cluster_kafka() else { return Ok(None) };
        let (kafka, names) = (config::connect(keys).map_err(Error::reject)?, worker.names());
        let table = async |topic, loading| match kafka.has_topic(topic).await? {
            true => {
                let spec = TopicSpec::compacted(topic, &worker.internal_topics);
                Table::open(&kafka, &spec, &names.group, false, loading).await.map(Some)
            }
            false => Ok(None),
        };
        let (pipelines, status) = tokio::try_join!(
            table(&names.pipelines_topic, Loading::Whole),
            table(&names.status_topic, Loading::FromSnapshot)
        )?;
        Ok(pipelines.zip(status).map(|(pipelines, status)| Self {
            catalog: Catalog::new(pipelines),
            status_store: StatusStore::new(status, "", Duration::ZERO),
            connected_at: Instant::now(),
            max_wait: worker.session_timeout.0 + worker.shutdown_timeout.0,
        }))
    }

    /// Whether a worker runs the pipeline. Waits while a worker is stopping the pipeline or may be
    /// dead.
    pub(crate) async fn is_running(&self, name: &str) -> bool {
        let mut has_printed_note = false;
        while !self.status_store.reports(name, &self.status_store.live_workers()).is_empty() {
            let is_alive = !self
                .status_store
                .reports(name, &self.status_store.live_workers_since(Some(self.connected_at)))
                .is_empty();
            if is_alive && self.catalog.state(name) != State::Stopped
                || self.connected_at.elapsed() > self.max_wait
            {
                return true;
            }
            if self.connected_at.elapsed() > SILENT_WAIT
                && !std::mem::replace(&mut has_printed_note, true)
            {
                print_stderr(
                    "note",
                    "waiting for a worker that is stopping the pipeline, or was killed in the last two minutes",
                );
            }
            sleep(Duration::from_millis(100)).await;
        }
        false
    }
}

impl ClusterView for ReadOnlyClient {
    fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    fn status_store(&self) -> &StatusStore {
        &self.status_store
    }

    fn has_kafka(&self) -> bool {
        true
    }
}

/// The topics and the group that workers need in the cluster's Kafka. `pipelines` gives each
/// pipeline's name and number of tasks.
pub(crate) fn kafka_uses<'a>(
    worker: &WorkerFile,
    pipelines: impl Iterator<Item = (&'a str, u32)>,
) -> Vec<Use> {
    let names = worker.names();
    let (before, after) = &names.tasks_topic;
    let tables = [&names.pipelines_topic, &names.status_topic].map(|name| {
        Use::OwnTopic(
            TopicSpec::compacted(name, &worker.internal_topics),
            &["Write", "Read", "DescribeConfigs"],
        )
    });
    let tasks = pipelines.map(|(name, tasks)| {
        let name = format!("{before}{name}{after}");
        Use::OwnTopic(
            TopicSpec::for_tasks(&name, tasks, &worker.internal_topics),
            &["Describe", "Alter"],
        )
    });
    tables.into_iter().chain(tasks).chain([Use::Group(names.group.clone())]).collect()
}
