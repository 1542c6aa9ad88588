//! Quickly builds a topic's log that is as long as days of commits would make it.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use rdkafka::producer::BaseRecord;

use crate::Kafka;

/// The byte positions of fields in a record batch. The batch's checksum does not cover the first
/// three.
const BASE_OFFSET: Range<usize> = 0..8;
const LENGTH: Range<usize> = 8..12;
const LEADER_EPOCH: Range<usize> = 12..16;
const LAST_OFFSET_DELTA: Range<usize> = 23..27;
const ATTRIBUTES_LOW_BYTE: usize = 22;
const IS_CONTROL_BATCH: u8 = 0x20;

/// About 1 GB, as in a broker's own segments.
const MARKERS_PER_SEGMENT: u64 = 13_000_000;
const MARKERS_PER_INDEX_ENTRY: u64 = 256;

/// An empty producer state file: the version, the checksum, and a count of zero.
const NO_PRODUCERS: [u8; 10] = [0, 1, 0x48, 0x67, 0x4b, 0xc7, 0, 0, 0, 0];

/// Keeps a broker from compacting anything for 100 days.
pub const NO_COMPACTION: &str = "log.cleaner.min.compaction.lag.ms=8640000000";

/// How many commits `tasks` tasks make in `age`, at the default interval of 100 ms.
pub fn commits_in(age: Duration, tasks: u64) -> u64 {
    age.as_secs() * 10 * tasks
}

impl Kafka {
    /// Starts a broker for one test that never compacts. A managed broker may also not compact for
    /// days.
    pub fn without_compaction() -> Self {
        let mut kafka = Self::own(&[NO_COMPACTION]);
        kafka.start();
        kafka
    }

    /// Writes enough filler records, which workers skip, to make a snapshot of the topic due.
    pub fn lengthen(&self, topic: &str) {
        let filler = || BaseRecord::to(topic).key(r#"["claim","filler"]"#).payload("{}");
        self.send(std::iter::repeat_with(filler).take(80_000));
    }

    /// Restarts the broker, and meanwhile [appends commit markers](Self::append_markers) to the topic.
    pub fn repeat_last_marker(&mut self, topic: &str, count: u64) {
        self.process().kill();
        self.append_markers(topic, count);
        self.start();
    }

    /// Repeats the last commit marker of the topic's first partition `count` times. The broker must
    /// have been killed with no transaction open. The broker does not need to read the markers at
    /// its next start.
    pub fn append_markers(&self, topic: &str, count: u64) {
        let data = self.folder().join("data");
        let folder = data.join(format!("{topic}-0"));
        let files = fs::read_dir(&folder).unwrap().map(|file| file.unwrap().path());
        let segment =
            files.filter(|path| path.extension().is_some_and(|end| end == "log")).max().unwrap();
        let (marker, first) = last_marker_and_end(&fs::read(&segment).unwrap());
        // Killing the broker left zeros in the unused ends of the index files. An empty index is
        // valid.
        for index in ["index", "timeindex"] {
            File::create(segment.with_extension(index)).unwrap();
        }

        let end = first + count;
        for base in (first..end).step_by(MARKERS_PER_SEGMENT as usize) {
            write_segment(&folder, &marker, base..end.min(base + MARKERS_PER_SEGMENT));
        }
        write_segment(&folder, &marker, end..end);
        fs::write(folder.join(format!("{end:020}.snapshot")), NO_PRODUCERS).unwrap();
        fs::write(data.join("recovery-point-offset-checkpoint"), recovery_points(&data)).unwrap();
    }
}

fn number(field: &[u8]) -> u64 {
    field.iter().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

fn last_marker_and_end(mut segment: &[u8]) -> (Vec<u8>, u64) {
    let (mut marker, mut last) = (None, segment);
    while !segment.is_empty() {
        (last, segment) = segment.split_at(LENGTH.end + number(&segment[LENGTH]) as usize);
        if last[ATTRIBUTES_LOW_BYTE] & IS_CONTROL_BATCH != 0 {
            marker = Some(last);
        }
    }
    let mut marker = marker.expect("the last segment has a commit marker").to_vec();
    marker[LEADER_EPOCH].copy_from_slice(&last[LEADER_EPOCH]);
    (marker, number(&last[BASE_OFFSET]) + number(&last[LAST_OFFSET_DELTA]) + 1)
}

fn write_segment(folder: &Path, marker: &[u8], offsets: Range<u64>) {
    let base = offsets.start;
    let create = |end: &str| File::create(folder.join(format!("{base:020}.{end}"))).unwrap();
    let [mut log, mut index] =
        ["log", "index"].map(|end| BufWriter::with_capacity(1 << 20, create(end)));
    create("timeindex");
    let mut block = marker.repeat(MARKERS_PER_INDEX_ENTRY as usize);
    for first in offsets.clone().step_by(MARKERS_PER_INDEX_ENTRY as usize) {
        let mut length = 0;
        let mut offset = first;
        while length < block.len() && offset < offsets.end {
            block[length..length + BASE_OFFSET.end].copy_from_slice(&offset.to_be_bytes());
            (length, offset) = (length + marker.len(), offset + 1);
        }
        log.write_all(&block[..length]).unwrap();
        let relative = (first - base) as u32;
        if relative > 0 {
            index
                .write_all(
                    &[relative, relative * marker.len() as u32].map(u32::to_be_bytes).concat(),
                )
                .unwrap();
        }
    }
    log.flush().and(index.flush()).unwrap();
}

/// Returns recovery points which say that each partition is flushed up to its last segment.
fn recovery_points(data: &Path) -> String {
    let mut lines = Vec::new();
    for folder in fs::read_dir(data).unwrap().flatten().filter(|entry| entry.path().is_dir()) {
        let name = folder.file_name().into_string().unwrap();
        let files = fs::read_dir(folder.path()).unwrap().flatten();
        let bases = files.filter_map(|file| {
            file.file_name().to_str()?.strip_suffix(".log")?.parse::<u64>().ok()
        });
        if let (Some((topic, partition)), Some(base @ 1..)) = (name.rsplit_once('-'), bases.max()) {
            lines.push(format!("{topic} {partition} {base}\n"));
        }
    }
    format!("0\n{}\n{}", lines.len(), lines.concat())
}
