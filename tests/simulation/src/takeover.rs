//! A takeover that random faults produce too seldom, played step by step.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use shardgate_api::*;
use shardgate_runtime::{Memory, Pipeline, Runner, TaskStatus};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::process::Process;
use crate::scenario::{Scenario, SinkKind};
use crate::source::{ModelSource, id};
use crate::worker::authority;
use crate::world::World;

/// Lists the model's splits, and never finishes opening one.
struct StuckSource {
    model: ModelSource,
    opened: Arc<Mutex<Vec<SplitId>>>,
}

#[async_trait]
impl Source for StuckSource {
    type Position = Value;

    async fn starts(&self, pinned: &[&str]) -> Result<Vec<Start<Value>>> {
        self.model.starts(pinned).await
    }

    async fn splits(&self) -> Result<Vec<Split>> {
        self.model.splits().await
    }

    async fn open(&self, split: &SplitId, _: Resume<Value>) -> Result<Box<dyn Reader<Value>>> {
        self.opened.lock().unwrap().push(split.clone());
        std::future::pending().await
    }

    fn position_after(&self, origin: &Origin) -> Result<Value> {
        self.model.position_after(origin)
    }
}

fn start_task(pipeline: Pipeline, process: &Arc<Process>) -> Arc<TaskStatus> {
    let runner = Runner::new(pipeline, Memory::new(16 << 20), authority(process, |_| true));
    let status = Arc::new(TaskStatus::new("simulated", 0, Arc::default()));
    let shared = Arc::clone(&status);
    tokio::spawn(async move { runner.run(&shared, true, &CancellationToken::new()).await });
    status
}

/// The replaced task cannot commit, but an at-least-once sink would show its records. Those of a child
/// would then overtake the ones that it has yet to write of the parent.
#[tokio::test(start_paused = true)]
async fn a_replaced_task_reads_no_child_of_a_split_that_its_successor_has_ended() {
    let scenario = Scenario {
        sink: SinkKind::AtLeastOnce,
        workers: 2,
        shards: 1,
        commit_interval: Duration::from_millis(100),
        snapshot_interval: 100_000,
        ..Scenario::default()
    };
    let world = World::new(scenario, false);
    let definition = {
        let state = &mut *world.lock();
        state.stream.put(false);
        while state.stream.split().is_none() {}
        state.plan.definition.tasks = 1;
        state.plan.definition
    };
    let [first, second] = ["first", "second"].map(|name| Process::new(name.into(), &world));

    let opened = Arc::<Mutex<Vec<SplitId>>>::default();
    let source =
        StuckSource { model: ModelSource(Arc::clone(&first)), opened: Arc::clone(&opened) };
    let replaced =
        start_task(Pipeline { source: Arc::new(source), ..definition.build(&first) }, &first);
    sleep(Duration::from_secs(1)).await;
    assert_eq!(*opened.lock().unwrap(), [id(0)]);

    start_task(definition.build(&second), &second);
    for _ in 0..5000 {
        assert_eq!(*opened.lock().unwrap(), [id(0)]);
        if let (_, Some(cause)) = replaced.get() {
            return assert!(cause.contains("another worker has taken this task"), "{cause}");
        }
        sleep(Duration::from_millis(1)).await;
    }
    panic!("the replaced task has not noticed");
}
