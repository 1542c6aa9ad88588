//! `shardgate run`: runs a worker until it receives a signal, or until its backfills are done.

use std::collections::BTreeSet;
use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use futures_util::future::OptionFuture;
use shardgate_api::Registry;
use shardgate_api::config::{Secret, parse};
use shardgate_kafka::Connection;
use shardgate_runtime::register_metrics;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tracing::{error, info, warn};

use super::until_done;
use crate::cluster::Node;
use crate::config::{self, Listen, Loaded, TOKEN_VARIABLE};
use crate::rest::{self, server, tls};
use crate::telemetry::{self, probes};
use crate::terminal::usage_error;

const DEFAULT_LISTEN: &str = "127.0.0.1:8083";

/// How often to drain histogram samples, which would pile up if nobody scrapes the metrics.
const METRICS_UPKEEP: Duration = Duration::from_secs(5);

#[derive(Args)]
pub(crate) struct Options {
    /// Pipeline files, or folders of them. Changes are picked up while running.
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// The worker file [default: worker.yaml beside the pipelines].
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where to serve the REST API, /healthz, /readyz and /metrics [default: 127.0.0.1:8083].
    #[arg(long, value_name = "ADDR", env = "SHARDGATE_LISTEN")]
    listen: Option<Listen>,
    /// Where to serve only /healthz, /readyz and /metrics.
    #[arg(long, value_name = "ADDR", env = "SHARDGATE_METRICS_LISTEN")]
    metrics_listen: Option<Listen>,
    /// Exits 0 once every pipeline has reached its source's `end`, and 1 if a task fails or a signal
    /// comes first.
    #[arg(long)]
    until_done: bool,
}

/// Applies the command-line options over the worker file. Returns the cluster's Kafka, if there is
/// one.
fn apply_options(loaded: &mut Loaded, options: &Options) -> Result<Option<Connection>, String> {
    let worker = &mut loaded.worker;
    worker.api.listen = options.listen.or(worker.api.listen);
    worker.metrics.listen = options.metrics_listen.or(worker.metrics.listen);
    let token = std::env::var(TOKEN_VARIABLE).ok().filter(|token| !token.trim().is_empty());
    let token = token.and_then(|token| parse::<Secret>(&token.into()).ok());
    worker.api.token = worker.api.token.take().or(token);
    if worker.api.listen.is_some_and(|address| !address.0.ip().is_loopback())
        && worker.api.token.is_none()
        && !worker.api.insecure
    {
        return Err(format!(
            "the API would listen beyond loopback without a token. Set `api.token` or {TOKEN_VARIABLE}, or \
             `api.insecure: true` if only trusted clients can reach it. To expose only metrics, use --metrics-listen"
        ));
    }
    worker.kafka = worker.cluster_kafka().cloned();
    if worker.kafka.is_none() && loaded.pipelines.is_empty() {
        return Err(
            "there is nothing to run: name a pipeline file, or a worker file with `kafka`".into()
        );
    }
    worker.kafka.as_ref().map(config::connect).transpose().map_err(|error| error.to_string())
}

pub(crate) fn run(options: &Options, registry: Registry) -> ExitCode {
    let paths = &options.paths;
    let mut loaded = match config::load(paths, options.config.as_deref(), &registry) {
        Ok(loaded) => loaded,
        Err(diagnostics) => return usage_error(&diagnostics),
    };
    let kafka = match apply_options(&mut loaded, options) {
        Ok(kafka) => kafka,
        Err(error) => return usage_error(&[error]),
    };
    let awaited = options.until_done.then(|| until_done::names(&loaded.pipelines)).transpose();
    let (awaited, tls) = match (awaited, tls::acceptor(&loaded.worker)) {
        (Ok(awaited), Ok(tls)) => (awaited, tls),
        (Err(error), _) | (_, Err(error)) => return usage_error(&[error]),
    };
    let outcome = tokio::runtime::Runtime::new().map_err(Box::from).and_then(|runtime| {
        let outcome = runtime.block_on(serve(loaded, paths, registry, kafka, tls, awaited));
        // A call that is stuck in a client library must not outlast `shutdown_timeout`.
        runtime.shutdown_background();
        outcome
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            error!("{error}");
            ExitCode::FAILURE
        }
    }
}

async fn serve(
    loaded: Loaded,
    paths: &[PathBuf],
    registry: Registry,
    kafka: Option<Connection>,
    tls: Option<TlsAcceptor>,
    awaited: Option<BTreeSet<String>>,
) -> Result<(), Box<dyn Error>> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let metrics = telemetry::start_metrics()?;
    loaded
        .pipelines
        .iter()
        .for_each(|file| register_metrics(&file.pipeline.name, file.pipeline.tasks));
    let listener = bind(loaded.worker.api.listen).await?;
    let metrics_listener = match loaded.worker.metrics.listen {
        Some(address) => {
            bind(Some(address)).await.map_err(|error| format!("`metrics.listen`: {error}"))?
        }
        None => None,
    };
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let id = match &listener {
        Some(listener) => format!("{host}:{}", listener.local_addr()?.port()),
        None => format!("{host}:pid-{}", std::process::id()),
    };

    let (node, membership) = Node::new(loaded, paths, registry, id, kafka);
    let probes = probes::routes(&node, metrics.clone());
    let all = rest::routes(&node).merge(probes.clone());
    for (listener, routes, tls, message) in
        [(metrics_listener, probes, None, "serving metrics"), (listener, all, tls, "listening")]
    {
        if let Some(listener) = listener {
            info!(address = %listener.local_addr()?, worker_id = node.id, "{message}");
            tokio::spawn(server::serve(listener, routes, tls));
        }
    }

    let mut membership = std::pin::pin!(membership);
    let interrupted = match awaited {
        Some(_) => {
            Err("stopped before the end; the next run continues from the checkpoints".to_owned())
        }
        None => Ok(()),
    };
    let mut done =
        Box::pin(OptionFuture::from(awaited.map(|names| until_done::wait(&node, names))));
    let outcome = loop {
        tokio::select! {
            _ = terminate.recv() => break interrupted,
            _ = interrupt.recv() => break interrupted,
            Some(outcome) = &mut done => break outcome,
            () = &mut membership => return Err("the worker has lost its connection to the cluster".into()),
            () = sleep(METRICS_UPKEEP) => metrics.run_upkeep(),
        }
    };
    // This removes the progress bar.
    drop(done);
    info!("stopping: committing what was read");
    node.stop.cancel();
    let in_time = tokio::select! {
        finished = timeout(node.worker.shutdown_timeout.0, membership) => finished.is_ok(),
        _ = interrupt.recv() => false,
    };
    if !in_time {
        return Err(
            "stopped before the last commit ended; the next run resumes from the checkpoint".into(),
        );
    }
    info!("stopped");
    Ok(outcome?)
}

/// Failing to bind a configured address is an error. Failing to bind the default address is only a
/// warning, because another worker may be using it.
async fn bind(listen: Option<Listen>) -> Result<Option<TcpListener>, String> {
    match listen {
        Some(Listen(address)) => match TcpListener::bind(address).await {
            Ok(listener) => Ok(Some(listener)),
            Err(error) => Err(format!("cannot listen on {address}: {error}")),
        },
        None => match TcpListener::bind(DEFAULT_LISTEN).await {
            Ok(listener) => Ok(Some(listener)),
            Err(error) => {
                warn!(%error, "cannot listen on {DEFAULT_LISTEN}; pass --listen to get the API, health checks and metrics");
                Ok(None)
            }
        },
    }
}
