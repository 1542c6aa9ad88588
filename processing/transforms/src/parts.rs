//! Reads and sets the parts of a record as JSON.
//!
//! A value is JSON. Keys and headers are usually plain text, so their strings have no quotes.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::json::{Json, Object, Text};
use shardgate_api::schema::Schema;
use shardgate_api::{Bytes, Error, Header, Payload, Result};

pub(crate) type Record = shardgate_api::Record<Payload>;

/// The part of the record that the transform applies to.
#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Part {
    Key,
    #[default]
    Value,
}

impl Part {
    /// Returns the part, or null if it is missing. A key is an object if it holds a JSON object,
    /// and otherwise a string.
    pub(crate) fn get(self, record: &mut Record) -> Result<Json> {
        match (self, &mut record.key, &mut record.value) {
            (Self::Value, _, Some(value)) => value.json().cloned(),
            (Self::Key, Some(key), _) => match key.as_bytes().cloned() {
                Some(bytes) if !bytes.starts_with(b"{") || key.json().is_err() => {
                    text(bytes).map(Json::from).map_err(|error| error.context("the key"))
                }
                _ => key.json().cloned(),
            },
            _ => Ok(Json::Null),
        }
    }

    /// The part, which must be an object or null.
    pub(crate) fn object(self, record: &mut Record) -> Result<Option<Object>> {
        match self.get(record)? {
            Json::Null => Ok(None),
            Json::Object(object) => Ok(Some(object)),
            other => Err(self.not_an_object(&other)),
        }
    }

    /// The part, which must be an object.
    pub(crate) fn required_object(self, record: &mut Record) -> Result<Object> {
        self.object(record)?.ok_or_else(|| self.not_an_object(&Json::Null))
    }

    fn not_an_object(self, found: &Json) -> Error {
        let part = if matches!(self, Self::Key) { "key" } else { "value" };
        Error::reject(format!("the {part} is {}, and must be a JSON object", found.kind()))
    }

    /// The part's schema, if it has one.
    pub(crate) fn schema(self, record: &Record) -> Option<Schema> {
        let part = if matches!(self, Self::Key) { &record.key } else { &record.value };
        part.as_ref()?.schema().cloned()
    }

    /// Changes the part and its schema, if the part is an object. A null is left unchanged.
    pub(crate) fn edit(
        self,
        record: &mut Record,
        edit: impl FnOnce(Object, &mut Option<Schema>) -> Result<Object>,
    ) -> Result<()> {
        if let Some(object) = self.object(record)? {
            let mut schema = self.schema(record);
            let object = edit(object, &mut schema)?;
            self.set_typed(record, object.into(), schema);
        }
        Ok(())
    }

    /// Sets the part. Null removes the part, so a null value makes a tombstone. Untouched fields keep
    /// their types.
    pub(crate) fn set(self, record: &mut Record, json: Json) {
        match (self, &json, self.of(record)) {
            (_, Json::Null, _) | (Self::Key, Json::String(_), _) | (_, _, None) => {
                self.set_typed(record, json, None);
            }
            (_, _, Some(payload)) => payload.set(json),
        }
    }

    /// Like [`set`](Self::set), with the new schema.
    pub(crate) fn set_typed(self, record: &mut Record, json: Json, schema: Option<Schema>) {
        let part = self.of(record);
        match (self, json, &mut *part) {
            (_, Json::Null, _) => *part = None,
            (Self::Key, Json::String(text), _) => {
                *part = Some(Payload::from(text.into_bytes()).with_schema(schema));
            }
            (_, json, Some(payload)) => payload.set_typed(json, schema),
            (_, json, None) => *part = Some(Payload::from(json).with_schema(schema)),
        }
    }

    fn of(self, record: &mut Record) -> &mut Option<Payload> {
        match self {
            Self::Key => &mut record.key,
            Self::Value => &mut record.value,
        }
    }
}

pub(crate) fn text(bytes: Bytes) -> Result<Text> {
    Text::try_from(bytes)
        .map_err(|error| Error::reject(format!("invalid UTF-8 at byte {}", error.valid_up_to())))
}

/// Returns a string without quotes, any other value as JSON, and `None` for null.
pub(crate) fn unquoted(json: &Json) -> Result<Option<Bytes>> {
    match json {
        Json::Null => Ok(None),
        Json::String(text) => Ok(Some(text.as_bytes().clone())),
        other => other.to_bytes().map(Some),
    }
}

pub(crate) fn header(name: &Arc<str>, value: &Json) -> Result<Header> {
    Ok(Header::new(Arc::clone(name), unquoted(value)?))
}

/// Returns a copy of `record` with a different value.
pub(crate) fn sibling(record: &Record, value: Option<Payload>) -> Record {
    let mut sibling = Record::new(record.key.clone(), value);
    sibling.headers.clone_from(&record.headers);
    (sibling.timestamp, sibling.partition) = (record.timestamp, record.partition);
    sibling.topic.clone_from(&record.topic);
    sibling
}
