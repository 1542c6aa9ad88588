//! Writes to a compacted topic without transactions. A thread does the writes one at a time, and is
//! replaced if it hangs.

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
use crate::errors::no_thread;

/// How long a write may take.
pub(crate) const DEADLINE: Duration = Duration::from_secs(8);

/// A working producer fails a write after [`DEADLINE`]. By now that write has expired in a
/// producer that hangs too, so it is not sent after those of the replacement.
const HANG_DEADLINE: Duration = DEADLINE.saturating_mul(3);

struct Supervisor {
    connection: Connection,
    topic: String,
    size_limit: Option<usize>,
    thread: Option<mpsc::Sender<Job>>,
}

type Job = (Vec<Write>, oneshot::Sender<Result<i64>>);

/// Writes to partition 0 of one topic. Its thread ends when it is dropped.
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

    /// Writes in order, and returns the last offset. After an error, any part may still arrive.
    pub(crate) async fn append(&self, writes: Vec<Write>) -> Result<i64> {
        let (reply, written) = oneshot::channel();
        let _ = self.jobs.send((writes, reply));
        let answer = with_deadline(DEADLINE * 2, written).await.and_then(Result::ok);
        answer.ok_or_else(|| no_answer(&self.topic))?
    }
}

pub(crate) fn no_answer(topic: &str) -> Error {
    Error::retry(format!("Kafka does not answer for the topic {topic}"))
}

impl Supervisor {
    async fn serve(mut self, mut queue: UnboundedReceiver<Job>) {
        while let Some((writes, reply)) = queue.recv().await {
            // A caller that has stopped waiting was told that its write failed.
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
        std::thread::Builder::new().name("kafka-writer".into()).spawn(serve).map_err(no_thread)?;
        Ok(jobs)
    }
}
