//! Implements GetShardIterator and GetRecords.

use serde_json::json;

use crate::faults::Fault;
use crate::reading::RECORDS_PER_PAGE;
use crate::service::Service;
use crate::token::Token;
use crate::wire::{Answer, Exception, Request, StartingPosition, invalid, refuse};

const BYTES_PER_PAGE: usize = 10 << 20;

fn throttle<T>() -> Result<T, Exception> {
    refuse("ProvisionedThroughputExceededException", "Rate exceeded for the shard")
}

impl Service {
    pub(crate) fn get_iterator(
        &mut self,
        stream: usize,
        index: usize,
        request: &Request,
    ) -> Result<Answer, Exception> {
        let shard = self.streams[stream].live_shard(index)?;
        if !shard.iterator_calls.admit(5) {
            return throttle();
        }
        let cursor = shard.locate(&StartingPosition {
            r#type: request.shard_iterator_type.clone().unwrap_or_default(),
            sequence_number: request.starting_sequence_number.clone(),
            timestamp: request.timestamp,
        })?;
        Ok(json!({ "ShardIterator": Token::issue(self, stream, index, cursor) }).into())
    }

    pub(crate) fn get_records(
        &mut self,
        iterator: Option<Token>,
        request: &Request,
        fault: Option<Fault>,
    ) -> Result<Answer, Exception> {
        let Some(at) = iterator.filter(|iterator| !iterator.has_expired(self)) else {
            return refuse("ExpiredIteratorException", "The iterator is older than five minutes");
        };
        let limit = request.limit.unwrap_or(RECORDS_PER_PAGE);
        if !(1..=RECORDS_PER_PAGE).contains(&limit) {
            return invalid("Limit must be from 1 to 10000");
        }
        let stream = &mut self.streams[at.stream];
        let shard = stream.live_shard(at.shard)?;
        if !shard.bytes.is_paid_off()
            || !shard.record_calls.admit(5_usize.saturating_sub(self.rival_calls))
        {
            return throttle();
        }
        let mut page = stream.page(at.shard, at.cursor, (limit, BYTES_PER_PAGE), fault);
        stream.shards[at.shard].bytes.spend(page.bytes);
        if !page.is_last {
            page.fields["NextShardIterator"] =
                Token::issue(self, at.stream, at.shard, page.next).into();
        }
        Ok(Answer { fields: page.fields, records: Some(page.records), is_cut: false })
    }
}
