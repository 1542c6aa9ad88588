//! A log that streams every entry of the checkpoint topic, and keeps none.

use std::iter::Peekable;

use shardgate_api::{CheckpointLog, Entry, LogEvent, Result, async_trait};

use super::Topic;
use super::reader::Reader;

pub(super) struct Replay {
    topic: Topic,
    /// The offset of a committed record. Loading ends there and nowhere earlier: the partition's
    /// apparent end may be another task's open transaction, with commits behind it.
    target: i64,
    is_loaded: bool,
    /// Started by the first read.
    reader: Option<Reader>,
    entries: Peekable<std::vec::IntoIter<(i64, Entry)>>,
    /// The offset after the run that `entries` belongs to.
    end: i64,
}

impl Replay {
    pub(super) fn new(topic: Topic, target: i64) -> Self {
        let entries = Vec::new().into_iter().peekable();
        Self { topic, target, is_loaded: false, reader: None, entries, end: 0 }
    }
}

#[async_trait]
impl CheckpointLog for Replay {
    async fn next(&mut self) -> Result<LogEvent> {
        loop {
            // If compaction has removed the target, a newer record with its key lies further on.
            let next_offset = self.entries.peek().map_or(self.end, |(offset, _)| *offset);
            if !self.is_loaded && next_offset > self.target {
                self.is_loaded = true;
                return Ok(LogEvent::Loaded);
            }
            if let Some((offset, entry)) = self.entries.next() {
                self.target = super::target_after(self.target, offset, &entry);
                return Ok(LogEvent::Entry(entry));
            }
            let start = || Reader::start(self.topic.clone(), self.target, None);
            let run = self.reader.get_or_insert_with(start).next().await?;
            (self.entries, self.end) = (run.entries.into_iter().peekable(), run.end);
        }
    }

    fn is_advancing(&self) -> bool {
        self.reader.as_ref().is_some_and(|reader| reader.activity.is_advancing())
    }

    fn replay(&self) -> Box<dyn CheckpointLog> {
        Box::new(Self::new(self.topic.clone(), self.target))
    }
}
