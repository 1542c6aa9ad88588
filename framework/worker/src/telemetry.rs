//! Sets up logs and metrics.

use std::io::IsTerminal;

use metrics::{describe_counter, describe_gauge, describe_histogram};
use metrics_exporter_prometheus::{BuildError, PrometheusBuilder, PrometheusHandle};
use shardgate_runtime::Status;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub(crate) enum LogFormat {
    #[default]
    Text,
    Json,
}

pub(crate) fn start_logs(format: LogFormat) {
    // RUST_LOG refines the default, so one meant for another program silences nothing.
    let levels = EnvFilter::builder()
        .parse_lossy(format!("info,{}", std::env::var("RUST_LOG").unwrap_or_default()));
    // The AWS libraries log tokens and record data, and their errors reach us anyway.
    let without_aws = filter_fn(|event| !event.target().starts_with("aws_"));
    let logs = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    let logs = match format {
        LogFormat::Text => logs.with_ansi(std::io::stderr().is_terminal()).boxed(),
        LogFormat::Json => logs.json().flatten_event(true).with_span_list(false).boxed(),
    };
    // A custom worker may have set up its own logs.
    let _ = tracing_subscriber::registry().with(levels).with(without_aws).with(logs).try_init();
}

pub(crate) fn start_metrics() -> Result<PrometheusHandle, BuildError> {
    let seconds = [0.0025, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0];
    let handle = PrometheusBuilder::new().set_buckets(&seconds)?.install_recorder()?;
    describe_counter!(
        "shardgate_records_read_total",
        "Records taken from the source, those read again after a restart included"
    );
    describe_counter!(
        "shardgate_records_committed_total",
        "Records in transactions that are known to have committed"
    );
    describe_counter!(
        "shardgate_source_errors_total",
        "Failed calls to the source that were retried, throttling aside"
    );
    describe_counter!(
        "shardgate_task_restarts_total",
        "Times that a task went back to its checkpoint"
    );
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
    describe_gauge!("shardgate_task_state", "1 for the state that a task is in, 0 for the others");
    describe_histogram!(
        "shardgate_commit_duration_seconds",
        "Time from the end of a transaction's input until it has committed"
    );
    Ok(handle)
}

/// The gauges of lag, from a recorder of their own: the global one would keep ended splits for ever.
pub(crate) fn render_lag(pipelines: &[Status]) -> String {
    let recorder = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, || {
        describe_gauge!("shardgate_lag_seconds", "How far the slowest split is behind");
        describe_gauge!(
            "shardgate_split_lag_seconds",
            "How long ago the time lies through which the split is delivered"
        );
        describe_gauge!("shardgate_retention_headroom_seconds", "The least headroom of any split");
        describe_gauge!(
            "shardgate_split_retention_headroom_seconds",
            "The time left until the split's oldest undelivered record expires"
        );
        pipelines.iter().for_each(Status::record_lag);
    });
    recorder.handle().render()
}
