//! The thread that alone touches a producer.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use shardgate_api::{Error, Progress, Result, with_deadline};
use tokio::sync::oneshot;

use crate::client::Blueprint;
use crate::errors::no_thread;
use crate::transactions::Transactions;

/// The thread reports progress whenever a call to librdkafka returns, and no such call is given
/// more than 5 s. A thread that is silent for this long is stuck inside the library.
const HANG_DEADLINE: Duration = Duration::from_secs(20);

type Job = Box<dyn FnOnce(&mut Transactions) + Send>;

/// Dropping this never blocks: the thread aborts what is open and ends by itself.
/// A thread that hangs is left behind. If it wakes, it has been fenced. If it hung before it took
/// its id, it fences its replacement instead, which costs one more recovery.
pub(crate) struct ProducerThread {
    jobs: mpsc::Sender<Job>,
}

impl ProducerThread {
    /// Starts a producer and takes its transactional id.
    pub(crate) async fn start(blueprint: Blueprint, topics: Vec<Arc<str>>) -> Result<Self> {
        unless_hung(Self::spawn(blueprint, topics)).await
    }

    async fn spawn(blueprint: Blueprint, topics: Vec<Arc<str>>) -> Result<Self> {
        let progress = Progress::current();
        let (jobs, queue) = mpsc::channel::<Job>();
        let (started, start) = oneshot::channel();
        let serve = move || {
            let mut transactions = match Transactions::init(blueprint, &topics, progress) {
                Ok(transactions) => transactions,
                Err(error) => return drop(started.send(Err(error))),
            };
            let _ = started.send(Ok(()));
            loop {
                match queue.recv_timeout(Duration::from_secs(1)) {
                    Ok(job) => job(&mut transactions),
                    Err(RecvTimeoutError::Timeout) => transactions.poll(),
                    Err(RecvTimeoutError::Disconnected) => return transactions.abort(),
                }
            }
        };
        std::thread::Builder::new()
            .name("kafka-producer".into())
            .spawn(serve)
            .map_err(no_thread)?;
        start.await.map_err(|_| crashed())??;
        Ok(Self { jobs })
    }

    pub(crate) async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Transactions) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        unless_hung(async {
            let ((done, result), progress) = (oneshot::channel(), Progress::current());
            let job: Job = Box::new(move |transactions| {
                transactions.report_to(progress);
                let _ = done.send(job(transactions));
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
