//! A transform with state, which is committed together with its output.

use shardgate_api::config::ConfigError;
use shardgate_api::*;

/// Keeps every Nth record of each key, and drops the others.
#[derive(serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Tally {
    /// N: the last of every N records with the same key is kept.
    keep_every: u8,
}

impl TransformConfig for Tally {
    const TYPE: &'static str = "tally";

    fn build(self, _: &Context) -> Result<impl Transform, ConfigError> {
        if self.keep_every == 0 {
            return Err(ConfigError::new("must be at least 1").under("keep_every"));
        }
        Ok(self)
    }
}

impl Transform for Tally {
    fn apply(&self, record: &mut Record<Payload>, scope: &mut dyn Scope) -> Result<Verdict> {
        let key = record.key.as_mut().ok_or_else(|| Error::reject("the record has no key"))?;
        let key = str::from_utf8(key.bytes()?).map_err(|_| Error::reject("the key is not text"))?;
        let count = scope.get(key).map_or(0, |(count, _)| count[0]) + 1;
        if count >= self.keep_every {
            scope.remove(key);
            return Ok(Verdict::Keep);
        }
        scope.put(key, &[count], None)?;
        Ok(Verdict::Drop)
    }

    fn is_stateful(&self) -> bool {
        true
    }
}
