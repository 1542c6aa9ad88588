//! `run --until-done`: waits until the worker's pipelines have finished, or one has failed.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use shardgate_runtime::TaskState;

use super::names_to_run;
use crate::cluster::status_store::Report;
use crate::cluster::{Node, lock};
use crate::config::{PipelineFile, State};
use crate::terminal::Progress;

const INTERVAL: Duration = Duration::from_millis(200);
const STEPS: u64 = 10_000;

/// The names of the pipelines to wait for. Fails if one of them can never finish.
pub(super) fn names(files: &[PipelineFile]) -> Result<BTreeSet<String>, String> {
    let names = names_to_run(files);
    let is_endless = |file: &&PipelineFile| file.pipeline.source.end().is_none();
    match files.iter().filter(|file| names.contains(&file.pipeline.name)).find(is_endless) {
        Some(file) => Err(format!(
            "--until-done would wait forever, because the source of {} has no `end`",
            file.pipeline.name
        )),
        None if names.is_empty() => {
            Err("--until-done needs a pipeline file that is not stopped".into())
        }
        None => Ok(names),
    }
}

/// The error names the first failure.
pub(super) async fn wait(node: &Node, mut unfinished: BTreeSet<String>) -> Result<(), String> {
    let (began, count) = (Instant::now(), unfinished.len());
    let progress = Progress::start("copying", STEPS);
    while !unfinished.is_empty() {
        tokio::time::sleep(INTERVAL).await;
        let mut done = (count - unfinished.len()) as f32;
        for name in unfinished.clone() {
            let reports = reports(node, &name, began)?;
            let tasks = || reports.iter().flat_map(|report| &report.tasks);
            if let Some((number, task)) = tasks().find(|(_, task)| task.state == TaskState::Failed)
            {
                let cause = task.trace.as_deref().and_then(|trace| trace.lines().next());
                return Err(format!(
                    "task {number} of {name} has failed: {}",
                    cause.unwrap_or_default()
                ));
            }
            // A task is finished only when all tasks of its pipeline are.
            if tasks().any(|(_, task)| task.state == TaskState::Finished) {
                unfinished.remove(&name);
            }
            done += Report::share_done(&reports).unwrap_or(0.0);
        }
        progress.set((done / count as f32 * STEPS as f32) as u64);
    }
    Ok(())
}

/// This worker's report, and those of the other workers that run the same definition. The reports of
/// a worker that died before `began` are left out.
fn reports(node: &Node, name: &str, began: Instant) -> Result<Vec<Report>, String> {
    let local = lock(&node.local_pipelines).get(name).cloned();
    let Some((cluster, local)) = node.cluster.get().zip(local) else { return Ok(Vec::new()) };
    if cluster.catalog.state(name) == State::Stopped {
        return Err(format!("{name} is stopped in the cluster. Run: shardgate resume {name}"));
    }
    let Some(own) = local.report() else { return Ok(Vec::new()) };
    if let Some(refusal) = own.refusal.as_ref().filter(|_| own.task_count == 0) {
        return Err(format!("this worker cannot run {name}: {refusal}"));
    }
    let live_workers = cluster.status_store.live_workers_since(Some(began));
    let others = cluster.status_store.reports(name, &live_workers).into_iter();
    let others =
        others.filter(|(id, report)| *id != node.id && report.definition == own.definition);
    let mut reports: Vec<_> = others.map(|(_, report)| report).collect();
    reports.push(own);
    Ok(reports)
}
