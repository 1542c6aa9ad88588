//! Turns a dead letter back into its record. If the dead letter lacks the value, the record is read
//! from the source again.

use std::sync::Arc;
use std::time::Duration;

use metrics::Gauge;
use serde_json::Value;
use shardgate_api::{Bytes, Error, Origin, Record, Result, SplitId, StoredLetter};
use tokio::time::timeout;

use crate::Pipeline;
use crate::admin::source_scan::{Order, SourceScanner};
use crate::state::split_state::{State, Usage};
use crate::transform::chain::Chain;
use crate::transform::identity::{self, Identifier};

/// How long the source may take to give one record again.
const REFETCH_DEADLINE: Duration = Duration::from_secs(60);

/// How far the clocks of a worker and its source may differ.
const CLOCK_SKEW: Duration = Duration::from_mins(10);

/// A dead letter's record, and where it enters the transforms.
pub(super) struct LoadedRecord {
    pub split: SplitId,
    pub record: Record,
    /// The step after which it enters the transforms.
    pub made_by: Option<usize>,
    /// The source's position after it.
    pub position: Option<Value>,
}

/// Where the dead letter's record is in its split. What a transform made from its state has no such place.
pub fn origin_of(letter: &StoredLetter) -> Option<Origin> {
    let offset = Bytes::copy_from_slice(letter.detail("__connect.errors.offset")?.as_bytes());
    Some(Origin::new(offset, letter.detail("shardgate.part").and_then(|text| text.parse().ok())))
}

impl Pipeline {
    /// The inner error says why this dead letter cannot be replayed now.
    pub(super) async fn load_record(
        &self,
        letter: &StoredLetter,
    ) -> Result<Result<LoadedRecord, String>> {
        let Some((stream, name)) =
            letter.detail("shardgate.stream").zip(letter.detail("shardgate.split"))
        else {
            return Ok(Err("it does not say where it came from".into()));
        };
        let json = |name| serde_json::from_str::<Value>(letter.detail(name)?).ok();
        let mut record = letter.record.clone();
        record.timestamp = letter.detail("shardgate.timestamp").and_then(|text| text.parse().ok());
        // One that no transform has routed gets the topic that the sink gives it today.
        let topic = letter.detail("shardgate.made_by").and(letter.detail("__connect.errors.topic"));
        record.topic =
            topic.filter(|_| letter.detail("shardgate.default_topic").is_none()).map(Arc::from);
        record.origin = origin_of(letter).unwrap_or_default();
        record.identity = letter.detail("shardgate.identity").and_then(identity::from_text);
        match letter.detail("shardgate.types").map(serde_json::from_str).transpose() {
            Ok(annotations) => record.annotations = annotations.unwrap_or_default(),
            Err(error) => return Ok(Err(format!("its types cannot be read: {error}"))),
        }
        let mut opened = LoadedRecord {
            split: SplitId::new(stream, name),
            made_by: self.maker(letter)?,
            position: json("shardgate.position"),
            record,
        };

        let lack = if letter.detail("__connect.errors.stage") == Some("TASK_POLL") {
            "the source could not make a record of it"
        } else if letter.detail("shardgate.omitted").is_some() {
            "it was stored without its value"
        } else {
            return Ok(Ok(opened));
        };
        let fetched = timeout(REFETCH_DEADLINE, self.refetch(&opened, letter)).await;
        Ok(match fetched.unwrap_or_else(|_| Err(Error::retry("the source takes too long"))) {
            Ok(Record { key, value, headers, .. }) => {
                (opened.record.key, opened.record.value, opened.record.headers) =
                    (key, value, headers);
                Ok(opened)
            }
            Err(error) => Err(format!("{lack}, and it cannot be read again: {error}")),
        })
    }

    /// Reads the record from the source, and runs it through the transforms that came before its dead
    /// letter.
    async fn refetch(&self, opened: &LoadedRecord, letter: &StoredLetter) -> Result<Record> {
        let mut candidates = vec![self.read_record(opened, letter).await?];
        if let Some(step) = opened.made_by {
            let mut chain = self.chain_for(&opened.split).await?;
            chain.end = step + 1;
            chain.retry_after_fetches(|chain| chain.feed(candidates[0].clone())).await?;
            candidates = chain.take(&opened.split).0.records;
        }
        if let Some(checksum) = letter.detail("shardgate.value_crc32") {
            let checksum_of =
                |value: &Option<Bytes>| crc32fast::hash(value.as_deref().unwrap_or(&[]));
            candidates.retain(|record| checksum_of(&record.value).to_string() == checksum);
            candidates.truncate(1);
        }
        match <[Record; 1]>::try_from(candidates) {
            Ok([record]) => Ok(record),
            Err(_) => Err(Error::fail("the source and the transforms no longer give that value")),
        }
    }

    async fn read_record(&self, opened: &LoadedRecord, letter: &StoredLetter) -> Result<Record> {
        let (Some(position), Some(wanted)) = (&opened.position, Order::of(&opened.record.origin))
        else {
            return Err(Error::fail("the letter has no position"));
        };
        self.source.splits().await?;
        let mut reader = SourceScanner::new(self, &opened.split, Some(position.clone()), true);
        while let Some(batch) = reader.next().await? {
            // The record arrived before its dead letter was written, so a quiet shard need not be read to its end.
            let is_past = batch.read_through > Some(letter.written + CLOCK_SKEW);
            if is_past && batch.records.is_empty() && batch.rejected.is_none() {
                break;
            }
            let rejected = batch.rejected.map(|rejected| (rejected.record, Some(rejected.reason)));
            let all = batch.records.into_iter().map(|record| (record, None)).chain(rejected);
            for (record, rejection) in all {
                match (Order::of(&record.origin).map(|order| order.cmp(&wanted)), rejection) {
                    (Some(std::cmp::Ordering::Less), _) => {}
                    (Some(std::cmp::Ordering::Equal), None) => return Ok(record),
                    (Some(std::cmp::Ordering::Equal), Some(reason)) => {
                        return Err(Error::fail(reason));
                    }
                    _ => return Err(Error::fail("the source no longer has it")),
                }
            }
        }
        Err(Error::fail("the source no longer has it"))
    }

    /// A chain without state, that keeps dead letters.
    pub(super) async fn chain_for(&self, split: &SplitId) -> Result<Chain> {
        let usage = Usage::new(self.state_limit, Gauge::noop());
        let state = State::new(self.transforms.len(), usage);
        let mut chain = Chain::new(Arc::clone(&self.transforms), true, state, None);
        chain.identifier =
            self.sink.needs_identity().then(|| Identifier::for_replay(&self.name, split));
        chain.topic = Some(self.topic_for(split).await?);
        chain.source_name = Some(self.source_name(split));
        chain.set_wall_clock((self.clock)().as_millisecond());
        Ok(chain)
    }

    /// The step after which a dead letter enters the transforms. It must be certain, because a wrong
    /// step could skip a redaction.
    fn maker(&self, letter: &StoredLetter) -> Result<Option<usize>> {
        let Some(id) = letter.detail("shardgate.made_by") else { return Ok(None) };
        let is_certain = |step: &usize| {
            self.transforms[*step].is_named
                || self.count_of_same_type(*step).is_none()
                    && letter.detail("shardgate.made_by_one_of").is_none()
        };
        let step = self.transforms.iter().position(|step| step.id == id).filter(is_certain);
        step.map(Some).ok_or_else(|| {
            Error::fail(format!("it was made by the transform `{id}`, and goes in after that. Say which that is now, by giving it `id: {id}`"))
        })
    }
}
