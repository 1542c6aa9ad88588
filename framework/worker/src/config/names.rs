//! Validation of names, and the worker file's `names` section.

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::Names;
use shardgate_api::config::{ConfigError, Template};

/// Refuses a name that cannot be part of a topic's name.
pub(crate) fn check_name(name: &str) -> Result<(), ConfigError> {
    let is_legal = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
    if (1..=100).contains(&name.len()) && name.chars().all(is_legal) {
        return Ok(());
    }
    Err(ConfigError::new("expected 1 to 100 letters, digits, `_`, `.` or `-`"))
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct NameKeys {
    /// The name of each pipeline's checkpoint topic. It must contain `{pipeline}` once, and may
    /// contain `{cluster}`. Checkpoints are not carried over to a new name.
    /// Default: `{cluster}.{pipeline}.checkpoints`.
    checkpoint_topic: Option<Template>,
    /// The name of each pipeline's tasks topic. It must contain `{pipeline}` once, and may contain
    /// `{cluster}`. Default: `{cluster}.{pipeline}.tasks`.
    tasks_topic: Option<Template>,
    /// The topic that stores pipeline definitions. Default: `CLUSTER.pipelines`.
    pipelines_topic: Option<String>,
    /// The topic in which workers publish their status. Default: `CLUSTER.status`.
    status_topic: Option<String>,
    /// The text before a pipeline's name in its transactional ids. It cannot change once the
    /// pipeline has run, because the old ids could not be fenced. Default: `CLUSTER.`.
    transactional_id_prefix: Option<String>,
    /// The workers' consumer group. No offsets are committed to it. Default: `CLUSTER`.
    group: Option<String>,
}

impl NameKeys {
    pub(super) fn resolve(&self, cluster: &str) -> Result<Names, ConfigError> {
        let mut names = Names::new(cluster);
        for (key, given, parts) in [
            ("checkpoint_topic", &self.checkpoint_topic, &mut names.checkpoint_topic),
            ("tasks_topic", &self.tasks_topic, &mut names.tasks_topic),
        ] {
            if let Some(template) = given {
                *parts = around_pipeline(template, cluster).map_err(|error| error.under(key))?;
            }
        }
        for (key, given, name) in [
            (
                "transactional_id_prefix",
                &self.transactional_id_prefix,
                &mut names.transactional_id_prefix,
            ),
            ("group", &self.group, &mut names.group),
            ("pipelines_topic", &self.pipelines_topic, &mut names.pipelines_topic),
            ("status_topic", &self.status_topic, &mut names.status_topic),
        ] {
            if let Some(given) = given {
                check_name(given).map_err(|error| error.under(key))?;
                name.clone_from(given);
            }
        }
        if could_collide(&names) {
            return Err(ConfigError::new(
                "two of the cluster's topics could get the same name; give them different prefixes or suffixes",
            ));
        }
        Ok(names)
    }
}

fn could_collide(names: &Names) -> bool {
    let ((a_before, a_after), (b_before, b_after)) = (&names.checkpoint_topic, &names.tasks_topic);
    let fits = |topic: &str| {
        [&names.checkpoint_topic, &names.tasks_topic]
            .iter()
            .any(|(before, after)| topic.starts_with(before) && topic.ends_with(after))
    };
    (a_before.starts_with(b_before) || b_before.starts_with(a_before))
        && (a_after.ends_with(b_after) || b_after.ends_with(a_after))
        || names.pipelines_topic == names.status_topic
        || fits(&names.pipelines_topic)
        || fits(&names.status_topic)
}

/// The prefix and the suffix around `{pipeline}`. The placeholder is required, because pipelines
/// would otherwise share their checkpoints.
fn around_pipeline(template: &Template, cluster: &str) -> Result<(String, String), ConfigError> {
    let rendered = template.render(&[("pipeline", "\0"), ("cluster", cluster)])?;
    match rendered.split_once('\0') {
        Some((before, after)) if check_name(&format!("{before}{after}")).is_ok() => {
            Ok((before.to_owned(), after.to_owned()))
        }
        _ => Err(ConfigError::new(
            "expected `{pipeline}` once, and 1 to 100 letters, digits, `_`, `.` or `-` around it",
        )),
    }
}
