//! Reads a dead-letter topic, one partition after another, up to where each ended at the start.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use rdkafka::consumer::Consumer as _;
use rdkafka::error::KafkaError;
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message, Offset, TopicPartitionList};
use shardgate_api::{
    Bytes, Error, Header, LetterReader, Progress, Record, Result, StoredLetter, Timestamp,
    async_trait,
};
use tokio::sync::mpsc;

use crate::errors::{Acl, classify, heals_by_itself, no_thread};
use crate::{AnyClient, Connection, Consumer, native};

const SILENCE: Duration = Duration::from_secs(20);

/// A letter's details begin with this header. The record's own may hold those of an earlier letter.
const PIPELINE: &str = "__connect.errors.connector.name";

type Sender = mpsc::Sender<Result<Option<StoredLetter>>>;

pub(crate) struct Letters {
    letters: mpsc::Receiver<Result<Option<StoredLetter>>>,
    /// The call that waits for a letter. Skipping the letters of other pipelines is progress for it.
    caller: Arc<Mutex<Progress>>,
}

impl Letters {
    pub(crate) async fn open(
        connection: &Connection,
        topic: Arc<str>,
        group: &str,
        pipelines: Vec<String>,
    ) -> Result<Self> {
        let partitions = connection.presence(&topic, "Read").await?.partitions as i32;
        let fixed = [
            ("group.id", group),
            ("isolation.level", "read_committed"),
            ("enable.partition.eof", "true"),
            // Retention may pass the reader.
            ("auto.offset.reset", "earliest"),
            ("queued.max.messages.kbytes", "4096"),
            ("fetch.queue.backoff.ms", "2"),
            ("fetch.wait.max.ms", "10"),
        ];
        let (consumer, (sender, letters)) =
            (connection.consumer(&[], &fixed).await?, mpsc::channel(8));
        let caller = Arc::new(Mutex::new(Progress::default()));
        let waiting = Arc::clone(&caller);
        let read = move || {
            let advance = || waiting.lock().unwrap_or_else(PoisonError::into_inner).report();
            let end =
                read(&consumer, &topic, partitions, &pipelines, &sender, advance).map(|()| None);
            let _ = sender.blocking_send(end);
        };
        std::thread::Builder::new().name("kafka-letters".into()).spawn(read).map_err(no_thread)?;
        Ok(Self { letters, caller })
    }
}

#[async_trait]
impl LetterReader for Letters {
    async fn next(&mut self) -> Result<Option<StoredLetter>> {
        *self.caller.lock().unwrap_or_else(PoisonError::into_inner) = Progress::current();
        self.letters
            .recv()
            .await
            .unwrap_or_else(|| Err(Error::retry("the letters' reader has ended")))
    }
}

fn read(
    consumer: &Consumer,
    topic: &str,
    partitions: i32,
    pipelines: &[String],
    letters: &Sender,
    advance: impl Fn(),
) -> Result<()> {
    let failed =
        |error| classify(format_args!("read {topic}"), &error, &[Acl::Topic("Read", topic)]);
    // All ends come first, or a replay would meet the letters that it writes.
    let edges =
        (0..partitions).map(|partition| consumer.fetch_watermarks(topic, partition, SILENCE));
    let edges: Vec<_> = edges.collect::<Result<_, _>>().map_err(failed)?;
    for (partition, (first, end)) in (0..).zip(edges).filter(|(_, (first, end))| first < end) {
        let mut place = TopicPartitionList::new();
        place.add_partition_offset(topic, partition, Offset::Offset(first)).map_err(failed)?;
        consumer.assign(&place).map_err(failed)?;
        let mut heard = Instant::now();
        while !letters.is_closed() {
            consumer.renew_token();
            match consumer.poll(Duration::from_millis(250)) {
                Some(Ok(message)) if message.partition() != partition => {}
                Some(Ok(message)) if message.offset() >= end => break,
                Some(Ok(message)) => {
                    if let Some(letter) = open(&message, pipelines) {
                        let _ = letters.blocking_send(Ok(Some(letter)));
                    }
                    heard = Instant::now();
                    advance();
                }
                Some(Err(KafkaError::PartitionEOF(ended))) if ended == partition => break,
                Some(Err(KafkaError::PartitionEOF(_))) => {}
                Some(Err(error)) if !heals_by_itself(&error) => return Err(failed(error)),
                _ if heard.elapsed() > SILENCE => {
                    return Err(Error::retry(format!(
                        "Kafka does not answer for the topic {topic}"
                    )));
                }
                _ => {}
            }
        }
    }
    Ok(())
}

/// `None` for what is no letter under one of the pipeline's names.
fn open(message: &BorrowedMessage<'_>, pipelines: &[String]) -> Option<StoredLetter> {
    let headers = native::headers(message)?;
    let first = headers.iter().rposition(|(name, _)| *name == PIPELINE.as_bytes())?;
    if pipelines.iter().all(|name| headers[first].1 != Some(name.as_bytes())) {
        return None;
    }
    let copy = |bytes: Option<&[u8]>| bytes.map(Bytes::copy_from_slice);
    let mut record = Record::new(copy(message.key()), copy(message.payload()));
    let header = |(name, value)| Header::new(String::from_utf8_lossy(name).into(), copy(value));
    record.headers = headers.into_iter().map(header).collect();
    let details = record.headers.split_off(first);
    let written = Timestamp::from_millisecond(message.timestamp().to_millis().unwrap_or(0));
    let shelf = format!("{}/{}", message.topic(), message.partition());
    let mut letter =
        StoredLetter::new(shelf, message.offset(), written.unwrap_or_default(), record);
    letter.details = details;
    Some(letter)
}
