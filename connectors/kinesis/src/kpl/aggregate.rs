//! Parses KPL aggregates. An aggregate is a magic number, a protobuf message, and the message's
//! MD5.

use std::ops::{Range, RangeInclusive};

use bytes::Bytes;
use md5::{Digest, Md5};

use crate::kpl::protobuf::{Field, Malformed, take_field};

pub(super) const MAGIC: [u8; 4] = [0xF3, 0x89, 0x9A, 0xC2];
pub(super) const DIGEST_BYTES: usize = 16;

/// Limits the memory of the key tables. A real aggregate of 10 MiB cannot have more keys.
const MAX_KEYS: usize = 1_000_000;

/// The result of parsing a Kinesis record as an aggregate.
pub(crate) enum Unpacked {
    /// The record is not an aggregate, or is too damaged to be told from other data.
    Plain,
    Aggregate(Aggregate),
    /// The record is certainly an aggregate, but its contents are invalid. Holds the reason.
    Invalid(String),
}

/// A fully validated aggregate. It is an iterator over its sub-records, in order.
pub(crate) struct Aggregate {
    message: Bytes,
    /// The offset in `message` at which iteration continues.
    rest: usize,
    next_index: u32,
    keys: Vec<Key>,
    explicit_keys_in_range: Vec<bool>,
    /// The number of sub-records whose hash keys belong to another shard.
    pub out_of_range_records: u64,
    /// Whether the first sub-record's hash key belongs to this shard.
    pub is_first_in_range: bool,
}

struct Key {
    text: Range<u32>,
    in_range: bool,
}

pub(crate) struct SubRecord {
    pub index: u32,
    pub key: Bytes,
    pub data: Bytes,
    pub in_range: bool,
}

struct Entry<'a> {
    key: u64,
    explicit_key: Option<u64>,
    data: &'a [u8],
}

/// Parses `data`, which was read from a shard with the hash key range `range`.
pub(crate) fn unpack(data: &Bytes, range: &RangeInclusive<u128>) -> Unpacked {
    if data.len() <= MAGIC.len() + DIGEST_BYTES || !data.starts_with(&MAGIC) {
        return Unpacked::Plain;
    }
    let message = data.slice(MAGIC.len()..data.len() - DIGEST_BYTES);
    if !data.ends_with(&Md5::digest(&message)) {
        return Unpacked::Plain;
    }
    check(message, range).unwrap_or(Unpacked::Plain)
}

fn check(message: Bytes, range: &RangeInclusive<u128>) -> Result<Unpacked, Malformed> {
    let invalid =
        |reason: &str| Ok(Unpacked::Invalid(format!("it is a KPL aggregate, but {reason}")));
    let (mut keys, mut explicit_keys_in_range) = (Vec::new(), Vec::new());
    let mut has_bad_explicit_key = false;
    let mut rest = &message[..];
    while !rest.is_empty() {
        match take_field(&mut rest)? {
            (1, Field::Bytes(key)) => {
                let end = (message.len() - rest.len()) as u32;
                let hash = u128::from_be_bytes(Md5::digest(key).into());
                keys.push(Key {
                    text: end - key.len() as u32..end,
                    in_range: range.contains(&hash),
                });
            }
            (2, Field::Bytes(decimal)) => {
                let hash = str::from_utf8(decimal).ok().and_then(|text| text.parse().ok());
                has_bad_explicit_key |= hash.is_none();
                explicit_keys_in_range.push(hash.is_some_and(|hash| range.contains(&hash)));
            }
            (3, Field::Bytes(entry)) => _ = parse_entry(entry)?,
            _ => {}
        }
        if keys.len() > MAX_KEYS {
            return invalid(&format!("has more than {MAX_KEYS} partition keys"));
        }
    }
    if has_bad_explicit_key {
        return invalid("has an explicit hash key that is not a decimal 128-bit number");
    }

    let mut aggregate = Aggregate {
        message,
        rest: 0,
        next_index: 0,
        keys,
        explicit_keys_in_range,
        out_of_range_records: 0,
        is_first_in_range: false,
    };
    let (mut rest, mut out_of_range_records) = (&aggregate.message[..], 0);
    while let Some(entry) = take_entry(&mut rest) {
        match aggregate.look_up(&entry) {
            Some((_, in_range)) => out_of_range_records += u64::from(!in_range),
            None => return invalid("one of its records points past the end of a key table"),
        }
    }
    let first = take_entry(&mut &aggregate.message[..]).and_then(|entry| aggregate.look_up(&entry));
    aggregate.is_first_in_range = first.is_some_and(|(_, in_range)| in_range);
    aggregate.out_of_range_records = out_of_range_records;
    Ok(Unpacked::Aggregate(aggregate))
}

/// Consumes the next sub-record from a message that is known to be well formed.
fn take_entry<'a>(rest: &mut &'a [u8]) -> Option<Entry<'a>> {
    loop {
        if let (3, Field::Bytes(entry)) = take_field(rest).ok()? {
            return parse_entry(entry).ok();
        }
    }
}

fn parse_entry(mut entry: &[u8]) -> Result<Entry<'_>, Malformed> {
    let (mut key, mut explicit_key, mut data) = (None, None, None);
    while !entry.is_empty() {
        match take_field(&mut entry)? {
            (1, Field::Number(index)) => key = Some(index),
            (2, Field::Number(index)) => explicit_key = Some(index),
            (3, Field::Bytes(bytes)) => data = Some(bytes),
            _ => {}
        }
    }
    Ok(Entry { key: key.ok_or(Malformed)?, explicit_key, data: data.ok_or(Malformed)? })
}

impl Aggregate {
    /// The size of the buffer that the sub-records share, and keep allocated.
    pub(crate) fn size(&self) -> usize {
        self.message.len()
    }

    fn look_up(&self, entry: &Entry<'_>) -> Option<(Range<usize>, bool)> {
        let key = self.keys.get(usize::try_from(entry.key).ok()?)?;
        let in_range = match entry.explicit_key {
            Some(index) => *self.explicit_keys_in_range.get(usize::try_from(index).ok()?)?,
            None => key.in_range,
        };
        Some((key.text.start as usize..key.text.end as usize, in_range))
    }
}

impl Iterator for Aggregate {
    type Item = SubRecord;

    fn next(&mut self) -> Option<SubRecord> {
        let mut rest = &self.message[self.rest..];
        let entry = take_entry(&mut rest)?;
        let (key, in_range) = self.look_up(&entry)?;
        let record = SubRecord {
            index: self.next_index,
            key: self.message.slice(key),
            data: self.message.slice_ref(entry.data),
            in_range,
        };
        self.rest = self.message.len() - rest.len();
        self.next_index += 1;
        Some(record)
    }
}

#[cfg(test)]
mod tests;
