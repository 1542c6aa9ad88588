//! Implements the calls that create, reshard and delete a stream. Each takes effect at once.

use serde_json::json;

use crate::identity::Caller;
use crate::service::Service;
use crate::stream::{Shard, Stream, now_millis};
use crate::wire::{Answer, Exception, Request, invalid, not_found, refuse};

pub(crate) const OPERATIONS: [&str; 4] =
    ["CreateStream", "SplitShard", "MergeShards", "DeleteStream"];

impl Service {
    pub(crate) fn manage(
        &mut self,
        operation: &str,
        request: &Request,
        caller: &Caller,
    ) -> Result<Answer, Exception> {
        let Some(name) = &request.stream_name else { return invalid("StreamName is required") };
        let is_named =
            |each: &Stream| each.exists && each.name == *name && each.account == *caller.account;
        match (operation, self.streams.iter().position(is_named), request.shard_count) {
            ("CreateStream", None, Some(shards @ 1..=500)) => {
                self.streams.push(Stream::new(&caller.account, name, shards, now_millis() / 1000));
            }
            ("CreateStream", None, _) => return invalid("ShardCount must be from 1 to 500"),
            ("CreateStream", Some(_), _) => {
                return refuse("ResourceInUseException", "The stream exists");
            }
            (_, None, _) => return not_found("Stream not found"),
            (_, Some(index), _) => {
                self.authorize(caller, operation, index, request)?;
                self.streams[index].change(operation, request)?;
            }
        }
        self.changes.send_replace(());
        Ok(json!({}).into())
    }
}

impl Stream {
    fn change(&mut self, operation: &str, request: &Request) -> Result<(), Exception> {
        let open = |id: &Option<String>| {
            (0..self.shards.len())
                .find(|&index| Some(Shard::id(index)) == *id && !self.shards[index].is_closed())
        };
        let shards =
            [&request.shard_to_split, &request.shard_to_merge, &request.adjacent_shard_to_merge]
                .map(open);
        let range = |shard: usize| self.shards[shard].range.clone().into_inner();
        match (operation, shards) {
            ("SplitShard", [Some(shard), ..]) => {
                let (start, end) = range(shard);
                if request.new_starting_hash_key != Some((start.midpoint(end) + 1).to_string()) {
                    return invalid("The fake splits a shard only in the middle");
                }
                self.split(shard);
            }
            ("MergeShards", [_, Some(lower), Some(upper)])
                if range(lower).1.checked_add(1) == Some(range(upper).0) =>
            {
                self.merge(lower, upper);
            }
            ("DeleteStream", _) => {
                if !self.live_consumers().is_empty()
                    && request.enforce_consumer_deletion != Some(true)
                {
                    return refuse("ResourceInUseException", "The stream has registered consumers");
                }
                self.exists = false;
            }
            _ => return invalid("The shards are not open, or not adjacent"),
        }
        Ok(())
    }
}
