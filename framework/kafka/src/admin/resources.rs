//! Lists the Kafka resources that a pipeline or a worker uses, for the commands `resources` and
//! `check`.

use shardgate_api::{Need, NeedKind};

use crate::client::security::region_of;
use crate::{Connection, TopicSpec};

/// A Kafka resource that a connector uses. A name that ends in `*` is a prefix.
///
/// Pass these to [`Connection::needs`] and [`Connection::check`].
pub enum Use {
    /// A topic that is created if it is missing, and the ACL operations that are needed on it.
    #[doc(hidden)]
    OwnTopic(TopicSpec, &'static [&'static str]),
    /// A topic that is only read.
    SourceTopic(String),
    /// A consumer group.
    Group(String),
    /// The transactional ids with this prefix.
    #[doc(hidden)]
    TransactionalIds(String),
}

impl Connection {
    /// Returns the topics and ACLs that `uses` require, or the IAM permissions with `aws_msk_iam`.
    /// `may_create` adds the permissions to create topics and partitions.
    pub fn needs(&self, uses: &[Use], may_create: bool) -> Vec<Need> {
        let mut needs = Vec::new();
        for each in uses {
            let (kind, name, operations) = match each {
                Use::OwnTopic(spec, operations) => {
                    needs.push(
                        Need::new(NeedKind::Topic, &spec.name, &settings(spec)).at(self.brokers()),
                    );
                    let is_allowed =
                        |operation: &&str| may_create || !["Create", "Alter"].contains(operation);
                    let operations =
                        operations.iter().copied().chain(["Create"]).filter(is_allowed);
                    (NeedKind::TopicAcl, spec.name.clone(), operations.collect())
                }
                Use::SourceTopic(name) => {
                    (NeedKind::TopicAcl, name.clone(), vec!["Read", "DescribeConfigs"])
                }
                Use::Group(name) => (NeedKind::GroupAcl, name.clone(), vec!["Read"]),
                Use::TransactionalIds(prefix) => {
                    (NeedKind::TransactionalIdAcl, format!("{prefix}*"), vec!["Write"])
                }
            };
            match &self.iam_role {
                Some(role) => needs.extend(shardgate_aws::allow(
                    role,
                    self.iam_permissions(kind, &name, &operations),
                )),
                None => needs.push(Need::new(kind, name, &operations).at(self.brokers())),
            }
        }
        needs
    }

    /// Returns the MSK IAM actions and their resource ARNs. The ARNs have wildcards, because broker
    /// names reveal neither the account nor the cluster's id.
    fn iam_permissions(
        &self,
        kind: NeedKind,
        name: &str,
        operations: &[&str],
    ) -> [(Vec<String>, String); 2] {
        let region = region_of(self.brokers()).unwrap_or("*".into());
        let on_topic = |operation: &&str| match *operation {
            "Read" => "ReadData",
            "Write" => "WriteData",
            "Create" => "CreateTopic",
            "Alter" => "AlterTopic",
            "DescribeConfigs" => "DescribeTopicDynamicConfiguration",
            _ => "DescribeTopic",
        };
        let (resource, actions, on_cluster): (_, Vec<_>, &[_]) = match kind {
            NeedKind::GroupAcl => ("group", vec!["AlterGroup", "DescribeGroup"], &["Connect"]),
            NeedKind::TransactionalIdAcl => (
                "transactional-id",
                vec!["AlterTransactionalId", "DescribeTransactionalId"],
                &["Connect", "WriteDataIdempotently"],
            ),
            _ if operations.contains(&"Write") => (
                "topic",
                operations.iter().map(on_topic).chain(["DescribeTopic"]).collect(),
                &["Connect", "WriteDataIdempotently"],
            ),
            _ => (
                "topic",
                operations.iter().map(on_topic).chain(["DescribeTopic"]).collect(),
                &["Connect"],
            ),
        };
        let named = |actions: &[&str]| {
            actions.iter().map(|action| format!("kafka-cluster:{action}")).collect()
        };
        let arn = format!("arn:{}:kafka:{region}:*", shardgate_aws::partition(&region));
        [
            (named(&actions), format!("{arn}:{resource}/*/*/{name}")),
            (named(on_cluster), format!("{arn}:cluster/*/*")),
        ]
    }
}

fn settings(spec: &TopicSpec) -> Vec<String> {
    let counts = [("partitions", spec.partitions), ("replication_factor", spec.replication_factor)];
    let counts = counts.into_iter().filter_map(|(name, count)| Some(format!("{name}={}", count?)));
    counts.chain(spec.config.iter().map(|(name, value)| format!("{name}={value}"))).collect()
}
