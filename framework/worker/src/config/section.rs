//! Merges a named connection into a section of a pipeline, such as its source or sink.
//!
//! A section of type `kafka` that names neither a connection nor brokers uses the cluster's Kafka.

use serde_json::Value;
use shardgate_api::config::ConfigError;

use super::document::Document;
use super::{Diagnostic, WorkerFile};

pub(super) struct Section<'a> {
    /// The merged keys, from which the connector is built.
    pub keys: Value,
    name: &'static str,
    own: &'a Value,
    document: &'a Document,
    /// The connection's name, its keys, and the document that defines it.
    connection: Option<(&'a str, &'a Value, &'a Document)>,
}

impl<'a> Section<'a> {
    /// `own` is the expanded section `name` of `document`. Each of its keys replaces the
    /// connection's key as a whole, so that two kinds of `auth` never mix. Only `properties` are
    /// merged one by one.
    pub(super) fn new(
        name: &'static str,
        own: &'a Value,
        document: &'a Document,
        worker: &'a WorkerFile,
    ) -> Result<Self, Diagnostic> {
        let mut section = Self { keys: own.clone(), name, own, document, connection: None };
        anchor_files(&mut section.keys, document);
        let Some(keys) = section.keys.as_object_mut() else { return Ok(section) };
        let wanted = keys.shift_remove("connection").filter(|name| !name.is_null());
        let mut merged = match (wanted, &worker.kafka) {
            (Some(wanted), _) => {
                let connection = worker.connection(wanted.as_str().unwrap_or_default());
                let connection = connection
                    .map_err(|error| document.locate(&error.under("connection").under(name)))?;
                section.connection = Some(connection);
                let mut shared = connection.1.clone();
                anchor_files(&mut shared, connection.2);
                shared
            }
            (None, Some(cluster_kafka)) if is_kafka(own) && own.get("brokers").is_none() => {
                cluster_kafka.clone()
            }
            _ => return Ok(section),
        };
        for (key, value) in std::mem::take(keys) {
            match (&mut merged[&key], value) {
                (Value::Object(shared), Value::Object(own)) if key == "properties" => {
                    shared.extend(own);
                }
                // A key whose lines are all commented out must not switch `tls` or `auth` off.
                (_, Value::Null) => {}
                (slot, value) => *slot = value,
            }
        }
        section.keys = merged;
        Ok(section)
    }

    /// Locates a connector's error in the file that sets the key: the pipeline file or the worker
    /// file.
    pub(super) fn locate(&self, error: ConfigError) -> Diagnostic {
        let depth = if error.path().first().is_some_and(|key| key == "properties") { 2 } else { 1 };
        let is_in = |keys: &Value| {
            error.path().iter().take(depth).try_fold(keys, |value, key| value.get(key)).is_some()
        };
        match self.connection {
            Some((name, shared, file)) if !is_in(self.own) && is_in(shared) => {
                file.locate(&error.under(name).under("connections"))
            }
            _ => self.document.locate_below(self.name, error),
        }
    }
}

pub(crate) fn is_kafka(section: &Value) -> bool {
    section["type"].as_str().is_some_and(|name| name.eq_ignore_ascii_case("kafka"))
}

/// Resolves the relative paths under `tls` and `auth` against the document's folder, as `${file:}`
/// does.
fn anchor_files(keys: &mut Value, document: &Document) {
    for group in ["tls", "auth"] {
        for (key, value) in keys.get_mut(group).and_then(Value::as_object_mut).into_iter().flatten()
        {
            if let Value::String(path) = value
                && key.ends_with("_file")
            {
                *path = document.folder.join(&path).to_string_lossy().into_owned();
            }
        }
    }
}
