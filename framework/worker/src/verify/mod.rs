//! Checks that a Kafka sink's topics hold exactly what the source held. It writes nothing.
//!
//! The pipeline may be running, so the order of the first steps matters:
//!
//! 1. Note the topics' stable offsets. Every record below them is committed.
//! 2. Read the checkpoints. They cover all of those records, and perhaps more.
//! 3. Note the topics' end offsets. Every record that the checkpoints cover is below them.
//!
//! A record between the two offsets may or may not be covered, so it never counts as a surplus.
//! `compare` has the comparison itself, which shares no code with the path of a commit.

mod compare;
mod digest;
mod origins;
mod report;
mod sorter;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::sync::Arc;

use shardgate_api::{Error, Result, SplitId};
use shardgate_kafka::{Connection, TopicScanner};
use shardgate_runtime::{
    Committed, CommittedEntries, Pipeline, Reread, RereadEvent, TimeRange, origin_of,
};

use self::compare::{Comparison, Excuse, Findings, Kind};
use self::origins::Origins;
use self::report::{Example, SourcePlace, TopicPlace};
pub(crate) use self::report::{Report, Verdict};
use crate::config::WorkerFile;
use crate::offsets::record_name;
use crate::terminal::Progress;

/// The most memory for pages of the source, and for rows that wait to be sorted. More is no faster.
const MAX_PAGE_BYTES: usize = 32 << 20;
const MAX_ROW_BYTES: usize = 48 << 20;

/// As many as a sink may write to.
const MAX_TOPICS: usize = 10_000;

const KINDS: [(Kind, &str); 4] = [
    (Kind::Missing, "missing"),
    (Kind::Repeated, "repeated"),
    (Kind::Foreign, "foreign"),
    (Kind::Reordered, "reordered"),
];

pub(crate) struct Verification<'a> {
    /// An observer.
    pub pipeline: &'a Pipeline,
    /// The same with `range.from` as its start.
    pub at_range: Option<&'a Pipeline>,
    pub range: TimeRange,
    /// The sink's Kafka.
    pub kafka: Connection,
    pub dead_letter_topic: Option<&'a str>,
    /// Whether transforms choose topics, which are then not known in advance.
    pub is_routed: bool,
    pub max_examples: usize,
    pub worker: &'a WorkerFile,
}

/// What is known about the sink's topics.
#[derive(Default)]
struct Topics {
    /// From the first step. A topic that the pipeline turns out not to use may have an error.
    stable: BTreeMap<Arc<str>, Result<Vec<i64>>>,
    /// The offsets to read.
    ranges: BTreeMap<Arc<str>, Vec<Range<i64>>>,
    /// A topic that may have deleted records of the range.
    trimmed: Option<Arc<str>>,
    /// The topic and the partition that each of the comparison's numbers stands for.
    partitions: Vec<(Arc<str>, usize)>,
}

fn disk_error(error: io::Error) -> Error {
    let folder = std::env::temp_dir();
    Error::fail(format!("cannot use a temporary file in {}: {error}. Set TMPDIR", folder.display()))
}

impl Verification<'_> {
    /// Blocks its thread while it reads Kafka.
    pub(crate) async fn run(&self) -> Report {
        let TimeRange { from, to } = self.range;
        let mut report =
            Report { pipeline: self.pipeline.name.clone(), from, to, ..Report::default() };
        report.counts.extend(KINDS.map(|(_, name)| (name, 0)));
        if let Err(error) = self.compare(&mut report).await {
            report.doubts.push(error.to_string());
        }
        report
    }

    async fn compare(&self, report: &mut Report) -> Result<()> {
        let (pipeline, memory) = (self.pipeline, self.worker.memory_limit.0 / 4);
        pipeline.check_repeatable()?;
        let scanner = TopicScanner::new(&self.kafka, &self.worker.names().group).await?;
        let (mut topics, mut used) = (Topics::default(), BTreeSet::new());
        for split in pipeline.source.splits().await? {
            used.insert(pipeline.topic_for(&split.id).await?);
        }
        let all = if self.is_routed { self.kafka.topic_names().await? } else { Vec::new() };
        for topic in &used {
            topics.stable.insert(Arc::clone(topic), scanner.settled_end_offsets(topic));
        }
        // Most of these belong to other programs, whose transactions are not waited for.
        for topic in all.into_iter().map(Arc::from) {
            topics.stable.entry(topic).or_insert_with_key(|topic| scanner.stable_offsets(topic));
        }
        let committed = self.read_checkpoints(&scanner).await?;
        for topic in &used {
            self.add_topic(&scanner, topic, &mut topics).await?;
        }

        // The source has about as many records as the topics.
        let offsets =
            topics.ranges.values().flatten().map(|range| (range.end - range.start).max(0));
        let progress = Progress::start("verifying", 2 * offsets.sum::<i64>() as u64);
        let parents = committed.splits.iter().map(|(_, parents)| parents.clone()).collect();
        let mut comparison =
            Comparison::new(parents, memory.min(MAX_ROW_BYTES)).map_err(disk_error)?;
        let mut expect = |split, event: RereadEvent<'_>| {
            progress.advance();
            let added = match event {
                RereadEvent::Output(record) => {
                    if let Some(topic) = record.topic.as_ref().filter(|each| !used.contains(*each))
                    {
                        if used.len() >= MAX_TOPICS {
                            return Err(Error::fail(format!(
                                "the transforms name over {MAX_TOPICS} topics"
                            )));
                        }
                        used.insert(Arc::clone(topic));
                    }
                    comparison.expect(split, record)
                }
                RereadEvent::Rejected(origin) => comparison.expect_dead_letter(split, origin),
            };
            added.map_err(disk_error)
        };
        let pages = memory.min(MAX_PAGE_BYTES);
        let reread =
            pipeline.reread(&committed, self.range, self.at_range, pages, &mut expect).await?;

        // The sink rejects a record whose topic has an invalid name.
        for topic in used.iter().filter(|topic| shardgate_kafka::check_topic_name(topic).is_ok()) {
            self.add_topic(&scanner, topic, &mut topics).await?;
            self.read_topic(&scanner, topic, &mut topics, &reread, &mut comparison, &progress)?;
        }
        let mut trimmed = topics.trimmed.clone();
        if let Some(topic) = self.dead_letter_topic {
            scanner.settled_end_offsets(topic)?;
            self.read_dead_letters(&committed, &reread, &mut comparison).await?;
            trimmed = trimmed.or(self.offsets_to_read(&scanner, topic)?.1.then(|| topic.into()));
        }
        let (findings, origins) = comparison.finish(self.max_examples).map_err(disk_error)?;
        drop(progress);
        if reread.has_state && (reread.is_trimmed || findings.maybe_expired > 0) {
            return Err(Error::fail("the transforms' state depends on records that have expired"));
        }

        self.describe(&findings, origins, &committed, &topics, report).map_err(disk_error)?;
        let (mut kinds, advice) = (findings.differences, "Pass --from with a later time");
        if let Some(topic) = trimmed.filter(|_| kinds.contains_key(&Kind::Missing)) {
            kinds.remove(&Kind::Missing);
            let doubt =
                format!("the topic {topic} has deleted old records, perhaps the missing ones");
            report.doubts.push(format!("{doubt}. {advice}"));
        } else if let Some(topic) = topics.trimmed.filter(|_| reread.is_trimmed) {
            let doubt = format!(
                "the source and the topic {topic} may both have deleted records of the range"
            );
            report.doubts.push(format!("{doubt}. {advice}"));
        }
        if findings.maybe_expired > 0 {
            report.doubts.push(format!(
                "{} records of the topics are older than what the source still has. {advice}",
                findings.maybe_expired
            ));
        }
        if committed.is_unfinished_backfill() && self.range.to.is_none() {
            let doubt =
                "the backfill has not reached its end. Pass --to now to check its part so far";
            report.doubts.push(doubt.into());
        }
        if kinds.is_empty() && report.records + report.dead_letters == 0 {
            report.notes.push("the pipeline has copied no record in this range".into());
        }
        if !kinds.is_empty() && committed.was_changed(pipeline) {
            report.notes.push(
                "the pipeline has run with another definition, or its offsets were edited. To check \
                 only what it has copied since then, pass --from"
                    .into(),
            );
        }
        report.verdict = match (kinds.is_empty(), report.doubts.is_empty()) {
            (false, _) => Verdict::Different,
            (true, true) => Verdict::Exact,
            (true, false) => Verdict::Unknown,
        };
        Ok(())
    }

    /// Reads the whole topic, because loading it as a task does would write a claim.
    async fn read_checkpoints(&self, scanner: &TopicScanner) -> Result<Committed> {
        let (prefix, suffix) = self.worker.names().checkpoint_topic;
        let topic = format!("{prefix}{}{suffix}", self.pipeline.name);
        let mut entries = CommittedEntries::default();
        if self.kafka.has_topic(&topic).await? {
            scanner.settled_end_offsets(&topic)?;
            // Compaction may have replaced an entry with one beyond that end, so read on past it.
            scanner.scan(&topic, std::slice::from_ref(&(0..i64::MAX)), |record| {
                entries.add(record.key.unwrap_or_default(), record.value);
                Ok(())
            })?;
        }
        entries.finish()
    }

    /// Also returns whether the topic may have deleted records of the range.
    fn offsets_to_read(
        &self,
        scanner: &TopicScanner,
        topic: &str,
    ) -> Result<(Vec<Range<i64>>, bool)> {
        let (ends, oldest) = (scanner.settled_end_offsets(topic)?, scanner.oldest_offsets(topic)?);
        let starts = match self.range.from {
            Some(from) => scanner.offsets_at(topic, from.as_millisecond())?,
            None => oldest.clone(),
        };
        let ranges: Vec<_> =
            starts.into_iter().zip(ends).map(|(start, end)| start.min(end)..end).collect();
        let is_trimmed =
            ranges.iter().zip(oldest).any(|(range, oldest)| oldest > 0 && range.start <= oldest);
        Ok((ranges, is_trimmed))
    }

    /// The third step, for one topic. Fails if the topic cannot be judged.
    async fn add_topic(
        &self,
        scanner: &TopicScanner,
        topic: &Arc<str>,
        topics: &mut Topics,
    ) -> Result<()> {
        if topics.ranges.contains_key(topic) {
            return Ok(());
        }
        let (ranges, is_trimmed) = self.offsets_to_read(scanner, topic)?;
        let is_compacted =
            if ranges.is_empty() { Some(false) } else { self.kafka.is_compacted(topic).await? };
        let doubt = match is_compacted {
            Some(true) => "is compacted, so it need not hold every record",
            None => "may be compacted. Allow DescribeConfigs on it",
            _ if is_trimmed && self.range.from.is_none() => {
                "has deleted its oldest records. Pass --from with a time that it still covers"
            }
            _ if !self.is_routed && !topics.stable.contains_key(topic) => {
                "was not known in advance, because a transform or a new stream has chosen it"
            }
            _ => {
                topics.trimmed = topics.trimmed.take().or(is_trimmed.then(|| Arc::clone(topic)));
                topics.ranges.insert(Arc::clone(topic), ranges);
                return Ok(());
            }
        };
        Err(Error::fail(format!("the topic {topic} {doubt}")))
    }

    fn read_topic(
        &self,
        scanner: &TopicScanner,
        topic: &Arc<str>,
        topics: &mut Topics,
        reread: &Reread,
        comparison: &mut Comparison,
        progress: &Progress,
    ) -> Result<()> {
        let stable = topics.stable.get(topic).cloned().transpose()?.unwrap_or_default();
        let (ranges, first) = (&topics.ranges[topic], topics.partitions.len());
        topics.partitions.extend((0..ranges.len()).map(|partition| (Arc::clone(topic), partition)));
        scanner.scan(topic, ranges, |record| {
            progress.advance();
            if !self.range.is_whole() && record.create_time.is_none() {
                return Err(Error::fail(format!(
                    "the topic {topic} replaces timestamps, so --from and --to cannot select the same \
                     records there as in the source"
                )));
            }
            let excuse = if stable.get(record.partition).is_none_or(|stable| record.offset >= *stable) {
                Excuse::MayBeNewer
            } else if reread.expired_through.is_some_and(|time| record.create_time <= Some(time)) {
                Excuse::MayHaveExpired
            } else {
                Excuse::None
            };
            if self.range.contains(record.create_time) {
                comparison.find(topic, first + record.partition, &record, excuse).map_err(disk_error)?;
            }
            Ok(())
        })
    }

    async fn read_dead_letters(
        &self,
        committed: &Committed,
        reread: &Reread,
        comparison: &mut Comparison,
    ) -> Result<()> {
        let splits: BTreeMap<_, _> = committed.splits.iter().map(|(id, _)| id).zip(0..).collect();
        let mut letters = self.pipeline.letters_at(committed).await?;
        while let Some((letter, state)) = letters.next().await? {
            let split = letter.detail("shardgate.stream").zip(letter.detail("shardgate.split"));
            let split = split.and_then(|(stream, name)| splits.get(&SplitId::new(stream, name)));
            let time = letter.detail("shardgate.timestamp").and_then(|text| text.parse().ok());
            if let Some((&split, origin)) = split.zip(origin_of(&letter))
                && reread.covers(split, &origin)
                && self.range.contains(time)
            {
                let is_piece = letter.detail("shardgate.made_by").is_some();
                comparison.find_dead_letter(split, &origin, state, is_piece).map_err(disk_error)?;
            }
        }
        Ok(())
    }

    fn describe(
        &self,
        findings: &Findings,
        mut origins: Origins,
        committed: &Committed,
        topics: &Topics,
        report: &mut Report,
    ) -> io::Result<()> {
        (report.records, report.dead_letters) = (findings.matched, findings.dead_letters);
        let mut source_place = |[split, number]: [u64; 2]| {
            let ((id, _), origin) = (&committed.splits[split as usize], origins.get(number)?);
            Ok::<_, io::Error>(SourcePlace {
                description: format!("{} in {id}", self.pipeline.source.describe(&origin)),
                stream: id.stream.to_string(),
                split: id.name.to_string(),
                record: record_name(&origin),
            })
        };
        let topic_place = |[partition, offset]: [u64; 2]| {
            let (topic, partition) = &topics.partitions[partition as usize];
            TopicPlace { topic: topic.to_string(), partition: *partition, offset }
        };
        for (kind, name) in KINDS {
            let Some((count, examples)) = findings.differences.get(&kind) else { continue };
            report.counts.insert(name, *count);
            for example in examples {
                report.differences.push(Example {
                    kind: name,
                    source: example.source.map(&mut source_place).transpose()?,
                    sink: example.copy.map(topic_place),
                    is_dead_letter: example.is_dead_letter,
                });
            }
        }
        let notes = [
            (findings.replayed, "are out of order because they were replayed"),
            (
                findings.unordered,
                "equal other records, so they were counted, but their order is not known",
            ),
        ];
        let notes = notes.into_iter().filter(|(count, _)| *count > 0);
        report.notes.extend(notes.map(|(count, text)| format!("{count} records {text}")));
        Ok(())
    }
}
