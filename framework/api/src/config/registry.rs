//! The registry of connectors, and the config traits that build a connector from its YAML section.

use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::config::{self, ConfigError};
use crate::connect::ConnectClass;
use crate::source::erased::ErasedSource;
use crate::{AnySink, AnySource, Context, Predicate, Sink, Source, TransactionalSink, Transform};

/// The config struct of a source: the keys of a `source:` section.
///
/// Give the struct `#[serde(deny_unknown_fields)]`. Write its field comments for operators, because
/// they become the JSON schema.
pub trait SourceConfig: DeserializeOwned + JsonSchema {
    /// The section's `type`.
    const TYPE: &'static str;

    /// The keys that name what the source reads.
    const LOCATION: Location = Location::Unknown;

    /// The Kafka Connect connectors whose configs this type accepts.
    const CONNECT_CLASSES: &'static [ConnectClass] = &[];

    /// Validates the keys and builds the source. Called before any other method of the source.
    /// `validate` calls this too, so it must not connect.
    fn build(self, context: &Context) -> Result<impl Source, ConfigError>;
}

/// The keys of a `sink:` section. The rules of [`SourceConfig`] apply.
pub trait SinkConfig: DeserializeOwned + JsonSchema {
    /// The section's `type`.
    const TYPE: &'static str;

    /// The keys that name what the sink writes to.
    const LOCATION: Location = Location::Unknown;

    /// The Kafka Connect connectors whose configs this type accepts.
    const CONNECT_CLASSES: &'static [ConnectClass] = &[];

    /// Validates the keys and builds the sink. Called before any other method of the sink.
    /// `validate` calls this too, so it must not connect.
    fn build(self, context: &Context) -> Result<impl Sink, ConfigError>;
}

/// Like [`SinkConfig`], for a sink that also stores the checkpoints.
pub trait TransactionalSinkConfig: DeserializeOwned + JsonSchema {
    /// The section's `type`.
    const TYPE: &'static str;

    /// The keys that name what the sink writes to.
    const LOCATION: Location = Location::Unknown;

    /// The Kafka Connect connectors whose configs this type accepts.
    const CONNECT_CLASSES: &'static [ConnectClass] = &[];

    /// Validates the keys and builds the sink. Called before any other method of the sink.
    /// `validate` calls this too, so it must not connect.
    fn build(self, context: &Context) -> Result<impl TransactionalSink, ConfigError>;
}

/// The keys of an item of `transforms:`, except `id` and `when`. The rules of [`SourceConfig`]
/// apply.
pub trait TransformConfig: DeserializeOwned + JsonSchema {
    /// The item's `type`.
    const TYPE: &'static str;

    /// Validates the keys and builds the transform.
    fn build(self, context: &Context) -> Result<impl Transform, ConfigError>;
}

/// The keys of a transform's `when`, except `negate`. The rules of [`SourceConfig`] apply.
pub trait PredicateConfig: DeserializeOwned + JsonSchema {
    /// The condition's `type`.
    const TYPE: &'static str;

    /// Validates the keys and builds the predicate.
    fn build(self, context: &Context) -> Result<impl Predicate, ConfigError>;
}

/// The config keys that name a connector's stream, table or similar. Leave out credentials and
/// server addresses, which may differ between workers.
///
/// A renamed pipeline is recognised by the values of these keys. A digest of the values is stored,
/// so later versions of the connector must name the same keys.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Location {
    /// The keys are not known, so the whole section is compared as it is written.
    Unknown,
    /// All workers must expand these keys to the same values.
    Shared(&'static [&'static str]),
    /// These keys name something on the worker's machine, so workers may expand them differently.
    Local(&'static [&'static str]),
}

type Build<T> = fn(&Value, &Context) -> Result<T, ConfigError>;

/// The role of a registered type in a pipeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
#[doc(hidden)]
pub enum Role {
    /// A [`SourceConfig`].
    Source,
    /// A [`SinkConfig`].
    Sink,
    /// A [`TransformConfig`].
    Transform,
    /// A [`PredicateConfig`].
    Predicate,
}

/// The connectors that a worker knows, by their `type`. Builds them from the sections of a
/// pipeline.
#[derive(Default)]
pub struct Registry {
    schemas: BTreeMap<(Role, &'static str), fn() -> Value>,
    locations: BTreeMap<(Role, &'static str), Location>,
    connect_classes: BTreeMap<(Role, &'static str), &'static [ConnectClass]>,
    sources: BTreeMap<&'static str, Build<AnySource>>,
    sinks: BTreeMap<&'static str, Build<AnySink>>,
    transforms: BTreeMap<&'static str, Build<Box<dyn Transform>>>,
    predicates: BTreeMap<&'static str, Build<Box<dyn Predicate>>>,
}

impl Registry {
    /// Registers a source. Replaces any source with the same `type`.
    #[must_use]
    pub fn source<C: SourceConfig + 'static>(mut self) -> Self {
        self.schemas.insert((Role::Source, C::TYPE), schema::<C>);
        self.locations.insert((Role::Source, C::TYPE), C::LOCATION);
        self.connect_classes.insert((Role::Source, C::TYPE), C::CONNECT_CLASSES);
        self.sources.insert(C::TYPE, |keys, context| {
            Ok(Arc::new(ErasedSource {
                source: config::parse::<C>(keys)?.build(context)?,
                is_observer: context.is_observer,
            }))
        });
        self
    }

    /// Registers a sink. Replaces any sink with the same `type`.
    #[must_use]
    pub fn sink<C: SinkConfig + 'static>(mut self) -> Self {
        self.schemas.insert((Role::Sink, C::TYPE), schema::<C>);
        self.locations.insert((Role::Sink, C::TYPE), C::LOCATION);
        self.connect_classes.insert((Role::Sink, C::TYPE), C::CONNECT_CLASSES);
        self.sinks.insert(C::TYPE, |keys, context| {
            Ok(AnySink::Separate(Arc::new(config::parse::<C>(keys)?.build(context)?)))
        });
        self
    }

    /// Registers a sink that also stores the checkpoints. Replaces any sink with the same `type`.
    #[must_use]
    pub fn transactional_sink<C: TransactionalSinkConfig + 'static>(mut self) -> Self {
        self.schemas.insert((Role::Sink, C::TYPE), schema::<C>);
        self.locations.insert((Role::Sink, C::TYPE), C::LOCATION);
        self.connect_classes.insert((Role::Sink, C::TYPE), C::CONNECT_CLASSES);
        self.sinks.insert(C::TYPE, |keys, context| {
            Ok(AnySink::Transactional(Arc::new(config::parse::<C>(keys)?.build(context)?)))
        });
        self
    }

    /// Registers a transform. Replaces any transform with the same `type`.
    #[must_use]
    pub fn transform<C: TransformConfig + 'static>(mut self) -> Self {
        self.schemas.insert((Role::Transform, C::TYPE), schema::<C>);
        self.transforms.insert(C::TYPE, |keys, context| {
            Ok(Box::new(config::parse::<C>(keys)?.build(context)?))
        });
        self
    }

    /// Registers a predicate. Replaces any predicate with the same `type`.
    #[must_use]
    pub fn predicate<C: PredicateConfig + 'static>(mut self) -> Self {
        self.schemas.insert((Role::Predicate, C::TYPE), schema::<C>);
        self.predicates.insert(C::TYPE, |keys, context| {
            Ok(Box::new(config::parse::<C>(keys)?.build(context)?))
        });
        self
    }

    /// Every registered type, sorted by role and name.
    #[doc(hidden)]
    pub fn types(&self) -> impl Iterator<Item = (Role, &'static str)> {
        self.schemas.keys().copied()
    }

    /// Each Kafka Connect class that a connector replaces, with the connector's role and type.
    #[doc(hidden)]
    pub fn connect_classes(
        &self,
    ) -> impl Iterator<Item = (Role, &'static str, &'static ConnectClass)> {
        let all = self.connect_classes.iter();
        all.flat_map(|(&(role, name), classes)| {
            classes.iter().map(move |class| (role, name, class))
        })
    }

    /// The JSON Schema of a type's keys, without references.
    #[doc(hidden)]
    pub fn schema(&self, role: Role, name: &str) -> Option<Value> {
        self.schemas.iter().find(|(key, _)| **key == (role, name)).map(|(_, schema)| schema())
    }

    /// The registered type of a source's or a sink's section, and the keys of its location.
    #[doc(hidden)]
    pub fn location(&self, role: Role, section: &Value) -> Option<(&'static str, Location)> {
        let (name, _) = match role {
            Role::Source => find(&self.sources, section).map(|(name, _, keys)| (name, keys)),
            _ => find(&self.sinks, section).map(|(name, _, keys)| (name, keys)),
        }
        .ok()?;
        Some((name, *self.locations.get(&(role, name))?))
    }

    /// Makes the source that a `source:` section describes.
    #[doc(hidden)]
    pub fn build_source(
        &self,
        section: &Value,
        context: &Context,
    ) -> Result<AnySource, ConfigError> {
        build(&self.sources, section, context)
    }

    /// Makes the sink that a `sink:` section describes.
    #[doc(hidden)]
    pub fn build_sink(&self, section: &Value, context: &Context) -> Result<AnySink, ConfigError> {
        build(&self.sinks, section, context)
    }

    /// Makes the transform that `keys` describe. Also returns its type, as it was registered.
    #[doc(hidden)]
    pub fn build_transform(
        &self,
        keys: &Value,
        context: &Context,
    ) -> Result<(&'static str, Box<dyn Transform>), ConfigError> {
        let (name, build, keys) = find(&self.transforms, keys)?;
        Ok((name, build(&keys, context)?))
    }

    /// Makes the predicate that `keys` describe.
    #[doc(hidden)]
    pub fn build_predicate(
        &self,
        keys: &Value,
        context: &Context,
    ) -> Result<Box<dyn Predicate>, ConfigError> {
        build(&self.predicates, keys, context)
    }
}

fn schema<C: JsonSchema>() -> Value {
    let settings = SchemaSettings::default().with(|settings| settings.inline_subschemas = true);
    settings.into_generator().into_root_schema_for::<C>().to_value()
}

type Known<T> = BTreeMap<&'static str, Build<T>>;

fn build<T>(known: &Known<T>, section: &Value, context: &Context) -> Result<T, ConfigError> {
    let (_, build, keys) = find(known, section)?;
    build(&keys, context)
}

/// Returns the section's registered type, its builder and its other keys. Types match regardless of
/// letter case and underscores, so `MaskField` finds `mask_field`.
fn find<T>(
    known: &Known<T>,
    section: &Value,
) -> Result<(&'static str, Build<T>, Value), ConfigError> {
    let types: Vec<&str> = known.keys().copied().collect();
    let mut keys = section.as_object().cloned().unwrap_or_default();
    let Some(Value::String(name)) = keys.shift_remove("type") else {
        return Err(ConfigError::new(format!("needs a `type`, one of: {}", types.join(", "))));
    };
    let normalize = |name: &str| name.replace('_', "").to_ascii_lowercase();
    let (found, build) = known
        .iter()
        .find(|(known, _)| normalize(known) == normalize(&name))
        .ok_or_else(|| ConfigError::unknown("type", &name, &types).under("type"))?;
    Ok((found, *build, Value::Object(keys)))
}
