//! Sets up logging, and changes log levels at run time.

use std::collections::{BTreeMap, BTreeSet};
use std::io::IsTerminal;
use std::sync::{Mutex, OnceLock};

use metrics::{describe_counter, describe_gauge, describe_histogram, gauge};
use metrics_exporter_prometheus::{BuildError, PrometheusBuilder, PrometheusHandle};
use shardgate_api::Timestamp;
use shardgate_runtime::record_gauges;
use tracing_subscriber::filter::{LevelFilter, filter_fn};
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, Registry, reload};

use crate::cluster::{Node, lock};

const MAX_LOGGERS: usize = 100;

static DEFAULT_LEVEL: OnceLock<&str> = OnceLock::new();

static FILTER: OnceLock<reload::Handle<EnvFilter, Registry>> = OnceLock::new();

/// The levels that were set at run time, by logger, each with the time of the change.
static LEVELS: Mutex<BTreeMap<String, (LevelFilter, Timestamp)>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub(crate) enum LogFormat {
    #[default]
    Text,
    Json,
}

/// RUST_LOG is applied on top of the default level, so a value that was meant for another program
/// does not silence the worker.
fn directives() -> Vec<String> {
    let given = std::env::var("RUST_LOG").unwrap_or_default();
    let set = lock(&LEVELS)
        .clone()
        .into_iter()
        .map(|(logger, (level, _))| format!("{logger}={level}").replacen("root=", "", 1));
    // The S3 client logs every retry of a call, but the final failure is reported anyway.
    [*DEFAULT_LEVEL.get().unwrap_or(&"info"), "object_store=warn"]
        .into_iter()
        .chain(given.split(','))
        .map(str::to_owned)
        .chain(set)
        .collect()
}

fn filter() -> EnvFilter {
    EnvFilter::builder().parse_lossy(directives().join(","))
}

/// Each logger's level, with the time of the change if it was set at run time. The level of `root`
/// applies to all loggers that are not listed.
pub(crate) fn levels() -> BTreeMap<String, (String, Option<Timestamp>)> {
    let levels = directives().into_iter().filter_map(|directive| {
        let (logger, level) = directive.split_once('=').unwrap_or(("root", &directive));
        let level: LevelFilter = level.parse().ok().filter(|_| !level.is_empty())?;
        Some((
            logger.to_owned(),
            (level.to_string().to_uppercase(), lock(&LEVELS).get(logger).map(|(_, at)| *at)),
        ))
    });
    levels.collect()
}

pub(crate) fn parse_level(level: &str) -> Option<LevelFilter> {
    let level = level.to_lowercase().replace("fatal", "error");
    level.parse().ok().filter(|_| level.starts_with(char::is_alphabetic))
}

pub(crate) fn is_logger(name: &str) -> bool {
    (1..=200).contains(&name.len())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_:.-".contains(c))
}

pub(crate) fn set_level(logger: &str, level: &str) -> Result<(), &'static str> {
    let level =
        parse_level(level).filter(|_| is_logger(logger)).ok_or("no such logger or level")?;
    let mut levels = lock(&LEVELS);
    if levels.len() >= MAX_LOGGERS && !levels.contains_key(logger) {
        return Err("the levels of 100 loggers are set already");
    }
    levels.insert(logger.to_owned(), (level, Timestamp::now()));
    drop(levels);
    FILTER
        .get()
        .and_then(|handle| handle.reload(filter()).ok())
        .ok_or("this worker has set up its own logs")
}

/// Commands other than `run` log only warnings and errors, unless RUST_LOG asks for more.
pub(crate) fn start_logs(format: LogFormat, is_worker: bool) {
    let _ = DEFAULT_LEVEL.set(if is_worker { "info" } else { "warn" });
    let (levels, handle) = reload::Layer::new(filter());
    let _ = FILTER.set(handle);
    // The AWS libraries log tokens and record data. Their errors are returned to us anyway.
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

    describe_histogram!(
        "shardgate_commit_duration_seconds",
        "Time from the end of a transaction's input until it has committed"
    );
    Ok(handle)
}

/// Renders the gauges from a temporary recorder. The global recorder would keep reporting ended
/// splits and former tasks forever.
pub(crate) fn render_gauges(node: &Node) -> String {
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
        describe_gauge!(
            "shardgate_task_state",
            "1 for the state that a task of this worker is in, 0 for the others"
        );
        describe_gauge!(
            "shardgate_tasks",
            "How many tasks the pipeline has in all workers together"
        );
        describe_gauge!(
            "shardgate_file_errors",
            "Mistakes that keep edits of pipeline files from counting"
        );
        let (files, locals, cut_off) =
            (node.files.borrow().clone(), lock(&node.locals).clone(), *lock(&node.cut_off));
        gauge!("shardgate_file_errors").set(files.mistakes.len() as f64);
        describe_gauge!(
            "shardgate_pipeline_state",
            "1 for what the cluster wants a pipeline to do"
        );
        if let Some(cluster) = node.cluster.get() {
            let (catalog, roll) = (&cluster.catalog, cluster.board.roll());
            for name in catalog.names() {
                let is_removed = catalog
                    .definition(&name)
                    .is_some_and(|definition| roll.is_removed(&definition));
                let state = if is_removed {
                    "removed".into()
                } else {
                    format!("{:?}", catalog.state(&name)).to_lowercase()
                };
                gauge!("shardgate_pipeline_state", "pipeline" => name, "state" => state).set(1);
            }
        }
        for name in files.pipelines.keys().chain(locals.keys()).collect::<BTreeSet<_>>() {
            let local = locals.get(name);
            let tasks = local.map(|local| local.tasks()).unwrap_or_default();
            record_gauges(
                name,
                &tasks,
                cut_off.filter(|_| local.is_none_or(|local| local.wants_tasks())),
            );
            if let Some(report) = local.and_then(|local| local.report()) {
                gauge!("shardgate_tasks", "pipeline" => name.clone()).set(report.task_count.max(1));
            }
        }
    });
    recorder.handle().render()
}
