//! What `shardgate resources` prints.

/// Something that must exist, or be allowed, before a pipeline runs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Need {
    /// What it is.
    pub kind: NeedKind,
    /// For Kafka, the brokers. For IAM, the role that is assumed, or nothing for the worker's own.
    pub place: String,
    /// Its name, or its ARN. A last `*` stands for any ending.
    pub name: String,
    /// A topic's settings, or the operations to allow.
    pub details: Vec<String>,
}

/// What a [`Need`] is.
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
    /// Anything else, such as rights on a table or a folder.
    Other,
}

impl Need {
    /// A need without a place.
    pub fn new(kind: NeedKind, name: impl Into<String>, details: &[impl AsRef<str>]) -> Self {
        let details = details.iter().map(|detail| detail.as_ref().to_owned()).collect();
        Self { kind, place: String::new(), name: name.into(), details }
    }

    /// The same need at `place`.
    #[must_use]
    pub fn at(self, place: impl Into<String>) -> Self {
        Self { place: place.into(), ..self }
    }
}
