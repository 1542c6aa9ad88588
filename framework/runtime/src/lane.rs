//! A lane reads one split into the hold buffer, in order, until it ends.

use std::sync::Arc;

use shardgate_api::{Error, ErrorKind, Result, Resume};
use tokio::time::sleep;
use tracing::warn;

use crate::backoff::Backoff;
use crate::chain::Chain;
use crate::conveyor::{Conveyor, OpenBundle, Refusal};
use crate::hold::Inlet;
use crate::lineage::Released;
use crate::runner::Shared;
use crate::state_loader::Awaited;
use crate::status::TaskMetrics;

pub(crate) struct Lane {
    pub task: u32,
    pub at: Released,
    pub state: Awaited,
    pub refusal: Option<Refusal>,
    pub shared: Arc<Shared>,
    pub inlet: Inlet,
    pub metrics: TaskMetrics,
}

impl Lane {
    /// Returns after the split's last bundle, or with an error that stops the task.
    pub(crate) async fn run(self) -> Result<()> {
        let Self { task, at, state, refusal, shared, inlet, metrics } = self;
        let pipeline = &shared.pipeline;
        let state = state.get().await?.settle(&at, &pipeline.transforms, &inlet).await;
        let mut chain = Chain::new(
            Arc::clone(&pipeline.transforms),
            pipeline.keeps_dead_letters,
            state,
            at.behind_since.map(|time| time.as_millisecond()),
        );
        chain.source_name = Some(pipeline.source_name(&at.id));
        let (id, chain, open) = (at.id.clone(), Some(Box::new(chain)), OpenBundle::default());
        let mut conveyor =
            Conveyor { at, chain, refusal, shared: Arc::clone(&shared), inlet, metrics, open };

        let mut backoff = Backoff::default();
        loop {
            match read(&shared, task, &mut conveyor).await {
                Err(Stop::Reading(error)) if error.kind() == ErrorKind::Retry => {
                    if shared.repeats.is_news(&error) {
                        warn!(split = &*id.name, %error, "cannot read; retrying");
                    }
                    conveyor.metrics.source_error(&error);
                    let pause = sleep(backoff.next_delay());
                    if conveyor.chain().topic.is_none() {
                        pause.await;
                    } else {
                        conveyor.meanwhile(pause).await.map_err(|error| error.context(&id))?;
                    }
                }
                Err(Stop::Reading(error) | Stop::Conveying(error)) => {
                    return Err(error.context(&id));
                }
                Ok(()) => return Ok(()),
            }
        }
    }
}

/// Only a reader is opened again in place. After any other error the task recovers or stops.
enum Stop {
    Reading(Error),
    Conveying(Error),
}

async fn read(shared: &Shared, task: u32, conveyor: &mut Conveyor) -> Result<(), Stop> {
    use Stop::{Conveying, Reading};
    let topic = shared.pipeline.topic_for(&conveyor.at.id).await.map_err(Reading)?;
    conveyor.chain().topic = Some(topic);
    let at = &conveyor.at;
    if at.is_dormant {
        return conveyor.drain().await.map_err(Conveying);
    }
    let mut resume = Resume::new(at.position.clone(), shared.memory.fetch.clone());
    (resume.read_through, resume.task) = (at.read_through, task);
    let id = at.id.clone();
    let opened = conveyor.meanwhile(shared.pipeline.source.open(&id, resume)).await;
    let mut reader = opened.map_err(Conveying)?.map_err(Reading)?;
    loop {
        let batch = conveyor.meanwhile(reader.next()).await.map_err(Conveying)?.map_err(Reading)?;
        let is_last = batch.end.is_some();
        conveyor.convey(batch).await.map_err(Conveying)?;
        if is_last {
            return Ok(());
        }
        // A reader that is always ready must not keep the thread.
        tokio::task::consume_budget().await;
    }
}
