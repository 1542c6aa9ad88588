//! Tries what is used in Kafka, without creating or writing anything.

use shardgate_api::{Checklist, Error, Holder, Result};

use crate::admin::{Presence, Purpose, TopicSettings};
use crate::producer::ProducerThread;
use crate::size::{RECORD_OVERHEAD, ROOM_FOR_HEADERS};
use crate::{Connection, TopicSpec, Use};

struct Inspection<'a> {
    connection: &'a Connection,
    may_create: bool,
    list: &'a mut Checklist,
    /// Those whose ACLs the brokers do not tell.
    untold: Vec<String>,
}

impl Connection {
    /// Notes for each of `uses` whether it would work.
    pub async fn check(&self, uses: &[Use], may_create: bool, list: &mut Checklist) {
        let reached = self.ask(|_, _| Ok(())).await;
        if list.tried(format_args!("reach Kafka at {}", self.brokers()), reached).is_none() {
            return;
        }
        let mut inspection = Inspection { connection: self, may_create, list, untold: Vec::new() };
        for each in uses {
            let (action, result) = match each {
                Use::OwnTopic(TopicSpec { name, .. }, _) | Use::SourceTopic(name)
                    if name.ends_with('*') =>
                {
                    inspection.untold.push(name.clone());
                    continue;
                }
                Use::OwnTopic(spec, operations) => inspection.own_topic(spec, operations).await,
                Use::SourceTopic(name) => {
                    (format!("read the topic {name}"), inspection.source_topic(name).await)
                }
                Use::Group(name) => (format!("use the group {name}"), inspection.group(name).await),
                Use::TransactionalIds(prefix) => (
                    format!("take the transactional ids {prefix}*"),
                    inspection.transactional_ids(prefix).await,
                ),
            };
            inspection.list.tried(action, result);
        }
        if !inspection.untold.is_empty() {
            let remark = "Kafka tells them only for what exists; `shardgate resources` lists them";
            inspection.list.warn(
                format_args!("the ACLs on {} were not tried", inspection.untold.join(", ")),
                remark,
            );
        }
    }
}

/// Those of `operations` that are not among `rights`.
fn lacking<'a>(operations: &[&'a str], rights: &[String]) -> Vec<&'a str> {
    let has = |operation: &str| {
        rights.iter().any(|right| right.replace('_', "").eq_ignore_ascii_case(operation))
    };
    operations.iter().copied().filter(|operation| !has(operation)).collect()
}

fn denied(operations: &[&str], resource: &str) -> Result<()> {
    match operations {
        [] => Ok(()),
        _ => Err(Error::retry(format!(
            "denied. Grant the ACL {} on {resource}",
            operations.join(" and ")
        ))),
    }
}

fn too_small(topic: &str) -> String {
    format!("the topic {topic} is too small for the source's largest records")
}

impl Inspection<'_> {
    async fn own_topic(
        &mut self,
        spec: &TopicSpec,
        operations: &[&'static str],
    ) -> (String, Result<()>) {
        let name = &spec.name;
        let (verb, result) = match self.connection.presence(name, operations[0]).await {
            Ok(presence) if presence.exists => {
                ("use", self.existing(spec, operations, &presence).await)
            }
            Ok(_) if self.may_create => {
                self.untold.push(name.clone());
                let tried = self.connection.try_creating_topic(spec).await;
                if let Ok(Some(concession)) = &tried {
                    self.list.warn(too_small(name), concession);
                }
                ("may create", tried.map(drop))
            }
            Ok(_) => ("use", Err(Error::retry("it does not exist, and `create_topics` is false"))),
            Err(error) => ("use", Err(error)),
        };
        (format!("{verb} the topic {name}"), result)
    }

    async fn existing(
        &mut self,
        spec: &TopicSpec,
        operations: &[&str],
        presence: &Presence,
    ) -> Result<()> {
        let (name, wanted) = (&spec.name, spec.partitions.unwrap_or(0) as usize);
        // Only a topic that may be altered must have all of its partitions.
        let must_grow = operations.contains(&"Alter") && presence.partitions < wanted;
        if must_grow && !self.may_create {
            return Err(Error::retry(format!("it needs {wanted} partitions, one for each task")));
        }
        let is_vital = |operation: &&str| {
            *operation != "DescribeConfigs" && (must_grow || *operation != "Alter")
        };
        self.rights(
            name,
            &operations.iter().copied().filter(is_vital).collect::<Vec<_>>(),
            presence,
        )?;
        if !operations.contains(&"DescribeConfigs") {
            return Ok(());
        }
        if presence.has_few_replicas && spec.replication_factor.is_none() {
            self.list.warn(
                format_args!("the topic {name} has few replicas"),
                "a lost disk can lose or repeat records",
            );
        }
        let Some(settings) = self.connection.topic_settings(name).await? else {
            self.list.warn(
                format_args!("the settings of {name} were not checked"),
                "that takes the ACL DescribeConfigs",
            );
            return Ok(());
        };
        self.size_limit(spec, &settings);
        match spec.config.get("cleanup.policy") {
            Some(wanted) if *wanted != settings.cleanup_policy => Err(Error::fail(format!(
                "it has cleanup.policy={}. Set cleanup.policy={wanted}",
                settings.cleanup_policy
            ))),
            _ => Ok(()),
        }
    }

    /// Warns about a topic that cannot take the largest record that the source allows.
    fn size_limit(&mut self, spec: &TopicSpec, settings: &TopicSettings) {
        let limit = settings.max_message_bytes;
        let Some(largest) = spec.max_record_bytes.filter(|bytes| bytes + RECORD_OVERHEAD > limit)
        else {
            return;
        };
        let consequence = match spec.purpose {
            Purpose::DeadLetters => "The dead letter of a larger record lacks its value",
            _ => "A larger record is rejected",
        };
        self.list.warn(
            too_small(&spec.name),
            format_args!(
                "it has max.message.bytes={limit}, and the source allows records of {largest} \
                 bytes. {consequence}. Set max.message.bytes={}",
                largest + ROOM_FOR_HEADERS
            ),
        );
    }

    async fn source_topic(&mut self, name: &str) -> Result<()> {
        match self.connection.presence(name, "Read").await? {
            presence if presence.exists => self.rights(name, &["Read"], &presence),
            _ => Err(Error::retry("it does not exist")),
        }
    }

    fn rights(&mut self, name: &str, operations: &[&str], presence: &Presence) -> Result<()> {
        match &presence.rights {
            Some(rights) => denied(&lacking(operations, rights), &format!("Topic {name}")),
            None => {
                self.untold.push(name.to_owned());
                Ok(())
            }
        }
    }

    async fn group(&mut self, name: &str) -> Result<()> {
        match self.connection.describe_group(name).await?.rights {
            Some(rights) => denied(&lacking(&["Read"], &rights), &format!("Group {name}")),
            None => {
                self.untold.push(format!("the group {name}"));
                Ok(())
            }
        }
    }

    /// Kafka has no call for that but to take one. No task has the observer's.
    async fn transactional_ids(&mut self, prefix: &str) -> Result<()> {
        self.connection.require_transactions().await?;
        let mut blueprint = self.connection.blueprint().await?;
        blueprint.config.set("transactional.id", format!("{prefix}{}", Holder::Observer));
        ProducerThread::start(blueprint, Vec::new()).await.map(drop)
    }
}
