//! Encodes and decodes snapshot records. `docs/stored-format.md` describes the format.

use std::io::Write as _;

use serde::{Deserialize, Serialize};
use shardgate_api::Entry;

use crate::Write;

const VERSION: u64 = 2;

/// Snapshot keys start like claim keys, so that workers of format 1 skip them.
const KEY_PREFIX: &str = r#"["claim","snapshot""#;
const POINTER_KEY: &str = r#"["claim","snapshot"]"#;

const CHECKSUM_LINE_BYTES: usize = 9;

pub(crate) fn is_snapshot_key(key: &[u8]) -> bool {
    key.starts_with(KEY_PREFIX.as_bytes())
}

pub(super) fn is_pointer_key(key: &[u8]) -> bool {
    key == POINTER_KEY.as_bytes()
}

pub(super) fn anchor_key(id: u64) -> String {
    format!(r#"{KEY_PREFIX},{id},"anchor"]"#)
}

pub(super) fn is_anchor(record: &Entry) -> bool {
    record.key.ends_with(br#","anchor"]"#) && record.value.is_none()
}

pub(super) fn is_chunk(record: &Entry) -> bool {
    matches!(record.key[..], [.., b'0'..=b'9', b']']) && record.value.is_some()
}

/// Returns the marker, and then the anchor: a tombstone with the marker's key.
pub(super) fn anchor_records(id: u64) -> Vec<Write> {
    let marker = format!(r#"{{"version":{VERSION}}}"#).into_bytes();
    vec![(anchor_key(id), Some(marker)), (anchor_key(id), None)]
}

pub(super) fn chunk_key(id: u64, index: u64) -> String {
    format!("{KEY_PREFIX},{id},{index}]")
}

/// The record that marks a snapshot as complete, and says where it is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pointer {
    version: u64,
    pub id: u64,
    /// The anchor's offset.
    pub anchor: i64,
    /// The time just before the anchor was written, in Unix milliseconds.
    pub time: i64,
    pub chunks: u64,
    pub entries: u64,
    pub bytes: u64,
    /// The CRC-32 of `time` and of the byte stream that is split into chunks.
    pub checksum: u32,
    /// The offset at which this pointer was read. Every chunk lies before it.
    #[serde(skip)]
    pub offset: i64,
}

impl Pointer {
    /// The pointer to a snapshot that has no chunk yet.
    pub(super) fn new(id: u64, anchor: i64, time: i64) -> Self {
        let checksum = first_checksum(time);
        let (chunks, entries, bytes, offset) = (0, 0, 0, 0);
        Self { version: VERSION, id, anchor, time, chunks, entries, bytes, checksum, offset }
    }

    /// Returns `None` if the record is not a pointer, is damaged, or has a later format.
    pub(super) fn decode(offset: i64, record: &Entry) -> Option<Self> {
        let value = record.value.as_ref().filter(|_| is_pointer_key(&record.key))?;
        let pointer = Self { offset, ..serde_json::from_slice(value).ok()? };
        (pointer.version == VERSION && (1..offset).contains(&pointer.anchor)).then_some(pointer)
    }

    pub(crate) fn encode(&self) -> Write {
        (POINTER_KEY.into(), Some(serde_json::to_vec(self).expect("all fields are numbers")))
    }

    /// Adds `part` of the stream to the totals. Returns the checksum line that starts its chunk.
    fn add_part(&mut self, part: &[u8]) -> String {
        let mut checksum = crc32fast::Hasher::new_with_initial(self.checksum);
        checksum.update(part);
        self.checksum = checksum.finalize();
        self.chunks += 1;
        self.bytes += part.len() as u64;
        format!("{:08x}\n", self.checksum)
    }

    /// Encodes `part` of the stream as the next chunk.
    pub(super) fn encode_chunk(&mut self, part: &[u8]) -> Vec<u8> {
        [self.add_part(part).as_bytes(), part].concat()
    }

    /// Decodes the next chunk into its part of the stream. Returns `None` if the chunk is damaged.
    pub(super) fn decode_chunk<'a>(&mut self, chunk: &'a [u8]) -> Option<&'a [u8]> {
        let (checksum, part) = chunk.split_at_checked(CHECKSUM_LINE_BYTES)?;
        (self.add_part(part).as_bytes() == checksum).then_some(part)
    }
}

fn first_checksum(time: i64) -> u32 {
    crc32fast::hash(time.to_string().as_bytes())
}

/// Appends an entry to the byte stream that is split into chunks.
pub(super) fn encode_entry(key: &[u8], value: &[u8], stream: &mut Vec<u8>) {
    write!(stream, "{} {} ", key.len(), value.len()).expect("a vector takes every write");
    stream.extend_from_slice(key);
    stream.extend_from_slice(value);
    stream.push(b'\n');
}

/// Removes the first key and value from `stream`. Leaves `stream` unchanged if that entry is
/// incomplete.
pub(super) fn decode_entry<'a>(stream: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let mut parts = stream.splitn(3, |byte| *byte == b' ');
    let mut length = || str::from_utf8(parts.next()?).ok()?.parse::<usize>().ok();
    let (key_length, value_length) = (length()?, length()?);
    let (key, rest) = parts.next()?.split_at_checked(key_length)?;
    let (value, rest) = rest.split_at_checked(value_length)?;
    *stream = rest.strip_prefix(b"\n")?;
    Some((key, value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_of_any_bytes_is_decoded_only_once_it_is_whole() {
        let (key, value) = (&b"a 1\n"[..], &b"\xff 2 3 \n"[..]);
        let mut stream = Vec::new();
        encode_entry(key, value, &mut stream);
        for cut in 0..stream.len() {
            let mut part = &stream[..cut];
            assert_eq!((decode_entry(&mut part), part.len()), (None, cut));
        }
        let mut whole = &stream[..];
        assert_eq!((decode_entry(&mut whole), whole.len()), (Some((key, value)), 0));
    }

    #[test]
    fn a_pointer_that_is_damaged_or_newer_or_points_ahead_is_not_used() {
        let decode = |offset, value: &str| {
            Pointer::decode(offset, &Entry::new(POINTER_KEY.into(), Some(value.into())))
        };
        let good = String::from_utf8(Pointer::new(1, 7, 0).encode().1.unwrap()).unwrap();
        assert_eq!(decode(9, &good).unwrap().anchor, 7);
        assert!(decode(9, &good.replace('}', r#","_later":1}"#)).is_some());
        assert!(decode(7, &good).is_none());
        assert!(decode(9, &good.replace(r#""version":2"#, r#""version":3"#)).is_none());
        assert!(decode(9, &good[..20]).is_none());
    }
}
