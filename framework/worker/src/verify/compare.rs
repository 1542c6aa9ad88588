//! Compares the records that the topics should hold with those that they do hold.
//!
//! Each record becomes a row with a digest of its content, and there are three passes over sorted rows:
//!
//! 1. By digest, each expected record is paired with an equal record of a topic. An expected record
//!    without a pair is a suspect. A topic's record without one is repeated or foreign.
//! 2. By partition and offset, each split's pairs must be in the split's order, and must not follow
//!    a descendant's. Any other pair is a suspect.
//! 3. By source position, a suspect is cleared if a dead letter explains it. The rest are missing or
//!    reordered.
//!
//! Splits and partitions are numbers here. A split's parents have lower numbers than the split.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use shardgate_api::{Origin, Record};
use shardgate_kafka::ScannedRecord;
use shardgate_runtime::DeadLetterState;

use super::digest::Digester;
use super::origins::Origins;
use super::sorter::{Sorted, Sorter};

/// With more equal records than this, their order is not checked.
const MAX_EQUAL_RECORDS: usize = 10_000;

/// Why a topic's record may lack an expected record. The order decides which are paired first.
#[derive(Clone, Copy)]
pub(super) enum Excuse {
    None,
    /// The source may have lost it.
    MayHaveExpired,
    /// It may have been committed after the checkpoints were read.
    MayBeNewer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Missing,
    Repeated,
    Foreign,
    Reordered,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Difference {
    /// The split, and the record's number in [`Origins`].
    pub source: Option<[u64; 2]>,
    /// The partition and the offset.
    pub copy: Option<[u64; 2]>,
    /// Whether it is the record's dead letter that is missing or repeated.
    pub is_dead_letter: bool,
}

#[derive(Default)]
pub(super) struct Findings {
    /// For each kind: the count, and the first examples.
    pub differences: BTreeMap<Kind, (u64, BTreeSet<Difference>)>,
    pub matched: u64,
    pub dead_letters: u64,
    /// Records that a replay has written out of order.
    pub replayed: u64,
    /// Records whose order is unknown, because they cannot be told from equal ones.
    pub unordered: u64,
    /// Records of the topics that the source may once have held.
    pub maybe_expired: u64,
    max_examples: usize,
}

impl Findings {
    fn add(&mut self, kind: Kind, difference: Difference) {
        let (count, examples) = self.differences.entry(kind).or_default();
        *count += 1;
        examples.insert(difference);
        if examples.len() > self.max_examples {
            examples.pop_last();
        }
    }
}

/// What a row of the third pass stands for. Dead letters sort before the suspects that they explain.
mod role {
    /// A dead letter that holds a whole source record, and one that holds a piece of it.
    pub const WHOLE_LETTER: u64 = 0;
    pub const PIECE_LETTER: u64 = 1;
    pub const REPLAYED_LETTER: u64 = 2;
    pub const UNPAIRED: u64 = 3;
    /// The source or a transform rejects the record.
    pub const REJECTED: u64 = 4;
    pub const OUT_OF_ORDER: u64 = 5;
}

/// The rows of the third pass: the origin's digest, role, split, origin number, partition and offset.
/// For a dead letter, the partition is 1 if the dead letter is still waiting.
struct Suspects {
    rows: Sorter<7>,
    origins: Origins,
    digester: Digester,
}

impl Suspects {
    fn add(&mut self, role: u64, [split, number]: [u64; 2], copy: [u64; 2]) -> io::Result<()> {
        let [high, low] = self.digester.of_origin(split, &self.origins.get(number)?);
        self.rows.push([high, low, role, split, number, copy[0], copy[1]])
    }
}

pub(super) struct Comparison {
    parents: Vec<Vec<usize>>,
    /// The digest, split and origin number.
    expected: Sorter<4>,
    /// The digest, excuse with partition, and offset.
    found: Sorter<4>,
    suspects: Suspects,
    memory: usize,
}

impl Comparison {
    /// `parents` lists each split's parents. Rows take about `memory` bytes.
    pub(super) fn new(parents: Vec<Vec<usize>>, memory: usize) -> io::Result<Self> {
        let memory = memory / 3;
        let (origins, digester) = (Origins::new()?, Digester::new());
        let suspects = Suspects { rows: Sorter::new(memory), origins, digester };
        Ok(Self {
            parents,
            expected: Sorter::new(memory),
            found: Sorter::new(memory),
            suspects,
            memory,
        })
    }

    /// Adds the split's next record for the sink.
    pub(super) fn expect(&mut self, split: usize, record: &Record) -> io::Result<()> {
        let headers =
            record.headers.iter().map(|each| (each.name.as_bytes(), each.value.as_deref()));
        let topic = record.topic.as_deref().unwrap_or_default();
        let Suspects { origins, digester, .. } = &mut self.suspects;
        let [high, low] =
            digester.of_record(topic, record.key.as_deref(), record.value.as_deref(), headers);
        self.expected.push([high, low, split as u64, origins.add(&record.origin)?])
    }

    pub(super) fn expect_dead_letter(&mut self, split: usize, origin: &Origin) -> io::Result<()> {
        let number = self.suspects.origins.add(origin)?;
        self.suspects.add(role::REJECTED, [split as u64, number], [0; 2])
    }

    /// Adds a record of `topic`. `partition` numbers the partitions of all topics.
    pub(super) fn find(
        &mut self,
        topic: &str,
        partition: usize,
        record: &ScannedRecord<'_>,
        excuse: Excuse,
    ) -> io::Result<()> {
        let headers = record.headers.iter().copied();
        let [high, low] =
            self.suspects.digester.of_record(topic, record.key, record.value, headers);
        self.found.push([high, low, (excuse as u64) << 32 | partition as u64, record.offset as u64])
    }

    /// Adds a stored dead letter. `is_piece` says that a transform made its record.
    pub(super) fn find_dead_letter(
        &mut self,
        split: usize,
        origin: &Origin,
        state: DeadLetterState,
        is_piece: bool,
    ) -> io::Result<()> {
        use DeadLetterState::{Discarded, Handled, Superseded, Waiting};
        let source = [split as u64, self.suspects.origins.add(origin)?];
        if matches!(state, Waiting | Discarded | Superseded | Handled) {
            let role = if is_piece { role::PIECE_LETTER } else { role::WHOLE_LETTER };
            self.suspects.add(role, source, [u64::from(state == Waiting), 0])?;
        }
        // A replay may have written all or a part of it.
        if !matches!(state, Waiting | Discarded) {
            self.suspects.add(role::REPLAYED_LETTER, source, [0; 2])?;
        }
        Ok(())
    }

    pub(super) fn finish(self, max_examples: usize) -> io::Result<(Findings, Origins)> {
        let Self { parents, expected, found, mut suspects, memory } = self;
        let mut findings = Findings { max_examples, ..Findings::default() };
        let rows = [expected.finish()?, found.finish()?];
        let pairs = pair(rows, &parents, Sorter::new(memory), &mut suspects, &mut findings)?;
        check_order(pairs, &parents, &mut suspects)?;
        judge(suspects.rows.finish()?, &mut findings)?;
        Ok((findings, suspects.origins))
    }
}

/// Adds the ancestors of `split` to `ancestors`, except those before the split `oldest`.
fn add_ancestors(parents: &[Vec<usize>], split: u64, oldest: u64, ancestors: &mut BTreeSet<u64>) {
    let mut pending = vec![split];
    while let Some(split) = pending.pop() {
        let own = parents[split as usize].iter().map(|parent| *parent as u64);
        pending.extend(own.filter(|parent| *parent >= oldest && ancestors.insert(*parent)));
    }
}

/// The first pass. Returns rows of partition, offset, split and origin number.
fn pair(
    [mut expected, mut found]: [Sorted<4>; 2],
    parents: &[Vec<usize>],
    mut all_pairs: Sorter<4>,
    suspects: &mut Suspects,
    findings: &mut Findings,
) -> io::Result<Sorted<4>> {
    let follows = |earlier: u64, later: u64| {
        let mut ancestors = BTreeSet::new();
        add_ancestors(parents, later, earlier, &mut ancestors);
        earlier == later || ancestors.contains(&earlier)
    };
    let mut pairs = Vec::new();
    while let Some(&[high, low, ..]) = expected.peek().into_iter().chain(found.peek()).min() {
        // Equal records are paired in sequence. That pairs the right ones only if both sides have a
        // single order.
        let (mut last, mut count, mut is_certain) = (None::<[u64; 4]>, 0, true);
        let mut has_newer_pair = false;
        let is_equal = |row: &[u64; 4]| row[..2] == [high, low];
        loop {
            let source = expected.next_if(is_equal)?.map(|[.., split, number]| [split, number]);
            let copy = found.next_if(is_equal)?;
            let copy = copy.map(|[.., both, offset]| (both >> 32, [both & 0xffff_ffff, offset]));
            match (source, copy) {
                (None, None) => break,
                (Some([split, number]), Some((excuse, [partition, offset]))) => {
                    has_newer_pair |= excuse == Excuse::MayBeNewer as u64;
                    is_certain &= count < MAX_EQUAL_RECORDS
                        && last.is_none_or(|last| {
                            last[0] == partition && last[1] < offset && follows(last[2], split)
                        });
                    last = Some([partition, offset, split, number]);
                    pairs.extend(last.filter(|_| is_certain));
                    count += 1;
                }
                (Some(source), None) => {
                    is_certain = false;
                    suspects.add(role::UNPAIRED, source, [0; 2])?;
                }
                (None, Some((excuse, [partition, _]))) if excuse == Excuse::MayBeNewer as u64 => {
                    is_certain &= !has_newer_pair && last.is_none_or(|last| last[0] == partition);
                }
                (None, Some((excuse, copy))) => {
                    is_certain &= count == 1;
                    let source = last.map(|[.., split, number]| [split, number]);
                    let difference = Difference { source, copy: Some(copy), is_dead_letter: false };
                    match source {
                        _ if excuse == Excuse::MayHaveExpired as u64 => findings.maybe_expired += 1,
                        Some(_) => findings.add(Kind::Repeated, difference),
                        None => findings.add(Kind::Foreign, difference),
                    }
                }
            }
        }
        findings.matched += count as u64;
        if is_certain {
            pairs.iter().try_for_each(|pair| all_pairs.push(*pair))?;
        } else {
            findings.unordered += count as u64;
        }
        pairs.clear();
    }
    all_pairs.finish()
}

/// The second pass.
fn check_order(
    mut pairs: Sorted<4>,
    parents: &[Vec<usize>],
    suspects: &mut Suspects,
) -> io::Result<()> {
    while let Some(&[partition, ..]) = pairs.peek() {
        let (mut last_numbers, mut ended) = (BTreeMap::new(), BTreeSet::new());
        while let Some([_, offset, split, number]) = pairs.next_if(|row| row[0] == partition)? {
            let last = last_numbers.insert(split, number);
            if last.is_none() {
                add_ancestors(parents, split, 0, &mut ended);
            }
            if last > Some(number) || ended.contains(&split) {
                suspects.add(role::OUT_OF_ORDER, [split, number], [partition, offset])?;
            }
        }
    }
    Ok(())
}

/// The third pass.
fn judge(mut rows: Sorted<7>, findings: &mut Findings) -> io::Result<()> {
    while let Some(&[high, low, _, split, number, ..]) = rows.peek() {
        // The dead letters of this source record that have explained nothing yet.
        let (mut wholes, mut pieces, mut waiting) = (0_u64, 0_u64, 0);
        let (mut is_explained, mut is_replayed) = (false, false);
        while let Some([.., role, split, number, partition, offset]) =
            rows.next_if(|row| row[..2] == [high, low])?
        {
            let source = Some([split, number]);
            match role {
                role::WHOLE_LETTER | role::PIECE_LETTER => {
                    *if role == role::WHOLE_LETTER { &mut wholes } else { &mut pieces } += 1;
                    waiting += partition;
                    findings.dead_letters += 1;
                }
                role::REPLAYED_LETTER => is_replayed = true,
                role::OUT_OF_ORDER if is_replayed => findings.replayed += 1,
                role::OUT_OF_ORDER => {
                    let copy = Some([partition, offset]);
                    findings
                        .add(Kind::Reordered, Difference { source, copy, is_dead_letter: false });
                }
                _ if pieces > 0 => pieces -= 1,
                _ if is_explained => {}
                _ if wholes > 0 => (wholes, is_explained) = (wholes - 1, true),
                role::REJECTED if is_replayed => {}
                _ => {
                    let is_dead_letter = role == role::REJECTED;
                    findings.add(Kind::Missing, Difference { source, copy: None, is_dead_letter });
                }
            }
        }
        // A replay of such a dead letter would write its record a second time.
        for _ in 0..waiting.min(wholes + pieces) {
            let source = Some([split, number]);
            findings.add(Kind::Repeated, Difference { source, copy: None, is_dead_letter: true });
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests;
