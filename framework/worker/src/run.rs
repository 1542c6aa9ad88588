//! `shardgate run`.

use std::error::Error;
use std::process::ExitCode;
use std::time::Duration;

use shardgate_runtime::{Memory, Status, TaskState};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{error, error_span, info, warn};

use crate::files::{Listen, Loaded};
use crate::http::{self, Observed};
use crate::telemetry;

const DEFAULT_LISTEN: &str = "127.0.0.1:8083";

/// Histogram samples pile up between these runs if nobody scrapes.
const METRICS_UPKEEP: Duration = Duration::from_secs(5);

pub(crate) fn run(loaded: Loaded, listen: Option<Listen>) -> ExitCode {
    let outcome = tokio::runtime::Runtime::new().map_err(Box::from).and_then(|runtime| {
        let outcome = runtime.block_on(serve(loaded, listen));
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

async fn serve(loaded: Loaded, listen: Option<Listen>) -> Result<(), Box<dyn Error>> {
    let Loaded { worker, pipelines } = loaded;
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let metrics = telemetry::start_metrics()?;
    let listener = bind(listen.or(worker.api.listen)).await?;
    let metrics_listener = match worker.metrics.listen {
        Some(address) => {
            bind(Some(address)).await.map_err(|error| format!("`metrics.listen`: {error}"))?
        }
        None => None,
    };

    let memory = Memory::new(worker.memory_limit.0);
    let stop = CancellationToken::new();
    let mut observed =
        Observed { pipelines: Vec::new(), metrics: metrics.clone(), stop: stop.clone() };
    let mut running = JoinSet::new();
    for file in pipelines {
        let pipeline = file.pipeline;
        let state = if file.should_run { TaskState::Starting } else { TaskState::Stopped };
        error_span!("pipeline", pipeline = pipeline.name)
            .in_scope(|| info!(tasks = pipeline.tasks, state = state.name(), "loaded"));
        let status = Status::new(&pipeline.name, pipeline.tasks, state);
        observed.pipelines.push(status.clone());
        if file.should_run {
            running.spawn(pipeline.run(memory.clone(), status, stop.clone()));
        }
    }
    let routes = http::routes(observed);
    for (listener, message) in [(metrics_listener, "serving metrics"), (listener, "listening")] {
        if let Some(listener) = listener {
            info!(address = %listener.local_addr()?, "{message}");
            tokio::spawn(axum::serve(listener, routes.clone()).into_future());
        }
    }

    loop {
        tokio::select! {
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            () = sleep(METRICS_UPKEEP) => metrics.run_upkeep(),
        }
    }
    info!("stopping: committing what was read");
    stop.cancel();
    let finished = async { while running.join_next().await.is_some() {} };
    let in_time = tokio::select! {
        finished = timeout(worker.shutdown_timeout.0, finished) => finished.is_ok(),
        _ = interrupt.recv() => false,
    };
    if !in_time {
        return Err(
            "stopped before the last commit ended; the next run resumes from the checkpoint".into(),
        );
    }
    info!("stopped");
    Ok(())
}

/// An address that was asked for must work. The default one may belong to another worker.
async fn bind(listen: Option<Listen>) -> Result<Option<TcpListener>, String> {
    match listen {
        Some(Listen(address)) => match TcpListener::bind(address).await {
            Ok(listener) => Ok(Some(listener)),
            Err(error) => Err(format!("cannot listen on {address}: {error}")),
        },
        None => match TcpListener::bind(DEFAULT_LISTEN).await {
            Ok(listener) => Ok(Some(listener)),
            Err(error) => {
                warn!(%error, "cannot listen on {DEFAULT_LISTEN}; pass --listen to get health checks and metrics");
                Ok(None)
            }
        },
    }
}
