//! Stands in for a worker's supervisor: it runs the tasks that it last heard were its own.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use shardgate_api::{AnySink, Error};
use shardgate_runtime::{Memory, Pipeline, Runner, StillWanted, TaskStatus};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::bucket::ModelSink;
use crate::history::ModelHistory;
use crate::process::Process;
use crate::scenario::{SinkKind, chance, one_of};
use crate::source::ModelSource;
use crate::store::ModelStore;
use crate::transforms::steps;
use crate::world::clock;

pub const MAX_TASKS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Definition {
    pub tasks: u32,
    pub keeps_letters: bool,
    revision: u8,
}

impl Definition {
    /// There are so few that an earlier one often comes back.
    pub fn any() -> Self {
        Self {
            tasks: fastrand::u32(1..=MAX_TASKS as u32),
            keeps_letters: chance(0.85),
            revision: fastrand::u8(..2),
        }
    }

    pub fn digest(self) -> String {
        format!("{self:?}")
    }

    pub fn build(self, process: &Arc<Process>) -> Pipeline {
        let (scenario, store) = (process.world.scenario, Arc::new(ModelStore::new(process)));
        Pipeline {
            name: "simulated".into(),
            definition: self.digest(),
            expansion: String::new(),
            former: None,
            history: Arc::new(ModelHistory(Arc::clone(&process.world))),
            tasks: self.tasks,
            commit_interval: scenario.commit_interval,
            source: Arc::new(ModelSource(Arc::clone(process))),
            transforms: steps(scenario.transforms),
            state_limit: 1 << 20,
            discard_state: Vec::new(),
            keeps_dead_letters: self.keeps_letters,
            max_rejected_share: 1.0,
            sink: match scenario.sink {
                SinkKind::Transactional => AnySink::Transactional(Arc::clone(&store) as _),
                _ => AnySink::Separate(Arc::new(ModelSink(Arc::clone(process)))),
            },
            clock: one_of(&[clock::<0>, clock::<0>, clock::<3000>, clock::<-3000>]),
            store,
        }
        .with_deadlines()
    }
}

/// What the cluster's topics and its group say.
#[derive(Clone)]
pub struct Plan {
    pub definition: Definition,
    pub is_running: bool,
    /// Each task's worker.
    pub owners: [usize; MAX_TASKS],
    pub news: Arc<Notify>,
}

impl Plan {
    pub fn new(workers: usize) -> Self {
        let owners = std::array::from_fn(|task| task % workers);
        Self { definition: Definition::any(), is_running: true, owners, news: Arc::default() }
    }
}

pub fn authority(
    process: &Arc<Process>,
    is_wanted: impl Fn(&Plan) -> bool + Copy + Send + Sync + 'static,
) -> StillWanted {
    let process = Arc::clone(process);
    Box::new(move || {
        let process = Arc::clone(&process);
        Box::pin(async move {
            let is_wanted =
                process.call("ask for authority", |state| Ok(is_wanted(&state.plan))).await?;
            is_wanted.then_some(()).ok_or_else(|| Error::retry("the change is no longer wanted"))
        })
    })
}

/// Never returns. Dropping it is a crash.
pub async fn supervise(number: usize, process: Arc<Process>) {
    let (world, memory) = (&process.world, Memory::new(process.world.scenario.memory_limit));
    let (mut built, mut running, mut stops) =
        (None, JoinSet::new(), BTreeMap::<u32, CancellationToken>::new());
    loop {
        process.awake().await;
        let plan = world.lock().plan.clone();
        let (definition, news) = (plan.definition, plan.news.notified());
        built.take_if(|(old, _)| *old != definition || !plan.is_running);
        let is_ours = |task: u32| {
            plan.is_running && task < definition.tasks && plan.owners[task as usize] == number
        };
        stops
            .extract_if(.., |task, _| built.is_none() || !is_ours(*task))
            .for_each(|(_, stop)| stop.cancel());
        let (_, runner) = built.get_or_insert_with(|| {
            let authority =
                authority(&process, move |plan| plan.is_running && plan.definition == definition);
            (definition, Runner::new(definition.build(&process), memory.clone(), authority))
        });
        for task in (0..definition.tasks).filter(|task| is_ours(*task)) {
            stops.entry(task).or_insert_with(|| {
                let stop = CancellationToken::new();
                running.spawn(run(
                    Arc::clone(&process),
                    runner.clone(),
                    task,
                    is_ours(0),
                    stop.clone(),
                ));
                stop
            });
        }
        news.await;
        sleep(Duration::from_millis(fastrand::u64(..one_of(&[5, 300, 3000])))).await;
    }
}

async fn run(
    process: Arc<Process>,
    runner: Runner,
    task: u32,
    leads: bool,
    stop: CancellationToken,
) {
    let status = Arc::new(TaskStatus::new("simulated", task, Arc::default()));
    let overdue = async {
        stop.cancelled().await;
        sleep(Duration::from_secs(5)).await;
    };
    tokio::select! {
        biased;
        () = runner.run(&status, leads, &stop) => {}
        () = overdue => return,
    }
    let (state, cause) = status.get();
    let world = &mut *process.world.lock();
    let (cause, has_gone_back, report) =
        (cause.unwrap_or_default(), world.has_gone_back, &mut world.report);
    if state != shardgate_runtime::TaskState::Failed {
        report.note("a task stops", format_args!("{task} in {}", process.name));
    } else if has_gone_back
        && (cause.contains("gone back in time") || cause.contains("are missing"))
    {
        report.note("a task refuses old checkpoints", cause);
    } else if cause.contains("its fate") && !runner.pipeline().keeps_dead_letters {
        report.note("a task stops at a bad record", cause);
    } else {
        report.judge(Err(format!("task {task} fails in {}: {cause}", process.name)));
    }
}
