//! `/healthz`, `/readyz` and `/metrics`.

use std::fmt::Write;
use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use metrics_exporter_prometheus::PrometheusHandle;
use shardgate_runtime::{Status, TaskState};
use tokio_util::sync::CancellationToken;

use crate::telemetry;

pub(crate) struct Observed {
    pub pipelines: Vec<Status>,
    pub metrics: PrometheusHandle,
    pub stop: CancellationToken,
}

pub(crate) fn routes(observed: Observed) -> Router {
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readiness))
        .route("/metrics", get(metrics))
        .with_state(Arc::new(observed))
}

/// Ready while every task that should run does. Otherwise it names those that do not.
async fn readiness(State(observed): State<Arc<Observed>>) -> (StatusCode, String) {
    let mut reasons = String::new();
    if observed.stop.is_cancelled() {
        reasons.push_str("the worker is stopping\n");
    }
    for status in &observed.pipelines {
        for (task, state) in status.tasks().into_iter().enumerate() {
            if !matches!(state, TaskState::Running | TaskState::Stopped) {
                let _ = writeln!(reasons, "{} task {task}: {}", status.pipeline(), state.name());
            }
        }
    }
    if reasons.is_empty() {
        (StatusCode::OK, "ok\n".into())
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, reasons)
    }
}

async fn metrics(State(observed): State<Arc<Observed>>) -> impl IntoResponse {
    let page = observed.metrics.render() + &telemetry::render_lag(&observed.pipelines);
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page)
}
