//! Reads one split from the source and passes its batches to the bundler, until the split ends.

use std::sync::Arc;

use shardgate_api::{Budget, EndPoint, Error, ErrorKind, Result, Resume};
use tokio::time::sleep;
use tracing::warn;

use crate::backoff::Backoff;
use crate::protocol::lineage::Released;
use crate::state::loader::PendingState;
use crate::status::task::TaskMetrics;
use crate::task::buffer::BufferSender;
use crate::task::bundler::{Bundler, OpenBundle, SinkRejection};
use crate::task::context::PipelineContext;
use crate::transform::chain::Chain;
use crate::transform::identity::Identifier;

pub(crate) struct SplitReader {
    pub task: u32,
    pub at: Released,
    pub state: PendingState,
    pub rejection: Option<SinkRejection>,
    pub end_point: Option<Arc<EndPoint>>,
    pub context: Arc<PipelineContext>,
    pub fetch_budget: Budget,
    pub buffer: BufferSender,
    pub metrics: TaskMetrics,
    pub max_records: usize,
}

impl SplitReader {
    /// Returns after the split's last bundle, or with an error that stops the task.
    pub(crate) async fn run(self) -> Result<()> {
        let Self {
            task,
            at,
            state,
            rejection,
            end_point,
            context,
            fetch_budget,
            buffer,
            metrics,
            max_records,
        } = self;
        let pipeline = &context.pipeline;
        let state = state.get().await?.reconcile(&at, &pipeline.transforms, &buffer).await;
        let mut chain = Chain::new(
            Arc::clone(&pipeline.transforms),
            pipeline.keeps_dead_letters,
            state,
            at.behind_since.map(|time| time.as_millisecond()),
        );
        let identifier = || Identifier::new(&pipeline.name, &at.id, at.version.unwrap_or(0));
        chain.identifier = pipeline.sink.needs_identity().then(identifier);
        chain.source_name = Some(pipeline.source_name(&at.id));
        let (id, chain, open) = (at.id.clone(), Some(Box::new(chain)), OpenBundle::default());
        let mut bundler = Bundler {
            at,
            chain,
            rejection,
            end_point,
            context: Arc::clone(&context),
            buffer,
            metrics,
            open,
            max_records,
        };

        let mut backoff = Backoff::default();
        loop {
            match read(&context, task, &fetch_budget, &mut bundler).await {
                Err(Stop::Reading(error)) if error.kind() == ErrorKind::Retry => {
                    if context.log_throttle.should_log(&error) {
                        warn!(split = &*id.name, %error, "cannot read; retrying");
                    }
                    bundler.metrics.source_error(&error);
                    let pause = sleep(backoff.next_delay());
                    if bundler.chain().topic.is_none() {
                        pause.await;
                    } else {
                        bundler
                            .fire_timers_during(pause)
                            .await
                            .map_err(|error| error.context(&id))?;
                    }
                }
                Err(Stop::Reading(error) | Stop::Processing(error)) => {
                    return Err(error.context(&id));
                }
                Ok(()) => return Ok(()),
            }
        }
    }
}

/// After an error from the source, only the source's reader is reopened. After any other error, the
/// task recovers or stops.
enum Stop {
    Reading(Error),
    Processing(Error),
}

async fn read(
    context: &PipelineContext,
    task: u32,
    budget: &Budget,
    bundler: &mut Bundler,
) -> Result<(), Stop> {
    use Stop::{Processing, Reading};
    let topic = context.pipeline.topic_for(&bundler.at.id).await.map_err(Reading)?;
    bundler.chain().topic = Some(topic);
    let at = &bundler.at;
    if at.is_dormant {
        return bundler.drain().await.map_err(Processing);
    }
    let mut resume = Resume::new(at.position.clone(), budget.clone());
    (resume.read_through, resume.task) = (at.read_through, task);
    resume.end.clone_from(&bundler.end_point);
    let id = at.id.clone();
    let opened = bundler.fire_timers_during(context.pipeline.source.open(&id, resume)).await;
    let mut reader = opened.map_err(Processing)?.map_err(Reading)?;
    loop {
        let batch = bundler
            .fire_timers_during(reader.next())
            .await
            .map_err(Processing)?
            .map_err(Reading)?;
        let is_last = batch.end.is_some() || batch.reaches_end_point;
        bundler.process(batch).await.map_err(Processing)?;
        if is_last {
            return Ok(());
        }
        // Yield now and then, so that a reader that always has data does not starve other tasks.
        tokio::task::consume_budget().await;
    }
}
