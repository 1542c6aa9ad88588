//! Runs a transactional producer on its own thread, and detects when that thread hangs.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use shardgate_api::{Error, Progress, Result, with_deadline};
use tokio::sync::oneshot;

use crate::client::builder::ClientBuilder;
use crate::client::errors::thread_spawn_error;
use crate::producer::transactional::TransactionalProducer;

/// The thread reports progress whenever a librdkafka call returns, and no such call has a timeout
/// over 5 s. A thread that reports nothing for this long is stuck inside the library.
const HANG_DEADLINE: Duration = Duration::from_secs(20);

type Job = Box<dyn FnOnce(&mut TransactionalProducer) + Send>;

/// The handle to a producer's thread. Dropping it never blocks: the thread aborts any open
/// transaction and then ends.
///
/// A hung thread is abandoned. If it resumes, its replacement has fenced it. If it hung before it
/// initialized its transactional id, it fences the replacement instead, which costs one more
/// recovery.
pub(crate) struct ProducerThread {
    jobs: mpsc::Sender<Job>,
}

impl ProducerThread {
    /// Starts a producer and initializes its transactional id.
    pub(crate) async fn start(builder: ClientBuilder, topics: Vec<Arc<str>>) -> Result<Self> {
        unless_hung(Self::spawn(builder, topics)).await
    }

    async fn spawn(builder: ClientBuilder, topics: Vec<Arc<str>>) -> Result<Self> {
        let progress = Progress::current();
        let (jobs, queue) = mpsc::channel::<Job>();
        let (started, start) = oneshot::channel();
        let serve = move || {
            let mut producer = match TransactionalProducer::init(builder, &topics, progress) {
                Ok(producer) => producer,
                Err(error) => {
                    let _ = started.send(Err(error));
                    return;
                }
            };
            let _ = started.send(Ok(()));
            loop {
                match queue.recv_timeout(Duration::from_secs(1)) {
                    Ok(job) => job(&mut producer),
                    Err(RecvTimeoutError::Timeout) => producer.poll(),
                    Err(RecvTimeoutError::Disconnected) => return producer.abort(),
                }
            }
        };
        std::thread::Builder::new()
            .name("kafka-producer".into())
            .spawn(serve)
            .map_err(thread_spawn_error)?;
        start.await.map_err(|_| crashed())??;
        Ok(Self { jobs })
    }

    pub(crate) async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut TransactionalProducer) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        unless_hung(async {
            let ((done, result), progress) = (oneshot::channel(), Progress::current());
            let job: Job = Box::new(move |producer| {
                producer.report_to(progress);
                let _ = done.send(job(producer));
            });
            self.jobs.send(job).map_err(|_| crashed())?;
            result.await.map_err(|_| crashed())?
        })
        .await
    }
}

async fn unless_hung<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    with_deadline(HANG_DEADLINE, call).await.unwrap_or_else(|| {
        let seconds = HANG_DEADLINE.as_secs();
        Err(Error::retry(format!("a Kafka producer has hung for {seconds} s, and is replaced")))
    })
}

fn crashed() -> Error {
    Error::retry("the Kafka producer's thread has crashed")
}
