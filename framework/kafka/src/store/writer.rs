//! Writes records and dead letters in a task's transaction.
//!
//! A broker refuses a whole batch because of one record, and does not say which record. So records
//! that a broker is known to refuse are rejected here, before they are sent.

use std::sync::Arc;

use jiff::Timestamp;
use shardgate_api::{
    Bytes, DeadLetter, Entry, Error, ErrorKind, Header, Record, Rejected, Result, async_trait,
};

use crate::producer::record_size;
use crate::store::checkpoint_topic::Transaction;
use crate::store::output_topics::{OutputTopics, TopicRules};

/// A record that would expire within this time is treated as already expired. The margin is at most
/// a tenth of the retention.
const EXPIRY_MARGIN_MILLIS: i64 = 5 * 60 * 1000;

pub(crate) struct KafkaWriter {
    pub transaction: Transaction,
    pub topics: Arc<OutputTopics>,
}

impl KafkaWriter {
    async fn rules_for_records(&self, topic: &Arc<str>) -> Result<TopicRules> {
        self.topics.check_name(topic).map_err(Error::reject)?;
        self.rules(topic).await
    }

    /// Returns up-to-date rules. Call this before a record is rejected or shortened.
    async fn fresh_rules(&self, topic: &Arc<str>) -> Result<TopicRules> {
        Box::pin(self.topics.refresh(topic)).await?;
        self.rules(topic).await
    }

    async fn rules(&self, topic: &Arc<str>) -> Result<TopicRules> {
        let rules = self.topics.prepare(topic).await?;
        if !self.transaction.supports_limit(rules.max_bytes) {
            return Err(Error::retry(format!(
                "the topic {topic} has a new size limit, or a different limit than earlier topics, so the producer is replaced"
            )));
        }
        Ok(rules)
    }
}

/// Returns why the brokers would refuse `record`, or would delete it before anyone can read it.
fn rejection_reason(record: &Record, topic: &str, rules: TopicRules, now: i64) -> Option<String> {
    let (limit, time) = (rules.max_bytes, record.timestamp.unwrap_or(now));
    Some(if record_size::as_batch(record) > limit {
        format!(
            "its {} bytes take {} in Kafka, and the topic {topic} takes {limit}. Raise the topic's \
             `max.message.bytes` (and `sink.max_message_bytes`, if the topic's settings may not be read)",
            record.size(),
            record_size::as_batch(record),
        )
    } else if rules.is_compacted && record.key.is_none() {
        format!("it has no key, and the topic {topic} is compacted")
    } else if time < 0 {
        "its timestamp is before 1970, which Kafka cannot store".into()
    } else if time - now > rules.max_millis_ahead {
        format!(
            "its timestamp {time} is further in the future than `message.timestamp.after.max.ms` \
             of the topic {topic} allows. Timestamps are in milliseconds"
        )
    } else if now - time > rules.max_millis_behind {
        format!(
            "its timestamp {time} is further in the past than `message.timestamp.before.max.ms` \
             of the topic {topic} allows"
        )
    } else if let Some(retention) = rules.retention_millis
        && now - time > retention - EXPIRY_MARGIN_MILLIS.min(retention / 10)
    {
        format!(
            "its timestamp {time} is as old as the `retention.ms` of the topic {topic}, which is \
             {retention}, so the broker would delete it at once. Raise that setting on the topic, or \
             set `message.timestamp.type=LogAppendTime` there"
        )
    } else {
        return None;
    })
}

/// Shrinks a dead letter until it fits `limit`: drops its value, then its original headers, then
/// its key.
fn shorten(letter: &mut Record, own_headers: usize, limit: usize) {
    for omitted in ["value", "value,headers", "value,headers,key"] {
        if record_size::as_batch(letter) <= limit {
            return;
        }
        match omitted {
            "value" => {
                // A replay uses this checksum to recognise the record when it reads the source
                // again.
                let checksum = crc32fast::hash(&letter.value.take().unwrap_or_default());
                let checksum = Some(checksum.to_string().into());
                letter.headers.push(Header::new("shardgate.value_crc32".into(), checksum));
            }
            "value,headers" => {
                letter.headers.drain(..own_headers);
            }
            _ => letter.key = None,
        }
        letter.headers.pop_if(|header| &*header.name == "shardgate.omitted");
        letter.headers.push(Header::new("shardgate.omitted".into(), Some(Bytes::from(omitted))));
    }
}

#[async_trait]
impl shardgate_api::Transaction for KafkaWriter {
    async fn write(&mut self, mut records: Vec<Record>) -> Result<Vec<(usize, Rejected)>> {
        let now = Timestamp::now().as_millisecond();
        let (mut rejections, mut last) = (Vec::new(), None);
        for (index, record) in records.iter().enumerate() {
            let topic =
                record.topic.as_ref().ok_or_else(|| Error::fail("a record has no topic"))?;
            let rules = match last {
                Some((known, rules)) if known == topic => rules,
                _ => match self.rules_for_records(topic).await {
                    Ok(rules) => last.insert((topic, rules)).1,
                    Err(error) if error.kind() == ErrorKind::Reject => {
                        rejections.push((index, format!("its topic cannot be used: {error}")));
                        continue;
                    }
                    Err(error) => return Err(error),
                },
            };
            if rejection_reason(record, topic, rules, now).is_some() {
                let rules = last.insert((topic, self.fresh_rules(topic).await?)).1;
                rejections.extend(
                    rejection_reason(record, topic, rules, now).map(|reason| (index, reason)),
                );
            }
        }

        let mut rejected = Vec::new();
        if !rejections.is_empty() {
            let mut rejections = rejections.into_iter().peekable();
            for (index, record) in std::mem::take(&mut records).into_iter().enumerate() {
                match rejections.next_if(|(at, _)| *at == index) {
                    Some((_, reason)) => rejected.push((index, Rejected::new(record, reason))),
                    None => records.push(record),
                }
            }
        }
        self.transaction.send(records).await?;
        Ok(rejected)
    }

    async fn set_aside(&mut self, letters: Vec<DeadLetter>) -> Result<()> {
        let topic = self.topics.dead_letters.as_ref();
        let topic = topic.ok_or_else(|| Error::fail("the pipeline has no dead-letter topic"))?;
        let mut limit = self.rules(topic).await?.max_bytes;
        let mut records = Vec::new();
        for DeadLetter { record: mut letter, position, details, .. } in letters {
            let own_headers = letter.headers.len();
            letter.headers.extend(details);
            // Use the current time as the timestamp. Otherwise retention could delete the dead
            // letter of an old record at once.
            (letter.topic, letter.partition, letter.timestamp) =
                (Some(Arc::clone(topic)), None, None);
            if record_size::as_batch(&letter) > limit {
                limit = self.fresh_rules(topic).await?.max_bytes;
            }
            if record_size::as_batch(&letter) > limit && position.is_none() {
                return Err(Error::fail(format!(
                    "a batch of {} bytes was rejected, and is too large for the dead-letter topic {topic} too. It \
                     stays in the state. Raise `max.message.bytes` of its own topic, and then lower `max_size`",
                    letter.size()
                )));
            }
            shorten(&mut letter, own_headers, limit);
            records.push(letter);
        }
        self.transaction.send(records).await
    }

    async fn flush(&mut self) -> Result<()> {
        self.transaction.flush().await
    }

    async fn commit(&mut self, checkpoint: Vec<Entry>) -> Result<()> {
        self.transaction.commit(checkpoint).await
    }

    async fn close(self: Box<Self>) {
        self.transaction.abort().await;
    }
}
