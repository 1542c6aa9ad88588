//! The source of this worker's task assignment: a Kafka consumer group, or none.

use std::collections::BTreeSet;

use shardgate_api::{InternalTopics, Result};
use shardgate_kafka::{Assignment, Group, TopicSpec};
use tokio::sync::watch;

pub(crate) enum Membership {
    Group(Box<Group>),
    /// Without a Kafka, the worker takes all tasks. The checkpoint stores still fence a second
    /// worker.
    Alone(watch::Sender<Assignment>),
}

impl Membership {
    pub(super) fn alone() -> Self {
        Self::Alone(watch::Sender::new(Assignment { is_member: true, ..Assignment::default() }))
    }

    /// Ensures that `tasks` tasks exist to be assigned under the name `topic`.
    pub(super) async fn prepare(
        &self,
        topic: &str,
        tasks: u32,
        settings: &InternalTopics,
    ) -> Result<()> {
        match self {
            Self::Group(group) => {
                group.prepare(&TopicSpec::for_tasks(topic, tasks, settings)).await?
            }
            Self::Alone(assignment) => assignment.send_modify(|now| {
                let leases = now.leases.entry(topic.to_owned()).or_default();
                for task in 0..tasks {
                    leases.entry(task).or_default();
                }
            }),
        }
        Ok(())
    }

    pub(super) fn subscribe(&self, topics: BTreeSet<String>) {
        if let Self::Group(group) = self {
            group.subscribe(topics);
        }
    }

    pub(super) fn assignment(&self) -> watch::Receiver<Assignment> {
        match self {
            Self::Group(group) => group.assignment(),
            Self::Alone(assignment) => assignment.subscribe(),
        }
    }

    pub(super) async fn leave(&self) {
        if let Self::Group(group) = self {
            group.leave().await;
        }
    }
}
