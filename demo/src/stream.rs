//! What the demo does with its Kinesis stream, and the fake's way of doing it.

use std::ops::RangeInclusive;

use anyhow::Result;
use serde_json::{Value, json};
use shardgate_kinesis_fake::{FakeKinesis, STREAM, Shard};

/// A partition key and the data of one Kinesis record.
pub(crate) type Entry = (String, Vec<u8>);

pub(crate) struct ShardInfo {
    pub id: String,
    pub parents: Vec<String>,
    pub range: RangeInclusive<u128>,
    pub records: usize,
}

/// A stream that starts with two shards.
pub(crate) trait DemoStream {
    /// The pipeline's `source` section.
    fn source(&self) -> Value;

    /// Writes records. Those with the same key keep their order.
    fn put(&self, entries: Vec<Entry>) -> Result<()>;

    /// Splits shard 0 into the shards 2 and 3.
    fn split(&self) -> Result<()>;

    /// Merges the shards 3 and 1.
    fn merge(&self) -> Result<()>;

    fn shards(&self) -> Result<Vec<ShardInfo>>;
}

impl DemoStream for FakeKinesis {
    fn source(&self) -> Value {
        json!({ "type": "kinesis", "stream": STREAM, "endpoint": self.endpoint() })
    }

    fn put(&self, entries: Vec<Entry>) -> Result<()> {
        self.stream(|stream| {
            for (key, data) in entries {
                stream.put(&key, data);
            }
        });
        Ok(())
    }

    fn split(&self) -> Result<()> {
        self.stream(|stream| stream.split(0));
        Ok(())
    }

    fn merge(&self) -> Result<()> {
        self.stream(|stream| stream.merge(3, 1));
        Ok(())
    }

    fn shards(&self) -> Result<Vec<ShardInfo>> {
        let describe = |(index, shard): (usize, &Shard)| ShardInfo {
            id: Shard::id(index),
            parents: shard.parents.iter().copied().map(Shard::id).collect(),
            range: shard.range.clone(),
            records: shard.record_count(),
        };
        Ok(self.stream(|stream| stream.shards.iter().enumerate().map(describe).collect()))
    }
}
