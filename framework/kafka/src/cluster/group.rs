//! Membership in the workers' consumer group. Each assigned partition stands for one task.
//!
//! The group only decides which worker should run a task. If two workers both run it, they fence
//! each other, so exactly-once does not depend on the group.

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
use crate::client::callbacks::{Callbacks, RebalanceListener};
use crate::client::errors::{Acl, classify, is_transient, thread_spawn_error};
use crate::{Connection, TopicSpec, watch_for_hang};

/// A member learns of a rebalance only from the response to a heartbeat.
const HEARTBEAT: Duration = Duration::from_millis(250);

/// How soon the group's leader notices that a topic has more partitions.
const METADATA_REFRESH: Duration = Duration::from_secs(2);

const RETRY: Duration = Duration::from_secs(1);

const POLL: Duration = Duration::from_millis(20);

/// The right to run one task. A rebalance waits up to [`Lease::GRACE`] for a revoked lease to be
/// dropped.
#[derive(Default)]
pub struct Lease {
    /// Cancelled when the task must stop.
    pub revoked: CancellationToken,
}

impl Lease {
    /// How long a task has for its last commit.
    pub const GRACE: Duration = Duration::from_secs(5);
}

/// The tasks that the group has assigned to this worker, and the state of its membership.
#[derive(Default)]
pub struct Assignment {
    /// The leases, by topic and partition.
    pub leases: BTreeMap<String, BTreeMap<u32, Arc<Lease>>>,
    /// Whether the worker has received an assignment since it started to join, or last lost its
    /// membership.
    pub is_member: bool,
    /// Why the worker cannot join, if that is known.
    pub error: Option<Error>,
    /// How many times a subscribed topic was found to be missing.
    pub missing_topics: u64,
}

/// This worker's membership in the group.
pub struct Group {
    connection: Connection,
    may_create: bool,
    /// The subscribed topics, or `None` once the worker is leaving.
    topics: watch::Sender<Option<BTreeSet<String>>>,
    assignment: watch::Receiver<Assignment>,
    left: tokio::sync::Mutex<oneshot::Receiver<()>>,
}

impl Group {
    /// Starts a consumer, which joins `group` as soon as it is subscribed to a topic.
    pub async fn new(
        connection: &Connection,
        group: &str,
        session: Duration,
        may_create: bool,
    ) -> Result<Self> {
        let (sender, assignment) = watch::channel(Assignment::default());
        let (topics, wanted) = watch::channel(Some(BTreeSet::new()));
        let membership = Membership {
            connection: connection.clone(),
            group: group.to_owned(),
            session,
            wanted,
            assignment: sender,
        };
        let (running, (has_left, left)) = (membership.spawn().await?, oneshot::channel());
        tokio::spawn(async move {
            membership.supervise(running).await;
            let _ = has_left.send(());
        });
        let connection = connection.clone();
        Ok(Self { connection, may_create, topics, assignment, left: left.into() })
    }

    /// Makes sure that a [tasks topic](TopicSpec::for_tasks) has a partition for each task.
    pub async fn prepare(&self, topic: &TopicSpec) -> Result<()> {
        self.connection.ensure_partitions(topic, self.may_create).await
    }

    /// Sets the tasks topics from which this worker accepts tasks.
    pub fn subscribe(&self, topics: BTreeSet<String>) {
        self.topics.send_if_modified(|old| {
            old.as_mut().filter(|old| **old != topics).map(|old| *old = topics).is_some()
        });
    }

    /// Returns a receiver of the current assignment and its changes.
    pub fn assignment(&self) -> watch::Receiver<Assignment> {
        self.assignment.clone()
    }

    /// Leaves the group, so that other workers need not wait for the session timeout. Call this
    /// only once.
    pub async fn leave(&self) {
        self.topics.send_replace(None);
        let _ = (&mut *self.left.lock().await).await;
    }
}

/// The settings for joining the group. They are kept so that a hung consumer can be replaced.
struct Membership {
    connection: Connection,
    group: String,
    session: Duration,
    wanted: watch::Receiver<Option<BTreeSet<String>>>,
    assignment: watch::Sender<Assignment>,
}

/// A consumer that runs on its own thread.
struct Running {
    consumer: Weak<BaseConsumer<Callbacks>>,
    member: Member,
    ended: oneshot::Receiver<()>,
}

impl Membership {
    async fn spawn(&self) -> Result<Running> {
        let millis = |time: Duration| time.as_millis().to_string();
        let mut builder = self.connection.client_builder().await?;
        builder
            .config
            .set("group.id", &self.group)
            .set("partition.assignment.strategy", "cooperative-sticky")
            .set("enable.auto.commit", "false")
            .set("session.timeout.ms", millis(self.session))
            .set("heartbeat.interval.ms", millis(HEARTBEAT))
            // This is also how long the broker waits for a member during a rebalance.
            .set("max.poll.interval.ms", millis(self.session + Lease::GRACE * 4))
            .set("topic.metadata.refresh.interval.ms", millis(METADATA_REFRESH))
            .set("metadata.max.age.ms", "900000");
        let consumer: Arc<BaseConsumer<Callbacks>> = Arc::new(builder.create(true)?);
        let member =
            Member { assignment: self.assignment.clone(), replaced: CancellationToken::new() };
        let _ = consumer.context().member.set(Box::new(member.clone()));
        let (has_ended, ended) = oneshot::channel();
        let running =
            Running { consumer: Arc::downgrade(&consumer), member: member.clone(), ended };
        let (group, mut wanted) = (self.group.clone(), self.wanted.clone());
        wanted.mark_changed();
        let serve = move || {
            run_member(&consumer, &group, wanted, &member);
            drop(consumer);
            let _ = has_ended.send(());
        };
        std::thread::Builder::new()
            .name("kafka-group".into())
            .spawn(serve)
            .map_err(thread_spawn_error)?;
        Ok(running)
    }

    /// Replaces the consumer whenever it hangs. Returns when the worker has left the group.
    async fn supervise(&self, mut running: Running) {
        loop {
            let mut error = tokio::select! {
                _ = &mut running.ended => return,
                Some(error) = watch_for_hang(running.consumer) => error,
            };
            running.member.retire();
            running = loop {
                if self.wanted.has_changed().is_err() || self.wanted.borrow().is_none() {
                    return;
                }
                warn!(%error, "joining the group with a new consumer");
                match self.spawn().await {
                    Ok(next) => break next,
                    Err(failure) => error = failure,
                }
                tokio::time::sleep(RETRY).await;
            };
        }
    }
}

fn run_member(
    consumer: &BaseConsumer<Callbacks>,
    group: &str,
    mut wanted: watch::Receiver<Option<BTreeSet<String>>>,
    member: &Member,
) {
    let Member { assignment, replaced } = member;
    let report = |error: KafkaError| {
        let error = classify(format_args!("join the group {group}"), &error, &[Acl::Group(group)]);
        assignment.send_if_modified(|now| {
            let is_new = now.error.as_ref().is_none_or(|old| old.to_string() != error.to_string());
            if is_new {
                warn!(%error, "cannot run; trying again");
                now.error = Some(error);
            }
            is_new
        });
    };
    while let Ok(has_changed) = wanted.has_changed()
        && !replaced.is_cancelled()
    {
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
            _ if is_transient(&error) => {}
            _ => report(error),
        }
    }
}

/// Turns rebalances into leases, inside `poll`.
#[derive(Clone)]
struct Member {
    assignment: watch::Sender<Assignment>,
    /// Cancelled once the consumer has hung. If that consumer resumes, it must not change the
    /// leases.
    replaced: CancellationToken,
}

fn topic_partitions(partitions: &TopicPartitionList) -> Vec<(String, u32)> {
    let elements = partitions.elements();
    elements.iter().map(|each| (each.topic().to_owned(), each.partition() as u32)).collect()
}

impl Member {
    /// Revokes all leases. A hung consumer sends no heartbeats, so the group reassigns its tasks.
    fn retire(&self) {
        self.replaced.cancel();
        self.assignment.send_modify(|now| {
            now.is_member = false;
            let leases = std::mem::take(&mut now.leases);
            leases.values().flat_map(BTreeMap::values).for_each(|lease| lease.revoked.cancel());
        });
    }

    fn change(&self, change: impl FnOnce(&mut Assignment)) {
        self.assignment.send_modify(|now| {
            if !self.replaced.is_cancelled() {
                change(now);
            }
        });
    }

    fn revoke(&self, partitions: &TopicPartitionList, is_lost: bool) {
        let mut ending: Vec<Weak<Lease>> = Vec::new();
        self.change(|now| {
            now.is_member &= !is_lost;
            for (topic, partition) in topic_partitions(partitions) {
                if let Some(lease) =
                    now.leases.get_mut(&topic).and_then(|all| all.remove(&partition))
                {
                    lease.revoked.cancel();
                    ending.push(Arc::downgrade(&lease));
                }
            }
            now.leases.retain(|_, leases| !leases.is_empty());
        });
        if is_lost && !self.replaced.is_cancelled() {
            return warn!(
                "lost its place in the group, so this worker's tasks stop; joining again"
            );
        }
        let deadline = Instant::now() + Lease::GRACE;
        while ending.iter().any(|lease| lease.strong_count() > 0) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

impl RebalanceListener for Member {
    fn before(&self, consumer: &BaseConsumer<Callbacks>, rebalance: &Rebalance<'_>) {
        match rebalance {
            // These partitions are never read. A fixed offset avoids a lookup of committed offsets.
            Rebalance::Assign(partitions) => {
                for mut each in partitions.elements() {
                    let _ = each.set_offset(Offset::Offset(0));
                }
            }
            Rebalance::Revoke(partitions) => self.revoke(partitions, consumer.assignment_lost()),
            Rebalance::Error(_) => {}
        }
    }

    fn after(&self, consumer: &BaseConsumer<Callbacks>, rebalance: &Rebalance<'_>) {
        let Rebalance::Assign(partitions) = rebalance else { return };
        let _ = consumer.pause(partitions);
        consumer.context().reports().connection_error = None;
        self.change(|now| {
            if !std::mem::replace(&mut now.is_member, true) {
                info!("joined the group");
            }
            now.error = None;
            for (topic, partition) in topic_partitions(partitions) {
                now.leases.entry(topic).or_default().entry(partition).or_default();
            }
        });
    }
}
