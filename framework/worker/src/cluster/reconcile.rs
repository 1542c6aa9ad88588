//! The reconcile loop: starts a supervisor for each pipeline that this worker takes part in, and
//! publishes the supervisors' state.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use shardgate_api::Timestamp;
use shardgate_runtime::worker_memory;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::{Instrument, error_span, warn};

use super::catalog::ManagedBy;
use super::memory_report::MemoryReport;
use super::supervisor::{Plan, supervise};
use super::{Cluster, LocalPipeline, Node, lock};
use crate::telemetry;

/// Changes that arrive within this time are handled together.
const DEBOUNCE: Duration = Duration::from_millis(5);

/// Returns after `node.stop` is cancelled and every task has ended.
pub(super) async fn run(node: &Arc<Node>, cluster: &Arc<Cluster>) {
    let (mut catalog, mut status_store) =
        (cluster.catalog.changes(), cluster.status_store.changes());
    let (mut files, mut assignment) = (node.files.subscribe(), cluster.group.assignment());
    let (mut plans, mut supervisors) =
        (BTreeMap::<String, watch::Sender<Plan>>::new(), JoinSet::new());
    let (mut levels_since, mut unreadable, mut must_plan) =
        (cluster.catalog.end(), BTreeSet::new(), true);
    let mut memory = MemoryReport::default();
    while !node.stop.is_cancelled() {
        if must_plan {
            let wanted = plan(node, cluster, &mut unreadable);
            plans.retain(|name, _| wanted.contains_key(name));
            lock(&node.local_pipelines).retain(|name, _| wanted.contains_key(name));
            for (name, plan) in wanted {
                if let Some(sender) = plans.get(&name) {
                    sender.send_if_modified(|old| std::mem::replace(old, plan) != *old);
                    continue;
                }
                let ((sender, receiver), local) =
                    (watch::channel(plan), Arc::new(LocalPipeline::default()));
                let supervisor =
                    supervise(Arc::clone(node), Arc::clone(cluster), Arc::clone(&local), receiver);
                supervisors.spawn(supervisor.instrument(error_span!("pipeline", pipeline = name)));
                lock(&node.local_pipelines).insert(name.clone(), local);
                plans.insert(name, sender);
            }
            let since = std::mem::replace(&mut levels_since, cluster.catalog.end());
            for (logger, level) in cluster.catalog.levels(since) {
                let _ = telemetry::set_level(&logger, &level);
            }
        }
        publish_state(node, cluster);
        memory.update(memory_needed(node), Instant::now());

        must_plan = tokio::select! {
            () = node.stop.cancelled() => false,
            _ = catalog.changed() => true,
            _ = files.changed() => true,
            // Only a worker without files of its own plans from the other workers' files.
            _ = status_store.changed(), if !node.files.borrow().are_watched => true,
            _ = assignment.changed() => false,
            () = node.changed.notified() => false,
            Some(_) = supervisors.join_next() => false,
            () = sleep(Duration::from_secs(1)) => false,
        };
        sleep(DEBOUNCE).await;
    }
    drop(plans);
    // Keep publishing, so that one pipeline's slow last commit does not delay the handover of the
    // other pipelines' tasks.
    while timeout(Duration::from_secs(1), async {
        while supervisors.join_next().await.is_some() {}
    })
    .await
    .is_err()
    {
        publish_state(node, cluster);
    }
}

/// A pipeline from a file runs on the workers that have a file with that pipeline name, and on the
/// workers that were started without a path. It runs nowhere once no worker has its file.
fn plan(
    node: &Node,
    cluster: &Cluster,
    unreadable: &mut BTreeSet<String>,
) -> BTreeMap<String, Plan> {
    let (catalog, live_workers, files) =
        (&cluster.catalog, cluster.status_store.live_workers(), node.files.borrow().clone());
    let mut plans = BTreeMap::new();
    for name in catalog.names() {
        let Some(definition) = catalog.definition(&name) else {
            if unreadable.insert(name.clone()) {
                warn!(pipeline = ?name, "the stored definition is damaged or from a later version, so this worker does not run the pipeline");
            }
            continue;
        };
        let takes_part = match definition.managed_by {
            ManagedBy::Api => true,
            ManagedBy::File if files.are_watched => files.pipelines.contains_key(&name),
            ManagedBy::File => !live_workers.is_removed(&definition),
        };
        if takes_part {
            let (state, restarts) = (catalog.state(&name), catalog.restarts(&name));
            plans.insert(name, Plan { definition: Arc::new(definition), state, restarts });
        }
    }
    plans
}

fn memory_needed(node: &Node) -> usize {
    let local_pipelines = lock(&node.local_pipelines).clone();
    worker_memory(
        node.worker.memory_limit.0,
        local_pipelines.values().map(|local| local.memory_needed()),
    )
}

/// Subscribes to the tasks of this worker's pipelines, and posts this worker's status.
fn publish_state(node: &Node, cluster: &Cluster) {
    let local_pipelines = lock(&node.local_pipelines).clone();
    let topics: BTreeSet<_> =
        local_pipelines.values().filter_map(|local| local.subscription()).collect();
    let is_cut_off = !cluster.group.assignment().borrow().is_member
        && local_pipelines.values().any(|local| local.wants_tasks());
    let mut out_of_group_since = lock(&node.out_of_group_since);
    *out_of_group_since = is_cut_off.then(|| out_of_group_since.unwrap_or_else(Timestamp::now));
    drop(out_of_group_since);
    cluster.group.subscribe(topics);

    let reports =
        local_pipelines.iter().filter_map(|(name, local)| Some((name.clone(), local.report()?)));
    let used = local_pipelines.iter().flat_map(|(name, local)| {
        local
            .tasks()
            .into_iter()
            .flat_map(|task| task.take_topics())
            .map(|topic| (name.clone(), topic.to_string()))
    });
    let inventory = node.files.borrow().inventory();
    cluster.status_store.post(inventory, reports.collect(), used.collect());
}
