//! Decodes GetRecords responses and SubscribeToShard events, which have nearly the same fields.
//!
//! The SDK's decoder allocates several times for each record. This decoder lets records share a few
//! buffers.

use std::borrow::Cow;

use base64_simd::STANDARD as BASE64;
use bytes::Bytes;
use serde::Deserialize;
use serde::de::IgnoredAny;

/// The maximum size of a buffer that records share. It limits how much memory one waiting record
/// keeps allocated.
pub(crate) const SHARED_BUFFER_BYTES: usize = 64 << 10;

/// A record as Kinesis stores it.
#[derive(Debug, PartialEq)]
pub(crate) struct KinesisRecord {
    pub sequence_number: Bytes,
    /// The partition key. Empty if the record has none.
    pub key: Bytes,
    pub data: Bytes,
    /// The approximate arrival time, in milliseconds since the epoch.
    pub arrival: Option<i64>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct RecordsResponse {
    pub records: Vec<KinesisRecord>,
    pub millis_behind_latest: Option<i64>,
    pub next_shard_iterator: Option<String>,
    pub continuation_sequence_number: Option<String>,
    pub has_children: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct JsonResponse<'a> {
    #[serde(borrow)]
    records: Option<Vec<JsonRecord<'a>>>,
    millis_behind_latest: Option<i64>,
    next_shard_iterator: Option<String>,
    continuation_sequence_number: Option<String>,
    child_shards: Option<Vec<IgnoredAny>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct JsonRecord<'a> {
    #[serde(borrow)]
    sequence_number: RawString<'a>,
    partition_key: Option<RawString<'a>>,
    data: Option<RawString<'a>>,
    /// Seconds since the epoch.
    approximate_arrival_timestamp: Option<f64>,
}

/// A JSON string as bytes. Skipping UTF-8 validation makes parsing much faster.
#[derive(Deserialize)]
struct RawString<'a>(#[serde(borrow)] Cow<'a, [u8]>);

impl JsonRecord<'_> {
    /// The sequence number, the key, and the data in base64.
    fn parts(&self) -> [&[u8]; 3] {
        [Some(&self.sequence_number), self.partition_key.as_ref(), self.data.as_ref()]
            .map(|part| part.map_or(&[][..], |text| &text.0))
    }

    /// An upper bound on the decoded size of the record's parts.
    fn size(&self) -> usize {
        let [number, key, data] = self.parts();
        number.len() + key.len() + BASE64.estimated_decoded_length(data.len())
    }
}

impl RecordsResponse {
    /// The error message never quotes `json`, which holds user data.
    pub(crate) fn decode(json: &[u8]) -> Result<Self, String> {
        let parsed: JsonResponse<'_> = serde_json::from_slice(json).map_err(|error| {
            let what = if error.is_eof() { "is truncated" } else { "is invalid" };
            format!(
                "the response's JSON {what} at line {}, column {}",
                error.line(),
                error.column()
            )
        })?;
        let mut rest = parsed.records.as_deref().unwrap_or_default();
        let mut records = Vec::with_capacity(rest.len());
        while !rest.is_empty() {
            let (mut count, mut bytes) = (1, rest[0].size());
            while let Some(next) =
                rest.get(count).filter(|e| bytes + e.size() <= SHARED_BUFFER_BYTES)
            {
                (count, bytes) = (count + 1, bytes + next.size());
            }
            decode_together(&rest[..count], bytes, &mut records)
                .map_err(|_| "the data of a record is not base64")?;
            rest = &rest[count..];
        }
        Ok(Self {
            records,
            millis_behind_latest: parsed.millis_behind_latest,
            next_shard_iterator: parsed.next_shard_iterator,
            continuation_sequence_number: parsed.continuation_sequence_number,
            has_children: parsed.child_shards.is_some_and(|children| !children.is_empty()),
        })
    }
}

/// Decodes `entries` into one buffer with a capacity of `bytes`, and appends them to `records`.
fn decode_together(
    entries: &[JsonRecord<'_>],
    bytes: usize,
    records: &mut Vec<KinesisRecord>,
) -> Result<(), base64_simd::Error> {
    let (mut buffer, mut data_lengths) =
        (Vec::with_capacity(bytes), Vec::with_capacity(entries.len()));
    for [number, key, data] in entries.iter().map(JsonRecord::parts) {
        buffer.extend_from_slice(number);
        buffer.extend_from_slice(key);
        let before = buffer.len();
        BASE64.decode_append(data, &mut buffer)?;
        data_lengths.push(buffer.len() - before);
    }
    let mut buffer = Bytes::from(buffer);
    records.extend(entries.iter().zip(data_lengths).map(|(entry, data_length)| {
        let [number, key, _] = entry.parts();
        KinesisRecord {
            sequence_number: buffer.split_to(number.len()),
            key: buffer.split_to(key.len()),
            data: buffer.split_to(data_length),
            // Round, because a float number of seconds can be slightly below the exact millisecond.
            arrival: entry.approximate_arrival_timestamp.map(|time| (time * 1000.0).round() as i64),
        }
    }));
    Ok(())
}

#[cfg(test)]
mod tests;
