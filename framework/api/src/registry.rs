//! The connectors that a worker knows, by the `type` that pipeline files call them.

use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::config::{self, ConfigError};
use crate::erased::Erased;
use crate::{AnySource, Context, Predicate, Source, TransactionalSink, Transform};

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

/// The keys of an item of `transforms:`, but for `id` and `when`. The rules of [`SourceConfig`] apply.
pub trait TransformConfig: DeserializeOwned + JsonSchema {
    /// The item's `type`.
    const TYPE: &'static str;

    /// Checks the keys and makes the transform.
    fn build(self, context: &Context) -> Result<impl Transform, ConfigError>;
}

/// The keys of a transform's `when`, but for `negate`. The rules of [`SourceConfig`] apply.
pub trait PredicateConfig: DeserializeOwned + JsonSchema {
    /// The condition's `type`.
    const TYPE: &'static str;

    /// Checks the keys and makes the predicate.
    fn build(self, context: &Context) -> Result<impl Predicate, ConfigError>;
}

type Build<T> = fn(&Value, &Context) -> Result<T, ConfigError>;

/// Makes connectors from the sections of a pipeline.
#[derive(Default)]
pub struct Registry {
    sources: BTreeMap<&'static str, Build<AnySource>>,
    sinks: BTreeMap<&'static str, Build<Arc<dyn TransactionalSink>>>,
    transforms: BTreeMap<&'static str, Build<Box<dyn Transform>>>,
    predicates: BTreeMap<&'static str, Build<Box<dyn Predicate>>>,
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

    /// Adds a transform, in place of any other of its type.
    #[must_use]
    pub fn transform<C: TransformConfig + 'static>(mut self) -> Self {
        self.transforms.insert(C::TYPE, |keys, context| {
            Ok(Box::new(config::parse::<C>(keys)?.build(context)?))
        });
        self
    }

    /// Adds a predicate, in place of any other of its type.
    #[must_use]
    pub fn predicate<C: PredicateConfig + 'static>(mut self) -> Self {
        self.predicates.insert(C::TYPE, |keys, context| {
            Ok(Box::new(config::parse::<C>(keys)?.build(context)?))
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

    /// Makes the transform that `keys` describe. Also returns its type, as it was registered.
    pub fn build_transform(
        &self,
        keys: &Value,
        context: &Context,
    ) -> Result<(&'static str, Box<dyn Transform>), ConfigError> {
        let (name, build, keys) = find(&self.transforms, keys)?;
        Ok((name, build(&keys, context)?))
    }

    /// Makes the predicate that `keys` describe.
    pub fn build_predicate(
        &self,
        keys: &Value,
        context: &Context,
    ) -> Result<Box<dyn Predicate>, ConfigError> {
        build(&self.predicates, keys, context)
    }
}

type Known<T> = BTreeMap<&'static str, Build<T>>;

fn build<T>(known: &Known<T>, section: &Value, context: &Context) -> Result<T, ConfigError> {
    let (_, build, keys) = find(known, section)?;
    build(&keys, context)
}

/// The section's type and its other keys. `MaskField` is `mask_field`.
fn find<T>(
    known: &Known<T>,
    section: &Value,
) -> Result<(&'static str, Build<T>, Value), ConfigError> {
    let types: Vec<&str> = known.keys().copied().collect();
    let mut keys = section.as_object().cloned().unwrap_or_default();
    let Some(Value::String(name)) = keys.shift_remove("type") else {
        return Err(ConfigError::new(format!("needs a `type`, one of: {}", types.join(", "))));
    };
    let letters = |name: &str| name.replace('_', "").to_ascii_lowercase();
    let (found, build) = known
        .iter()
        .find(|(known, _)| letters(known) == letters(&name))
        .ok_or_else(|| ConfigError::unknown("type", &name, &types).under("type"))?;
    Ok((found, *build, Value::Object(keys)))
}
