//! The worker file's `names`.

use serde::Deserialize;
use shardgate_api::Names;
use shardgate_api::config::{ConfigError, Template};

use super::pipeline::is_name;

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct NameKeys {
    checkpoint_topic: Option<Template>,
    transactional_id_prefix: Option<String>,
    group: Option<String>,
}

impl NameKeys {
    pub(super) fn resolve(&self, cluster: &str) -> Result<Names, ConfigError> {
        let mut names = Names::new(cluster);
        if let Some(template) = &self.checkpoint_topic {
            names.checkpoint_topic = around_pipeline(template, cluster)
                .map_err(|error| error.under("checkpoint_topic"))?;
        }
        for (key, given, name) in [
            (
                "transactional_id_prefix",
                &self.transactional_id_prefix,
                &mut names.transactional_id_prefix,
            ),
            ("group", &self.group, &mut names.group),
        ] {
            match given {
                Some(given) if is_name(given) => name.clone_from(given),
                Some(_) => {
                    let expected = "expected 1 to 100 letters, digits, `_`, `.` or `-`";
                    return Err(ConfigError::new(expected).under(key));
                }
                None => {}
            }
        }
        Ok(names)
    }
}

/// What precedes and follows `{pipeline}`. Without it, pipelines would share their checkpoints.
fn around_pipeline(template: &Template, cluster: &str) -> Result<(String, String), ConfigError> {
    let rendered = template.render(&[("pipeline", "\0"), ("cluster", cluster)])?;
    match rendered.split_once('\0') {
        Some((before, after)) if is_name(&format!("{before}{after}")) => {
            Ok((before.to_owned(), after.to_owned()))
        }
        _ => Err(ConfigError::new(
            "expected `{pipeline}` once, and 1 to 100 letters, digits, `_`, `.` or `-` around it",
        )),
    }
}
