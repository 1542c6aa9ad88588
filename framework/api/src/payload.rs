//! A key or value on its way through the transforms.

use bytes::Bytes;

use crate::json::Json;
use crate::{Result, TimeFields};

/// Bytes, JSON, or both. It is parsed at most once and written at most once, when first asked for.
#[derive(Clone, Debug)]
pub struct Payload(Form);

#[derive(Clone, Debug)]
enum Form {
    Bytes(Bytes),
    /// With a guess at its length once written.
    Json(Json, usize),
    /// With whether the bytes repeat a key, and so hold more than the JSON does.
    Both(Bytes, Json, bool),
}

impl Payload {
    /// Its JSON. Rejects the record as [`Json::parse`] does.
    pub fn json(&mut self) -> Result<&Json> {
        if let Form::Bytes(bytes) = &mut self.0 {
            let (json, has_repeats) = Json::parse_noting_repeats(bytes)?;
            self.0 = Form::Both(std::mem::take(bytes), json, has_repeats);
        }
        match &self.0 {
            Form::Json(json, _) | Form::Both(_, json, _) => Ok(json),
            Form::Bytes(_) => unreachable!("it was just parsed"),
        }
    }

    /// Replaces its JSON. If that changes nothing, it keeps its bytes.
    pub fn set(&mut self, json: Json) {
        let room = match &self.0 {
            Form::Both(_, old, false) if *old == json => return,
            Form::Bytes(bytes) | Form::Both(bytes, ..) => (bytes.len() + 128).min(1 << 16),
            Form::Json(_, room) => *room,
        };
        self.0 = Form::Json(json, room);
    }

    /// Its bytes. Rejects the record as [`Json::to_bytes`] does.
    pub fn bytes(&mut self) -> Result<&Bytes> {
        if let Form::Json(json, room) = &mut self.0 {
            let bytes = json.write_with_room(*room)?;
            self.0 = Form::Both(bytes, std::mem::take(json), false);
        }
        Ok(self.as_bytes().expect("it was just written"))
    }

    /// Its bytes, unless they would have to be written first.
    pub fn as_bytes(&self) -> Option<&Bytes> {
        match &self.0 {
            Form::Bytes(bytes) | Form::Both(bytes, ..) => Some(bytes),
            Form::Json(..) => None,
        }
    }

    /// The fields that its bytes give as plain numbers, and that are known to be times.
    #[doc(hidden)]
    pub fn times(&self) -> TimeFields {
        match &self.0 {
            Form::Json(json, _) | Form::Both(_, json, _) => TimeFields::of(json),
            Form::Bytes(_) => TimeFields::default(),
        }
    }

    /// About how much memory it takes. Rejects JSON past the limits of [`Json::parse`].
    pub fn memory(&self) -> Result<usize> {
        match &self.0 {
            Form::Bytes(bytes) | Form::Both(bytes, ..) => Ok(bytes.len()),
            Form::Json(json, _) => json.weigh(),
        }
    }
}

impl From<Bytes> for Payload {
    fn from(bytes: Bytes) -> Self {
        Self(Form::Bytes(bytes))
    }
}

impl From<Json> for Payload {
    fn from(json: Json) -> Self {
        Self(Form::Json(json, 256))
    }
}
