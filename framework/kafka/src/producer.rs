//! The thread that alone touches a producer.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use shardgate_api::{Error, Result};
use tokio::sync::oneshot;

use crate::client::Blueprint;
use crate::errors::no_thread;
use crate::transactions::Transactions;

type Job = Box<dyn FnOnce(&mut Transactions) + Send>;

/// Dropping this never blocks: the thread aborts what is open and ends by itself.
pub(crate) struct ProducerThread {
    jobs: mpsc::Sender<Job>,
}

impl ProducerThread {
    /// Starts a producer and takes its transactional id.
    pub(crate) async fn start(blueprint: Blueprint, topics: Vec<Arc<str>>) -> Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job>();
        let (started, start) = oneshot::channel();
        let serve = move || {
            let mut transactions = match Transactions::init(blueprint, &topics) {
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
        let (done, result) = oneshot::channel();
        let job: Job = Box::new(move |transactions| drop(done.send(job(transactions))));
        self.jobs.send(job).map_err(|_| crashed())?;
        result.await.map_err(|_| crashed())?
    }
}

fn crashed() -> Error {
    Error::retry("the Kafka producer's thread has crashed")
}
