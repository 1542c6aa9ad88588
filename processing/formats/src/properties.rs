//! Properties that must hold for any framed record, for the fuzz tests.

use shardgate_api::Bytes;
use shardgate_api::json::Json;

use crate::codec::frame::{Framing, SchemaId};
use crate::codec::{Codec, CodecOptions, Format, Sources};
use crate::parquet::columns::Columns;
use crate::parquet::row;

/// A stand-in for a registry. A schema's id is its index.
#[derive(Default)]
pub struct Known(Vec<(Box<dyn Codec>, Columns)>);

impl Known {
    /// Adds a schema. `format` is spelled as in a pipeline file, and `reference` is a name and a
    /// schema text.
    pub fn add(
        &mut self,
        format: &str,
        text: &str,
        reference: (&str, &str),
        message: Option<&str>,
    ) {
        let format: Format = serde_json::from_value(format.into()).unwrap();
        let references = vec![(reference.0.into(), reference.1.into())];
        let usage = CodecOptions {
            message: message.map(Into::into),
            framing: Framing::Confluent,
            ..CodecOptions::default()
        };
        let codec = Sources { format, text: text.into(), references }.compile(&usage).unwrap();
        let table = Columns::of_codec(&*codec, Default::default()).unwrap();
        self.0.push((codec, table));
    }

    pub fn encode(&self, id: u32, json: &Json) -> Option<Vec<u8>> {
        let mut out = Vec::new();
        Framing::Confluent.begin(SchemaId::Number(id), &mut out);
        self.0[id as usize].0.encode(json, &mut out).ok().map(|()| out)
    }

    fn decode(&self, record: Bytes) -> Option<(u32, Json)> {
        let (SchemaId::Number(id), body) = Framing::Confluent.read(&record).ok()? else {
            return None;
        };
        let mut payload = self.0.get(id as usize)?.0.decode(&body).ok()?;
        Some((id, Json::parse(payload.bytes().ok()?).unwrap()))
    }

    /// Checks that decoding yields valid JSON. If that JSON can be encoded, a second round trip
    /// must give the same bytes.
    pub fn check(&self, input: &[u8]) -> bool {
        let Some((id, json)) = self.decode(Bytes::copy_from_slice(input)) else { return false };
        let _ = row::write(&self.0[id as usize].1, &json, None, &mut Vec::new());
        // Encoding can fail: the input may be another message type of the schema file, or have a
        // longer decimal than the schema declares.
        let Some(encoded) = self.encode(id, &json) else { return true };
        let (_, again) =
            self.decode(encoded.clone().into()).expect("an encoded record must decode");
        assert_eq!(self.encode(id, &again), Some(encoded), "{json} became {again}");
        true
    }
}
