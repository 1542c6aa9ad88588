//! What a connector is told about its pipeline and its worker.

use std::time::Duration;

/// The settings outside a connector's own section that bear on it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Context {
    /// The cluster's name: letters, digits, `-` and `_`.
    pub cluster: String,
    /// The pipeline's name: letters, digits, `-`, `_` and `.`.
    pub pipeline: String,
    /// The commit interval, if the pipeline sets one.
    pub commit_interval: Option<Duration>,
    /// What the cluster's own topics and ids are called.
    pub names: Names,
    /// Whether missing topics may be created.
    pub create_topics: bool,
    /// Where the sink is to put dead letters, if anywhere.
    pub dead_letter_topic: Option<String>,
    /// For a sink: the source's [`label_names`](crate::Source::label_names).
    pub label_names: &'static [&'static str],
}

impl Context {
    /// A sink puts a mistake in [`dead_letter_topic`](Self::dead_letter_topic) under this key.
    pub const DEAD_LETTER_TOPIC: &str = "errors.dead_letter_topic";

    /// The context of `pipeline` in `cluster`.
    pub fn new(cluster: impl Into<String>, pipeline: impl Into<String>) -> Self {
        let cluster = cluster.into();
        Self {
            names: Names::new(&cluster),
            pipeline: pipeline.into(),
            commit_interval: None,
            create_topics: true,
            dead_letter_topic: None,
            label_names: &[],
            cluster,
        }
    }
}

/// The names that a cluster uses in a store that it shares with others.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Names {
    /// What precedes and what follows a pipeline's name in that of its checkpoint topic.
    pub checkpoint_topic: (String, String),
    /// The same for its empty topic, whose partitions stand for its tasks.
    pub tasks_topic: (String, String),
    /// The topic of all pipelines' definitions.
    pub pipelines_topic: String,
    /// The topic in which workers say what they are doing.
    pub status_topic: String,
    /// What precedes a pipeline's name in its transactional ids.
    pub transactional_id_prefix: String,
    /// The consumer group.
    pub group: String,
}

impl Names {
    /// The defaults of `cluster`.
    pub fn new(cluster: &str) -> Self {
        Self {
            checkpoint_topic: (format!("{cluster}."), ".checkpoints".into()),
            transactional_id_prefix: format!("{cluster}."),
            tasks_topic: (format!("{cluster}."), ".tasks".into()),
            pipelines_topic: format!("{cluster}.pipelines"),
            status_topic: format!("{cluster}.status"),
            group: cluster.into(),
        }
    }

    /// Whether `topic` is one of the cluster's own, or would be that of some pipeline.
    pub fn is_internal(&self, topic: &str) -> bool {
        let fits = |(before, after): &(String, String)| {
            topic.strip_prefix(before).and_then(|rest| rest.strip_suffix(after)).is_some()
        };
        topic == self.pipelines_topic
            || topic == self.status_topic
            || fits(&self.checkpoint_topic)
            || fits(&self.tasks_topic)
    }
}
