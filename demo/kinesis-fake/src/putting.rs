//! Implements PutRecords. Kinesis guarantees no order within a call, so the fake stores the entries
//! in reverse.

use serde_json::{Value, json};

use crate::faults::Fault;
use crate::stream::{Shard, Stream};
use crate::wire::{Answer, Exception, PutEntry, Request, invalid, refuse};

const SHARD_RECORDS_PER_SECOND: usize = 1000;

impl Stream {
    pub(crate) fn put_records(
        &mut self,
        request: &Request,
        fault: Option<Fault>,
    ) -> Result<Answer, Exception> {
        let entries = request.records.as_deref().unwrap_or_default();
        let shortest_key = usize::from(!self.is_auto);
        let is_key = |key: &str| (shortest_key..=256).contains(&key.chars().count());
        if !(1..=500).contains(&entries.len())
            || !entries.iter().all(|entry| is_key(&entry.partition_key))
        {
            return refuse(
                "ValidationException",
                "1 to 500 records, with keys of 1 to 256 characters",
            );
        }
        if entries.iter().any(|entry| entry.explicit_hash_key.is_some()) {
            return invalid("The fake takes no ExplicitHashKey");
        }
        let decoded = entries.iter().map(|entry| base64_simd::STANDARD.decode_to_vec(&entry.data));
        let Ok(data) = decoded.collect::<Result<Vec<_>, _>>() else {
            return invalid("Data is not base64");
        };
        let sizes =
            entries.iter().zip(&data).map(|(entry, data)| entry.partition_key.len() + data.len());
        if sizes.clone().any(|size| size > self.max_record_bytes) || sizes.sum::<usize>() > 10 << 20
        {
            return invalid("A record or the request is too large");
        }
        let put = |(entry, data): (&PutEntry, Vec<u8>)| {
            let shard = self.place(&entry.partition_key);
            if fault == Some(Fault::SomeEntries) && fastrand::bool() {
                json!({ "ErrorCode": "InternalFailure", "ErrorMessage": "a scripted fault" })
            } else if self.shards[shard].puts.admit(SHARD_RECORDS_PER_SECOND) {
                let number = self.put_in(shard, &entry.partition_key, data);
                json!({ "SequenceNumber": number, "ShardId": Shard::id(shard) })
            } else {
                json!({ "ErrorCode": "ProvisionedThroughputExceededException", "ErrorMessage": "Rate exceeded" })
            }
        };
        let mut results: Vec<Value> = entries.iter().zip(data).rev().map(put).collect();
        results.reverse();
        let failed = results.iter().filter(|result| result.get("ErrorCode").is_some()).count();
        Ok(json!({ "FailedRecordCount": failed, "Records": results }).into())
    }
}
