//! Writes to a compacted topic without transactions. One thread performs the writes in order, and
//! is replaced if it hangs.

mod writer;

use std::sync::mpsc;
use std::time::Duration;

use shardgate_api::{Error, Result, with_deadline};
use shardgate_log::Write;
use tokio::runtime::Handle;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;
use tracing::warn;

use self::writer::Writer;
use crate::Connection;
use crate::client::errors::thread_spawn_error;

/// How long a write may take.
pub(crate) const DEADLINE: Duration = Duration::from_secs(8);

/// A healthy producer fails a write after [`DEADLINE`]. After this longer time the write has also
/// expired in a hung producer, so it cannot be sent after the replacement's writes.
const HANG_DEADLINE: Duration = DEADLINE.saturating_mul(3);

struct Supervisor {
    connection: Connection,
    topic: String,
    size_limit: Option<usize>,
    thread: Option<mpsc::Sender<Job>>,
}

type Job = (Vec<Write>, oneshot::Sender<Result<i64>>);

/// Writes to partition 0 of one topic. Dropping the appender ends its thread.
pub(crate) struct Appender {
    topic: String,
    jobs: UnboundedSender<Job>,
}

impl Appender {
    /// `size_limit` is the topic's `max.message.bytes`, if it is known.
    pub(crate) async fn start(
        connection: &Connection,
        topic: &str,
        size_limit: Option<usize>,
    ) -> Result<Self> {
        let mut supervisor = Supervisor {
            connection: connection.clone(),
            topic: topic.into(),
            size_limit,
            thread: None,
        };
        supervisor.thread = Some(supervisor.start_thread().await?);
        let (jobs, queue) = unbounded_channel();
        tokio::spawn(supervisor.serve(queue));
        Ok(Self { topic: topic.into(), jobs })
    }

    /// Writes the records in order, and returns the last offset. After an error, any of the records
    /// may still be written.
    pub(crate) async fn append(&self, writes: Vec<Write>) -> Result<i64> {
        let (reply, written) = oneshot::channel();
        let _ = self.jobs.send((writes, reply));
        let response = with_deadline(DEADLINE * 2, written).await.and_then(Result::ok);
        response.ok_or_else(|| no_response(&self.topic))?
    }
}

pub(crate) fn no_response(topic: &str) -> Error {
    Error::retry(format!("Kafka does not answer for the topic {topic}"))
}

impl Supervisor {
    async fn serve(mut self, mut queue: UnboundedReceiver<Job>) {
        while let Some((writes, reply)) = queue.recv().await {
            // Skip the write if the caller has stopped waiting, because the caller treats it as
            // failed.
            if !reply.is_closed() {
                let _ = reply.send(self.write(writes).await);
            }
        }
    }

    async fn write(&mut self, writes: Vec<Write>) -> Result<i64> {
        let thread = match self.thread.take() {
            Some(thread) => thread,
            None => self.start_thread().await?,
        };
        let (reply, written) = oneshot::channel();
        let _ = thread.send((writes, reply));
        if let Some(Ok(result)) = with_deadline(HANG_DEADLINE, written).await {
            self.thread = Some(thread);
            return result;
        }
        let error = Error::retry("a Kafka producer has hung, and is replaced");
        warn!(topic = self.topic, %error, "cannot write");
        Err(error)
    }

    async fn start_thread(&self) -> Result<mpsc::Sender<Job>> {
        let writer = Writer::new(&self.connection, &self.topic, self.size_limit).await?;
        let ((jobs, queue), runtime) = (mpsc::channel(), Handle::current());
        let serve = move || writer.serve(&queue, &runtime);
        std::thread::Builder::new()
            .name("kafka-writer".into())
            .spawn(serve)
            .map_err(thread_spawn_error)?;
        Ok(jobs)
    }
}
