//! The endpoints `/healthz`, `/readyz` and `/metrics`.

use std::sync::Arc;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use metrics_exporter_prometheus::PrometheusHandle;
use shardgate_runtime::TaskState;

use super::metrics::render_gauges;
use crate::cluster::{Node, lock};

pub(crate) fn routes(node: &Arc<Node>, metrics: PrometheusHandle) -> Router {
    let [ready, measured] = [node; 2].map(Arc::clone);
    let readiness = async move || match &unready_reasons(&ready)[..] {
        [] => (StatusCode::OK, "ok\n".into()),
        reasons => (StatusCode::SERVICE_UNAVAILABLE, reasons.join("\n") + "\n"),
    };
    let metrics = async move || {
        let page = metrics.render() + &render_gauges(&measured);
        ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page)
    };
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readiness))
        .route("/metrics", get(metrics))
}

/// Why the worker is not ready. It is ready when its own tasks are running, and every other task of
/// its pipelines has a worker.
fn unready_reasons(node: &Node) -> Vec<String> {
    let Some(cluster) = node.cluster.get() else {
        return vec!["the worker has not reached the cluster's Kafka".into()];
    };
    let mut reasons = Vec::new();
    reasons.extend(node.stop.is_cancelled().then(|| "the worker is stopping".into()));
    reasons.extend(lock(&node.out_of_group_since).map(|_| "the worker is not in the group".into()));
    let local_pipelines = lock(&node.local_pipelines).clone();
    let live_workers = cluster.status_store.live_workers();
    for (name, local) in local_pipelines.iter().filter(|(_, local)| local.wants_tasks()) {
        let Some(own) = local.report().filter(|_| local.subscription().is_some()) else {
            reasons.push(format!("{name}: this worker does not take its tasks"));
            continue;
        };
        let all = cluster.status_store.reports(name, &live_workers);
        for task in 0..own.task_count {
            let is_taken = || {
                all.iter().any(|(_, report)| {
                    report.definition == own.definition && report.tasks.contains_key(&task)
                })
            };
            match own.tasks.get(&task).map(|task| task.state) {
                Some(TaskState::Running | TaskState::Paused | TaskState::Finished) => {}
                Some(state) => reasons.push(format!("{name} task {task}: {}", state.name())),
                None if is_taken() => {}
                None => reasons.push(format!("{name} task {task}: unassigned")),
            }
        }
    }
    reasons
}
