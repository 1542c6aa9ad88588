//! Hands a table's writes to its writer thread one at a time, and replaces a thread that hangs.

use std::sync::mpsc;
use std::time::Duration;

use shardgate_api::{Error, Result, with_deadline};
use tokio::runtime::Handle;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;
use tracing::warn;

use super::writer::Writer;
use super::{DEADLINE, Job, Writes};
use crate::Connection;
use crate::errors::no_thread;

/// A working producer fails a write after [`DEADLINE`]. By now that write has expired in a
/// producer that hangs too, so it is not sent after those of the replacement.
const HANG_DEADLINE: Duration = DEADLINE.saturating_mul(3);

struct Supervisor {
    connection: Connection,
    topic: String,
    size_limit: Option<usize>,
    thread: Option<mpsc::Sender<Job>>,
}

/// Writes until the returned sender is dropped.
pub(super) async fn start(
    connection: &Connection,
    topic: &str,
    size_limit: Option<usize>,
) -> Result<UnboundedSender<Job>> {
    let mut supervisor = Supervisor {
        connection: connection.clone(),
        topic: topic.into(),
        size_limit,
        thread: None,
    };
    supervisor.thread = Some(supervisor.start_thread().await?);
    let (jobs, queue) = unbounded_channel();
    tokio::spawn(supervisor.serve(queue));
    Ok(jobs)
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

    async fn write(&mut self, writes: Writes) -> Result<i64> {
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
