//! Packs the values of one key into KPL aggregates.
//!
//! An aggregate never mixes keys. If the stream picks shards by key, all of its records then belong to
//! the shard that stores it, even during a reshard.
//! The KCL would drop an aggregate that has a record of another shard.

use std::borrow::Cow;

use md5::{Digest, Md5};

use crate::kpl::aggregate::{DIGEST_BYTES, MAGIC};
use crate::kpl::protobuf::{begin_field, field_size};

/// The KPL's default limit.
const MAX_AGGREGATE_BYTES: usize = 50 << 10;

/// The field that points a sub-record at the first key of the key table.
const FIRST_KEY: [u8; 2] = [1 << 3, 0];

/// Returns the data of the Kinesis records that hold `values`, in order. No aggregate exceeds
/// `max_record_bytes` together with its key. A value that shares no aggregate is left as it is.
pub(crate) fn pack<'a>(
    key: &str,
    mut values: &[&'a [u8]],
    max_record_bytes: usize,
) -> Vec<Cow<'a, [u8]>> {
    let limit = MAX_AGGREGATE_BYTES.min(max_record_bytes);
    let mut packed = Vec::new();
    while let [first, ..] = values {
        let mut size = key.len() + MAGIC.len() + field_size(key.len()) + DIGEST_BYTES;
        // Readers unpack only one level, so a value that is an aggregate itself must stay alone.
        let fits = |value: &&&[u8]| {
            size += field_size(entry_size(value));
            size <= limit && !value.starts_with(&MAGIC)
        };
        let count = values.iter().take_while(fits).count().max(1);
        packed.push(if count == 1 {
            Cow::from(*first)
        } else {
            aggregate(key, &values[..count]).into()
        });
        values = &values[count..];
    }
    packed
}

fn entry_size(value: &[u8]) -> usize {
    FIRST_KEY.len() + field_size(value.len())
}

fn aggregate(key: &str, values: &[&[u8]]) -> Vec<u8> {
    let mut data = MAGIC.to_vec();
    begin_field(&mut data, 1, key.len());
    data.extend_from_slice(key.as_bytes());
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
    fn values_of_every_size_come_back_in_order_from_records_within_the_limit() {
        let sizes = (0..300).chain(16_370..16_390).chain([60_000, 0, 0]);
        let values: Vec<_> = sizes.map(|size| vec![size as u8; size]).collect();
        let values: Vec<_> = values.iter().map(Vec::as_slice).collect();
        for limit in (1024..1100).chain([1 << 20]) {
            let packed = pack("é", &values, limit);
            assert!(packed.iter().flat_map(|data| values_in(data)).eq(values.iter().copied()));
            assert!(packed.len() < values.len() / 3);
            let mut aggregates = packed.iter().filter(|data| data.starts_with(&MAGIC));
            assert!(aggregates.all(|data| "é".len() + data.len() <= limit.min(50 << 10)));
        }
    }

    #[test]
    fn a_value_that_is_an_aggregate_is_not_packed_again() {
        let inner = aggregate("other", &[b"b", b"c"]);
        let values: [&[u8]; 3] = [b"a", &inner, b"d"];
        assert_eq!(pack("key", &values, 1 << 20), values);
    }
}
