//! Validates the schema keys of `decode`, `encode` and Parquet, and builds [`Schemas`] from them.

use std::path::Path;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::Context;
use shardgate_api::config::{self, ConfigError, Template};

use crate::codec::connect_json::Envelope;
use crate::codec::frame::Framing;
use crate::codec::{CodecOptions, Format, MAX_SCHEMA_BYTES, Sources};
use crate::registry::{Cache, Choice, Reference, RegistryKeys, RegistrySchema, Version};
use crate::schema::{Part, Schemas, Subject};

pub(crate) const MAX_REFERENCES: usize = 100;

/// What to do with a field that is not in the schema.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum OnUnknownField {
    /// Reject the record.
    #[default]
    Reject,
    /// Drop the field.
    Ignore,
}

/// Where `encode` puts a schema's id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum IdIn {
    /// Before the encoded key or value.
    #[default]
    Prefix,
    /// In the header `__value_schema_id` or `__key_schema_id`.
    Header,
}

/// Another schema that the configured schema references.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ReferenceKeys {
    /// The name that the reference uses: an Avro type's full name, an import path, or a `$ref`. Default: `file` or `subject`.
    name: Option<String>,
    /// Without a registry: the file of the referenced schema.
    file: Option<String>,
    /// With a registry: the subject of the referenced schema.
    subject: Option<String>,
    /// With a registry: the version of the referenced schema.
    version: Option<u32>,
}

/// The values of all schema keys. A key that a config does not accept has its default value.
#[derive(Default)]
pub(crate) struct SchemaKeys {
    pub format: Option<Format>,
    pub registry: Option<RegistryKeys>,
    pub subject: Option<Template>,
    pub version: Option<Version>,
    pub schema: Option<String>,
    pub schema_file: Option<String>,
    pub references: Vec<ReferenceKeys>,
    pub register: Option<bool>,
    pub derive: bool,
    pub id_in: IdIn,
    pub message: Option<String>,
    pub on_unknown_field: OnUnknownField,
    pub apply_to: Part,
    /// Whether the schemas are used only for decoding. This is not a config key.
    pub only_reads: bool,
    /// See [`CodecOptions::tries_earlier`]. This is not a config key.
    pub tries_earlier: bool,
}

fn invalid<T>(key: &str, message: impl std::fmt::Display) -> Result<T, ConfigError> {
    Err(ConfigError::new(message).under(key))
}

/// Fails for the first of `keys` that is set.
fn refuse(keys: &[(&str, bool)], message: &str) -> Result<(), ConfigError> {
    keys.iter().find(|(_, is_set)| *is_set).map_or(Ok(()), |(key, _)| invalid(key, message))
}

impl SchemaKeys {
    pub(crate) fn build(mut self, context: &Context) -> Result<Schemas, ConfigError> {
        let key = if self.schema_file.is_some() { "schema_file" } else { "schema" };
        let text = match (self.schema.take(), &self.schema_file) {
            (Some(_), Some(_)) => {
                return invalid(key, "cannot be combined with `schema`; remove one");
            }
            (None, Some(file)) => Some(read_file(file, context).map_err(|error| error.under(key))?),
            (Some(text), None) if !text.contains(char::is_whitespace) && is_file_name(&text) => {
                return invalid(
                    key,
                    "must be the schema's text, not a file name; name its file as `schema_file`",
                );
            }
            (text, None) => text,
        };
        self.format = self.format.or_else(|| format_of(self.schema_file.as_deref()?));
        self.check(key, text.is_some())?;
        let client =
            self.registry.take().map(|keys| keys.build(self.id_in == IdIn::Header, context));
        let client = client.transpose().map_err(|error| error.under("registry"))?;
        let framing = client.as_ref().map_or(Framing::None, |client| client.framing());
        let is_glue = matches!(framing, Framing::Glue { .. });
        refuse(
            &[("references", is_glue && !self.references.is_empty())],
            "AWS Glue has no references",
        )?;
        let (may_register, mut record_name) =
            (self.register != Some(false) && !context.is_observer, self.message.clone());
        let usage = CodecOptions {
            message: self.message.take(),
            ignores_unknown: self.on_unknown_field == OnUnknownField::Ignore,
            framing,
            tries_earlier: self.tries_earlier,
        };
        let unusable = |why| ConfigError::new(format!("cannot be used: {why}")).under(key);
        let (client, choice) = match (client, text, self.format) {
            (_, _, Some(Format::ConnectJson)) => {
                return Ok(Schemas::Local(Arc::new(Envelope::default())));
            }
            (None, None, _) => {
                return Err(ConfigError::new("needs a `registry`, a `schema_file` or a `schema`"));
            }
            (_, Some(_), None) => {
                return Err(ConfigError::new("needs a `format`: avro, protobuf or json_schema"));
            }
            (None, Some(text), Some(format)) => {
                let mut sources =
                    Sources { format, text, references: self.local_references(context)? };
                self.add_imports(&mut sources, context).map_err(unusable)?;
                return Ok(Schemas::Local(sources.compile(&usage).map_err(unusable)?.into()));
            }
            (Some(registry), Some(text), Some(format)) => {
                let references = self.registered_references()?;
                if references.is_empty() {
                    let codec = Sources { format, text: text.clone(), references: Vec::new() }
                        .compile(&usage)
                        .map_err(unusable)?;
                    record_name =
                        codec.schema().and_then(|schema| Some(schema.name()?.to_string()));
                }
                let schema = RegistrySchema { format, text, references };
                (registry, Choice::Given { schema, may_register })
            }
            (Some(_), None, None) if self.derive => {
                return invalid("derive", "needs a `format`: avro, protobuf or json_schema");
            }
            (Some(registry), None, _) if self.derive => {
                (registry, Choice::Derived { may_register })
            }
            (Some(registry), None, _) if self.only_reads => (registry, Choice::ById),
            (Some(registry), None, _) => {
                (registry, Choice::Version(self.version.unwrap_or(Version::Latest)))
            }
        };
        // Glue's serializers name a schema after its topic.
        let default = match self.apply_to {
            Part::Value if is_glue => "{topic}".into(),
            part => format!("{{topic}}-{part}"),
        };
        let template = self.subject.map_or_else(|| config::parse(&default.into()), Ok)?;
        let subject =
            Subject::new(template, record_name).map_err(|error| error.under("subject"))?;
        Ok(Schemas::Registry(Arc::new(Cache::new(client, self.format, choice, usage)), subject))
    }

    /// Rejects keys that would have no effect. `key` is the key that gave the schema: `schema` or
    /// `schema_file`.
    fn check(&self, key: &str, has_schema: bool) -> Result<(), ConfigError> {
        let (schema, registry) = ((key, has_schema), ("registry", self.registry.is_some()));
        let (message, version) =
            (("message", self.message.is_some()), ("version", self.version.is_some()));
        let register = ("register", self.register == Some(true));
        let (derive, id_in) = (("derive", self.derive), ("id_in", self.id_in == IdIn::Header));
        match self.format {
            Some(Format::ConnectJson) => {
                refuse(&[derive, schema, registry, message], "has no effect with `connect_json`")?
            }
            Some(Format::Avro | Format::JsonSchema) => {
                refuse(&[message], "is only for `protobuf`")?
            }
            Some(Format::Protobuf) | None => {}
        }
        if self.format == Some(Format::JsonSchema) && !self.tries_earlier {
            refuse(
                &[("on_unknown_field", self.on_unknown_field == OnUnknownField::Ignore)],
                "has no effect with `json_schema`, where `additionalProperties` decides",
            )?;
        }
        if self.registry.is_none() {
            refuse(
                &[("subject", self.subject.is_some()), version, register, derive, id_in],
                "needs a `registry`",
            )?;
        } else if self.only_reads {
            refuse(
                &[schema, message],
                "has no effect with a `registry`, where each record names its own schema",
            )?;
        }
        if self.derive {
            let references = ("references", !self.references.is_empty());
            refuse(
                &[schema, version, message, references],
                "cannot be combined with `derive`; remove one",
            )
        } else if has_schema {
            refuse(&[version], "cannot be combined with a given schema; remove one")
        } else {
            refuse(
                &[("references", !self.references.is_empty()), register],
                "needs a `schema_file` or a `schema`",
            )
        }
    }

    fn each_reference<T>(
        &self,
        read: impl Fn(&ReferenceKeys) -> Result<T, ConfigError>,
    ) -> Result<Vec<T>, ConfigError> {
        if self.references.len() > MAX_REFERENCES {
            return invalid("references", format!("may have up to {MAX_REFERENCES} items"));
        }
        let all = self.references.iter().enumerate();
        all.map(|(index, keys)| {
            read(keys).map_err(|error| error.under(index.to_string()).under("references"))
        })
        .collect()
    }

    fn local_references(&self, context: &Context) -> Result<Vec<(String, String)>, ConfigError> {
        self.each_reference(|keys| match keys {
            ReferenceKeys { name, file: Some(file), subject: None, version: None } => {
                let base = Path::new(file).file_name().unwrap_or_default().to_string_lossy();
                let text = read_file(file, context).map_err(|error| error.under("file"))?;
                Ok((name.clone().unwrap_or(base.into()), text))
            }
            _ => Err(ConfigError::new(
                "without a `registry`, expected a `file` and optionally a `name`",
            )),
        })
    }

    fn registered_references(&self) -> Result<Vec<Reference>, ConfigError> {
        self.each_reference(|keys| match keys {
            ReferenceKeys { name, file: None, subject: Some(subject), version: Some(version) } => {
                Ok(Reference {
                    name: name.as_ref().unwrap_or(subject).clone(),
                    subject: subject.clone(),
                    version: (*version).into(),
                })
            }
            _ => Err(ConfigError::new(
                "with a `registry`, expected a `subject`, a `version` and optionally a `name`",
            )),
        })
    }

    /// Loads the Protobuf imports that `references` does not list from the folder of the schema
    /// file.
    fn add_imports(&self, sources: &mut Sources, context: &Context) -> Result<(), String> {
        #[cfg(feature = "protobuf")]
        if sources.format == Format::Protobuf {
            use crate::codec::protobuf::imports;
            let folder = self
                .schema_file
                .as_deref()
                .and_then(|file| Path::new(file).parent())
                .unwrap_or(Path::new(""));
            let texts = sources.references.iter().map(|(_, text)| text).chain([&sources.text]);
            let mut wanted =
                texts.map(|text| imports(text)).collect::<Result<Vec<_>, _>>()?.concat();
            while let Some(name) = wanted.pop() {
                if sources.references.iter().any(|(known, _)| *known == name) {
                    continue;
                }
                if sources.references.len() >= MAX_REFERENCES {
                    return Err(format!("it has more than {MAX_REFERENCES} imports"));
                }
                let text = read_file(&folder.join(&name).to_string_lossy(), context);
                let text = text.map_err(|error| {
                    format!("its import {name:?} is not in `references`, and the file of that name next to the schema {error}")
                })?;
                wanted.extend(imports(&text).map_err(|why| format!("its import {name:?}: {why}"))?);
                sources.references.push((name, text));
            }
        }
        Ok(())
    }
}

fn is_file_name(text: &str) -> bool {
    format_of(text).is_some() || text.ends_with(".json")
}

fn format_of(file: &str) -> Option<Format> {
    match &*file.rsplit('.').next()?.to_lowercase() {
        "avsc" => Some(Format::Avro),
        "proto" => Some(Format::Protobuf),
        _ => None,
    }
}

fn read_file(given: &str, context: &Context) -> Result<String, ConfigError> {
    context.read_text(given, MAX_SCHEMA_BYTES >> 20)
}
