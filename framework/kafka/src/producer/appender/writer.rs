//! The appender's thread. Its producer is idempotent, so a request that was delayed in the network
//! cannot overwrite a later write.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use shardgate_api::{Error, Result};
use shardgate_log::Write;
use tokio::runtime::Handle;

use super::{DEADLINE, Job};
use crate::Connection;
use crate::client::AnyClient;
use crate::client::callbacks::Callbacks;
use crate::client::errors::{Acl, classify};
use crate::producer::record_size::BATCH_BYTES;

pub(super) struct Writer {
    producer: BaseProducer<Callbacks>,
    connection: Connection,
    topic: String,
    /// The topic's `max.message.bytes`, if it is known.
    size_limit: Option<usize>,
}

impl Writer {
    pub(super) async fn new(
        connection: &Connection,
        topic: &str,
        size_limit: Option<usize>,
    ) -> Result<Self> {
        let mut builder = connection.client_builder().await?;
        builder
            .config
            .set("enable.idempotence", "true")
            .set("max.in.flight", "1")
            .set("batch.size", size_limit.unwrap_or(BATCH_BYTES).clamp(1, BATCH_BYTES).to_string())
            .set("linger.ms", "0")
            .set("queue.buffering.max.messages", "0")
            .set("message.timeout.ms", DEADLINE.as_millis().to_string());
        let producer = builder.create(false)?;
        Ok(Self { producer, connection: connection.clone(), topic: topic.to_owned(), size_limit })
    }

    pub(super) fn serve(mut self, jobs: &Receiver<Job>, runtime: &Handle) {
        loop {
            self.producer.renew_token();
            match jobs.recv_timeout(Duration::from_secs(1)) {
                // Skip the write if the caller has stopped waiting, because the caller treats it as
                // failed.
                Ok((_, reply)) if reply.is_closed() => {}
                Ok((writes, reply)) => {
                    if self.producer.client().fatal_error().is_some()
                        && let Ok(new) = runtime.block_on(Self::new(
                            &self.connection,
                            &self.topic,
                            self.size_limit,
                        ))
                    {
                        self = new;
                    }
                    let _ = reply.send(self.deliver(&writes));
                }
                Err(RecvTimeoutError::Timeout) => self.producer.poll(Duration::ZERO),
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    /// Returns the offset of the last write.
    fn deliver(&self, writes: &[Write]) -> Result<i64> {
        let Self { producer, connection, topic, .. } = self;
        let queued = writes.iter().try_for_each(|(key, value)| {
            let mut record = BaseRecord::<_, [u8]>::to(topic).partition(0).key(key);
            record.payload = value.as_deref();
            producer.send(record).map_err(|(error, _)| error)
        });
        while producer.in_flight_count() > 0 {
            producer.renew_token();
            producer.poll(Duration::from_millis(1));
        }
        let mut reports = producer.context().reports();
        let cause =
            reports.connection_error.take().map(|cause| format!(" ({cause})")).unwrap_or_default();
        let action = format!("write to {topic} at {}{cause}", connection.brokers());
        match reports.undelivered.take().map(|(_, error)| error).or(queued.err()) {
            Some(error) => Err(classify(action, &error, &[Acl::Topic("Write", topic)])),
            // The broker can acknowledge a retry that it recognises as a duplicate without an
            // offset.
            None if reports.last_offset < 0 => {
                Err(Error::retry(format!("the broker reported no offset for a {action}")))
            }
            None => Ok(reports.last_offset),
        }
    }
}
