//! The stream, on `kinesis-local`, which has the filters of ListShards that the KCL uses.

use std::ops::RangeInclusive;

use aws_sdk_kinesis::Client;
use aws_sdk_kinesis::primitives::Blob;
use shardgate_kinesis_fake::{STREAM, Shard, aggregate, hash_key};
use shardgate_test_rig::{KinesisLocal, Ledger, block_on, kinesis_client};

use crate::kinesis_local::wait_until_active;

/// Shards are named by their index. Each new one has the next.
pub(super) struct Stream(KinesisLocal);

impl Stream {
    pub(super) fn create(shards: i32) -> Self {
        let stream = Self(KinesisLocal::start());
        block_on(stream.client().create_stream().stream_name(STREAM).shard_count(shards).send())
            .unwrap();
        wait_until_active(stream.endpoint());
        stream
    }

    pub(super) fn endpoint(&self) -> &str {
        &self.0.endpoint
    }

    /// Puts a plain record and an aggregate of three in the shard. Returns the four values.
    pub(super) fn put_four(&self, ledger: &mut Ledger, shard: usize) -> [String; 4] {
        let range = self.hash_keys(shard);
        let mut keys = (0..).map(|index| format!("key-{index}"));
        let key = keys.find(|key| range.contains(&hash_key(key))).unwrap();
        let values = [(); 4].map(|()| ledger.next(&key));
        let parts: Vec<_> = values[1..].iter().map(|value| (&key, value)).collect();
        for data in [values[0].clone().into_bytes(), aggregate(&parts)] {
            let put = self.client().put_record().stream_name(STREAM).partition_key(&key);
            assert_eq!(
                block_on(put.data(Blob::new(data)).send()).unwrap().shard_id,
                Shard::id(shard)
            );
        }
        values
    }

    /// The number of Kinesis records in the first page of a shard.
    pub(super) fn stored_in(&self, shard: usize) -> usize {
        let start =
            self.client().get_shard_iterator().stream_name(STREAM).shard_id(Shard::id(shard));
        let start = block_on(start.shard_iterator_type("TRIM_HORIZON".into()).send()).unwrap();
        let page = self.client().get_records().set_shard_iterator(start.shard_iterator);
        block_on(page.send()).unwrap().records.len()
    }

    pub(super) fn split(&self, shard: usize) {
        let range = self.hash_keys(shard);
        let middle = range.start().midpoint(*range.end());
        let split =
            self.client().split_shard().stream_name(STREAM).shard_to_split(Shard::id(shard));
        block_on(split.new_starting_hash_key(middle.to_string()).send()).unwrap();
        wait_until_active(self.endpoint());
    }

    pub(super) fn merge(&self, lower: usize, upper: usize) {
        let merge =
            self.client().merge_shards().stream_name(STREAM).shard_to_merge(Shard::id(lower));
        block_on(merge.adjacent_shard_to_merge(Shard::id(upper)).send()).unwrap();
        wait_until_active(self.endpoint());
    }

    fn hash_keys(&self, shard: usize) -> RangeInclusive<u128> {
        let listing = block_on(self.client().list_shards().stream_name(STREAM).send()).unwrap();
        let found = listing.shards().iter().find(|found| found.shard_id == Shard::id(shard));
        let range = found.unwrap().hash_key_range().unwrap();
        range.starting_hash_key.parse().unwrap()..=range.ending_hash_key.parse().unwrap()
    }

    fn client(&self) -> Client {
        kinesis_client(self.endpoint())
    }
}
