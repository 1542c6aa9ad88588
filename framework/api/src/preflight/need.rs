//! The resources and permissions that `shardgate resources` prints.

/// A resource that must exist, or a permission that must be granted, before a pipeline runs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Need {
    /// The kind of resource or permission.
    pub kind: NeedKind,
    /// For Kafka, the brokers. For IAM, the assumed role, or an empty string for the worker's own
    /// role.
    pub place: String,
    /// The resource's name or ARN. A trailing `*` matches any suffix.
    pub name: String,
    /// A topic's settings, or the operations to allow.
    pub details: Vec<String>,
}

/// The kind of a [`Need`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum NeedKind {
    /// A Kafka topic.
    Topic,
    /// An ACL on a topic.
    TopicAcl,
    /// An ACL on a consumer group.
    GroupAcl,
    /// An ACL on a transactional id.
    TransactionalIdAcl,
    /// A statement of an IAM policy.
    Iam,
    /// Anything else, such as permissions on a table or a folder.
    Other,
}

impl Need {
    /// A need without a place.
    pub fn new(kind: NeedKind, name: impl Into<String>, details: &[impl AsRef<str>]) -> Self {
        let details = details.iter().map(|detail| detail.as_ref().to_owned()).collect();
        Self { kind, place: String::new(), name: name.into(), details }
    }

    /// Sets [`place`](Self::place).
    #[must_use]
    pub fn at(self, place: impl Into<String>) -> Self {
        Self { place: place.into(), ..self }
    }
}
