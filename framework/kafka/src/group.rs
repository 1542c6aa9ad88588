//! Membership in the workers' consumer group. A partition that it assigns stands for a task.
//!
//! It decides only who should run a task. Two workers that both believe so fence each other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer, Rebalance};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::{Offset, TopicPartitionList};
use shardgate_api::{Error, Result};
use tokio::sync::{oneshot, watch};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use crate::client::AnyClient;
use crate::context::Callbacks;
use crate::errors::{Acl, classify, heals_by_itself, no_thread};
use crate::{Connection, TopicSpec};

/// A member hears of a rebalance only in the answer to a heartbeat.
const HEARTBEAT: Duration = Duration::from_millis(250);

/// How soon the group's leader notices that a topic has more partitions.
const METADATA_REFRESH: Duration = Duration::from_secs(2);

const POLL: Duration = Duration::from_millis(20);

/// The right to run one task. A rebalance waits until it is dropped, for up to [`Lease::GRACE`].
#[derive(Default)]
pub struct Lease {
    /// Cancelled when the task must stop.
    pub revoked: CancellationToken,
}

impl Lease {
    /// How long a task has for its last commit.
    pub const GRACE: Duration = Duration::from_secs(5);
}

/// What the group has given this worker.
#[derive(Default)]
pub struct Assignment {
    /// By topic and partition.
    pub leases: BTreeMap<String, BTreeMap<u32, Arc<Lease>>>,
    /// Whether the group has answered since this worker began to join it, or last lost its place.
    pub is_member: bool,
    /// Why it cannot join, if that is known.
    pub error: Option<Error>,
    /// Counts the times that a topic was found to be missing.
    pub missing_topics: u64,
}

/// This worker as a member.
pub struct Group {
    connection: Connection,
    may_create: bool,
    /// `None` once it is leaving.
    topics: watch::Sender<Option<BTreeSet<String>>>,
    assignment: watch::Receiver<Assignment>,
    left: tokio::sync::Mutex<oneshot::Receiver<()>>,
}

impl Group {
    /// Joins `group` as soon as it is given a topic.
    pub async fn new(
        connection: &Connection,
        group: &str,
        session: Duration,
        may_create: bool,
    ) -> Result<Self> {
        let millis = |time: Duration| time.as_millis().to_string();
        let mut blueprint = connection.blueprint().await?;
        blueprint
            .config
            .set("group.id", group)
            .set("partition.assignment.strategy", "cooperative-sticky")
            .set("enable.auto.commit", "false")
            .set("session.timeout.ms", millis(session))
            .set("heartbeat.interval.ms", millis(HEARTBEAT))
            // Also how long the broker waits for a member in a rebalance.
            .set("max.poll.interval.ms", millis(session + Lease::GRACE * 4))
            .set("topic.metadata.refresh.interval.ms", millis(METADATA_REFRESH))
            .set("metadata.max.age.ms", "900000");
        let consumer: BaseConsumer<Callbacks> = blueprint.create(true)?;
        let (sender, assignment) = watch::channel(Assignment::default());
        let _ = consumer.context().member.set(Member(sender.clone()));
        let (topics, wanted) = watch::channel(Some(BTreeSet::new()));
        let ((has_left, left), group) = (oneshot::channel(), group.to_owned());
        let serve = move || {
            take_part(&consumer, &group, wanted, &sender);
            drop(consumer);
            let _ = has_left.send(());
        };
        std::thread::Builder::new().name("kafka-group".into()).spawn(serve).map_err(no_thread)?;
        let connection = connection.clone();
        Ok(Self { connection, may_create, topics, assignment, left: left.into() })
    }

    /// Makes sure that a [tasks topic](TopicSpec::for_tasks) has a partition for each task.
    pub async fn prepare(&self, topic: &TopicSpec) -> Result<()> {
        self.connection.ensure_partitions(topic, self.may_create).await
    }

    /// Sets the topics of which this worker takes a share.
    pub fn subscribe(&self, topics: BTreeSet<String>) {
        self.topics.send_if_modified(|old| {
            old.as_mut().filter(|old| **old != topics).map(|old| *old = topics).is_some()
        });
    }

    /// Follows the assignment.
    pub fn assignment(&self) -> watch::Receiver<Assignment> {
        self.assignment.clone()
    }

    /// Tells the group, so that the others need not wait for the session to run out. Call it once.
    pub async fn leave(&self) {
        self.topics.send_replace(None);
        let _ = (&mut *self.left.lock().await).await;
    }
}

fn take_part(
    consumer: &BaseConsumer<Callbacks>,
    group: &str,
    mut wanted: watch::Receiver<Option<BTreeSet<String>>>,
    assignment: &watch::Sender<Assignment>,
) {
    let report = |error: KafkaError| {
        let error = classify(format_args!("join the group {group}"), &error, &[Acl::Group(group)]);
        assignment.send_if_modified(|now| {
            let is_news = now.error.as_ref().is_none_or(|old| old.to_string() != error.to_string());
            if is_news {
                warn!(%error, "cannot run; trying again");
                now.error = Some(error);
            }
            is_news
        });
    };
    while let Ok(has_changed) = wanted.has_changed() {
        if has_changed {
            let Some(topics) = wanted.borrow_and_update().clone() else { return };
            match &topics.iter().map(String::as_str).collect::<Vec<_>>()[..] {
                [] => consumer.unsubscribe(),
                topics => consumer.subscribe(topics).unwrap_or_else(report),
            }
        }
        consumer.renew_token();
        let Some(Err(error)) = consumer.poll(POLL) else { continue };
        match error.rdkafka_error_code() {
            Some(Code::UnknownTopicOrPartition) => {
                assignment.send_modify(|now| now.missing_topics += 1)
            }
            Some(Code::GroupAuthorizationFailed) => report(error),
            Some(Code::UnknownPartition) => {}
            _ if heals_by_itself(&error) => {}
            _ => report(error),
        }
    }
}

/// Turns rebalances into leases, inside `poll`.
pub(crate) struct Member(watch::Sender<Assignment>);

fn places(partitions: &TopicPartitionList) -> Vec<(String, u32)> {
    let elements = partitions.elements();
    elements.iter().map(|each| (each.topic().to_owned(), each.partition() as u32)).collect()
}

impl Member {
    pub(crate) fn before(&self, consumer: &BaseConsumer<Callbacks>, rebalance: &Rebalance<'_>) {
        match rebalance {
            // Nothing is ever read, so no offset need be looked up.
            Rebalance::Assign(partitions) => {
                partitions
                    .elements()
                    .into_iter()
                    .for_each(|mut each| drop(each.set_offset(Offset::Offset(0))));
            }
            Rebalance::Revoke(partitions) => self.revoke(partitions, consumer.assignment_lost()),
            Rebalance::Error(_) => {}
        }
    }

    pub(crate) fn after(&self, consumer: &BaseConsumer<Callbacks>, rebalance: &Rebalance<'_>) {
        let Rebalance::Assign(partitions) = rebalance else { return };
        let _ = consumer.pause(partitions);
        consumer.context().reports().connection_error = None;
        self.0.send_modify(|now| {
            if !std::mem::replace(&mut now.is_member, true) {
                info!("joined the group");
            }
            now.error = None;
            for (topic, partition) in places(partitions) {
                now.leases.entry(topic).or_default().entry(partition).or_default();
            }
        });
    }

    fn revoke(&self, partitions: &TopicPartitionList, is_lost: bool) {
        let mut ending: Vec<Weak<Lease>> = Vec::new();
        self.0.send_modify(|now| {
            now.is_member &= !is_lost;
            for (topic, partition) in places(partitions) {
                if let Some(lease) =
                    now.leases.get_mut(&topic).and_then(|all| all.remove(&partition))
                {
                    lease.revoked.cancel();
                    ending.push(Arc::downgrade(&lease));
                }
            }
            now.leases.retain(|_, leases| !leases.is_empty());
        });
        if is_lost {
            return warn!("lost its place in the group, and with it its tasks; joining again");
        }
        let deadline = Instant::now() + Lease::GRACE;
        while ending.iter().any(|lease| lease.strong_count() > 0) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}
