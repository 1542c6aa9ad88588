//! The preflight check: tests access to Kafka resources, without creating topics or writing
//! records.

use shardgate_api::{Checklist, Error, Holder, Result};

use crate::admin::{Purpose, TopicInfo, TopicSettings};
use crate::producer::ProducerThread;
use crate::producer::record_size::{RECORD_OVERHEAD, ROOM_FOR_HEADERS};
use crate::{Connection, TopicSpec, Use};

struct Preflight<'a> {
    connection: &'a Connection,
    may_create: bool,
    list: &'a mut Checklist,
    /// The resources whose ACLs the brokers did not report.
    unchecked: Vec<String>,
}

impl Connection {
    /// Checks each of `uses`, and adds the results to `list`. `may_create` says whether missing
    /// topics may be created. The check itself creates no topic and writes no record.
    pub async fn check(&self, uses: &[Use], may_create: bool, list: &mut Checklist) {
        let reached = self.call_admin(|_, _| Ok(())).await;
        if list.tried(format_args!("reach Kafka at {}", self.brokers()), reached).is_none() {
            return;
        }
        let mut preflight = Preflight { connection: self, may_create, list, unchecked: Vec::new() };
        for each in uses {
            let (action, result) = match each {
                Use::OwnTopic(TopicSpec { name, .. }, _) | Use::SourceTopic(name)
                    if name.ends_with('*') =>
                {
                    preflight.unchecked.push(name.clone());
                    continue;
                }
                Use::OwnTopic(spec, operations) => preflight.own_topic(spec, operations).await,
                Use::SourceTopic(name) => {
                    (format!("read the topic {name}"), preflight.source_topic(name).await)
                }
                Use::Group(name) => (format!("use the group {name}"), preflight.group(name).await),
                Use::TransactionalIds(prefix) => (
                    format!("take the transactional ids {prefix}*"),
                    preflight.transactional_ids(prefix).await,
                ),
            };
            preflight.list.tried(action, result);
        }
        if !preflight.unchecked.is_empty() {
            let remark = "Kafka reports ACLs only for resources that exist; `shardgate resources` lists them";
            preflight.list.warn(
                format_args!("the ACLs on {} were not tried", preflight.unchecked.join(", ")),
                remark,
            );
        }
    }
}

/// Returns the `operations` that are not in `permissions`.
fn lacking<'a>(operations: &[&'a str], permissions: &[String]) -> Vec<&'a str> {
    let has = |operation: &str| {
        permissions.iter().any(|right| right.replace('_', "").eq_ignore_ascii_case(operation))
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

impl Preflight<'_> {
    async fn own_topic(
        &mut self,
        spec: &TopicSpec,
        operations: &[&'static str],
    ) -> (String, Result<()>) {
        let name = &spec.name;
        let (verb, result) = match self.connection.topic_info(name, operations[0]).await {
            Ok(info) if info.exists => ("use", self.existing(spec, operations, &info).await),
            Ok(_) if self.may_create => {
                self.unchecked.push(name.clone());
                let tried = self.connection.try_creating_topic(spec).await;
                if let Ok(Some(size_warning)) = &tried {
                    self.list.warn(too_small(name), size_warning);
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
        info: &TopicInfo,
    ) -> Result<()> {
        let (name, wanted) = (&spec.name, spec.partitions.unwrap_or(0) as usize);
        // Only a tasks topic, which is the kind that uses Alter, must have all of its partitions.
        let must_grow = operations.contains(&"Alter") && info.partitions < wanted;
        if must_grow && !self.may_create {
            return Err(Error::retry(format!("it needs {wanted} partitions, one for each task")));
        }
        let is_required = |operation: &&str| {
            *operation != "DescribeConfigs" && (must_grow || *operation != "Alter")
        };
        self.permissions(
            name,
            &operations.iter().copied().filter(is_required).collect::<Vec<_>>(),
            info,
        )?;
        if !operations.contains(&"DescribeConfigs") {
            return Ok(());
        }
        if info.has_few_replicas && spec.replication_factor.is_none() {
            self.list.warn(
                format_args!("the topic {name} has few replicas"),
                "a lost disk can lose or repeat records",
            );
        }
        let Some(settings) = self.connection.topic_settings(name).await? else {
            self.list.warn(
                format_args!("the settings of {name} were not checked"),
                "reading them needs the ACL DescribeConfigs",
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

    /// Warns if the topic's size limit is below the largest record that the source allows.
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
        match self.connection.topic_info(name, "Read").await? {
            info if info.exists => self.permissions(name, &["Read"], &info),
            _ => Err(Error::retry("it does not exist")),
        }
    }

    fn permissions(&mut self, name: &str, operations: &[&str], info: &TopicInfo) -> Result<()> {
        match &info.permissions {
            Some(permissions) => {
                denied(&lacking(operations, permissions), &format!("Topic {name}"))
            }
            None => {
                self.unchecked.push(name.to_owned());
                Ok(())
            }
        }
    }

    async fn group(&mut self, name: &str) -> Result<()> {
        match self.connection.describe_group(name).await?.permissions {
            Some(permissions) => {
                denied(&lacking(&["Read"], &permissions), &format!("Group {name}"))
            }
            None => {
                self.unchecked.push(format!("the group {name}"));
                Ok(())
            }
        }
    }

    /// Kafka can test this ACL only by initializing an id. The observer's id is used, because no
    /// task has it.
    async fn transactional_ids(&mut self, prefix: &str) -> Result<()> {
        self.connection.require_transactions().await?;
        let mut builder = self.connection.client_builder().await?;
        builder.config.set("transactional.id", format!("{prefix}{}", Holder::Observer));
        ProducerThread::start(builder, Vec::new()).await.map(drop)
    }
}
