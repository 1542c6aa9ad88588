//! Packs the values of one key into KPL aggregates.
//!
//! An aggregate never mixes keys. If the stream picks shards by key, all of its records then belong to
//! the shard that stores it, even during a reshard.
//! The KCL would drop an aggregate that has a record of another shard.

use md5::{Digest, Md5};

use crate::kpl::aggregate::{DIGEST_BYTES, MAGIC};
use crate::kpl::protobuf::{begin_field, field_size};

/// The KPL's default limit.
const MAX_AGGREGATE_BYTES: usize = 50 << 10;

/// The field that points a sub-record at the first key of the key table.
const FIRST_KEY: [u8; 2] = [1 << 3, 0];

/// The bytes for the key's field in an aggregate, beyond the key itself.
const KEY_FIELD_BYTES: usize = 3;

/// Values fit into one aggregate if their [`packed_size`]s add up to no more than this.
pub(crate) fn capacity(max_record_bytes: usize) -> usize {
    MAX_AGGREGATE_BYTES.min(max_record_bytes) - MAGIC.len() - KEY_FIELD_BYTES - DIGEST_BYTES
}

/// A value's share of an aggregate. An aggregate has its key twice, and at least two values.
pub(crate) fn packed_size(key: &[u8], value: &[u8]) -> usize {
    let size = key.len() + field_size(entry_size(value));
    // Readers unpack only one level, so a value that is an aggregate itself must stay alone.
    if value.starts_with(&MAGIC) { size.max(MAX_AGGREGATE_BYTES) } else { size }
}

fn entry_size(value: &[u8]) -> usize {
    FIRST_KEY.len() + field_size(value.len())
}

pub(crate) fn aggregate(key: &[u8], values: &[&[u8]]) -> Vec<u8> {
    let mut data = MAGIC.to_vec();
    begin_field(&mut data, 1, key.len());
    data.extend_from_slice(key);
    for value in values {
        begin_field(&mut data, 3, entry_size(value));
        data.extend_from_slice(&FIRST_KEY);
        begin_field(&mut data, 3, value.len());
        data.extend_from_slice(value);
    }
    let digest = Md5::digest(&data[MAGIC.len()..]);
    data.extend_from_slice(&digest);
    data
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;
    use crate::kpl::aggregate::{Unpacked, unpack};

    fn values_in(data: &[u8]) -> Vec<Bytes> {
        let data = Bytes::copy_from_slice(data);
        match unpack(&data, &(0..=u128::MAX)) {
            Unpacked::Aggregate(records) => records.map(|record| record.data).collect(),
            _ => vec![data],
        }
    }

    #[test]
    fn values_that_are_said_to_fit_come_back_from_an_aggregate_within_the_limit() {
        for (key, limit) in [("é".repeat(3), 1024), ("k".repeat(256), 1100), ("k".into(), 1 << 20)]
        {
            for size in (0..300).chain(16_370..16_390) {
                let value = vec![size as u8; size];
                let count = capacity(limit) / packed_size(key.as_bytes(), &value);
                if count > 1 {
                    let data = aggregate(key.as_bytes(), &vec![&value[..]; count]);
                    assert!(key.len() + data.len() <= limit.min(50 << 10));
                    assert_eq!(values_in(&data), vec![value; count]);
                }
            }
        }
    }

    #[test]
    fn a_value_that_is_an_aggregate_is_not_packed_again() {
        assert!(packed_size(b"key", &aggregate(b"other", &[b"b", b"c"])) > capacity(1 << 20));
    }
}
