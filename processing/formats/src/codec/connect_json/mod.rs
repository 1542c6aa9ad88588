//! The codec for the envelope of Kafka Connect's JsonConverter, in which each record carries its
//! own schema.

mod read;
mod write;

use std::collections::HashMap;
use std::sync::{PoisonError, RwLock};

use shardgate_api::json::Json;
use shardgate_api::schema::Schema;
use shardgate_api::{Bytes, Payload};

pub(crate) use self::write::envelope;
use crate::codec::Codec;
use crate::codec::error::{CodecError, CodecResult};
use crate::codec::limits::Meter;
use crate::codec::shape::Shape;

const LOGICAL_PREFIX: &str = "org.apache.kafka.connect.data.";
const PRECISION: &str = "connect.decimal.precision";

/// The cache is emptied once it holds this much text.
const MAX_CACHED_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct Envelope {
    cache: RwLock<Cache>,
}

/// Each schema's JSON and its types, by its text. Most records repeat the schema of the last one.
#[derive(Default)]
struct Cache {
    schemas: HashMap<Bytes, (Json, Schema), foldhash::fast::RandomState>,
    bytes: usize,
}

impl Envelope {
    /// Returns the payload with its schema, or `None` if `json` is not an envelope.
    pub(crate) fn open(&self, json: &Json) -> CodecResult<Option<Payload>> {
        let (Json::Object(fields), Some(schema), Some(payload)) =
            (json, json.get("schema"), json.get("payload"))
        else {
            return Ok(None);
        };
        if fields.len() != 2 {
            return Ok(None);
        }
        let (described, schema) = self.compiled(schema.to_bytes()?)?;
        let json = read::plain(&described, payload, &mut Meter::default())?;
        Ok(Some(Payload::from(json).with_schema((described != Json::Null).then_some(schema))))
    }

    fn compiled(&self, text: Bytes) -> CodecResult<(Json, Schema)> {
        let cache = self.cache.read().unwrap_or_else(PoisonError::into_inner);
        if let Some(found) = cache.schemas.get(&text) {
            return Ok(found.clone());
        }
        drop(cache);
        let described = Json::parse(&text)?;
        let compiled = (described.clone(), read::schema(&described, 0));
        let mut cache = self.cache.write().unwrap_or_else(PoisonError::into_inner);
        if cache.bytes + text.len() > MAX_CACHED_BYTES {
            *cache = Cache::default();
        }
        if text.len() <= MAX_CACHED_BYTES {
            cache.bytes += text.len();
            cache.schemas.insert(text, compiled.clone());
        }
        Ok(compiled)
    }
}

impl Codec for Envelope {
    fn decode(&self, body: &Bytes) -> CodecResult<Payload> {
        self.open(Payload::from(body.clone()).json()?)?
            .ok_or_else(|| CodecError::new("is not an object with only `schema` and `payload`"))
    }

    fn encode(&self, json: &Json, out: &mut Vec<u8>) -> CodecResult {
        envelope(json, Schema::unknown()).map(|bytes| out.extend(bytes))
    }

    fn shape(&self) -> Result<Shape, String> {
        Ok(Shape::Json)
    }

    fn schema(&self) -> Option<&Schema> {
        None
    }
}
