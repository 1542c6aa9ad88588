//! Test records with unique marks, and the check of which marks a reader can see.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use shardgate_api::{Bytes, Delivery, Header, Identity, Origin, Record, RecordId, Timestamp};

use crate::driver::TIMEOUT;
use crate::failure::{Checked, fail};

pub(crate) const STREAM: &str = "testkit";

/// The number of distinct keys. Order is guaranteed only within a key.
const KEYS: usize = 3;
const DIGITS: usize = 6;

pub(crate) struct Marks<'a> {
    visible: &'a mut dyn FnMut() -> String,
    delivery: Delivery,
    run: u32,
    prefix: String,
    pub topic: Arc<str>,
    /// The records with ids below this are committed.
    pub committed: usize,
    /// The id of a record from another task, which is not ordered with the rest.
    pub foreign: Option<usize>,
}

impl<'a> Marks<'a> {
    pub(crate) fn new(visible: &'a mut dyn FnMut() -> String, delivery: Delivery) -> Self {
        let run = fastrand::u32(..);
        let prefix = format!("mark{run:08x}n");
        Self { visible, delivery, run, prefix, topic: STREAM.into(), committed: 0, foreign: None }
    }

    pub(crate) fn is_exactly_once(&self) -> bool {
        self.delivery == Delivery::ExactlyOnce
    }

    /// The records that follow the committed ones, as a source yields them after each recovery.
    pub(crate) fn next(&self, range: Range<usize>) -> Vec<Record> {
        let record = |id: usize| {
            let value = format!(r#"{{"id":{id},"mark":"{}{id:0DIGITS$}"}}"#, self.prefix);
            let mut record =
                Record::new(Some(format!("key-{}", id % KEYS).into()), Some(value.into()));
            (record.topic, record.timestamp) =
                (Some(Arc::clone(&self.topic)), Some(Timestamp::now().as_millisecond()));
            record.origin = Origin::new(id.to_string().into(), None);
            record.identity = self.identity(2 * id);
            record
        };
        range.map(|index| record(self.committed + index)).collect()
    }

    fn identity(&self, number: usize) -> Option<Box<Identity>> {
        let id = RecordId(u128::from(self.run) << 64 | number as u128);
        Some(Box::new(Identity::new(id, number as u64 + 1)))
    }

    /// Marked records that alternate with the [`odd_records`]. The first and the last are marked.
    pub(crate) fn next_among_odd(&self) -> Vec<Record> {
        let mut number = 2 * self.committed + 1;
        let odd = odd_records().map(|mut record| {
            record.identity = self.identity(number);
            number += 2;
            record.topic = Some(Arc::clone(&self.topic));
            record
        });
        let marked = self.next(0..odd.len() + 1).into_iter();
        let odd = odd.into_iter().map(Some).chain([None]);
        marked.zip(odd).flat_map(|(marked, odd)| [marked].into_iter().chain(odd)).collect()
    }

    /// Waits until all committed records are visible. `advice` is reported if one stays missing.
    pub(crate) fn check(&mut self, advice: &'static str) -> Checked {
        let started = Instant::now();
        while let Some(missing) = self.check_visible()? {
            if started.elapsed() > TIMEOUT {
                return fail(
                    format!("record {missing} is committed, and no reader sees it"),
                    advice,
                );
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        Ok(())
    }

    /// Checks the visible records for duplicates and order. Returns a committed record that is
    /// missing, if any.
    fn check_visible(&mut self) -> Checked<Option<usize>> {
        let (text, mut seen, mut last) = ((self.visible)(), BTreeSet::new(), [None; KEYS]);
        let ids = text
            .split(&self.prefix)
            .skip(1)
            .filter_map(|rest| rest.get(..DIGITS)?.parse::<usize>().ok());
        let mut overtaken = None;
        for id in ids {
            let is_new = seen.insert(id);
            if self.is_exactly_once() && !is_new {
                return fail(
                    format!("a reader sees record {id} twice"),
                    "The sink promises exactly once. Uncommitted records are written again, and \
                     `publish` is repeated for the same tokens. Neither may create a second copy.",
                );
            }
            if self.is_exactly_once() && id >= self.committed {
                return fail(
                    format!("a reader sees record {id}, which is not committed"),
                    "The record will be written again, and appear twice. Keep output hidden until \
                     `publish` or `commit`, and separate from the output of other tasks and epochs.",
                );
            }
            if is_new && Some(id) != self.foreign && last[id % KEYS].replace(id) > Some(id) {
                overtaken = Some(id);
            }
        }
        match ((0..self.committed).find(|id| !seen.contains(id)), overtaken) {
            (None, Some(id)) => fail(
                format!("a reader sees record {id} after a later one with its key"),
                "Records of a key must first arrive in the order in which they were written. If \
                 they do, let the test's `visible` return them in that order: numbers in names sort only if they are padded.",
            ),
            (missing, _) => Ok(missing),
        }
    }
}

/// Edge cases that occur in real streams: tombstones, and empty, binary and malformed parts.
pub(crate) fn odd_records() -> [Record; 6] {
    let part = |bytes: &'static [u8]| Some(Bytes::from_static(bytes));
    let mut with_header = Record::new(part(b""), part(b"null"));
    with_header.headers.push(Header::new("".into(), None));
    [
        Record::new(part(b"tombstone"), None),
        Record::new(None, None),
        Record::new(None, part(b"")),
        Record::new(part(b"\xff\0"), part(b"\xff\0\xfe")),
        Record::new(part(b"'\"../"), part(b"{\"id\":[{}],\"\":")),
        with_header,
    ]
}
