//! Reads the checkpoint topic up to a claim, and then follows it.

use std::sync::Once;
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::{Message, Offset, TopicPartitionList};
use shardgate_api::{CheckpointLog, Entry, Error, LogEvent, Result, async_trait};
use tokio::sync::mpsc;
use tracing::{Span, info};

use crate::checkpoints::CLAIM_KEY_PREFIX;
use crate::client::{AnyClient, Blueprint};
use crate::context::Callbacks;
use crate::errors::{Acl, classify, no_thread};

pub(crate) struct Follower {
    events: mpsc::Receiver<Result<LogEvent>>,
}

impl Follower {
    /// `claim` is the offset of a committed record. Loading ends there and nowhere earlier: the
    /// partition's apparent end may be another task's open transaction, with commits behind it.
    pub(crate) fn start(mut blueprint: Blueprint, topic: String, claim: i64) -> Result<Self> {
        blueprint
            .config
            .set("isolation.level", "read_committed")
            .set("enable.auto.commit", "false")
            .set("auto.offset.reset", "error")
            .set("queued.max.messages.kbytes", "512")
            .set("queued.min.messages", "1000")
            .set("fetch.queue.backoff.ms", "2")
            .set("fetch.error.backoff.ms", "50");
        let (sender, events) = mpsc::channel(256);
        let span = Span::current();
        let follow = move || {
            if let Err(error) = span.in_scope(|| follow(blueprint, &topic, claim, &sender)) {
                let _ = sender.blocking_send(Err(error));
            }
        };
        std::thread::Builder::new()
            .name("kafka-follower".into())
            .spawn(follow)
            .map_err(no_thread)?;
        Ok(Self { events })
    }
}

#[async_trait]
impl CheckpointLog for Follower {
    async fn next(&mut self) -> Result<LogEvent> {
        let event = self.events.recv().await;
        event.unwrap_or_else(|| Err(Error::retry("the checkpoint reader's thread has ended")))
    }
}

fn follow(
    blueprint: Blueprint,
    topic: &str,
    claim: i64,
    events: &mpsc::Sender<Result<LogEvent>>,
) -> Result<()> {
    let failed =
        |error| classify(format_args!("read {topic}"), &error, &[Acl::Topic("Read", topic)]);
    let group = blueprint.config.get("group.id").unwrap_or_default().to_owned();
    let consumer: BaseConsumer<Callbacks> = blueprint.create(true)?;
    let mut partitions = TopicPartitionList::new();
    partitions.add_partition_offset(topic, 0, Offset::Beginning).map_err(failed)?;
    consumer.assign(&partitions).map_err(failed)?;

    let mut is_loaded = false;
    while !events.is_closed() {
        consumer.renew_token();
        let message = match consumer.poll(Duration::from_millis(250)) {
            Some(Ok(message)) => message,
            // The group is never used, but librdkafka looks for its coordinator all the same.
            Some(Err(KafkaError::MessageConsumption(Code::GroupAuthorizationFailed))) => {
                static SAID: Once = Once::new();
                SAID.call_once(|| {
                    info!("the ACL Describe on Group {group} is missing, which only fills the brokers' log");
                });
                continue;
            }
            Some(Err(error)) if !heals_by_itself(&error) => return Err(failed(error)),
            _ => continue,
        };
        consumer.context().reports().connection_error = None;
        // If compaction has removed the claim, a newer one with its key lies further on.
        if !is_loaded && message.offset() >= claim {
            is_loaded = true;
            let _ = events.blocking_send(Ok(LogEvent::Loaded));
        }
        let key = message.key().unwrap_or_default();
        if !key.starts_with(CLAIM_KEY_PREFIX.as_bytes()) {
            let entry = Entry::new(key.to_vec(), message.payload().map(<[u8]>::to_vec));
            let _ = events.blocking_send(Ok(LogEvent::Entry(entry)));
        }
    }
    Ok(())
}

fn heals_by_itself(error: &KafkaError) -> bool {
    matches!(
        error,
        KafkaError::MessageConsumption(
            Code::BrokerTransportFailure
                | Code::AllBrokersDown
                | Code::Resolve
                | Code::SSL
                | Code::Authentication
                | Code::OperationTimedOut
        )
    )
}
