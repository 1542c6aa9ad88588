//! The routes that report a pipeline's status, and that pause, resume, stop and restart it.

use std::collections::BTreeMap;

use axum::extract::{Path, RawQuery};
use serde_json::{Value, json};
use shardgate_api::Timestamp;
use shardgate_runtime::{DeadLetterCounts, TaskState};
use tracing::info;

use super::health::Evidence;
use super::reply::{ApiError, Reply, parameter, quoted, reply};
use super::{Api, VERSION, flat};
use crate::cluster::catalog::Definition;
use crate::cluster::status_store::{LiveWorkers, Report};
use crate::config::State;

/// The status of a connector or a task, with Kafka Connect's state names.
#[derive(Clone)]
pub(super) struct Condition {
    state: &'static str,
    worker_id: String,
    trace: Option<String>,
}

impl Condition {
    fn to_json(&self, task: Option<u32>) -> Value {
        let fields = [
            ("id", task.map(Value::from)),
            ("state", Some(self.state.into())),
            ("worker_id", Some(self.worker_id.as_str().into())),
            ("version", Some(VERSION.into())),
            ("trace", self.trace.as_deref().map(Value::from)),
        ];
        fields.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }
}

/// The status of one pipeline, combined from the reports of all live workers.
pub(super) struct Overview {
    connector: Condition,
    pub tasks: BTreeMap<u32, Condition>,
    /// The other fields of the status object.
    rest: Value,
}

impl Overview {
    pub(super) fn to_json(&self) -> Value {
        let mut status = self.rest.clone();
        status["connector"] = self.connector.to_json(None);
        status["tasks"] = self.tasks.iter().map(|(id, task)| task.to_json(Some(*id))).collect();
        status
    }
}

impl Api {
    pub(super) fn is_stopped(&self, definition: &Definition, live_workers: &LiveWorkers) -> bool {
        self.cluster.catalog.state(definition.name()) == State::Stopped
            || live_workers.is_removed(definition)
    }

    pub(super) fn overview(&self, definition: &Definition, live_workers: &LiveWorkers) -> Overview {
        let (name, digest) = (definition.name(), definition.digest());
        let mut reports = self.cluster.status_store.reports(name, live_workers);
        let is_stopped = self.is_stopped(definition, live_workers)
            && reports.iter().all(|(_, report)| report.tasks.is_empty());
        reports.retain(|(_, report)| report.definition == digest && !is_stopped);

        let count = reports.iter().map(|(_, report)| report.task_count).max().unwrap_or(0);
        let unassigned = Condition { state: "UNASSIGNED", worker_id: String::new(), trace: None };
        let mut tasks: BTreeMap<_, _> = (0..count).map(|task| (task, unassigned.clone())).collect();
        for (worker_id, report) in &reports {
            for (number, task) in report.tasks.range(..count) {
                let state = match task.state {
                    TaskState::Starting => "UNASSIGNED",
                    // Kafka Connect's clients know no state for a task that has finished.
                    TaskState::Running | TaskState::Finished => "RUNNING",
                    TaskState::Restarting => "RESTARTING",
                    TaskState::Failed => "FAILED",
                    TaskState::Paused => "PAUSED",
                };
                tasks.insert(
                    *number,
                    Condition { state, worker_id: worker_id.clone(), trace: task.trace.clone() },
                );
            }
        }

        let able = reports.iter().find(|(_, report)| report.refusal.is_none());
        let (worker_id, trace) = match able.or(reports.first()) {
            Some((worker_id, report)) => (worker_id.clone(), report.refusal.clone()),
            None => (self.node.id.clone(), None),
        };
        let state = match self.cluster.catalog.state(name) {
            _ if is_stopped => "STOPPED",
            _ if trace.is_some() => "FAILED",
            _ if able.is_none() => "UNASSIGNED",
            State::Paused => "PAUSED",
            State::Running | State::Stopped => "RUNNING",
        };
        let mut rest = json!({ "name": name, "connector": {}, "tasks": [], "type": flat::kind(&definition.pipeline), "managed_by": definition.managed_by });
        let mut errors: Vec<_> = reports.iter().flat_map(|(_, report)| &report.errors).collect();
        errors.sort_by_key(|error| std::cmp::Reverse(error.at));
        if !errors.is_empty() {
            rest["recent_errors"] = json!(errors);
        }
        let broken = live_workers.file_versions(name).find_map(|held| held.error.as_deref());
        let differs = live_workers.file_versions(name).any(|held| held.definition != digest);
        let broken = broken.or(differs.then_some(
            "a worker's file differs from the version that runs; the highest `revision` wins",
        ));
        if live_workers.is_removed(definition) {
            rest["file_removed"] = true.into();
            rest["file_error"] = "no worker has its file".into();
        } else if let Some(error) = broken {
            rest["file_error"] = error.into();
        }
        let mut dead_letters = DeadLetterCounts::default();
        reports.iter().for_each(|(_, report)| dead_letters.merge(&report.dead_letters));
        let evidence = Evidence {
            state: if is_stopped { State::Stopped } else { self.cluster.catalog.state(name) },
            refusal: trace.as_deref(),
            file_error: rest["file_error"].as_str(),
            task_count: count,
            reports: &reports,
            dead_letters: &dead_letters,
        };
        rest["health"] = json!(evidence.health(Timestamp::now()));
        if !dead_letters.is_empty() {
            rest["dead_letters"] = json!(dead_letters);
        }
        if let Some(share) = Report::share_done(reports.iter().map(|(_, report)| report)) {
            rest["share_done"] = json!((f64::from(share) * 1000.0).round() / 1000.0);
        }
        Overview { connector: Condition { state, worker_id, trace }, tasks, rest }
    }

    async fn find_overview(&self, name: &str) -> Result<Overview, ApiError> {
        Ok(self.overview(&self.find(name).await?, &self.cluster.status_store.live_workers()))
    }

    async fn set_state(&self, name: &str, state: State, code: u16) -> Reply {
        let definition = self.find_newest(name).await?;
        if state == State::Running
            && self.cluster.status_store.live_workers().is_removed(&definition)
        {
            return Err(ApiError::new(
                409,
                format!(
                    "No worker has the file of {name}. Put it back, or send a config to take the pipeline over"
                ),
            ));
        }
        self.cluster.catalog.set_state(name, state).await.map_err(|error| self.failed(&error))?;
        info!(pipeline = name, ?state, "its state was set through the API");
        reply(code, Value::Null)
    }

    async fn find_task(&self, name: &str, task: &str) -> Result<(u32, Condition), ApiError> {
        let mut tasks = self.find_overview(name).await?.tasks;
        let found = task.parse().ok().and_then(|number| tasks.remove_entry(&number));
        found.ok_or_else(|| {
            ApiError::new(404, format!("No status found for task {name}-{}", quoted(task)))
        })
    }
}

pub(super) async fn whole(api: Api, Path(name): Path<String>) -> Reply {
    reply(200, api.find_overview(&name).await?.to_json())
}

pub(super) async fn task(api: Api, Path((name, task)): Path<(String, String)>) -> Reply {
    let (number, task) = api.find_task(&name, &task).await?;
    reply(200, task.to_json(Some(number)))
}

pub(super) async fn pause(api: Api, Path(name): Path<String>) -> Reply {
    api.set_state(&name, State::Paused, 202).await
}

pub(super) async fn resume(api: Api, Path(name): Path<String>) -> Reply {
    api.set_state(&name, State::Running, 202).await
}

pub(super) async fn stop(api: Api, Path(name): Path<String>) -> Reply {
    api.set_state(&name, State::Stopped, 204).await
}

pub(super) async fn restart(api: Api, Path(name): Path<String>, query: RawQuery) -> Reply {
    let [with_tasks, only_failed] =
        ["includeTasks", "onlyFailed"].map(|flag| parameter(&query, flag) == ["true"]);
    api.cluster.status_store.sync().await.map_err(|error| api.failed(&error))?;
    let (mut overview, mut tasks) = (api.find_overview(&name).await?, Vec::new());
    for (number, task) in overview
        .tasks
        .iter_mut()
        .filter(|(_, task)| with_tasks && (!only_failed || task.state == "FAILED"))
    {
        (task.state, task.trace) = ("RESTARTING", None);
        tasks.push(*number);
    }
    api.cluster.catalog.restart(&name, &tasks).await.map_err(|error| api.failed(&error))?;
    info!(pipeline = name, ?tasks, "restarted through the API");
    if !only_failed || overview.connector.state == "FAILED" {
        (overview.connector.state, overview.connector.trace) = ("RESTARTING", None);
    }
    if with_tasks || only_failed { reply(202, overview.to_json()) } else { reply(204, Value::Null) }
}

pub(super) async fn restart_task(api: Api, Path((name, task)): Path<(String, String)>) -> Reply {
    let (number, _) = api.find_task(&name, &task).await?;
    api.cluster.catalog.restart(&name, &[number]).await.map_err(|error| api.failed(&error))?;
    reply(204, Value::Null)
}

/// As in Kafka Connect, an unknown name gets an empty list and not an error.
pub(super) async fn topics(api: Api, Path(name): Path<String>) -> Reply {
    reply(200, json!({ &name: { "topics": api.cluster.status_store.topics(&name) } }))
}

pub(super) async fn reset_topics(api: Api, Path(name): Path<String>) -> Reply {
    api.cluster.status_store.forget_topics(&name).await.map_err(|error| api.failed(&error))?;
    reply(202, Value::Null)
}
