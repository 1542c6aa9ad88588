//! Writes records and dead letters.
//!
//! A broker refuses a whole batch for one record in it, without saying which. So whatever a broker
//! is known to refuse is rejected here, before it is sent.

use std::sync::Arc;

use jiff::Timestamp;
use shardgate_api::{
    Bytes, DeadLetter, Entry, Error, ErrorKind, Header, Record, Rejected, Result, async_trait,
};

use crate::checkpoints::Transaction;
use crate::size;
use crate::topics::{Rules, Topics};

/// A record that would expire within this time is as good as deleted. At most a tenth of the retention counts.
const EXPIRY_MARGIN_MILLIS: i64 = 5 * 60 * 1000;

pub(crate) struct KafkaWriter {
    pub transaction: Transaction,
    pub topics: Arc<Topics>,
}

impl KafkaWriter {
    async fn rules_for_records(&self, topic: &Arc<str>) -> Result<Rules> {
        self.topics.check_name(topic).map_err(Error::reject)?;
        self.rules(topic).await
    }

    /// The rules by which a record may be rejected or shortened.
    async fn fresh_rules(&self, topic: &Arc<str>) -> Result<Rules> {
        Box::pin(self.topics.refresh(topic)).await?;
        self.rules(topic).await
    }

    async fn rules(&self, topic: &Arc<str>) -> Result<Rules> {
        let rules = self.topics.prepare(topic).await?;
        if !self.transaction.suits(rules.max_bytes) {
            return Err(Error::retry(format!(
                "the topic {topic} has a new size limit, or another than the topics before it, so the producer is replaced"
            )));
        }
        Ok(rules)
    }
}

/// Why the brokers would refuse `record`, or delete it before anyone can read it.
fn fault(record: &Record, topic: &str, rules: Rules, now: i64) -> Option<String> {
    let (limit, time) = (rules.max_bytes, record.timestamp.unwrap_or(now));
    Some(if size::as_batch(record) > limit {
        format!(
            "its {} bytes take {} in Kafka, and the topic {topic} takes {limit}. Raise the topic's \
             `max.message.bytes` (and `sink.max_message_bytes`, if the topic's settings may not be read)",
            record.size(),
            size::as_batch(record),
        )
    } else if rules.is_compacted && record.key.is_none() {
        format!("it has no key, and the topic {topic} is compacted")
    } else if time < 0 {
        "its timestamp lies before 1970, which Kafka cannot store".into()
    } else if time - now > rules.max_millis_ahead {
        format!(
            "its timestamp {time} lies further in the future than `message.timestamp.after.max.ms` \
             of the topic {topic} allows. A timestamp counts milliseconds"
        )
    } else if now - time > rules.max_millis_behind {
        format!(
            "its timestamp {time} lies further in the past than `message.timestamp.before.max.ms` \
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

/// Leaves out the value of a letter that is too large, then its own headers, then its key.
fn shorten(letter: &mut Record, own_headers: usize, limit: usize) {
    for omitted in ["value", "value,headers", "value,headers,key"] {
        if size::as_batch(letter) <= limit {
            return;
        }
        match omitted {
            "value" => {
                // By this a replay knows the record when it reads the source again.
                let checksum = crc32fast::hash(&letter.value.take().unwrap_or_default());
                let checksum = Some(checksum.to_string().into());
                letter.headers.push(Header::new("shardgate.value_crc32".into(), checksum));
            }
            "value,headers" => drop(letter.headers.drain(..own_headers)),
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
        let (mut faults, mut last) = (Vec::new(), None);
        for (index, record) in records.iter().enumerate() {
            let topic =
                record.topic.as_ref().ok_or_else(|| Error::fail("a record has no topic"))?;
            let rules = match last {
                Some((known, rules)) if known == topic => rules,
                _ => match self.rules_for_records(topic).await {
                    Ok(rules) => last.insert((topic, rules)).1,
                    Err(error) if error.kind() == ErrorKind::Reject => {
                        faults.push((index, format!("its topic cannot be used: {error}")));
                        continue;
                    }
                    Err(error) => return Err(error),
                },
            };
            if fault(record, topic, rules, now).is_some() {
                let rules = last.insert((topic, self.fresh_rules(topic).await?)).1;
                faults.extend(fault(record, topic, rules, now).map(|reason| (index, reason)));
            }
        }

        let mut rejected = Vec::new();
        if !faults.is_empty() {
            let mut faults = faults.into_iter().peekable();
            for (index, record) in std::mem::take(&mut records).into_iter().enumerate() {
                match faults.next_if(|(at, _)| *at == index) {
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
            // The letter's own time is now, or retention could delete that of an old record at once.
            (letter.topic, letter.partition, letter.timestamp) =
                (Some(Arc::clone(topic)), None, None);
            if size::as_batch(&letter) > limit {
                limit = self.fresh_rules(topic).await?.max_bytes;
            }
            if size::as_batch(&letter) > limit && position.is_none() {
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
