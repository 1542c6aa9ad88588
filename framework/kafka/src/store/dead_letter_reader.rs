//! Reads a dead-letter topic one partition at a time, up to the end offsets at the start of the
//! read.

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

use crate::Connection;
use crate::client::errors::{Acl, classify, is_transient, thread_spawn_error};
use crate::client::{AnyClient, Consumer, ffi};

const READ_TIMEOUT: Duration = Duration::from_secs(20);

/// The error details start at the last header with this name. Earlier headers belong to the record,
/// and may include the details from an earlier time that it was a dead letter.
const PIPELINE_HEADER: &str = "__connect.errors.connector.name";

type Sender = mpsc::Sender<Result<Option<StoredLetter>>>;

pub(crate) struct DeadLetterReader {
    letters: mpsc::Receiver<Result<Option<StoredLetter>>>,
    /// The progress handle of the waiting call. Skipping other pipelines' dead letters counts as
    /// progress.
    caller: Arc<Mutex<Progress>>,
}

impl DeadLetterReader {
    pub(crate) async fn open(
        connection: &Connection,
        topic: Arc<str>,
        group: &str,
        pipelines: Vec<String>,
    ) -> Result<Self> {
        let partitions = connection.topic_info(&topic, "Read").await?.partitions as i32;
        let fixed = [
            ("group.id", group),
            ("isolation.level", "read_committed"),
            ("enable.partition.eof", "true"),
            // Retention may delete records before the reader gets to them.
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
        std::thread::Builder::new()
            .name("kafka-letters".into())
            .spawn(read)
            .map_err(thread_spawn_error)?;
        Ok(Self { letters, caller })
    }
}

#[async_trait]
impl LetterReader for DeadLetterReader {
    async fn next(&mut self) -> Result<Option<StoredLetter>> {
        *self.caller.lock().unwrap_or_else(PoisonError::into_inner) = Progress::current();
        self.letters
            .recv()
            .await
            .unwrap_or_else(|| Err(Error::retry("the dead-letter reader has ended")))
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
    // Look up all end offsets first. Otherwise a replay would read the dead letters that it writes.
    let watermarks =
        (0..partitions).map(|partition| consumer.fetch_watermarks(topic, partition, READ_TIMEOUT));
    let watermarks: Vec<_> = watermarks.collect::<Result<_, _>>().map_err(failed)?;
    for (partition, (first, end)) in (0..).zip(watermarks).filter(|(_, (first, end))| first < end) {
        let mut assignment = TopicPartitionList::new();
        assignment.add_partition_offset(topic, partition, Offset::Offset(first)).map_err(failed)?;
        consumer.assign(&assignment).map_err(failed)?;
        let mut last_progress = Instant::now();
        while !letters.is_closed() {
            consumer.renew_token();
            match consumer.poll(Duration::from_millis(250)) {
                Some(Ok(message)) if message.partition() != partition => {}
                Some(Ok(message)) if message.offset() >= end => break,
                Some(Ok(message)) => {
                    if let Some(letter) = parse(&message, pipelines) {
                        let _ = letters.blocking_send(Ok(Some(letter)));
                    }
                    last_progress = Instant::now();
                    advance();
                }
                Some(Err(KafkaError::PartitionEOF(ended))) if ended == partition => break,
                Some(Err(KafkaError::PartitionEOF(_))) => {}
                Some(Err(error)) if !is_transient(&error) => return Err(failed(error)),
                _ if last_progress.elapsed() > READ_TIMEOUT => {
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

/// Returns `None` unless the message is a dead letter of one of `pipelines`.
fn parse(message: &BorrowedMessage<'_>, pipelines: &[String]) -> Option<StoredLetter> {
    let headers = ffi::message_headers(message)?;
    let first = headers.iter().rposition(|(name, _)| *name == PIPELINE_HEADER.as_bytes())?;
    if pipelines.iter().all(|name| headers[first].1 != Some(name.as_bytes())) {
        return None;
    }
    let copy = |bytes: Option<&[u8]>| bytes.map(Bytes::copy_from_slice);
    let mut record = Record::new(copy(message.key()), copy(message.payload()));
    let header = |(name, value)| Header::new(String::from_utf8_lossy(name).into(), copy(value));
    record.headers = headers.into_iter().map(header).collect();
    let details = record.headers.split_off(first);
    let written = Timestamp::from_millisecond(message.timestamp().to_millis().unwrap_or(0));
    let location = format!("{}/{}", message.topic(), message.partition());
    let mut letter =
        StoredLetter::new(location, message.offset(), written.unwrap_or_default(), record);
    letter.details = details;
    Some(letter)
}
