//! A record's key or value while the transforms work on it.

use bytes::Bytes;

use crate::Result;
use crate::json::Json;
use crate::schema::{Schema, Type};

/// A key or value as bytes, as JSON, or as both, and optionally its [`Schema`]. Parsing and
/// serializing are lazy, and each happens at most once.
#[derive(Clone, Debug)]
pub struct Payload(Form, Option<Schema>);

#[derive(Clone, Debug)]
enum Form {
    Bytes(Bytes),
    /// The JSON, and an estimate of its serialized length.
    Json(Json, usize),
    /// The flag says whether the bytes repeat an object key, and so hold more than the JSON does.
    Both(Bytes, Json, bool),
}

impl Payload {
    /// Returns the JSON, and parses the bytes first if necessary. Rejects the record as
    /// [`Json::parse`] does.
    pub fn json(&mut self) -> Result<&Json> {
        if let Form::Bytes(bytes) = &mut self.0 {
            let (json, has_repeats) = Json::parse_lazily(bytes)?;
            self.0 = Form::Both(std::mem::take(bytes), json, has_repeats);
        }
        match &self.0 {
            Form::Json(json, _) | Form::Both(_, json, _) => Ok(json),
            Form::Bytes(_) => unreachable!("it was just parsed"),
        }
    }

    /// Replaces the JSON. If the new JSON equals the old, the original bytes are kept.
    ///
    /// In the schema, parts that are untouched or have only moved keep their types.
    pub fn set(&mut self, json: Json) {
        let schema = self.1.take().and_then(|old| Some(old.after_change(self.json().ok()?, &json)));
        self.set_typed(json, schema.filter(|schema| *schema.kind() != Type::Unknown));
    }

    /// Like [`set`](Self::set), for a transform that knows the new schema.
    pub fn set_typed(&mut self, json: Json, schema: Option<Schema>) {
        self.1 = schema;
        let capacity = match &self.0 {
            Form::Both(_, old, false) if *old == json => return,
            Form::Bytes(bytes) | Form::Both(bytes, ..) => (bytes.len() + 128).min(1 << 16),
            Form::Json(_, capacity) => *capacity,
        };
        self.0 = Form::Json(json, capacity);
    }

    /// Returns the bytes, and serializes the JSON first if necessary. Rejects the record as
    /// [`Json::to_bytes`] does.
    pub fn bytes(&mut self) -> Result<&Bytes> {
        if let Form::Json(json, capacity) = &mut self.0 {
            let bytes = json.write_with_capacity(*capacity)?;
            self.0 = Form::Both(bytes, std::mem::take(json), false);
        }
        Ok(self.as_bytes().expect("it was just written"))
    }

    /// Returns the bytes, or `None` if the JSON has not been serialized yet.
    pub fn as_bytes(&self) -> Option<&Bytes> {
        match &self.0 {
            Form::Bytes(bytes) | Form::Both(bytes, ..) => Some(bytes),
            Form::Json(..) => None,
        }
    }

    /// The schema, if a decoder or a transform has attached one.
    pub fn schema(&self) -> Option<&Schema> {
        self.1.as_ref()
    }

    /// Replaces the schema.
    #[must_use]
    pub fn with_schema(self, schema: Option<Schema>) -> Self {
        Self(self.0, schema)
    }

    /// Attaches the schema of bytes that were serialized earlier.
    pub(super) fn restore_schema(&mut self, schema: Option<&Schema>) {
        self.1 = schema.cloned();
        if let Some(schema) = schema
            && self.json().is_ok()
            && let Form::Both(_, json, _) = &mut self.0
        {
            schema.mark_times(json);
        }
    }

    /// The approximate size in memory, in bytes. Rejects JSON that exceeds the limits of
    /// [`Json::parse`].
    pub fn memory(&self) -> Result<usize> {
        match &self.0 {
            Form::Bytes(bytes) | Form::Both(bytes, ..) => Ok(bytes.len()),
            Form::Json(json, _) => json.memory_size(),
        }
    }
}

impl From<Bytes> for Payload {
    fn from(bytes: Bytes) -> Self {
        Self(Form::Bytes(bytes), None)
    }
}

impl From<Json> for Payload {
    fn from(json: Json) -> Self {
        Self(Form::Json(json, 256), None)
    }
}
