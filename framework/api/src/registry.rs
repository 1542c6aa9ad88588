//! The connectors that a worker knows, by the `type` that pipeline files call them.

use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::config::{self, ConfigError};
use crate::erased::Erased;
use crate::{AnySource, Context, Source, TransactionalSink};

/// The keys of a `source:` section. Give the struct `#[serde(deny_unknown_fields)]`, and write its
/// field comments for operators.
pub trait SourceConfig: DeserializeOwned + JsonSchema {
    /// The section's `type`.
    const TYPE: &'static str;

    /// Checks the keys and makes the source. `validate` calls this too, so it must not connect.
    fn build(self, context: &Context) -> Result<impl Source, ConfigError>;
}

/// The keys of a `sink:` section. The rules of [`SourceConfig`] apply.
pub trait SinkConfig: DeserializeOwned + JsonSchema {
    /// The section's `type`.
    const TYPE: &'static str;

    /// Checks the keys and makes the sink. `validate` calls this too, so it must not connect.
    fn build(self, context: &Context) -> Result<impl TransactionalSink, ConfigError>;
}

type Build<T> = fn(&Value, &Context) -> Result<T, ConfigError>;

/// Makes connectors from the sections of a pipeline.
#[derive(Default)]
pub struct Registry {
    sources: BTreeMap<&'static str, Build<AnySource>>,
    sinks: BTreeMap<&'static str, Build<Arc<dyn TransactionalSink>>>,
}

impl Registry {
    /// Adds a source, in place of any other of its type.
    #[must_use]
    pub fn source<C: SourceConfig + 'static>(mut self) -> Self {
        self.sources.insert(C::TYPE, |keys, context| {
            Ok(Arc::new(Erased(config::parse::<C>(keys)?.build(context)?)))
        });
        self
    }

    /// Adds a sink, in place of any other of its type.
    #[must_use]
    pub fn sink<C: SinkConfig + 'static>(mut self) -> Self {
        self.sinks.insert(C::TYPE, |keys, context| {
            Ok(Arc::new(config::parse::<C>(keys)?.build(context)?))
        });
        self
    }

    /// Makes the source that a `source:` section describes.
    pub fn build_source(
        &self,
        section: &Value,
        context: &Context,
    ) -> Result<AnySource, ConfigError> {
        build(&self.sources, section, context)
    }

    /// Makes the sink that a `sink:` section describes.
    pub fn build_sink(
        &self,
        section: &Value,
        context: &Context,
    ) -> Result<Arc<dyn TransactionalSink>, ConfigError> {
        build(&self.sinks, section, context)
    }
}

fn build<T>(
    known: &BTreeMap<&'static str, Build<T>>,
    section: &Value,
    context: &Context,
) -> Result<T, ConfigError> {
    let types: Vec<&str> = known.keys().copied().collect();
    let mut keys = section.as_object().cloned().unwrap_or_default();
    let Some(Value::String(name)) = keys.shift_remove("type") else {
        return Err(ConfigError::new(format!("needs a `type`, one of: {}", types.join(", "))));
    };
    let (_, build) = known
        .iter()
        .find(|(known, _)| known.eq_ignore_ascii_case(&name))
        .ok_or_else(|| ConfigError::unknown("type", &name, &types).under("type"))?;
    build(&Value::Object(keys), context)
}
