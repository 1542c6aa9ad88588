//! Computes the size that a record counts against a topic's `max.message.bytes`.

use shardgate_api::{Bytes, Record};

/// The name of the setting that limits the size of a topic's batches.
pub(crate) const MAX_MESSAGE_BYTES: &str = "max.message.bytes";

/// Kafka's default `max.message.bytes`.
pub(crate) const DEFAULT_MAX_MESSAGE_BYTES: usize = 1_048_588;

/// The maximum overhead of a batch with one record and no headers, beyond the key and the value.
pub(crate) const RECORD_OVERHEAD: usize = 80;

/// Extra room in a new topic's size limit, for record headers and a dead letter's error details.
pub(crate) const ROOM_FOR_HEADERS: usize = 64 << 10;

/// librdkafka's default `batch.size`. It fits a topic with the default size limit.
pub(crate) const BATCH_BYTES: usize = 1_000_000;

const BATCH_HEADER: usize = 61;

/// The size of an uncompressed batch that holds only `record`.
pub(crate) fn as_batch(record: &Record) -> usize {
    let field = |part: &Option<Bytes>| with_length(part.as_ref().map_or(0, Bytes::len));
    let headers: usize =
        record.headers.iter().map(|h| with_length(h.name.len()) + field(&h.value)).sum();
    // Attributes, timestamp delta and offset delta take a byte each in a batch's first record.
    let body =
        3 + field(&record.key) + field(&record.value) + varint(record.headers.len()) + headers;
    BATCH_HEADER + with_length(body)
}

fn with_length(length: usize) -> usize {
    varint(length) + length
}

/// Kafka's varints are zigzag encoded, which doubles a number that is not negative.
fn varint(number: usize) -> usize {
    ((number * 2) | 1).ilog2() as usize / 7 + 1
}
