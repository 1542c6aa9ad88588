//! Resolves the `end` setting, and stops a partition's reader there.

use std::sync::Arc;

use rdkafka::Offset;
use serde_json::Value;
use shardgate_api::config::{EndSetting, Moment};
use shardgate_api::{Batch, EndPoint, Error, Reader, Record, Result, Timestamp, async_trait};

use super::metadata::{Listing, MetadataClient, TopicPartition};
use super::partition::{offset_of, position_after};
use super::position::Position;

/// `now` becomes each topic's end offsets, because producers can give a record any timestamp.
pub(super) async fn resolve(
    metadata: &MetadataClient,
    listing: &Listing,
    end: EndSetting,
) -> Result<EndPoint> {
    let mut details = Value::Null;
    if end.0 == Moment::NOW {
        details = Value::Object(Default::default());
        for (name, topic) in listing.iter() {
            let partitions: Vec<_> =
                (0..topic.partitions).map(|each| (Arc::clone(name), each)).collect();
            let offsets = metadata.offsets(&partitions, Offset::End).await?;
            let offsets = offsets.into_iter().collect::<Option<Vec<_>>>();
            let unknown = || Error::retry(format!("the end offsets of {name} are not known yet"));
            details[&**name] = offsets.ok_or_else(unknown)?.into();
        }
    }
    Ok(EndPoint::new(end.0.resolve(Timestamp::now()), details))
}

pub(super) struct EndingReader {
    reader: Box<dyn Reader<Position>>,
    time: Timestamp,
    /// The first offset that is not read. Without one, the records' timestamps decide.
    end_offset: Option<i64>,
    /// The offset or the timestamp of the first record that this reader has read.
    first: Option<i64>,
}

impl EndingReader {
    pub(super) fn new(
        reader: Box<dyn Reader<Position>>,
        (topic, partition): &TopicPartition,
        end: &EndPoint,
    ) -> Self {
        // A partition without an end offset was created after the end. A topic without any was added
        // to the pipeline later, and may be older.
        let offsets = end.details[&**topic].as_array();
        let end_offset =
            offsets.map(|all| all.get(*partition as usize).and_then(Value::as_i64).unwrap_or(0));
        Self { reader, time: end.time, end_offset, first: None }
    }
}

#[async_trait]
impl Reader<Position> for EndingReader {
    async fn next(&mut self) -> Result<Batch<Position>> {
        let mut batch = self.reader.next().await?;
        let end = self.end_offset.unwrap_or(self.time.as_millisecond());
        let has_offset = self.end_offset.is_some();
        let place =
            |record: &Record| if has_offset { offset_of(&record.origin) } else { record.timestamp };
        // Only without records does `read_through` say when the partition was caught up.
        let is_caught_up = batch.records.is_empty() && batch.read_through >= Some(self.time);
        let is_at_offset = matches!(batch.position, Some(Position::At { offset, .. }) if has_offset && offset >= end);
        batch.stop_before(|record| place(record) >= Some(end), position_after)?;
        batch.reaches_end_point |= is_caught_up || is_at_offset;

        self.first = self.first.or(batch.records.first().and_then(place));
        batch.share_done =
            self.first.zip(batch.records.last().and_then(place)).map(|(first, last)| {
                last.saturating_sub(first) as f32 / end.saturating_sub(first) as f32
            });
        Ok(batch)
    }
}
