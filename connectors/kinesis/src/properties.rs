//! Exposes the KPL aggregate parser to the property tests in `tests/properties`.

use bytes::Bytes;

use crate::kpl::aggregate::{Unpacked, unpack};

/// Returns the keys and values of the sub-records, if `data` is a valid aggregate.
pub fn unpacked(data: &Bytes) -> Option<Vec<(Bytes, Bytes)>> {
    let Unpacked::Aggregate(aggregate) = unpack(data, &(0..=u128::MAX / 2)) else { return None };
    let (out_of_range_records, records): (_, Vec<_>) =
        (aggregate.out_of_range_records, aggregate.collect());
    assert_eq!(
        records.iter().filter(|record| !record.in_range).count() as u64,
        out_of_range_records
    );
    assert!(records.iter().zip(0..).all(|(record, index)| record.index == index));
    Some(records.into_iter().map(|record| (record.key, record.data)).collect())
}
