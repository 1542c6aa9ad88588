//! Sets up the Prometheus recorder, and renders the gauges for `/metrics`.

use std::collections::BTreeSet;

use metrics::{describe_counter, describe_gauge, describe_histogram, gauge};
use metrics_exporter_prometheus::{BuildError, PrometheusBuilder, PrometheusHandle};
use shardgate_runtime::record_gauges;

use crate::cluster::{Node, lock};

pub(crate) fn start_metrics() -> Result<PrometheusHandle, BuildError> {
    let seconds = [0.0025, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0];
    let handle = PrometheusBuilder::new().set_buckets(&seconds)?.install_recorder()?;
    describe_counter!(
        "shardgate_records_read_total",
        "Records taken from the source, including records read again after a restart"
    );
    describe_counter!(
        "shardgate_records_committed_total",
        "Records in transactions that are known to have committed"
    );
    describe_counter!(
        "shardgate_source_errors_total",
        "Failed calls to the source that were retried, not counting throttling"
    );
    describe_counter!("shardgate_task_restarts_total", "Restarts of a task from its checkpoint");
    describe_gauge!(
        "shardgate_buffered_bytes",
        "Memory of the records that were read and that the sink has not acknowledged"
    );
    describe_counter!(
        "shardgate_dead_letters_total",
        "Dead letters in transactions that are known to have committed"
    );
    describe_gauge!(
        "shardgate_state_bytes",
        "Memory of the transforms' state, as `state_limit` counts it"
    );

    describe_histogram!(
        "shardgate_commit_duration_seconds",
        "Time from the end of a transaction's input until it has committed"
    );
    Ok(handle)
}

/// Renders the gauges from a temporary recorder. The global recorder would keep reporting ended
/// splits and former tasks forever.
pub(super) fn render_gauges(node: &Node) -> String {
    let recorder = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, || {
        describe_gauge!("shardgate_lag_seconds", "How far the slowest split is behind");
        describe_gauge!(
            "shardgate_split_lag_seconds",
            "Seconds since the time up to which the split has been delivered"
        );
        describe_gauge!(
            "shardgate_retention_headroom_seconds",
            "The smallest retention headroom of any split"
        );
        describe_gauge!(
            "shardgate_split_retention_headroom_seconds",
            "The time left until the split's oldest undelivered record expires"
        );
        describe_gauge!(
            "shardgate_task_state",
            "1 for the state that a task of this worker is in, 0 for the others"
        );
        describe_gauge!("shardgate_tasks", "The pipeline's number of tasks across all workers");
        describe_gauge!(
            "shardgate_file_errors",
            "Errors that keep edits of pipeline files from being applied"
        );
        // A lock is held until the end of its statement. Holding two of these could deadlock.
        let files = node.files.borrow().clone();
        let local_pipelines = lock(&node.local_pipelines).clone();
        let out_of_group_since = *lock(&node.out_of_group_since);
        gauge!("shardgate_file_errors").set(files.diagnostics.len() as f64);
        describe_gauge!("shardgate_pipeline_state", "1 for the pipeline's desired state");
        if let Some(cluster) = node.cluster.get() {
            let (catalog, live_workers) = (&cluster.catalog, cluster.status_store.live_workers());
            for name in catalog.names() {
                let is_removed = catalog
                    .definition(&name)
                    .is_some_and(|definition| live_workers.is_removed(&definition));
                let state = if is_removed {
                    "removed".into()
                } else {
                    format!("{:?}", catalog.state(&name)).to_lowercase()
                };
                gauge!("shardgate_pipeline_state", "pipeline" => name, "state" => state).set(1);
            }
        }
        for name in files.pipelines.keys().chain(local_pipelines.keys()).collect::<BTreeSet<_>>() {
            let local = local_pipelines.get(name);
            let tasks = local.map(|local| local.tasks()).unwrap_or_default();
            record_gauges(
                name,
                &tasks,
                out_of_group_since.filter(|_| local.is_none_or(|local| local.wants_tasks())),
            );
            if let Some(report) = local.and_then(|local| local.report()) {
                gauge!("shardgate_tasks", "pipeline" => name.clone()).set(report.task_count.max(1));
            }
        }
    });
    recorder.handle().render()
}
