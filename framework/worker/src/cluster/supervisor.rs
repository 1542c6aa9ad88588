//! Runs this worker's tasks of one pipeline. Each pipeline has its own supervisor, so no pipeline
//! waits for another.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::OptionFuture;
use shardgate_api::Error;
use shardgate_kafka::{Assignment, Lease};
use shardgate_runtime::{
    Backoff, Memory, Pipeline, PipelineMemory, Runner, TaskState, TaskStatus, register_metrics,
};
use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, error, info, warn};

use super::catalog::{Definition, Restarts};
use super::local_pipeline::{LocalPipeline, LocalState};
use super::{Cluster, Node, explain, lock, rotation};
use crate::config::State;

/// The catalog's entries for the pipeline.
#[derive(Clone, PartialEq)]
pub(super) struct Plan {
    pub definition: Arc<Definition>,
    pub state: State,
    pub restarts: Restarts,
}

/// A task that was started, and may have failed since.
struct Started {
    stop: CancellationToken,
    handle: JoinHandle<()>,
    /// The offset of the latest restart request at the time when the task started.
    restart: Option<i64>,
}

struct Supervisor {
    node: Arc<Node>,
    cluster: Arc<Cluster>,
    local: Arc<LocalPipeline>,
    memory: Option<Memory>,
    /// The definition's digest and the latest restart request at the time of the last build.
    built: Option<(String, Option<i64>)>,
    runner: Option<Runner>,
    /// The digest of the values of the references that the runner was built with.
    values: Option<String>,
    /// The value of `Assignment::missing_topics` when the tasks topic was last prepared.
    prepared: Option<u64>,
    started: BTreeMap<u32, Started>,
    retry: Option<Instant>,
    backoff: Backoff,
}

/// Returns after `plans` is closed and the tasks have ended.
pub(super) async fn supervise(
    node: Arc<Node>,
    cluster: Arc<Cluster>,
    local: Arc<LocalPipeline>,
    mut plans: watch::Receiver<Plan>,
) {
    let mut assignment = cluster.group.assignment();
    let mut supervisor = Supervisor {
        node,
        cluster,
        local,
        memory: None,
        built: None,
        runner: None,
        values: None,
        prepared: None,
        started: BTreeMap::new(),
        retry: None,
        backoff: Backoff::default(),
    };
    loop {
        let plan = plans.borrow_and_update().clone();
        let stop = supervisor.node.stop.clone();
        assignment.mark_unchanged();
        stop.run_until_cancelled(supervisor.follow(&plan, &assignment)).await;
        supervisor.node.changed.notify_one();
        let runner = supervisor.runner.clone();
        tokio::select! {
            biased;
            changed = plans.changed() => if changed.is_err() { break },
            _ = assignment.changed() => {}
            () = supervisor.secrets_changed(&plan), if runner.is_some() => {
                info!("a secret has changed while tasks are failing; starting them again with its new value");
                supervisor.end_tasks(|_, _| true).await;
                supervisor.built = None;
            }
            Some(error) = OptionFuture::from(runner.as_ref().map(Runner::disagreement)) => supervisor.withdraw(&error).await,
            () = sleep_until(supervisor.retry.unwrap_or_else(Instant::now)), if supervisor.retry.is_some() && !stop.is_cancelled() => {}
        }
    }
    supervisor.end_tasks(|_, _| true).await;
    *lock(&supervisor.local.0) = LocalState { is_stopped: true, ..LocalState::default() };
}

impl Supervisor {
    async fn follow(&mut self, plan: &Plan, assignment: &watch::Receiver<Assignment>) {
        let is_retry = self.retry.take_if(|at| *at <= Instant::now()).is_some();
        if plan.state == State::Stopped {
            self.end_tasks(|_, _| true).await;
            lock(&self.node.prebuilt).remove(plan.definition.name());
            (self.memory, self.built, self.runner, self.prepared, self.retry) = Default::default();
            *lock(&self.local.0) = LocalState { is_stopped: true, ..LocalState::default() };
            return;
        }
        let wanted = (plan.definition.digest(), plan.restarts.get(&None).copied());
        if self.built.as_ref() != Some(&wanted) || is_retry && self.runner.is_none() {
            if self.built.as_ref().is_some_and(|(digest, _)| *digest != wanted.0) {
                self.end_tasks(|_, _| true).await;
            }
            self.build(plan, &wanted.0).await;
            self.built = Some(wanted);
        }
        let Some(runner) = self.runner.clone() else { return self.end_tasks(|_, _| true).await };

        let (before, after) = self.node.worker.names().tasks_topic;
        let (topic, count) =
            (format!("{before}{}{after}", runner.pipeline().name), runner.pipeline().tasks);
        self.run_tasks(plan, &runner, assignment, &topic).await;
        let missed = assignment.borrow().missing_topics;
        if self.prepared != Some(missed) && self.retry.is_none() {
            match self.cluster.group.prepare(&topic, count, &self.node.worker.internal_topics).await
            {
                Ok(()) => {
                    self.prepared = Some(missed);
                    let mut local_state = lock(&self.local.0);
                    (local_state.subscription, local_state.refusal) = (Some(topic), None);
                }
                Err(error) => {
                    let reason = error.to_string();
                    if lock(&self.local.0).refusal.as_ref() != Some(&reason) {
                        warn!(%error, "cannot run the pipeline; trying again");
                    }
                    self.refuse(&reason);
                }
            }
        }
    }

    async fn current_values(&self, plan: &Plan) -> Option<String> {
        let (node, definition) = (Arc::clone(&self.node), Arc::clone(&plan.definition));
        spawn_blocking(move || node.digest_of_values(&definition)).await.ok()?
    }

    /// Resolves once a task has errors, as after a failed login, and a reference has a new value.
    async fn secrets_changed(&self, plan: &Plan) {
        loop {
            sleep(rotation::CHECK_INTERVAL).await;
            if self.local.has_recent_errors()
                && self.current_values(plan).await.is_some_and(|now| Some(now) != self.values)
            {
                return;
            }
        }
    }

    /// Builds the runner. If that fails, this worker leaves the pipeline's tasks to the other
    /// workers.
    async fn build(&mut self, plan: &Plan, digest: &str) {
        let values = self.current_values(plan).await;
        let (built, name) =
            (self.node.build(&plan.definition).await, plan.definition.name().to_owned());
        let prebuilt =
            lock(&self.node.prebuilt).remove(&name).filter(|(early, _)| early.definition == digest);
        self.values = prebuilt.as_ref().map_or(values, |(_, early)| early.clone());
        if let (Err(diagnostics), Some(runner)) = (&built, &self.runner)
            && runner.pipeline().definition == digest
        {
            return error!(
                error = explain(diagnostics),
                "cannot read the pipeline's variables and secrets again; keeping the old ones"
            );
        }
        (self.runner, self.prepared, self.retry) = Default::default();
        let old_refusal = {
            let mut local_state = lock(&self.local.0);
            (local_state.digest, local_state.is_stopped) = (Some(digest.to_owned()), false);
            local_state.refusal.take()
        };
        match built {
            Ok((pipeline, scrubber)) => {
                let pipeline = match prebuilt {
                    Some((early, _)) => {
                        Pipeline { history: pipeline.history, former: pipeline.former, ..early }
                    }
                    None => pipeline,
                };
                let digest = digest.to_owned();
                info!(tasks = pipeline.tasks, "loaded");
                register_metrics(&name, pipeline.tasks);
                let arguments = self.node.arguments_for(&name);
                let mut local_state = lock(&self.local.0);
                (local_state.name, local_state.arguments, local_state.task_count) =
                    (name.clone(), arguments, pipeline.tasks);
                local_state.memory = PipelineMemory::new(&pipeline, &self.node.memory);
                // Tasks that were not restarted still have the old values.
                local_state.scrubber.extend(scrubber);
                let still_wanted = self.cluster.still_wanted(move |catalog| {
                    catalog.state(&name) == State::Running
                        && catalog.definition(&name).is_some_and(|now| now.digest() == digest)
                });
                let memory = self.memory.get_or_insert_with(|| self.node.memory.share());
                let runner =
                    self.runner.insert(Runner::new(pipeline, memory.clone(), still_wanted)).clone();
                if plan.state == State::Running {
                    tokio::spawn(async move { runner.warm_up().await }.in_current_span());
                }
            }
            Err(diagnostics) => {
                let error = explain(&diagnostics);
                if old_refusal.as_ref() != Some(&error) {
                    error!(error, "this worker cannot run the pipeline");
                }
                self.refuse(&error);
                let mut local_state = lock(&self.local.0);
                (local_state.subscription, local_state.task_count, local_state.tasks) =
                    Default::default();
            }
        }
    }

    /// Leaves the tasks to the other workers, until the pipeline is changed or restarted.
    async fn withdraw(&mut self, reason: &Error) {
        self.end_tasks(|_, _| true).await;
        (self.runner, self.prepared, self.retry) = (None, None, None);
        let mut local_state = lock(&self.local.0);
        local_state.refusal = Some(reason.to_string());
        (local_state.subscription, local_state.task_count) = (None, 0);
        local_state.tasks.clear();
    }

    fn refuse(&mut self, reason: &str) {
        lock(&self.local.0).refusal = Some(reason.to_owned());
        self.retry = Some(Instant::now() + self.backoff.next_delay());
    }

    async fn run_tasks(
        &mut self,
        plan: &Plan,
        runner: &Runner,
        assignment: &watch::Receiver<Assignment>,
        topic: &str,
    ) {
        let restart = |number| plan.restarts.get(&Some(number)).copied();
        self.end_tasks(|number, task| {
            plan.state != State::Running
                || task.stop.is_cancelled()
                || task.restart != restart(number)
        })
        .await;

        let assignment = assignment.borrow();
        let leases = assignment
            .leases
            .get(topic)
            .into_iter()
            .flat_map(|all| all.range(..runner.pipeline().tasks));
        let leases: BTreeMap<_, _> = leases.collect();
        let mut local_state = lock(&self.local.0);
        // While this worker is out of the group, keep the statuses of its lost tasks. Their lag
        // must keep rising, because nobody may be running them.
        local_state.tasks.retain(|number, status| {
            let is_lost = !assignment.is_member && !leases.contains_key(number);
            if is_lost {
                status.set(
                    TaskState::Restarting,
                    Some(&Error::retry("this worker has lost its place in the group")),
                );
            }
            is_lost || leases.contains_key(number)
        });
        for (&&number, &lease) in &leases {
            let new = || {
                Arc::new(TaskStatus::new(
                    &runner.pipeline().name,
                    number,
                    Arc::clone(&self.node.changed),
                ))
            };
            let status = Arc::clone(local_state.tasks.entry(number).or_insert_with(new));
            if plan.state == State::Paused {
                status.set(TaskState::Paused, None);
            } else if !self.started.contains_key(&number) {
                status.set(TaskState::Starting, None);
                let stop = lease.revoked.child_token();
                let task = run_task(
                    runner.clone(),
                    status,
                    leases.contains_key(&0),
                    Arc::clone(lease),
                    stop.clone(),
                    self.node.stop.clone(),
                );
                self.started.insert(
                    number,
                    Started { stop, handle: tokio::spawn(task), restart: restart(number) },
                );
            }
        }
    }

    /// Stops the tasks that `should_end` selects, and waits for their last commits. Cancel safe.
    async fn end_tasks(&mut self, should_end: impl Fn(u32, &Started) -> bool) {
        let ending: Vec<_> = self
            .started
            .iter()
            .filter(|(number, task)| should_end(**number, task))
            .map(|(number, _)| *number)
            .collect();
        ending.iter().for_each(|number| self.started[number].stop.cancel());
        for number in ending {
            let _ = (&mut self.started.get_mut(&number).expect("it was just found").handle).await;
            self.started.remove(&number);
        }
    }
}

/// Holds the lease until the task has committed, which makes the task's next owner wait.
async fn run_task(
    runner: Runner,
    status: Arc<TaskStatus>,
    leads: bool,
    _lease: Arc<Lease>,
    stop: CancellationToken,
    exit: CancellationToken,
) {
    let out_of_time = async {
        stop.cancelled().await;
        sleep(Lease::GRACE).await;
        // When the worker exits, `shutdown_timeout` is the limit instead.
        if exit.is_cancelled() {
            std::future::pending::<()>().await;
        }
    };
    tokio::select! {
        () = runner.run(&status, leads, &stop) => {}
        () = out_of_time => warn!(pipeline = runner.pipeline().name, task = status.number, "stopped the task without a last commit, because the commit took too long"),
    }
}
