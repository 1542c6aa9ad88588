//! Tries what is used in Kafka, without creating or writing anything.

use std::time::{Duration, Instant};

use rdkafka::consumer::Consumer as _;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use shardgate_api::{Checklist, Error, Holder, Result};

use crate::metadata::Presence;
use crate::producer::ProducerThread;
use crate::{Acl, Admin, Connection, Consumer, TopicSpec, Use, classify, native};

const TIMEOUT: Duration = Duration::from_secs(5);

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
        let reach = self
            .ask("list the topics", &[], |client| client.fetch_metadata(None, TIMEOUT).map(drop));
        let reached = match reach.await {
            Ok(()) => Ok(()),
            // This finds the cause.
            Err(error) => self.presence("-", "Describe").await.and(Err(error)),
        };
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

    async fn ask<T: Send + 'static>(
        &self,
        action: &str,
        needs: &[Acl<'_>],
        call: impl FnOnce(&Consumer) -> KafkaResult<T> + Send + 'static,
    ) -> Result<T> {
        let client = self.consumer(&[], &[]).await?;
        let answer =
            tokio::task::spawn_blocking(move || call(&client)).await.map_err(Error::retry)?;
        answer.map_err(|error| classify(action, &error, needs))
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
            Ok(presence) if self.may_create => {
                self.untold.push(name.clone());
                let create = async {
                    Admin::new(self.connection, true)
                        .await?
                        .create(spec, presence.brokers.len(), true)
                        .await
                };
                ("may create", create.await)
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
        )
        .await?;
        if !operations.contains(&"DescribeConfigs") {
            return Ok(());
        }
        if presence.replicas < Some(presence.brokers.len().min(3))
            && spec.replication_factor.is_none()
        {
            self.list.warn(
                format_args!("the topic {name} has few replicas"),
                "a lost disk can lose or repeat records",
            );
        }
        let admin = Admin::new(self.connection, false).await?;
        let Some(settings) = admin.describe(name, presence.brokers.first().copied()).await? else {
            self.list.warn(
                format_args!("the settings of {name} were not checked"),
                "that takes the ACL DescribeConfigs",
            );
            return Ok(());
        };
        match spec.config.get("cleanup.policy") {
            Some(wanted) if *wanted != settings.cleanup_policy => Err(Error::fail(format!(
                "it has cleanup.policy={}. Set cleanup.policy={wanted}",
                settings.cleanup_policy
            ))),
            _ => Ok(()),
        }
    }

    async fn source_topic(&mut self, name: &str) -> Result<()> {
        match self.connection.presence(name, "Read").await? {
            presence if presence.exists => self.rights(name, &["Read"], &presence).await,
            _ => Err(Error::retry("it does not exist")),
        }
    }

    async fn rights(&mut self, name: &str, operations: &[&str], presence: &Presence) -> Result<()> {
        let (topic, broker) = (name.to_owned(), presence.brokers.first().copied().unwrap_or(0));
        let ask = move |client: &Consumer| native::rights_on_topic(client, &topic, broker, TIMEOUT);
        match self.connection.ask("describe it", &[Acl::Topic("Describe", name)], ask).await? {
            Some(rights) => denied(&lacking(operations, &rights), &format!("Topic {name}")),
            None => {
                self.untold.push(name.to_owned());
                Ok(())
            }
        }
    }

    async fn group(&mut self, name: &str) -> Result<()> {
        let group = name.to_owned();
        let ask = move |client: &Consumer| {
            // A cluster that has never had a group takes a while to make its coordinators.
            let deadline = Instant::now() + 4 * TIMEOUT;
            loop {
                match native::rights_on_group(client, &group, TIMEOUT) {
                    Err(KafkaError::AdminOp(Code::GroupIdNotFound)) => return Ok(None),
                    Err(KafkaError::AdminOp(
                        Code::NotCoordinator
                        | Code::CoordinatorNotAvailable
                        | Code::CoordinatorLoadInProgress,
                    )) if Instant::now() < deadline => {
                        std::thread::sleep(Duration::from_millis(200))
                    }
                    answer => return answer,
                }
            }
        };
        match self.connection.ask("describe it", &[Acl::Group(name)], ask).await? {
            Some(rights) => denied(&lacking(&["Read"], &rights), &format!("Group {name}")),
            None => {
                self.untold.push(format!("the group {name}"));
                Ok(())
            }
        }
    }

    /// Kafka has no call for that but to take one. No task has the observer's.
    async fn transactional_ids(&mut self, prefix: &str) -> Result<()> {
        let mut blueprint = self.connection.blueprint().await?;
        blueprint.config.set("transactional.id", format!("{prefix}{}", Holder::Observer));
        ProducerThread::start(blueprint, Vec::new()).await.map(drop)
    }
}
