//! The ways in which a record names its schema in a registry.

use std::fmt;
use std::io::{Read, Write};

use shardgate_api::{Bytes, work};
use uuid::Uuid;

use crate::codec::limits::MAX_BYTES;

const GLUE_VERSION: u8 = 3;
const GLUE_ZLIB: u8 = 5;

/// Whose serializers' conventions the records follow.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Framing {
    /// A record is only its encoded value.
    #[default]
    None,
    Confluent,
    Glue {
        compresses: bool,
    },
}

/// A schema's id in a registry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum SchemaId {
    Number(u32),
    /// A GUID of Confluent's, or the id of a schema version in Glue.
    Uuid(Uuid),
}

impl fmt::Display for SchemaId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Uuid(uuid) => uuid.fmt(f),
        }
    }
}

fn uuid_and_rest(bytes: &Bytes, start: usize) -> Result<(SchemaId, Bytes), String> {
    let uuid = bytes.get(start..start + 16).and_then(|uuid| Uuid::from_slice(uuid).ok());
    let uuid = uuid.ok_or("is cut off before the end of its schema id")?;
    Ok((SchemaId::Uuid(uuid), bytes.slice(start + 16..)))
}

impl Framing {
    /// Splits a record into its schema id and its body. An error follows "the value".
    pub(crate) fn read(self, bytes: &Bytes) -> Result<(SchemaId, Bytes), String> {
        let is_glue = matches!(self, Self::Glue { .. });
        let hint = match **bytes {
            [GLUE_VERSION, 0, ..] if is_glue => return uuid_and_rest(bytes, 2),
            [GLUE_VERSION, GLUE_ZLIB, ..] if is_glue => {
                let (id, compressed) = uuid_and_rest(bytes, 2)?;
                return Ok((id, inflate(&compressed)?));
            }
            [GLUE_VERSION, _, ..] if is_glue => return Err("has an unknown compression".into()),
            [0, _, _, _, _, ..] if is_glue => "; it looks like the frame of Confluent's registry",
            [0, a @ ..0x80, b, c, d, ..] => {
                return Ok((SchemaId::Number(u32::from_be_bytes([a, b, c, d])), bytes.slice(5..)));
            }
            [0, _, _, _, _, ..] => return Err("has a negative schema id".into()),
            [] | [0, ..] | [GLUE_VERSION] => {
                return Err("is cut off before the end of its schema id".into());
            }
            [b'{' | b'[' | b'"', ..] => "; it looks like plain JSON",
            [b'O', b'b', b'j', 1, ..] => "; it looks like an Avro container file",
            [0x1f, 0x8b, ..] => "; it looks like gzip, which `decompress` reads",
            [GLUE_VERSION, 0 | GLUE_ZLIB, ..] => {
                "; it looks like the frame of AWS Glue's registry, which `type: glue` reads"
            }
            _ => "",
        };
        let (found, expected) = (bytes[0], if is_glue { GLUE_VERSION } else { 0 });
        Err(format!(
            "has the magic byte {found}, where a registry's serializer writes {expected}{hint}"
        ))
    }

    /// Appends what precedes the body. Confluent's frame is also the value of its header.
    pub(crate) fn begin(self, id: SchemaId, out: &mut Vec<u8>) {
        match (self, id) {
            (Self::Glue { compresses }, _) => {
                out.extend([GLUE_VERSION, if compresses { GLUE_ZLIB } else { 0 }]);
            }
            (_, SchemaId::Number(_)) => out.push(0),
            (_, SchemaId::Uuid(_)) => out.push(1),
        }
        match id {
            SchemaId::Number(number) => out.extend(number.to_be_bytes()),
            SchemaId::Uuid(uuid) => out.extend(uuid.as_bytes()),
        }
    }

    /// Compresses the body, which begins at `start`, if the frame says so.
    pub(crate) fn finish(self, start: usize, mut out: Vec<u8>) -> Vec<u8> {
        if self != (Self::Glue { compresses: true }) {
            return out;
        }
        let body = out.split_off(start);
        let mut encoder = flate2::write::ZlibEncoder::new(out, flate2::Compression::default());
        encoder.write_all(&body).and_then(|()| encoder.finish()).expect("memory takes every write")
    }
}

/// Reads the schema id from Confluent's header. For Protobuf, the header also has the first bytes of the
/// body, which select the message type.
pub(crate) fn read_header(header: &Bytes, record: &Bytes) -> Result<(SchemaId, Bytes), String> {
    let (id, start) = match header.first() {
        Some(0) => Framing::Confluent.read(header)?,
        Some(1) => uuid_and_rest(header, 1)?,
        _ => return Err("has a header for its schema id that begins with neither 0 nor 1".into()),
    };
    Ok((id, if start.is_empty() { record.clone() } else { [&start[..], record].concat().into() }))
}

fn inflate(compressed: &[u8]) -> Result<Bytes, String> {
    let mut body = Vec::new();
    let read = flate2::read::ZlibDecoder::new(compressed)
        .take(MAX_BYTES as u64 + 1)
        .read_to_end(&mut body);
    work::spend_on_bytes(body.len());
    match read {
        Ok(length) if length <= MAX_BYTES => Ok(body.into()),
        Ok(_) => Err(format!("decompresses to more than {}MiB", MAX_BYTES >> 20)),
        Err(error) => Err(format!("cannot be decompressed: {error}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_of_the_wrong_registry_or_a_damaged_one_is_rejected_with_its_cause() {
        let (glue, mut out) = (Framing::Glue { compresses: true }, Vec::new());
        glue.begin(SchemaId::Uuid(Uuid::max()), &mut out);
        out.resize(18 + MAX_BYTES + 1, 0);
        let bomb = Bytes::from(glue.finish(18, out));
        for (framing, bytes, cause) in [
            (glue, bomb.clone(), "more than 32MiB"),
            (glue, bomb.slice(..30), "cannot be decompressed"),
            (glue, bomb.slice(..17), "cut off"),
            (glue, Bytes::from_static(&[0, 0, 0, 0, 1]), "Confluent's"),
            (Framing::Confluent, bomb, "`type: glue`"),
        ] {
            assert!(framing.read(&bytes).unwrap_err().contains(cause), "{cause}");
        }
    }
}
