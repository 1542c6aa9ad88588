//! Runs a transactional producer on its own thread, and detects when that thread hangs. An idle
//! producer gives its thread up.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use shardgate_api::{Error, Progress, Result, with_deadline};
use tokio::sync::{Notify, oneshot};

use crate::client::builder::ClientBuilder;
use crate::client::on_demand::{FIRST_LINGER, on_new_thread, until_needed};
use crate::producer::transactional::TransactionalProducer;

/// The thread reports progress whenever a librdkafka call returns, and no such call has a timeout
/// over 5 s. A thread that reports nothing for this long is stuck inside the library.
const HANG_DEADLINE: Duration = Duration::from_secs(20);

const THREAD_NAME: &str = "kafka-producer";

/// A thread without jobs polls the producer this often.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

type Job = Box<dyn FnOnce(&mut TransactionalProducer) + Send>;

/// The handle to a producer's thread. Dropping it never blocks: the thread aborts any open
/// transaction and then ends.
///
/// A hung thread is abandoned. If it resumes, its replacement has fenced it. If it hung before it
/// initialized its transactional id, it fences the replacement instead, which costs one more
/// recovery.
pub(crate) struct ProducerThread {
    jobs: mpsc::Sender<Job>,
    wake: Arc<Notify>,
}

impl Drop for ProducerThread {
    fn drop(&mut self) {
        self.wake.notify_one();
    }
}

/// A producer and its queue of jobs.
struct Server {
    producer: TransactionalProducer,
    queue: mpsc::Receiver<Job>,
}

impl Server {
    /// Runs jobs until none has come for `linger`. Returns `None` once the handle is dropped.
    fn serve(mut self, linger: Duration) -> Option<Self> {
        let mut last_job = Instant::now();
        loop {
            match self.queue.recv_timeout(linger.min(POLL_INTERVAL)) {
                Ok(job) => {
                    job(&mut self.producer);
                    last_job = Instant::now();
                }
                Err(RecvTimeoutError::Timeout) => {
                    self.producer.poll();
                    if last_job.elapsed() >= linger {
                        return Some(self);
                    }
                }
                Err(RecvTimeoutError::Disconnected) => {
                    self.producer.abort();
                    return None;
                }
            }
        }
    }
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
        let wake = Arc::new(Notify::new());
        let first = move || {
            let producer = match TransactionalProducer::init(builder, &topics, progress) {
                Ok(producer) => producer,
                Err(error) => {
                    let _ = started.send(Err(error));
                    return None;
                }
            };
            let _ = started.send(Ok(()));
            Server { producer, queue }.serve(FIRST_LINGER)
        };
        let woken = Arc::clone(&wake);
        let threads = tokio::spawn(async move {
            let mut idle = on_new_thread(THREAD_NAME, first).await?;
            while idle.is_some() {
                let linger = until_needed(&woken).await;
                idle = on_new_thread(THREAD_NAME, move || idle.into_inner()?.serve(linger)).await?;
            }
            Ok(())
        });
        match start.await {
            Ok(started) => started.map(|()| Self { jobs, wake }),
            Err(_) => Err(threads.await.ok().and_then(Result::err).unwrap_or_else(crashed)),
        }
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
            self.wake.notify_one();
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
